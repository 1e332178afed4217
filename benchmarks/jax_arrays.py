"""savegame beside Orbax's asynchronous checkpointer, on the same JAX arrays, on JAX's default device.

A stall lasts until a training step that donates the state has run, so it includes all that a save left queued on the
device, and any copy that a save forces on the step. That step changes one element of each array.
"""

import argparse
import functools
import gc
import json
import logging
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import savegame
from benchmarks import common, machine, report
from savegame.snapshot.audit import FULL_AUDITS

WIDTHS = {"obs": 376, "next_obs": 376, "action": 17, "reward": 1}  # a humanoid's transitions
donating = functools.partial(jax.jit, donate_argnums=0)


@donating
def flip(tree):
    """The shortest training step. Done twice, it changes nothing."""
    return jax.tree.map(lambda array: array.at[(0,) * array.ndim].multiply(-1), tree)


@donating
def train(model):
    return jax.tree.map(lambda array: array * 0.999 + 0.001, model)


@donating
def add(replay, rows, at):
    return jax.tree.map(lambda array, new: jax.lax.dynamic_update_slice_in_dim(array, new, at, 0), replay, rows)


def size_of(tree):
    return sum(array.nbytes for array in jax.tree.leaves(tree))


class Workload:
    """Weights and Adam's two moments, and a full replay buffer if it has bytes. All of it is incompressible noise."""

    def __init__(self, width=540, layers=4, replay_bytes=0):
        self.rng, self.added = np.random.default_rng(0), 0
        self.new_rows = replay_bytes // (100 * 4 * sum(WIDTHS.values()))
        self.state = {"model": {part: self._layers(width, layers) for part in ("params", "mu", "nu")}}
        if replay_bytes:
            self.state["replay"] = self._rows(100 * self.new_rows)

    def _noise(self, *shape):
        return jax.numpy.array(self.rng.random(shape, np.float32))

    def _layers(self, width, count):
        return {f"dense{n}": {"kernel": self._noise(width, width), "bias": self._noise(width)} for n in range(count)}

    def _rows(self, count):
        return {name: self._noise(count, width) for name, width in WIDTHS.items()}

    def advance(self):
        """Returns the number of bytes that changed."""
        state, rows = self.state, {}
        state["model"] = train(state["model"])
        if "replay" in state:
            rows = self._rows(self.new_rows)
            state["replay"] = add(state["replay"], rows, self.added % 100 * self.new_rows)
            self.added += 1
        jax.block_until_ready(state)
        return size_of(state["model"]) + size_of(rows)

    def step(self):
        self.state.update(jax.block_until_ready(flip(self.state)))


class Savegame(common.Saving, common.Tool):
    name = "savegame"

    def __init__(self, state, folder):
        super().__init__(state, folder)
        self.ckpt = savegame.Checkpointer(folder, {"state": state}, listeners=[self])
        self.ckpt.resume()

    def close(self):
        self.ckpt.close()

    def restore(self, blank):
        start = time.perf_counter()
        with savegame.Checkpointer(self.folder, {"state": blank}) as ckpt:
            ckpt.resume()
            jax.block_until_ready(blank)
            return time.perf_counter() - start, blank


class Orbax(common.Tool):
    name, compresses = "Orbax", True  # as it does by default

    def __init__(self, state, folder):
        super().__init__(state, folder)
        self.checkpointer = self._checkpointer()

    def _checkpointer(self):
        return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=self.compresses))

    def save(self):
        self.checkpointer.save(self.path, args=ocp.args.PyTreeSave(self.workload))

    def finish(self):
        self.checkpointer.wait_until_finished()
        common.sync_tree(self.path)
        return time.perf_counter()

    def close(self):
        self.checkpointer.close()

    def restore(self, blank):
        request = ocp.args.PyTreeRestore(blank, ocp.checkpoint_utils.construct_restore_args(blank))
        with self._checkpointer() as checkpointer:
            start = time.perf_counter()
            restored = jax.block_until_ready(checkpointer.restore(self.path, args=request))
            return time.perf_counter() - start, restored


class OrbaxUncompressed(Orbax):
    name, compresses = "Orbax, uncompressed", False


def one_save(tool, workload):
    tool.prepare()
    before = common.sizes(tool.folder)
    start = time.perf_counter()
    tool.save()
    call = time.perf_counter() - start
    workload.step()
    stall = time.perf_counter() - start
    durable = tool.finish() - start
    workload.step()
    written = common.bytes_written(tool.folder, before)
    return {"call": call, "stall": stall, "durable": durable, "bytes": written}


def one_restore(tool, expected):
    """Seconds from a cold cache until the arrays are on the device, and whether they are those of the last save."""
    blank = jax.block_until_ready(jax.tree.map(jax.numpy.zeros_like, expected))
    common.evict(tool.folder)
    machine.resident()
    seconds, found = tool.restore(blank)
    same = jax.tree.map(lambda one, other: one.devices() == other.devices() and (one == other).all(), found, expected)
    return seconds, bool(jax.tree.all(same))


def compare(workload, folder, repeats):
    tools = [cls(workload.state, folder / cls.__name__) for cls in (Savegame, Orbax, OrbaxUncompressed)]
    step = statistics.median(machine.timed(workload.step) for _ in range(6))
    saves, restores = {tool: [] for tool in tools}, {tool: [] for tool in tools}
    gc.collect()
    gc.freeze()  # or whichever tool sets off a collection pays for all the libraries that are imported here
    for number in range(FULL_AUDITS + repeats):
        changed = workload.advance()
        for tool in common.in_turn(tools, number):
            if isinstance(tool, Savegame) or not 0 < number < FULL_AUDITS:  # only savegame has more to warm up
                saves[tool].append(one_save(tool, workload))
    for tool in tools:
        tool.close()
    for number in range(repeats):
        for tool in common.in_turn(tools, number):
            restores[tool].append(one_restore(tool, workload.state))
    gc.unfreeze()
    results = {
        tool.name: {
            "first": rows[0],
            "later": {name: statistics.median(row[name] for row in rows[-repeats:]) for name in rows[0]},
            "restore": statistics.median(seconds for seconds, _ in restores[tool]),
            "correct": all(correct for _, correct in restores[tool]),
        }
        for tool, rows in saves.items()
    }
    return {"bytes": size_of(workload.state), "changed": changed, "step": step, "tools": results}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(report.JAX_TITLES)}")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3, help="timed saves; eight times as many of the small model")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the large model and the buffer, to rehearse")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default, whichever JAX takes")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON, and not as tables")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(report.JAX_TITLES):
        parser.error(f"unknown: {', '.join(unknown)}")
    logging.disable(logging.WARNING)
    if arguments.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    on_gpu = jax.default_backend() == "gpu"
    if arguments.device == "cuda" and not on_gpu:
        parser.error(f"JAX {jax.__version__} finds no CUDA device. --device cpu rehearses without one.")
    workloads = {
        "small": Workload,
        "large": lambda: Workload(round(2048 * arguments.scale**0.5), 20),
        "floats": lambda: Workload(replay_bytes=round((4e9 if on_gpu else 2e9) * arguments.scale)),
    }
    results = {"device": f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, Orbax {ocp.__version__}"}
    results["has_gpu_targets"] = on_gpu and arguments.scale == 1
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only or workloads:
        with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as scratch:
            results[name] = compare(workloads[name](), Path(scratch), arguments.repeats * (8 if name == "small" else 1))
    text = f"{report.target_table({'jax': results})}\n{report.jax_tables(results)}"
    print(json.dumps(results) if arguments.json else text)


if __name__ == "__main__":
    main()
