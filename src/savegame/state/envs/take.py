"""The objects of an env as a tree of plain values, which can be stored or sent from a worker.

A dict with the key "$" stands for anything else: an object, a second reference to something, configuration.
`put.py` reads the tree back in the same order.
"""

from __future__ import annotations

import enum
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from savegame.arrays import is_array, leaf_of
from savegame.format import generators, records, values
from savegame.state import items
from savegame.state.envs import atari, layers, natives, surroundings, workers
from savegame.state.kinds import has_state_dict

SCALARS = frozenset((type(None), bool, int, float, str, bytes, complex))
CONTAINERS = (dict, list, deque, set, frozenset, tuple)
KEEP = {"$": "keep"}
_NAMES = 4
_DEPTH = 8  # objects further down are set aside, so that a long chain of them nests no deeper than the format allows


@dataclass
class Snapshot:
    """`notes` is JSON by path. It holds what differs between equal runs, so that their states stay equal."""

    state: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # why the state is not all there is


def join(path: str, key: Any) -> str:
    text = key if type(key) is str else repr(key)
    return f"{path}.{text}" if path else text


def root_of(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def position(array: Any) -> list[int] | None:
    """Where an array lies in memory that is not its own."""
    if not isinstance(array, np.ndarray):
        return None if array._base is None else [array.storage_offset(), array._base.numel()]
    if array.base is None:
        return None
    root = root_of(array)
    offset = array.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    return None if root.base is None and root.nbytes == array.nbytes else [offset, root.nbytes]


def is_plain(value: Any) -> bool:
    """Immutable, and stored as it is."""
    cls = type(value)
    return cls in SCALARS or issubclass(cls, np.generic) or (cls is tuple and all(map(is_plain, value)))


def declared_state(value: Any) -> Any:
    entry = items.registered(type(value))
    return entry.save(value) if entry else value.state_dict()


class Taker:
    """With `lasting`, takes only what still holds when the episode under way is lost."""

    def __init__(self, remote: Callable[[Any], list[Snapshot]], *, lasting: bool = False) -> None:
        self._remote = remote
        self._lasting = lasting
        self._roots: set[int] = set()  # arrays of the env that others of its arrays are views of

    def take(self, env: Any, extra: dict[str, Any]) -> Snapshot:
        self.snapshot = Snapshot()
        self._seen: dict[int, tuple[str, Any]] = {}  # holds the value, so that its id is not used again
        self.places: dict[str, Any] = {}  # the mutable value at each path
        self._homes: dict[int, int] = {}  # by value, the size of the largest container that it was met in
        self._viewed: set[int] = set()
        self._aside: deque[tuple[Any, dict[str, Any]]] = deque()
        self._landmarks = surroundings.Landmarks()
        self._depth = 0
        state = self._env(env, "", checked=True)
        state.update((name, self.value(value, name)) for name, value in extra.items())
        far: list[dict[str, Any]] = []
        while self._aside:
            far.append(self._fields(self._aside.popleft()[1], f"$far.{len(far)}"))
        if missed := (self._viewed & self._seen.keys()) - self._roots:
            self._roots |= missed
            return self.take(env, extra)
        self.snapshot.state = {**state, "$far": far} if far else state
        return self.snapshot

    def _note(self, topic: str, path: str, value: Any) -> None:
        self.snapshot.notes.setdefault(topic, {})[path] = value

    def _problem(self, path: str, text: str) -> dict[str, Any]:
        self.snapshot.problems.append(f"{path} {text}")
        return dict(KEEP)

    def _env(self, env: Any, path: str, *, checked: bool = False) -> dict[str, Any]:
        named = layers.chain(env)
        if checked:
            self._note("layout", path, layers.describe(named))
        for name, layer in named.items():
            self._seen.setdefault(id(layer), (join(path, name), layer))
            self._landmarks.add_layer(layer, join(path, name))
        state = {name: self._layer(layer, join(path, name)) for name, layer in named.items()}
        return {name: fields for name, fields in state.items() if fields or not layers.only_watches(named[name])}

    def _layer(self, layer: Any, path: str) -> dict[str, Any]:
        if layers.is_atari(layer):
            atari.watch(layer)
        fields = layers.state_of(layer)
        declared = items.registered(type(layer)) or has_state_dict(layer)
        if declared:
            fields = {k: v for k, v in fields.items() if k == "_np_random" or layers.is_declared_space(k, v)}
        elif not records.is_pure_python(layers.class_of(layer)):
            self._problem(path, "has a base class that keeps native state")
        if self._lasting:
            fields = layers.lasting(layer, fields)
        state: dict[str, Any] = {}
        for name, value in fields.items():
            inner = join(path, name)
            if layers.is_declared_space(name, value):
                if any(sources := [space._np_random for space in layers.subspaces(value)]):
                    state[name] = {"$": "space", "generators": self._items(sources, inner)}
            elif name == "envs" and layers.holds_envs(layer):
                state[name] = [self.value(env, join(inner, index), checked=True) for index, env in enumerate(value)]
            elif name == "P" and type(layer).__module__.startswith("gymnasium.envs.toy_text"):
                # As rows it is stored in a few columns, and not as 15,000 nodes.
                rows = [(s, a, *one) for s, by_action in value.items() for a, all_ in by_action.items() for one in all_]
                state[name] = {"$": "transitions", "rows": rows}
            elif natives.find(value) is natives.ALE and vars(layer).get("continuous"):
                state[name] = self.value(value, inner, analogue=True)
            else:
                state[name] = self.value(value, inner)
        if declared:
            state["$state"] = self._declared(layer, join(path, "$state"))
        elif workers.has_pool(layer):
            state["$workers"] = self._workers(layer, path)
        self._times(layer, path)
        return state

    def _times(self, layer: Any, path: str) -> None:
        own = vars(layer)
        for name, clock in () if self._lasting else layers.clocks(layer).items():
            if own.get(name) is not None:
                self._note(
                    "elapsed", join(path, name), (getattr(time, clock)() - np.asarray(own[name], float)).tolist()
                )
        for name in layers.durations(layer):
            if name in own:
                self._note("durations", join(path, name), np.fromiter(own[name], float).tobytes().hex())

    def _workers(self, layer: Any, path: str) -> list[dict[str, Any]]:
        snapshots = self._remote(layer)
        self._note("workers", path, [one.notes for one in snapshots])
        self.snapshot.problems += (f"{path} {problem}" for one in snapshots for problem in one.problems)
        return [one.state for one in snapshots]

    def _declared(self, value: Any, path: str) -> Any:
        """The state of something that says what its state is. It is handed over as new values, so it shares none."""
        state = declared_state(value)
        outer, self._seen, roots, self._roots = self._seen, {}, self._roots, set()
        viewed, self._viewed = self._viewed, set()
        try:
            return self.value(state, path)
        finally:
            self._seen, self._roots, self._viewed = outer, roots, viewed

    def value(self, value: Any, path: str, among: int = 0, **how: bool) -> Any:
        if type(value) in weakref.ProxyTypes:
            return dict(KEEP)
        if is_plain(value):
            return value
        if isinstance(value, enum.Enum):
            inner = value.value if is_plain(value.value) else None
            return {"$": "enum", "class": records.class_name(type(value)), "name": value.name, "value": inner}
        key = id(atari.emulator(value))
        self.places[path] = value
        if key in self._seen:
            # Of `self.active` and `self.ships[1]`, the second is where the live counterpart is to be found.
            if among > self._homes.get(key, among):
                self._homes[key] = among
                self._note("homes", self._seen[key][0], path)
            return {"$": "same", "as": self._seen[key][0]}
        if not isinstance(value, tuple | frozenset):
            self._seen[key], self._homes[key] = (path, value), among
            if names := self._landmarks.names.get(key):
                self._note("landmarks", path, names[:_NAMES])
        try:
            return self._mutable(value, path, how)
        except RecursionError:
            return self._problem(path[:200], "nests too deeply")

    def _mutable(self, value: Any, path: str, how: dict[str, bool]) -> Any:
        cls = type(value)
        if cls is list or cls is tuple:
            taken = self._items(value, path)
            return dict(KEEP) if taken and all(map(_is_keep, taken)) else cls(taken)
        if cls is dict and "$" not in value and all(map(is_plain, value)):
            found = self._fields(value, path, len(value))
            return dict(KEEP) if found and all(map(_is_keep, found.values())) else found
        if is_array(value):
            return self._array(value, path)
        if cls is bytearray or generators.kind_of(value):
            return value
        if isinstance(value, items.Wrapper | items.Attrs):
            return self._problem(path, "is an item, and belongs in `state`")
        if layers.is_env(value):
            return {"$": "env", "layers": self._env(value, path, **how)}
        if items.registered(cls) or has_state_dict(value):
            state = self._declared(value, path)
            return {"$": "declared", "class": records.class_name(cls), "state": state}
        if native := natives.find(value):
            state, problem = native.capture(value, **how)
            if problem:
                self._problem(path, problem)
            return {"$": "native", "class": native.name, "state": state}
        if surroundings.is_configuration(value):
            return dict(KEEP)
        if cls is np.ndarray:
            return {"$": "objects", "shape": list(value.shape), "items": self._items(value.flat, path)}
        try:
            if values.take_apart(value):
                return value
        except TypeError as error:
            return self._problem(path, f"cannot be stored: {error}")
        if isinstance(value, CONTAINERS) and not hasattr(cls, "n_sequence_fields"):  # such as `time.struct_time`
            return self._container(value, path)
        if cls in records.NAMESPACES or _is_open(value):
            return self._object(value, path)
        return self._problem(path, f"is a {layers.package(cls)}.{cls.__name__}, whose state cannot be read")

    def _items(self, sequence: Any, path: str) -> list[Any]:
        among = len(sequence)
        return [one if is_plain(one) else self.value(one, f"{path}.{i}", among) for i, one in enumerate(sequence)]

    def _fields(self, fields: Any, path: str, among: int = 0) -> dict[Any, Any]:
        return {key: one if is_plain(one) else self.value(one, join(path, key), among) for key, one in fields.items()}

    def _array(self, array: Any, path: str) -> Any:
        try:
            leaf_of(array)
        except TypeError as error:
            return self._problem(path, f"cannot be stored: {error}")
        if isinstance(array, np.ndarray) and (root := root_of(array)) is not array and root.flags.forc:
            self._viewed.add(id(root))
            if id(root) in self._roots:
                offset = array.__array_interface__["data"][0] - root.__array_interface__["data"][0]
                layout = {"offset": offset, "shape": array.shape, "strides": array.strides, "dtype": array.dtype}
                return {"$": "view", "of": self.value(root, f"{path}.of", -1), **layout}
        if (where := position(array)) is not None:
            self._note("views", path, where)
        return array if isinstance(array, np.ndarray) else array.detach()

    def _container(self, value: Any, path: str) -> dict[str, Any]:
        base = next(base for base in CONTAINERS if isinstance(value, base))
        node: dict[str, Any] = {"$": base.__name__, "class": records.class_name(type(value))}
        if isinstance(value, dict):
            node["keys"] = self._items(value, f"{path}.keys")
            factory = value.default_factory if isinstance(value, defaultdict) else None
            node["factory"] = (
                factory.__name__ if isinstance(factory, type) and factory.__module__ == "builtins" else None
            )
            node["items"] = self._items(value.values(), path)
        else:
            node["items"] = self._items(value, path)
        if isinstance(value, deque):
            node["maxlen"] = value.maxlen
        if (own := getattr(value, "__dict__", None)) and own is not value:
            node["fields"] = self._fields(own, f"{path}.fields")
        return node

    def _object(self, value: Any, path: str) -> dict[str, Any]:
        node: dict[str, Any] = {"$": "object", "class": records.class_name(type(value))}
        fields = {name: one for name, one in records.fields_of(value).items() if name != "__orig_class__"}
        if self._depth >= _DEPTH and not callable(value):
            self._aside.append((value, fields))
            return node
        known = len(self.snapshot.problems)
        self._depth += 1
        try:
            node["fields"] = self._fields(fields, path)
        finally:
            self._depth -= 1
        if callable(value):  # a filter's statistics are saved, and the rest of it is configuration
            del self.snapshot.problems[known:]
        return node


def _is_keep(node: Any) -> bool:
    return type(node) is dict and node.get("$") == "keep"


def _is_open(value: Any) -> bool:
    """Whether attributes are all there is to it. Bindings by SWIG and owners of a resource only look so."""
    cls = layers.class_of(value)
    return records.is_pure_python(cls) and not hasattr(cls, "thisown") and not hasattr(cls, "__del__")
