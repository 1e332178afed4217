"""JAX's devices as a snapshot sees them: their self-test, and the fingerprints that find what has changed."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays.jax_clones import Cloning, kernels, plain_settings, shards_of, unless_full, volume
from savegame.arrays.jax_shards import Box
from savegame.arrays.leaf import BLOCK_BYTES

log = logging.getLogger("savegame")


class Prints(NamedTuple):
    """The fingerprints of one shard of an array."""

    values: Any
    box: Box
    shape: tuple[int, ...]
    itemsize: int


class JaxDevices:
    """All devices of JAX as one `CloningDevice`, whose docstrings hold here."""

    name = "jax"
    _works: bool | None = None

    def can_fingerprint(self) -> bool:
        return self.can_stage()

    def can_stage(self) -> bool:
        if self._works is None:
            self._works = False
            try:
                self._test()
                self._works = True
            except Exception as error:
                log.warning("Snapshots on JAX's devices failed their self-test (%s). Saves copy to the host.", error)
        return self._works

    def _test(self) -> None:
        jax, run = sys.modules["jax"], kernels()
        host = np.arange(BLOCK_BYTES, dtype=np.uint32)
        with plain_settings():
            source, changed = jax.device_put(host), jax.device_put(np.where(host == 2000, 0, host))
            (clone,) = run.copy_all([source])
            if clone.unsafe_buffer_pointer() == source.unsafe_buffer_pointer():
                raise RuntimeError("a copy shares its memory with the original")
            found = np.asarray(run.differ(run.fingerprints(clone), run.fingerprints(changed)))
        if found.tolist() != [False, True, False, False]:
            raise RuntimeError("a fingerprint came out wrong")

    def pin(self, buffer: np.ndarray) -> Callable[[], object]:
        return lambda: None

    def cloning(self, cap_bytes: int | None) -> Cloning:
        return Cloning(cap_bytes)

    def is_contiguous(self, leaf: Any) -> bool:
        return not leaf.axis

    def fingerprint(self, leaves: Sequence[Any]) -> list[Prints] | None:
        if any(leaf.dtype.startswith("float6") for leaf in leaves):  # no integer has their width
            return None
        with unless_full(), plain_settings():
            return [
                Prints(kernels().fingerprints(shard.data), shard.box, leaf.data.shape, leaf.itemsize)
                for leaf in leaves
                if leaf.nbytes
                for shard in shards_of(leaf.data)
            ]
        return None

    def changed_blocks(self, before: list[Prints], after: list[Prints]) -> np.ndarray:
        jax = sys.modules["jax"]
        with plain_settings():
            marks = [
                kernels().differ(jax.device_put(old.values, new.values.sharding), new.values)
                if old.box == new.box
                else np.ones(new.values.shape[1], bool)
                for old, new in zip(before, after, strict=True)
            ]
            marks = jax.device_get(marks)
        return np.concatenate([np.empty((0, 2), np.int64), *map(_runs_in_whole, after, marks)])


def _runs_in_whole(prints: Prints, changed: np.ndarray) -> np.ndarray:
    """Return the runs of the whole array's blocks that cover the changed blocks of a shard."""
    box, per_block = prints.box or ((0, 1),), BLOCK_BYTES // prints.itemsize
    runs = np.flatnonzero(np.diff(changed, prepend=False, append=False)).reshape(-1, 2) * per_block
    ends = np.minimum(runs - [0, 1], volume(box) - 1)  # the first and last element of each
    inside = np.unravel_index(ends.ravel(), [high - low for low, high in box])
    outside = [index + low for index, (low, _) in zip(inside, box, strict=True)]
    found: np.ndarray = np.ravel_multi_index(outside, prints.shape or (1,)).reshape(-1, 2) // per_block + [0, 1]
    return found


DEVICES = JaxDevices()
