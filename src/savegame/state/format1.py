"""Reads the envs of format 1, which were trees of plain values with markers under the key "$", as graphs."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from savegame.arrays import is_array, leaf_of
from savegame.format import nodes
from savegame.format.nodes import HELD, Node
from savegame.state import overlaps, records
from savegame.state.data_encoder import DataEncoder
from savegame.state.handlers.base import Scope
from savegame.state.handlers.envs.chains import LOOP
from savegame.state.parts import Part
from savegame.state.records import CONTAINERS, DICTS
from savegame.state.start import LoopStart
from savegame.state.visits import Visits

_STANDARD: dict[str, str | None] = {records.class_name(cls): None for cls in CONTAINERS.values()}
_STANDARD |= {records.class_name(cls): name for name, cls in DICTS.items()}


@dataclass
class OldEnv:
    state: dict[str, Any]
    notes: dict[str, Any]
    exact: bool = True


@dataclass(eq=False)
class _StandIn:
    """Stands for a value that only its live twin or its class could make."""

    node: dict[str, Any]
    inner: dict[str, Any] = field(default_factory=dict)  # the values of the node's fields that hold nodes


def as_part(old: OldEnv, path: str, start: LoopStart, *, bare: bool = False) -> Part:
    """With `bare`, the one layer of `old` becomes the state of an `attrs` item."""
    reader, visits = _Reader(old), Visits()
    root = reader.env(old.state, "")
    for index, fields in enumerate(old.state.get("$far", ())):
        reader.fill(reader.aside.popleft(), fields, f"$far.{index}")
    if bare:
        (root,) = root.inner["v"].values()
        root.node["kind"] = "attrs"
    encoder = _Encoder(visits, [path], 0, path, Scope(keeps_code=True, lenient=True, in_env=True))
    encoded = encoder.item(root, None)
    overlaps.link({path: encoded}, visits, ())
    numbers = {id(visit.value): visit.number for visit in visits.singles}
    notes = collections.defaultdict(dict, old.notes)
    for where, value in reader.found.items():
        names = [*reversed(notes["landmarks"].get(where, ())), notes["homes"].get(where)]
        for name in filter(None, names if id(value) in numbers else ()):
            for known in (name, nodes.join(path, name)):
                encoded.origins.setdefault(known, numbers[id(value)])
    # A live array that is a view of something else is only the twin of one that was the same view.
    for home, origin in start.origins.by_home.items():
        where = home.removeprefix(f"{path}.")
        if where != home and is_array(origin.value) and where in reader.found and where not in reader.views:
            if _position(origin.value) != notes["views"].get(where):
                encoded.origins.setdefault(home, HELD)
    return Part.of(encoded, path)


def _position(array: Any) -> list[int] | None:
    leaf = leaf_of(array)
    memory = leaf.whole_memory()
    if leaf.kind != "numpy":
        return None if array._base is None else [array.storage_offset(), array._base.numel()]
    is_own = leaf.owner().base is None and memory.nbytes == leaf.nbytes
    return None if is_own else [leaf.layout()[0] - leaf_of(leaf.owner()).layout()[0], leaf.owner().nbytes]


def _join(path: str, key: Any) -> str:
    return nodes.join(path, key if type(key) is str else repr(key))


class _Reader:
    def __init__(self, old: OldEnv) -> None:
        self._exact = old.exact
        self._notes = collections.defaultdict(dict, old.notes)
        self.found: dict[str, Any] = {}  # by the paths of format 1
        self.views: set[str] = set()
        self.aside: collections.deque[_StandIn] = collections.deque()

    def env(self, state: dict[str, Any], path: str) -> _StandIn:
        layout = self._notes["layout"].get(path)
        env = self.found[path] = _object("env", {"layout": layout} if layout else {})
        names = [name for name in state if not name.startswith("$")]
        for position, name in enumerate(names):  # a reference to a layer is one to the env from there inwards
            inner = env if name == names[-1] else _object("env", {})
            inner.inner["v"] = {
                one: self.found.setdefault(f"{_join(path, one)}/", _object("layer", {}))
                for one in names[: position + 1]
            }
            self.found[_join(path, name)] = inner
        for name, layer in env.inner.setdefault("v", {}).items():
            self._layer(layer, state[name], _join(path, name))
        if LOOP in state:
            env.inner["v"][LOOP] = self.value(state[LOOP], LOOP)
        return env

    def _layer(self, layer: _StandIn, state: dict[str, Any], path: str) -> None:
        fields = layer.inner["v"] = {k: self.value(v, _join(path, k)) for k, v in state.items() if k[0] != "$"}
        info = layer.node["info"] = {"whole": self._exact and "$state" not in state}
        if "$state" in state:
            fields["$state"] = _object("declared", None, self.value(state["$state"], f"{path}.$state"))
        if "$workers" in state:
            notes = self._notes["workers"][path]
            olds = [[one, its, self._exact] if one else None for one, its in zip(state["$workers"], notes, strict=True)]
            fields["$workers"] = _object("workers", {"generators": [its.get("generators") for its in notes]}, olds)
        for topic in ("elapsed", "durations"):
            noted = ((*where.rpartition(".")[::2], value) for where, value in self._notes[topic].items())
            info[topic] = {name: value for owner, name, value in noted if owner == path}

    def fill(self, record: _StandIn, fields: dict[str, Any], path: str) -> None:
        record.node["k"] = list(fields)
        record.inner["v"] = [self.value(inner, _join(path, name)) for name, inner in fields.items()]

    def _items(self, items: Any, path: str) -> list[Any]:
        return [self.value(inner, f"{path}.{index}") for index, inner in enumerate(items)]

    def value(self, node: Any, path: str) -> Any:
        if type(node) is tuple:
            return tuple(self._items(node, path))
        if type(node) is list:
            listed: list[Any] = self.found.setdefault(path, [])
            listed += self._items(node, path)
            return listed
        if type(node) is not dict:
            self.found[path] = node
            return node
        if "$" in node:
            return self._marked(node, node["$"], path)
        entries: dict[Any, Any] = self.found.setdefault(path, {})
        entries.update((key, self.value(inner, _join(path, key))) for key, inner in node.items())
        return entries

    def _marked(self, node: dict[str, Any], tag: str, path: str) -> Any:
        if tag == "same":
            return self.found.get(node["as"], _StandIn({"t": "keep"}))
        if tag == "env":
            return self.env(node["layers"], path)
        if tag == "view":
            self.views.add(path)
            root = self.value(node["of"], f"{path}.of").ravel("K")
            self.found[path] = np.ndarray(node["shape"], node["dtype"], root, node["offset"], node["strides"])
            return self.found[path]
        found = self.found[path] = _StandIn({"t": tag})
        if tag == "enum":
            found.node.update({"class": node["class"], "name": node["name"]})
            found.inner["v"] = node["value"]
        elif tag == "object":
            is_namespace = node["class"] in map(records.class_name, records.NAMESPACES)
            found.node.update(
                {"t": "record", "class": node["class"], "kind": "namespace" if is_namespace else "object"}
            )
            self.fill(found, node["fields"], path) if "fields" in node else self.aside.append(found)
        elif tag == "objects":
            found.node["shape"], found.inner["v"] = node["shape"], self._items(node["items"], path)
        elif tag in CONTAINERS:
            self._container(found, node, path)
        elif tag != "keep":
            found.node.update({"t": "object", "kind": node["class"] if tag == "native" else tag})
            found.node["class"] = node.get("class", tag)
            if tag == "space":
                found.inner["v"] = tuple(self._items(node["generators"], path))
            else:
                found.inner["v"] = (
                    self.value(node["state"], path + "/") if tag == "declared" else node.get("state", node.get("rows"))
                )
        return found

    def _container(self, found: _StandIn, node: dict[str, Any], path: str) -> None:
        if (cls := _STANDARD.get(node["class"], node["class"])) is not None:
            found.node["class"] = cls
        found.node.update((name, node[name]) for name in ("factory", "maxlen") if name in node)
        if "keys" in node:
            found.inner["k"] = self._items(node["keys"], f"{path}.keys")
        found.inner["v"] = self._items(node["items"], path)
        if "fields" in node:
            found.inner["attrs"] = {k: self.value(v, _join(f"{path}.fields", k)) for k, v in node["fields"].items()}


def _object(kind: str, info: dict[str, Any] | None, state: Any = None) -> _StandIn:
    node = {"t": "object", "kind": kind, "class": f":{kind}", **({} if info is None else {"info": info})}
    return _StandIn(node, {} if state is None and info is not None else {"v": state})


class _Encoder(DataEncoder):
    def special(self, value: Any, path: str) -> Node:
        if not isinstance(value, _StandIn):
            return NotImplemented
        is_mutable = value.node["t"] not in ("keep", "enum", "tuple", "frozenset")
        return (self.shared if is_mutable else self.nested)(self._stand_in, value, path)

    def _stand_in(self, value: _StandIn, path: str) -> Node:
        node = dict(value.node)
        for name, inner in value.inner.items():
            if node["t"] == "object" and node["kind"] not in ("env", "layer", "attrs"):
                node[name] = self.encode(inner, path)
            elif type(inner) is dict:
                node[name] = {
                    "t": "dict",
                    "k": list(inner),
                    "v": [self.encode(v, f"{path}.{k}") for k, v in inner.items()],
                }
            elif type(inner) is list:
                node[name] = [self.encode(one, f"{path}.{index}") for index, one in enumerate(inner)]
            else:
                node[name] = self.encode(inner, path)
        return node
