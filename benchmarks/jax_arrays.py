"""savegame beside Orbax's asynchronous checkpointer, on the same JAX arrays, on JAX's default device.

A stall lasts until a training step that donates the state has run, so it includes all that a save left queued on the
device, and any copy that a save forces on the step. That step changes one element of each array.

The cases after the first three are for a GPU's targets, and measure savegame alone. The largest takes 20 GB on the
disk, and twice that on the device to restore. This fails if a case does, or if savegame restores wrong values. A target
that is missed is only reported.
"""

import argparse
import gc
import json
import logging
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import closing
from pathlib import Path

import jax
import orbax.checkpoint as ocp

import savegame
from benchmarks import common, jax_workloads, machine, report
from benchmarks.jax_workloads import size_of
from savegame.snapshot.audit import FULL_AUDITS


class Savegame(common.Saving, common.Tool):
    name = "savegame"

    def __init__(self, state, folder):
        super().__init__(state, folder)
        self.ckpt = savegame.Checkpointer(folder, {"state": state}, listeners=[self], device_staging_bytes="24GB")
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


@jax.jit
def checksums(state):
    """One for each row. They stand for a state that is too large to keep beside a blank one and the restored one."""
    words = jax.tree.map(lambda array: jax.numpy.atleast_1d(array).view("uint32"), state)
    return jax.tree.map(lambda array: array.sum(-1), words)


def last_restore(tool, workload):
    """As `one_restore`, of a save after which training went on at once. This ends the tool and the workload."""
    expected = jax.device_get(checksums(workload.state))
    with closing(tool):
        tool.prepare()
        tool.save()
        workload.advance()
    shapes = jax.eval_shape(lambda state: state, workload.state)
    workload.state.clear()
    blank = jax.tree.map(lambda one: jax.numpy.zeros(one.shape, one.dtype, device=workload.device), shapes)
    common.evict(tool.folder)
    seconds, found = tool.restore(jax.block_until_ready(blank))
    same = jax.tree.map(lambda one, other: (one == other).all(), jax.device_get(checksums(found)), expected)
    return seconds, bool(jax.tree.all(same))


def timed_saves(tools, workload, warm_up_saves, repeats):
    step = statistics.median(machine.timed(workload.step) for _ in range(6))
    saves = {tool.name: [] for tool in tools}
    gc.collect()
    gc.freeze()  # or whichever tool sets off a collection pays for all the libraries that are imported here
    for number in range(warm_up_saves + repeats):
        changed = workload.advance()
        for tool in common.in_turn(tools, number):
            if isinstance(tool, Savegame) or not 0 < number < warm_up_saves:  # only savegame has more to warm up
                saves[tool.name].append(one_save(tool, workload))
    figures = {
        tool: {
            "first": rows[0],
            "later": {key: statistics.median(row[key] for row in rows[-repeats:]) for key in rows[0]},
        }
        for tool, rows in saves.items()
    }
    return {"bytes": size_of(workload.state), "changed": changed, "step": step, "tools": figures}


def compare(workload, folder, repeats):
    tools = [cls(workload.state, folder / cls.__name__) for cls in (Savegame, Orbax, OrbaxUncompressed)]
    result = timed_saves(tools, workload, FULL_AUDITS, repeats)
    for tool in tools:
        tool.close()
    restores = {tool.name: [] for tool in tools}
    for number in range(repeats):
        for tool in common.in_turn(tools, number):
            restores[tool.name].append(one_restore(tool, workload.state))
    for name, rows in restores.items():
        result["tools"][name]["restore"] = statistics.median(seconds for seconds, _ in rows)
        result["tools"][name]["correct"] = all(correct for _, correct in rows)
    return result


def alone(workload, folder, repeats, period):
    tool = Savegame(workload.state, folder)
    if isinstance(workload, jax_workloads.Loop):
        workload.step()  # compiles it
        figures = common.slowdown(tool, workload.step, period, repeats)
        result = {"bytes": size_of(workload.state), "period": period, "tools": {tool.name: figures}}
    else:
        result = timed_saves([tool], workload, tool.warm_up_saves, repeats)
    seconds, correct = last_restore(tool, workload)
    result["tools"][tool.name] |= {"restore": seconds, "correct": correct}
    return result


def measure(name, arguments, *, on_gpu):
    workload = jax_workloads.build(name, arguments.scale, on_gpu=on_gpu)
    with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as scratch:
        try:
            if name in report.BESIDE_ORBAX:
                return compare(workload, Path(scratch), arguments.repeats * (8 if name == "small" else 1))
            return alone(workload, Path(scratch), arguments.repeats, period=1 if on_gpu else 0.05)
        finally:
            gc.unfreeze()


def print_targets(results, names, arguments, *, on_gpu):
    """Measures these cases into `results`, and prints them beside a GPU's targets."""
    notes, broken, warnings = [], [], common.Warnings()
    logging.getLogger("savegame").addHandler(warnings)
    logging.getLogger("absl").setLevel(logging.ERROR)
    for name in names:
        print(f"Measuring {name}", file=sys.stderr)
        try:
            results[name] = measure(name, arguments, on_gpu=on_gpu)
        except Exception as error:  # a card that is too small for one case must not cost the other figures
            traceback.print_exc()
            notes.append(f"{report.JAX_TITLES[name]} failed: {type(error).__name__}: {error}")
        if name not in results or not results[name]["tools"]["savegame"]["correct"]:
            broken.append(name)
        notes += (f"{report.JAX_TITLES[name]} warned: {message}" for message in dict.fromkeys(warnings.messages))
        warnings.messages.clear()
        gc.collect()
    print(report.jax_gpu_markdown(results, notes, judged=on_gpu and arguments.scale == 1))
    if broken:
        sys.exit(f"These failed or restored wrong values: {', '.join(broken)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(report.JAX_TITLES)}")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3, help="timed saves; eight times as many of the small model")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the large model and the buffers, to rehearse")
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default, whichever JAX takes")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON, and not as tables")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(report.JAX_TITLES):
        parser.error(f"unknown: {', '.join(unknown)}")
    if arguments.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    on_gpu = jax.default_backend() == "gpu"
    if arguments.device == "cuda" and not on_gpu:
        parser.error(f"JAX {jax.__version__} finds no CUDA device. --device cpu rehearses without one.")
    results = {"device": f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, Orbax {ocp.__version__}"}
    # In this order, which has the largest last: savegame's copies get less room once the device has been fuller.
    names = [name for name in report.JAX_TITLES if name in arguments.only or not arguments.only]
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.json:
        logging.disable(logging.WARNING)
        print(json.dumps(results | {name: measure(name, arguments, on_gpu=on_gpu) for name in names}))
    else:
        print_targets(results, names, arguments, on_gpu=on_gpu)


if __name__ == "__main__":
    main()
