"""Carries the failure of a background save to the call that is to raise it."""

from __future__ import annotations

from savegame.errors import SaveFailedError
from savegame.loop.coordinator import Coordinator
from savegame.loop.peers import DirectoryLostError, RanksDisagreeError


class Failures:
    """The failure that has yet to be raised, if there is one."""

    def __init__(self, coordinator: Coordinator, raises: bool) -> None:
        self.raises = raises
        self._coordinator = coordinator
        self._pending: SaveFailedError | None = None

    def note(self, error: SaveFailedError) -> None:
        """Keep a failure for a later call to raise, unless failures only warn. Any thread may call this."""
        if self.raises or isinstance(error, RanksDisagreeError):
            self._pending = error
            self._coordinator.announce_failure()

    def take(self) -> SaveFailedError | None:
        """Return the pending failure, if there is one, and forget it."""
        if (error := self._pending) is not None:
            self._pending = None
            self._coordinator.failure_taken()
        return error

    def raise_pending(self) -> None:
        if error := self.take():
            raise error

    def raise_unless_mendable(self) -> bool:
        """Raise the pending failure. If it is one that another save mends, drop it and return True."""
        if isinstance(self._pending, DirectoryLostError):
            self.take()
            return True
        self.raise_pending()
        return False
