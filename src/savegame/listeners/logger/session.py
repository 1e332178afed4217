"""One process's stretch of a run, from its start or resume until the Checkpointer closes."""

from __future__ import annotations

import atexit
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from savegame.errors import Interrupted
from savegame.format.names import printable
from savegame.listeners.logger import history, summary, values, video
from savegame.listeners.logger.artifacts import Artifacts
from savegame.listeners.logger.backend import Backend, BackendFeed
from savegame.listeners.logger.to_tensorboard import TensorBoard
from savegame.listeners.logger.to_wandb import WandB
from savegame.listeners.worker import Worker
from savegame.loop import registry
from savegame.loop.deadline import BRIEF_SECONDS, Deadline
from savegame.loop.events import Alert, Start, warn_unfinished
from savegame.policy.clock import RunClock
from savegame.policy.quantities import format_duration, format_size
from savegame.run import Checkpoint, Run
from savegame.store import durable, logs
from savegame.store.logs import Row

log = logging.getLogger("savegame")

_CATCH_UP_SECONDS = 2.0  # the longest that a commit waits for videos and back ends
_WAITING_VIDEOS = 2
_SAVE_STATS = ("stall_seconds", "write_seconds", "bytes_written", "bytes_total")


@dataclass
class LoggerOptions:
    """What a Logger was given."""

    settings: dict[str, Any]
    name: str | None
    notes: str | None
    tags: list[str]
    tensorboard: bool
    wandb: dict[str, Any] | None
    artifacts: dict[str, list[str]]
    summary: bool
    follows_checkpoints: bool = True  # False where a script resumes by its own means, so step 0 says nothing


@dataclass
class _Totals:
    """The figures for the summary at the end."""

    began: float = field(default_factory=time.monotonic)
    first_step: int = 0
    saves: int = 0
    stall_seconds: float = 0
    bytes_written: int = 0
    alerts: int = 0
    last: Row = field(default_factory=dict)


class Session:
    """The files and back ends that a Logger has open for one Checkpointer."""

    def __init__(
        self, options: LoggerOptions, run: Run, alert: Callable[[str, str], None], deadline: Deadline, clock: RunClock
    ) -> None:
        self._deadline, self._clock = deadline, clock
        self.options, self.run, self._raise_alert = options, run, alert
        self.name = options.name or run.directory.name
        self.folder = run.directory / logs.FOLDER
        self.started = self.closed = False
        self.changed: dict[str, tuple[Any, Any]] = {}
        self.artifacts: Artifacts | None = None
        self._step = 0
        self._totals = _Totals()
        self._metrics = history.Metrics(self.folder, self._dropped)
        self._saves: dict[int, Row] = {}  # by step, those that lead up to this start
        self._events = history.JsonLines(self.folder / logs.EVENTS)
        self._videos = Worker("videos", lambda error: alert("video", f"A video could not be written: {error}"))
        self._feed: BackendFeed | None = None
        self._board: TensorBoard | None = None
        self._wandb: WandB | None = None
        self._close_at_exit = partial(registry.close_holder_of, run.directory)

    @contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        """Log a failure in the block as a warning, so that one part's failure leaves the others working."""
        try:
            yield
        except Exception as error:
            log.warning("%s failed: %r", what, error, exc_info=log.isEnabledFor(logging.DEBUG))

    def _event(self, kind: str, step: int, /, **facts: Any) -> None:
        self._events.append({"event": kind, "step": step, "time": self._clock.now(), **facts})

    def start(self, start: Start) -> None:
        """Take the logs back to the start's step, and record the start. A rollback calls this again."""
        first, self.started = not self.started, True
        self._step = self._totals.first_step = start.step
        self._totals.last = {}
        events: list[Row] = []
        with self._optional(f"Reading {self._events.path}"):
            events = list(logs.read(self._events.path))
        self._saves = {
            event["step"]: event for event in events if event.get("event") == "save" and event["step"] <= start.step
        }
        if first:
            with self._optional("Storing the config"):
                self._store_settings()
            self._connect(start, events)
        with self._optional(f"Taking {self.folder} back to step {start.step}"):
            self._videos.wait()
            history.remove_leftovers(self.folder)
            self._clock.pass_by(self._metrics.last_time())
            self._metrics.rewind(*self._cut(start, events))
        report, options = start.report, self.options
        if report and start.step not in self._saves and report.checkpoint.path.parent == self.run.directory:
            self._record_save(report.checkpoint)  # the kill came between its commit and its line
        self._event(
            "start",
            start.step,
            name=self.name,
            notes=options.notes,
            tags=options.tags,
            commit=report and report.checkpoint.commit,
            exact=report and report.exact,
            changed=self.changed if first else {},
            overwritten={path: [repr(live), repr(saved)] for path, live, saved in report.overwritten} if report else {},
            wandb_id=self._wandb.run.id if self._wandb and not self._wandb.run.disabled else None,
        )
        if options.summary and first:
            how = f"resumes at step {start.step:,}" if report else "starts"
            summary.show(f"{self.name} {how}", self._start_rows(start))

    def _cut(self, start: Start, events: list[Row]) -> tuple[float, float]:
        """Return the step and the time that the metrics go back to."""
        if start.report is None:
            return (-1 if self.options.follows_checkpoints else math.inf), -math.inf
        checkpoint = start.report.checkpoint
        saves = [event for event in events if event.get("event") == "save" and event["step"] == checkpoint.step]
        if saves and not any(save.get("commit") == checkpoint.commit for save in saves):
            return checkpoint.step, min(checkpoint.time, saves[-1]["time"])  # a copy that `savegame rollback` made
        return checkpoint.step, checkpoint.time

    def _dropped(self, step: int, staying: list[Row]) -> None:
        """Tell the back ends that the history has lost its rows from `step` on."""
        if self._feed:
            saves = [_save_row(event) for saved, event in sorted(self._saves.items()) if saved >= step]
            self._feed.put("rewind", step, [*staying, *saves])

    def _store_settings(self) -> None:
        path, settings = self.folder / logs.CONFIG, self.options.settings
        if not settings:
            return
        with suppress(FileNotFoundError, ValueError):
            if isinstance(before := json.loads(path.read_bytes()), dict):
                self.changed = values.changes(before, settings)
        if self.changed:
            lines = (printable(f"{name}: {old!r} -> {new!r}") for name, (old, new) in self.changed.items())
            log.warning("Settings changed since the last start:\n  %s", "\n  ".join(lines))
        self._write_settings()

    def _write_settings(self) -> None:
        if settings := self.options.settings:
            durable.make_directory(self.folder)
            durable.replace_file(self.folder / logs.CONFIG, f"{json.dumps(settings, indent=2)}\n".encode())

    def _connect(self, start: Start, events: list[Row]) -> None:
        """Start TensorBoard's writer and W&B, as far as they are wanted."""
        options = self.options
        if options.tensorboard:
            with self._optional("Starting TensorBoard's writer"):
                self._board = TensorBoard(self.folder, start.step, options.settings)
        if options.wandb is not None:
            earlier = next((event["wandb_id"] for event in reversed(events) if event.get("wandb_id")), None)
            ours = {"name": self.name, "notes": options.notes, "tags": options.tags, "dir": str(self.folder)}
            with self._optional("Starting W&B"):
                self._wandb = WandB({**ours, **options.wandb}, options.settings, earlier, start.run_id[:16])
                self.artifacts = Artifacts(
                    self._wandb, self.run, self.name, options.artifacts, self._raise_alert, self._deadline
                )
                atexit.register(self._close_at_exit)  # registered after W&B's own teardown, so it runs before that
        backends: list[Backend] = [backend for backend in (self._board, self._wandb) if backend is not None]
        if backends:
            self._feed = BackendFeed(backends)

    def _start_rows(self, start: Start) -> dict[str, str | None]:
        report, wandb = start.report, self._wandb.run if self._wandb else None
        return {
            "folder": str(self.run.directory),
            "from": f"{report.checkpoint.path.name}, {'' if report.exact else 'in'}exactly" if report else None,
            "config": summary.listing(self.options.settings),
            "changed": ", ".join(self.changed),
            "tags": ", ".join(self.options.tags),
            "TensorBoard": str(self._board.folder) if self._board else None,
            "W&B": wandb and (f"{wandb.id} (offline)" if wandb.offline or wandb.disabled else wandb.url),
        }

    def row(self, row: Row) -> None:
        self._metrics.append(row)
        self._step = row["step"]
        self._totals.last.update(row)
        if self.closed:
            self._metrics.close()
        elif self._feed:
            self._feed.put("row", row)

    def video(self, row: Row, name: str, file: str, source: np.ndarray | bytes, fps: float) -> None:
        def job() -> None:
            video.write(source, self.folder / logs.VIDEOS / file, fps)
            if self._feed:
                self._feed.put("video", name, self.folder / logs.VIDEOS / file, row["step"])

        self._metrics.append({**row, name: {"video": f"{logs.VIDEOS}/{file}"}})
        if self.closed:
            self._metrics.close()
            return job()
        if self._videos.waiting >= _WAITING_VIDEOS:  # raw frames are large
            self._videos.wait()
        return self._videos.submit(job)

    def catch_up(self) -> None:
        """Put all that was logged on the disk. A resume never logs again what came before its checkpoint."""
        self._recover_files()
        seconds = BRIEF_SECONDS if self._deadline.is_stopping else _CATCH_UP_SECONDS
        until, encoded = time.monotonic() + seconds, threading.Event()
        self._videos.submit(encoded.set)
        encoded.wait(seconds)
        if self._feed:
            self._feed.wait(max(0, until - time.monotonic()))
        self._metrics.sync()
        self._events.sync()

    def _recover_files(self) -> None:
        """Write the open files into a new folder, if theirs was deleted or moved."""
        with self._optional(f"Making {self.folder} again"):
            if any([self._metrics.recover(), self._events.recover()]):
                self._write_settings()
                if self._feed:
                    self._feed.put("recover")

    def committed(self, checkpoint: Checkpoint) -> None:
        event, totals = self._record_save(checkpoint), self._totals
        totals.saves += 1
        totals.stall_seconds += event["stall_seconds"]
        totals.bytes_written += event["bytes_written"]
        if self.artifacts:
            self.artifacts.committed(checkpoint)

    def _record_save(self, checkpoint: Checkpoint) -> Row:
        stats = {name: checkpoint.stats.get(name, 0) for name in _SAVE_STATS}
        if checkpoint.score is not None:
            stats["score"] = checkpoint.score
        facts = {"commit": checkpoint.commit, "final": checkpoint.final, "healthy": checkpoint.healthy}
        event = {"event": "save", "step": checkpoint.step, "time": checkpoint.time, **facts, **stats}
        self._events.append(event)
        if self._feed:
            self._feed.put("row", _save_row(event))
        return event

    def alert(self, alert: Alert) -> None:
        self._totals.alerts += 1
        self._event("alert", self._step, kind=alert.kind, message=alert.message)
        if self._feed:
            self._feed.put("alert", alert)

    def close(self, error: BaseException | None) -> None:
        """Finish all work and record the end. `error` is what ends the run, if anything does."""
        atexit.unregister(self._close_at_exit)
        if self._wandb and isinstance(error, Interrupted):
            self._wandb.mark_preempted()  # first, since the deadline may cut off what follows
        if not self._videos.stop(self._deadline):
            warn_unfinished("Encoding videos")
        if self.artifacts:
            with self._optional("Uploading to W&B"):
                self.artifacts.close()
        if self._feed and not self._feed.stop(self._deadline):
            warn_unfinished("Passing on the last metrics")
        self._feed, self.artifacts, self.closed = None, None, True
        status = _status(error)
        if self.started:
            self._event("end", self._step, status=status, seconds=time.monotonic() - self._totals.began)
        self._metrics.close()
        self._events.close()
        if self._board:
            with self._optional("Closing TensorBoard's file"):
                self._board.close()
        if self._wandb:
            with self._optional("Finishing the W&B run"):
                self._wandb.close(error, self._deadline)
        if self.options.summary and self.started:
            how = f"failed with {type(error).__name__}" if status == "failed" else status
            summary.show(f"{self.name} {how}", self._end_rows())

    def _end_rows(self) -> dict[str, str | None]:
        totals, latest, best = self._totals, self.run.latest, self.run.best
        seconds = time.monotonic() - totals.began
        last = history.values_of(totals.last)
        return {
            "ran": f"{format_duration(seconds)}, from step {totals.first_step:,}",
            "latest": f"step {latest.step:,}" if latest else None,
            "best": f"{best.score:.6g} at step {best.step:,}" if best else None,
            "saves": f"{totals.saves}, which wrote {format_size(totals.bytes_written)} and stalled training for "
            f"{format_duration(totals.stall_seconds)} ({totals.stall_seconds / max(seconds, 1e-9):.2%})"
            if totals.saves
            else None,
            **{
                mode: summary.listing({k[len(mode) + 1 :]: v for k, v in last.items() if k.startswith(f"{mode}/")})
                for mode in ("train", "eval")
            },
            "alerts": f"{totals.alerts}, in {Path(logs.FOLDER, logs.EVENTS)}" if totals.alerts else None,
        }


def _save_row(event: Row) -> Row:
    numbers = {f"save/{name}": event[name] for name in (*_SAVE_STATS, "score") if name in event}
    return {"step": event["step"], "time": event["time"], **numbers}


def _status(error: BaseException | None) -> str:
    if isinstance(error, Interrupted | KeyboardInterrupt):
        return "interrupted"
    return "finished" if error is None or (isinstance(error, SystemExit) and not error.code) else "failed"
