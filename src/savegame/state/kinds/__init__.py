"""The registry: the one place that says which kind a class has. A class that has none makes a gap.

A *facet* is one side of a live object, saved on its own (`base.py`).
"""

from __future__ import annotations

import collections
import types
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from savegame.format.graph import Node
from savegame.saved.parts import Part
from savegame.state import items
from savegame.state.kinds import (
    envs,
    functions,
    genesis,
    iterators,
    jax,
    loaders,
    log_files,
    loggers,
    modules,
    numpy_subclasses,
    optimizers,
    outputs,
    processes,
    reducible,
    standard,
    suspended,
    tables,
    tensors,
    warp,
)
from savegame.state.kinds.base import (
    MISSING,
    PROTOCOL,
    Accepts,
    AttrsHandler,
    Facet,
    Handler,
    Kind,
    RegisteredHandler,
    has_state_dict,
    is_method_of,
)
from savegame.state.kinds.envs import layers
from savegame.state.kinds.simulators import catalogue
from savegame.state.kinds.simulators.handler import REPLAYED
from savegame.state.objects import pytrees, records, reductions, values
from savegame.state.objects.lineage import inherits, lineage, member, per_class, short_name

STATE_DICT = Handler()
PLAIN_OBJECT = Kind("record", Accepts.GAPS)
CODE, OUTPUT, POINTER = Kind("code"), Kind("output"), Kind("pointer")

LEARNER = Kind("record", refine=lambda value: CODE if outputs.has_own_run(value) else PLAIN_OBJECT)
REDUCIBLE = Kind(
    "unknown", refine=lambda value: reducible.HANDLER if reductions.reduction_of(value) else unknown(type(value))
)

_ATTRS = AttrsHandler()
_VALUE = Kind("value")
_UNKNOWN = (
    "is a %s, whose state cannot be read, so it starts anew at a restart. If it has state, give its class to "
    "savegame.register(). If not, leave it out (with --exclude, under `savegame run`)"
)
_FUTURE = "is a Future that has no result. Wait for it before the pass ends, or exclude it if its result is not used"
_FORMS: dict[str, Iterable[type]] = {
    **{cls.__name__: [cls] for cls in (bool, int, float, str, bytes, bytearray)},
    "none": [type(None)],
    "sequence": [list, tuple, set, frozenset, collections.deque],
    "dict": [dict, *records.DICTS.values()],
    "array": [np.ndarray, np.memmap],
    "pointer": [weakref.ref, *weakref.ProxyTypes],
    "part": [Part],
    "stand-in": [records.Record],
}
_BUILT_IN = {id(cls): Kind(form) for form, classes in _FORMS.items() for cls in classes}
_BUILT_IN[id(types.CellType)] = functions.CELL
_BUILT_IN |= dict.fromkeys(map(id, functions.VIEWS), functions.VIEW)


def kind_of(value: Any) -> Kind:
    kind = kind_of_class(type(value))
    return kind if kind.refine is None else kind.refine(value)


def kind_of_class(cls: type) -> Kind:
    """Return the kind of a class's objects. If it has `refine`, that gives the kind of each."""
    if kind := _BUILT_IN.get(id(cls)):
        return kind
    if entry := items.registered(cls):
        return RegisteredHandler(entry)
    if catalogue.declared(cls) and not layers.is_env_class(cls):
        return REPLAYED
    return (_of_pytree if pytrees.is_node(cls) else _of_class)(cls)


def _look_up(cls: type) -> Kind:
    """Return the kind from the first entry that knows the class."""
    return next(kind for entry in _ENTRIES if (kind := entry(cls)) is not None)


# A class may be registered with JAX after it was first seen.
_of_class, _of_pytree = per_class(_look_up), per_class(_look_up)


def _ours(cls: type) -> Kind | None:
    if inherits(cls, [Facet]):
        return Kind("object", refine=lambda facet: facet)
    if inherits(cls, [items.Attrs]):
        return _ATTRS
    return Kind("wrapper") if inherits(cls, [items.Wrapper]) else None


def _simulator(cls: type) -> Kind | None:
    return REPLAYED if catalogue.is_other_simulator(cls) else None


def _reducible(cls: type) -> Kind | None:
    return REDUCIBLE if data_kind(cls).form == "unknown" and reductions.has_setstate(cls) else None


def _by_protocol(cls: type) -> Kind | None:
    return STATE_DICT if all(is_method_of(cls, name) for name in PROTOCOL) else None


def _of_library(find: Callable[[type], Kind | None], cls: type) -> Kind | None:
    """Ask a library's entry. Where that looks at each object and does not take one, the later entries decide."""
    kind = find(cls)
    if kind is None or (refine := kind.refine) is None:
        return kind
    other = _by_protocol(cls) or data_kind(cls)
    return Kind(kind.form, refine=lambda value: refine(value) or (other.refine(value) if other.refine else other))


@per_class
def data_kind(cls: type) -> Kind:
    """Return the kind that a class has if no handler takes it."""
    if inherits(cls, [np.generic]):
        return Kind("scalar")
    if records.record_kind(cls) == "enum":
        return Kind("enum")
    if inherits(cls, [type]):
        return Kind("code", refine=lambda value: _VALUE if values.is_scalar_type(value) else CODE)
    if values.is_value_class(cls):
        return _VALUE
    return _live_kind(cls) or _container_kind(cls) or _record_kind(cls) or unknown(cls)


def _live_kind(cls: type) -> Kind | None:
    if "concurrent.Future" in lineage(cls):
        return Kind("unknown", reason=_FUTURE)
    if "multiprocessing.ThreadPool" in lineage(cls):
        return None
    if outputs.is_loader_class(cls):
        return Kind("loader")
    if outputs.is_file_class(cls):
        return Kind("output", refine=lambda file: OUTPUT if outputs.is_open_for_writing(file) else unknown(cls))
    if inherits(cls, [dict]) and not outputs.is_output_class(cls):
        return None  # it may be callable, and still holds entries
    if outputs.is_code_class(cls):
        return Kind("code", refine=lambda code: POINTER if outputs.is_method(code) else CODE)
    return OUTPUT if outputs.is_output_class(cls) else None


def _container_kind(cls: type) -> Kind | None:
    if inherits(cls, [dict]):
        return Kind("dict")
    is_container = inherits(cls, records.CONTAINERS.values()) and member(cls, "n_sequence_fields") is None
    return Kind("sequence") if is_container and records.record_kind(cls) is None else None


def _record_kind(cls: type) -> Kind | None:
    declared = records.record_kind(cls)
    if declared is None and not outputs.is_plain_class(cls):
        return None
    if pytrees.is_node(cls):  # its static fields are saved like its children, so that a change to one is not lost
        role = pytrees.role_of(cls)
        accepts = Accepts.DATA if declared == "namedtuple" and role is None else Accepts.CODE
        return Kind("record", accepts, role, frozen=pytrees.is_value(cls))
    return Kind("record") if declared else PLAIN_OBJECT


def unknown(cls: type) -> Kind:
    return Kind("unknown", reason=_UNKNOWN % short_name(cls))


_LIBRARIES = (
    *(modules, optimizers, tensors, jax, warp, genesis, envs),
    *(standard, iterators, loaders, processes, tables, numpy_subclasses),
)
_ENTRIES: tuple[Callable[[type], Kind | None], ...] = (
    _ours,
    *(partial(_of_library, library.kind_of) for library in _LIBRARIES),
    _by_protocol,
    _simulator,
    _reducible,
    data_kind,
)
_BUILDING = (
    *(tensors, jax, standard, iterators, functions, suspended),
    *(loaders, log_files, loggers, tables, numpy_subclasses, reducible),
)
_BUILDERS = {handler.name: handler for module in _BUILDING for handler in module.BUILDERS}


def handler_of(value: Any, *, in_env: bool = False) -> Handler | None:
    """Return the value's handler, or None if it is plain data, code, an output or unknown."""
    kind = kind_of(value)
    if isinstance(kind, Handler):
        return None if in_env and kind is envs.SPACE else kind
    return STATE_DICT if kind.form in ("record", "dict", "unknown") and has_state_dict(value) else None


def builder_of(node: Node, live: Any = MISSING) -> Callable[[Any], Any] | None:
    """Return what builds a saved object from its state, if it is of a kind that needs no live one."""
    if node.kind in (RegisteredHandler.name, "declared"):
        entry = items.REGISTRY.get(node.class_name)
        return None if entry is None else RegisteredHandler(entry).builder(node, live)
    handler = building_handler(node)
    return None if handler is None else handler.builder(node, live)


def building_handler(node: Node) -> Handler | None:
    return _BUILDERS.get(node.head["kind"])


def is_live_object(value: Any, *, in_env: bool = False) -> bool:
    """Return True if the value has a handler that fills it in place, as a module or an env has."""
    handler = handler_of(value, in_env=in_env)
    return handler is not None and not handler.builds
