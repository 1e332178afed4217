"""`make test-gpu-jax` runs these, with JAX and pytest alone. DEVICE=cpu rehearses them on two CPU devices."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import savegame

DEVICE = os.environ.get("DEVICE", "cuda")
FLAGS = "--xla_gpu_deterministic_ops=true" if DEVICE == "cuda" else "--xla_force_host_platform_device_count=2"
BUFFER_BYTES = 16 * 2048 * 128 * 4


def train(directory, *options, returncode=0):
    """In a new process, since JAX keeps a device's memory for good."""
    environment = {**os.environ, "JAX_PLATFORMS": DEVICE, "XLA_FLAGS": FLAGS, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, Path(__file__).with_name("training.py"), directory, *options]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == returncode, result.stderr
    assert "self-test" not in result.stderr  # the direct path would pass in place of the device's
    return None if returncode else json.loads(result.stdout)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"))


@pytest.mark.parametrize("cap", [[], ["--cap", "1MB"], ["--cap", "0B"]], ids=["default", "small_cap", "direct"])
def test_a_loop_that_donates_is_killed_and_resumes_exactly(straight, cap, tmp_path):
    train(tmp_path, *cap, "--kill-at", "13", returncode=-signal.SIGKILL)
    resumed = train(tmp_path, *cap)
    assert (resumed["started_at"], resumed["exact"]) == (12, True)
    assert resumed["compilations"] <= straight["compilations"]
    assert resumed["state"] == straight["state"]


def test_a_buffer_is_written_only_where_it_changed(straight):
    assert 0 < straight["last_written"] < BUFFER_BYTES / 10


def test_nan_on_the_device_is_found(tmp_path):
    train(tmp_path, "--nan-at", "20")
    assert [(one.step, one.healthy) for one in savegame.Run(tmp_path).checkpoints][-3:] == [
        (18, True),
        (21, False),
        (24, False),
    ]
