"""The parts of JAX and flax that are more than their attributes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from savegame.format.nodes import Node
from savegame.state import pytrees, records
from savegame.state.handlers.base import Captured, Handler, Place, Scope
from savegame.state.lineage import class_of, lineage

Builder = Callable[[Any], Any]


def handler_of(value: Any) -> Handler | None:
    if "jax" not in sys.modules:
        return None
    cls = class_of(value)
    for name in lineage(cls) & _BY_CLASS.keys():
        return _BY_CLASS[name]
    is_opaque = pytrees.is_node(cls) and not records.is_pure_python(cls) and value is not None
    if is_opaque and not issubclass(cls, tuple(records.CONTAINERS.values())) and pytrees.has_arrays(value):
        return _PARTIAL if "jax.Partial" in lineage(cls) else _NODE
    return None


def builder_of(node: Node, live: Any) -> Builder | None:
    """`live` is the value in the node's place, which lends what is not saved."""
    handler = _BY_KIND.get(node["kind"])
    return handler.builder(node, live) if handler else None


def _imported(name: str, base: str) -> Any:
    """The class of this name, if it is imported and inherits from `base`."""
    found = records.imported(name)
    return found if isinstance(found, type) and base in lineage(found) else None


class PytreeHandler(Handler):
    place = Place.LOOSE
    builds = True

    def identity(self, obj: Any) -> Any:
        return None if self.immutable else super().identity(obj)

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(keeps_code=True, in_value=outer.in_value or self.immutable)

    def builder(self, node: Node, live: Any) -> Builder | None:
        raise NotImplementedError


class VariableHandler(PytreeHandler):
    """An nnx variable. Its metadata is the script's, and is saved only for one that has to be built."""

    name = "variable"

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(keeps_code=True)

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        plain = {key: one for key, one in obj.get_metadata().items() if type(one) in (bool, int, str)}
        return Captured(obj.get_raw_value(), {"metadata": plain})

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj.set_raw_value(state)
        return obj

    def builder(self, node: Node, live: Any) -> Builder | None:
        if handler_of(live) is self:
            return lambda state: type(live).from_metadata(state, live.get_metadata())
        cls = _imported(node["class"], "flax.Variable")
        return cls and (lambda state: cls.from_metadata(state, node["info"]["metadata"]))


class StateHandler(PytreeHandler):
    """`nnx.State`, a mutable mapping."""

    name = "nnx.State"

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        return Captured(obj.raw_mapping)

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if state is not obj.raw_mapping:
            obj.raw_mapping.clear()
            obj.raw_mapping.update(state)
        return obj

    def builder(self, node: Node, live: Any) -> Builder | None:
        return _imported(node["class"], "flax.State")  # type: ignore[no-any-return]


class FrozenDictHandler(PytreeHandler):
    name = "FrozenDict"
    immutable = True

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        return Captured(dict(obj.items()))

    def builder(self, node: Node, live: Any) -> Builder | None:
        return _imported(node["class"], "flax.FrozenDict")  # type: ignore[no-any-return]


class NodeHandler(PytreeHandler):
    """Any other node. Its children are saved, and the live one has the rest."""

    name = "pytree"
    immutable = True

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        return Captured(_one_level(obj)[0])

    def builder(self, node: Node, live: Any) -> Builder | None:
        if records.class_name(type(live)) != node["class"] or not pytrees.is_node(type(live)):
            return None
        return _one_level(live)[1].unflatten  # type: ignore[no-any-return]


class PartialHandler(NodeHandler):
    """`jax.tree_util.Partial`. Training may have given it another function."""

    name = "jax.Partial"

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        return Captured({"func": obj.func, "args": obj.args, "keywords": dict(obj.keywords)})

    def builder(self, node: Node, live: Any) -> Builder | None:
        if records.class_name(type(live)) != node["class"]:
            return None
        return lambda state: type(live)(state["func"], *state["args"], **state["keywords"])


def _one_level(node: Any) -> tuple[list[Any], Any]:
    flatten = sys.modules["jax"].tree_util.tree_flatten
    return flatten(node, is_leaf=lambda one: one is not node)  # type: ignore[no-any-return]


class RefHandler(PytreeHandler):
    """`jax.Ref`, a mutable array."""

    name = "jax.Ref"

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        return Captured(obj[...])

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        obj[...] = state
        return obj

    def builder(self, node: Node, live: Any) -> Builder | None:
        return getattr(sys.modules.get("jax"), "new_ref", None)


_NODE, _PARTIAL = NodeHandler(), PartialHandler()
_BY_CLASS: dict[str, PytreeHandler] = {
    "flax.Variable": VariableHandler(),
    "flax.State": StateHandler(),
    "flax.FrozenDict": FrozenDictHandler(),
    "jax.Ref": RefHandler(),
}
_BY_KIND = {handler.name: handler for handler in (*_BY_CLASS.values(), _NODE, _PARTIAL)}
