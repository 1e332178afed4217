"""`make test-gpu-jax` and `make bench-gpu-jax` on the CPU, so that both still run when there is a GPU to run on."""

import re

import pytest

from tests.support import run_python
from tests.test_gpu_rehearsal import make


@pytest.mark.parametrize("only", ["changed", pytest.param("", marks=pytest.mark.slow)], ids=["quick", "whole"])
def test_the_gpu_tests_pass_on_the_cpu(only):
    status, output = make("test-gpu-jax", "DEVICE=cpu", f"ONLY={only}")
    assert status == 0 and re.search(r"\d+ passed", output), output


@pytest.mark.slow
def test_the_benchmark_restores_the_right_values(tmp_path):
    options = ("--device", "cpu", "--scale", 0.002, "--repeats", 1, "--folder", tmp_path)
    output = run_python("-m", "benchmarks.jax_arrays", "floats", *options).stdout
    assert "| savegame |" in output and "| Orbax |" in output and "wrong values" not in output


@pytest.mark.slow
def test_the_benchmark_reports_the_targets_of_a_gpu_and_judges_none_on_the_cpu(tmp_path):
    options = ("--device", "cpu", "--scale", 0.0005, "--repeats", 1, "--folder", tmp_path)
    output = run_python("-m", "benchmarks.jax_arrays", "huge", "host", "env-major-loop", *options).stdout
    assert re.findall(r": ([^:|]+) \| \S+ \| ≤ (\S+) \| not judged", output) == [
        ("bytes written / changed", "3"),
        ("slower by, in %", "2"),
        ("stall less the step, in ms", "15"),
    ]
    assert "A rehearsal" in output and "warned" not in output
