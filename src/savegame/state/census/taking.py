"""The census of one start: taking it, and looking its objects up.

A *spot* is the number of an object in a census (`register.py`). A *lens* shows what an object holds (`lenses.py`). A
text's *home* is the path at which the start had it (`state/start/texts.py`). A capture's *stops* are the objects that
it did not go into (`entrances.py`).
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import bulk
from savegame.format.manifest import Gap
from savegame.state import kinds
from savegame.state.census import entrances, late, libraries, probes
from savegame.state.census.entrances import Stops, Surroundings
from savegame.state.census.lenses import Lens
from savegame.state.census.register import Mode
from savegame.state.census.survey import Survey
from savegame.state.census.watch import ObjectKeeper, Watch
from savegame.state.census.wiring import Wiring
from savegame.state.kinds import outputs, processes, reducible
from savegame.state.kinds.base import PROTOCOL, Handler
from savegame.state.objects import bytecode, lookup, records, territory
from savegame.state.objects.lineage import module_of, per_class


class Late(NamedTuple):
    """A module that the loop has imported."""

    name: str
    spots: range  # that it has added
    start: dict[str, Any] | None  # what a restore needs to import it again. None if the program does not name it.


class Census:
    """Takes the census. Hand `objects` to a keeper afterwards, with `give_to`.

    Args:
        stops: Where the capture of the start stopped.
        nodes: The object of each node of that capture.
        in_state: The `id` of each object that is restored with the items.
        surroundings: Without them, the items are the only roots.
        watches: If False, the objects only get labels.
    """

    def __init__(
        self, stops: Stops, nodes: Any, in_state: set[int], surroundings: Surroundings | None, *, watches: bool
    ) -> None:
        around = surroundings or Surroundings()
        self.is_of_program, self.watches = surroundings is not None, watches
        self.own_packages = around.own_packages
        wiring = Wiring(around.own_packages, around.framework, in_state, around.hooks)
        survey = Survey(in_state, wiring, around.own_packages, around.covered)
        self._survey(survey, wiring, stops, nodes, around)
        self.register, self.words, self.claimed = survey.register, survey.words, wiring.claimed
        self.objects = bulk.boxed(survey.objects, len(survey.objects))
        self.imports = late.imports_in(survey.codes.values(), survey.words)
        self._kept, self.natives, self._covered = survey.kept, survey.natives, around.covered
        self.borders: list[int] = []
        self.with_natives: set[int] = set()  # the spots with a `state_dict` that hold more than a census can see
        self.unknown: list[int] = []
        self.libraries = list(libraries.unanswered(survey, stops, nodes, is_of_program=self.is_of_program))
        self.watch = Watch(self.register)
        self.groups: dict[int, np.ndarray] = {}  # see `_group_arrays`
        self.reads_gradients = False  # the user's code does
        self._watch(survey, self.objects, stops.stored)
        self.settled: dict[tuple[int, str], Any] = {}  # the constants that a loader, and not training, put into slots
        self.carried: set[tuple[int, str]] = set()  # the slots that training had changed before this start
        self.late: list[Late] = []
        self.call = 0  # the number of the last call of a framework's training function that it has taken in
        self.is_between_calls = False  # what has changed since the last restore is then the script's doing
        self.saved_call = 0  # that of the checkpoint which was last restored
        self.postponed: list[Gap] = []  # what is amiss unless the script makes that call, which restores again
        self.note_text: Callable[[Callable[[], str], str], None] = lambda home, text: None  # of a late module's set-up
        self._imported, self._unwatched = set(sys.modules), list[str]()

    def _watch(self, survey: Survey, objects: np.ndarray, stored: set[Any]) -> None:
        self.borders += (spot for spot in survey.borders if self.register.parents[spot] >= 0)
        for spot in list(self._unanswered(survey)):
            (survey.natives if kinds.kind_of(objects[spot]) is reducible.HANDLER else self.unknown).append(spot)
        first = len(self.watch.probed)
        self.watch.add(survey, objects, stored)
        self.groups |= self._group_arrays(objects, first)
        naming = (code for code, _ in survey.codes.values() if "grad" in bytecode.words_in(code))
        self.reads_gradients |= any("grad" in bytecode.names_of(code, "LOAD_ATTR") for code in naming)

    def _survey(self, survey: Survey, wiring: Wiring, stops: Stops, nodes: Any, around: Surroundings) -> None:
        for value in around.excluded:
            survey.enter("$excluded", value, Mode.NAMED, None)
        found = list(wiring.behind(list(entrances.of_framework(around)), claims=True)) if around.of_framework else []
        running = entrances.users_frames(around.own_packages)[:1] if self.watches else []
        for frame in running:
            survey.add_code(frame.f_code, frame.f_globals)
        entrances.enter_items(survey, stops, nodes, wiring, Mode.USED if self.watches else Mode.NAMED, around.env)
        for label, value in around.used.items():
            survey.add(label, value, Mode.USED)
        survey.add_found(found, Mode.USED)
        survey.run()
        if not self.watches:
            return
        self._follow_imports(survey)
        entrances.enter_environment(survey)
        entrances.enter_threads(survey, self.watches_thread if self.is_of_program else _is_in(survey.register.index))
        if self.is_of_program:
            entrances.enter_program(survey, around)
            for frame in (one for one in running if "globals" in bytecode.globals_of(one.f_code)):
                survey.add_globals(frame.f_globals, None, Mode(0))
        survey.run()
        for frame in () if self.is_of_program else running:
            entrances.name_variables(survey, frame)
        survey.run()

    def _follow_imports(self, survey: Survey) -> None:
        """Survey the user's modules that the loop imports. Each is in use, also if it was loaded before."""
        followed = set[str]()
        while new := [one for one in late.users_modules_in(survey.codes.values(), survey.words) if one not in followed]:
            followed.update(new)
            for name in new:
                survey.add(name, sys.modules[name], Mode.USED)
            survey.run()

    def _unanswered(self, survey: Survey) -> Iterator[int]:
        """Yield the native objects that the loop uses, and that no handler answers for."""
        for spot in (*survey.unknown, *survey.natives):
            self.with_natives.update(self.register.declaring.intersection(self.register.line(spot)))
        for spot in survey.unknown:
            if self.register.modes[spot] & (Mode.USED | Mode.VOUCHED) != Mode.USED:
                continue
            above = (one for one in self.register.line(spot) if one != spot)
            owners = (one for one in above if isinstance(kinds.kind_of(survey.objects[one]), Handler))
            if (owner := next(owners, None)) is None:
                yield spot
            elif owner not in self.register.declaring:  # a change would not show, so it is always saved
                survey.natives.append(owner)
            elif not self.is_declared(spot, survey.objects[owner]):
                yield spot

    def is_declared(self, spot: int, owner: Any) -> bool:
        """Return True if the `state_dict` of an object above this spot looks after the attribute that it lies in."""
        register = self.register
        below = next(one for one in register.line(spot) if register.parents[one] in register.declaring)
        return declares(type(owner), register.keys[below])

    def _group_arrays(self, objects: np.ndarray, first: int) -> dict[int, np.ndarray]:
        """Return the positions in `watch.probed` of the arrays that the loop uses, by the slot that they lie in."""
        register, groups = self.register, dict[int, list[int]]()
        for position, spot in enumerate(self.watch.probed[first:].tolist(), first):
            if self.watch.is_used(spot) and probes.is_comparable(objects[spot]):
                top = self.watch.units[spot] if self.watch.units[spot] >= 0 else spot
                line = (one for one in register.line(int(top)) if not _is_in_container(register, one))
                groups.setdefault(next(line), []).append(position)
        return {top: np.array(positions) for top, positions in groups.items()}

    def digest_of_group(self, top: int) -> str:
        """Return what the arrays of a group held at the start."""
        found = self.watch.probes[self.groups[top]]
        return f"{int((found * np.arange(1, 2 * len(found), 2, dtype=np.uint64)).sum()):x}"

    def give_to(self, keeper: ObjectKeeper) -> None:
        self.keeper = keeper
        del self.objects
        if self.watches:
            late.listen(self)

    def spot_of(self, value: Any) -> int | None:
        spot = self.register.index.get(id(value))
        return spot if spot is not None and self.keeper.outside_object(spot) is value else None

    def has(self, value: Any) -> bool:
        return self.spot_of(value) is not None

    def label_of(self, value: Any) -> str | None:
        spot = self.spot_of(value)
        return None if spot is None else self.register.label(spot)

    def object_at(self, label: str) -> Any:
        """Return the object that began with this label, or None."""
        spot = self.register.find(label)
        return None if spot is None else self.keeper.outside_object(spot)

    def holder_at(self, label: str) -> tuple[Lens, Any] | None:
        spot = self.register.find(label)
        if spot is None or (holder := self.keeper.outside_object(spot)) is None:
            return None
        lens = self.register.lenses[spot]
        return None if lens is None else (lens, holder)

    def is_claimed(self, value: Any) -> bool:
        return self.claimed.get(id(value)) is type(value)

    def watches_thread(self, thread: Any) -> bool:
        return self.is_of_program or self.has(thread)

    def has_natives(self, value: Any) -> bool:
        """Return True if only its `state_dict` can tell all that this object of `state` holds."""
        return not records.is_pure_python(type(value)) or self.spot_of(value) in self.with_natives

    def take_late(self, names: list[str], generators: Any) -> None:
        """Watch the modules that an import has just loaded, as far as the loop can reach them."""
        self._imported.update(names)
        if not (self.is_of_program or self.imports.intersection(names)) or "__mp_main__" in names:
            return
        with self.keeper.awake():  # the import may come between two calls of a training function
            self._watch_late(names, generators)

    def _watch_late(self, names: list[str], generators: Any) -> None:
        survey, first = self._survey_of_late(names), len(self.watch.units)
        objects = self._watch_more(survey)
        is_named = lookup.leading_to(names[-1], self.imports) or lookup.is_env_module(names[-1])
        start = {"source": late.digest_of_source(names), "numbers": self.watch.digest_of_numbers(first)}
        start |= {"generators": generators} if generators else {}
        self.late.append(Late(names[-1], range(first, len(objects)), start if is_named else None))
        self.imports |= late.imports_in(survey.codes.values(), survey.words)
        del survey
        self._keep(objects, first)

    def take_call(self, number: int, around: Surroundings, in_items: set[int], parts: dict[str, Any]) -> list[Any]:
        """Take in what the script has set up for a later call of a training function, such as a callback or an env.

        `in_items` has the `id` of each object that the items hold now, and `parts` has by path those of them that
        the script has set up. Return the other new objects.
        """
        known, first = _Either(self.keeper, in_items), len(self.watch.units)
        wiring = Wiring(self.own_packages, around.framework, known, around.hooks)
        wiring.claimed = self.claimed
        survey = self._further_survey(known, wiring)
        with self.register.for_call(number):
            for value in around.excluded:
                survey.enter("$excluded", value, Mode.NAMED, None)
            for path, part in parts.items():
                survey.enter(path, part, Mode.USED, None)
            survey.add_found(list(wiring.behind(list(entrances.of_framework(around)), claims=True)), Mode.USED)
            survey.run()
        objects = self._watch_more(survey)
        self.is_between_calls, self.call = number > self.call, number
        self.imports |= late.imports_in(survey.codes.values(), survey.words)
        del survey, wiring
        self._keep(objects, first)
        of_parts = set(map(id, parts.values()))
        return [value for value in objects[first:].tolist() if id(value) not in of_parts]

    def _further_survey(self, in_state: Container[int], wiring: Wiring) -> Survey:
        survey = Survey(in_state, wiring, self.own_packages, self._covered)
        survey.go_on_from(self.register, self.keeper.outside_objects().tolist(), self.words)
        return survey

    def _watch_more(self, survey: Survey) -> np.ndarray:
        """Watch what a further survey has added, and return the objects of all spots."""
        objects = bulk.boxed(survey.objects, len(survey.objects))
        self._watch(survey, objects, set())
        processes.begin(objects[survey.natives], are_new=True)
        return objects

    def _keep(self, objects: np.ndarray, first: int) -> None:
        """Hand the spots from `first` on to the keeper. Their survey must be gone, since it holds them too."""
        self.keeper.adopt(self.register, objects)
        for home, text in self.watch.texts(first):
            self.note_text(home, text)

    def _survey_of_late(self, names: list[str]) -> Survey:
        survey = self._further_survey(self.keeper, Wiring(self.own_packages, (), self.keeper))
        namespaces = [records.dict_of(sys.modules[name]) for name in reversed(names) if name in sys.modules]
        for namespace in namespaces:
            survey.add_globals(namespace, self.words | _code_in(namespace), Mode.USED)
        survey.run()
        for namespace in namespaces:
            survey.add_globals(namespace, None, Mode(0))
        survey.run()
        return survey

    def unwatched_modules(self) -> list[str]:
        """Return the user's modules with state that have come to be there without an import."""
        for name in sorted(sys.modules.keys() - self._imported) if len(sys.modules) != len(self._imported) else ():
            is_loading = getattr(records.dict_of(sys.modules.get(name)).get("__spec__"), "_initializing", False)
            self._imported.add(name)
            if self.is_of_program and territory.is_users(name) and name != "__mp_main__" and not is_loading:
                self._unwatched += [name] if late.may_have_state(name) else []
        return [name for name in self._unwatched if all(name != one.name for one in self.late)]


class _Either:
    """Contains what either of two containers does."""

    def __init__(self, first: Container[int], second: Container[int]) -> None:
        self._first, self._second = first, second

    def __contains__(self, number: object) -> bool:
        return number in self._first or number in self._second


def _code_in(namespace: dict[str, Any]) -> set[str]:
    return {name for name, value in namespace.items() if outputs.is_code(value)}


def _is_in(index: Container[int]) -> Any:
    return lambda thread: id(thread) in index


def _is_in_container(register: Any, spot: int) -> bool:
    parent = register.parents[spot]
    lens = register.lenses[parent] if parent >= 0 else None
    return lens is not None and lens.put is None and not (lens.is_fixed and lens.is_mapping)


def declares(cls: type, name: str) -> bool:
    """Return True if the class's `state_dict` or its loader mentions this attribute. A library's is trusted to."""
    return not territory.is_users(module_of(cls)) or any(name in words for words in words_of_protocol(cls))


@per_class
def words_of_protocol(cls: type) -> list[set[str]]:
    """Return the words that its `state_dict` may use, and those of its `load_state_dict`."""
    used = (bytecode.used_by(cls, method) for method in PROTOCOL)
    return [{word for function in functions for word in bytecode.words_in(function.__code__)} for functions in used]
