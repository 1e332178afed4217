"""Runs a golden program, and turns what it held into digests that can be kept beside its checkpoint.

A program is `train(total, stop) -> (report, state)`. It works in the current folder, resumes what it finds there, and
sends itself SIGTERM so that it saves at the step `stop`. It reads `state` from the live objects without savegame.
"""

import collections
import dataclasses
import enum
import hashlib
import json
import os
import random
import signal
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch

import savegame

DEPTH = 3  # of the paths that get a digest of their own, so that a failure says where
PLAIN = int | float | str | bytes | enum.Enum | np.dtype | torch.dtype | torch.device | None  # their repr is complete


@dataclasses.dataclass(frozen=True)
class Golden:
    train: Callable
    step: int  # of the checkpoint; the program ends at three times this
    run: str = "run"  # where the program keeps its checkpoints


def terminate_if(due):
    if due:
        signal.raise_signal(signal.SIGTERM)


def global_generators():
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}


def _children(value):
    """None for a value without parts."""
    if isinstance(value, Mapping) or (hasattr(value, "batch_size") and hasattr(value, "items")):
        return {key if type(key) is str else repr(key): inner for key, inner in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value, key=repr)))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return dict(enumerate(value.tolist()))
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.BitGenerator):
        return value.state
    if isinstance(value, random.Random):
        return {"state": value.getstate()}
    if isinstance(value, torch.Generator):
        return {"state": value.get_state()}
    if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | enum.Enum):
        return vars(value)
    return None


def _kind(value):
    if isinstance(value, savegame.Record):
        return f"Record[{value.type_name}]"
    if isinstance(value, collections.deque):
        return f"deque({value.maxlen})"
    return type(value).__name__


def _content(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.detach().numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, value.tobytes()
    assert isinstance(value, PLAIN), f"There is no digest for a {type(value)}."
    return value


def digest(value, above=()):
    """Of types, order and bits. A value that holds itself counts by how far up it is."""
    if id(value) in above:
        return f"{len(above) - above.index(id(value))} up"
    above = (*above, id(value))
    children = _children(value)
    content = _content(value) if children is None else [(key, digest(inner, above)) for key, inner in children.items()]
    return hashlib.sha256(repr((_kind(value), content)).encode()).hexdigest()[:10]


def digests(value, path="", depth=DEPTH):
    children = _children(value)
    if not depth or not children or len(children) > 30 or isinstance(value, np.random.Generator):
        return {path: digest(value)}
    found = {path: f"{_kind(value)} {digest(list(children))}"}
    for key, inner in children.items():
        found |= digests(inner, f"{path}/{key}", depth - 1)
    return found


def train(golden, total, stop=None):
    """`total` and `stop` are multiples of the golden's step."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    report, state = golden.train(total * golden.step, stop and stop * golden.step)
    return {"resumed": report and {"step": report.step, "exact": report.exact}, "state": digests(state)}


def read(golden):
    checkpoint = savegame.Run(golden.run).latest
    checkpoint.verify()
    return {"step": checkpoint.step, "loaded": digests({**checkpoint.load(), "(meta)": checkpoint.meta})}


def entry_point(goldens):
    """What a test's server calls in a new process. The result goes to a file, since frameworks print."""

    def call(action, name, folder, result, **options):
        os.chdir(folder)
        found = {"train": train, "read": read}[action](goldens[name], **options)
        Path(result).write_text(json.dumps(found))

    return call
