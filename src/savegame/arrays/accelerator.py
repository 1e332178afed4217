"""What a snapshot asks of a device with memory of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from savegame.arrays.leaf import Leaf

BLOCK_BYTES = 4096  # each has a fingerprint


class Accelerator(Protocol):
    """Only `read` and `scratch` may be called from a thread other than the training thread."""

    name: str

    def works(self) -> bool:
        """Whether snapshots and fingerprints on the device have passed their self-test, which the first call runs."""

    def scratch(self) -> AbstractContextManager[np.ndarray]:
        """A page-locked host buffer on loan."""

    def pin(self, memory: np.ndarray) -> Callable[[], object]:
        """Page-lock host memory, and return what undoes it. Where that is refused, copies are only slower."""

    def spare_bytes(self) -> int:
        """Free memory that training has not needed so far."""

    def is_short_of_memory(self) -> bool:
        """Like asking whether `spare_bytes` is nearly nothing, but quick enough for every save."""

    def allocate(self, nbytes: int) -> Any:
        """Device memory, or None if there is none."""

    def twin(self, memory: Any, offset: int, like: Leaf, shape: Sequence[int]) -> Any:
        """A contiguous array in `memory`, of the dtype of `like`."""

    def pieces(self, leaf: Leaf, start: int, stop: int) -> list[Any]:
        """Views that make up these bytes of an array, in order."""

    def copy(self, twins: list[Any], sources: list[Any]) -> None:
        """Queue all these copies at once."""

    def read(self, memory: Any, offset: int, out: np.ndarray) -> None:
        """Copy bytes of `memory` to the host, without disturbing the training thread."""

    def fingerprint(self, leaves: Sequence[Leaf]) -> Any:
        """A value for each block of these arrays' memory, kept on the device. None if they cannot be had.

        For a single array that is contiguous, block `i` is its bytes from `i * BLOCK_BYTES` on.
        """

    def is_contiguous(self, leaf: Leaf) -> bool: ...

    def changed_blocks(self, before: Any, after: Any) -> np.ndarray:
        """The runs of blocks whose fingerprints differ, as rows of [start, stop)."""
