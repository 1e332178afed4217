"""Values to nodes. Scalars are copied into the nodes at once; arrays are only listed, for the snapshot to copy.

Another thread may change a container meanwhile, so each is first copied by one call, which the GIL makes atomic.
"""

from __future__ import annotations

import base64
import collections
import enum
import math
import struct
import types
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from savegame.arrays import Leaf, is_array, leaf_of
from savegame.errors import UnsupportedValueError, unsupported
from savegame.format import dtypes, limits
from savegame.format.manifest import Gap
from savegame.format.nodes import Node, join
from savegame.snapshot.sources import Array, Encoded, Group
from savegame.state import generators, outputs, records, values
from savegame.state.handlers.base import Handler, Scope
from savegame.state.lineage import class_of, package
from savegame.state.records import CONTAINERS, DICTS, FACTORIES
from savegame.state.visits import ID_BITS, Visit, Visits, path_in, split

_INLINE_BYTES = 1024
_FAR_FROM_DEPTH = 32  # an object further down is set aside, so that a chain of any length can be stored
# A dict of arrays gets a file of its own from this size on, so that it is linked while its neighbours change.
_OWN_FILE_BYTES, _OWN_FILES = 16 << 10, 64
_NAMED_ARRAYS = 100_000  # a dict of fewer values under names is no table, so that they can be loaded one by one
_ANONYMOUS = Scope(private=True, anonymous=True)
Encode = Callable[[Any, str], Node]


class Encoder:
    """Encodes the plain data of one item. A subclass adds columns, and objects with handlers."""

    def __init__(self, visits: Visits, names: Sequence[str], position: int, path: str, scope: Scope) -> None:
        """`names` are those of all items of the capture, and this is the one at `position`."""
        self.visits = visits
        self.names = names
        self.result = Encoded(None, [])
        self.group = Group(path)
        self.scope = scope
        self.takes_objects = False  # whether a plain object is saved by its attributes wherever it is met
        self.first_number = position << ID_BITS
        self.next_number = self.first_number + 1  # the first is kept for the item itself
        self.referred: set[str] = set()  # the other items that this one refers to
        self._path = path
        self._groups = 0
        self._array_at: dict[Any, tuple[int, int]] = {}  # the index and id, by memory
        self._depth = 0
        self._aside: list[tuple[Encode, Any, int, Scope, Group]] = []
        self._root: Any = None

    def item(self, value: Any, root: Any) -> Encoded:
        """`root` is the key of the object that this item defines, wherever else it is met."""
        self._root = root
        self.result.tree = self.encode(value, self._path)
        self.finish()
        return self.result

    def finish(self) -> None:
        for index, (encode, value, number, scope, self.group) in enumerate(self._aside):  # noqa: B020
            node = self.within(scope, encode, value, join(self._path, f"$far.{index}"))
            self.result.far.append({**node, "id": number - self.first_number})
        self._aside.clear()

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
            return self.cannot(path, str(error), f"cannot be stored: {error}")

    def anonymous(self, value: Any, path: str) -> Node:
        """For a value that was made to be stored."""
        return self.within(_ANONYMOUS, self.encode, value, path)

    # These run in every stall, where a context manager would cost as much as the work inside it.
    def nested(self, encode: Encode, value: Any, path: str) -> Node:
        if self._depth >= (_FAR_FROM_DEPTH + 8 if self.scope.in_columns else limits.DEPTH):
            raise unsupported(path[:120], f"nests deeper than {limits.DEPTH} levels")
        self._depth += 1
        try:
            return encode(value, path)
        finally:
            self._depth -= 1

    def within(self, scope: Scope, encode: Encode, value: Any, path: str) -> Node:
        outer, self.scope = self.scope, scope
        try:
            return encode(value, path)
        finally:
            self.scope = outer

    def grouped(self, group: Group, encode: Encode, value: Any, path: str) -> Node:
        outer, self.group = self.group, group
        self._groups += 1
        try:
            return encode(value, path)
        finally:
            self.group = outer

    def shared(self, encode: Encode, value: Any, path: str, key: Any = None, handler: Handler | None = None) -> Node:
        """The node of a mutable object where it is first met, and a reference to that everywhere else."""
        if self.scope.anonymous:
            return self.nested(encode, value, path)
        key, numbers = id(value) if key is None else key, self.visits.numbers
        number = numbers.get(key)
        if key == self._root:
            self._root = None
        elif number is not None:
            self.visits.singles.append(Visit(value, number, path, self.scope, False, handler))
            return self.reference(number)
        else:
            number = numbers[key] = self.take_numbers(1)
        assert number is not None
        far = self._depth >= _FAR_FROM_DEPTH and handler is None and not self.scope.in_columns
        self.visits.singles.append(Visit(value, number, path, self.scope, not far, handler))
        if far:
            self._aside.append((encode, value, number, self.scope, self.group))
            return self.reference(number)
        node = self.nested(encode, value, path)
        node["id"] = number - self.first_number
        return node

    def take_numbers(self, count: int) -> int:
        self.next_number += count
        return self.next_number - count

    def reference(self, number: int) -> dict[str, Any]:
        position, local = split(number)
        if number - local == self.first_number:
            return {"t": "ref", "to": local}
        self.referred.add(self.names[position])
        return {"t": "ref", "to": local, "item": self.names[position]}

    def mark(self) -> tuple[Any, ...]:
        lengths = len(self.result.arrays), len(self.result.gaps), len(self._aside), len(self._array_at)
        return self.visits.mark(), self.next_number, *lengths

    def rewind(self, mark: tuple[Any, ...]) -> None:
        """Forget all that was encoded since `mark`."""
        visits, self.next_number, arrays, gaps, aside, known = mark
        self.visits.rewind(visits)
        del self.result.arrays[arrays:], self.result.gaps[gaps:], self._aside[aside:]
        while len(self._array_at) > known:
            self._array_at.popitem()

    def array(self, leaf: Leaf, path: str, *, may_overlap: bool = True) -> Node:
        """Each file and each item has the bytes of its own arrays, also of those that another has."""
        if leaf.grad and self.scope.in_columns:
            raise unsupported(path, "a tensor that requires grad must be restored in place")
        if len(leaf.shape) > limits.DIMENSIONS:
            raise unsupported(path, f"has more than {limits.DIMENSIONS} dimensions")
        arrays = self.result.arrays
        if self.scope.anonymous:
            arrays.append(Array(leaf, path, self.group, None, leaf.order()))
            return {"t": "array", "i": len(arrays) - 1}
        index, number = self._array_at.setdefault((leaf.identity(), leaf.grad), (len(arrays), self.next_number))
        self.visits.singles.append(Visit(leaf.value, number, path, self.scope, True))
        if index == len(arrays):
            self.next_number += 1
            if may_overlap:
                self.visits.arrays.append((leaf, number))
            arrays.append(Array(leaf, path, self.group, None, leaf.order(), steady=not self.group.whole))
        elif self.group.whole or arrays[index].group is not self.group:
            arrays.append(Array(leaf, path, self.group, index, leaf.order()))
            index = len(arrays) - 1
        return {"t": "array", "i": index, "id": number - self.first_number}

    def special(self, value: Any, path: str) -> Node:
        """A node for a value that has its own way of being saved, or NotImplemented."""
        return NotImplemented

    def columns(self, rows: list[Any], path: str, label: Callable[[int], str]) -> Node:
        """A node that holds a long sequence in few arrays, or None. `label` gives a row's path."""
        return None

    def is_plain_class(self, sample: Any) -> bool:
        """Whether objects like this one are saved as records of their attributes, with no more to it."""
        return False

    def cannot(self, path: str, refusal: str, reason: str) -> Node:
        """For a value that cannot be saved: an error, or a gap and a node that keeps the live value."""
        if self.scope.in_columns or not self.scope.lenient:
            raise unsupported(path, refusal)
        self.result.gaps.append(Gap(path, reason))
        return {"t": "keep"}

    def code(self, value: Any, path: str) -> Node:
        if self.scope.in_columns:
            raise unsupported(path, "must keep its live value")
        name = outputs.name_of(value)
        self.visits.code.append((path, name, value))
        node: dict[str, Any] = {"t": "keep", "code" if outputs.is_code(value) else "output": name}
        if type(value) is types.MethodType and (owner := self.visits.numbers.get(id(value.__self__))) is not None:
            node["v"] = self.reference(owner)
        return node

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
        if self.scope.keeps_code and kind and outputs.stays_live(value):
            return self.code(value, path)
        if isinstance(value, dict):
            return self.shared(self._dict, value, path)
        if kind:
            return (self.nested if kind == "namedtuple" else self.shared)(self._record, value, path)
        if parts := values.take_apart(value):
            return {"t": "value", "class": parts[0], "v": self.anonymous(parts[1], path)}
        return self._unknown(value, path)

    def _unknown(self, value: Any, path: str) -> Node:
        cls, scope = class_of(value), self.scope
        if outputs.stays_live(value):
            if scope.keeps_code or (self.takes_objects and not outputs.is_code(value) and not hasattr(value, "fileno")):
                return self.code(value, path)
        elif not (scope.keeps_code or self.takes_objects):
            pass
        elif outputs.hides_state(value) and not scope.in_columns:
            self.result.gaps.append(Gap(path, f"is a {cls.__name__}, whose position cannot be read"))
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
        labels = (
            f"#{index}" if is_object(node) else key for index, (key, node) in enumerate(zip(entries, keys, strict=True))
        )
        return {
            "k": keys,
            "v": [self.encode(inner, join(path, key)) for key, inner in zip(labels, entries.values(), strict=True)],
        }

    def _own_group(self, value: dict[Any, Any], entries: dict[Any, Any], path: str) -> Group | None:
        if self.group.whole or self.scope.in_columns or not entries or self._groups >= _OWN_FILES:
            return None
        if _is_table(entries) and len(entries) >= limits.COLUMNS_FROM_ROWS and not hasattr(value, "_metadata"):
            return None
        if not all(map(is_array, entries.values())):
            return None
        metadata = getattr(value, "_metadata", None)
        if isinstance(metadata, dict) and isinstance(metadata.get(""), dict) and "version" in metadata[""]:
            return Group(path, whole=True)  # a module's state_dict()
        if path != self.group.name and sum(inner.nbytes for inner in entries.values()) >= _OWN_FILE_BYTES:
            return Group(path)
        return None


def _is_table(entries: dict[Any, Any]) -> bool:
    """Whether a long dict that begins like this one is worth storing as columns."""
    key, value = next(iter(entries.items()))
    if isinstance(value, int | float | tuple | list | np.generic):
        return True
    return type(key) is not str or len(entries) >= _NAMED_ARRAYS


def is_object(key: Node) -> bool:
    """Whether a key is a mutable object, which has no name that another process would know it by."""
    return type(key) is dict and ("id" in key or key["t"] in ("ref", "keep"))


def _text(value: str) -> Node:
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON would merge adjacent surrogates
        return {"t": "str", "v": value.encode("utf-32-le", "surrogatepass").hex()}
    return value
