"""What the ranks of one Checkpointer do together on their training threads: open, resume, save and close."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from savegame import errors
from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, SaveFailedError, SavegameError
from savegame.loop import registry
from savegame.loop.coordinator import Coordinator, Orders
from savegame.loop.peers import name_ranks, own_rank, torch_distributed, world_size
from savegame.loop.pipeline import Pipeline, PipelineOptions
from savegame.loop.ranks import jax_store
from savegame.loop.ranks.channel import Channel, RankLostError
from savegame.loop.ranks.pipeline import RankPipeline, mean
from savegame.loop.ranks.schedule import SaveSchedule
from savegame.loop.signals import SignalGuard
from savegame.policy.retention import Retention
from savegame.policy.triggers import Triggers
from savegame.store import durable, fs

VISIBLE_SECONDS = 10.0  # that a network filesystem gets to show a new folder on another machine
_KINDS: dict[str, type[Exception]] = {
    **{name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, SavegameError)},
    **{kind.__name__: kind for kind in (ValueError, TypeError)},
}


class RankGroup(Coordinator):
    def __init__(self, timeout: float, signals: SignalGuard) -> None:
        super().__init__(signals)  # `quiet_until` stays in the past, since every call is counted
        self.rank, self.count = own_rank(), world_size()
        self.channel = Channel(_store(), self.rank, self.count, timeout)
        self.schedule = SaveSchedule(self.channel, signals)
        self._stopping = False  # on a signal
        self._raises = True
        self._number = 0

    def open_pipeline(self, options: PipelineOptions) -> Pipeline:
        return RankPipeline(options, self, self.channel)

    def enter(self, now: float, scored: bool = False) -> Orders:
        self.chores.do(now)
        self._signals.obeyed = False
        self._signals.warn_if_unused()
        return self.schedule.enter(scored)

    def set_timer(self, due_time: float) -> None:
        self.schedule.deadline = self._due_time = due_time

    def announce_failure(self) -> None:
        self.schedule.announce_failure()

    def failure_taken(self) -> None:
        self.schedule.deadline = self._due_time  # the call that raises may be the one that the timer had come for

    def stop(self, signal: int) -> None:
        self._signals.take(signal)  # it may have come to another rank only
        self._stopping = True

    def _tag(self) -> str:
        self._number += 1
        return f"exchange/{self._number}"

    def _exchange(self, value: Any, decide: Callable[[list[Any]], Any], action: str) -> Any:
        """Send `value` to rank 0, and return what `decide` makes there of the values of all ranks."""
        channel, tag = self.channel, self._tag()
        if not self.is_leader:
            channel.send(0, tag, value)
            lost, verdict = channel.receive(tag, [0], action)[0]
            if lost:
                raise RankLostError(lost)
            return verdict
        try:
            with channel.working():
                verdict = decide([value, *channel.receive(tag, channel.others, action)])
        except RankLostError as error:
            channel.send_all(tag, [str(error), None])
            raise
        channel.send_all(tag, [None, verdict])
        return verdict

    @contextmanager
    def together(self, action: str) -> Iterator[None]:
        own: Exception | None = None
        try:
            with self.channel.working():
                yield
        except Exception as error:
            own = error
        try:
            worst = self._exchange(own and _describe(own, self.rank), _worst, action)
        except RankLostError as lost:
            raise (own or lost) from (own and lost)
        if worst is None:
            return
        if own is not None and worst["rank"] == self.rank:
            raise own
        failure = _KINDS[worst["kind"]](f"On rank {worst['rank']}: {worst['message']}")
        if isinstance(failure, CorruptCheckpointError):
            failure.item, failure.file = worst["item"], worst["file"]
        raise failure from own

    def from_first(self, value: Any, action: str) -> Any:
        if not self.is_leader:
            return self.channel.receive(self._tag(), [0], action)[0]
        self.channel.send_all(self._tag(), value)
        return value

    def from_all(self, value: Any, action: str) -> list[Any]:
        return list(self._exchange(value, list, action))

    def is_best(self, score: float | None, step: int, pipeline: Pipeline) -> bool:
        """Return whether to save for the mean of the ranks' scores. All save, or none does."""
        if not self.keeps_best:
            return False
        numbers, absent = self.schedule.scores(score)
        if absent:
            message = (
                f"Step {step} was not saved for its score, because {name_ranks(absent)} passed none and trained on. "
                'Pass a score at the same step() on every rank: float("nan") on those that do not evaluate.'
            )
            pipeline.listeners.alert("save_failed", message)
            if self._raises:
                raise SaveFailedError(message)
        if absent or (agreed := mean(numbers)) is None:
            return False
        return bool(self.from_first(self.is_leader and pipeline.enters_best(agreed), "to rank a score"))

    def check_run(self, directory: Path, triggers: Triggers, retention: Retention, raises: bool) -> None:
        """Check that all ranks have the same options and directory, once rank 0 holds the run.

        These options decide what a rank does at a call without asking the others.
        """
        self._raises = raises
        options = {
            "every and keep_every": sorted(triggers.steps),
            "total": triggers.total,
            "keep_best": retention.keep_best,
            "on_error": "raise" if raises else "warn",
        }
        first = self.from_first(options, "to open the run")
        with self.together("to open the run"):
            for name, value in options.items():
                if value != first[name]:
                    raise ValueError(f"{name} must be the same on all ranks: {value} here, {first[name]} on rank 0")
        self._check_shared(directory)

    def _check_shared(self, directory: Path) -> None:
        """Check that each other rank can write into a folder that rank 0, which holds the run, makes."""
        token = directory / f".writing-{self.channel.session}"
        try:
            with self.together("to open the run"):
                if self.is_leader:
                    durable.retry(lambda: fs.mkdir(token))
            with self.together("to look at the run's directory"):
                patience = min(VISIBLE_SECONDS, self.channel.timeout)
                if not self.is_leader and (problem := _enter(token, self.rank, patience)):
                    raise SavegameError(
                        f"Ranks need a shared filesystem, and rank {self.rank} {problem}. Give all ranks the same "
                        "directory, on a filesystem that every machine mounts."
                    )
        finally:
            if self.is_leader:
                with suppress(OSError):
                    durable.remove_tree(token)

    def close(self) -> None:
        if self._stopping and not self.is_leader:
            # A launcher kills all ranks once one has exited, and rank 0's listeners may still be uploading.
            with suppress(RankLostError):
                self.channel.wait(lambda: {0} - self.channel.gone.keys(), "to close the run", pings=False)
        self.channel.close(self.schedule.calls)


def _store() -> Any:
    if distributed := torch_distributed():
        return distributed.distributed_c10d._get_default_store()
    jax_store.before_shutdown(registry.close_all)  # the last save has yet to be committed, which takes the store
    return jax_store.JaxStore()


def _enter(token: Path, rank: int, seconds: float) -> str | None:
    deadline = monotonic() + seconds
    while not token.is_dir():
        if monotonic() > deadline:
            return f"does not see rank 0's files in {token.parent}"
        sleep(0.05)
        for folder in reversed(token.parents):
            with suppress(OSError):
                os.listdir(folder)  # NFS remembers that a name was missing until its folder is read again
    try:
        durable.retry(lambda: fs.mkdir(token / str(rank)))
    except OSError as error:
        return f"cannot write to {token.parent}: {error.strerror}"
    return None


def _describe(error: Exception, rank: int) -> dict[str, Any]:
    kind = next((cls.__name__ for cls in type(error).__mro__ if _KINDS.get(cls.__name__) is cls), None)
    return {
        "rank": rank,
        "kind": kind or SavegameError.__name__,
        "message": str(error) if kind else repr(error),
        "item": error.item if isinstance(error, CorruptCheckpointError) else None,
        "file": error.file if isinstance(error, CorruptCheckpointError) else None,
    }


def _worst(failures: list[dict[str, Any] | None]) -> dict[str, Any] | None:
    """Return the failure to report. Damage comes last: an older checkpoint may mend that, and nothing else."""
    damage = (CorruptCheckpointError.__name__, CheckpointNotFoundError.__name__)
    return min(filter(None, failures), key=lambda failure: failure["kind"] in damage, default=None)
