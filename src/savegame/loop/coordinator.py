"""Decides what a call of `step()` or `save()` does about timers, signals, failures and scores.

This one speaks for a single process. `loop.ranks.group.RankGroup` gives the same answers on all ranks at the same call.
"""

from __future__ import annotations

import math
from pathlib import Path

from savegame.loop.chores import Chores
from savegame.loop.peers import Peers
from savegame.loop.pipeline import Pipeline, PipelineOptions
from savegame.loop.signals import SignalGuard
from savegame.policy.retention import Retention
from savegame.policy.triggers import Triggers

SAVE, STOP, FAIL = "save", "stop", "fail"  # a timer has fired, a signal has come, a save has failed
Orders = dict[str, int]  # what to do at a call; STOP comes with the signal's number


class Coordinator(Peers):
    def __init__(self, signals: SignalGuard) -> None:
        # Until this time, by `monotonic`, `enter` has no orders and need not be called. That keeps an idle step cheap.
        self.quiet_until = -math.inf
        self._signals = signals
        self._due_time = math.inf
        self._failed = False
        self.keeps_best = True
        self.chores = Chores()
        signals.notify, signals.ask_for_save = self._wake, lambda: self.set_timer(-math.inf)

    def open_pipeline(self, options: PipelineOptions) -> Pipeline:
        return Pipeline(options, self)

    def check_run(self, directory: Path, triggers: Triggers, retention: Retention, raises: bool) -> None:
        """Once the leader holds the run: raise unless all have the same directory and options."""

    def enter(self, now: float, scored: bool = False) -> Orders:
        """What to do at this call, which is at `now` by `monotonic`. `scored` says that `is_best` may follow."""
        self.chores.do(now)
        # This sets `quiet_until` and then reads the flags; they are set before `_wake`. So none is missed.
        self.quiet_until = min(self._due_time, self.chores.due)
        self._signals.obeyed = False
        self._signals.warn_if_unused()
        orders: Orders = {}
        if self._signals.pending is not None:
            orders[STOP] = self._signals.pending
        if self._failed:
            orders[FAIL] = 1
        if now >= self._due_time:
            orders[SAVE] = 1
        if orders:
            self._wake()
        return orders

    def due_since(self) -> float:
        """On any thread: when a save or a stop was or will be ordered, by `monotonic`."""
        return min(self._due_time, (self._signals.pending and self._signals.signalled_at()) or math.inf)

    def is_best(self, score: float | None, step: int, pipeline: Pipeline) -> bool:
        """At a call of `step()` with a score, which is None here if it was not finite: whether to save for it."""
        return score is not None and pipeline.enters_best(score)

    def set_timer(self, due_time: float) -> None:
        """Order a save at the first call from this time on, by `monotonic`."""
        self._due_time = due_time
        self._wake()

    def announce_failure(self) -> None:
        """On any thread: a save has failed, and a coming call is to raise that."""
        self._failed = True
        self._wake()

    def failure_taken(self) -> None:
        self._failed = False

    def stop(self, signal: int) -> None:
        """This call obeys a STOP order."""

    def _wake(self) -> None:
        self.quiet_until = -math.inf
