"""Runs the benchmarks, on Linux. It needs about 20 GB of memory and 30 GB of disk."""

import argparse
import importlib.metadata
import json
import logging
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks import machine, report
from benchmarks.cases import CASES
from benchmarks.compare import compare
from benchmarks.tools import TOOLS
from benchmarks.workloads import WORKLOADS, atari_replay

PACKAGES = ("torch", "safetensors", "orbax-checkpoint", "torchsnapshot", "torchrl", "stable-baselines3")
NAMES = ["small", "large", "frozen", "tensors", "floats", "atari", *CASES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(NAMES)}. Earlier results of the others are kept.")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=5, help="timed saves; eight times as many of the small model")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(NAMES):
        parser.error(f"unknown: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.json"
    results = json.loads(path.read_text()) if arguments.only and path.exists() else {"limits": machine.limits(folder)}
    results["machine"] = machine.describe()
    results["versions"] = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    for name in arguments.only or NAMES:
        print(f"Measuring {name}", file=sys.stderr)
        if name != "training":
            atari_replay.cache_clear()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if name in CASES:
                results[name] = CASES[name](Path(scratch))
            else:
                repeats = arguments.repeats * (8 if name == "small" else 1)
                results[name] = compare(WORKLOADS[name](), TOOLS[name], Path(scratch), repeats)
        path.write_text(json.dumps(results, indent=1))
    text = report.markdown(results)
    (folder / "results.md").write_text(text)
    report.chart(results, folder / "benchmarks.png")
    print(text)


if __name__ == "__main__":
    main()
