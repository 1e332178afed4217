"""Saves envs at many points, restores them in a new process, and compares what follows byte for byte."""

import hashlib
import importlib
import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import savegame
from tests.support import run_python

OLD = gym.__version__.startswith("0.")
FURTHER = 200


def digest(value):
    return hashlib.sha1(b"|".join(_parts(value))).hexdigest()[:12]


def _parts(value):
    yield type(value).__name__.encode()
    if isinstance(value, dict):
        timed = "r" in value and "l" in value  # episode statistics, whose "t" is wall time
        yield from _parts([pair for pair in value.items() if not (timed and pair[0] == "t")])
    elif isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        for inner in value:
            yield from _parts(inner)
    elif value is None or isinstance(value, str | int):
        yield repr(value).encode()
    else:
        array = np.asarray(value)
        assert not array.dtype.hasobject, value
        yield f"{array.dtype.str}{array.shape}".encode() + array.tobytes()


def is_vector(env):
    return isinstance(env.unwrapped, gym.vector.VectorEnv)


def start(env, seed):
    env.reset(seed=seed)
    env.action_space.seed(seed)
    return env


def advance(env, progress):
    """One step, or the reset that is owed. Actions come from the env's own space."""
    if any(progress["ended"]):
        mode = env.metadata.get("autoreset_mode") if is_vector(env) else None
        if not is_vector(env) or (mode and mode.name == "DISABLED"):
            options = {"reset_mask": np.array(progress["ended"])} if is_vector(env) else None
            progress["ended"] = []
            return digest(env.reset(options=options))
    outcome = env.step(env.action_space.sample())
    progress["ended"] = np.atleast_1d(np.logical_or(outcome[2], outcome[3])).tolist()
    return digest(outcome)


def play(env, count, progress=None):
    progress = {"ended": []} if progress is None else progress
    return [advance(env, progress) for _ in range(count)]


def record(make, directory, also):
    """Returns, by point, what an env that was never captured goes on to do."""
    untouched, progress, trace, ends = start(make(), 1), {"ended": []}, [], []
    while len(trace) < max([*also, *ends]) + 2 + FURTHER or not ends:
        trace.append(advance(untouched, progress))
        if any(progress["ended"]) and not ends:
            ends.append(len(trace))
    untouched.close()
    points = sorted({*also, ends[0] - 1, ends[0], ends[0] + 1})
    env, progress = start(make(), 1), {"ended": []}
    with savegame.Checkpointer(directory, {"env": env, "progress": progress}, every=None, keep_last=None) as ckpt:
        for index in range(points[-1] + 10):
            if index in points:
                ckpt.save(index)
            assert advance(env, progress) == trace[index], f"saving changed step {index}"
    env.close()
    return {point: trace[point : point + FURTHER] for point in points}


def replay(make, directory):
    """The first env has never been reset. The second has another seed, and is restored into again and again."""
    traces, env = {}, make()
    for index, checkpoint in enumerate(savegame.Run(directory).checkpoints[::-1]):
        if index == 1:
            env.close()
            env = start(make(), 77)
            play(env, 3)
        progress = {}
        checkpoint.restore({"env": env, "progress": progress})
        traces[checkpoint.step] = play(env, FURTHER, progress)
    with savegame.Checkpointer(directory, {"env": env, "progress": {}}, every=None) as ckpt:
        ckpt.resume()
        assert ckpt.resumed.exact, ckpt.resumed
    env.close()
    return traces


def assert_exact(module, family, tmp_path, also=(7,)):
    """`family` names a dict of env factories in `module`."""
    cases = getattr(importlib.import_module(module), family)
    expected = {name: record(make, tmp_path / str(i), also) for i, (name, make) in enumerate(cases.items())}
    run_python("-m", "tests.envs.harness", module, family, tmp_path)
    found = json.loads((tmp_path / "traces.json").read_text())
    wrong = [
        f"{name}, saved at {point}, differs {[a == b for a, b in zip(trace, got, strict=True)].index(False)} steps on"
        for name, traces in expected.items()
        for point, trace in traces.items()
        if (got := found[name][str(point)]) != trace
    ]
    assert expected and not wrong, "\n".join(wrong)


def resumed(tmp_path, saved, live, **options):
    """Save one env or state, resume another from it, and return the report. How that one differs is no edit."""
    saved, live = (one if isinstance(one, dict) else {"env": one} for one in (saved, live))
    with savegame.Checkpointer(tmp_path / "run", saved) as ckpt:
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path / "run", live) as ckpt:
        ckpt.resume(**{"settings": "saved", **options})
        return ckpt.resumed


if __name__ == "__main__":
    factories, root = getattr(importlib.import_module(sys.argv[1]), sys.argv[2]), Path(sys.argv[3])
    results = {name: replay(make, root / str(index)) for index, (name, make) in enumerate(factories.items())}
    (root / "traces.json").write_text(json.dumps(results))
