"""Self-play with Stable-Baselines3, where the env holds the opponent."""

import signal

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO

import savegame
from savegame.integrations.sb3 import SavegameCallback
from tests.integrations.sb3_scripts import At, on, outcome
from tests.support import assert_same

ROUNDS, STEPS_PER_ROUND = 3, 16


class TugOfWar(gym.Env):
    def __init__(self):
        self.observation_space, self.action_space = gym.spaces.Box(-20, 20, (1,)), gym.spaces.Discrete(3)
        self.opponent = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rope, self.turns = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self.rope, {}

    def step(self, action):
        answer = self.opponent.predict(-self.rope)[0] if self.opponent else self.np_random.integers(3)
        self.rope, self.turns = self.rope + np.float32(action - answer), self.turns + 1
        return self.rope, self.rope.item(), self.turns == 5, False, {}


def learner(env, seed=0):
    return PPO("MlpPolicy", env, 0.05, **on(seed=seed))


def against_a_loaded_snapshot(folder, saver, stopper):
    env = TugOfWar()
    model = learner(env)
    for number in range(ROUNDS):
        model.learn(STEPS_PER_ROUND, [*saver("run"), stopper], reset_num_timesteps=False)
        model.save(folder / f"round-{number}")
        env.opponent = PPO.load(folder / f"round-{number}", device="cpu")
    return outcome(model)


def against_another_learner(folder, saver, stopper):
    envs = TugOfWar(), TugOfWar()
    left, right = learner(envs[0]), learner(envs[1], seed=1)
    envs[0].opponent, envs[1].opponent = right, left
    callbacks = saver("left"), [*saver("right"), stopper]
    for _ in range(ROUNDS):
        left.learn(STEPS_PER_ROUND, callbacks[0], reset_num_timesteps=False)
        right.learn(STEPS_PER_ROUND, callbacks[1], reset_num_timesteps=False)
    return [outcome(left), outcome(right)]


@pytest.mark.parametrize("stops", [[3], [19, 35]], ids=str)
@pytest.mark.parametrize("script", [against_a_loaded_snapshot, against_another_learner])
def test_self_play_ends_as_a_run_without_savegame(tmp_path, script, stops, capsys):
    def saver(name):
        return [SavegameCallback(tmp_path / name)]

    for stop in stops:
        with pytest.raises(savegame.Interrupted):
            script(tmp_path, saver, At(stop, lambda: signal.raise_signal(signal.SIGTERM)))
    result = script(tmp_path, saver, At(None, None))
    announced = capsys.readouterr().err
    assert "resuming" in announced and "inexactly" not in announced
    assert_same(result, script(tmp_path / "straight", lambda name: [], At(None, None)))
