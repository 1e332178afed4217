"""The nodes of plain data.

Another thread may change a container meanwhile, so each is first copied by one call, which the GIL makes atomic.
"""

from __future__ import annotations

import base64
import collections
import enum
import math
import struct
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from savegame.arrays import is_array, is_immutable, leaf_of
from savegame.arrays.jax_arrays import DonatedError
from savegame.errors import UnsupportedValueError, unsupported
from savegame.format import dtypes, limits
from savegame.format.nodes import Node
from savegame.snapshot.sources import Group
from savegame.state import generators, outputs, pytrees, records, values
from savegame.state.encoder import Encoder
from savegame.state.lineage import class_of, is_a, package
from savegame.state.records import CONTAINERS, DICTS, FACTORIES
from savegame.state.visits import path_in

_INLINE_BYTES = 1024
# A dict of arrays gets a file of its own from this size on, so that it is linked while its neighbours change.
_OWN_FILE_BYTES, _OWN_FILES = 16 << 10, 64
_NAMED_ARRAYS = 100_000  # a dict of fewer is no table, so that its values can be loaded by their paths
_FUTURE = "is a Future, whose result cannot be saved. Keep the result in its place, or exclude it if that is not used"


class DataEncoder(Encoder):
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
        if cls is dict:
            return self.shared(self._dict, value, path)
        if cls is list:
            return self.shared(self._sequence, value, path)
        if not is_array(value):
            return self._compound(value, cls, path)
        try:
            return self.array(leaf_of(value), path)
        except TypeError as error:
            if isinstance(error, DonatedError) and self.scope.complete and not self.scope.in_columns:
                return {"t": "keep"}
            return self.cannot(path, str(error), f"cannot be stored: {error}")

    def _compound(self, value: Any, cls: type, path: str) -> Node:
        if cls is tuple or cls is frozenset:
            return self.nested(self._sequence, value, path)
        if cls is set or cls is collections.deque:
            return self.shared(self._sequence, value, path)
        if cls in DICTS.values():
            return self.shared(self._dict, value, path)
        if cls is bytes or cls is bytearray:
            return self._bytes(value, path) if cls is bytes else self.shared(self._bytes, value, path)
        if cls in weakref.ProxyTypes:
            return self._unknown(value, path)
        if not isinstance(value, np.generic) and (node := self.special(value, path)) is not NotImplemented:
            return node
        try:
            return self._other(value, cls, path)
        except UnsupportedValueError:
            raise
        except TypeError as error:
            return self.cannot(path, str(error), f"cannot be stored: {error}")

    def _other(self, value: Any, cls: type, path: str) -> Node:
        if isinstance(value, np.generic):
            held = np.asarray(value)
            return {"t": "scalar", "dtype": dtypes.numpy_name(held.dtype), "v": held.tobytes().hex()}
        if cls is np.ndarray and value.dtype == object:
            return self.shared(self._objects, value, path)
        if generators.kind_of(value):
            return self.shared(self._generator, value, path)
        if isinstance(value, enum.Enum):
            self.visits.classes.add(cls)
            inner = self.encode(value.value, path) if isinstance(value.value, int | float | str) else None
            return {"t": "enum", "class": records.class_name(cls), "name": value.name, "v": inner}
        kind = value._kind if isinstance(value, records.Record) else records.record_kind(cls)
        if kind == "enum":
            return {"t": "enum", "class": value.type_name, "name": value[0], "v": self.encode(value[1], path)}
        if kind and (self.scope.keeps_code or outputs.is_description(class_of(value))) and outputs.stays_live(value):
            return self._unknown(value, path)
        if isinstance(value, dict):
            return self.shared(self._dict, value, path)
        if pytrees.is_node(cls) and (kind or outputs.is_plain_object(value)) and not outputs.stays_live(value):
            return (self.nested if kind == "namedtuple" else self.shared)(self._pytree, value, path)
        if kind:
            return (self.nested if kind == "namedtuple" else self.shared)(self._record, value, path)
        if parts := values.take_apart(value):
            return {"t": "value", "class": parts[0], "v": self.anonymous(parts[1], path)}
        return self._unknown(value, path)

    def _unknown(self, value: Any, path: str) -> Node:
        cls, scope = class_of(value), self.scope
        if scope.complete and is_a(value, "concurrent.Future"):
            return self.cannot(path, "a Future cannot be stored", _FUTURE)
        if outputs.stays_live(value):
            is_wiring = outputs.is_description(cls) or not (outputs.is_code(value) or hasattr(value, "fileno"))
            if scope.keeps_code or (self.takes_objects and is_wiring):
                return self.code(value, path)
        elif not (scope.keeps_code or self.takes_objects):
            pass
        elif outputs.hides_state(value) and not scope.in_columns:
            self.result.gaps.append(outputs.hidden_gap(value, path))
            return {"t": "keep"}
        elif issubclass(cls, tuple(CONTAINERS.values())) and not hasattr(cls, "n_sequence_fields"):
            return (self.nested if issubclass(cls, tuple | frozenset) else self.shared)(self._sequence, value, path)
        elif outputs.is_plain_object(value) or (scope.keeps_code and not scope.lenient and records.is_pure_python(cls)):
            inner = scope._replace(keeps_code=True, lenient=scope.lenient or not scope.keeps_code)
            return self.shared(lambda one, at: self.within(inner, self._plain_object, one, at), value, path)
        name = cls.__qualname__
        return self.cannot(
            path,
            f"a value of type {name} cannot be stored. Give it state_dict() and load_state_dict(), wrap it in "
            f"savegame.attrs(), or call savegame.register({name}, save=..., load=...).",
            f"is a {package(cls)}.{cls.__name__}, whose state cannot be read",
        )

    def _plain_object(self, value: Any, path: str) -> Node:
        known = len(self.result.gaps)
        node = self._record(value, path)
        if self.scope.in_env and callable(value):  # a filter's statistics are saved, and the rest is configuration
            del self.result.gaps[known:]
        return node

    def _pytree(self, value: Any, path: str) -> Node:
        """Its static fields are saved like its children, so a change that training makes to one is not lost."""
        cls, scope = class_of(value), self.scope
        inner = scope._replace(
            keeps_code=scope.keeps_code or not isinstance(value, tuple) or pytrees.role_of(cls) is not None,
            in_value=scope.in_value or pytrees.is_value(cls),
            role=scope.role or pytrees.role_of(cls),
        )
        return self.within(inner, self._record, value, path)

    def _record(self, value: Any, path: str) -> Node:
        cls, fields = type(value), records.fields_of(value)
        self.visits.classes.add(cls)
        if isinstance(value, records.Record):
            name, kind = value.type_name, value._kind
        else:
            name, kind = records.class_name(cls), records.record_kind(cls) or "object"
        encoded = [self.encode(inner, path_in(value, path, key)) for key, inner in fields.items()]
        return {"t": "record", "class": name, "kind": kind, "k": list(fields), "v": encoded}

    def _generator(self, value: Any, path: str) -> Node:
        if self.scope.in_columns:
            raise unsupported(path, "a generator must be restored in place")
        state = self.anonymous(generators.state_of(value), path)
        return {"t": "generator", "kind": generators.kind_of(value), "v": state}

    def _bytes(self, value: Any, path: str) -> Node:
        data = bytes(value)
        if len(data) <= _INLINE_BYTES:
            return {"t": type(value).__name__, "v": base64.b64encode(data).decode()}
        return {"t": type(value).__name__, "v": self.anonymous(np.frombuffer(data, np.uint8), path)}

    def _objects(self, value: np.ndarray, path: str) -> Node:
        return {"t": "objects", "shape": list(value.shape), "v": self._values(value.ravel().tolist(), path)}

    def _sequence(self, value: Any, path: str) -> Node:
        cls = type(value)
        tag = (
            cls.__name__ if cls in CONTAINERS.values() else next(n for n, c in CONTAINERS.items() if issubclass(cls, c))
        )
        inner = self._values(list(value if cls is CONTAINERS[tag] else CONTAINERS[tag].__iter__(value)), path, value)
        if cls is list and self.scope.anonymous and type(inner) is list:
            return inner
        node = {"t": tag, "v": inner}
        if tag == "deque":
            node["maxlen"] = value.maxlen
        if cls is not CONTAINERS[tag]:
            self._subclass(value, node, path)
        return node

    def _values(self, rows: list[Any], path: str, holder: Any = None) -> Node:
        if len(rows) >= limits.COLUMNS_FROM_ROWS:
            if node := self.columns(rows, path, partial(path_in, holder if isinstance(holder, tuple) else None, path)):
                return node
        if isinstance(holder, tuple) and not self.scope.private:
            return [self.encode(inner, path_in(holder, path, index)) for index, inner in enumerate(rows)]
        return [self.encode(inner, f"{path}.{index}") for index, inner in enumerate(rows)]

    def _subclass(self, value: Any, node: dict[str, Any], path: str) -> None:
        cls = type(value)
        node["class"] = next((name for name in DICTS if DICTS[name] is cls), None) or records.class_name(cls)
        self.visits.classes.add(cls)
        attributes = getattr(value, "__dict__", None)
        if attributes is value:
            node["self"] = True
        elif attributes and attributes.keys() == {"_metadata"}:  # of a module's `state_dict`
            node["attrs"] = self.anonymous(attributes, path)
        elif attributes:
            node["attrs"] = self.fields(attributes, path)

    def fields(self, fields: dict[Any, Any], path: str) -> Node:
        """For a dict that only stands for some object's attributes."""
        return self.nested(self._dict, fields, path)

    def _dict(self, value: Any, path: str) -> Node:
        ordered = isinstance(value, collections.OrderedDict)
        entries = dict(list(collections.OrderedDict.items(value))) if ordered else dict.copy(value)
        node: dict[str, Any] = {"t": "dict"}
        if type(value) is not dict:
            self._subclass(value, node, path)
        if isinstance(value, collections.defaultdict):
            node["factory"] = next((name for name, one in FACTORIES.items() if one is value.default_factory), None)
            if node["factory"] is None and value.default_factory is not None:
                node["code"] = self.code(value.default_factory, f"{path}.default_factory").get("code", "")
        group = self._own_group(value, entries, path)
        node.update(self.grouped(group, self._entries, entries, path) if group else self._entries(entries, path))
        return node

    def _entries(self, entries: dict[Any, Any], path: str) -> Node:
        if len(entries) >= limits.COLUMNS_FROM_ROWS and not self.group.whole and _is_table(entries):
            keys, rows = list(entries), list(entries.values())
            entries.clear()  # it would count as a holder of the rows
            if table := self.columns(rows, f"{path}.values", lambda index: f"{path}.{keys[index]}"):
                return {"k": self._values(keys, f"{path}.keys"), "v": table}
            entries = dict(zip(keys, rows, strict=True))
        keys = [
            key if type(key) is str and key.isascii() else self.encode(key, f"{path}.keys.{index}")
            for index, key in enumerate(entries)
        ]
        labels: Iterable[Any] = entries
        if dict in map(type, keys):
            labels = [f"#{at}" if _is_object(keys[at]) else key for at, key in enumerate(entries)]
        start = f"{path}." if path else ""
        return {
            "k": keys,
            "v": [self.encode(one, f"{start}{key}") for key, one in zip(labels, entries.values(), strict=True)],
        }

    def _own_group(self, value: dict[Any, Any], entries: dict[Any, Any], path: str) -> Group | None:
        if self.group.whole or self.scope.in_columns or not entries or self.groups >= _OWN_FILES:
            return None
        if _is_table(entries) and len(entries) >= limits.COLUMNS_FROM_ROWS and not hasattr(value, "_metadata"):
            return None
        if (path == self.group.name and type(value) is dict) or not all(map(is_array, entries.values())):
            return None
        metadata = getattr(value, "_metadata", None)
        if isinstance(metadata, dict) and isinstance(metadata.get(""), dict) and "version" in metadata[""]:
            return Group(path, whole=True)  # a module's state_dict()
        if any(map(is_immutable, entries.values())):  # they are grouped by what they are for
            return None
        if path != self.group.name and sum(inner.nbytes for inner in entries.values()) >= _OWN_FILE_BYTES:
            return Group(path)
        return None


def _is_table(entries: dict[Any, Any]) -> bool:
    """Whether a long dict that begins like this one is worth storing as columns."""
    key, value = next(iter(entries.items()))
    if isinstance(value, int | float | tuple | list | np.generic):
        return True
    return isinstance(key, tuple) or len(entries) >= _NAMED_ARRAYS


def _is_object(key: Node) -> bool:
    """Whether a key is a mutable object, which has no name that another process would know it by."""
    return type(key) is dict and ("id" in key or key["t"] in ("ref", "keep"))


def _text(value: str) -> Node:
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON would merge adjacent surrogates
        return {"t": "str", "v": value.encode("utf-32-le", "surrogatepass").hex()}
    return value
