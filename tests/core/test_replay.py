"""Large arrays: only what changed is written, and what comes back is exact."""

import itertools

import numpy as np
import pytest
import safetensors.numpy
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import savegame
from tests.support import assert_same, run_code

pytestmark = [pytest.mark.floor, pytest.mark.pythons]
numbers = itertools.count()


class Buffer:
    def __init__(self, rows=400, width=8):
        self.obs, self.count = np.zeros((rows, width)), 0

    def add(self, rows):
        rng = np.random.default_rng(self.count)
        for _ in range(rows):
            self.obs[self.count % len(self.obs)] = rng.random(self.obs.shape[1])
            self.count += 1

    def item(self, ring=True, **options):
        item = savegame.attrs(self, "obs", "count")
        return savegame.Ring(item, ["obs"], written=lambda: self.count, **options) if ring else item


def saved(ckpt, step):
    ckpt.save(step)
    ckpt.wait()
    return savegame.Run(ckpt.directory).latest


rows = st.integers(0, 399)
edits = st.one_of(
    st.tuples(st.sampled_from(["write", "zero", "copy", "resize"]), rows, rows),
    st.tuples(st.sampled_from(["save", "save", "restart"]), st.just(0), st.just(0)),
)


@settings(max_examples=40)
@given(st.lists(edits, max_size=14), st.sampled_from([None, 0, 9000]))
def test_random_edits_between_saves(tmp_path, tiny_parts, script, staging_bytes):
    directory, live, history = tmp_path / str(next(numbers)), {"obs": np.zeros((400, 8))}, []
    rng = np.random.default_rng(0)
    ckpt = savegame.Checkpointer(directory, {"replay": live}, keep_last=None, staging_bytes=staging_bytes)
    for edit, first, second in [*script, ("save", 0, 0)]:
        obs = live["obs"]
        if edit == "write":
            obs[first:second] = rng.random(obs[first:second].shape)
        elif edit == "zero":
            obs[first:second] = 0
        elif edit == "copy":
            obs[:] = np.roll(obs, first // 16 * 16, 0)  # parts trade places
        elif edit == "resize":
            live["obs"] = np.resize(obs, (first + second, 8))
        elif edit == "save":
            ckpt.save(len(history))
            history.append(obs.copy())
        elif history:
            ckpt = savegame.Checkpointer(directory, {"replay": live}, keep_last=None, staging_bytes=staging_bytes)
            ckpt.resume()
            assert_same(live["obs"], history[-1])
    ckpt.close()
    assert_same([one.load("replay.obs") for one in savegame.Run(directory).checkpoints], history)


@pytest.mark.slow_on_floor
@settings(max_examples=15)
@given(st.lists(st.one_of(st.integers(0, 40), st.integers(390, 900), st.none()), min_size=5, max_size=12))
def test_a_ring_under_random_writes_and_restarts(tmp_path, tiny_parts, caplog, script):
    directory, buffer = tmp_path / str(next(numbers)), Buffer()
    ckpt = savegame.Checkpointer(directory, {"replay": buffer.item()}, keep_last=1)
    for step, added in enumerate(script):
        if added is None:
            buffer = Buffer()
            ckpt = savegame.Checkpointer(directory, {"replay": buffer.item()}, keep_last=1)
            ckpt.resume()
        buffer.add(added or 0)
        assert_same(saved(ckpt, step).load("replay"), vars(buffer))
    ckpt.close()
    assert not caplog.text


@pytest.mark.parametrize("ring", [False, True])
def test_one_per_cent_across_the_wrap_point_writes_about_that(tmp_path, tiny_parts, ring):
    buffer, other = Buffer(1000, 128), Buffer(1000, 128)
    buffer.add(955)
    with savegame.Checkpointer(tmp_path, {"replay": buffer.item(ring)}, keep_last=1) as ckpt:
        for step in range(5):
            buffer.add(10)
            latest = saved(ckpt, step)
    assert latest.stats["bytes_written"] < 3 * 10 * 1024
    with savegame.Checkpointer(tmp_path, {"replay": other.item(ring)}) as ckpt:
        ckpt.resume()
        assert saved(ckpt, 5).stats["bytes_written"] < 20_000  # a restart does not write it all again
    assert_same(vars(other), vars(buffer))


def test_a_margin_covers_rows_beside_the_cursor(tmp_path, tiny_parts, caplog):
    buffer = Buffer()
    with savegame.Checkpointer(tmp_path, {"replay": buffer.item(margin=20)}) as ckpt:
        for step in range(30):
            buffer.obs[buffer.count % 400 - 20] += 1
            buffer.add(16)
            buffer.obs[(buffer.count + 19) % 400] += 1
            assert_same(saved(ckpt, step).load("replay.obs"), buffer.obs)
    assert not caplog.text


def test_a_broken_promise_is_found_named_and_reported_at_resume(tmp_path, tiny_parts, caplog):
    buffer = Buffer()
    buffer.add(400)
    with savegame.Checkpointer(tmp_path, {"replay": buffer.item()}, keep_last=None) as ckpt:
        for step in range(20):
            buffer.obs[300] += step == 5
            buffer.add(1)
            latest = saved(ckpt, step)
        assert "replay.obs changed outside the rows that its Ring names" in caplog.text
        assert_same(latest.load("replay.obs"), buffer.obs)
        buffer.obs[200] += 1
        assert_same(saved(ckpt, 20).load("replay.obs"), buffer.obs)
        ckpt.rollback(5)
        assert not ckpt.resumed.exact and "suspect" in str(ckpt.resumed)


@pytest.mark.parametrize("how", ["opening", "final", "replaced"])
def test_saves_that_hash_everything(tmp_path, tiny_parts, how):
    buffer = Buffer()
    buffer.add(400)
    with savegame.Checkpointer(tmp_path, {"replay": buffer.item()}) as ckpt:
        for step in range(1 if how == "opening" else 5):
            ckpt.save(step)
        if how == "replaced":
            buffer.obs = buffer.obs.copy()
        buffer.obs[390] += 1
        ckpt.save(9, final=how == "final")
    assert_same(savegame.load(tmp_path, "replay.obs"), buffer.obs)


def test_wrong_rings_are_refused(tmp_path):
    buffer = Buffer()
    with pytest.raises(savegame.UnsupportedValueError, match="names 'obz', but the item's arrays are: obs"):
        savegame.Checkpointer(tmp_path, {"replay": savegame.Ring(buffer.item(False), ["obz"], written=lambda: 0)})
    with savegame.Checkpointer(tmp_path, {"replay": buffer.item()}) as ckpt:
        buffer.count = 399
        ckpt.save(1)
        buffer.count = 2
        with pytest.raises(ValueError, match="fell from 399 to 2"):
            ckpt.save(2)


def test_zero_parts_have_no_file_and_others_are_compressed_where_it_pays(tmp_path):
    obs = np.zeros((4, 1 << 19), np.uint8)
    obs[0], obs[1] = np.random.default_rng(0).integers(0, 256, 1 << 19), np.arange(1 << 19) % 7
    checkpoint = savegame.save(tmp_path / "saved", {"replay": {"obs": obs}})
    noise, pattern = sorted((checkpoint.path / "replay").iterdir())
    assert (noise.name, pattern.name) == ("obs-00000.safetensors", "obs-00001.safetensors.zst")
    assert_same(safetensors.numpy.load_file(noise)["data"], obs[:1])
    assert_same(safetensors.numpy.load(zstandard.decompress(pattern.read_bytes()))["data"], obs[1:2])
    live = {"obs": np.ones_like(obs)}
    checkpoint.restore({"replay": live})
    assert_same(live["obs"], obs)


def test_loading_the_policy_does_not_read_the_buffer(tmp_path, tiny_parts):
    checkpoint = savegame.save(tmp_path / "saved", {"policy": {"w": np.ones(3)}, "replay": np.arange(9000)})
    for file in (checkpoint.path / "replay").rglob("*.safetensors*"):
        file.unlink()
    live = {"w": np.zeros(3)}
    checkpoint.restore({"policy": live})
    assert_same([checkpoint.load("policy"), live], [{"w": np.ones(3)}] * 2)
    with pytest.raises(savegame.CorruptCheckpointError):
        checkpoint.load()


def test_a_buffer_of_most_of_the_memory_is_saved_and_restored(tmp_path):
    code = """
        import resource, sys, numpy as np, savegame, xxhash
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        obs, unused = np.random.default_rng(int(sys.argv[2])).random(30 << 20), np.zeros(30 << 20)
        before = peak()
        state = {"replay": {"obs": obs, "unused": unused}}
        with savegame.Checkpointer(sys.argv[1], state, staging_bytes="32MiB") as ckpt:
            ckpt.save(ckpt.resume() + 1)
        assert peak() - before < 64 << 20, peak() - before
        print(xxhash.xxh3_64_hexdigest(obs.data))
    """
    assert run_code(code, tmp_path, 1).stdout == run_code(code, tmp_path, 2).stdout


def test_the_default_staging_cap_follows_the_cgroup(tmp_path):
    from savegame.arrays.memory import _cgroup_room

    for folder, limit in ((tmp_path / "job", "1000"), (tmp_path / "job/task", "max")):
        folder.mkdir()
        (folder / "memory.max").write_text(limit)
        (folder / "memory.current").write_text("700")
        (folder / "memory.stat").write_text("anon 600\ninactive_file 100\n")
    assert list(_cgroup_room("0::/job/task", tmp_path)) == [400]
