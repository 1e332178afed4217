"""Which of several processes may write to a mirror: the one that started last.

A requeued job often overlaps with the one that it replaces, and it is the old one that is about to die.
"""

from __future__ import annotations

import uuid
from dataclasses import replace

from savegame.errors import MirrorError
from savegame.store.remote import Remote
from savegame.store.remote_index import Index


class NotOursError(MirrorError):
    """The store works, but this process must leave it alone. Waiting does not help."""


class Ownership:
    """One Checkpointer's right to write. The index names the token of whoever has it."""

    def __init__(self) -> None:
        self.token = uuid.uuid4().hex
        self.has_owned = False
        self._taken_from: Index | None = None

    def holds(self, index: Index) -> bool:
        """Return True if the index names this writer, and remember that it did."""
        self.has_owned = self.has_owned or index.writer == self.token
        return index.writer == self.token

    def has_lost(self, index: Index) -> bool:
        """Return True if another writer has taken the store from this one.

        Each takes it only once, or two writers would take it from each other for ever.
        """
        return not self.holds(index) and self.has_owned and index.writer is not None

    def take(self, remote: Remote, index: Index) -> bool:
        """Write a new index that names this writer. Return False if the index has changed since it was read."""
        self._taken_from = index
        taken = replace(index, number=index.number + 1, writer=self.token)
        return remote.write_index(taken) and self.holds(taken)

    def note_change(self) -> None:
        """Record that this writer has changed the store, and so does not give it back."""
        self._taken_from = None

    def give_back(self, remote: Remote) -> None:
        """Let the earlier writer go on, if this process resumed and changed nothing, as an evaluation does."""
        if self._taken_from is not None and self._taken_from.writer is not None:
            index = remote.index()
            if self.holds(index):
                remote.write_index(replace(index, number=index.number + 1, writer=self._taken_from.writer))
