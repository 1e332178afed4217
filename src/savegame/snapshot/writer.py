"""Turns successive snapshots into files, and remembers the last commit so that the next writes only what changed.

That commit is the *base*. `units.py` explains units, parts and tracks.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import numpy as np

from savegame.arrays import memory
from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, SaveFailedError, SavegameError
from savegame.format import names
from savegame.format.manifest import Item, Manifest
from savegame.format.specs import FileSpec
from savegame.policy import spelling
from savegame.policy.quantities import format_size
from savegame.snapshot import planning, taking, units
from savegame.snapshot.ahead import Ahead
from savegame.snapshot.axes import Probe
from savegame.snapshot.shifting import PieceSize
from savegame.snapshot.sources import Encoded
from savegame.snapshot.staging import Staging
from savegame.snapshot.taking import Part, Snapshot
from savegame.snapshot.units import Partition, Track, Unit
from savegame.store import fs, parallel, reader
from savegame.store.blobs import Blob
from savegame.store.draft import Draft

log = logging.getLogger("savegame")

REREAD_BYTES = 16 << 20  # of linked files, read back from the disk by each save
_REREAD_FILE_BYTES = 256 << 10  # what a smaller file counts as: opening it takes about that long


class Lender(Protocol):
    """Has some of a snapshot's parts as files already, or soon will."""

    def choose(self, plan: Snapshot) -> set[Part]:
        """Return the parts that it expects to have."""

    def fetch(self, draft: Draft) -> None:
        """Put as many of those into the draft as it can, and note them as done."""


class Writer:
    """The writer of one run's successive checkpoints.

    For each save, call `begin` on the training thread, and then `write` and `committed` or `abandon` on any thread.
    """

    def __init__(self, staging: Staging, prefix: str = "", on_damage: Callable[[str], None] = log.warning) -> None:
        """Begin with no base. `prefix` is a folder, with its slash, that all files go into."""
        self._staging = staging
        self._prefix = prefix
        self._on_damage = on_damage
        self._base: Path | None = None
        self._tracks: dict[tuple[str, str], Track] = {}
        self._known: dict[str, FileSpec] = {}
        self._piece_sizes: defaultdict[str, PieceSize] = defaultdict(PieceSize)  # by item
        self._column_sizes: defaultdict[str, PieceSize] = defaultdict(PieceSize)  # likewise, for its graph
        self._stamps: dict[str, tuple[int, int] | None] = {}  # of the base's folders, to notice deletions in them
        self._undiscarded: list[Draft] = []
        self._told_of_loss = threading.Lock()  # taken by the first to report one in a save
        self._reread_after = ""
        self._reread_credit = 0
        self._watches: list[units.DetectorState | None] = []
        self._ahead: Draft | None = None  # it stands in for the base until the first commit

    @property
    def has_base(self) -> bool:
        return self._base is not None

    def write_ahead(self, ahead: Ahead, folder: Path, is_stopped: Callable[[], bool]) -> None:
        """Give the first save something to build on. It may run on any thread, but not beside a save."""
        draft = Draft(folder)
        try:
            self._tracks = ahead.write(partial(_store, draft), is_stopped)
        except Exception as error:  # the save will meet it too, and report it
            log.debug("Nothing is written ahead of the first save: %r", error)
            self._discard(draft)
        else:
            self._rebase(folder)
            self._ahead = draft

    def drop_ahead(self) -> None:
        """Delete what was written ahead, now that nothing builds on it."""
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            self._discard(ahead)

    def _discard(self, draft: Draft) -> None:
        if not draft.discard():
            self._undiscarded.append(draft)

    def adopt(self, base: Path | None, items: Mapping[str, Item]) -> None:
        """Build on a checkpoint of this run that was just restored. Only `items` were verified."""
        self._tracks = {}
        for name, item in items.items():
            seen = set()
            for spec in item.arrays:
                if spec.parts is not None:
                    track = Track([None if part is None else item.files[part] for part in spec.parts])
                    track.probe, track.by_content = Probe(axis=int(spec.axis == 1)), spec.part_sizes is not None
                    if spec.part_bytes:
                        track.cut = Partition(spec.dtype, spec.cut_shape, spec.part_bytes, spec.axis or 0)
                    self._tracks[units.cut_key(name, spec.name)] = track
                elif spec.file is not None and spec.file not in seen:
                    seen.add(spec.file)
                    self._tracks[units.file_key(name, spec.name)] = Track([item.files[spec.file]])
        self._rebase(base)

    def _rebase(self, base: Path | None) -> None:
        """Make this folder the base. The tracks must describe its files already."""
        self.drop_ahead()
        self._base = base
        self._known = {file.content_hash: file for track in self._tracks.values() for file in track.files if file}
        folders = {file.path.rpartition("/")[0] for file in self._known.values()}
        self._stamps = _stamps(base, folders)

    def _forget(self, lost: set[str]) -> None:
        """Have the next snapshot copy all of each unit that has a file with one of these content hashes."""
        for key, track in self._tracks.items():
            if any(file and file.content_hash in lost for file in track.files):
                self._tracks[key] = replace(track, files=[], hot=True, watch=_if_broken(track))
        for content in lost:
            del self._known[content]

    def _notice_deletions(self) -> None:
        """Forget the files that have been deleted from the base, at the cost of one stat for each folder.

        This comes before the snapshot, while the deleted data can still be taken from the live arrays.
        """
        now = _stamps(self._base, self._stamps)
        changed = {name for name, then in self._stamps.items() if not then or now[name] != then}
        if not changed:
            return
        present: set[tuple[str, str]] = set()
        for name in changed:
            with suppress(OSError):
                present.update((name, entry.name) for entry in fs.scan(f"{self._base}/{name}"))
        places = {content: file.path.rpartition("/")[::2] for content, file in self._known.items()}
        lost = {content for content, place in places.items() if place[0] in changed and place not in present}
        if lost and len(lost) == len(places):
            log.warning("%s was deleted, so this save writes everything.", self._base)
        elif lost:
            more = f" and {len(lost) - 1} more files" if len(lost) > 1 else ""
            first = min(self._known[content].path for content in lost)
            log.warning("%s has lost %s%s. This save writes that data anew.", self._base, first, more)
        self._forget(lost)

    def begin(
        self, items: Mapping[str, Encoded], folder: Path, commit: int, *, audit_all: bool = False
    ) -> tuple[Snapshot, Draft]:
        """Take the snapshot. When this returns, the live arrays may change."""
        # Fingerprints lie in device memory, which is freed on this thread only.
        self._watches = [track.watch for track in self._tracks.values()]
        self._notice_deletions()
        self._told_of_loss = threading.Lock()
        plan = Snapshot({}, self._known, names.TakenNames(self._prefix))
        for name, item in items.items():
            planner = planning.Planner(name, dict(enumerate(item.arrays)), self._tracks, plan.names)
            plan.items[name] = item, planner.plan(self._piece_sizes[name])
        draft = Draft(folder, self._base, self._known)
        draft.bytes_written = self._ahead.bytes_written if self._ahead else 0

        def spill(parts: list[Part]) -> None:
            files = parallel.run(lambda part: _store(draft, *part, part[0].blob(part[1])), parts, parallel.IO_THREADS)
            for (unit, index), file in zip(parts, files, strict=True):
                unit.done[index] = file

        try:
            taking.take(plan, self._staging, spill, commit, audit_all)
        except BaseException:
            self.abandon(draft)
            raise
        self._watches += (unit.watch for unit in plan.units())
        return plan, draft

    def write(self, plan: Snapshot, draft: Draft, lender: Lender | None = None) -> dict[str, Item]:
        """Put every file into the draft, durably, and describe the items for the manifest."""
        self._undiscarded = [failed for failed in self._undiscarded if not failed.discard()]
        self._add_columns(plan)
        everything = plan.units()
        due = self._due_for_reread(everything) if draft.base else []
        draft.in_doubt = {file.content_hash for file in due}
        kept = [
            (unit, index, unit.unchanged(index))
            for unit in everything
            for index in range(unit.count)
            if index not in unit.staged and index not in unit.done
        ]
        kept.sort(key=lambda part: part[2] is not None and part[2].content_hash in draft.in_doubt)

        copied = [(unit, index) for unit in everything for index in unit.staged]
        awaited = lender.choose(plan) if lender else set()

        def put(part: Part) -> None:
            unit, index = part
            staged = unit.staged[index]
            if index not in unit.done:
                unit.done[index] = _store(draft, unit, index, staged)
            for leaf in staged.leaves if isinstance(staged, Blob) else ():
                leaf.release()

        # The re-read must come first, since any other task may wait for it.
        tasks: list[Callable[[], object]] = [partial(self._reread, draft, due)]
        tasks.append(partial(draft.pace.run, partial(self._keep, draft), kept))
        tasks += (partial(put, part) for part in copied if part not in awaited)
        if everything:
            draft.pace.run(draft.make_folder, [""])  # never answered from a cache, so it shows the pace
        parallel.run(lambda task: task(), tasks, draft.pace.io_threads)
        if lender:
            lender.fetch(draft)
            parallel.run(put, list(awaited), draft.pace.io_threads)
        _check_audits(plan)
        return {name: _describe(encoded, item_units, draft) for name, (encoded, item_units) in plan.items.items()}

    def _add_columns(self, plan: Snapshot) -> None:
        """Encode the graphs, and plan their long columns. Nothing else can change those, so they need no copy."""
        for name, (item, item_units) in plan.items.items():
            if columns := item.finish():
                planner = planning.Planner(name, columns, self._tracks, plan.names)
                for unit in planner.plan(self._column_sizes[name]):
                    unit.staged = {index: unit.blob(index) for index in range(unit.count)}
                    item_units.append(unit)

    def _keep(self, draft: Draft, part: tuple[Unit, int, FileSpec | None]) -> None:
        """Link an unchanged part."""
        unit, index, before = part
        if before is None:
            unit.done[index] = None
        else:
            unit.done[index] = draft.link(unit.place(index), before) or self._rescue(draft, unit, index, before)

    def _rescue(self, draft: Draft, unit: Unit, index: int, lost: FileSpec) -> FileSpec:
        """Write an unchanged part whose file is lost from the live array, if its hash shows it is still unchanged."""
        self._tell(draft, f"{draft.base}: {lost.path} is missing or damaged.", always=False)
        # Reading a device's memory from this thread could break a graph capture on the training thread.
        on_host = all(array.leaf.device == "cpu" for array in unit.arrays)
        blob = unit.blob(index).refreshed() if on_host else None
        file = blob and _store(draft, unit, index, blob)
        if not file or file.content_hash != lost.content_hash:
            raise SaveFailedError(
                f"{draft.base}/{lost.path} is missing or damaged, and {unit.arrays[0].name} "
                f"{'has changed since this save began' if on_host else 'was not copied from its device'}. "
                "The next save writes it anew."
            )
        return file

    def _due_for_reread(self, everything: list[Unit]) -> list[FileSpec]:
        """Return the next few files that this save may link, in the order of their hashes, which stays put."""
        self._reread_credit = min(self._reread_credit, 0) + REREAD_BYTES
        # Files that change at every save would use up the credit and never be linked.
        hot = (unit.previous for unit in everything if unit.previous and unit.previous.hot)
        changing = {file.content_hash for track in hot for file in track.files if file}
        due, credit = [], self._reread_credit
        for content in sorted(self._known.keys() - changing, key=lambda digest: (digest <= self._reread_after, digest)):
            if credit <= 0:
                break
            due.append(self._known[content])
            credit -= max(due[-1].size, _REREAD_FILE_BYTES)
        return due

    def _reread(self, draft: Draft, due: list[FileSpec]) -> None:
        """Verify these files from the disk, and keep the draft from linking a damaged one."""
        folder = reader.LocalFolder(draft.base or draft.path)
        try:
            for file in due:
                self._reread_after = file.content_hash
                self._reread_credit -= max(file.size, _REREAD_FILE_BYTES)
                try:
                    reader.verify_stored(folder, file)
                except CorruptCheckpointError as error:
                    draft.known.pop(file.content_hash, None)
                    self._tell(draft, str(error), always=True)
                    if isinstance(error.__cause__, OSError):  # each such file may take all the retries
                        break
        except CheckpointNotFoundError:
            draft.known.clear()
        finally:
            draft.reread.set()

    def _tell(self, draft: Draft, damage: str, *, always: bool) -> None:
        """Report damage in the base, unless the base was deleted. Without `always`, only a save's first is reported."""
        first = self._told_of_loss.acquire(blocking=False)
        if (first or always) and os.path.exists(f"{draft.base}/{names.MANIFEST}"):
            self._on_damage(f"{damage} It is written anew; earlier checkpoints that share it stay damaged.")

    def committed(self, plan: Snapshot, path: Path) -> None:
        """Make the checkpoint at `path`, which was written from `plan`, the base."""
        self._tracks = {}
        for unit in plan.units():
            files = [unit.done[index] for index in range(unit.count)]
            hot = unit.expect_change
            if unit.previous is not None:
                new = sum(file is not None and file.content_hash not in self._known for file in files)
                hot = new == len(files) and (unit.previous.cut is None or unit.previous.cut.axis == unit.axis)
                if unit.probe:
                    unit.probe.decide(unit.previous.probe, unit.arrays[0].leaf, new, unit.count)
            self._tracks[unit.key] = Track(
                files, unit.layout, unit.cut, hot, unit.watch, unit.probe or Probe(), unit.by_content, unit.landmark
            )
        for name, (_, item_units) in plan.items.items():
            if pieces := [file for unit in item_units if unit.by_content for file in unit.done.values() if file]:
                new_bytes = sum(file.size for file in pieces if file.content_hash not in self._known)
                for sizes in (self._piece_sizes, self._column_sizes):
                    sizes[name].note(new_bytes / sum(file.size for file in pieces))
        self._rebase(path)

    def abandon(self, draft: Draft) -> None:
        """Discard a failed save, and assume nothing: the next hashes everything, and rewrites what was found lost."""
        self._discard(draft)
        self._forget(self._known.keys() - draft.known.keys())
        for track in self._tracks.values():
            track.watch = _if_broken(track)


def _if_broken(track: Track) -> units.DetectorState | None:
    return track.watch if track.watch and track.watch.audit.broken else None


def _store(draft: Draft, unit: Unit, index: int, source: np.ndarray | Blob) -> FileSpec | None:
    """Write one part or file, or link it if it proves to be known."""
    place = unit.place(index)
    if not isinstance(source, Blob):
        blob = unit.blob(index)
        if unit.probe and unit.probe.watches(unit.source):
            unit.probe.see(unit.source, index, blob.offset, source[blob.layout.header.size :])
        return draft.put(place, blob, source)
    if source.size <= memory.SCRATCH_BYTES:
        with memory.scratch() as buffer:
            source.fill(buffer[: source.size])
            return _store(draft, unit, index, buffer[: source.size])
    before = unit.previous.files[0] if unit.previous and unit.has_past(0) and not unit.previous.hot else None
    if index in unit.staged and before and source.hash() == before.content_hash and (same := draft.link(place, before)):
        return same
    return draft.stream(place, source)


def _check_audits(plan: Snapshot) -> None:
    """Fail the save if a part that a fingerprint called unchanged has changed, and other parts were taken on trust."""
    unsound = []
    for unit in plan.units():
        before = unit.previous.files if unit.previous else []
        if any(_content(unit.done[index]) != _content(before[index]) for index in unit.audited):
            plan.note_missed(unit)
            if not unit.fully_read:
                unsound.append(unit.arrays[0].name)
    if unsound:
        raise SaveFailedError(f"The fingerprints of {unsound[0]} missed a change. The next save copies all of it.")


def _content(file: FileSpec | None) -> str | None:
    return file.content_hash if file else None


def _stamps(base: Path | None, folders: Iterable[str]) -> dict[str, tuple[int, int] | None]:
    """Return the inode and the time of each of the base's folders, or None for one that cannot be read."""

    def stamp(folder: str) -> tuple[str, tuple[int, int] | None]:
        try:
            found = fs.stat(f"{base}/{folder}")
        except OSError:
            return folder, None
        return folder, (found.st_ino, found.st_mtime_ns)

    return dict(parallel.Pace().run(stamp, list(folders)))


def _describe(encoded: Encoded, item_units: Iterable[Unit], draft: Draft) -> Item:
    """Return an item for the manifest. Write the index of each group that has several files."""
    specs = [array.spec() for array in encoded.arrays]
    files: list[FileSpec] = []
    indexes: dict[str, list[Unit]] = {}

    def listed(file: FileSpec | None) -> int | None:
        if file is None:
            return None
        files.append(file)
        return len(files) - 1

    for unit in item_units:
        if unit.layout is None:
            spec = specs[unit.members[0]]
            spec.parts = [listed(unit.done[index]) for index in range(unit.count)]
            if unit.bounds:
                spec.part_sizes = [stop - start for start, stop in pairwise(unit.bounds)]
            else:
                spec.part_bytes = unit.part_bytes
            spec.axis = unit.axis or None
            continue
        number = listed(unit.done[0])
        for member, (key, _, _) in zip(unit.members, unit.layout.signature, strict=True):
            specs[member].file, specs[member].key = number, key
        if unit.index_path:
            indexes.setdefault(unit.index_path, []).append(unit)
    for path, shards in indexes.items():
        where = {key: unit.path.rpartition("/")[2] for unit in shards if unit.layout for key in unit.layout.keys}
        total = sum(array.leaf.nbytes for unit in shards for array in unit.arrays)
        listed(draft.put_bytes(path, json.dumps({"metadata": {"total_size": total}, "weight_map": where}).encode()))
    return encoded.item(specs, files)


def stats_of(contents: Manifest, bytes_written: int, stall_seconds: float, write_seconds: float) -> dict[str, float]:
    return {
        "stall_seconds": stall_seconds,
        "write_seconds": write_seconds,
        "bytes_written": bytes_written,
        "bytes_total": sum(file.size for _, file in contents.files()),
    }


def failure(error: BaseException, action: str, directory: Path, items: Mapping[str, Encoded]) -> SaveFailedError:
    """Return the error for a save that did not complete. For a full disk it gives the sizes."""
    message = (
        f"{action} failed: {error if isinstance(error, OSError | SavegameError) else repr(error)}".rstrip(".") + "."
    )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        needed = format_size(sum(array.leaf.nbytes for item in items.values() for array in item.arrays))
        message += f" The save needs up to {needed}"
        with suppress(OSError):
            free = format_size(shutil.disk_usage(directory).free)
            message += f", and {directory} has {free} free"
            message += ", but the quota is used up" if error.errno == errno.EDQUOT else ""
        message += ". Free some space, or lower "
        message += "--keep-last." if spelling.command == "run" else "keep_last or max_bytes."
    failed = SaveFailedError(f"{message} Earlier checkpoints are intact.")
    failed.__cause__ = error
    return failed
