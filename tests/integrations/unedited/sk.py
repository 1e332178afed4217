import importlib

import gymnasium as gym
import torch
from skrl.envs.wrappers.torch import wrap_env
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed

parts = importlib.import_module("tests.integrations.skrl_scripts")


class Ticking(gym.Wrapper):
    def step(self, action):
        tick()
        return super().step(action)


set_seed(0)
env = wrap_env(Ticking(gym.make("Pendulum-v1")), "gymnasium", verbose=False)
trainer = SequentialTrainer(env=env, agents=parts.make_agent("ppo", env, 1, 0.01), cfg={"timesteps": 16})
trainer.train()
torch.save(parts.outcome(trainer), "result.pt")
