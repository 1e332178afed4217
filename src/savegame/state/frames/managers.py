"""The context managers of the `with` statements that are under way."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from savegame.arrays import import_torch
from savegame.state.objects import territory
from savegame.state.objects.lineage import is_a, module_of, package

_GENERATOR: Any = contextlib._GeneratorContextManager
# torch's modes belong to the thread, so they are entered again. These attributes are their arguments.
_MODES = {
    **dict.fromkeys(("no_grad", "enable_grad"), ()),
    **dict.fromkeys(("set_grad_enabled", "inference_mode"), ("mode",)),
    "autocast": ("device", "fast_dtype", "_enabled", "_cache_enabled"),
}
_OF_GRADIENTS = ("no_grad", "enable_grad", "set_grad_enabled")  # these also save the mode that they end with


def state_of(manager: Any) -> tuple[Any, ...] | None:
    """Return what is saved of it. None if it may have changed the process in a way that is not known."""
    cls = type(manager)
    if mode := package(cls) == "torch" and next((name for name in _MODES if is_a(manager, f"torch.{name}")), None):
        outside = [manager.prev] if mode in _OF_GRADIENTS else []
        return mode, *(getattr(manager, name) for name in _MODES[mode]), *outside
    if cls is _GENERATOR:
        return "generator", manager.gen
    if cls is contextlib.nullcontext:
        return ("nothing",)
    is_saved = territory.is_users(module_of(cls)) or is_a(manager, "tqdm.tqdm") or is_a(manager, "_io._IOBase")
    return ("object", manager) if is_saved else None


def is_mode(state: tuple[Any, ...]) -> bool:
    return state[0] in _MODES


def enter(state: tuple[Any, ...]) -> Any:
    """Return the manager as it was inside its block."""
    name, *arguments = state
    if is_mode(state):
        manager = getattr(import_torch(), name)(*arguments[: len(_MODES[name])])
        manager.__enter__()
        for outside in arguments[len(_MODES[name]) :]:
            manager.prev = outside
        return manager
    if name == "generator":
        manager = object.__new__(_GENERATOR)
        manager.gen = arguments[0]
        return manager
    return arguments[0] if arguments else contextlib.nullcontext()


def set_grad_mode(is_on: bool) -> None:
    if is_on != modes_now()[0]:
        import_torch().set_grad_enabled(is_on)


def modes_now() -> tuple[bool, bool]:
    """Return whether torch records gradients, and whether it is in another mode."""
    if (torch := sys.modules.get("torch")) is None:
        return True, False
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled()
