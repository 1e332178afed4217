"""Named tuples, dataclasses, enums and plain objects: taking them apart, and finding their classes again.

A file only ever names a class. Nothing here imports a module or calls a constructor.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import sys
import types
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, collections.deque)}
DICTS: dict[str, Any] = {
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
    "default": collections.defaultdict,
}
CONTAINERS: dict[str, Any] = {cls.__name__: cls for cls in (dict, list, collections.deque, set, frozenset, tuple)}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Record:
    """Stands in for an object whose class is not available. Its fields read as attributes or by key.

    Args:
        type_name: The name of the class, as "module:Class".
        fields: The object's attributes by name.
        kind: What it was stored as: "object", "namedtuple", "namespace" or "enum".
    """

    __slots__ = ("__dict__", "_kind", "type_name")

    def __init__(self, type_name: str, fields: Mapping[str, Any], kind: str = "object") -> None:
        self.type_name = type_name
        self._kind = kind
        self.__dict__.update(fields)

    def __getitem__(self, key: str | int) -> Any:
        return list(self.__dict__.values())[key] if isinstance(key, int) else self.__dict__[key]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and (self.type_name, self.__dict__) == (other.type_name, other.__dict__)

    def __hash__(self) -> int:
        return hash(self.type_name)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__dict__.items())
        return f"Record[{self.type_name}]({fields})"


def class_name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def record_kind(cls: Any) -> str | None:
    """How instances are stored, for classes that are data by declaration."""
    if issubclass(cls, enum.Enum):
        return "enum"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if cls in NAMESPACES:
        return "namespace"
    # Every RL library has its own RunningMeanStd, and each is a few arrays.
    if (dataclasses.is_dataclass(cls) or cls.__name__ == "RunningMeanStd") and is_pure_python(cls):
        return "object"
    return None


@lru_cache(maxsize=1024)
def is_pure_python(cls: Any) -> bool:
    """Whether attributes are all that an instance holds: no base class keeps native state."""
    bases = cls.__mro__[:-1]
    if not bases or any(not base.__flags__ & _HEAP_TYPE or base.__flags__ & _IMMUTABLE_TYPE for base in bases):
        return False
    if any(isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in bases):
        return False
    pointers = len(_slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return bool(cls.__basicsize__ <= object.__basicsize__ + pointers * tuple.__itemsize__)


def members_of(owner: Any) -> dict[str, Any]:
    """A copy of a class's or a module's own namespace, which another thread may add to at any time.

    The first pickle of an instance does so, and listeners pickle in the background.
    """
    members: dict[str, Any] = vars(owner).copy()
    return members


@lru_cache(maxsize=1024)
def _slots(cls: Any) -> tuple[str, ...]:
    return tuple(
        name
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in members_of(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, slots included, or a named tuple's fields."""
    if isinstance(value, tuple):
        return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    if isinstance(value, Record):
        return dict(vars(value))
    slots = {name: getattr(value, name) for name in _slots(value.__class__) if hasattr(value, name)}
    fields = {**slots, **getattr(value, "__dict__", {})}
    fields.pop("__orig_class__", None)  # `typing` notes there which generic alias made it
    return fields


def set_field(value: Any, name: str, field: Any) -> None:
    """Set an attribute without running a property or `__setattr__`, so frozen dataclasses work too."""
    if name in _slots(value.__class__):
        object.__setattr__(value, name, field)
    else:
        vars(value)[name] = field


def build(cls: type, fields: Mapping[str, Any]) -> Any:
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    value = cls() if cls in NAMESPACES else object.__new__(cls)
    for name, field in fields.items():
        set_field(value, name, field)
    return value


def is_of_kind(cls: Any, kind: str) -> bool:
    """`kind` is that of a record, or the name of a container."""
    if kind in CONTAINERS:
        return issubclass(cls, CONTAINERS[kind])
    return (record_kind(cls) or ("object" if is_pure_python(cls) else None)) == kind


class Classes:
    """The classes that saved records may be rebuilt as."""

    def __init__(self, given: Iterable[type] = ()) -> None:
        self._given = {class_name(cls): cls for cls in (*NAMESPACES, *given)}

    def add(self, classes: Iterable[type]) -> None:
        self._given.update((class_name(cls), cls) for cls in classes)

    def find(self, name: str, kind: str, fields: Iterable[str] = ()) -> type | None:
        """The class called `name`, if it is at hand and still has this kind and these fields."""
        cls = self._given.get(name) or _imported(name) or self._moved(name)
        if cls is None:
            return None
        if not is_of_kind(cls, kind):
            return None
        if kind == "namedtuple" and tuple(fields) != cls._fields:  # type: ignore[attr-defined]
            return None
        return cls

    def _moved(self, name: str) -> type | None:
        alike = [cls for cls in self._given.values() if cls.__qualname__ == name.partition(":")[2]]
        return alike[0] if len(alike) == 1 else None


def imported(name: str) -> Any:
    """What a class name stands for in the modules that are imported, or None."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        if not isinstance(found, type | types.ModuleType):
            return None
        # Not getattr: lazy modules import on attribute access.
        found = object.__getattribute__(found, "__dict__").get(part)
    return found


def _imported(name: str) -> type | None:
    found = imported(name)
    if isinstance(found, type) and record_kind(found) and not hasattr(found, "__del__"):
        return found
    return None
