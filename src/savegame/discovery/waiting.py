"""Tells which call in its source a frame is waiting for.

A *stop* is a place in a function from which it can go on (`state/frames/stops.py`).
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import types
from typing import Any

from savegame.state.frames import continuing, routines, slots, stops
from savegame.state.frames.continuing import CannotGoOn
from savegame.state.kinds.base import MISSING
from savegame.state.objects import records
from savegame.state.objects.lineage import member


def stop_of(frame: types.FrameType, body: list[ast.stmt], called: types.FrameType) -> stops.Stop:
    """Return the stop at which `frame` waits for `called`.

    `body` is the frame's. What `called` returns must be the very result of the call.
    """
    if routines.is_rest(called.f_code):
        return continuing.hook_of(frame).rest.stop
    here = (one for one in stops.stops_in(body) if isinstance(one.node, ast.Call) and one.spans(frame.f_lineno))
    found = [stop for stop in here if _leads_to(stop.node.func, frame, called.f_code)]  # type: ignore[union-attr]
    if len(found) != 1:
        raise CannotGoOn(f"was called in a way that cannot be repeated, at line {frame.f_lineno}")
    return found[0]


def _leads_to(callee: ast.expr, frame: types.FrameType, code: types.CodeType) -> bool:
    value = _value_of(callee, frame)
    if value is MISSING:  # such as `super().train`, or the result of a property
        return getattr(callee, "attr", None) == code.co_name
    for _ in range(8):
        if type(value) is types.FunctionType:
            return value.__code__ is code
        if type(value) is functools.partial:
            value = value.func
        elif type(value) in (types.MethodType, staticmethod, classmethod):
            value = value.__func__
        else:
            value = member(type(value), "__call__")
    return False


def _value_of(node: ast.expr, frame: types.FrameType) -> Any:
    """Return the value of a name with attributes and indexes, as far as that runs none of the program's code."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        own = slots.variables_of(frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else {}
        value = own[node.id] if node.id in own else frame.f_globals.get(node.id, vars(builtins).get(node.id, MISSING))
        return getattr(value, "cell_contents", MISSING) if type(value) is types.CellType else value
    if not isinstance(node, ast.Attribute | ast.Subscript) or (owner := _value_of(node.value, frame)) is MISSING:
        return MISSING
    if isinstance(node, ast.Attribute):
        found = inspect.getattr_static(
            owner, node.attr, records.dict_of(owner).get("_modules", {}).get(node.attr, MISSING)
        )
        return found if callable(found) or not hasattr(type(found), "__set__") else MISSING
    key = _value_of(node.slice, frame)
    if type(owner) is dict and type(key) in (int, str):
        return owner.get(key, MISSING)
    return owner[key] if type(owner) in (list, tuple) and type(key) is int and 0 <= key < len(owner) else MISSING
