"""How ranks come to act at the same call of `step()` on something that only one of them knows.

Calls are numbered. When a timer fires, a signal arrives or a save fails, rank 0 opens a round: each rank's polling
thread reports the first call that its training thread has not passed, and holds that thread at its next call until
the answer is in. The answer is the latest of those calls. No rank has passed it, so all reach it, and a held rank
waits only for polling threads, never for a training thread that may be inside a collective.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from time import monotonic
from typing import Any

from savegame.loop.coordinator import FAIL, SAVE, STOP, Orders
from savegame.loop.ranks.channel import SLOWEST_POLL_SECONDS, Channel
from savegame.loop.signals import SignalGuard

_NO_ORDERS: Orders = {}
_ROLL_CALL_SECONDS = 0.1  # for which rank 0 waits for scores before it asks who has none


class SaveSchedule:
    def __init__(self, channel: Channel, signals: SignalGuard) -> None:
        self.deadline = math.inf  # of the time trigger, by `monotonic`; only rank 0's counts
        self.calls = 0
        self._channel = channel
        self._signals = signals
        self._busy = False  # sends `enter` down the slow path
        self._frozen = False  # this rank has reported a call and awaits the answer
        self._holding = False  # the training thread is in a call whose orders it has yet to take
        self._orders: dict[int, Orders] = {}
        self._stop_call: int | None = None
        self._stops = 0  # rounds so far that ordered a stop
        self._asked = -1
        self._scored_call = 0
        self._rolls: set[int] = set()
        self._chair = _Chair(channel, self) if channel.rank == 0 else None
        with channel.changed:
            channel.handlers.update(wake=lambda *_: None, freeze=self._freeze, orders=self._note, roll=self._roll)
            channel.tick = self._tick

    def enter(self, scored: bool = False) -> Orders:
        """Count a call, and return what all ranks do at it."""
        # This counts and then reads `_busy`; `_freeze` sets `_busy` and then reads the count. One sees the other.
        if scored:
            self._scored_call = self.calls + 1
        self.calls += 1
        if not self._busy and self._signals.pending is None:
            return _NO_ORDERS
        channel = self._channel
        with channel.changed:
            if self._stop_call is not None and self._stop_call < self.calls:
                self._stop_call = None
            self._holding = True
            try:
                if self._awaited():
                    channel.wait(self._awaited, "to agree on when to save")
            finally:
                self._holding = False
            self._busy = bool(self._orders) or self._stop_call is not None
            orders = self._orders.pop(self.calls, _NO_ORDERS)
            if 0 in channel.gone and self._signals.pending:
                return {**orders, STOP: self._signals.pending}
            return orders

    def _awaited(self) -> Collection[int]:
        waits = self._frozen or (self._signals.pending is not None and self._stop_call is None)
        if not waits or 0 in self._channel.gone:
            return ()
        return (self._chair and self._chair.silent()) or (0,)

    def scores(self, score: float | None) -> tuple[list[float], list[int]]:
        """Return the numbers that ranks passed at a call entered as `scored`, and the ranks that passed no score."""
        self._channel.send(0, "score", [self.calls, [] if score is None else [score]])
        (answers,) = self._channel.receive(f"scores/{self.calls}", [0], "to settle the score of this step()")
        absent = [rank for rank, answer in enumerate(answers) if answer is None]
        return [number for answer in answers for number in answer or ()], absent

    def announce_failure(self) -> None:
        """Have all ranks raise it at the same call, so that their loops stay in step if they catch it."""
        if self._chair:
            with self._channel.changed:
                self._chair.wanted[FAIL] = 1
            self._channel.hurry()

    def _freeze(self, sender: int, value: None) -> None:
        self._frozen = self._busy = True
        self._channel.send(0, "earliest", self.calls + (not self._holding))

    def _note(self, sender: int, value: tuple[int, Orders]) -> None:
        call, orders = value
        self._orders[call] = {**self._orders.get(call, {}), **orders}
        self._frozen = False
        if STOP in orders:
            self._stop_call, self._stops = call, self._stops + 1

    def _roll(self, sender: int, call: int) -> None:
        self._rolls.add(call)

    def _tick(self) -> None:
        if (number := self._signals.pending) and self._stop_call is None and self._asked != self._stops:
            self._asked = self._stops
            self._channel.send(0, "signal", [self._stops, int(number)])
        for call in [call for call in self._rolls if call <= self.calls]:
            self._rolls.remove(call)
            if call != self._scored_call:
                self._channel.send(0, "score", [call, None])
        if self._chair:
            self._chair.tick()


class _Chair:
    """Rank 0's side, all on its polling thread."""

    def __init__(self, channel: Channel, schedule: SaveSchedule) -> None:
        self.wanted: Orders = {}  # for the next round
        self._channel = channel
        self._schedule = schedule
        self._open: Orders = {}
        self._earliest: dict[int, int] = {}
        self._stops = 0
        self._woken_for = math.inf
        self._scores: dict[int, dict[int, Any]] = {}  # by call and rank
        self._roll_at: dict[int, float] = {}
        with channel.changed:
            channel.handlers.update(earliest=self._earliest.__setitem__, signal=self._signal, score=self._score)

    def silent(self) -> set[int]:
        channel = self._channel
        return set(channel.others) - self._earliest.keys() - channel.gone.keys() if self._open else set()

    def _tell_all(self, tag: str, value: Any) -> None:
        for rank in range(self._channel.count):
            self._channel.send(rank, tag, value)

    def _signal(self, sender: int, value: tuple[int, int]) -> None:
        if value[0] == self._stops:  # otherwise a round is under way for another rank's copy of it
            self._stops += 1
            self.wanted[STOP] = value[1]

    def _score(self, sender: int, value: tuple[int, Any]) -> None:
        call, answer = value
        if call not in self._scores and answer is not None:
            self._scores[call], self._roll_at[call] = {}, monotonic() + _ROLL_CALL_SECONDS
        self._scores.get(call, {}).setdefault(sender, answer)

    def tick(self) -> None:
        now, deadline = monotonic(), self._schedule.deadline
        if now >= deadline:
            self._schedule.deadline = math.inf  # until the save sets it again
            self.wanted[SAVE] = 1
        elif now >= deadline - 2 * SLOWEST_POLL_SECONDS and self._woken_for != deadline:
            self._woken_for = deadline
            self._tell_all("wake", None)  # ranks that have just had a message poll faster, and are held for less time
        if self._open and 0 in self._earliest and not self.silent():
            after_last = [calls + 1 for calls in self._channel.gone.values()]
            self._tell_all("orders", [max([*self._earliest.values(), *after_last]), self._open])
            self._open = {}
        if self.wanted and not self._open:
            self._open, self.wanted = self.wanted, {}
            self._earliest.clear()
            self._tell_all("freeze", None)
        for call, answers in list(self._scores.items()):
            self._settle(call, answers, now)

    def _settle(self, call: int, answers: dict[int, Any], now: float) -> None:
        channel, ranks = self._channel, range(self._channel.count)
        silent = set(ranks) - answers.keys() - channel.gone.keys()
        if not silent:
            del self._scores[call], self._roll_at[call]
            for rank in (rank for rank, answer in answers.items() if answer is not None):
                channel.send(rank, f"scores/{call}", [answers.get(one) for one in ranks])
        elif now >= self._roll_at[call]:
            self._roll_at[call] = math.inf
            for rank in silent:
                channel.send(rank, "roll", call)
