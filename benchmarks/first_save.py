"""A run's first timed save of a large buffer, beside the first save of the peers that stall least."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import savegame
from benchmarks import machine, tools, workloads

SECONDS = 20  # until the save. 1% of the rows are written in that time.
BUFFERS = {"2 GB, full": (2 * 10**9, 1), "4 GB, a tenth used": (4 * 10**9, 0.1)}
PEERS = (tools.DcpReused, tools.Dcp, tools.Safetensors)


def _workload(nbytes, share):
    workload = workloads.Replay(workloads.float_rows(), nbytes)
    while workload.written < workload.capacity * share:
        workload.add(workload.capacity // 100)
    return workload


def _ours(folder, nbytes, share):
    workload = _workload(nbytes, share)
    with savegame.Checkpointer(folder / "run", workload.items(ring=False), every=f"{SECONDS}s") as ckpt:
        step, before = ckpt.resume(), machine.resident()
        longest = 0
        while True:
            time.sleep(SECONDS / 100)
            workload.add(workload.new_rows // 100)
            step, started = step + 1, time.perf_counter()
            if ckpt.step(step):
                stall = time.perf_counter() - started
                break
            longest = max(longest, time.perf_counter() - started)
    return {"stall": stall, "earlier": longest, "memory": machine.peak() - before, "bytes": nbytes}


def _theirs(folder, nbytes, share, cls):
    tool = cls(_workload(nbytes, share), folder / cls.__name__)
    tool.prepare()
    stall = machine.timed(tool.save)
    tool.finish()
    tool.close()
    return stall


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def first_saves(folder):
    results = {}
    for number, (name, buffer) in enumerate(BUFFERS.items()):
        (own := folder / str(number)).mkdir()
        peer = min(_in_new_process(_theirs, own, *buffer, cls) for cls in PEERS)
        results[name] = {**_in_new_process(_ours, own, *buffer), "peer": peer}
    return results
