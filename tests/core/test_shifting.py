"""Buffers that drop their oldest entries: only what is new is written, and what comes back is exact."""

import collections
import copy
import itertools
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import savegame
from savegame.arrays import leaf_of
from savegame.format import limits
from savegame.snapshot import boundaries, shifting, writer
from tests.support import assert_same, flip_bit

pytestmark = pytest.mark.floor
numbers = itertools.count()


def saved(ckpt, step):
    ckpt.save(step)
    ckpt.wait()
    return savegame.Run(ckpt.directory).latest


def noise(rng, *shape):
    return rng.random(shape, np.float32)


def episode(rng, width=64):
    steps = int(rng.integers(50, 250))
    obs = noise(rng, steps, width)
    obs[0] = 0  # all begin alike
    return {"obs": obs, "goal": np.ones(3)}


def transition(rng, width=256):
    return noise(rng, width), int(rng.integers(4)), rng.random(), noise(rng, width), False


def one_hot(rng):
    return np.arange(1001) == rng.integers(1001)


# How to make an entry, how many there are, and about how many bytes one has.
BUFFERS = {
    "transitions": (transition, 8000, 2065),
    "tensors": (lambda rng: {"obs": torch.from_numpy(noise(rng, 1024))}, 4000, 4096),
    "rows that repeat": (one_hot, 8000, 1001),
    "rows of a few shapes": (lambda rng: noise(rng, int(rng.integers(1, 4)), 1024), 3000, 8192),
    "episodes": (episode, 600, 38_400),
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_one_per_cent_new_writes_at_most_three_times_that_also_after_a_restart(tmp_path, kind):
    make, count, entry_bytes = BUFFERS[kind]
    rng, written = np.random.default_rng(0), []
    buffer, other = collections.deque((make(rng) for _ in range(count)), count), collections.deque(maxlen=count)
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, keep_last=1) as ckpt:
        for step in range(3):
            buffer.extend(make(rng) for _ in range(count // 100))
            written.append(saved(ckpt, step).stats["bytes_written"])
    with savegame.Checkpointer(tmp_path, {"buffer": other}, keep_last=1) as ckpt:
        ckpt.resume()
        assert_same(other, buffer)
        other.extend(make(rng) for _ in range(count // 100))
        latest = saved(ckpt, 3)
    assert_same(latest.load("buffer"), other)
    assert max(*written[1:], latest.stats["bytes_written"]) < 3 * count // 100 * entry_bytes


def test_a_list_that_drops_its_worst_episode(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [episode(rng) for _ in range(400)]
    with savegame.Checkpointer(tmp_path, {"episodes": episodes}) as ckpt:
        saved(ckpt, 0)
        del episodes[200]
        episodes.append(episode(rng))
        latest = saved(ckpt, 1)
    assert latest.stats["bytes_written"] < 4 * 64_000
    assert_same(latest.load("episodes"), episodes)


def test_episodes_that_are_cut_into_parts_are_linked_and_read_back(tmp_path, tiny_parts, caplog):
    rng = np.random.default_rng(0)
    episodes = collections.deque((noise(rng, int(rng.integers(40, 80)), 16) for _ in range(20)), 20)
    with savegame.Checkpointer(tmp_path, {"episodes": episodes}, keep_last=1) as ckpt:
        empty = saved(ckpt, 0).stats["bytes_written"] - sum(one.nbytes for one in episodes)
        for step in range(1, 4):
            episodes.append(noise(rng, 60, 16))
            assert saved(ckpt, step).stats["bytes_written"] < empty + episodes[-1].nbytes
        flip_bit(next(tmp_path.glob("step-*/episodes/*/15-00001.*")))
        for step in range(4, 7):  # a lap of the re-read
            episodes.append(noise(rng, 60, 16))
            latest = saved(ckpt, step)
    assert "is damaged" in caplog.text
    assert_same(latest.load("episodes"), episodes)


def test_a_deque_of_plain_numbers_is_recognised_by_its_first_shift(tmp_path):
    rng = np.random.default_rng(0)
    returns = collections.deque(rng.random(300_000).tolist(), 300_000)
    for steps in ((0, 1, 2), (3,)):
        with savegame.Checkpointer(tmp_path, {"returns": returns}) as ckpt:
            ckpt.resume()
            for step in steps:
                returns.extend(rng.random(6000).tolist())
                latest = saved(ckpt, step)
        assert latest.stats["bytes_written"] < 3 * 6000 * 8
    assert latest.load("returns") == returns


def test_a_copy_of_a_modules_weights_keeps_its_names(tmp_path):
    rng = np.random.default_rng(0)
    weights = {f"layers.{number}.weight": noise(rng, 128, 128) for number in range(32)}
    folder = savegame.save(tmp_path / "saved", {"average": weights}).path
    assert safetensors.numpy.load_file(folder / "average.safetensors").keys() == weights.keys()


@pytest.mark.parametrize("make", [transition, episode])
def test_a_moved_file_that_is_lost_or_damaged_is_written_anew(tmp_path, tiny_parts, monkeypatch, make):
    monkeypatch.setattr(writer, "REREAD_BYTES", 1 << 40)
    rng = np.random.default_rng(0)
    buffer = collections.deque((make(rng, 2) for _ in range(300)), 300)
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, keep_last=1) as ckpt:
        latest = saved(ckpt, 0)
        for step, harm in enumerate((flip_bit, lambda path: shutil.rmtree(path.parent)), 1):
            harm(max(latest.path.glob("buffer/*/*-00005.*")))
            buffer.extend(make(rng, 2) for _ in range(2))
            latest = saved(ckpt, step)
            assert_same(latest.load("buffer"), buffer)


places = st.integers(0, 299)
edits = st.tuples(st.sampled_from(["add", "drop", "edit", "zero", "repeat", "save", "save", "restart"]), places, places)


@pytest.mark.slow_on_floor
@settings(max_examples=20)
@given(st.lists(edits, max_size=10), st.booleans(), st.sampled_from([None, 0, 9000]))
def test_random_edits_between_saves(tmp_path, monkeypatch, tiny_parts, script, ragged, staging_bytes):
    monkeypatch.setattr("savegame.snapshot.units.PARTS_PER_ITEM", 24)
    directory, rng, history = tmp_path / str(next(numbers)), np.random.default_rng(0), []

    def entries(count):
        return [(noise(rng, int(rng.integers(0, 60)) if ragged else 9), rng.random()) for _ in range(count)]

    def open_run():
        return savegame.Checkpointer(directory, {"buffer": buffer}, keep_last=None, staging_bytes=staging_bytes)

    buffer = entries(400)
    ckpt = open_run()
    for edit, first, second in [("save", 0, 0), *script, ("save", 0, 0)]:
        if edit == "add":
            buffer[:] = buffer[first // 4 :] + entries(second // 4)
        elif edit == "drop":
            del buffer[first:second]
        elif edit == "repeat":
            buffer += copy.deepcopy(buffer[first:second])
        elif edit == "edit":
            for array, _ in buffer[first : first + 1]:
                array[:1] += 1
        elif edit == "zero":
            for array, _ in buffer[first:second]:
                array[:] = 0
        elif edit == "save":
            ckpt.save(len(history))
            history.append(copy.deepcopy(buffer))
        else:
            ckpt.close()
            ckpt = open_run()
            ckpt.resume()
            assert_same(buffer, history[-1])
    ckpt.close()
    assert_same([one.load("buffer") for one in savegame.Run(directory).checkpoints], history)


COLUMNS = {
    "floats": lambda rng, count: rng.random(count),
    "actions": lambda rng, count: rng.integers(4, size=count),
    "flags": lambda rng, count: rng.random(count) < 0.5,
    "odd rows": lambda rng, count: rng.integers(256, size=(count, 3), dtype=np.uint8),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_cuts_move_with_the_rows(kind):
    column = COLUMNS[kind](np.random.default_rng(0), 200_000)
    before, after = (boundaries.of_rows(leaf_of(rows), 4096) for rows in (column[:-777], column[777:]))
    assert len(set(before) - {cut + column[:777].nbytes for cut in after}) <= 5
    assert 0.7 < len(before) * 4096 / column.nbytes < 1.3


def test_rows_that_are_all_alike_are_cut_into_parts_that_the_format_allows():
    cuts = boundaries.of_rows(leaf_of(np.zeros((30_000, 1000), np.uint8)), boundaries.MOST_PIECE_BYTES)
    assert (cuts[0], cuts[-1]) == (0, 30_000_000) and 0 < min(np.diff(cuts)) <= max(np.diff(cuts)) <= limits.PART_BYTES


def test_a_size_that_wavers_keeps_its_pieces():
    size = shifting.PieceSize()
    assert [size.choose(mib << 20, 1) >> 10 for mib in (180, 183, 179, 200, 183, 179)] == [256] * 3 + [512] * 3


def test_a_buffer_has_few_files_while_it_is_all_new_at_every_save(tmp_path):
    rng, buffer, files = np.random.default_rng(0), collections.deque(maxlen=1000), []
    with savegame.Checkpointer(tmp_path, {"buffer": buffer}, keep_last=1) as ckpt:
        for step, count in enumerate([1000] * 4 + [20] * 3):
            buffer.extend(noise(rng, count, 1024))
            latest = saved(ckpt, step)
            files.append(len(list(latest.path.rglob("*.safetensors"))))
    assert files[3] < 45 < 100 < files[0]
    assert latest.stats["bytes_written"] < 3 * 20 * 4096
    assert_same(latest.load("buffer"), buffer)
