"""Lines saved nodes up with live objects, nearest to the items first, and so fills in a `Plan`.

Only where there is a live object does it look at a single node. All else is marked as needed, a level at a time.
This file has the queue, and plain containers. `pairing_objects.py` and `pairing_leaves.py` have the other nodes.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *twin* is what a restarted
script builds in place of an object of the start (`state/start/origins.py`).
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import bulk, is_tensor
from savegame.format.graph import SCALARS, Node, Table
from savegame.format.paths import join, top_of
from savegame.policy import spelling
from savegame.saved.digest import digest
from savegame.state import items, kinds
from savegame.state.capturing import holding
from savegame.state.findings import Findings, Rules
from savegame.state.kinds import outputs
from savegame.state.kinds.base import MISSING, PRIVATE, Place, Stray
from savegame.state.objects import records
from savegame.state.objects.lineage import class_name, inherits, member, set_by_constructor
from savegame.state.objects.lookup import Classes
from savegame.state.objects.records import CONTAINERS, DICTS
from savegame.state.restoring.likeness import (
    PLAIN_CLASSES,
    base_of,
    can_fill,
    entries_of,
    is_data,
    is_like,
    live_name,
    needs_grad,
    saved_name,
)
from savegame.state.restoring.plan import NEW, At, Fill, Plan
from savegame.state.restoring.twins import Twins
from savegame.state.start.baseline import Baseline

_LOOKED_AT_SINGLY = 1000  # containers. From there on, the rest are surveyed first.
_FIELDS_OF_HEAD = ("class", "keys", "maxlen")


class Strays(NamedTuple):
    """Decide on the entries that only the checkpoint has, and on those that only the live container has."""

    only_saved: Callable[[Any], Stray] = lambda key: Stray.FOLLOW
    only_live: Callable[[Any, Any], Stray] = lambda key, value: Stray.FOLLOW


FOLLOW = Strays()
REFUSE = Strays(lambda key: Stray.REFUSE, lambda key, value: Stray.REFUSE)

Visit = Callable[[Node, Any, str, At], Any]  # plans a node; returns a live value that stays in this place, or MISSING


class Pairing:
    """`visitors` plan the nodes of the types that are no plain containers."""

    def __init__(
        self, plan: Plan, baseline: Baseline, classes: Classes, rules: Rules, is_shown: np.ndarray | None = None
    ) -> None:
        self.plan, self.graph, self.baseline, self.classes, self.rules = plan, plan.graph, baseline, classes, rules
        self.findings = Findings()
        self.twins = Twins(plan.source, baseline.origins, is_start=baseline.is_now, is_shown=is_shown)
        self.visitors: dict[str, Visit] = {}
        self.postponed: collections.deque[Callable[[], object]] = collections.deque()  # until all twins are taken
        self.stand_in_for: Callable[[Node, Any, bool], Any] = lambda node, live, is_twin: MISSING  # of a record
        self.rings: list[tuple[str, items.Ring]] = []
        self.last_checks: list[Callable[[], object]] = []
        self._agenda: collections.deque[Callable[[], object]] = collections.deque()
        self._preset: dict[int, Any] = {}
        self._unpaired: list[Any] = []  # lists and arrays of nodes that are needed
        self._is_special = self.graph.mask(("object", "keep", "pointer", "mapped", "part"))
        self._stays_live = self.graph.mask(("keep",))
        self._is_special[list(self.twins.reserved)] = True
        self._unresolved = [
            table for table in self.graph.tables if "class" in table.head and table.type not in ("object", "value")
        ]
        self._replaceable = holding.Replaceable(self._is_saved_alike, baseline.origins.references_to)
        self._heads = {_signature(table) for table in self.graph.tables}
        of_items = collections.Counter((one.item, _signature(one)) for one in self.graph.tables if one.type == "record")
        self._heads -= {head for (_, head), count in of_items.items() if count > 1 and "<locals>" in head[1]}

    def preset(self, values: dict[int, Any]) -> None:
        """Say that these nodes have been restored already."""
        self._preset = values
        self.plan.values.update(values)
        self.plan.needed[list(values)] = True
        for value in values.values():
            self.twins.take(value)

    def problem(self, path: str, text: str) -> Any:
        self.findings.problems.append((path, text))
        return MISSING

    def skips(self, path: str) -> bool:
        if self.rules.skip and self.rules.skips(path):
            self.findings.skipped.append(path)
            return True
        return False

    def keeps(self, path: str) -> bool:
        """Return True if a live value with nothing saved may stay as it is."""
        if self.skips(path):
            return True
        if self.rules.may_be_new(path):
            self.findings.new.append(path)
            return True
        return False

    def need(self, nodes: Iterable[int]) -> None:
        """Have these nodes restored, into whichever twins they turn out to have."""
        self._unpaired.append(nodes)

    def run(self) -> None:
        """Plan all that is queued, and all that it leads to."""
        while self._agenda or self.postponed or self._unpaired:
            if self._agenda:
                self._agenda.popleft()()
            elif self.postponed:
                self.postponed.popleft()()
            else:
                self._reach()
        self._resolve_classes()

    def _reach(self) -> None:
        needed = self.plan.needed
        nodes, self._unpaired = np.concatenate([np.asarray(some, np.int64) for some in self._unpaired]), []
        nodes = nodes[~needed[nodes]]
        needed[nodes] = True
        is_special = self._is_special[nodes]
        special = nodes[is_special].tolist() + self.graph.spread(nodes[~is_special], needed, self._is_special)
        for number in dict.fromkeys(special):
            self.pair(self.graph[number], MISSING, "" if self.plan.loads else self.graph.path(number), NEW)

    def _resolve_classes(self) -> None:
        needed = [table for table in self._unresolved if self.plan.needed[table.span].any()]
        for table in needed:
            self._unresolved.remove(table)
            node = self.graph[table.start + int(self.plan.needed[table.span].argmax())]
            cls = self.class_of(node, MISSING)
            if table.type == "enum" and cls is not None and not self.plan.loads:
                rows = np.flatnonzero(self.plan.needed[table.span]).tolist()
                is_known = (table.data[row]["name"] in cls.__members__ or issubclass(cls, enum.Flag) for row in rows)
                cls = cls if all(is_known) else None
            if cls is None and not self.plan.loads:
                self.no_class(node, node.path)

    def no_class(self, node: Node, path: str) -> Any:
        remedy = "import it before the loop" if spelling.command else "pass it in types="
        return self.problem(path, f"saved {node.class_name}, a class that is not at hand or has changed; {remedy}")

    def class_of(self, node: Node, live: Any) -> Any:
        """Return the class of a container, a record or an enum, or None if it is not at hand."""
        head, table = node.head, node.table
        if "class" not in head:
            return CONTAINERS.get(node.type)
        if table not in self.plan.classes and "label" in head and self.baseline.census is not None:
            labelled = self.baseline.census.object_at(head["label"])
            if issubclass(type(labelled), type) and class_name(labelled) == head["class"]:
                self.plan.classes[table] = labelled
        if self.plan.classes.get(table) is None:
            kind = head["kind"] if node.type == "record" else "object" if node.type == "object" else node.type
            is_live = class_name(type(live)).partition(":")[2] == node.class_name.partition(":")[2]
            is_alike = is_live and records.is_of_kind(type(live), kind)
            if is_alike and (kind != "namedtuple" or tuple(head["keys"]) == live._fields):
                self.plan.classes[table] = type(live)
            elif table not in self.plan.classes:
                known = DICTS.get(node.class_name) if node.type == "dict" else None
                self.plan.classes[table] = known or self.classes.find(node.class_name, kind, head.get("keys", ()))
        return self.plan.classes[table]

    def pair(self, node: Node, live: Any, path: str, at: At) -> Any:
        """Plan to restore `node` where `live` is. Returns a live value that stays in this place, or MISSING."""
        self.plan.needed[node.number] = True
        if node.number in self._preset:
            return MISSING
        if issubclass(type(live), items.Wrapper):
            return self._wrapped(node, live, path, at)
        if node.type in self.visitors:
            return self.visitors[node.type](node, live, path, at)
        if live is not MISSING and self.must_stay(live, node, at):
            return self.mismatch(node, live, path)
        if node.type in (*CONTAINERS, "record", "objects", "bytearray"):
            self._agenda.append(lambda: self._container(node, live, path, at))
        elif at.place is Place.FIXED:
            return self.mismatch(node, live, path)
        elif node.type not in SCALARS:
            if node.type == "enum":
                self.class_of(node, live)
            self.need(self.graph.children(node.number))
            return live if node.class_name == "torch.meta" and getattr(live, "is_meta", False) is True else MISSING
        return MISSING

    def later(self, action: Callable[[], object]) -> None:
        self._agenda.append(action)

    def _wrapped(self, node: Node, wrapper: items.Wrapper, path: str, at: At) -> Any:
        if isinstance(wrapper, items.Ring):
            self.rings.append((path, wrapper))
        stays = self.pair(node, wrapper.item, path, at)
        if at.place in PRIVATE:
            return stays
        if stays is MISSING:
            self.plan.wrappers.append((wrapper, node.number))
        return wrapper

    def must_stay(self, live: Any, node: Node, at: At) -> bool:
        """Return True if plain data must not take the place of this live value."""
        if not at.own or at.rebuilds or id(type(live)) in PLAIN_CLASSES or self.twins.is_accounted_for(live):
            return False
        if node.type in ("record", "value") and (
            node.class_name == class_name(type(live)) or node.class_name == "torch.meta"
        ):
            return False  # it was saved by its attributes
        return needs_grad(live) or kinds.is_live_object(live, in_env=at.in_env)

    def mismatch(self, node: Node, live: Any, path: str) -> Any:
        return self.problem(path, f"saved {saved_name(node)}, live {live_name(live)}")

    def twin(self, node: Node, live: Any, at: At, fits: Callable[[Any], bool]) -> Any:
        """Return the live object that this node is filled into, or MISSING."""
        if at.place is Place.FIXED:
            return self.twins.take(live, node.number) if fits(live) else MISSING
        named = self.twins.named(node.number)
        if named is not MISSING and fits(named):
            return self.twins.take(named, node.number)
        if at.place in PRIVATE or not at.own or live is MISSING or not fits(live):
            return MISSING
        is_free = self.twins.can_overwrite(live, in_env=at.in_env, rebuilds=at.rebuilds)
        return self.twins.take(live, node.number) if is_free else MISSING

    def _container(self, node: Node, live: Any, path: str, at: At) -> None:
        if node.number in self.plan.values:
            return
        cls, earlier = self.class_of(node, live), self.plan.fills.get(node.number)
        is_mutable = not holding.is_immutable_table(node.table)
        if at.load is not None and is_mutable:
            at.load.shared.append(node.number)

        def fits(value: Any) -> bool:
            return can_fill(value, node, cls, at) and not self._is_another_deque(value, node, at)

        if at.place is Place.FIXED and not fits(live):
            self.mismatch(node, live, path)
        elif self._is_filled_already(node, live, path, at):
            return
        elif earlier is not None and earlier.target is not MISSING:
            if at.place is Place.FIXED and live is not earlier.target:  # two items were one, and each gets its values
                earlier.copies.append(live)
        else:
            twin = self.twin(node, live, at, fits) if is_mutable and not self._is_frozen(node, cls, at) else MISSING
            if earlier is None or twin is not MISSING or at.place is Place.FIXED:
                self._fill(node, cls, twin, live, path, at)

    def _is_another_deque(self, live: Any, node: Node, at: At) -> bool:
        """Return True if its `maxlen` differs because training replaced it, and not because the script was edited."""
        if node.type != "deque" or live.maxlen == node.head.get("maxlen"):
            return False
        is_scripts = self.twins.reserved.get(node.number) is live or self.plan.source.is_old(node.table.item)
        return at.in_env or at.rebuilds or not (is_scripts or at.place is Place.FIXED)

    def _is_frozen(self, node: Node, cls: Any, at: At) -> bool:
        """Return True for one of JAX's values, which the live place gets a new one of."""
        if cls is None or at.place is Place.FIXED or node.number in self.twins.reserved:
            return False
        return kinds.kind_of_class(cls).frozen and not self.plan.source.is_matched_by_path(node.table.item)

    def _is_filled_already(self, node: Node, live: Any, path: str, at: At) -> bool:
        """Return True if another node is restored into `live`, and this one has to share that."""
        _, other = self.twins.taken.get(id(live), (None, None))
        if other is None or other == node.number or at.place in PRIVATE or node.number in self.plan.fills:
            return False
        if at.place is not Place.FIXED and not self.plan.source.is_matched_by_path(node.table.item):
            return False
        if digest(node, self.plan.source) == digest(self.graph[other], self.plan.source):
            self.plan.values[node.number] = live
        elif at.place is Place.FIXED:
            self.problem(path, "is also another item, which was saved with other values")
        return node.number in self.plan.values or at.place is Place.FIXED

    def _fill(self, node: Node, cls: Any, twin: Any, live: Any, path: str, at: At) -> None:
        is_mutable = not holding.is_immutable_table(node.table)
        is_bound = twin is not MISSING and (at.place is Place.FIXED or node.number in self.twins.reserved)
        if node.type == "record" and type(live) is cls and not is_bound:
            if (clone := self.stand_in_for(node, live, twin is live)) is not MISSING:
                live = twin = self.twins.take(clone, node.number)
        fill = self.plan.fills[node.number] = Fill(twin, live if not is_mutable else MISSING)
        self.plan.remade += [twin] if at.rebuilds and node.type == "record" else []
        basis = twin if twin is not MISSING else live if is_like(live, node, cls) else MISSING
        if twin is not MISSING and node.type == "deque" and twin.maxlen != node.head.get("maxlen"):
            self.problem(path, f"saved with maxlen {node.head.get('maxlen')}, live {twin.maxlen}")
        below = at.below(twin is not MISSING) if is_mutable else at
        if node.type not in ("dict", "list", "tuple"):
            below = below._replace(lends=False)
        if node.type == "record":
            fields = {} if basis is MISSING else records.fields_of(basis)
            self.entries(node, fill, fields, path, below, self._strays_of_record(node, cls, twin, fields, path, at))
        elif node.type == "dict":
            self.entries(node, fill, {} if basis is MISSING else basis, path, below, _strays_of_dict(basis, live, at))
        elif node.type in ("set", "frozenset", "bytearray") or basis is MISSING:
            self.entries(node, fill, (), path, below, FOLLOW)
        else:
            self.entries(node, fill, basis, path, below, REFUSE if below.place is Place.FIXED else FOLLOW)
        if "attrs" in node.head:
            self._attributes(node, basis, path, below)

    def _attributes(self, node: Node, basis: Any, path: str, at: At) -> None:
        """Plan the attributes of an instance of a container's subclass. Live ones that were not saved stay."""
        own = {} if basis is MISSING or records.dict_of(basis) is basis else dict(records.dict_of(basis))
        if isinstance(basis, collections.defaultdict) and basis.default_factory is not None:
            own["default_factory"] = basis.default_factory
        inner = self.graph[self.graph.children(node.number)[-1]]
        at = at._replace(place=Place.COPY) if at.place in PRIVATE else at.below(at.own)
        self.fields(inner, own, path, at, Strays(only_live=lambda key, value: Stray.LEAVE))

    def fields(self, node: Node, live: Any, path: str, at: At, strays: Strays) -> None:
        """Plan a dict or a tuple that only stands for some object's attributes."""
        self.plan.needed[node.number] = True
        if node.type not in ("dict", "tuple", "list"):
            raise ValueError(f"the attributes of {path} are a {node.type}")
        self.entries(node, self.plan.fills.setdefault(node.number, Fill()), live, path, at, strays)

    def _strays_of_record(self, node: Node, cls: Any, twin: Any, fields: Any, path: str, at: At) -> Strays:
        if node.head["kind"] == "namedtuple":
            return REFUSE if fields else FOLLOW

        def only_live(name: str, value: Any) -> Stray:
            if name in outputs.wiring_of(cls):
                return Stray.LEAVE
            if name in (member(cls, "__dataclass_fields__") or ()) and not at.in_env:  # it would have no value
                return Stray.REFUSE
            if twin is MISSING or not (outputs.stays_live(value) or name in set_by_constructor(cls)):
                return Stray.FOLLOW
            if self.rules.was_there(join(path, name)) and not self.plan.source.is_old(node.table.item):
                return Stray.FOLLOW  # training has deleted it
            if not (at.in_env or outputs.stays_live(value) or self.rules.skips(join(path, name))):
                self.findings.new.append(join(path, name))
            return Stray.LEAVE

        return Strays(only_live=only_live)

    def entries(self, node: Node, fill: Fill, live: Any, path: str, at: At, strays: Strays) -> None:
        """Pair the children of a node with the entries of a live mapping or sequence."""
        cells = self.graph.cells[self.graph.first[node.number] : self.graph.first[node.number + 1]]
        live = live.ravel() if type(live) is np.ndarray else live
        is_ruled = self.rules.reaches_below(path)
        replaceable = () if is_ruled else self._replaceable_in(live, at)
        looks_at_all = is_ruled or strays is not FOLLOW or (at.own and bool(self._stays_live[cells].any()))
        lives = entries_of(live, None if looks_at_all else replaceable)
        if lives or looks_at_all:
            positions = dict(zip(node.keys(), node.positions(), strict=True))
            for key in positions if looks_at_all else [key for key in lives if key in positions]:
                _, found = lives.pop(key, (None, MISSING))
                if id(found) not in replaceable:
                    child = self.graph[int(cells[positions[key]])]
                    self._entry(child, fill, positions[key], key, found, path, at, strays, is_ruled)
            for label, (key, value) in lives.items():
                self._only_live(fill, key, value, join(path, label), at, strays)
        unpaired = cells[: len(cells) - ("attrs" in node.head)]
        self.need(np.delete(unpaired, list(fill.replaced)) if fill.replaced else unpaired)

    def _replaceable_in(self, live: Any, at: At) -> Container[int]:
        """Return the `id` of live objects that need no look. Finding them in bulk pays once there are many."""
        if at.place in (Place.FIXED, Place.SLOTS, Place.WEIGHTS):
            return ()
        replaceable, size = self._replaceable, base_of(live).__len__(live)
        if id(live) not in replaceable.others and size >= bulk.MANY:
            replaceable.survey(live)
        elif len(self.plan.fills) >= _LOOKED_AT_SINGLY and at.place is Place.LOOSE:
            inner = (value for _, value in entries_of(live, replaceable.ids).values())
            if any(id(value) not in replaceable.others and is_data(value) for value in inner):
                replaceable.survey(live)
        return replaceable.ids

    def _is_saved_alike(self, table: Table) -> bool:
        return _signature(table) in self._heads or not any(name in table.head for name in _FIELDS_OF_HEAD)

    def _entry(
        self,
        child: Node,
        fill: Fill,
        position: int,
        key: Any,
        live: Any,
        path: str,
        at: At,
        strays: Strays,
        is_ruled: bool,
    ) -> None:
        is_plain = child.type in SCALARS and id(type(live)) in PLAIN_CLASSES and at.place is not Place.FIXED
        if is_plain and not is_ruled:
            return
        path = join(path, key)
        stray = Stray.FOLLOW
        if live is MISSING:
            stray = Stray.LEAVE if self.rules.drops(path) else strays.only_saved(key)
        if is_ruled and (self.skips(path) or (self.rules.keeps(path) and live is not MISSING)):
            fill.replaced[position] = live
            self.leave_alone(child, live)
        elif stray is not Stray.FOLLOW:
            fill.replaced[position] = MISSING
            if stray is Stray.REFUSE:
                self.problem(path, "saved, but not live")
        elif live is not MISSING or child.type == "keep" or (is_ruled and self.rules.reaches_below(path)):
            if at.place is Place.WEIGHTS and child.class_name == "torch.meta" and is_tensor(live) and not live.is_meta:
                self.problem(path, "saved on the meta device, live with values")
            is_state = at.place is Place.WEIGHTS and child.type != "array"  # a module's own, and no weight
            stays = self.pair(child, live, path, at._replace(place=Place.COPY) if is_state else at)
            if stays is not MISSING:
                fill.replaced[position] = stays

    def leave_alone(self, node: Node, live: Any) -> None:
        """Make whatever else refers to a skipped object refer to the live one."""
        live, plan = items.unwrap(live), self.plan
        is_filled = node.type in holding.MUTABLE and node.type != "array" and not holding.is_immutable_table(node.table)
        if live is MISSING or not is_filled:
            return
        is_it = self.twins.reserved.get(node.number, live) is live and saved_name(node).endswith(type(live).__name__)
        if is_it and node.number not in plan.fills and node.number not in plan.objects:
            plan.values[node.number], plan.needed[node.number] = self.twins.take(live), True

    def _only_live(self, fill: Fill, key: Any, value: Any, path: str, at: At, strays: Strays) -> None:
        stray = strays.only_live(key, value)
        if stray is Stray.LEAVE or self.rules.keeps(path) or self.keeps(path):
            fill.added[key] = value
        elif stray is Stray.REFUSE:
            self.findings.not_saved(path)
        elif at.own and not at.rebuilds and id(type(value)) not in PLAIN_CLASSES:
            # By then it is known whether training moved it.
            self.last_checks.append(partial(self._check_dropped, value, path, at))

    def _check_dropped(self, value: Any, path: str, at: At) -> None:
        if self._holds_live_object(value, at):
            self.findings.not_saved(path)

    def _holds_live_object(self, top: Any, at: At) -> bool:
        """Return True if dropping it would drop something that training did not."""
        unvisited, seen = [top], set()
        while unvisited:
            value = items.unwrap(unvisited.pop())
            if id(type(value)) in PLAIN_CLASSES or id(value) in seen or self.twins.is_accounted_for(value):
                continue
            seen.add(id(value))
            if kinds.is_live_object(value, in_env=at.in_env) or type(value).__name__ in ("Parameter", "DTensor"):
                return True
            if inherits(type(value), (dict, list, tuple)):
                unvisited += dict.values(value) if isinstance(value, dict) else value
        return False


def _signature(table: Table) -> tuple[Any, ...]:
    head = table.head
    return table.type, head.get("class"), tuple(head.get("keys", ())), head.get("maxlen")


def _strays_of_dict(basis: Any, live: Any, at: At) -> Strays:
    """Return the rule for a dict's keys that only one side has.

    A module must have just the saved weights, apart from those of the members that the restore replaces.
    """
    if at.place is not Place.WEIGHTS or basis is not live or live is MISSING or at.load is None:
        return FOLLOW
    changed = at.load.changed
    return Strays(lambda key: Stray.FOLLOW if top_of(str(key), changed) else Stray.REFUSE, REFUSE.only_live)
