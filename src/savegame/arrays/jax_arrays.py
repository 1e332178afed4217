"""The backend for JAX. Its arrays are values: they are read where they lie, and a restore makes new ones."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from savegame.arrays import jax_clones, jax_devices, jax_placement, jax_versions, memory
from savegame.arrays.leaf import Accelerator, GoneError, Leaf
from savegame.format import dtypes

KIND = "jax"
_ALIGNMENT = 64  # JAX takes such host memory over without a copy
_HUGE_FROM_BYTES = 4 << 20


def is_plain(value: Any) -> bool:
    return is_plain_class(type(value))


def is_plain_class(cls: type) -> bool:
    """Tracers count, so that they get an error of their own."""
    name = type.__dict__["__name__"].__get__(cls)  # a metaclass may answer anything
    return (name in ("ArrayImpl", "PRNGKeyArray") or name.endswith("Tracer")) and cls.__module__.startswith("jax")


def leaf_of(value: Any) -> Leaf:
    jax = sys.modules["jax"]
    _check_readable(jax, value)
    is_key = type(value).__name__ == "PRNGKeyArray"
    data = jax.random.key_data(value) if is_key else value
    leaf: JaxLeaf = HostLeaf(data) if jax_placement.is_on_host(data.sharding) else DeviceLeaf(data)
    leaf.value = value
    traits = leaf.traits = dict[str, Any]()
    if is_key:
        traits["key"] = _key_implementation(value)
    elif value.weak_type:
        traits["weak"] = True
    if place := jax_placement.describe(value.sharding, jax_versions.is_committed(value)):
        traits["place"] = place
    return leaf


def _check_readable(jax: Any, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError("it is a tracer, which has no value. Save between calls of jitted code, not inside jit or scan")
    if value.is_deleted():
        raise GoneError(
            "this JAX array was donated or deleted, so `state` holds an old value. Assign each new value to the place "
            'that is saved, as in `loop["params"] = update(loop["params"])`, or use savegame.resumable()'
        )
    if not value.is_fully_addressable:
        raise TypeError(
            "this JAX array lies partly on devices of other processes. Gather it with "
            "jax.experimental.multihost_utils.process_allgather(), and save the result in one process"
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
        """It has no address. Its fingerprints depend on its shards, so those stand in for the strides."""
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


def blank(dtype: str, shape: Sequence[int]) -> Leaf:
    """Host memory to read a saved array into. Its `value` is the raw elements."""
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
    """Whether JAX, which must be imported, has this dtype now. It has those of 64 bits only with `jax_enable_x64`."""
    try:
        return bool(sys.modules["jax"].dtypes.canonicalize_dtype(dtypes.numpy_dtype(dtype)).name == dtype)
    except TypeError:
        return False


def build(raw: np.ndarray, dtype: str, traits: dict[str, Any], home: jax_placement.Home) -> Any:
    """The array with these elements, which `blank` made the room for."""
    jax, host = sys.modules["jax"], raw.view(dtypes.numpy_dtype(dtype))
    with jax_clones.plain_settings():
        if "key" in traits:
            return home.take(jax.random.wrap_key_data(host, impl=traits["key"]))
        if not traits.get("weak"):
            return home.take(host)
        return home.take(jax_versions.weakly_typed(jax.device_put(host)))
