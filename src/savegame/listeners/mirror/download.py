"""Fills a run directory from its mirror, where that is ahead."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from savegame.errors import MirrorError
from savegame.format import names
from savegame.listeners.mirror.upload import DAMAGED
from savegame.run import retention_of
from savegame.store import catalog, copying, durable, keeper, marks
from savegame.store.bucket import Bucket
from savegame.store.catalog import Entry, Listing
from savegame.store.draft import Draft
from savegame.store.remote import OBJECTS, Remote, RemoteFolder

log = logging.getLogger("savegame")

_GLANCE_SECONDS = 10  # that a resume which has local checkpoints waits for the store to answer
_KINDS = (marks.PIN, marks.SCORE, marks.RELEASED, marks.SUSPECT)


def catch_up(bucket: Bucket, directory: Path, alert: Callable[[str, str], None]) -> bool:
    """Whether it brought anything. With no local checkpoint, a store that does not answer is an error."""
    here, remote = catalog.scan(directory), Remote(bucket)
    try:
        there = _glance(remote) if here.entries else remote.scan()
    except MirrorError as error:
        if not here.entries:
            raise MirrorError(
                f"{str(error).rstrip('.')}. {directory} has no checkpoint, and the mirror may have one, so the run "
                "does not start afresh. Try again when the store answers, or leave the Mirror out."
            ) from None
        alert("mirror", f"{str(error).rstrip('.')}. Resuming from the local checkpoints.")
        return False
    for problem in there.unreadable.values():
        if not (here.entries or there.entries):
            raise problem
        alert("mirror", str(problem))
    newer = [entry for entry in there.entries if entry.head.commit > here.last_commit]
    if not newer or (here.entries and here.run_id != there.run_id):
        return False
    log.warning("Downloading step %d from %s.", newer[-1].head.step, bucket.url)
    download = _Download(remote, directory)
    try:
        download.bring(there, newer)
    finally:
        for draft in download.drafts.values():
            draft.discard()
    return True


def _glance(remote: Remote) -> Listing:
    answers: queue.SimpleQueue[Listing | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(remote.scan())
        except Exception as error:
            answers.put(error)

    threading.Thread(target=ask, name="savegame-mirror", daemon=True).start()
    try:
        answer = answers.get(timeout=_GLANCE_SECONDS)
    except queue.Empty:
        answer = MirrorError(f"{remote.bucket.url} has not answered within {_GLANCE_SECONDS} s")
    if isinstance(answer, Exception):
        raise answer
    return answer


class _Download:
    def __init__(self, remote: Remote, directory: Path) -> None:
        self._remote = remote
        self._directory = directory
        self._verified: dict[str, Path] = {}
        self.drafts: dict[str, Draft] = {}

    def bring(self, there: Listing, newer: list[Entry]) -> None:
        """The checkpoints that `resume()` will try, and those that retention compares new ones with."""
        noted = self._remote.marks()
        usable = next((entry for entry in newer[::-1] if self._draft(entry) and not entry.head.unhealthy), None)
        facts = [keeper.facts_of(entry, there.run_id, noted.get(entry.key, {})) for entry in there.entries]
        why = retention_of(there).reasons(facts)
        for entry in newer[::-1]:
            if entry.path.name not in self.drafts and {"best", "top score", "held"} & set(why[entry.head.commit]):
                self._draft(entry)
        entries = [entry for entry in newer[::-1] if entry.path.name in self.drafts]
        notes = marks.Marks(self._directory)
        with notes.locked():
            for entry in entries:
                for kind in noted.get(entry.key, {}).keys() & _KINDS:
                    notes.put(entry.key, kind, noted[entry.key][kind])
        durable.replace_file(self._directory / catalog.RUN_ID, str(there.run_id).encode())
        # Killed in between, the run must not resume from an older one.
        for entry in sorted(entries, key=lambda entry: entry is not usable):
            self.drafts[entry.path.name].publish(self._directory / entry.path.name)

    def _draft(self, entry: Entry) -> bool:
        """Whether it is whole. If not, it lacks its damaged files, and a resume passes over it as over any other."""
        name, bucket = entry.path.name, self._remote.bucket
        contents, data = self._remote.manifest(name)
        for _ in range(2):  # the damage may have been the download's
            draft = Draft(durable.hidden_sibling(self._directory / name, "writing"))
            earlier, self.drafts[name] = self.drafts.get(name), draft
            damaged = copying.fill(draft, RemoteFolder(bucket, name), contents, self._verified)
            if earlier:
                self.drafts[f"{name} at first"] = earlier  # its files are linked from
            if not damaged:
                break
        for hash, error in damaged.items():
            log.warning("%s", error)
            with suppress(FileNotFoundError, MirrorError):  # or a later upload of these bytes would trust it
                bucket.rename(f"{OBJECTS}/{hash}", f"{DAMAGED}/{hash}")
        draft.put_bytes(names.MANIFEST, data)
        draft.sync()
        return not damaged
