"""What the golden runs hold. `python -m tests.golden.state` writes the run of the current format version, once."""

import collections
import dataclasses
import enum
import os
import pathlib
import random
import sys
import types

import gymnasium as gym
import numpy as np
import torch

import savegame

FOLDER = pathlib.Path(__file__).parent
Transition = collections.namedtuple("Transition", "obs reward following")


class Phase(enum.Enum):
    TRAIN = 2


@dataclasses.dataclass
class Progress:
    step: int
    phase: Phase


class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(100), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action):
        self.place += int(self.np_random.integers(9))
        return self.place, 0.0, False, False, {}


def build(n):
    """Every kind of node, array and file. All numbers are exact, so any machine builds the same."""
    policy = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    policy[2].weight = policy[0].weight
    optimizer = torch.optim.SGD(policy.parameters(), 0.5, momentum=0.5)
    for parameter in policy.parameters():
        parameter.data.fill_(n)
        parameter.grad = torch.full_like(parameter, n)
    optimizer.step()
    env = Walk()
    env.reset(seed=n), env.step(0)
    obs = np.zeros((3, 1024), np.uint8)
    obs[0], obs[1] = list(random.Random(n).randbytes(1024)), n
    rows = (Transition(np.full(2, i * n, np.int16), i / 4, None if i % 7 else np.float32(i)) for i in range(256))
    values = {
        (1, "key"): [None, True, n << 100, float("inf"), "é\ud800", b"\0\1", np.float16(n), {n}, 1j * n],
        "arrays": [torch.full((2,), n, dtype=torch.bfloat16), np.full((2, 3), n, ">i4").T, np.array([n], object)],
        "types": [pathlib.PurePosixPath("a/b"), torch.Size([n]), collections.Counter(a=n)],
    }
    return {
        "policy": policy,
        "optimizer": optimizer,
        "env": env,
        "replay": savegame.attrs(types.SimpleNamespace(obs=obs, count=n)),
        "rows": collections.deque(rows, 300),
        "progress": Progress(n, Phase.TRAIN),
        "generators": [random.Random(n), np.random.default_rng(n), torch.Generator().manual_seed(n)],
        "values": values,
    }


def write_run(directory):
    from savegame.snapshot import units

    units.CUT_FROM_BYTES, units.MIN_PART_BYTES, units.SHARD_FROM_BYTES = 2048, 1024, 800
    for n in (1, 2):
        with savegame.Checkpointer(directory, build(n)) as ckpt:
            ckpt.resume(skip=["*"] if n > 1 else [])
            random.seed(n), np.random.seed(n), torch.manual_seed(n)
            ckpt.save(10 * n, meta={"n": n}, hold=n == 1, score=None if n == 1 else 3)
    savegame.Run(directory).at(10).set_score(5)
    savegame.Run(directory).at(10).pin()


def write_ranks(rank, directory, rendezvous):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    sharded = distribute_tensor(torch.arange(6.0).reshape(3, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    with savegame.Checkpointer(directory, {"sharded": sharded, "own": savegame.per_rank({"rank": rank})}) as ckpt:
        ckpt.save(1)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    import tempfile

    from savegame.format.manifest import VERSION
    from tests.golden import state  # so that its classes are not saved as those of __main__

    target = FOLDER / f"v{VERSION}"
    if target.exists():
        sys.exit(f"{target} exists, and a golden run is never rewritten.")
    state.write_run(target / "run")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(state.write_ranks, (target / "ranks", f"{scratch}/store"), 2)
    for path in (*target.rglob("*.lock"), *target.rglob(".changes")):
        path.unlink()
