"""Random generators, and those classes of the standard library that are more than their attributes."""

from __future__ import annotations

import array
import contextvars
import ctypes
import gc
import io
import multiprocessing
import random
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from savegame.format.graph import Node
from savegame.state.kinds.base import MISSING, Captured, Handler, Kind, Place, Saved, Scope
from savegame.state.objects import generators, values
from savegame.state.objects.lineage import inherits, member, short_name

_WEAK = {cls.__name__: cls for cls in (weakref.WeakValueDictionary, weakref.WeakKeyDictionary, weakref.WeakSet)}


def kind_of(cls: type) -> Kind | None:
    exact = (random.Random, np.random.RandomState, getattr(sys.modules.get("torch"), "Generator", 0))
    if any(cls is known for known in exact) or inherits(cls, [np.random.Generator, np.random.BitGenerator]):
        return Kind("object", refine=lambda value: GENERATOR if generators.kind_of(value) else None)  # type: ignore[arg-type,return-value]
    if any(cls is known for known in _WEAK.values()):
        return _WEAK_CONTAINER
    if small := next((handler for known, handler in _SMALL.items() if cls is known), None):
        return Kind("object", refine=lambda value: small if _is_readable(value) else None)  # type: ignore[arg-type,return-value]
    if inherits(cls, [ctypes.Array]) and getattr(member(cls, "_type_"), "_type_", "P") in set("bBhHiIlLqQfd?"):
        return _NUMBERS
    return SHARED_NUMBER if short_name(cls) == "multiprocessing.Synchronized" else None


class RandomGeneratorHandler(Handler):
    """In place of a class it has a name such as "Generator/PCG64", which says whose state it can take."""

    name = "generator"
    place = Place.LOOSE
    builds = True
    per_rank = True

    def scope(self, outer: Scope) -> Scope:
        return _OPAQUE

    def class_name(self, obj: Any) -> str:
        return str(generators.kind_of(obj))

    def capture(self, obj: Any, scope: Scope) -> Captured:
        name = next((name for name, one in generators.global_ones().items() if one is obj), None)
        return Captured(generators.state_of(obj), None if name is None else {"global": name})

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        kind = node.class_name
        return lambda state: generators.build(kind, values.checked(state))

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        generators.set_state(obj, values.checked(state))
        return obj


class WeakContainerHandler(Handler):
    """What only such a container holds after a restore is dropped at once, as it would have been."""

    name = "weak"
    place = Place.COPY
    builds = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(list(obj) if type(obj) is weakref.WeakSet else list(obj.items()))

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        return _WEAK.get(node.class_name.partition(":")[2])

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj.clear()
        obj.update(state)
        return obj


class SharedNumberHandler(Handler):
    """A `multiprocessing.Value`. TorchRL's buffers keep their lengths and cursors in those."""

    name = "shared number"
    builds = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured({"type": obj.get_obj()._type_, "value": obj.get_obj().value})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return lambda state: multiprocessing.Value(str(state["type"]), state["value"])

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj.value = state["value"]
        return obj


class SmallHandler(Handler):
    """A native object that one call reads, and one call writes. `make` gives an empty one that fits a state."""

    builds = True

    def __init__(
        self, name: str, read: Callable[[Any], Any], write: Callable[[Any, Any], object], make: Callable[[Any], Any]
    ) -> None:
        self.name, self._read, self._write, self._make = name, read, write, make

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(self._read(obj))

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return lambda state: self.restore(self._make(state), state, {})

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        self._write(obj, state)
        return obj


def _write_array(numbers: Any, state: Any) -> None:
    numbers[:] = array.array(*state)


def _read_variable(variable: Any) -> tuple[Any, ...]:
    return (variable.name, variable.get()) if variable in contextvars.copy_context() else (variable.name,)


def _write_local(local: Any, state: dict[str, Any]) -> None:
    vars(local).clear()
    vars(local).update(state)


def holdings(value: Any) -> tuple[Any, ...]:
    """Return what a ContextVar holds, or the dict of each thread that has put something into a thread-local."""
    if type(value) is contextvars.ContextVar:
        return _read_variable(value)
    tables = (one for one in gc.get_referents(value) if type(one) is dict)
    return tuple(own for table in tables for own in list(table.values()) if type(own) is dict and own)


def _is_readable(value: Any) -> bool:
    if type(value) is threading.local:  # what other threads have in it could not be given back to them
        return all(own is vars(value) for own in holdings(value))
    if type(value) is Future:
        return value.done() and not value.cancelled() and value.exception() is None
    return not getattr(value, "closed", False)


def _finish(future: Future[Any], result: Any) -> None:
    future.__init__()  # type: ignore[misc]
    future.set_result(result)


def _in_memory(cls: Any) -> SmallHandler:
    return SmallHandler(cls.__name__, cls.__getstate__, cls.__setstate__, lambda state: cls())


_SMALL: dict[Any, SmallHandler] = {
    threading.Event: SmallHandler(
        "event",
        threading.Event.is_set,
        lambda one, is_set: one.set() if is_set else one.clear(),
        lambda _: threading.Event(),
    ),
    array.array: SmallHandler(
        "array.array", lambda one: (one.typecode, one.tobytes()), _write_array, lambda state: array.array(state[0])
    ),
    np.random.SeedSequence: SmallHandler(
        "SeedSequence",
        lambda one: one.state,
        lambda one, state: one.__init__(**generators.seed_sequence(values.checked(state)).state),
        lambda _: np.random.SeedSequence(0),
    ),
    contextvars.ContextVar: SmallHandler(
        "ContextVar",
        _read_variable,
        lambda one, state: state[1:] and one.set(state[1]),
        lambda state: contextvars.ContextVar(state[0]),
    ),
    threading.local: SmallHandler(
        "thread local", lambda one: dict(vars(one)), _write_local, lambda _: threading.local()
    ),
    Future: SmallHandler("Future", Future.result, _finish, lambda _: Future()),
    io.StringIO: _in_memory(io.StringIO),
    io.BytesIO: _in_memory(io.BytesIO),
}
_NUMBERS = SmallHandler(  # as from `multiprocessing.RawArray`
    "ctypes array",
    lambda one: np.ctypeslib.as_array(one).copy(),
    lambda one, state: np.copyto(np.ctypeslib.as_array(one), state),
    lambda state: np.ctypeslib.as_ctypes(np.empty_like(state)),
)
_OPAQUE = Scope(private=True, opaque=True)
GENERATOR, _WEAK_CONTAINER, SHARED_NUMBER = RandomGeneratorHandler(), WeakContainerHandler(), SharedNumberHandler()
BUILDERS = (GENERATOR, _WEAK_CONTAINER, SHARED_NUMBER, _NUMBERS, *_SMALL.values())
