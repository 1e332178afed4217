"""`warm_start` into pytrees and nnx modules."""

import pickle

import flax
import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import train_state

import savegame
from savegame import CheckpointNotFoundError, StateMismatchError, warm_start
from tests.support import assert_same, flip_bit, run_code

NAMES = [f"params.layers_{layer}.{name}" for layer in (0, 2) for name in ("bias", "kernel")]


class TrainState(train_state.TrainState):
    target_params: dict


def network(actions=2):
    return nn.Sequential([nn.Dense(5, bias_init=nn.initializers.normal()), nn.tanh, nn.Dense(actions)])


def parameters(seed, observations=3, actions=2):
    return network(actions).init(jax.random.key(seed), jnp.ones(observations))


def agent(seed):
    return TrainState.create(apply_fn=None, params=parameters(seed), target_params=parameters(9), tx=optax.adam(0.1))


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.body = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        self.norm, self.head = nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
        self.norm(self.body(jnp.ones((2, 3))))


def weights(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState)))


def assert_equal(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(one))
    assert_same(jax.device_get(jax.tree.leaves(one)), jax.device_get(jax.tree.leaves(other)))


def saved(folder, **state):
    with savegame.Checkpointer(folder / "run", state) as ckpt:
        ckpt.save(1)
    return folder / "run"


def test_the_parameters_are_found_beside_their_target_and_their_slots(tmp_path):
    run = saved(tmp_path, loop={"agent": agent(0), "key": jax.random.key(0)}, replay={"obs": jnp.arange(1e6)})
    flip_bit(max((path for path in run.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size))
    new = agent(1)
    report = warm_start(new.params, run)  # so it has not read the buffer
    assert (report.item, report.loaded, report.unexpected) == ("loop.agent.params", NAMES, [])
    assert_equal(new.params, parameters(0))
    warm_start(new.params, run, item="target_params")
    assert_equal(new.params, parameters(9))


def test_of_two_models_it_takes_none_unless_told(tmp_path):
    run, new = saved(tmp_path, loop={"actor": agent(0), "critic": agent(1)}), parameters(2)
    with pytest.raises(
        CheckpointNotFoundError, match=r"several.*\n.*'loop.actor.params'  4 arrays, 4 named.*\n.*critic"
    ):
        warm_start(new, run)
    with pytest.raises(CheckpointNotFoundError, match="no weights under 'value'"):
        warm_start(new, run, item="value")
    assert warm_start(new, run, item="critic").item == "loop.critic.params"
    assert_equal(new, parameters(1))
    both = {"actor": agent(3), "critic": agent(4)}
    assert warm_start(both, run, include="*.params").item == "loop"
    assert_equal([both["actor"].params, both["critic"].params], [parameters(0), parameters(1)])


def test_parameters_that_were_saved_as_a_reference_are_found(tmp_path):
    old, new = parameters(0), parameters(1)
    warm_start(new, saved(tmp_path, best={"weights": old}, policy={"current": old}))
    assert_equal(new, old)


def write_orbax(path, tree):
    ocp.PyTreeCheckpointer().save(path, tree)


WRITERS = {
    "savegame": savegame.save,
    "orbax": write_orbax,
    "msgpack": lambda path, tree: path.write_bytes(flax.serialization.to_bytes(tree)),
    "pickle": lambda path, tree: path.write_bytes(pickle.dumps(tree)),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_from_each_kind_of_file(write, tmp_path):
    old, new = jax.tree.map(lambda array: array.astype(jnp.bfloat16), parameters(0)), parameters(1)
    write(tmp_path / "old", old)
    assert warm_start(new, tmp_path / "old").loaded == NAMES
    assert_equal(new, jax.tree.map(lambda array: array.astype(jnp.float32), old))


@pytest.mark.parametrize("kind", ["run", "module", "state", "orbax", "pickle"])
def test_an_nnx_module_is_filled_in_place_and_keeps_its_generators(kind, tmp_path):
    old, new = Model(0), Model(1)
    source = {"module": old, "state": nnx.state(old)}.get(kind, tmp_path / "old")
    if kind == "run":
        source = saved(tmp_path, loop={"model": old, "optimizer": nnx.Optimizer(old, optax.adam(0.1), wrt=nnx.Param)})
    elif kind in WRITERS:
        WRITERS[kind](source, nnx.state(old))
    kernel, key = new.head.kernel, new.body.layers[1].rngs.key[...]
    report = warm_start(new, source)
    assert (len(report.loaded), report.missing, report.unexpected) == (8, [], [])
    assert_equal(weights(new), weights(old))
    assert new.head.kernel is kernel and new.body.layers[1].rngs.key[...] == key


def test_resized_it_gives_the_old_outputs():
    old, new = parameters(0), parameters(1, observations=6, actions=4)
    assert "resize=True" in str(warm_start(new, old, dry_run=True))
    assert_equal(new, parameters(1, observations=6, actions=4))
    assert len(warm_start(new, old, resize=True, zero_new_inputs=True).resized) == 3
    obs = jnp.arange(6.0)
    assert jnp.allclose(network(4).apply(new, obs)[:2], network().apply(old, obs[:3]), atol=1e-6)


def test_the_renaming_that_is_suggested_works():
    old, new = {"params": {"actor": parameters(0)["params"]}}, {"params": {"actor_net": parameters(1)["params"]}}
    with pytest.raises(StateMismatchError, match="rename=") as caught:
        warm_start(new, old)
    rules = eval(str(caught.value).partition("rename=")[2].partition("}")[0] + "}")
    assert len(warm_start(new, old, rename=rules, exclude="*.layers_2").loaded) == 2
    assert_equal(new["params"]["actor_net"]["layers_0"], old["params"]["actor"]["layers_0"])


@pytest.mark.parametrize("make", [lambda seed: flax.core.freeze(parameters(seed)), lambda seed: (parameters(seed),)])
def test_an_immutable_tree_is_refused_with_advice_that_works(make, tmp_path):
    savegame.save(tmp_path / "old", make(0))
    with pytest.raises(TypeError, match=r'held = \{"policy": value\}'):
        warm_start(make(1), tmp_path / "old")
    held = {"policy": make(1)}
    warm_start(held, tmp_path / "old")
    assert_equal(held["policy"], make(0))


def test_together_with_an_env(tmp_path):
    old, new = (gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")) for _ in range(2))
    old.reset(seed=0)
    held = {"policy": parameters(1), "envs": new}
    warm_start(held, saved(tmp_path, policy=parameters(0), envs=old))
    assert_equal(held["policy"], parameters(0))
    assert_same(new.obs_rms.mean, old.obs_rms.mean)


def test_donating_the_model_leaves_the_source_alone_and_a_donated_model_is_refused():
    old, new = parameters(0), parameters(1)
    warm_start(new, old)
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(new)
    assert_equal(old, parameters(0))
    with pytest.raises(ValueError, match=r"params\.layers_0\.bias cannot be loaded into: .* donated"):
        warm_start(new, old)


def test_what_has_no_arrays_is_refused():
    for module in (network(), jnp.ones(2), {"kernel": np.ones(2)}):
        with pytest.raises(TypeError, match="a dict of JAX arrays"):
            warm_start(module, parameters(0))


def test_placement_and_types_stay_so_nothing_is_compiled_again():
    code = """
        import jax, jax.numpy as jnp, numpy as np, savegame
        rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
        tree = {"a": jax.device_put(jnp.zeros(4, jnp.bfloat16), rows), "b": jnp.asarray(1.0), "key": jax.random.key(0)}
        total = jax.jit(lambda tree: tree["a"].sum() + tree["b"])
        total(tree)
        savegame.warm_start(tree, {"a": np.arange(4.0), "b": np.array(3.0)})
        print(total(tree), total._cache_size(), tree["a"].sharding == rows)
    """
    assert run_code(code, XLA_FLAGS="--xla_force_host_platform_device_count=2").stdout == "9 1 True\n"
