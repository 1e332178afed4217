"""Makes the objects of a live env equal to a tree from `take.py`.

Live objects are filled in place, so that references to them stay valid, unless they belong to someone else: to
another place in the env, to another item, or to the module's constants. Then a new object takes their place.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from savegame.arrays import is_array, leaf_of
from savegame.errors import StateMismatchError
from savegame.format import generators, records
from savegame.format.encode import DICTS, FACTORIES
from savegame.state import items
from savegame.state.envs import atari, layers, natives, surroundings
from savegame.state.envs.take import CONTAINERS, Snapshot, Taker, declared_state, is_plain, join, position
from savegame.state.kinds import MISSING, has_state_dict

_BASES: dict[str, Any] = {cls.__name__: cls for cls in CONTAINERS}
_STANDARD = {records.class_name(cls): cls for cls in (*CONTAINERS, *DICTS.values(), *records.NAMESPACES)}


class Putter:
    """`foreign` has the ids of the arrays that other items are restored into."""

    def __init__(
        self, snapshot: Snapshot, remote: Callable[[Any, list[Snapshot]], None], foreign: Collection[int] = ()
    ) -> None:
        self._state, self._notes = snapshot.state, collections.defaultdict(dict, snapshot.notes)
        self._whole = not snapshot.problems
        self._remote = remote
        self._foreign = foreign
        self._done: dict[str, Any] = {}
        self._used: dict[int, Any] = {}
        self._places: dict[str, Any] = {}
        self._copying = False
        self._classes: dict[type, None] = {}
        self._found: dict[str, type | None] = {}
        self._landmarks = surroundings.Landmarks()
        self._aside: collections.deque[tuple[Any, dict[str, Any], bool]] = collections.deque()
        self._last: list[tuple[int, Callable[[], Any]]] = []  # by rank: they may read the rest, or be written by it

    def put(self, env: Any, extra: Collection[str] = ()) -> dict[str, Any]:
        if self._notes["homes"]:
            survey = Taker(lambda layer: [])
            survey.take(env, {})
            self._places = survey.places
        self._env(env, self._state, "")
        values = {name: self.value(MISSING, self._state[name], name) for name in extra if name in self._state}
        for index, fields in enumerate(self._state.get("$far", ())):
            target, live, own = self._aside.popleft()
            self._fill(target, live, fields, f"$far.{index}", own)
        for _, action in sorted(self._last, key=lambda pair: pair[0]):
            action()
        return values

    def _env(self, env: Any, state: dict[str, Any], path: str) -> None:
        named = layers.chain(env)
        for name, layer in named.items():
            self._done[join(path, name)] = self._used[id(layer)] = layer
            self._classes[type(layer)] = None
            self._landmarks.add_layer(layer, join(path, name))
        for name, layer in named.items():
            layers.settle(layer)
            if name in state:
                self._layer(layer, state[name], join(path, name))
            elif not layers.only_watches(layer):
                raise StateMismatchError(f"{join(path, name)} is live, but was not saved.")

    def _layer(self, layer: Any, state: dict[str, Any], path: str) -> None:
        if layers.is_atari(layer):
            atari.watch(layer)
        live = layers.state_of(layer)
        fields = {name: node for name, node in state.items() if not name.startswith("$")}
        self._fill(layer, live, fields, path, True, whole=self._whole and "$state" not in state)
        if "$state" in state:
            self._load(layer, state["$state"], join(path, "$state"))
        if "$workers" in state:
            pairs = zip(state["$workers"], self._notes["workers"][path], strict=True)
            self._remote(layer, [Snapshot(one, notes, [] if self._whole else ["inexact"]) for one, notes in pairs])
        for name, clock in layers.clocks(layer).items():
            if (elapsed := self._notes["elapsed"].get(join(path, name))) is not None:
                started = getattr(time, clock)() - np.array(elapsed)
                setattr(layer, name, started if started.ndim else float(started))
        for name in layers.durations(layer):
            if (listed := self._notes["durations"].get(join(path, name))) is not None and name in vars(layer):
                vars(layer)[name].clear()
                vars(layer)[name].extend(np.frombuffer(bytes.fromhex(listed)).tolist())

    def _load(self, target: Any, node: Any, path: str) -> Any:
        entry = items.registered(type(target))
        # The live state only lends its configuration and live objects: `load_state_dict` may clear its own arrays.
        outer, self._copying = self._copying, True
        state = self.value(declared_state(target), node, path, own=False)
        self._copying = outer
        if entry and not entry.in_place:
            built = entry.load(state)
            if not layers.is_env(target):
                return built
            vars(target).update(vars(built))
        else:
            self._last.append((2, lambda: entry.load(target, state) if entry else target.load_state_dict(state)))
        return target

    def _fill(
        self, target: Any, live: dict[str, Any], fields: dict[str, Any], path: str, own: bool, *, whole: bool = True
    ) -> None:
        for name, node in fields.items():
            value = self.value(live.get(name, MISSING), node, join(path, name), own)
            if value is not MISSING:
                records.set_field(target, name, value)
            elif not layers.is_env(target):
                raise _no_live_value(join(path, name), "configuration")
        for name in (records.fields_of(target).keys() & live.keys()) - fields.keys() if whole else ():
            # One that the constructor sets is new in the code. Any other was made later than the saved moment.
            if not (_set_by_constructor(type(target), name) or surroundings.is_configuration(live[name])):
                if not layers.is_space(live[name]) and name != "__orig_class__":
                    object.__delattr__(target, name)

    def value(self, live: Any, node: Any, path: str, own: bool = True) -> Any:
        """What belongs where `live` is. Without `own`, nothing at or below `live` may be changed."""
        if is_plain(node):
            return live if node is None and live is not MISSING and surroundings.is_configuration(live) else node
        tag = node.get("$") if type(node) is dict else None
        if tag == "same":
            if (found := self._done.get(node["as"], live)) is MISSING and node["as"] not in self._done:
                raise _no_live_value(path, f"a reference to {node['as']}")
            return found
        live = self._places.get(self._notes["homes"].get(path, ""), live)
        if names := [name for name in self._notes["landmarks"].get(path, ()) if name in self._landmarks.values]:
            live, own = self._landmarks.values[names[-1]], True  # `TASKS.2` says more than `task`
        elif id(live) in self._landmarks.names:
            own = False
        self._classes[type(live)] = None
        reuse = own and id(live) not in self._used
        if tag is None and type(node) in (dict, list, tuple):
            plain = {"$": type(node).__name__, "class": records.class_name(type(node)), "items": node}
            return self._container(live, {**plain, "keys": None} if type(node) is dict else plain, path, own, reuse)
        if tag in _BASES:
            return self._container(live, node, path, own, reuse)
        if tag == "object":
            return self._object(live, node, path, own, reuse)
        if tag == "objects":
            fits = type(live) is np.ndarray and live.dtype == object and list(live.shape) == node["shape"]
            target = self._claim(live if fits and reuse else np.empty(node["shape"], object), path)
            for index, one in enumerate(self._items(list(live.flat) if fits else [], node["items"], path, own)):
                target.flat[index] = one
            return target
        return self._claim(self._other(live, node, path) if tag else self._leaf(live, node, path, reuse), path)

    def _claim(self, value: Any, path: str) -> Any:
        self._done[path] = self._used[id(value)] = value
        return value

    def _leaf(self, live: Any, saved: Any, path: str, reuse: bool) -> Any:
        if self._copying:
            return saved
        if is_array(saved):
            if not _fits(live, saved) or id(live) in self._used or position(live) != self._notes["views"].get(path):
                return saved
            if reuse and id(live) not in self._foreign and leaf_of(live).writable():
                leaf_of(live).write(0, leaf_of(saved).tobytes())
                return live
            return live if _equal(live, saved) else saved
        if reuse and (kind := generators.kind_of(saved)) and generators.kind_of(live) == kind:
            generators.set_state(live, generators.state_of(saved))
            return live
        if reuse and type(live) is type(saved) is bytearray:
            live[:] = saved
            return live
        return saved

    def _other(self, live: Any, node: dict[str, Any], path: str) -> Any:
        tag = node["$"]
        if tag == "keep":
            return live
        if tag == "enum":
            cls: Any = self._class(live, node, path)
            return cls.__members__[node["name"]] if node["name"] in cls.__members__ else cls(node["value"])
        if tag == "view":
            root = self.value(getattr(live, "base", MISSING), node["of"], f"{path}.of")
            view = np.ndarray(node["shape"], node["dtype"], root.ravel("K"), node["offset"], node["strides"])
            return live if type(live) is np.ndarray and live.__array_interface__ == view.__array_interface__ else view
        if tag == "transitions":
            table: dict[Any, dict[Any, list[Any]]] = {}
            for state, action, *outcome in node["rows"]:
                table.setdefault(state, {}).setdefault(action, []).append(tuple(outcome))
            return table
        if tag == "space" and layers.is_space(live):
            for index, (space, saved) in enumerate(zip(layers.subspaces(live), node["generators"], strict=False)):
                space._np_random = self.value(space._np_random, saved, f"{path}.{index}")
            return live
        if tag == "env" and layers.is_env(live):
            self._done[path] = live
            self._env(live, node["layers"], path)
            return live
        if tag == "native" and (native := natives.find(live)) and native.name == node["class"]:
            self._last.append((native.name != "MjModel", lambda: native.restore(live, node["state"], path)))
            return live
        if tag == "declared":
            if live is not MISSING and (items.registered(type(live)) or has_state_dict(live)):
                return self._load(live, node["state"], path)
            if (entry := items.REGISTRY.get(node["class"])) and not entry.in_place:
                return entry.load(self.value(MISSING, node["state"], path))
        raise _no_live_value(path, f"a {node.get('class', tag).rpartition(':')[2]}")

    def _class(self, live: Any, node: dict[str, Any], path: str) -> type:
        name = node["class"]
        if name not in _STANDARD and type(live).__qualname__ == name.partition(":")[2]:
            return type(live)
        if not self._found.get(name):
            self._found[name] = _STANDARD.get(name) or surroundings.find_class(name, self._classes)
        if (cls := self._found[name]) is None:
            raise StateMismatchError(f"{path} was a {name}, a class that is not at hand. Import it before resume().")
        return cls

    def _items(self, live: list[Any], nodes: Any, path: str, own: bool) -> list[Any]:
        live = live + [MISSING] * (len(nodes) - len(live))
        found = [self.value(live[index], node, f"{path}.{index}", own) for index, node in enumerate(nodes)]
        if any(value is MISSING for value in found):
            raise _no_live_value(path, "a container with configuration in it")
        return found

    def _container(self, live: Any, node: dict[str, Any], path: str, own: bool, reuse: bool) -> Any:
        base, nodes = _BASES[node["$"]], node["items"]
        cls: Any = self._class(live, node, path)
        old = live if isinstance(live, base) else base()
        if base in (tuple, frozenset):
            target = base.__new__(cls, self._items(list(old), nodes, path, own))
        else:
            base = collections.OrderedDict if issubclass(cls, collections.OrderedDict) else base
            reuse = reuse and type(live) is cls and (base is not collections.deque or old.maxlen == node.get("maxlen"))
            if reuse and type(nodes) is dict:  # an observation that is also an item of its own
                reuse = all(_equal(one, nodes.get(key)) for key, one in live.items() if id(one) in self._foreign)
            target = self._claim(live if reuse else base.__new__(cls), path)
            if isinstance(target, dict):
                self._mapping(base, target, old, node, path, own)
            else:
                found = self._items(list(old), nodes, path, own)
                base.__init__(target, found, *([node["maxlen"]] if "maxlen" in node else []))
        if "fields" in node:
            self._fill(target, dict(getattr(old, "__dict__", {})), node["fields"], f"{path}.fields", own, whole=False)
        return target

    def _mapping(self, base: Any, target: Any, old: Any, node: dict[str, Any], path: str, own: bool) -> None:
        if node["keys"] is None:
            entries = [(key, one, join(path, key)) for key, one in node["items"].items()]
        else:
            keys = self._items(list(old), node["keys"], f"{path}.keys", own)
            entries = [(key, node["items"][index], f"{path}.{index}") for index, key in enumerate(keys)]
        pairs = [(key, self.value(dict.get(old, key, MISSING), one, inner, own)) for key, one, inner in entries]
        if any(value is MISSING for _, value in pairs):
            raise _no_live_value(path, "a container with configuration in it")
        if isinstance(target, collections.defaultdict):
            target.default_factory = getattr(old, "default_factory", None) or FACTORIES.get(node["factory"])
        base.clear(target)
        for key, value in pairs:
            base.__setitem__(target, key, value)

    def _object(self, live: Any, node: dict[str, Any], path: str, own: bool, reuse: bool) -> Any:
        cls = self._class(live, node, path)
        if cls not in records.NAMESPACES and not records.is_pure_python(cls):
            raise StateMismatchError(f"{path} was saved by its attributes, but {node['class']} now holds more.")
        self._classes[cls] = None
        fields = records.fields_of(live) if type(live) is cls else {}
        # A frozen object may be in a set or be shared freely, so only a constant is filled, with what it holds.
        frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        reuse = reuse and type(live) is cls and (not frozen or path in self._notes["landmarks"])
        target = self._claim(live if reuse else records.build(cls, {}), path)
        if "fields" in node:
            self._fill(target, fields, node["fields"], path, own)
        else:
            self._aside.append((target, fields, own))
        return target


def _fits(live: Any, saved: Any) -> bool:
    if not (is_array(live) and is_array(saved)) or isinstance(live, np.ndarray) != isinstance(saved, np.ndarray):
        return False
    return bool(live.dtype == saved.dtype and live.shape == saved.shape)


def _equal(live: Any, saved: Any) -> bool:
    return _fits(live, saved) and np.array_equal(leaf_of(live).tobytes(), leaf_of(saved).tobytes())


def _set_by_constructor(cls: type, name: str) -> bool:
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in cls.__mro__)
    return any(code and name in code.co_names for code in codes)


def _no_live_value(path: str, what: str) -> StateMismatchError:
    return StateMismatchError(
        f"{path} was {what}, which cannot be built from a checkpoint, and the live env has none there. Reset the env "
        "before resume(), or give it state_dict() and load_state_dict()."
    )
