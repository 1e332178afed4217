"""Takes the census at the start of the loop. It goes a level and a class at a time, and runs no code of the objects.

A *spot* is the number of an object in a census (`register.py`). A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import types
from collections.abc import Container, Iterable
from itertools import chain, compress, count, repeat
from typing import Any

from savegame.arrays import bulk, is_tensor
from savegame.state.census import lenses, logging_setup, ordering, probes
from savegame.state.census.lenses import Lens
from savegame.state.census.register import Mode, Names, Register
from savegame.state.census.sorts import Role, Sort, is_of_objects, sort_of
from savegame.state.census.wiring import Wiring, dataset_behind, only_shows, parts_of_function
from savegame.state.kinds import modules, tensors
from savegame.state.objects import bytecode, records, territory
from savegame.state.objects.gradients import may_be_trained
from savegame.state.objects.lineage import bases, class_name, is_a, member, module_of, package
from savegame.state.objects.territory import Owner

HOOKS_OF_MODULES = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks"),
    *("_forward_pre_hooks_with_kwargs", "_backward_hooks", "_backward_pre_hooks"),
)
_BY_TEXT = frozenset(("globals", "eval", "exec"))  # with these, code may use any global
_BY_SYNTAX = frozenset(("__call__", "__next__", "__iter__", "__getitem__"))  # methods that are used without a word
_IN_A_UNIT = (Role.DATA, Role.UNIT, Role.ARRAY, Role.SMALL, Role.NATIVE)
_KEYS = frozenset((str, int))


class Survey:
    """Call `add` for the roots, and then `run`. An object goes by the first way that leads to it.

    Args:
        in_state: The `id` of each object that a capture saves. The survey stops there.
        wiring: Finds the user's objects inside those of libraries.
        own_packages: Those that are the user's, though they are installed.
        covered: The slots that something else looks after, by the `id` of their dict, class or cell.
    """

    def __init__(
        self, in_state: Container[int], wiring: Wiring, own_packages: Container[str], covered: dict[int, set[str]]
    ) -> None:
        self.register, self.objects = Register(), list[Any]()
        self.words: set[str] = set()  # of the user's code
        self.codes: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}  # the user's, each with its globals
        self.borders: list[int] = []  # the spots of the objects that are in `state`
        self.kept: list[Any] = []  # alive, since a rollback may need them again
        self.probed: list[int] = []
        self.natives: list[int] = []  # that have handlers
        self.unknown: list[int] = []
        self._in_state, self._wiring, self._own, self._covered = in_state, wiring, own_packages, dict(covered)
        self._waiting: dict[Mode, tuple[list[Any], list[int], list[Any]]] = {}  # values, their parents and keys
        self._passing: dict[Mode, list[Any]] = {}  # wiring, whose finds have no good labels and so come last
        self._by_words: dict[int, Mode] = {}  # the modules and classes of which the slots count that code names
        self._library_words: set[str] = set(_BY_SYNTAX)
        self._first = 0  # the spots before this one are being watched already

    def go_on_from(self, register: Register, objects: list[Any], words: set[str]) -> None:
        """Add to an earlier survey, whose objects are None where they are gone."""
        self.register, self.objects, self.words, self._first = register, objects, words, len(objects)
        register.reopen(objects)

    def add(self, label: str, value: Any, mode: Mode) -> None:
        self._enqueue([value], [-1], [label], mode)

    def enter(self, label: str, value: Any, mode: Mode, lens: Lens | None, names: Names | None = None) -> int:
        """Add a root whose slots are watched though it is in `state`. Without a lens, the survey stops at it."""
        if id(value) not in self.register.index:
            (spot,) = self._register([value], [-1], [label], mode)
            if names is not None:
                self.register.names[spot] = names
            if lens is not None:
                self._open([spot], lens, mode)
        return self.register.index[id(value)]

    def add_despite_state(self, label: str, array: Any, mode: Mode) -> None:
        """Add a member of a module, which its `state_dict` does not hold."""
        if id(array) not in self.register.index:
            self._arrays(self._register([array], [-1], [label], mode), mode)

    def add_batches(self, label: str, batches: Any, mode: Mode) -> None:
        names = Names(batches.__savegame_watch__())
        self.enter(f"{label}.loader", batches.loader, mode | Mode.VOUCHED, lenses.FIELDS, names)

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str] | None, mode: Mode) -> int:
        """Watch some of a module's variables, or with None all."""
        known = Names(set(), frozenset(self._covered.get(id(namespace), ())))
        spot = self.enter(territory.name_of(namespace), namespace, mode, lenses.GLOBALS, known)
        self._widen(spot, names, mode)
        return spot

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> bool:
        """Note the words of some of the user's code. Returns False if they were noted before."""
        if id(code) in self.codes:
            return False
        self.codes[id(code)] = code, namespace
        self.words.update(bytecode.words_in(code))
        return True

    def cover(self, holder: int, names: Iterable[str]) -> None:
        """Say that something else looks after these attributes of the object with this `id`."""
        self._covered[holder] = {*self._covered.get(holder, ()), *names}

    def pass_through(self, values: Iterable[Any], mode: Mode) -> None:
        """Queue values that the survey only passes through.

        A library's own variables may lead anywhere, so what lies behind those does not count as used.
        """
        if Mode.NAMED not in mode:
            self._passing.setdefault(Mode(0) if Mode.LIBRARY in mode else mode & Mode.USED, []).extend(values)

    def run(self) -> None:
        while self._waiting or self._follow_words() or self._pass():
            mode = next(iter(self._waiting))
            values, parents, keys = self._waiting.pop(mode)
            for cls, picks, alike in bulk.by_class(values):
                self._take(cls, alike, bulk.take(parents, picks), bulk.take(keys, picks), mode)

    def _enqueue(self, values: Iterable[Any], parents: Iterable[int], keys: Iterable[Any], mode: Mode) -> None:
        if values := list(values):
            waiting = self._waiting.setdefault(mode, ([], [], []))
            waiting[0].extend(values)
            waiting[1].extend(parents)
            waiting[2].extend(keys)

    def _enqueue_slots(self, spot: int, slots: dict[Any, Any], mode: Mode) -> None:
        self._enqueue(slots.values(), repeat(spot, len(slots)), slots, mode)

    def _follow_words(self) -> bool:
        for spot, mode in list(self._by_words.items()):
            slots = (self.register.lenses[spot] or lenses.GLOBALS).one(self.objects[spot]).keys()
            self._widen(
                spot, slots & self.words | (slots & self._library_words if Mode.LIBRARY in mode else set()), mode
            )
        return bool(self._waiting)

    def _widen(self, spot: int, more: Iterable[str] | None, mode: Mode) -> None:
        names, lens = self.register.names.get(spot), self.register.lenses[spot]
        if names is None or names.only is None or lens is None or (spot < self._first and Mode.LIBRARY in mode):
            return
        new = None if more is None else set(more) - names.only
        if new is None or new:
            slots = Names(new, names.but | names.only).pick(lens.one(self.objects[spot]))
            names.only = None if new is None else names.only | new
            self._enqueue_slots(spot, self._counting(lens, slots), mode)

    def _pass(self) -> bool:
        while not self._waiting and (self._passing or self._wiring.beyond):
            if self._passing:
                mode = max(self._passing)
                self.add_found(self._wiring.behind(self._passing.pop(mode), is_used=bool(mode)), mode)
            else:
                self._passing[Mode(0)], self._wiring.beyond = self._wiring.beyond, []
        return bool(self._waiting)

    def add_found(self, values: Iterable[Any], mode: Mode) -> None:
        """Add objects that no name leads to."""
        for value in values:
            self.add(value.__name__ if type(value) is types.FunctionType else _title(type(value)), value, mode)

    def _take(self, cls: type, values: list[Any], parents: list[int], keys: list[Any], mode: Mode) -> None:
        sort = sort_of(cls, values[0])
        if sort.role is Role.CONSTANT:
            return
        firsts = dict(zip(map(id, reversed(values)), count(len(values) - 1, -1), strict=False))
        picks = sorted(firsts[number] for number in firsts if number not in self.register.index)
        if sort.role in (Role.MODULE, Role.CLASS, Role.FUNCTION) or sort.lens is lenses.NATIVE_METHOD:
            picks = [at for at in picks if self._leads_on(values[at], mode)]
        if not picks:
            return
        values = bulk.take(values, picks)
        spots = self._register(values, bulk.take(parents, picks), bulk.take(keys, picks), mode)
        is_border = list(map(self._in_state.__contains__, map(id, values)))
        if Mode.NAMED not in mode:
            self.borders += compress(spots, is_border)
        spots = [spot for spot, stops in zip(spots, is_border, strict=True) if not stops] if any(is_border) else spots
        spots = self._without_claimed(spots, sort, mode)
        if sort.role in _IN_A_UNIT:
            self._join_units(spots, sort)
        if spots:
            self._visit(cls, sort, spots, mode)

    def _leads_on(self, code: Any, mode: Mode) -> bool:
        """Return False for what needs no spot, since its name finds it and nothing in it is watched."""
        if type(code) in (types.BuiltinMethodType, types.MethodWrapperType):
            return not isinstance(code.__self__, types.ModuleType | type | None)
        if type(code) is types.FunctionType:
            is_platforms = territory.owner_of(code.__globals__, self._own) is Owner.PLATFORM
            return not is_platforms or bool(code.__closure__ or vars(code))
        if Mode.NAMED in mode:
            return False
        if issubclass(type(code), type):
            return territory.owner_of_module(module_of(code), self._own) is not Owner.PLATFORM
        namespace = records.dict_of(code)
        if (owner := territory.owner_of(namespace, self._own)) is not Owner.PLATFORM:
            is_folder = namespace.get("__file__") is None
            mode = _in_library(mode) if owner is Owner.LIBRARY and not is_folder else mode & ~Mode.LIBRARY
            self._by_words.setdefault(self.add_globals(namespace, (), mode), mode)
        return False

    def _register(self, values: list[Any], parents: list[int], keys: list[Any], mode: Mode) -> list[int]:
        register = self.register
        spots = list(range(len(self.objects), len(self.objects) + len(values)))
        register.index.update(zip(map(id, values), spots, strict=True))
        self.objects += values
        register.parents += parents
        register.keys += keys
        register.modes += repeat(mode, len(spots))
        register.units += repeat(-1, len(spots))
        register.lenses += repeat(None, len(spots))
        for spot in [spot for spot, parent in zip(spots, parents, strict=True) if parent < 0] if -1 in parents else ():
            register.make_root(spot, register.keys[spot])
        return spots

    def _without_claimed(self, spots: list[int], sort: Sort, mode: Mode) -> list[int]:
        """Deal with the objects of a framework, and return the others."""
        claimed, objects = self._wiring.claimed, self.objects
        if not claimed or sort.role is Role.OURS:
            return spots
        if spots and issubclass(cls := type(objects[spots[0]]), self._wiring.hooks):
            claimed.update((id(objects[spot]), cls) for spot in spots)
        for spot in (spot for spot in spots if id(objects[spot]) in claimed):
            if sort.role is Role.LOADER:
                self.register.names[spot] = Names({"dataset"})
                self._open([spot], lenses.FIELDS, mode | Mode.VOUCHED)
            elif not modules.is_module_class(type(objects[spot])):
                self._open_wiring(spot, mode)
        return [spot for spot in spots if id(objects[spot]) not in claimed]

    def _join_units(self, spots: list[int], sort: Sort) -> None:
        """Put each spot into its parent's unit, or make it a unit of its own.

        An attribute beside a `state_dict` is a unit, since a loader may have put another object in its place.
        """
        register, is_unit = self.register, sort.role is not Role.DATA
        for spot in spots:
            parent = register.parents[spot]
            if parent >= 0 and register.units[parent] >= 0:
                register.units[spot] = register.units[parent]
            elif is_unit or parent in register.declaring:
                register.units[spot] = spot

    def _visit(self, cls: type, sort: Sort, spots: list[int], mode: Mode) -> None:
        role, lens = sort
        if role is Role.ARRAY:
            self._arrays(spots, mode)
        elif Mode.NAMED in mode:
            self._open(spots if role in (Role.DATA, Role.UNIT) else [], lens, mode)
        elif role is Role.FUNCTION or role is Role.CLASS:
            for spot in spots:
                (self._function if role is Role.FUNCTION else self._class)(spot, mode)
        elif role in (Role.WIRING, Role.UNKNOWN):
            self.unknown += spots if role is Role.UNKNOWN else ()
            for spot in spots:
                self._open_wiring(spot, mode)
        elif role is not Role.OURS:
            self._objects(cls, sort, spots, mode)
        elif is_batches(self.objects[spots[0]]):
            self.natives += () if Mode.DECLARED in mode else spots  # or else its owner's `state_dict` passes it on
            for spot in spots:
                self.add_batches(self.register.label(spot), self.objects[spot], mode & ~Mode.DECLARED)

    def _objects(self, cls: type, sort: Sort, spots: list[int], mode: Mode) -> None:
        self._enqueue([cls], [-1], [""], mode & ~Mode.DECLARED)
        if sort.role is Role.SMALL or cls is types.GeneratorType:
            self.probed += spots
        if sort.role is Role.NATIVE:
            self.natives += spots
        if sort.role is Role.LOADER:
            mode |= Mode.VOUCHED
        if modules.is_module_class(cls):
            self.register.names.update(dict.fromkeys(spots, Names(but=frozenset(HOOKS_OF_MODULES))))
            for spot in spots:
                self.add_hooks(self.register.label(spot), self.objects[spot], mode)
        if sort.lens is lenses.CACHE:
            spots = [spot for spot in spots if self._is_users_cache(spot, mode)]
        self._open(spots, sort.lens, mode)

    def _is_users_cache(self, spot: int, mode: Mode) -> bool:
        inner = vars(self.objects[spot]).get("__wrapped__")
        self._enqueue([inner], [spot], ["__wrapped__"], mode)
        return type(inner) is types.FunctionType and territory.owner_of(inner.__globals__, self._own) is Owner.USER

    def add_hooks(self, label: str, module: Any, mode: Mode) -> None:
        own = vars(module)
        for name in (name for name in HOOKS_OF_MODULES if name in own):
            self.add(f"{label}.{name}", own[name], mode | Mode.VOUCHED)

    def _arrays(self, spots: list[int], mode: Mode) -> None:
        objects = self.objects
        self._open([spot for spot in spots if is_of_objects(objects[spot])], lenses.OBJECTS, mode)
        if Mode.NAMED not in mode:
            self.probed += (spot for spot in spots if probes.is_probed(tensors.elements_of(objects[spot])))
            self._open([spot for spot in spots if has_slots(objects[spot])], lenses.TENSOR, mode)

    def _open_wiring(self, spot: int, mode: Mode) -> None:
        value, wiring = self.objects[spot], self._wiring
        self._enqueue([type(value)], [-1], [""], mode)
        self.pass_through(wiring.parts_of(value), mode & ~Mode.USED if only_shows(type(value)) else mode)
        if (dataset := dataset_behind(value)) is not None:
            self._enqueue([dataset], [spot], ["dataset"], mode | Mode.VOUCHED)
        is_handler = is_a(value, "logging.Handler") and Mode.LIBRARY not in mode
        settings = logging_setup.OF_HANDLERS if is_handler else frozenset[str]()
        if is_a(value, "threading.Semaphore"):
            self.register.names[spot] = Names({"_value"})
            self._open([spot], lenses.FIELDS, mode)
        elif wiring.is_extended(type(value)) and not issubclass(type(value), tuple):
            self.register.names[spot] = Names(but=wiring.names_of(type(value)) - settings)
            self._open([spot], lenses.FIELDS, mode)
        elif settings:
            self.register.names[spot] = Names(set(settings))
            self._open([spot], lenses.FIELDS, mode)

    def _function(self, spot: int, mode: Mode) -> None:
        function = self.objects[spot]
        code, namespace = function.__code__, function.__globals__
        owner = territory.owner_of(namespace, self._own)
        if owner is Owner.PLATFORM:
            self.pass_through(parts_of_function(function), mode)
            return
        if owner is Owner.USER:
            mode &= ~Mode.LIBRARY
            if self.add_code(code, namespace):
                names = bytecode.globals_of(code)
                self.add_globals(namespace, names if _BY_TEXT.isdisjoint(names) else None, mode & ~Mode.DECLARED)
            self._enqueue_slots(spot, {"__wrapped__": vars(function).get("__wrapped__")}, mode)
        else:
            self._library_words.update(code.co_names)
            self.add_globals(namespace, bytecode.globals_of(code), _in_library(mode))
            mode |= Mode.VOUCHED
        self._enqueue_slots(spot, dict(zip(code.co_freevars, function.__closure__ or (), strict=True)), mode)
        self._open([spot], lenses.FUNCTION, mode)

    def _class(self, spot: int, mode: Mode) -> None:
        cls, mode = self.objects[spot], mode & ~Mode.DECLARED
        self.register.make_root(spot, _title(cls))
        self._enqueue(bases(cls)[1:], repeat(-1, len(bases(cls)) - 1), repeat("", len(bases(cls)) - 1), mode)
        if self._wiring.is_users(cls):
            mode &= ~Mode.LIBRARY
            members = records.members_of(cls)
            self._enqueue_slots(spot, {name: one for name, one in members.items() if _is_method(one)}, mode)
            self._enqueue_slots(spot, members.get("_member_map_", {}), mode)  # of an enum
        else:
            mode = self._by_words[spot] = _in_library(mode)
            self.register.names[spot] = Names(set())
        self.register.modes[spot] = mode
        self._open([spot], lenses.MEMBERS, mode)

    def _counting(self, lens: Lens, slots: dict[Any, Any]) -> dict[str, Any]:
        return {name: one for name, one in slots.items() if type(name) is str and lens.counts(name, one, _PRIVATE)}

    def _open(self, spots: list[int], lens: Lens | None, mode: Mode) -> None:
        """Note the lens of these spots, and queue what it shows."""
        if lens is None or not spots:
            return
        register, values = self.register, bulk.take(self.objects, spots)
        for spot, value in zip(spots, values, strict=True) if lens.put and self._covered else ():
            holder = vars(value) if lens is lenses.FUNCTION else value
            if id(holder) in self._covered:
                register.names.setdefault(spot, Names()).but |= self._covered[id(holder)]
        bulk.drain(map(register.lenses.__setitem__, spots, repeat(lens)))
        rows = list(lens.read(values))
        if lens.put is not None and (
            lens.counts is not lenses.ATTRIBUTES.counts or not register.names.keys().isdisjoint(spots)
        ):
            picked = (
                register.names[at].pick(row) if at in register.names else row
                for at, row in zip(spots, rows, strict=True)
            )
            rows = [self._counting(lens, row) for row in picked]
        if issubclass(type(values[0]), set | frozenset):
            rows = list(map(ordering.in_stable_order, rows))
        parents = list(chain.from_iterable(map(repeat, spots, map(len, rows))))
        if not lens.is_mapping:
            self._enqueue(chain.from_iterable(rows), parents, chain.from_iterable(map(range, map(len, rows))), mode)
            return
        keys = list(chain.from_iterable(rows))
        if not _KEYS.issuperset(map(type, keys)):
            positions = list(chain.from_iterable(map(range, map(len, rows))))
            self._enqueue(keys, parents, map("keys#{}".format, positions), mode)
            keys = list(map("#{}".format, positions))
        self._enqueue(chain.from_iterable(map(dict.values, rows)), parents, keys, mode)


class _Private:
    """Stands for the words of the user's code while not all are known. Only the caches of `abc` and `enum` are out."""

    def __contains__(self, name: object) -> bool:
        return name != "_abc_impl" and not str(name).endswith("_")


_PRIVATE = _Private()


def _in_library(mode: Mode) -> Mode:
    return mode & ~Mode.DECLARED | Mode.LIBRARY | Mode.VOUCHED


def _title(cls: type) -> str:
    return class_name(cls).partition(":")[2].replace(".<locals>", "")


def _is_method(value: Any) -> bool:
    return member(type(value), "__get__") is not None


def is_batches(value: Any) -> bool:
    return class_name(type(value)) == "savegame.batches:Batches"


def has_slots(array: Any) -> bool:
    """Return True for a tensor that may get hooks, or whose class gives it attributes."""
    if package(type(array)) == "torch":
        return is_tensor(array) and may_be_trained(array)
    return is_tensor(array) and package(type(array)) != "tensordict"
