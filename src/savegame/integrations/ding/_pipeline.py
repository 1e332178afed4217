"""Finds the state that a task's middleware holds. Most middleware is a closure, and shows it in no other way.

The *maker* of a middleware is the function that returned it, or else the function or class that it is.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ding.data.buffer import Buffer
from ding.envs import BaseEnvManager
from ding.framework.task import Task
from ding.policy import Policy

from savegame.integrations import Adapter

# The variables of DI-engine's own closures that are state, by the function that made them.
_VARIABLES = {"rolloutor": ("env_episode_id", "current_id"), "use_time_check": ("use_count",)}
_LONGEST = 64  # a longer container holds data, not middleware


@dataclass
class Parts:
    """What the middleware holds, in the order of the pipeline, which gives them the same names in every process."""

    callables: list[Any] = field(default_factory=list)
    buffers: list[Any] = field(default_factory=list)
    envs: list[Any] = field(default_factory=list)
    reward_models: list[Any] = field(default_factory=list)
    cells: list[tuple[str, Any]] = field(default_factory=list)

    def made_by(self, maker: str) -> list[Any]:
        return [middleware for middleware in self.callables if maker_of(middleware) == maker]


def maker_of(middleware: Any) -> str:
    """Return the name of its maker."""
    return str(getattr(middleware, "__qualname__", type(middleware).__qualname__)).partition(".")[0]


def find(middleware: Iterable[Any]) -> Parts:
    parts, seen = Parts(), {}
    pending = list(middleware)[::-1]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            pending += _visit(value, parts)[::-1]
    return parts


def _visit(value: Any, parts: Parts) -> list[Any]:
    """Note the value, and return what to look at next."""
    if isinstance(value, Buffer):
        parts.buffers.append(value)
        return list(value._middleware)
    if isinstance(value, BaseEnvManager):
        parts.envs.append(value)
    elif any(base.__name__ == "BaseRewardModel" for base in type(value).__mro__):
        parts.reward_models.append(value)
    elif isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _LONGEST else []
    elif isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    elif isinstance(value, Adapter):  # what it holds is the user's to name
        parts.callables.append(value)
    elif inspect.ismethod(value):
        return [] if isinstance(value.__self__, Policy | Task) else [getattr(value.__self__, "__dict__", None)]
    elif inspect.isfunction(value):
        parts.callables.append(value)
        return _enclosed(value, parts)
    elif callable(value) and not inspect.isclass(value) and not hasattr(type(value), "named_parameters"):
        parts.callables.append(value)
        return list(getattr(value, "__dict__", {}).values())
    return []


def _enclosed(function: Any, parts: Parts) -> list[Any]:
    found = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
        if name in _VARIABLES.get(maker_of(function), ()) and not any(cell is known for _, known in parts.cells):
            parts.cells.append((name, cell))
    return found


class ClosureVariables:
    """An item of closures' variables, such as the number that the next episode gets."""

    def __init__(self, cells: list[tuple[str, Any]]) -> None:
        self._cells = {f"{name}_{index}": cell for index, (name, cell) in enumerate(cells)}

    def state_dict(self) -> dict[str, Any]:
        return {name: cell.cell_contents for name, cell in self._cells.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._cells.keys() & state.keys():
            self._cells[name].cell_contents = state[name]
