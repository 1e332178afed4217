"""Brings a store up to date with a run.

Files and manifests go up under new names, and then one conditional write of the index makes them count. A writer that
is killed before it, or that has lost the store to another, has changed nothing. See `sweep` for deletions.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, MirrorError
from savegame.format import manifest, names
from savegame.format.specs import FileSpec
from savegame.listeners.mirror import sweep
from savegame.listeners.mirror.local_marks import LocalMarks
from savegame.listeners.mirror.ownership import NotOursError, Ownership
from savegame.run import checkpoint_of, retention_of
from savegame.store import catalog, copying, keeper, parallel, reader, remote_index
from savegame.store.catalog import Entry, Listing
from savegame.store.remote import DAMAGED, MANIFESTS, OBJECTS, Remote, RemoteContents, RemoteManifest, hashes_of
from savegame.store.remote_index import Index, Marks
from savegame.store.stored import StoredCheckpoint


class Uploader:
    """The steps that bring a store up to date. `here` is what the run holds, and `there` what the store holds."""

    def __init__(self, directory: Path, remote: Remote, owner: Ownership, alert: Callable[[str, str], None]) -> None:
        self.marks = LocalMarks(directory)
        self.stopped = threading.Event()
        self._directory = directory
        self._remote = remote
        self._bucket = remote.bucket
        self._owner = owner
        self._alert = alert
        self._scanned: dict[tuple[str, int, int], Entry] = {}
        self._damaged: set[str] = set()  # keys of local checkpoints that cannot be uploaded
        self._newest_first = True
        self._sweep_due = False
        self._refused_number = 0

    def step(self, *, hurry: bool = False) -> bool:
        """Make one change to the index, and return True if the store has caught up. `hurry` puts the newest first."""
        there, here = self._remote.scan(), self._scan_local()
        if not here.entries:
            return True
        self._check_ownership(here, there)
        noted = self._merged_marks(here, there)
        wanted = self._wanted(here, there, noted)
        if not wanted and self._is_current(here, there, noted):
            return True
        if not self._owner.holds(there.index):
            self._check_running()
            self._expect_progress(self._owner.take(self._remote, there.index), there.index)
            return False
        stored = there.stored
        if wanted:
            # In turn, or with a slow store new commits would keep the best and the pinned ones from ever going up.
            entry = wanted[0] if hurry or self._newest_first or len(wanted) == 1 else wanted[1]
            if (new := self._upload(entry, there)) is None:
                return False
            self._newest_first = entry is not here.entries[-1] or len(wanted) == 1
            stored = [saved for saved in stored if saved.entry.head.commit != entry.head.commit] + [new]
        return self._publish(there, self._kept(here, stored, noted), noted) and len(wanted) <= 1

    def _scan_local(self) -> Listing:
        try:
            return catalog.scan(self._directory, self._scanned)
        except FileNotFoundError:  # it was deleted, and the next save makes it again
            return Listing()

    def _check_ownership(self, here: Listing, there: RemoteContents) -> None:
        """Raise NotOursError if the store has another writer, another run or newer commits."""
        url = self._bucket.url
        if self._owner.has_lost(there.index):
            raise NotOursError(
                f"Another process has taken over {url}, so this one has stopped mirroring and saves only to "
                f"{self._directory}. Stop one of the two, or give each a prefix of its own."
            )
        if any(entry.head.run_id != here.run_id for entry in there.listing.entries):
            raise NotOursError(f"{url} holds another run, and is left as it is. Give each run a prefix of its own.")
        if there.listing.last_commit > here.last_commit:
            raise NotOursError(f"{url} has newer commits than {self._directory}, and is left as it is until then.")

    def _merged_marks(self, here: Listing, there: RemoteContents) -> Marks:
        """Return the marks of local and remote checkpoints alike. The run's own count, for those that it has or had."""
        return {**there.index.marks, **{entry.key: {} for entry in here.entries}, **self.marks.current()}

    def _reasons(self, here: Listing, entries: list[Entry], noted: Marks) -> dict[int, list[str]]:
        """Return why each entry is kept, by the run's own rules but without its disk budget."""
        entries = sorted(entries, key=lambda entry: entry.head.commit)
        facts = [keeper.facts_of(entry, here.run_id, noted.get(entry.key, {})) for entry in entries]
        local = {entry.head.commit for entry in here.entries}  # one that still waits for a score is among these
        facts = [known if known.commit in local else replace(known, held=False) for known in facts]
        return retention_of(here).reasons(facts)

    def _wanted(self, here: Listing, there: RemoteContents, noted: Marks) -> list[Entry]:
        """Return what the store lacks, newest first: the newest, and those kept for good or for their score."""
        by_commit = {entry.head.commit: entry for entry in (*here.entries, *there.listing.entries)}
        by_commit[here.entries[-1].head.commit] = here.entries[-1]  # only this displaces another machine's commit
        why = self._reasons(here, list(by_commit.values()), noted)
        have = {entry.key for entry in there.listing.entries} | self._damaged
        lacking = [entry for entry in here.entries if by_commit[entry.head.commit] is entry and entry.key not in have]
        ours = [entry for entry in lacking[::-1] if entry.head.run_id == here.run_id]
        return [entry for entry in ours if set(why[entry.head.commit]) - {"recent", "foreign"}]

    def _kept(self, here: Listing, stored: list[RemoteManifest], noted: Marks) -> list[RemoteManifest]:
        why = self._reasons(here, [saved.entry for saved in stored], noted)
        return [saved for saved in stored if why[saved.entry.head.commit]]

    def _next_index(self, there: RemoteContents, stored: list[RemoteManifest], noted: Marks) -> Index:
        number, stored = there.index.number + 1, sorted(stored, key=lambda saved: saved.entry.head.commit)
        marks = {saved.entry.key: noted[saved.entry.key] for saved in stored if noted.get(saved.entry.key)}
        return Index(number, number, self._owner.token, [saved.name for saved in stored], marks)

    def _is_current(self, here: Listing, there: RemoteContents, noted: Marks) -> bool:
        """Return True if the index lists the manifests and the marks that it should."""
        due = self._next_index(there, self._kept(here, there.stored, noted), noted)
        return set(due.manifests) == set(there.index.manifests) and due.marks == there.index.marks

    def _publish(self, there: RemoteContents, stored: list[RemoteManifest], noted: Marks) -> bool:
        """Write the next index, with these manifests. Return False if another writer was first."""
        self._check_running()
        for name in there.unreadable:
            self._remote.set_aside(MANIFESTS, name)
        self._owner.note_change()
        self._sweep_due = True
        written = self._remote.write_index(self._next_index(there, stored, noted))
        self._expect_progress(written, there.index)
        for error in there.unreadable.values() if written else ():
            self._alert("mirror", f"{error} It was moved to {DAMAGED}/.")
        return written

    def _expect_progress(self, written: bool, base: Index) -> None:
        """Raise if the same index has been refused twice in a row.

        That cannot be a race: a write fails only because another succeeded.
        """
        if not written and self._refused_number == base.number + 1:
            raise MirrorError(f"{self._bucket.url} does not list what was just written to it")
        self._refused_number = 0 if written else base.number + 1

    def _upload(self, entry: Entry, there: RemoteContents) -> RemoteManifest | None:
        """Upload a checkpoint's files and manifest. Return None if it is damaged, or retention was quicker."""
        folder, generation = reader.LocalFolder(entry.path), there.index.generation

        def chunks(item: str, file: FileSpec) -> Iterator[bytes]:
            for chunk in copying.chunks(folder, file, item):
                self._check_running()
                yield chunk

        def send(pair: tuple[str, FileSpec]) -> None:
            name = remote_index.object_name(pair[1].hash, generation)
            self._bucket.put(f"{OBJECTS}/{name}", chunks(*pair), pair[1].size)

        try:
            with checkpoint_of(StoredCheckpoint(entry.path, entry.head)).lease():
                data = reader.manifest_bytes(entry.path)
                files = {file.hash: (item, file) for item, file in manifest.loads(data, str(folder)).files()}
                sizes = self._reusable(there)
                missing = [pair for hash, pair in files.items() if sizes.get(hash) != pair[1].size]
                parallel.run(send, missing, parallel.IO_THREADS)
        except CheckpointNotFoundError:
            if entry.path.exists():
                raise
            return None
        except CorruptCheckpointError as error:
            self._damaged.add(entry.key)
            self._alert("mirror", f"{error} That checkpoint is not mirrored.")
            return None
        self._check_running()
        folder_name = names.folder_name(entry.head.step, entry.head.commit)  # the user may have renamed it
        name = remote_index.manifest_name(folder_name, entry.head.hash, generation)
        self._bucket.put(f"{MANIFESTS}/{name}", [data], len(data))
        return RemoteManifest(name, Entry(Path(folder_name), entry.head), frozenset(files), None)

    def _reusable(self, there: RemoteContents) -> dict[str, int]:
        """Return the sizes of the files that no sweep, however late, deletes: those in use or of this generation."""
        in_use, damaged = hashes_of(there.stored), self._bucket.list(DAMAGED)
        return {
            hash: copy.size
            for hash, copy in self._remote.objects().items()
            if (hash in in_use or copy.generation >= there.index.generation) and copy.name not in damaged
        }

    def sweep(self) -> None:
        """Delete what the last changes have dropped. If that fails, it is tried again after the next change."""
        if self._sweep_due:
            self._sweep_due = False
            there = self._remote.scan()
            if self._owner.holds(there.index):
                sweep.sweep(self._bucket, there, self._check_running)

    def _check_running(self) -> None:
        """Raise once the Checkpointer has closed, so that no more requests start."""
        if self.stopped.is_set():
            raise MirrorError("stopped")
