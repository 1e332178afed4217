"""Brings a store up to date with a run.

Objects go up before the manifest that needs them, and are deleted after it. So whenever this is killed, every
manifest in the store is whole. Each step lists the store anew, and relies on nothing that an earlier one did.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from savegame.errors import CorruptCheckpointError, MirrorError
from savegame.format import manifest
from savegame.format.manifest import File
from savegame.run import Run, open_entry, retention_of, stored
from savegame.store import copying, keeper, marks, parallel, reader
from savegame.store.catalog import Entry, Listing
from savegame.store.remote import MARKS, OBJECTS, Remote, manifest_key

DAMAGED = "damaged"  # where what was found damaged is set aside
_HASH = re.compile(r"[0-9a-f]{32}")
Marks = dict[str, dict[str, str]]


class Uploader:
    def __init__(self, run: Run, remote: Remote, alert: Callable[[str, str], None], stopped: threading.Event) -> None:
        self._run = run
        self._remote = remote
        self._bucket = remote.bucket
        self._alert = alert
        self._stopped = stopped
        self._damaged: set[str] = set()  # keys of local checkpoints that cannot be uploaded
        self._sent_marks: Marks | None = None
        self._seen: set[str] = set()  # keys of checkpoints that were local at the last step

    def marks_changed(self) -> bool:
        return self._local_marks() != self._sent_marks

    def _local_marks(self) -> Marks:
        found = {
            key: {kind: text for kind, text in its.items() if kind != marks.BUSY}
            for key, its in marks.Marks(self._run.directory).read().items()
        }
        return {key: its for key, its in found.items() if its}

    def step(self) -> bool:
        """Upload the newest checkpoint and one older that is kept for good or for its score. True if that was all."""
        there, here = self._scan(), stored(self._run).scan()
        if not here.entries:
            return True
        self._check_ownership(here, there)
        noted = self._send_marks(here)
        have = {entry.key for entry in there.entries} | self._damaged
        why = self._reasons(here, {entry.head.commit: entry for entry in (*there.entries, *here.entries)}, noted)
        wanted = [e for e in here.entries[::-1] if e.key not in have and set(why[e.head.commit]) - {"recent"}]
        for entry in wanted[:2]:
            self._upload(entry)
        if len(wanted) <= 2:
            self._prune(here, noted)
        return len(wanted) <= 2

    def _scan(self) -> Listing:
        listing = self._remote.scan()
        if not listing.unreadable:
            return listing
        listing = self._remote.scan()  # it may have been the download
        for path, error in listing.unreadable.items():
            self._bucket.rename(manifest_key(path.name), f"{DAMAGED}/{path.name}.json")
            self._alert("mirror", f"{error} It was moved to {DAMAGED}/.")
        return listing

    def _check_ownership(self, here: Listing, there: Listing) -> None:
        url = self._bucket.url
        if any(one.entry.head.run_id != here.run_id for one in self._remote.stored.values()):
            raise MirrorError(f"{url} holds another run, and is left as it is. Give each run a prefix of its own")
        if there.last_commit > here.last_commit:
            raise MirrorError(f"{url} has newer commits than {self._run.directory}, and is left as it is until then")

    def _reasons(self, here: Listing, entries: dict[int, Entry], noted: Marks) -> dict[int, list[str]]:
        """The run's own rules, but for its disk budget."""
        facts = [keeper.facts_of(entry, here.run_id, noted.get(entry.key, {})) for _, entry in sorted(entries.items())]
        local = {entry.head.commit for entry in here.entries}  # one that still waits for a score is among these
        return retention_of(here).reasons([one if one.commit in local else replace(one, held=False) for one in facts])

    def _send_marks(self, here: Listing) -> Marks:
        """Returns the marks of local and remote checkpoints alike."""
        local, remote = self._local_marks(), self._remote.marks()
        keys = {entry.key for entry in here.entries}
        for key in keys | (self._seen & remote.keys()):  # a pin may have ended just before its checkpoint did
            wanted, stored = local.get(key, {}), remote.get(key, {})
            for kind, text in wanted.items() - stored.items():
                self._bucket.put(f"{MARKS}/{key}.{kind}", [text.encode()], len(text))
            self._bucket.delete([f"{MARKS}/{key}.{kind}" for kind in stored.keys() - wanted.keys()])
            remote[key] = wanted
        self._sent_marks, self._seen = local, keys
        return remote

    def _upload(self, entry: Entry) -> None:
        folder = reader.LocalFolder(entry.path)

        def chunks(item: str, file: File) -> Iterator[bytes]:
            for chunk in copying.chunks(folder, file, item):
                self._check_running()
                yield chunk

        def send(pair: tuple[str, File]) -> None:
            self._bucket.put(f"{OBJECTS}/{pair[1].hash}", chunks(*pair), pair[1].size)

        try:
            with open_entry(self._run, entry).lease():
                data = reader.manifest_bytes(entry.path)
                files = {file.hash: (item, file) for item, file in manifest.loads(data, str(folder)).files()}
                sizes = {name: size for name, (size, _) in self._bucket.list(OBJECTS).items()}
                missing = [pair for name, pair in files.items() if sizes.get(name) != pair[1].size]
                parallel.run(send, missing, parallel.IO_THREADS)
        except CorruptCheckpointError as error:
            self._damaged.add(entry.key)
            self._alert("mirror", f"{error} That checkpoint is not mirrored.")
            return
        self._check_running()
        self._bucket.put(manifest_key(entry.path.name), [data], len(data))

    def _prune(self, here: Listing, noted: Marks) -> None:
        there = self._remote.scan()
        self._check_ownership(here, there)
        if there.unreadable:  # what it needs is unknown
            return
        why = self._reasons(here, {entry.head.commit: entry for entry in there.entries}, noted)
        kept = {entry.path.name: entry.key for entry in there.entries if why[entry.head.commit]}
        self._check_running()
        self._bucket.delete([manifest_key(name) for name in self._remote.stored.keys() - kept.keys()])
        needed = frozenset[str]().union(*(self._remote.stored[name].hashes for name in kept))
        unused = [name for name in self._bucket.list(OBJECTS) if name not in needed and _HASH.fullmatch(name)]
        gone = noted.keys() - kept.values() - {entry.key for entry in here.entries}
        self._check_running()
        self._bucket.delete([f"{OBJECTS}/{name}" for name in unused])
        self._bucket.delete([f"{MARKS}/{key}.{kind}" for key in gone for kind in noted[key]])

    def _check_running(self) -> None:
        """Once its Checkpointer has closed, another may own the store."""
        if self._stopped.is_set():
            raise MirrorError("stopped")
