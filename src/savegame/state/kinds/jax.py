"""The parts of JAX and flax that are more than their attributes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from savegame.arrays import jax_arrays
from savegame.format.graph import Node
from savegame.state.kinds.base import Accepts, Captured, Handler, Kind, Place, Scope
from savegame.state.objects import pytrees, records
from savegame.state.objects.lineage import class_name, imported, inherits, lineage

Builder = Callable[[Any], Any]


def kind_of(cls: type) -> Kind | None:
    if "jax" not in sys.modules:
        return None
    for name in lineage(cls) & _BY_CLASS.keys():
        return _BY_CLASS[name]
    if jax_arrays.is_plain_class(cls):
        return Kind("array")
    if not pytrees.is_node(cls) or records.is_pure_python(cls) or inherits(cls, records.CONTAINERS.values()):
        return None
    handler = _PARTIAL if "jax.Partial" in lineage(cls) else _NODE
    return Kind("object", refine=lambda value: handler if pytrees.has_arrays(value) else None)  # type: ignore[arg-type,return-value]


def _imported(name: str, base: str) -> Any:
    """Return the class of this name, if it is imported and inherits from `base`."""
    found = imported(name)
    return found if isinstance(found, type) and base in lineage(found) else None


class PytreeHandler(Handler):
    place = Place.LOOSE
    builds = True
    accepts = Accepts.CODE

    def scope(self, outer: Scope) -> Scope:
        return outer


class VariableHandler(PytreeHandler):
    """An nnx variable. Its metadata is the script's, and is saved only for one that has to be built."""

    name = "variable"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        plain = {key: one for key, one in obj.get_metadata().items() if type(one) in (bool, int, str)}
        return Captured(obj.get_raw_value(), {"metadata": plain})

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj.set_raw_value(state)
        return obj

    def builder(self, node: Node, live: Any) -> Builder | None:
        if "flax.Variable" in lineage(type(live)):
            return lambda state: type(live).from_metadata(state, live.get_metadata())
        cls, info = _imported(node.class_name, "flax.Variable"), node.info
        return cls and (lambda state: cls.from_metadata(state, info["metadata"]))


class StateHandler(PytreeHandler):
    """`nnx.State`, a mutable mapping."""

    name = "nnx.State"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(obj.raw_mapping)

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if state is not obj.raw_mapping:
            obj.raw_mapping.clear()
            obj.raw_mapping.update(state)
        return obj

    def builder(self, node: Node, live: Any) -> Builder | None:
        return _imported(node.class_name, "flax.State")  # type: ignore[no-any-return]


class FrozenDictHandler(PytreeHandler):
    name = "FrozenDict"
    frozen = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(dict(obj.items()))

    def builder(self, node: Node, live: Any) -> Builder | None:
        return _imported(node.class_name, "flax.FrozenDict")  # type: ignore[no-any-return]


class NodeHandler(PytreeHandler):
    """Any other node. Its children are saved, and the live one has the rest."""

    name = "pytree"
    frozen = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(_one_level(obj)[0])

    def builder(self, node: Node, live: Any) -> Builder | None:
        if class_name(type(live)) != node.class_name or not pytrees.is_node(type(live)):
            return None
        return _one_level(live)[1].unflatten  # type: ignore[no-any-return]


class JaxPartialHandler(NodeHandler):
    """`jax.tree_util.Partial`. Training may have given it another function."""

    name = "jax.Partial"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured({"func": obj.func, "args": obj.args, "keywords": dict(obj.keywords)})

    def builder(self, node: Node, live: Any) -> Builder | None:
        if class_name(type(live)) != node.class_name:
            return None
        return lambda state: type(live)(state["func"], *state["args"], **state["keywords"])


def _one_level(node: Any) -> tuple[list[Any], Any]:
    flatten = sys.modules["jax"].tree_util.tree_flatten
    return flatten(node, is_leaf=lambda one: one is not node)  # type: ignore[no-any-return]


class RefHandler(PytreeHandler):
    """`jax.Ref`, a mutable array."""

    name = "jax.Ref"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(obj[...])

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj[...] = state
        return obj

    def builder(self, node: Node, live: Any) -> Builder | None:
        return getattr(sys.modules.get("jax"), "new_ref", None)


_NODE, _PARTIAL = NodeHandler(), JaxPartialHandler()
_BY_CLASS: dict[str, PytreeHandler] = {
    "flax.Variable": VariableHandler(),
    "flax.State": StateHandler(),
    "flax.FrozenDict": FrozenDictHandler(),
    "jax.Ref": RefHandler(),
}
BUILDERS = (*_BY_CLASS.values(), _NODE, _PARTIAL)
