"""The items of a model: networks, optimizers, counters and the replay buffer."""

from __future__ import annotations

import operator
from typing import Any

from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from savegame import Ring, attrs
from savegame.integrations import Written, all_but, how_saved, require, rest_of

FRAMEWORK = "stable-baselines3"

CALLS = "_savegame_calls"  # the attribute in which a model has its calls of `learn` counted
_COUNTERS = (
    *("num_timesteps", "_n_updates", "_episode_num", "_current_progress_remaining"),
    *("ep_info_buffer", "ep_success_buffer"),
)
LAST = ("_last_obs", "_last_original_obs", "_last_episode_starts")
_LEFT_OUT = (
    *("start_time", "_total_timesteps", "_num_timesteps_at_start"),  # set by each call of learn()
    *("observation_space", "action_space", "device", "train_freq", "tensorboard_log", "ent_coef_tensor"),  # settings
    *("_logger", "_custom_logger", "rollout_buffer"),  # that buffer is empty between rollouts
    *("env", "_vec_normalize_env", "action_noise", "replay_buffer", "_last_lstm_states", *LAST),  # in other items
    *("batch_norm_stats", "batch_norm_stats_target", "actor_batch_norm_stats", "actor_batch_norm_stats_target"),
    *("critic_batch_norm_stats", "critic_batch_norm_stats_target"),  # lists of the policy's buffers
)
_DQN_COUNTERS = ("_n_calls", "exploration_rate")
_ROWS = ("observations", "actions", "rewards", "dones", "timeouts")
_BUFFER_SETTINGS = (
    *("observation_space", "action_space", "obs_shape", "device", "env"),
    *("n_steps", "gamma", "n_sampled_goal", "her_ratio", "goal_selection_strategy"),
)
_STOCK_BUFFERS = ("ReplayBuffer", "DictReplayBuffer", "NStepReplayBuffer")


def adjusted_item(model: Any) -> Any:
    """Return an item of all that no other has, such as ARS's weights or a subclass's own networks and counters."""
    state_dicts, variables = model._get_torch_save_params()
    parts = set(map(id, model.policy.modules()))

    def is_state(name: str, value: Any) -> bool:
        is_schedule = callable(value) and how_saved(value) is None
        return not (is_schedule or name.endswith("_kwargs") or id(value) in parts)

    return rest_of(model, CALLS, *_LEFT_OUT, *_counters(model), *state_dicts, *(variables or ()), where=is_state)


def is_ars(model: Any) -> bool:
    return any(base.__module__ == "sb3_contrib.ars.ars" for base in type(model).__mro__)


def _counters(model: Any) -> tuple[str, ...]:
    return (*_COUNTERS, *(_DQN_COUNTERS if isinstance(model, DQN) else ()))


def model_items(model: Any, *, ring: bool) -> dict[str, Any]:
    counters = _counters(model)
    require(model, *counters, "_get_torch_save_params", "_num_timesteps_at_start", framework=FRAMEWORK)
    items = {}
    state_dicts, variables = model._get_torch_save_params()
    for path in (*state_dicts, *(variables or ())):
        value = operator.attrgetter(path)(model)
        if value is not None and path != "ent_coef_tensor":  # a fixed coefficient is a setting
            items[path.removeprefix("policy.").replace(".", "_")] = value
    items["counters"] = attrs(model, *counters)
    if isinstance(model, OffPolicyAlgorithm):
        items["replay"] = _replay(model, ring)
    return items


def _replay(model: Any, ring: bool) -> Any:
    buffer = model.replay_buffer
    if type(buffer) not in (HerReplayBuffer, *(getattr(buffers, name, None) for name in _STOCK_BUFFERS)):
        return all_but(buffer, *_BUFFER_SETTINGS)  # a subclass may keep more, and write anywhere
    require(buffer, "optimize_memory_usage", "buffer_size", framework=FRAMEWORK)
    rows = [*_ROWS, *(() if buffer.optimize_memory_usage else ["next_observations"])]
    others = ["pos", "full"]
    if isinstance(buffer, HerReplayBuffer):
        require(buffer, "copy_info_dict", framework=FRAMEWORK)
        rows.append("ep_start")
        # ep_length is rewritten for whole episodes, on both sides of the cursor.
        others += ["ep_length", "_current_ep_start", *(["infos"] if buffer.copy_info_dict else ())]
    require(buffer, *rows, *others, framework=FRAMEWORK)
    item = attrs(buffer, *rows, *others, "buffer_size")
    if not ring:
        return item
    written = Written(lambda: (buffer.pos, buffer.buffer_size, model.num_timesteps // model.n_envs))
    # With optimize_memory_usage the next observation goes into the row after the cursor.
    return Ring(item, rows, written=written, margin=1)


def end_episodes(model: Any) -> None:
    """Mark the newest transitions as cut off, since the next ones will not follow from them."""
    buffer = getattr(model, "replay_buffer", None)
    if isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    elif isinstance(buffer, buffers.ReplayBuffer) and buffer.size():
        last = buffer.pos - 1
        if buffer.handle_timeout_termination:
            buffer.timeouts[last][buffer.dones[last] == 0] = True
        if buffer.handle_timeout_termination or buffer.optimize_memory_usage:
            buffer.dones[last] = True


def exploration_item(model: Any) -> Any:
    """Return the item of gSDE's noise matrices, or None."""
    if not model.use_sde:
        return None
    owner = "actor" if isinstance(model, OffPolicyAlgorithm) else "policy"
    require(model, *(f"{owner}.action_dist.{name}" for name in _Matrices.NAMES), framework=FRAMEWORK)
    return _Matrices(getattr(model, owner))


class _Matrices:
    """gSDE's noise matrices. They are plain attributes, which `Module.to` leaves behind.

    A new model's are on the CPU until its first rollout, wherever its weights are. So neither they nor the saved
    ones tell which device is right, and only the network does.
    """

    NAMES = ("exploration_mat", "exploration_matrices")

    def __init__(self, network: Any) -> None:
        self._network = network

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._network.action_dist, name).detach().clone() for name in self.NAMES}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.NAMES:
            setattr(self._network.action_dist, name, state[name].to(self._network.device))
