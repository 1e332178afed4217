"""All that a report tells, gathered from a run's manifests and its logs, either of which may be missing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from savegame.errors import CheckpointNotFoundError, SavegameError
from savegame.run import retention_of
from savegame.store import catalog, keeper, logs, marks, search
from savegame.store.logs import Curve, Row


@dataclass
class SaveRecord:
    """A commit, whether or not its checkpoint is still there."""

    commit: int
    step: int
    time: float
    score: float | None
    stall_seconds: float | None
    write_seconds: float | None
    bytes_written: float | None
    bytes_total: float | None
    healthy: bool
    abandoned: bool = False  # the run went back to before it
    path: Path | None = None  # None once it is deleted
    reasons: list[str] = field(default_factory=list)
    own_bytes: int = 0
    shared_bytes: int = 0
    running_bytes: int = 0  # of it and all kept before it, each shared file once


@dataclass
class Video:
    """A video that the run logged."""

    name: str
    step: int
    path: Path


@dataclass
class RunFacts:
    """All that is known of one run. `problems` names what could not be read."""

    name: str
    mode: str = "max"
    saves: list[SaveRecord] = field(default_factory=list)
    events: list[Row] = field(default_factory=list)
    metrics: dict[str, Curve] = field(default_factory=dict)
    texts: dict[str, tuple[int, str]] = field(default_factory=dict)  # the last value of each, with its step
    videos: list[Video] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    disk_bytes: int = 0
    checkpoint_bytes: int = 0
    problems: list[str] = field(default_factory=list)

    @property
    def kept(self) -> list[SaveRecord]:
        return [save for save in self.saves if save.path]

    @property
    def best(self) -> SaveRecord | None:
        scored = [save for save in self.kept if save.score is not None and save.healthy]
        sign = -1 if self.mode == "max" else 1
        return min(scored, key=lambda save: sign * (save.score or 0), default=None)

    @property
    def starts(self) -> list[Row]:
        return [event for event in self.events if event.get("event") == "start"]

    @property
    def restarts(self) -> list[int]:
        """The steps that the run went on from. Without a Logger, only those from which it went back show."""
        if self.starts:
            return [start["step"] for start in self.starts[1:]]
        return [now.step for before, now in zip(self.saves, self.saves[1:], strict=False) if now.step < before.step]


def number(value: Any) -> float | None:
    """Return a finite int or float as a float, and None for anything else."""
    with suppress(OverflowError):
        return float(value) if type(value) in (int, float) and math.isfinite(value) else None
    return None


def _save_record(commit: int, step: int, time: float, score: Any, healthy: bool, stats: dict[str, Any]) -> SaveRecord:
    stall, write = number(stats.get("stall_seconds")), number(stats.get("write_seconds"))
    written, total = number(stats.get("bytes_written")), number(stats.get("bytes_total"))
    return SaveRecord(commit, step, time, number(score), stall, write, written, total, healthy)


def gather(directory: Path) -> RunFacts:
    """Read a run's manifests and logs, but none of its arrays."""
    listing = catalog.scan(directory)
    facts = RunFacts(directory.name, events=list(logs.read(directory / logs.FOLDER / logs.EVENTS)))
    if not (listing.run_id or listing.unreadable or facts.events):
        raise CheckpointNotFoundError(
            f"{directory} is not a savegame run: it holds no checkpoint and no logs.{search.runs_hint(directory)}"
        )
    if facts.starts and isinstance(name := facts.starts[-1].get("name"), str):
        facts.name = name
    facts.problems += (str(error) for error in listing.unreadable.values())
    _add_saves(facts, directory, listing)
    facts.metrics = logs.curves(_noting_media(facts, directory / logs.FOLDER))
    try:
        facts.settings = logs.config(directory)
    except SavegameError as error:
        facts.problems.append(str(error))
    facts.disk_bytes = sum(keeper.sizes_under(directory).values())
    return facts


def _add_saves(facts: RunFacts, directory: Path, listing: catalog.Listing) -> None:
    """Fill in the saves: those that the log tells of, with more detail for those that still have a checkpoint."""
    saves = {}
    for row in facts.events:
        if row.get("event") == "save" and type(commit := row.get("commit")) is int:
            healthy = bool(row.get("healthy"))
            saves[commit] = _save_record(commit, row["step"], row["time"], row.get("score"), healthy, row)
    found, retention = marks.Marks(directory).read(), retention_of(listing)
    known = [keeper.facts_of(entry, listing.run_id, found.get(entry.key, {})) for entry in listing.entries]
    reasons, facts.mode = retention.reasons(known), retention.mode
    sizes = [keeper.sizes_under(entry.path) for entry in listing.entries]
    users: Counter[Hashable] = Counter(key for files in sizes for key in files)
    counted: set[Hashable] = set()
    for entry, judged, files in zip(listing.entries, known, sizes, strict=True):
        head = entry.head
        save = _save_record(head.commit, head.step, head.time, judged.score, judged.healthy, head.stats)
        saves[head.commit] = save
        save.path, save.reasons = entry.path, reasons[head.commit]
        save.own_bytes = sum(size for key, size in files.items() if users[key] == 1)
        save.shared_bytes = sum(files.values()) - save.own_bytes
        facts.checkpoint_bytes += sum(size for key, size in files.items() if key not in counted)
        counted.update(files)
        save.running_bytes, facts.environment = facts.checkpoint_bytes, head.environment
    facts.saves = [saves[commit] for commit in sorted(saves)]
    lowest_later = math.inf
    for save in reversed(facts.saves):
        save.abandoned = save.step > lowest_later
        lowest_later = min(lowest_later, save.step)


def _noting_media(facts: RunFacts, folder: Path) -> Iterator[Row]:
    """Yield the logged rows. Their texts and videos go into `facts` on the way."""
    videos: dict[Path, Video] = {}
    for row in logs.read(folder / logs.METRICS):
        for name, value in row.items():
            if type(value) is str:
                facts.texts[name] = row["step"], value
            elif type(value) is dict and type(value.get("video")) is str:
                # A run may be someone else's, and its report gets passed on: take no file from outside it.
                path = folder / logs.VIDEOS / Path(value["video"]).name
                if path.suffix == ".mp4" and path.is_file() and not path.is_symlink():
                    videos[path] = Video(name, row["step"], path)
        yield row
    facts.videos = list(videos.values())
