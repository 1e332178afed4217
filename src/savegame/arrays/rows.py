"""A list of like arrays seen as one stacked array, which is never built whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from savegame.arrays.leaf import Leaf


class Rows(Leaf):
    """The `Leaf` of a stack. `value` is the list of its rows, each of which is an array like `like`."""

    __slots__ = ("_like",)

    def __init__(self, rows: list[Any], like: Leaf) -> None:
        self.value, self.address, self.grad, self._like = rows, 0, False, like
        self.kind, self.dtype, self.device, self.itemsize = like.kind, like.dtype, like.device, like.itemsize
        self.shape, self.nbytes = (len(rows), *like.shape), len(rows) * like.nbytes

    @property
    def grain(self) -> int:
        return self._like.nbytes

    def identity(self) -> Any:
        return id(self.value)

    def order(self) -> None:
        return None

    def held(self) -> Leaf:
        return self

    def release(self) -> None:
        self.value = []
        self._like.release()

    def transfer(self, start: int, data: np.ndarray, *, store: bool) -> None:
        span = slice(start // self.grain, (start + data.size) // self.grain)
        if store:
            self.value[span] = self._like.unstack(data)
        else:
            self._like.stack(self.value[span], data)
