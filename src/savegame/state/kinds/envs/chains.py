"""An env as the engine sees it: its layers by name, and each layer as its attributes.

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`). A *blueprint*
has the attributes from which an object that training made is built anew (`state/kinds/base.py`). A *facet* is one side
of a live object, saved on its own (`state/kinds/base.py`). A *journal* records a simulator's calls, for a replay
(`state/kinds/simulators/journal.py`).
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from savegame.format.manifest import Gap
from savegame.format.paths import join
from savegame.state import items
from savegame.state.findings import Findings, problem
from savegame.state.kinds import outputs
from savegame.state.kinds.base import (
    MISSING,
    Accepts,
    Captured,
    Facet,
    Handler,
    Place,
    Saved,
    Scope,
    Stray,
    has_state_dict,
)
from savegame.state.kinds.envs import atari, layers, workers
from savegame.state.kinds.envs.surroundings import Constants
from savegame.state.kinds.simulators import handler as simulators
from savegame.state.kinds.simulators.journal import ATTRIBUTE, Journal, journal_of
from savegame.state.objects import generators, native_code, records
from savegame.state.objects.lineage import set_by_constructor

_NAMED_GAPS = 3
LOOP = "$loop"  # on a worker's env while it is captured or restored: the variables of the worker's loop
LAST_TURN = 3  # `load_state_dict` may read the simulator
_CALLS = "calls %s, whose state cannot be read"
_NOT_RECORDED = "was saved without its native state. Reset it after the resume"
_NOT_REPLAYED = "was saved as a simulator, and is no longer known to be one. Reset it after the resume"


class EnvHandler(Handler):
    name = "env"
    place = Place.FIELDS
    per_rank = True
    accepts = Accepts.GAPS

    def scope(self, outer: Scope) -> Scope:
        return outer if outer.in_env and not outer.private else outer._replace(private=False, in_env=True)

    def members(self, obj: Any) -> Iterator[tuple[str, Any]]:
        return iter(list(layers.chain(obj).items())[:-1])

    def constants(self, obj: Any, path: str) -> Iterator[tuple[str, Any]]:
        found = Constants()
        for name, layer in layers.chain(obj).items():
            found.add_layer(layer, join(path, name))
        return iter(found.values.items())

    def capture(self, obj: Any, scope: Scope) -> Captured:
        named = layers.chain(obj)
        state = {name: Layer(one) for name, one in named.items() if layers.has_state(one)}
        return Captured(state | _loop_of(obj), {"layout": layers.describe(named)})

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        fields = None if _has_simulator(obj) else super().blueprint(obj)
        return layers.without_constructors(fields) if fields and layers.holds_envs(obj) else fields

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return {name: Layer(layer) for name, layer in layers.chain(obj).items()} | _loop_of(obj)

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        live = layers.describe(layers.chain(obj))
        then = saved.node.info.get("layout", live)
        return None if then == live else problem(saved.path, f"saved {then}, live {live}")

    def only_saved(self, obj: Any, name: Any) -> Stray:
        return Stray.LEAVE if name == LOOP or layers.is_watcher_name(name) else Stray.REFUSE

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        return Stray.LEAVE if name == LOOP or layers.is_watcher_name(name) else Stray.REFUSE

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        for layer in layers.chain(obj).values():
            layers.settle(layer)
        if LOOP in state:
            vars(obj)[LOOP] = state[LOOP]
        return obj


def summary(path: str, gaps: list[Gap]) -> Gap:
    """Return the one gap of an env that has these, and that is therefore captured with `Scope.lasting`.

    Counters of the episode under way would not fit a simulator that starts anew.
    """
    reasons = list(dict.fromkeys(str(gap).removeprefix(f"{path}.") for gap in gaps))
    more = [f"and {len(reasons) - _NAMED_GAPS} more"] if len(reasons) > _NAMED_GAPS else []
    return Gap(
        path,
        f"cannot be captured exactly: {'; '.join([*reasons[:_NAMED_GAPS], *more])}. Its weights, normalisers and "
        "generators are kept, and the episode under way is not: reset it after a resume.",
    )


def _has_simulator(env: Any) -> bool:
    """Return True if only a replay restores it, which takes a twin."""
    core = next(iter(layers.chain(env).values()))
    return any(map(_has_simulator, core.envs)) if layers.holds_envs(core) else journal_of(core) is not None


def native_gap(cls: type) -> str | None:
    """Return why an env that has an object of this class cannot be captured, if that class calls a native library."""
    natives = native_code.used_by(cls).natives
    return _CALLS % " and ".join(sorted(natives)) if natives else None


def _loop_of(env: Any) -> dict[str, Any]:
    return {LOOP: vars(env)[LOOP]} if LOOP in vars(env) else {}


class Layer(Facet):
    """The simulator or one wrapper. Readings of clocks go into `info`, so that equal runs have equal states."""

    name = "layer"
    place = Place.FIELDS

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self._is_declared = bool(items.registered(type(layer))) or has_state_dict(layer)
        self._is_opaque = False  # in a restore: only what outlasts an episode is assigned
        self._was_whole = False  # and the checkpoint has more than that

    def scope(self, outer: Scope) -> Scope:
        return outer

    def identity(self, obj: Any) -> Any:
        return "layer", id(self.layer)

    def class_of(self, obj: Any) -> type:
        return type(self.layer)

    def _journal(self, budget: Any, *, looks_inside: bool) -> Journal | None:
        layer = self.layer
        if self._is_declared:
            return None
        simulator = None if journal_of(layer) else simulators.simulator_of(layer, looks_inside=looks_inside)
        return simulators.start(layer, simulator, budget)

    def _fields(self, *, lasting: bool = False, seeded_only: bool = False) -> dict[str, Any]:
        """Return the layer's attributes that are saved.

        With `seeded_only`, the spaces that have no generator are left out.
        """
        layer = self.layer
        if layers.is_atari(layer):
            atari.watch(layer)
        fields = layers.state_of(layer)
        fields.pop(LOOP, None)
        fields.pop(ATTRIBUTE, None)
        spaces = layers.declared_spaces(fields)
        if self._is_declared:
            fields = {name: value for name, value in fields.items() if name == "_np_random" or name in spaces}
        if lasting:
            fields = layers.lasting(layer, fields)
        for name in spaces:
            if seeded_only and all(space._np_random is None for space in layers.subspaces(fields[name])):
                del fields[name]
            else:
                fields[name] = Seeds(layer, name)
        if "P" in fields and type(layer).__module__.startswith("gymnasium.envs.toy_text"):
            fields["P"] = Transitions(layer)
        if self._is_declared:
            fields["$state"] = Declared(layer)
        elif workers.has_pool(layer):
            fields["$workers"] = workers.Workers(layer)
        return fields

    def capture(self, obj: Any, scope: Scope) -> Captured:
        own, traits = vars(self.layer), layers.traits_of(type(self.layer))
        journal = None if scope.lasting else scope.budget and self._journal(scope.budget, looks_inside=scope.starts)
        why = simulators.obstacle(journal) if journal else self._native_gap()
        lasting = scope.lasting or journal is not None
        fields = self._fields(lasting=lasting, seeded_only=True)
        if journal and not why:
            fields[ATTRIBUTE] = simulators.LayersJournal(journal)
        info: dict[str, Any] = {"whole": not lasting and not self._is_declared}
        for name, clock in () if scope.lasting else traits.clocks.items():
            if own.get(name) is not None:
                info.setdefault("elapsed", {})[name] = (getattr(time, clock)() - np.asarray(own[name], float)).tolist()
        for name in filter(own.__contains__, traits.durations):
            info.setdefault("durations", {})[name] = np.fromiter(own[name], float).tobytes().hex()
        return Captured(fields, info, gaps=[Gap("", why)] if why else ())

    def _native_gap(self) -> str | None:
        cls = type(self.layer)
        if self._is_declared:
            return None
        return native_gap(cls) if records.is_pure_python(cls) else "has a base class that keeps native state"

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        """Report a gap if the layer's native state was not recorded, or cannot be replayed.

        An earlier release saved some native envs attribute by attribute, addresses included.
        """
        is_recorded = ATTRIBUTE in saved.node.state.keys()
        journal = self._journal(None, looks_inside=True) if is_recorded else journal_of(self.layer)
        holds_library = any(native_code.is_foreign(type(one)) for one in vars(self.layer).values())
        self._is_opaque = not self._is_declared and bool(is_recorded or journal or holds_library or self._native_gap())
        if is_recorded and journal is None:
            return Findings(gaps=[Gap(saved.path, _NOT_REPLAYED)])
        is_guessed = self._is_opaque and saved.node.info.get("whole")
        return Findings(gaps=[Gap(saved.path, _NOT_RECORDED)]) if is_guessed else None

    def live_state(self, obj: Any, saved: Saved) -> Any:
        if not self._is_opaque:
            return self._fields()
        self._was_whole, journal = bool(saved.node.info.get("whole")), journal_of(self.layer)
        fields = self._fields(lasting=self._was_whole)
        fields |= {ATTRIBUTE: simulators.LayersJournal(journal)} if journal else {}
        return {name: fields[name] for name in saved.node.state.keys() if name in fields}

    def only_saved(self, obj: Any, name: Any) -> Stray:
        is_left = self._is_opaque and (name == ATTRIBUTE or (self._was_whole and name != "_np_random"))
        return Stray.LEAVE if is_left else Stray.FOLLOW

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        """Decide on an attribute that only the live layer has.

        One that the constructor sets is new in the code. Any other was made later than the saved moment.
        """
        is_state = not (isinstance(value, Facet) or layers.is_space(value) or outputs.stays_live(value))
        is_later = info.get("whole") and is_state and name not in set_by_constructor(type(self.layer))
        return Stray.FOLLOW if is_later else Stray.LEAVE

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        layer = self.layer
        for name in () if self._is_opaque else self._fields().keys() - state.keys():
            object.__delattr__(layer, name)
        # Where the parts of a simulator share an object, the one that the replay gave them has to stay.
        shared = journal.contents().shared if ATTRIBUTE in state and (journal := journal_of(layer)) else ()
        for name, value in state.items():
            if not isinstance(value, Facet) and id(vars(layer).get(name)) not in shared:
                records.set_field(layer, name, value)
        traits = layers.traits_of(type(layer))
        for name, clock in traits.clocks.items():
            if (elapsed := info.get("elapsed", {}).get(name)) is not None:
                started = getattr(time, clock)() - np.array(elapsed)
                setattr(layer, name, started if started.ndim else float(started))
        for name in vars(layer).keys() & traits.durations & info.get("durations", {}).keys():
            vars(layer)[name].clear()
            vars(layer)[name].extend(np.frombuffer(bytes.fromhex(info["durations"][name])).tolist())
        return obj


class SpaceHandler(Handler):
    """Of a space only the generators are state: its own, and those of the spaces inside it."""

    name = "space"
    place = Place.FIELDS
    per_rank = True

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=False)

    def _spaces(self, obj: Any) -> list[Any]:
        return layers.subspaces(obj)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(tuple(space._np_random for space in self._spaces(obj)))

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        then, live = len(saved.node.state), len(self._spaces(obj))
        if then == live or isinstance(self, Facet):
            return None
        return problem(saved.path, f"saved with {then - 1} spaces inside, live with {live - 1}")

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        return Stray.LEAVE

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        for space, generator in zip(self._spaces(obj), state, strict=False):
            if generators.kind_of(generator) or items.registered(type(generator)):
                space._np_random = generator
        return obj


class Seeds(Facet, SpaceHandler):
    """A layer's space of observations or actions. It is looked up at each use: a rollback may put another back."""

    def __init__(self, layer: Any, name: str) -> None:
        self._layer, self._name = layer, name

    def _spaces(self, obj: Any) -> list[Any]:
        return layers.subspaces(records.fields_of(self._layer)[self._name])

    def class_of(self, obj: Any) -> type:
        return type(self._spaces(obj)[0])


class Declared(Facet):
    """What a layer says its state is."""

    name = "declared"
    turn = LAST_TURN

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._entry = items.registered(type(layer))

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(self._entry.save(self._layer) if self._entry else self._layer.state_dict())

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if self._entry is None:
            self._layer.load_state_dict(state)
        elif self._entry.in_place:
            self._entry.load(self._layer, state)
        else:
            vars(self._layer).update(vars(self._entry.load(state)))
        return obj


class Transitions(Facet):
    """The table of a toy text env. As rows it is stored in a few columns, and not as 15,000 nodes."""

    name = "transitions"

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def capture(self, obj: Any, scope: Scope) -> Captured:
        table = self._layer.P
        return Captured(
            [(s, a, *one) for s, by_action in table.items() for a, all_ in by_action.items() for one in all_]
        )

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        table: dict[Any, dict[Any, list[Any]]] = {}
        for place, action, *outcome in state:
            table.setdefault(place, {}).setdefault(action, []).append(tuple(outcome))
        self._layer.P = table
        return obj
