"""Measures saves from a GPU, beside torch.save, DCP and Orbax, on Linux.

The largest buffer takes 20 GB on the GPU, and as much on the disk. This fails if savegame does, or restores wrong
values. A target that is missed is only reported.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import report
from benchmarks.gpu.tools import TOOLS

NAMES = list(report.TITLES)
PEERS = ("torch.save", "DCP", "Orbax")
WITH_PEERS = ("small", "large", "buffer")  # they write everything, so the layout makes no difference to them
# The other ways add nothing to what the 4 GB buffers show, and would take minutes.
SAVEGAME_ALONE = ("huge", "host")


def names_for(tool, wanted):
    if tool in PEERS:
        return [name for name in wanted if name in WITH_PEERS]
    return [name for name in wanted if tool == "savegame" or name not in SAVEGAME_ALONE]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(NAMES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at a small size")
    parser.add_argument("--tool", action="append", choices=list(TOOLS), help="only this one; may be repeated")
    parser.add_argument("--baseline", type=Path, help="the src folder of the first release, to measure in the same run")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench-gpu"), help="on the disk to measure")
    parser.add_argument("--scale", type=float, help="of the large sizes (default: 1, or 0.002 on the CPU)")
    parser.add_argument("--repeats", type=int, help="timed saves (default: 5, or 1 on the CPU)")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if arguments.scale is None:
        arguments.scale = 1 if on_gpu else 0.002
    if arguments.repeats is None:
        arguments.repeats = 5 if on_gpu else 1
    if unknown := set(arguments.only) - set(NAMES):
        parser.error(f"unknown: {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    if not (arguments.scale > 0 and arguments.repeats > 0):
        parser.error("--scale and --repeats must be above zero.")
    if arguments.baseline and not (arguments.baseline / "savegame/__init__.py").is_file():
        parser.error(f"{arguments.baseline} holds no savegame package. Give the src folder of a checkout.")
    if "baseline" in (arguments.tool or ()) and not arguments.baseline:
        parser.error("--tool baseline needs --baseline.")
    if on_gpu and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device. --device cpu rehearses without one.")
    return arguments


def measure(tool, names, arguments):
    """In a new process, so that no tool inherits another's memory, threads or version of savegame."""
    settings = {"tool": tool, "names": names, "folder": str(arguments.folder.resolve())}
    settings |= {"device": arguments.device, "scale": arguments.scale, "repeats": arguments.repeats}
    settings["period"] = 1 if arguments.device == "cuda" else 0.05  # seconds between the loop's saves
    environment = dict(os.environ)
    if tool == "baseline":
        folders = [str(arguments.baseline.resolve()), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "results.json"
        path.write_text("{}")
        command = [sys.executable, "-m", "benchmarks.gpu.measure", json.dumps(settings), str(path)]
        status = subprocess.run(command, env=environment).returncode
        found = json.loads(path.read_text())
    return {name: found.get(name, {"failed": f"its process ended with status {status}"}) for name in names}


def describe(device):
    name = torch.cuda.get_device_name() if device == "cuda" else "No GPU"
    cores = len(os.sched_getaffinity(0))
    return f"{name}, {cores} cores, Python {platform.python_version()}, torch {torch.__version__}"


def main():
    arguments = parse_arguments()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    measured, broken = {}, []
    results = {"machine": describe(arguments.device), "device": arguments.device, "scale": arguments.scale}
    results["measured"] = measured
    for tool in arguments.tool or [tool for tool in TOOLS if tool != "baseline" or arguments.baseline]:
        names = names_for(tool, arguments.only or NAMES)
        if not names:
            continue
        for name, result in measure(tool, names, arguments).items():
            measured.setdefault(name, {})[tool] = result
            if tool.startswith("savegame") and not result.get("correct"):
                broken.append(f"{tool}: {name}")
        # After each tool, so that a run that is cut short leaves what it has.
        (arguments.folder / "results.json").write_text(json.dumps(results, indent=1))
        (arguments.folder / "results.md").write_text(report.markdown(results), encoding="utf-8")
    print(report.markdown(results))
    if broken:
        sys.exit(f"These failed or restored wrong values: {'; '.join(broken)}")


if __name__ == "__main__":
    main()
