"""Training states, and how each changes between two saves."""

import functools

import numpy as np
import torch
from torch import nn

import savegame


class Arrays:
    """A buffer in the form that every tool takes."""

    def __init__(self, tensors=None):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        for name, tensor in state.items():
            self.tensors[name].copy_(tensor)


class Workload:
    def __init__(self, width=540, layers=4, frozen=0):
        torch.manual_seed(0)
        self.policy = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.policy[:frozen].requires_grad_(False)
        self.trained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(self.trained, fused=True)
        self.state = {"policy": self.policy, "optimizer": self.optimizer}
        for parameter in self.trained:
            parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()

    def advance(self):
        """Returns the number of bytes that changed."""
        for parameter in self.trained:  # each step meets new gradients, as it does after `zero_grad`
            parameter.grad = parameter.grad.detach()
        self.optimizer.step()
        return 3 * sum(parameter.nbytes for parameter in self.trained)

    def state_dicts(self):
        return {name: item.state_dict() for name, item in self.state.items()}

    def items(self, *, ring):
        return self.state


class Replay(Workload):
    """A full ring buffer beside the small model. `rows(count)` makes that many new rows of each array."""

    def __init__(self, rows, nbytes, new_rows=None):
        super().__init__()
        self.rows, self.written = rows, 0
        one = rows(1)
        self.row_bytes = sum(array.nbytes for array in one.values())
        self.capacity = nbytes // self.row_bytes
        self.new_rows = new_rows or self.capacity // 100
        self.arrays = {name: np.zeros((self.capacity, *row.shape[1:]), row.dtype) for name, row in one.items()}
        self.state["replay"] = Arrays({name: torch.from_numpy(array) for name, array in self.arrays.items()})

    def fill(self):
        while self.written < self.capacity:
            self.add(min(self.capacity // 64, self.capacity - self.written))
        return self

    def add(self, count):
        places = np.arange(self.written, self.written + count) % self.capacity
        for name, rows in self.rows(count).items():
            self.arrays[name][places] = rows
        self.written += count

    def advance(self):
        self.add(self.new_rows)
        return super().advance() + self.new_rows * self.row_bytes

    def items(self, *, ring):
        replay = self.state["replay"]
        return {**self.state, "replay": savegame.Ring(replay, written=lambda: self.written) if ring else replay}


class Many(Workload):
    def __init__(self, count=10_000):
        self.state = {"tensors": Arrays({f"t{index}": torch.randn(16, 16) for index in range(count)})}

    def advance(self):
        tensors = list(self.state["tensors"].tensors.values())
        torch._foreach_add_(tensors, 1)
        return sum(tensor.nbytes for tensor in tensors)


def float_rows():
    """A humanoid's transitions, as noise: incompressible."""
    rng = np.random.default_rng(0)
    widths = {"obs": 376, "next_obs": 376, "action": 17, "reward": 1}
    return lambda count: {name: rng.random((count, width), np.float32) for name, width in widths.items()}


def atari_env():
    import ale_py
    import gymnasium as gym

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


@functools.cache
def atari_rows():
    """Breakout under random play, as stacks of four 84 x 84 frames. Every row is newly played."""
    env = atari_env()
    env.reset(seed=0)
    env.action_space.seed(0)

    def play(count):
        rows = {"obs": np.empty((count, 4, 84, 84), np.uint8), "action": np.empty(count, np.int64)}
        rows |= {"reward": np.empty(count, np.float32), "done": np.empty(count, np.float32)}
        for row in range(count):
            rows["action"][row] = env.action_space.sample()
            rows["obs"][row], rows["reward"][row], rows["done"][row], cut, _ = env.step(rows["action"][row])
            if rows["done"][row] or cut:
                env.reset()
        return rows

    return play


@functools.cache
def atari_replay():
    """Filling it takes a minute, so it is shared."""
    return Replay(atari_rows(), 2 * 10**9).fill()


WORKLOADS = {
    "small": Workload,
    "large": lambda: Workload(2048, 20),
    "frozen": lambda: Workload(2048, 56, frozen=54),  # 90% of the bytes of model and optimizer
    "atari": atari_replay,
    "floats": lambda: Replay(float_rows(), 2 * 10**9).fill(),
    "tensors": Many,
}
