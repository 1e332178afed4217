"""Finds what a run learns, since a resume is only put to the test while that changes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from savegame.check.compare import is_ignored
from savegame.check.digest import digest, digest_of_leaf
from savegame.state.kinds.optimizers import parameters_of
from savegame.state.objects.sharded import local_of
from savegame.state.tracker import look_once

_NAME = re.compile(r"(^|[._])(w|theta|q|weights?|params|parameters|kernel)\d*($|[._])", re.I)

# Fingerprints by path, the surest sign first: torch's parameters, float arrays named like weights, all float arrays.
Weights = list[dict[str, str]]


def fingerprints(state: Mapping[str, Any]) -> Weights:
    capture = look_once(state)
    encoded = capture.items
    parameters = {id(one): (f"{path}.{name}", one) for path, module in capture.modules for name, one in _named(module)}
    for path, optimizer in capture.optimizers:
        for number, one in enumerate(parameters_of(optimizer)):
            parameters.setdefault(id(one), (f"{path}.{number}", one))
    trained = {path: digest(local_of(one).detach()) for path, one in parameters.values() if one.requires_grad}
    arrays = (array for item in encoded.values() for array in item.arrays if "float" in array.leaf.dtype)
    floats = {array.name: digest_of_leaf(array.leaf) for array in arrays}
    return [trained, {path: one for path, one in floats.items() if _NAME.search(path)}, floats]


def _named(module: Any) -> list[tuple[str, Any]]:
    """A lazy module has none before its first call."""
    return [(name, one) for name, one in module.named_parameters() if "Uninitialized" not in type(one).__name__]


def paths_of(start: Weights, ignore: Sequence[str]) -> list[str]:
    """Those of the surest kind that the run has at its start. A buffer that grows from nothing is none."""
    kinds = ([path for path in kind if not is_ignored(path, ignore)] for kind in start)
    return next(filter(None, kinds), [])


def have_changed(paths: Sequence[str], before: Weights, after: Weights) -> bool:
    return any(one.get(path) != other.get(path) for one, other in zip(before, after, strict=True) for path in paths)
