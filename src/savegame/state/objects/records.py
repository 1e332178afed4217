"""Named tuples, dataclasses and plain objects: taking them apart, and putting them together without a constructor."""

from __future__ import annotations

import argparse
import collections
import ctypes
import enum
import reprlib
import types
from collections.abc import Callable, Mapping
from typing import Any

from savegame.state.objects.lineage import bases, inherits, member, per_class, short_name

FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, collections.deque)}
DICTS: dict[str, Any] = {
    "ordered": collections.OrderedDict,
    "counter": collections.Counter,
    "default": collections.defaultdict,
}
CONTAINERS: dict[str, Any] = {cls.__name__: cls for cls in (dict, list, collections.deque, set, frozenset, tuple)}
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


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

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__dict__.items())
        return f"Record[{self.type_name}]({fields})"


def stored_as(record: Record) -> str:
    """Return the `kind` that it was made with. A public attribute could hide one of its fields."""
    return record._kind


def _field_of_type(cls: type, name: str) -> Any:
    return type.__dict__[name].__get__(cls)


@per_class
def record_kind(cls: type) -> str | None:
    """Return how instances are stored, for a class that is data by declaration."""
    if inherits(cls, [enum.Enum]):
        return "enum"
    if inherits(cls, [tuple]) and member(cls, "_fields") is not None:
        return "namedtuple"
    if any(cls is namespace for namespace in NAMESPACES):
        return "namespace"
    # Every RL library has its own RunningMeanStd, and each is a few arrays.
    is_data = member(cls, "__dataclass_fields__") is not None or short_name(cls).endswith(".RunningMeanStd")
    return "object" if is_data and is_pure_python(cls) else None


@per_class
def is_pure_python(cls: type) -> bool:
    """Return True if attributes are all that an instance holds, since no base class keeps native state."""
    above = bases(cls)[:-1]
    flags = [_field_of_type(base, "__flags__") for base in above]
    if not above or any(not flag & _HEAP_TYPE or flag & _IMMUTABLE_TYPE for flag in flags):
        return False
    if any(type(members_of(base).get("__new__")) is types.BuiltinFunctionType for base in above):
        return False
    offsets = (_field_of_type(cls, name) for name in ("__dictoffset__", "__weakrefoffset__"))
    pointers = len(slots_of(cls)) + sum(offset > 0 for offset in offsets)
    return bool(_field_of_type(cls, "__basicsize__") <= object.__basicsize__ + pointers * tuple.__itemsize__)


def members_of(owner: Any) -> dict[str, Any]:
    """Return a copy of a class's or a module's own namespace, which another thread may add to at any time.

    The first pickle of an instance does so, and listeners pickle in the background.
    """
    is_class = issubclass(type(owner), type)
    members: dict[str, Any] = (_field_of_type(owner, "__dict__") if is_class else dict_of(owner)).copy()
    return members


@per_class
def slots_of(cls: type) -> dict[str, Any]:
    """Return the descriptor of each of its slots, by name."""
    namespaces = (members_of(base) for base in reversed(bases(cls)))
    declared = (pair for namespace in namespaces if "__slots__" in namespace for pair in namespace.items())
    return {name: slot for name, slot in declared if type(slot) is types.MemberDescriptorType}


@per_class
def dict_reader(cls: type) -> Callable[[Any], dict[str, Any]]:
    """Return a function that gives an instance's own `__dict__`, and runs none of the class's code."""
    if not _field_of_type(cls, "__dictoffset__"):
        return lambda value: {}
    is_usual = type(member(cls, "__dict__")) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    if is_usual and type(member(cls, "__getattribute__")) is types.WrapperDescriptorType:
        return vars
    return lambda value: _generic_dict(ctypes.py_object(value), None)  # type: ignore[no-any-return]


def dict_of(value: Any) -> dict[str, Any]:
    return dict_reader(type(value))(value)


def fields_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, slots included, or a named tuple's fields."""
    cls = type(value)
    if issubclass(cls, tuple):
        return dict(zip(cls._fields, value, strict=True))  # type: ignore[attr-defined]
    fields = {}
    for name, slot in slots_of(cls).items() if cls is not Record else ():
        try:
            fields[name] = slot.__get__(value)
        except AttributeError:  # it was never assigned
            continue
    fields.update(dict_of(value))
    fields.pop("__orig_class__", None)  # `typing` notes there which generic alias made it
    return fields


def set_field(value: Any, name: str, field: Any) -> None:
    """Set an attribute without running a property or `__setattr__`, so frozen dataclasses work too."""
    if type(value) is not Record and (slot := slots_of(type(value)).get(name)):
        slot.__set__(value, field)
    elif _field_of_type(type(value), "__dictoffset__"):
        dict_of(value)[name] = field
    else:
        raise AttributeError(f"{short_name(type(value))} has no slot {name!r}")


def set_fields(value: Any, fields: Mapping[str, Any]) -> Any:
    """Make these all of the object's attributes, and return it."""
    for name in fields_of(value).keys() - fields.keys():
        if name in dict_of(value):
            del dict_of(value)[name]
        else:
            slots_of(type(value))[name].__delete__(value)
    for name, field in fields.items():
        set_field(value, name, field)
    return value


def blank(cls: type) -> Any:
    """Return an instance without attributes."""
    return cls() if cls is types.SimpleNamespace else object.__new__(cls)


def is_of_kind(cls: type, kind: str) -> bool:
    """Return True if instances can be built as a record of this kind, or as a container of this name."""
    if kind in CONTAINERS:
        return inherits(cls, [CONTAINERS[kind]])
    return (record_kind(cls) or ("object" if is_pure_python(cls) else None)) == kind
