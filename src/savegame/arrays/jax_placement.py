"""Where a JAX array lies: as plain values for a manifest, and as a place to put a restored array.

An array's *home* is its sharding, and whether it is committed to that.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import jax_versions

Description = dict[str, Any]


class Home(NamedTuple):
    """Without a sharding, that is the default device. Compiled code is cached by both values."""

    sharding: Any = None
    committed: bool = False

    @property
    def spans_processes(self) -> bool:
        return self.sharding is not None and not self.sharding.is_fully_addressable

    def on_one(self, device: Any) -> Home:
        """Return the place of a shard on one of its devices."""
        single = sys.modules["jax"].sharding.SingleDeviceSharding
        return Home(single(device, memory_kind=self.sharding.memory_kind), True)

    def take(self, array: Any) -> Any:
        jax = sys.modules["jax"]
        if self.sharding is None:
            return jax.device_put(array)
        if self.committed or len(self.sharding.device_set) > 1:
            return jax.device_put(array, self.sharding)
        with jax.default_device(next(iter(self.sharding.device_set))):
            return jax.device_put(array)


def home_of(array: Any) -> Home:
    """Return where an array lies, even if it has been donated."""
    return Home(array.sharding, jax_versions.is_committed(array))


@lru_cache(maxsize=256)
def is_on_host(sharding: Any) -> bool:
    return bool(len(sharding.device_set) == 1 and next(iter(sharding.device_set)).platform == "cpu")


@lru_cache(maxsize=256)
def name_of(sharding: Any) -> str:
    first = min(sharding.device_set, key=lambda device: device.id)
    return f"{first.platform}:{first.id % 1000}"


@lru_cache(maxsize=256)
def describe(sharding: Any, committed: bool) -> Description | None:
    """Describe a sharding as plain data. Return None for an array that was put nowhere in particular."""
    jax = sys.modules["jax"]
    if not committed and len(sharding.device_set) == 1:
        return None
    is_named = isinstance(sharding, jax.sharding.NamedSharding)
    devices = list(sharding.mesh.devices.flat) if is_named else sorted(sharding.device_set, key=lambda one: one.id)
    spans = not sharding.is_fully_addressable
    among = _devices(devices[0].platform, spans=spans)
    numbers = {device: number for number, device in enumerate(among)}
    found = {
        "platform": devices[0].platform,
        "devices": None if spans and devices == among else [numbers[device] for device in devices],
        "of": len(among),
        "memory": getattr(sharding, "memory_kind", None),
    }
    if jax.process_count() > 1:
        found |= {"processes": jax.process_count(), "spans": spans}
    if is_named and all(isinstance(name, str) for name in sharding.mesh.axis_names):
        mesh = sharding.mesh
        axes = zip(mesh.axis_names, mesh.devices.shape, jax_versions.axis_kinds(mesh), strict=True)
        found["mesh"] = [list(axis) for axis in axes]
        found["spec"] = [list(entry) if isinstance(entry, tuple) else entry for entry in sharding.spec]
    return found


def _devices(platform: str, *, spans: bool) -> list[Any]:
    """Return the devices that a description counts in: those of all processes, or those of this one."""
    jax = sys.modules["jax"]
    return list(jax.devices(platform) if spans else jax.local_devices(backend=platform))


def described(place: Description | None) -> Home | None:
    """Return what `describe` was given, or None unless this process has just the devices that the other one had."""
    jax = sys.modules["jax"]
    if place is None:
        return Home()
    try:
        present = dict(enumerate(_devices(place["platform"], spans=place.get("spans", False))))
    except RuntimeError:  # there is no such platform here
        return None
    numbers = place["devices"] or list(present)
    if (len(present), jax.process_count()) != (place["of"], place.get("processes", 1)):
        return None
    if not present.keys() >= set(numbers):
        return None
    devices = [present[number] for number in numbers]
    memory = {"memory_kind": place["memory"]} if place["memory"] else {}
    if "mesh" not in place:
        single = jax.sharding.SingleDeviceSharding(devices[0], **memory)
        return Home(single, True) if len(devices) == 1 else None
    names, sizes, kinds = ([axis[field] for axis in place["mesh"]] for field in range(3))
    mesh = jax_versions.make_mesh(np.array(devices).reshape(sizes), tuple(names), kinds)
    spec = jax.sharding.PartitionSpec(*(tuple(entry) if isinstance(entry, list) else entry for entry in place["spec"]))
    return Home(jax.sharding.NamedSharding(mesh, spec, **memory), True)


def in_words(place: Description | None) -> str:
    if place is None:
        return "the default device"
    devices = place["devices"] or range(place["of"])
    if place.get("spans"):
        return f"{len(devices)} {place['platform']} devices of {place['processes']} processes"
    return f"{place['platform']}:{devices[0]}" if len(devices) == 1 else f"{len(devices)} {place['platform']} devices"
