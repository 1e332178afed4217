"""Where each run of a sweep stands, and the settings in which the runs differ."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from savegame.errors import SavegameError
from savegame.listeners.logger.values import flatten
from savegame.run import Checkpoint, Run
from savegame.store import catalog, keeper, locks, logs


@dataclass
class RunSummary:
    """One run's row in the listing of a sweep, which is a folder of runs."""

    name: str  # its path below the sweep's folder
    path: Path
    state: str = "unreadable"
    step: int | None = None  # of the newest checkpoint
    best_score: float | None = None
    best_step: int | None = None
    checkpoints: int = 0
    bytes: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted name
    problems: list[str] = field(default_factory=list)


def summarise(run: Run, folder: Path) -> RunSummary:
    """Summarise a run. What cannot be read goes into `problems`: one bad run must not hide the others."""
    summary = RunSummary(run.directory.relative_to(folder).as_posix(), run.directory)
    try:
        summary.settings = flatten(run.config)
    except SavegameError as error:
        summary.problems.append(str(error))
    try:
        summary.bytes = sum(keeper.sizes_under(run.directory).values())
        checkpoints, best = run.checkpoints, run.best
        latest = checkpoints[-1] if checkpoints else None
        summary.checkpoints, summary.step = len(checkpoints), latest.step if latest else None
        if best:
            summary.best_score, summary.best_step = best.score, best.step
        summary.state = _state(run.directory, latest)
    except (SavegameError, OSError) as error:
        summary.problems.append(str(error))
    return summary


def _state(directory: Path, latest: Checkpoint | None) -> str:
    if locks.has_writer(directory):
        return "running"
    if catalog.scan(directory).unreadable:
        return "damaged"
    if latest and not latest.healthy:
        return "diverged"
    if latest and latest.final:
        return "finished"
    events = [row for row in logs.read(directory / logs.FOLDER / logs.EVENTS) if row.get("event") in ("start", "end")]
    if not events:
        return "stopped"
    return "killed" if events[-1]["event"] == "start" else str(events[-1].get("status"))


def differing(runs: Sequence[RunSummary]) -> list[str]:
    """Return the settings that are not the same in all runs. A run that recorded none has no say."""
    configured = [run for run in runs if run.settings]
    names = dict.fromkeys(name for run in configured for name in run.settings)
    return [name for name in names if len({identity(run, name) for run in configured}) > 1]


def identity(run: RunSummary, setting: str) -> str | None:
    """Return a key for a setting's value, or None if it is not set. NaN equals NaN, and 1 equals 1.0."""
    if setting not in run.settings:
        return None
    value = run.settings[setting]
    return json.dumps(int(value) if type(value) is float and value.is_integer() else value, sort_keys=True)


def text_of(run: RunSummary, setting: str) -> str:
    if setting not in run.settings:
        return "-"
    return str(run.settings[setting])
