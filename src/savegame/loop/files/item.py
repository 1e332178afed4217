"""The reserved item `savegame.files`: what a save notes of the user's files, and what a resume does with that."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from savegame.arrays import leaf_of
from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError
from savegame.format.manifest import FILES_ITEM, Gap
from savegame.loop.files import data, logs
from savegame.loop.files.habits import Habits
from savegame.loop.files.ledger import RunPlace, parse
from savegame.loop.files.log import Note, is_fresh
from savegame.loop.files.read_back import LOST, ReadBack, written_in
from savegame.loop.files.rewinding import has_copy
from savegame.loop.report import ResumeReport
from savegame.run import Checkpoint, source_of
from savegame.saved.source import Source
from savegame.snapshot.sources import Encoded
from savegame.state.objects import mapped
from savegame.state.start.inputs import Inputs, SavedMaps, may_map_files
from savegame.state.tracker import Tracker, for_load

log = logging.getLogger("savegame")


@dataclass
class SavedFiles:
    """The item, as a checkpoint has it."""

    place: RunPlace | None = None
    notes: list[Note] = field(default_factory=list)
    maps: SavedMaps | None = None  # None if the checkpoint does not say
    data: dict[str, str] | None = None
    is_skipped: bool = False
    diary: int = 0  # its length
    ahead: list[str] = field(default_factory=list)  # the files that were still as a later step had left them
    sources: list[str] = field(default_factory=list)  # the folders that the loop had read back from
    streams: list[str] = field(default_factory=list)  # the compressed files that were open
    # Where each line of the loop had appended, and in which folders it had written or listed: see `habits`.
    appends: dict[str, str] = field(default_factory=dict)
    folders: dict[str, str] = field(default_factory=dict)


def _texts(raw: Any) -> dict[str, str]:
    return {str(key): str(value) for key, value in raw.items()}


class UserFiles:
    """Follows the user's files for one Checkpointer. Making it notes the open files, and touches nothing."""

    def __init__(self, directory: Path, rank: int) -> None:
        self.may_go_on = False  # an adapter may open the run again, and go on without a restore
        self.is_verified = False  # all files of the item that was last read
        self._directory, self._rank = directory, rank
        self._logs = logs.Logs(directory, rank)
        self._read_back = ReadBack(self._logs.ledger)
        self._inputs = Inputs({})
        self._unwritten: set[str | None] | None = None  # in mid-run, the digests of the maps that are still inputs
        self._first: dict[str, str] | None = None  # the digests of the data at the run's first start
        self._now: dict[str, str] = {}
        self._has_started = self._rewinds = False
        self.is_phase = False  # another loop may follow in this run
        self.is_past = False  # the restore is of a loop that has ended, so the logs have later rows that are to stay
        self._at_end: list[Note] = []  # the logs as such a loop left them
        self._last: tuple[str, Encoded] | None = None
        self._logs.look()

    def outputs(self, *, is_notebook: bool) -> Callable[[Path], bool]:
        """Return what tells the files that the run's loop or this process has written.

        A notebook's process lasts for so long that a person may have written a file meanwhile.
        """
        ledger = self._logs.ledger
        then, lines = ledger.read()
        paths = {*(line.path for line in lines), *written_in(ledger.read_diary())}

        def is_output(file: Path) -> bool:
            if not paths.isdisjoint((str(file), ledger.place.moved(str(file), then))):
                return True
            return not is_notebook and file.exists() and is_fresh(file.stat())

        return is_output

    def prepare(self, tracker: Tracker, *, rewinds: bool) -> None:
        """Call this before a restore. A rollback in mid-run is a part of the run, so it leaves the logs."""
        self._rewinds = rewinds or not self._has_started
        if self._rewinds:
            self._logs.look()
        self._now = {}
        if not self._has_started:
            items = tracker.look().items
            self._inputs, self._now = Inputs(items), data.digests(items)
        elif self._inputs.has_any:
            self._unwritten = {digest for _, _, digest in self._inputs.capture(tracker.look().items)}

    def begin(self, tracker: Tracker) -> None:
        """Note the inputs of a new run, for a loop that never calls `resume`."""
        if may_map_files():
            self._inputs = Inputs(tracker.look().items)

    def read(self, source: Source, skip: Iterable[str] = (), *, with_logs: bool = True) -> SavedFiles:
        """Read the item, and bring the copies of the logs that it stores into the run's folder."""
        self.is_verified = False
        if FILES_ITEM in skip:
            return SavedFiles(is_skipped=True)
        if FILES_ITEM not in source.items:
            return SavedFiles()
        with source.blamed(FILES_ITEM):
            node = source.find(f"{FILES_ITEM}.notes")
            raw = json.loads(node.plain() if node else "")
            notes = [parse(Note, one) for one in raw["logs"]] if with_logs else []
            maps = {(item, index): digest for item, index, digest in raw["maps"]}
            if self._unwritten is not None:
                maps = {key: digest if digest in self._unwritten else None for key, digest in maps.items()}
            saved = SavedFiles(parse(RunPlace, raw["place"]), notes, maps, _texts(raw["data"]))
            saved.diary, saved.ahead = int(raw.get("diary", 0)), list(map(str, raw.get("ahead", ())))
            saved.sources, saved.streams = (list(map(str, raw.get(key, ()))) for key in ("sources", "streams"))
            saved.appends, saved.folders = _texts(raw.get("appends", {})), _texts(raw.get("folders", {}))
        indexes = {spec.name: index for index, spec in enumerate(source.items[FILES_ITEM].arrays)}
        for note in notes:
            if (index := indexes.get(f"{FILES_ITEM}.bodies.{note.key}")) is not None:
                self._read_body(source, index, note)
        self.is_verified = with_logs
        return saved

    def check(self, source: Source, skip: Iterable[str]) -> None:
        """Raise if a file of the item is missing or has the wrong size."""
        if FILES_ITEM in source.items and FILES_ITEM not in skip:
            source.open([FILES_ITEM])
            source.check({FILES_ITEM: list(range(len(source.items[FILES_ITEM].arrays)))}, {})

    def _read_body(self, source: Source, index: int, note: Note) -> None:
        spec = source.items[FILES_ITEM].arrays[index]
        if (spec.kind, spec.dtype, spec.shape) != ("numpy", "uint8", (note.body_bytes,)) or not note.body_bytes:
            raise CorruptCheckpointError(f"{source}: {spec.name} is not the body of its log.", item=FILES_ITEM)
        source.check({FILES_ITEM: [index]}, {})
        body, _ = mapped.remap({"file": note.path}, "uint8", spec.shape, may_write=False)  # it may outgrow the memory
        source.read({FILES_ITEM: {index: leaf_of(body)}})
        if not has_copy(self._logs.ledger, note):
            try:
                self._logs.ledger.extend_copy(note.key, 0, [body])
            except OSError as error:
                log.warning("The rows of %s cannot be taken out of the checkpoint: %s", note.path, error)

    def own_logs(self, saved: SavedFiles, checkpoint: Path) -> frozenset[str]:
        """Return the logs that a restore from this checkpoint may open again."""
        is_own_run = Path(checkpoint).parent == self._directory
        return self._logs.own(saved.place, saved.notes) if saved.place and is_own_run else frozenset()

    def restored(self, saved: SavedFiles, report: ResumeReport, tracker: Tracker) -> None:
        """Call this once the items are restored."""
        self._inputs.restored(saved.maps, lambda: tracker.look().items)
        if saved.data is not None:
            data.report_replaced(report, saved.data, self._now, tracker)
            self._first = saved.data
        if self.is_past:
            self._at_end = saved.notes
        elif self._rewinds and not saved.is_skipped:
            self._read_back.on_gap = report.gaps.append
            self._rewind(saved, report.checkpoint)
            if Path(report.checkpoint.path).parent == self._directory:
                report.gaps += (Gap(path, logs.STREAM) for path in saved.streams)
                lost = () if report.checkpoint.final else filterfalse(os.path.isdir, saved.sources)
                report.gaps += (Gap(path, LOST) for path in lost)
                self._logs.habits, self._read_back.habits = Habits(saved.appends), Habits(saved.folders)

    def _rewind(self, saved: SavedFiles, checkpoint: Checkpoint) -> None:
        is_own_run = Path(checkpoint.path).parent == self._directory
        if is_own_run and not checkpoint.final:  # later files are then no loop's
            self._read_back.rewind(saved.diary, saved.ahead, checkpoint.step, {note.path for note in saved.notes})
        self._logs.rewind(saved.place or self._logs.ledger.place, saved.notes, checkpoint.step, is_own_run=is_own_run)

    def pass_by(self, later: Iterable[Checkpoint], step: int, skip: Iterable[str]) -> None:
        """Put the logs as the newest checkpoint has them, for a phase that ended at `step`, and keep them so."""
        for checkpoint in later if FILES_ITEM not in skip else ():
            with suppress(CorruptCheckpointError, CheckpointNotFoundError):  # its own phase will say so
                self._rewind(self.read(source_of(checkpoint, self._rank)), checkpoint)
                self._logs.start()
                self._logs.pass_by(self._at_end, step)
                return

    def found_no_checkpoint(self) -> None:
        """Rewind the files to the start, since an earlier start may have been killed before its first save."""
        if not self._has_started:
            self._read_back.rewind(0, [], 0)
            self._logs.rewind(self._logs.ledger.place, [], 0, is_own_run=True)

    def follow(self, source: Source, step: int) -> None:
        """Begin a phase after the checkpoint of an earlier one. An earlier start may have been killed in this one."""
        saved = self._take_logs_over(source)
        self._read_back.rewind(saved.diary, saved.ahead, step)
        self._logs.go_on()

    def carry_on(self, source: Source, tracker: Tracker) -> None:
        """Go on from a checkpoint that this process has just trained past."""
        saved = self._take_logs_over(source)
        self._inputs.restored(saved.maps, lambda: tracker.look().items)
        self._first = saved.data

    def _take_logs_over(self, source: Source) -> SavedFiles:
        earlier = logs.take_closed(self._directory)
        saved = self.read(source, with_logs=earlier is None)
        if earlier is not None:
            self.is_verified = FILES_ITEM in source.items  # this process wrote them
            self._logs.pause()
            self._logs = earlier
        elif saved.place is not None:
            self._logs.ledger.begin()  # with no ledger, nothing is cut
            self._logs.rewind(saved.place, saved.notes, 0, is_own_run=True)
        return saved

    def start(self) -> None:
        self._first = self._first or self._now
        if self._rewinds or not self._has_started:
            self._logs.on_gap = self._read_back.report
            self._logs.start()
            self._read_back.start()
        self._has_started, self._rewinds = True, False

    def capture(self, items: Mapping[str, Encoded]) -> dict[str, Encoded]:
        """Return the item for a save of these others, or nothing if there is nothing to note."""
        notes, maps, written = self._logs.notes(), self._inputs.capture(items), self._read_back.note()
        if not (notes or maps or written or self._first or self._logs.streams):
            return {}
        place = self._logs.ledger.place if notes else RunPlace("", "")
        raw: dict[str, Any] = {"place": asdict(place), "logs": list(map(asdict, notes)), "maps": maps}
        raw |= {"streams": sorted(self._logs.streams), "appends": self._logs.habits.places}
        text = json.dumps({**raw, **written, "data": self._first or {}})
        bodies = {
            note.key: np.asarray(np.memmap(self._logs.ledger.copy_of(note.key), np.uint8, "r", shape=note.body_bytes))
            for note in notes
            if note.is_stored and note.body_bytes
        }
        if self._last is not None and self._last[0] == text:
            return {FILES_ITEM: self._last[1]}
        encoded = for_load({FILES_ITEM: {"notes": text, "bodies": bodies}})
        self._last = None if bodies else (text, encoded[FILES_ITEM])
        return encoded

    def close(self) -> None:
        self._read_back.close()
        self._logs.close(takes_new=self.may_go_on or self.is_phase, ends_phase=self.is_phase)
