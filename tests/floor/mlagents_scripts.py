"""mlagents-learn itself, with a small env in the same process in place of Unity."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import yaml
from mlagents.trainers import learn
from mlagents.trainers.ghost.trainer import GhostTrainer
from mlagents.trainers.simple_env_manager import SimpleEnvManager
from mlagents.trainers.trainer.rl_trainer import RLTrainer
from mlagents.trainers.trainer_controller import TrainerController
from mlagents_envs.base_env import (
    ActionSpec,
    BaseEnv,
    BehaviorSpec,
    DecisionSteps,
    DimensionProperty,
    ObservationSpec,
    ObservationType,
    TerminalSteps,
)

from savegame.integrations.mlagents import SavegameModelSaver
from tests.floor.frozen import frozen, seen, write

SPEC = BehaviorSpec(
    [ObservationSpec((3,), (DimensionProperty.NONE,), ObservationType.DEFAULT, "sensor")], ActionSpec(1, (2,))
)
AGENTS, EPISODE = 4, 4  # so a behavior's step moves by 16, whenever its episodes end


class Game(BaseEnv):
    """Episodes begin alike and all end together, so one that restarts at a checkpoint loses nothing."""

    def __init__(self, behaviors, grouped):
        self.names, self.grouped = behaviors, grouped
        self.parameters = {}
        self.reset()

    behavior_specs = property(lambda self: dict.fromkeys(self.names, SPEC))

    def set_float_parameter(self, name, value):
        self.parameters[name] = value

    def reset(self):
        self.time, self.actions = 0, {}
        self.steps = {name: self._steps(name, np.zeros(AGENTS, np.float32), False) for name in self.names}

    def set_actions(self, name, actions):
        self.actions[name] = actions

    def step(self):
        self.time = (self.time + 1) % EPISODE
        goal = self.parameters.get("goal", 0)
        for name in self.names:
            reward = self.actions[name].discrete[:, 0] - np.abs(self.actions[name].continuous[:, 0] - goal)
            self.steps[name] = self._steps(name, reward.astype(np.float32), self.time == 0)

    def _steps(self, name, reward, done):
        ids, zeros = np.arange(AGENTS) + AGENTS * self.names.index(name), np.zeros(AGENTS, np.float32)
        groups = np.full(AGENTS, (1 + self.names.index(name)) * self.grouped)
        obs = np.random.rand(AGENTS, 3).astype(np.float32) if self.time else np.ones((AGENTS, 3), np.float32)
        decisions = DecisionSteps([obs], zeros if done else reward, ids, None, groups, zeros)
        ended = TerminalSteps([obs * 2], reward, np.zeros(AGENTS, bool), ids, groups, zeros)
        return decisions, ended if done else TerminalSteps.empty(SPEC)

    def get_steps(self, name):
        return self.steps[name]

    def set_action_for_agent(self, name, agent, action):
        raise NotImplementedError

    def close(self):
        pass


def state_of(controller, env):
    """Found by looking through the trainers, and not from the adapter's lists."""
    found = {"parameters": env.parameters, "lessons": controller.param_manager.get_current_lesson_number()}
    found["smoothed"] = dict(controller.param_manager._smoothed_values)
    found["teams"] = controller.ghost_controller._learning_team, list(controller.ghost_controller._queue)
    for name, outer in sorted(controller.trainers.items()):
        trainer = outer.trainer if isinstance(outer, GhostTrainer) else outer
        holders = {"policy": trainer.policy, "optimizer": trainer.optimizer, **trainer.optimizer.reward_signals}
        found[name] = {
            f"{holder}.{attribute}": value.state_dict()
            for holder in holders
            for attribute, value in vars(holders[holder]).items()
            if hasattr(value, "state_dict")
        }
        buffer = trainer.update_buffer
        found[name]["buffer"] = {str(key): list(rows) for key, rows in buffer.items() if "PREV" not in str(key)}
        found[name]["rewards"] = list(trainer.reward_buffer)
        found[name]["updates"] = [getattr(trainer, key, 0) for key in ("update_steps", "reward_signal_update_steps")]
        if outer is not trainer:
            plain = {key: value for key, value in vars(outer).items() if "snapshot" in key or "last_" in key}
            playing = {key: policy.get_weights() for key, policy in sorted(outer.policies.items())}
            found[name]["pool"] = plain, playing, outer.policy_elos, outer.current_opponent, outer.ghost_step
    return frozen(found)


def train(directory, config, *flags, behaviors=("Walker",), grouped=False, stop=None, run_id="run"):
    """`stop` is a step and what happens there. Adds --resume if the run exists, as a requeued job would."""
    directory = Path(directory)
    directory.mkdir(exist_ok=True)
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    env, advance = Game(list(behaviors), grouped), TrainerController.advance

    def watched(controller, manager):
        step = sum(trainer.get_step for trainer in controller.trainers.values())
        if step not in seen() and not any(trainer.threaded for trainer in controller.trainers.values()):
            seen()[step] = state_of(controller, env)
        if stop and step >= stop[0]:
            STOPS[stop[1]](controller)
        if "--inference" in flags:
            raise KeyboardInterrupt
        count = advance(controller, manager)
        if not controller._not_done_training():
            seen()["end"] = state_of(controller, env)
        return count

    TrainerController.advance = watched
    learn.SubprocessEnvManager = lambda *_: SimpleEnvManager(env, env)
    learn.register_stats_writer_plugins = lambda options: []
    resume = ["--resume"] if (directory / run_id).exists() and "--force" not in flags else []
    arguments = ["--results-dir", directory, "--run-id", run_id, "--seed", 1, *resume, *flags]
    sys.argv = ["mlagents-learn", *map(str, [directory / "config.yaml", *arguments])]
    try:
        learn.main()
    finally:
        write(seen(), directory)


def train_with_the_saver_alone(*arguments, **options):
    RLTrainer.create_model_saver = staticmethod(SavegameModelSaver)
    train(*arguments, **options)


def _inner(controller):
    return [getattr(trainer, "trainer", trainer) for trainer in controller.trainers.values()]


def _kill_when_written(controller):
    for trainer in _inner(controller):
        trainer.model_saver.wait()
    os.kill(os.getpid(), signal.SIGKILL)


def _poison(controller):
    """The networks are poisoned, and the next action makes ML-Agents raise."""
    for trainer in _inner(controller):
        next(iter(trainer.policy.actor.action_model.parameters())).data.fill_(float("nan"))


def _fail_in_update(controller):
    def update(*_):
        raise RuntimeError("out of memory")

    for trainer in _inner(controller):
        trainer.optimizer.update = update


def _send_once(number):
    def send(controller):
        if not vars(controller).get("signalled"):
            controller.signalled = True
            os.kill(os.getpid(), number)

    return send


STOPS = {
    "kill": lambda controller: os.kill(os.getpid(), signal.SIGKILL),
    "kill when written": _kill_when_written,
    "SIGTERM": _send_once(signal.SIGTERM),
    "SIGINT": _send_once(signal.SIGINT),
    "NaN": _poison,
    "error": _fail_in_update,
}
