"""Trains on a mesh over all processes, and knows nothing of checkpoints.

The weights are sharded or replicated, the keys are sharded, and every step donates them. Each process also draws from a
generator of its own.
"""

import functools
import hashlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import jax_loopback
from tests.jax import host_faults

jax_loopback.join()
host_faults.arrange(jax.process_index())
STEPS, ENVS = 12, 12
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, STEPS))


def start():
    keys = jax.random.split(jax.random.key(0), ENVS)
    params = {"hidden": jax.random.normal(keys[0], (ENVS, 64)), "head": jax.random.normal(keys[1], (64, 32))}
    return {"params": params, "opt_state": optimizer.init(params), "keys": keys, "epsilon": jnp.asarray(1.0)}


def placement(array):
    return NamedSharding(mesh, P("d") if array.shape[:1] == (ENVS,) else P())


shardings = jax.tree.map(placement, jax.eval_shape(start))


@functools.partial(jax.jit, donate_argnums=0, out_shardings=shardings)
def train(carry, obs):
    pairs = jax.vmap(jax.random.split)(carry["keys"])
    wanted = carry["epsilon"] * jax.vmap(lambda key: jax.random.normal(key, (32,)))(pairs[:, 1])
    gradients = jax.grad(lambda p: jnp.square(jnp.tanh(obs @ p["hidden"]) @ p["head"] - wanted).mean())(carry["params"])
    updates, opt_state = optimizer.update(gradients, carry["opt_state"], carry["params"])
    params = optax.apply_updates(carry["params"], updates)
    return {"params": params, "opt_state": opt_state, "keys": pairs[:, 0], "epsilon": carry["epsilon"] * 0.9}


def observe(rng):
    own = rng.normal(size=(ENVS // jax.process_count(), ENVS)).astype(np.float32)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P("d")), own)


def show(label, carry):
    """Print a hash of each whole array, with its type and sharding."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(carry):
        data = jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        whole = np.asarray(multihost_utils.process_allgather(data, tiled=True))
        facts = [leaf.dtype, leaf.aval.weak_type, leaf.sharding.spec, hashlib.sha256(whole.tobytes()).hexdigest()]
        found[jax.tree_util.keystr(path)] = repr(facts)
    print(label, json.dumps(found), flush=True)


def begin():
    return jax.jit(start, out_shardings=shardings)(), np.random.default_rng(jax.process_index())


if __name__ == "__main__":
    carry, rng = begin()
    for _ in range(STEPS):
        carry = train(carry, observe(rng))
    show("end", carry)
