"""A carry with more envs goes on with the remedy that its refusal gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import savegame
from tests.advice import followed


class Envs(NamedTuple):
    position: Any
    time: Any


class Replay(NamedTuple):
    rows: Any
    index: Any


def train(directory, envs, chunks, **options):
    learner = TrainState.create(apply_fn=None, params={"w": jnp.zeros(4)}, tx=optax.adam(0.1))
    normaliser = {"mean": jnp.zeros(2), "count": jnp.int32(0), "returns": jnp.zeros(envs)}
    replay = Replay({"obs": jnp.zeros((5, envs, 2))}, jnp.int32(0))
    carry = (learner, normaliser, Envs(jnp.zeros((envs, 2)), jnp.zeros(envs, int)), jnp.zeros((envs, 2)), replay)
    for _ in savegame.resumable(range(chunks), directory, **options):
        carry = (carry[0].apply_gradients(grads={"w": jnp.ones(4)}), *jax.tree.map(lambda one: one + 1, carry[1:]))
    return carry


def test_more_envs_keep_the_weights_the_optimizer_and_the_normaliser(tmp_path):
    train(tmp_path / "run", 4, 3)
    options, carry = followed(lambda **options: train(tmp_path / "run", 6, 4, **options))
    assert sorted(options["skip"]) == ["loop.carry.1.returns", "loop.carry.2", "loop.carry.3", "loop.carry.4"]
    straight = train(tmp_path / "straight", 6, 4)
    ours, theirs = (jax.tree.leaves((one[0], one[1]["mean"], one[1]["count"])) for one in (carry, straight))
    assert all(map(jnp.array_equal, ours, theirs))
    assert carry[3].shape == (6, 2) and carry[4].index == 1
