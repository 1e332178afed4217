"""A *handle* is what a dataset opens in each process in order to read its data, such as a file or a connection.

A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from savegame.state.census.sorts import Role, sort_of
from savegame.state.kinds import outputs
from savegame.state.objects import records, territory
from savegame.state.objects.lineage import module_of


def is_handle(value: Any, words: Container[str]) -> bool:
    """Return True for one, or for a dict or list of nothing else. `words` are those of the user's code."""
    if not isinstance(value, dict | list):
        return _is_one(value, words)
    entries = list(dict.values(value) if isinstance(value, dict) else list.__iter__(value))
    return all(one is None or _is_one(one, words) for one in entries) and any(one is not None for one in entries)


def _is_one(value: Any, words: Container[str]) -> bool:
    if outputs.is_file_class(type(value)):
        return not is_read_in_order(value, words)
    role, lens = sort_of(type(value), value)
    if role is Role.DATA and lens is not None and lens.put and not territory.is_users(module_of(type(value))):
        return any(sort_of(type(one), one).role is Role.UNKNOWN for one in records.fields_of(value).values())
    return role is Role.UNKNOWN and not outputs.hides_state(value)


def is_read_in_order(value: Any, words: Container[str]) -> bool:
    """Return True for an open file whose position matters, since the code never sets it."""
    if not outputs.is_file_class(type(value)) or "seek" in words:
        return False
    try:
        return not value.closed and bool(value.readable())
    except Exception:  # such as one that was detached
        return False
