"""rl_games: `attach(runner, directory)`, then `runner.run(...)` as before.

These are its items, for `skip` and `load`:

- `model`, `central_value_net`: the networks, with their normalisers.
- `optimizer`, `actor_optimizer`, ...: each optimizer, under its attribute's name.
- `replay_buffer`: SAC's buffer.
- `agent`: the agent's other attributes, such as the counters, the adapted rate and SAC's `log_alpha`.
- `env`: the vector env, the last observations, and recurrent states.
- `env_state`: what the env's `get_env_state()` returns.
- `observers`, `statistics`: the attributes of the algorithm's observers, and the running means of rewards.
- `configured`: PPO's rate and entropy coefficient as the config gives them.

With `multi_gpu`, each rank saves its own of each, since the normalisers differ. A `checkpoint` argument counts only on
a new run. Without `full_experiment_name`, each start makes a new folder, which gets a best model only once the earlier
best is beaten.

Limits, paths and devices are always the config's. Other edits hold too, such as a new `learning_rate` or `e_clip`. A
linear schedule gives the rate that the new config would have reached, and an adaptive rate that you edited begins again
at the new value. The central value network follows the config from its second epoch either way.

An env that cannot be saved gets its `set_env_state`, and recurrent states are cleared.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from rl_games.algos_torch.torch_ext import AverageMeter
from rl_games.common.algo_observer import AlgoObserver
from rl_games.common.schedulers import LinearScheduler

from savegame import attrs, per_rank
from savegame.integrations import Adapter, all_but, require, shadowed

__all__ = ["attach"]

_FRAMEWORK = "rl_games"
_EPISODES = ("vec_env", "obs", "dones", "rnn_states", "current_rewards", "current_shaped_rewards", "current_lengths")
_LEFT_OUT = (
    # What the script says at every start: its config, its limits, its paths and its devices.
    *("config", "env_config", "env_info", "central_value_config", "self_play_config", "network"),
    *("observation_space", "state_space", "max_epochs", "max_frames", "save_freq", "save_best_after", "print_stats"),
    *("experiment_name", "experiment_dir", "train_dir", "nn_dir", "summaries_dir", "network_path", "log_path"),
    *("ppo_device", "_device", "device_name", "multi_gpu", "local_rank", "global_rank", "world_size", "writer"),
    # What each epoch fills before it reads it.
    *("experience_buffer", "dataset", "mb_rnn_states", "diagnostics", "aux_loss_dict"),
    "value_mean_std",  # another name for a part of a model
)


def attach(
    runner: Any,
    directory: str | os.PathLike[str],
    *,
    score: Callable[[Any], float | None] | None = None,
    state: Mapping[str, Any] | None = None,
    **options: Any,
) -> Adapter:
    """Make training resume from `directory`, run the epochs that are left, and save there. Steps are epochs.

    `runner` is rl_games' `Runner`, or an agent whose `train()` you call yourself. `score(agent)` gives the score after
    an epoch, or None. `state` holds further items. `options` are those of `Checkpointer` and of its `resume`.
    """
    if not hasattr(runner, "algo_factory") and not hasattr(runner, "train_epoch"):
        raise TypeError(f"attach() takes a Runner or an agent, and then the directory, not a {type(runner).__name__}")
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function of the agent, not {score!r}")
    attachment = _AgentHooks(directory, state, **options)
    attachment.score = score
    if hasattr(runner, "algo_factory"):
        factory = runner.algo_factory
        factory.create = lambda *names, **more: attachment.take(type(factory).create(factory, *names, **more))
    else:
        attachment.take(runner)
    return attachment


class _Finished(Exception):
    """Leaves the loop, which only looks at its limits after an epoch."""


class _AgentHooks(Adapter):
    """Takes the place of an agent's `train`, and has its safe point before each epoch."""

    score: Callable[[Any], float | None] | None

    def take(self, agent: Any) -> Any:
        needed = ("train_epoch", "epoch_num", "frame", "max_epochs", "max_frames", "obs", "last_mean_rewards")
        require(agent, *needed, "vec_env", "algo_observer", "env_reset", framework=_FRAMEWORK)
        agent.train = partial(self._train, agent)
        return agent

    def _train(self, agent: Any) -> Any:
        with self.closed_on_error(), self._hook(agent):
            try:
                result = type(agent).train(agent)
            except _Finished:
                result = agent.last_mean_rewards, agent.epoch_num
            else:
                self.save(agent.epoch_num, score=self._score(agent), final=True)
        self.close()
        return result

    def _hook(self, agent: Any) -> Any:
        """Shadow the first method that an epoch calls. In PPO that counts the epoch, which SAC has done by then."""
        name, ahead = ("update_epoch", 0) if hasattr(agent, "update_epoch") else ("train_epoch", 1)
        method = getattr(agent, name)

        def before_epoch() -> Any:
            agent.epoch_num -= ahead
            if self.is_open:
                self.step(agent.epoch_num, score=self._score(agent))
            else:
                self._resume(agent)
            agent.epoch_num += ahead
            return method()

        return shadowed(agent, name, before_epoch)

    def _score(self, agent: Any) -> float | None:
        return None if self.score is None else self.score(agent)

    def _resume(self, agent: Any) -> None:
        lasting, configured = _EnvState(agent.vec_env), _scheduled_values(agent)
        items = {**_items(agent), "env_state": lasting, "configured": configured}
        self.open({name: per_rank(item) for name, item in items.items()} if _has_ranks(agent) else items)
        if self.resumed is None:
            return
        if self.options.get("settings") != "saved" and configured:
            _follow_script(agent, configured, self.resumed.changed)
        if not self.restored("env"):
            lasting.apply()
            _start_episodes(agent)
        if self.resumed.checkpoint.final and _is_at_a_limit(agent):
            raise _Finished


def _has_ranks(agent: Any) -> bool:
    return bool(getattr(agent, "multi_gpu", False))


def _items(agent: Any) -> dict[str, Any]:
    named = {name: value for name, value in vars(agent).items() if _is_an_item(name, value)}
    if "central_value_net" in named:
        named["central_value_optimizer"] = agent.central_value_net.optimizer
    observers = list(_observers(agent.algo_observer))

    def is_own(name: str, value: Any) -> bool:
        return value is not agent and not isinstance(value, AverageMeter) and not any(_observers(value))

    return {
        **named,
        "agent": all_but(agent, *named, *_EPISODES, *_LEFT_OUT, where=is_own),
        "env": all_but(agent, where=lambda name, value: name in _EPISODES),
        "observers": [all_but(observer, where=is_own) for observer in observers],
        "statistics": [_meters(owner) for owner in (agent, *observers)],
    }


def _meters(owner: Any) -> dict[str, Any]:
    """Return its meters by their attributes. As modules they would not fit, since an update reshapes their buffer."""
    found = vars(owner).items()
    return {name: attrs(meter, "mean", "current_size") for name, meter in found if isinstance(meter, AverageMeter)}


def _is_an_item(name: str, value: Any) -> bool:
    return name in ("model", "central_value_net", "replay_buffer") or isinstance(value, torch.optim.Optimizer)


def _observers(value: Any) -> Iterator[Any]:
    """Yield an observer or a list of them, and those that they pass their calls on to."""
    for observer in value if isinstance(value, list | tuple) else [value]:
        if isinstance(observer, AlgoObserver):
            yield observer
            for inner in vars(observer).values():
                yield from _observers(inner)


class _EnvState:
    """What an env gives rl_games' own checkpoints, such as a curriculum. It counts if the env cannot be restored."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._saved: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        state = self._env.get_env_state() if hasattr(self._env, "get_env_state") else None
        return {} if state is None else {"state": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def apply(self) -> None:
        if self._saved:
            self._env.set_env_state(self._saved["state"])


def _scheduled_values(agent: Any) -> dict[str, float]:
    """Return the settings that PPO overwrites as it trains. As an item that never changes, they show an edit."""
    if not hasattr(agent, "last_lr"):
        return {}
    values = {"learning_rate": agent.last_lr, "entropy_coef": agent.entropy_coef}
    critic = getattr(agent, "central_value_net", None)
    return values if critic is None else {**values, "central_value_learning_rate": critic.lr}


def _follow_script(agent: Any, configured: dict[str, float], edited: Collection[str]) -> None:
    """Apply edited settings. A linear schedule gives what it would have by now, and an adaptive rate begins again."""
    if "configured.learning_rate" in edited:
        agent.last_lr = configured["learning_rate"]
    if "configured.entropy_coef" in edited:
        agent.entropy_coef = configured["entropy_coef"]
    if isinstance(agent.scheduler, LinearScheduler):
        agent.last_lr, agent.entropy_coef = agent.scheduler.update(0, agent.entropy_coef, agent.epoch_num, 0, 0)
    agent.update_lr(agent.last_lr)
    if (critic := getattr(agent, "central_value_net", None)) is not None:
        critic.lr = critic.scheduler.update(configured["central_value_learning_rate"], 0, critic.epoch_num, 0, 0)[0]
        critic.update_lr(critic.lr)


def _start_episodes(agent: Any) -> None:
    """Reset the env, and clear what belongs to the episodes that were under way."""
    agent.obs = agent.env_reset()
    sums = [getattr(agent, name) for name in _EPISODES if name.startswith("current_") and hasattr(agent, name)]
    critic = getattr(agent, "central_value_net", None)
    for tensor in (*sums, *(agent.rnn_states or ()), *(getattr(critic, "rnn_states", None) or ())):
        tensor.zero_()
    agent.dones = torch.ones_like(agent.dones)


def _is_at_a_limit(agent: Any) -> bool:
    verdict = [
        bool(
            0 <= agent.max_epochs <= agent.epoch_num
            or 0 <= agent.max_frames <= agent.frame
            or agent.last_mean_rewards > agent.config.get("score_to_win", float("inf"))
        )
    ]
    if _has_ranks(agent):  # only rank 0 counts frames and rewards
        torch.distributed.broadcast_object_list(verdict, 0)
    return verdict[0]
