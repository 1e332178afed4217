"""What samplers and streams carry from one epoch to the next, such as a counter or a list that they shuffle.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.batches.generators import is_generator

_SCALARS = {int, float, bool, str, type(None)}
OTHER = object()  # in place of the copy of a value that is not stored
_LEFT_OUT = ("dataset", "data_source", "sampler", "batch_sampler")


def samplers_of(loader: Any) -> dict[str, Any]:
    """Return the loader's samplers and those that they wrap, by path."""
    found: dict[str, Any] = {}
    holders = [("", loader)]
    for prefix, holder in holders:
        for name in ("sampler", "batch_sampler"):
            inner = getattr(holder, name, None)
            if inner is not None and not any(inner is one for one in found.values()):
                found[prefix + name] = inner
                holders.append((f"{prefix}{name}.", inner))
    return found


def is_torchs(sampler: Any) -> bool:
    """Return whether a sampler and those that it wraps are torch's own.

    Those draw only from torch's generators, and keep nothing.
    """
    return all(
        type(one).__module__.startswith("torch.utils.data.") for one in (sampler, *samplers_of(sampler).values())
    )


def streams_of(loader: Any) -> dict[str, Any]:
    """Return the loader's stream and those that it wraps or chains, by path."""
    found: dict[str, Any] = {}
    candidates, seen = [("dataset", loader.dataset)], set()
    stream = import_torch().utils.data.IterableDataset
    for path, one in candidates:
        if isinstance(one, stream) and id(one) not in seen:
            found[path] = one
            seen.add(id(one))
            for name, inner in getattr(one, "__dict__", {}).items():
                is_chain = type(inner) in (list, tuple) and inner and isinstance(inner[0], stream)
                members = enumerate(inner) if is_chain else ()
                candidates += [(f"{path}.{name}", inner), *((f"{path}.{name}.{at}", its) for at, its in members)]
    return found


class Attributes:
    """Only what has changed since this was made is stored: of a sampler any plain data, and of a stream its numbers."""

    def __init__(self, loader: Any) -> None:
        self._dataset = loader.dataset
        holders = samplers_of(loader) | streams_of(loader)
        self._fields = {path: vars(holder) for path, holder in holders.items() if hasattr(holder, "__dict__")}
        self._first = {path: self._copy(path, value) for path, value in self._live().items()}
        self._others = {path: _shallow(value) for path, value in self._live().items() if self._first[path] is OTHER}

    def leave_streams(self) -> None:
        """Say that a census saves those."""
        self._fields = {path: fields for path, fields in self._fields.items() if path.split(".")[0] != "dataset"}

    def count_all_as_changed(self) -> None:
        """Say that a restart will not have the values from which this began."""
        self._first = {}

    def _live(self) -> dict[str, Any]:
        return {
            f"{holder}.{name}": value
            for holder, fields in self._fields.items()
            for name, value in fields.items()
            if name not in _LEFT_OUT and value is not self._dataset
        }

    def _copy(self, path: str, value: Any) -> Any:
        if path.startswith("dataset.") and type(value) not in _SCALARS:
            return OTHER
        return plain_copy(value)

    def changes(self) -> tuple[dict[str, Any], list[str]]:
        """Return copies of the values that have changed, and the paths of changed ones that cannot be stored."""
        changed, lost = {}, []
        for path, value in self._live().items():
            if _equal(value, self._first.get(path, OTHER)):
                continue
            if (copy := self._copy(path, value)) is not OTHER:
                changed[path] = copy
            elif not self._is_unchanged_object(path, value):
                lost.append(path)
        # A flag must not come back without the thing that it describes.
        partial = {path.rpartition(".")[0] for path in lost}
        return {path: value for path, value in changed.items() if path.rpartition(".")[0] not in partial}, lost

    def _is_unchanged_object(self, path: str, value: Any) -> bool:
        if is_generator(value):  # its state is in the log of draws, and a sampler's indices are checked
            return path in self._others or not path.startswith("dataset.")
        first, now = self._others.get(path, [OTHER]), _shallow(value)
        return len(first) == len(now) and all(map(operator.is_, first, now))

    @contextmanager
    def rewound(self, changes: Mapping[str, Any]) -> Iterator[None]:
        """Go back to an epoch's start. What the script has set or restored by now is put back afterwards."""
        live = self._live()
        newer = {path: live[path] for path in self.changes()[0]}
        self.go_to(changes)
        try:
            yield
        finally:
            for path, value in newer.items():
                self._set(path, value)

    def go_to(self, changes: Mapping[str, Any]) -> None:
        for path, value in {**{path: self._first.get(path, OTHER) for path in self.changes()[0]}, **changes}.items():
            if value is not OTHER:
                self._set(path, plain_copy(value))

    def _set(self, path: str, value: Any) -> None:
        holder, _, name = path.rpartition(".")
        if holder in self._fields:
            self._fields[holder][name] = value


def _shallow(value: Any) -> list[Any]:
    return list(value) if type(value) is list else [value]


def plain_copy(value: Any) -> Any:
    cls = type(value)
    if cls in _SCALARS or isinstance(value, np.number | np.bool_):
        return value
    if cls is np.ndarray and value.dtype.kind in "biuf":
        return value.copy()
    if cls is import_torch().Tensor:
        return value.detach().clone()
    if cls not in (list, tuple, dict) or (cls is dict and not set(map(type, value)) <= _SCALARS):
        return OTHER
    entries = list(value.values() if cls is dict else value)
    if not set(map(type, entries)) <= _SCALARS:
        entries = list(map(plain_copy, entries))
        if any(entry is OTHER for entry in entries):
            return OTHER
    return dict(zip(value, entries, strict=True)) if cls is dict else cls(entries)


def _equal(value: Any, copy: Any) -> bool:
    cls = type(value)
    if value is copy:
        return True
    if cls is not type(copy) or copy is OTHER:
        return False
    if cls is np.ndarray:
        return bool(np.array_equal(value, copy))
    if cls is import_torch().Tensor:
        return bool(value.device == copy.device and value.equal(copy))
    if cls is dict:
        return list(value) == list(copy) and all(map(_equal, value.values(), copy.values()))
    if cls in (list, tuple):
        return len(value) == len(copy) and all(map(_equal, value, copy))
    return bool(value == copy)
