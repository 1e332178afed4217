"""Restores the entries of a census. They come after the items, so they make good what a loader omits or rounds.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *spot* is the number of an
object in a census (`state/census/register.py`). A *lens* shows what an object holds (`state/census/lenses.py`). An
object's *home* is the path at which it began (`state/start/origins.py`). *Extras* are what training has done to an
object beyond its own state (`state/capturing/extras.py`).
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import is_array
from savegame.format.graph import Graph, Node
from savegame.format.manifest import Gap
from savegame.format.paths import join
from savegame.format.tables import spans_of
from savegame.saved.source import Source
from savegame.state.capturing.holders import is_fixed, is_output
from savegame.state.census import entries, figures, lenses, probes
from savegame.state.census.register import Mode, call_of
from savegame.state.census.shelves import GONE
from savegame.state.census.taking import Census, Late, declares
from savegame.state.findings import Rules
from savegame.state.global_random import generators_kept, write_generators
from savegame.state.kinds.base import MISSING, Place
from savegame.state.objects import caches, lookup, records
from savegame.state.restoring.containers import refill
from savegame.state.restoring.pairing import Pairing
from savegame.state.restoring.plan import NEW, At
from savegame.state.start.origins import LABEL

LOADED = ("state_dict", "registered", "declared")  # the kinds whose states go to a loader that savegame does not know

OF_LATER_CALL = "was saved for a later call of the training function, which this start has not made"
_NO_PLACE = "was changed by training, and the script no longer has it. Skip it if that is meant"
_DIFFERS = (
    "holds other values than at the save, though training never changed it. If the script draws it at random, seed "
    "that. If it is an edit, skip it"
)
_OTHER_START = "begins with other numbers than when the loop first imported it. Import it before the loop"
_NOT_UNDONE = "has changed since the checkpoint, which does not hold it. Restart the script to go back that far"


class CensusEntry(NamedTuple):
    label: str
    node: Node | None  # None for a slot that was deleted
    place: tuple[str, str] | None  # the label of a slot's holder, and its name
    is_optional: bool  # a loader looks after it, so it is no gap if it cannot be restored


class SavedCensus:
    """What a checkpoint has of its census."""

    def __init__(self, graph: Graph) -> None:
        self.entries: list[CensusEntry] = []
        self.notes: dict[str, Any] = {}
        for extra in (one for one in graph.nodes_of("extras") if one.head["kind"] == entries.KIND):
            info, found = extra.info, graph[graph.children(extra.number)[1]].entries() or []
            is_optional = bool(info.get("optional"))
            if info["role"] == "notes":
                self.notes = info
            elif info["role"] != "gaps":
                places = map(tuple, info["places"]) if "places" in info else [None] * len(found)
                self.entries += (
                    CensusEntry(*pair, place, is_optional) for pair, place in zip(found, places, strict=True)
                )
                self.entries += (
                    CensusEntry(join(*place), None, tuple(place), True) for place in info.get("deleted", ())
                )

    def labels(self) -> list[str]:
        return [*(entry.label for entry in self.entries), *self.notes.get("arrays", ())]


def visible_in(graph: Graph) -> np.ndarray:
    """Return for each node whether the items lead to it other than through the state of a loader."""
    is_loaded = np.repeat(
        [table.type == "object" and table.head["kind"] in LOADED for table in graph.tables],
        [table.size for table in graph.tables],
    )
    extras = (one.number for one in graph.nodes_of("extras") if one.head["kind"] != entries.KIND)
    seeds, reached = np.array([*graph.roots.values(), *extras], np.int64), np.zeros(graph.size, bool)
    reached[seeds] = True
    graph.spread(seeds, reached, is_loaded)
    return reached


def carry_on(census: Census, saved: SavedCensus) -> None:
    """Say that training had changed these entries before this start."""
    for entry in saved.entries:
        if (spot := census.register.find(entry.place[0] if entry.place else entry.label)) is None:
            continue
        if entry.place:
            census.carried.add((spot, entry.place[1]))
        else:
            census.watch.is_changed[spot] = True
    imported = saved.notes.get("imported", {})
    census.late += (Late(name, range(0), imported[name]) for name in imported if name in sys.modules)


def of_later_calls(census: Census, source: Source) -> Iterator[str]:
    """Yield the paths in an open source of the objects that the script sets up for a call that it has yet to make."""
    graph = source.graph
    for name, (first, *_) in spans_of(graph.tables).items():
        for home, mark in source.items[name].origins.items():
            if home.startswith(LABEL) and call_of(home.removeprefix(LABEL)) > census.call and name in graph.roots:
                if (node := graph[first + int(mark)]).type == "object":
                    yield node.path


def import_modules(census: Census, saved: SavedCensus) -> None:
    """Import what the loop had imported, as far as the program's own code names it."""
    for name, start in saved.notes.get("imported", {}).items():
        with generators_kept():
            if "generators" in start and name not in sys.modules:
                write_generators(start["generators"])
            lookup.load_module(name, census.imports)


def offer_viewed(pairing: Pairing, census: Census, saved: SavedCensus) -> None:
    """Restore an array of the census along with the items if they have views of it, so that those stay views."""
    arrays = [entry for entry in saved.entries if entry.node and entry.node.type == "array" and not entry.place]
    wants = pairing.plan.placement.wants
    viewed = {want.base for want in wants.values() if want.base} if arrays else ()
    for entry in arrays:
        assert entry.node is not None
        is_viewed = wants.get(pairing.plan.source.address(entry.node)) in viewed and not pairing.rules.skips(
            entry.label
        )
        if is_viewed and (live := census.object_at(entry.label)) is not None:
            pairing.pair(entry.node, live, entry.label, _IN_PLACE)
    pairing.run()


class Places:
    """Plans and applies some entries. One that cannot be restored whole is left out, unless it holds weights."""

    def __init__(self, pairing: Pairing, census: Census, lost: set[int]) -> None:
        self._pairing, self._census, self._lost = pairing, census, lost
        self.failed: dict[str, str | None] = {}  # by label: why, unless the checkpoint has that gap already
        self._planned: list[tuple[CensusEntry, Any, Any]] = []  # each with its lens and its holder

    def plan(self, entry: CensusEntry) -> None:
        if call_of(entry.label) > self._census.call:  # the script has yet to set its holder up
            self._census.postponed.append(Gap(entry.label, OF_LATER_CALL))
            return
        pairing = self._pairing
        problems, lost = len(pairing.findings.problems), set(self._lost)
        lens, holder = self._find(entry)
        if holder is None:
            pairing.problem(entry.label, "saved, but not live")
        elif entry.node is not None:
            is_in_place = entry.place is None and lens is not lenses.CACHE
            pairing.pair(entry.node, holder if is_in_place else MISSING, entry.label, _IN_PLACE if is_in_place else NEW)
            pairing.run()
        if pairing.findings.problems[problems:] and not _holds_weights(entry.node):
            path, text = pairing.findings.problems[problems]
            del pairing.findings.problems[problems:]
            self.failed[entry.label] = _NO_PLACE if holder is None else f"cannot be restored: {path} {text}"
        elif (holes := self._lost - lost) and not _holds_weights(entry.node):
            names = (pairing.graph[node].info for node in holes if "gap" not in pairing.graph[node].info)
            name = next((info.get("code", info.get("output")) for info in names), None)
            self.failed[entry.label] = name and f"holds {name}, which the script has not made"
        elif holder is not None:
            self._planned.append((entry, lens, holder))

    def _find(self, entry: CensusEntry) -> tuple[Any, Any]:
        found = self._census.holder_at(entry.place[0] if entry.place else entry.label)
        if entry.place is not None:
            return found if found is not None and found[0].put is not None else (None, None)
        return found or (None, self._census.object_at(entry.label))

    def apply(self, on_gap: Callable[[Gap], object]) -> None:
        """`on_gap` hears of those that only show later."""
        for holder in {holder for _, lens, holder in self._planned if lens is figures.LENS}:
            holder.prepare(on_gap, self._made_artists())
        for entry, lens, holder in self._planned:
            value = MISSING if entry.node is None else self._pairing.plan.value(entry.node.number)
            if entry.place is not None:
                if value is not MISSING or entry.node is None:
                    self._pairing.findings.gaps += _put(lens, holder, entry.place[1], value, entry.label)
            elif lens is lenses.CACHE:
                caches.refill(holder, value)
            if entry.label.endswith("_hooks") and isinstance(value, dict):
                _make_room_for_hooks(value)

    def _made_artists(self) -> int:
        """Return how many places of the checkpoint held a part of a figure that the loop had made."""
        code, kept = self._pairing.baseline.code, self._pairing.graph.nodes_of("keep")
        artists = (node for node in kept if str(node.info.get("output")).startswith("matplotlib."))
        return sum("label" not in node.info and code.began_at(node.path) is None for node in artists)


def _put(lens: Any, holder: Any, name: str, value: Any, label: str) -> list[Gap]:
    try:
        lens.put(holder, name, value)
    except lenses.NotRestoredError as error:
        return [Gap(error.path or label, str(error))]
    return []


_IN_PLACE = At(Place.FIXED)


def _make_room_for_hooks(hooks: dict[Any, Any]) -> None:
    """Move torch's counter of hooks past the keys of restored ones.

    The counter belongs to the process, so the next hook would take the place of a restored one.
    """
    if (module := sys.modules.get("torch.utils.hooks")) is not None:
        numbers = [key + 1 for key in hooks if type(key) is int]
        module.RemovableHandle.next_id = max([module.RemovableHandle.next_id, *numbers])


def _holds_weights(top: Node | None) -> bool:
    if top is None:
        return False
    reached = np.zeros(top.graph.size, bool)
    reached[top.number] = True
    top.graph.spread(np.array([top.number]), reached)
    tables = (one for one in top.graph.tables if one.type == "object" and one.head["kind"] in ("module", "optimizer"))
    return any(table.item == top.table.item and reached[table.span].any() for table in tables)


def undo(census: Census, saved: SavedCensus, rules: Rules) -> Iterator[Gap]:
    """Undo what training has changed since a checkpoint that it had not changed by then. Yield what cannot be."""
    if census.is_between_calls:
        census.is_between_calls = False
        return
    register, known = census.register, {entry.label for entry in saved.entries}
    changes = census.watch.changes(census.keeper.outside_objects(), anew=True)

    def is_settled(spot: int, label: str) -> bool:
        unit = register.units[spot]
        is_saved = label in known or (unit >= 0 and register.label(unit) in known)
        return is_saved or rules.skips(label) or Mode.LIBRARY in register.modes[spot]

    for spot, slots in changes.slots.items():
        holder, lens = census.keeper.outside_object(spot), register.lenses[spot]
        assert lens is not None and lens.put is not None
        first = census.watch.first_row(spot, census.keeper.outside_object)
        for name, value in slots.items():
            if is_settled(spot, label := register.slot_label(spot, name)) or not lens.counts(name, value, census.words):
                continue
            if first.get(name) is GONE:
                yield Gap(label, _NOT_UNDONE)
            elif not is_output(value):
                yield from _put(lens, holder, name, first.get(name, MISSING), label)
    for spot in changes.whole:
        if census.watch.is_always_saved(spot) or is_settled(spot, label := register.label(spot)):
            continue
        holder, first = census.keeper.outside_object(spot), census.watch.first_row(spot, census.keeper.outside_object)
        parts = [*first, *first.values()] if type(first) is dict else first or ()
        if register.lenses[spot] is lenses.CACHE and not first:
            holder.cache_clear()
        elif type(holder) in _REFILLED and not any(part is GONE for part in parts):
            refill(holder, first)
        else:
            yield Gap(label, _NOT_UNDONE)


_REFILLED = (list, dict, set, collections.deque, collections.OrderedDict)


def check_unchanged(census: Census, saved: SavedCensus, rules: Rules) -> Iterator[Gap]:
    """Compare what training had not changed with the save, and put back what a loader has only rounded."""
    register = census.register
    for label, name, text in saved.notes.get("numbers", ()):
        spot = register.find(label)
        if spot is None or spot not in register.declaring or (owner := census.keeper.outside_object(spot)) is None:
            continue
        if not rules.skips(join(label, name)) and not rules.keeps(join(label, name)):
            first = census.watch.first_row(spot, census.keeper.outside_object).get(name)
            if type(now := records.fields_of(owner).get(name)) is not type(first) or now != first:
                records.set_field(owner, name, float(text))
    for name, _, start in census.late:
        then = saved.notes.get("imported", {}).get(name)
        if start and then and then["source"] == start["source"] and then["numbers"] != start["numbers"]:
            yield from () if rules.skips(name) else [Gap(name, _OTHER_START)]
    for label, digest in saved.notes.get("arrays", {}).items():
        top = register.find(label)
        if top in census.groups and not rules.skips(label) and not _is_as_saved(census, top, digest):
            yield Gap(label, _DIFFERS)


def _is_as_saved(census: Census, top: int, digest: str) -> bool:
    register, was_so = census.register, census.digest_of_group(top) == digest
    parent, name = register.parents[top], register.keys[top]
    if parent not in register.declaring or not declares(type(owner := census.keeper.outside_object(parent)), name):
        return was_so
    now, first = records.fields_of(owner).get(name), census.keeper.outside_object(top)
    for array in (now, first) if is_array(now) else ():
        if is_array(array) and f"{probes.probe(array):x}" == digest:
            records.set_field(owner, name, array)
            return True
    return not is_array(now)


def note_loaders(census: Census, saved: SavedCensus) -> None:
    """Note what loaders have assigned. That is not training's doing, and the next one will assign it again."""
    register, known = census.register, {entry.label for entry in saved.entries}
    for spot in register.declaring:
        if (owner := census.keeper.outside_object(spot)) is not None:
            fields = records.fields_of(owner).items()
            unsaved = {
                name: one for name, one in fields if is_fixed(one) and register.slot_label(spot, name) not in known
            }
            census.settled = {key: one for key, one in census.settled.items() if key[0] != spot}
            census.settled.update(((spot, name), one) for name, one in unsaved.items())
