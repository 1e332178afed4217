"""Whose code something is: the user's, a library's, or part of the platform that savegame has kinds for."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from savegame.state.objects import records

_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
# Their own variables describe the process. What a run changes in them is in their objects, or is a global generator.
_PLATFORM = frozenset(
    (
        *("savegame", "numpy", "torch", "torchrl", "tensordict", "triton", "jax", "jaxlib", "flax", "optax", "numba"),
        *("gymnasium", "mujoco", "ale_py", "transformers", "accelerate", "lightning", "stable_baselines3"),
        *("warp", "genesis", "quadrants"),
    )
)
# They show or log a run.
OUTPUT_PACKAGES = frozenset(
    ("tqdm", "rich", "wandb", "tensorboard", "tensorboardX", "loguru", "mlflow", "threading", "concurrent")
)

_others_modules: dict[int, Any] = {}  # by `id`: those known not to be the user's. Frameworks bring thousands.


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    PLATFORM = enum.auto()


def owner_of(namespace: dict[str, Any], own_packages: Container[str] = ()) -> Owner:
    """Return who wrote the code that has these globals. `own_packages` are the user's even if they are installed."""
    name, file = name_of(namespace), namespace.get("__file__")
    if name == "__main__" or name.partition(".")[0] in own_packages:
        return Owner.USER
    is_imported = sys.modules.get(name) is not None and "__path__" not in namespace
    return _owner(name, file if type(file) is str else None, is_imported)


def owner_of_module(name: str, own_packages: Container[str] = ()) -> Owner:
    module = sys.modules.get(name)
    return owner_of({"__name__": name} if module is None else records.dict_of(module), own_packages)


def is_users(module: str) -> bool:
    return module in sys.modules and owner_of_module(module) is Owner.USER


def users_modules() -> Iterator[dict[str, Any]]:
    """Yield the globals of each."""
    for module in [module for module in list(sys.modules.values()) if id(module) not in _others_modules]:
        namespace = records.dict_of(module)
        if "__name__" in namespace and owner_of(namespace) is Owner.USER:
            yield namespace
        elif "__file__" in namespace:
            _others_modules[id(module)] = module


def name_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).replace("__mp_main__", "__main__")


@functools.cache
def _owner(name: str, file: str | None, is_imported: bool) -> Owner:
    top = name.partition(".")[0]
    if top in _PLATFORM or top in OUTPUT_PACKAGES:
        return Owner.PLATFORM
    if file is None:  # it is built in, a folder of modules, or made by a library
        return Owner.PLATFORM if is_imported or top.lstrip("_") in sys.stdlib_module_names else Owner.LIBRARY
    if f"-packages{os.sep}" in file:
        return Owner.LIBRARY
    if file.startswith(_STANDARD):
        return Owner.PLATFORM
    return Owner.LIBRARY if _is_installed(file, top) else Owner.USER


def _is_installed(file: str, top: str) -> bool:
    """Return True if pip put it there, as `pip install --target` does outside site-packages."""
    parents = Path(file).parents
    return top in _installed_in(next((folder.parent for folder in parents if folder.name == top), parents[0]))


@functools.cache
def _installed_in(root: Path) -> set[str]:
    lines = (line for record in root.glob("*.dist-info/RECORD") for line in record.read_text("utf-8").splitlines())
    return {line.partition(",")[0].partition("/")[0].removesuffix(".py") for line in lines}


def frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """Yield a frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back
