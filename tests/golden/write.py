"""Writes golden runs with whichever savegame is imported: `python -m tests.golden.write tests/golden/v1 envs`.

The suites are the modules in `programs`, and `floor` needs the second environment. A run that exists is never
rewritten. Its checkpoint fits only the program that wrote it, so add a program instead of changing one.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import savegame
from tests.golden import recording


def write(suite, name, target):
    golden = importlib.import_module(f"tests.golden.programs.{suite}").GOLDENS[name]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        state = recording.train(golden, total=3, stop=1)["state"]
        shutil.copytree(golden.run, "kept", ignore=shutil.ignore_patterns("*.lock", ".changes"))
        expected = {**recording.read(golden), "state": state}
        assert expected["step"] == golden.step, f"{name} was saved at step {expected['step']}, not {golden.step}."
        expected["exact"] = recording.train(golden, total=1)["resumed"]["exact"]
        shutil.copytree("kept", target / golden.run)
    (target / "expected.json").write_text(json.dumps(expected, indent=0) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of a format version")
    parser.add_argument("suite", choices=["envs", "adapters", "floor"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as in the tests
    print(f"Writing with {Path(savegame.__file__).parent}")
    for name in importlib.import_module(f"tests.golden.programs.{arguments.suite}").GOLDENS:
        target = arguments.folder.absolute() / arguments.suite / name
        if target.exists():
            print(f"{target} exists and stays as it is.")
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            process.submit(write, arguments.suite, name, target).result()
        print(f"Wrote {target}")


if __name__ == "__main__":
    main()
