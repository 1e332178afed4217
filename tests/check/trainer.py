"""A small Q-learner with everything that people forget to save."""

import copy

import gymnasium as gym
import numpy as np
import torch

import savegame


class Normaliser:
    def __init__(self):
        self.mean, self.count, self.clip = np.zeros(4, np.float32), 0, 5.0

    def __call__(self, observation):
        self.count += 1
        self.mean += (observation - self.mean) / self.count
        return torch.from_numpy(np.clip(observation - self.mean, -self.clip, self.clip))


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2))
        self.target = copy.deepcopy(self.net)
        self.lr = 1e-2
        self.optimizer = torch.optim.Adam(self.net.parameters(), self.lr)
        self.normaliser = Normaliser()
        self.rng = np.random.default_rng(0)
        self.env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
        self.obs = self.env.reset(seed=0)[0]

    def state(self, *without):
        state = {
            "net": self.net,
            "target": self.target,
            "optimizer": self.optimizer,
            "lr": savegame.attrs(self, "lr"),
            "normaliser": savegame.attrs(self.normaliser),
            "rng": self.rng,
            "env": self.env,
            "obs": savegame.attrs(self, "obs"),
        }
        return {name: item for name, item in state.items() if name not in without}

    def update(self):
        self.lr *= 0.9
        self.optimizer.param_groups[0]["lr"] = self.lr
        loss = 0
        for _ in range(15):
            action, value = int(self.rng.integers(2)), self.net(self.normaliser(self.obs))
            self.obs, reward, done, _, _ = self.env.step(action)
            loss += (value[action] - reward - self.target(torch.from_numpy(self.obs)).max().detach()) ** 2
            if done:
                self.obs = self.env.reset()[0]
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
