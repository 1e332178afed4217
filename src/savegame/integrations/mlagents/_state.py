"""The state of a trainer that never passes through its model saver."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from mlagents.trainers.buffer import AgentBufferField
from mlagents.trainers.ghost.trainer import GhostTrainer
from mlagents.trainers.trainer.off_policy_trainer import OffPolicyTrainer
from mlagents.trainers.training_status import GlobalTrainingStatus, StatusType

from savegame.integrations import require

_SAC_COUNTERS = ("update_steps", "reward_signal_update_steps")
_GHOST = (
    "ghost_step",
    "policy_snapshots",
    "current_policy_snapshot",
    "snapshot_counter",
    "policy_elos",
    "current_opponent",
    "last_save",
    "last_swap",
    "last_team_change",
    "_learning_team",
)


class Deferred:
    """An item whose restored state waits for `apply`: ML-Agents goes on setting up after it has loaded the networks."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self._read, self._write = read, write
        self._waiting: Any = None

    def state_dict(self) -> Any:
        return self._read()

    def load_state_dict(self, state: Any) -> None:
        self._waiting = state

    def apply(self) -> None:
        state, self._waiting = self._waiting, None
        if state is not None:
            self._write(state)


def behavior_items(trainer: Any, outer: Any) -> dict[str, Deferred]:
    """Return a trainer's own items. `outer` is what the controller drives: it, or the self-play trainer around it."""
    counters = _SAC_COUNTERS if isinstance(trainer, OffPolicyTrainer) else ()
    names = ("_reward_buffer", "cumulative_returns_since_policy_update", *counters)
    require(trainer, *names, "_step", "update_buffer._encode_key", "update_buffer._decode_key", framework="mlagents")
    items = {
        "trainer": Deferred(partial(_read_trainer, trainer, counters), partial(_write_trainer, trainer, counters)),
        "buffer": Deferred(partial(_read_buffer, trainer), partial(_write_buffer, trainer)),
    }
    if isinstance(outer, GhostTrainer):
        require(outer, *_GHOST, "window", "policies", framework="mlagents")
        items["self_play"] = Deferred(partial(_read_ghost, outer), partial(_write_ghost, outer))
    return items


def run_item(controller: Any) -> Deferred:
    """Return the item that all behaviors share. Each saves it, and the newest copy is restored."""
    teams = (f"ghost_controller.{name}" for name in ("_queue", "_learning_team", "_changed_training_team"))
    require(controller, "param_manager._smoothed_values", "param_manager._dict_settings", *teams, framework="mlagents")
    return Deferred(partial(_read_run, controller), partial(_write_run, controller))


def _read_trainer(trainer: Any, counters: tuple[str, ...]) -> dict[str, Any]:
    return {
        "recent_rewards": list(trainer._reward_buffer),
        "returns_since_update": trainer.cumulative_returns_since_policy_update,
        **{name: getattr(trainer, name) for name in counters},
    }


def _write_trainer(trainer: Any, counters: tuple[str, ...], state: dict[str, Any]) -> None:
    trainer._reward_buffer.clear()
    trainer._reward_buffer.extendleft(reversed(state["recent_rewards"]))  # the newest is first, and must stay
    trainer.cumulative_returns_since_policy_update = state["returns_since_update"]
    for name in counters:
        setattr(trainer, name, state[name])


def _read_buffer(trainer: Any) -> dict[str, Any]:
    buffer = trainer.update_buffer
    return {buffer._encode_key(key): list(field) for key, field in buffer.items()}


def _write_buffer(trainer: Any, state: dict[str, Any]) -> None:
    buffer = trainer.update_buffer
    buffer.clear()
    for key, rows in state.items():
        buffer[buffer._decode_key(key)] = AgentBufferField(rows)


def _read_ghost(ghost: Any) -> dict[str, Any]:
    playing = {behavior: policy.actor.state_dict() for behavior, policy in sorted(ghost.policies.items())}
    return {**{name: getattr(ghost, name) for name in _GHOST}, "playing": playing}


def _write_ghost(ghost: Any, state: dict[str, Any]) -> None:
    for name in _GHOST:
        setattr(ghost, name, state[name])
    for behavior, weights in state["playing"].items():
        if behavior in ghost.policies:
            ghost.policies[behavior].load_weights(weights)
    *ratings, current = ghost.policy_elos
    if len(ratings) != ghost.window:  # the configuration has changed
        del ghost.policy_snapshots[ghost.window :]
        ghost.policy_elos = [*(ratings + [current] * ghost.window)[: ghost.window], current]
        ghost.snapshot_counter = len(ghost.policy_snapshots) % ghost.window
        ghost.current_opponent = ghost.current_opponent if ghost.current_opponent < ghost.window else -1


def _read_run(controller: Any) -> dict[str, Any]:
    teams = controller.ghost_controller
    return {
        "lessons": controller.param_manager.get_current_lesson_number(),
        "smoothed_rewards": dict(controller.param_manager._smoothed_values),
        "teams": [teams._learning_team, *teams._queue],
        "team_changed": teams._changed_training_team,
    }


def _write_run(controller: Any, state: dict[str, Any]) -> None:
    curriculum, teams = controller.param_manager, controller.ghost_controller
    for name, settings in curriculum._dict_settings.items():
        if name in state["lessons"]:
            lesson = min(state["lessons"][name], len(settings.curriculum) - 1)
            GlobalTrainingStatus.set_parameter_state(name, StatusType.LESSON_NUM, lesson)
            curriculum._smoothed_values[name] = state["smoothed_rewards"][name]
    if state["teams"][0] >= 0:
        known = {teams._learning_team, *teams._queue}
        # A team that has not shown up yet adds itself to the queue when it does.
        waiting = [team for team in state["teams"][1:] if team in known]
        if state["teams"][0] in known:
            teams._learning_team, teams._changed_training_team = state["teams"][0], state["team_changed"]
            teams._queue.clear()
            teams._queue.extend([*waiting, *sorted(known - set(state["teams"]))])
