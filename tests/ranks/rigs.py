"""What the scenarios train and look at."""

import os
import random
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def collective():
    """Stands for a gradient exchange. A stray collective of savegame's would be matched with it."""
    total = torch.ones(3)
    dist.all_reduce(total)
    assert total.tolist() == [dist.get_world_size()] * 3


def leftovers(directory):
    return [name for name in os.listdir(directory) if name.startswith(".writing-")]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws(*generators):
    return [random.random(), np.random.rand(), torch.rand(()).item(), *(one.random() for one in generators)]


class Events:
    """A listener that writes down what it hears."""

    def __init__(self):
        self.heard, self.alerts = [], []

    def opened(self, run, alert):
        self.heard.append("opened")

    def resumed(self, start):
        self.heard.append(f"resumed {start.step}")

    def committed(self, checkpoint):
        self.heard.append(f"committed {checkpoint.step}")

    def alert(self, alert):
        self.alerts.append(alert)

    def closed(self):
        self.heard.append("closed")


@contextmanager
def before_each_file(action, when=True):
    """Run `action(path)` before this process creates a file."""
    from savegame.store import fs

    create = fs.create
    if when:
        fs.create = lambda path, **options: (action(path), create(path, **options))[1]
    try:
        yield
    finally:
        fs.create = create


class Net(nn.Module):
    """Sizes that neither 2 nor 3 divides, one too small to give every rank a row, a buffer, and a tied weight."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.third, self.head = (
            nn.Linear(*sizes) for sizes in [(5, 7), (7, 7), (7, 7), (7, 1)]
        )
        self.third.weight = self.second.weight
        self.register_buffer("scale", torch.rand(5))

    def forward(self, x):
        return self.head(self.third(self.second(self.first(x * self.scale).tanh()).tanh()))


def learner(seed, mesh=None):
    """A model, sharded if there is a mesh, and its optimizer."""
    model = Net(seed)
    if mesh is not None:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.first, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.01)}


def train(state, steps, rank=0):
    for step in steps:
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(100 * step + rank))
        state["optimizer"].zero_grad()
        state["model"](x).square().mean().backward()
        state["optimizer"].step()


def whole(state):
    """Every tensor of a learner, gathered by torch."""
    slots = state["optimizer"].state_dict()["state"]
    found = {**state["model"].state_dict(), **{f"{n}.{key}": slots[n][key] for n in slots for key in slots[n]}}
    return {name: (one.full_tensor() if hasattr(one, "full_tensor") else one).clone() for name, one in found.items()}
