"""A run of each format since 2 with JAX's values, which every later release must resume. `write` made each once."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import savegame
from savegame.format.manifest import VERSION
from tests.jax.trees import facts, on_mesh, resume, save
from tests.support import ROOT

GOLDENS = {f"v{number}": ROOT / f"tests/golden/v{number}/jax" for number in range(2, VERSION + 1)}
ADAM = optax.adam(0.1)


def values(n):
    state = TrainState.create(apply_fn=None, params=FrozenDict(w=jnp.full(2, n, jnp.bfloat16)), tx=ADAM)
    return {
        "state": state.replace(step=jnp.asarray(n)),
        "key": jax.random.wrap_key_data(np.full(2, n, np.uint32)),
        "rows": on_mesh(jnp.arange(8, dtype=jnp.int4) * n, ["d"]),
        "model": nnx.Linear(2, 2, kernel_init=nnx.initializers.constant(n), rngs=nnx.Rngs(0)),
        "gamma": 0.99,
    }


def write():
    loop = values(0)
    save(GOLDENS[f"v{VERSION}"], {"loop": loop}, lambda: loop.update(values(1)))


@pytest.mark.parametrize("version", GOLDENS)
def test_it_resumes_and_loads(tmp_path, version):
    run, loop = shutil.copytree(GOLDENS[version], tmp_path / "run"), values(0) | {"gamma": 0.9}
    report = resume(run, {"loop": loop}, settings="saved")
    assert report.exact and report.overwritten == [("loop.gamma", 0.9, 0.99)]
    assert facts(loop) == facts(values(1))
    assert savegame.load(run, "loop")["model"].kernel.tolist() == [[1, 1], [1, 1]]
