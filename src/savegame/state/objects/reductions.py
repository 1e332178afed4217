"""Native objects that say what their state is, as those of Cython, pybind11 and PyO3 do for the sake of pickle.

Exceptions are saved in the same way, without their tracebacks.

A *reduction* is that state, with the arguments of the class's `__new__`. Both must be plain data. Nothing is unpickled:
the function that `__reduce__` names is never stored, and only the class's own `__new__` and `__setstate__` are called.
"""

from __future__ import annotations

import copyreg
import types
from typing import Any

import numpy as np

from savegame.state.objects import records, territory
from savegame.state.objects.lineage import bases, inherits, member, module_of, per_class

_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray)
_DEEPEST = 16


@per_class
def has_setstate(cls: type) -> bool:
    """Return True for a class whose `__setstate__` is native, and is the user's or a library's.

    Those of Python and of the frameworks may stand for a part of the process, or run code that is in their state.
    """
    if inherits(cls, [BaseException]):
        return _is_plain_exception(cls)
    owner = next((base for base in bases(cls) if "__setstate__" in records.members_of(base)), None)
    if owner is None or type(member(cls, "__setstate__")) is types.FunctionType or member(cls, "__del__") is not None:
        return False
    return territory.owner_of_module(module_of(owner)) is not territory.Owner.PLATFORM


def _is_plain_exception(cls: type) -> bool:
    """Return True if its objects have only their arguments and attributes, unlike those of `OSError`."""
    native = next(base for base in bases(cls) if module_of(base) == "builtins")
    return native.__basicsize__ == BaseException.__basicsize__ and member(cls, "__new__") is member(native, "__new__")


def reduction_of(value: Any, depth: int = 0) -> dict[str, Any] | None:
    """Return an object's reduction and its attributes, or None if it has none or they are not plain."""
    try:
        if isinstance(value, BaseException):  # its traceback is a place in this process
            arguments, state = value.args, dict[str, Any]() if value.__cause__ is None else None
        else:
            arguments, state = _arguments_and_state(type(value), *value.__reduce_ex__(2))
    except Exception:  # Cython gives every class these methods, and has them raise where it cannot pickle
        return None
    found = {"arguments": arguments, "native_state": state, "attributes": records.fields_of(value)}
    return found if state is not None and _is_plain(found, depth) else None


def _arguments_and_state(cls: Any, make: Any, arguments: Any, state: Any = None, *items: Any) -> tuple[Any, Any]:
    """Read what `__reduce__` gave. The state is None if `make` would do more than the class's `__new__` does."""
    if any(one is not None for one in items):
        return (), None
    if make is cls:
        return arguments, state if cls.__init__ is object.__init__ else None
    if arguments[0] is not cls:
        return (), None
    if make.__name__.startswith("__pyx_unpickle_"):  # its arguments are the class, a checksum and perhaps the state
        return (), arguments[2] if state is None else state
    return arguments[1:], state if make is vars(copyreg)["__newobj__"] or len(arguments) == 1 else None


def _is_plain(value: Any, depth: int) -> bool:
    cls = type(value)
    if cls in _SCALARS or cls is np.ndarray or issubclass(cls, np.generic):
        return cls in _SCALARS or not value.dtype.hasobject
    if depth > _DEEPEST:
        return False
    if cls in (tuple, list, set, frozenset, dict):
        return all(_is_plain(inner, depth + 1) for inner in ([*value, *value.values()] if cls is dict else value))
    return has_setstate(cls) and reduction_of(value, depth + 1) is not None


def build(cls: Any, reduction: dict[str, Any]) -> Any:
    return _filled(cls.__new__(cls, *reduction["arguments"]), reduction)


def _filled(value: Any, reduction: dict[str, Any]) -> Any:
    value.__setstate__(reduction["native_state"])
    return records.set_fields(value, reduction["attributes"])


def refill(value: Any, reduction: dict[str, Any]) -> Any:
    """Return the object with this state, or a new one if it cannot take another."""
    live = reduction_of(value)
    # To pybind11 and nanobind, which have metaclasses, `__setstate__` is a constructor. It works only once.
    if type(type(value)) is type and live is not None and _are_same(live["arguments"], reduction["arguments"]):
        return _filled(value, reduction)
    return value if _are_same(live, reduction) else build(type(value), reduction)


def _are_same(one: Any, other: Any) -> bool:
    cls = type(one)
    if cls is not type(other):
        return False
    if cls is dict:
        return _are_same(list(one.items()), list(other.items()))
    if cls in (tuple, list):
        return len(one) == len(other) and all(map(_are_same, one, other))
    if cls is np.ndarray or issubclass(cls, np.generic):
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    if has_setstate(cls):
        return _are_same(reduction_of(one), reduction_of(other))
    return repr(one) == repr(other) if cls in (float, complex) else bool(one == other)
