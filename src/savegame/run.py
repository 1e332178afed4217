"""What a reader talks to. Opening and loading change nothing, and are safe beside a live writer."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, SavegameError
from savegame.format import names, nodes
from savegame.format.manifest import META_ITEM, RESERVED_ITEMS, ROOT_ITEM, Item, Manifest
from savegame.policy import quantities
from savegame.policy.retention import Facts, Retention
from savegame.store import catalog, collector, durable, keeper, logs, marks, reader, search
from savegame.store.bucket import is_url
from savegame.store.catalog import Entry

log = logging.getLogger("savegame")

_leases: Counter[Path] = Counter()
_leases_lock = threading.Lock()


def as_score(score: Any) -> float:
    value = quantities.scalar(score)
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or hasattr(value, "__len__"):
        raise TypeError(f"score must be one number, not {score!r}")
    return float(value)


class Checkpoint:
    """One checkpoint folder, by its path or by its URL in a mirror."""

    def __new__(cls, path: Any = None, **_: Any) -> Checkpoint:
        return object.__new__(_remote().RemoteCheckpoint if is_url(path) else cls)

    def __init__(self, path: str | os.PathLike[str], *, _head: Manifest | None = None) -> None:
        self.path = durable.absolute(path)
        if (
            _head is None
            and names.commit_in(self.path.name) is None
            and not os.path.lexists(self.path / names.MANIFEST)
        ):
            problem = f"{self.path} is not a savegame checkpoint: it has no {names.MANIFEST}."
            raise CheckpointNotFoundError(problem + search.runs_hint(self.path))
        self._head = _head or self._manifest
        self._folder: reader.Folder = reader.LocalFolder(self.path)

    @cached_property
    def _manifest(self) -> Manifest:
        return reader.read_manifest(self.path)

    @property
    def step(self) -> int:
        return self._head.step

    @property
    def commit(self) -> int:
        """Its place in the order of the run's commits, from 1."""
        return self._head.commit

    @property
    def time(self) -> float:
        """When the snapshot was taken, in seconds since 1970."""
        return self._head.time

    @property
    def final(self) -> bool:
        return self._head.final

    @property
    def healthy(self) -> bool:
        return not self._head.unhealthy

    @property
    def stats(self) -> dict[str, Any]:
        """What saving it cost: `stall_seconds`, `write_seconds`, `bytes_written`, and its size `bytes_total`."""
        return dict(self._head.stats)

    @property
    def score(self) -> float | None:
        late = marks.score_in({marks.SCORE: self._mark(marks.SCORE) or ""})
        return self._head.score if late is None else late

    @property
    def pinned(self) -> bool:
        return self._mark(marks.PIN) is not None

    @property
    def meta(self) -> Any:
        """What was passed as `meta`, or an empty dict."""
        return self.load(META_ITEM) if META_ITEM in self._items else {}

    @property
    def items(self) -> list[str]:
        return [name for name in self._items if name not in RESERVED_ITEMS]

    @property
    def _items(self) -> dict[str, Item]:
        return self._manifest.items_of()

    def _items_of(self, rank: int) -> dict[str, Item]:
        count = max(1, len(self._manifest.ranks))
        if (rank := quantities.count(rank, "rank", least=0)) >= count:
            raise CheckpointNotFoundError(f"Step {self.step} has no rank {rank}: its ranks are 0 to {count - 1}.")
        return self._manifest.items_of(rank)

    @collector.paused()
    def load(self, item: str | None = None, *, device: Any = None, types: Iterable[type] = (), rank: int = 0) -> Any:
        """All items as a dict, or the one item or dotted path named, reading only that.

        An object comes back as its state, so `module.load_state_dict(checkpoint.load("policy"))` works.
        """
        from savegame.state import loading  # listing and verifying start sooner without it

        saved = self._items_of(rank)
        if item is not None or ROOT_ITEM in saved:
            name, node = self._find(item or ROOT_ITEM, rank)
            return loading.load(self._folder, saved, {name: node}, device=device, types=types)[name]
        wanted = {name: one.tree for name, one in saved.items() if name not in RESERVED_ITEMS}
        return loading.load(self._folder, saved, wanted, device=device, types=types)

    def _find(self, path: str, rank: int = 0) -> tuple[str, nodes.Node]:
        """The item and the node at a dotted path."""
        saved = self._items_of(rank)
        if path in saved:
            return path, saved[path].tree
        for name, item in saved.items():
            inner = path if name == ROOT_ITEM else path[len(name) + 1 :] if path.startswith(f"{name}.") else None
            if inner is not None and (found := nodes.find(item.tree, inner)):
                return name, found[0]
        raise CheckpointNotFoundError(
            f"{self._folder} has no {path!r}. Its items are: {', '.join(self.items) or 'none'}."
        )

    @collector.paused()
    def restore(self, state: Mapping[str, Any], *, types: Iterable[type] = (), rank: int = 0) -> None:
        """Restore some of the items in place. The global generators and modules' modes stay as they are."""
        from savegame.state import capture, loading

        for name, value in state.items():
            capture.Capture().check_in_place(value, name)
        restore = loading.Restore(self._folder, self._items_of(rank), state, types=types, partial=True)
        try:
            restore.read()
        except CorruptCheckpointError as error:
            message = f"{error} The live objects are now undefined."
            raise CorruptCheckpointError(message, item=error.item, file=error.file) from error
        restore.apply()

    def verify(self) -> None:
        """Read every file from the disk. Raises CorruptCheckpointError, which names all that are damaged."""
        self.__dict__.pop("_manifest", None)
        errors = reader.damage(self._folder, self._manifest)
        if errors:
            raise CorruptCheckpointError("\n".join(map(str, errors)), item=errors[0].item, file=errors[0].file)

    def pin(self) -> None:
        """Keep it until it is unpinned."""
        with self._marking() as notes:
            notes.put(self._key, marks.PIN)

    def unpin(self) -> None:
        """Take away its pin, and its hold if it is still waiting for a score."""
        with self._marking() as notes:
            notes.remove(self._key, marks.PIN)
            if self._head.hold:
                notes.put(self._key, marks.RELEASED)

    def set_score(self, score: float) -> None:
        """Give it the score of an evaluation that finished after the save. This ends its hold."""
        value = as_score(score)
        if not math.isfinite(value):
            raise ValueError(f"score must be finite, not {value}; unpin() ends a hold without a score")
        with self._marking() as notes:
            notes.put(self._key, marks.SCORE, repr(value))

    @contextmanager
    def lease(self) -> Iterator[Checkpoint]:
        """For listeners: retention leaves it alone until the block ends. Unlike a pin, this ends with the process."""
        with _leases_lock:
            if not _leases[self.path]:
                with self._marking() as notes:
                    notes.put(self._key, marks.BUSY)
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
                        notes.remove(self._key, marks.BUSY)

    @property
    def _key(self) -> str:
        return marks.key_of(self._head.commit, self._head.hash)

    def _mark(self, kind: str) -> str | None:
        try:
            return marks.Marks(self.path.parent).text(f"{self._key}.{kind}")
        except OSError as error:
            raise SavegameError(f"The marks of {self.path} cannot be read: {error}") from error

    @contextmanager
    def _marking(self) -> Iterator[marks.Marks]:
        if not self.commit:
            raise SavegameError(f"{self.path} was written by savegame.save(); only a run's checkpoints take marks.")
        notes = marks.Marks(self.path.parent)
        try:
            with notes.locked():
                if not self.path.is_dir():
                    raise CheckpointNotFoundError(f"{self.path} has been deleted. Save with hold=True to keep it.")
                yield notes
        except OSError as error:
            raise SavegameError(f"{self.path} cannot be marked: {error}") from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and (self.path, self._key) == (other.path, other._key)

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._folder)!r})"


class Run:
    """A run directory, or the URL of its mirror. Every property looks at it again."""

    def __new__(cls, directory: Any = None) -> Run:
        return object.__new__(_remote().RemoteRun if is_url(directory) else cls)

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = durable.absolute(directory)
        if not self.directory.is_dir():
            raise CheckpointNotFoundError(f"There is no run at {self.directory}: it is not a directory.")
        self._cache: dict[Any, Entry] = {}
        self._reported: set[Path] = set()

    def _list(self) -> catalog.Listing:
        try:
            return catalog.scan(self.directory, self._cache)
        except OSError as error:
            raise CheckpointNotFoundError(f"The run at {self.directory} cannot be listed: {error}") from error

    def _marks(self) -> dict[str, dict[str, str]]:
        return marks.Marks(self.directory).read()

    def _scan(self) -> catalog.Listing:
        listing = self._list()
        for path in listing.unreadable.keys() - self._reported:
            self._reported.add(path)
            log.warning("%s", listing.unreadable[path])
        return listing

    def _open(self, entry: Entry) -> Checkpoint:
        return Checkpoint(entry.path, _head=entry.head)

    def _facts(self, listing: catalog.Listing) -> list[Facts]:
        found = self._marks()
        return [keeper.facts_of(entry, listing.run_id, found.get(entry.key, {})) for entry in listing.entries]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """In the order in which they were committed."""
        return [self._open(entry) for entry in self._scan().entries]

    @property
    def latest(self) -> Checkpoint | None:
        entries = self._scan().entries
        return self._open(entries[-1]) if entries else None

    @property
    def best(self) -> Checkpoint | None:
        listing = self._scan()
        for best in retention_of(listing).ranked(self._facts(listing), 1):
            return next(self._open(entry) for entry in listing.entries if entry.head.commit == best.commit)
        return None

    @property
    def config(self) -> dict[str, Any]:
        """The config that the run's `Logger` was given at its last start, or an empty dict."""
        return logs.config(self._local_directory())

    def metrics(self) -> dict[str, logs.Curve]:
        """The numbers that the run's `Logger` recorded, as `{"eval/return": (steps, values)}` of NumPy arrays."""
        return logs.metrics(self._local_directory())

    def _local_directory(self) -> Path:
        if is_url(self.directory):
            raise SavegameError(f"{self.directory} is a mirror, which has no logs. Open the run's own directory.")
        return self.directory

    def at(self, step: int) -> Checkpoint:
        """The newest commit of this step."""
        step, listing = quantities.count(step, "step", least=0), self._scan()
        entry = next((entry for entry in reversed(listing.entries) if entry.head.step == step), None)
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
        """Each checkpoint that has this item or dotted path, with its value there. Reads only that, one at a time.

        `options` are those of `Checkpoint.load`.
        """
        found, absent = False, None
        for checkpoint in map(self._open, self._scan().entries):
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
        """The checkpoints that there are, and then each new one as it is committed.

        Ends after the run's final checkpoint, or once there has been no new one for `timeout` seconds.
        """
        if not poll_seconds > 0:
            raise ValueError(f"poll_seconds must be above zero, not {poll_seconds!r}")
        last, since = 0, time.monotonic()
        while True:
            new = [entry for entry in self._scan().entries if entry.head.commit > last]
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


def _remote() -> Any:
    from savegame import remote_run

    return remote_run


def retention_of(listing: catalog.Listing) -> Retention:
    """The rules under which a run's newest checkpoint was written."""
    if not listing.entries:
        return Retention()
    newest = listing.entries[-1]
    known = {field.name for field in fields(Retention)}
    try:
        return Retention.parse(**{name: value for name, value in newest.head.retention.items() if name in known})
    except (TypeError, ValueError) as error:
        raise CorruptCheckpointError(f"{newest.path}: {names.MANIFEST} is damaged: {error}") from None


def open_source(source: Any) -> Run | Checkpoint:
    """What a user means by a path or an object that is a run or a checkpoint."""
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
    """Like `open_source`, where a run stands for its newest checkpoint."""
    opened = open_source(source)
    found = opened.latest if isinstance(opened, Run) else opened
    if found is None:
        assert isinstance(opened, Run)
        problem = f"{opened.directory} has no {names.MANIFEST} and holds no checkpoint."
        raise CheckpointNotFoundError(problem + search.runs_hint(opened.directory))
    return found


def replaced_copy(path: Path) -> Path:
    """Where `savegame.save` keeps the old checkpoint for a moment, on systems that cannot swap two folders."""
    return path.with_name(f".{path.name}.replaced")
