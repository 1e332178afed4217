"""Tells settings from state, and finds the settings that were edited between two starts."""

from __future__ import annotations

import argparse
import copy
import datetime
import enum
import os
import re
import sys
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import is_array
from savegame.discovery.places import Attribute, Key, Place
from savegame.state import outputs, plain_values, records
from savegame.state.lineage import class_of, lineage, package

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, np.number, np.bool_, np.dtype),
    *(datetime.date, datetime.timedelta),
)
_CONFIG_NAME = re.compile(r"(.*[._])?(args|cfg|conf|config|flags|hparams|hyperparameters|options|settings)", re.I)
_CONFIG_CLASS = re.compile(r".*(Args|Arguments|Cfg|Config|Settings|Hyperparameters)")
_DEPTH, _WIDTH = 8, 100  # how far settings are looked for inside objects, and in containers of which size


def is_constant(value: Any) -> bool:
    """Whether it can only change by being replaced."""
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    return issubclass(type(value), _CONSTANTS) or not lineage(class_of(value)).isdisjoint(
        ("torch.device", "torch.dtype")
    )


def is_wiring(value: Any) -> bool:
    """Whether it is code, an output or a part of the process, which every start sets up for itself."""
    return value is os.environ or package(type(value)) in ("typing", "__future__") or outputs.stays_live(value)


def attributes_of(value: Any) -> dict[str, Any]:
    if type(value) in weakref.ProxyTypes or isinstance(value, tuple):
        return {}
    return records.fields_of(value) if type(value).__dictoffset__ or records.is_pure_python(class_of(value)) else {}


def config_entries(label: str, value: Any) -> dict[str, Place] | None:
    """The entries of a script's arguments or config. None for anything else, or if it holds more than plain values."""
    is_config = isinstance(value, argparse.Namespace) or package(type(value)) == "omegaconf"
    if not (is_config or _CONFIG_NAME.fullmatch(label) or _CONFIG_CLASS.fullmatch(type(value).__name__)):
        return None
    return _entries(label, value, _DEPTH)


def _entries(label: str, value: Any, depth: int) -> dict[str, Place] | None:
    places: dict[str, Place]
    if package(type(value)) == "omegaconf" and isinstance(value, MutableMapping):
        kept = (key for key in value if not value._get_node(key)._is_interpolation())  # type: ignore[attr-defined]
        places = {f"{label}.{key}": _OmegaKey(value, key) for key in kept if key in value}  # "???" is not
    elif type(value) is dict:
        places = {f"{label}.{key}": Key(value, key) for key in value}
    elif records.record_kind(type(value)) in ("object", "namespace"):
        places = {f"{label}.{name}": Attribute(value, name) for name in records.fields_of(value)}
    else:
        return None
    found: dict[str, Place] = {}
    for path, place in places.items():
        if _is_plain(inner := place.read()) or outputs.is_code(inner):
            found[path] = place
        elif depth and (below := _entries(path, inner, depth - 1)) is not None:
            found |= below
        else:
            return None
    return found


class _OmegaKey(Key):
    def write(self, value: Any) -> None:
        with sys.modules["omegaconf"].read_write(self.mapping):
            super().write(value)


def _is_plain(value: Any) -> bool:
    is_list = type(value) is list or type(value).__name__ == "ListConfig"
    return is_constant(value) or (is_list and all(map(_is_plain, value)))


def snapshot(value: Any) -> Any:
    """Of a setting, for `is_unchanged`."""
    return value if is_constant(value) or is_wiring(value) else copy.deepcopy(value)


def is_unchanged(value: Any, before: Any) -> bool:
    return value is before or (type(value) is type(before) and _is_plain(value) and repr(value) == repr(before))


class Setting(NamedTuple):
    text: str
    entry: Place | None = None  # where it is, if that is in a config
    value: Any = None  # of such an entry


def describe(values: Mapping[str, Any], timers: set[str]) -> dict[str, Setting]:
    """Each plain value in or below these, by path. Secrets, and what is new at every start, are left out."""
    seen, found = set[int](), dict[str, Setting]()
    for label, value in values.items():
        for path, setting in _leaves(label, value, _DEPTH, seen):
            found.setdefault(path, setting)
    found = {path: one for path, one in found.items() if not plain_values.is_secret(path)}
    return {path: one for path, one in found.items() if not _tells_time(path, one.text, timers)}


def _leaves(path: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Setting]]:
    if isinstance(value, dict | list | tuple) and len(value) > _WIDTH and not _CONFIG_NAME.fullmatch(path):
        return
    if _is_plain(value):
        if not isinstance(value, frozenset):  # whose order differs between processes
            yield path, Setting(repr(value))
    elif (entries := config_entries(path, value)) is not None:
        for below, entry in entries.items():
            if _is_plain(one := entry.read()):
                yield below, Setting(repr(one), entry, snapshot(one))
    elif package(type(value)) == "multiprocessing":
        return
    elif depth and id(value) not in seen and not is_array(value) and not is_wiring(value):
        seen.add(id(value))
        inner: dict[Any, Any] = dict(enumerate(value)) if isinstance(value, list | tuple) else attributes_of(value)
        for key, one in (inner | dict(dict.items(value)) if isinstance(value, dict) else inner).items():
            if type(key) is str or not isinstance(value, dict):
                yield from _leaves(f"{path}.{key}", one, depth - 1, seen)


def _tells_time(path: str, text: str, timers: set[str]) -> bool:
    name = path.rpartition(".")[2].rstrip("'")
    return (name in timers and "seed" not in name.lower()) or plain_values.tells_time(path, text)
