"""Values to nodes. Scalars are copied into the nodes at once; arrays are only listed, for the store to copy."""

from __future__ import annotations

import base64
import collections
import enum
import math
import struct
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from savegame.arrays import Leaf, is_array, leaf_of
from savegame.errors import UnsupportedValueError
from savegame.format import columns, dtypes, generators, limits, records, values
from savegame.format.nodes import Node
from savegame.snapshot.sources import Array, Group

FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, collections.deque)}
DICTS: dict[str, Any] = {
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
    "default": collections.defaultdict,
}
_TABLE_VALUES = (int, float, tuple, list, np.generic)  # a long dict of these is stored as columns
_INLINE_BYTES = 1024
# A dict of arrays gets a file of its own from this size on, so that it is linked while its neighbours change.
_OWN_FILE_BYTES, _OWN_FILES = 16 << 10, 64


def unsupported(path: str, problem: str) -> UnsupportedValueError:
    return UnsupportedValueError(f"{path}: {problem}" if path else problem)


class Encoder:
    """Encodes one item. Subclasses add live objects by overriding `special` and `unknown`."""

    def __init__(self, name: str = "") -> None:
        self.arrays: list[Array] = []
        self.classes: set[type] = set()
        self.group = Group(name)
        self.plain_only = False  # inside columns, where nothing can be restored in place
        self._groups = 0
        self._seen: dict[Any, int] = {}
        self._depth = 0

    def encode(self, value: Any, path: str) -> Node:
        cls = type(value)
        if value is None or cls is bool:
            return value
        if cls is int:
            return value if -(1 << 53) <= value <= 1 << 53 else {"t": "int", "v": hex(value)}
        if cls is float:
            return value if math.isfinite(value) else {"t": "float", "v": struct.pack("<d", value).hex()}
        if cls is str:
            return value if value.isascii() else _text(value)
        try:
            if cls is not dict and is_array(value):
                return self.array(leaf_of(value), path)
        except TypeError as error:
            raise unsupported(path, str(error)) from None
        return self.nested(self._dict if cls is dict else self._compound, value, path)

    # These two run in every stall, where a context manager would cost as much as the work inside it.
    def nested(self, encode: Callable[[Any, str], Node], value: Any, path: str) -> Node:
        if self._depth >= limits.DEPTH:
            raise unsupported(path[:120], f"contains itself, or nests deeper than {limits.DEPTH} levels")
        self._depth += 1
        try:
            return encode(value, path)
        finally:
            self._depth -= 1

    def grouped(self, group: Group, encode: Callable[[Any, str], Node], value: Any, path: str) -> Node:
        outer, self.group = self.group, group
        self._groups += 1
        try:
            return encode(value, path)
        finally:
            self.group = outer

    def array(self, leaf: Leaf, path: str) -> Node:
        if leaf.grad and self.plain_only:
            raise unsupported(path, "a tensor that requires grad must be restored in place")
        if len(leaf.shape) > limits.DIMENSIONS:
            raise unsupported(path, f"has more than {limits.DIMENSIONS} dimensions")
        index = len(self.arrays)
        first = self._seen.setdefault(leaf.identity(), index)
        if first != index and not self.group.whole and self.arrays[first].group is self.group:
            return {"t": "array", "i": first}
        self.arrays.append(Array(leaf, path, self.group, None if first == index else first, leaf.order()))
        return {"t": "array", "i": index}

    def special(self, value: Any, path: str) -> Node:
        """A node for a value that has its own way of being saved, or NotImplemented."""
        return NotImplemented

    def unknown(self, value: Any, path: str) -> Node:
        name = type(value).__qualname__
        raise unsupported(
            path,
            f"a value of type {name} cannot be stored. Give it state_dict() and load_state_dict(), wrap it in "
            f"savegame.attrs(), or call savegame.register({name}, save=..., load=...).",
        )

    def record(self, value: Any, kind: str, path: str) -> Node:
        self.classes.add(type(value))
        fields = records.fields_of(value)
        name = value.type_name if isinstance(value, records.Record) else records.class_name(type(value))
        encoded = [self.encode(inner, f"{path}.{key}") for key, inner in fields.items()]
        return {"t": "record", "class": name, "kind": kind, "k": list(fields), "v": encoded}

    def sequence(self, items: Collection[Any], path: str) -> Node:
        if len(items) >= columns.MIN_ROWS and (node := self._columns(list(items), path)):
            return node
        return [self.encode(inner, f"{path}.{index}") for index, inner in enumerate(items)]

    def _columns(self, rows: list[Any], path: str) -> Node:
        count, outer, self.plain_only = len(self.arrays), self.plain_only, True
        try:
            return columns.encode(self, rows, path)
        except UnsupportedValueError:
            # The rows hold live objects, or something that the row-by-row pass will refuse by its exact path.
            del self.arrays[count:]
            self._seen = {key: index for key, index in self._seen.items() if index < count}
            return None
        finally:
            self.plain_only = outer

    def _compound(self, value: Any, path: str) -> Node:
        cls = type(value)
        if cls in DICTS.values():
            return self._dict(value, path)
        if cls is list:
            node = self.sequence(value, path)
            return node if type(node) is list else {"t": "list", "v": node}
        if cls in (tuple, set, frozenset):
            return {"t": cls.__name__, "v": self.sequence(value, path)}
        if cls is collections.deque:
            return {"t": "deque", "maxlen": value.maxlen, "v": self.sequence(value, path)}
        if cls in (bytes, bytearray):
            if len(value) <= _INLINE_BYTES:
                return {"t": cls.__name__, "v": base64.b64encode(value).decode()}
            return {"t": cls.__name__, "v": self.array(leaf_of(np.frombuffer(bytes(value), np.uint8)), path)}
        if (node := self.special(value, path)) is not NotImplemented:
            return node
        try:
            return self._other(value, cls, path)
        except TypeError as error:
            raise unsupported(path, str(error)) from error

    def _other(self, value: Any, cls: type, path: str) -> Node:
        if isinstance(value, np.generic):
            held = np.asarray(value)
            return {"t": "scalar", "dtype": dtypes.numpy_name(held.dtype), "v": held.tobytes().hex()}
        if cls is np.ndarray and value.dtype == object:
            return {"t": "objects", "shape": list(value.shape), "v": self.sequence(list(value.flat), path)}
        if kind := generators.kind_of(value):
            if self.plain_only:
                raise unsupported(path, "a generator must be restored in place")
            return {"t": "generator", "kind": kind, "v": self.encode(generators.state_of(value), path)}
        if isinstance(value, enum.Enum):
            self.classes.add(cls)
            inner = self.encode(value.value, path) if isinstance(value.value, int | float | str) else None
            return {"t": "enum", "class": records.class_name(cls), "name": value.name, "v": inner}
        if isinstance(value, records.Record):
            if value._kind == "enum":
                return {"t": "enum", "class": value.type_name, "name": value[0], "v": self.encode(value[1], path)}
            return self.record(value, value._kind, path)
        if isinstance(value, dict):
            return self._dict(value, path)
        if kind := records.record_kind(cls):
            return self.record(value, kind, path)
        if parts := values.take_apart(value):
            return {"t": "value", "class": parts[0], "v": self.encode(parts[1], path)}
        return self.unknown(value, path)

    def _dict(self, value: dict[Any, Any], path: str) -> Node:
        if group := self._own_group(value, path):
            return self.grouped(group, self._dict, value, path)
        node: dict[str, Any] = {"t": "dict"}
        cls = type(value)
        if cls is not dict:
            node["class"] = next((name for name in DICTS if DICTS[name] is cls), None) or records.class_name(cls)
            self.classes.add(cls)
            if isinstance(value, collections.defaultdict):
                node["factory"] = next((n for n in FACTORIES if FACTORIES[n] is value.default_factory), None)
            attributes = getattr(value, "__dict__", None)
            if attributes is value:
                node["self"] = True
            elif attributes:
                node["attrs"] = self.encode(attributes, path)
        if len(value) >= columns.MIN_ROWS and isinstance(next(iter(value.values())), _TABLE_VALUES):
            table = self._columns(list(value.values()), f"{path}.values")
            if table:
                return {**node, "k": self.sequence(value, f"{path}.keys"), "v": table}
        node["k"] = [key if type(key) is str and key.isascii() else self.encode(key, f"{path}.keys") for key in value]
        node["v"] = [self.encode(inner, f"{path}.{key}") for key, inner in value.items()]
        return node

    def _own_group(self, value: dict[Any, Any], path: str) -> Group | None:
        if self.group.whole or self.plain_only or not value or self._groups >= _OWN_FILES:
            return None
        if not all(map(is_array, value.values())):
            return None
        metadata = getattr(value, "_metadata", None)
        if isinstance(metadata, dict) and isinstance(metadata.get(""), dict) and "version" in metadata[""]:
            return Group(path, whole=True)  # a module's state_dict()
        if path != self.group.name and sum(inner.nbytes for inner in value.values()) >= _OWN_FILE_BYTES:
            return Group(path)
        return None


def _text(value: str) -> Node:
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON would merge adjacent surrogates
        return {"t": "str", "v": value.encode("utf-32-le", "surrogatepass").hex()}
    return value
