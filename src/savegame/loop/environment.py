"""What a run's results depend on beside its state."""

from __future__ import annotations

import platform
import sys
from typing import Any

from savegame._version import __version__

_LIBRARIES = (
    *("numpy", "torch", "jax", "flax", "optax", "gymnasium", "mujoco", "ale_py", "Box2D"),
    *("stable_baselines3", "torchrl", "tensordict", "transformers", "rsl_rl", "mlagents.trainers", "ding", "lerobot"),
)


def describe_environment() -> dict[str, Any]:
    """Return the versions and the settings that affect results.

    This runs at every save, so it imports nothing and starts no device.
    """
    found: dict[str, Any] = {
        "savegame": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    if jax := sys.modules.get("jax"):
        found["jax x64"], found["jax matmul"] = jax.config.jax_enable_x64, str(jax.config.jax_default_matmul_precision)
    if torch := sys.modules.get("torch"):
        found["torch threads"] = torch.get_num_threads()
        # Kernels for another instruction set round differently, and a requeued job may land on any node.
        found["torch kernels"] = torch.backends.cpu.get_cpu_capability()
        if torch.cuda.is_initialized():
            found["gpu"] = torch.cuda.get_device_name()
    return found
