"""The random generators that a loader may draw from: the global ones, and those that its parts hold."""

from __future__ import annotations

import json
import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from savegame.arrays import bulk, import_torch
from savegame.state import native_random
from savegame.state.census.survey import Survey

States = dict[str, bytes]

_TWISTER = struct.Struct("<625I")


class Generators:
    """The global generators, and those in a survey. Their labels are the same in a restarted script."""

    def __init__(self, survey: Survey, *, in_worker: bool = False) -> None:
        torch = import_torch()
        self._found: dict[str, Any] = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        if not in_worker and torch.cuda.is_initialized():
            self._found.update({f"cuda{index}": one for index, one in enumerate(torch.cuda.default_generators)})
        self._found.update(native_random.GENERATORS if in_worker else {})
        self._globals = set(self._found)
        self._ids = set(map(id, (*self._found.values(), vars(random)["_inst"], vars(np.random.mtrand)["_rand"])))
        groups = bulk.by_class(survey.objects) if survey.objects else []
        kinds = (alike for _, _, alike in groups if is_generator(alike[0]))
        for one in (one for alike in kinds for one in alike if id(one) not in self._ids):
            if not (in_worker and isinstance(one, torch.Generator) and one.device.type != "cpu"):
                self._found[f"loader.{survey.register.label(survey.register.index[id(one)])}"] = one
                self._ids.add(id(one))
        self._torchs = {name: one for name, one in self._found.items() if isinstance(one, torch.Generator)}

    def has(self, value: Any) -> bool:
        return id(value) in self._ids

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def read(self, *, torch_only: bool = False) -> States:
        return {name: state_of(one) for name, one in (self._torchs if torch_only else self._found).items()}

    def read_own(self) -> States:
        """Leave out the global ones."""
        return {name: state_of(one) for name, one in self._found.items() if name not in self._globals}

    def write(self, states: Mapping[str, bytes]) -> None:
        """Set the generators to these states, passing over those that do not exist here."""
        for name in states.keys() & self._found.keys():
            set_state(self._found[name], states[name])


def is_generator(value: Any) -> bool:
    kinds = (random.Random, np.random.RandomState, np.random.Generator, import_torch().Generator)
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> bytes:
    """Return a generator's state as bytes, which are quick to compare, and to send from a worker."""
    if generator is random or isinstance(generator, random.Random):
        _, words, gauss = generator.getstate()
        return _TWISTER.pack(*words) + json.dumps(gauss).encode()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _pack(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return _pack(generator.bit_generator.state)
    if isinstance(generator, native_random.NativeGenerator):
        return b"" if (state := generator.read()) is None else state.tobytes()
    return bytes(generator.get_state().numpy())


def set_state(generator: Any, state: bytes) -> None:
    if generator is random or isinstance(generator, random.Random):
        generator.setstate((3, _TWISTER.unpack_from(state), json.loads(state[_TWISTER.size :])))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_unpack(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _unpack(state)
    elif isinstance(generator, native_random.NativeGenerator):
        if state:
            generator.write(np.frombuffer(state, np.uint8))
    else:
        generator.set_state(import_torch().from_numpy(np.frombuffer(state, np.uint8).copy()))


def _pack(state: Mapping[str, Any]) -> bytes:
    """Return a line of JSON, followed by the bytes of the arrays that it mentions."""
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
