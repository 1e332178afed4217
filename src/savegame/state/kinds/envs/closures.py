"""The functions that Gymnasium's wrappers make for themselves, as `ClipAction` does. A blueprint builds them anew."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from savegame.format.graph import Node
from savegame.state.kinds import outputs
from savegame.state.kinds.base import Captured, Handler, Scope
from savegame.state.objects.lineage import imported


def _definitions(name: str) -> tuple[dict[str, Any], list[types.CodeType]]:
    """Return the globals and the code of each function that a function of Gymnasium defines under this name."""
    outer, _, inner = name.partition(".<locals>.")
    function = imported(outer) if outer.startswith("gymnasium.") else None
    if type(function) is not types.FunctionType or not function.__module__.startswith("gymnasium."):
        return {}, []
    constants = function.__code__.co_consts
    return function.__globals__, [one for one in constants if type(one) is types.CodeType and one.co_name == inner]


def is_closure(value: Any) -> bool:
    if type(value) is not types.FunctionType or value.__defaults__ or value.__kwdefaults__:
        return False
    return value.__code__ in _definitions(outputs.name_of(value))[1]


class ClosureHandler(Handler):
    """Its state is the variables that it closes over."""

    name = "closure"
    builds = True

    def scope(self, outer: Scope) -> Scope:
        return outer

    def class_name(self, obj: Any) -> str:
        return outputs.name_of(obj)

    def capture(self, obj: Any, scope: Scope) -> Captured:
        code = obj.__code__
        info = {"position": _definitions(self.class_name(obj))[1].index(code), "variables": list(code.co_freevars)}
        return Captured(tuple(cell.cell_contents for cell in obj.__closure__ or ()), info)

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        namespace, codes = _definitions(node.class_name)
        code = next((one for at, one in enumerate(codes) if at == node.info.get("position")), None)
        if code is None or list(code.co_freevars) != node.info.get("variables"):
            return None

        def build(state: Any) -> Any:
            function = types.FunctionType(code, namespace, closure=tuple(map(types.CellType, state)))
            function.__qualname__ = node.class_name.partition(":")[2]
            return function

        return build


CLOSURE = ClosureHandler()
BUILDERS = (CLOSURE,)
