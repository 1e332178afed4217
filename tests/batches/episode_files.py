"""In the shape of DrQ-v2: the loader takes episode files out of a folder. Its argument is the number of workers.

The workers then hold the only copy of the replay. The program repeats, because each file has a fixed turn.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

STEPS, EPISODE = 30, 4


class Replay(data.IterableDataset):
    def __init__(self, folder, workers):
        self.folder, self.workers = folder, max(workers, 1)
        self.files, self.episodes, self.draws = [], {}, 0

    def fetch(self):
        worker = data.get_worker_info()
        number = self.draws // 16 * self.workers + (worker.id if worker else 0)
        file = self.folder / f"{number}.npz"
        if not file.exists():  # a process that was killed has taken it
            return
        with np.load(file) as episode:
            self.episodes[file] = dict(episode)
        self.files.append(file)
        file.unlink()
        if len(self.files) > 3:
            del self.episodes[self.files.pop(0)]

    def sample(self):
        if self.draws % 16 == 0:
            self.fetch()
        self.draws += 1
        episode, row = self.episodes[random.choice(self.files)], np.random.randint(EPISODE)
        return episode["obs"][row], episode["reward"][row]

    def __iter__(self):
        while True:
            yield self.sample()


def seed_worker(worker):
    seed = int(np.random.get_state()[1][0]) + worker
    np.random.seed(seed), random.seed(seed)


class Workspace:
    def __init__(self, workers):
        self.folder = Path("buffer")
        self.folder.mkdir(exist_ok=True)
        self.loader = data.DataLoader(Replay(self.folder, workers), 2, num_workers=workers, worker_init_fn=seed_worker)
        self.critic, self._batches, self.rows, self.step = torch.nn.Linear(3, 1), None, [], 0
        self.optimizer = torch.optim.Adam(self.critic.parameters(), 0.01)

    @property
    def batches(self):
        if self._batches is None:
            self._batches = iter(self.loader)
        return self._batches

    def collect(self):
        obs = torch.randn(3)
        self.rows.append((obs.numpy(), np.float32(self.critic(obs).item() + random.random())))
        if len(self.rows) == EPISODE:
            obs, reward = map(np.array, zip(*self.rows, strict=True))
            np.savez(self.folder / f"{self.step // EPISODE}.npz", obs=obs, reward=reward)
            self.rows = []

    def train(self):
        while self.step < STEPS:
            stop_at(self.step)
            self.collect()
            if self.step >= 2 * EPISODE:
                obs, reward = next(self.batches)
                self.optimizer.zero_grad()
                (self.critic(obs).squeeze(-1) - reward).square().mean().backward()
                self.optimizer.step()
            self.step += 1
        print("weights", self.critic.weight.tolist())


def stop_at(step):
    if os.environ.get("STOP") == str(step):
        deadline = time.monotonic() + 60
        while not list(Path("run").glob("step-*")) and time.monotonic() < deadline:
            time.sleep(0.01)
        os.killpg(0, getattr(signal, os.environ["SIGNAL"]))


if __name__ == "__main__":
    os.setpgid(0, 0)
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    Workspace(int(sys.argv[1])).train()
