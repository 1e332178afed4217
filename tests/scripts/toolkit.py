"""Functions that the written scripts share. Each script gets a copy of this file, which has no state."""

import collections
import hashlib
import os
import random
import types

import numpy as np
import torch


def pause(step):
    """Say which pass begins, and wait for a byte or the end of stdin. That is when the test sends its signals."""
    os.write(1, b"pass %d\n" % step)
    os.read(0, 1)


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def mlp(outputs=2):
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, outputs))


def loss_of(net):
    return (net(torch.randn(5, 4)) - 1).square().mean()


def fit(net, optimizer):
    """Take one step on a random batch, and return the loss."""
    optimizer.zero_grad()
    loss = loss_of(net)
    loss.backward()
    optimizer.step()
    return loss.item()


def play(env, action):
    """Take one step, and begin a new episode if this one is over."""
    obs, reward, terminated, truncated, _ = env.step(action)
    return (env.reset()[0] if terminated or truncated else obs), reward


def digest(value):
    return hashlib.sha1(repr(_describe(value, ())).encode()).hexdigest()[:8]


def _describe(value, above):
    if isinstance(value, bool | int | float | str | bytes | np.generic | None):
        return value
    if id(value) in above:
        return "cycle"
    return type(value).__name__, [_describe(one, (*above, id(value))) for one in _contents(value)]


def _contents(value):
    """Return what is compared of a value. For a library's object that is little: the trace shows its effect."""
    if isinstance(value, torch.Tensor):
        return value.requires_grad, value.detach().numpy()
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else (str(value.dtype), str(value.shape), value.tobytes())
    if isinstance(value, torch.nn.Module):
        return value.training, dict(value.named_parameters()), dict(value.named_buffers())
    if isinstance(value, torch.optim.Optimizer):
        saved = value.state_dict()
        slots = [(index, sorted(slot.items())) for index, slot in sorted(saved["state"].items())]
        return slots, [group["lr"] for group in saved["param_groups"]]
    if isinstance(value, np.random.Generator):
        return sorted(value.bit_generator.state.items())
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | collections.deque):
        return value
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, types.SimpleNamespace) or type(value).__module__.startswith(("__main__", "helper_")):
        return sorted((name, one) for name, one in getattr(value, "__dict__", {}).items() if name[0] != "_")
    return ()
