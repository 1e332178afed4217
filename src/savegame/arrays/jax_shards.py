"""Which parts of a JAX array this process holds, when `jax.distributed` has joined several.

An array *spans* processes if some of its devices belong to another one. It is *split* if, beyond that, some process
lacks a part of it. Every process works this out from the sharding, without asking the others.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

Box = tuple[tuple[int, int], ...]  # the start and stop along each axis


class HeldBox(NamedTuple):
    """A box of an array that lies on devices of this process."""

    box: Box
    devices: list[Any]  # those of this process
    writes: bool  # this process is the first of those that hold it
    unique: bool  # no other process holds it


class Division(NamedTuple):
    """How an array is divided, as this process sees it."""

    held: list[HeldBox]
    is_split: bool


@lru_cache(maxsize=4096)
def division_of(sharding: Any, shape: tuple[int, ...]) -> Division:
    """Return how a sharding divides an array of this shape among the processes."""
    devices: dict[Box, list[Any]] = defaultdict(list)
    for device, index in sharding.devices_indices_map(shape).items():
        devices[tuple(one.indices(size)[:2] for one, size in zip(index, shape, strict=True))].append(device)
    holders = {box: {device.process_index for device in its} for box, its in devices.items()}
    own = sys.modules["jax"].process_index()
    held = [
        HeldBox(box, [one for one in devices[box] if one.process_index == own], own == min(its), len(its) == 1)
        for box, its in sorted(holders.items())
        if own in its
    ]
    processes = set().union(*holders.values())
    return Division(held, is_split=0 not in shape and any(its != processes for its in holders.values()))


def spans_processes(array: Any) -> bool:
    return not array.sharding.is_fully_addressable


def is_split(array: Any) -> bool:
    return spans_processes(array) and division_of(array.sharding, array.shape).is_split


def held_shards(array: Any) -> list[tuple[HeldBox, Any]]:
    """Return each box that this process holds, with its elements as an array on one device."""
    held = division_of(array.sharding, array.shape).held
    if len(held) == 1:
        return [(held[0], array.addressable_data(0))]
    on_device = {shard.device: shard.data for shard in array.addressable_shards}
    return [(one, on_device[one.devices[0]]) for one in held]


def overlap(box: Box, other: Box) -> Box | None:
    found = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, other, strict=True))
    return found if all(low < high for low, high in found) else None


def within(box: Box, outer: Box) -> tuple[Any, ...]:
    """Return the index of `box` in an array that holds the elements of `outer`."""
    return (*(slice(low - first, high - first) for (low, high), (first, _) in zip(box, outer, strict=True)), ...)


def box_at(offset: Any, shape: tuple[int, ...]) -> Box:
    """Return the box of this shape at `offset`, or at the origin if that is None."""
    return tuple((start, start + size) for start, size in zip(offset or [0] * len(shape), shape, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(high - low for low, high in box)
