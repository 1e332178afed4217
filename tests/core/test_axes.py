"""Buffers of shape [envs, time, ...] are saved incrementally."""

import json

import numpy as np
import pytest
import torch

import savegame
from tests.support import assert_same

ENVS, TIME, NEW = 64, 1000, 20


def new_buffer(library):
    values = np.random.default_rng(0).random((ENVS, TIME, 128), np.float32)
    return values if library == "numpy" else torch.from_numpy(values)


def write(buffer, step):
    buffer[:, step * NEW % TIME :][:, :NEW] += 1
    return buffer[:, :NEW].nbytes


def save(ckpt, step):
    ckpt.save(step)
    ckpt.wait()
    return savegame.Run(ckpt.directory).latest


def axis_of(checkpoint):
    with open(f"{checkpoint.path}/manifest.json") as file:
        return json.load(file)["items"]["buffer"]["arrays"][0].get("axis", 0)


@pytest.mark.parametrize("library, staging", [("numpy", None), ("torch", None), ("numpy", 0)])
def test_the_axis_is_found_and_survives_a_resume(tmp_path, library, staging):
    buffer = new_buffer(library)
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, staging_bytes=staging) as ckpt:
        for step in range(1, 6):
            changed = write(buffer, step)
            checkpoint = save(ckpt, step)
            assert step < 4 or checkpoint.stats["bytes_written"] < 3 * changed
    assert_same(checkpoint.load("buffer"), buffer)
    again = new_buffer(library)
    with savegame.Checkpointer(tmp_path, {"buffer": again}) as ckpt:
        ckpt.resume()
        assert_same(again, buffer)
        write(again, 6)
        assert save(ckpt, 6).stats["bytes_written"] < 3 * changed


def test_a_ring_names_its_axis(tmp_path, caplog):
    state = {"obs": new_buffer("numpy"), "cursors": np.zeros(ENVS), "written": 0}
    ring = savegame.Ring(state, written=lambda: state["written"], axis=1)
    with savegame.Checkpointer(tmp_path, {"buffer": ring}) as ckpt:
        state["written"] = 47 * NEW
        for step in range(47, 54):  # it wraps around
            changed = write(state["obs"], step)
            state["written"] += NEW
            checkpoint = save(ckpt, step)
            assert step == 47 or checkpoint.stats["bytes_written"] < 3 * changed
            assert_same(checkpoint.load("buffer"), state)
    assert "Ring" not in caplog.text


def test_a_cut_that_stops_paying_is_given_up(tmp_path):
    buffer, axes = new_buffer("numpy")[:16], []
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}) as ckpt:
        for step in range(1, 9):
            if step < 4:
                write(buffer, step)
            else:
                buffer[step] += 1
            checkpoint = save(ckpt, step)
            axes.append(axis_of(checkpoint))
            assert_same(checkpoint.load("buffer"), buffer)
    assert axes[2] == 1 and axes[-1] == 0


def test_a_time_major_buffer_keeps_its_cut(tmp_path):
    buffer = np.zeros((TIME, ENVS, 32), np.float32)
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}) as ckpt:
        for step in range(5):
            buffer[step * 600 % TIME :][:600] += 1
            assert axis_of(save(ckpt, step)) == 0
