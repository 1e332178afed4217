"""Decides which memory each saved array is read into: a live array, a view of another saved array, or new memory.

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`). A *want* is a
saved array that the restore needs (`wants.py`). An *offer* is a live array that a saved one could be read into
(`wants.py`). The *home* of a want is the memory in which it ends up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from savegame.arrays import Leaf, allocate, import_torch, jax_arrays, leaf_of
from savegame.arrays.leaf import reach
from savegame.errors import StateMismatchError
from savegame.format.graph import Address
from savegame.format.manifest import Gap, Item
from savegame.format.specs import ArraySpec
from savegame.saved import memory
from savegame.state.objects import mapped, overlaps
from savegame.state.restoring import inputs, jax_boxes
from savegame.state.restoring.wants import (
    Offer,
    Want,
    clash,
    dense_strides,
    lies_alike,
    overlapping,
    priority,
    what_was_read,
)
from savegame.state.start.inputs import SavedMaps
from savegame.state.start.jax_values import Arrivals

_UNMAPPED = "mapped the file %s, which is gone or is not the one that this run wrote. It maps a temporary file now"
_UNTIED = "shared its memory with another array, and now has its own. Tie them before resume()"


Member = tuple[Want, int, Sequence[int]]  # with its offset in the group and its strides, in bytes


class Placement:
    def __init__(self, items: Mapping[str, Item], device: Any = None, *, loads: bool = False) -> None:
        """Begin with nothing placed.

        `device` is that of all new tensors. Without it they go where their twins are, or where they were.
        """
        self._items, self._device, self._loads = items, device, loads
        self.is_on_host = str(device or "cpu") == "cpu"
        self.may_write_files = False  # the checkpoint is this run's own, so the files that it maps are too
        self.maps: SavedMaps | None = None
        self.wants: dict[Address, Want] = {}
        self.arrivals = Arrivals(loads)
        self.boxes = jax_boxes.BoxReads()
        self.problems: list[tuple[str, str]] = []
        self.gaps: list[Gap] = []
        self._displaced: set[Want] = set()
        self._copies: list[tuple[Want, Offer]] = []  # further live arrays that have to hold the same values

    def want(self, address: Address) -> Want:
        """Return the want for an array. Tied arrays are one."""
        item, index, row = address = self._untied(address)
        if address in self.wants:
            return self.wants[address]
        column = None if row is None else self.want(Address(item, index))
        if index >= 0:
            found = Want(item, index, self._items[item].arrays[index], column, row or 0)
        else:
            view = self._items[item].views[~index]
            if view.base < 0 or not 0 <= (row or 0) < len(view.offsets):
                raise ValueError(f"the view {view.name!r:.80} has no such row, or lies in another view")
            base = self.want(Address(item if view.base_item is None else view.base_item, view.base, view.base_row))
            found = Want(item, index, view.spec(), column, row or 0, view, base)
        self.wants[address] = found
        return found

    def _untied(self, address: Address) -> Address:
        item, index, row = address
        while index >= 0 and (same := self._items[item].arrays[index].same) is not None:
            index = same
        return Address(item, index, row)

    def _groups(self) -> list[list[Member]]:
        """Return the wanted arrays that shared memory, by their leaders. A view without a twin needs no place there."""
        groups: dict[Any, list[Member]] = {}
        places: dict[Want, tuple[list[Member], int]] = {}
        for name in dict.fromkeys(want.item for want in self.wants.values()):
            for link in self._items[name].links:
                if (want := self._wanted(name, link.array, link.row)) is not None:
                    key = name if link.leader_item is None else link.leader_item, link.leader, link.leader_row
                    if key not in groups and (leader := self._wanted(*key)) is not None:
                        groups[key] = [(leader, 0, link.leader_strides)]
                        places[leader] = groups[key], 0
                    groups.setdefault(key, []).append((want, link.offset, link.strides))
                    places[want] = groups[key], link.offset
        for want in [want for want in self.wants.values() if want.view and want.base]:
            assert want.view and want.base
            if want.base not in places:
                is_memory = want.base.spec.name.endswith(".$memory")  # it has bytes that belong to no array
                groups[want.base] = [] if is_memory else [(want.base, 0, dense_strides(want.base))]
                places[want.base] = groups[want.base], 0
            if want.column is not None and want.offers:
                members, offset = places[want.base]
                members.append((want, offset + want.view.offsets[want.row], want.view.strides))
        return [members for members in groups.values() if members]

    def _wanted(self, item: str, index: int, row: int | None) -> Want | None:
        if item not in self._items or index < 0:
            return None
        return self.want(Address(item, index, row)) if self._untied(Address(item, index)) in self.wants else None

    def settle(self, were_apart: Callable[[Want], bool], are_equal: Callable[[Want, Want], bool]) -> None:
        """Decide where each array goes. `were_apart` tells whether the checkpoint would say if it had shared memory."""
        inputs.withdraw_offers(self.wants.values(), self.maps)
        groups = self._groups()
        for want in self.wants.values():
            want.offers = [offer for offer in want.offers if lies_alike(offer, want)]
            if want.offers:
                want.offers.sort(key=lambda offer: (not offer.fixed, offer.rank))
                want.taken = want.offers[0]
                want.doubted = not want.taken.leaf.writable()
        for number, members in enumerate(groups):
            self._agree(members, number)
        self._separate(were_apart, are_equal)
        for members in groups:
            self._regroup(members)
            self._lay_out([member for member in members if member[0].group is not None])
        for want in self.wants.values():
            self._place(want)
        self.gaps += inputs.spare(self.wants.values(), self.maps)

    def _device_of(self, want: Want) -> Any:
        if want.base is not None and not want.offers:
            return self._device_of(want.base)
        if want.spec.kind in ("numpy", jax_arrays.KIND):
            return "cpu"
        return self._device or (
            want.offers[0].leaf.device if want.offers else want.device or memory.saved_device(want.spec)
        )

    def _agree(self, members: list[Member], number: int) -> None:
        """Keep the twins that lie as the saved arrays did. The others give way to views, if they can."""
        twins = sorted((one for one in members if one[0].taken), key=lambda one: priority(one[0]))
        shifts = [shift for member in twins if not member[0].doubted and (shift := _shift(member)) is not None]
        for member in members:
            want = member[0]
            want.group = number
            if want.taken is not None and (not shifts or _shift(member) != shifts[0]):
                if want.taken.fixed:
                    want.group = None
                    if shifts and _shift(member) is not None:
                        self.gaps.append(Gap(want.taken.path, _UNTIED))
                else:
                    want.taken, want.doubted = None, False

    def _separate(self, were_apart: Callable[[Want], bool], are_equal: Callable[[Want, Want], bool]) -> None:
        """Separate the live arrays that share memory in ways that the saved ones did not.

        A frame stack, for example, starts as `[obs] * 4`.
        """
        for chain in overlapping([want for want in self.wants.values() if want.taken and want.taken.leaf.nbytes]):
            if chain[0].group is not None and all(want.group == chain[0].group for want in chain):
                continue
            granted: list[Want] = []
            for want in sorted(chain, key=priority):
                rival = next((one for one in granted if clash(want, one)), None)
                if rival is not None:
                    self._give_way(want, rival, were_apart(want), are_equal)
                elif not want.doubted:
                    granted.append(want)

    def _give_way(self, want: Want, rival: Want, were_apart: bool, are_equal: Callable[[Want, Want], bool]) -> None:
        assert want.taken and rival.taken
        is_same = want.taken.leaf.identity() == rival.taken.leaf.identity()
        if want.taken.fixed and is_same and not are_equal(want, rival):
            self.problems.append(
                (want.taken.path, f"shares memory with {rival.taken.path}, but was saved with other values")
            )
        elif want.taken.fixed or not (were_apart or (is_same and want.item == rival.item)):
            want.doubted, want.group = True, None
        else:
            want.taken, want.doubted = None, False
            self._displaced.add(want)

    def _regroup(self, members: list[Member]) -> None:
        """Keep a member whose twin is another array's from becoming a view of that same memory."""
        if not any(want in self._displaced for want, _, _ in members):
            return
        stays = any(want.taken and want.taken.fixed and want.group is not None for want, _, _ in members)
        for want, _, _ in members:
            if stays and want in self._displaced:
                want.group = None
            elif not stays and want.group is not None:
                want.taken, want.doubted = None, False

    def _lay_out(self, members: list[Member]) -> None:
        """Give the members without a twin their views: of the twins' memory if that is large enough, else of new."""
        members = [one for one in members if self._device_of(one[0]) == self._device_of(members[0][0])]
        if len(members) < 2 or all(want.taken for want, _, _ in members):
            return
        stored = [want for want, _, _ in members if want.view is None]
        if len(stored) < 2 and not any(want.taken for want, _, _ in members if want.view is not None):
            return  # the views are made of the array that they lie in, wherever that goes
        extents = [_extent(member) for member in members]
        low, high = min(one[0] for one in extents), max(one[1] for one in extents)
        twin = next((member for member in members if member[0].taken and not member[0].doubted), None)
        block, zero = None, 0
        if twin is not None:
            assert twin[0].taken
            block = twin[0].taken.leaf.whole_memory()
            zero = twin[0].taken.leaf.layout()[0] - twin[1] - block.layout()[0]
        if block is None or zero + low < 0 or zero + high > block.nbytes:
            if fixed := next((want.taken for want, _, _ in members if want.taken and want.taken.fixed), None):
                self.gaps.append(Gap(fixed.path, "was a view of an array that its live memory is too small for"))
                return
            for want, _, _ in members:
                want.taken, want.doubted = None, False
            kind = "numpy" if all(want.spec.kind == "numpy" for want, _, _ in members) else "tensor"
            size = high - low + low % 16  # torch.load refuses a storage that is no whole number of elements
            spec = ArraySpec(members[0][0].spec.name, kind, "uint8", (size + -size % 16,))
            block, zero = memory.new_leaf(spec, self._device_of(members[0][0])), -low + low % 16
        self._make_views(members, block, zero)

    def _make_views(self, members: list[Member], block: Leaf, zero: int) -> None:
        made: dict[Any, Want] = {}
        for want, offset, strides in sorted(members, key=lambda member: member[0].taken is None):
            spec = want.spec
            key = offset, tuple(strides), want.shape, spec.kind, spec.dtype, spec.grad
            first = made.setdefault(key, want) if want.view is None else want  # a view has no bytes to lend
            if want.taken is None and first is not want:
                want.value, want.home = first, first.home or (first.taken.leaf if first.taken else None)
            elif want.taken is None:
                like = leaf_of(allocate(spec.kind, spec.dtype, ()))
                want.home = leaf_of(like.on(block, zero + offset, want.shape, strides))

    def _place(self, want: Want) -> None:
        taken = want.taken
        if taken is not None:
            want.home = taken.leaf
            identity = taken.leaf.identity()
            others = [one for one in want.offers if one.fixed and one.leaf.identity() != identity]
            self._copies += ((want, one) for one in others)
            self.gaps += (Gap(one.path, _UNTIED) for one in others if one.leaf.nbytes)
        if want.column is not None or want.view is not None or isinstance(want.value, Want):
            return
        if want.arrival is not None and (boxes := self.arrivals.boxes(want.arrival)) is not None:
            self.boxes.add(want.item, want.arrival, boxes)
            want.read_into, want.is_read = jax_boxes.nothing(want.spec), True
            return
        if want.home is None and want.spec.mapped and not self._loads:
            spec = want.spec
            array, is_own = mapped.remap(spec.mapped or {}, spec.dtype, spec.shape, may_write=self.may_write_files)
            if not is_own:
                self.gaps.append(Gap(spec.name, _UNMAPPED % (spec.mapped or {})["file"]))
            want.home = leaf_of(array)
        is_guarded = want.doubted or any(offer.late for offer in want.offers)
        want.read_into = (
            memory.new_leaf(want.spec, self._device_of(want)) if want.home is None or is_guarded else want.home
        )

    def targets(self) -> dict[str, dict[int, Leaf]]:
        found: dict[str, dict[int, Leaf]] = {}
        for want in self.wants.values():
            if want.read_into is not None and not want.is_read:
                found.setdefault(want.item, {})[want.index] = want.read_into
        return found

    def finish(self) -> None:
        """Fill the live arrays that were not read into, and set each `value`, once everything is read."""
        wants = [want for want in self.wants.values() if not isinstance(want.value, Want)]
        for want in () if self._loads else wants:
            _give_steps(want)
        self._complete([want for want in wants if want.view is None])
        for want in wants:
            if want.view is not None and want.column is None:
                views = memory.views_of(self._base_of(want), want.view, want.view.offsets)
                want.value = views if want.spec.kind == "numpy" else [self._finished(want, view) for view in views]
        self._complete([want for want in wants if want.view is not None and want.column is not None])
        for want in self.wants.values():
            if isinstance(want.value, Want):
                want.value = want.value.value
        for want in self.wants.values():
            if want.column is not None:
                want.column.value[want.row] = want.value
        for want, offer in self._copies:
            offer.leaf.write(0, leaf_of(want.value).tobytes())

    def _complete(self, wants: list[Want]) -> None:
        read = {want: what_was_read(want) for want in wants}
        for want in wants:
            if want.home is not None and not want.doubted and not _are_one(want.home, read[want]):
                want.home.write(0, read[want].tobytes())
        for want in wants:
            if want.doubted and want.taken and not _have_same_values(read[want], want.taken.leaf):
                if want.taken.fixed:
                    raise StateMismatchError(f"{want.taken.path} cannot be written, and was saved with other values.")
                want.taken = want.home = None
            if want.taken or (want.view and not want.home):
                want.value = (want.taken.leaf if want.taken else read[want]).value
            else:
                want.value = self._finished(want, (want.home or read[want]).value)

    def _base_of(self, want: Want) -> Leaf:
        """Return the restored array that a view lies in, or a copy of it if the live one is laid out otherwise."""
        assert want.base
        base = want.base.value if isinstance(want.base.value, Want) else want.base
        leaf = leaf_of(base.value)
        if _shift_of(leaf, 0, dense_strides(base)) is None:
            self.gaps.append(Gap(want.spec.name, _UNTIED))
            dense = leaf_of(allocate(leaf.kind, leaf.dtype, leaf.shape, device=leaf.device))
            dense.write(0, leaf.tobytes())
            return dense
        return leaf

    def _finished(self, want: Want, value: Any) -> Any:
        spec = want.spec
        if spec.kind == jax_arrays.KIND:
            return self.arrivals.value(want.arrival or self.arrivals.expect(spec, None), value)
        if spec.kind == "parameter":
            return import_torch().nn.Parameter(value, requires_grad=bool(spec.grad))
        return value.requires_grad_() if spec.grad and not spec.rows else value


def _give_steps(want: Want) -> None:
    """Lay new memory that has been read into out as the saved view was."""
    if not want.spec.steps or want.read_into is None or want.home is not None:
        return
    if want.spec.rows:
        want.read_into.value[:] = [memory.with_steps(row, want.spec) for row in want.read_into.value]
    else:
        want.read_into = leaf_of(memory.with_steps(want.read_into.value, want.spec))


def _are_one(leaf: Leaf, other: Leaf) -> bool:
    return leaf is other or (leaf.device, leaf.layout()) == (other.device, other.layout())


def _have_same_values(leaf: Leaf, other: Leaf) -> bool:
    """Return whether two arrays have the same values.

    Overlapping windows are compared by the memory that they lie in, which may be far less than their elements.
    """
    if _are_one(leaf, other):
        return True
    low, high = leaf.extent()
    if high - low < leaf.nbytes and leaf.layout()[1] == other.layout()[1]:
        blocks = (overlaps.memory_between([one.value], one, one.extent()[0], high - low) for one in (leaf, other))
        leaf, other = (block or whole for block, whole in zip(blocks, (leaf, other), strict=True))
    return np.array_equal(leaf.tobytes(), other.tobytes())


def _shift(member: Member) -> tuple[str, int] | None:
    """Return where the group begins if this member's twin is where it belongs, or None if it has other strides."""
    want, offset, strides = member
    assert want.taken
    return _shift_of(want.taken.leaf, offset, strides)


def _shift_of(leaf: Leaf, offset: int, strides: Sequence[int]) -> tuple[str, int] | None:
    address, live = leaf.layout()
    same = all(size == 1 or one == other for size, one, other in zip(leaf.shape, strides, live, strict=True))
    return (leaf.device, address - offset) if same else None


def _extent(member: Member) -> tuple[int, int]:
    want, offset, strides = member
    low, high = reach(want.shape, strides, want.spec.nbytes // math.prod(want.spec.shape))
    return offset + low, offset + high
