"""Copies of training state that are quick to take, pass between processes and compare."""

import pickle
import sys
from collections import deque

import numpy as np
import torch


def frozen(value):
    if torch.is_tensor(value):
        return f"tensor {frozen(value.detach().numpy())}"
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{value.shape} {value.tobytes().hex()}"
    if hasattr(value, "items"):
        return {key: frozen(inner) for key, inner in value.items()}
    return [frozen(inner) for inner in value] if isinstance(value, list | tuple | deque) else value


def seen():
    """What this process has seen, by step. It hangs on `sys`, where no checkpoint reaches."""
    return vars(sys).setdefault("seen_states", {})


def write(states, directory):
    (directory / "states.pickle").write_bytes(pickle.dumps(states))


def states(directory):
    """What the last script that ran there saw, by step."""
    return pickle.loads((directory / "states.pickle").read_bytes())
