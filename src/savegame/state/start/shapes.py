"""Tells the arrays whose shape is the script's from those that training resizes.

One that has another shape after a restart, though training never resized it, belongs to another experiment.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from savegame.arrays import Rows
from savegame.format.specs import ArraySpec
from savegame.snapshot.sources import Array
from savegame.state.start.jax_values import FirstArrays
from savegame.state.start.merge import merge

_INDEX = re.compile(r"\.(?:\d+|\*|variant\d+|values)(?:~\d+)?(?=\.|$)")
Shape = tuple[int, ...]
ByPattern = dict[str, set[Shape]]


def _pattern(name: str) -> str:
    """Return a name without its indexes, which is the same for all rows of a sequence, however it is packed."""
    return _INDEX.sub("", name)


def _by_pattern(arrays: Iterable[tuple[str, Shape]]) -> ByPattern:
    found: ByPattern = {}
    for name, shape in arrays:
        if 0 not in shape:  # an empty array only holds the place of one
            found.setdefault(_pattern(name), set()).add(shape)
    return found


def _of_specs(specs: list[ArraySpec]) -> ByPattern:
    return _by_pattern((spec.name, spec.shape[bool(spec.rows) :]) for spec in specs if spec.steady)


class Shapes:
    """Of one item's arrays. Those of a capture are `steady` if they have names of the user's, until this has looked."""

    def __init__(self, arrays: list[Array]) -> None:
        self.firsts = FirstArrays(arrays)
        self._seen = self._listed(arrays)
        self._steady = _by_pattern(self._seen)
        self._verdicts: list[bool] | None = None  # for `_seen`

    @staticmethod
    def _listed(arrays: list[Array]) -> list[tuple[str, Shape]]:
        return [(one.name, one.leaf.shape[type(one.leaf) is Rows :]) for one in arrays if one.steady]

    def mark(self, arrays: list[Array]) -> None:
        """Leave `steady` set on those that have kept their shapes since the start."""
        self.firsts.mark(arrays)
        listed = self._listed(arrays)
        if listed != self._seen or self._verdicts is None:
            self._keep(_by_pattern(listed))
            self._seen, self._verdicts = listed, [_pattern(name) in self._steady for name, _ in listed]
        if not all(self._verdicts):
            for array, verdict in zip([one for one in arrays if one.steady], self._verdicts, strict=True):
                array.steady = verdict

    def _keep(self, now: ByPattern) -> None:
        self._steady = {pattern: shapes for pattern, shapes in self._steady.items() if now.get(pattern) == shapes}

    def restored(self, specs: list[ArraySpec]) -> None:
        """Take note of the shapes in a restored checkpoint.

        An array that training resized before a restart stays one that it may resize.
        """
        self._keep(_of_specs(specs))
        self._verdicts = None

    def differences(self, specs: list[ArraySpec]) -> Iterator[tuple[str, str]]:
        """Yield a path and a problem for each saved array that never changed its shape, and has another now."""
        saved_shapes = _of_specs(specs).items()  # a steady array has at the save the shape of the first start
        unlike = {key: first for key, first in saved_shapes if merge(first, first, self._steady.get(key, first))}
        by_name, named = dict(self._seen if unlike else ()), set()
        for spec in (spec for spec in specs if unlike and spec.steady):  # of a tuple, only some members may differ
            shape, key = spec.shape[bool(spec.rows) :], _pattern(spec.name)
            if key in unlike and 0 not in shape and by_name.get(spec.name, shape) != shape:
                named.add(key)
                yield spec.name, f"saved {shape}, live {by_name[spec.name]}"
        for spec in specs if unlike else ():
            if spec.steady and (key := _pattern(spec.name)) in unlike and key not in named:
                saved, live = (" and ".join(map(str, sorted(one))) for one in (unlike.pop(key), self._steady[key]))
                yield spec.name, f"saved {saved}, live {live}"
        yield from self.firsts.differences(specs)
