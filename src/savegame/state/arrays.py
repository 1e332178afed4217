"""Decides which memory each saved array is read into."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import Leaf, Rows, allocate, import_torch, is_array, leaf_of
from savegame.errors import CorruptCheckpointError, StateMismatchError
from savegame.format.manifest import ArraySpec, Item


def fits(live: Any, spec: ArraySpec) -> bool:
    """Whether the live value is an array of the saved sort, dtype and shape."""
    if not is_array(live) or spec.rows:
        return False
    leaf = leaf_of(live)
    return (leaf.kind == "numpy", leaf.dtype, leaf.shape) == (spec.kind == "numpy", spec.dtype, spec.shape)


def saved_device(spec: ArraySpec) -> str:
    """The device that a tensor was saved from, if this machine has it."""
    if spec.device is None or spec.kind == "numpy":
        return "cpu"
    torch = import_torch()
    kind, _, index = spec.device.partition(":")
    backend = vars(torch).get(kind) if kind in ("cuda", "xpu", "mps") else None
    present = backend.device_count() if backend is not None and backend.is_available() else 0
    return spec.device if (index or "0").isdigit() and int(index or 0) < present else "cpu"


class NewArrays:
    """New memory for one item's arrays. Tied arrays get the same."""

    def __init__(self, item: Item) -> None:
        self._item = item
        self.targets: dict[int, Leaf] = {}
        self._values: dict[int, Any] = {}

    def root(self, index: int) -> int:
        same = self._item.arrays[index].same
        return index if same is None else self.root(same)

    def request(self, index: int, device: Any = None) -> None:
        index = self.root(index)
        if index in self.targets:
            return
        spec = self._item.arrays[index]
        device = device or saved_device(spec)
        try:
            if spec.rows:
                like = leaf_of(allocate(spec.kind, spec.dtype, spec.shape[1:], device=device))
                self.targets[index] = Rows([None] * spec.shape[0], like)
            else:
                value = allocate(spec.kind, spec.dtype, spec.shape, order=spec.order, device=device)
                self.targets[index] = leaf_of(value)
        except (MemoryError, RuntimeError, ValueError) as error:
            size = f"{math.prod(spec.shape)} elements of {spec.dtype}"
            raise CorruptCheckpointError(f"{spec.name} declares {size}, which cannot be allocated: {error}") from error

    def value(self, index: int) -> Any:
        """The array, once it has been read."""
        index = self.root(index)
        if index not in self._values:
            spec, value = self._item.arrays[index], self.targets[index].value
            if spec.kind == "parameter":
                value = import_torch().nn.Parameter(value, requires_grad=bool(spec.grad))
            elif spec.grad:
                value.requires_grad_()
            self._values[index] = value
        return self._values[index]


@dataclass(eq=False)
class Claim:
    """A wish to read a saved array into a live one."""

    item: str
    index: int
    leaf: Leaf
    path: str
    fixed: bool  # the live array cannot be replaced by another
    late: bool  # it must not be written before everything is verified
    direct: bool = False  # granted: the reader fills the live array
    clashes_with: Claim | None = None
    tied_to: Claim | None = None


def settle(claims: list[Claim], new: Mapping[str, NewArrays]) -> dict[str, dict[int, Leaf]]:
    """Grant the claims that do not get in each other's way, and return all targets by item.

    Live arrays may share memory in ways that the saved ones did not: a frame stack starts as `[obs] * 4`. Of those,
    one is filled directly; `resolve` compares the others once their saved contents are known.
    """
    claims.sort(key=lambda claim: (not claim.fixed, -claim.leaf.nbytes))
    neighbours = _overlapping(claims)
    granted: dict[str, dict[int, Leaf]] = {name: {} for name in new}
    first_of: dict[tuple[str, int], Claim] = {}
    for claim in claims:
        arrays = new[claim.item]
        first = first_of.setdefault((claim.item, arrays.root(claim.index)), claim)
        if first is not claim:
            claim.tied_to = first
            continue
        claim.clashes_with = next(
            (other for other in neighbours.get(claim, ()) if other.direct and _share(claim, other)), None
        )
        # An array that is also wanted in new memory is read there, and copied over.
        if claim.clashes_with or claim.late or not claim.leaf.writable() or arrays.root(claim.index) in arrays.targets:
            arrays.request(claim.index, claim.leaf.device)
        else:
            claim.direct = True
            granted[claim.item][arrays.root(claim.index)] = claim.leaf
    return {name: {**new[name].targets, **granted[name]} for name in new}


def _overlapping(claims: list[Claim]) -> dict[Claim, list[Claim]]:
    """For each claim, those whose address ranges are chained to its own."""
    spans = []
    for claim in claims:
        leaf = claim.leaf
        if leaf.address:
            spans.append((leaf.device, leaf.address, leaf.address + leaf.nbytes, claim))
        elif leaf.nbytes:
            address, strides = leaf.layout()
            reach = [stride * (size - 1) for stride, size in zip(strides, leaf.shape, strict=True)]
            low, high = sum(min(0, one) for one in reach), sum(max(0, one) for one in reach)
            spans.append((leaf.device, address + low, address + high + leaf.itemsize, claim))
    clusters: dict[Claim, list[Claim]] = {}
    cluster: list[Claim] = []
    end = ("", 0)
    for device, low, high, claim in sorted(spans, key=lambda span: span[:2]):
        if (device, low) >= end:
            cluster = []
        cluster.append(claim)
        clusters[claim], end = cluster, max(end, (device, high))
    return clusters


def _share(first: Claim, second: Claim) -> bool:
    return first.leaf.nbytes > 0 and np.shares_memory(first.leaf.elements(), second.leaf.elements())


def resolve(claim: Claim, arrays: NewArrays) -> Any:
    """The value that belongs where the claim was made, once everything has been read."""
    live, other = claim.leaf, claim.clashes_with
    if claim.direct:
        return live.value
    if claim.tied_to is not None:
        value = resolve(claim.tied_to, arrays)
        if value is claim.tied_to.leaf.value and live.identity() == claim.tied_to.leaf.identity():
            return live.value
        if not claim.fixed:
            return value  # they were one array when they were saved
    else:
        value = arrays.value(claim.index)
    saved = leaf_of(value).tobytes()
    if other is None and live.writable():
        live.write(0, saved)
        return live.value
    twins = other is not None and other.item == claim.item and other.leaf.identity() == live.identity()
    if (claim.fixed or not twins) and np.array_equal(saved, live.tobytes()):
        return live.value
    if not claim.fixed:
        return value
    reason = f"shares memory with {other.path}, but was saved with other values" if other else "is read-only"
    raise StateMismatchError(f"{claim.path} {reason}.")
