"""A checkpoint and a run as they are stored: what `Checkpoint` and `Run` show to users, and all that lies behind it.

savegame's own packages get these from `savegame.run.stored`. remote_run.py has the same for an object store.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from savegame.errors import CheckpointNotFoundError, SavegameError
from savegame.format import names
from savegame.format.manifest import Item, Manifest
from savegame.policy import quantities
from savegame.policy.retention import Facts
from savegame.store import catalog, keeper, marks, reader, search
from savegame.store.catalog import Entry, Listing

log = logging.getLogger("savegame")


class StoredCheckpoint:
    """One checkpoint's manifest, files and marks.

    `head` is the manifest without its items. A caller that has it spares reading the file.
    """

    _manifest: Manifest | None = None

    def __init__(self, path: Path, head: Manifest | None = None) -> None:
        if head is None and names.commit_in(path.name) is None and not os.path.lexists(path / names.MANIFEST):
            problem = f"{path} is not a savegame checkpoint: it has no {names.MANIFEST}."
            raise CheckpointNotFoundError(problem + search.runs_hint(path))
        self.path = path
        self.head = head or self.manifest
        self.folder: reader.Folder = reader.LocalFolder(path)

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:  # no cached_property: a fork during the read would inherit its lock, held
            self._manifest = self.read_manifest()
        return self._manifest

    def read_manifest(self) -> Manifest:
        return reader.read_manifest(self.path)

    def forget(self) -> None:
        """Drop the cached manifest, so that it is read afresh."""
        self._manifest = None

    @property
    def key(self) -> str:
        return marks.key_of(self.head.commit, self.head.hash)

    @property
    def items(self) -> dict[str, Item]:
        """Rank 0's items, the reserved ones included."""
        return self.manifest.items_of()

    def items_of(self, rank: int) -> dict[str, Item]:
        count = max(1, len(self.manifest.ranks))
        if (rank := quantities.count(rank, "rank", least=0)) >= count:
            raise CheckpointNotFoundError(f"Step {self.head.step} has no rank {rank}: its ranks are 0 to {count - 1}.")
        return self.manifest.items_of(rank)

    def mark(self, kind: str) -> str | None:
        """Return the text of its mark of this kind, or None if it has none."""
        try:
            return marks.Marks(self.path.parent).text(f"{self.key}.{kind}")
        except OSError as error:
            raise SavegameError(f"The marks of {self.path} cannot be read: {error}") from error

    @contextmanager
    def marking(self) -> Iterator[marks.Marks]:
        """Give the run's marks, locked so that retention cannot delete this checkpoint during the block."""
        if not self.head.commit:
            raise SavegameError(f"{self.path} was written by savegame.save(); only a run's checkpoints take marks.")
        notes = marks.Marks(self.path.parent)
        try:
            with notes.locked():
                if not self.path.is_dir():
                    raise CheckpointNotFoundError(f"{self.path} has been deleted. Save with hold=True to keep it.")
                yield notes
        except OSError as error:
            raise SavegameError(f"{self.path} cannot be marked: {error}") from error


class StoredRun:
    """One run's directory, for a reader."""

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise CheckpointNotFoundError(f"There is no run at {directory}: it is not a directory.")
        self.directory = directory
        self._cache: dict[Any, Entry] = {}
        self.reported: set[Path] = set()

    def scan_quietly(self) -> Listing:
        try:
            return catalog.scan(self.directory, self._cache)
        except OSError as error:
            raise CheckpointNotFoundError(f"The run at {self.directory} cannot be listed: {error}") from error

    def scan(self) -> Listing:
        """List the run, and warn once of each checkpoint whose manifest cannot be read."""
        listing = self.scan_quietly()
        for path in listing.unreadable.keys() - self.reported:
            self.reported.add(path)
            log.warning("%s", listing.unreadable[path])
        return listing

    def marks(self) -> dict[str, dict[str, str]]:
        return marks.Marks(self.directory).read()

    def open(self, entry: Entry) -> StoredCheckpoint:
        return StoredCheckpoint(entry.path, entry.head)

    def facts(self, listing: Listing) -> list[Facts]:
        found = self.marks()
        return [keeper.facts_of(entry, listing.run_id, found.get(entry.key, {})) for entry in listing.entries]
