"""One workload, saved by every tool in turn."""

import gc
import os
import statistics
import threading
import time

import numpy as np
import torch

from benchmarks import common, machine
from benchmarks.tools import Savegame, flatten
from savegame.snapshot.audit import FULL_AUDITS

_SMALL_BYTES = 100 << 20  # every tool's restore of less is timed in every round
_MATRIX = torch.ones(384, 384)


def flip(tensors):
    """Changes both ends of every tensor. Done twice, it changes nothing."""
    for one in tensors:
        one[0] ^= 1
        one[-1] ^= one.size > 1


def one_save(tool, tensors, kept):
    """`kept` is the memory that each tool holds from earlier saves. `tensors` change once the call returns."""
    tool.prepare()
    before = machine.resident()
    start = time.perf_counter()
    tool.save()
    stall = time.perf_counter() - start
    flip(tensors)
    durable = tool.finish() - start
    flip(tensors)
    memory = kept[tool] + machine.peak() - before
    kept[tool] = max(0, kept[tool] + machine.resident() - before)
    return {"stall": stall, "durable": durable, "bytes": tool.written(), "memory": memory}


def _train(until):
    """Multiply matrices on every core. Returns the steps, and their seconds."""
    start, steps = time.perf_counter(), 0
    while not until():
        torch.mm(_MATRIX, _MATRIX)
        steps += 1
    return steps, time.perf_counter() - start


def _seconds_per_step():
    deadline = time.perf_counter() + 0.2
    steps, seconds = _train(lambda: time.perf_counter() > deadline)
    return seconds / steps


def time_lost(tool):
    """Seconds of training that one save costs, from its call until its files are durable."""
    tool.prepare()
    finishing, before = threading.Thread(target=tool.finish), _seconds_per_step()
    stall = machine.timed(tool.save)
    finishing.start()
    steps, seconds = _train(lambda: not finishing.is_alive())
    return stall + seconds - steps * (before + _seconds_per_step()) / 2


def restore(tool, expected):
    """Seconds to read everything into new memory from a cold cache, and whether it is what was there at the call."""
    common.evict(tool.folder)
    machine.resident()
    start = time.perf_counter()
    loaded = tool.load()
    seconds = time.perf_counter() - start
    found = flatten(loaded)
    return seconds, all(torch.equal(torch.as_tensor(found[key]), tensor) for key, tensor in expected.items())


def measure_limits(raw, noise, folder):
    found = {"hash": machine.hash_pass(raw)}
    if noise is not None:
        found["copy"] = machine.copy_pass(raw, noise)
        os.sync()  # or the raw write would pay for the checkpoint that was just deleted
        found["write"] = min(machine.raw_write(folder, noise, direct=direct) for direct in (False, True))
        os.sync()
    return found


def medians(rows):
    return {name: statistics.median(row[name] for row in rows) for name in rows[0]}


def compare(workload, classes, folder, repeats):
    tools = [cls(workload, folder / cls.__name__) for cls in classes]
    gc.collect()
    gc.freeze()  # or whichever tool sets off a collection pays for all the libraries that are imported here
    expected = flatten(workload.state_dicts())
    raw = [tensor.numpy().reshape(-1).view(np.uint8) for tensor in expected.values()]
    total = sum(one.size for one in raw)
    saves, kept, limits = {tool: [] for tool in tools}, dict.fromkeys(tools, 0), []
    # Copying and writing everything are only the limits where most of it changes.
    noise = machine.noise(total) if workload.advance() > total // 2 else None
    rounds = FULL_AUDITS + repeats
    for number in range(rounds):
        changed = workload.advance()
        opening = 0 < number < FULL_AUDITS  # only savegame has anything to warm up
        for tool in common.in_turn(tools, number):
            if isinstance(tool, Savegame) or not opening:
                saves[tool].append(one_save(tool, raw[-200:] if number == rounds - 1 else [], kept))
            if tool is tools[0] and number >= FULL_AUDITS:  # right after savegame's save, since the machine drifts
                limits.append(measure_limits(raw, noise, folder))
    del noise
    restores = {tool: [] for tool in tools}
    for number in range(repeats):
        for tool in common.in_turn(tools, number):
            if tool.restores_often or total < _SMALL_BYTES or not number:
                restores[tool].append(restore(tool, expected))
    losses = {tool: [] for tool in tools}
    for number in range(max(3, repeats // 2)):
        workload.advance()
        for tool in common.in_turn(tools, number):
            losses[tool].append(time_lost(tool))
    results = {}
    for tool in tools:
        rows = saves[tool]
        results[tool.name] = {
            "first": rows[0],
            "later": {**medians(rows[-repeats:]), "lost": statistics.median(losses[tool])},
            "restore": statistics.median(seconds for seconds, _ in restores[tool]),
            "correct": all(correct for _, correct in restores[tool]),
        }
        if getattr(tool, "ring", False):
            results[tool.name]["audits"] = medians(rows[1:FULL_AUDITS])
        tool.close()
    gc.unfreeze()
    return {"bytes": total, "changed": changed, **medians(limits), "tools": results}
