"""A golden run with all that format 2 added. `python -m tests.golden.graph` writes it for the current version."""

import collections
import itertools
import sys

import numpy as np
import torch

import savegame
from tests.golden.state import FOLDER


class Link:
    def __init__(self, before):
        self.before = before


class Program:
    """Its values are small whole numbers, which every machine computes alike."""

    def __init__(self):
        self.constant, self.alias = np.zeros(3), [0]
        self.net = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(self.net.weight), torch.nn.init.ones_(self.net.bias)
        self.net.calls = 0
        self.net.register_buffer("memory", torch.zeros(2), persistent=False)
        self.loop = {"hidden": self.constant, "first": self.alias, "table": np.zeros((3, 2)), "chain": Link(None)}
        self.buffer = {"obs": np.zeros((4, 64, 8)), "written": 0}
        self.rows, self.episodes = collections.deque(maxlen=300), []
        ring = savegame.Ring(self.buffer, written=lambda: self.buffer["written"], axis=1)
        self.state = {"net": self.net, "loop": self.loop, "buffer": ring, "rows": self.rows, "episodes": self.episodes}

    def advance(self, step):
        loop = self.loop
        loop.update(hidden=loop["hidden"] + 1, second=self.alias, first=[step], row=loop["table"][1], net=self.net)
        loop["row"] += 1
        self.alias.append(step)
        for _ in range(40):
            loop["chain"] = Link(loop["chain"])
        self.net.calls += 1
        self.net.memory += 1
        self.net(torch.ones(2)).backward()
        self.net.bias.requires_grad_(False)
        self.buffer["obs"][:, self.buffer["written"] :][:, :8] = step
        self.buffer["written"] += 8
        frames = [np.full(4, 1000.0 * step + number) for number in range(261)]
        self.rows.extend(itertools.pairwise(frames))
        self.episodes[:] = [*self.episodes[5:], *(np.full(40 + number, step) for number in range(20))]

    def observe(self):
        loop, net, length, link = self.loop, self.net, 0, self.loop["chain"]
        while link:
            length, link = length + 1, link.before
        shared = [loop["second"] is self.alias, loop["net"] is net, self.rows[-2][1] is self.rows[-1][0]]
        shared.append(bool(np.shares_memory(loop["row"], loop["table"])))
        trained = [net.calls, net.memory, net.weight.grad, net.bias.requires_grad]
        arrays = [self.constant, loop["hidden"], loop["table"], self.buffer, self.rows, self.episodes]
        return [length, self.alias, shared, trained, arrays]


def write(target):
    from savegame.snapshot import units

    units.CUT_FROM_BYTES, units.MIN_PART_BYTES = 8192, 8192
    program = Program()
    with savegame.Checkpointer(target, program.state, keep_last=1) as ckpt:
        for step in range(ckpt.resume() + 1, 4):
            program.advance(step)
            ckpt.save(step)
    for path in (*target.rglob("*.lock"), *target.rglob(".changes")):
        path.unlink()


if __name__ == "__main__":
    from savegame.format.manifest import VERSION
    from tests.golden import graph  # so that its classes are not saved as those of __main__

    folder = FOLDER / f"v{VERSION}" / "graph"
    if folder.exists():
        sys.exit(f"{folder} exists, and a golden run is never rewritten.")
    graph.write(folder)
