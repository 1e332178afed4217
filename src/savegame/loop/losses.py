"""Follows what a run has lost to NaN or to a skip, from one commit to the next, so that its fallbacks are kept.

A *fallback* is an earlier checkpoint that holds something which the newest has lost.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from savegame.format.manifest import Fallback, Manifest
from savegame.format.paths import matches
from savegame.loop.report import ResumeReport
from savegame.policy import fallbacks
from savegame.policy.fallbacks import Tally
from savegame.run import stored


class Losses:
    """The fallbacks of the last commit, and its counts of NaN. `counts_nan` is False where NaN is normal."""

    def __init__(self, counts_nan: bool) -> None:
        self._counts_nan = counts_nan
        self._commit = 0
        self._fallbacks: list[Fallback] = []
        self._tallies: dict[str, Tally] = {}
        self._next: dict[str, Tally] = {}

    def start_from(
        self, report: ResumeReport, is_ours: bool, newest: Manifest | None, skip: Iterable[str], ranks: int
    ) -> None:
        """Carry on from a resume that was told to `skip` some patterns. Another run's checkpoint needs no keeping."""
        restored, of_newest = stored(report.checkpoint).manifest, newest.fallbacks if newest else []
        if not is_ours:
            self._commit, self._fallbacks, self._tallies = 0, fallbacks.after_rollback([], of_newest), {}
            return
        skipped = [pattern for pattern in skip if any(matches(path, pattern) for path in report.skipped)]
        skipped += (f"rank {rank}" for rank in range(ranks, len(restored.ranks)))  # their own items are dropped
        self._commit, self._tallies = restored.commit, self._tally(restored)
        earlier = fallbacks.after_rollback(restored.fallbacks, of_newest)
        self._fallbacks = fallbacks.after_skip(earlier, restored.commit, skipped)

    def keep_end_of(self, phase: int) -> None:
        """Keep the checkpoint that was started from."""
        self._fallbacks = fallbacks.after_phase(self._fallbacks, self._commit, phase)

    def fallbacks_of(self, contents: Manifest) -> list[Fallback]:
        """Return the fallbacks of a checkpoint that is about to be committed."""
        self._next = self._tally(contents)
        return fallbacks.after_save(self._fallbacks, self._commit, self._tallies, self._next)

    def committed(self, head: Manifest) -> None:
        self._commit, self._fallbacks, self._tallies = head.commit, head.fallbacks, self._next

    def _tally(self, contents: Manifest) -> dict[str, Tally]:
        """Add up what the writer has counted in each file, over an array's parts and over the ranks."""
        found: dict[str, Tally] = {}
        every_ranks = (contents.items, *contents.ranks) if self._counts_nan else ()
        for item in (item for items in every_ranks for item in items.values()):
            counted = {number: file.counts for number, file in enumerate(item.files) if file.counts}
            for spec in item.arrays:
                nonfinite, nan, size = found.get(spec.name, (0, 0, 0))
                for piece in spec.pieces if counted else ():
                    for counts in (counted[number] for number in piece.parts or [piece.file] if number in counted):
                        more = next(iter(counts.values())) if piece.parts else counts.get(piece.key or "", (0, 0))
                        nonfinite, nan = nonfinite + more[0], nan + more[1]
                found[spec.name] = Tally(nonfinite, nan, max(size + math.prod(spec.shape), nonfinite))
        return found
