"""Reads, of a JAX array that was saved in shards, only those that this process needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from savegame.arrays import Leaf, jax_arrays, jax_shards
from savegame.format.specs import ArraySpec
from savegame.saved import memory
from savegame.saved.source import Source
from savegame.state.start.jax_values import Arrival


class BoxReads:
    """The shards to read in one restore, each into new host memory of its own."""

    def __init__(self) -> None:
        self._wanted: dict[str, list[tuple[ArraySpec, Leaf]]] = {}  # by item

    def add(self, item: str, arrival: Arrival, boxes: list[jax_shards.Box]) -> None:
        """Have `arrival.pieces` cover these boxes, once `read` has run."""
        arrival.pieces = {}
        for shard in arrival.spec.pieces:
            box = jax_shards.box_at(shard.offset, shard.shape)
            if any(jax_shards.overlap(box, wanted) is not None for wanted in boxes):
                leaf = memory.new_leaf(shard, "cpu")
                self._wanted.setdefault(item, []).append((shard, leaf))
                arrival.pieces[box] = leaf.value

    def _reads(self, source: Source) -> Iterator[tuple[Source, dict[str, dict[int, Leaf]]]]:
        """Yield a source in which each shard is an array, and its targets."""
        for name, wanted in self._wanted.items():
            item = replace(source.items[name], arrays=[shard for shard, _ in wanted])
            yield Source(source.folder, {name: item}), {name: dict(enumerate(leaf for _, leaf in wanted))}

    def check(self, source: Source) -> None:
        for shards, targets in self._reads(source):
            shards.check(targets, targets)

    def read(self, source: Source) -> None:
        for shards, targets in self._reads(source):
            shards.read(targets, are_new=True)


def nothing(spec: ArraySpec) -> Leaf:
    """Return what stands for the whole array, which is not read."""
    return jax_arrays.blank(spec.dtype, (0,))
