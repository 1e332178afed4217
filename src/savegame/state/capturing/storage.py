"""Decides how each array of a walk is stored: under its own name, as a row of a stack, or as a view of another."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import Leaf, Rows, bulk, leaf_of
from savegame.arrays.leaf import reach
from savegame.format.sharing import Link, View
from savegame.snapshot.sources import Array, Encoded, Group, RingHint
from savegame.state.capturing.context import Contexts
from savegame.state.capturing.walked import TableRows
from savegame.state.kinds.base import Scope
from savegame.state.objects import mapped, overlaps, pytrees, sharded

_STACKED_FROM = 256  # so many arrays of one layout are stored as one, which changes nothing about their restore
_MAX_ROW_BYTES = 256 << 10
_MOST_NAMED = 100_000  # the arrays of a single dict keep their names up to here, for readers of safetensors
# A dict of arrays gets a file of its own from this size on, so that it is linked while its neighbours change.
_OWN_FILE_BYTES, _OWN_FILES = 16 << 10, 64
_WEIGHT_FILES = 32  # further groups of an item's JAX weights share one
_INDEX = re.compile(r"(?<=\.)(\d+|#\d+|\(.*?\))(?=\.|$)")


@dataclass(eq=False, slots=True)
class _Single:
    node: int  # -1 for memory that only views lie in
    item: str
    leaf: Leaf
    scope: Scope
    shard: sharded.ShardPlacement | None = None
    is_pinned: bool = False  # it has its own bytes stored, whatever it overlaps
    index: int = 0  # among the item's arrays
    name: str = ""
    same: _Single | None = None  # an earlier one of the same elements
    is_view: bool = False


@dataclass(eq=False)
class _Stack:
    item: str
    leaf: Leaf  # that all its rows are like
    scope: Scope
    nodes: np.ndarray
    values: list[Any]
    index: int = 0
    views: list[int] = field(default_factory=list)  # the positions of the rows that are views, and so are left out


class _Member(NamedTuple):
    """An array whose addresses overlap those of another."""

    holder: _Single | _Stack
    position: int | None  # in a stack
    address: int  # of its first element
    low: int
    high: int

    @property
    def node(self) -> int:
        return self.holder.node if isinstance(self.holder, _Single) else int(self.holder.nodes[self.position])

    @property
    def is_pinned(self) -> bool:
        return isinstance(self.holder, _Single) and self.holder.is_pinned

    def row(self) -> int | None:
        """Return its row in the stack as that is stored."""
        if self.position is None or isinstance(self.holder, _Single):
            return None
        return self.position - bisect.bisect_left(self.holder.views, self.position)


class Storage:
    """Fills in the `arrays`, `views` and `links` of the items, and the data of their tables of arrays.

    `rings` has a hint for some nodes. Rank 0 writes a shared item for all, so that is never linked to one of `own`.
    """

    def __init__(
        self,
        contexts: Contexts,
        encoded: Mapping[str, Encoded],
        rings: Mapping[int, RingHint],
        own: Collection[str],
    ) -> None:
        self.shards: dict[str, dict[int, sharded.ShardPlacement]] = {}  # by item and array index
        self._walked, self._graph, self._contexts = contexts.walked, contexts.walked.graph, contexts
        self._encoded, self._rings, self._own = encoded, rings, own
        self._singles: list[_Single] = []
        self._stacks: list[_Stack] = []
        self._views: list[tuple[_Member, _Member]] = []  # each with the array that it lies in
        self._linked: list[list[_Member]] = []
        self._groups: dict[Any, Group] = {}
        self._tables = {rows.table.item: rows.table for rows in self._walked.rows if rows.table.type == "array"}
        for rows in self._walked.rows:
            if rows.table.type == "array":
                rows.table.data = np.empty(rows.table.size, np.int64)
                self._sort(rows)
        for chain in self._chains():
            self._share(chain)
        self._list_singles()
        self._list_stacks()
        self._list_views()
        self._list_links()

    def leaves(self) -> Iterator[tuple[Leaf, int, Scope]]:
        """Yield each array that is in no stack and is no shard, with its node and its scope."""
        return ((one.leaf, one.node, one.scope) for one in self._singles if one.node >= 0 and one.shard is None)

    def stacks(self) -> list[np.ndarray]:
        """Return the nodes of each stack that a restore assigns."""
        return [stack.nodes for stack in self._stacks if not stack.scope.private]

    def _sort(self, rows: TableRows) -> None:
        """Divide one item's arrays into stacks and singles."""
        item, node = rows.table.item, rows.table.start
        singles, alike = list[_Single](), dict[Any, list[tuple[int, int, Leaf, Scope]]]()
        for leaves, size, scope, shard in rows.data:
            may_stack = rows.table.size >= _STACKED_FROM and shard is None and not (scope.group and scope.group.whole)
            length = size // len(leaves)  # of the run of arrays that each leaf stands for
            for at, leaf in enumerate(leaves):
                if may_stack and _is_stackable(leaf):
                    alike.setdefault((scope.opaque, *_layout(leaf)), []).append((node + at, length, leaf, scope))
                elif length > 1:
                    alike[node] = [(node, length, leaf, scope)]
                else:
                    singles.append(_Single(node + at, item, leaf, scope, shard))
            node += size
        for key, runs in alike.items():
            nodes = np.concatenate([np.arange(first, first + size) for first, size, _, _ in runs])
            values = bulk.take(rows.values, None if len(nodes) == len(rows.values) else nodes - rows.table.start)
            if type(key) is tuple and len(nodes) >= _STACKED_FROM and not self._is_one_dict(nodes):
                self._stacks.append(_Stack(item, runs[0][2], runs[0][3], nodes, values))
            else:
                scopes = (scope for _, size, _, scope in runs for _ in range(size))
                singles += map(_Single, nodes.tolist(), [item] * len(nodes), map(leaf_of, values), scopes)
        roots = set(self._graph.roots.values())
        for single in singles:
            group = single.scope.group
            single.is_pinned = bool(group and group.whole) or single.node in roots or single.node in self._rings
        # In the order in which they were met, a list's arrays keep their neighbours when it shifts.
        self._singles += sorted(singles, key=lambda single: rows.cells[single.node - rows.table.start])

    def _is_one_dict(self, nodes: np.ndarray) -> bool:
        holder = self._graph.parent(int(nodes[0]))
        is_named = holder is not None and len(nodes) < _MOST_NAMED and self._graph.table_of(holder).head.get("named")
        return bool(is_named) and holder == self._graph.parent(int(nodes[-1]))

    def _chains(self) -> Iterator[list[_Member]]:
        """Yield the arrays that overlap, directly or through others, and each one that overlaps itself."""
        singles = [one for one in self._singles if one.leaf.nbytes and not (one.leaf.immutable or one.shard)]
        ranges = overlaps.Ranges([single.leaf for single in singles])
        addresses = []
        for stack in self._stacks:
            leaf = stack.leaf
            addresses.append(leaf.addresses(stack.values, bulk.ids_in(stack.values)))
            ranges.add(leaf, addresses[-1])
        starts = np.cumsum([len(singles), *map(len, addresses)]).tolist()

        def member(index: int, low: int, high: int) -> _Member:
            if index < len(singles):
                return _Member(singles[index], None, singles[index].leaf.layout()[0], low, high)
            which = bisect.bisect_right(starts, index) - 1
            position = index - starts[which]
            return _Member(self._stacks[which], position, int(addresses[which][position]), low, high)

        return ([member(*found) for found in chain] for chain in ranges.chains())

    def _share(self, chain: list[_Member]) -> None:
        """Store the memory of a chain once, as far as its pinned arrays allow."""
        bases = self._containers(chain)
        loose = [one for one in chain if not one.is_pinned and not (one in bases and bases[one].is_pinned)]
        stored = sum(one.holder.leaf.nbytes for one in loose if one not in bases)
        if loose and stored > max(one.high for one in loose) - min(one.low for one in loose):
            if (block := self._block(loose)) is not None:
                bases.update(dict.fromkeys(loose, block))
                chain = [*chain, block]
        firsts: dict[Any, _Single] = {}
        linked = []
        for one in sorted(chain, key=lambda one: (one in bases, one.node)):
            holder = one.holder
            if isinstance(holder, _Single):
                first = firsts.setdefault((holder.item, holder.leaf.identity(), holder.leaf.grad), holder)
                if first is not holder and not first.is_view and (holder.is_pinned or one in bases):
                    holder.same = first
                    continue
                holder.is_view = one in bases
            elif one in bases:
                holder.views.append(int(one.position or 0))
            if one in bases:
                self._views.append((one, bases[one]))
            else:
                linked.append(one)
        if len(linked) > 1:
            self._linked.append(linked)

    def _containers(self, chain: list[_Member]) -> dict[_Member, _Member]:
        """Return for each array that lies within a contiguous one the largest such."""
        solid = (one for one in chain if _is_solid(one))
        largest: list[_Member] = []

        def rank(one: _Member) -> tuple[int, ...]:
            return one.low, -one.high, not one.is_pinned, one.holder.item in self._own, one.node

        for one in sorted(solid, key=rank):
            if not largest or one.high > largest[-1].high:
                largest.append(one)
        lows, found = [one.low for one in largest], {}
        for one in chain:
            base = largest[bisect.bisect_right(lows, one.low) - 1] if lows and lows[0] <= one.low else one
            if base is not one and not one.is_pinned and one.high <= base.high and _can_view(one, base):
                found[one] = base
        return found

    def _block(self, members: list[_Member]) -> _Member | None:
        """Return an array of all the bytes that these lie in, if they can be views of that."""
        first = min(members, key=lambda one: (one.holder.item in self._own, one.node))
        low, high = min(one.low for one in members), max(one.high for one in members)
        values = [self._walked.value(one.node) for one in members]
        leaf = overlaps.memory_between(values, first.holder.leaf, overlaps.address_of(low), high - low)
        if leaf is None:
            return None
        single = _Single(-1, first.holder.item, leaf, Scope(opaque=True), name=f"{self._name(first.node)}.$memory")
        block = _Member(single, None, overlaps.address_of(low), low, high)
        if not all(_can_view(one, block) for one in members):
            return None
        self._singles.append(single)
        return block

    def _name(self, node: int) -> str:
        return self._graph.path(node)

    def _list_singles(self) -> None:
        self._give_dicts_files()
        immutables: dict[Any, _Single] = {}
        for single in sorted(self._singles, key=lambda single: single.same is not None):
            leaf, scope, arrays = single.leaf, single.scope, self._encoded[single.item].arrays
            name = single.name or self._name(single.node)
            group = self._group_of(single, name)
            first = single.same
            if leaf.immutable and not scope.starts:  # it is shared only to save room
                first = immutables.setdefault((single.item, leaf.identity()), single)
                first = None if first is single else first
            if single.is_view:
                continue
            if first is not None and not group.whole and (not leaf.immutable or arrays[first.index].group is group):
                single.index = first.index
            else:
                single.index = len(arrays)
                order = None if leaf.address else leaf.order()
                steady = not scope.opaque and (leaf.immutable or not group.whole)
                same = None if first is None else first.index
                arrays.append(Array(leaf, name, group, same, order, self._rings.get(single.node), steady))
                if not (leaf.address or leaf.immutable or single.shard):
                    arrays[-1].steps = leaf.steps()
                if type(leaf.value) is np.memmap and scope.notes_files:
                    arrays[-1].mapped = mapped.writable(leaf.value)
            if single.shard is not None:
                self.shards.setdefault(single.item, {})[single.index] = single.shard
            if single.node >= 0:
                table = self._tables[single.item]
                table.data[single.node - table.start] = single.index

    def _give_dicts_files(self) -> None:
        graph, sizes, counts = self._graph, Counter[Any](), Counter[Any]()
        free = (one for one in self._singles if one.scope.group is None and one.node >= 0 and not one.leaf.immutable)
        holders = [(graph.parent(single.node), single) for single in free if not single.scope.opaque]
        for holder, single in holders:
            sizes[holder] += single.leaf.nbytes
            counts[holder] += 1
        groups: dict[int | None, Group] = {}
        for holder, size in sizes.items():
            if holder is not None and size >= _OWN_FILE_BYTES and len(groups) < _OWN_FILES:
                if self._is_dict_of_arrays(holder, counts[holder]):
                    groups[holder] = Group(graph.path(holder))
        for holder, single in holders:
            if holder in groups:
                single.scope = single.scope._replace(group=groups[holder])

    def _is_dict_of_arrays(self, number: int, count: int) -> bool:
        """Return whether a node is a dict of just these `count` arrays.

        An item has a file anyway, and the rows of a long list share theirs, so neither counts.
        """
        node, above = self._graph[number], self._graph.parent(number)
        if node.type != "dict" or len(node) != count or above is None:
            return False
        return self._graph.count(above) < bulk.MANY and node.path != self._title(node.table.item)

    def _title(self, item: str) -> str:
        return self._graph.titles.get(item, item)

    def _group_of(self, single: _Single | _Stack, name: str) -> Group:
        """Return the group whose file an array goes into.

        JAX has no modules and optimizers, so weights are told by their names and by what holds them.
        """
        item, scope = single.item, single.scope
        if scope.group is not None:
            return scope.group
        key: tuple[str, str | None] = self._title(item), None
        if isinstance(single, _Single) and single.leaf.immutable and not scope.in_env:
            named, role = pytrees.weights_at(name), self._contexts.of(single.node).role
            if named or role:
                key = (named and named[0]) or key[0], role or (named and named[1])
        if (item, *key) not in self._groups and key[1] and len(self._groups) >= _WEIGHT_FILES:
            key = self._title(item), key[1]
        if (item, *key) not in self._groups:
            self._groups[item, key[0], key[1]] = Group(key[0], key[1] is not None, key[1])
        return self._groups[item, key[0], key[1]]

    def _list_stacks(self) -> None:
        names = Counter[str]()
        for stack in self._stacks:
            stack.views.sort()
            kept = np.delete(np.arange(len(stack.nodes)), stack.views) if stack.views else None
            nodes, values = stack.nodes if kept is None else stack.nodes[kept], bulk.take(stack.values, kept)
            if values:
                name = _common_name(self._name(int(nodes[0])), self._name(int(nodes[-1])))
                names[name] += 1
                name += f"~{names[name]}" if names[name] > 1 else ""
                table, arrays = self._tables[stack.item], self._encoded[stack.item].arrays
                table.data[nodes - table.start] = stack.index = len(arrays)
                leaf = Rows(values, stack.leaf)
                arrays.append(Array(leaf, name, self._group_of(stack, name), steady=not stack.scope.opaque))
                arrays[-1].steps = stack.leaf.steps()

    def _list_views(self) -> None:
        indexes: dict[Any, int] = {}
        layouts: dict[Any, Any] = {}
        for one, base in sorted(self._views, key=lambda pair: pair[0].node):
            holder, node = one.holder, one.node
            views, table, leaf = self._encoded[holder.item].views, self._tables[holder.item], holder.leaf
            if holder not in layouts:
                layouts[holder] = *_layout(leaf), leaf.grad, leaf.is_read_only()
            index = indexes.setdefault((holder.item, base, layouts[holder]), len(views))
            if index == len(views):
                views.append(_view(self._name(node), one, base))
            views[index].offsets.append(one.address - base.address)
            table.data[node - table.start] = ~index

    def _list_links(self) -> None:
        for members in self._linked:
            leader, *others = sorted(members, key=lambda one: (one.holder.item in self._own, one.node))
            for one in others:
                self._encoded[one.holder.item].links.append(_link(one, leader))


def _view(name: str, member: _Member, base: _Member) -> View:
    leaf = member.holder.leaf
    return View(
        name=name,
        kind=leaf.kind,
        dtype=leaf.dtype,
        shape=list(leaf.shape),
        strides=list(leaf.layout()[1]),
        offsets=[],
        base=base.holder.index,
        base_item=None if base.holder.item == member.holder.item else base.holder.item,
        base_row=base.row(),
        device=None if leaf.device == "cpu" else leaf.device,
        grad=leaf.is_trainable() or None,
        read_only=leaf.is_read_only() or None,
    )


def _link(member: _Member, leader: _Member) -> Link:
    return Link(
        array=member.holder.index,
        row=member.row(),
        leader_item=None if leader.holder.item == member.holder.item else leader.holder.item,
        leader=leader.holder.index,
        leader_row=leader.row(),
        offset=member.address - leader.address,
        strides=list(member.holder.leaf.layout()[1]),
        leader_strides=list(leader.holder.leaf.layout()[1]),
    )


def _common_name(first: str, last: str) -> str:
    """Return the path of a stack's first row, with a star for each index in which that of its last row differs."""
    indexes = iter(_INDEX.findall(last))
    return _INDEX.sub(lambda index: index[0] if index[0] == next(indexes, None) else "*", first)


def _layout(leaf: Leaf) -> tuple[Any, ...]:
    return leaf.kind, leaf.dtype, leaf.shape, leaf.device, leaf.layout()[1]


def _is_stackable(leaf: Leaf) -> bool:
    is_plain = leaf.kind in ("numpy", "tensor") and not leaf.grad and not leaf.order()
    return is_plain and 0 < leaf.nbytes <= _MAX_ROW_BYTES and type(leaf.value) is not np.memmap


def _is_solid(member: _Member) -> bool:
    """Return True if its elements fill its range of addresses, in order."""
    leaf = member.holder.leaf
    if leaf.address:
        return True
    is_dense = reach(leaf.shape, leaf.layout()[1], leaf.itemsize) == (0, leaf.nbytes)
    return is_dense and not leaf.order() and leaf.writable()


def _can_view(member: _Member, base: _Member) -> bool:
    """Return True if its library can make it as a view of `base`, wherever that is loaded."""
    leaf, other = member.holder.leaf, base.holder.leaf
    if leaf.kind == "numpy" or other.kind == "numpy":
        return leaf.kind == other.kind
    return (member.address - base.address) % leaf.itemsize == 0 and not leaf.is_read_only()
