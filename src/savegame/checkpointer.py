"""What a training loop talks to."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from savegame.errors import CheckpointNotFoundError, SaveFailedError, SavegameError
from savegame.loop import registry, resuming
from savegame.loop.events import Listeners, Start
from savegame.loop.peers import Peers, RanksDisagreeError, world_size
from savegame.loop.pipeline import Pipeline, Save
from savegame.loop.report import ResumeReport
from savegame.loop.signals import SignalGuard
from savegame.policy import quantities
from savegame.policy.retention import Retention
from savegame.policy.triggers import Triggers
from savegame.run import Checkpoint, Run, as_score, open_source, stored
from savegame.snapshot.staging import Staging
from savegame.state.capture import Capture, check_items
from savegame.store import collector, durable, search

if TYPE_CHECKING:
    from savegame.loop.ranks.group import Group

log = logging.getLogger("savegame")

Every = int | str | timedelta


class Checkpointer:
    """Saves the items of `state` into a run directory as training goes on, and restores them in place.

    docs/guide.md describes the options. A step is always the number of steps completed.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: Every | Sequence[Every] | None = "10min",
        total: int | None = None,
        keep_last: int | None = 3,
        keep_best: int = 1,
        mode: Literal["max", "min"] = "max",
        keep_every: int | None = None,
        max_bytes: int | str | None = None,
        staging_bytes: int | str | None = None,
        device_staging_bytes: int | str | None = None,
        on_error: Literal["raise", "warn"] = "raise",
        check_health: bool = True,
        types: Iterable[type] = (),
        listeners: Iterable[Any] = (),
        signals: Iterable[int | str] | None = None,
        distributed: bool = True,
        rank_timeout: str | timedelta = "10min",
    ) -> None:
        self.directory = durable.absolute(directory)
        self.resumed: ResumeReport | None = None
        retention = Retention.parse(keep_last, keep_best, mode, keep_every, max_bytes)
        self._triggers = Triggers.parse(every, total, retention.keep_every)
        staging = Staging(_cap(staging_bytes, "staging_bytes"), _cap(device_staging_bytes, "device_staging_bytes"))
        if on_error not in ("raise", "warn"):
            raise ValueError(f'on_error must be "raise" or "warn", not {on_error!r}')
        self._types = (types,) if isinstance(types, type) else tuple(types)
        if not all(isinstance(cls, type) for cls in self._types):
            raise TypeError(f"types must be classes, not {types!r}")
        if not isinstance(rank_timeout, str | timedelta):
            raise TypeError(f'rank_timeout must be a duration such as "10min", not {rank_timeout!r}')
        timeout = quantities.seconds(rank_timeout, "rank_timeout")
        self._raises = on_error == "raise"
        self._check_health = bool(check_health)
        self._listeners = Listeners(listeners)
        self._signals = SignalGuard(signals, self._ask_attention)
        self._state = state
        self._pid = os.getpid()
        self._closed = False
        self._started = False
        self._failure: SaveFailedError | None = None
        self._attention = True  # sends the next `step` down the slow path
        self._step = 0
        self._due_step: float = 0
        self._deadline = 0.0
        self._group: Group | None = None
        if distributed and world_size() > 1:
            from savegame.loop.ranks import group

            self._group = group.Group(timeout, self._signals)
        self._peers = self._group or Peers()
        with ExitStack() as undo:
            undo.callback(self._peers.close)
            self._open(retention, staging, undo)
            undo.pop_all()
        registry.add(self.directory, self)
        self._run = Run(self.directory)
        if self._peers.rank:
            self._listeners.tell("_stand_by")  # they hear nothing else
        self._listeners = self._pipeline.listeners
        self._listeners.tell("opened", self._run, self._listeners.alert)

    def _open(self, retention: Retention, staging: Staging, undo: ExitStack) -> None:
        group = self._group
        with self._peers.together("to check its items"):
            check_items(self._state)
            capture = Capture(among_ranks=group is not None)
            encoded = capture.items(self._state)
            capture.check_separate()
        for reason in () if self._peers.rank else (reason for item in encoded.values() for reason in item.inexact):
            log.log(logging.INFO if reason.endswith("declared inexact") else logging.WARNING, "%s", reason)
        registry.close_holder_of(self.directory)
        listeners = Listeners(()) if self._peers.rank else self._listeners
        with self._peers.together("to open the run"):
            make = group.pipeline if group else partial(Pipeline, peers=self._peers)
            self._pipeline: Pipeline = make(
                self.directory, retention, staging, listeners, self._check_health, self._failed
            )
            undo.callback(self._pipeline.close)
        if group:
            group.check_run(self.directory, self._triggers, retention, self._raises)
        self._pipeline.sync()
        self._may_save = self._pipeline.empty
        if self._may_save:
            self._pipeline.start_new(encoded)

    def resume(
        self,
        *,
        start_from: str | os.PathLike[str] | Run | Checkpoint | None = None,
        required: bool = False,
        skip: Iterable[str] = (),
        allow_new: Iterable[str] = (),
    ) -> int:
        """Restore the run's newest usable checkpoint into the live objects and return its step, or 0 on a new run.

        `start_from` is another run or checkpoint, used only while this run is empty. `skip` names items or paths
        that keep their live values, and `allow_new` those that may be absent from the checkpoint.
        """
        request = self._request(skip, allow_new, healthy_only=self._check_health)
        self._prepare_restore()
        candidates = resuming.agreed(self._peers, lambda: resuming.newest_first(self._run))
        if not candidates and start_from is not None:
            candidates = resuming.agreed(self._peers, lambda: resuming.offered_by(open_source(start_from)))
            if not candidates:
                hint = search.runs_hint(getattr(open_source(start_from), "directory", None))
                raise CheckpointNotFoundError(f"start_from={start_from!r} holds no checkpoint.{hint}")
        if candidates:
            return self._restore(candidates, request)
        if required:
            hint = search.runs_hint(self.directory)
            raise CheckpointNotFoundError(f"{self.directory} holds no checkpoint, and required=True.{hint}")
        self._may_save = True
        self._start(0)
        return 0

    def rollback(self, to: int | Literal["best"], *, skip: Iterable[str] = (), allow_new: Iterable[str] = ()) -> int:
        """Restore an earlier checkpoint, commit it at once as the newest, and return its step."""
        request = self._request(skip, allow_new, healthy_only=False)
        if isinstance(to, str) and to != "best":
            raise ValueError(f'rollback takes a step or "best", not {to!r}')
        self._prepare_restore()
        step = self._restore(resuming.agreed(self._peers, lambda: [resuming.named(self._run, to)]), request)
        assert self.resumed
        self.save(step, meta=self.resumed.checkpoint.meta or None)
        self.wait()
        return step

    def _carry_on(self, step: int) -> None:
        """For an adapter that closed this run itself and whose objects have only moved on since: restore nothing."""
        self._prepare_restore()
        if latest := self._run.latest:
            items = [name for name in self._state if name in stored(latest).items]
            self._pipeline.start_from(ResumeReport(latest, items), self._state)
        self._may_save = True
        self._start(step)

    def _request(self, skip: Iterable[str], allow_new: Iterable[str], *, healthy_only: bool) -> resuming.Request:
        patterns = quantities.names(skip, "skip"), quantities.names(allow_new, "allow_new")
        return resuming.Request(self._state, self._types, *patterns, healthy_only)

    def _prepare_restore(self) -> None:
        self._check_open()
        check_items(self._state)
        self.wait()
        self._may_save, self._attention, self._due_step = False, True, 0  # until it has succeeded
        with self._peers.together("to fetch the run"):
            if self._listeners.fetch(self.directory):
                self._pipeline.rescan()
        self._pipeline.sync()

    def _restore(self, candidates: Sequence[resuming.Candidate], request: resuming.Request) -> int:
        with collector.paused():
            report = resuming.restore_first(candidates, request, self._peers)
            self._pipeline.start_from(report, self._state)
        self.resumed, self._may_save = report, True
        if self._peers.rank == 0:
            log.log(logging.INFO if report.exact and not report.changed else logging.WARNING, "%s", report)
        self._start(report.step)
        return report.step

    def _start(self, step: int) -> None:
        self._started = True
        self._pipeline.record_run_id()
        self._listeners.tell("resumed", Start(self._run, self._pipeline.run_id, step, self.resumed))
        self._arm(step)

    def _arm(self, step: int, stall_seconds: float = 0) -> None:
        self._step, self._due_step = step, self._triggers.due_step(step)
        self._deadline = monotonic() + self._triggers.interval(stall_seconds, self._pipeline.write_seconds)
        if self._group:
            self._group.schedule.deadline = self._deadline

    def step(self, step: int, *, score: float | None = None, meta: Any = None) -> bool:
        """A safe point: the live objects are as they should be after `step` steps. Saves if a trigger fires."""
        if type(step) is not int:
            step = quantities.count(step, "step", least=0)
        if score is None and self._step <= step < self._due_step and not self._attention:
            if monotonic() < self._deadline:
                self._step = step
                return False
        if self._group:  # `_attention` stays set, since every call is counted
            return self._consider_with(self._group, step, score, meta)
        return self._consider(step, self._score(score), meta)

    def _consider(self, step: int, score: float | None, meta: Any) -> bool:
        self._attention = False
        try:
            final = self._enter(step)
        except BaseException:
            self._attention = True
            raise
        if self._signals.pending is not None:
            self._preempt(Save(step, score, meta, final, audit_all=True))
        self._raise_failure()
        if step < self._due_step and monotonic() < self._deadline and not self._enters_best(score):
            return False
        self._submit(Save(step, score, meta, final))
        return True

    def _consider_with(self, group: Group, step: int, score: Any, meta: Any) -> bool:
        """Every branch depends only on what all ranks know alike, so they all take the same."""
        scored = score is not None
        if not scored and self._step <= step < self._due_step:
            if not (orders := group.schedule.enter()):
                self._step = step
                return False
            final = self._enter(step)
        else:
            score, final = self._score(score), self._enter(step)
            orders = group.schedule.enter(scored)
        if orders:
            self._obey(group, orders, Save(step, score, meta, final))
        if step < self._due_step and "save" not in orders:
            if not (scored and group.is_best(score, step, self._enters_best, self._listeners)):
                return False
        self._submit(Save(step, score, meta, final))
        return True

    def _obey(self, group: Group, orders: Mapping[str, int], save: Save) -> None:
        if "stop" in orders:
            self._signals.pending, group.stopping = self._signals.pending or orders["stop"], True
            self._preempt(replace(save, audit_all=True))
        if "fail" in orders:
            self.wait()

    def _enter(self, step: int) -> bool:
        """Move on to `step`, and tell whether that reaches the total."""
        self._check_open()
        if not self._may_save:
            raise SavegameError(
                f"{self.directory} already has checkpoints, or restoring failed. Call resume() or rollback() "
                "before saving, or use a new directory."
            )
        if not self._started:
            self._start(0)
        before, self._step = self._step, quantities.count(step, "step", least=0)
        if step < before:
            log.warning("The step went back from %d to %d. Does the loop start at what resume() returns?", before, step)
            self._due_step = self._triggers.due_step(step)
        return self._triggers.is_final(before, step)

    def _preempt(self, save: Save) -> None:
        self._pipeline.wait()
        self._failure = None  # it was reported as an alert, and this save takes its place
        self._submit(save)
        self.wait()
        raise self._signals.interruption(self._pipeline.committed_step)

    def _enters_best(self, score: float | None) -> bool:
        pipeline = self._pipeline
        if score is None or not pipeline.retention.enters_best(score, pipeline.keeper.best()):
            return False
        pipeline.wait()  # the save in flight may have a better one
        return pipeline.retention.enters_best(score, pipeline.keeper.best())

    def _score(self, score: Any) -> float | None:
        value = None if score is None else as_score(score)
        if value is not None and not math.isfinite(value):
            if not (self._group and math.isnan(value)):  # that is how a rank says that it has none
                log.warning("The score %s is ignored.", value)
            return None
        return value

    def save(
        self, step: int, *, score: float | None = None, meta: Any = None, final: bool = False, hold: bool = False
    ) -> None:
        """Take a snapshot now and write it in the background. `hold` keeps it until it gets a score."""
        step, score = quantities.count(step, "step", least=0), self._score(score)
        final = self._enter(step) or bool(final)
        save = Save(step, score, meta, final, bool(hold) and score is None)
        if self._group:
            self._obey(self._group, self._group.schedule.enter(), save)
        elif self._signals.pending is not None:
            self._preempt(replace(save, audit_all=True))
        self._submit(save)

    def _submit(self, save: Save) -> None:
        started = monotonic()
        self._pipeline.wait()
        self._raise_failure()
        with collector.paused():
            self._pipeline.submit(save, self._state, started)
        self._arm(save.step, monotonic() - started)

    def wait(self) -> None:
        """Return once every save is durable and retention has run."""
        if os.getpid() == self._pid:
            self._pipeline.wait()
            self._raise_failure()

    def close(self) -> None:
        """Finish what is in flight and give up the run. Takes no new snapshot."""
        if self._closed or os.getpid() != self._pid:
            return
        pipeline = self._pipeline
        pipeline.wait()
        self._closed, self._attention, self._due_step = True, True, 0
        try:
            self._listeners.tell("closed")
            if pipeline.has_committed:
                pipeline.retain()  # listeners have let go, and late scores may have come in
        finally:
            pipeline.close()
            self._peers.close()
            registry.remove(self)
            self._signals.uninstall()
        if self._step > pipeline.committed_step and self._peers.rank == 0:
            log.warning(
                "Closing %s with %d steps unsaved, from step %d to %d.",
                *(self.directory, self._step - pipeline.committed_step, pipeline.committed_step, self._step),
            )
        self._raise_failure()

    def __enter__(self) -> Checkpointer:
        self._check_open()
        self._signals.install()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        try:
            self.close()
        except SaveFailedError:
            if error is None:  # otherwise the alert must do: the error in flight is the one to see
                raise
        finally:
            self._signals.uninstall()
        if self._signals.pending is not None and not isinstance(error, SystemExit | KeyboardInterrupt):
            raise self._signals.interruption(self._pipeline.committed_step, error) from error

    def _check_open(self) -> None:
        if self._closed:
            raise SavegameError(f"This Checkpointer of {self.directory} is closed.")
        if os.getpid() != self._pid:
            raise SavegameError("A Checkpointer only works in the process that made it, and not in a forked child.")

    def _ask_attention(self) -> None:
        self._attention = True

    def _failed(self, error: SaveFailedError) -> None:
        if self._raises or isinstance(error, RanksDisagreeError):
            self._failure = error
            self._attention = True
            if self._group:
                self._group.schedule.announce_failure()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            error, self._failure = self._failure, None
            if self._group:
                self._group.schedule.deadline = self._deadline  # this may be the call that it had come for
            raise error


def _cap(value: int | str | None, name: str) -> int | None:
    return None if value is None else quantities.size(value, name, least=0)
