"""Applies retention to a run directory. The only code that deletes a checkpoint."""

from __future__ import annotations

import errno
import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from savegame.errors import SavegameError
from savegame.format import manifest, names
from savegame.policy import fallbacks
from savegame.policy.retention import Facts, Retention
from savegame.store import durable, fs, marks, parallel, reader
from savegame.store.catalog import Entry, Listing

log = logging.getLogger("savegame")

EXTRAS = "extras"  # where a user's files go when the checkpoint folder they were put in is deleted
_LEFTOVER = re.compile(r"\.(writing|deleting)-[0-9a-f]{12}")


def facts_of(entry: Entry, run_id: str | None, found: dict[str, str], *, damaged: bool = False) -> Facts:
    """Return what retention needs to know of a checkpoint. `found` has its marks, by kind."""
    head, late = entry.head, marks.score_in(found)
    score = head.score if late is None else late
    return Facts(
        head.commit,
        score,
        healthy=not head.unhealthy,
        milestone=head.milestone,
        pinned=marks.PIN in found,
        held=head.hold and late is None and marks.RELEASED not in found,
        busy=marks.BUSY in found,
        foreign=head.run_id != run_id or not entry.in_place,
        damaged=damaged,
        released=found.get(marks.RELEASED) == marks.AS_FALLBACK,
        fallbacks=tuple((kept.commit, fallbacks.REASONS.get(kept.cause, "fallback")) for kept in head.fallbacks),
    )


def sizes_under(path: str | Path) -> dict[Hashable, int]:
    """Return the sizes of the files below `path`, under keys that are equal for hard links to one file."""
    sizes: dict[Hashable, int] = {}

    def measure(entry: os.DirEntry[str]) -> None:
        with suppress(FileNotFoundError):
            info = fs.stat(entry.path)
            sizes[(info.st_ino, info.st_size) if info.st_ino else entry.path] = info.st_size

    parallel.Pace().run(measure, durable.files_under(path))
    return sizes


def reclaim(directory: Path) -> None:
    """Finish the syncs that a killed writer owed, and remove what it left. Needs the writer's lock."""
    durable.sync_ancestors(directory)
    with suppress(OSError):
        # It may have hidden a checkpoint just before it died, and a power cut must not bring that back in pieces.
        durable.sync_directory(directory)
        _remove_leftovers(directory)
    notes = marks.Marks(directory)
    if os.path.isdir(notes.path):
        with suppress(OSError), notes.locked():
            _remove_leftovers(notes.path)
            for key, found in notes.read().items():
                if marks.BUSY in found:
                    notes.remove(key, marks.BUSY)


def _remove_leftovers(folder: Path) -> None:
    for entry in durable.retry(partial(fs.scan, folder)):
        if _LEFTOVER.match(entry.name):
            with suppress(OSError):
                remove = durable.remove_tree if entry.is_dir(follow_symlinks=False) else fs.unlink
                durable.retry(partial(remove, entry.path))


@dataclass
class Outcome:
    """What one round of retention did."""

    deleted: list[Entry] = field(default_factory=list)
    used_bytes: int | None = None  # known only under a disk budget


class Keeper:
    """A run's checkpoints, as its writer knows them.

    Its work at a save does not grow with the number that are kept for good: it *watches* only the others.
    """

    def __init__(self, directory: Path, listing: Listing, retention: Retention) -> None:
        self.directory = directory
        self.retention = retention
        self.entries = {entry.head.commit: entry for entry in listing.entries}
        self.marks = marks.Marks(directory)
        self._run_id = listing.run_id
        self._damaged: set[int] = set()
        self._commits = {entry.key: commit for commit, entry in self.entries.items()}
        self._trash: dict[Path, str] = {}  # hidden folders that are still to be removed, with the keys of their marks
        self._watched: dict[int, Facts] = {}  # all but those kept for good and for no other reason
        self._files: dict[int, dict[Hashable, int]] = {}
        self._users: Counter[Hashable] = Counter()
        self._used_bytes = 0
        self._lock = threading.RLock()
        self.marks.known = self.marks.read()
        self._watch_all()

    def _facts(self, entry: Entry) -> Facts:
        found = self.marks.known.get(entry.key, {})
        return facts_of(entry, self._run_id, found, damaged=entry.head.commit in self._damaged)

    def _watch_all(self) -> None:
        self._watched = {commit: self._facts(entry) for commit, entry in self.entries.items()}

    def _watch(self, keys: set[str]) -> None:
        """Look again at the checkpoints whose marks changed."""
        commits = [self._commits[key] for key in keys if key in self._commits]
        changed = {commit: self._facts(self.entries[commit]) for commit in commits}
        if any(best.commit in changed and changed[best.commit].score != best.score for best in self.best()):
            self._watch_all()  # any of those kept for good may be among the best now
        elif changed:
            self._watched = dict(sorted({**self._watched, **changed}.items()))

    def add(self, entry: Entry) -> None:
        with self._lock:
            self.entries[entry.head.commit] = entry
            self._commits[entry.key] = entry.head.commit
            self._watched = {**self._watched, entry.head.commit: self._facts(entry)}

    def note_damaged(self, commit: int) -> None:
        with self._lock:
            self._damaged.add(commit)
            self._watch_all()

    def best(self) -> list[Facts]:
        """Return the best so far. This is safe from any thread: `_watched` is replaced, never changed."""
        return self.retention.ranked(self._watched.values(), self.retention.keep_best)

    def best_has_changed(self) -> bool:
        """Return True if one of the best has another score on the disk, or is gone. Safe from any thread."""
        for best in self.best():
            if (entry := self.entries.get(best.commit)) is not None:
                late = {marks.SCORE: self.marks.text(f"{entry.key}.{marks.SCORE}") or ""}
                if facts_of(entry, self._run_id, late).score != best.score or _is_gone(entry):
                    return True
        return False

    def refresh(self) -> None:
        """Bring `best` up to date with the disk, and delete nothing."""
        with self._lock:
            if os.path.isdir(self.marks.path):
                with self.marks.locked():
                    self._watch(self.marks.update())
            self._watch(self.marks.recheck([self.entries[best.commit].key for best in self.best()]))
            while gone := [best.commit for best in self.best() if _is_gone(self.entries[best.commit])]:
                self._forget(gone)
                self._watch_all()

    def apply(self, *, dry_run: bool = False, ignore_busy: bool = False) -> Outcome:
        """Delete what no rule keeps. One that cannot be deleted does not hold up the others, and is raised last."""
        errors: list[OSError] = []
        with self._lock:
            with self.marks.locked():
                self._watch(self.marks.update())
                doomed, used = self._decide(ignore_busy)
                # The journal knows nothing of a mark that was copied in, or made where there are no locks.
                while changed := self.marks.recheck(self.entries[commit].key for commit in doomed):
                    self._watch(changed)
                    doomed, used = self._decide(ignore_busy)
                outcome = Outcome([self.entries[commit] for commit in doomed], used)
                if dry_run:
                    return outcome
                for entry in outcome.deleted:
                    try:
                        self._withdraw(entry)
                    except OSError as error:
                        errors.append(error)
            if self._trash:
                # A power cut must not bring the name back without all of the files and marks.
                durable.sync_directory(self.directory)
            for path, key in list(self._trash.items()):
                self.marks.clear(key)
                try:
                    durable.retry(partial(durable.remove_tree, path))
                    del self._trash[path]
                except OSError as error:
                    errors.append(error)
        if errors:
            raise errors[0]
        return outcome

    def _decide(self, ignore_busy: bool) -> tuple[list[int], int | None]:
        """Return the commits to delete, and under a disk budget the bytes that are in use afterwards."""
        policy = self.retention
        other = 0 if policy.max_bytes is None else self._other_bytes()
        while True:
            watched = list(self._watched.values())
            why = self._reasons(watched, ignore_busy)
            # A checkpoint that the user removed must not stand in for one that is still there.
            relied_on = [
                facts.commit
                for facts in watched
                if set(why[facts.commit]) & {"newest", "newest healthy", "best", "top score"}
            ]
            relied_on += [facts.commit for facts in watched[-(policy.keep_last or 1) :]]
            gone = {commit for commit in relied_on if _is_gone(self.entries[commit])}
            if not gone:
                break
            self._forget(gone)
            self._watch_all()
        doomed = [commit for commit, reasons in why.items() if not reasons]
        for_good = {"milestone", "pinned", "foreign"} | ({"recent"} if policy.keep_last is None else set())
        self._watched = {
            facts.commit: facts for facts in watched if not (why[facts.commit] and set(why[facts.commit]) <= for_good)
        }
        if policy.max_bytes is None:
            return doomed, None
        if self._used_bytes + other <= policy.max_bytes:
            return doomed, self._used_bytes + other
        everything = [self._facts(entry) for entry in self.entries.values()]
        dropped, used = policy.within_budget(everything, self._reasons(everything, ignore_busy), self._files, other)
        return sorted({*doomed, *dropped}), used

    def _reasons(self, facts: list[Facts], ignore_busy: bool) -> dict[int, list[str]]:
        """Return why each checkpoint is kept, by commit."""
        why = self.retention.reasons(facts)
        if not ignore_busy:
            return why
        return {commit: [reason for reason in reasons if reason != "busy"] for commit, reasons in why.items()}

    def _other_bytes(self) -> int:
        """Measure new checkpoints, and return the size of all else in the directory: exports, logs, videos."""
        for commit in self.entries.keys() - self._files.keys():
            self._files[commit] = durable.retry(partial(sizes_under, self.entries[commit].path))
            self._used_bytes += sum(size for key, size in self._files[commit].items() if not self._users[key])
            self._users.update(self._files[commit].keys())
        ours = {entry.path.name for entry in self.entries.values()}
        sizes: dict[Hashable, int] = {}
        for child in durable.retry(partial(fs.scan, self.directory)):
            if child.name in ours:
                ours.remove(child.name)
            elif child.is_dir(follow_symlinks=False) and not _LEFTOVER.match(child.name):
                with suppress(OSError):  # such as lost+found
                    sizes.update(sizes_under(child.path))
            elif not child.name.startswith("."):
                with suppress(OSError):
                    sizes[child.name] = fs.stat(child.path).st_size
        if ours:
            self._forget([commit for commit, entry in self.entries.items() if entry.path.name in ours])
            self._watch_all()
        return sum(size for key, size in sizes.items() if not self._users[key])

    def _forget(self, commits: Iterable[int]) -> None:
        """Stop tracking these checkpoints and counting their bytes. Nothing is deleted."""
        commits = set(commits)
        self._watched = {commit: facts for commit, facts in self._watched.items() if commit not in commits}
        for commit in commits:
            del self._commits[self.entries.pop(commit).key]
            for key, size in self._files.pop(commit, {}).items():
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self._used_bytes -= size

    def _withdraw(self, entry: Entry) -> None:
        """Hide a checkpoint from readers in one step."""
        trash = durable.hidden_sibling(entry.path, "deleting")
        if not os.path.islink(entry.path):  # the user moved it elsewhere, so it is theirs
            self._rescue_extras(entry)
            with suppress(FileNotFoundError):
                durable.rename(entry.path, trash)
        self._trash[trash] = entry.key
        self._forget([entry.head.commit])
        log.debug("Deleted %s", entry.path)

    def _rescue_extras(self, entry: Entry) -> None:
        """Move the files that a user put into a checkpoint's folder to `extras/`, before it is deleted."""
        try:
            ours = manifest.paths_in(reader.manifest_bytes(entry.path))
        except SavegameError:
            ours = None
        for found in durable.retry(partial(durable.files_under, entry.path)):
            relative = found.path[len(str(entry.path)) + 1 :].replace(os.sep, "/")
            if relative != names.MANIFEST and not (_looks_ours(found) if ours is None else relative in ours):
                target = self.directory / EXTRAS / entry.path.name / relative
                if not Path(os.path.realpath(target.parent)).is_relative_to(os.path.realpath(self.directory)):
                    raise OSError(errno.ELOOP, "a symbolic link leads out of the run", str(target.parent))
                durable.make_directory(target.parent)
                durable.rename(Path(found.path), target)
                durable.sync_directory(target.parent)
                log.warning("%s is not savegame's, so it was moved to %s and not deleted.", found.path, target)


def _looks_ours(file: os.DirEntry[str]) -> bool:
    """Guess whether savegame wrote a file, for when the manifest cannot tell.

    A user's own export is writable, and savegame's files are not.
    """
    return ".safetensors" in file.name and (os.name == "nt" or not fs.stat(file.path).st_mode & 0o222)


def _is_gone(entry: Entry) -> bool:
    try:
        durable.retry(lambda: fs.stat(entry.path / names.MANIFEST))
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False
