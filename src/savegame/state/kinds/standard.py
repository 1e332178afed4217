"""Random generators, and those classes of the standard library that are more than their attributes."""

from __future__ import annotations

import multiprocessing
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.format.graph import Node
from savegame.state.kinds.base import MISSING, Captured, Handler, Kind, Place, Saved, Scope
from savegame.state.objects import generators, values
from savegame.state.objects.lineage import inherits, short_name

_WEAK = {cls.__name__: cls for cls in (weakref.WeakValueDictionary, weakref.WeakKeyDictionary, weakref.WeakSet)}


def kind_of(cls: type) -> Kind | None:
    exact = (
        random.Random,
        np.random.Generator,
        np.random.RandomState,
        getattr(sys.modules.get("torch"), "Generator", 0),
    )
    if any(cls is known for known in exact) or inherits(cls, [np.random.BitGenerator]):
        return Kind("object", refine=lambda value: GENERATOR if generators.kind_of(value) else None)  # type: ignore[arg-type,return-value]
    if any(cls is known for known in _WEAK.values()):
        return _WEAK_CONTAINER
    return _SHARED_NUMBER if short_name(cls) == "multiprocessing.Synchronized" else None


class GeneratorHandler(Handler):
    """In place of a class it has a name such as "Generator/PCG64", which says whose state it can take."""

    name = "generator"
    place = Place.LOOSE
    builds = True
    per_rank = True

    def scope(self, outer: Scope) -> Scope:
        return _OPAQUE

    def class_name(self, obj: Any) -> str:
        return str(generators.kind_of(obj))

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(generators.state_of(obj))

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        kind = node.class_name
        return lambda state: generators.build(kind, values.checked(state))

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        generators.set_state(obj, values.checked(state))
        return obj


class WeakContainerHandler(Handler):
    """What only such a container holds after a restore is dropped at once, as it would have been."""

    name = "weak"
    place = Place.COPY
    builds = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(list(obj) if type(obj) is weakref.WeakSet else list(obj.items()))

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        return _WEAK.get(node.class_name.partition(":")[2])

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj.clear()
        obj.update(state)
        return obj


class SharedNumberHandler(Handler):
    """A `multiprocessing.Value`. TorchRL's buffers keep their lengths and cursors in those."""

    name = "shared number"
    builds = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured({"type": obj.get_obj()._type_, "value": obj.get_obj().value})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return lambda state: multiprocessing.Value(str(state["type"]), state["value"])

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj.value = state["value"]
        return obj


_OPAQUE = Scope(private=True, opaque=True)
GENERATOR, _WEAK_CONTAINER, _SHARED_NUMBER = BUILDERS = (
    GeneratorHandler(),
    WeakContainerHandler(),
    SharedNumberHandler(),
)
