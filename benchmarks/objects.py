"""States of many small objects: a Q-table beside pickle, and how the cost grows with the objects and views."""

import collections
import dataclasses
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import savegame
from benchmarks import machine

STATES = 1_000_000


@dataclasses.dataclass
class Node:
    parent: object
    visits: int
    children: list


def _tree(count):
    nodes = [Node(None, 0, [])]
    for number in range(1, count):
        nodes.append(Node(nodes[number // 4], number, []))
        nodes[-1].parent.children.append(nodes[-1])
    return {"root": nodes[0]}


def _views(count):
    table = np.ones((8, count))
    return {"table": table, **{f"env{number}": table[:, number] for number in range(count)}}


def _q_table(count):
    table = collections.defaultdict(lambda: np.zeros(4))
    for state in range(count):
        table[state, state % 7, state % 3][0] = state
    return table


def _measured(action):
    before = machine.resident()
    return {"seconds": machine.timed(action), "memory": machine.peak() - before}


def _with_savegame(folder, build, count, saves):
    item = {}
    with savegame.Checkpointer(folder, {"item": item}) as ckpt:
        if not saves:
            return _measured(ckpt.resume)
        item.update(build(count))
        return _measured(lambda: (ckpt.save(1), ckpt.wait()))


def _with_pickle(path, build, count, saves):
    item = dict(build(count)) if saves else {}
    with open(path, "wb" if saves else "rb") as file:
        return _measured(lambda: pickle.dump(item, file, 5) if saves else item.update(pickle.load(file)))


def _save_and_restore(tool, *arguments):
    """Each in a new process, for a clean account of memory."""
    found = {}
    for name in ("save", "restore"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found[name] = pool.submit(tool, *arguments, name == "save").result()
    return found


def many_objects(folder):
    results = {
        "Q-table": _save_and_restore(_with_savegame, folder / "q", _q_table, STATES),
        "Q-table, pickle": _save_and_restore(_with_pickle, folder / "q.pkl", _q_table, STATES),
    }
    for name, build, count in (("tree", _tree, 10_000), ("views", _views, 2_000)):
        for size in (count, 10 * count):
            results[f"{name} of {size:,}"] = _save_and_restore(_with_savegame, folder / f"{name}{size}", build, size)
    return results
