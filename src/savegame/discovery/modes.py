"""The *modes* of its thread that a loop may switch for good: torch's gradients, and NumPy's handling of errors.

They are saved as a variable of the loop, because only a loop that savegame has found resumes at the very place of its
save. A call of `Checkpointer.step` may lie in a `with` block that the call of `resume` does not.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from savegame.discovery.places import Location
from savegame.state.frames import managers
from savegame.state.kinds.base import MISSING

_GRADIENTS = "gradients"


class Modes(Location):
    """Holds the modes that differ from those of the loop's start, and is unbound while none does."""

    def __init__(self) -> None:
        self._first = _modes_now()

    def read(self) -> Any:
        return {name: mode for name, mode in _modes_now().items() if mode != self._first.get(name, True)} or MISSING

    def write(self, value: Any) -> None:
        managers.set_grad_mode(value.get(_GRADIENTS, self._first.get(_GRADIENTS, True)))
        np.seterr(**{name: value.get(name, self._first[name]) for name in np.geterr()})


def _modes_now() -> dict[str, Any]:
    """Leave gradients out in inference mode, which hides how they are outside its block."""
    torch = sys.modules.get("torch")
    is_known = torch is not None and not torch.is_inference_mode_enabled()
    return {**np.geterr(), _GRADIENTS: managers.modes_now()[0]} if is_known else dict(np.geterr())
