"""An env as the engine sees it: its layers by name, and each layer as its attributes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from savegame.format import nodes
from savegame.format.manifest import Gap
from savegame.format.nodes import Node
from savegame.state import generators, items, outputs, records
from savegame.state.handlers.base import MISSING, Captured, Facet, Handler, Place, Scope, Stray, has_state_dict
from savegame.state.handlers.envs import atari, layers, workers
from savegame.state.handlers.envs.surroundings import Landmarks
from savegame.state.lineage import class_of, set_by_constructor

_NAMED_GAPS = 3
LOOP = "$loop"  # on a worker's env while it is captured or restored: the variables of the worker's loop
LAST_TURN = 3  # `load_state_dict` may read the simulator


class EnvHandler(Handler):
    name = "env"
    place = Place.FIELDS
    per_rank = True

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(keeps_code=True, lenient=True, private=False, in_env=True)

    def members(self, obj: Any) -> Iterator[tuple[str, Any]]:
        return iter(list(layers.chain(obj).items())[:-1])

    def landmarks(self, obj: Any, path: str) -> Iterator[tuple[str, Any]]:
        found = Landmarks()
        for name, layer in layers.chain(obj).items():
            found.add_layer(layer, nodes.join(path, name))
        return iter(found.values.items())

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        named = layers.chain(obj)
        state = {
            name: Layer(one) for name, one in named.items() if not layers.only_watches(one) or layers.state_of(one)
        }
        return Captured(state | _loop_of(obj), {"layout": layers.describe(named)})

    def instead(self, obj: Any, path: str, scope: Scope, gaps: list[Gap]) -> tuple[Scope, Gap] | None:
        """Counters of the episode under way would not fit a simulator that starts anew."""
        if scope.in_env:
            return None
        reasons = list(dict.fromkeys(str(gap).removeprefix(f"{path}.") for gap in gaps))
        more = [f"and {len(reasons) - _NAMED_GAPS} more"] if len(reasons) > _NAMED_GAPS else []
        return self.scope(scope)._replace(lasting=True), Gap(
            path,
            f"cannot be captured exactly: {'; '.join([*reasons[:_NAMED_GAPS], *more])}. Its normaliser statistics and "
            "generators are kept, and the episode under way is not: reset it after a resume.",
        )

    def live_state(self, obj: Any, path: str, planner: Any) -> Any:
        return {name: Layer(layer) for name, layer in layers.chain(obj).items()} | _loop_of(obj)

    def differences(self, obj: Any, node: Node, path: str, planner: Any) -> list[tuple[str, str]]:
        live = layers.describe(layers.chain(obj))
        saved = node["info"].get("layout", live)
        return [] if saved == live else [(path, f"saved {saved}, live {live}")]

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


def _loop_of(env: Any) -> dict[str, Any]:
    return {LOOP: vars(env)[LOOP]} if LOOP in vars(env) else {}


class Layer(Facet):
    """The simulator or one wrapper. Readings of clocks go into `info`, so that equal runs have equal states."""

    name = "layer"
    place = Place.FIELDS

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._is_declared = bool(items.registered(type(layer))) or has_state_dict(layer)

    def scope(self, outer: Scope) -> Scope:
        return outer

    def identity(self, obj: Any) -> Any:
        return "layer", id(self._layer)

    def class_of(self, obj: Any) -> type:
        return type(self._layer)

    def _fields(self, *, lasting: bool = False) -> dict[str, Any]:
        layer = self._layer
        if layers.is_atari(layer):
            atari.watch(layer)
        fields = layers.state_of(layer)
        fields.pop(LOOP, None)
        if self._is_declared:
            fields = {k: v for k, v in fields.items() if k == "_np_random" or layers.is_declared_space(k, v)}
        if lasting:
            fields = layers.lasting(layer, fields)
        for name, value in fields.items():
            if layers.is_declared_space(name, value):
                fields[name] = Seeds(value)
            elif name == "P" and type(layer).__module__.startswith("gymnasium.envs.toy_text"):
                fields[name] = Transitions(layer)
        if self._is_declared:
            fields["$state"] = Declared(layer)
        elif workers.has_pool(layer):
            fields["$workers"] = workers.Workers(layer)
        return fields

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        layer, own = self._layer, vars(self._layer)
        fields = {k: v for k, v in self._fields(lasting=scope.lasting).items() if not isinstance(v, Seeds) or v.any()}
        info: dict[str, Any] = {"whole": not scope.lasting and not self._is_declared}
        for name, clock in () if scope.lasting else layers.clocks(layer).items():
            if own.get(name) is not None:
                info.setdefault("elapsed", {})[name] = (getattr(time, clock)() - np.asarray(own[name], float)).tolist()
        for name in own.keys() & layers.durations(layer):
            info.setdefault("durations", {})[name] = np.fromiter(own[name], float).tobytes().hex()
        is_native = not self._is_declared and not records.is_pure_python(class_of(layer))
        return Captured(fields, info, gaps=[Gap(path, "has a base class that keeps native state")] * is_native)

    def live_state(self, obj: Any, path: str, planner: Any) -> Any:
        return self._fields()

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        """One that the constructor sets is new in the code. Any other was made later than the saved moment."""
        is_state = not (isinstance(value, Facet) or layers.is_space(value) or outputs.stays_live(value))
        is_later = info.get("whole") and is_state and not set_by_constructor(type(self._layer), name)
        return Stray.FOLLOW if is_later else Stray.LEAVE

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        layer = self._layer
        for name in self._fields().keys() - state.keys():
            object.__delattr__(layer, name)
        for name, value in state.items():
            if not isinstance(value, Facet):
                records.set_field(layer, name, value)
        for name, clock in layers.clocks(layer).items():
            if (elapsed := info.get("elapsed", {}).get(name)) is not None:
                started = getattr(time, clock)() - np.array(elapsed)
                setattr(layer, name, started if started.ndim else float(started))
        for name in vars(layer).keys() & layers.durations(layer) & info.get("durations", {}).keys():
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

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        return Captured(tuple(space._np_random for space in self._spaces(obj)))

    def differences(self, obj: Any, node: Node, path: str, planner: Any) -> list[tuple[str, str]]:
        saved, live = nodes.children(node), len(self._spaces(obj))
        fits = saved is None or len(saved) == live or isinstance(self, Facet)
        return [] if fits else [(path, f"saved with {len(saved or ()) - 1} spaces inside, live with {live - 1}")]

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        return Stray.LEAVE

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        for number, space in enumerate(self._spaces(obj)):
            if generators.kind_of(state.get(number)) or items.registered(type(state.get(number))):
                space._np_random = state[number]
        return obj


class Seeds(Facet, SpaceHandler):
    """A layer's space of observations or actions."""

    def __init__(self, space: Any) -> None:
        self._space = space

    def _spaces(self, obj: Any) -> list[Any]:
        return layers.subspaces(self._space)

    def class_of(self, obj: Any) -> type:
        return type(self._space)

    def any(self) -> bool:
        return any(space._np_random is not None for space in self._spaces(None))


class Declared(Facet):
    """What a layer says its state is."""

    name = "declared"
    turn = LAST_TURN

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._entry = items.registered(type(layer))

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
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

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        table = self._layer.P
        return Captured(
            [(s, a, *one) for s, by_action in table.items() for a, all_ in by_action.items() for one in all_]
        )

    def live_state(self, obj: Any, path: str, planner: Any) -> Any:
        return MISSING

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        table: dict[Any, dict[Any, list[Any]]] = {}
        for place, action, *outcome in state:
            table.setdefault(place, {}).setdefault(action, []).append(tuple(outcome))
        self._layer.P = table
        return obj
