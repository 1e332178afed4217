"""A script under the real Hydra, which calls its main function, composes its config and changes its directory."""

import re
import sys

import pytest

from tests.support import run_python

SCRIPT = """
import os
import hydra, numpy as np
import savegame

class Agent:
    def __init__(self, cfg):
        self.cfg, self.w, self.rng = cfg, np.zeros(2), np.random.default_rng(cfg.seed)

@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(cfg):
    agent, total = Agent(cfg.agent), 0.0
    for step in LOOP:
        if os.environ.get("CRASH") == str(step):
            raise RuntimeError("crash")
        agent.w += agent.cfg.rate * agent.rng.random(2)
        total += cfg.bonus * np.sum(agent.w)
    print(agent.w.tolist(), total)

main()
"""
CONFIG = """
steps: 10
seed: 1
bonus: 2
agent: {rate: 0.5, seed: "${seed}"}
log: ${hydra:runtime.output_dir}/log
hydra: {job: {chdir: true}}
"""
ONE_LINE = 'savegame.resumable(range(cfg.steps), hydra.utils.to_absolute_path("run"), every=4)'


@pytest.fixture
def start(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/train.yaml").write_text(CONFIG)

    def run(loop, *words, command=(), **options):
        (tmp_path / "train.py").write_text(SCRIPT.replace("LOOP", loop))
        before = ["-m", "savegame", *command, "--", sys.executable] if command else []
        return run_python(*before, "train.py", *words, cwd=tmp_path, **options)

    return run


@pytest.mark.parametrize(("loop", "command"), [(ONE_LINE, ()), ("range(cfg.steps)", ("run", "run", "--every", 4))])
def test_it_resumes_exactly_and_an_override_is_reported(start, loop, command):
    expected = start("range(cfg.steps)").stdout
    start(loop, command=command, CRASH="6", returncode=1)
    resumed = start(loop, command=command)
    assert resumed.stdout.endswith(expected) and "from step 4\n" in resumed.stderr
    assert "began with the seed 1" in start(loop, "seed=2", command=command, returncode=1).stderr
    edited = start(loop, "bonus=3", command=command)
    assert "cfg.bonus was 2, and is now 3" in edited.stdout + edited.stderr  # Hydra sends the log to stdout
    assert "already finished" in edited.stderr


def test_the_check_notices_a_run_inside_hydras_output_directory(start):
    result = start('savegame.resumable(range(cfg.steps), "run")', command=["check"], returncode=1)
    assert result.stdout.startswith("Never resumes")


def test_each_job_of_a_multirun_has_its_own_run(start, tmp_path):
    words, command = ("--multirun", "steps=5,10", "seed=3"), ("run", "run", "--every", 4)

    def results(process):
        return re.findall(r"^\[\d+\.\d+, .*", process.stdout, re.MULTILINE)  # Hydra sends the log there too

    expected = results(start("range(cfg.steps)", *words))
    start("range(cfg.steps)", *words, command=command, CRASH="6", returncode=1)
    resumed = start("range(cfg.steps)", *words, command=command)
    assert results(resumed) == expected and len(expected) == 2
    assert f"{tmp_path}/run/seed=3,steps=5 had already finished" in resumed.stderr
    assert f"resuming {tmp_path}/run/seed=3,steps=10 from step 4\n" in resumed.stderr
