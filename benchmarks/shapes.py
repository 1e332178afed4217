"""Five shapes of plain data, beside pickle: the stall of a save, and a resume into an empty state."""

import dataclasses
import gc
import multiprocessing
import pickle
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import savegame
from benchmarks import machine

SAVES = 3


@dataclasses.dataclass
class Transition:
    obs: np.ndarray
    action: int
    reward: float
    next_obs: np.ndarray
    done: bool


class SearchNode:
    def __init__(self, parent, prior):
        self.parent, self.prior, self.visits, self.value, self.children = parent, prior, 0, 0.0, {}


def _observations(count):
    return [row.copy() for row in np.random.default_rng(0).random((count, 8), np.float32)]


def transitions(count):
    obs = _observations(2 * count)
    return [Transition(obs[2 * n], n % 4, n / 7, obs[2 * n + 1], n % 50 == 0) for n in range(count)]


def sharing_tuples(count):
    obs = _observations(count + 1)
    return [(obs[n], n % 4, n / 7, obs[n + 1], {"lives": n % 5, "cost": n / 3}) for n in range(count)]


def search_tree(count):
    nodes = [SearchNode(None, 1.0)]
    for n in range(1, count):
        parent = nodes[(n - 1) // 4]
        nodes.append(parent.children.setdefault(n % 4, SearchNode(parent, 1 / n)))
    return nodes[0]


def counts(count):
    return {(n // 1000, n % 1000, n % 3): n % 97 for n in range(count)}


def log_entries(count):
    extras = {}, {"return": 1.5, "length": 200}, {"phase": "eval"}
    return [{"step": n, "loss": 1 / (n + 1), **extras[n % 3]} for n in range(count)]


SHAPES = {
    "dataclass transitions": (transitions, 200_000),
    "tuples that share observations and end in a dict": (sharing_tuples, 200_000),
    "nodes of a search tree": (search_tree, 50_000),
    "counts with tuple keys": (counts, 1_000_000),
    "log entries with uneven keys": (log_entries, 200_000),
}


def _save(folder, build, count):
    item, stalls = {}, []
    with savegame.Checkpointer(folder / "run", {"item": item}) as ckpt:
        ckpt.resume()
        item["data"] = build(count)
        before = machine.resident()
        for step in range(SAVES):
            stalls.append(machine.timed(lambda step=step: ckpt.save(step + 1)))
            ckpt.wait()
        memory = machine.peak() - before
    gc.disable()
    dumps = [machine.timed(lambda: pickle.dumps(item, 5)) for _ in range(SAVES)]
    (folder / "pickle").write_bytes(pickle.dumps(item, 5))
    return {"stall": statistics.median(stalls), "dumps": statistics.median(dumps), "memory": memory}


def _resume(folder):
    with savegame.Checkpointer(folder / "run", {"item": {}}) as ckpt:
        return {"resume": machine.timed(ckpt.resume)}


def _unpickle(folder):
    data, kept = (folder / "pickle").read_bytes(), []
    gc.disable()  # which makes pickle up to four times as fast, and which savegame does for itself
    return {"loads": machine.timed(lambda: kept.append(pickle.loads(data)))}


def measure(folder, build, count):
    """Return the figures of one state. Each step has a process of its own."""
    folder.mkdir()
    found = {}
    for step, *arguments in ((_save, build, count), (_resume,), (_unpickle,)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found |= pool.submit(step, folder, *arguments).result()
    return found


def shapes(folder):
    """Measure each shape at its size, and at a tenth of that."""
    return {
        f"{size:,} {name}": {
            **measure(folder / f"{build.__name__}{size}", build, size),
            "is_whole": size == count,
            "has_arrays": build in (transitions, sharing_tuples),
        }
        for name, (build, count) in SHAPES.items()
        for size in (count // 10, count)
    }
