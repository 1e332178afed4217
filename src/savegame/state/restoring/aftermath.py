"""What follows once the items have their states: undoing what loaders spoiled, and the entries of the census.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *want* is a saved array
that the restore needs (`wants.py`).
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from savegame.format.graph import Graph
from savegame.format.manifest import Gap
from savegame.format.paths import join
from savegame.state.census import probes
from savegame.state.kinds import loaders, outputs
from savegame.state.objects import records
from savegame.state.objects.lineage import member, package
from savegame.state.restoring.building import Building
from savegame.state.restoring.pairing_census import LOADED, SavedCensus
from savegame.state.restoring.plan import Plan
from savegame.state.restoring.wants import Want


@contextmanager
def arrays_guarded(plan: Plan) -> Iterator[None]:
    """Guard arrays while loaders run in the block.

    An array of another object that one of them writes to is read again.
    """
    loads = [load for load in plan.objects.values() if load.handler is not None and load.handler.name in LOADED]
    is_foreign = (
        package(load.handler.class_of(load.target)) not in ("savegame", "torch") for load in loads if load.handler
    )
    lent = {want for load in loads for want in load.borrowed}
    wants = (
        [want for want in plan.placement.wants.values() if want.is_direct and not want.is_read and want not in lent]
        if any(is_foreign)
        else []
    )
    before = {want: probes.probe(want.read_into.value) for want in wants if want.spec.parts is None and want.read_into}
    yield
    for want in wants:
        assert want.read_into
        if want in before and before[want] == probes.probe(want.read_into.value):
            continue
        if want in before or not is_in_place(plan, want):
            plan.source.read({want.item: {want.index: want.read_into}})


def is_in_place(plan: Plan, want: Want) -> bool:
    """Return True if a large live array has the saved bytes, which hashing tells sooner than reading would."""
    if want.spec.parts is None or not want.is_direct or want.read_into is None or plan.source.folder is None:
        return False
    return plan.source.holds(want.item, want.spec, want.read_into)


def without_derived(gaps: list[Gap], unmade: dict[int, Gap], graph: Graph, building: Building) -> list[Gap]:
    """Have objects make the code that they came back without, and return the gaps that remain.

    A class with `__getstate__` and `__setstate__` leaves such attributes out of its pickles and makes them again, as
    SciPy's distributions do. `unmade` has the gap of each node of code that was not found.
    """
    places = np.flatnonzero(np.isin(graph.cells, list(unmade))).tolist() if unmade else []
    holders = list(map(graph.owner_of, places))
    objects = building.restored([one for one in holders if graph.table_of(one).type == "record"])
    derived = {holder: _derive(value, graph[holder].head["keys"]) for holder, value in objects.items()}
    closed = {node: unmade[node] for node in graph.cells[places].tolist()}
    for place, holder in zip(places, holders, strict=True):
        node, made = graph[int(graph.cells[place])], derived.get(holder)
        code = made and made.get(graph[holder].head["keys"][place - graph.first[holder]])
        if not callable(code) or outputs.name_of(code) != node.info.get("code", "").removeprefix("another "):
            closed.pop(node.number, None)
    return [gap for gap in gaps if gap not in closed.values()]


def _derive(value: Any, names: list[str]) -> dict[str, Any]:
    """Give an object its own state, and keep and return what that adds of these attributes."""
    before, methods = records.fields_of(value), [member(type(value), name) for name in ("__getstate__", "__setstate__")]
    if before.keys() >= set(names) or any(type(method) is not types.FunctionType for method in methods):
        return {}
    with suppress(Exception):  # it may need what is missing
        value.__setstate__(value.__getstate__())
    after = records.fields_of(value) | before
    records.set_fields(value, {name: after[name] for name in (*names, *before) if name in after})
    return {name: after[name] for name in after.keys() - before.keys()}


def loader_iterators(plan: Plan) -> list[tuple[str, Any]]:
    """Return the path and the object of each iterator of a DataLoader that a plan has restored."""
    found = (node for node in plan.objects if plan.graph[node].kind == loaders.ITERATOR.name)
    built = ((plan.objects[node].path, plan.value(node)) for node in found)
    return [(path, value) for path, value in built if loaders.is_iterator_class(type(value))]


def settle(iterators: list[tuple[str, Any]]) -> Iterator[Gap]:
    """Take them out of the list, and bring each back to its batch. All that their loaders hold must be restored."""
    while iterators:
        path, iterator = iterators.pop(0)
        yield from (replace(gap, path=join(path, gap.path)) for gap in iterator.settle())


def shared_nodes(graph: Graph, saved: SavedCensus, is_shown: np.ndarray, plan: Plan) -> list[int]:
    """Return the nodes below the entries that `plan`, the restore of the items, has brought back for good."""
    is_final = is_shown.copy()
    is_final[[node for node, load in plan.objects.items() if load.handler and not load.handler.builds]] = True
    is_final &= plan.needed
    seeds = np.array([entry.node.number for entry in saved.entries if entry.node is not None], np.int64)
    reached = np.zeros(graph.size, bool)
    reached[seeds] = True
    return [*seeds[is_final[seeds]].tolist(), *graph.spread(seeds[~is_final[seeds]], reached, is_final)]
