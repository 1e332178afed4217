"""Reads the envs of format 1, which were trees of plain values with markers under the key "$", as graphs.

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`). An object's
*home* is the path at which it began (`state/start/origins.py`).
"""

from __future__ import annotations

import collections
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from savegame.arrays import is_array, leaf_of
from savegame.format.paths import join
from savegame.format.sharing import HELD
from savegame.saved.parts import Part
from savegame.state.capturing.batches import Literal
from savegame.state.capturing.capture import Capture
from savegame.state.kinds.base import Scope
from savegame.state.kinds.envs.chains import LOOP
from savegame.state.objects import records
from savegame.state.objects.lineage import class_name
from savegame.state.objects.records import CONTAINERS, DICTS
from savegame.state.start.origins import Origins
from savegame.state.start.shapes import Shapes

_STANDARD: dict[str, str | None] = {class_name(cls): None for cls in CONTAINERS.values()}
_STANDARD |= {class_name(cls): name for name, cls in DICTS.items()}


@dataclass
class OldEnv:
    state: dict[str, Any]
    notes: dict[str, Any]
    exact: bool = True


def as_part(old: OldEnv, path: str, origins: Origins, *, bare: bool = False) -> Part:
    """Return the env as today's format has it. With `bare`, its one layer becomes the state of an `attrs` item."""
    reader = _Reader(old)
    root = reader.env(old.state, "")
    for index, fields in enumerate(old.state.get("$far", ())):
        reader.fill(reader.aside.popleft(), fields, f"$far.{index}")
    if bare:
        (root,) = root.children[0].values()
        root.head["kind"] = "attrs"
    capture = Capture({path: root}, scope=Scope(in_env=True))
    encoded, notes = capture.items[path], collections.defaultdict(dict, old.notes)
    nodes = capture.walked.nodes_of([id(value) for value in reader.found.values()]).tolist()
    for where, node in zip(reader.found, nodes, strict=True):
        names = [*reversed(notes["landmarks"].get(where, ())), notes["homes"].get(where)]
        for name in filter(None, names if node >= 0 else ()):
            for known in (name, join(path, name)):
                encoded.origins.setdefault(known, node)
    # A live array that is a view of something else is only the twin of one that was the same view.
    for home, value in origins.at_home():
        where = home.removeprefix(f"{path}.")
        if where != home and is_array(value) and where in reader.found and where not in reader.views:
            if _position(value) != notes["views"].get(where):
                encoded.origins.setdefault(home, HELD)
    Shapes([]).mark(encoded.arrays)
    return Part.of(capture.encode()[path], path)


def _position(array: Any) -> list[int] | None:
    leaf = leaf_of(array)
    memory = leaf.whole_memory()
    if leaf.kind != "numpy":
        return None if array._base is None else [array.storage_offset(), array._base.numel()]
    is_own = leaf.owner().base is None and memory.nbytes == leaf.nbytes
    return None if is_own else [leaf.layout()[0] - leaf_of(leaf.owner()).layout()[0], leaf.owner().nbytes]


def _join(path: str, key: Any) -> str:
    return join(path, key if type(key) is str else repr(key))


class _Reader:
    def __init__(self, old: OldEnv) -> None:
        self._exact = old.exact
        self._notes = collections.defaultdict(dict, old.notes)
        self.found: dict[str, Any] = {}  # by the paths of format 1
        self.views: set[str] = set()
        self.aside: collections.deque[Literal] = collections.deque()

    def env(self, state: dict[str, Any], path: str) -> Literal:
        layout = self._notes["layout"].get(path)
        env = self.found[path] = _object("env", {"layout": layout} if layout else {}, {})
        names = [name for name in state if not name.startswith("$")]
        for position, name in enumerate(names):  # a reference to a layer is one to the env from there inwards
            inner = env if name == names[-1] else _object("env", {}, {})
            inner.children[0] = {
                one: self.found.setdefault(f"{_join(path, one)}/", _object("layer", {}, {}))
                for one in names[: position + 1]
            }
            self.found[_join(path, name)] = inner
        for name, layer in env.children[0].items():
            self._layer(layer, state[name], _join(path, name))
        if LOOP in state:
            env.children[0][LOOP] = self.value(state[LOOP], LOOP)
        return env

    def _layer(self, layer: Literal, state: dict[str, Any], path: str) -> None:
        fields = layer.children[0] = {k: self.value(v, _join(path, k)) for k, v in state.items() if k[0] != "$"}
        info = layer.info = {"whole": self._exact and "$state" not in state}
        if "$state" in state:
            fields["$state"] = _object("declared", None, self.value(state["$state"], f"{path}.$state"))
        if "$workers" in state:
            notes = self._notes["workers"][path]
            olds = [[one, its, self._exact] if one else None for one, its in zip(state["$workers"], notes, strict=True)]
            fields["$workers"] = _object("workers", {"generators": [its.get("generators") for its in notes]}, olds)
        for topic in ("elapsed", "durations"):
            noted = ((*where.rpartition(".")[::2], value) for where, value in self._notes[topic].items())
            info[topic] = {name: value for owner, name, value in noted if owner == path}

    def fill(self, record: Literal, fields: dict[str, Any], path: str) -> None:
        record.head["keys"] = tuple(fields)
        record.children = [self.value(inner, _join(path, name)) for name, inner in fields.items()]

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
            return self.found.get(node["as"], Literal("keep"))
        if tag == "env":
            return self.env(node["layers"], path)
        if tag == "view":
            self.views.add(path)
            root = self.value(node["of"], f"{path}.of").ravel("K")
            self.found[path] = np.ndarray(node["shape"], node["dtype"], root, node["offset"], node["strides"])
            return self.found[path]
        found = self.found[path] = Literal(tag)
        if tag == "enum":
            found.head, found.info, found.children = {"class": node["class"]}, {"name": node["name"]}, [node["value"]]
        elif tag == "object":
            is_namespace = node["class"] in map(class_name, records.NAMESPACES)
            found.type, found.head = (
                "record",
                {"class": node["class"], "kind": "namespace" if is_namespace else "object"},
            )
            self.fill(found, node["fields"], path) if "fields" in node else self.aside.append(found)
        elif tag == "objects":
            found.head, found.children = {"shape": tuple(node["shape"])}, self._items(node["items"], path)
        elif tag in CONTAINERS:
            self._container(found, node, path)
        elif tag != "keep":
            found.type = "object"
            found.head = {"kind": node["class"] if tag == "native" else tag, "class": node.get("class", tag)}
            found.children = [self._state(node, tag, path)]
        return found

    def _state(self, node: dict[str, Any], tag: str, path: str) -> Any:
        if tag == "space":
            return tuple(self._items(node["generators"], path))
        return self.value(node["state"], path + "/") if tag == "declared" else node.get("state", node.get("rows"))

    def _container(self, found: Literal, node: dict[str, Any], path: str) -> None:
        head = {"class": _STANDARD.get(node["class"], node["class"]), "factory": node.get("factory")}
        found.head = {
            name: value for name, value in (head | {"maxlen": node.get("maxlen")}).items() if value is not None
        }
        keys = self._items(node["keys"], f"{path}.keys") if "keys" in node else None
        values = self._items(node["items"], path)
        found.children = values if keys is None else list(chain.from_iterable(zip(keys, values, strict=True)))
        if node.get("fields"):
            found.head["attrs"] = True
            found.children.append({k: self.value(v, _join(f"{path}.fields", k)) for k, v in node["fields"].items()})


def _object(kind: str, info: dict[str, Any] | None, state: Any) -> Literal:
    return Literal("object", {"kind": kind, "class": f":{kind}"}, [state], info)
