"""Finds the arrays of a capture that share memory, and links each to the first of its group."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from savegame.arrays import Leaf
from savegame.arrays.leaf import reach
from savegame.snapshot.sources import Encoded
from savegame.state.visits import Visits, split

Member = tuple[int, int, Leaf]  # its number, the address of its first element, and an array of its layout
_DEVICE_BITS = 56  # addresses are smaller, so that those of different devices can be sorted as one


def link(encoded: Mapping[str, Encoded], visits: Visits, own: Collection[str]) -> None:
    """Fill in the items' `links`. Rank 0 writes a shared item for all, so that is never linked to one of `own`."""
    names = list(encoded)
    for group in _groups(visits):
        (leader, origin, like), *others = sorted(group, key=lambda one: (names[split(one[0])[0]] in own, one[0]))
        (home, first), strides = split(leader), list(like.layout()[1])
        for number, address, leaf in others:
            position, local = split(number)
            item = None if position == home else names[home]
            encoded[names[position]].links.append(
                [local, item, first, address - origin, list(leaf.layout()[1]), strides]
            )


def _groups(visits: Visits) -> Iterator[list[Member]]:
    """The arrays whose ranges of addresses are chained to each other's."""
    singles = [(leaf, number) for leaf, number in visits.arrays if leaf.nbytes]
    devices = {"cpu": 0}

    def base(leaf: Leaf) -> int:
        return devices.setdefault(leaf.device, len(devices)) << _DEVICE_BITS

    first = np.array([leaf.address for leaf, _ in singles], np.int64)
    extents = np.stack([first, first + np.array([leaf.nbytes for leaf, _ in singles], np.int64)], 1)
    for index in np.flatnonzero(first == 0).tolist():  # on a device, or not in one piece
        extents[index] = [end + base(singles[index][0]) for end in singles[index][0].extent()]
    reaches = [
        np.add(reach(one.like.shape, one.like.layout()[1], one.like.itemsize), base(one.like)) for one in visits.spans
    ]

    def ends(side: int, *, ordered: bool) -> list[np.ndarray]:
        found = [
            (span.ordered if ordered else span.addresses) + its[side]
            for span, its in zip(visits.spans, reaches, strict=True)
        ]
        return [np.sort(extents[:, side]) if ordered else extents[:, side], *found]

    # Mostly nothing overlaps, and merging what is sorted already shows that sooner.
    low, high = (np.sort(np.concatenate(ends(side, ordered=True)), kind="stable") for side in (0, 1))
    if (low[1:] >= high[:-1]).all():
        return
    lows, highs = ends(0, ordered=False), ends(1, ordered=False)
    starts = np.cumsum([0, *map(len, lows)])

    def member(index: int) -> Member:
        if index < len(singles):
            leaf, number = singles[index]
            return number, leaf.layout()[0], leaf
        source = int(np.searchsorted(starts, index, "right")) - 1
        span, row = visits.spans[source - 1], index - int(starts[source])
        return span.number + row, int(span.addresses[row]), span.like

    for chain in chains(np.concatenate(lows), np.concatenate(highs)):
        yield list(map(member, chain))


def chains(lows: np.ndarray, highs: np.ndarray) -> Iterator[list[int]]:
    """The indexes of ranges that overlap, directly or through others."""
    apart = np.sort(lows)[1:] >= np.sort(highs)[:-1]
    order, edges = np.argsort(lows), np.r_[0, np.flatnonzero(apart) + 1, len(lows)]
    for index in np.flatnonzero(np.diff(edges) > 1).tolist():
        yield order[edges[index] : edges[index + 1]].tolist()
