"""Measures one tool, in a process of its own. Arguments: a JSON object of settings, and the file for the results."""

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
from types import SimpleNamespace

import torch

from benchmarks import common
from benchmarks.gpu import workloads
from benchmarks.gpu.tools import TOOLS


def timed(action, device):
    """Seconds from an idle device until the training stream is free again, and what `action` returned."""
    backend = torch.get_device_module(device)
    backend.synchronize()
    start = time.perf_counter()
    result = action()
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start, result


def checksums(tensors):
    """In pieces, since the sum makes a copy of twice the size."""
    words = {name: tensor.reshape(-1).view(torch.int32) for name, tensor in tensors.items()}
    return {name: [int(piece.sum()) for piece in one.split(1 << 26)] for name, one in words.items()}


def one_save(tool):
    changed = tool.workload.advance()
    tool.prepare()
    before = common.sizes(tool.folder)
    stall, _ = timed(tool.save, tool.workload.device)
    tool.finish()
    common.sync_tree(tool.folder)
    written = common.bytes_written(tool.folder, before)
    return {"stall": stall, "written": written, "changed": changed}


def restores(tool, repeats):
    """Median seconds from a cold page cache, and right after that from a warm one."""
    cold, warm = [], []
    for _ in range(repeats):
        common.sync_tree(tool.folder)
        common.evict(tool.folder)
        for seconds in (cold, warm):
            seconds.append(timed(tool.load, tool.workload.device)[0])
    return {"cold restore": statistics.median(cold), "warm restore": statistics.median(warm)}


def restores_what_it_saved(tool):
    """Training goes on as soon as `save` returns, and none of that may be in the checkpoint."""
    tool.prepare()
    expected = checksums(tool.workload.tensors())
    tool.save()
    tool.workload.advance()
    tool.finish()
    return checksums(tool.load()) == expected


def saves(tool, name, settings):
    repeats = settings.repeats * (8 if name == "small" else 1)
    rows = [one_save(tool) for _ in range(tool.warm_up_saves + repeats)]
    result = {figure: statistics.median(row[figure] for row in rows[-repeats:]) for figure in rows[0]}
    result |= {"first stall": rows[0]["stall"], "correct": restores_what_it_saved(tool)}
    if name in ("small", "large"):
        result |= restores(tool, settings.repeats)
    return result


def loop(tool, settings):
    result = common.slowdown(tool, tool.workload.step, settings.period, settings.repeats)
    return {**result, "correct": restores_what_it_saved(tool)}


def measure(name, settings):
    workload = workloads.build(name, settings.device, settings.scale)
    with (
        tempfile.TemporaryDirectory(dir=settings.folder) as folder,
        closing(TOOLS[settings.tool](workload, Path(folder))) as tool,
    ):
        result = loop(tool, settings) if isinstance(workload, workloads.Loop) else saves(tool, name, settings)
    return {**result, "bytes": sum(tensor.nbytes for tensor in workload.tensors().values())}


def main(settings, path):
    if settings.device == "cpu":
        torch.set_num_threads(1)  # a rehearsal shares its cores with the writer
    results, warnings = {}, common.Warnings()
    logging.getLogger("savegame").addHandler(warnings)
    for name in settings.names:
        print(f"Measuring {settings.tool}: {name}", file=sys.stderr)
        try:
            results[name] = {**measure(name, settings), "warnings": list(dict.fromkeys(warnings.messages))}
        except Exception as error:  # a peer that is missing or broken must not cost the other figures
            traceback.print_exc()
            results[name] = {"failed": f"{type(error).__name__}: {error}"}
        warnings.messages.clear()
        path.write_text(json.dumps(results))
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])), Path(sys.argv[2]))
