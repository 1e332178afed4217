"""DTensors. torch says which box of the whole tensor a rank holds; nothing here talks to another rank."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import Leaf, import_torch, is_array, jax_shards, leaf_of
from savegame.errors import StateMismatchError
from savegame.format.manifest import Item
from savegame.store.shards import Region

_boxes: dict[Any, tuple[tuple[int, ...], tuple[int, ...]]] = {}


def is_sharded(value: Any) -> bool:
    """Return True for a DTensor, and for a JAX array that is split among processes. The rest is about the first."""
    name = type(value).__name__
    if name == "DTensor":
        return type(value).__module__.startswith("torch.")
    return name in ("ArrayImpl", "PRNGKeyArray") and is_array(value) and jax_shards.is_split(value)


@dataclass(frozen=True)
class ShardPlacement:
    """Where this rank's shard lies in the whole tensor."""

    whole: tuple[int, ...]
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    writes: bool  # it is not empty, and this rank is the first of those that hold it
    unique: bool  # no other rank holds it


def local_of(tensor: Any) -> Any:
    """Return the memory that this rank holds of a tensor."""
    if not is_sharded(tensor):
        return tensor
    with import_torch().no_grad():
        local = tensor.to_local()
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def shard_of(tensor: Any) -> tuple[Leaf, ShardPlacement]:
    """Return this rank's shard, and where it lies. Raises TypeError if it cannot be stored."""
    mesh, placements, whole = tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape)
    if any(placement.is_partial() for placement in placements):
        raise TypeError("a DTensor with a Partial placement awaits a reduction; redistribute() it first")
    local = local_of(tensor)
    if not is_array(local):
        raise TypeError(f"a DTensor whose shards are of type {type(local).__name__} cannot be stored")
    leaf = leaf_of(local)
    leaf.kind = "parameter" if isinstance(tensor, sys.modules["torch"].nn.Parameter) else "tensor"
    leaf.grad = tensor.requires_grad
    place = mesh.get_coordinate()
    if place is None:
        return leaf, ShardPlacement(whole, (0,) * len(whole), leaf.shape, writes=False, unique=True)
    key = whole, tuple(mesh.shape), tuple(place), placements
    if key not in _boxes:
        from torch.distributed._tensor._utils import compute_local_shape_and_global_offset

        shape, offset = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
        _boxes[key] = tuple(shape), tuple(offset)
    shape, offset = _boxes[key]
    if leaf.shape != shape and (leaf.nbytes or math.prod(shape)):
        raise TypeError(f"this rank holds a shard of {leaf.shape}, where the DTensor's placements say {shape}")
    copies = [(at, size) for at, size, one in zip(place, mesh.shape, placements, strict=True) if one.is_replicate()]
    writes = leaf.nbytes > 0 and not any(at for at, _ in copies)
    holders = math.prod(size for _, size in copies) * import_torch().distributed.get_world_size() // mesh.size()
    return leaf, ShardPlacement(whole, offset, leaf.shape, writes, unique=holders == 1 or not leaf.nbytes)


class Reads:
    """The live DTensors of one restore. Each rank reads only the saved shards that overlap its own."""

    def __init__(self) -> None:
        self.targets: list[tuple[str, int, Region]] = []  # item, array index, and where it goes
        self._actions: dict[tuple[str, str, int], Callable[[], Any]] = {}
        self._first: dict[Any, tuple[str, int, str]] = {}  # by live memory: the item, array and path that fill it

    def plan(
        self, name: str, item: Item, index: int, live: Any, path: str, *, copy: bool, late: bool
    ) -> Callable[[], Any] | str:
        """Return the action that gives the restored DTensor, or why the saved array does not fit.

        With `copy` that is a new DTensor like `live`. With `late`, the action is the first to write to `live`.
        """
        if (name, path, index) in self._actions:
            return self._actions[name, path, index]
        spec, (leaf, placement) = item.arrays[index], shard_of(live)
        if spec.shape != placement.whole:
            return f"saved {spec.shape}, live {placement.whole}"
        if spec.kind == "numpy" or spec.dtype != leaf.dtype:
            return f"saved {spec.kind} of {spec.dtype}, live DTensor of {leaf.dtype}"
        root = index
        while (same := item.arrays[root].same) is not None:
            root = same
        first = (name, root, path) if copy else self._first.setdefault(leaf.identity(), (name, root, path))
        value = import_torch().empty_like(live) if copy or late or first[:2] != (name, root) else live
        if leaf.nbytes and (value is not live or first[2] == path):
            self.targets.append((name, root, Region(local_of(value), placement.offset)))

        def action() -> Any:
            if copy or value is live or not leaf.nbytes:
                return value if copy else live
            saved = leaf_of(local_of(value)).tobytes()
            if late:
                leaf.write(0, saved)
            elif not np.array_equal(saved, leaf.tobytes()):
                raise StateMismatchError(f"{path} shares memory with {first[2]}, but was saved with other values.")
            return live

        return self._actions.setdefault((name, path, index), action)
