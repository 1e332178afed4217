"""A loop on all of JAX's devices that donates its weights and an `[envs, time, ...]` buffer. It prints how it ended."""

import argparse
import functools
import hashlib
import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import savegame

parser = argparse.ArgumentParser()
parser.add_argument("directory")
parser.add_argument("--cap")
parser.add_argument("--kill-at", type=int)
parser.add_argument("--nan-at", type=int, default=-1)
args = parser.parse_args()

mesh = Mesh(np.array(jax.devices()), ("envs",))
everywhere, by_envs = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("envs"))
shardings = {"params": everywhere, "replay": by_envs, "key": everywhere, "count": everywhere}


@functools.partial(jax.jit, out_shardings=shardings)
def start(key):
    params = {"wide": jax.random.normal(key, (128, 256)), "narrow": jnp.full((256, 128), 0.01, jnp.bfloat16)}
    return {"params": params, "replay": jax.random.normal(key, (16, 2048, 128)), "key": key, "count": jnp.int32(0)}


@functools.partial(jax.jit, donate_argnums=0, out_shardings=shardings)
def train(state):
    key, noise = jax.random.split(state["key"])
    batch = state["replay"][:, jax.random.randint(noise, (), 0, state["count"] + 1)]

    def predict(params):
        return jnp.tanh(batch @ params["wide"]) @ params["narrow"]

    gradients = jax.grad(lambda params: jnp.square(predict(params) - batch).mean())(state["params"])
    rate = jnp.where(state["count"] == args.nan_at, jnp.nan, 0.1)
    params = jax.tree.map(lambda old, change: (old - rate * change).astype(old.dtype), state["params"], gradients)
    replay = state["replay"].at[:, state["count"]].set(predict(params))
    return {"params": params, "replay": replay, "key": key, "count": state["count"] + 1}


def describe(array):
    data = jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array
    places = array.sharding.devices_indices_map(array.shape)
    return f"{array.dtype} {places} {hashlib.sha256(np.asarray(data).tobytes()).hexdigest()}"


state = start(jax.random.key(0))
with savegame.Checkpointer(args.directory, {"state": state}, every=3, total=24, device_staging_bytes=args.cap) as ckpt:
    started_at = ckpt.resume()
    for step in range(started_at, 24):
        state.update(train(state))
        ckpt.step(step + 1)
        if step + 1 == args.kill_at:
            ckpt.wait()  # so that the test knows which checkpoint is the last
            os.kill(os.getpid(), signal.SIGKILL)

files = [path.stat() for path in savegame.Run(args.directory).latest.path.rglob("*") if path.is_file()]
outcome = {"started_at": started_at, "exact": ckpt.resumed and ckpt.resumed.exact, "compilations": train._cache_size()}
outcome["last_written"] = sum(file.st_size for file in files if file.st_nlink == 1)
print(json.dumps({**outcome, "state": jax.tree.map(describe, state)}))
