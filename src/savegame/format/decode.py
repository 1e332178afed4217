"""Nodes to values."""

from __future__ import annotations

import base64
import collections
import enum
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from savegame.errors import CorruptCheckpointError, SavegameError
from savegame.format import columns, dtypes, generators, limits, nodes, records, values
from savegame.format.encode import DICTS, FACTORIES
from savegame.format.nodes import Node

_LONGEST_ARGUMENT = 1 << 16
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Decoder:
    """Decodes one item. `array` gives the loaded value of an array by its index."""

    def __init__(
        self,
        array: Callable[[int], Any],
        classes: records.Classes,
        rebuild: Callable[[Node, Any], Any] = lambda node, state: state,
    ) -> None:
        self.classes = classes
        self._array = array
        self._rebuild = rebuild
        self._room = limits.memory_bytes()

    def value(self, node: Node, where: str) -> Any:
        """Decode a tree from a file; `where` names it if it makes no sense."""
        try:
            return self.decode(node)
        except SavegameError:
            raise
        except Exception as error:  # well-formed nodes with senseless contents can make a constructor raise anything
            raise CorruptCheckpointError(f"{where} is malformed: {type(error).__name__}: {error!s:.400}") from error

    def _spend(self, nbytes: int) -> None:
        """Count memory that is out of proportion to the size of the files."""
        self._room -= nbytes
        if self._room < 0:
            raise MemoryError("it declares more values than this machine's memory can hold")

    def decode(self, node: Node) -> Any:
        if type(node) is list:
            return [self.decode(inner) for inner in node]
        if type(node) is not dict:
            return node
        tag = node["t"]
        if tag == "array":
            return self._array(node["i"])
        if tag == "dict":
            return self.mapping(node, zip(self.decode(node["k"]), self.decode(node["v"]), strict=True))
        if tag == "columns":
            self._spend(_column_bytes(node))
            return columns.decode(self, node)
        if tag == "keep":
            return None
        inner = self.decode(node["v"])
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](inner)
        if tag == "deque":
            return collections.deque(inner, node["maxlen"])
        if tag == "record":
            cls = self.classes.find(node["class"], node["kind"], node["k"])
            return self.record(node, dict(zip(node["k"], inner, strict=True)), cls)
        if tag == "enum":
            return self._enum(node, inner)
        if tag == "object":
            return self._rebuild(node, inner)
        if tag in ("bytes", "bytearray"):
            self._spend(getattr(inner, "nbytes", 0))
        elif tag in ("value", "generator") and node.get("class") != "slice":
            _check_arguments(inner)
        return _simple(tag, node, inner)

    def record(self, node: Node, fields: dict[str, Any], cls: type | None) -> Any:
        return records.Record(node["class"], fields, node["kind"]) if cls is None else records.build(cls, fields)

    def mapping(self, node: Node, pairs: Any) -> dict[Any, Any]:
        if "class" not in node:
            return dict(pairs)
        cls = DICTS.get(node["class"]) or self.classes.find(node["class"], "dict")
        if cls is None:
            return dict(pairs)
        base: Any = next((known for known in DICTS.values() if issubclass(cls, known)), dict)
        value: dict[Any, Any] = base.__new__(cls)
        for key, inner in pairs:
            base.__setitem__(value, key, inner)
        if isinstance(value, collections.defaultdict):
            value.default_factory = FACTORIES.get(node["factory"])
        if node.get("self"):
            object.__setattr__(value, "__dict__", value)
        elif "attrs" in node:
            vars(value).update(self.decode(node["attrs"]))
        return value

    def _enum(self, node: Node, inner: Any) -> Any:
        member = _member(self.classes, node, inner)
        if member is None:
            return records.Record(node["class"], {"name": node["name"], "value": inner}, "enum")
        return member


def _column_bytes(node: Node) -> int:
    fields = node["v"] if node["of"] != "nodes" and type(node["v"]) is list else ()
    own: int = node["n"] * (8 if node["of"] in ("none", "numbers", "union") else limits.ROW_BYTES)
    return own + sum(map(_column_bytes, fields))


def _check_arguments(value: Any) -> None:
    """A range or an empty array takes no room, and a constructor that iterates over it may take all there is."""
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_arguments(inner)
    elif isinstance(value, range) and value[_LONGEST_ARGUMENT:]:
        raise ValueError("a range is in the place of plain values")
    elif (
        isinstance(value, np.ndarray) and not value.nbytes and math.prod(filter(None, value.shape)) > _LONGEST_ARGUMENT
    ):
        raise ValueError("an empty array is in the place of plain values")


def _member(classes: records.Classes, node: Node, inner: Any) -> Any:
    cls: Any = classes.find(node["class"], "enum")
    if cls is None:
        return None
    if node["name"] in cls.__members__:
        return cls.__members__[node["name"]]
    return cls(inner) if issubclass(cls, enum.Flag) and type(inner) is int else None


def missing_classes(tree: Node, classes: records.Classes) -> Iterator[str]:
    """The classes in `tree` that would come back as something other than themselves."""
    for node in nodes.walk(tree):
        tag = node["t"]
        if tag == "record" or (tag == "columns" and node["of"] == "record"):
            found = classes.find(node["class"], node["kind"], node["k"])
        elif tag == "enum":
            found = _member(classes, node, node["v"])
        elif tag == "dict" and "class" in node:
            found = DICTS.get(node["class"]) or classes.find(node["class"], "dict")
        else:
            continue
        if found is None:
            yield node["class"]


def _simple(tag: str, node: Node, inner: Any) -> Any:
    if tag == "int":
        return int(inner, 16)
    if tag == "float":
        return struct.unpack("<d", bytes.fromhex(inner))[0]
    if tag == "str":
        return bytes.fromhex(inner).decode("utf-32-le", "surrogatepass")
    if tag in ("bytes", "bytearray"):
        data = base64.b64decode(inner) if isinstance(inner, str) else inner.tobytes()
        return data if tag == "bytes" else bytearray(data)
    if tag == "scalar":
        return np.frombuffer(bytearray.fromhex(inner), dtypes.numpy_dtype(node["dtype"])).reshape(())[()]
    if tag == "objects":
        array = np.empty(len(inner), object)
        for index, element in enumerate(inner):
            array[index] = element
        return array.reshape(node["shape"])
    if tag == "generator":
        return generators.build(node["kind"], inner)
    return values.build(node["class"], inner)
