"""The path of a save: capture and snapshot on the caller's thread, then write, commit, listeners and retention."""

from __future__ import annotations

import logging
import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from savegame.errors import RunLockedError, SaveFailedError, SavegameError
from savegame.format import names
from savegame.format.manifest import FILES_ITEM, META_ITEM, RANDOM_ITEM, Manifest, ProgramPosition
from savegame.loop import exit_status
from savegame.loop.background import Background
from savegame.loop.best import ScoreTrigger
from savegame.loop.environment import describe_environment
from savegame.loop.events import Listeners
from savegame.loop.files.item import UserFiles
from savegame.loop.head_start import HeadStart
from savegame.loop.losses import Losses
from savegame.loop.peers import DirectoryLostError, Peers
from savegame.loop.phases import Phase
from savegame.loop.report import ResumeReport
from savegame.policy.clock import RunClock
from savegame.policy.health import Health
from savegame.policy.quantities import format_size
from savegame.policy.retention import Retention
from savegame.run import Checkpoint, checkpoint_of, retention_of, stored
from savegame.snapshot.sources import Encoded
from savegame.snapshot.staging import Staging
from savegame.snapshot.taking import Snapshot
from savegame.snapshot.writer import Writer, failure, stats_of
from savegame.state import health
from savegame.state.global_random import GlobalRandom
from savegame.state.objects.gradients import StepWatch
from savegame.state.start import doubts
from savegame.state.tracker import Taken, Tracker, for_load
from savegame.store import catalog, durable, keeper, locks, marks
from savegame.store.catalog import Entry
from savegame.store.draft import Draft
from savegame.store.stored import StoredCheckpoint

log = logging.getLogger("savegame")

_LOOK_SECONDS = 0.01  # between two looks at whether a write has ended

_MISSED = {
    "ring": "{name} changed outside the rows that its Ring names, so it is hashed in full from now on. This save is "
    "right; {count} earlier ones are marked as suspect. Check written= and margin=.",
    "fingerprint": "{name} changed where its fingerprints on the device did not, so it is copied in full from now on. "
    "{count} earlier saves are marked as suspect. Please report this.",
}


@dataclass(frozen=True)
class Save:
    """The request for one save."""

    step: int
    score: float | None = None
    meta: Any = None
    final: bool = False
    hold: bool = False
    audit_all: bool = False
    within: list[dict[str, Any]] | None = None  # see `ProgramPosition`
    vet: Callable[[Taken], None] | None = None  # may raise, and then nothing is saved


@dataclass(frozen=True)
class PipelineOptions:
    """What a `Pipeline` takes from its Checkpointer."""

    directory: Path
    rules: Mapping[str, Any]  # of retention, as the user gives them
    staging: Staging
    listeners: Listeners
    check_health: bool
    on_failure: Callable[[SaveFailedError], None]


def _unhealthy_message(head: Manifest) -> str | None:
    if not head.unhealthy:
        return None
    more = f" and {len(head.unhealthy) - 3} more" if len(head.unhealthy) > 3 else ""
    return (
        f"At step {head.step}, NaN or infinity has appeared in {', '.join(head.unhealthy[:3])}{more}. "
        "The newest healthy checkpoint is kept, and resume() takes that."
    )


def _over_budget_message(directory: Path, used: int | None, budget: int | None) -> str | None:
    if used is None or budget is None or used <= budget:
        return None
    return (
        f"{directory} takes {format_size(used)}, over its disk budget of {format_size(budget)}. What is "
        "left is protected: the newest, best, pinned, held and keep_every checkpoints, and other files."
    )


class Pipeline:
    """The one writer of a run directory. Call `wait` before any other method: one save is in flight at most."""

    def __init__(self, options: PipelineOptions, peers: Peers) -> None:
        """Open the run.

        Only rank 0 locks, lists and prunes the directory. The other ranks learn from `sync` what it found.
        """
        self.directory = directory = options.directory
        self._rules, self.retention = options.rules, Retention().but(options.rules)
        self.committed_step = 0  # of the newest commit on this line of training
        self.has_committed = False
        self.write_seconds = 0.0
        self.clock = RunClock()
        self.seeds: dict[str, int] = {}  # of the run's first start
        self.givens: dict[str, str] = {}  # of this start
        self.position = ProgramPosition()
        self._peers = peers
        self._score_trigger = ScoreTrigger(self.wait)
        self._lost_last_save = False
        self.listeners = listeners = options.listeners
        self._health = Health() if options.check_health else None
        self._losses = Losses(counts_nan=options.check_health)
        self._on_failure = options.on_failure
        self._milestone_step = 0
        self._written: dict[str, int] = {}
        self._alerted: set[str] = set()
        self._staging = options.staging
        self._tracker = Tracker({})
        self._steps = StepWatch()
        self._writer = Writer(self._staging, on_damage=lambda message: listeners.alert("damage", message))
        self._lock: locks.FileLock | None = None
        try:
            if peers.is_leader:
                durable.make_directory(directory)
                self._lock = locks.lock_writer(directory)
                keeper.reclaim(directory)
                self.rescan()
            self.files = UserFiles(directory, peers.rank)
            self._background = Background("savegame-writer")
            self.head_start = HeadStart(directory, self._writer, self._background)
        except BaseException as error:
            if self._lock:
                self._lock.release()
            if isinstance(error, OSError):
                raise SaveFailedError(f"{directory} cannot be used for checkpoints: {error}") from error
            raise

    def rescan(self) -> None:
        """List the directory, and take the run's id, commit numbers and retention rules from it."""
        listing = catalog.scan(self.directory)
        self.run_id = listing.run_id = listing.run_id or uuid.uuid4().hex
        self.empty = not (listing.entries or listing.unreadable)
        self._last_commit = self._newest_commit = listing.last_commit  # the first also counts saves that failed
        self.clock.pass_by(max((entry.head.time for entry in listing.entries), default=0))
        self.retention = retention_of(listing).but(self._rules)
        self.keeper = keeper.Keeper(self.directory, listing, self.retention)

    def sync(self) -> None:
        """Share what rank 0 knows of the run with the other ranks."""
        known = [self.run_id, self.empty, self._last_commit, asdict(self.retention)] if self._peers.is_leader else None
        self.run_id, self.empty, self._last_commit, rules = self._peers.from_first(known, "to list the run")
        self.retention = Retention(**rules)

    def begin(self, tracker: Tracker) -> None:
        """Take the tracker of the state to save, and start to watch the optimizers' steps."""
        self._tracker = tracker
        self._steps.open()

    def start_new(self, encoded: Mapping[str, Encoded]) -> None:
        """Take the live state as the healthy starting point."""
        self.files.begin(self._tracker)
        if self._health:
            self._health.accept(health.health_roles(encoded), health.nonfinite(encoded))

    def record_run_id(self) -> None:
        """Write the run's id into its directory, unless it is there."""
        if self._peers.is_leader and not (self.directory / catalog.RUN_ID).exists():
            with suppress(OSError):  # every manifest has it too
                durable.replace_file(self.directory / catalog.RUN_ID, self.run_id.encode())

    def start_from(self, report: ResumeReport, encoded: Mapping[str, Encoded], skip: Iterable[str] = ()) -> None:
        """Carry on from a checkpoint that was just restored, but for `skip`. `encoded` has the live weights."""
        checkpoint = report.checkpoint
        self.committed_step = self._milestone_step = checkpoint.step
        self._written = {}
        self.clock.pass_by(checkpoint.time)
        head, place = stored(checkpoint).head, names.folder_name(checkpoint.step, checkpoint.commit)
        ours = head.run_id == self.run_id and checkpoint.path == self.directory / place
        # Files that a skip left unread are not known to be good, and another run's are never linked.
        whole = [name for name in report.items if not any(f"{path}.".startswith(f"{name}.") for path in report.skipped)]
        verified = [*whole, FILES_ITEM] if self.files.is_verified else whole
        self._adopt(checkpoint if ours else None, verified)
        if self._peers.is_leader:
            self._note_damaged({path for path, _ in report.passed_over})
            newest = self.keeper.entries.get(max(self.keeper.entries, default=0))
            self._losses.start_from(report, ours, newest.head if newest else None, skip, self._peers.count)
        if self._health:
            normal = self._always_nonfinite(checkpoint, encoded, whole) - set(head.unhealthy)
            self._health.accept(health.health_roles(encoded), normal)

    def follow(self, before: Checkpoint, phase: Phase) -> None:
        """Begin a phase after the run's newest checkpoint, which this process has written or restored."""
        encoded = self._tracker.look().items
        self.start_from(ResumeReport(before, [name for name in encoded if name in stored(before).items]), encoded)
        self.start_new(encoded)
        if phase.follows_saved and stored(before).head.position.phase == phase.number - 1:
            self._losses.keep_end_of(phase.number - 1)

    def _note_damaged(self, passed_over: set[str]) -> None:
        """Tell retention which checkpoints the resume passed over for damage, and not for their health."""
        for commit, entry in list(self.keeper.entries.items()):
            if str(entry.path) in passed_over and not entry.head.unhealthy:
                self.keeper.note_damaged(commit)

    def _adopt(self, checkpoint: Checkpoint | None, whole: list[str]) -> None:
        """Let the next save link the files of the items named in `whole` from this checkpoint."""
        if checkpoint is None:
            self._writer.adopt(None, {})
        else:
            self._writer.adopt(Path(checkpoint.path), {name: stored(checkpoint).items[name] for name in whole})

    def _always_nonfinite(self, checkpoint: Checkpoint, encoded: Mapping[str, Encoded], whole: list[str]) -> set[str]:
        """Return the names of the weights that hold NaN or infinity as training starts."""
        unread = {name: item for name, item in encoded.items() if name not in whole}
        return {*health.nonfinite_in(stored(checkpoint).items), *health.nonfinite(unread)}

    def wait(self) -> None:
        """Wait for the save in flight, with its listeners and retention."""
        if (self._background.is_current or self.listeners.are_calling) and not self._background.wait(0):
            raise RuntimeError("A listener cannot save, wait or close from `committed`: the save is waiting for it.")
        self.head_start.interrupt()
        self._background.wait()

    def give_back(self, now: float) -> float:
        """Free the snapshot's memory on devices once its write has ended. Return when to be called again."""
        if self._background.wait(0):
            self._staging.give_back()
        return now + _LOOK_SECONDS if self._staging.holds_device_memory else math.inf

    def enters_best(self, score: float) -> bool:
        """Return True if a checkpoint with this score would be kept for it. A save may be in flight."""
        return self._score_trigger.fires(score, self.keeper)

    def submit(self, save: Save, started: float) -> None:
        """Take the snapshot, and leave the rest to the background. The stall began at the monotonic time `started`."""
        try:
            self._keep_directory()
        except SaveFailedError as error:
            self._report(error)
            return
        encoded = self._capture(save).items
        contents = self._next_manifest(save)
        folder = durable.hidden_sibling(self.directory / "new", "writing")
        try:
            plan, draft = self._writer.begin(encoded, folder, contents.commit, audit_all=save.audit_all or save.final)
        except OSError as error:
            self._fail(error, save.step, encoded)
            return
        stall = time.monotonic() - started
        self._background.submit(lambda: self._finish(contents, plan, draft, encoded, stall))

    def _keep_directory(self) -> None:
        """Take the directory again before a save if it was deleted or moved, and the lock with it."""
        try:
            if self._lock is None:  # a rank other than 0, which may get here first
                durable.make_directory(self.directory)
            elif not self._lock.is_in_place():
                self._lock.release()
                self._take_directory_again()
        except (OSError, RunLockedError) as error:
            raise SaveFailedError(
                f"{self.directory} was deleted or moved, and cannot be taken again: {error}"
            ) from error

    def _take_directory_again(self) -> None:
        durable.make_directory(self.directory)
        with ExitStack() as undo:
            lock = locks.lock_writer(self.directory)
            undo.callback(lock.release)
            listing = catalog.scan(self.directory)
            if listing.run_id not in (None, self.run_id) or listing.last_commit > self._newest_commit:
                raise RunLockedError("another process has used it since. Stop this one, or move that run away.")
            listing.run_id = self.run_id
            self.keeper = keeper.Keeper(self.directory, listing, self.retention)
            undo.pop_all()
        self._lock = lock
        self.record_run_id()
        if listing.entries:
            self.listeners.alert("directory", f"{self.directory} had lost its writer's lock, which is taken again.")
            return
        self.committed_step = 0
        self.listeners.alert(
            "directory",
            f"{self.directory} was deleted or moved, with all its checkpoints. It has been made again, and this save "
            "writes everything. If a filesystem was unmounted there, stop the run and mount it.",
        )

    def has_lost_directory(self) -> bool:
        return self._lock is not None and not self._lock.is_in_place()

    def _next_manifest(self, save: Save) -> Manifest:
        self._last_commit += 1
        contents = Manifest(self.run_id, self._last_commit, save.step, self.clock.now(), {})
        contents.score, contents.final, contents.hold = save.score, save.final, save.hold
        contents.environment = {**describe_environment(), "ranks": self._peers.count, **self.seeds}
        contents.givens, contents.position = self.givens, replace(self.position, within=save.within or [])
        return contents

    def _capture(self, save: Save) -> Taken:
        """Capture the state, the global generators, the user's files and `meta`, and warn of new gaps."""
        self._staging.recycle()
        all_gradients = save.audit_all or save.final or bool(save.within)
        taken = self._tracker.capture({RANDOM_ITEM: GlobalRandom()}, all_gradients=all_gradients)
        if save.vet:
            save.vet(taken)
        self._tracker.baseline.made_outputs.update(gap.path for gap in taken.capture.made_outputs)
        taken.items.update(self.files.capture(taken.items))
        if save.meta is not None:  # it is read by itself, and never restored
            taken.items.update(for_load({META_ITEM: save.meta}))
        for path, written in taken.capture.written.items():
            if written < self._written.get(path, 0):
                raise ValueError(
                    f"{path}: the Ring's written() fell from {self._written[path]} to {written}. It must count all "
                    "rows ever written, and not be the cursor, which wraps around."
                )
        self._written = taken.capture.written
        if self._peers.is_leader:
            doubts.warn(
                self._tracker.baseline, [*taken.doubts, *(gap for item in taken.items.values() for gap in item.gaps)]
            )
        return taken

    def _fail(self, error: BaseException, step: int, encoded: Mapping[str, Encoded]) -> None:
        self._report(self._failure_of(error, step, encoded))

    def _failure_of(self, error: BaseException, step: int, encoded: Mapping[str, Encoded]) -> SaveFailedError:
        """Return the error that the user gets for a failed save."""
        action = f"Saving step {step} to {self.directory}"
        if not (isinstance(error, FileNotFoundError) or self.has_lost_directory()):
            return failure(error, action, self.directory, encoded)
        # Twice in a row is no accident, and saving at every step would not help.
        kind = SaveFailedError if self._lost_last_save else DirectoryLostError
        self._lost_last_save = True
        failed = kind(f"{action} failed: it was deleted or moved meanwhile ({error}). The next save makes it again.")
        failed.__cause__ = error
        return failed

    def _report(self, failed: SaveFailedError) -> None:
        self.listeners.alert("save_failed", str(failed))
        self._on_failure(failed)

    def _finish(
        self, contents: Manifest, plan: Snapshot, draft: Draft, encoded: Mapping[str, Encoded], stall: float
    ) -> None:
        """Write and commit a snapshot. This runs in the background."""
        started = time.perf_counter()
        try:
            try:
                contents.items = self._writer.write(plan, draft)
            finally:
                self._report_missed(plan.missed)
            if self._health:
                found = health.nonfinite_in(contents.items)
                contents.unhealthy = self._health.judge(health.health_roles(encoded), found)
            entry = self._publish(contents, draft, draft.bytes_written, stall, started)
        except BaseException as error:
            self._writer.abandon(draft)
            self._fail(error, contents.step, encoded)
            return
        self._writer.committed(plan, entry.path)
        self._committed(entry)

    def _publish(self, contents: Manifest, draft: Draft, bytes_written: int, stall: float, started: float) -> Entry:
        """Commit a draft whose files are all there. The write began at the `perf_counter` time `started`."""
        interval = self.retention.keep_every
        passed = interval is not None and contents.step // interval > self._milestone_step // interval
        contents.milestone = passed and not contents.unhealthy
        contents.retention, contents.fallbacks = asdict(self.retention), self._losses.fallbacks_of(contents)
        contents.stats = stats_of(contents, bytes_written, stall, time.perf_counter() - started)
        self.listeners.before_commit()
        target = self.directory / names.folder_name(contents.step, contents.commit)
        draft.seal(contents)
        if self.has_lost_directory():
            raise RunLockedError("the writer's lock is gone")
        draft.publish(target)
        self.write_seconds = time.perf_counter() - started
        return Entry(target, replace(contents, items={}, ranks=[]))

    def _committed(self, entry: Entry) -> None:
        """Record a commit, tell the listeners, and apply retention."""
        head = entry.head
        self.empty, self.has_committed, self.committed_step = False, True, head.step
        self._newest_commit, self._lost_last_save = head.commit, False
        if not head.unhealthy:
            self._milestone_step = head.step
        self.keeper.add(entry)
        self._losses.committed(head)
        exit_status.failed.discard(self.directory)
        log.info("Saved %s: wrote %s", entry.path, format_size(head.stats["bytes_written"]))
        self._alert_on_change("unhealthy", _unhealthy_message(head))
        self.listeners.relay("committed", checkpoint_of(StoredCheckpoint(entry.path, head)))
        if not self.listeners.are_behind:
            self.retain()

    def retain(self) -> None:
        """Delete the checkpoints that no rule keeps. A failure is only an alert."""
        try:
            used = self.keeper.apply().used_bytes
        except (OSError, SavegameError) as error:
            self.listeners.alert("retention", f"Old checkpoints in {self.directory} could not be deleted: {error}")
            return
        self._alert_on_change("disk_budget", _over_budget_message(self.directory, used, self.retention.max_bytes))

    def _alert_on_change(self, kind: str, message: str | None) -> None:
        """Alert when a condition sets in, and not again at every save while it lasts.

        `message` is None while the condition does not hold.
        """
        if not message:
            self._alerted.discard(kind)
        elif kind not in self._alerted:
            self._alerted.add(kind)
            self.listeners.alert(kind, message)

    def _report_missed(self, missed: Mapping[str, tuple[str, int]]) -> None:
        """Alert of each array that changed unnoticed, and mark the checkpoints that may lack the change.

        `missed` gives, by the array's name, the detector that failed and the last commit that is known to be right.
        """
        for name, (detector, clean_commit) in missed.items():
            suspects = [entry for commit, entry in self.keeper.entries.items() if commit > clean_commit]
            self.listeners.alert(detector, _MISSED[detector].format(name=name, count=len(suspects)))
            with self.keeper.marks.locked():
                for entry in suspects:
                    self.keeper.marks.put(entry.key, marks.SUSPECT, name)

    def finish(self) -> None:
        """Close the listeners, and apply retention once more: they have let go, and late scores may have come in."""
        lost = self.has_lost_directory()
        if lost and self.committed_step and not os.path.exists(self.directory / catalog.RUN_ID):
            self.listeners.alert("directory", f"{self.directory} was deleted or moved after its last checkpoint.")
        if self.listeners.close() and self.has_committed and not lost:
            self.retain()

    def close(self) -> None:
        """Release the thread, the memory and the lock."""
        self._background.stop()
        self._writer.drop_ahead()
        self._staging.release()
        self._steps.close()
        self.files.close()
        self._tracker.forget()
        if self._lock:
            self._lock.release()
