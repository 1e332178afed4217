"""The stall of savegame beside that of Orbax's asynchronous checkpointer, on two processes of `jax.distributed`.

Each process has one CPU device. A stall is measured as in jax_arrays.py, from a common start, and is that of the slower
process. This fails if savegame restores wrong values.
"""

import argparse
import gc
import json
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import common, jax_loopback, report

PROCESSES = 2
_CASES = {  # the width of four layers, whether they are sharded, and the number of timed saves
    "small": (540, False, 11),
    "replicated": (2048, False, 5),
    "sharded": (2048, True, 5),
}


def measure(folder, scale=1.0):
    """Start the processes, and return their figures by case."""
    command = [sys.executable, "-m", "benchmarks.jax_processes", "--joined", "--folder", folder, "--scale", scale]
    for ended in jax_loopback.launch(command, PROCESSES, os.environ):
        if ended.code:
            raise RuntimeError(f"A process ended with {ended.code}:\n{ended.output}")
    return json.loads((folder / "figures.json").read_text())


def _spread(state, *, is_sharded):
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), ("d",))
    sharding = jax.sharding.NamedSharding(mesh, jax.P("d") if is_sharded else jax.P())
    return jax.tree.map(lambda one: jax.make_array_from_callback(one.shape, sharding, one.__getitem__), state)


def _one_save(tool, workload):
    import numpy as np
    from jax.experimental import multihost_utils

    tool.prepare()
    multihost_utils.sync_global_devices("start")
    start = time.perf_counter()
    tool.save()
    workload.step()
    stall = time.perf_counter() - start
    tool.finish()
    durable = time.perf_counter() - start
    workload.step()
    return multihost_utils.process_allgather(np.array([stall, durable])).max(0).tolist()


def _compare(name, folder, scale):
    import jax

    from benchmarks import jax_arrays, jax_workloads, machine

    width, is_sharded, repeats = _CASES[name]
    workload = jax_workloads.Workload(round(width * scale**0.5 / PROCESSES) * PROCESSES)
    workload.state.update(_spread(workload.state, is_sharded=is_sharded))
    classes = jax_arrays.Savegame, jax_arrays.Orbax, jax_arrays.OrbaxUncompressed
    tools = [cls(workload.state, folder / f"{name}-{cls.__name__}") for cls in classes]
    step = statistics.median(machine.timed(workload.step) for _ in range(6))
    saves = {tool.name: [] for tool in tools}
    gc.collect()
    gc.freeze()
    for number in range(1 + repeats):  # the first is not counted
        workload.advance()
        for tool in common.in_turn(tools, number):
            saves[tool.name].append(_one_save(tool, workload))
    for tool in tools:
        tool.close()
    _, found = tools[0].restore(jax.tree.map(lambda array: array * 0, workload.state))
    if not jax.tree.all(jax.tree.map(lambda one, other: (one == other).all(), found, workload.state)):
        sys.exit("savegame restored wrong values.")
    medians = {tool: map(statistics.median, zip(*rows[1:], strict=True)) for tool, rows in saves.items()}
    figures = {tool: dict(zip(("stall", "durable"), pair, strict=True)) for tool, pair in medians.items()}
    return {"bytes": jax_workloads.size_of(workload.state), "step": step, "tools": figures}


def _as_one_process(folder, scale):
    jax_loopback.join()
    import jax

    logging.disable(logging.WARNING)
    results = {name: _compare(name, folder, scale) for name in _CASES}
    if jax.process_index() == 0:
        (folder / "figures.json").write_text(json.dumps(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="on the disk to measure")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the models, to rehearse")
    parser.add_argument("--joined", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.joined:
        return _as_one_process(arguments.folder, arguments.scale)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as scratch:
        print(report.jax_processes_table(measure(Path(scratch), arguments.scale)))


if __name__ == "__main__":
    main()
