"""How the census treats the objects of a class. It follows from the class's kind.

A *lens* shows what an object holds (`lenses.py`).
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import operator
import threading
import types
from typing import Any, NamedTuple

import numpy as np

from savegame.state import items, kinds
from savegame.state.census import lenses
from savegame.state.census.lenses import Lens
from savegame.state.kinds import envs, functions, loaders, processes, standard, tables
from savegame.state.kinds.base import Handler
from savegame.state.objects import caches, records, territory
from savegame.state.objects.lineage import inherits, is_a, lineage, member, module_of, package, per_class


class Role(enum.Enum):
    CONSTANT = enum.auto()  # it cannot change, and leads nowhere
    DATA = enum.auto()  # what it holds is watched, part by part
    UNIT = enum.auto()  # likewise, but a change anywhere below has it saved whole
    ARRAY = enum.auto()
    SMALL = enum.auto()  # a handler reads its few numbers, as of a generator or an iterator
    NATIVE = enum.auto()  # only its handler can read it, so it is saved at every save
    HOLDER = enum.auto()  # code that holds values, as a partial does
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    MODULE = enum.auto()
    LOADER = enum.auto()
    WIRING = enum.auto()  # an output, or compiled code: it stays the script's, apart from what a subclass adds
    UNKNOWN = enum.auto()  # likewise, and it is a gap
    OURS = enum.auto()


class Sort(NamedTuple):
    role: Role
    lens: Lens | None = None


_CONSTANT_FORMS = ("none", "bool", "int", "float", "str", "bytes", "scalar", "value", "enum")
_VIEWS = (*functions.VIEWS, operator.itemgetter)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType)
_BY_CLASS: dict[Any, Sort] = {
    **dict.fromkeys((list, collections.deque, set), Sort(Role.UNIT, lenses.SEQUENCE)),
    **dict.fromkeys((tuple, frozenset), Sort(Role.DATA, lenses.TUPLE)),
    **dict.fromkeys(_VIEWS, Sort(Role.DATA, lenses.VIEW)),
    **dict.fromkeys((*_DESCRIPTORS, types.MethodDescriptorType, types.CodeType), Sort(Role.CONSTANT)),
    **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), Sort(Role.HOLDER, lenses.NATIVE_METHOD)),
    dict: Sort(Role.DATA, lenses.DICT),
    collections.OrderedDict: Sort(Role.DATA, lenses.ORDERED),
    **dict.fromkeys((contextvars.ContextVar, threading.local), Sort(Role.UNIT, lenses.SMALL)),
    bytearray: Sort(Role.SMALL),
    types.FunctionType: Sort(Role.FUNCTION, lenses.FUNCTION),
    types.MethodType: Sort(Role.HOLDER, lenses.METHOD),
    types.CellType: Sort(Role.HOLDER, lenses.CELL),
    types.GeneratorType: Sort(Role.UNIT, lenses.REFERENTS),
    caches.CACHED: Sort(Role.HOLDER, lenses.CACHE),
}
_BY_ID = {id(cls): sort for cls, sort in _BY_CLASS.items()}
_BY_BASE: tuple[tuple[Any, Sort], ...] = (
    ([type], Sort(Role.CLASS, lenses.MEMBERS)),
    ([types.ModuleType], Sort(Role.MODULE)),
    ([functools.partial], Sort(Role.HOLDER, lenses.PARTIAL)),
    ([property], Sort(Role.HOLDER, lenses.PROPERTY)),
    ([staticmethod, classmethod], Sort(Role.HOLDER, lenses.DECORATED)),
    ([BaseException, types.FrameType, types.TracebackType], Sort(Role.OURS)),
)
_NUMBAS_DATA = ("numba.typed.", "numba.experimental.jitclass.boxing", "numba.experimental.structref")
# Their objects compile a computation, or spread it over devices.
_MACHINERY = (
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.distributed.", "torch.nn.parallel"),
    *("accelerate.hooks", "jax._src", "numba", "triton"),
)


@per_class
def _by_class_alone(cls: type) -> Sort | None:
    if sort := _BY_ID.get(id(cls)) or next((sort for bases, sort in _BY_BASE if inherits(cls, bases)), None):
        return sort
    if loaders.is_iterator_class(cls):
        return Sort(Role.NATIVE, lenses.LOADER_ITERATOR)
    if package(cls) == "savegame" and not inherits(cls, [records.Record]):
        return Sort(Role.OURS)
    if member(cls, "__set__") is not None and not records.is_pure_python(cls):  # as the field of a named tuple is
        return Sort(Role.CONSTANT)
    return None


def sort_of(cls: type, sample: Any) -> Sort:
    if sort := _by_class_alone(cls):
        return sort
    if kinds.kind_of_class(cls) is kinds.REDUCIBLE:  # it may be slow to read, so it is saved only in place of a gap
        return Sort(Role.UNKNOWN)
    kind = kinds.kind_of(sample)
    if kind.form == "enum" and territory.is_users(module_of(cls)):  # whose members may have attributes
        return Sort(Role.DATA, lenses.FIELDS)
    if kind.form in _CONSTANT_FORMS or kind is tables.VALUE:
        return Sort(Role.CONSTANT)
    if kind.form in ("array", "lazy", "shard") or "torch.Tensor" in lineage(cls):
        return Sort(Role.ARRAY)
    if isinstance(kind, Handler):
        return _of_handler(cls, kind)
    if kind.form == "loader":
        return Sort(Role.LOADER, lenses.FIELDS) if is_a(sample, "torch.DataLoader") else Sort(Role.UNKNOWN)
    if kind.form != "code" and module_of(cls).startswith(_NUMBAS_DATA):
        return Sort(Role.UNKNOWN)
    if kind.form in ("code", "output", "pointer") or module_of(cls).startswith(_MACHINERY):
        return Sort(Role.WIRING)
    if kind.form == "unknown":
        return Sort(Role.UNKNOWN)
    if inherits(cls, [tuple]) and records.record_kind(cls):
        return Sort(Role.DATA, lenses.TUPLE)
    return Sort(Role.UNIT, lenses.CONTAINER) if kind.form != "record" else Sort(Role.DATA, lenses.of_instance(cls))


def _of_handler(cls: type, handler: Handler) -> Sort:
    if handler in (standard.GENERATOR, standard.SHARED_NUMBER) or isinstance(handler, standard.SmallHandler):
        return Sort(Role.SMALL)
    if handler.name == "iterator":
        return Sort(Role.SMALL, lenses.VIEW)
    is_readable = records.is_pure_python(cls) and not items.registered(cls) and handler.name != "weak"
    if not is_readable or handler in (processes.CHANNEL, processes.POOL, *tables.BUILDERS):
        return Sort(Role.NATIVE)
    is_plain = handler is envs.SPACE or handler is kinds.STATE_DICT
    return Sort(Role.DATA if is_plain else Role.UNIT, lenses.of_instance(cls))


def is_of_objects(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype == object
