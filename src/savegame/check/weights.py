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
WeightDigests = list[dict[str, str]]


def fingerprints(state: Mapping[str, Any]) -> WeightDigests:
    """Return the fingerprints of all in `state` that may be weights, in three kinds."""
    capture = look_once(state)
    encoded = capture.items
    parameters = {}  # by id, so that each has one path
    for path, module in capture.modules:
        for name, parameter in _named_parameters(module):
            parameters[id(parameter)] = f"{path}.{name}", parameter
    for path, optimizer in capture.optimizers:
        for number, parameter in enumerate(parameters_of(optimizer)):
            parameters.setdefault(id(parameter), (f"{path}.{number}", parameter))
    trained = {path: digest(local_of(tensor).detach()) for path, tensor in parameters.values() if tensor.requires_grad}
    arrays = (array for item in encoded.values() for array in item.arrays if "float" in array.leaf.dtype)
    floats = {array.name: digest_of_leaf(array.leaf) for array in arrays}
    named_like_weights = {path: fingerprint for path, fingerprint in floats.items() if _NAME.search(path)}
    return [trained, named_like_weights, floats]


def _named_parameters(module: Any) -> list[tuple[str, Any]]:
    """Return the parameters that have values. A lazy module has none before its first call."""
    return [(name, value) for name, value in module.named_parameters() if "Uninitialized" not in type(value).__name__]


def paths_of(start: WeightDigests, ignore: Sequence[str]) -> list[str]:
    """Return the paths of the surest kind that the run has at its start. A buffer that starts empty is not there."""
    kinds = ([path for path in kind if not is_ignored(path, ignore)] for kind in start)
    return next(filter(None, kinds), [])


def have_changed(paths: Sequence[str], before: WeightDigests, after: WeightDigests) -> bool:
    return any(old.get(path) != new.get(path) for old, new in zip(before, after, strict=True) for path in paths)
