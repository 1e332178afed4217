"""Stable-Baselines3 scripts that call `learn` three times. The first call leaves state that later ones only read."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from savegame.integrations.sb3 import SavegameCallback
from tests.integrations.forking import kill_self

LEVEL = 0
SEEN = []
MADE = {}


class Shaped(gym.Wrapper):
    """Changes its own attributes and the module's in its first steps only."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=13))
        self.steps, self.critic, self.scale = 0, None, torch.nn.Identity()
        self.scale.factor, self.shaping, self.token = 1.0, abs, None

    def step(self, action):
        global LEVEL
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == 5:
            LEVEL += 1
            SEEN.append(float(reward))
            self.critic, self.scale.factor = torch.nn.Linear(3, 1), 0.5
        bonus = self.critic(torch.as_tensor(observation)).item() if self.critic else 0
        return observation, self.shaping(reward * self.scale.factor) + bonus + LEVEL + sum(SEEN), *rest


class Coach(BaseCallback):
    """Makes objects in its first steps, and goes on changing some of them."""

    def __init__(self):
        super().__init__()
        self.first, self.rewards, self.judge = None, [], None

    def _on_step(self):
        self.rewards.append(float(self.locals["rewards"][0]))
        if len(self.rewards) == 3:
            self.first, self.judge = sum(self.rewards), torch.nn.Linear(1, 1)
            MADE.setdefault("visits", np.zeros(2))
            self.model.policy.temperature = self.first
        if self.judge is not None:
            self.judge.bias.data += 1
            MADE["visits"] += self.first
        return True

    def outcome(self):
        return self.first, self.rewards, self.judge.state_dict()


class Killer(BaseCallback):
    def __init__(self, saver, step):
        super().__init__()
        self.saver, self.step = saver, step

    def _on_step(self):
        if self.num_timesteps == self.step:
            self.saver.checkpointer.wait()
            kill_self()
        return True


def make_env(shape):
    env = SubprocVecEnv([Shaped], "fork") if "workers" in shape else DummyVecEnv([Shaped])
    env.seed(1)
    return env


def train(shape, result, directory=None, *, kill_at=None):
    """Without a directory, savegame has no part in it."""
    torch.manual_seed(0)
    model = A2C("MlpPolicy", make_env(shape), n_steps=4, policy_kwargs={"net_arch": [8]}, seed=3)
    coaches, saver = [Coach()], None
    spare, scores = Coach(), []

    def score():
        scores.append(model.policy.action_net.bias.item())

    for call in range(3):
        if call and "new_callback" in shape:
            coaches.append(Coach())
        if call == 2 and "spare_callback" in shape:
            coaches.append(spare)
        if call and "workers" not in shape:
            model.env.envs[0].shaping = lambda reward, call=call: reward / call
            model.env.envs[0].token = "-".join(["hunter"] * (call + 1))
        if call == 1 and "new_env" in shape:
            model.set_env(make_env(shape))
        saver = directory and SavegameCallback(directory, every=8)
        others = [saver, Killer(saver, kill_at)] if saver else []
        model.learn(32, callback=[coaches[-1], *others], reset_num_timesteps=False)
        score()
    if saver and saver.resumed:
        print("resumed", saver.resumed.step, saver.resumed.exact)
    found = [model.get_parameters(), model.policy.temperature, [coach.outcome() for coach in coaches]]
    torch.save([*found, LEVEL, SEEN, MADE, scores], result)
