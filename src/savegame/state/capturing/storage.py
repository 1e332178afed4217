"""Decides how each array of a walk is stored: under its own name, as a row of a stack, or as a view of another.

`placed.py` explains singles and stacks, and `plans.py` plans.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from operator import attrgetter
from typing import Any

import numpy as np

from savegame.arrays import Leaf, Rows, bulk, leaf_of
from savegame.snapshot.sources import Array, Encoded, Group, RingHint
from savegame.state.capturing.context import Contexts
from savegame.state.capturing.placed import Single, Stack, layout_of
from savegame.state.capturing.plans import Live, Plan, Plans
from savegame.state.capturing.shared_memory import SharedMemory
from savegame.state.capturing.walked import TableRows
from savegame.state.kinds.base import Scope
from savegame.state.objects import mapped, pytrees, sharded

_STACKED_FROM = 256  # so many arrays of one layout are stored as one, which changes nothing about their restore
_MAX_ROW_BYTES = 256 << 10
_MOST_NAMED = 100_000  # the arrays of a single dict keep their names up to here, for readers of safetensors
# A dict of arrays gets a file of its own from this size on, so that it is linked while its neighbours change.
_OWN_FILE_BYTES, _OWN_FILES = 16 << 10, 64
_WEIGHT_FILES = 32  # further groups of an item's JAX weights share one
_INDEX = re.compile(r"(?<=\.)(\d+|#\d+|\(.*?\))(?=\.|$)")


class Storage:
    """Fills in the `arrays`, `views` and `links` of the items, and the data of their tables of arrays.

    `rings` has a hint for some nodes, and `own` the items that each rank has for itself. Of the `plans`, those that
    still hold are followed, and the others are replaced.
    """

    def __init__(
        self,
        contexts: Contexts,
        encoded: Mapping[str, Encoded],
        rings: Mapping[int, RingHint],
        own: Collection[str],
        plans: Plans,
    ) -> None:
        self.shards: dict[str, dict[int, sharded.ShardPlacement]] = {}  # by item and array index
        self._walked, self._graph, self._contexts = contexts.walked, contexts.walked.graph, contexts
        self._encoded, self._rings, self._own = encoded, rings, own
        self._singles: list[Single] = []
        self._stacks: list[Stack] = []
        self._groups: dict[Any, Group] = {}
        self._rows = {rows.table.item: rows for rows in self._walked.rows if rows.table.type == "array"}
        self._tables = {item: rows.table for item, rows in self._rows.items()}
        self._unplanned = {self._graph.table_of(node).item for node in rings}  # items that no plan can describe
        self._planned = self._holding(plans)
        memory = self._sort_the_rest()
        memory.share()
        self._unplanned |= memory.joined_items
        for item, (plan, live) in self._planned.items():
            self._tables[item].data = plan.indexes
            encoded[item].arrays += plan.arrays(live)
        plans.recall_paths(self._graph, self._rows.keys() - self._planned.keys())
        self._list_singles()
        self._list_stacks()
        memory.list_views(encoded, self._tables)
        memory.list_links(encoded)
        plans.keep_paths(self._graph)
        for item, known in plans.known.items():
            if item not in self._planned:  # one that keeps changing would pay for a plan at each save, and never gain
                known.plan = self._plan_of(item) if known.is_steady and known.plan is None else None

    def _holding(self, plans: Plans) -> dict[str, tuple[Plan, Live]]:
        """Return the plans of the items in which nothing was rebound."""
        found = {}
        for item, known in plans.known.items():
            if known.plan is not None and item not in self._unplanned and (live := _live(self._rows[item])):
                if live.describe() == known.plan.description:
                    found[item] = known.plan, live
        return found

    def _sort_the_rest(self) -> SharedMemory:
        """Sort the arrays that no plan covers, and return their memory. If that meets a plan's, no plan holds."""
        for item, rows in self._rows.items():
            if item not in self._planned:
                self._sort(rows)
        memory = SharedMemory(self._walked, self._singles, self._stacks, self._own)
        if not self._planned or not memory.ranges.meet([plan.memory for plan, _ in self._planned.values()]):
            return memory
        self._planned, self._singles, self._stacks = {}, [], []
        return self._sort_the_rest()

    def _plan_of(self, item: str) -> Plan | None:
        """Return how an item's arrays have been stored, if the same arrays would be stored so again."""
        encoded, table = self._encoded[item], self._tables[item]
        if item in self._unplanned or encoded.views or encoded.links:
            return None
        singles = sorted((one for one in self._singles if one.item == item), key=attrgetter("node"))
        if len(singles) != table.size or any(one.shard or not _stays_put(one.leaf) for one in singles):
            return None
        return Plan(Live([one.leaf for one in singles], [one.scope for one in singles]), encoded.arrays, table.data)

    def leaves(self) -> Iterator[tuple[Leaf, int, Scope]]:
        """Yield each array that is in no stack and is no shard, with its node and its scope."""
        for item, (_, live) in self._planned.items():
            yield from zip(live.leaves, count(self._tables[item].start), live.scopes)
        yield from ((one.leaf, one.node, one.scope) for one in self._singles if one.node >= 0 and one.shard is None)

    def stacks(self) -> list[np.ndarray]:
        """Return the nodes of each stack that a restore assigns."""
        return [stack.nodes for stack in self._stacks if not stack.scope.private]

    def _sort(self, rows: TableRows) -> None:
        """Divide one item's arrays into stacks and singles."""
        item, node = rows.table.item, rows.table.start
        rows.table.data = np.empty(rows.table.size, np.int64)
        singles, alike = list[Single](), dict[Any, list[tuple[int, int, Leaf, Scope]]]()
        for leaves, size, scope, shard in rows.data:
            may_stack = rows.table.size >= _STACKED_FROM and shard is None and not (scope.group and scope.group.whole)
            length = size // len(leaves)  # of the run of arrays that each leaf stands for
            for at, leaf in enumerate(leaves):
                if may_stack and _is_stackable(leaf):
                    alike.setdefault((scope.opaque, *layout_of(leaf)), []).append((node + at, length, leaf, scope))
                elif length > 1:
                    alike[node] = [(node, length, leaf, scope)]
                else:
                    singles.append(Single(node + at, item, leaf, scope, shard))
            node += size
        for key, runs in alike.items():
            nodes = np.concatenate([np.arange(first, first + size) for first, size, _, _ in runs])
            values = bulk.take(rows.values, None if len(nodes) == len(rows.values) else nodes - rows.table.start)
            if type(key) is tuple and len(nodes) >= _STACKED_FROM and not self._is_one_dict(nodes):
                self._stacks.append(Stack(item, runs[0][2], runs[0][3], nodes, values))
            else:
                scopes = (scope for _, size, _, scope in runs for _ in range(size))
                singles += map(Single, nodes.tolist(), [item] * len(nodes), map(leaf_of, values), scopes)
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

    def _name(self, node: int) -> str:
        return self._graph.path(node)

    def _list_singles(self) -> None:
        self._give_dicts_files()
        immutables: dict[Any, Single] = {}
        for single in sorted(self._singles, key=lambda single: single.same is not None):
            leaf, scope, arrays = single.leaf, single.scope, self._encoded[single.item].arrays
            name = single.name or self._name(single.node)
            group = single.group or self._group_of(single, name)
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
                single.group = groups[holder]

    def _is_dict_of_arrays(self, number: int, size: int) -> bool:
        """Return whether a node is a dict of just so many arrays.

        An item has a file anyway, and the rows of a long list share theirs, so neither counts.
        """
        node, above = self._graph[number], self._graph.parent(number)
        if node.type != "dict" or len(node) != size or above is None:
            return False
        return self._graph.count(above) < bulk.MANY and node.path != self._title(node.table.item)

    def _title(self, item: str) -> str:
        return self._graph.titles.get(item, item)

    def _group_of(self, single: Single | Stack, name: str) -> Group:
        """Return the group whose file an array goes into.

        JAX has no modules and optimizers, so weights are told by their names and by what holds them.
        """
        item, scope = single.item, single.scope
        if scope.group is not None:
            return scope.group
        key: tuple[str, str | None] = self._title(item), None
        if isinstance(single, Single) and single.leaf.immutable and not scope.in_env:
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


def _live(rows: TableRows) -> Live | None:
    """Return each of an item's arrays, or None if one is a shard."""
    leaves, scopes = list[Leaf](), list[Scope]()
    for found, size, scope, shard in rows.data:
        if shard is not None:
            return None
        leaves += found if len(found) == size else map(leaf_of, rows.values[len(leaves) : len(leaves) + size])
        scopes += [scope] * size
    return Live(leaves, scopes)


def _stays_put(leaf: Leaf) -> bool:
    """Return False for a JAX array, which each step replaces, and for a map, whose file is looked at each time."""
    return not leaf.immutable and type(leaf.value) is not np.memmap


def _common_name(first: str, last: str) -> str:
    """Return the path of a stack's first row, with a star for each index in which that of its last row differs."""
    indexes = iter(_INDEX.findall(last))
    return _INDEX.sub(lambda index: index[0] if index[0] == next(indexes, None) else "*", first)


def _is_stackable(leaf: Leaf) -> bool:
    is_plain = leaf.kind in ("numpy", "tensor") and not leaf.grad and not leaf.order()
    return is_plain and 0 < leaf.nbytes <= _MAX_ROW_BYTES and type(leaf.value) is not np.memmap
