"""What the plans of all items of one restore share, and the words for what does not fit."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from savegame.arrays import Leaf, is_array, is_immutable, leaf_of
from savegame.format import limits, nodes
from savegame.format.manifest import Gap, Item
from savegame.format.nodes import Node, matches
from savegame.format.specs import ArraySpec
from savegame.state import items, records, sharded
from savegame.state.edits import NOTHING_HELD, Held
from savegame.state.handlers.base import MISSING, Place
from savegame.state.parts import Part
from savegame.state.placement import Placement
from savegame.state.start import LoopStart
from savegame.state.twins import Twins
from savegame.store import reader

Action = Callable[[], Any]  # restores one place, and returns the value that belongs there, or MISSING


class Promise:
    """The restore of an object that others may refer to. It runs once."""

    __slots__ = ("action", "is_column", "value")

    def __init__(self, action: Action | None, value: Any = MISSING, *, is_column: bool = False) -> None:
        self.action, self.value, self.is_column = action, value, is_column

    def run(self) -> Any:
        action, self.action = self.action, None
        if action is not None:
            self.value = action()
        return self.value

    def peek(self) -> Any:
        """The object, filled or not. Filling it here would follow a long chain of references by recursion."""
        return self.run() if self.value is MISSING else self.value


class At(NamedTuple):
    """How the value at some path may be restored."""

    place: Place
    own: bool = True  # the live value here lies in an object that is filled in place, and not in a mere pattern
    in_env: bool = False
    lends: bool = True  # `load_state_dict` may be handed its own large arrays, already filled

    def below(self, is_twin: bool) -> At:
        """For the values in a mutable container."""
        if self.place in (Place.FIXED, Place.LOOSE, Place.FIELDS):
            return At(Place.LOOSE, is_twin, self.in_env, self.lends)
        return self


@dataclass
class Source:
    """Where the items' arrays come from: a checkpoint's folder, or the memory of parts."""

    folder: reader.Folder | None
    items: dict[str, Item]
    parts: dict[str, Part] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.folder or "The saved state")

    def _stored(self, found: Mapping[str, Any]) -> dict[str, Any]:
        return {name: its for name, its in found.items() if name not in self.parts}

    def check(self, indexes: Mapping[str, Any], on_host: Mapping[str, Any]) -> None:
        """That the files of these arrays are there, and that those which need new memory on the host fit."""
        if self.folder is not None:
            reader.check_sizes(self.folder, self.items, self._stored(indexes))
            reader.check_memory(self.folder, self.items, self._stored(on_host))

    def read(self, targets: Mapping[str, Mapping[int, Leaf]]) -> None:
        if self.folder is not None:
            reader.read(self.folder, self.items, self._stored(targets))
        for name in targets.keys() & self.parts.keys():
            for index, leaf in targets[name].items():
                leaf.write(0, self.parts[name].leaf(index).tobytes())


@dataclass
class Findings:
    """What planning a restore finds out."""

    problems: list[tuple[str, str]] = field(default_factory=list)  # a path, and why it does not fit
    unsaved: list[str] = field(default_factory=list)  # the paths of those problems that `allow_new` would end
    absent: list[str] = field(default_factory=list)  # the paths of saved objects that the script has not made
    skipped: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)  # settings that the script now makes otherwise, and keeps

    def add(self, other: Findings) -> None:
        """All but its problems."""
        for name in ("unsaved", "skipped", "new", "gaps", "edited"):
            getattr(self, name).extend(getattr(other, name))


class Context:
    def __init__(
        self,
        planner_class: Any,
        source: Source,
        classes: records.Classes,
        start: LoopStart | None = None,
        *,
        skip: tuple[str, ...] = (),
        allow_new: tuple[str, ...] = (),
        held: Held = NOTHING_HELD,
        device: Any = None,
    ) -> None:
        """Without a `start` there are no live objects: this is a `load`, in which an object is its state."""
        self.planner_class = planner_class
        self.source = source
        self.classes = classes
        self.loads = start is None
        self.start = start or LoopStart()
        self.skip = skip
        self.allow_new = allow_new
        self.held = held
        self.keeps_parts = start is not None  # as `Part` values, for whoever can restore them
        self.sets_modes = True  # of modules: training or evaluation
        self.findings = Findings()
        self.twins = Twins(self.start)
        self.placement = Placement(device, loads=self.loads)
        self.shards = sharded.Reads()
        self.planners: dict[str, Any] = {}  # by item
        self.unplanned: deque[tuple[Any, int, Any, str, At]] = deque()  # references: planner, id, live, path, how
        self.first_actions: list[Action] = []  # for objects that are only referred to
        self.promises: list[Promise] = []
        self.found_classes: dict[Any, type | None] = {}
        self.factories: dict[str, Any] = {}  # of defaultdicts, by name
        self.modules: list[tuple[str, Any]] = []
        self.tensors: list[tuple[str, Action]] = []  # bare ones that may have gradients
        self.optimizers: list[tuple[str, Any, Any]] = []  # with the saved description of their parameters
        self.last_checks: deque[Callable[[], object]] = deque()
        self.turns: list[tuple[int, Callable[[], object]]] = []
        self._room = limits.memory_bytes()

    def close(self) -> None:
        """Let go of the live objects now. Left to the garbage collector, the plan would count as their holder."""
        for promise in self.promises:
            promise.action = promise.value = None
        for planner in self.planners.values():
            planner.made, planner.offers, planner.lent = {}, [], []
        for found in (self.planners, self.promises, self.first_actions, self.unplanned, self.last_checks, self.tensors):
            found.clear()
        self.twins, self.placement, self.optimizers = Twins(self.start), Placement(), []

    def spend(self, nbytes: int) -> None:
        """Count memory that is out of proportion to the size of the files."""
        self._room -= nbytes
        if self._room < 0:
            raise MemoryError("it declares more values than this machine's memory can hold")

    def problem(self, path: str, text: str) -> Action:
        self.findings.problems.append((path, text))
        return lambda: MISSING

    def unsaved(self, path: str, text: str = "live, but not saved") -> None:
        self.problem(path, text)
        self.findings.unsaved.append(path)

    def is_skipped(self, path: str) -> bool:
        return any(matches(path, pattern) for pattern in self.skip)

    def skips(self, path: str) -> bool:
        if self.skip and self.is_skipped(path):
            self.findings.skipped.append(path)
            return True
        return False

    def may_be_new(self, path: str) -> bool:
        return any(matches(path, pattern) for pattern in self.allow_new)

    def keeps(self, path: str) -> bool:
        """Whether a live value with nothing saved may stay as it is."""
        if self.skips(path):
            return True
        if self.may_be_new(path):
            self.findings.new.append(path)
            return True
        return False


def live_name(live: Any) -> str:
    return "attrs(...)" if isinstance(live, items.Attrs) else "nothing" if live is MISSING else type(live).__name__


def saved_name(node: Node) -> str:
    tag = nodes.tag_of(node)
    if tag == "object" and node["kind"] == "attrs":
        return "attrs(...)"
    if tag in ("object", "record"):
        return str(node["class"].partition(":")[2])
    return f"generator {node['kind']}" if tag == "generator" else type(node).__name__ if tag == "plain" else tag


def difference(live: Any, node: Node) -> str:
    return f"saved {saved_name(node)}, live {live_name(live)}"


def array_difference(live: Any, spec: ArraySpec, shape: tuple[int, ...]) -> str:
    if not is_array(live):
        return f"saved an array {shape}, live {live_name(live)}"
    if is_immutable(live):
        return f"saved {spec.kind}, live jax"
    leaf = leaf_of(live)
    if leaf.shape != shape:
        return f"saved {shape}, live {leaf.shape}"
    return (
        f"saved {spec.dtype}, live {leaf.dtype}" if leaf.dtype != spec.dtype else f"saved {spec.kind}, live {leaf.kind}"
    )
