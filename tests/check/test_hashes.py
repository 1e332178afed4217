"""The hashes of strings, which differ between processes unless PYTHONHASHSEED is set."""

import os
import subprocess
import sys

import pytest

LOOP = """
import sys
import numpy as np
import savegame

names, weights = list(set("abcdefghijklmnop")), np.zeros(3)
class Config:
    def state_dict(self): return {"stamp": hash("config"), "last_hash": self.last_hash}
    def load_state_dict(self, state): self.last_hash = state["last_hash"]
config, seen = Config(), set()
config.last_hash = 0
with savegame.Checkpointer(sys.argv[1], {"weights": weights, "config": config, "seen": seen}) as ckpt:
    for step in range(ckpt.resume(), 8):
        config.last_hash = hash(str(step))
        weights += 1
        %s
        ckpt.step(step + 1)
"""
PLAIN = """
import os, sys
seen, total = set(), 0
for step in range(12):
    if os.environ.get("STOP") == str(step):
        os.kill(os.getpid(), 15)
    seen.update(f"{step} {number}" for number in range(3))
    total = total * 31 + sum(map(ord, seen.pop()))
print(os.environ["PYTHONHASHSEED"], total)
"""


def savegame(directory, *words, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"} | variables
    command = [sys.executable, "-m", "savegame", *words, "--", sys.executable, "train.py", "runs"]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_a_hash_that_is_only_held_is_no_difference(tmp_path):
    (tmp_path / "train.py").write_text(LOOP % "")
    done = savegame(tmp_path, "check", "--at", "4")
    assert done.returncode == 0 and done.stdout.startswith("Exact"), done.stdout
    assert "no effect on the rest: config.stamp, config.last_hash" in done.stdout


@pytest.mark.parametrize("line", ["weights += ord(names[step])", "seen.update(f'{step}{name}' for name in 'abcd')"])
def test_a_script_that_depends_on_hashes_is_told_the_remedy(tmp_path, line):
    (tmp_path / "train.py").write_text(LOOP % line)
    done = savegame(tmp_path, "check", "--at", "4")
    assert done.returncode == 1 and done.stdout.startswith("Depends on string hashes"), done.stdout
    assert savegame(tmp_path, "check", "--at", "4", PYTHONHASHSEED="0").returncode == 0


def test_run_gives_each_start_the_same_hashes(tmp_path):
    (tmp_path / "train.py").write_text(PLAIN)

    def run(name, **variables):
        return savegame(tmp_path, "run", name, "--loop", "train.py:4", **variables)

    assert not run("b", STOP="6").stdout
    resumed = run("b")
    assert "resuming" in resumed.stderr and "inexact" not in resumed.stderr
    assert resumed.stdout == run("a").stdout and resumed.stdout.startswith("0 ")
    assert run("c", PYTHONHASHSEED="7").stdout.startswith("7 ")
