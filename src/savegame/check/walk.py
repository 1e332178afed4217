"""Takes a fingerprint of every attribute that can be reached from some variables.

Nothing here asks what a checkpoint covers. An attribute is in it if a restore brings its fingerprint back.
A *path* is a Python expression for a value, such as `trainer.buffer["obs"]`.
"""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from savegame.check.compare import is_clock
from savegame.check.digest import CONTAINERS, DONATED, SCALARS, digest, is_opaque, is_plain_object
from savegame.state import items
from savegame.state.checks import check_in_place
from savegame.state.kinds import outputs
from savegame.state.kinds.base import has_state_dict
from savegame.state.kinds.outputs import CACHES
from savegame.state.objects import records
from savegame.state.objects.lineage import class_name

_MOST_ELEMENTS = 64  # a longer container is data, and has one fingerprint
_MOST_DEPTH = 16
# What owns a variable: a module, the function that makes the Checkpointer, another function, or not `build`.
GLOBAL, CALLER, LOCAL, OUTSIDE = "globals()", "locals()", "", "(outside)"


class Variable(NamedTuple):
    """A named value from which the walk starts."""

    name: str
    value: Any
    owner: str
    holder: bool = False  # if it is a dict or a tuple, it only holds things, and each of those goes by itself


class Seen(NamedTuple):
    """The fingerprint of one live value, and what the advice on saving it needs to know."""

    digest: str  # empty for a plain object, whose attributes have the fingerprints
    type: str
    owner: str  # an expression for what has the attribute
    name: str
    root: str  # the variable that it was reached from
    scalar: bool
    in_place: bool  # whether it would do as an item by itself
    outside: bool  # whether it outlives a run, since `build` does not make it
    saves_itself: str  # its class, if it has a `state_dict`
    remedy: str  # for what no entry of `state` can save
    identity: int  # tells within one run whether an object was replaced


Live = dict[str, Seen]  # by an expression for the value


def walk(*groups: list[Variable]) -> Live:
    """Return the fingerprints of all that can be reached from these variables, by path.

    The walk takes one group after the other, breadth first. An object held in several places goes by its first path.
    """
    walker = _Walker()
    for variables in groups:
        for variable in variables:
            walker.queue.append(_Pending(variable.value, variable.name, variable.owner, variable.name, variable))
        while walker.queue:
            walker.visit(walker.queue.popleft())
    return walker.found


def variables_of(state: Mapping[str, Any]) -> list[Variable]:
    """Return the objects behind the items, each under the name that a script would most likely have for it."""
    found: dict[str, Any] = {}
    for name, item in state.items():
        value = items.unwrap(item)
        if isinstance(value, items.Attrs):
            value = value.target
            if isinstance(value, dict) and "__builtins__" in value:
                continue  # a module's variables are not made by build()
            if not isinstance(value, Mapping) and type(value) not in records.NAMESPACES:
                choices = _snake_case(type(value).__name__), name
                name = min(choices, key=lambda choice: choice in state or choice in found)  # the first that is free
        found[name] = value
    return [Variable(name, value, LOCAL, True) for name, value in found.items()]


def variables_used_by(function: Any) -> list[Variable]:
    """Return the closure and module variables that a function uses, or those that it calls in its own module."""
    found: dict[str, Variable] = {}
    functions = [function.func if isinstance(function, functools.partial) else getattr(function, "__func__", function)]
    home = getattr(functions[0], "__globals__", None)
    for called in functions:  # which grows on the way
        if not isinstance(called, types.FunctionType) or called.__globals__ is not home:
            continue
        used = {name: called.__globals__[name] for name in _names_in(called.__code__) if name in called.__globals__}
        for name, value in {**used, **dict(_cells(called))}.items():
            if name not in found:
                found[name] = Variable(name, value, OUTSIDE)
                functions += records.members_of(value).values() if isinstance(value, type) else [value]
    return list(found.values())


def _names_in(code: types.CodeType) -> list[str]:
    inner = (name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names_in(const))
    return [*code.co_names, *inner]


def _cells(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents


def _snake_case(name: str) -> str:
    after_lower = (a.islower() and b.isupper() for a, b in itertools.pairwise(f"_{name}"))
    return "".join(f"_{char}" if split else char for char, split in zip(name, after_lower, strict=True)).lower()


class _Pending(NamedTuple):
    """A value that waits to be visited, and how the walk got to it."""

    value: Any
    path: str
    owner: str
    name: str
    root: Variable
    depth: int = 0
    covered: bool = False  # by the fingerprint of the module above it


class _Walker:
    """A breadth-first walk, which collects fingerprints in `found`."""

    def __init__(self) -> None:
        self.found: Live = {}
        self.queue: deque[_Pending] = deque()
        self._visited: dict[int, Any] = {}  # holds on to them, so that no id is used twice

    def visit(self, pending: _Pending) -> None:
        value = pending.value
        if isinstance(value, items.Wrapper | items.Attrs) or pending.depth > _MOST_DEPTH:
            return
        if isinstance(value, types.MethodType):
            self._follow(pending, value.__self__, f"{pending.path}.__self__", pending.path, "__self__")
        elif isinstance(value, types.FunctionType):
            self._closure(pending, value)
        elif items.is_configuration(value):
            return
        elif isinstance(value, CONTAINERS):
            self._container(pending)
        elif not is_plain_object(value):
            self._note(pending, digest(value))
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            self._object(pending)

    def _closure(self, pending: _Pending, function: types.FunctionType) -> None:
        """Follow a function's closure. A `build` may return the function that trains, and keep everything in that."""
        library = "-packages" in function.__code__.co_filename
        if not library and id(function) not in self._visited and pending.root.owner != OUTSIDE:
            self._visited[id(function)] = function
            for name, value in _cells(function):
                self._follow(pending, value, name, LOCAL, name)

    def _container(self, pending: _Pending) -> None:
        value = pending.value
        small = len(value) <= _MOST_ELEMENTS and not isinstance(value, set | frozenset)
        if pending.root.holder and not pending.depth and isinstance(value, dict | tuple) and small:
            for key, inner in list(value.items() if isinstance(value, dict) else enumerate(value)):
                path = _indexed(pending.path, key)
                owner, name = (pending.path, key) if isinstance(key, str) else (LOCAL, path)
                self._follow(pending, inner, path, owner, name)
            return
        self._note(pending, digest(value, objects=not small))
        if small and id(value) not in self._visited:
            self._visited[id(value)] = value
            for key, inner in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if not isinstance(inner, SCALARS) and isinstance(key, SCALARS):
                    self._follow(pending, inner, _indexed(pending.path, key), pending.owner, pending.name)

    def _object(self, pending: _Pending) -> None:
        value, torch = pending.value, sys.modules.get("torch")
        fields = records.fields_of(value)
        if is_opaque(value):
            if not pending.covered:
                self._note(pending, digest(value))
            if not (torch and isinstance(value, torch.nn.Module)):
                return
            for name, child in value._modules.items():
                self._attribute(pending, name, child, covered=True)
            own = {name: inner for name, inner in fields.items() if name not in _module_internals(torch)}
            fields = {**own, **{name: value._buffers.get(name) for name in value._non_persistent_buffers_set}}
        elif pending.depth or not pending.root.holder:
            self._note(pending, "", class_name(type(value)) if has_state_dict(value) else "")
        for name, inner in fields.items():
            self._attribute(pending, name, inner)

    def _attribute(self, pending: _Pending, name: str, value: Any, *, covered: bool = False) -> None:
        if isinstance(name, str) and not name.startswith("__") and name not in CACHES and not is_clock(name, ()):
            path = f"{pending.path}[{name}]" if name.isdigit() else f"{pending.path}.{name}"
            self._follow(pending, value, path, pending.path, name, covered)

    def _follow(self, pending: _Pending, value: Any, path: str, owner: str, name: str, covered: bool = False) -> None:
        self.queue.append(_Pending(value, path, owner, name, pending.root, pending.depth + 1, covered))

    def _note(self, pending: _Pending, fingerprint: str, saves_itself: str = "") -> None:
        if fingerprint == DONATED:  # nothing can read it, so nothing is lost with it
            return
        value = pending.value
        scalar = isinstance(value, SCALARS)
        seen = Seen(
            digest=fingerprint,
            type=type(value).__name__,
            owner=pending.owner,
            name=pending.name,
            root=pending.root.name,
            scalar=scalar,
            in_place=not scalar and _would_do_as_item(value),
            outside=pending.root.owner == OUTSIDE,
            saves_itself=saves_itself,
            remedy=_remedy(value),
            identity=id(value),
        )
        self.found.setdefault(pending.path, seen)


def containers_of(path: str) -> list[str]:
    """Return the paths of the containers that a path goes through: `a.b[0][1]` gives `a.b` and `a.b[0]`."""
    return [path[:index] for index, char in enumerate(path) if char == "["]


def _remedy(value: Any) -> str:
    """Return the advice for a value that no entry of `state` can save as it is, or "" for any other."""
    if outputs.hides_state(value):
        return "take the batches from savegame.Batches(loader), and save that"
    if isinstance(value, types.GeneratorType):
        return "put the generator in the state, or in an object that is"
    return ""


def _indexed(path: str, key: Any) -> str:
    return f'{path}["{key}"]' if isinstance(key, str) and key.isidentifier() else f"{path}[{key!r}]"


def _would_do_as_item(value: Any) -> bool:
    try:
        check_in_place(value, "")
    except Exception:
        return False
    return True


@functools.cache
def _module_internals(torch: Any) -> frozenset[str]:
    return frozenset(vars(torch.nn.Module())) - {"training"}
