"""What a reader talks to. Opening and loading change nothing, and are safe beside a live writer."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, SavegameError
from savegame.format import names
from savegame.format.manifest import META_ITEM, RESERVED_ITEMS, ROOT_ITEM
from savegame.policy import quantities
from savegame.policy.retention import Retention
from savegame.store import catalog, collector, durable, logs, marks, reader, search
from savegame.store.bucket import is_url
from savegame.store.catalog import Entry
from savegame.store.stored import StoredCheckpoint, StoredRun

if TYPE_CHECKING:
    from savegame.saved.source import Source

_leases: Counter[Path] = Counter()
_leases_lock = threading.Lock()


def as_score(score: Any) -> float:
    value = quantities.scalar(score)
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or hasattr(value, "__len__"):
        raise TypeError(f"score must be one number, not {score!r}")
    return float(value)


class Checkpoint:
    """One checkpoint. Reading it is safe while its run is training.

    Args:
        path: Its folder, or its URL in a mirror.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        found = _remote().RemoteCheckpoint(path) if is_url(path) else StoredCheckpoint(durable.absolute(path))
        self._stored: StoredCheckpoint = found
        self.path = self._stored.path

    @property
    def step(self) -> int:
        """The number of steps that were complete at the save."""
        return self._stored.head.step

    @property
    def commit(self) -> int:
        """Its place in the order of the run's commits, from 1."""
        return self._stored.head.commit

    @property
    def time(self) -> float:
        """When the snapshot was taken, in seconds since 1970."""
        return self._stored.head.time

    @property
    def final(self) -> bool:
        """True if it marks the end of the run."""
        return self._stored.head.final

    @property
    def healthy(self) -> bool:
        """False if a tensor of a module or optimizer had turned NaN or infinite."""
        return not self._stored.head.unhealthy

    @property
    def stats(self) -> dict[str, Any]:
        """What saving it cost: `stall_seconds`, `write_seconds`, `bytes_written`, and its size `bytes_total`."""
        return dict(self._stored.head.stats)

    @property
    def score(self) -> float | None:
        """The score that it was saved with, or was given later. None if it has none."""
        late = marks.score_in({marks.SCORE: self._stored.mark(marks.SCORE) or ""})
        return self._stored.head.score if late is None else late

    @property
    def pinned(self) -> bool:
        """True if `pin` is keeping it from retention."""
        return self._stored.mark(marks.PIN) is not None

    @property
    def meta(self) -> Any:
        """What was passed as `meta`, or an empty dict."""
        return self.load(META_ITEM) if META_ITEM in self._stored.items else {}

    @property
    def items(self) -> list[str]:
        """The names of its items."""
        return [name for name in self._stored.items if name not in RESERVED_ITEMS]

    @collector.paused()
    def load(self, item: str | None = None, *, device: Any = None, types: Iterable[type] = (), rank: int = 0) -> Any:
        """Read saved values into new memory.

        An object comes back as its state, so `module.load_state_dict(checkpoint.load("policy"))` works.

        Args:
            item: The one item or dotted path to read. By default the result is a dict of all items.
            device: Where tensors go. The default is the CPU.
            types: Classes that may be built. An object whose class is not available becomes a `Record`.
            rank: Whose own items to read, in a checkpoint of several ranks.
        """
        from savegame.state.objects import lookup  # listing and verifying start sooner without them
        from savegame.state.restoring import restore

        source, classes = source_of(self, rank), lookup.Classes(types)
        if item is not None or ROOT_ITEM in source.items:
            if (node := source.find(item or ROOT_ITEM)) is None:
                known = ", ".join(self.items) or "none"
                raise CheckpointNotFoundError(f"{self._stored.folder} has no {item!r}. Its items are: {known}.")
            return restore.load(source.of(node), [node], device=device, classes=classes)[0]
        names = [name for name in source.items if name not in RESERVED_ITEMS]
        nodes = list(map(source.open(names).root, names))
        return dict(zip(names, restore.load(source, nodes, device=device, classes=classes), strict=True))

    @collector.paused()
    def restore(self, state: Mapping[str, Any], *, types: Iterable[type] = (), rank: int = 0) -> None:
        """Restore some of the items in place. The global generators and modules' modes stay as they are.

        `state` has the live objects under the names of their items. `types` and `rank` are as for `load`.
        """
        from savegame.state import checks, tracker

        for name, value in state.items():
            checks.check_in_place(value, name)
        owner = tracker.Tracker(state)
        owner.begin()
        restore = owner.plan(source_of(self, rank), types=types, partial=True)
        restore.check()
        try:
            restore.read()
        except CorruptCheckpointError as error:
            message = f"{error} The live objects are now undefined."
            raise CorruptCheckpointError(message, item=error.item, file=error.file) from error
        restore.apply()

    def verify(self) -> None:
        """Read every file from the disk. Raises CorruptCheckpointError, which names all that are damaged."""
        self._stored.forget()
        errors = reader.damage(self._stored.folder, self._stored.manifest)
        if errors:
            raise CorruptCheckpointError("\n".join(map(str, errors)), item=errors[0].item, file=errors[0].file)

    def pin(self) -> None:
        """Keep it until it is unpinned."""
        with self._stored.marking() as notes:
            notes.put(self._stored.key, marks.PIN)

    def unpin(self) -> None:
        """Take away its pin, and its hold if it is still waiting for a score."""
        with self._stored.marking() as notes:
            notes.remove(self._stored.key, marks.PIN)
            newest = catalog.scan(notes.path.parent).entries[-1:]
            kept = (fallback for entry in newest for fallback in entry.head.fallbacks if fallback.cause != "phase")
            if any(fallback.commit == self.commit for fallback in kept):
                notes.put(self._stored.key, marks.RELEASED, marks.AS_FALLBACK)
            elif self._stored.head.hold:
                notes.put(self._stored.key, marks.RELEASED)

    def set_score(self, score: float) -> None:
        """Give it the `score` of an evaluation that finished after the save. This ends its hold."""
        value = as_score(score)
        if not math.isfinite(value):
            raise ValueError(f"score must be finite, not {value}; unpin() ends a hold without a score")
        with self._stored.marking() as notes:
            notes.put(self._stored.key, marks.SCORE, repr(value))

    @contextmanager
    def lease(self) -> Iterator[Checkpoint]:
        """Keep it from retention until the block ends, as a listener may need.

        Unlike a pin, this ends with the process.
        """
        with _leases_lock:
            if not _leases[self.path]:
                with self._stored.marking() as notes:
                    notes.put(self._stored.key, marks.BUSY)
            _leases[self.path] += 1
        try:
            yield self
        finally:
            with _leases_lock:
                _leases[self.path] -= 1
                if not _leases[self.path]:
                    del _leases[self.path]
                    notes = marks.Marks(self.path.parent)
                    with notes.locked():
                        notes.remove(self._stored.key, marks.BUSY)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and (self.path, self._stored.key) == (other.path, other._stored.key)

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._stored.folder)!r})"


class Run:
    """The checkpoints and logs of one run. Nothing is cached, so each property shows the run as it is now.

    Args:
        directory: The run's folder, or the URL of its mirror.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        remote = is_url(directory)
        self._stored: StoredRun = _remote().RemoteRun(directory) if remote else StoredRun(durable.absolute(directory))
        self.directory = self._stored.directory

    def _open(self, entry: Entry) -> Checkpoint:
        return checkpoint_of(self._stored.open(entry))

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Its checkpoints, in the order in which they were committed."""
        return [self._open(entry) for entry in self._stored.scan().entries]

    @property
    def latest(self) -> Checkpoint | None:
        """The checkpoint that was committed last, or None if there is none."""
        entries = self._stored.scan().entries
        return self._open(entries[-1]) if entries else None

    @property
    def best(self) -> Checkpoint | None:
        """The healthy checkpoint with the best score, or None if none has a score."""
        listing = self._stored.scan()
        for best in retention_of(listing).ranked(self._stored.facts(listing), 1):
            return next(self._open(entry) for entry in listing.entries if entry.head.commit == best.commit)
        return None

    @property
    def config(self) -> dict[str, Any]:
        """The config that the run's `Logger` was given at its last start, or an empty dict."""
        return logs.config(self._local_directory())

    def metrics(self) -> dict[str, logs.Curve]:
        """Return the numbers that the run's `Logger` recorded, as `{"eval/return": (steps, values)}` in NumPy."""
        return logs.metrics(self._local_directory())

    def _local_directory(self) -> Path:
        if is_url(self.directory):
            raise SavegameError(f"{self.directory} is a mirror, which has no logs. Open the run's own directory.")
        return self.directory

    def at(self, step: int) -> Checkpoint:
        """Return the newest checkpoint of this `step`, and if possible none from within the next one.

        Raises CheckpointNotFoundError if there is none.
        """
        step, listing = quantities.count(step, "step", least=0), self._stored.scan()
        alike = [entry for entry in reversed(listing.entries) if entry.head.step == step]
        entry = min(alike, key=lambda entry: bool(entry.head.position.within), default=None)
        for path, error in listing.unreadable.items():
            commit = names.commit_in(path.name) or 0
            if path.name == names.folder_name(step, commit) and (entry is None or commit > entry.head.commit):
                raise error
        if entry is None:
            steps = ", ".join(map(str, sorted({entry.head.step for entry in listing.entries})[-20:])) or "none"
            hint = "" if listing.entries else search.runs_hint(self.directory)
            raise CheckpointNotFoundError(f"{self.directory} has no checkpoint of step {step}. It has: {steps}.{hint}")
        return self._open(entry)

    def history(self, path: str, **options: Any) -> Iterator[tuple[Checkpoint, Any]]:
        """Yield `(checkpoint, value)` for each checkpoint that has a value, reading only that value.

        Args:
            path: An item or a dotted path, such as "policy.head.bias".
            **options: Those of `Checkpoint.load`.
        """
        found, absent = False, None
        for checkpoint in map(self._open, self._stored.scan().entries):
            try:
                value = checkpoint.load(path, **options)
            except CheckpointNotFoundError as error:  # it was added to the state later, or retention came first
                absent = error
                continue
            found = True
            yield checkpoint, value
        if absent and not found:
            raise absent

    def follow(self, *, timeout: float | None = None, poll_seconds: float = 1.0) -> Iterator[Checkpoint]:
        """Yield the checkpoints that exist, and then each new one, up to the run's final checkpoint.

        Args:
            timeout: Stop once there has been no new checkpoint for this many seconds.
            poll_seconds: How long to wait between two looks at the run.
        """
        if not poll_seconds > 0:
            raise ValueError(f"poll_seconds must be above zero, not {poll_seconds!r}")
        last, since = 0, time.monotonic()
        while True:
            new = [entry for entry in self._stored.scan().entries if entry.head.commit > last]
            if new:
                last = new[0].head.commit
                yield self._open(new[0])  # then look again: the others may be gone by now
                if new[0].head.final and len(new) == 1:
                    return
                since = time.monotonic()
                continue
            left = math.inf if timeout is None else since + timeout - time.monotonic()
            if left <= 0:
                return
            time.sleep(min(poll_seconds, left))

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"


@overload
def stored(public: Checkpoint) -> StoredCheckpoint: ...
@overload
def stored(public: Run) -> StoredRun: ...
def stored(public: Checkpoint | Run) -> StoredCheckpoint | StoredRun:
    """Return what lies behind a public object, for savegame's own packages: manifests, files, listings and marks."""
    return public._stored


def source_of(checkpoint: Checkpoint, rank: int = 0) -> Source:
    """Return the items of one rank, for the engine to read."""
    from savegame.saved.source import Source

    return Source(stored(checkpoint).folder, stored(checkpoint).items_of(rank))


def checkpoint_of(found: StoredCheckpoint) -> Checkpoint:
    """Return the public object for a stored checkpoint. This reads nothing."""
    checkpoint = object.__new__(Checkpoint)
    checkpoint._stored, checkpoint.path = found, found.path
    return checkpoint


def open_entry(run: Run, entry: Entry) -> Checkpoint:
    """Return the checkpoint for an entry of `stored(run).scan()`."""
    return run._open(entry)


def _remote() -> Any:
    from savegame import remote_run  # local runs are read sooner without it

    return remote_run


def retention_of(listing: catalog.Listing) -> Retention:
    """Return the rules under which a run's newest checkpoint was written."""
    if not listing.entries:
        return Retention()
    newest = listing.entries[-1]
    known = {field.name for field in fields(Retention)}
    try:
        return Retention.parse(**{name: value for name, value in newest.head.retention.items() if name in known})
    except (TypeError, ValueError) as error:
        raise CorruptCheckpointError(f"{newest.path}: {names.MANIFEST} is damaged: {error}") from None


def open_source(source: Any) -> Run | Checkpoint:
    """Return the run or the checkpoint that a user means by a path, a URL or an object."""
    if isinstance(source, Run | Checkpoint):
        return source
    if is_url(source):
        return Run(source) if names.commit_in(source.rstrip("/").rpartition("/")[2]) is None else Checkpoint(source)
    path = durable.absolute(source)
    if not path.exists() and replaced_copy(path).is_dir():
        path = replaced_copy(path)
    if path.is_file():
        raise CheckpointNotFoundError(
            f"{path} is a file, and a checkpoint is a folder. savegame.read_foreign() opens other tools' files."
        )
    if not path.exists():
        raise CheckpointNotFoundError(f"{path} does not exist.")
    is_run = (path / catalog.RUN_ID).exists()
    if not is_run and (os.path.lexists(path / names.MANIFEST) or names.commit_in(path.name) is not None):
        return Checkpoint(path)
    return Run(path)


def open_checkpoint(source: Any) -> Checkpoint:
    """Return the checkpoint that a user means, as `open_source` does. A run stands for its newest."""
    opened = open_source(source)
    found = opened.latest if isinstance(opened, Run) else opened
    if found is None:
        assert isinstance(opened, Run)
        problem = f"{opened.directory} has no {names.MANIFEST} and holds no checkpoint."
        raise CheckpointNotFoundError(problem + search.runs_hint(opened.directory))
    return found


def replaced_copy(path: Path) -> Path:
    """Return where `savegame.save` keeps the old checkpoint for a moment, on systems that cannot swap two folders."""
    return path.with_name(f".{path.name}.replaced")
