import dataclasses
import functools
import gc
import weakref

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import savegame
from tests.jax.trees import facts, resume, save


@struct.dataclass
class Phased:
    x: jax.Array
    phase: int = struct.field(pytree_node=False, default=0)


@chex.dataclass
class Mutable:
    x: jax.Array


@jax.tree_util.register_pytree_node_class
class ByHand:
    def __init__(self, x, act=jnp.tanh):
        self.x, self.act = x, act

    def tree_flatten(self):
        return (self.x,), self.act

    @classmethod
    def tree_unflatten(cls, act, children):
        return cls(*children, act)


def train_state():
    model = nn.Dense(3)
    params = FrozenDict(model.init(jax.random.key(0), jnp.ones(2)))
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(optax.linear_schedule(0.1, 0, 10)))


@jax.jit
def learn(state):
    return state.apply_gradients(grads=jax.grad(lambda p: state.apply_fn(p, jnp.ones(2)).var())(state.params))


def test_a_train_state_continues_and_its_first_value_is_left_alone(tmp_path):
    loop = {"state": train_state()}
    save(tmp_path, {"loop": loop}, lambda: loop.update(state=learn(learn(loop["state"]))))
    first = train_state()
    live = {"state": first}
    assert resume(tmp_path, {"loop": live}).exact
    assert facts(learn(live["state"])) == facts(learn(loop["state"]))
    assert jax.tree.structure(live["state"]) == jax.tree.structure(first)
    assert facts(first) == facts(train_state())
    assert savegame.load(tmp_path, "loop")["state"].params["params"]["kernel"].shape == (2, 3)


def test_the_start_keeps_no_train_state_alive(tmp_path):
    loop = {"state": train_state()}
    first = weakref.ref(loop["state"].opt_state[0].mu["params"]["kernel"])
    with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
        ckpt.resume()
        loop["state"] = learn(loop["state"])
        gc.collect()
        assert first() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Phased(jnp.full(2, n), phase=n),
        lambda n: Mutable(x=jnp.full(2, n)),
        lambda n: ByHand(jnp.full(2, n)),
        lambda n: FrozenDict(b={"c": jnp.full(2, n)}, a=n),
        lambda n: jax.tree_util.Partial(jnp.add, jnp.full(2, n)),
        lambda n: nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(n))),
        lambda n: [Phased(jnp.full(2, n + row)) for row in range(1 + 299 * n)],
        lambda n: Phased({"deep": Phased((np.full(2, n), jax.random.key(n)))}),
    ],
)
@pytest.mark.parametrize("holder", ["dict", "object", "attrs"])
def test_any_pytree_is_assigned_by_name(tmp_path, make, holder):
    class Agent:
        pass

    def state(agent):
        return {"agent": {"dict": vars(agent), "object": agent, "attrs": savegame.attrs(agent, "tree")}[holder]}

    agent, live = Agent(), Agent()
    agent.tree, live.tree = make(0), make(0)
    save(tmp_path, state(agent), lambda: setattr(agent, "tree", make(1)))
    assert resume(tmp_path, state(live)).exact
    assert facts(live.tree) == facts(make(1)) and jax.tree.structure(live.tree) == jax.tree.structure(make(1))
    assert "tree" in str(savegame.load(tmp_path, "agent"))


@pytest.mark.parametrize("item", [Phased(jnp.ones(2)), FrozenDict(a=jnp.ones(2))])
def test_a_bare_immutable_tree_is_refused(tmp_path, item):
    with pytest.raises(savegame.UnsupportedValueError, match="is immutable"):
        savegame.Checkpointer(tmp_path, {"x": item})


def test_a_mutable_array_is_restored_in_place(tmp_path):
    save(tmp_path, {"ref": jax.new_ref(jnp.ones(2))})
    ref = jax.new_ref(jnp.zeros(2))
    resume(tmp_path, {"ref": ref})
    assert ref[...].tolist() == [1, 1]


def test_a_list_in_a_frozen_tree_stays_the_scripts(tmp_path):
    log, live_log = [], []
    loop = {"tree": Phased({"log": log, "x": jnp.ones(1)})}
    save(tmp_path, {"loop": loop}, lambda: log.append(1))
    live = {"tree": Phased({"log": live_log, "x": jnp.ones(1)})}
    resume(tmp_path, {"loop": live})
    assert live["tree"].x["log"] is live_log and live_log == [1]


class Net(nnx.Module):
    def __init__(self, width=4):
        rngs = nnx.Rngs(0)
        self.layers = nnx.Sequential(nnx.Linear(2, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.layers(x))


@nnx.jit
def fit(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: (m(jnp.arange(6.0).reshape(3, 2)) ** 3).sum())(model))


def nnx_items(width=4):
    model = Net(width)
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}


def test_nnx_objects_are_restored_in_place(tmp_path):
    saved, live = nnx_items(), nnx_items()
    kernel, graph = live["model"].layers.layers[0].kernel, nnx.graphdef(tuple(live.values()))
    save(tmp_path, saved, lambda: fit(**saved))
    assert resume(tmp_path, live).exact
    assert live["model"].layers.layers[0].kernel is kernel and nnx.graphdef(tuple(live.values())) == graph
    fit(**saved), fit(**live)
    assert facts(live) == facts(saved)
    with pytest.raises(savegame.StateMismatchError, match=r"kernel +saved \(2, 4\), live \(2, 5\)"):
        resume(tmp_path, nnx_items(5))


def test_an_nnx_model_that_training_cloned_or_merged_is_built(tmp_path):
    def train():
        fit(**saved)
        loop.update(best=nnx.clone(saved["model"]), model=nnx.merge(*nnx.split(saved["model"])))

    saved, live = nnx_items(), nnx_items()
    loop, again = {"model": saved["model"], "best": None}, {"model": live["model"], "best": None}
    save(tmp_path, {"loop": loop}, train)
    assert resume(tmp_path, {"loop": again}).exact
    x = jnp.arange(6.0).reshape(3, 2)
    assert [again[name](x).tolist() for name in again] == [loop[name](x).tolist() for name in loop]


@pytest.mark.parametrize("broken", ["model", "optimizer"])
def test_nan_in_nnx_objects_is_unhealthy(tmp_path, broken):
    items = nnx_items()
    variable = items["model"].layers.layers[1].scale if broken == "model" else items["optimizer"].opt_state[0].mu
    save(tmp_path, items, lambda: nnx.update(variable, jax.tree.map(lambda x: x * jnp.nan, variable)))
    assert not savegame.Run(tmp_path).latest.healthy


def test_resumable_finds_trees_behind_jit_and_ignores_what_was_donated(tmp_path):
    @dataclasses.dataclass
    class Counter:
        calls: int = 0

    def run(directory, stop=None):
        model, counter, key = nn.Dense(3), Counter(), jax.random.key(0)
        params = model.init(key, jnp.ones(2))
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))
        total = jax.new_ref(0.0)  # which only the jitted function names

        @lambda function: jax.jit(function, donate_argnums=0)
        def step(state, key):
            assert jax.tree.structure(params) == jax.tree.structure(state.params)
            total[...] += jax.random.normal(key)
            loss = lambda p: model.apply(p, jax.random.normal(key, (2,)) + total[...]).var()  # noqa: E731
            return state.apply_gradients(grads=jax.grad(loss)(state.params))

        loop = savegame.resumable(range(6), directory, every=1)
        for index in loop:
            if index == stop:
                raise KeyError
            key, use = jax.random.split(key)
            state = step(state, use)
            counter.calls += 1
        assert loop.resumed is None or loop.resumed.exact
        return facts((step(state, key), key, counter.calls))

    with pytest.raises(KeyError):
        run(tmp_path / "a", stop=3)
    assert run(tmp_path / "a") == run(tmp_path / "b")


def with_hidden_model():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (m(jnp.ones(2)) ** 2).sum())(model))
        return model.bias[...]

    return nnx.cached_partial(step, model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param))


def test_resumable_finds_a_model_that_only_a_cached_partial_holds(tmp_path):
    def run(directory, steps):
        step, bias = with_hidden_model(), None
        for _ in savegame.resumable(range(steps), directory):
            bias = step()
        return bias.tolist()

    run(tmp_path / "a", 2)
    assert run(tmp_path / "a", 4) == run(tmp_path / "b", 4)


def scaler(factor):
    return jax.jit(lambda x: x * factor)


@pytest.mark.parametrize(
    "make",
    [
        scaler,
        lambda n: nn.Dense(n),
        lambda n: nnx.graphdef(nnx.Dropout(0.5, deterministic=n == 1)),
        lambda n: jax.P(*[None] * n),
    ],
)
@pytest.mark.parametrize("later", [1, 2])
def test_a_description_that_training_replaced_by_another_is_a_gap(tmp_path, monkeypatch, make, later):
    def run(steps):
        monkeypatch.setattr("savegame.discovery.sequence._turns", {})  # as in a new process
        described = make(1)
        for _ in (loop := savegame.resumable(range(steps), tmp_path)):
            assert described is not None
            described = make(later)
        return loop.resumed

    run(1)
    assert run(2).exact == (later == 1)


@pytest.mark.parametrize(("first", "later"), [(jnp.add, jnp.multiply), (jax.nn.relu, jax.nn.relu6), (jnp.add, jnp.add)])
def test_a_partial_that_training_gave_another_function_gets_it_back_or_is_a_gap(tmp_path, first, later):
    before = dict(vars(first))
    for _ in range(2):
        loop = {"f": jax.tree_util.Partial(first, jnp.ones(2))}
        with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
            if not ckpt.resume():
                loop["f"] = jax.tree_util.Partial(later, jnp.zeros(2))
                ckpt.save(1)
    gaps = [gap.path for gap in ckpt.resumed.gaps]
    assert not gaps or (gaps == ["loop.f.func"] and later is jax.nn.relu6)  # which its name does not lead to
    assert loop["f"].func is (first if gaps else later) and vars(first) == before and not loop["f"].args[0].any()


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_injected_rate_is_a_setting(tmp_path, settings):
    for rate in (0.25, 0.5):
        loop = {"opt_state": optax.inject_hyperparams(optax.sgd)(rate).init(jnp.ones(2))}
        with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
            ckpt.save(ckpt.resume(settings=settings) + 1)
    expected = (0.5, []) if settings == "script" else (0.25, [("loop.opt_state.hyperparams.learning_rate", 0.5, 0.25)])
    assert (loop["opt_state"].hyperparams["learning_rate"], ckpt.resumed.overwritten) == expected


def test_an_array_that_a_partial_holds_is_a_gap_only_if_the_script_makes_another(tmp_path):
    def train(steps, amount):
        add, total = functools.partial(jnp.add, jnp.full(2, amount)), 0
        for _ in (loop := savegame.resumable(range(steps), tmp_path)):
            total = add(total)
        return loop.resumed

    train(1, 1.0)
    assert train(2, 1.0).exact and not train(3, 2.0).exact
