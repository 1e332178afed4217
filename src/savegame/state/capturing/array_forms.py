"""The forms of arrays. Many of one layout are described by one of them."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from savegame.arrays import Leaf, bulk, is_immutable, is_tensor, leaf_of, numpy_arrays, torch_tensors
from savegame.arrays.bulk import Picks
from savegame.format import limits
from savegame.state.capturing.batches import (
    VALUE,
    Arrays,
    Batch,
    Flaw,
    Redirect,
    Results,
    flawed,
    parents_of,
    unstorable,
)
from savegame.state.kinds.base import Kind, Scope
from savegame.state.objects import mapped, sharded

_TORCH_LAYOUT = attrgetter("shape", "dtype", "device", "requires_grad")


def store_arrays(found: list[Any], kind: Kind, scope: Scope) -> Results:
    is_alike = type(found[0]) is not np.memmap and not is_immutable(found[0])
    if len(found) < bulk.MANY or not is_alike or (scope.group and scope.group.whole):
        yield from _each_array(found, range(len(found)), scope)
        return
    for picks in _by_layout(found):
        chosen = bulk.take(found, picks)
        sample = next(_each_array(chosen, [0], scope))
        if isinstance(sample, Batch) and sample.type == "array" and _lie_alike(chosen):
            yield Batch("array", picks, data=Arrays(sample.data.leaves, len(chosen), scope))
        else:
            yield from _each_array(found, range(len(found)) if picks is None else map(int, picks), scope)


def _by_layout(found: list[Any]) -> list[Picks]:
    if not is_tensor(found[0]):
        return numpy_arrays.group_by_layout(found)
    try:
        return [picks for _, picks in bulk.group(list(map(_TORCH_LAYOUT, found)))]
    except RuntimeError:  # a nested tensor has no shape
        return [[at] for at in range(len(found))]


def _lie_alike(found: list[Any]) -> bool:
    """Return True if arrays of one layout have the same strides, which for NumPy's is part of that."""
    if not is_tensor(found[0]):
        return True
    cls = type(found[0])
    return not any(map(attrgetter("is_sparse"), found)) and (
        all(map(cls.is_contiguous, found)) or len(set(map(cls.stride, found))) == 1
    )


def _each_array(found: list[Any], positions: Iterable[int], scope: Scope) -> Results:
    leaves, picks = [], []
    leaf_or_else = _of_tensor if is_tensor(found[0]) else _of_other
    for at in positions:
        try:
            leaf = leaf_or_else(found[at], at, scope)
        except TypeError as error:
            leaf = flawed([at], 1, unstorable(error))
        if not isinstance(leaf, Leaf):
            yield leaf
        elif len(leaf.shape) > limits.DIMENSIONS:
            yield flawed([at], 1, Flaw("", f"has more than {limits.DIMENSIONS} dimensions", is_fatal=True))
        else:
            leaves.append(leaf)
            picks.append(at)
    if leaves:
        yield Batch("array", None if len(picks) == len(found) else picks, data=Arrays(leaves, len(leaves), scope))


def _of_tensor(value: Any, at: int, scope: Scope) -> Leaf | Batch | Redirect:
    if value.is_meta or value.is_nested or value.layout is not sys.modules["torch"].strided:
        return Redirect(VALUE, [at])
    return torch_tensors.leaf_of(value)


def _of_other(value: Any, at: int, scope: Scope) -> Leaf | Batch | Redirect:
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return parents_of("objects", [at], {"shape": value.shape}, [value.ravel().tolist()])
        if scope.notes_files and not value.flags.writeable and (note := mapped.read_only(value)):
            return Batch("mapped", [at], data=[note])
    return leaf_of(value)


def store_shards(found: list[Any], kind: Kind, scope: Scope) -> Results:
    for at, tensor in enumerate(found):
        try:
            leaf, placement = sharded.shard_of(tensor)
        except TypeError as error:
            yield flawed([at], 1, Flaw("", str(error), is_fatal=True))
        else:
            yield Batch("array", [at], data=Arrays([leaf], 1, scope, placement))
