"""What a training loop talks to."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from time import monotonic
from types import FrameType
from typing import Any, Literal

from savegame.errors import CheckpointNotFoundError, SaveFailedError, SavegameError
from savegame.format.manifest import META_ITEM, ProgramPosition
from savegame.loop import candidates, exit_status, registry, resuming
from savegame.loop.announcement import Announcement
from savegame.loop.arguments import cap, check_settings, classes, coordinator_for, finite_score
from savegame.loop.coordinator import FAIL, SAVE, STOP, Orders
from savegame.loop.deadline import Deadline
from savegame.loop.events import Listeners, Start
from savegame.loop.experiment import Experiment
from savegame.loop.failures import Failures
from savegame.loop.phases import Phase
from savegame.loop.pipeline import Pipeline, PipelineOptions, Save
from savegame.loop.report import ResumeReport
from savegame.loop.signals import SignalGuard
from savegame.policy import quantities
from savegame.policy.retention import STORED, Retention, Stored, given_rules
from savegame.policy.triggers import Triggers
from savegame.run import Checkpoint, Run, source_of, stored
from savegame.snapshot.staging import Staging
from savegame.state.census.entrances import Surrounded
from savegame.state.checks import are_same_items, check_items
from savegame.state.start.baseline import Baseline
from savegame.state.tracker import Tracker
from savegame.store import collector, durable, search

log = logging.getLogger("savegame")

Every = int | str | timedelta


class Checkpointer:
    """The writer of a run: it saves the items of `state` as training goes on, and restores them in place.

    Args:
        directory: The run's folder. It is made if it does not exist.
        state: The live objects to save, by name.
        every: When `step` saves: a number of steps, a duration such as "30s", "auto", a list of these, or None.
        total: The last step. The call of `step` that reaches it takes the final checkpoint.
        keep_last: How many of the newest checkpoints to keep, or None for all. This rule and the next four stay
            as the run has them until you give another. A new run keeps the last 3 and the best, by "max".
        keep_best: How many of the best-scoring checkpoints to keep.
        mode: Whether the highest or the lowest score is the best.
        keep_every: Save at each multiple of this step, and keep that checkpoint for good.
        max_bytes: A disk budget for the run's folder, such as "50GB".
        staging_bytes: A cap on a snapshot's host memory. The default is a quarter of what is available.
        device_staging_bytes: Stage snapshots on each GPU, in up to this much memory. By default only a save that
            would stall 1% of the time does so, in a quarter of what is spare.
        on_error: Whether a failed save raises `SaveFailedError` at a later call, or only warns.
        check_health: Mark a checkpoint as unhealthy if a weight has turned NaN or infinite. `resume` skips those.
        types: Classes that a resume may build, beyond those that the live objects show.
        max_replay: How long a resume may spend on replaying simulators whose state cannot be read, such as Box2D.
        listeners: Objects that hear of every commit, such as a `Logger` or a `Mirror`.
        signals: The signals that save and stop the run in a `with` block. The default is SIGTERM, SIGUSR1 and SIGINT.
        grace_period: How long after a signal the listeners may take, such as "25s".
        distributed: Span all ranks of torch's process group, or all processes of `jax.distributed`, if there are any.
        rank_timeout: How long rank 0 waits for another rank.

    Attributes:
        resumed: The report of the last resume or rollback. It is None on a new run.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: Every | Sequence[Every] | None = "10min",
        total: int | None = None,
        keep_last: int | Stored | None = STORED,
        keep_best: int | Stored = STORED,
        mode: Literal["max", "min"] | Stored = STORED,
        keep_every: int | Stored | None = STORED,
        max_bytes: int | str | Stored | None = STORED,
        staging_bytes: int | str | None = None,
        device_staging_bytes: int | str | None = None,
        on_error: Literal["raise", "warn"] = "raise",
        check_health: bool = True,
        types: Iterable[type] = (),
        max_replay: str | timedelta = "10min",
        listeners: Iterable[Any] = (),
        signals: Iterable[int | str] | None = None,
        grace_period: str | timedelta | None = None,
        distributed: bool = True,
        rank_timeout: str | timedelta = "10min",
    ) -> None:
        self.directory = durable.absolute(directory)
        self.resumed: ResumeReport | None = None
        rules = given_rules(keep_last, keep_best, mode, keep_every, max_bytes)
        self._given_triggers = Triggers.parse(every, total)
        self._triggers = self._given_triggers.and_every(Retention().but(rules).keep_every)
        staging = Staging(cap(staging_bytes, "staging_bytes"), cap(device_staging_bytes, "device_staging_bytes"))
        if on_error not in ("raise", "warn"):
            raise ValueError(f'on_error must be "raise" or "warn", not {on_error!r}')
        self._types, self._max_replay = classes(types), quantities.seconds(max_replay, "max_replay")
        timeout = quantities.seconds(rank_timeout, "rank_timeout")
        grace_seconds = None if grace_period is None else quantities.seconds(grace_period, "grace_period")
        self._check_health = bool(check_health)
        self._listeners = Listeners(listeners)
        self._signals = SignalGuard(signals)
        self._state = state
        self._phase: Phase | None = state.phase if isinstance(state, Surrounded) else None
        self._pid = os.getpid()
        self._always_scripts: tuple[str, ...] = ()
        self._whole_items: tuple[str, ...] = ()
        self._closed = self._started = False
        self._step = 0
        self._due_step: float = 0  # of the next step trigger; 0 sends every `step` down the slow path
        self._coordinator = coordinator_for(self._signals, distributed, timeout)
        self._failures = Failures(self._coordinator, raises=on_error == "raise")
        self._announcement = Announcement(self.directory, self._triggers.total, self._coordinator.is_leader)
        with ExitStack() as undo:
            undo.callback(self._coordinator.close)
            self._open(rules, staging, undo)
            undo.pop_all()
        registry.add(self.directory, self)
        self._run = Run(self.directory)
        if not self._coordinator.is_leader:
            self._listeners.stand_by()
        self._listeners = self._pipeline.listeners
        self._listeners.open(self._run, Deadline(grace_seconds, self._signals.signalled_at), self._pipeline.clock)

    def _open(self, rules: Mapping[str, Any], staging: Staging, undo: ExitStack) -> None:
        """Check the items, record their baseline, and take the run directory. `undo` gives it up on a failure."""
        self._tracker = Tracker(self._state, among_ranks=self._coordinator.count > 1, watches=True)
        self._tracker.allow_replay(self._max_replay)
        with self._coordinator.together("to check its items"), collector.paused():
            check_items(self._state)
            encoded = self._tracker.begin(is_trial=isinstance(self._state, Surrounded))
        self._announcement.inspect(encoded)
        earlier = registry.holder_of(self.directory)
        if isinstance(earlier, Checkpointer) and are_same_items(earlier._state, self._state):
            self._tracker.baseline = earlier._tracker.baseline  # the objects have been trained since
        registry.close_holder_of(self.directory)
        listeners = self._listeners if self._coordinator.is_leader else Listeners(())
        options = PipelineOptions(self.directory, rules, staging, listeners, self._check_health, self._failures.note)
        with self._coordinator.together("to open the run"):
            self._pipeline: Pipeline = self._coordinator.open_pipeline(options)
            undo.callback(self._pipeline.close)
        self._pipeline.begin(self._tracker)
        self._coordinator.check_run(self.directory, self._triggers, Retention().but(rules), self._failures.raises)
        self._sync()
        self._may_save = self._pipeline.empty
        if self._may_save:
            self._pipeline.start_new(encoded)
            self._announcement.warn_of_gaps()

    def _sync(self) -> None:
        """Learn what the run holds, and the rules that it has stored."""
        self._pipeline.sync()
        self._triggers = self._given_triggers.and_every(self._pipeline.retention.keep_every)
        self._coordinator.keeps_best = self._pipeline.retention.keep_best > 0

    def resume(
        self,
        *,
        start_from: str | os.PathLike[str] | Run | Checkpoint | None = None,
        required: bool = False,
        skip: Iterable[str] = (),
        allow_new: Iterable[str] = (),
        settings: Literal["saved", "script"] | None = None,
    ) -> int:
        """Restore the newest usable checkpoint into the live objects and return its step, or 0 on a new run.

        Args:
            start_from: Another run or checkpoint, which is used only while this run is empty.
            required: Raise `CheckpointNotFoundError` if there is nothing to resume.
            skip: Items or dotted paths that keep their live values. `*` matches anything.
            allow_new: Items or dotted paths that may be absent from the checkpoint. With "seed" or "program", a start
                goes on that would be refused as another experiment.
            settings: By default an edited setting holds, such as a rate. With "saved" it does not. With "script",
                so does any that differs from the run's first start, even if nothing shows that it was edited.
        """
        request = self._request(skip, allow_new, healthy_only=self._check_health)
        check_settings(settings)
        self._prepare_restore(rewinds_logs=True)
        self._tracker.baseline.settings.choose(settings, self._always_scripts)
        offered = candidates.for_resume(self._run, start_from, self._coordinator)
        phase = self._phase or Phase()
        if self._phase and not self._started:
            offered = phase.choose(offered, self.directory)
            self._pipeline.position = ProgramPosition(phase.number, phase.first)
            self._pipeline.files.is_phase, self._pipeline.files.is_past = True, phase.is_past
        if offered:
            with self._coordinator.together("to check its experiment"):
                if self._coordinator.is_leader and not self._started:
                    resuming.check_experiment(self._experiment(), offered, request)
        if phase.is_past:
            step = self._restore(offered, replace(request, healthy_only=False)) if offered else phase.first
            self._pipeline.files.pass_by(phase.later, step, request.skip)
            return step
        if offered:
            return self._restore(offered, request)
        if phase.before is not None:
            self._pipeline.follow(phase.before, phase)
            self._pipeline.files.follow(source_of(phase.before, self._coordinator.rank), phase.first)
        elif required:
            hint = search.runs_hint(self.directory)
            raise CheckpointNotFoundError(f"{self.directory} holds no checkpoint, and required=True.{hint}")
        else:
            self._pipeline.files.found_no_checkpoint()
        self._may_save = True
        self._start(phase.first)
        return phase.first

    def rollback(self, to: int | Literal["best"], *, skip: Iterable[str] = (), allow_new: Iterable[str] = ()) -> int:
        """Restore an earlier checkpoint, commit it at once as the newest, and return its step.

        `to` is a step or "best". `skip` and `allow_new` are as for `resume`.
        """
        request = replace(self._request(skip, allow_new, healthy_only=False), method=None)
        if isinstance(to, str) and to != "best":
            raise ValueError(f'rollback takes a step or "best", not {to!r}')
        self._prepare_restore()
        step = self._restore(candidates.for_rollback(self._run, to, self._coordinator), request)
        assert self.resumed
        checkpoint = self.resumed.checkpoint
        self.save(step, meta=checkpoint.meta if META_ITEM in stored(checkpoint).items else None)
        self.wait()
        return step

    def _carry_on(self, step: int) -> None:
        """Go on from the run's newest checkpoint with the live objects as they are."""
        self._prepare_restore()
        if latest := self._run.latest:
            items = [name for name in self._state if name in stored(latest).items]
            self._tracker.carry_on(source_of(latest, self._coordinator.rank))
            self._pipeline.files.carry_on(source_of(latest, self._coordinator.rank), self._tracker)
            self._pipeline.start_from(report := ResumeReport(latest, items), self._tracker.look().items)
            self._pipeline.seeds, self._started = held_announcement(self).begin(report), True
        self._may_save = True
        self._start(step)

    def _request(self, skip: Iterable[str], allow_new: Iterable[str], *, healthy_only: bool) -> resuming.RestoreRequest:
        patterns = quantities.names(skip, "skip"), quantities.names(allow_new, "allow_new")
        return resuming.RestoreRequest(
            self._tracker, self.directory, self._pipeline.files, self._types, *patterns, healthy_only, self._whole_items
        )

    def _prepare_restore(self, *, rewinds_logs: bool = False) -> None:
        """Finish the save in flight, fetch the run from any mirror, and refuse saves until a restore succeeds."""
        self._check_open()
        check_items(self._state)
        self.wait()
        self._may_save, self._due_step = False, 0  # until it has succeeded
        with self._coordinator.together("to fetch the run"):
            if self._listeners.fetch(self.directory):
                self._pipeline.rescan()
        self._sync()
        if not self._started and self._tracker.baseline.is_now:  # the script may have set more up since
            with self._coordinator.together("to check its items"), collector.paused():
                self._tracker.begin()
                self._pipeline.begin(self._tracker)
        if givens := self._tracker.baseline.givens:
            givens.leave_out(self._pipeline.files.outputs(is_notebook=givens.is_notebook))
        digests = self._coordinator.from_first(givens.digests if givens else {}, "to compare its start")
        if givens:  # a checkpoint has only those of rank 0, and a rank's number may be in its arguments or configs
            givens.digests = digests
        self._pipeline.files.prepare(self._tracker, rewinds=rewinds_logs)
        self._announcement.read_seeds(self._tracker.baseline)

    def _restore(self, offered: Sequence[candidates.Candidate], request: resuming.RestoreRequest) -> int:
        """Restore the first usable candidate, start training from it, and return its step."""
        with collector.paused():
            report, weights = resuming.restore_first(offered, request, self._coordinator)
            self._pipeline.start_from(report, weights, request.skip)
            del weights
        self.resumed, self._may_save = report, not (self._phase and self._phase.is_past)
        if not self._may_save:
            return report.step
        if self._phase and not self._started:
            report.gaps += (gap for gap in self._phase.gaps if gap not in report.gaps)
            self._pipeline.position.first = stored(report.checkpoint).head.position.first
        if self._started or not self._announcement.is_held:
            self._announcement.log(report)
        self._start(report.step)
        return report.step

    def _start(self, step: int) -> None:
        """Begin training at `step`: tell the user and the listeners, and set the triggers."""
        if not self._started:
            self._announcement.read_seeds(self._tracker.baseline)
            self._pipeline.seeds = self._announcement.begin(self.resumed)
        self._started, self._pipeline.givens = True, self._experiment().record()
        self._pipeline.record_run_id()
        self._pipeline.files.start()
        self._listeners.tell("resumed", Start(self._run, self._pipeline.run_id, step, self.resumed))
        self._arm(step)
        due = self._coordinator.due_since()
        if self._coordinator.count == 1 and due < math.inf:  # ranks would not look at their states at the same step
            self._pipeline.head_start.schedule(self._coordinator.chores, self._tracker, monotonic(), due)

    def _experiment(self) -> Experiment:
        return self._announcement.experiment(self._tracker.baseline, self._phase.program if self._phase else None)

    def _arm(self, step: int, stall_seconds: float = 0) -> None:
        """Set the step and the time of the next save, counting from `step` and from now."""
        self._step, self._due_step = step, self._triggers.due_step(step)
        self._coordinator.set_timer(monotonic() + self._triggers.interval(stall_seconds, self._pipeline.write_seconds))

    def step(self, step: int, *, score: float | None = None, meta: Any = None) -> bool:
        """Report that a step is complete. Save if a trigger fires, and return whether one did.

        Args:
            step: The number of steps completed. The live objects must be as they should be after that many.
            score: The result of an evaluation. One that is among the best triggers a save.
            meta: A value to store with the checkpoint, if there is a save.
        """
        # Every branch depends only on what all ranks know alike, so they all take the same.
        if type(step) is not int:
            step = quantities.count(step, "step", least=0)
        if score is None and self._step <= step < self._due_step:
            if (now := monotonic()) < self._coordinator.quiet_until or not (orders := self._coordinator.enter(now)):
                self._step = step
                return False
            save = self._move_to(step, None, meta)
        else:
            save = self._move_to(step, score, meta)
            orders = self._coordinator.enter(monotonic(), scored=score is not None)
        due = self._apply_orders(orders, save) or step >= self._due_step
        if not due and (score is None or not self._coordinator.is_best(save.score, step, self._pipeline)):
            return False
        self._submit(save)
        return True

    def save(
        self, step: int, *, score: float | None = None, meta: Any = None, final: bool = False, hold: bool = False
    ) -> None:
        """Take a snapshot now and write it in the background.

        Args:
            step: The number of steps completed.
            score: The result of an evaluation, by which `keep_best` ranks the checkpoint.
            meta: A value to store with the checkpoint.
            final: Mark it as the end of the run.
            hold: Keep it until it gets a score or is unpinned.
        """
        save = self._move_to(quantities.count(step, "step", least=0), score, meta)
        save = replace(save, final=save.final or bool(final), hold=bool(hold) and save.score is None)
        self._apply_orders(self._coordinator.enter(monotonic()), save)
        self._submit(save)

    def _apply_orders(self, orders: Orders, save: Save) -> bool:
        """Act on what a timer, a signal or a failure has ordered. Return True if that calls for this save."""
        if STOP in orders:
            self._coordinator.stop(orders[STOP])
            self._preempt(replace(save, audit_all=True))
        if FAIL in orders and self._wait_for_last_save():
            return True
        return SAVE in orders

    def _wait_for_last_save(self) -> bool:
        """Wait for the save in flight. If it failed, return True if another save mends that, or else raise."""
        self._pipeline.wait()
        return self._failures.raise_unless_mendable()

    def _move_to(self, step: int, score: Any, meta: Any) -> Save:
        """Move on to `step`, and describe the save that this call may take."""
        score = finite_score(score, self._coordinator.count)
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
        return Save(step, score, meta, final=self._triggers.is_final(before, step))

    def _preempt(self, save: Save) -> None:
        """Take a last save, wait until it is durable, and raise the interruption for the signal."""
        self._pipeline.wait()
        self._failures.take()  # it was reported as an alert, and this save takes its place
        self._submit(save)
        self.wait()
        raise self._signals.interruption(self._pipeline.committed_step)

    def _submit(self, save: Save) -> None:
        started = monotonic()
        self._wait_for_last_save()
        with collector.paused():
            self._pipeline.submit(save, started)
        self._coordinator.chores.add(self._pipeline.give_back, started)
        self._arm(save.step, monotonic() - started)

    def wait(self) -> None:
        """Return once every save is durable and retention has run."""
        if os.getpid() == self._pid:
            self._pipeline.wait()
            self._pipeline.give_back(monotonic())
            self._failures.raise_pending()

    def close(self) -> None:
        """Finish what is in flight and give up the run. Takes no new snapshot."""
        if self._closed or os.getpid() != self._pid:
            return
        pipeline = self._pipeline
        pipeline.wait()
        self._closed, self._due_step = True, 0
        if self._step > pipeline.committed_step:
            self._tracker.baseline.settings.note_unsaved_training()
        try:
            pipeline.finish()
        finally:
            pipeline.close()
            self._coordinator.close()
            registry.remove(self)
            self._signals.uninstall()
        if self._step > pipeline.committed_step and self._coordinator.is_leader:
            log.warning(
                "Closing %s with %d steps unsaved, from step %d to %d.",
                *(self.directory, self._step - pipeline.committed_step, pipeline.committed_step, self._step),
            )
        self._failures.raise_pending()

    def __enter__(self) -> Checkpointer:
        self._check_open()
        self._signals.install()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            self._tracker.baseline.settings.note_unsaved_training()
        try:
            self.close()
        except SaveFailedError as failure:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                raise
            if not isinstance(error, SystemExit):  # the error in flight is the one to see, but it may be caught
                exit_status.fail(self.directory, failure)
        finally:
            self._signals.uninstall()
        if self._signals.pending is not None and not isinstance(error, SystemExit | KeyboardInterrupt):
            raise self._signals.interruption(self._pipeline.committed_step, error) from error

    def _check_open(self) -> None:
        if self._closed:
            raise SavegameError(f"This Checkpointer of {self.directory} is closed. Make a new one, and call resume().")
        if os.getpid() != self._pid:
            raise SavegameError(
                "A Checkpointer only works in the process that made it, and not in a forked child. Save in the "
                "parent; savegame.Run() reads the run from any process."
            )


def continue_without_restoring(checkpointer: Checkpointer, step: int) -> None:
    """Go on from `step` in place of `resume`, and restore nothing.

    This is for an adapter that closed this run itself, and whose objects have only moved on since.
    """
    checkpointer._carry_on(step)


def fit_to_framework(checkpointer: Checkpointer, frame: FrameType | None, from_script: Iterable[str]) -> None:
    """Make signals count only while `frame` runs, and the settings in `from_script` count as no edits.

    `Adapter.open` calls this.
    """
    checkpointer._signals.within, checkpointer._always_scripts = frame, tuple(from_script)
    checkpointer._pipeline.files.may_go_on = True


def advise_on_whole_items(checkpointer: Checkpointer, patterns: Iterable[str]) -> None:
    """Make the remedy in a refusal skip all of a matching item, or nothing of it. For `Adapter.open`."""
    checkpointer._whole_items = tuple(patterns)


def set_total(checkpointer: Checkpointer, total: int | None) -> None:
    """Change the last step, for a loop that only learns it from its checkpoint."""
    checkpointer._given_triggers = replace(checkpointer._given_triggers, total=total)
    checkpointer._triggers = replace(checkpointer._triggers, total=total)
    checkpointer._due_step = checkpointer._triggers.due_step(checkpointer._step)


def due_since(checkpointer: Checkpointer) -> float:
    """Return when a timer or a signal has ordered a save, by `monotonic`. Ranks agree on that only at a step."""
    coordinator = checkpointer._coordinator
    return coordinator.due_since() if coordinator.count == 1 else math.inf


def save_within(checkpointer: Checkpointer, save: Save) -> None:
    """Save in the middle of the next step, and stop if a signal has come."""
    if checkpointer._coordinator.count == 1:
        checkpointer._apply_orders(checkpointer._coordinator.enter(monotonic()), save)
        checkpointer._submit(save)


def baseline_of(checkpointer: Checkpointer) -> Baseline:
    return checkpointer._tracker.baseline


def held_announcement(checkpointer: Checkpointer) -> Announcement:
    """Hold back the line that announces the run, and return the object that shows it.

    This is for a loop that can only tell after `resume` whether its run has finished.
    """
    checkpointer._announcement.is_held = True
    return checkpointer._announcement
