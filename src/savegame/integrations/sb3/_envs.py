"""The items of the training env, with what the model remembers of the episodes under way."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from savegame import attrs
from savegame.integrations import all_but, require
from savegame.integrations.sb3._model import FRAMEWORK, LAST


def training_items(model: Any) -> dict[str, Any]:
    require(model, *LAST, "action_noise", framework=FRAMEWORK)
    items: dict[str, Any] = {
        "env": {
            "simulator": model.get_env(),
            "last": attrs(model, *LAST),
            "memory": all_but(model, where=lambda name, _: name == "_last_lstm_states"),  # sb3-contrib's RecurrentPPO
        },
        # After `load`, this is another object than the env's space.
        "exploration": {"action_space": model.action_space, "noise": _noise(model.action_noise)},
    }
    if (normalizer := model.get_vec_normalize_env()) is not None:  # by itself too, for those who only play the policy
        require(normalizer, "ret_rms", framework=FRAMEWORK)
        items["normalizer"] = all_but(normalizer, where=lambda name, _: name in ("obs_rms", "ret_rms"))
    return items


def _noise(noise: Any) -> Any:
    """Return the item of an action noise. Stock means and scales are settings, but a user's class may keep anything."""
    if noise is None:
        return None
    if not type(noise).__module__.startswith("stable_baselines3."):
        return noise if hasattr(noise, "state_dict") else attrs(noise)
    if type(noise).__name__ == "VectorizedActionNoise":
        return list(map(_noise, noise.noises))
    if type(noise).__name__ == "OrnsteinUhlenbeckActionNoise":
        require(noise, "noise_prev", framework=FRAMEWORK)
        return _previous_of(noise)
    return None


@functools.cache
def _previous_of(noise: Any) -> _Previous:
    """Return the same object in each call of `learn`, since a new one would stand for a new noise."""
    return _Previous(noise)


class _Previous:
    """The last value of a noise. It may be the very array `initial_noise`, so it is replaced and never filled."""

    def __init__(self, noise: Any) -> None:
        self._noise = noise

    def state_dict(self) -> Any:
        return np.array(self._noise.noise_prev)

    def load_state_dict(self, state: Any) -> None:
        self._noise.noise_prev = state


def start_new_episodes(model: Any) -> None:
    model._last_obs = model.get_env().reset()
    model._last_episode_starts = np.ones(model.n_envs, dtype=bool)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        model._last_original_obs = normalizer.get_original_obs()
    if model.action_noise is not None:
        model.action_noise.reset()
