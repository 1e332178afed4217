"""A *journal* records the calls of one simulator, from the first capture on. That moment is its *origin*.

The *history* has all calls since the origin, and is replayed in a twin that is at the same origin. The *episode* has
those since the last reset, and is replayed in any env.

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`).
"""

from __future__ import annotations

import functools
import struct
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import xxhash

from savegame.policy import spelling
from savegame.policy.quantities import format_duration
from savegame.state.kinds.envs import layers
from savegame.state.kinds.simulators import catalogue, tape
from savegame.state.kinds.simulators.catalogue import Simulator
from savegame.state.kinds.simulators.contents import EnvContents, Path, is_space
from savegame.state.kinds.simulators.draws import Draws, Position
from savegame.state.kinds.simulators.endings import Ending
from savegame.state.objects import native_code, records
from savegame.state.objects.lineage import is_a, member

ATTRIBUTE = "$journal"  # of the env
DEFAULT_SECONDS = 600.0
_REVIEWS = 100  # on the way to the limit
_BATCH = 256  # calls
_NUMBERS = frozenset((bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64))
_pack_number = struct.Struct("<d").pack
_MOST_KEPT_BYTES = 1024  # of a result. A longer one is hashed at once.
_NOTHING_ELSE = tape.encode(None) * 3
_ABSENT = object()
_LOST = "is in an episode that an earlier resume could not replay"


class Call(NamedTuple):
    """An entry of a tape. What it has none of is None."""

    method: str
    checksum: int | None  # of the result. None for a reset before the origin, which is only a guess.
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    assigned: dict[str, Any] | None  # the attributes that were set from outside since the last call
    positions: dict[Path, Position] | None


class Budget:
    """The time that a resume may spend on replaying, for all the journals of one run in this process."""

    def __init__(self, seconds: float = DEFAULT_SECONDS) -> None:
        self.seconds = seconds
        self.journals: weakref.WeakSet[Journal] = weakref.WeakSet()
        self._is_suspended = False

    def spent(self) -> float:
        return sum(journal.seconds for journal in list(self.journals))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Give nothing up during the block, so that a replay which is slower than the run was gets to its end."""
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def review(self) -> None:
        """Give up the histories if they would take too long, and then the episodes."""
        for drop in (Journal.drop_history, Journal.drop_episode):
            if not self._is_suspended and self.spent() > self.seconds:
                for journal in list(self.journals):
                    drop(journal, self.excess())

    def excess(self) -> str:
        remedy = spelling.options(max_replay="1h" if self.seconds < 3600 else f"{self.seconds / 1800:.0f}h")
        return f"would take more than {format_duration(self.seconds)} to replay (to allow more, give {remedy})"


class Recording:
    """A tape, and how long its calls took."""

    def __init__(self) -> None:
        self.tape, self.calls, self.seconds = tape.Tape(), 0, 0.0

    def add(self, entries: bytes, seconds: float, calls: int = 1) -> None:
        self.tape.append(entries)
        self.calls += calls
        self.seconds += seconds


class Journal:
    """Puts itself between an env and the callers of its methods."""

    def __init__(self, env: Any, simulator: Simulator, budget: Budget) -> None:
        self.env, self.simulator, self.budget = env, simulator, budget
        self.history: Recording | None = Recording()
        self.episode: Recording | None = None
        self.shortfall: str | None = None  # why a replay would not be exact
        self.obstacle = catalogue.obstacle_of_vector(env, simulator) if simulator.is_vector else None
        self.repeats = True  # no replay of its history has given other results
        self.ending: Ending | None = None
        self.last: Any = None  # the result of the last step or reset
        self.is_busy = False
        names = (*simulator.methods, "xla") if simulator.is_vector else simulator.methods
        self._methods = {name: getattr(env, name) for name in names if member(type(env), name) is not None}
        self._outside: set[str] = set()  # the attributes that have ever been set from outside
        self._pending: list[tuple[Any, ...]] = []
        self._unreviewed = 0.0
        if simulator.is_vector:
            getattr(env, "action_space", None)  # EnvPool makes it at its first use
        found = self.contents()
        self.origin = found.digests
        self.draws = Draws(found.generators, with_globals=not simulator.is_sealed)
        if type(seed := vars(env).get("_np_random_seed")) is int and seed >= 0 and not simulator.is_vector:
            self.episode = Recording()
            self.episode.add(tape.encode(("reset", None, (), {"seed": seed}, None, None)), 0)
        budget.journals.add(self)
        vars(env).update({ATTRIBUTE: self, **{name: _Hook(self, name) for name in self._methods}})
        self._seen = dict(vars(env))

    def __reduce__(self) -> Any:
        """Pickle as None, so that a copy of the env is not recorded."""
        return type(None), ()

    def join(self, budget: Budget) -> None:
        """Move to another run."""
        self.budget.journals.discard(self)
        budget.journals.add(self)
        self.budget = budget

    @property
    def seconds(self) -> float:
        """The time that a replay would take."""
        self.flush()
        recording = self.history or self.episode
        return recording.seconds if recording else 0.0

    def contents(self) -> EnvContents:
        env, simulator = self.env, self.simulator
        if not simulator.is_vector:
            return EnvContents(env, ignored_in(env, simulator))
        found = EnvContents(env, [name for name, one in vars(env).items() if not is_space(one)])
        if simulator.settings:
            found.digests["config"] = checksum_of(simulator.settings(env))
        return found

    def original(self, name: str) -> Any:
        """Return a method as it would be without the journal."""
        return self._methods[name]

    def drop_history(self, why: str) -> None:
        if self.history is not None:
            self.history, self.shortfall = None, why

    def drop_episode(self, why: str) -> None:
        self.episode, self.shortfall = None, self.shortfall or why

    def gap(self) -> str | None:
        """Return why a resume from this moment would not be exact."""
        if self.ending is not None:
            return _LOST
        if self.is_busy:
            return "is in the middle of a call"
        has_episode = self.episode is not None and self.simulator.independent_episodes
        return None if self.history is not None or has_episode else self.shortfall

    def assigned(self) -> dict[str, Any]:
        """Return the attributes that have been given plain values since the last call."""
        own, seen = self.env.__dict__, self._seen
        try:
            if self.simulator.is_vector or own == seen:  # quick, since it first compares identities
                return {}
        except Exception:  # an array was replaced, or anything else that `==` does not answer for
            pass
        return self._plain([name for name, value in own.items() if value is not seen.get(name, _ABSENT)])

    def _plain(self, names: list[str]) -> dict[str, Any]:
        own, found, addresses = vars(self.env), {}, native_code.Addresses()
        ignored = ignored_in(self.env, self.simulator)
        for name in (name for name in names if name in own and name not in ignored and not addresses.are_in(own[name])):
            try:
                found[name] = tape.decode(tape.encode(own[name]))
            except (TypeError, RecursionError):
                continue
        return found

    def assign(self, values: dict[str, Any] | None) -> None:
        for name, value in (values or {}).items():
            records.set_field(self.env, name, value)

    def answer(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer a call that is not simply recorded."""
        if method == "xla":
            self.obstacle = catalogue.BY_XLA
            return self.original(method)(*args, **kwargs)
        if (ending := self.ending) is None or method == "render":
            return self.record(method, args, kwargs)
        if method != "step":
            self.ending = None
            return self.record(method, args, kwargs)
        self.last = ending.step(lambda name, *given, **named: self.record(name, given, named), *args, **kwargs)
        self.ending = None if ending.is_over else ending
        return self.last

    def record(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a method of the env. What is not needed before the script goes on is left to `flush`."""
        env, simulator = self.env, self.simulator
        assigned = None if simulator.is_vector else self.assigned()
        if assigned:
            self._outside.update(assigned)
        if method == "reset" and not simulator.is_vector:
            assigned = self._begin_episode()
        given = self._copied(args, kwargs) if self.history or self.episode else None
        is_quick = simulator.is_sealed and method != "reset"
        before = None if is_quick or given is None else self.draws.look(env)
        positions = self.draws.of_own(env) if is_quick and not simulator.is_vector else None
        self._seen, self.is_busy, started = {}, True, perf_counter()  # what the call replaces must be freed at once
        try:
            result = self._methods[method](*args, **kwargs)
        except BaseException as error:
            self._give_up(f"had a call of {method}() that raised {type(error).__name__}")
            raise
        finally:
            self._seen, self.is_busy = env.__dict__.copy(), False
        seconds = perf_counter() - started
        if method in ("step", "reset", "recv"):
            self.last = result
        if given is not None:
            positions = positions if before is None else self.draws.notes(env, before)
            outcome = self.outcome(method, result)
            self._pending.append((method, outcome, *given, assigned or None, positions or None, seconds))
            self._unreviewed += seconds
            if len(self._pending) >= _BATCH or self._unreviewed * _REVIEWS > self.budget.seconds:
                self._catch_up()
        return result

    def _catch_up(self) -> None:
        self.flush()
        if self._unreviewed * _REVIEWS > self.budget.seconds:
            self._unreviewed = 0
            self.budget.review()

    def outcome(self, method: str, result: Any) -> list[bytes]:
        """Return what tells one result from another, and what nothing can change. An info may hold wall time."""
        if type(result) is not tuple or not result:
            return [] if method == "render" else [_bytes_of(result)]
        parts = result[:-1] if isinstance(result[-1], dict) and not self.simulator.checks_info else result
        return [_pack_number(one) if type(one) in _NUMBERS else _bytes_of(one) for one in parts]

    def flush(self) -> None:
        """Put the pending calls on the tapes, which costs far less in a batch."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        entries, seconds = b"".join(_encoded(*call[:-1]) for call in pending), sum(call[-1] for call in pending)
        for recording in filter(None, (self.history, self.episode)):
            recording.add(entries, seconds, len(pending))

    def _begin_episode(self) -> dict[str, Any]:
        """Return the attributes that a twin has to be given before this reset."""
        if self.simulator.independent_episodes:
            self._pending, self.history, self.shortfall = [], None, None
        self.flush()
        self.episode = Recording()
        self.draws.forget(self.env, looks_for_new=not self.simulator.is_sealed)
        return self._plain(sorted(self._outside)) if self._outside else {}

    def _copied(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        """Return a copy of a call's arguments, since the env or the script may write to them later."""
        if len(args) == 1 and not kwargs:
            if type(args[0]) in _NUMBERS:
                return args, None
            if type(args[0]) is np.ndarray and args[0].dtype.kind in "biuf":
                return (args[0].copy(),), None
        try:
            copies: tuple[Any, Any] = tape.decode(tape.encode((args, kwargs or None), tape.likeness))
        except (TypeError, RecursionError) as error:
            self._give_up(f"was given an argument that cannot be recorded ({error})")
            return None
        return copies

    def _give_up(self, why: str) -> None:
        self.drop_history(why)
        self.drop_episode(why)


class _Hook:
    """Stands in the env's attributes for one of its methods."""

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal, self.__name__ = journal, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        journal = self._journal
        if journal.is_busy or journal.obstacle:
            return journal.original(self.__name__)(*args, **kwargs)
        if journal.ending is None and self.__name__ != "xla":
            return journal.record(self.__name__, args, kwargs)
        return journal.answer(self.__name__, args, kwargs)

    @property
    def __wrapped__(self) -> Any:
        """The original method. Some frameworks look at the signature of `reset`."""
        return self._journal.original(self.__name__)

    def __reduce__(self) -> Any:
        """Pickle as the class's own method, which is what a copy of the env gets."""
        return functools.partial, (member(type(self._journal.env), self.__name__), self._journal.env)


@functools.cache
def _head(method: str) -> bytes:
    """Return how the encoding of a `Call` of this method begins."""
    rest = (None,) * (len(Call._fields) - 1)
    return tape.encode((method, *rest))[: -len(rest)]


def _encoded(method: str, outcome: list[bytes], args: Any, *rare: Any) -> bytes:
    """Return a call as it stands on a tape. Its keywords, assignments and draws are rare."""
    rest = b"".join(map(tape.encode, rare)) if any(rare) else _NOTHING_ELSE
    return b"".join((_head(method), tape.encode(checksum_of_outcome(outcome)), tape.encode(args), rest))


def _bytes_of(value: Any) -> bytes:
    is_numeric = type(value) is np.ndarray and value.dtype.kind in "biuf"
    found: bytes = value.tobytes() if is_numeric else tape.encode(value, tape.likeness_or_none)
    return found if len(found) <= _MOST_KEPT_BYTES else xxhash.xxh3_64_digest(found)


def checksum_of_outcome(outcome: list[bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(outcome)) >> 32


def checksum_of(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(tape.encode(value, tape.likeness_or_none)) >> 32


def ignored_in(env: Any, simulator: Simulator) -> set[str]:
    """Return the attributes that are not a replay's to bring back."""
    of_wrappers = ("$loop", "_np_random_seed") if is_a(env, "gymnasium.Env") else ()
    return {ATTRIBUTE, *of_wrappers, *simulator.methods, *simulator.ignore, *layers.not_state(type(env))}


def journal_of(env: Any) -> Journal | None:
    found = records.dict_of(env).get(ATTRIBUTE)
    return found if type(found) is Journal and found.env is env else None
