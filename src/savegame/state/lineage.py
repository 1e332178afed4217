"""Tells classes by package and name, so that nothing is imported, and finds the class that a checkpoint names."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from savegame.state import records

LIBRARIES = ("gymnasium", "stable_baselines3", "ale_py", "shimmy")  # whose envs are known attribute by attribute


def class_of(value: Any) -> Any:
    """Not `__class__`, which a proxy answers for its target."""
    return type(value)


def package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@lru_cache(maxsize=1024)
def short_name(cls: Any) -> str:
    return f"{package(cls)}.{cls.__name__}"


@lru_cache(maxsize=1024)
def lineage(cls: Any) -> frozenset[str]:
    """`package.Name` of the class and of each of its bases."""
    return frozenset(map(short_name, cls.__mro__))


def is_a(value: Any, name: str) -> bool:
    return name in lineage(class_of(value))


def own_classes(classes: Iterable[type]) -> list[type]:
    """These and their bases, but for those of Python and the LIBRARIES."""
    found = dict.fromkeys(base for cls in classes for base in cls.__mro__)
    return [cls for cls in found if package(cls) not in LIBRARIES and package(cls) not in sys.stdlib_module_names]


def set_by_constructor(cls: type, name: str) -> bool:
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in cls.__mro__)
    return any(code and name in code.co_names for code in codes)


def find_class(name: str, live: Iterable[type]) -> type | None:
    """A class for a saved object that has no live one, such as a bullet in flight.

    Nothing is imported and no constructor is called. The class must be one that the live objects show, a plain data
    class, or part of the script or of the code that the live objects are made of.
    """
    live = list(live)
    known = records.Classes(live)
    for kind in ("object", "enum", "namespace"):
        if found := known.find(name, kind):
            return found
    own = own_classes(live)
    packages = {"gymnasium", "__main__", "__mp_main__", *map(package, own)}
    homes = (sys.modules.get(cls.__module__, cls) for cls in own)
    named = {id(value) for home in homes for value in records.members_of(home).values()}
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
        trusted = cls in live or package(cls) in packages or id(cls) in named or records.record_kind(cls)
        if trusted and not hasattr(cls, "__del__"):
            return cls
    return None
