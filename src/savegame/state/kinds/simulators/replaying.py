"""Brings a twin to where the saved simulator was, by the best way that its journal allows.

the history    exact
the episode    exact if episodes are independent. Otherwise this one goes on, and later ones may differ.
neither        the episode is lost, and the next step ends it

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`). A *journal*
records a simulator's calls, for a replay (`journal.py`).
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from savegame.policy.quantities import format_duration
from savegame.state.global_random import generators_kept
from savegame.state.kinds.simulators import contents, endings, tape
from savegame.state.kinds.simulators.journal import Call, Journal, checksum_of_outcome
from savegame.state.objects import generators, records

log = logging.getLogger("savegame")

BAR_FROM_SECONDS = 2.0
_NAMED = 3  # attributes, in a message
_GOES_ON = "The episode under way was replayed and goes on, but later ones may differ"
_CUT = "The episode under way is lost, and the next step ends it as truncated"
_LOST = "The episode under way is lost: reset the env after a resume"
_UNSEEDED = "If the script does not seed it and its first reset, do so"


def state_of(journal: Journal, found: contents.EnvContents) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what a checkpoint holds of a journal: its state, and its info, which differs between equal runs."""
    journal.flush()
    is_whole = journal.ending is None and not journal.is_busy
    recordings = {name: one for name in ("history", "episode") if is_whole and (one := getattr(journal, name))}
    drawing = {path: contents.generator_in(vars(space).get("_np_random")) for path, space in found.spaces.items()}
    ends = {
        "origin": journal.origin,
        "digests": found.digests,
        "assigned": journal.assigned(),
        "generators": _states(found.generators),
        "spaces": _states(drawing),
        "last": None if journal.last is None else endings.observation_in(journal.last),
    }
    state: dict[str, Any] = {name: one.tape.state() for name, one in recordings.items()}
    state["ends"] = tape.as_array(tape.encode(ends, tape.likeness_or_none))
    info: dict[str, Any] = {name: [one.calls, one.seconds] for name, one in recordings.items()}
    return state, info | {"gap": journal.gap(), "repeats": journal.repeats, "spent": journal.budget.spent()}


def _states(found: dict[contents.Path, Any]) -> dict[contents.Path, Any]:
    kinds = {path: generators.kind_of(one) for path, one in found.items()}
    return {path: (kind, generators.state_of(found[path])) for path, kind in kinds.items() if kind}


def outlook(journal: Journal) -> str:
    """Return what a resume will make of the episode under way, if it cannot be exact."""
    if journal.episode is not None and journal.ending is None and not journal.is_busy:
        return "A resume replays only the episode under way, so later ones may differ"
    return _CUT if endings.can_end(journal.env, is_vector=journal.simulator.is_vector) else _LOST


class _Failure(Exception):
    """Its text completes a sentence that begins with the env."""


class _Divergence(_Failure):
    """A call returned something else than it had."""


@dataclass
class SimulatorReplay:
    """One restore of one simulator. `title` is for the progress bar, which there is none of without it."""

    journal: Journal
    state: dict[str, Any]
    info: dict[str, Any]
    title: str | None

    def run(self) -> None:
        """Replay. It comes before all else is restored, since it changes whatever the env's code changes."""
        journal = self.journal
        self._ends, self._reason = tape.decode(self.state["ends"].tobytes()), self.info["gap"]
        journal.ending, journal.repeats = None, journal.repeats and self.info["repeats"]
        with generators_kept():
            is_exact = "history" in self.state and self._attempt(self._history)
            self._has_arrived = is_exact or ("episode" in self.state and self._attempt(self._episode))
        if is_exact or (self._has_arrived and journal.simulator.independent_episodes):
            self._reason = None
        if not journal.repeats:
            journal.drop_history("did not repeat itself in an earlier replay")
        held, is_vector = self._ends["last"], journal.simulator.is_vector
        if not self._has_arrived and held is not None and endings.can_end(journal.env, is_vector=is_vector):
            journal.ending, journal.last = endings.Ending(journal.env, held, is_vector=is_vector), held

    def _attempt(self, way: Callable[[], None]) -> bool:
        try:
            way()
        except _Failure as failure:
            self._reason = self._reason or str(failure)
            if isinstance(failure, _Divergence) and way == self._history:
                self.journal.repeats = False
        except Exception as error:  # the env's own, or that of a tape which this env cannot take
            self._reason = self._reason or f"raised {type(error).__name__} in its replay ({error})"
        else:
            return True
        return False

    def _history(self) -> None:
        journal, saved = self.journal, self._calls("history")
        if differing := _differences(self._ends["origin"], journal.origin):
            raise _Failure(f"does not begin as it did at the run's first start, in {differing}. {_UNSEEDED}")
        journal.flush()
        made = list(map(Call._make, tape.values_on(journal.history.tape.state()))) if journal.history else None
        if made is None or list(map(_gist, made)) != list(map(_gist, itertools.islice(saved, len(made)))):
            raise _Failure("has had other calls than the saved ones, and a simulator cannot be taken back")
        if journal.simulator.is_vector and journal.simulator.settings is None and not self.info["history"][0]:
            raise _Failure("has had no call in the loop, so nothing shows that it begins as it did")
        journal.draws.put_back(journal.env)
        self._play("history", saved, len(made))

    def _episode(self) -> None:
        self._play("episode", self._calls("episode"), 0)

    def _calls(self, name: str) -> Iterator[Call]:
        return map(Call._make, tape.values_on(self.state[name]))

    def _play(self, name: str, calls: Iterator[Call], done: int) -> None:
        journal, (total, seconds) = self.journal, self.info[name]
        if (self.info["spent"] if name == "history" else seconds) > journal.budget.seconds:
            raise _Failure(journal.budget.excess())
        with journal.budget.suspended(), _progress(self.title, total - done, seconds) as advance:
            for number, call in enumerate(calls, done + 1):
                if call.method not in journal.simulator.methods:
                    raise _Failure(f"was recorded with a method {call.method!r}, which is no longer declared")
                journal.assign(call.assigned)
                journal.draws.put(journal.env, call.positions or {})
                result = journal.record(call.method, call.args, call.kwargs or {})
                if call.checksum is None and _differences(self._ends["origin"], journal.contents().digests):
                    raise _Failure("was in an episode that began before the loop")
                if call.checksum not in (None, checksum_of_outcome(journal.outcome(call.method, result))):
                    raise _Divergence(
                        f"gave another result at call {number:,} of the {total:,} that were replayed, a "
                        f"{call.method}(). It was edited, is not seeded, or is changed from outside"
                    )
                advance()

    def finish(self) -> str | None:
        """Put back what the script did after the last call. Returns why the env is not as it was, if it is not."""
        journal = self.journal
        journal.assign(self._ends["assigned"])
        found = journal.contents()
        for path, (kind, state) in self._ends["generators"].items():
            if generators.kind_of(generator := found.generators.get(path)) == kind:
                generators.set_state(generator, state)
            elif len(path) == 1:
                records.set_field(journal.env, path[0], generators.build(kind, state))
        for path, (kind, state) in self._ends["spaces"].items():
            if (space := found.spaces.get(path)) is None:
                continue
            if generators.kind_of(generator := contents.generator_in(space.np_random)) == kind:
                generators.set_state(generator, state)
            else:
                space._np_random = generators.build(kind, state)
        if not self._has_arrived:
            return f"{self._reason}. {_LOST if journal.ending is None else _CUT}"
        if self._reason:
            return f"{self._reason}. {_GOES_ON}"
        if differing := _differences(self._ends["digests"], journal.contents().digests):
            return (
                f"was replayed, and differs from the saved env in {differing}. If that has no effect on the "
                "simulation, give it to savegame.register_simulator() as `ignore`"
            )
        return None


def _gist(call: Call) -> bytes:
    return tape.encode(call[:4])


def _differences(then: dict[str, int], now: dict[str, int]) -> str:
    names = sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


@contextmanager
def _progress(title: str | None, calls: int, seconds: float) -> Iterator[Callable[[], object]]:
    """Yield a function to call after each call. `seconds` is how long the calls took when they were recorded."""
    if title is None or seconds < BAR_FROM_SECONDS:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        log.warning("Replaying %s calls of %s, which takes about %s.", f"{calls:,}", title, format_duration(seconds))
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(f"savegame: replaying {title}", total=calls)
        yield lambda: bar.advance(task)
