"""Tells classes by package and name, so that nothing is imported, and remembers what was found out about a class."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_REMEMBERED = 4096  # classes, for each function
_mro = type.__dict__["__mro__"].__get__
_members = type.__dict__["__dict__"].__get__
_module = type.__dict__["__module__"].__get__
_name = type.__dict__["__name__"].__get__
_qualified_name = type.__dict__["__qualname__"].__get__


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a class. Unlike `functools.cache`, it neither hashes nor compares the class."""
    known: dict[int, tuple[Any, T]] = {}

    @functools.wraps(function)
    def cached(cls: Any) -> T:
        try:
            return known[id(cls)][1]
        except KeyError:
            if len(known) >= _REMEMBERED:
                known.clear()
            found = known[id(cls)] = cls, function(cls)
            return found[1]

    return cached


def bases(cls: type) -> tuple[type, ...]:
    """Return the class and all its bases. Like the other functions here, it runs no code of a metaclass."""
    found: tuple[type, ...] = _mro(cls)
    return found


def member(cls: type, name: str) -> Any:
    """Return what the class or a base defines under this name, or None."""
    for members in map(_members, _mro(cls)):
        if name in members:
            return members[name]
    return None


def module_of(cls: type) -> str:
    try:
        return str(_module(cls)).replace("__mp_main__", "__main__")
    except AttributeError:  # it was made where there is no `__name__`
        return ""


@per_class
def package(cls: type) -> str:
    return module_of(cls).partition(".")[0]


@per_class
def class_name(cls: type) -> str:
    """Return the name that a checkpoint has for a class, such as "torch.optim.adam:Adam"."""
    return f"{module_of(cls)}:{_qualified_name(cls)}"


@per_class
def short_name(cls: type) -> str:
    """Return a name that stays when a library moves the class, such as "torch.Adam"."""
    return f"{package(cls)}.{_name(cls)}"


@per_class
def lineage(cls: type) -> frozenset[str]:
    """Return the `short_name` of the class and of each of its bases."""
    return frozenset(map(short_name, bases(cls)))


def is_a(value: Any, name: str) -> bool:
    return name in lineage(type(value))


def inherits(cls: type, others: Iterable[type]) -> bool:
    return any(base is other for other in others for base in bases(cls))


def imported(name: str) -> Any:
    """Return what a `class_name` stands for in the modules that are imported, or None. Nothing is imported."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        if not issubclass(type(found), type | types.ModuleType):
            return None
        found = object.__getattribute__(found, "__dict__").get(part)  # `getattr` would make a lazy module import
    return found


@per_class
def set_by_constructor(cls: type) -> frozenset[str]:
    """Return the names that its constructors mention, which include the attributes that they set."""
    codes = (getattr(_members(base).get("__init__"), "__code__", None) for base in bases(cls))
    return frozenset(name for code in codes if code for name in code.co_names)
