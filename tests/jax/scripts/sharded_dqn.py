"""DQN on every device: envs and a flashbax buffer are sharded, the rest is replicated, and each step donates it all."""

import functools
import sys

import flashbax
import gymnax
import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import savegame

ENVS, STEPS = 8, 40
env, env_params = gymnax.make("CartPole-v1")
buffer = flashbax.make_flat_buffer(max_length=12 * ENVS, min_length=ENVS, sample_batch_size=8, add_batch_size=ENVS)
optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, STEPS))
mesh = jax.make_mesh((jax.device_count(),), ("envs",), (AxisType.Auto,))


def q_values(params, obs):
    return jnp.tanh(obs @ params["hidden"].astype(jnp.float32)) @ params["head"]


def start(key):
    key, hidden, head, env_key = jax.random.split(key, 4)
    params = {"hidden": jax.random.normal(hidden, (4, 16), jnp.bfloat16), "head": jax.random.normal(head, (16, 2))}
    obs, env_state = jax.vmap(env.reset, (0, None))(jax.random.split(env_key, ENVS), env_params)
    replay = buffer.init({"obs": obs[0], "action": jnp.int32(0), "reward": jnp.float32(0), "done": jnp.bool_(False)})
    learner = {"params": params, "target": params, "slots": optimizer.init(params), "epsilon": jnp.asarray(1.0)}
    return {"learner": learner, "replay": replay, "envs": (obs, env_state), "key": key}


def loss(params, target, pair):
    now, then = pair.first, pair.second
    wanted = now["reward"] + 0.99 * ~now["done"] * q_values(target, then["obs"]).max(-1)
    return jnp.square(
        jnp.take_along_axis(q_values(params, now["obs"]), now["action"][:, None], 1)[:, 0] - wanted
    ).mean()


def placement(array):
    return NamedSharding(mesh, P("envs") if array.shape[:1] == (ENVS,) else P())


shardings = jax.tree.map(placement, jax.eval_shape(start, jax.random.key(0)))


@functools.partial(jax.jit, donate_argnums=0, out_shardings=shardings)
def train(carry):
    learner, (obs, env_state) = carry["learner"], carry["envs"]
    key, explore, choose, env_key, sample = jax.random.split(carry["key"], 5)
    greedy, random = q_values(learner["params"], obs).argmax(-1), jax.random.randint(choose, (ENVS,), 0, 2)
    action = jnp.where(jax.random.uniform(explore, (ENVS,)) < learner["epsilon"], random, greedy)
    step = jax.vmap(env.step, (0, 0, 0, None))
    after, env_state, reward, done, _, _ = step(jax.random.split(env_key, ENVS), env_state, action, env_params)
    replay = buffer.add(carry["replay"], {"obs": obs, "action": action, "reward": reward, "done": done})
    gradients = jax.grad(loss)(learner["params"], learner["target"], buffer.sample(replay, sample).experience)
    updates, slots = optimizer.update(gradients, learner["slots"], learner["params"])
    params = optax.apply_updates(learner["params"], updates)
    target = optax.incremental_update(params, learner["target"], 0.1)
    learner = {"params": params, "target": target, "slots": slots, "epsilon": learner["epsilon"] * 0.95}
    return {"learner": learner, "replay": replay, "envs": (after, env_state), "key": key}


carry = jax.jit(start, out_shardings=shardings)(jax.random.key(0))
with savegame.Checkpointer(sys.argv[1], {"carry": carry}, every=5, total=STEPS) as ckpt:
    for step in range(ckpt.resume(), STEPS):
        carry.update(train(carry))
        ckpt.step(step + 1)
print("devices", len(carry["replay"].experience["obs"].devices()), ckpt.resumed, file=sys.stderr)
