"""New memory for saved arrays, and views of it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from savegame.arrays import Leaf, Rows, allocate, import_torch, jax_arrays, leaf_of
from savegame.arrays.leaf import reach
from savegame.errors import CorruptCheckpointError, SavegameError, raise_if_out_of_memory
from savegame.format.sharing import View
from savegame.format.specs import ArraySpec


def saved_device(spec: ArraySpec) -> str:
    """Return the device that a tensor was saved from if this machine has it, and else "cpu"."""
    if spec.device is None or spec.kind == "numpy":
        return "cpu"
    torch = import_torch()
    kind, _, index = spec.device.partition(":")
    backend = vars(torch).get(kind) if kind in ("cuda", "xpu", "mps") else None
    present = backend.device_count() if backend is not None and backend.is_available() else 0
    return spec.device if (index or "0").isdigit() and int(index or 0) < present else "cpu"


def new_leaf(spec: ArraySpec, device: Any) -> Leaf:
    """Allocate an array to read a saved one into."""
    try:
        if spec.kind == jax_arrays.KIND:
            return jax_arrays.blank(spec.dtype, spec.shape)
        if spec.rows:
            return Rows([None] * spec.shape[0], leaf_of(allocate(spec.kind, spec.dtype, spec.shape[1:], device=device)))
        return leaf_of(allocate(spec.kind, spec.dtype, spec.shape, order=spec.order, device=device))
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        size = f"{math.prod(spec.shape)} elements of {spec.dtype}"
        raise_if_out_of_memory(error, f"{spec.name}, with {size},")
        # A device may be busy or gone, which says nothing of the checkpoint.
        kind = CorruptCheckpointError if isinstance(error, ValueError) else SavegameError
        raise kind(f"{spec.name} declares {size}, which cannot be allocated: {error}") from error


def with_steps(dense: Any, spec: ArraySpec) -> Any:
    """Return a copy of an array, or of a row of a stack, that skips and reverses memory as the saved view did."""
    assert spec.steps
    leaf, strides = leaf_of(dense), [0] * len(spec.steps)
    covered = leaf.itemsize
    for dim in reversed(spec.order or range(len(strides))):
        stride = covered + leaf.itemsize if abs(spec.steps[dim]) == 2 else covered
        strides[dim], covered = stride if spec.steps[dim] > 0 else -stride, stride * leaf.shape[dim]
    low, high = reach(leaf.shape, strides, leaf.itemsize)
    block = allocate("numpy" if leaf.kind == "numpy" else "tensor", "uint8", (high - low,), device=leaf.device)
    view = leaf.on(leaf_of(block), -low, leaf.shape, strides)
    view[...] = dense
    return view


def views_of(base: Leaf, view: View, offsets: Iterable[int]) -> list[Any]:
    """Return arrays of the view's layout at these offsets in a contiguous array."""
    like, memory = leaf_of(allocate(view.kind, view.dtype, ())), base.whole_memory()
    zero, (low, high) = base.layout()[0] - memory.layout()[0], reach(view.shape, view.strides, like.itemsize)
    found = []
    for offset in offsets:
        if offset + low < 0 or offset + high > base.nbytes or 0 in view.shape:
            raise ValueError(f"the view {view.name!r:.80} does not lie within its array")
        found.append(like.on(memory, zero + offset, view.shape, view.strides))
        if view.read_only and view.kind == "numpy":
            found[-1].flags.writeable = False
    return found
