"""The seeds that the script gave its generators."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Mapping

import numpy as np

from savegame.arrays import Leaf
from savegame.snapshot.sources import Array, Encoded
from savegame.state.start import seeding
from savegame.state.start.baseline import Baseline

_CHOSEN_BELOW = 1 << 32  # a seed that a library takes from the system is longer
_KEY_NAME = re.compile("key|rng", re.I)


def read(start: Baseline) -> dict[str, int]:
    """Return the seeds of the global generators, and of the first seeded generator in each item, by path."""
    found = {"random": seeding.python_seed(random), "numpy": seeding.numpy_seed(np.random.get_state(legacy=False))}
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.initial_seed()
    seeds = {name: seed for name, seed in found.items() if seed is not None and seed < _CHOSEN_BELOW}
    items = set()
    for item, path, generator in start.generators:
        seed = None if item in items else seeding.seed_of(generator)
        if isinstance(seed, int | np.integer) and seed < _CHOSEN_BELOW:
            seeds[path] = int(seed)
            items.add(item)
    return seeds


def keys_in(encoded: Mapping[str, Encoded]) -> dict[str, int]:
    """Return the first of JAX's keys in each item as a number, by its path.

    One that was split no longer tells its seed, but differs with it.
    """
    found = {}
    for item in encoded.values():
        if key := next(filter(_is_key, item.arrays), None):
            found[key.name] = key_number(key.leaf)
    return found


def _is_key(array: Array) -> bool:
    leaf = array.leaf
    if not (leaf.immutable and leaf.dtype == "uint32" and leaf.shape in ((2,), (4,))):
        return False
    return "key" in leaf.traits or _KEY_NAME.search(array.name.rpartition(".")[2]) is not None


def key_number(leaf: Leaf) -> int:
    return int.from_bytes(leaf.tobytes().view(np.uint32).astype(">u4").tobytes(), "big")
