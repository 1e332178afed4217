"""Carries an iterable on from the middle."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import xxhash

from savegame.arrays import is_array, is_tensor
from savegame.discovery import settings
from savegame.state.lineage import class_of, lineage


class Items:
    def __init__(self, iterable: Any) -> None:
        self._bar = iterable if "tqdm.tqdm" in lineage(class_of(iterable)) else None
        self._items = iterable if self._bar is None else iterable.iterable
        is_sized = isinstance(self._items, Sequence) or is_array(self._items)
        if not is_sized and not isinstance(self._items, itertools.count):
            raise TypeError(
                f"A loop over a {type(self._items).__name__} cannot be resumed, since its position cannot be set. "
                "Loop over a range, a sequence, itertools.count() or a tqdm of one, and fetch the data in the body."
            )
        self.total = len(self._items) if is_sized else None

    def describe(self) -> str:
        """Differs if the items do."""
        if isinstance(self._items, range | itertools.count):
            return repr(self._items)
        plain = (one.tolist() if is_array(one) else one if settings.is_constant(one) else None for one in self._items)
        digest = xxhash.xxh3_64()
        for one in plain:
            digest.update(ascii(one).encode())
        return f"{self.total} items with the hash {digest.hexdigest()}"

    def changeable(self) -> Any:
        """The items that a pass could change in place, or None. They are state, though the body does not name them."""
        if is_array(self._items):
            return self._items if self._items.ndim > 1 or is_tensor(self._items) else None
        if isinstance(self._items, range | itertools.count):
            return None
        return {str(index): one for index, one in enumerate(self._items) if not settings.is_constant(one)} or None

    def after(self, done: int) -> Iterator[Any]:
        if isinstance(self._items, range):
            rest: Iterator[Any] = iter(self._items[done:])
        else:
            rest = itertools.islice(self._items, done, None)
        if self._bar is None:
            return rest
        self._bar.iterable = rest
        self._bar.n = self._bar.initial = self._bar.last_print_n = self._bar.n + done
        return iter(cast(Iterable[Any], self._bar))
