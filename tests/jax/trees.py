"""Helpers for the tests of JAX's arrays and pytrees."""

import jax
import numpy as np

import savegame


def on_mesh(array, spec, shape=(4,), names=("d",), kind=jax.sharding.AxisType.Auto):
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    mesh = jax.sharding.Mesh(devices, names, axis_types=(kind,) * len(names))
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def facts(tree):
    """All that JAX can tell two trees apart by."""

    def of(leaf):
        if not isinstance(leaf, jax.Array):
            return np.asarray(leaf).tobytes(), type(leaf)
        data = jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        return np.array(data).tobytes(), str(jax.typeof(leaf)), leaf.aval.weak_type, leaf.sharding, leaf.committed

    return [(jax.tree_util.keystr(path), of(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]


def save(directory, state, train=None, **options):
    with savegame.Checkpointer(directory, state, **options) as ckpt:
        if train:
            train()
        ckpt.save(1)


def resume(directory, state, **options):
    with savegame.Checkpointer(directory, state) as ckpt:
        ckpt.resume(**options)
    return ckpt.resumed
