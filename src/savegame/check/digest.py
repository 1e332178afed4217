"""Short fingerprints of live values, which are equal across processes when the values are.

A *capture* is the engine's reading of a value for a save. A `Leaf` is an array of any library, seen as bytes.
"""

from __future__ import annotations

import enum
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from savegame.arrays import Leaf, is_array, is_tensor, leaf_of
from savegame.arrays.leaf import GoneError
from savegame.check.compare import is_clock, is_incomparable
from savegame.check.elements import canonical
from savegame.errors import UnsupportedValueError
from savegame.saved import digest as engine
from savegame.state import items
from savegame.state.capturing.capture import Capture
from savegame.state.kinds import handler_of, outputs
from savegame.state.objects import generators, records, values

# Objects of these packages change all the time, and are no part of what is learnt.
_INFRASTRUCTURE = (
    *("savegame", "tqdm", "rich", "wandb", "tensorboard", "tensorboardX", "torch.utils.tensorboard", "loguru"),
    *("matplotlib", "pytest", "_pytest", "IPython", "stable_baselines3.common.logger", "torch.distributed"),
)
_STANDARD = sysconfig.get_path("stdlib")
_DEPTH = 24
_MANY = 256  # a container with this many entries is digested through a capture
_MOST_SINGLY = 20_000  # beyond this many entries, its stored form is digested and not each entry
DONATED = "donated"  # the digest of what holds an array that JAX has deleted
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, enum.Enum)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)


def is_infrastructure(value: Any) -> bool:
    """Return True for files, locks, threads, loggers, progress bars and the like."""
    name = str(type(value).__module__)
    if any(f"{name}.".startswith(f"{package}.") for package in _INFRASTRUCTURE):
        return True
    if name.partition(".")[0] not in sys.stdlib_module_names or type(value) in records.NAMESPACES:
        return False
    # A user's own module may be called `test` or `code`.
    return bool((getattr(sys.modules.get(name), "__file__", None) or _STANDARD).startswith(_STANDARD))


def is_opaque(value: Any) -> bool:
    """Return True if only a capture can tell what it holds: a module's tensors, an optimizer's slots, a simulator."""
    handler = None if isinstance(value, SCALARS) else handler_of(value)
    return handler is not None and handler.name not in ("state_dict", "generator")


def is_plain_object(value: Any) -> bool:
    """Return True for an object whose attributes may hold training state."""
    if isinstance(value, SCALARS + CONTAINERS) or is_array(value) or is_tensor(value) or generators.kind_of(value):
        return False
    return not (items.is_configuration(value) or is_infrastructure(value) or outputs.hides_state(value))


def digest(value: Any, *, objects: bool = True) -> str:
    """Return a value's fingerprint. Without `objects`, an object inside a container only counts by its class."""
    hasher = _Hasher(objects)
    hasher.add(value)
    return DONATED if hasher.met_donated else hasher.state.hexdigest()


def digest_of_leaf(leaf: Leaf) -> str:
    return engine.digest_of_leaf(canonical(leaf))


class _Hasher:
    """A running hash, to which values are added with all that they hold."""

    def __init__(self, objects: bool) -> None:
        self.state = xxhash.xxh3_64()
        self.met_donated = False
        self._objects = objects
        self._open: set[int] = set()

    def _add_text(self, *parts: Any) -> None:
        self.state.update(ascii(parts).encode())

    def add(self, value: Any) -> None:
        self._add_text(type(value).__name__)
        if isinstance(value, np.generic):
            self._add_text(value.tobytes())
        elif type(value) is int:
            self._add_text(hex(value))  # Python refuses to write a very long one in decimal
        elif isinstance(value, SCALARS):
            self._add_text(value)
        elif id(value) not in self._open and len(self._open) < _DEPTH:
            self._open.add(id(value))
            try:
                self._add_compound(value)
            except GoneError:
                self.met_donated = True
            except Exception:  # what cannot be read cannot be compared, and must not end the check
                self._add_text("unreadable")
            self._open.remove(id(value))

    def _add_compound(self, value: Any) -> None:
        if is_array(value):
            self._add_text(digest_of_leaf(leaf_of(value)))
        elif generators.kind_of(value):
            self.add(generators.state_of(value))
        elif isinstance(value, set | frozenset):
            self._add_text(sorted(map(digest, value)))
        elif isinstance(value, CONTAINERS) and len(value) >= _MANY and self._add_captured(value):
            pass  # in bulk, which is many times faster than row by row
        elif isinstance(value, dict):
            self._add_mapping(value)
        elif isinstance(value, list | tuple | deque | np.ndarray):
            self._add_text(len(value))
            for inner in value:
                self.add(inner)
        elif isinstance(value, bytearray):
            self.state.update(value)
        elif parts := values.take_apart(value):
            self.add(parts)
        elif type(value).__module__ == "itertools" and type(value).__name__ == "count":
            self._add_text(value)
        elif isinstance(value, types.GeneratorType):
            self._add_text(value.gi_frame and digest(dict(value.gi_frame.f_locals), objects=False))
        elif outputs.hides_state(value):
            self._add_text(getattr(value, "_num_yielded", None))
        elif self._objects and getattr(handler_of(value), "name", None) == "tensordict":
            self._add_mapping(dict(value.items()))  # TorchRL's restore forgets the container's own device
        elif self._objects and is_opaque(value):
            self._add_captured(value)
        elif self._objects and is_plain_object(value):
            self._add_mapping(records.fields_of(value))

    def _add_captured(self, value: Any) -> bool:
        """Add a value as the engine would save it. Return False, with nothing added, if the engine cannot."""
        try:
            capture = Capture({"value": value})
        except UnsupportedValueError:
            return False
        root, source = capture.graph.root("value"), capture.source()
        found = engine.digest(root, source, of_array=digest_of_leaf, omits=is_incomparable, most=_MOST_SINGLY)
        if not found:  # its stored form tells as much, apart from clocks and the order of sets, and far sooner
            item = capture.encode()["value"]
            found = ascii((item.graph, item.views, [digest_of_leaf(array.leaf) for array in item.arrays]))
        self._add_text(found)
        return True

    def _add_mapping(self, mapping: Mapping[Any, Any]) -> None:
        self._add_text(len(mapping))
        for key, inner in mapping.items():
            self.add(key)
            self.add(None if is_clock(key, mapping) else inner)
