"""The kind of a simulator that is restored by a replay.

A *blueprint* has the attributes from which an object that training made is built anew (`state/kinds/base.py`). A
*facet* is one side of a live object, saved on its own (`state/kinds/base.py`). A *journal* records a simulator's calls,
for a replay (`journal.py`).
"""

from __future__ import annotations

import sys
from typing import Any

from savegame.format.manifest import Gap
from savegame.state.findings import Findings
from savegame.state.kinds.base import MISSING, Captured, Facet, Handler, Saved, Scope, Shortfall
from savegame.state.kinds.envs import layers
from savegame.state.kinds.simulators import catalogue, replaying
from savegame.state.kinds.simulators.catalogue import Simulator
from savegame.state.kinds.simulators.contents import EnvContents
from savegame.state.kinds.simulators.journal import Budget, Journal, ignored_in, journal_of
from savegame.state.objects.lineage import lineage, package

_UNRECORDED = "is a simulator whose state cannot be read, and its calls are recorded only if it is in a run's state"
_CONNECTED = (
    "uses %s, which may lead to hardware, so it is not replayed. If it is only a simulator, give its class to "
    "savegame.register_simulator()"
)
_HOLD_ENVS = frozenset(("gymnasium.Wrapper", "gymnasium.VectorWrapper", "stable_baselines3.VecEnv"))


def simulator_of(env: Any, *, looks_inside: bool) -> Simulator | None:
    """Return how one of Gymnasium's envs is recorded, or None if it is not known to be a simulator."""
    cls = type(env)
    if found := catalogue.declared(cls) or catalogue.known(cls):
        return found
    if package(cls) in layers.LIBRARIES or sys.modules.keys().isdisjoint(catalogue.PHYSICS):
        return None
    if not _HOLD_ENVS.isdisjoint(lineage(cls)) or "gymnasium.Env" not in lineage(cls):
        return None
    classes = EnvContents(env, ignored_in(env, Simulator())).classes.values() if looks_inside else [cls]
    return Simulator() if catalogue.uses_physics(classes) else None


def obstacle(journal: Journal) -> str | None:
    """Return why the env must not be replayed after all. It is asked at each save: an env may connect at any time."""
    simulator = journal.simulator
    if journal.obstacle is None and not (simulator.is_declared or simulator.is_sealed):
        if found := catalogue.connection(type(journal.env), journal.contents().classes.values()):
            journal.obstacle = _CONNECTED % found
    return journal.obstacle


def start(env: Any, simulator: Simulator | None, budget: Budget | None) -> Journal | None:
    """Return the env's journal, which begins now if it has none. `budget` is that of the run which captures it."""
    if (journal := journal_of(env)) is None:
        return None if simulator is None else Journal(env, simulator, budget or Budget())
    if budget is not None and journal.budget is not budget:
        journal.join(budget)
    return journal


class Replayed(Handler):
    """For a simulator with another interface than Gymnasium's. The journal answers for all of it."""

    name = "journal"
    per_rank = True
    reads_first = True

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=True, opaque=True)

    def _journal(self, obj: Any, budget: Budget | None) -> Journal | None:
        cls = type(obj)
        return start(obj, catalogue.declared(cls) or catalogue.known(cls) or Simulator(), budget)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        journal = scope.budget and self._journal(obj, scope.budget)
        if journal is None or (why := obstacle(journal)):
            return Captured(None, gaps=[Gap("", _UNRECORDED if journal is None else str(why))])
        return _captured(journal)

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        return None

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        journal = None if saved.state is None else self._journal(obj, None)
        why = journal and obstacle(journal)
        return Findings(gaps=[Gap(saved.path, why)]) if why else None

    def replay(self, obj: Any, saved: Saved) -> replaying.SimulatorReplay | None:
        journal = None if saved.state is None else self._journal(obj, None)
        if journal is None or obstacle(journal):
            return None
        is_shown = not saved.rules.alias[0] or saved.rules.alias[1].endswith(".0")  # of workers, only the first
        return replaying.SimulatorReplay(
            journal, saved.state, saved.node.info, type(journal.env).__name__ if is_shown else None
        )

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return obj


def _captured(journal: Journal) -> Captured:
    journal.budget.review()
    state, info = replaying.state_of(journal, journal.contents())
    gaps = [Shortfall("", f"{info['gap']}. {replaying.outlook(journal)}")] if info["gap"] else []
    return Captured(state, info, gaps=gaps)


class LayersJournal(Facet, Replayed):
    """The journal of the innermost layer of one of Gymnasium's envs."""

    def __init__(self, journal: Journal) -> None:
        self._own = journal

    def _journal(self, obj: Any, budget: Budget | None) -> Journal | None:
        return self._own

    def class_of(self, obj: Any) -> type:
        return type(self._own.env)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return _captured(self._own)


REPLAYED = Replayed()
