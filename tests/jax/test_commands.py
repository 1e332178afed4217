"""`show`, `diff`, `export` and `report` on a JAX run. The command imports neither JAX nor torch."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import savegame
from savegame.report import drift, facts
from tests.support import assert_same, run_code

COMMAND = """
    import sys
    sys.modules.update(jax=None, flax=None, ml_dtypes=None, torch=None)
    from savegame.cli import main
    main()
"""


def command(*words):
    return run_code(COMMAND, *words).stdout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """At each step the first layer's weights double, and the nnx layer's are tripled."""
    folder = tmp_path_factory.mktemp("jax") / "run"
    layer = {"bias": jnp.ones(2, jnp.bfloat16), "kernel": jnp.ones((3, 2), jnp.bfloat16)}
    params = {"first": layer, "frozen": {"kernel": jnp.ones(2)}}
    model = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    loop = {"agent": TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1)), "model": model}
    loop |= {"optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), "levels": jnp.array([-8, 7], jnp.int4)}
    with savegame.Checkpointer(folder, {"loop": loop}) as ckpt:
        for step in (1, 2):
            params = {**params, "first": jax.tree.map(lambda array: array * 2, params["first"])}
            model.kernel[...] *= 3
            loop.update(agent=loop["agent"].replace(params=params), key=jax.random.key(step), speed=jnp.ones(4) * step)
            ckpt.save(step)
    return folder


def test_show(run):
    rows = {row["path"]: row for row in json.loads(command("show", run, "--json"))["values"]}
    kernel = rows["loop.agent.params.first.kernel"]
    assert (kernel["dtype"], kernel["shape"], kernel["mean"]) == ("bfloat16", [3, 2], 4)
    assert (rows["loop.levels"]["min"], rows["loop.levels"]["max"]) == (-8, 7)
    assert rows["loop.model.kernel"]["shape"] == [2, 2] and "mean" not in rows["loop.key"]
    text = command("show", run)
    assert "key<threefry2x32>[]" in text and "EmptyState()" in text and "_pytree__" not in text


def test_diff(run):
    found = json.loads(command("diff", run, 1, 2, "--json"))
    assert found["structure"] == found["values"] == []
    assert {row["path"]: row["relative"] for row in found["arrays"]} == {
        "loop.model.kernel": pytest.approx(2),
        "loop.agent.params.first.bias": 1,
        "loop.agent.params.first.kernel": 1,
        "loop.speed": 1,
        "loop.key": None,
    }


def test_export(run, tmp_path):
    command("export", run, "--item", "loop", "-o", tmp_path / "loop.npz")
    with np.load(tmp_path / "loop.npz") as found:
        assert_same(found["agent.params.first.bias"], np.full(2, 4, np.float32))
        assert_same(found["levels"], np.array([-8, 7], np.int8))
        assert_same(found["key"], np.asarray(jax.random.key_data(jax.random.key(2))))
    command("export", run, "--item", "loop.agent.params", "-o", tmp_path / "params.safetensors")
    params = {"first": {"bias": jnp.zeros(2, jnp.bfloat16)}}
    savegame.warm_start(params, tmp_path / "params.safetensors")
    assert params["first"]["bias"].tolist() == [4, 4]


def test_the_report_plots_the_drift_of_parameters_and_of_nothing_else(run, tmp_path):
    found = drift.measure(facts.gather(run), lambda share: None)
    assert dict(zip(found.layers, found.since_previous[:, 1], strict=True)) == {
        "loop.agent.params.first": 1,
        "loop.agent.params.frozen": 0,
        "loop.model": pytest.approx(2),
    }
    command("report", run, "-o", tmp_path / "report.html")
    assert "agent.params.first" in (tmp_path / "report.html").read_text()
