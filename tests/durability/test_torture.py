"""A short slice of `python -m tests.torture`."""

import os

import pytest

from tests.durability import mounts
from tests.support import run_python


def torture(tmp_path, kills=0, power_cuts=0, soak=0):
    counts = ("--kills", kills, "--power-cuts", power_cuts, "--soak", soak)
    return run_python("-m", "tests.torture", *counts, "--seed", 1, "--directory", tmp_path).stdout


def test_kills(tmp_path):
    assert "kills passed; kills: 25," in torture(tmp_path, kills=25)


def test_real_power_cuts(tmp_path):
    output = torture(tmp_path, power_cuts=3)
    if "skipped" in output:
        pytest.skip(output.splitlines()[-1])
    assert "power cuts passed; power cuts: 3," in output
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_soak(tmp_path):
    output = torture(tmp_path, soak=250)
    assert "keeping three passed" in output and "keeping all passed; saves: 250, kept: 250," in output


def test_the_check_before_a_power_cut_refuses_a_folder_that_is_no_mount(tmp_path):
    (tmp_path / "device").touch()
    (tmp_path / "mounted").mkdir()
    fd = os.open(tmp_path / "mounted", os.O_RDONLY)
    try:
        with pytest.raises(AssertionError, match="is not the filesystem on"):
            mounts.assert_on_own_device(fd, tmp_path / "device", tmp_path / "mounted")
    finally:
        os.close(fd)
