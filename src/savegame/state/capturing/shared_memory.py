"""Stores once the memory that several of a walk's arrays lie in.

A *chain* is some arrays whose addresses overlap, directly or through others. `placed.py` explains singles and stacks.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from savegame.arrays import bulk
from savegame.arrays.leaf import reach
from savegame.format.graph import Table
from savegame.format.sharing import Link, View
from savegame.snapshot.sources import Encoded
from savegame.state.capturing.placed import Single, Stack, layout_of
from savegame.state.capturing.walked import Walked
from savegame.state.kinds.base import Scope
from savegame.state.objects import overlaps


class _Member(NamedTuple):
    """An array whose addresses overlap those of another."""

    holder: Single | Stack
    position: int | None  # in a stack
    address: int  # of its first element
    low: int
    high: int

    @property
    def node(self) -> int:
        return self.holder.node if isinstance(self.holder, Single) else int(self.holder.nodes[self.position])

    @property
    def is_pinned(self) -> bool:
        return isinstance(self.holder, Single) and self.holder.is_pinned

    def row(self) -> int | None:
        """Return its row in the stack as that is stored."""
        if self.position is None or isinstance(self.holder, Single):
            return None
        return self.position - bisect.bisect_left(self.holder.views, self.position)


class SharedMemory:
    """Tells singles and stacks which of them are views or the same as another, and then lists that in the items.

    Rank 0 writes a shared item for all, so that is never linked to one of `own`.
    """

    def __init__(self, walked: Walked, singles: list[Single], stacks: list[Stack], own: Collection[str]) -> None:
        self.joined_items: set[str] = set()  # those that share memory with another
        self._walked, self._own, self._singles, self._stacks = walked, own, singles, stacks
        self._views: list[tuple[_Member, _Member]] = []  # each with the array that it lies in
        self._linked: list[list[_Member]] = []
        self._ranged = [one for one in singles if one.leaf.nbytes and not (one.leaf.immutable or one.shard)]
        self.ranges = overlaps.Ranges([single.leaf for single in self._ranged])
        self._addresses = [stack.leaf.addresses(stack.values, bulk.ids_in(stack.values)) for stack in stacks]
        for stack, addresses in zip(stacks, self._addresses, strict=True):
            self.ranges.add(stack.leaf, addresses)

    def share(self) -> None:
        """Settle each chain. Memory that only views lie in is added to the singles."""
        starts = list(accumulate(map(len, self._addresses), initial=len(self._ranged)))

        def member(index: int, low: int, high: int) -> _Member:
            if index < len(self._ranged):
                return _Member(self._ranged[index], None, self._ranged[index].leaf.layout()[0], low, high)
            which = bisect.bisect_right(starts, index) - 1
            position = index - starts[which]
            return _Member(self._stacks[which], position, int(self._addresses[which][position]), low, high)

        for chain in self.ranges.chains():
            self._share([member(*found) for found in chain])

    def _share(self, chain: list[_Member]) -> None:
        """Store the memory of a chain once, as far as its pinned arrays allow."""
        bases = self._containers(chain)
        if len(items := {one.holder.item for one in chain}) > 1:
            self.joined_items |= items
        loose = [one for one in chain if not one.is_pinned and not (one in bases and bases[one].is_pinned)]
        stored = sum(one.holder.leaf.nbytes for one in loose if one not in bases)
        if loose and stored > max(one.high for one in loose) - min(one.low for one in loose):
            if (block := self._block(loose)) is not None:
                bases.update(dict.fromkeys(loose, block))
                chain = [*chain, block]
        firsts: dict[Any, Single] = {}
        linked = []
        for one in sorted(chain, key=lambda one: (one in bases, one.node)):
            holder = one.holder
            if isinstance(holder, Single):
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
        name = f"{self._walked.graph.path(first.node)}.$memory"
        single = Single(-1, first.holder.item, leaf, Scope(opaque=True), name=name)
        block = _Member(single, None, overlaps.address_of(low), low, high)
        if not all(_can_view(one, block) for one in members):
            return None
        self._singles.append(single)
        return block

    def list_views(self, encoded: Mapping[str, Encoded], tables: Mapping[str, Table]) -> None:
        indexes: dict[Any, int] = {}
        layouts: dict[Any, Any] = {}
        for one, base in sorted(self._views, key=lambda pair: pair[0].node):
            holder, node = one.holder, one.node
            views, table, leaf = encoded[holder.item].views, tables[holder.item], holder.leaf
            if holder not in layouts:
                layouts[holder] = *layout_of(leaf), leaf.grad, leaf.is_read_only()
            index = indexes.setdefault((holder.item, base, layouts[holder]), len(views))
            if index == len(views):
                views.append(_view(self._walked.graph.path(node), one, base))
            views[index].offsets.append(one.address - base.address)
            table.data[node - table.start] = ~index

    def list_links(self, encoded: Mapping[str, Encoded]) -> None:
        for members in self._linked:
            leader, *others = sorted(members, key=lambda one: (one.holder.item in self._own, one.node))
            for one in others:
                encoded[one.holder.item].links.append(_link(one, leader))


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
