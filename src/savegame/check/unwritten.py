"""Finds the rows of a buffer that no run has written yet. They hold whatever was in that memory, in each run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from savegame.arrays import Leaf, is_array, leaf_of
from savegame.check import elements
from savegame.errors import CheckpointNotFoundError
from savegame.run import Checkpoint

_FEWEST_ROWS = 16  # a shorter axis is no buffer's


def written_part(path: str, shape: Sequence[int], runs: Sequence[Sequence[Checkpoint]], step: int) -> list[int]:
    """Return how far along each axis these runs had filled an array at a step: all of it, unless it is a buffer.

    A buffer is filled from the front, along its first axis or, as `[envs, time, ...]`, its second.
    """
    if all(size < _FEWEST_ROWS for size in shape[:2]):
        return list(shape)
    before = _changes(path, shape, [[saved for saved in run if saved.step <= step] for run in runs])
    if before:
        ends = [max(along) + 1 for along in before]
    else:  # it has only just been made, so what counts is where the writing goes on
        after = _changes(path, shape, [[saved for saved in run if saved.step >= step] for run in runs])
        ends = [min(along) for along in after]
    for axis, end in enumerate(ends):
        if 0 < end < shape[axis] and shape[axis] >= _FEWEST_ROWS:
            return [*shape[:axis], end, *shape[axis + 1 :]]
    return list(shape)


def _changes(path: str, shape: Sequence[int], runs: Iterable[Sequence[Checkpoint]]) -> list[list[int]]:
    """Return, for each of the first two axes, indexes that include the lowest and the highest that a run changed."""
    found: dict[int, list[int]] = {}
    for checkpoints in runs:
        first, last = _first_with(path, shape, checkpoints), _first_with(path, shape, reversed(checkpoints))
        if not (first and last and elements.are_alike(first, last)):
            continue
        for index in elements.unequal(first, last):
            for axis, along in enumerate(index[:2]):
                found.setdefault(axis, []).extend((int(along.min()), int(along.max())))
    return list(found.values())


def _first_with(path: str, shape: Sequence[int], checkpoints: Iterable[Checkpoint]) -> Leaf | None:
    """Return the array at `path` from the first checkpoint that has it in this shape."""
    for checkpoint in checkpoints:
        try:
            value = checkpoint.load(path)
        except CheckpointNotFoundError:  # it is made on first use
            continue
        if is_array(value) and (leaf := leaf_of(value)).shape == tuple(shape):
            return leaf
    return None
