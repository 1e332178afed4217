"""Data that training only reads: a resume never writes to its file, and says so if it has changed."""

import numpy as np
import pytest

import savegame
from tests.files.support import Script

READS = """
data, total = {load}, 0.0
row = data[0]
loop = savegame.resumable(range(30), "run", every=10, skip=sys.argv[1:])
for step in loop:
    total += float(row.sum())
    row = data[step]
    stop(step)
print(total, loop.resumed and loop.resumed.exact, loop.resumed and list(loop.resumed.changed))
"""
MAPS = {
    "memmap": 'np.load("data.npy", mmap_mode="r+")',
    "plain view": 'np.asarray(np.load("data.npy", mmap_mode="r+"))',
    "tensor": '__import__("torch").from_numpy(np.load("data.npy", mmap_mode="r+"))',
}
DATA = np.arange(3000.0).reshape(30, 100)
TOTAL = DATA[0].sum() + DATA[:29].sum()


@pytest.mark.parametrize("load", MAPS.values(), ids=MAPS)
def test_a_mapped_file_that_training_only_read_is_never_written(tmp_path, load):
    script, path = Script(tmp_path, READS.format(load=load)), tmp_path / "data.npy"
    np.save(path, DATA)
    written_at = path.stat().st_mtime_ns
    script.kill(14)
    assert script.finish().stdout == f"{TOTAL} True []\n"
    assert path.stat().st_mtime_ns == written_at
    np.save(path, -DATA)
    result = script.finish()
    assert result.stdout == f"{TOTAL} False []\n"
    assert "data.npy, which training had only read" in result.stderr
    assert np.array_equal(np.load(path), -DATA)


def test_a_map_that_the_loop_makes_and_only_reads_is_never_written(tmp_path):
    code = """
    shard, total = None, 0.0
    for step in savegame.resumable(range(30), "run", every=10):
        if step == 5:
            shard = np.load("data.npy", mmap_mode="r+")
        total += 0 if shard is None else shard[step, 0]
        stop(step)
    """
    script, path = Script(tmp_path, code), tmp_path / "data.npy"
    np.save(path, DATA)
    script.kill(14)
    assert "inexact" not in script.kill(24).stderr
    np.save(path, -DATA)
    assert "which training had only read" in script.finish().stderr
    assert np.array_equal(np.load(path), -DATA)


def test_an_array_that_took_the_place_of_a_map_does_not_go_into_its_file(tmp_path):
    code = """
    data = np.load("data.npy", mmap_mode="r+")
    for step in savegame.resumable(range(30), "run", every=10):
        data = np.array(data) + 1
        stop(step)
    print(data[0, 0])
    """
    script = Script(tmp_path, code)
    np.save(tmp_path / "data.npy", DATA)
    script.kill(14)
    assert script.finish().stdout == "30.0\n"
    assert np.array_equal(np.load(tmp_path / "data.npy"), DATA)


def test_a_map_that_training_wrote_once_is_restored_ever_after(tmp_path):
    code = """
    counts = np.load("data.npy", mmap_mode="r+")
    for step in savegame.resumable(range(30), "run", every=10):
        if step in (3, 22):
            counts += 1
        stop(step)
    """
    script = Script(tmp_path, code)
    np.save(tmp_path / "data.npy", DATA)
    script.kill(14)
    script.kill(24)
    assert "inexact" not in script.finish().stderr
    assert np.array_equal(np.load(tmp_path / "data.npy"), DATA + 2)


def test_other_data_in_memory_is_restored_and_named(tmp_path):
    script = Script(tmp_path, READS.format(load='np.load("data.npy")'))
    np.save(tmp_path / "data.npy", DATA)
    script.kill(14)
    assert "other data" not in script.kill(24).stderr
    np.save(tmp_path / "data.npy", -DATA)
    result = script.finish()
    assert result.stdout == f"{TOTAL} True ['loop.data']\n"
    assert 'skip=["loop.data"]' in result.stderr


def test_the_remedy_takes_the_new_data(tmp_path):
    for sign, skip in ((1, []), (-1, ["loop.data"])):
        loop = {"data": sign * DATA, "step": 0}
        with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
            ckpt.save(ckpt.resume(skip=skip) + 1)
    assert np.array_equal(loop["data"], -DATA)
    assert not ckpt.resumed.changed


def test_what_an_unseeded_set_up_drew_is_restored_and_only_the_constant_is_named(tmp_path):
    starts = [{name: np.random.default_rng().random(100) for name in ("features", "weights")} for _ in range(2)]
    for state in starts:
        with savegame.Checkpointer(tmp_path, {"agent": state}) as ckpt:
            if ckpt.resume() == 0:
                state["weights"] += 1
                ckpt.save(1)
    assert all(np.array_equal(starts[0][name], starts[1][name]) for name in state)
    assert ckpt.resumed.exact
    assert list(ckpt.resumed.changed) == ["agent.features"]


def test_a_rollback_restores_a_map_that_training_first_wrote_after_the_save(tmp_path):
    np.save(tmp_path / "data.npy", DATA)
    table = np.load(tmp_path / "data.npy", mmap_mode="r+")
    with savegame.Checkpointer(tmp_path / "run", {"agent": {"table": table}}) as ckpt:
        ckpt.save(0)
        table += 1
        ckpt.rollback(0)
    assert ckpt.resumed.exact
    assert np.array_equal(table, DATA)
