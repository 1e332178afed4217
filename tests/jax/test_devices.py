"""Arrays on several CPU devices take the path that arrays on a GPU take."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import savegame
from savegame.arrays import jax_clones, jax_devices, leaf_of
from savegame.arrays.leaf import BLOCK_BYTES
from savegame.snapshot import audit, writer
from tests.jax.trees import facts, on_mesh, resume, save

SPECS = [(), ("a",), (None, "a"), ("a", "b"), (("a", "b"),), ("b", None, "a")]


def on_square(array, spec):
    return on_mesh(array, spec, (2, 2), ("a", "b"))


@settings(max_examples=15)
@given(st.sampled_from(SPECS), st.integers(0, 1), st.data())
def test_any_range_of_any_sharding_is_read(spec, axis, data):
    host = np.arange(8 * 6 * 10, dtype=np.int16).reshape(8, 6, 10)
    leaf = leaf_of(on_square(host, spec)).moved(axis)
    start = data.draw(st.integers(0, host.size - 1))
    stop = data.draw(st.integers(start + 1, host.size))
    out = np.empty(2 * (stop - start), np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax_clones, "_WHOLE_SHARD_BYTES", 0)
        leaf.read(2 * start, out)
    assert out.view(np.int16).tolist() == np.moveaxis(host, axis, 0).ravel()[start:stop].tolist()


@pytest.mark.parametrize(
    ("spec", "dtype"), list(zip(SPECS, ["bool", "uint8", "bfloat16", "float32", "complex64", "int4"], strict=True))
)
def test_fingerprints_cover_every_changed_element(spec, dtype):
    host, devices = np.zeros((8, 100, 102), jnp.dtype(dtype)), jax_devices.DEVICES
    before = devices.fingerprint([leaf_of(on_square(host.copy(), spec))])
    assert not len(devices.changed_blocks(before, before))
    for index in [0, host.size - 1, *np.random.default_rng(0).integers(host.size, size=8)]:
        changed = host.copy()
        changed.flat[index] = 1j if dtype == "complex64" else 1
        runs = devices.changed_blocks(before, devices.fingerprint([leaf_of(on_square(changed, spec))]))
        assert len(runs) == 1 and runs[0, 0] <= index * host.itemsize // BLOCK_BYTES < runs[0, 1] <= runs[0, 0] + 8


@pytest.mark.parametrize("cap", [None, "1GB", "1MB", 0])
@pytest.mark.parametrize("where", ["host", "by envs", "by time"])
def test_a_donated_buffer_is_saved_as_it_was_and_only_where_it_changed(tmp_path, monkeypatch, where, cap):
    def make():
        buffer = jax.random.bits(jax.random.key(0), (16, 2048, 128))  # as flashbax lays it out
        return {"buffer": buffer if where == "host" else on_mesh(buffer, ["d"] if where == "by envs" else [None, "d"])}

    go, store = threading.Semaphore(0), writer.Writer.write

    def held_back(*arguments, **options):
        assert go.acquire(timeout=60)
        return store(*arguments, **options)

    monkeypatch.setattr(writer.Writer, "write", held_back)
    monkeypatch.setattr(audit, "FULL_AUDITS", 1)
    add = jax.jit(lambda buffer, at: buffer.at[:, at].add(1), donate_argnums=0)
    loop = make()
    with savegame.Checkpointer(tmp_path, {"loop": loop}, device_staging_bytes=cap) as ckpt:
        for step in range(1, 7):
            expected, old = np.array(loop["buffer"] + 0), loop["buffer"]
            ckpt.save(step)
            loop["buffer"] = add(old, step).block_until_ready()
            assert old.is_deleted()
            go.release()
            ckpt.wait()
            assert np.array_equal(savegame.load(tmp_path, "loop")["buffer"], expected)
    assert savegame.Run(tmp_path).latest.stats["bytes_written"] < expected.nbytes / 16


@pytest.mark.parametrize("kernel", ["copy_all", "copy_box", "fingerprints"])
def test_a_device_that_turns_out_full_still_saves(tmp_path, monkeypatch, kernel):
    def fail_once(*arguments):
        patch.undo()
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4 bytes.")

    monkeypatch.setattr(jax_clones, "_WHOLE_SHARD_BYTES", 0)
    loop = {
        "buffer": on_mesh(jax.random.bits(jax.random.key(0), (1 << 14, 64)), ["d"]),
        "few": on_mesh(jnp.ones(8), ["d"]),
    }
    assert jax_devices.DEVICES.can_stage()
    with savegame.Checkpointer(tmp_path, {"loop": loop}, device_staging_bytes="1GB") as ckpt:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax_clones.kernels(), kernel, fail_once)
            ckpt.save(1)
            assert getattr(jax_clones.kernels(), kernel) is not fail_once
    assert all(np.array_equal(one, loop[name]) for name, one in savegame.load(tmp_path, "loop").items())


def test_only_what_changed_leaves_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "FULL_AUDITS", 1)
    monkeypatch.setattr(audit, "AUDIT_BYTES", 1)
    loop, read = {"buffer": on_mesh(jax.random.bits(jax.random.key(0), (1 << 16, 64)), ["d"])}, []
    transfer = jax_clones.Clone.transfer

    def counted(self, start, data, *, store):
        read.append((threading.current_thread(), data.size))
        transfer(self, start, data, store=store)

    with savegame.Checkpointer(tmp_path, {"loop": loop}, device_staging_bytes="1GB") as ckpt:
        ckpt.save(1)
        ckpt.wait()
        monkeypatch.setattr(jax_clones.Clone, "transfer", counted)
        loop["buffer"] = loop["buffer"].at[40_000].add(1)
        ckpt.save(2)
    assert 0 < sum(size for _, size in read) <= loop["buffer"].nbytes / 16
    assert threading.current_thread() not in dict(read)


def test_a_ring_holds_though_each_write_makes_a_new_array(tmp_path, caplog):
    loop = {"rows": jax.random.bits(jax.random.key(0), (1 << 14, 64)), "count": 0}
    ring = savegame.Ring(loop, "rows", written=lambda: loop["count"])
    with savegame.Checkpointer(tmp_path, {"loop": ring}) as ckpt:
        for step in range(1, 6):
            loop.update(rows=loop["rows"].at[loop["count"]].set(step), count=step)
            ckpt.save(step)
    assert np.array_equal(savegame.load(tmp_path, "loop")["rows"], loop["rows"]) and not caplog.records


@pytest.mark.parametrize("count", [1, 2, 4])
def test_placement_comes_from_the_live_array(tmp_path, count):
    def make(n, count):
        return {"x": on_mesh(jnp.arange(8.0) * n, ["d"], (count,)), "key": on_mesh(jax.random.key(n), [], (count,))}

    save(tmp_path, {"loop": make(3, 4)})
    live = make(0, count)
    report = resume(tmp_path, {"loop": live})
    assert facts(live) == facts(make(3, count)) and report.exact
    assert report.changed.get("devices") == {1: ("4 cpu devices", "cpu:0"), 2: ("4 cpu devices", "2 cpu devices")}.get(
        count
    )


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("count", [4, 2])
def test_an_array_that_training_moved_goes_there_without_a_compilation(tmp_path, count, kind):
    def make(count):
        return {"w": jnp.ones(()), "data": on_mesh(jnp.arange(8.0), ["d"], (count,), kind=kind), "lr": jnp.asarray(0.5)}

    step = jax.jit(lambda w, data, lr: {"w": w + lr * data.sum(), "data": data + 1, "lr": lr * 0.9})
    loop = make(4)
    save(tmp_path, {"loop": loop}, lambda: loop.update(step(**step(**loop))))
    expected, compiled, live = step(**loop), step._cache_size(), make(count)
    with jax.set_mesh(live["data"].sharding.mesh), jax.transfer_guard("disallow"):
        resume(tmp_path, {"loop": live})
    assert step(**live)["w"].item() == expected["w"].item()
    if count == 4:
        assert facts(live) == facts(loop) and step._cache_size() == compiled


def test_the_scripts_settings_do_not_reach_a_save(tmp_path):
    data = on_mesh(jnp.full((1024, 1024), jnp.nan), ["d"], kind=jax.sharding.AxisType.Explicit)
    loop = {"data": data, "key": jax.random.key(0), "host": np.ones(2), "small": data + 1}
    with jax.set_mesh(data.sharding.mesh), jax.transfer_guard("disallow"), jax.debug_nans(True):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
                ckpt.save(1)
                ckpt.save(2)
    assert np.isnan(savegame.load(tmp_path, "loop")["data"]).all() and jax_devices.DEVICES.can_stage()
