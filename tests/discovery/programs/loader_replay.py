"""In the shape of DrQ-v2: the replay is in the dataset of a DataLoader, whose iterator is made at its first use."""

import random

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from witness import digest, slots_of, tick, weights_of


class Replay(IterableDataset):
    """Only the loader holds it. It takes finished episodes out of `inbox`, and is then the only one to have them."""

    def __init__(self, inbox):
        self.inbox, self.episodes, self.names, self.draws = inbox, {}, [], 0

    def draw(self):
        while self.inbox and self.draws % 6 == 0:
            name, episode = self.inbox.pop(0)
            self.episodes[name] = episode
            self.names.append(name)
            if len(self.names) > 3:
                del self.episodes[self.names.pop(0)]
        self.draws += 1
        episode = self.episodes[random.choice(self.names)]
        row = np.random.randint(len(episode["obs"]))
        return episode["obs"][row], episode["action"][row], episode["reward"][row]

    def __iter__(self):
        while True:
            yield self.draw()


class Recorder:
    def __init__(self, inbox):
        self.inbox, self.rows, self.count = inbox, [], 0

    def add(self, row, is_last):
        self.rows.append(row)
        if is_last:
            episode = {key: np.array([one[key] for one in self.rows], np.float32) for key in row}
            self.inbox.append((f"episode-{self.count}", episode))
            self.rows, self.count = [], self.count + 1


class Agent:
    def __init__(self):
        self.nets = nn.ModuleDict({"actor": nn.Linear(3, 1), "critic": nn.Bilinear(3, 1, 1)})
        self.optimizers = {name: torch.optim.Adam(net.parameters(), 0.01) for name, net in self.nets.items()}

    @torch.no_grad()
    def act(self, obs):
        return (self.nets["actor"](torch.tensor(obs)) + torch.randn(1)).numpy()

    def descend(self, name, loss):
        self.optimizers[name].zero_grad(), loss.backward(), self.optimizers[name].step()

    def update(self, batches):
        obs, action, reward = next(batches)
        self.descend("critic", (self.nets["critic"](obs, action).squeeze(-1) - reward).square().mean())
        self.descend("actor", -self.nets["critic"](obs, self.nets["actor"](obs)).mean())


class Workspace:
    def __init__(self):
        self.env, self.agent, self.step = gym.make("Pendulum-v1", max_episode_steps=3), Agent(), 0
        self.recorder = Recorder([])
        self.loader, self._batches = DataLoader(Replay(self.recorder.inbox), batch_size=3), None

    @property
    def batches(self):
        if self._batches is None:
            self._batches = iter(self.loader)
        return self._batches

    def show(self):
        nets, replay = self.agent.nets, self.loader.dataset
        episodes = [*((name, replay.episodes[name]) for name in replay.names), *replay.inbox]
        tick(
            self.step,
            weights=weights_of(nets),
            slots=slots_of(nets, *self.agent.optimizers.values()),
            replay={f"{name}.{key}": digest(one[key]) for name, one in episodes for key in one},
            draws=replay.draws,
            is_wired=replay.inbox is self.recorder.inbox,
        )

    def train(self):
        obs, _ = self.env.reset(seed=0)
        while self.step < 16:
            self.show()
            action = self.agent.act(obs)
            if self.recorder.count:
                self.agent.update(self.batches)
            after, reward, _, is_over, _ = self.env.step(action)
            self.recorder.add({"obs": obs, "action": action, "reward": reward}, is_over)
            obs = self.env.reset()[0] if is_over else after
            self.step += 1
        self.show()


if __name__ == "__main__":
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    Workspace().train()
