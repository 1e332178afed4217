"""What an env refers to without owning it: the constants of its module and its classes."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

from savegame.arrays import is_array
from savegame.state.kinds.envs import layers
from savegame.state.objects import records
from savegame.state.objects.lineage import bases, package

_SCALARS = (type(None), bool, int, float, str, bytes)
_SEARCHED_VALUES, _SEARCHED_WIDTH = 4096, 1024


class Constants:
    """The mutable values that an env's code can reach by name: globals, class attributes, and what they list.

    An env that does `self.task = TASKS[i]` holds one without owning it. Restoring another task into that attribute
    in place would overwrite the constant, so the name is saved too, and the attribute is pointed at it again.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._met: set[int] = set()
        self._searched: set[int] = set()

    def add_layer(self, layer: Any, path: str) -> None:
        if package(type(layer)) in layers.LIBRARIES:
            return
        for cls in bases(type(layer)):
            if package(cls) in layers.LIBRARIES or package(cls) in sys.stdlib_module_names:
                continue
            # Not sys.modules: a class that was sent to a worker by value has globals of its own.
            functions = [one for one in records.members_of(cls).values() if hasattr(one, "__globals__")]
            self._search(cls.__qualname__, vars(cls), cls)
            for function in functions:
                module = str(function.__globals__.get("__name__")).replace("__mp_main__", "__main__")
                self._search(module, function.__globals__, function.__globals__)
                self.add_function(function, f"{cls.__qualname__}.{function.__name__}")
        for name, value in vars(layer).items():
            if layers.is_space(value):
                self._search(f"{path}.{name}", vars(value), value)
            elif callable(value):
                self.add_function(value, f"{path}.{name}")

    def add_function(self, function: Any, name: str) -> None:
        held = list(getattr(function, "__defaults__", None) or ())
        for cell in getattr(function, "__closure__", None) or ():
            try:
                held.append(cell.cell_contents)
            except ValueError:
                held.append(None)
        if held:
            self._search(f"{name}()", dict(enumerate(held)), function)

    def _search(self, prefix: str, namespace: Any, owner: Any) -> None:
        if id(owner) in self._searched:
            return
        self._searched.add(id(owner))
        queue = deque((f"{prefix}.{key}", value) for key, value in list(namespace.items()) if str(key)[:2] != "__")
        for _ in range(_SEARCHED_VALUES):
            if not queue:
                break
            name, value = queue.popleft()
            if type(value) in _SCALARS or callable(value) or type(value) is type(sys) or layers.is_env(value):
                continue
            if not issubclass(type(value), tuple):
                self.values[name] = value
                if id(value) in self._met:
                    continue
                self._met.add(id(value))
            if not is_array(value):
                queue += ((f"{name}.{key}", inner) for key, inner in _listed(value) if type(inner) not in _SCALARS)


def _listed(value: Any) -> Iterable[tuple[Any, Any]]:
    if issubclass(type(value), dict):
        return () if dict.__len__(value) > _SEARCHED_WIDTH else list(dict.items(value))
    if issubclass(type(value), list | tuple):
        return () if len(value) > _SEARCHED_WIDTH else enumerate(value)
    return records.fields_of(value).items() if records.record_kind(type(value)) in ("object", "namespace") else ()
