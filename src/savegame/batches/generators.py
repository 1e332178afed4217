"""The random generators that a loader may draw from: the global ones, and those that its parts hold."""

from __future__ import annotations

import dis
import functools
import json
import random
import struct
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.state.objects import records

States = dict[str, bytes]

MAX_OBJECTS = 10_000  # that one search looks into, nearest first
MAX_ENTRIES = 64  # a longer container is taken for data, unless it holds datasets
_DATA = {int, float, bool, str, bytes, type(None), np.ndarray}
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names} - {"__main__"}  # their code names no generator of its own
_TWISTER = struct.Struct("<625I")


class Generators:
    """Each is named by the path along which it was found, which is the same in a restarted script."""

    def __init__(self, parts: Mapping[str, Any], *, in_worker: bool = False) -> None:
        torch = import_torch()
        self._found: dict[str, Any] = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        if not in_worker and torch.cuda.is_initialized():
            self._found.update({f"cuda{index}": one for index, one in enumerate(torch.cuda.default_generators)})
        for path, one in _search(parts):
            if not (in_worker and isinstance(one, torch.Generator) and one.device.type != "cpu"):
                self._found[path] = one

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def read(self, *, torch_only: bool = False) -> States:
        wanted = import_torch().Generator if torch_only else object
        return {name: state_of(one) for name, one in self._found.items() if isinstance(one, wanted)}

    def write(self, states: Mapping[str, bytes]) -> None:
        """Those that do not exist here are passed over."""
        for name in states.keys() & self._found.keys():
            set_state(self._found[name], states[name])


def is_generator(value: Any) -> bool:
    kinds = (random.Random, np.random.RandomState, np.random.Generator, import_torch().Generator)
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    """Bytes are quick to compare, and to send from a worker."""
    if generator is random or isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return _TWISTER.pack(*words) + json.dumps(gauss).encode()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _pack(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return _pack(generator.bit_generator.state)
    return bytes(generator.get_state().numpy())


def set_state(generator: Any, state: bytes) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate((3, _TWISTER.unpack_from(state), json.loads(state[_TWISTER.size :])))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_unpack(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _unpack(state)
    else:
        generator.set_state(import_torch().from_numpy(np.frombuffer(state, np.uint8).copy()))


def _pack(state: Mapping[str, Any]) -> bytes:
    """A line of JSON, and then the bytes of the arrays that it mentions."""
    arrays: list[bytes] = []

    def mention(array: np.ndarray) -> dict[str, Any]:
        arrays.append(array.tobytes())
        return {"dtype": array.dtype.str, "bytes": array.nbytes}

    return b"".join([json.dumps(state, default=mention).encode(), b"\n", *arrays])


def _unpack(state: bytes) -> Any:
    line, _, rest = state.partition(b"\n")

    def take(found: dict[str, Any]) -> Any:
        nonlocal rest
        if "dtype" not in found:
            return found
        own, rest = rest[: found["bytes"]], rest[found["bytes"] :]
        return np.frombuffer(own, found["dtype"])

    return json.loads(line, object_hook=take)


def _search(parts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    queue, seen = deque(parts.items()), dict[int, Any]()
    tensor = import_torch().Tensor
    while queue and len(seen) < MAX_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_generator(value):
            yield path, value
            continue
        for name, inner in _inside(value):
            if type(inner) not in _DATA and type(inner) is not tensor:
                queue.append((f"{path}.{name}", inner))


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    """What a value refers to. This runs none of its code, so no sample is loaded."""
    cls = type(value)
    if cls in (list, tuple):
        yield from enumerate(value) if may_hold_code(value) else ()
    elif issubclass(cls, dict):
        entries = dict.items(value) if may_hold_code(dict.values(value)) else ()
        yield from ((key, inner) for key, inner in entries if isinstance(key, str | int))
    elif cls is types.FunctionType:
        yield from _named_by(value)
    elif cls is types.MethodType:
        yield from (("self", value.__self__), ("function", value.__func__))
    elif cls is types.BuiltinMethodType:
        yield "self", value.__self__
    elif cls is functools.partial:
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif not issubclass(cls, type | types.ModuleType) and _package(cls) not in ("savegame", "logging"):
        yield from records.fields_of(value).items() if _has_fields(value) else ()
        for base in (base for base in cls.__mro__ if _package(base) not in _LIBRARIES):
            members = records.members_of(base).items()
            methods = ((name, one) for name, one in members if not name.startswith("__") or callable(one))
            yield from ((f"{base.__name__}.{name}", one) for name, one in methods if name != "__init__")


def _has_fields(value: Any) -> bool:
    if isinstance(value, tuple):
        return hasattr(type(value), "_fields")
    return bool(type(value).__dictoffset__) or records.is_pure_python(value.__class__)


def may_hold_code(values: Any) -> bool:
    return len(values) <= MAX_ENTRIES or isinstance(next(iter(values)), import_torch().utils.data.Dataset)


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    """Its closure, its defaults, and the globals that it uses, apart from other modules' functions."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    if _package(function) in _LIBRARIES:
        return
    yield "defaults", function.__defaults__
    for name in _global_names(function.__code__):
        value = function.__globals__.get(name)
        if type(value) is not types.FunctionType or value.__module__ == function.__module__:
            yield name, value


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"]
    inner = (name for one in code.co_consts if isinstance(one, types.CodeType) for name in _global_names(one))
    return tuple(dict.fromkeys([*names, *inner]))


def _package(named: Any) -> str:
    return str(named.__module__).partition(".")[0]
