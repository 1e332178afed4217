"""What all of torch's accelerators have in common: queued work, and a generator each."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from savegame.errors import UnsupportedValueError

_TYPES = ("cuda", "xpu", "mps")


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UnsupportedValueError("This holds torch values, but torch is not installed: pip install torch") from None
    return torch


def name_of(tensor: Any) -> str:
    return "cpu" if tensor.is_cpu else str(tensor.device)


def copy(target: Any, source: Any, *, wait: bool) -> None:
    target.copy_(source, non_blocking=not wait)


def _in_use(torch: Any) -> Iterator[str]:
    """Yield the types of device that this process has started. Asking the others anything would start them."""
    for name in _TYPES:
        if torch.backends.mps.is_available() if name == "mps" else _has_started(getattr(torch, name, None)):
            yield name


def _has_started(module: Any) -> bool:
    return module is not None and module.is_initialized()


def wait_for_devices() -> None:
    """Wait for the work on every stream of every device in use. Any of it may write to a tensor, or to host memory."""
    torch = sys.modules.get("torch")
    for name in _in_use(torch) if torch else ():
        module = getattr(torch, name)
        if name == "mps":
            module.synchronize()
            continue
        for index in range(module.device_count()):
            # A context on a GPU that belongs to another rank would take hundreds of megabytes there.
            if name != "cuda" or import_torch()._C._cuda_hasPrimaryContext(index):
                module.synchronize(index)


def generator_states(torch: Any) -> dict[str, list[np.ndarray]]:
    """Return the state of each device's global generator, by the type of device."""
    return {
        name: [state.numpy() for state in ([torch.mps.get_rng_state()] if name == "mps" else _all_states(torch, name))]
        for name in _in_use(torch)
    }


def _all_states(torch: Any, name: str) -> Any:
    return getattr(torch, name).get_rng_state_all()


def set_generator_states(torch: Any, saved: Mapping[str, Any]) -> list[str]:
    """Restore what `generator_states` gave. Return a sentence for each type of device of which some are missing."""
    missing = []
    for name in (name for name in _TYPES if saved.get(name)):
        module: Any = getattr(torch, name, None)
        states = [torch.from_numpy(array) for array in saved[name]]
        if name == "mps":
            if present := int(torch.backends.mps.is_available()):
                module.set_rng_state(states[0])
        elif present := module.device_count() if module and module.is_available() else 0:
            module.init()  # or else a `manual_seed` that is still queued would run after the states are set
            for index, state in enumerate(states[:present]):
                module.set_rng_state(state, index)
        if len(states) > present:
            missing.append(f"the generators of {len(states)} {name.upper()} devices were saved, and {present} are here")
    return missing
