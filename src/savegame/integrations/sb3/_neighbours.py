"""The other callbacks of a `learn` call, whose counters decide when they act."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback

# What the stock callbacks change as they run.
_STATE = (
    *("n_calls", "last_time_trigger", "n_episodes", "no_improvement_evals", "last_best_mean_reward"),
    *("best_mean_reward", "last_mean_reward"),
    *("evaluations_results", "evaluations_timesteps", "evaluations_length", "evaluations_successes"),
)


def walk(callback: Any) -> Iterator[Any]:
    """Yield a callback and all below it."""
    if isinstance(callback, BaseCallback):
        yield callback
        fields = vars(callback)
        for inner in (*fields.get("callbacks", ()), fields.get("callback"), fields.get("callback_on_new_best")):
            yield from walk(inner)


def after_all_have_started(ours: Any, action: Callable[[], None]) -> None:
    """Call `action` once the callbacks after ours have started too, since they may reset what is to be restored.

    The progress bar is not waited for: it counts the steps that are left.
    """
    last = ours.locals.get("callback")
    while isinstance(last, CallbackList):
        last = next((inner for inner in reversed(last.callbacks) if not isinstance(inner, ProgressBarCallback)), None)
    if last is None or any(inner is ours for inner in walk(last)):
        action()
        return

    def start(*arguments: Any) -> None:
        del vars(last)["on_training_start"]
        last.on_training_start(*arguments)
        action()

    vars(last)["on_training_start"] = start


class Counters:
    """The counters of callbacks, by class and order, so that one can be added or dropped between restarts."""

    def __init__(self, callbacks: list[Any]) -> None:
        seen: collections.Counter[str] = collections.Counter()
        self._by_name = {}
        for callback in callbacks:
            name = type(callback).__name__
            self._by_name[f"{name}_{seen[name]}"] = callback
            seen[name] += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {field: value for field, value in vars(callback).items() if field in _STATE}
            for name, callback in self._by_name.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._by_name.keys():
            vars(self._by_name[name]).update(state[name])
