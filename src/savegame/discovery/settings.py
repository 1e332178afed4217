"""Tells settings from state, and finds the settings that were edited between two starts."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Container, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from savegame.arrays import is_array
from savegame.discovery import constants, labels
from savegame.discovery.places import Attribute, Key, Location
from savegame.discovery.search import container_of
from savegame.state.kinds import outputs
from savegame.state.objects import records
from savegame.state.objects.lineage import inherits, package, per_class, short_name
from savegame.state.objects.naming import CONFIG_CLASS, CONFIG_NAME, is_secret
from savegame.state.start import plain_values

_DEPTH, _WIDTH = 8, 100  # how far edits are looked for inside objects, and in containers of which size


def is_wiring(value: Any) -> bool:
    """Return whether a value is code, an output or a part of the process, which every start sets up for itself."""
    return package(type(value)) in ("typing", "__future__") or outputs.stays_live(value)


def attributes_of(value: Any) -> dict[str, Any]:
    fields = {} if container_of(type(value)) is tuple else records.fields_of(value)
    return {name: inner for name, inner in fields.items() if type(name) is str}


def config_entries(label: str, value: Any) -> dict[str, Key | Attribute] | None:
    """Return the entries of a script's arguments or config by path.

    Returns None for anything else, or if it holds more than plain values. A part that it holds twice is listed once.
    """
    if not (_is_config_class(type(value)) or CONFIG_NAME.fullmatch(label)):
        return None
    found, seen, stack = dict[str, Key | Attribute](), dict[int, Any](), [(label, value, _DEPTH)]
    while stack:
        path, part, depth = stack.pop()
        if id(part) in seen:
            continue
        seen[id(part)], below = part, []
        if depth < 0 or (places := _places_in(part)) is None:
            return None
        for key, place in places.items():
            if constants.is_plain(inner := place.read()) or outputs.is_code(inner):
                found[f"{path}.{key}"] = place
            else:
                below.append((f"{path}.{key}", inner, depth - 1))
        stack += reversed(below)
    return found


@per_class
def _is_config_class(cls: type) -> bool:
    is_named_so = CONFIG_CLASS.fullmatch(short_name(cls)) is not None
    return is_named_so or inherits(cls, [argparse.Namespace]) or package(cls) == "omegaconf"


def _places_in(part: Any) -> dict[Any, Key | Attribute] | None:
    if package(type(part)) == "omegaconf" and isinstance(part, MutableMapping):
        kept = (key for key in part if not part._get_node(key)._is_interpolation())  # type: ignore[attr-defined]
        return {key: _OmegaKey(part, key) for key in kept if key in part}  # "???" is not
    if type(part) is dict:
        keys = list(part)
        has_names = constants.are_constant(keys) and constants.can_be_shown(keys)
        return {key: Key(part, key) for key in keys} if has_names else None
    if records.record_kind(type(part)) in ("object", "namespace"):
        return {name: Attribute(part, name) for name in attributes_of(part)}
    return None


class _OmegaKey(Key):
    def write(self, value: Any) -> None:
        with sys.modules["omegaconf"].read_write(self.owner):
            super().write(value)


def snapshot(value: Any) -> Any:
    """Return a copy of a setting, for `is_unchanged`."""
    return value if is_wiring(value) else constants.copy_of(value)


def is_unchanged(value: Any, before: Any) -> bool:
    if value is before:
        return True
    are_plain = type(value) is type(before) and constants.is_plain(value) and constants.is_plain(before)
    return are_plain and constants.text_of(value) == constants.text_of(before)


class Setting(NamedTuple):
    text: str
    entry: Location | None = None  # where it is, if that is in a config
    value: Any = None  # of such an entry


def describe(values: Mapping[str, Any], timers: set[str], within: Container[str] | None = None) -> dict[str, Setting]:
    """Return each plain value in or below these, by path. Secrets, and what is new at every start, are left out.

    If `within` is given, only those paths are looked into.
    """
    seen, found = set[int](), dict[str, Setting]()
    stack = [(label, value, _DEPTH) for label, value in reversed(list(values.items()))]
    while stack:
        path, value, depth = stack.pop()
        if (within is not None and path not in within) or _is_data(path, value):
            continue
        if (settings := _settings_at(path, value)) is not None:
            for below, setting in settings.items():
                found.setdefault(below, setting)
        elif depth and id(value) not in seen and _may_hold_settings(value):
            seen.add(id(value))
            stack += reversed([(f"{path}.{key}", inner, depth - 1) for key, inner in _named_in(value)])
    return {path: setting for path, setting in found.items() if _is_compared(path, setting.text, timers)}


def _is_data(path: str, value: Any) -> bool:
    base = container_of(type(value))
    return base is not None and base.__len__(value) > _WIDTH and not CONFIG_NAME.fullmatch(path)


def _settings_at(path: str, value: Any) -> dict[str, Setting] | None:
    """Return None if it is neither a plain value nor a config."""
    if type(value) is frozenset:  # whose order differs between processes
        return {}
    if constants.is_plain(value):
        return {path: Setting(constants.text_of(value))}
    if (entries := config_entries(path, value)) is None:
        return None
    return {
        below: Setting(constants.text_of(inner), entry, snapshot(inner))
        for below, entry in entries.items()
        if constants.is_plain(inner := entry.read())
    }


def _may_hold_settings(value: Any) -> bool:
    return package(type(value)) != "multiprocessing" and not is_array(value) and not is_wiring(value)


def _named_in(value: Any) -> Iterator[tuple[Any, Any]]:
    base = container_of(type(value))
    if base is list or base is tuple:
        yield from enumerate(base.__iter__(value))
        return
    yield from attributes_of(value).items()
    if base is dict:
        yield from ((key, inner) for key, inner in list(dict.items(value)) if type(key) is str)


def _is_compared(path: str, text: str, timers: set[str]) -> bool:
    path = labels.without_number(path)
    name = path.rpartition(".")[2]
    tells_time = (name in timers and "seed" not in name.lower()) or plain_values.tells_time(path, text)
    return not tells_time and not is_secret(path)
