"""How a manifest says that arrays share memory, and what became of the objects of the loop's start."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from savegame.format import dtypes, limits
from savegame.format.specs import ArraySpec, description_problem, field_of, list_of

HELD = "held"  # an object of the start has left the state, and something else holds it
GONE = "gone"  # it no longer exists


class Link(NamedTuple):
    """An array that shared memory with another, its leader. Each has its own bytes stored. Measures are in bytes."""

    array: int  # an index into the item's arrays
    row: int | None
    leader_item: str | None  # None for the same item
    leader: int
    leader_row: int | None
    offset: int  # from the leader's first element to its own
    strides: list[int]
    leader_strides: list[int]


@dataclass(slots=True)
class View:
    """Arrays of one layout that have no bytes of their own, since they lie in a stored array: one at each offset."""

    name: str
    kind: str
    dtype: str
    shape: list[int]
    strides: list[int]
    offsets: list[int]
    base: int  # an index into the arrays of `base_item`
    base_item: str | None = None  # None for the same item
    base_row: int | None = None
    device: str | None = None
    grad: bool | None = None
    read_only: bool | None = None

    def spec(self) -> ArraySpec:
        """Describe one of its arrays."""
        return ArraySpec(self.name, self.kind, self.dtype, tuple(self.shape), self.device, self.grad)


def check_origins(origins: dict[str, Any]) -> None:
    if not all(type(mark) is int or mark in (HELD, GONE) for mark in origins.values()):
        raise ValueError("an origin is neither an id nor a known mark")


def check_marked_nodes(origins: dict[str, Any], size: int) -> None:
    """Raise ValueError unless each origin that is marked with a node has one of its item's `size` nodes."""
    if not all(0 <= mark < size for mark in origins.values() if type(mark) is int):
        raise ValueError("an origin is marked with a node that is not there")


def _are_measures(values: Any) -> bool:
    return type(values) is list and all(type(value) is int and abs(value) <= limits.ARRAY_BYTES for value in values)


def _is_item(name: Any) -> bool:
    """Return True for None, which stands for the same item, and for the name of another."""
    return name is None or (type(name) is str and name != "")


def parse_link(raw: Any) -> Link:
    if not isinstance(raw, list | Link) or len(raw) != len(Link._fields):
        raise ValueError("a link between arrays is malformed")
    link = Link(*raw)
    rows = [row for row in (link.row, link.leader_row) if row is not None]
    numbers = [link.array, link.leader, link.offset, *rows]
    if not all(map(_are_measures, (numbers, link.strides, link.leader_strides))):
        raise ValueError("a link between arrays has an impossible offset or stride")
    if not _is_item(link.leader_item):
        raise ValueError("a link between arrays is malformed")
    return link


def parse_view(raw: Any) -> View:
    if isinstance(raw, View):  # it has not been through JSON
        return raw
    texts = {name: field_of(raw, name, str) for name in ("name", "kind", "dtype")}
    lists = {name: list_of(raw, name, int) for name in ("shape", "strides", "offsets")}
    optional = {"base_item": str, "base_row": int, "device": str, "grad": bool, "read_only": bool}
    others = {name: field_of(raw, name, expected, optional=True) for name, expected in optional.items()}
    view = View(**texts, **lists, base=field_of(raw, "base", int), **others)
    if view.kind == "jax" or len(view.shape) != len(view.strides) or not all(map(_are_measures, lists.values())):
        raise ValueError(f"the view {view.name!r:.80} is laid out as no array is")
    if problem := description_problem(view.spec()):
        raise ValueError(f"the view {view.name!r:.80} {problem}")
    if not _is_item(view.base_item):
        raise ValueError(f"the view {view.name!r:.80} lies in no array")
    return view


def check_places(links: list[Link], views: list[View], arrays: Mapping[str | None, Sequence[ArraySpec]]) -> None:
    """Raise ValueError unless an item's links and views fit the arrays that they name.

    `arrays` has the item's own under None. What names an item that is not in it is left unchecked.
    """
    for link in links:
        own = None, link.array, link.row, link.strides
        leader = link.leader_item, link.leader, link.leader_row, link.leader_strides
        for item, index, row, strides in (end for end in (own, leader) if end[0] in arrays):
            shape = _shape_at(arrays[item], index, row)
            if shape is None or len(shape) != len(strides):
                raise ValueError("a link points to an array that is not there, or has the strides of another")
    for view in (view for view in views if view.base_item in arrays):
        shape = _shape_at(arrays[view.base_item], view.base, view.base_row)
        if shape is None:
            raise ValueError(f"the view {view.name!r:.80} lies in no array")
        nbytes = math.prod(shape) * dtypes.item_bytes(arrays[view.base_item][view.base].dtype)
        if not lies_within(view, nbytes):
            raise ValueError(f"the view {view.name!r:.80} does not lie within its array")


def _shape_at(arrays: Sequence[ArraySpec], index: int, row: int | None) -> tuple[int, ...] | None:
    """Return the shape of an array or of a row of a stack, or None if there is no such."""
    if not 0 <= index < len(arrays):
        return None
    spec = arrays[index]
    if not spec.rows:
        return spec.shape if row is None else None
    return spec.shape[1:] if row is not None and 0 <= row < spec.shape[0] else None


def lies_within(view: View, nbytes: int) -> bool:
    """Return True if all its elements lie in so many bytes. NumPy's own check of that can overflow."""
    if not view.offsets or 0 in view.shape:
        return False
    steps = [stride * (size - 1) for stride, size in zip(view.strides, view.shape, strict=True)]
    low = min(view.offsets) + sum(step for step in steps if step < 0)
    high = max(view.offsets) + sum(step for step in steps if step > 0) + dtypes.item_bytes(view.dtype)
    return low >= 0 and high <= nbytes


def check_mapped(note: Any) -> None:
    """Raise ValueError unless this is the note of an array that lies within a file which was mapped read-only."""
    layout = {name: field_of(note, name, list) for name in ("shape", "strides")}
    name, dtype, offset = field_of(note, "file", str), field_of(note, "dtype", str), field_of(note, "offset", int)
    view = parse_view({"name": name, "kind": "numpy", "dtype": dtype, **layout, "offsets": [offset], "base": 0})
    field_of(note, "time", int)
    field_of(note, "plain", bool)
    if not lies_within(view, field_of(note, "size", int)):
        raise ValueError(f"an array does not lie within the file that it maps, {name!r:.80}")
