import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import savegame
from savegame.arrays import jax_arrays
from savegame.format import dtypes, narrow
from tests.jax.trees import facts, on_mesh, resume, save

NARROW = [name for name in narrow.ONE_BYTE if hasattr(jnp, name) and "6" not in name and "int1" not in name]
DTYPES = ["bool", "uint8", "int16", "int32", "float16", "bfloat16", "float32", "complex64", *NARROW]


def everything(n):
    found = {name: jnp.asarray((np.arange(8) * n % 2 + 1).astype(dtypes.numpy_dtype(name))) for name in DTYPES}
    found |= {"weak": jnp.asarray(0.5 * n), "weak row": jnp.full(3, n), "empty": jnp.zeros((0, 3))}
    found |= {"old key": jax.random.PRNGKey(n), "keys": jax.random.split(jax.random.key(n), 4)}
    return found | {"rbg": jax.random.key(n, impl="rbg"), "elsewhere": jax.device_put(jnp.full(2, n), jax.devices()[2])}


@pytest.mark.parametrize("sharded", [False, True])
def test_every_dtype_weak_type_and_key_comes_back(tmp_path, sharded):
    def make(n):
        found = everything(n)
        return (
            {name: on_mesh(one, ["d"] * (one.shape in ((8,), (4,)))) for name, one in found.items()}
            if sharded
            else found
        )

    save(tmp_path, {"loop": make(7)})
    live = make(0)
    report = resume(tmp_path, {"loop": live})
    assert report.exact and not report.changed
    assert facts(live) == facts(make(7))
    assert "torch" not in sys.modules


def test_wide_types_need_x64(tmp_path):
    with jax.enable_x64():
        save(tmp_path, {"loop": {"x": jnp.asarray(np.pi, jnp.float64), "z": on_mesh(jnp.ones(4, complex), ["d"])}})
        live = {"x": None, "z": None}
        resume(tmp_path, {"loop": live})
        assert float(live["x"]) == np.pi and live["z"].dtype == np.complex128
    with pytest.raises(savegame.StateMismatchError, match="jax_enable_x64"):
        resume(tmp_path, {"loop": {"x": None, "z": None}})
    assert savegame.load(tmp_path, "loop")["x"] == np.pi


@pytest.mark.parametrize("name", [name for name in (*narrow.ONE_BYTE, "bfloat16") if hasattr(ml_dtypes, name)])
def test_narrow_types_are_widened_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype).bits
    raw = np.arange(1 << bits).astype(f"u{dtype.itemsize}")
    wide = narrow.as_numpy(raw, name)
    np.testing.assert_array_equal(wide, raw.view(dtype).astype(wide.dtype))


def test_load_needs_only_numpy(tmp_path):
    savegame.save(tmp_path / "c", {"tree": everything(3)})
    assert facts(savegame.load(tmp_path / "c", "tree")["keys"]) == facts(everything(3)["keys"])
    code = f"""
import sys, savegame
tree = savegame.load({str(tmp_path / "c")!r}, "tree")
assert not {{"jax", "ml_dtypes"}} & set(sys.modules)
print(tree["bfloat16"].dtype, tree["bfloat16"][:2], tree["int4"][:2], tree["keys"].shape, tree["weak"])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "float32 [1. 2.] [1 2] (4, 2) 1.5\n", done.stderr


@pytest.mark.parametrize("item", [jnp.ones(2), jax.random.key(0), (np.ones(2), jnp.ones(2))])
def test_a_bare_array_is_refused(tmp_path, item):
    with pytest.raises(savegame.UnsupportedValueError, match=r"immutable.*Keep it in a dict"):
        savegame.Checkpointer(tmp_path, {"w": item})


def test_a_donated_array_and_a_tracer_are_refused(tmp_path):
    loop = {"w": jnp.ones(2)}
    with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
        jax.jit(lambda w: w + 1, donate_argnums=0)(loop["w"])
        with pytest.raises(savegame.UnsupportedValueError, match=r"loop\.w.*donated"):
            ckpt.save(1)

        def step(w):
            loop["w"] = w
            ckpt.save(2)

        with pytest.raises(savegame.UnsupportedValueError, match="not inside jit"):
            jax.jit(step)(1.0)


@pytest.mark.parametrize(
    ("live", "problem"),
    [
        ({"a": jnp.ones((4, 128))}, r"params\.a +saved \(4, 64\), live \(4, 128\)"),
        ({"a": jnp.ones((4, 64), jnp.bfloat16)}, "saved float32, live bfloat16"),
        ({"a": jnp.ones((4, 64)), "b": jnp.ones(1)}, r"params\.b +live, but not saved"),
        ({"b": jnp.ones((4, 64))}, r"params\.a +saved, but not live"),
    ],
)
def test_another_model_is_a_mismatch(tmp_path, live, problem):
    save(tmp_path, {"loop": {"params": {"a": jnp.ones((4, 64))}}})
    with pytest.raises(savegame.StateMismatchError, match=problem):
        resume(tmp_path, {"loop": {"params": live}})


def test_the_advice_for_an_added_weight_works(tmp_path):
    save(tmp_path, {"loop": {"params": {"a": jnp.ones(2)}}})
    loop = {"params": {"a": jnp.zeros(2), "b": jnp.full(1, 5)}}
    report = resume(tmp_path, {"loop": loop}, allow_new=["loop.params.b"])
    assert report.new == ["loop.params.b"] and jax.tree.map(lambda x: x[0], loop) == {"params": {"a": 1, "b": 5}}


def test_training_may_drop_weights(tmp_path):
    loop, live = ({"params": jnp.ones(2), "teacher_params": jnp.ones(2)} for _ in range(2))
    save(tmp_path, {"loop": loop}, lambda: loop.pop("teacher_params"))
    assert resume(tmp_path, {"loop": live}).exact and list(live) == ["params"]


@pytest.mark.parametrize("room", [None, 0])
def test_sharded_arrays_are_saved_alone_and_without_staging(tmp_path, room):
    tree = {"rows": (on_mesh(jnp.arange(1 << 19), ["d"]), on_mesh(jnp.arange(4), [])), "host": np.ones(2)}
    savegame.save(tmp_path / "alone", {"tree": tree})
    save(tmp_path / "run", {"tree": tree}, staging_bytes=room, device_staging_bytes=room)
    for name in ("alone", "run"):
        assert jax.tree.all(jax.tree.map(np.array_equal, savegame.load(tmp_path / name, "tree"), tree))


def test_a_script_that_never_closes_finishes_its_last_save(tmp_path):
    code = f"""
import savegame, jax
jax.config.update("jax_num_cpu_devices", 2)
rows = jax.device_put(jax.numpy.arange(1 << 22), jax.NamedSharding(jax.make_mesh((2,), "d"), jax.P("d")))
ckpt = savegame.Checkpointer({str(tmp_path)!r}, {{"loop": {{"rows": rows}}}})
ckpt.save(1)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert savegame.load(tmp_path, "loop")["rows"][-1] == (1 << 22) - 1


def test_training_may_change_kind_shape_and_dtype(tmp_path):
    def make():
        return {"step": 0, "obs": np.zeros(2), "log": jnp.zeros(1), "n": jnp.asarray(0), "host": jnp.ones(1), "all": []}

    loop = make()
    later = {"step": jnp.asarray(3), "obs": jnp.ones(2), "log": jnp.ones(5), "n": jnp.asarray(0.5), "host": np.ones(1)}
    later["all"] = [jnp.full(2, index) for index in range(300)]
    save(tmp_path, {"loop": loop}, lambda: loop.update(later))
    live = make()
    assert resume(tmp_path, {"loop": live}).exact
    assert facts(live) == facts(later)


def test_nan_in_weights_is_unhealthy_and_in_metrics_is_not(tmp_path):
    loop = {"params": {"w": jnp.ones(2), "mask": jnp.full(2, -jnp.inf)}, "mean return": jnp.ones(())}
    with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
        loop["mean return"] *= jnp.nan
        for step in range(1, 6):
            ckpt.save(step)
            loop["params"]["w"] *= jnp.nan
    assert [one.step for one in savegame.Run(tmp_path).checkpoints if one.healthy] == [1]
    assert resume(tmp_path, {"loop": loop}).step == 1


def test_an_array_that_is_there_twice_is_stored_once(tmp_path):
    big = jnp.arange(1 << 19)
    save(tmp_path, {"loop": {"a": big, "b": (big,)}})
    assert savegame.Run(tmp_path).latest.stats["bytes_total"] < 1.5 * big.nbytes


def test_an_item_that_the_script_has_rebound_is_a_gap(tmp_path):
    params = {"w": jnp.ones(2)}
    with savegame.Checkpointer(tmp_path, {"params": params}) as ckpt:
        params = jax.tree.map(lambda w: w + 1, params)
        ckpt.save(1)
    params = {"w": jnp.ones(2)}
    assert "no longer" in resume(tmp_path, {"params": params}).inexact[0]


def test_the_start_keeps_no_array_alive(tmp_path):
    loop = {"w": jnp.ones(2)}
    first = weakref.ref(loop["w"])
    with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
        ckpt.resume()
        loop["w"] += 1
        gc.collect()
        assert first() is None


def test_a_full_device_gives_up_the_live_array(tmp_path, monkeypatch):
    save(tmp_path, {"loop": {"w": jnp.ones(2)}})
    first, build = jnp.zeros(2), jax_arrays.build

    def with_room_for_one(*arguments):
        if not first.is_deleted():
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return build(*arguments)

    monkeypatch.setattr(jax_arrays, "build", with_room_for_one)
    loop = {"w": first}
    resume(tmp_path, {"loop": loop})
    assert loop["w"].tolist() == [1, 1]
