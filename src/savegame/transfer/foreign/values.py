"""Turns the description of a pickle into values that `savegame.save` can store.

A name in the file only ever picks a row of the tables here. Whatever has no row becomes a `Record`.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import fractions
import os
import pathlib
import types
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from savegame.state.objects.records import FACTORIES, Record
from savegame.transfer.foreign import jax_values, numpy_values, torch_values
from savegame.transfer.foreign.numpy_values import Convert, NotBuilt
from savegame.transfer.foreign.pickles import Name, Persistent, PickledCall
from savegame.transfer.foreign.reading import Reading

Builder = Callable[[PickledCall, Convert], Any]

_SIZED = frozenset((str, bytes, bytearray))
_SCALARS = _SIZED | {type(None), bool, int, float}
_IN_PROGRESS = object()


def _cycle() -> Record:
    """Return a stand-in for a reference to an object from inside itself, which no tree can hold."""
    return Record("savegame:Cycle", {})


class Converter:
    """A function from a pickle's description to its value. What was one object in the pickle stays one.

    `outside` gives the value of a persistent id, and `builders` adds to the table of types that are built.
    """

    def __init__(self, reading: Reading, outside: Callable[[Any], Any], builders: Mapping[str, Builder]) -> None:
        self.reading = reading
        self._outside = outside
        self._builders = {**_BUILDERS, **builders}
        # By id: the node, which keeps the id in use, its value, and the values and bytes that it expands to.
        self._seen: dict[int, tuple[Any, Any, int, int]] = {}

    def __call__(self, node: Any) -> Any:
        cls, reading = type(node), self.reading
        reading.values += 1
        if cls in _SCALARS:
            if cls in _SIZED:
                reading.data_bytes += len(node)
            return node
        if cls is Name:
            return _constant(node.text)
        if cls is Persistent:
            found = self._outside(node.key)
            return self(found) if type(found) is Name else found
        if id(node) in self._seen:
            _, value, values, data_bytes = self._seen[id(node)]
            reading.expand(values, data_bytes)
            return _cycle() if value is _IN_PROGRESS else value
        self._seen[id(node)] = node, _IN_PROGRESS, 0, 0
        values, data_bytes = reading.values, reading.data_bytes
        value = self._object(node) if cls is PickledCall else self._container(node, cls)
        self._seen[id(node)] = node, value, reading.values - values, reading.data_bytes - data_bytes
        reading.expand(0, 0)  # repeated text may have passed the limit
        return value

    def _container(self, node: Any, cls: type) -> Any:
        if cls is dict:
            return _mapping({}, node.items(), self)
        if cls in (set, frozenset):
            return _set(cls, node, self)
        return self(bytes(node)) if cls is memoryview else cls(map(self, node))

    def _object(self, call: PickledCall) -> Any:
        if builder := self._builders.get(call.name):
            with suppress(NotBuilt):
                value = builder(call, self)
                if builder is numpy_values.array:
                    call.state = None  # frees the pickled copy of its data
                return value
        return _record(call, self)


def _constant(name: str) -> Any:
    if name == "builtins:Ellipsis":
        return ...
    return numpy_values.TYPES.get(name) or torch_values.constant(name) or Record(name, {})


def _mapping(target: Any, pairs: Iterable[tuple[Any, Any]], convert: Convert) -> Any:
    """Fill `target` with the converted pairs, and return it.

    Keys that were told apart by identity may be equal as records. Then the result is a list of pairs.
    """
    converted = [(convert(key), convert(value)) for key, value in pairs]
    with suppress(TypeError, ValueError, RuntimeError):
        for key, value in converted:
            target[key] = value
        if len(target) == len(converted):
            return target
    return converted


def _set(cls: type, elements: Iterable[Any], convert: Convert) -> Any:
    """Return a set of the converted elements, or a list if they cannot be hashed or told apart."""
    converted = list(map(convert, elements))
    with suppress(TypeError, ValueError, RuntimeError):
        if len(found := cls(converted)) == len(converted):
            return found
    return converted


def _attributes(state: Any) -> dict[str, Any] | None:
    """Return the attributes in an object's state, or None if its class gave the state a form of its own."""
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:  # with slots
        state = {**(state[0] or {}), **state[1]} if state[0] is None or type(state[0]) is dict else state
    if isinstance(state, PickledCall) and state.name == "collections:OrderedDict":
        state = dict(state.pairs)
    if state is None:
        return {}
    return state if type(state) is dict and all(type(key) is str for key in state) else None


def _record(call: PickledCall, convert: Convert) -> Any:
    """Return an object of an unknown class as a `Record` of its arguments, attributes and contents."""
    attributes = _attributes(call.state)
    if not call.args and attributes is not None:  # a subclass of dict or list that holds nothing else
        if call.pairs and not call.elements and attributes.keys() <= {key for key, _ in call.pairs}:
            return _mapping({}, call.pairs, convert)
        if call.elements and not call.pairs and not attributes:
            return list(map(convert, call.elements))
    fields: dict[str, Any]
    if len(call.args) == 1 and not call.new and type(call.args[0]) in _SCALARS:  # as enums are pickled
        fields = {"value": convert(call.args[0])}
    else:
        fields = {f"_{index}": convert(argument) for index, argument in enumerate(call.args)}
    if attributes is None:
        fields["_state"] = convert(call.state)
    else:
        fields.update((name, convert(value)) for name, value in attributes.items())
    if call.pairs or call.elements:
        fields["_items"] = _mapping({}, call.pairs, convert) if call.pairs else list(map(convert, call.elements))
    return Record(call.name, fields)


def _ordered_dict(call: PickledCall, convert: Convert) -> Any:
    value = _mapping(collections.OrderedDict(), [*(call.args[0] if call.args else ()), *call.pairs], convert)
    if isinstance(value, dict):  # a state dict's `_metadata`. No attribute may hide a method.
        found = (_attributes(call.state) or {}).items()
        vars(value).update((name, convert(inner)) for name, inner in found if not hasattr(value, name))
    return value


def _defaultdict(call: PickledCall, convert: Convert) -> Any:
    name = call.args[0].text if call.args and isinstance(call.args[0], Name) else ""
    factory = {"long": int, "unicode": str, **FACTORIES}.get(name.removeprefix("builtins:"))
    if factory is None and call.args and call.args[0] is not None:
        convert.reading.leave_out("the factory of a defaultdict")
    return _mapping(collections.defaultdict(factory), call.pairs, convert)


def _deque(call: PickledCall, convert: Convert) -> Any:
    elements, maxlen = (*call.args, None, None)[:2]
    return collections.deque(map(convert, [*(elements or ()), *call.elements]), maxlen)


def _bytes(call: PickledCall, convert: Convert) -> bytes:
    data = convert(call.args[0]) if call.args else b""
    if type(data) is str and call.args[1:] in (("latin1",), ("latin-1",)):
        return data.encode("latin1")
    if type(data) is not bytes:
        raise NotBuilt
    return data


def _constructor_builder(make: Callable[..., Any]) -> Builder:
    """Return the builder for a small standard type whose constructor only stores its arguments."""

    def build(call: PickledCall, convert: Convert) -> Any:
        try:
            return make(*map(convert, call.args))
        except (TypeError, ValueError, ArithmeticError):
            raise NotBuilt from None

    return build


def _time_builder(cls: type) -> Builder:
    def build(call: PickledCall, convert: Convert) -> Any:
        zone = call.args[1] if len(call.args) > 1 else None
        if zone is not None and getattr(zone, "name", None) != "datetime:timezone":
            raise NotBuilt
        zones = [] if zone is None else [datetime.timezone(convert(zone.args[0]))]
        return cls(convert(call.args[0]), *zones)

    return build


def _namespace(cls: type) -> Builder:
    def build(call: PickledCall, convert: Convert) -> Any:
        value = cls()
        vars(value).update((name, convert(inner)) for name, inner in (_attributes(call.state) or {}).items())
        return value

    return build


def _function(call: PickledCall, convert: Convert) -> Record:
    """Keep only the name of a function that was pickled with its code."""
    texts = [argument for argument in getattr(call.args[0], "args", ()) if type(argument) is str]
    return Record("builtins:function", {"name": texts[1] if len(texts) > 1 else None})


def _config(call: PickledCall, convert: Convert) -> Any:
    """Return an OmegaConf node as the plain value that it holds. Interpolations stay text."""
    fields = _attributes(call.state) or {}
    if "_content" not in fields and "_val" not in fields:
        raise NotBuilt
    return convert(fields.get("_content", fields.get("_val")))


_BUILDERS: dict[str, Builder] = {
    **numpy_values.BUILDERS,
    **torch_values.BUILDERS,
    **jax_values.BUILDERS,
    "collections:OrderedDict": _ordered_dict,
    "collections:defaultdict": _defaultdict,
    "collections:Counter": lambda call, convert: _mapping(collections.Counter(), call.args[0].items(), convert),
    "collections:deque": _deque,
    "builtins:set": lambda call, convert: _set(set, call.args[0] if call.args else (), convert),
    "builtins:frozenset": lambda call, convert: _set(frozenset, call.args[0] if call.args else (), convert),
    "_codecs:encode": _bytes,
    "builtins:bytes": _bytes,
    "builtins:bytearray": lambda call, convert: bytearray(_bytes(call, convert)),
    "builtins:complex": _constructor_builder(complex),
    "builtins:range": _constructor_builder(range),
    "builtins:xrange": _constructor_builder(range),
    "builtins:slice": _constructor_builder(slice),
    "datetime:datetime": _time_builder(datetime.datetime),
    "datetime:time": _time_builder(datetime.time),
    "datetime:date": _constructor_builder(datetime.date),
    "datetime:timedelta": _constructor_builder(datetime.timedelta),
    "decimal:Decimal": _constructor_builder(decimal.Decimal),
    "fractions:Fraction": _constructor_builder(fractions.Fraction),
    "uuid:UUID": lambda call, convert: uuid.UUID(int=call.state["int"]),
    "pathlib:PosixPath": _constructor_builder(pathlib.PurePosixPath if os.name == "nt" else pathlib.Path),
    "pathlib:WindowsPath": _constructor_builder(pathlib.Path if os.name == "nt" else pathlib.PureWindowsPath),
    "pathlib:PurePosixPath": _constructor_builder(pathlib.PurePosixPath),
    "pathlib:PureWindowsPath": _constructor_builder(pathlib.PureWindowsPath),
    "argparse:Namespace": _namespace(argparse.Namespace),
    "types:SimpleNamespace": _namespace(types.SimpleNamespace),
    "omegaconf.dictconfig:DictConfig": _config,
    "omegaconf.listconfig:ListConfig": _config,
    **{f"omegaconf.nodes:{kind}Node": _config for kind in "Any String Integer Float Boolean Bytes Path Enum".split()},
    "cloudpickle.cloudpickle:_make_function": _function,
    "dill._dill:_create_function": _function,
}
