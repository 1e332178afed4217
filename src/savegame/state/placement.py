"""Decides which memory each saved array is read into: a live array, a view of another saved array, or new memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from savegame.arrays import Leaf, Rows, allocate, import_torch, is_array, is_immutable, jax_arrays, leaf_of
from savegame.arrays.leaf import reach
from savegame.errors import CorruptCheckpointError, StateMismatchError
from savegame.format.manifest import Gap
from savegame.format.specs import ArraySpec
from savegame.state import overlaps
from savegame.state.jax_values import Arrival, Arrivals

_UNTIED = "shared its memory with another array, and now has its own. Tie them before resume()"


@dataclass(eq=False)
class Offer:
    """A live array that a saved one could be read into."""

    leaf: Leaf
    path: str
    fixed: bool = False  # it cannot be replaced by another
    rank: int = 0  # of the others, the lowest is taken
    late: bool = False  # it must not be written before everything is verified


@dataclass(eq=False)
class Want:
    """A saved array, or one row of a column, that the restore needs."""

    item: str
    index: int
    spec: ArraySpec
    column: Want | None = None  # and then `row` is its place there
    row: int = 0
    offers: list[Offer] = field(default_factory=list)
    device: Any = None
    taken: Offer | None = None
    home: Leaf | None = None  # where it ends up
    read_into: Leaf | None = None  # None for a row, and for a view that has its bytes from the array it lies in
    doubted: bool = False  # `taken` is not to be written. It stays if it proves to have the saved values.
    group: Any = None  # the same for arrays that shared memory
    value: Any = None
    arrival: Arrival | None = None  # of a JAX array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape[1:] if self.column else self.spec.shape

    @property
    def is_direct(self) -> bool:
        return self.taken is not None and self.read_into is self.taken.leaf


Member = tuple[Want, int, Sequence[int]]  # with its offset in the group and its strides, in bytes


def fits(live: Any, spec: ArraySpec, shape: tuple[int, ...]) -> bool:
    """Whether the live value is an array of the saved sort and dtype, and of this shape."""
    if not is_array(live) or is_immutable(live):
        return False
    leaf = leaf_of(live)
    return (leaf.kind == "numpy", leaf.dtype, leaf.shape) == (spec.kind == "numpy", spec.dtype, shape)


def saved_device(spec: ArraySpec) -> str:
    """The device that a tensor was saved from, if this machine has it."""
    if spec.device is None or spec.kind == "numpy":
        return "cpu"
    torch = import_torch()
    kind, _, index = spec.device.partition(":")
    backend = vars(torch).get(kind) if kind in ("cuda", "xpu", "mps") else None
    present = backend.device_count() if backend is not None and backend.is_available() else 0
    return spec.device if (index or "0").isdigit() and int(index or 0) < present else "cpu"


def new_leaf(spec: ArraySpec, device: Any) -> Leaf:
    try:
        if spec.kind == jax_arrays.KIND:
            return jax_arrays.blank(spec.dtype, spec.shape)
        if spec.rows:
            return Rows([None] * spec.shape[0], leaf_of(allocate(spec.kind, spec.dtype, spec.shape[1:], device=device)))
        return leaf_of(allocate(spec.kind, spec.dtype, spec.shape, order=spec.order, device=device))
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        size = f"{math.prod(spec.shape)} elements of {spec.dtype}"
        raise CorruptCheckpointError(f"{spec.name} declares {size}, which cannot be allocated: {error}") from error


class Placement:
    def __init__(self, device: Any = None, *, loads: bool = False) -> None:
        """`device` is that of all new tensors. Without it they go where their twins are, or where they were."""
        self._device = device
        self.is_on_host = str(device or "cpu") == "cpu"
        self.wants: dict[tuple[str, int, int | None], Want] = {}
        self.arrivals = Arrivals(loads)
        self.problems: list[tuple[str, str]] = []
        self.gaps: list[Gap] = []
        self._displaced: set[Want] = set()
        self._copies: list[tuple[Want, Offer]] = []  # further live arrays that have to hold the same values

    def want(self, item: str, specs: Sequence[ArraySpec], index: int, row: int | None = None) -> Want:
        """Tied arrays are one."""
        while (same := specs[index].same) is not None:
            index = same
        if (item, index, row) not in self.wants:
            column = None if row is None else self.want(item, specs, index)
            self.wants[item, index, row] = Want(item, index, specs[index], column, row or 0)
        return self.wants[item, index, row]

    def settle(
        self, groups: list[list[Member]], were_apart: Callable[[Want], bool], are_equal: Callable[[Want, Want], bool]
    ) -> None:
        """`were_apart` tells whether the checkpoint would have listed the array in `groups` if it had shared memory."""
        for want in self.wants.values():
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

    def _device_of(self, want: Want) -> Any:
        if want.spec.kind in ("numpy", jax_arrays.KIND):
            return "cpu"
        return self._device or (want.offers[0].leaf.device if want.offers else want.device or saved_device(want.spec))

    def _agree(self, members: list[Member], number: int) -> None:
        """Keep the twins that lie as the saved arrays did. The others give way to views, if they can."""
        twins = sorted((one for one in members if one[0].taken), key=lambda one: _priority(one[0]))
        shifts = [shift for member in twins if not member[0].doubted and (shift := _shift(member)) is not None]
        for member in members:
            want = member[0]
            want.group = number
            if want.taken is not None and (not shifts or _shift(member) != shifts[0]):
                if want.taken.fixed:
                    want.group = None
                    self.gaps += [Gap(want.taken.path, _UNTIED)] * bool(shifts and _shift(member) is not None)
                else:
                    want.taken, want.doubted = None, False

    def _separate(self, were_apart: Callable[[Want], bool], are_equal: Callable[[Want, Want], bool]) -> None:
        """Live arrays may share memory in ways that the saved ones did not: a frame stack starts as `[obs] * 4`."""
        for chain in _chains([want for want in self.wants.values() if want.taken and want.taken.leaf.nbytes]):
            if chain[0].group is not None and all(want.group == chain[0].group for want in chain):
                continue
            granted: list[Want] = []
            for want in sorted(chain, key=_priority):
                rival = next((one for one in granted if _clash(want, one)), None)
                if rival is None:
                    granted += [want] * (not want.doubted)
                else:
                    self._give_way(want, rival, were_apart(want), are_equal)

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
        """A member whose twin is another array's must not become a view of that same memory."""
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
        extents = [_extent(member) for member in members]
        low, high = min(one[0] for one in extents), max(one[1] for one in extents)
        twin = next((member for member in members if member[0].taken and not member[0].doubted), None)
        memory, zero = None, 0
        if twin is not None:
            assert twin[0].taken
            memory = twin[0].taken.leaf.whole_memory()
            zero = twin[0].taken.leaf.layout()[0] - twin[1] - memory.layout()[0]
        if memory is None or zero + low < 0 or zero + high > memory.nbytes:
            if fixed := next((want.taken for want, _, _ in members if want.taken and want.taken.fixed), None):
                self.gaps.append(Gap(fixed.path, "was a view of an array that its live memory is too small for"))
                return
            for want, _, _ in members:
                want.taken, want.doubted = None, False
            kind = "numpy" if all(want.spec.kind == "numpy" for want, _, _ in members) else "tensor"
            size = high - low + low % 16  # torch.load refuses a storage that is no whole number of elements
            spec = ArraySpec(members[0][0].spec.name, kind, "uint8", (size + -size % 16,))
            memory, zero = new_leaf(spec, self._device_of(members[0][0])), -low + low % 16
        self._make_views(members, memory, zero)

    def _make_views(self, members: list[Member], memory: Leaf, zero: int) -> None:
        made: dict[Any, Want] = {}
        for want, offset, strides in sorted(members, key=lambda member: member[0].taken is None):
            spec = want.spec
            first = made.setdefault((offset, tuple(strides), want.shape, spec.kind, spec.dtype, spec.grad), want)
            if want.taken is None and first is not want:
                want.value, want.home = first, first.home or (first.taken.leaf if first.taken else None)
            elif want.taken is None:
                like = leaf_of(allocate(spec.kind, spec.dtype, ()))
                want.home = leaf_of(like.on(memory, zero + offset, want.shape, strides))

    def _place(self, want: Want) -> None:
        taken = want.taken
        if taken is not None:
            want.home = taken.leaf
            memory = taken.leaf.identity()
            others = [one for one in want.offers if one.fixed and one.leaf.identity() != memory]
            self._copies += ((want, one) for one in others)
            self.gaps += (Gap(one.path, _UNTIED) for one in others if one.leaf.nbytes)
        if want.column is not None or isinstance(want.value, Want):
            return
        is_guarded = want.doubted or any(offer.late for offer in want.offers)
        want.read_into = new_leaf(want.spec, self._device_of(want)) if want.home is None or is_guarded else want.home

    def targets(self) -> dict[str, dict[int, Leaf]]:
        found: dict[str, dict[int, Leaf]] = {}
        for want in self.wants.values():
            if want.read_into is not None:
                found.setdefault(want.item, {})[want.index] = want.read_into
        return found

    def finish(self) -> None:
        """Once everything is read: fill the live arrays that were not read into, and set each `value`."""
        wants = [want for want in self.wants.values() if not isinstance(want.value, Want)]
        read = {want: _what_was_read(want) for want in wants}
        for want in wants:
            if want.home is not None and want.home is not read[want] and not want.doubted:
                want.home.write(0, read[want].tobytes())
        for want in wants:
            if want.doubted and want.taken and not np.array_equal(read[want].tobytes(), want.taken.leaf.tobytes()):
                if want.taken.fixed:
                    raise StateMismatchError(f"{want.taken.path} cannot be written, and was saved with other values.")
                want.taken = want.home = None
            want.value = want.taken.leaf.value if want.taken else self._finished(want, (want.home or read[want]).value)
        for want in self.wants.values():
            if isinstance(want.value, Want):
                want.value = want.value.value
        for want in self.wants.values():
            if want.column is not None:
                want.column.value[want.row] = want.value
        for want, offer in self._copies:
            offer.leaf.write(0, leaf_of(want.value).tobytes())

    def _finished(self, want: Want, value: Any) -> Any:
        spec = want.spec
        if spec.kind == jax_arrays.KIND:
            return self.arrivals.value(want.arrival or self.arrivals.expect(spec, None), value)
        if spec.kind == "parameter":
            return import_torch().nn.Parameter(value, requires_grad=bool(spec.grad))
        return value.requires_grad_() if spec.grad and not spec.rows else value


def _what_was_read(want: Want) -> Leaf:
    source = want.column or want
    assert source.read_into is not None
    return leaf_of(source.read_into.value[want.row]) if want.column else source.read_into


def _priority(want: Want) -> tuple[bool, int, int]:
    assert want.taken
    return not want.taken.fixed, want.taken.rank, -want.taken.leaf.nbytes


def _shift(member: Member) -> tuple[str, int] | None:
    """Where the group begins if this member's twin is where it belongs. None if the twin has other strides."""
    want, offset, strides = member
    assert want.taken
    leaf = want.taken.leaf
    address, live = leaf.layout()
    same = all(size == 1 or one == other for size, one, other in zip(leaf.shape, strides, live, strict=True))
    return (leaf.device, address - offset) if same else None


def _extent(member: Member) -> tuple[int, int]:
    want, offset, strides = member
    low, high = reach(want.shape, strides, want.spec.nbytes // math.prod(want.spec.shape))
    return offset + low, offset + high


def _chains(wants: list[Want]) -> Iterator[list[Want]]:
    by_device: dict[str, list[tuple[Want, tuple[int, int]]]] = {}
    for want in wants:
        assert want.taken
        by_device.setdefault(want.taken.leaf.device, []).append((want, want.taken.leaf.extent()))
    for found in by_device.values():
        extents = np.array([extent for _, extent in found])
        yield from ([found[index][0] for index in chain] for chain in overlaps.chains(extents[:, 0], extents[:, 1]))


def _clash(want: Want, other: Want) -> bool:
    assert want.taken and other.taken
    if want.group is not None and want.group == other.group:
        return False
    return bool(np.shares_memory(want.taken.leaf.elements(), other.taken.leaf.elements()))
