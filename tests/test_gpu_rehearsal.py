"""`make test-gpu` and `make bench-gpu` on the CPU, in part, so that both still run when there is a GPU to run on."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

QUICK = (
    "graph_captured or first_used or ppo_gsde or env_major-no_hint or another_stream or is_captured or check_resume "
    "or test_example or learning_rate"
)
WITHOUT_A_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def make(*words, **environment):
    # Not the flags and variables of the make that may have started these tests.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST_"))}
    command = ["make", "--silent", f"PYTHON={sys.executable}", "JOBS=0", "ONLY=", *words]
    result = subprocess.run(command, cwd=ROOT, env={**inherited, **environment}, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize("only", [QUICK, pytest.param("", marks=pytest.mark.slow)], ids=["quick", "whole"])
@pytest.mark.timeout(900)
def test_the_gpu_tests_pass_on_the_cpu(only):
    status, output = make("test-gpu", "DEVICE=cpu", f"ONLY={only}")
    assert status == 0, output
    assert "a rehearsal" in output and re.search(r"\d+ passed", output) and "skipped" not in output


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_asked_for_a_gpu_that_is_not_there_it_fails(target):
    status, output = make(target, "DEVICE=cuda", **WITHOUT_A_GPU)
    assert status != 0 and "finds no CUDA device" in output


def test_the_ordinary_run_leaves_the_gpu_tests_out(request):
    hook = request.session.gethookproxy(ROOT / "tests")
    assert hook.pytest_ignore_collect(collection_path=ROOT / "tests/gpu", config=request.config)


@pytest.mark.slow
def test_the_benchmark_measures_and_judges_nothing_on_the_cpu(tmp_path):
    options = ("--device", "cpu", "--scale", 0.0005, "--folder", tmp_path, "--tool", "savegame", "--tool", "torch.save")
    output = run_python("-m", "benchmarks.gpu", "large", "env-major", "loop", *options).stdout
    measured = json.loads((tmp_path / "results.json").read_text())["measured"]
    assert {name: [tool for tool, one in tools.items() if one["correct"]] for name, tools in measured.items()} == {
        "large": ["savegame", "torch.save"],
        "env-major": ["savegame"],
        "loop": ["savegame"],
    }
    assert measured["large"]["torch.save"]["written"] > measured["large"]["torch.save"]["bytes"]
    assert "A rehearsal" in output and output.count("not judged") == 5
