"""Mutated manifests and safetensors files, under hashes that are right: only SavegameError may come out.

SAVEGAME_FUZZ_ROUNDS makes it longer.
"""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import os
import random
import sys
import traceback
import warnings

import numpy as np
import pytest
import xxhash
import zstandard

import savegame
from savegame.format import limits
from tests.durability.forgery import forge, forge_file, manifest_of
from tests.durability.workload import PART_BYTES, noise

ROUNDS = int(os.environ.get("SAVEGAME_FUZZ_ROUNDS", "300"))
Pair = collections.namedtuple("Pair", "obs done")
Phase = enum.Enum("Phase", "WARM TRAIN")


@dataclasses.dataclass
class Progress:
    step: int
    phase: Phase


class Counter:
    def __init__(self):
        self.state = {"n": 3, "mean": np.zeros(2)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def numpy_state():
    tied = np.arange(3.0)
    return {
        "plain": {
            "values": [None, 1 << 70, float("inf"), "\ud800", b"x", bytearray(2000), np.float32(1), {1}, (1, 2)],
            "more": [1j, range(3), datetime.date(2020, 1, 1), decimal.Decimal(1), fractions.Fraction(1, 3)],
            (1, 2): collections.defaultdict(list, a=[np.dtype("f4"), np.array([None, 1], object)]),
        },
        "arrays": [tied, tied, np.zeros((2, 3), order="F"), np.zeros(2, "i2,f4"), np.zeros((0, 3))],
        "large": np.concatenate([noise(PART_BYTES // 8, 0), np.repeat(np.uint64([0, 1]), PART_BYTES // 8)]),
        "replay": collections.deque([Pair(np.full(2, n), None if n % 2 else {"a": [n]}) for n in range(8)], 10),
        "progress": Progress(1, Phase.TRAIN),
        "objects": [Counter(), savegame.attrs(Counter(), "state")],
        "generators": [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)],
    }


def torch_state():
    import torch

    policy = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2).eval())
    optimizer = torch.optim.Adam(policy.parameters())
    policy(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    others = [torch.Size([1]), torch.float16, torch.eye(2).to_sparse(), torch.Generator(), torch.ones(2).bfloat16()]
    rows = collections.deque(torch.ones(2) * n for n in range(8))
    return {"policy": policy, "optimizer": optimizer, "others": others, "rows": rows}


JUNK = [
    *(None, True, False, 0, 1, -1, 2, 7, 1 << 31, 1 << 63, 10**30, 0.5, 1e308),
    *("", "x", "²", "cuda:²", "cpu", "meta", "\ud800", "bool", "uint8", "bfloat16", '"S0"', '"(2,,)i4"', "[[]]"),
    *("tensor", "parameter", "numpy", "os:system", "builtins:dict", "torch/cuda", "torch.Size", "attrs", "module"),
    *([], [[]], [0], [None], [-1, 2], ["x"], {}, {"t": "keep"}, {"t": "array", "i": 0}),
]


def places(node):
    """(container, key) of every value in parsed JSON."""
    for key in list(node) if type(node) is dict else range(len(node)):
        yield node, key
        if type(node[key]) in (dict, list):
            yield from places(node[key])


def mutate(document, rng):
    """Returns what it did."""
    everywhere, done = list(places(document)), []
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        container, key = rng.choice(everywhere)
        if key not in (container if type(container) is dict else range(len(container))):
            continue
        before, choice = container[key], rng.random()
        if choice < 0.1:
            del container[key]
            done.append(f"deleted {key}: {before!r:.80}")
            continue
        alike = [c[k] for c, k in everywhere if (k in c if type(c) is dict else k < len(c)) and k == key]
        new = rng.choice(alike if choice < 0.5 else JUNK)
        if choice > 0.9 and type(container) is dict:
            key = rng.choice(["same", "rows", "order", "grad", "device", "parts", "file", "class", "attrs", "info"])
        container[key] = json.loads(json.dumps(new))
        done.append(f"{key}: {before!r:.80} -> {new!r:.80}")
    return done


def mutate_file(folder, entry, original, rng):
    data = zstandard.decompress(original) if "content" in entry else original
    length = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.7:
        header = json.loads(data[8:length])
        done = mutate(header, rng)
        text = json.dumps(header).encode()
        data = len(text).to_bytes(8, "little") + text + data[length:]
    else:
        at = rng.randrange(length)
        done = [f"bytes at {at}"]
        data = rng.choice([data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :], data + b"\0"])
    if "content" in entry:
        entry["content"], data = xxhash.xxh3_128_hexdigest(data), zstandard.compress(data)
        if rng.random() < 0.3:
            at = rng.randrange(len(data))
            data = data[:at] + rng.randbytes(1) + data[at + rng.choice([1, 1000]) :]
    forge_file(folder, entry, data)
    return done


def resume(directory, state):
    with savegame.Checkpointer(directory, state) as ckpt:
        ckpt.resume()
        str(ckpt.resumed)


@pytest.fixture
def global_generators():
    """A resume sets them, here to nonsense."""
    states = random.getstate(), np.random.get_state()
    torch = sys.modules.get("torch")
    with torch.random.fork_rng([]) if torch else contextlib.nullcontext():
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])


@pytest.mark.parametrize(
    ("build", "target"), [(numpy_state, "manifest"), (numpy_state, "files"), (torch_state, "manifest")]
)
def test_only_savegame_errors_come_out(seam, tmp_path, monkeypatch, global_generators, build, target):
    monkeypatch.setattr(limits, "COLUMNS_FROM_ROWS", 8)
    with savegame.Checkpointer(tmp_path, build()) as ckpt:
        ckpt.save(1, score=1, meta={"note": 1})
    folder = savegame.Run(tmp_path).latest.path
    whole = json.dumps(manifest_of(folder))
    files = {path: path.read_bytes() for path in folder.rglob("*.safetensors*")}
    rng, escaped, outcomes = random.Random(0), {}, collections.Counter()

    def attempt(name, action):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                action()
            outcomes[name, "accepted"] += 1
            return True
        except savegame.SavegameError:
            outcomes[name, "refused"] += 1
        except Exception as error:
            frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "savegame" in frame.filename][-1]
            escaped.setdefault(f"{frame.filename}:{frame.lineno} {type(error).__name__}", (name, str(error), done))
        return False

    for _ in range(ROUNDS):
        raw = json.loads(whole)
        if target == "files":
            entry = rng.choice([entry for item in raw["items"].values() for entry in item["files"]])
            path = folder / entry["path"]
            done = mutate_file(folder, entry, files[path], rng)
        else:
            done = mutate(raw, rng)
        forge(folder, raw)
        if attempt("open", lambda: savegame.Checkpoint(folder)):
            attempt("load", lambda: savegame.Checkpoint(folder).load())
            attempt("list", lambda: (best := savegame.Run(tmp_path).best) and (best.meta, best.score))
            if target == "manifest":
                attempt("resume", lambda: resume(tmp_path, build()))
        if target == "files":
            path.write_bytes(files[path])
    assert not escaped, "\n".join(f"{where}: {what}" for where, what in escaped.items())
    assert min(outcomes["load", "accepted"], outcomes["load", "refused"]) > ROUNDS // 100, outcomes
