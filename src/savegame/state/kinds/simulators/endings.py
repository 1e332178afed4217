"""Ends an episode that could not be replayed, as a time limit would.

The script still holds that episode's last observation. A step of any other episode would not follow from it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.state.objects.lineage import is_a

Call = Callable[..., Any]  # calls a method of the env, by its name


def can_end(env: Any, *, is_vector: bool) -> bool:
    return is_a(env, "gymnasium.Env") or (is_vector and (is_a(env, "gymnasium.VectorEnv") or is_a(env, "gym.Env")))


def observation_in(result: Any) -> tuple[Any, Any]:
    """Return the observation and the info of a step or a reset."""
    return (result[0], result[-1]) if type(result) is tuple else (result, {})


class Ending:
    """Stands in for the env's `step` until a new episode has begun. `held` is the last observation and its info."""

    def __init__(self, env: Any, held: tuple[Any, Any], *, is_vector: bool) -> None:
        self._held, self._is_vector = held, is_vector
        self._resets_at_once = getattr(vars(env).get("autoreset_mode"), "name", None) == "SAME_STEP"
        self._cut: Any = None  # the result that ended the episode
        self.is_over = False

    def step(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        if self._is_vector:
            return self._step_vector(call, *args, **kwargs)
        if self._cut is None:
            self._cut = self._held[0], 0.0, False, True, self._held[1]
            return self._cut
        self.is_over = True  # the script steps on without a reset
        call("reset")
        return call("step", *args, **kwargs)

    def _step_vector(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        """Step a vector env so that its episodes end.

        A vector env resets by itself, in the step that ends an episode or in the next.
        """
        observation, info = observation_in(call("reset"))
        if self._cut is not None:
            self.is_over = True
            return observation, *map(np.zeros_like, self._cut[1:-1]), info or self._cut[-1]
        _, reward, *flags, info = call("step", *args, **kwargs)  # only for the shapes and the keys
        flags = [*map(np.zeros_like, flags[:-1]), np.ones_like(flags[-1])]
        if len(flags) == 1:  # Gym's interface
            info = {**info, "TimeLimit.truncated": flags[0].copy()}
        observation = self._held[0]
        if self._resets_at_once:
            observation, info = observation_in(call("reset"))
            info, self.is_over = {**info, "final_obs": self._held[0]}, True
        self._cut = observation, np.zeros_like(reward), *flags, info
        return self._cut
