"""What is known of an item's JAX arrays from the start of the loop, and where a restore puts each.

An array's *home* is its sharding, and whether it is committed to that (`arrays/jax_placement.py`).
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import is_immutable, jax_arrays, jax_placement
from savegame.arrays.jax_placement import Description, Home
from savegame.arrays.jax_shards import Box
from savegame.format import dtypes, narrow
from savegame.format.specs import ArraySpec
from savegame.snapshot.sources import Array


class FirstArray(NamedTuple):
    dtype: str
    place: Description | None
    is_weight: bool
    value: weakref.ref[Any]


class FirstArrays:
    """One item's JAX arrays at the start. A later save marks in their traits how they compare with these."""

    def __init__(self, arrays: list[Array]) -> None:
        self._by_name = {
            one.name: FirstArray(
                _type_of(one.leaf.dtype, one.leaf.traits),
                one.leaf.traits.get("place"),
                bool(one.group.health),
                weakref.ref(one.leaf.value),
            )
            for one in arrays
            if one.leaf.immutable
        }
        self._weights = [name for name, first in self._by_name.items() if first.is_weight]

    def mark(self, arrays: list[Array]) -> None:
        for array in arrays if self._by_name else ():
            if array.leaf.immutable and (first := self._by_name.get(array.name)) is not None:
                traits = array.leaf.traits
                kept = {"dtype": first.dtype == _type_of(array.leaf.dtype, traits)}
                kept["place"] = first.place == traits.get("place")
                traits["as_at_start"] = " ".join(name for name, is_kept in kept.items() if is_kept)
                if first.is_weight:
                    traits["weights"] = len(self._weights)

    def are_all(self, arrays: list[Array]) -> bool:
        """Return whether these are the very arrays of the start, and there are some."""
        found = [(self._by_name.get(one.name), one.leaf.value) for one in arrays if one.leaf.immutable]
        return bool(found) and all(first is not None and first.value() is value for first, value in found)

    def differences(self, specs: list[ArraySpec]) -> Iterator[tuple[str, str]]:
        """Yield a path and a problem for each array that the script, and not training, now makes otherwise."""
        for spec in specs:
            first = self._by_name.get(spec.name)
            if first is None and "weights" in (spec.traits or {}) and self._by_name:
                yield spec.name, "saved, but not live"
            elif first and _kept(spec, "dtype") and first.dtype != (saved := _type_of(spec.dtype, spec.traits or {})):
                yield spec.name, f"saved {saved}, live {first.dtype}"

    def unsaved(self, specs: list[ArraySpec]) -> list[str]:
        """Return the weights that the script has added. Others are absent because training dropped or donated them."""
        counts = {spec.traits["weights"] for spec in specs if spec.traits and "weights" in spec.traits}
        names = {spec.name for spec in specs}
        return [name for name in self._weights if name not in names] if counts - {len(self._weights)} else []


def _type_of(dtype: str, traits: dict[str, Any]) -> str:
    return f"a key of {traits['key']}" if "key" in traits else dtype


def _kept(spec: ArraySpec, what: str) -> bool:
    return what in (spec.traits or {}).get("as_at_start", "")


@dataclass
class Arrival:
    """A saved JAX array that a restore needs."""

    spec: ArraySpec
    saved: Home | None  # None if its devices are not here
    live: Any = None  # the array that it takes the place of
    pieces: dict[Box, np.ndarray] | None = None  # the saved shards that were read, in place of the whole array


class Arrivals:
    """Placement comes from the live array. Only where training has moved an array does it come from the checkpoint,
    and only if the script places all the others as it did before.
    """

    def __init__(self, loads: bool) -> None:
        self.changes: set[tuple[str, str]] = set()  # the devices of the save and of the restore, where they differ
        self._loads = loads
        self._script_has_changed = False

    def expect(self, spec: ArraySpec, live: Any) -> Arrival:
        if self._loads:
            return Arrival(spec, Home())
        place = (spec.traits or {}).get("place")
        arrival = Arrival(spec, jax_placement.described(place))
        if is_immutable(live) and live.ndim == len(spec.shape) - ("key" in (spec.traits or {})):
            arrival.live, now = live, jax_placement.describe(*jax_placement.home_of(live))
            if now != place and (_kept(spec, "place") or arrival.saved is None):
                self._script_has_changed = True
                self.changes.add((jax_placement.in_words(place), jax_placement.in_words(now)))
        return arrival

    def home(self, arrival: Arrival) -> Home:
        """Return where an array goes. It is only settled once all have been expected."""
        live = arrival.live
        was_moved = live is None or not _kept(arrival.spec, "place")
        if arrival.saved is not None and not self._script_has_changed and was_moved:
            return arrival.saved
        return Home() if live is None else jax_placement.home_of(live)

    def boxes(self, arrival: Arrival) -> list[Box] | None:
        """Return the boxes that this process needs of an array in shards, or None if it needs the whole."""
        spec, home = arrival.spec, self.home(arrival)
        if spec.shards is None or not home.spans_processes:
            return None
        return list(jax_arrays.boxes_at(home, spec.shape, spec.traits or {}))

    def value(self, arrival: Arrival, raw: np.ndarray) -> Any:
        live = arrival.live
        if problem_with(arrival.spec):  # only `load` gets this far
            return narrow.as_numpy(raw, arrival.spec.dtype)
        try:
            return self._build(arrival, raw)
        except RuntimeError as error:
            if live is None or live.is_deleted() or "RESOURCE_EXHAUSTED" not in str(error):
                raise
        live.delete()  # a buffer that fills most of its device cannot be there twice
        return self._build(arrival, raw)

    def _build(self, arrival: Arrival, raw: np.ndarray) -> Any:
        spec, home = arrival.spec, self.home(arrival)
        if arrival.pieces is None:
            return jax_arrays.build(raw, spec.dtype, spec.traits or {}, home)
        return jax_arrays.build_spanning(arrival.pieces, spec.shape, spec.dtype, spec.traits or {}, home)


def problem_with(spec: ArraySpec) -> str | None:
    """Return why this process cannot have the saved array as one of JAX, or None if it can."""
    if "jax" not in sys.modules:
        return "saved a JAX array, but the script has not imported jax"
    if not jax_arrays.is_representable(spec.dtype):
        is_wide = dtypes.item_bytes(spec.dtype) >= 8
        return f"saved {spec.dtype}, which needs {'jax_enable_x64' if is_wide else 'a newer JAX'}"
    return None
