"""Captures and restores a worker of the program's own, or of a pool. It runs there, while the worker waits.

A *facet* is one side of a live object, saved on its own (`state/kinds/base.py`).
"""

from __future__ import annotations

import multiprocessing
import sys
from types import FrameType, FunctionType
from typing import Any

from savegame import children
from savegame.children import inside
from savegame.children.inside import Failure
from savegame.format.manifest import Gap
from savegame.saved.parts import Part
from savegame.state import remote
from savegame.state.census.entrances import Surroundings
from savegame.state.findings import Findings, Rules
from savegame.state.frames.continuing import CannotGoOn
from savegame.state.frames.held import Waiting
from savegame.state.global_random import read_generators, write_generators
from savegame.state.kinds.base import MISSING, Accepts, Captured, Facet, Place, Scope, Stray
from savegame.state.kinds.processes import WORKER
from savegame.state.objects import territory
from savegame.state.objects.lineage import module_of
from savegame.state.restoring.restore import Restore

_keeper: remote.ItemKeeper | None = None
_keeper_of_forks: remote.ItemKeeper | None = None  # in a parent, whose pool will fork its workers later
_planned: Restore | None = None


class _Variables(Facet):
    name = "attrs"
    place = Place.FIELDS
    accepts = Accepts.GAPS

    def __init__(self, variables: Waiting) -> None:
        self._variables = variables

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=False)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(dict(self._variables))

    def class_of(self, obj: Any) -> type:
        return dict

    def only_saved(self, obj: Any, name: Any) -> Stray:
        return Stray.FOLLOW

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        for name, value in state.items():
            if value is not self._variables.get(name, MISSING):
                self._variables[name] = value
        return obj


def _waiting(top: FrameType) -> Waiting:
    own = inside.frames_of(top)[0]
    return Waiting(
        [one for one in own if not one.f_globals["__name__"].startswith(("multiprocessing.", "concurrent."))]
    )


def _begun(variables: Waiting, used: dict[str, Any]) -> remote.ItemKeeper:
    keeper = remote.ItemKeeper(WORKER, watches=True, around=Surroundings(used))
    keeper.begin(_Variables(variables))
    return keeper


def _any_task() -> dict[str, Any]:
    """Return the user's functions and classes, apart from those that have started the pool."""
    running = {id(frame.f_code) for frame in territory.frames_from(sys._getframe(1))}
    return {
        f"{territory.name_of(namespace)}.{name}": value
        for namespace in territory.users_modules()
        for name, value in list(namespace.items())
        if (type(value) is FunctionType and id(value.__code__) not in running and territory.is_users(value.__module__))
        or (issubclass(type(value), type) and territory.is_users(module_of(value)))
    }


def begin_for_forks(is_needed: bool) -> None:
    """Record the start for workers that are yet to be forked.

    A worker that is forked later gets this start, so it also saves what training did before the fork.
    """
    global _keeper_of_forks
    with children.as_in_a_child():
        _keeper_of_forks = _begun(Waiting([]), _any_task()) if is_needed else None


def begin_late() -> None:
    """Call it in a pool's worker that starts after the run did."""
    global _keeper
    _keeper = _keeper_of_forks or _begun(Waiting([]), _any_task())  # only a fork has the first


def capture(top: FrameType, starts: bool) -> tuple[Part, dict[str, Any], list[Gap]] | Failure:
    """Return its variables, what is needed beside them, and the gaps."""
    global _keeper
    try:
        variables = _waiting(top)
    except CannotGoOn as reason:
        return Failure(str(reason))
    if starts:
        process: Any = multiprocessing.current_process()
        _keeper = _begun(variables, {"target": process._target or type(process)} if variables.place else _any_task())
    if _keeper is None:
        return Failure("was not waiting for a message when the loop began")
    part = _keeper.take(_Variables(variables))
    gaps, part.item.gaps = part.item.gaps, []
    return part, {"place": variables.place, "generators": read_generators()}, gaps


def plan(top: FrameType, request: tuple[Part, list[str], Rules]) -> Findings | Failure:
    global _planned
    (part, place, rules), _planned = request, None
    if _keeper is None or (variables := _waiting(top)).place != place:
        return Failure("waits in another place than at the save")
    _planned = _keeper.plan(_Variables(variables), part, rules)
    return _planned.findings


def restore(top: FrameType, generators: Any) -> list[Gap]:
    """Return the gaps that only now show."""
    global _planned
    planned, _planned = _planned, None
    if planned is None:
        return []
    known = list(planned.findings.gaps)
    planned.carry_out()
    write_generators(generators)
    return [gap for gap in planned.findings.gaps if gap not in known]
