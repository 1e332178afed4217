"""Decides whether a score calls for a save. Other processes may change checkpoints' scores, or delete them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from savegame.errors import RunLockedError
from savegame.store.keeper import Keeper

# A loop may pass a score at every step, and a look at the disk may be slow. So looks draw on a budget.
_SHARE = 0.01  # of wall time
_RESERVE_SECONDS = 1.0


class ScoreTrigger:
    """The trigger that fires for a score among the best."""

    def __init__(self, wait_for_save: Callable[[], None]) -> None:
        self._wait_for_save = wait_for_save
        self._credit_seconds = _RESERVE_SECONDS
        self._credited_at = monotonic()

    def fires(self, score: float, keeper: Keeper) -> bool:
        """Return True if a checkpoint with this score would be kept for it."""
        if not keeper.retention.enters_best(score, keeper.best()) and not self._best_has_changed(keeper):
            return False
        self._wait_for_save()  # the save in flight may have a better one
        with suppress(OSError, RunLockedError):  # retention meets the same error, and reports it
            keeper.refresh()
        return keeper.retention.enters_best(score, keeper.best())

    def _best_has_changed(self, keeper: Keeper) -> bool:
        """Look at the disk if the budget allows. Return True if one of the best has another score, or is gone."""
        now = monotonic()
        self._credit_seconds = min(_RESERVE_SECONDS, self._credit_seconds + (now - self._credited_at) * _SHARE)
        self._credited_at = now
        if self._credit_seconds <= 0:
            return False
        try:
            return keeper.best_has_changed()
        except OSError:
            return False
        finally:
            self._credit_seconds -= monotonic() - now
