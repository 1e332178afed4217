"""Files that flax, Brax and Orbax really write."""

import pickle
import shutil

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from click.testing import CliRunner
from flax import nnx, serialization
from flax.training.train_state import TrainState

import savegame
from savegame import CorruptCheckpointError, UnsupportedValueError, read_foreign
from savegame.cli import import_
from tests.support import assert_same, run_code

DTYPES = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int4", "uint8", "bool", "complex64"]


def numpy_arrays():
    found = {name: np.arange(6).reshape(2, 3).astype(jnp.dtype(name)) for name in sorted(DTYPES)}
    return {**found, "without_axes": np.array(3, np.int32), "zero_rows": np.zeros((0, 2), np.float32)}


def jax_arrays():
    return jax.device_put(numpy_arrays())


def train_state(rows=3):
    params = {"dense": {"bias": jnp.ones(2), "kernel": jax.random.normal(jax.random.key(0), (rows, 2), jnp.bfloat16)}}
    return TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))


def imported(source, target, code=0):
    result = CliRunner().invoke(import_.command, [str(source), str(target)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.mark.parametrize(
    "make",
    [
        jax_arrays,
        train_state,
        lambda: jnp.ones(3),
        lambda: {"a": [1, 2.5, None, "é", b"\xff", True, 1j, np.float32(2), jnp.bfloat16.dtype.type(3)]},
        lambda: {f"{'a long name ' * 4}{index}": index for index in range(20)},
    ],
)
def test_a_msgpack_file_reads_as_flax_reads_it(make, tmp_path):
    data = serialization.to_bytes(make())
    (tmp_path / "checkpoint_10").write_bytes(data)
    assert_same(read_foreign(tmp_path / "checkpoint_10"), serialization.msgpack_restore(data))


def test_chunked_arrays_are_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 4)
    data = serialization.to_bytes(jax_arrays())
    assert b"__msgpack_chunked_array__" in data
    (tmp_path / "model.msgpack").write_bytes(data)
    found = read_foreign(tmp_path)
    assert_same(found, {"model": numpy_arrays()})
    assert all(array.flags.writeable for array in found["model"].values())


def test_a_msgpack_file_that_is_cut_anywhere_is_refused(tmp_path):
    data, path = serialization.to_bytes(train_state()), tmp_path / "model.msgpack"
    for size in range(3, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(CorruptCheckpointError, match=r"model\.msgpack is a damaged msgpack file"):
            read_foreign(path)
    with pytest.raises(CorruptCheckpointError, match="ends too early"):
        read_foreign(path)


@pytest.mark.parametrize(
    ("old", "new", "error", "cause"),
    [
        (b"\x92\x03\x02", b"\x92\x04\x02", CorruptCheckpointError, r"does not fit its shape \(4, 2\)"),
        (b"float32", b"object_", UnsupportedValueError, "dtype 'object_'"),
        (b"\x01\x93", b"\x09\x93", UnsupportedValueError, "extension 9"),
        (b"some text of 19 b..", b"//GDAPlaceholder:ab", UnsupportedValueError, "'text' is kept outside"),
        (b"b..", b"b..\0\0\0", CorruptCheckpointError, "other bytes follow"),
    ],
)
def test_a_msgpack_file_that_makes_no_sense_is_refused_with_its_cause(old, new, error, cause, tmp_path):
    data = serialization.to_bytes({"kernel": np.ones((3, 2), np.float32), "text": "some text of 19 b.."})
    (tmp_path / "model").write_bytes(data.replace(old, new))
    with pytest.raises(error, match=cause):
        read_foreign(tmp_path / "model")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_arrays_keys_and_containers(protocol, tmp_path):
    arrays, key, layer = jax_arrays(), jax.random.key(7), nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    tree = [arrays, arrays["int4"], key, flax.core.freeze({"a": {"b": jnp.asarray(1.0)}}), nnx.state(layer)]
    (tmp_path / "tree").write_bytes(pickle.dumps(tree, protocol))
    found = read_foreign(tmp_path / "tree")
    weights = {"bias": np.asarray(layer.bias[...]), "kernel": np.asarray(layer.kernel[...])}
    expected = [np.asarray(jax.random.key_data(key)), {"a": {"b": np.array(1, np.float32)}}, weights]
    assert_same(found, [numpy_arrays(), numpy_arrays()["int4"], *expected])
    assert found[1] is found[0]["int4"]


def test_brax_parameters_are_read_without_jax_and_without_running_code(tmp_path):
    from brax.io import model
    from brax.training.acme import running_statistics

    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    model.save_params(str(tmp_path / "params"), (running_statistics.init_state(jnp.ones(3)), jax_arrays(), Trap()))
    (tmp_path / "model.msgpack").write_bytes(serialization.to_bytes(jax_arrays()))
    code = """
        import sys, savegame
        found = savegame.read_foreign(sys.argv[1])
        statistics, arrays, _ = found["params"]
        print(statistics.std.tolist(), arrays["bfloat16"].dtype, found["model"]["int4"].dtype)
        print(sorted({"jax", "flax", "brax", "torch"} & set(sys.modules)))
    """
    assert run_code(code, tmp_path).stdout == "[1.0, 1.0, 1.0] bfloat16 int4\n[]\n"
    assert not (tmp_path / "ran").exists()
    (tmp_path / "params").write_bytes((tmp_path / "params").read_bytes()[:-200])
    with pytest.raises(CorruptCheckpointError, match="ends too early"):
        read_foreign(tmp_path / "params")


def test_a_missing_library_is_named(tmp_path):
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.to_bytes(jax_arrays()))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / ".params").write_bytes(pickle.dumps(jax_arrays()))
    ocp.PyTreeCheckpointer().save(tmp_path / ".orbax", {"a": np.ones(1)})
    code = """
        import sys
        sys.modules.update(msgpack=None, ml_dtypes=None, orbax=None)
        import savegame
        print(savegame.read_foreign("."))
        for name in ("flax_model.msgpack", ".params", ".orbax"):
            try:
                savegame.read_foreign(name)
            except savegame.UnsupportedValueError as error:
                print(str(error).rpartition("pip install ")[2])
    """
    result = run_code(code, cwd=tmp_path)
    assert result.stdout.splitlines() == ["{'config': {}}", "msgpack", "ml_dtypes", "orbax-checkpoint"]
    assert "pip install msgpack" in result.stderr


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False}, {"use_zarr3": True}], ids=str)
def test_an_orbax_folder(options, tmp_path):
    arrays = {name: array for name, array in jax_arrays().items() if array.size}  # Orbax refuses empty ones
    key = jax.random.key(7)
    tree = {"arrays": arrays, "key": key, "list": [3, 0.5, "text", None, {}], "numpy": np.arange(2.0)}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "step", tree)
    sharding = tmp_path / "step/_sharding"
    sharding.write_text(sharding.read_text().replace("cpu:0", "cuda:7"))  # as from another machine
    expected = {**tree, "arrays": jax.device_get(arrays), "key": np.asarray(jax.random.key_data(key))}
    assert_same(read_foreign(tmp_path / "step"), expected)


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax") / "run"
    with ocp.CheckpointManager(
        folder, options=ocp.CheckpointManagerOptions(best_fn=lambda one: one["score"])
    ) as manager:
        for step in (1, 2):
            items = {"state": ocp.args.StandardSave(train_state(4000)), "config": ocp.args.JsonSave({"step": step})}
            manager.save(step, args=ocp.args.Composite(**items), metrics={"score": 0.5})
    return folder


def test_a_step_of_a_manager_is_a_dict_of_its_items(managed, caplog):
    found = read_foreign(managed / "2")
    assert (list(found), found["config"], found["metrics"]) == (
        ["config", "metrics", "state"],
        {"step": 2},
        {"score": 0.5},
    )
    assert_same(found["state"]["params"], jax.device_get(train_state(4000).params))
    assert "Left out" not in caplog.text


def test_import_converts_each_finished_step_and_file(managed, tmp_path, caplog):
    run = shutil.copytree(managed, tmp_path / "run")
    shutil.copytree(run / "2", run / "3.orbax-checkpoint-tmp")
    arrays = {name: array for name, array in jax_arrays().items() if name != "int4"}
    (run / "policy.msgpack").write_bytes(serialization.to_bytes(arrays))
    (run / "params").write_bytes(pickle.dumps(arrays))
    imported(run, tmp_path / "new")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["1", "2", "params", "policy"]
    assert "did not finish" in caplog.text
    assert_same(savegame.load(tmp_path / "new/2"), read_foreign(run / "2"))
    assert_same(savegame.load(tmp_path / "new/policy"), jax.device_get(arrays))
    assert_same(savegame.load(tmp_path / "new/params"), jax.device_get(arrays))
    with pytest.raises(CorruptCheckpointError, match="did not finish"):
        read_foreign(run / "3.orbax-checkpoint-tmp")


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()], ids=["cut", "missing"])
@pytest.mark.parametrize("files", ["_METADATA", "manifest.ocdbt", "ocdbt.process_0/d/*"])
def test_a_damaged_orbax_folder_is_refused(files, damage, managed, tmp_path):
    step = shutil.copytree(managed / "1", tmp_path / "1")
    for path in step.glob(f"state/{files}"):
        damage(path)
    with pytest.raises(CorruptCheckpointError, match=r"state is a damaged Orbax checkpoint: \w"):
        read_foreign(step)
    assert "FAILED" in imported(step, tmp_path / "new", code=1)


def test_an_orbax_array_with_a_chunk_missing_is_not_filled_with_zeros(tmp_path):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "step", {"a": jnp.ones(3)})
    (tmp_path / "step/a/0").unlink()
    with pytest.raises(CorruptCheckpointError, match="damaged Orbax checkpoint"):
        read_foreign(tmp_path / "step")
