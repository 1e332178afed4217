"""The table of handlers. `savegame.register` adds to it; a value that no entry takes is plain data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from savegame.format.nodes import Node
from savegame.state import items
from savegame.state.handlers import envs, modules, optimizers, pytrees, tensors
from savegame.state.handlers.base import MISSING, AttrsHandler, Facet, Handler, RegisteredHandler, has_state_dict

_ATTRS, _STATE_DICT = AttrsHandler(), Handler()


def _own(value: Any) -> Handler | None:
    if isinstance(value, Facet):
        return value
    if isinstance(value, items.Attrs):
        return _ATTRS
    entry = items.registered(type(value))
    return RegisteredHandler(entry) if entry else None


def _by_protocol(value: Any) -> Handler | None:
    return _STATE_DICT if has_state_dict(value) else None


_TABLE: tuple[Callable[[Any], Handler | None], ...] = (
    _own,
    modules.handler_of,
    optimizers.handler_of,
    tensors.handler_of,
    pytrees.handler_of,
    envs.handler_of,
    _by_protocol,
)


def handler_of(value: Any, *, in_env: bool = False) -> Handler | None:
    if in_env and envs.is_plain_inside(value):
        return None
    for entry in _TABLE:
        if (handler := entry(value)) is not None:
            return handler
    return None


def builder_of(node: Node, live: Any = MISSING) -> Callable[[Any], Any] | None:
    """What builds the object of this node from its state, where there is no live one to fill."""
    if node["kind"] == tensors.TensorDictHandler.name:
        return tensors.tensordict_builder()
    if node["kind"] == tensors.SubclassHandler.name and node["class"] == tensors.MEMORY_MAPPED:
        return lambda tensor: tensor
    entry = items.REGISTRY.get(node["class"]) if node["kind"] in (RegisteredHandler.name, "declared") else None
    return entry.load if entry and not entry.in_place else pytrees.builder_of(node, live)


def is_live_object(value: Any, *, in_env: bool = False) -> bool:
    """Whether it must exist before a restore, which can only fill it."""
    if value is None or type(value) in (int, float, str, bool, dict, list, tuple):
        return False
    handler = handler_of(value, in_env=in_env)
    return handler is not None and not handler.builds
