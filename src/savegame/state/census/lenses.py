"""A *lens* shows what an object holds, without running any code of its class.

One that has `put` shows *slots*, which are restored one by one by their names. Any other shows contents, and a change
of those has the object saved whole.
"""

from __future__ import annotations

import collections
import functools
import gc
import types
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from savegame.state.capturing.holders import HOOKS_OF_TENSORS
from savegame.state.kinds import standard
from savegame.state.kinds.base import MISSING
from savegame.state.kinds.functions import contents_of
from savegame.state.objects import caches, records
from savegame.state.objects.lineage import inherits, member

CLASS = "__class__"  # a slot of each object whose attributes are watched
_DEFAULTS = ("__defaults__", "__kwdefaults__")


class NotRestoredError(Exception):
    """Raised by a lens that cannot put a slot back, which is then a gap. `path` takes the place of the slot's label."""

    def __init__(self, reason: str, path: str | None = None) -> None:
        super().__init__(reason)
        self.path = path


def _any_name(name: str, value: Any, words: Container[str]) -> bool:
    return True


def _public_name(name: str, value: Any, words: Container[str]) -> bool:
    """Return True for an attribute that may hold the user's state.

    Libraries keep notes of their own on classes, functions and tensors, under names that the user has no use for.
    """
    if name.startswith("__") and name.endswith("__"):
        return name in _DEFAULTS
    return not name.startswith("_") or name in words or name in HOOKS_OF_TENSORS


@dataclass(frozen=True, eq=False)
class Lens:
    """`read` gives a dict or a tuple for each of some objects, and copies each in one step."""

    read: Callable[[list[Any]], Iterable[Any]]
    put: Callable[[Any, str, Any], object] | None = None  # MISSING deletes the slot
    counts: Callable[[str, Any, Container[str]], bool] = _any_name  # given a slot, and the words of the user's code
    is_mapping: bool = True
    is_fixed: bool = False  # what it shows cannot change

    def one(self, value: Any) -> Any:
        return next(iter(self.read([value])))


def _each(read: Callable[[Any], Any]) -> Callable[[list[Any]], Iterable[Any]]:
    return functools.partial(map, read)


def _put_key(entries: Any, name: str, value: Any) -> None:
    if value is MISSING:
        entries.pop(name, None)
    else:
        entries[name] = value


def _put_field(owner: Any, name: str, value: Any) -> None:
    if name == CLASS:
        vars(object)[CLASS].__set__(owner, value)
    elif value is not MISSING:
        records.set_field(owner, name, value)
    elif name in records.fields_of(owner):
        object.__delattr__(owner, name)


def _put_member(cls: type, name: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(cls, name, value)
    elif name in records.members_of(cls):
        type.__delattr__(cls, name)


def _put_cell(cell: types.CellType, name: str, value: Any) -> None:
    if value is not MISSING:
        cell.cell_contents = value
    elif contents_of(cell):
        del cell.cell_contents


def _with_natives(names: tuple[str, ...]) -> Lens:
    """Return the lens for attributes, of which Python keeps these outside the `__dict__`."""

    def read(owner: Any) -> dict[str, Any]:
        found = records.dict_of(owner).copy()
        for name in names:
            if (value := getattr(owner, name, None)) is not None:
                found[name] = value
        return found

    def put(owner: Any, name: str, value: Any) -> None:
        if name in names:
            setattr(owner, name, None if value is MISSING else value)
        else:
            _put_key(records.dict_of(owner), name, value)

    return Lens(_each(read), put, _public_name)


def _entries_and_attributes(container: Any) -> tuple[Any, ...]:
    base = next(base for base in (collections.OrderedDict, *records.CONTAINERS.values()) if isinstance(container, base))
    own = {} if records.dict_of(container) is container else records.dict_of(container)
    pairs = [*(base.items(container) if issubclass(base, dict) else enumerate(base.__iter__(container))), *own.items()]
    if isinstance(container, collections.defaultdict):
        pairs.append(("default_factory", container.default_factory))
    return tuple(part for pair in pairs for part in pair)


def _native_parts(*names: str) -> Lens:
    def read(value: Any) -> dict[str, Any]:
        base = next(base for base in (*_WRAPPERS, type(value)) if inherits(type(value), [base]))
        return {name: member(base, name).__get__(value) for name in names}

    return Lens(_each(read), is_fixed=True)


_WRAPPERS = (functools.partial, property, staticmethod, classmethod)

ATTRIBUTES = Lens(lambda owners: map(dict.copy, map(vars, owners)), _put_field)  # type: ignore[arg-type]
FIELDS = Lens(_each(records.fields_of), _put_field)  # for objects that `vars` does not show whole
GLOBALS = Lens(_each(dict.copy), _put_key, lambda name, value, words: not name.startswith("__"))
MEMBERS = Lens(_each(records.members_of), _put_member, _public_name)  # of a class
FUNCTION, TENSOR = _with_natives(_DEFAULTS), _with_natives(HOOKS_OF_TENSORS)
CELL = Lens(_each(lambda cell: dict(zip([""], contents_of(cell), strict=False))), _put_cell)

DICT = Lens(_each(dict.copy))
ORDERED = Lens(_each(lambda entries: dict(list(collections.OrderedDict.items(entries))) if entries else {}))
SEQUENCE = Lens(_each(tuple), is_mapping=False)
OBJECTS = Lens(_each(lambda array: tuple(array.flat)), is_mapping=False)
CONTAINER = Lens(_each(_entries_and_attributes), is_mapping=False)  # of a container's subclass
CACHE = Lens(_each(caches.contents), is_mapping=False)
SMALL = Lens(_each(standard.holdings), is_mapping=False)
REFERENTS = Lens(_each(gc.get_referents), is_mapping=False)

TUPLE = Lens(_each(tuple), is_mapping=False, is_fixed=True)
VIEW = Lens(_each(gc.get_referents), is_mapping=False, is_fixed=True)
LOADER_ITERATOR = Lens(_each(lambda iterator: {"loader": iterator.loader}), is_fixed=True)
METHOD, NATIVE_METHOD = _native_parts("__self__", "__func__"), _native_parts("__self__")
PARTIAL = _native_parts("func", "args", "keywords")
PROPERTY, DECORATED = _native_parts("fget", "fset"), _native_parts("__func__")


def of_instance(cls: type) -> Lens:
    return ATTRIBUTES if records.dict_reader(cls) is vars and not records.slots_of(cls) else FIELDS
