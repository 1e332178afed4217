"""Takes a fingerprint of every attribute that can be reached from some variables.

Nothing here asks what a checkpoint covers. An attribute is in it if a restore brings its fingerprint back.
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

from savegame.check.compare import CACHES, is_clock
from savegame.check.digest import CONTAINERS, DONATED, SCALARS, digest, is_opaque, is_plain_object
from savegame.state import items
from savegame.state.checks import check_in_place
from savegame.state.kinds import outputs
from savegame.state.kinds.base import has_state_dict
from savegame.state.objects import records
from savegame.state.objects.lineage import class_name

_MOST_ELEMENTS = 64  # a longer container is data, and has one fingerprint
_MOST_DEPTH = 16
# What owns a variable: a module, the function that makes the Checkpointer, another function, or not `build`.
GLOBAL, CALLER, LOCAL, OUTSIDE = "globals()", "locals()", "", "(outside)"


class Variable(NamedTuple):
    name: str
    value: Any
    owner: str
    holder: bool = False  # if it is a dict or a tuple, it only holds things, and each of those goes by itself


class Seen(NamedTuple):
    digest: str  # empty for a plain object, whose attributes have the fingerprints
    type: str
    owner: str  # an expression for what has the attribute
    name: str
    root: str  # the variable that it was reached from
    scalar: bool
    in_place: bool  # whether it would do as an item by itself
    outside: bool
    saves_itself: str  # its class, if it has a `state_dict`
    remedy: str  # for what no entry of `state` can save
    identity: int  # tells within one run whether an object was replaced


Live = dict[str, Seen]  # by an expression for the value


def walk(*groups: list[Variable]) -> Live:
    """One group after the other and breadth first: an object that is held in several places goes by its first name."""
    walker = _Walker()
    for variables in groups:
        walker.queue += (_Place(one.value, one.name, one.owner, one.name, one) for one in variables)
        while walker.queue:
            walker.visit(walker.queue.popleft())
    return walker.found


def variables_of(state: Mapping[str, Any]) -> list[Variable]:
    """The objects behind the items, each under the name that a script would most likely have for it."""
    found: dict[str, Any] = {}
    for name, item in state.items():
        value = items.unwrap(item)
        if isinstance(value, items.Attrs):
            value = value.target
            if isinstance(value, dict) and "__builtins__" in value:
                continue  # a module's variables are not made by build()
            if not isinstance(value, Mapping) and type(value) not in records.NAMESPACES:
                name = min(_snake_case(type(value).__name__), name, key=lambda one: one in state or one in found)
        found[name] = value
    return [Variable(name, value, LOCAL, True) for name, value in found.items()]


def variables_used_by(function: Any) -> list[Variable]:
    """What a function, and those that it calls in its own module, take from closures and module-level variables."""
    found: dict[str, Variable] = {}
    functions = [function.func if isinstance(function, functools.partial) else getattr(function, "__func__", function)]
    home = getattr(functions[0], "__globals__", None)
    for one in functions:
        if not isinstance(one, types.FunctionType) or one.__globals__ is not home:
            continue
        used = {name: one.__globals__[name] for name in _names_in(one.__code__) if name in one.__globals__}
        for name, value in {**used, **dict(_cells(one))}.items():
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


class _Place(NamedTuple):
    value: Any
    path: str
    owner: str
    name: str
    root: Variable
    depth: int = 0
    covered: bool = False  # by the fingerprint of the module above it


class _Walker:
    def __init__(self) -> None:
        self.found: Live = {}
        self.queue: deque[_Place] = deque()
        self._visited: dict[int, Any] = {}  # holds on to them, so that no id is used twice

    def visit(self, place: _Place) -> None:
        value = place.value
        if isinstance(value, items.Wrapper | items.Attrs) or place.depth > _MOST_DEPTH:
            return
        if isinstance(value, types.MethodType):
            self._follow(place, value.__self__, f"{place.path}.__self__", place.path, "__self__")
        elif isinstance(value, types.FunctionType):
            self._closure(place, value)
        elif items.is_configuration(value):
            return
        elif isinstance(value, CONTAINERS):
            self._container(place)
        elif not is_plain_object(value):
            self._note(place, digest(value))
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            self._object(place)

    def _closure(self, place: _Place, function: types.FunctionType) -> None:
        """A `build` may return the function that trains, and keep everything in that one's closure."""
        library = "-packages" in function.__code__.co_filename
        if not library and id(function) not in self._visited and place.root.owner != OUTSIDE:
            self._visited[id(function)] = function
            for name, value in _cells(function):
                self._follow(place, value, name, LOCAL, name)

    def _container(self, place: _Place) -> None:
        value = place.value
        small = len(value) <= _MOST_ELEMENTS and not isinstance(value, set | frozenset)
        if place.root.holder and not place.depth and isinstance(value, dict | tuple) and small:
            for key, inner in list(value.items() if isinstance(value, dict) else enumerate(value)):
                path = _indexed(place.path, key)
                self._follow(place, inner, path, *((place.path, key) if isinstance(key, str) else (LOCAL, path)))
            return
        self._note(place, digest(value, objects=not small))
        if small and id(value) not in self._visited:
            self._visited[id(value)] = value
            for key, inner in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if not isinstance(inner, SCALARS) and isinstance(key, SCALARS):
                    self._follow(place, inner, _indexed(place.path, key), place.owner, place.name)

    def _object(self, place: _Place) -> None:
        value, torch = place.value, sys.modules.get("torch")
        fields = records.fields_of(value)
        if is_opaque(value):
            if not place.covered:
                self._note(place, digest(value))
            if not (torch and isinstance(value, torch.nn.Module)):
                return
            for name, child in value._modules.items():
                self._attribute(place, name, child, covered=True)
            own = {name: inner for name, inner in fields.items() if name not in _module_internals(torch)}
            fields = {**own, **{name: value._buffers.get(name) for name in value._non_persistent_buffers_set}}
        elif place.depth or not place.root.holder:
            self._note(place, "", class_name(type(value)) if has_state_dict(value) else "")
        for name, inner in fields.items():
            self._attribute(place, name, inner)

    def _attribute(self, place: _Place, name: str, value: Any, *, covered: bool = False) -> None:
        if isinstance(name, str) and not name.startswith("__") and name not in CACHES and not is_clock(name, ()):
            path = f"{place.path}[{name}]" if name.isdigit() else f"{place.path}.{name}"
            self._follow(place, value, path, place.path, name, covered)

    def _follow(self, place: _Place, value: Any, path: str, owner: str, name: str, covered: bool = False) -> None:
        self.queue.append(_Place(value, path, owner, name, place.root, place.depth + 1, covered))

    def _note(self, place: _Place, fingerprint: str, saves_itself: str = "") -> None:
        if fingerprint == DONATED:  # nothing can read it, so nothing is lost with it
            return
        value = place.value
        scalar = isinstance(value, SCALARS)
        in_place = not scalar and _would_do_as_item(value)
        facts = place.owner, place.name, place.root.name, scalar, in_place, place.root.owner == OUTSIDE
        self.found.setdefault(
            place.path, Seen(fingerprint, type(value).__name__, *facts, saves_itself, _remedy(value), id(value))
        )


def containers_of(path: str) -> list[str]:
    return [path[:index] for index, char in enumerate(path) if char == "["]


def _remedy(value: Any) -> str:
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
