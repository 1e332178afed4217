"""The variables of a running loop, as items for a Checkpointer.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *facet* is one side of a
live object, saved on its own (`state/kinds/base.py`).
"""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from savegame.arrays import is_array, is_immutable, leaf_of
from savegame.discovery import constants, labels, omissions, search, settings, streams
from savegame.discovery.modes import Modes
from savegame.discovery.places import Attribute, Cell, Held, Key, Local, Location
from savegame.discovery.reach import Reach
from savegame.discovery.syntax import Loop
from savegame.format.manifest import RESERVED_ITEMS, Gap
from savegame.format.paths import join
from savegame.state.capturing.capture import MayDiffer
from savegame.state.census.entrances import Surroundings
from savegame.state.findings import Findings
from savegame.state.kinds import base, modules, optimizers, outputs
from savegame.state.kinds.base import MISSING, Captured, Facet, Saved, Scope, Stray
from savegame.state.objects import pytrees, records
from savegame.state.objects.frames import forget_copy_of_locals, local_names
from savegame.state.objects.sharded import is_sharded
from savegame.store import collector

VARIABLES, PROGRESS = "loop", "resumable"  # the names of the two items that every such run has
PASS, ITEMS = "(pass)", "(items)"  # the labels of a pass that is under way, and of what the loop goes over
MODES = "(modes)"
_YIELDS = (
    "yields, and the variables of the code that takes its values are not found. Pass those in state=, or state={} if "
    "none of them matters"
)
_HANDLE_DEPTH = 4  # how far inside a variable an EnvPool's handle is looked for


class Variables(Facet):
    """All variables that are not items by themselves.

    A setting is only saved once training has changed it. Until then it is the script's, and is compared between starts.
    """

    name = "attrs"
    place = base.Place.FIELDS
    accepts = base.Accepts.GAPS
    complete = True

    def __init__(
        self,
        frame: FrameType,
        loop: Loop,
        given: dict[str, Any] | None,
        exclude: tuple[str, ...],
        over: Location | None = None,
    ) -> None:
        """Find the loop's variables. `given` are the user's own items, and `over` holds what the loop goes over."""
        self.own_items: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}  # their values at this start, by label
        self.handles: list[str] = []  # the paths of an EnvPool's: with those of another process, a step would crash
        self._frame, self._loop = frame, loop
        self._places: dict[str, Location] = {}
        self._config_of: dict[str, str] = {}  # the label of each entry's config
        self._gaps: list[Gap] = []
        self._saved: dict[str, str] = {}  # each label in the checkpoint that is being restored, with its present form
        self._in_notebook = "get_ipython" in frame.f_globals and not local_names(frame)
        self._results: set[str] = set()  # saved only for what a later cell may want with them
        reach = Reach(frame, (*exclude, *(given or ())))
        if over is not None:
            reach.add(ITEMS, over)
        with collector.paused():
            self._sort(reach)
        self.exclude, self._given, self._pass = set(exclude), given or {}, dict[str, Any]()
        self._places |= {PASS: Key(self._pass, PASS), MODES: Modes()}
        self._owners = {label: (owner, set(records.members_of(owner))) for label, owner in reach.owners.items()}
        self._followed, self._package = [*reach.places.values(), *reach.shared], reach.package
        self._excluded = [place for label, place in reach.excluded.items() if label in exclude]
        self._excluded += (reach.place_of(name) for name in exclude if name in self._names())
        self._followed += reach.excluded.values()
        self._lost = [Gap("", _YIELDS)] if loop.yields and given is None else []
        self._by_attributes = frozenset(map(id, self._incomplete_classes(reach)))
        if unknown := [name for name in exclude if name not in reach.excluded and name not in self._names()]:
            raise ValueError(f"exclude names {unknown[0]!r}, which is not a variable of this loop or of its helpers")
        forget_copy_of_locals(frame)

    def _incomplete_classes(self, reach: Reach) -> Iterator[type]:
        """Yield those whose `state_dict` is passed over. The census makes good what any other leaves out."""
        for _, value in reach.declaring:
            if omissions.left_out(value, reach.stored) and omissions.is_replaceable(type(value)):
                yield type(value)

    def surroundings(self, iterators: list[Any]) -> Surroundings:
        """Tell the census which slots are looked after here, and which code the loop uses. `iterators` are its own."""
        covered: dict[int, set[str]] = {}
        dead = (Key(self._frame.f_globals, name) for name in self._loop.assigned - set(local_names(self._frame)))
        for place in (*self._followed, *self._excluded, *dead):
            if isinstance(place, Key | Attribute):
                covered.setdefault(id(place.owner), set()).add(place.name)
            elif isinstance(place, Cell):
                covered[id(place.cell)] = {""}
        values = self.values()
        used = {
            f"{VARIABLES}.{label}": values[label] for label in self.settings if settings.is_wiring(values.get(label))
        }
        configs = [entry.owner for label, entry in self._places.items() if label in self._config_of]  # type: ignore[attr-defined]
        excluded = [value for place in self._excluded if not constants.is_constant(value := place.read())]
        forget_copy_of_locals(self._frame)
        return Surroundings(used, covered, [*excluded, *configs, *iterators], (self._package,))

    def _names(self) -> list[str]:
        names = {*local_names(self._frame), *self._frame.f_globals, *self._loop.assigned}
        return sorted(name for name in names if not name.startswith("__"))

    def _sort(self, reach: Reach) -> None:
        loop = self._loop
        for name in sorted(loop.carried):
            if not name.startswith("__"):
                reach.add(name, reach.place_of(name))
        for name in self._names():
            value = reach.place_of(name).read()
            if self._in_notebook:  # its other variables belong to other cells
                if name in loop.assigned - loop.carried:
                    self._results.add(name)
                if name in loop.assigned or "seed" in name.lower():
                    reach.add(name, reach.place_of(name))
            elif loop.reads_any or (name not in loop.assigned and _matters_unnamed(name, value)):
                reach.add(name, reach.place_of(name))
        for name in loop.imports:
            reach.add_import(name, self._frame.f_globals)
        reach.follow()
        if reach.has_graph:
            for name in sorted(set(self._names()) - loop.assigned):
                reach.add(name, reach.place_of(name))
            reach.follow()
        for label, place in reach.places.items():
            if reach.has_env_pool:
                self.handles += _addresses_in(place.read(), f"{VARIABLES}.{label}", _HANDLE_DEPTH)
            is_iterator = label == ITEMS and not isinstance(place, Held)
            self._take(label, place, is_rebound=is_iterator or label in loop.assigned or label in reach.rebound)

    def _take(self, label: str, place: Location, *, is_rebound: bool) -> None:
        value = place.read()
        if self._is_clock(label) and value is not MISSING and "seed" not in label.lower():
            return  # another process's reading of the clock would mean nothing
        self._places[label] = place
        if is_rebound or value is MISSING:
            return
        if _is_trained(value) and label.isidentifier() and label not in (VARIABLES, PROGRESS, *RESERVED_ITEMS):
            self.own_items[label] = value
            del self._places[label]
        elif constants.is_constant(value):
            if label not in self._loop.drawn or label not in self._loop.carried or "seed" in label.lower():
                self.settings[label] = value
        elif settings.is_wiring(value):
            self.settings[label] = value
        elif (entries := settings.config_entries(label, value)) is not None:
            self._places |= entries
            self._config_of |= dict.fromkeys(entries, label)
            self.settings |= {path: settings.snapshot(entry.read()) for path, entry in entries.items()}
            self.settings[label] = _Config(value)

    def _is_clock(self, label: str) -> bool:
        """Return True if the variable is only ever given a reading of Python's own clocks, and of no simulated one."""
        known = {**self._frame.f_globals, **self._frame.f_locals} if label in self._loop.clocks else {}
        sources = [known.get(name) for name in self._loop.clocks.get(label, ())]
        homes = (getattr(one, "__module__", None) or getattr(one, "__name__", None) for one in sources)
        return bool(sources) and all(home in ("time", "datetime") for home in homes)

    def items(self) -> dict[str, Any]:
        """Return the items. Nothing says that ranks hold the same values, so each saves its own."""
        found = {name: one if _has_shards(one) else MayDiffer(one) for name, one in self.own_items.items()}
        return {**found, VARIABLES: MayDiffer(self)}

    def values(self) -> dict[str, Any]:
        """Return the values of the variables that are bound, the settings included."""
        for label, (owner, known) in self._owners.items():
            members = records.members_of(owner)
            for name in members.keys() - known:
                if type(name) is str and not name.startswith("__") and not settings.is_wiring(members[name]):
                    self._places.setdefault(f"{label}.{name}", Attribute(owner, name))
        found = {label: value for label, place in self._places.items() if (value := place.read()) is not MISSING}
        forget_copy_of_locals(self._frame)
        return found

    def _place_of(self, name: str) -> Location:
        return Local(self._frame, name) if name in local_names(self._frame) else Key(self._frame.f_globals, name)

    def read(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of these variables of the loop's function that are bound, whether or not they are followed."""
        found = {name: value for name in sorted(names) if (value := self._place_of(name).read()) is not MISSING}
        forget_copy_of_locals(self._frame)
        return found

    def write(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._place_of(name).write(value)
        forget_copy_of_locals(self._frame)

    def followed(self) -> set[str]:
        """Return the labels of the variables that a restore sees to."""
        return {*self._places, *self.own_items, *self._given} - self._results

    def by_label(self) -> dict[str, Any]:
        """Return the values that are not the pass's own, and the parts of configs."""
        owners = {label.rpartition(".")[0]: getattr(self._places[label], "owner", None) for label in self._config_of}
        kept = {**self.values(), **self.read(self.exclude - self._loop.assigned)}
        return {**owners, **{label: one for label, one in kept.items() if label not in self._results}}

    def labels_by_id(self) -> dict[int, str]:
        return {id(value): label for label, value in self.by_label().items() if not constants.is_constant(value)}

    def hold_pass(self, state: dict[str, Any]) -> None:
        self._pass[PASS] = state

    def take_pass(self) -> Any:
        return self._pass.pop(PASS, None)

    def put_setting(self, label: str, value: Any) -> None:
        self._places[label].write(value)
        self.settings[label] = settings.snapshot(value)
        forget_copy_of_locals(self._frame)

    def unbound(self) -> list[str]:
        """Return the variables that the loop has yet to assign."""
        return sorted(self._places.keys() & self._loop.assigned - self.values().keys())

    def state(self) -> dict[str, Any]:
        """Return the variables that are to be saved now.

        A config that is saved whole stands for its entries, which may be stale.
        """
        found = {label: value for label, value in self.values().items() if self._is_state(label, value)}
        streams.follow_files(value for label, value in found.items() if label == ITEMS or label in self._loop.carried)
        return {label: value for label, value in found.items() if self._config_of.get(label) not in found}

    def _is_state(self, label: str, value: Any) -> bool:
        if label in self._results:
            return constants.is_constant(value) or is_array(value)
        if label not in self.settings:
            return True
        before = self.settings[label]
        return before.is_rearranged(value) if type(before) is _Config else not settings.is_unchanged(value, before)

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=False, plain=self._by_attributes)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        code = {label: one for label, one in self.settings.items() if scope.starts and outputs.is_code(one)}
        return Captured(self.state(), gaps=self._lost, code=code)

    def live_state(self, obj: Any, saved: Saved) -> Any:
        saved_as = {labels.upgraded(label): label for label in saved.node.state.keys()}
        return {saved_as.get(label, label): value for label, value in self.values().items()}

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        self._saved = {label: labels.upgraded(label) for label in saved.node.state.keys()}
        for label in self._saved.values():  # an attribute that training gave to a class, a function or a module
            owner, _, name = label.rpartition(".")
            if owner in self._owners and name not in self._owners[owner][1] and not name.startswith("__"):
                self._places.setdefault(label, Attribute(self._owners[owner][0], name))
        known = self._results.union(self._saved.values())
        unsaved = (f"{saved.path}.{label}" for label in self.state() if label not in known)
        return Findings(new=[path for path in unsaved if not saved.rules.skips(path)])

    def omissions(self, obj: Any) -> list[Gap]:
        gaps, self._gaps = self._gaps, []
        return gaps

    def only_saved(self, obj: Any, name: Any) -> Stray:
        return Stray.FOLLOW if labels.upgraded(name) in self._places else Stray.LEAVE

    def only_live(self, obj: Any, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        return Stray.LEAVE

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        current, saved = self.values(), set(self._saved.values())
        for label in saved:
            self.settings.pop(label, None)  # training has changed it, so it is state from now on
        for label, value in zip(map(labels.upgraded, state), state.values(), strict=True):
            if label in saved and value is not current.get(label, MISSING):
                self._places[label].write(value)
                if isinstance(self._places[label], Held) and not _are_equal_trees(value, current[label]):
                    self._gaps.append(Gap(label, "could not be restored in place"))
        forget_copy_of_locals(self._frame)
        return obj


class _Config:
    """Stands for a config whose entries are settings. It is saved whole once training rearranges it."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._entries = settings.config_entries("config", value) or {}

    def is_rearranged(self, value: Any) -> bool:
        entries = settings.config_entries("config", value) if value is self._value else None
        if entries is None or list(entries) != list(self._entries):
            return True
        return any(entry.owner is not self._entries[path].owner for path, entry in entries.items())


def _matters_unnamed(name: str, value: Any) -> bool:
    """Return True for a variable that counts though the loop does not name it.

    That is a setting, what compiled code may train, or a file in memory that a writer or `print` may fill.
    """
    if value is MISSING or settings.is_wiring(value):
        return False
    if _is_trained(value) or pytrees.is_mutable(value) or issubclass(type(value), io.StringIO | io.BytesIO):
        return True
    return constants.is_constant(value) or settings.config_entries(name, value) is not None


def _addresses_in(value: Any, path: str, depth: int) -> list[str]:
    if is_array(value):
        return [path] if tuple(value.shape) == (8,) and str(value.dtype) == "uint8" else []
    base = search.container_of(type(value))
    inner: dict[Any, Any] = dict(dict.items(value)) if base is dict else {}
    if records.record_kind(type(value)) in ("namedtuple", "namespace", "object"):
        inner = records.fields_of(value)
    elif base is list or base is tuple:
        inner = dict(enumerate(base.__iter__(value)))
    elif not inner and not settings.is_wiring(value):
        inner = settings.attributes_of(value)
    below = inner.items() if depth else ()
    return [found for key, one in below for found in _addresses_in(one, join(path, key), depth - 1)]


def _are_equal_trees(one: Any, other: Any) -> bool:
    """Return whether two of JAX's values are alike. A restore builds them anew, though they cannot have changed."""
    if "jax" not in sys.modules or not pytrees.has_arrays(other):
        return False
    ours, theirs = map(sys.modules["jax"].tree_util.tree_leaves, (one, other))
    return len(ours) == len(theirs) and all(map(_are_equal_leaves, ours, theirs))


def _are_equal_leaves(one: Any, other: Any) -> bool:
    if is_immutable(one) and is_immutable(other):
        return np.array_equal(leaf_of(one).tobytes(), leaf_of(other).tobytes())
    return settings.is_unchanged(one, other)


def _is_trained(value: Any) -> bool:
    return modules.is_module_class(type(value)) or optimizers.is_optimizer(value)


def _has_shards(value: Any) -> bool:
    is_module = isinstance(value, sys.modules["torch"].nn.Module)
    return any(map(is_sharded, value.parameters() if is_module else optimizers.parameters_of(value)))
