"""What an env refers to without owning it: presentation, its module's constants, its classes."""

from __future__ import annotations

import io
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from savegame.arrays import is_array
from savegame.format import records
from savegame.state import items
from savegame.state.envs import layers

_SHOWS_ONLY = {
    *("pygame.Surface", "pygame.Clock", "pygame.Font", "pygame.Window", "matplotlib.Artist", "logging.Filterer"),
    *("gymnasium.MujocoRenderer", "gymnasium.BaseRender", "gymnasium.EnvSpec", "gymnasium.VideoRecorder"),
    *("mujoco.Renderer", "mujoco.MjvCamera", "mujoco.MjvOption", "mujoco.MjvScene", "mujoco.MjrContext"),
    *("mujoco.Handle", "mujoco.MjSpec", "_thread.lock", "_thread.RLock", "re.Pattern", "logging.LoggerAdapter"),
}
_SCALARS = (type(None), bool, int, float, str, bytes)
_SEARCHED_VALUES, _SEARCHED_WIDTH = 4096, 1024


def is_configuration(value: Any) -> bool:
    """Whether the script sets this up at every start: code, and whatever only shows or logs the env."""
    if type(value) in weakref.ProxyTypes:
        return True
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        return not value.closed and not value.readable()
    if callable(value) and not records.is_pure_python(layers.class_of(value)):
        return True
    return items.is_configuration(value) or _is_configuration_class(layers.class_of(value))


@lru_cache(maxsize=1024)
def _is_configuration_class(cls: Any) -> bool:
    names_part_of_a_model = layers.package(cls) == "mujoco" and cls.__name__.endswith("Views")
    return names_part_of_a_model or not _SHOWS_ONLY.isdisjoint(layers.lineage(cls))


def _own_classes(classes: Iterable[type]) -> list[type]:
    standard = (*layers.LIBRARIES, *sys.stdlib_module_names)
    found = dict.fromkeys(base for cls in classes for base in cls.__mro__)
    return [cls for cls in found if layers.package(cls) not in standard]


class Landmarks:
    """The mutable values that an env's code can reach by name: globals, class attributes, and what they list.

    An env that does `self.task = TASKS[i]` holds one without owning it. Restoring another task into that attribute
    in place would overwrite the constant, so the name is saved too, and the attribute is pointed at it again.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.names: dict[int, list[str]] = {}  # shortest first
        self._searched: set[int] = set()

    def add_layer(self, layer: Any, path: str) -> None:
        if layers.package(type(layer)) in layers.LIBRARIES:
            return
        for cls in _own_classes([type(layer)]):
            # Not sys.modules: a class that was sent to a worker by value has globals of its own.
            functions = [one for one in vars(cls).values() if hasattr(one, "__globals__")]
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
                names = self.names.setdefault(id(value), [])
                names.append(name)
                if len(names) > 1:
                    continue
            if not is_array(value):
                queue += ((f"{name}.{key}", inner) for key, inner in _listed(value) if type(inner) not in _SCALARS)


def _listed(value: Any) -> Iterable[tuple[Any, Any]]:
    if issubclass(type(value), dict):
        return () if dict.__len__(value) > _SEARCHED_WIDTH else list(dict.items(value))
    if issubclass(type(value), list | tuple):
        return () if len(value) > _SEARCHED_WIDTH else enumerate(value)
    return records.fields_of(value).items() if records.record_kind(type(value)) in ("object", "namespace") else ()


def find_class(name: str, live: Iterable[type]) -> type | None:
    """A class for a saved object that has no live one, such as a bullet in flight.

    Nothing is imported and no constructor is called. The class must be one that the live env shows, a plain data
    class, or part of the code that the live env is made of.
    """
    live = list(live)
    known = records.Classes(live)
    for kind in ("object", "enum", "namespace"):
        if found := known.find(name, kind):
            return found
    own = _own_classes(live)
    packages = {"gymnasium", *map(layers.package, own)} | ({"__main__"} if own else set())
    named = {id(value) for cls in own for value in vars(sys.modules.get(cls.__module__, cls)).values()}
    seen: dict[int, type] = {}
    stack: list[type] = [object]
    while stack:
        below: list[type] = type.__subclasses__(stack.pop())
        new = [cls for cls in below if id(cls) not in seen]
        seen.update((id(cls), cls) for cls in new)
        stack += new
    wanted = name.rpartition(":")[2]
    alike = [cls for cls in seen.values() if cls.__qualname__ == wanted and records.class_name(cls) == name]
    for cls in reversed(alike):  # a notebook cell that was run again has left older ones
        trusted = cls in live or layers.package(cls) in packages or id(cls) in named or records.record_kind(cls)
        if trusted and not hasattr(cls, "__del__"):
            return cls
    return None
