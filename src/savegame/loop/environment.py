"""What a run's results depend on beside its state."""

from __future__ import annotations

import platform
import sys
from typing import Any

from savegame._version import __version__

_LIBRARIES = ("numpy", "torch", "gymnasium", "mujoco", "ale_py")


def describe_environment() -> dict[str, Any]:
    found: dict[str, Any] = {"savegame": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    if torch := sys.modules.get("torch"):
        found["torch threads"] = torch.get_num_threads()
    return found
