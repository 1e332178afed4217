"""What a save stores of the census: an *entry* for each slot and each object that training has changed.

They are extras of the kind "census", with the entries by label. The `role` in their info says what those are:

    slots    `places` has the label of each one's holder and its name, and `deleted` the slots that are gone
    objects  they are restored in place
    notes    no entries. `arrays` has digests of what did not change, `numbers` the fields of a `state_dict` that did
             not, `imported` the modules that the loop imported, and `call` the number of the framework's call.

A *spot* is the number of an object in a census (`register.py`). A *lens* shows what an object holds (`lenses.py`).
*Extras* are what training has done to an object beyond its own state (`state/capturing/extras.py`).
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from savegame.arrays import bulk, is_array
from savegame.format.paths import join
from savegame.state import items, kinds
from savegame.state.capturing import forms
from savegame.state.capturing.batches import Flaw, Literal
from savegame.state.capturing.holders import is_same_value
from savegame.state.census import handles, lenses, threads
from savegame.state.census.register import Mode
from savegame.state.census.sorts import Role, sort_of
from savegame.state.census.survey import is_batches
from savegame.state.census.taking import Census, declares, words_of_protocol
from savegame.state.census.watch import Changes
from savegame.state.kinds import functions, iterators, loaders, loggers, outputs, suspended
from savegame.state.kinds.base import MISSING, Scope
from savegame.state.objects import caches, generators, native_code, records, territory
from savegame.state.objects.lineage import is_a, module_of
from savegame.state.objects.naming import is_secret

KIND = "census"

_SECRET = "was set by training, and is named like a secret, so it is not stored. Have the script set it at its start"
_PERMITS = "has lent permits, which a restart gives back, as it cannot tell which of your threads held them"
_HELD = "is a generator in a partial, a method or a default argument, where no other can be put. Use a variable"
_LATE = (
    "is a module that the loop imported by a computed name, so a restart cannot restore its variables. Import it "
    "before the loop"
)

open_runs: weakref.WeakSet[Any] = weakref.WeakSet()  # each has a `state`


@dataclass
class _Extras:
    entries: dict[str, Any] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)


class Entries:
    """The entries of one save. `state` is the run's own."""

    def __init__(self, census: Census, state: Any) -> None:
        self._census, self._register = census, census.register
        self._others = _items_of_other_runs(state)
        self._changes: Changes | None = None
        self._extras: dict[tuple[str, bool, bool], _Extras] = {}

    def literals(self, seen: Container[int]) -> list[Literal]:
        """Return the extras. `seen` has the `id` of what the walk has met."""
        census, self._extras = self._census, {}
        self._objects = census.keeper.outside_objects()
        changes = self._changes = self._changes or census.watch.changes(self._objects)
        whole, slots = self._by_unit(changes)
        whole.update(spot for spot in census.borders if self._has_left_state(spot, seen))
        self._add_late_modules(whole, slots)
        for spot in sorted(whole):
            self._add_object(spot)
        for spot, changed in sorted(slots.items()):
            for name, value in changed.items():
                self._add_slot(spot, name, value)
        self._add_gaps(seen)
        self._add_notes({*whole, *changes.whole, *changes.slots}, slots, seen)
        del self._objects
        return [
            Literal("extras", {"kind": KIND}, [None, one.entries], {"role": role, **one.info}, _scope(repeats))
            for (role, repeats, _), one in self._extras.items()
        ]

    def _by_unit(self, changes: Changes) -> tuple[set[int], dict[int, dict[str, Any]]]:
        """Return the objects that are saved whole, and the slots."""
        register, whole, slots = self._register, set(changes.whole), dict[int, dict[str, Any]]()
        whole.update(self._census.watch.with_gradients(self._objects))
        for spot, changed in changes.slots.items():
            if register.units[spot] < 0 or register.lenses[spot] is lenses.TENSOR:
                slots[spot] = dict(changed)
            else:
                whole.add(spot)
        whole = {spot if register.units[spot] < 0 else register.units[spot] for spot in whole}
        attributes = {spot for spot in whole if register.parents[spot] in register.declaring}
        built = [spot for spot in whole if self._is_generator(spot) and kinds.handler_of(self._objects[spot])]
        for spot in (*built, *filter(self._is_suspended, self._census.borders)):
            lens = register.lenses[parent] if (parent := register.parents[spot]) >= 0 else None
            if lens is not None and lens.put is not None and register.units[parent] < 0:
                attributes.add(spot)  # a restore makes a new generator
            elif lens is not None and register.units[parent] >= 0:
                whole = {*whole, register.units[parent]}
            elif lens is not None:
                self._gap(register.label(spot), _HELD)
                whole = whole - {spot}
        for spot, name in chain(
            self._census.carried, ((register.parents[one], register.keys[one]) for one in attributes)
        ):
            if self._objects[spot] is not None and (lens := register.lenses[spot]) is not None:
                slots.setdefault(spot, {})[name] = lens.one(self._objects[spot]).get(name, MISSING)
        return {spot for spot in whole - attributes if self._objects[spot] is not None}, slots

    def _is_suspended(self, spot: int) -> bool:
        return self._is_generator(spot) and kinds.kind_of(self._objects[spot]) in suspended.BUILDERS

    def _is_generator(self, spot: int) -> bool:
        return type(self._objects[spot]) is types.GeneratorType

    def _has_left_state(self, spot: int, seen: Container[int]) -> bool:
        value = self._objects[spot]
        if value is None or id(value) in seen or self._census.keeper.is_member(value):
            return False
        return not isinstance(value, tuple | frozenset)

    def _is_another_runs(self, spot: int) -> bool:
        line = (self._objects[one] for one in self._register.line(spot))
        return any(id(one) in self._others or (outputs.has_own_run(one) and not self._is_claimed(one)) for one in line)

    def _is_claimed(self, value: Any) -> bool:
        return self._census.is_claimed(value)

    def _to(self, role: str, *, repeats: bool = False, is_optional: bool = False) -> _Extras:
        extras = self._extras.setdefault((role, repeats, is_optional), _Extras())
        extras.info |= {"optional": True} if is_optional else {}
        return extras

    def _add_object(self, spot: int) -> None:
        value, mode = self._objects[spot], self._register.modes[spot]
        if self._is_another_runs(spot) or (Mode.LIBRARY in mode and not _is_librarys_data(value)):
            return
        if kinds.kind_of(value).form == "unknown" and (Mode.VOUCHED in mode or self._is_declared(spot)):
            return
        if self._is_datasets_handle(spot, value):
            return
        if type(value) is caches.CACHED:  # one of code is pure, and code could not be built
            value = [call for call in caches.calls_of(value) if not _holds_code(call[2])]
        self._to("objects", repeats=Mode.DECLARED in mode).entries[self._register.label(spot)] = value

    def _is_declared(self, spot: int) -> bool:
        owner = next((one for one in self._register.line(spot) if one in self._register.declaring), None)
        return owner is not None and self._census.is_declared(spot, self._objects[owner])

    def _add_slot(self, spot: int, name: Any, value: Any) -> None:
        census, register = self._census, self._register
        lens, mode = register.lenses[spot], register.modes[spot]
        if type(name) is not str or lens is None or not lens.counts(name, value, census.words):
            return
        if (spot, name) in census.settled and is_same_value(census.settled[spot, name], value):
            return
        if self._is_another_runs(spot) or id(value) in self._others or self._is_set_up(value):
            return
        if self._is_datasets_handle(spot, value):
            return
        if name == "_iterator" and outputs.hides_state(value):  # its loader is the gap
            return
        if self._is_in_library(spot) and not self._is_librarys_state(spot, name, value):
            return
        if is_a(self._objects[spot], "threading.Semaphore") and any(threads.frames_of(lambda thread: True)):
            self._gap(register.label(spot), _PERMITS)
            return
        is_optional = spot in register.declaring and declares(type(self._objects[spot]), name)
        self._put(
            self._to("slots", repeats=Mode.DECLARED in mode, is_optional=is_optional), register.label(spot), name, value
        )

    def _is_datasets_handle(self, spot: int, value: Any) -> bool:
        """Return whether a value is a handle that a dataset holds. A restarted dataset opens it again."""
        if Mode.VOUCHED not in self._register.modes[spot] or not handles.is_handle(value, self._census.words):
            return False
        return any(outputs.hides_state(self._objects[one]) for one in self._register.line(spot))

    def _is_in_library(self, spot: int) -> bool:
        if self._register.lenses[spot] is lenses.GLOBALS:
            return territory.owner_of(self._objects[spot], self._census.own_packages) is not territory.Owner.USER
        return Mode.LIBRARY in self._register.modes[spot]

    def _is_librarys_state(self, spot: int, name: str, value: Any) -> bool:
        """Return whether an attribute of a library's object is state.

        One that began empty has been set up for this process, as with a handle, unless it is now a generator.
        """
        first = self._census.watch.first_row(spot, self._census.keeper.outside_object).get(name)
        is_flag = value is None or type(value) is bool
        return not is_flag and _is_librarys_data(value) and (first is not None or bool(generators.kind_of(value)))

    def _is_set_up(self, value: Any) -> bool:
        """Return True for what a restart makes again in the same way: an import, an output, a framework's object."""
        role = sort_of(type(value), value).role
        if is_batches(value) or functions.handler_for(value) is functions.HOOK_HANDLE or loggers.handler_for(value):
            return False
        if role in (Role.MODULE, Role.OURS) or (self._is_claimed(value) and role is not Role.UNIT):
            return value is not MISSING
        is_output = outputs.stays_live(value) and not outputs.is_code(value)
        return is_output and not self._census.has(value) and not territory.is_users(module_of(type(value)))

    def _put(self, extras: _Extras, holder: str, name: str, value: Any) -> None:
        if value is MISSING:
            extras.info.setdefault("deleted", []).append([holder, name])
            return
        label = join(holder, name)
        if type(value) in (str, bytes) and is_secret(label):
            self._gap(label, _SECRET)
            return
        while label in extras.entries:
            label += "'"
        extras.entries[label] = value
        extras.info.setdefault("places", []).append([holder, name])

    def _gap(self, label: str, reason: str) -> None:
        self._to("gaps").entries[label] = Literal("keep", info={"flaw": Flaw(reason)})

    def _add_late_modules(self, whole: set[int], slots: dict[int, dict[str, Any]]) -> None:
        """Note those that a restore will import. What has changed in the others is taken out, as a gap."""
        for name, spots, start in self._census.late:
            if start is not None:
                self._to("notes").info.setdefault("imported", {})[name] = start
            elif changed := [spot for spot in (*whole, *slots) if spot in spots]:
                self._gap(name, _LATE)
                whole.difference_update(changed)
                bulk.drain(slots.pop(spot, None) for spot in changed)
        for name in self._census.unwatched_modules():
            self._gap(name, _LATE)

    def _add_gaps(self, seen: Container[int]) -> None:
        census = self._census
        for spot in census.unknown:
            if (value := self._objects[spot]) is not None and not self._is_another_runs(spot):
                self._gap(self._register.label(spot), forms.gap_reason(value))
        for number, find in list(loaders.lasting_gaps.items()):
            if (at := self._register.index.get(number)) is not None and id(self._objects[at]) == number:
                for name, reason in find().items():
                    self._gap(self._register.slot_label(at, name), reason)
        for library in census.libraries:
            self._gap(library.path, library.reason)
        for frame in threads.frames_of(census.watches_thread) if census.watches else ():
            if gap := threads.gap_of(frame, lambda value: census.has(value) or id(value) in seen):
                self._gap(gap.path, gap.reason)

    def _add_notes(self, changed: set[int], slots: dict[int, dict[str, Any]], seen: Container[int]) -> None:
        if self._census.call:
            self._to("notes").info["call"] = self._census.call
        if arrays := dict(self._unchanged_arrays(changed, slots, seen)):
            self._to("notes").info["arrays"] = arrays
        if numbers := list(self._unchanged_numbers(slots)):
            self._to("notes").info["numbers"] = numbers

    def _unchanged_arrays(
        self, changed: set[int], slots: dict[int, dict[str, Any]], seen: Container[int]
    ) -> Iterator[tuple[str, str]]:
        """Yield the label and the digest of each group of arrays that is not saved."""
        census, register = self._census, self._register
        is_saved = np.zeros(len(self._objects) + 1, bool)
        is_saved[list(changed)] = True
        is_saved[:-1] |= is_saved[census.watch.units] | (bulk.ids_of(self._objects) == id(None))
        unnamed = [one.spots for one in census.late if one.start is None]
        for top, positions in census.groups.items():
            if any(top in spots for spots in unnamed):
                continue
            is_rebound = register.keys[top] in slots.get(register.parents[top], ())
            if is_rebound or is_saved[census.watch.probed[positions]].any():
                continue
            if id(self._objects[top]) not in seen and not self._is_another_runs(top):
                yield register.label(top), census.digest_of_group(top)

    def _unchanged_numbers(self, slots: dict[int, dict[str, Any]]) -> Iterator[list[str]]:
        """Yield the floats that a `state_dict` reads, and that its loader might round."""
        for spot in sorted(self._register.declaring):
            if (owner := self._objects[spot]) is not None:
                read = words_of_protocol(type(owner))[0] - slots.get(spot, {}).keys()
                for name, value in records.fields_of(owner).items():
                    if name in read and type(value) is float:
                        yield [self._register.label(spot), name, repr(value)]


def _scope(repeats: bool) -> Scope:
    return Scope(notes_files=True, in_census=True, repeats=repeats)


def _items_of_other_runs(own: Any) -> set[int]:
    def targets(state: Any) -> set[int]:
        unwrapped = map(items.unwrap, state.values())
        return {id(one.target if isinstance(one, items.Attrs) else one) for one in unwrapped}

    others = [run.state for run in list(open_runs) if run.state is not own]
    return set().union(*map(targets, others)) - targets(own) if others else set()


def _levels(value: Any) -> Iterator[tuple[type, list[Any]]]:
    """Yield a value and those in its containers, a class at a time."""
    level, met = [value], set[int]()
    while level:
        below: list[Any] = []
        for cls, _, alike in bulk.by_class(level):
            if issubclass(cls, (*records.CONTAINERS.values(),)):
                new = [one for one in alike if id(one) not in met]
                met.update(map(id, new))
                below += chain.from_iterable(map(dict.values, new) if issubclass(cls, dict) else new)
            else:
                yield cls, alike
        level = below


def _is_numeric(value: Any) -> bool:
    """Return True if it has only numbers, arrays and generators. A library's texts may be paths and tokens."""
    is_keyed_by_data = not isinstance(value, dict) or all(
        sort_of(cls, some[0]).role is Role.CONSTANT for cls, some in _levels(list(value))
    )
    return is_keyed_by_data and all(
        issubclass(cls, int | float | np.number)
        or is_array(alike[0])
        or generators.kind_of(alike[0])
        or kinds.kind_of(alike[0]) is iterators.ITERATOR
        for cls, alike in _levels(value)
    )


def _is_librarys_data(value: Any) -> bool:
    return _is_numeric(value) and not native_code.Addresses().are_in(value)


def _holds_code(value: Any) -> bool:
    return any(outputs.stays_live(alike[0]) for _, alike in _levels(value))
