"""Plans the restore of columns. Each row gets the twin that it would get in a short sequence."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import is_array, is_tensor, leaf_of
from savegame.format import limits
from savegame.format.nodes import Node
from savegame.state import records
from savegame.state.context import Action, At, Promise
from savegame.state.handlers.base import MISSING, PRIVATE, Place
from savegame.state.planner import Planner


class Lives(NamedTuple):
    """The live values in the places of a column's first rows."""

    values: list[Any]  # MISSING where there is none
    label: Callable[[int], str]  # a row's path
    in_step: bool  # they are likely to be the rows' twins; a buffer's, which moves on, are not

    def field(self, key: Any, name: Any, bases: list[Any]) -> Lives:
        """Those of one field of the rows, where `bases` has the rows as tuples or dicts."""
        found = [MISSING if basis is None or not _has(basis, key) else basis[key] for basis in bases]
        return Lives(found, lambda row: f"{self.label(row)}.{name}", self.in_step)


NOTHING = Lives([], str, False)
_HOLDERS = 4  # of a live row that nothing else holds: its container, the list of lives, a variable, and the argument


def _has(basis: Any, key: Any) -> bool:
    return key in basis if isinstance(basis, dict) else key < len(basis)


def plan(planner: Planner, node: Node, lives: Lives, at: At) -> Action:
    """The action gives the list of rows."""
    of, count, context = node["of"], node["n"], planner.context
    context.spend(count * (8 if of in ("none", "numbers", "union", "refs") else limits.ROW_BYTES))
    if node.get("id") in planner.made:
        return planner.made[node["id"]].peek
    if at.place is Place.FIXED and of in ("none", "numbers", "scalars"):
        return context.problem(lives.label(0), "saved plain values, which cannot be restored in place")
    action = _PLANS[of](planner, node, lives, at)
    if not context.skip or of in ("nodes", "union"):
        return action
    kept = {
        row: live for row, live in enumerate(lives.values) if live is not MISSING and context.skips(lives.label(row))
    }
    return (lambda: [kept.get(row, value) for row, value in enumerate(action())]) if kept else action


def _whole(planner: Planner, node: Node) -> Action:
    want = planner.context.placement.want(planner.name, planner.item.arrays, node["i"])
    return lambda: want.value


def _plain(planner: Planner, node: Node, lives: Lives, at: At) -> Action:
    if node["of"] == "none":
        return lambda: [None] * node["n"]
    array = _whole(planner, node["v"])
    return (lambda: array().tolist()) if node["of"] == "numbers" else lambda: list(array())


def _nodes(planner: Planner, node: Node, lives: Lives, at: At) -> Action:
    if not any(type(one) in (dict, list) for one in node["v"]) and not (lives.values and planner.context.skip):
        return lambda: node["v"]
    padded = itertools.chain(lives.values, itertools.repeat(MISSING))
    actions = [
        planner.plan(one, live, lives.label(row), at)
        for (row, one), live in zip(enumerate(node["v"]), padded, strict=False)
    ]
    return lambda: [action() for action in actions]


def _union(planner: Planner, node: Node, lives: Lives, at: At) -> Action:
    tags, split = _whole(planner, node["k"]), [NOTHING] * len(node["v"])
    if lives.values:
        first = np.asarray(planner.now(node["k"]))[: len(lives.values)]
        split = [_chosen(lives, np.flatnonzero(first == tag).tolist()) for tag in range(len(split))]
    variants = [plan(planner, inner, its, at) for inner, its in zip(node["v"], split, strict=True)]

    def merged() -> list[Any]:
        sources = [collections.deque(variant()).popleft for variant in variants]
        return [sources[tag]() for tag in tags().tolist()]

    return merged


def _chosen(lives: Lives, rows: list[int]) -> Lives:
    return Lives(
        [lives.values[row] for row in rows],
        lambda row: lives.label(rows[row]) if row < len(rows) else "",
        lives.in_step,
    )


def _references(planner: Planner, node: Node, lives: Lives, at: At) -> Action:
    owner, numbers = planner.of(node.get("item", planner.name)), np.asarray(planner.now(node["v"]), np.int64)
    starts = np.array(owner.index.starts, np.int64)
    places = np.searchsorted(starts, numbers, "right") - 1
    if places.min() < 0:
        raise ValueError("a reference points to an object that is not there")
    wanted = {place: int(starts[place]) for place in np.unique(places).tolist()}
    planner.context.unplanned += (
        (owner, number, MISSING, "", At(Place.LOOSE, False, at.in_env)) for number in wanted.values()
    )

    def resolved() -> list[Any]:
        promises = {place: owner.made[number] for place, number in wanted.items()}
        rows = {place: one.peek() if one.is_column else [one.peek()] for place, one in promises.items()}
        return [
            rows[place][row] for place, row in zip(places.tolist(), (numbers - starts[places]).tolist(), strict=True)
        ]

    return resolved


def _named(planner: Planner, node: Node) -> dict[int, Any]:
    """The twins that the checkpoint names, by row."""
    return planner.context.twins.reserved_among(planner.name, node["id"], node["n"]) if "id" in node else {}


def _define(planner: Planner, node: Node, action: Action, shells: Any = MISSING) -> Action:
    promise = Promise(action, shells, is_column=True)
    planner.context.promises.append(promise)
    if "id" in node:
        planner.made[node["id"]] = promise
    return promise.run


def _arrays(planner: Planner, node: Node, lives: Lives, at: At) -> Action:
    context, specs, index = planner.context, planner.item.arrays, node["v"]["i"]
    column, first = context.placement.want(planner.name, specs, index), next(iter(lives.values), None)
    if is_tensor(first) and is_array(first):
        column.device = leaf_of(first).device
    del first
    rows = set(_named(planner, node))
    if at.place not in PRIVATE or at.place is Place.SLOTS:
        # Nobody could tell whether an array that only its container holds was filled or replaced.
        for row, live in enumerate(lives.values):
            is_held = lives.in_step and live is not MISSING and sys.getrefcount(live) > _HOLDERS
            if is_held or at.place is Place.FIXED or context.twins.is_followed(live):
                rows.add(row)
    for row in sorted(rows):
        live, path = lives.values[row] if row < len(lives.values) else MISSING, lives.label(row)
        want = context.placement.want(planner.name, specs, index, row)
        number = node["id"] + row if "id" in node else None
        if not context.is_skipped(path) and (problem := planner.offer(want, number, live, path, at)):
            context.problem(path, problem)
    return _define(planner, node, lambda: column.value)


def _tuples(planner: Planner, node: Node, lives: Lives, at: At, cls: Any = tuple) -> Action:
    bases = [live if isinstance(live, tuple) else None for live in lives.values]
    if at.place is Place.FIXED and any(basis is None or len(basis) != len(node["v"]) for basis in bases):
        return planner.context.problem(lives.label(0), "saved a tuple, live something else")
    names = node.get("k") or range(len(node["v"]))
    fields = [
        plan(planner, inner, lives.field(key, name, bases), at)
        for key, (name, inner) in enumerate(zip(names, node["v"], strict=True))
    ]

    def rows() -> list[Any]:
        found = _zipped(fields, node["n"])
        return list(found) if cls is tuple else [tuple.__new__(cls, row) for row in found]

    return rows


def _zipped(fields: list[Action], count: int) -> Any:
    return zip(*(field() for field in fields), strict=True) if fields else [()] * count


def _mutable(planner: Planner, node: Node, lives: Lives, at: At) -> Action:
    of, count, context = node["of"], node["n"], planner.context
    cls: Any = list if of == "list" else dict
    if of == "record":
        cls = planner.class_of(node, node["kind"], next(iter(lives.values), None), at)
        if cls is None and not context.loads:
            return planner.no_class(node, lives.label(0) if lives.values else planner.name)
        if cls is not None and issubclass(cls, tuple):
            return _tuples(planner, node, lives, at, cls)
    twins, bases = _twins(planner, node, lives, at, cls)
    rows: list[Any]
    names: Any = range(len(node["v"])) if of == "list" else node["k"]
    as_fields = [None if one is None else records.fields_of(one) if of == "record" else one for one in bases]
    below = at.below(True)
    fields = [
        plan(planner, inner, lives.field(name, name, as_fields), below)
        for name, inner in zip(names, node["v"], strict=True)
    ]
    if of == "record":
        rows = [
            records.Record(node["class"], {}, node["kind"]) if cls is None else records.build(cls, {})
            for _ in range(count)
        ]
    else:
        rows = [cls() for _ in range(count)]
    for row, twin in twins.items():
        rows[row] = twin

    def fill() -> list[Any]:
        found = _zipped(fields, count)
        for twin in twins.values():
            if of != "record":
                twin.clear()
            for name in records.fields_of(twin).keys() - names if of == "record" else ():
                object.__delattr__(twin, name)
        for row, its in zip(rows, found, strict=True):
            if of == "list":
                row.extend(its)
            elif of == "dict":
                row.update(zip(names, its, strict=True))
            else:
                for name, value in zip(names, its, strict=True):
                    records.set_field(row, name, value)
        return rows

    return _define(planner, node, fill, rows)


def _twins(planner: Planner, node: Node, lives: Lives, at: At, cls: Any) -> tuple[dict[int, Any], list[Any]]:
    """The twins by row, and the same as a list with None for the other rows."""
    context, named, found = planner.context, _named(planner, node), {}
    for row in {*named, *(row for row, live in enumerate(lives.values) if live is not MISSING)}:
        live, path = lives.values[row] if row < len(lives.values) else MISSING, lives.label(row)
        if context.skip and context.is_skipped(path):
            continue
        stand_in = {"t": "row", "id": node["id"] + row} if "id" in node else {"t": "row"}
        if at.place is Place.FIXED and id(live) in context.twins.taken:
            context.problem(path, "is also in another place, and was saved apart from that")
        elif (twin := planner.twin(stand_in, live, path, at, lambda one: type(one) is cls)) is not MISSING:
            found[row] = twin
        elif at.place is Place.FIXED:
            context.problem(path, f"saved {cls.__name__}, live {type(live).__name__}")
    return found, [found.get(row) for row in range(max(found, default=-1) + 1)]


_PLANS: dict[str, Callable[[Planner, Node, Lives, At], Action]] = {
    **dict.fromkeys(("none", "numbers", "scalars"), _plain),
    **dict.fromkeys(("list", "dict", "record"), _mutable),
    **{"nodes": _nodes, "union": _union, "refs": _references, "arrays": _arrays, "tuple": _tuples},
}
