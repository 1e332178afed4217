"""The backend for JAX. Its arrays are values: they are read where they lie, and a restore makes new ones.

An array's *home* is its sharding, and whether it is committed to that (`jax_placement.py`).
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from savegame.arrays import jax_clones, jax_devices, jax_placement, jax_shards, jax_versions, memory
from savegame.arrays.jax_shards import Box, HeldBox
from savegame.arrays.leaf import Accelerator, GoneError, Leaf
from savegame.format import dtypes

KIND = "jax"
_ALIGNMENT = 64  # JAX takes such host memory over without a copy
_HUGE_FROM_BYTES = 4 << 20


def is_plain(value: Any) -> bool:
    return is_plain_class(type(value))


def is_plain_class(cls: type) -> bool:
    """Return whether this is a class of JAX arrays. Tracers count, so that they get an error of their own."""
    name = type.__dict__["__name__"].__get__(cls)  # a metaclass may answer anything
    return (name in ("ArrayImpl", "PRNGKeyArray") or name.endswith("Tracer")) and cls.__module__.startswith("jax")


def leaf_of(value: Any) -> Leaf:
    jax = sys.modules["jax"]
    _check_readable(jax, value)
    is_key = type(value).__name__ == "PRNGKeyArray"
    data = jax.random.key_data(value) if is_key else value
    leaf = _leaf_of_data(data)
    leaf.value = value
    traits = leaf.traits = dict[str, Any]()
    if is_key:
        traits["key"] = _key_implementation(value)
    elif value.weak_type:
        traits["weak"] = True
    if place := jax_placement.describe(value.sharding, jax_versions.is_committed(value)):
        traits["place"] = place
    return leaf


def _leaf_of_data(data: Any) -> JaxLeaf:
    if jax_shards.spans_processes(data):
        division = jax_shards.division_of(data.sharding, data.shape)
        if not division.held:
            raise TypeError("this JAX array lies only on devices of other processes. Give it a mesh that has them all")
        if division.is_split:
            return SplitLeaf(data)
        if data.is_fully_replicated:
            data = data.addressable_data(0)
    return HostLeaf(data) if jax_placement.is_on_host(data.sharding) else DeviceLeaf(data)


def is_replica(leaf: Leaf) -> bool:
    """Return True if other processes hold all of this array too."""
    return type(leaf) is not SplitLeaf and is_plain(leaf.value) and jax_shards.spans_processes(leaf.value)


def held_leaves(leaf: Leaf) -> list[tuple[HeldBox, Leaf]]:
    """Return the boxes that this process holds of an array that spans processes, each with its elements."""
    if isinstance(leaf, SplitLeaf):
        return leaf.boxes
    held = jax_shards.division_of(leaf.value.sharding, leaf.value.shape).held[0]
    return [(held._replace(box=jax_shards.box_at(None, leaf.shape)), leaf)]


def _check_readable(jax: Any, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError("it is a tracer, which has no value. Save between calls of jitted code, not inside jit or scan")
    if value.is_deleted():
        raise GoneError(
            "this JAX array was donated or deleted, so `state` holds an old value. Assign each new value to the place "
            'that is saved, as in `loop["params"] = update(loop["params"])`, or use savegame.resumable()'
        )


def _key_implementation(key: Any) -> str:
    name = jax_versions.key_implementation(key)
    if name is None:
        raise TypeError("a key of a custom generator cannot be stored; keep jax.random.key_data(key) in its place")
    return name


class JaxLeaf(Leaf):
    """`data` has the elements. For a typed key it differs from `value`."""

    __slots__ = ("data", "traits")
    immutable = True
    data: Any

    def _describe(self, dtype: str, shape: Sequence[int]) -> None:
        self.kind, self.grad, self.dtype, self.shape = KIND, False, dtype, tuple(shape)
        self.itemsize = dtypes.item_bytes(dtype)
        self.nbytes = math.prod(shape) * self.itemsize

    def identity(self) -> Any:
        return id(self.value)

    def order(self) -> None:
        return None

    def is_read_only(self) -> bool:
        return True

    def has_other_viewers(self) -> bool:
        return False

    def _turned(self, axis: int) -> Any:
        leaf = copy.copy(self)
        leaf.shape = _to_front(self.shape, axis)
        return leaf


def _to_front(values: Sequence[int], axis: int) -> tuple[int, ...]:
    return values[axis], *values[:axis], *values[axis + 1 :]


def _dtype_name(data: Any) -> str:
    name = dtypes.numpy_name(data.dtype)
    if not dtypes.is_known(name):
        raise TypeError(f"JAX arrays of dtype {data.dtype} cannot be stored")
    return name


class HostLeaf(JaxLeaf):
    """An array on one CPU device. It is read by address, because JAX cannot donate what NumPy holds a view of."""

    __slots__ = ("_first", "_kept", "_strides")
    _first: int
    _kept: np.ndarray | None  # its elements, where the array does not own them in this form

    def __init__(self, data: Any) -> None:
        self.data, self.device = data, "cpu"
        self._describe(_dtype_name(data), data.shape)
        view = np.asarray(data)  # which waits until it is computed
        self._lie_in(view)
        if self._first == data.unsafe_buffer_pointer():
            self._kept = None

    def _lie_in(self, view: np.ndarray) -> None:
        self._kept = view
        self._first, self._strides = view.ctypes.data, view.strides
        self.address = self._first if view.flags.c_contiguous else 0

    def layout(self) -> tuple[int, tuple[int, ...]]:
        return self._first, self._strides

    def moved(self, axis: int) -> Leaf:
        leaf: HostLeaf = self._turned(axis)
        leaf._strides, leaf.address = _to_front(self._strides, axis), 0 if axis else self.address
        return leaf

    def held(self) -> Leaf:
        leaf = copy.copy(self)
        if self._kept is None:
            try:
                leaf._kept = np.asarray(self.data)
            except RuntimeError:  # it was donated, and its memory is another array's
                return blank(self.dtype, (0,))
        return leaf


class DeviceLeaf(JaxLeaf):
    """An array on an accelerator, or on several devices. `axis` is the axis of `data` that comes first here."""

    __slots__ = ("axis",)

    def __init__(self, data: Any) -> None:
        self.data, self.axis, self.address = data, 0, 0
        self.device = jax_placement.name_of(data.sharding)
        self._describe(_dtype_name(data), data.shape)

    def layout(self) -> tuple[int, tuple[int, ...]]:
        """Return 0 for an address, and the shape of a shard for the strides, since fingerprints depend on that."""
        return 0, self.data.sharding.shard_shape(self.data.shape)

    def moved(self, axis: int) -> Leaf:
        leaf: DeviceLeaf = self._turned(axis)
        leaf.axis = axis
        return leaf

    def held(self) -> Leaf:
        return self

    def release(self) -> None:
        self.value = self.data = None

    def accelerator(self) -> Accelerator:
        return jax_devices.DEVICES

    def transfer(self, start: int, data: np.ndarray, *, store: bool) -> None:
        jax_clones.read(self, start, data)


class SplitLeaf(JaxLeaf):
    """An array of which this process holds only `boxes`.

    `shape` is the whole array's. Its bytes are those of the boxes, one after another, so `nbytes` is less than that of
    the whole. They do for a hash or a search for NaN. Only `held_leaves` of it are ever written.
    """

    __slots__ = ("boxes",)

    def __init__(self, data: Any) -> None:
        self.data, self.address = data, 0
        self.device = jax_placement.name_of(data.sharding)
        self._describe(_dtype_name(data), data.shape)
        self.boxes: list[tuple[HeldBox, Leaf]] = []
        for held, shard in jax_shards.held_shards(data):
            leaf = _leaf_of_data(shard)
            leaf.value, leaf.traits = shard, {}
            self.boxes.append((held, leaf))
        self.nbytes = sum(leaf.nbytes for _, leaf in self.boxes)

    def layout(self) -> tuple[int, tuple[int, ...]]:
        return 0, self.boxes[0][1].shape

    def release(self) -> None:
        self.value, self.data, self.boxes = None, None, []

    def transfer(self, start: int, data: np.ndarray, *, store: bool) -> None:
        first = 0
        for _, leaf in self.boxes:
            low, high = max(start, first), min(start + data.size, first + leaf.nbytes)
            if low < high:
                leaf.read(low - first, data[low - start : high - start])
            first += leaf.nbytes


def blank(dtype: str, shape: Sequence[int]) -> Leaf:
    """Return host memory to read a saved array into. Its `value` is the raw elements."""
    leaf = HostLeaf.__new__(HostLeaf)
    leaf._describe(dtype, shape)
    if leaf.nbytes >= _HUGE_FROM_BYTES:
        raw = memory.aligned(leaf.nbytes, huge_pages=True)
    else:
        raw = np.zeros(leaf.nbytes + _ALIGNMENT, np.uint8)
        raw = raw[-raw.ctypes.data % _ALIGNMENT :][: leaf.nbytes]
    leaf.value = leaf.data = raw.view(f"V{leaf.itemsize}").reshape(leaf.shape)
    leaf.device, leaf.traits = "cpu", {}
    leaf._lie_in(leaf.value)
    return leaf


def is_representable(dtype: str) -> bool:
    """Return whether JAX, which must be imported, has this dtype now.

    It has those of 64 bits only with `jax_enable_x64`.
    """
    try:
        return bool(sys.modules["jax"].dtypes.canonicalize_dtype(dtypes.numpy_dtype(dtype)).name == dtype)
    except TypeError:
        return False


def build(raw: np.ndarray, dtype: str, traits: dict[str, Any], home: jax_placement.Home) -> Any:
    """Build the array with these elements, which `blank` made the room for."""
    if home.spans_processes:
        return build_spanning({jax_shards.box_at(None, raw.shape): raw}, raw.shape, dtype, traits, home)
    jax, host = sys.modules["jax"], raw.view(dtypes.numpy_dtype(dtype))
    with jax_clones.plain_settings():
        if "key" in traits:
            return home.take(jax.random.wrap_key_data(host, impl=traits["key"]))
        if not traits.get("weak"):
            return home.take(host)
        return home.take(jax_versions.weakly_typed(jax.device_put(host)))


def boxes_at(home: jax_placement.Home, shape: tuple[int, ...], traits: dict[str, Any]) -> dict[Box, list[Any]]:
    """Return the boxes of a saved array that this process is to hold, each with its devices."""
    outer = shape[:-1] if "key" in traits else shape  # a key's own words are never divided
    inner = jax_shards.box_at(None, shape[len(outer) :])
    return {held.box + inner: held.devices for held in jax_shards.division_of(home.sharding, outer).held}


def build_spanning(
    pieces: Mapping[Box, np.ndarray],
    shape: tuple[int, ...],
    dtype: str,
    traits: dict[str, Any],
    home: jax_placement.Home,
) -> Any:
    """Return an array that spans processes, from pieces that cover `boxes_at`.

    `jax.device_put` would compare the whole array among the processes, which is a collective operation.
    """
    shards: list[Any] = []
    for box, devices in boxes_at(home, shape, traits).items():
        raw = pieces[box] if box in pieces else _cut_from(pieces, box, dtype)
        shards += (build(raw, dtype, traits, home.on_one(device)) for device in devices)
    outer = shape[:-1] if "key" in traits else shape
    array = sys.modules["jax"].make_array_from_single_device_arrays(outer, home.sharding, shards)
    return jax_versions.weakly_joined(array) if traits.get("weak") else array


def _cut_from(pieces: Mapping[Box, np.ndarray], box: Box, dtype: str) -> np.ndarray:
    raw: np.ndarray = blank(dtype, jax_shards.shape_of(box)).value
    for other, piece in pieces.items():
        if (common := jax_shards.overlap(box, other)) is not None:
            raw[jax_shards.within(common, box)] = piece[jax_shards.within(common, other)]
    return raw
