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
import shutil
import sys
import traceback
import warnings

import numpy as np
import pytest
import xxhash
import zstandard
from click.testing import CliRunner

import savegame
from savegame.cli import main
from savegame.format import tables
from savegame.state.capturing import storage
from tests.durability.forgery import forge, forge_file, manifest_of
from tests.durability.graphs import cells_of, set_cells
from tests.durability.workload import PART_BYTES, noise
from tests.support import ROOT

ROUNDS = int(os.environ.get("SAVEGAME_FUZZ_ROUNDS", "150"))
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
    tied, memory, cycle = np.arange(3.0), np.arange(9.0), []
    cycle.append((cycle,))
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
        "shared": {"views": [tied[1:], memory[:5], memory[3:][::-1]], "cycle": cycle},
        "again": [cycle],
        "linked": tied[:2],
        "leader": tied[1:],
        "objects": [Counter(), savegame.attrs(Counter(), "state")],
        "generators": [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)],
    }


def golden_state():
    from tests.golden.state import build

    return build(7)


def golden_program():
    from tests.golden.graph import Program

    return Program().state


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
    *("tuple", "dict", "set", "record", "object", "pointer", "extras", "part", "ref", "held", {"array": 0}),
]
OF_TABLES = ("named", "self", "keys", "kind", "sizes", "maxlen", "base_item", "base_row", "mapped")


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
            key = rng.choice(
                ["same", "rows", "order", "grad", "device", "parts", "file", "class", "attrs", "info", *OF_TABLES]
            )
        container[key] = json.loads(json.dumps(new))
        done.append(f"{key}: {before!r:.80} -> {new!r:.80}")
    return done


def rewire(document, rng):
    """Point a few cells at other nodes of their item. Such a graph is mostly well-formed, but makes no sense."""
    graphs = {name: item["graph"] for name, item in document["items"].items() if type(item["graph"]["codes"]) is list}
    name = rng.choice(list(graphs))
    cells, size = cells_of(graphs[name]), sum(table["n"] for table in graphs[name]["tables"])
    changes = {rng.randrange(len(cells)): rng.randrange(size) for _ in range(rng.choice([1, 1, 2, 3]))}
    set_cells(graphs[name], [changes.get(place, cell) for place, cell in enumerate(cells)])
    return [f"cells of {name}: {changes}"]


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


def show(folder):
    CliRunner().invoke(main, ["show", str(folder)], catch_exceptions=False)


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
    ("build", "target"),
    [
        *((numpy_state, target) for target in ("manifest", "cells", "files")),
        *((torch_state, target) for target in ("manifest", "cells")),
    ],
)
def test_only_savegame_errors_come_out(seam, tmp_path, monkeypatch, global_generators, build, target):
    monkeypatch.setattr(storage, "_STACKED_FROM", 8)
    if target != "cells":
        monkeypatch.setattr(tables, "_INLINE_VALUES", 24)  # so that some columns lie in arrays
    with savegame.Checkpointer(tmp_path, build()) as ckpt:
        ckpt.save(1, score=1, meta={"note": 1})
    fuzz(savegame.Run(tmp_path).latest.path, build, target, ROUNDS // 4 if target == "cells" else ROUNDS)


@pytest.mark.parametrize(
    ("run", "build"), [("v1/run", golden_state), ("v2/run", golden_state), ("v2/graph", golden_program)]
)
def test_only_savegame_errors_come_out_of_earlier_formats(seam, tmp_path, global_generators, run, build):
    newest = savegame.Run(ROOT / "tests/golden" / run).latest.path
    fuzz(shutil.copytree(newest, tmp_path / newest.name), build, "manifest", ROUNDS // 4)


def fuzz(folder, build, target, rounds):
    resume(folder.parent, build())  # so that a refusal is due to a mutation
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

    for number in range(rounds):
        raw = json.loads(whole)
        if target == "files":
            entry = rng.choice([entry for item in raw["items"].values() for entry in item["files"]])
            path = folder / entry["path"]
            done = mutate_file(folder, entry, files[path], rng)
        else:
            done = rewire(raw, rng) if target == "cells" else mutate(raw, rng)
        forge(folder, raw)
        if attempt("open", lambda: savegame.Checkpoint(folder)):
            attempt("load", lambda: savegame.Checkpoint(folder).load())
            attempt("list", lambda: (best := savegame.Run(folder.parent).best) and (best.meta, best.score))
            if number % 8 == 0:
                attempt("show", lambda: show(folder))
            if target != "files":
                attempt("resume", lambda: resume(folder.parent, build()))
        if target == "files":
            path.write_bytes(files[path])
    assert not escaped, "\n".join(f"{where}: {what}" for where, what in escaped.items())
    assert min(outcomes["load", "accepted"], outcomes["load", "refused"]) > rounds // 100, outcomes
