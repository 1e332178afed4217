"""On a script's PYTHONPATH, this kills it after step KILL_AT, or else describes its variables RESULTS as it exits."""

import atexit
import hashlib
import json
import os
import signal
import sys
from pathlib import Path


def kill_at(last):
    import savegame

    real_step = savegame.Checkpointer.step

    def step(ckpt, number, **options):
        if number == last:
            ckpt.wait()  # so that the test knows which checkpoint is the newest
            os.kill(os.getpid(), signal.SIGKILL)
        return real_step(ckpt, number, **options)

    savegame.Checkpointer.step = step


def describe(leaf):
    import jax
    import numpy as np

    facts = [type(leaf).__name__]
    if isinstance(leaf, jax.Array):
        facts += [jax.typeof(leaf), leaf.sharding.devices_indices_map(leaf.shape)]
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
    data = np.asarray(leaf)
    assert not data.dtype.hasobject, leaf
    return repr([*facts, data.dtype, data.shape, hashlib.sha256(data.tobytes()).hexdigest()])


def write_results(expression):
    import jax

    if sys.argv[0] == "-c":  # an interpreter that some library has started
        return
    leaves = jax.tree.leaves_with_path(eval(expression, vars(sys.modules["__main__"])))
    found = {jax.tree_util.keystr(path): describe(leaf) for path, leaf in leaves}
    Path("results.json").write_text(json.dumps(found))


if "KILL_AT" in os.environ:
    kill_at(int(os.environ["KILL_AT"]))
if "RESULTS" in os.environ:
    import jax  # noqa: F401  (it shuts down at exit, and what is registered later runs earlier)

    atexit.register(write_results, os.environ["RESULTS"])
