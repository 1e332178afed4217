"""A saved array that a restore needs, and the live arrays that it could be read into.

The first is a *want*, and each of the others is an *offer*. The *home* of a want is the memory in which it ends up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from savegame.arrays import Leaf, is_array, is_immutable, leaf_of
from savegame.format import dtypes
from savegame.format.sharing import View
from savegame.format.specs import ArraySpec
from savegame.state.objects import overlaps
from savegame.state.start.jax_values import Arrival


@dataclass(eq=False)
class Offer:
    """A live array that a saved one could be read into."""

    leaf: Leaf
    path: str
    fixed: bool = False  # it cannot be replaced by another
    rank: int = 0  # of the others, the lowest is taken
    late: bool = False  # it must not be written before everything is verified


@dataclass(eq=False)
class Want:
    """A saved array that the restore needs. It may be a stack, all arrays of a view, or one row of either."""

    item: str
    index: int
    spec: ArraySpec
    column: Want | None = None  # and then `row` is its place there
    row: int = 0
    view: View | None = None
    base: Want | None = None  # of a view
    offers: list[Offer] = field(default_factory=list)
    device: Any = None
    taken: Offer | None = None
    home: Leaf | None = None  # where it ends up
    read_into: Leaf | None = None  # None for a row, and for a view that has its bytes from the array it lies in
    doubted: bool = False  # `taken` is not to be written. It stays if it proves to have the saved values.
    is_read: bool = False  # `read_into` has the saved bytes already
    group: Any = None  # the same for arrays that shared memory
    value: Any = None
    arrival: Arrival | None = None  # of a JAX array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape[1:] if self.column and not self.view else self.spec.shape

    @property
    def is_direct(self) -> bool:
        return self.taken is not None and self.read_into is self.taken.leaf


def fits(live: Any, spec: ArraySpec, shape: tuple[int, ...]) -> bool:
    """Return whether the live value is an array of the saved sort and dtype, and of this shape."""
    if not is_array(live) or is_immutable(live):
        return False
    leaf = leaf_of(live)
    return (leaf.kind == "numpy", leaf.dtype, leaf.shape) == (spec.kind == "numpy", spec.dtype, shape)


def lies_alike(offer: Offer, want: Want) -> bool:
    """Return False for an array that can give way, and lies otherwise in memory. Sums round differently by that."""
    if offer.fixed or offer.rank < 0 or want.view is not None:
        return True
    return list(offer.leaf.order() or ()) == list(want.spec.order or ()) and offer.leaf.steps() == want.spec.steps


def what_was_read(want: Want) -> Leaf:
    source = want.column or want
    if want.view is not None:
        return leaf_of(source.value[want.row])
    assert source.read_into is not None
    return leaf_of(source.read_into.value[want.row]) if want.column else source.read_into


def dense_strides(want: Want) -> list[int]:
    itemsize = dtypes.item_bytes(want.spec.dtype)
    return [itemsize * math.prod(want.shape[axis + 1 :]) for axis in range(len(want.shape))]


def priority(want: Want) -> tuple[bool, int, int]:
    assert want.taken
    return not want.taken.fixed, want.taken.rank, -want.taken.leaf.nbytes


def overlapping(wants: list[Want]) -> Iterator[list[Want]]:
    by_device: dict[str, list[tuple[Want, tuple[int, int]]]] = {}
    for want in wants:
        assert want.taken
        by_device.setdefault(want.taken.leaf.device, []).append((want, want.taken.leaf.extent()))
    for found in by_device.values():
        extents = np.array([extent for _, extent in found])
        yield from ([found[index][0] for index in chain] for chain in overlaps.chains(extents[:, 0], extents[:, 1]))


def clash(want: Want, other: Want) -> bool:
    assert want.taken and other.taken
    if want.group is not None and want.group == other.group:
        return False
    return bool(np.shares_memory(want.taken.leaf.elements(), other.taken.leaf.elements()))
