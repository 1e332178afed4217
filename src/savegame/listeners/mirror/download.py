"""Fills a run directory from its mirror, where that is ahead.

`here` is always what the directory holds, and `there` what the store holds.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from contextlib import suppress
from pathlib import Path

from savegame.errors import CheckpointNotFoundError, MirrorError
from savegame.format import names
from savegame.listeners.mirror.incoming import Incoming
from savegame.listeners.mirror.ownership import Ownership
from savegame.policy import fallbacks
from savegame.run import retention_of
from savegame.store import catalog, durable, keeper, marks
from savegame.store.bucket import Bucket
from savegame.store.catalog import Listing
from savegame.store.draft import Draft
from savegame.store.remote import Remote, RemoteContents, RemoteManifest

_GLANCE_SECONDS = 10  # that a resume which has local checkpoints waits for the store, and the least patience of any
_WANTED = {"best", "top score", "held", fallbacks.REASONS["phase"]}  # of the reasons to keep a checkpoint
_KINDS = (marks.PIN, marks.SCORE, marks.RELEASED, marks.SUSPECT)
_TRIES = 20  # to get in between the commits of a writer that is still at work


def catch_up(
    bucket: Bucket, directory: Path, owner: Ownership, alert: Callable[[str, str], None], timeout: float
) -> bool:
    """Take the store over, and download what it has that is newer. Return True if there was any.

    With no local checkpoint, a store that does not answer is an error.
    """
    here, remote = catalog.scan(directory), Remote(bucket.with_patience(max(timeout, _GLANCE_SECONDS)))
    owned_before = owner.has_owned  # then this is a rollback, which must not bring in the other writer's commits
    try:
        there = _glance(bucket, here, owner) if here.entries else _look(remote, here, owner, lambda found: True)
    except MirrorError as error:
        if not here.entries:
            raise MirrorError(
                f"{str(error).rstrip('.')}. {directory} has no checkpoint, and the mirror may have one, so the run "
                "does not start afresh. Try again when the store answers, or leave the Mirror out."
            ) from None
        alert("mirror", f"{str(error).rstrip('.')}. Resuming from the local checkpoints.")
        return False
    for problem in there.unreadable.values():
        if not (here.entries or there.stored):
            raise problem
        alert("mirror", str(problem))
    incoming = Incoming(remote, directory)
    try:
        for _ in range(_TRIES):
            if not _is_ahead(there, here) or (owned_before and owner.has_lost(there.index)):
                incoming.clear()
                return False
            with suppress(CheckpointNotFoundError):  # the store has another writer after all
                _Download(remote, directory, incoming).bring(there, here)
                incoming.clear()
                return True
            there = remote.scan()
        raise MirrorError(f"{bucket.url} has a writer that deletes its checkpoints before they can be downloaded")
    except MirrorError as error:
        raise MirrorError(
            f"{str(error).rstrip('.')}. What has been downloaded stays in {directory}, and the next resume() goes on "
            "from there."
        ) from None


def _is_same_run(there: RemoteContents, here: Listing) -> bool:
    return not (here.entries and there.stored) or here.run_id == there.listing.run_id


def _is_ahead(there: RemoteContents, here: Listing) -> bool:
    return _is_same_run(there, here) and there.listing.last_commit > here.last_commit


def _look(
    remote: Remote, here: Listing, owner: Ownership, is_awaited: Callable[[RemoteContents], bool]
) -> RemoteContents:
    """Return what the store holds, having taken it over if `is_awaited` says that the caller still waits.

    Taking it first keeps an earlier writer from changing its contents during the download.
    """
    for _ in range(_TRIES):
        there = remote.scan()
        if not is_awaited(there) or owner.holds(there.index) or owner.has_owned or not _is_same_run(there, here):
            break
        try:
            if owner.take(remote, there.index):
                break
        except MirrorError:  # the right to read is enough for a resume; the first upload reports this
            break
    return there


def _glance(bucket: Bucket, here: Listing, owner: Ownership) -> RemoteContents:
    """Do `_look` on a thread, and give up on it after a few seconds."""
    answer: Future[RemoteContents] = Future()
    seen: list[RemoteContents] = []
    given_up = threading.Event()

    def is_awaited(found: RemoteContents) -> bool:
        seen.append(found)
        return not given_up.is_set()

    def look() -> None:
        try:
            answer.set_result(_look(Remote(bucket.with_patience(_GLANCE_SECONDS / 2)), here, owner, is_awaited))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=look, name="savegame-mirror", daemon=True).start()
    try:
        return answer.result(_GLANCE_SECONDS)
    except TimeoutError:
        if seen:  # only the write is slow
            return seen[-1]
        raise MirrorError(f"{bucket.url} has not answered within {_GLANCE_SECONDS} s") from None
    finally:
        given_up.set()


class _Download:
    """One attempt to bring the store's newer checkpoints into the directory."""

    def __init__(self, remote: Remote, directory: Path, incoming: Incoming) -> None:
        self._remote = remote
        self._directory = directory
        self._incoming = incoming
        self._manifests: dict[str, bytes] = {}  # of the checkpoints that have arrived, by name in the store

    def bring(self, there: RemoteContents, here: Listing) -> None:
        """Download the checkpoints that `resume()` will try, and those that retention compares new ones with."""
        newer = [saved for saved in there.stored[::-1] if saved.entry.head.commit > here.last_commit]
        usable = next((saved for saved in newer if self._fetch(saved) and not saved.entry.head.unhealthy), None)
        noted, listing = there.index.marks, there.listing
        facts = [keeper.facts_of(entry, listing.run_id, noted.get(entry.key, {})) for entry in listing.entries]
        why = retention_of(listing).reasons(facts)
        for saved in newer:
            if saved.name not in self._manifests and _WANTED.intersection(why[saved.entry.head.commit]):
                self._fetch(saved)
        arrived = [saved for saved in newer if saved.name in self._manifests]
        # Killed in between, the run must not resume from an older one.
        self._publish(sorted(arrived, key=lambda saved: saved is not usable), there)

    def _fetch(self, saved: RemoteManifest) -> bool:
        """Download one checkpoint, and return True if it is whole.

        If not, it lacks its damaged files, and a resume passes over it as over any other.
        """
        contents, self._manifests[saved.name] = self._remote.manifest(saved.name)
        return self._incoming.fetch(saved.name, contents)

    def _publish(self, arrived: list[RemoteManifest], there: RemoteContents) -> None:
        """Commit the downloaded checkpoints in this order, with their marks and the run's id."""
        drafts = {saved.name: Draft(durable.hidden_sibling(self._directory / "new", "writing")) for saved in arrived}
        try:
            for name, draft in drafts.items():
                self._incoming.fill(draft, name)
                draft.put_bytes(names.MANIFEST, self._manifests[name])
                draft.sync()
            notes = marks.Marks(self._directory)
            with notes.locked():
                for key in (saved.entry.key for saved in arrived):
                    for kind in there.index.marks.get(key, {}).keys() & _KINDS:
                        notes.put(key, kind, there.index.marks[key][kind])
            durable.replace_file(self._directory / catalog.RUN_ID, str(there.listing.run_id).encode())
            for saved in arrived:
                drafts[saved.name].publish(self._directory / saved.entry.path.name)
        finally:
            for draft in drafts.values():
                draft.discard()
