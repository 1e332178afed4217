"""Refuses the items that a restore could only replace, since the script would not see the new ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from savegame.arrays import is_array, is_immutable, leaf_of
from savegame.errors import unsupported
from savegame.format.manifest import RESERVED_ITEMS
from savegame.state import items, kinds
from savegame.state.kinds.base import RegisteredHandler
from savegame.state.objects import frames, pytrees, records

_FILLED = ("sequence", "dict", "record", "bytearray", "shard", "loader")  # a loader's gap says what to do


def _is_immutable(value: Any) -> bool:
    """Return True for JAX's values, and for the registered ones that can only be built."""
    cls = type(value)
    if is_immutable(value) or (pytrees.is_value(cls) and pytrees.has_arrays(value)):
        return True
    handler = kinds.handler_of(value)
    if isinstance(handler, RegisteredHandler):
        return handler.builds and not records.is_pure_python(cls)
    return handler is not None and handler.frozen


def check_in_place(value: Any, path: str) -> None:
    value = items.unwrap(value)
    if _is_immutable(value):
        raise unsupported(
            path,
            f"a bare {'JAX array' if is_immutable(value) else type(value).__name__} is immutable, so it cannot be "
            'restored in place. Keep it in a dict that the loop reads and assigns, as in `loop = {"x": x}` and '
            '`loop["x"] = update(loop["x"])`, and give that dict. Or let savegame.resumable() find it.',
        )
    if frames.function_of(value, is_unlikely=True):
        raise unsupported(
            path,
            "locals() is only a copy of a function's variables, so a restore would not reach them. Name them, as in "
            'savegame.attrs(locals(), "obs", "total"). Or let savegame.resumable() find them.',
        )
    if is_array(value):
        if not leaf_of(value).writable():
            raise unsupported(
                path, "this array is read-only or broadcast, so it cannot be restored. Copy it, or keep it in a dict."
            )
    elif isinstance(value, tuple):
        for index, inner in enumerate(value):
            check_in_place(inner, f"{path}.{index}")
    elif isinstance(value, frozenset) or not (kinds.kind_of(value).form in _FILLED or kinds.handler_of(value)):
        raise unsupported(
            path,
            f"a bare {type(value).__name__} cannot be restored in place. Keep it in a dict or a dataclass, or "
            'name it with savegame.attrs(obj, "name") or savegame.attrs(globals(), "name").',
        )


def check_items(state: Any) -> None:
    """Refuse a `state` that a Checkpointer could not restore."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) and name for name in state):
        raise TypeError('state must be a dict from names to items, such as {"policy": policy}')
    for name, value in state.items():
        if name in RESERVED_ITEMS:
            raise ValueError(f"the item name {name!r} is reserved")
        check_in_place(value, name)


def are_same_items(state: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    def objects(found: Mapping[str, Any]) -> dict[str, int]:
        unwrapped = ((name, items.unwrap(value)) for name, value in found.items())
        return {name: id(value.target if isinstance(value, items.Attrs) else value) for name, value in unwrapped}

    return objects(state) == objects(other)
