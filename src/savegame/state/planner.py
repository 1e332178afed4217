"""Lines saved items up with live objects. Planning touches nothing; it returns the actions that restore them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from savegame.arrays import Leaf, is_array, leaf_of
from savegame.format import nodes
from savegame.format.graph import Index
from savegame.format.nodes import Node, matches
from savegame.state import handlers, items, lineage, parts, placement, records
from savegame.state.context import Action, At, Context, Promise, array_difference
from savegame.state.digest import digest
from savegame.state.handlers.base import MISSING, PRIVATE, Place
from savegame.state.handlers.modules import is_lazy
from savegame.state.placement import Member, Offer, Want

NEW = At(Place.LOOSE, own=False)  # for a value that has no live counterpart
_IN_PLACE = (Place.FIXED, Place.LOOSE)


class Planner:
    """Plans one item. This is what the plans of all kinds of node use; trees.py chooses among them."""

    def __init__(self, context: Context, name: str) -> None:
        self.context = context
        self.name = name
        self.item = context.source.items[name]
        self.made: dict[int, Promise] = {}  # by id, the objects and columns that are planned
        self.offers: list[tuple[Want, Offer]] = []
        self.lent: list[Action] = []  # shared objects that some `load_state_dict` is handed
        self.rings: list[tuple[str, items.Ring]] = []

    @cached_property
    def index(self) -> Index:
        return Index(self.item.tree, self.item.far)

    def of(self, name: str) -> Planner:
        """The planner of another item."""
        return planner_of(self.context, name)

    def plan(self, node: Node, live: Any, path: str, at: At) -> Action:
        """The action that restores `node` where `live` is. That is MISSING if there is no live value."""
        raise NotImplementedError

    def plan_referred(self, number: int, live: Any, path: str, at: At) -> None:
        raise NotImplementedError

    def spend_on(self, node: Node) -> None:
        """For a node of bytes, whose array may be all zero and so take no room on the disk."""
        if nodes.tag_of(node["v"]) == "array":
            self.context.spend(self.item.arrays[node["v"]["i"]].nbytes)

    def class_of(self, node: Node, kind: str, live: Any, at: At) -> type | None:
        """The class that a node names, if it is at hand."""
        name, context = node["class"], self.context
        if type(live).__qualname__ == name.partition(":")[2] and records.is_of_kind(type(live), kind):
            return type(live)
        key = name, kind, tuple(node["k"]) if kind == "namedtuple" else (), at.in_env
        if key not in context.found_classes:
            found = context.classes.find(*key[:3])
            if found is None and not context.loads and kind != "namedtuple":
                found = lineage.find_class(name, context.start.classes)
                if found and not (records.is_of_kind(found, kind) and (at.in_env or not records.record_kind(found))):
                    found = None
            context.found_classes[key] = found
        return context.found_classes[key]

    def no_class(self, node: Node, path: str) -> Action:
        text = f"saved {node['class']}, a class that is not at hand or has changed; pass it in types="
        return self.context.problem(path, text)

    def define(self, node: Node, action: Action, shell: Any = MISSING) -> Action:
        """Lets references find the object of this node. With a `shell` they get that, even before it is filled."""
        if type(node) is not dict or "id" not in node:
            return action
        promise = Promise(action, shell)
        self.made.setdefault(node["id"], promise)
        self.context.promises.append(promise)
        return promise.run

    def twin(self, node: Node, live: Any, path: str, at: At, fits: Callable[[Any], bool]) -> Any:
        """The live object that the plain data of this node is to be filled into, or MISSING."""
        twins = self.context.twins
        if at.place is Place.FIXED:
            return twins.take(live, (self, node)) if fits(live) else MISSING
        named = twins.reserved.get((self.name, node.get("id", -1)), MISSING)
        if named is not MISSING and fits(named) and id(named) not in twins.taken:
            if at.place in PRIVATE:
                self.lent.append(lambda: named)
            return twins.take(named, (self, node))
        if at.place not in PRIVATE and at.own and fits(live) and twins.is_free(live, path, in_env=at.in_env):
            return twins.take(live, (self, node))
        return MISSING

    def filled_elsewhere(self, node: Node, live: Any, at: At) -> bool | None:
        """If another node is restored into `live` and this one has to share that: whether the two are equal."""
        _, owner = self.context.twins.taken.get(id(live), (None, None))
        if owner is None or owner[1] is node or nodes.tag_of(owner[1]) == "row" or at.place not in _IN_PLACE:
            return None
        if at.place is not Place.FIXED and self.item.origins is not None:
            return None
        return bool(self.digest(node) == owner[0].digest(owner[1]))

    def object(self, number: int) -> Any:
        """During the restore: the object with this id. It may be still empty, if it holds itself."""
        if number in self.made and not self.made[number].is_column:
            value = self.made[number].peek()
        else:
            node, row = self.index.locate(number)
            value = self.made[node["id"]].peek()[row]
        return None if value is MISSING and self.context.loads else value

    def offer(self, want: Want, number: int | None, live: Any, path: str, at: At) -> str | None:
        """Offer the array its twins. Returns why the live one would not do, if it has to."""
        context, twins, spec = self.context, self.context.twins, want.spec
        named = twins.reserved.get((self.name, number), MISSING) if number is not None else MISSING
        must_stay = at.place in (Place.FIXED, Place.WEIGHTS)
        if not must_stay and at.place not in PRIVATE and (not at.own or twins.is_spoken_for(live, in_env=at.in_env)):
            live = MISSING
        if not must_stay and at.place not in PRIVATE and twins.is_stray_view(live):
            live = MISSING
        must_stay = must_stay or (needs_grad(live) and named is MISSING)
        if named is not MISSING and placement.fits(named, spec, want.shape):
            self._offer(want, Offer(leaf_of(named), path, needs_grad(named), -1, context.may_be_new(path)))
        if not spec.rows or want.column:
            if placement.fits(live, spec, want.shape):
                is_lent = at.place is Place.COPY
                if must_stay or not is_lent or (spec.parts is not None and at.lends):
                    rank = 2 if is_lent else 0 if twins.is_home(live, path) else 1
                    self._offer(want, Offer(leaf_of(live), path, must_stay, rank, context.may_be_new(path)))
                return None
        if (live is MISSING and at.place is not Place.FIXED) or is_lazy(live):
            return None
        is_strict = must_stay and not (at.place is Place.WEIGHTS and not is_array(live))
        in_ring = at.place is Place.LOOSE and is_array(live) and self._in_ring(path)
        is_object = at.place is not Place.WEIGHTS and not twins.is_accounted_for(live) and handlers.is_live_object(live)
        return array_difference(live, spec, want.shape) if is_strict or in_ring or is_object else None

    def _offer(self, want: Want, offer: Offer) -> None:
        want.offers.append(offer)
        self.offers.append((want, offer))

    def _in_ring(self, path: str) -> bool:
        return any(
            path.startswith(f"{root}.")
            and (ring.arrays is None or any(matches(path[len(root) + 1 :], p) for p in ring.arrays))
            for root, ring in self.rings
        )

    def nested(self, item: Any, part: parts.Part | None = None) -> Planner:
        """The planner of an item that lies inside this one, with its arrays in `part` or in this one's files."""
        source = self.context.source
        name = f"{self.name}/{len(source.items)}"
        source.items[name] = item
        if part is None and self.name in source.parts:
            raise ValueError("a part inside a part can only be restored")
        if part is not None:
            source.parts[name] = part
        return self.of(name)

    def now(self, node: Node) -> Any:
        """The value of a node, read at once into new memory: the plan depends on it."""
        context = Context(type(self), self.context.source, self.context.classes)
        context.keeps_parts = self.context.keeps_parts
        return read_now(context, [planner_of(context, self.name).plan(node, MISSING, self.name, NEW)])[0]

    def again(self, node: Node, live: Any, path: str, at: At) -> Any:
        """During the restore: the value of a node that is planned already, read once more."""
        outer = self.context
        context = Context(
            type(self),
            outer.source,
            outer.classes,
            outer.start,
            skip=outer.skip,
            allow_new=outer.allow_new,
            held=outer.held,
        )
        inside = {one.get("id") for one in nodes.walk(node, parts=False)}
        for name, planner in outer.planners.items():
            kept = (
                (number, one) for number, one in planner.made.items() if planner is not self or number not in inside
            )
            planner_of(context, name).made.update(kept)
        shards, context.shards = context.shards, outer.shards
        action = planner_of(context, self.name).plan(node, live, path, at)
        context.shards = shards
        return read_now(context, [action])[0]

    def leaf(self, index: int) -> Leaf:
        """One array, read at once."""
        spec = self.item.arrays[index]
        leaf = placement.new_leaf(spec, "cpu")
        self.context.source.check({self.name: [index]}, {self.name: [index]})
        self.context.source.read({self.name: {index: leaf}})
        return leaf

    def digest(self, node: Node) -> str:
        return digest(node, self.leaf)

    def groups(self, found: dict[tuple[str, int], list[Member]]) -> None:
        """Add the arrays that this item links to others, by their leaders, if both are wanted."""
        for number, leader_item, leader, offset, strides, leader_strides in self.item.links:
            key = (self.name if leader_item is None else leader_item, leader)
            if (want := self._wanted(number)) is None:
                continue
            if key not in found:
                first = self.of(key[0])._wanted(leader) if key[0] in self.context.planners else None
                found[key] = [] if first is None else [(first, 0, leader_strides)]
            found[key].append((want, offset, strides))

    def _wanted(self, number: int) -> Want | None:
        node, row = self.index.locate(number)
        index = node["i"] if row is None else node["v"]["i"]
        while (same := self.item.arrays[index].same) is not None:
            index = same
        wants = self.context.placement
        return wants.want(self.name, self.item.arrays, index, row) if (self.name, index, None) in wants.wants else None


def planner_of(context: Context, name: str) -> Planner:
    if name not in context.planners:
        context.planners[name] = context.planner_class(context, name)
    planner: Planner = context.planners[name]
    return planner


def plan_referred(context: Context) -> None:
    """Plan all that the planned nodes refer to."""
    while context.unplanned or context.last_checks:
        if context.unplanned:
            planner, *reference = context.unplanned.popleft()
            planner.plan_referred(*reference)
        else:
            context.last_checks.pop()()


def settle(context: Context) -> None:
    """Decide where each array goes."""
    found: dict[tuple[str, int], list[Member]] = {}
    for planner in list(context.planners.values()):
        planner.groups(found)

    def are_equal(*wants: Want) -> bool:
        if any(want.column for want in wants):
            return True  # they are compared once they are read
        return len({planner_of(context, one.item).digest({"t": "array", "i": one.index}) for one in wants}) == 1

    groups = [members for members in found.values() if len(members) > 1]
    context.placement.settle(groups, lambda want: context.source.items[want.item].origins is not None, are_equal)
    context.findings.problems += context.placement.problems
    context.findings.gaps += context.placement.gaps


def run(context: Context, actions: Iterable[Action]) -> list[Any]:
    """Once the arrays are read."""
    try:
        context.placement.finish()
        for action in reversed(context.first_actions):
            action()
        results = []
        for action in actions:
            results.append(action())
            for _, turn in sorted(context.turns, key=lambda pair: pair[0]):
                turn()
            context.turns.clear()
        return results
    finally:
        context.close()


def read_now(context: Context, actions: list[Action]) -> list[Any]:
    """All that is left to do after planning these."""
    plan_referred(context)
    wanted: dict[str, list[int]] = {}
    for want in context.placement.wants.values():
        wanted.setdefault(want.item, []).append(want.index)
    context.source.check(wanted, wanted if context.placement.is_on_host and context.loads else {})
    settle(context)
    context.source.read(context.placement.targets())
    return run(context, actions)


def needs_grad(live: Any) -> bool:
    """An optimizer may hold it."""
    return is_array(live) and (
        type(live).__name__ == "Parameter" or (getattr(live, "requires_grad", False) and live.is_leaf)
    )
