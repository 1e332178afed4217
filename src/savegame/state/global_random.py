"""The global generators of Python, NumPy, torch and some native libraries, as one item."""

from __future__ import annotations

import base64
import importlib.util
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from savegame.arrays import import_torch, torch_devices
from savegame.format.manifest import Gap
from savegame.state import native_random
from savegame.state.objects import generators


class GlobalRandom:
    """The global generators, with `state_dict` and `load_state_dict`. Every checkpoint holds them.

    States are NumPy arrays throughout, so that reading them never needs torch.
    """

    def __init__(self) -> None:
        self.gaps: list[Gap] = []

    def state_dict(self) -> dict[str, Any]:
        """Return the states of Python's, NumPy's and C's generators, and of torch's, Numba's and OpenCV's if in use."""
        state: dict[str, Any] = {"python": generators.python_state(random), "numpy": np.random.get_state(legacy=False)}
        torch = sys.modules.get("torch")
        if torch is not None:
            state["torch"] = torch.get_rng_state().numpy()
            state.update(torch_devices.generator_states(torch))
        return state | native_random.states()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators to a `state` from `state_dict`."""
        native_random.set_states(state)  # first, since it may import a library
        if "torch" in state and _has_torch():
            torch = import_torch()
            torch.set_rng_state(torch.from_numpy(state["torch"]))
            self.gaps += (Gap("", text) for text in torch_devices.set_generator_states(torch, state))
        generators.set_python_state(random, state["python"])
        np.random.set_state(generators.checked(state["numpy"]))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the global generators back after others' code, whose draws would shift the run.

    The generators of GPUs are left alone.
    """
    torch = sys.modules.get("torch")
    python, numpy, tensor = random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch:
            torch.set_rng_state(tensor)


def read_generators() -> Any:
    """Return the states of the global generators, as JSON."""
    return _as_json(GlobalRandom().state_dict())


def write_generators(states: Any) -> None:
    GlobalRandom().load_state_dict(_from_json(states))


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"$": value.dtype.str, "bytes": base64.b64encode(zlib.compress(value.tobytes(), 1)).decode()}
    if isinstance(value, dict):
        return {key: _as_json(inner) for key, inner in value.items()}
    return [_as_json(inner) for inner in value] if isinstance(value, list) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict) and "$" in value:
        packed = base64.b64decode(value["bytes"])
        return np.frombuffer(bytearray(zlib.decompressobj().decompress(packed, 1 << 20)), value["$"])
    if isinstance(value, dict):
        return {key: _from_json(inner) for key, inner in value.items()}
    return [_from_json(inner) for inner in value] if isinstance(value, list) else value


def _has_torch() -> bool:
    return sys.modules["torch"] is not None if "torch" in sys.modules else bool(importlib.util.find_spec("torch"))
