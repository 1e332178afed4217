"""Random generators of Python, NumPy and torch as plain state, and back."""

from __future__ import annotations

import array
import random
import sys
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.state.objects.lineage import class_name, imported, inherits
from savegame.state.objects.records import fields_of

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def kind_of(value: Any) -> str | None:
    """Return a name such that one generator can take another's state exactly when their names are equal."""
    cls = type(value)
    if cls is random.Random:
        return "python"
    if cls is np.random.Generator:
        return _numpy_kind("Generator", value.bit_generator)
    if cls is np.random.RandomState:
        return _numpy_kind("RandomState", value._bit_generator)
    if inherits(cls, [np.random.Generator]) and not fields_of(value):  # a subclass that adds methods, as gym's does
        return (kind := _numpy_kind("Generator", value.bit_generator)) and f"{kind}/{class_name(cls)}"
    if isinstance(value, np.random.BitGenerator):
        return _numpy_kind("BitGenerator", value)
    torch = sys.modules.get("torch")
    return f"torch/{value.device.type}" if torch is not None and cls is torch.Generator else None


def global_ones() -> dict[str, Any]:
    """Return the generators behind the functions of `random`, NumPy and torch, which other objects may hold too."""
    numpy, torch = vars(np.random.mtrand)["_rand"], sys.modules.get("torch")
    found = {"python": vars(random)["_inst"], "numpy": numpy, "numpy bits": numpy._bit_generator}
    return found if torch is None else {**found, "torch": torch.default_generator}


def _numpy_kind(outer: str, bits: Any) -> str | None:
    return f"{outer}/{type(bits).__name__}" if type(bits).__name__ in _BIT_GENERATORS else None


def python_state(source: Any) -> dict[str, Any]:
    """Return the state of a `random.Random`, or of the `random` module."""
    version, words, gauss = source.getstate()
    return {"version": version, "words": np.array(array.array("I", words), np.uint32), "gauss": gauss}


def set_python_state(target: Any, state: dict[str, Any]) -> None:
    target.setstate((state["version"], tuple(state["words"].tolist()), state["gauss"]))


def state_of(value: Any) -> dict[str, Any]:
    if isinstance(value, random.Random):
        return python_state(value)
    if isinstance(value, np.random.RandomState):
        return dict(value.get_state(legacy=False))
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        seeds = bits._seed_seq  # `spawn` draws on it
        return {"bits": bits.state, "seeds": seeds.state if type(seeds) is np.random.SeedSequence else None}
    return {"bytes": value.get_state().numpy(), "device": str(value.device)}


def set_state(value: Any, state: dict[str, Any]) -> None:
    if isinstance(value, random.Random):
        set_python_state(value, state)
    elif isinstance(value, np.random.RandomState):
        value.set_state(checked(state))
    elif isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        if state["seeds"] is not None:
            bits.__init__(seed_sequence(state["seeds"]))  # the only way to replace it that every NumPy has
        bits.state = checked(state["bits"])
    else:
        value.set_state(import_torch().from_numpy(state["bytes"]))


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """Return a generator's state, or raise if its position is out of range.

    NumPy takes any position in a generator's buffer, and then reads memory there.
    """
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's position is out of range")
    return state


def seed_sequence(state: dict[str, Any]) -> np.random.SeedSequence:
    if state["pool_size"] > 1024:
        raise ValueError("seed pool too large")
    return np.random.SeedSequence(**state)


def copy_of(value: Any) -> Any:
    """Return a copy of a generator. Unlike `deepcopy` on an old NumPy, this keeps the seed."""
    return build(str(kind_of(value)), state_of(value))


def build(kind: str, state: dict[str, Any]) -> Any:
    outer, inner, subclass = f"{kind}//".split("/")[:3]
    value: Any
    if outer == "python":
        value = random.Random(0)
    elif outer == "torch":
        value = import_torch().Generator(state["device"])
    elif inner in _BIT_GENERATORS:
        bits = getattr(np.random, inner)(0)
        wrappers: dict[str, Any] = {"Generator": np.random.Generator, "RandomState": np.random.RandomState}
        value = bits if outer == "BitGenerator" else wrappers[outer](bits)
        if issubclass(type(cls := imported(subclass)), type) and inherits(cls, [np.random.Generator]):
            value = np.random.Generator.__new__(cls)
            np.random.Generator.__init__(value, bits)
    else:
        raise ValueError(f"unknown generator {kind!r}")
    set_state(value, state)
    return value
