"""Live objects to trees. The trees still point at the live arrays; the store copies those."""

from __future__ import annotations

import logging
import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import Leaf, is_array, leaf_of, wait_for_devices
from savegame.format import dtypes, generators, records
from savegame.format.encode import Encoder, unsupported
from savegame.format.manifest import RESERVED_ITEMS, ArraySpec
from savegame.format.nodes import Node, matches
from savegame.policy import quantities
from savegame.snapshot.sources import Array, Encoded, RingHint
from savegame.state import envs, items, kinds, sharded, tensordicts, torch_kinds
from savegame.state.kinds import Kind
from savegame.store import blobs


class OwnPlace(NamedTuple):
    """Something that each rank has for itself: a generator, an env, or what is marked `per_rank`."""

    path: str
    trained: bool  # a module or an optimizer


class Capture:
    """One pass over some items, and what it learns of them as a whole."""

    def __init__(self, *, among_ranks: bool = False) -> None:
        """`among_ranks` takes this rank's shard for a DTensor, and fills in `own`, `generators` and `shards`."""
        self.among_ranks = among_ranks
        self.own: dict[str, list[OwnPlace]] = {}  # by item, as are the next two
        self.generators: dict[str, list[tuple[str, Any]]] = {}
        self.shards: dict[str, dict[int, sharded.Placement]] = {}  # and by array index
        self.saved: list[ArraySpec] = []  # in a restore into DTensors: what optimizers may have to make room for
        self.classes: set[type] = set()
        self.parameters = torch_kinds.ParameterNames()
        self.written: dict[str, int] = {}  # by each Ring's path
        self.optimizers: list[tuple[Any, dict[str, Any]]] = []

    def items(self, state: Mapping[str, Any], *, paths: Mapping[str, str] | None = None) -> dict[str, Encoded]:
        """`paths` replaces an item's name as the start of its arrays' names."""
        wait_for_devices()  # the walk may copy values
        encoded = {}
        for name, value in state.items():
            path = (paths or {}).get(name, name)
            encoder = _LiveEncoder(path, self)
            encoded[name] = Encoded(encoder.encode(value, path), encoder.arrays, encoder.inexact)
            self.classes |= encoder.classes
        for optimizer, info in self.optimizers:
            info["parameters"] = torch_kinds.OptimizerKind(self.parameters).describe(optimizer)
        return encoded

    def check_separate(self) -> None:
        for name in self.shards.keys() & self.own.keys():
            raise unsupported(
                name,
                f"holds sharded tensors, which belong to all ranks, and {self.own[name][0].path}, which each rank "
                "has for itself. Make them separate items, and leave the sharded one without per_rank().",
            )

    def kind_of(self, value: Any) -> Kind | None:
        if entry := items.registered(type(value)):
            return kinds.RegisteredKind(entry)
        if torch := sys.modules.get("torch"):
            if isinstance(value, torch.nn.Module):
                return torch_kinds.ModuleKind()
            if isinstance(value, torch.optim.Optimizer) and "param_groups" in vars(value):
                return torch_kinds.OptimizerKind(self.parameters, self.saved)
            if tensordicts.is_plain(value):
                return tensordicts.TensorDictKind()
        return envs.kind_of(value) or (Kind() if kinds.has_state_dict(value) else None)

    def check_in_place(self, value: Any, path: str) -> None:
        """Refuse an item that a restore could only replace, since the script would not see the new one."""
        value = items.unwrap(value)
        if is_array(value):
            if not leaf_of(value).writable():
                raise unsupported(path, "this array is read-only or broadcast, so it cannot be restored. Copy it.")
        elif isinstance(value, tuple):
            for index, inner in enumerate(value):
                self.check_in_place(inner, f"{path}.{index}")
        elif not (
            isinstance(value, dict | list | deque | set | bytearray | items.Attrs)
            or sharded.is_sharded(value)
            or self.kind_of(value)
            or generators.kind_of(value)
            or records.record_kind(type(value)) in ("object", "namespace")
        ):
            raise unsupported(
                path,
                f"a bare {type(value).__name__} cannot be restored in place. Keep it in a dict or a dataclass, or "
                'name it with savegame.attrs(obj, "name") or savegame.attrs(globals(), "name").',
            )


def check_items(state: Any) -> None:
    """Refuse a `state` that a Checkpointer could not restore."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) and name for name in state):
        raise TypeError('state must be a dict from names to items, such as {"policy": policy}')
    for name, value in state.items():
        if name in RESERVED_ITEMS:
            raise ValueError(f"the item name {name!r} is reserved")
        Capture().check_in_place(value, name)


class _LiveEncoder(Encoder):
    def __init__(self, name: str, capture: Capture) -> None:
        super().__init__(name)
        self.inexact: list[str] = []
        self._name = name
        self._capture = capture
        self._open = False  # whether plain Python objects are saved by their attributes
        self._ancestors: list[int] = []

    def _inside(self, obj: Any, opens_objects: bool, encode: Callable[..., Node], *arguments: Any) -> Node:
        outer, self._open = self._open, opens_objects
        self._ancestors.append(id(obj))
        try:
            return encode(*arguments)
        finally:
            self._open = outer
            self._ancestors.pop()

    def special(self, value: Any, path: str) -> Node:
        if isinstance(value, np.generic):
            return NotImplemented
        if torch_kinds.is_lazy(value) or (self._open and id(value) in self._ancestors):
            return {"t": "keep"}
        if sharded.is_sharded(value):
            return self._shard(value, path)
        if self._capture.among_ranks and not self.plain_only:
            self._note_own(value, path)
        kind = None if isinstance(value, items.Wrapper | items.Attrs) else self._capture.kind_of(value)
        if kind is None and not isinstance(value, items.Wrapper | items.Attrs):
            return NotImplemented
        if self.plain_only and not (kind is not None and kind.builds):
            raise unsupported(path, "must be restored in place")
        if kind is not None:
            return self._object(value, kind, path)
        if isinstance(value, items.Attrs):
            state = self._inside(value.target, True, self.encode, value.read(path), path)
            return {"t": "object", "kind": "attrs", "class": records.class_name(type(value.target)), "v": state}
        first = len(self.arrays)
        node = self.encode(value.item, path)
        if isinstance(value, items.Inexact):
            self.inexact.append(f"{path}: declared inexact")
        elif isinstance(value, items.Ring):
            self._promise(value, self.arrays[first:], path)
        return node

    def _shard(self, value: Any, path: str) -> Node:
        if self.plain_only:
            raise unsupported(path, "a DTensor must be restored in place")
        leaf, placement = sharded.shard_of(value, path)
        if not self._capture.among_ranks and placement.shape != placement.whole:
            raise unsupported(
                path,
                "this rank holds only a shard of this DTensor. Save it with a Checkpointer that every rank makes, "
                "or gather it with full_tensor().",
            )
        node = self.array(leaf, path)
        if self._capture.among_ranks:
            self._capture.shards.setdefault(self._name, {})[node["i"]] = placement
        return node

    def _note_own(self, value: Any, path: str) -> None:
        capture = self._capture
        if generators.kind_of(value):
            capture.generators.setdefault(self._name, []).append((path, value))
        elif not isinstance(value, items.PerRank) and envs.kind_of(value) is None:
            return
        places = capture.own.setdefault(self._name, [])
        if not (places and not places[-1].trained and f"{path}.".startswith(f"{places[-1].path}.")):
            kind = capture.kind_of(items.unwrap(value))
            places.append(OwnPlace(path, isinstance(kind, torch_kinds.ModuleKind | torch_kinds.OptimizerKind)))

    def unknown(self, value: Any, path: str) -> Node:
        if self._open and not self.plain_only and (items.is_configuration(value) or isinstance(value, logging.Logger)):
            return {"t": "keep"}
        if self._open and records.is_pure_python(value.__class__):
            return self.record(value, "object", path)
        return super().unknown(value, path)

    def record(self, value: Any, kind: str, path: str) -> Node:
        return self._inside(value, self._open, super().record, value, kind, path)

    def _object(self, value: Any, kind: Kind, path: str) -> Node:
        captured = kind.capture(value, path)
        self.inexact += captured.inexact
        if isinstance(kind, torch_kinds.ModuleKind):
            self._capture.parameters.modules.append((path, value))
        elif isinstance(kind, torch_kinds.OptimizerKind) and captured.info is not None:
            self._capture.optimizers.append((value, captured.info))
        encode = partial(self.grouped, captured.group, self.encode) if captured.group else self.encode
        state = self._inside(value, kind.opens_objects, encode, captured.state, path)
        node = {"t": "object", "kind": kind.name, "class": records.class_name(type(value)), "v": state}
        return node if captured.info is None else {**node, "info": captured.info}

    def _promise(self, ring: items.Ring, arrays: list[Array], path: str) -> None:
        hint = RingHint(quantities.count(ring.written(), f"{path}: written()", least=0), ring.margin, ring.axis)
        self._capture.written[path] = hint.written
        for pattern in (None,) if ring.arrays is None else ring.arrays:
            named = [array for array in arrays if pattern is None or matches(array.name[len(path) + 1 :], pattern)]
            # A buffer may allocate its arrays at the first write.
            if not named and (hint.written or any(array.leaf.shape for array in arrays)):
                have = ", ".join(array.name[len(path) + 1 :] for array in arrays[:20]) or "none"
                raise unsupported(
                    path, f"the Ring names {pattern or 'its arrays'!r}, but the item's arrays are: {have}"
                )
            for array in named:
                array.ring = hint if ring.axis < len(array.leaf.shape) else None


def health_roles(encoded: Mapping[str, Encoded]) -> dict[str, str]:
    """The tensors that health is judged by, each with the kind of object that holds it."""
    return {array.name: array.group.health for item in encoded.values() for array in item.arrays if array.group.health}


def nonfinite(encoded: Mapping[str, Encoded]) -> set[str]:
    """Those of them that hold NaN or infinity now."""
    arrays = (array for item in encoded.values() for array in item.arrays if array.group.health)
    return {array.name for array in arrays if not _finite(array.leaf)}


def _finite(leaf: Leaf) -> bool:
    return all(dtypes.all_finite(leaf.dtype, chunk) for chunk in blobs.chunks_of(leaf, 0, leaf.nbytes))
