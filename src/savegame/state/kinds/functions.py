"""The closures, lambdas and partials that training made. Their code is the script's, and what they hold is saved."""

from __future__ import annotations

import collections
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xxhash

from savegame.arrays import import_torch
from savegame.format.graph import Node
from savegame.state.kinds import outputs, suspended
from savegame.state.kinds.base import MISSING, Accepts, Captured, Handler, Place, Saved, Scope
from savegame.state.objects import bytecode, frames, records, territory
from savegame.state.objects.lineage import imported, is_a

Definition = tuple[types.CodeType, dict[str, Any]]  # with its globals

VIEWS: dict[type, str] = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
VIEWS[types.MappingProxyType] = "proxy"
_WITH_PLAIN_CLOSURES = (
    *("gymnasium.", "transformers.", "stable_baselines3."),
    *("torch.optim.swa_utils", "torch.utils._contextlib"),
)


def handler_for(code: Any) -> Handler | None:
    """Return the handler that can build this code anew, or None if it has to be found by its name."""
    if type(code) is functools.partial:
        return PARTIAL
    if type(code) is operator.itemgetter:
        return GETTER
    if is_a(code, "torch.RemovableHandle"):
        return HOOK_HANDLE
    if is_a(code, "tqdm.tqdm"):
        return suspended.BAR
    if type(code) is not types.FunctionType or imported(name := _name_of(code)) is code:
        return None
    return FUNCTION if any(code.__code__ is one for one, _ in _definitions(name)) else None


def _name_of(function: types.FunctionType) -> str:
    """Return where it was defined, which `functools.wraps` hides."""
    qualified = getattr(function.__code__, "co_qualname", function.__qualname__)
    return f"{territory.name_of(function.__globals__)}:{qualified}"


def _may_be_built(name: str) -> bool:
    """Return True if a restore may build a closure of this name.

    A library's closures are trusted as far as its classes are. Most of the platform's act on the process.
    """
    module = name.partition(":")[0]
    is_platforms = territory.owner_of_module(module) is territory.Owner.PLATFORM
    return module in sys.modules and (not is_platforms or module.startswith(_WITH_PLAIN_CLOSURES))


def _definitions(name: str) -> list[Definition]:
    """Return all code in the function that `name` lies in, or else in the running code of its module."""
    module = name.partition(":")[0]
    if not _may_be_built(name):
        return []
    outer = bytecode.function_in(imported(name.partition(".<locals>.")[0])) if ".<locals>." in name else None
    running = [
        frame for frame in territory.frames_from(sys._getframe(1)) if territory.name_of(frame.f_globals) == module
    ]
    roots = [(outer.__code__, outer.__globals__)] if outer else [(one.f_code, one.f_globals) for one in running[::-1]]
    found = {id(code): (code, namespace) for root, namespace in roots for code in list(bytecode.codes_in(root))[1:]}
    return list(found.values())


def _outline(code: types.CodeType) -> str:
    """Return what tells some code from its neighbours, and stays when a number in it is edited."""
    names = code.co_name, code.co_varnames[: code.co_argcount], code.co_freevars, code.co_names
    return xxhash.xxh3_64_hexdigest(ascii(names).encode())


def _alike(name: str, outline: str) -> list[Definition]:
    return [one for one in _definitions(name) if _outline(one[0]) == outline]


def _is_of_frame(function: types.FunctionType, variable: str, cell: types.CellType) -> bool:
    if (frame := frames.sharing(function.__code__, variable)) is None:
        return False
    held = [id(value) for name, value in frames.variables_of(frame).items() if name == variable]
    return held == list(map(id, contents_of(cell)))


def _cell_of(frame: types.FrameType, variable: str) -> types.CellType:
    """Find the cell of a running function's variable, by putting a marker into it for a moment."""
    value, marker = frames.variables_of(frame).get(variable), list[Any]()
    frames.assign_local(frame, variable, marker)
    cell = next(one for one in gc.get_referrers(marker) if type(one) is types.CellType)
    cell.cell_contents = value
    frames.forget_copy_of_locals(frame)
    return cell


def contents_of(cell: types.CellType) -> tuple[Any, ...]:
    with suppress(ValueError):  # it is empty
        return (cell.cell_contents,)
    return ()


class CodeHandler(Handler):
    place = Place.LOOSE
    builds = True
    is_code = True
    accepts = Accepts.GAPS

    def scope(self, outer: Scope) -> Scope:
        return outer


class FunctionHandler(CodeHandler):
    """A variable that it shares with a running function has None for a cell. That function's loop restores it."""

    name = "function"

    def class_name(self, obj: Any) -> str:
        return _name_of(obj)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        code, outline = obj.__code__, _outline(obj.__code__)
        position = [one is code for one, _ in _alike(_name_of(obj), outline)].index(True)
        pairs = zip(code.co_freevars, obj.__closure__ or (), strict=True)
        state = {
            "cells": tuple(None if _is_of_frame(obj, variable, cell) else cell for variable, cell in pairs),
            "defaults": (obj.__defaults__, obj.__kwdefaults__),
            "attributes": records.dict_of(obj).copy(),
        }
        return Captured(state, {"outline": outline, "position": position, "name": outputs.name_of(obj)})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        alike = _alike(node.class_name, node.info["outline"])
        if node.info["position"] >= len(alike):
            return None
        code, namespace = alike[node.info["position"]]
        cells = dict(node.entries() or ())["cells"].values()
        shared = (name for name, cell in zip(code.co_freevars, cells, strict=True) if node.graph[cell].type == "none")
        running = {name: frames.sharing(code, name) for name in shared}
        if None in running.values():
            return None

        def build(state: Any) -> Any:
            pairs = zip(code.co_freevars, state["cells"], strict=True)
            closure = tuple(_cell_of(frame, name) if (frame := running.get(name)) else cell for name, cell in pairs)
            function = types.FunctionType(code, namespace, closure=closure)
            function.__defaults__, function.__kwdefaults__ = state["defaults"]
            function.__qualname__ = node.info["name"].partition(":")[2]
            function.__name__ = function.__qualname__.rpartition(".")[2]
            vars(function).update(state["attributes"])
            return function

        return build


class CellHandler(CodeHandler):
    """One variable of a closure, which others may share."""

    name = "cell"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(contents_of(obj))

    def blank(self) -> Any:
        return types.CellType()

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if state:
            obj.cell_contents = state[0]
        elif contents_of(obj):
            del obj.cell_contents
        return obj


class PartialHandler(CodeHandler):
    name = "partial"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured({"func": obj.func, "args": obj.args, "keywords": obj.keywords})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        def build(state: Any) -> Any:
            if "func" not in state:  # which is a gap
                return live
            return functools.partial(state["func"], *state["args"], **state["keywords"])

        return build


class GetterHandler(CodeHandler):
    name = "itemgetter"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(obj.__reduce__()[1])

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return lambda keys: operator.itemgetter(*keys)


class ViewHandler(CodeHandler):
    """What `keys`, `values` or `items` of a dict returned, or a read-only proxy of one."""

    name = "dict view"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured((gc.get_referents(obj)[0], VIEWS[type(obj)]))

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return lambda state: self.restore(live, state, {})

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if type(obj) in VIEWS and gc.get_referents(obj)[0] is state[0] and VIEWS[type(obj)] == state[1]:
            return obj
        makers: dict[str, Any] = {"keys": dict.keys, "values": dict.values, "items": dict.items}
        return (makers | {"proxy": types.MappingProxyType})[state[1]](state[0])


class HookHandleHandler(CodeHandler):
    """What torch returns for a hook that training added. It knows the hook's key, and the dicts that have it."""

    name = "hook handle"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured((obj.id, [ref() for ref in (obj.hooks_dict_ref, *obj.extra_dict_ref)]))

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        def build(state: Any) -> Any:
            hooks, *others = (collections.OrderedDict[int, Any]() if one is None else one for one in state[1])
            handle = import_torch().utils.hooks.RemovableHandle(hooks, extra_dict=others)
            handle.id = state[0]
            return handle

        return build


FUNCTION, CELL, PARTIAL, HOOK_HANDLE = FunctionHandler(), CellHandler(), PartialHandler(), HookHandleHandler()
GETTER, VIEW = GetterHandler(), ViewHandler()
BUILDERS = (FUNCTION, CELL, PARTIAL, GETTER, VIEW, HOOK_HANDLE)
