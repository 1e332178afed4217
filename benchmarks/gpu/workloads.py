"""Training states on a device, and how each changes between two saves."""

import torch
from torch import nn

from benchmarks.common import BATCH, ENVS, FEATURES


class Model:
    """An MLP with Adam, all of which changes between saves."""

    def __init__(self, device, width=540, layers=4):
        torch.manual_seed(0)
        self.device = torch.device(device)
        self.policy = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(layers)))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 1e-5, fused=True)
        self.state = {"policy": self.policy, "optimizer": self.optimizer}
        for parameter in self.policy.parameters():
            parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()

    def advance(self):
        """Returns the number of bytes that changed."""
        self.optimizer.step()
        return 3 * sum(parameter.nbytes for parameter in self.policy.parameters())

    def tensors(self):
        """The live tensors by name, which is what the other tools save."""
        found = {f"policy.{name}": tensor for name, tensor in self.policy.state_dict().items()}
        for index, slots in enumerate(self.optimizer.state.values()):
            found |= {f"optimizer.{index}.{name}": tensor for name, tensor in slots.items()}
        return found


class Replay(Model):
    """A full buffer of noise beside a small model. Time is its first axis, or its second if it is env-major."""

    def __init__(self, device, nbytes, env_major=False, width=540):
        super().__init__(device, width)
        self.times, self.axis, self.written = max(100, int(nbytes) // (ENVS * FEATURES * 4)), int(env_major), 0
        shape = (ENVS, self.times, FEATURES) if env_major else (self.times, ENVS, FEATURES)
        self.buffer = self.state["buffer"] = torch.rand(shape, device=device)

    def add(self, count):
        at = self.written % self.times
        count = min(count, self.times - at)
        self.written += count
        return self.buffer.narrow(self.axis, at, count).uniform_()

    def advance(self):
        return super().advance() + self.add(self.times // 100).nbytes

    def tensors(self):
        return {**super().tensors(), "buffer": self.buffer}


class Loop(Replay):
    """Small kernels, eagerly, so that Python's speed at launching them is the limit."""

    def __init__(self, device, nbytes, env_major=False):
        super().__init__(device, nbytes, env_major, width=FEATURES)

    def step(self):
        self.add(1)
        rows = self.buffer.view(-1, FEATURES)
        batch = rows[torch.randint(len(rows), (BATCH,), device=self.device)]
        loss = (self.policy(batch) - batch).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()  # as logging does. It has to wait behind any long copy to the host.


def build(name, device, scale):
    """`scale` shrinks the large sizes, for a rehearsal."""
    return {
        "small": lambda: Model(device),
        "large": lambda: Model(device, max(8, round(2048 * scale**0.5)), 20),
        "buffer": lambda: Replay(device, 4e9 * scale),
        "huge": lambda: Replay(device, 20e9 * scale),
        # With a tiny model, whose bytes would otherwise flatter the ratio of those written to those changed.
        "env-major": lambda: Replay(device, 4e9 * scale, env_major=True, width=FEATURES),
        "host": lambda: Replay("cpu", 1e9 * scale, env_major=True, width=FEATURES),
        "loop": lambda: Loop(device, 4.3e9 * scale),
        "env-major-loop": lambda: Loop(device, 4.3e9 * scale, env_major=True),
    }[name]()
