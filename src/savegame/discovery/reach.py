"""Follows a loop's variables into the user's code, and finds the variables that this code uses in turn.

The graph engine leaves functions, classes and modules alone, so their globals, closures and attributes are found here.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import importlib.util
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from operator import attrgetter, contains
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import is_immutable
from savegame.discovery import constants, search, settings
from savegame.discovery.labels import Numbering
from savegame.discovery.places import Attribute, Cell, Held, Key, Local, Location
from savegame.discovery.search import Below, Picked
from savegame.state.kinds import outputs
from savegame.state.kinds.base import MISSING, PROTOCOL, has_state_dict, is_method_of
from savegame.state.objects import pytrees, records, territory
from savegame.state.objects.bytecode import codes_in, words_in
from savegame.state.objects.frames import local_names
from savegame.state.objects.lineage import (
    bases,
    inherits,
    is_a,
    lineage,
    member,
    module_of,
    package,
    per_class,
    short_name,
)
from savegame.state.objects.territory import Owner

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
# Each of these leads on in a way of its own, and not by its attributes.
_FOLLOWED = (
    type,
    types.ModuleType,
    types.FunctionType,
    *_METHODS,
    functools.partial,
    property,
    staticmethod,
    classmethod,
)
_ENV_POOL = "envpool.EnvPoolMixin"
_ENVS = frozenset((_ENV_POOL, "gymnasium.Env", "gymnasium.VectorEnv"))
_STATELESS_BASES = ("builtins", "abc", "typing")
_SETTING_UP = ("__init__", "__post_init__", "load_state_dict")
_NOT_OF_A_CLASS = ("_abc_impl", "_is_protocol", "_field_defaults", "_fields")
_ALL = repeat(True)


class Reach:
    def __init__(self, frame: types.FrameType, exclude: tuple[str, ...]) -> None:
        self.places: dict[str, Location] = {}  # by label
        self.rebound: set[str] = set()  # the labels that some function assigns to
        self.excluded: dict[str, Location] = {}
        self.owners: dict[str, Any] = {}  # the user's modules, classes and functions, which may gain attributes
        self.shared: list[Cell] = []  # the cells of the loop's own variables
        self.declaring: list[tuple[search.Path, Any]] = []  # the objects of the user's classes with a `state_dict`
        self.stored = _stored_by(frame.f_code)  # the names of the attributes that the user's code assigns
        self.has_graph = False  # whether it replays a CUDA graph, which may use any variable
        self.has_env_pool = False  # whether compiled code steps one
        self._frame, self._exclude = frame, exclude
        self._locals = dict.fromkeys(local_names(frame))
        self._nested = set(map(id, codes_in(frame.f_code)))
        self.package = str(frame.f_globals.get("__name__")).partition(".")[0]
        self._search = search.Search()
        self._namespaces: list[dict[str, Any]] = []  # of each, the variables count that some code has a word for
        self._words = set(words_in(frame.f_code))
        self._steps: dict[int, list[_Step]] = {}  # by the `id` of a code
        self._cells: dict[int, str] = {}  # their labels, by `id`
        self._held = collections.deque[tuple[search.Path, Any]]()  # each is a variable, unless another leads to it
        self._reserved: set[str] = set()  # the labels of those
        self._labels, self._owner_labels = Numbering(), Numbering()

    def place_of(self, name: str) -> Location:
        """Return where a name in the loop has its value."""
        return Local(self._frame, name) if name in self._locals else Key(self._frame.f_globals, name)

    def add(self, label: str, place: Location) -> None:
        if label in self._exclude:
            self.excluded[label] = place
        elif label not in self.places:
            self.places[label] = place
            self._search.add(label, place.read())

    def add_import(self, name: str, namespace: dict[str, Any]) -> None:
        """Search a module that code in `namespace` imports. `name` begins with a dot for each relative level."""
        with suppress(ImportError):
            self._search.add(name, sys.modules.get(importlib.util.resolve_name(name, namespace.get("__package__"))))

    def follow(self) -> None:
        looked_up = 0
        while not self._search.is_done or self._held:
            self._search.run(constants.is_scalar_class, self._pick, self._visit)
            if (known := len(self._words) + len(self._namespaces)) > looked_up:
                looked_up = known
                for namespace in self._namespaces:
                    for name in sorted(self._words & namespace.keys()):
                        self._global(namespace, name)
            while self._held and self._search.is_done:
                path, value = self._held.popleft()
                if not self._search.has_met(value):
                    label = search.text_of(path)
                    self.add(self._unused(label) if label in self.places else label, Held(value))

    def _pick(self, cls: type, values: list[Any]) -> Picked:
        """Choose among objects of one class, without running Python for each unless it is code or an output."""
        if inherits(cls, _FOLLOWED):
            return Picked(visited=_ALL)
        if outputs.is_code_class(cls):  # one of Numba's holds its whole compiler
            return Picked(visited=_ALL) if package(cls) == "numba" else Picked(visited=_ALL, opened=_ALL)
        if _is_tensor_class(cls):
            return Picked(visited=map(attrgetter("_backward_hooks"), values))
        if cls is np.ndarray or cls is np.memmap or values[0] is MISSING or is_immutable(values[0]):
            return Picked()
        if outputs.is_file_class(cls) or settings.is_wiring(values[0]):
            return Picked(visited=_ALL, opened=[not settings.is_wiring(value) for value in values])
        if search.container_of(cls) is cls or not all(map(self._is_users_class, bases(cls))):
            return Picked(opened=_ALL)
        if is_method_of(cls, PROTOCOL[0]):
            return Picked(visited=_ALL, opened=_ALL)
        return Picked(visited=map(contains, map(records.dict_reader(cls), values), repeat(PROTOCOL[0])), opened=_ALL)

    def _visit(self, path: search.Path, value: Any) -> None:
        cls = type(value)
        self.has_graph |= is_a(value, "torch.CUDAGraph")
        if issubclass(cls, types.ModuleType):
            self._module(value)
        elif issubclass(cls, type):
            self._class(value)
        elif cls is types.FunctionType:
            self._function(value)
        elif inherits(cls, _METHODS):
            self._hold(Below(path, "__self__"), value.__self__)
            self._search.add(path, value.__func__ if cls is types.MethodType else None)
        elif issubclass(cls, functools.partial):
            function, args, keywords = _native_fields(functools.partial, value, "func", "args", "keywords")
            for key, inner in (("func", function), *enumerate(args), *keywords.items()):
                self._hold(Below(path, key), inner)
        elif inherits(cls, (property, staticmethod, classmethod)):
            for function in _functions_of(value):
                self._search.add(path, function)
        elif _is_tensor_class(cls):
            for hook in value._backward_hooks.values():
                self._search.add(path, hook)
        elif package(cls) == "numba":
            self._search.add(path, records.dict_of(value).get("__wrapped__"))
        else:
            self._object(path, value)

    def _object(self, path: search.Path, value: Any) -> None:
        if is_a(value, "tqdm.tqdm") and records.dict_of(value).get("iterable", MISSING) is None:
            self.add(
                search.text_of(Below(path, "n")), Attribute(value, "n")
            )  # the loop moves this bar, and may read it
        elif has_state_dict(value) and all(map(self._is_users_class, bases(type(value)))):
            if outputs.is_code(value) or not settings.is_wiring(value):
                self.declaring.append((path, value))

    def _is_users_class(self, cls: type) -> bool:
        return module_of(cls) in _STATELESS_BASES or self._is_users_module(module_of(cls))

    def _is_users_module(self, name: str) -> bool:
        module = sys.modules.get(name)
        return module is not None and self._is_users(records.dict_of(module))

    def _own(self, name: str, owner: Any) -> None:
        self.owners[self._owner_labels.unused(name, self.owners.__contains__)] = owner

    def _hold(self, path: search.Path, value: Any) -> None:
        if constants.is_constant(value) or settings.is_wiring(value):
            self._search.add(path, value)
            return
        self._held.append((path, value))
        if isinstance(path, str):
            self._reserved.add(path)

    def _hold_env(self, label: str, env: Any) -> None:
        """Hold an env, under the name that the script has for it, if it has one."""
        names = (name for name in (*self._locals, *self._frame.f_globals) if self.place_of(name).read() is env)
        if name := next(names, None):
            self.add(name, self.place_of(name))
        else:
            self._hold(self._unused(label), env)

    def _is_users(self, namespace: dict[str, Any]) -> bool:
        return namespace is self._frame.f_globals or territory.owner_of(namespace, [self.package]) is Owner.USER

    def _global(self, namespace: dict[str, Any], name: str) -> str:
        is_plain = namespace is self._frame.f_globals and name not in self._locals
        label = name if is_plain else f"{namespace.get('__name__')}.{name}"
        if not name.startswith("__"):
            self.add(label, Key(namespace, name))
        return label

    def _module(self, module: types.ModuleType) -> None:
        namespace = records.dict_of(module)
        is_folder = namespace.get("__file__") is None and "__path__" in namespace
        if self._is_users(namespace) or is_folder:
            self._namespaces.append(namespace)
            if namespace is not self._frame.f_globals:
                self._own(str(namespace.get("__name__")), module)

    def _class(self, cls: type) -> None:
        class_name, direct_bases = _native_fields(type, cls, "__name__", "__bases__")
        for base in direct_bases:
            self._search.add("", base)
        if not self._is_users_module(module_of(cls)) or inherits(cls, [enum.Enum]):
            return
        self._own(class_name, cls)
        for name, value in _named(records.members_of(cls)):
            if member(type(value), "__get__") is not None:
                self._search.add(name, value)
            elif not name.startswith("__") and name not in _NOT_OF_A_CLASS:
                self.add(self._unused(f"{class_name}.{name}"), Attribute(cls, name))

    def _function(self, function: types.FunctionType) -> None:
        name = function.__name__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_users(function.__globals__):
            self._library_function(function, [Cell(cell).read() for cell in cells.values()])
            return
        self._own(name, function)
        cells.pop("__class__", None)  # for super()
        cells.pop("__classdict__", None)  # for the annotations, which Python 3.14 evaluates late
        labels = {variable: self._cell(function, variable, cell) for variable, cell in cells.items()}
        for operation, argument in self._read(function):
            if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._global(function.__globals__, argument)
            elif operation == "STORE_GLOBAL":
                self.rebound.add(self._global(function.__globals__, argument))
            elif operation == "STORE_DEREF" and argument in labels:
                self.rebound.add(labels[argument])
            elif operation == "IMPORT_NAME":
                self.add_import(argument, function.__globals__)
        for key, value in (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()):
            self._hold(self._unused(f"{name}.default.{key}"), value)
        for key, value in _named(vars(function)):
            if key.startswith("__"):
                self._search.add(name, value)
            else:
                self.add(self._unused(f"{name}.{key}"), Key(vars(function), key))

    def _library_function(self, function: types.FunctionType, closed_over: list[Any]) -> None:
        """Search what a library's function holds. It may be a decorator around a function of the user's."""
        name, inner = function.__name__, [*closed_over, vars(function).get("__wrapped__")]
        if type(registry := vars(function).get("registry")) is types.MappingProxyType:  # of `singledispatch`
            inner += registry.values()
        for one in inner:
            if inherits(type(one), (types.FunctionType, types.MethodType)):
                self._search.add(name, one)
        for index, one in enumerate(held for cell in inner for held in (cell if type(cell) is tuple else [cell])):
            if pytrees.is_mutable(one):  # as under `nnx.cached_partial`
                self._hold(self._unused(f"{name}.{index}"), one)
            elif not _ENVS.isdisjoint(lineage(type(one))):  # as in the functions of EnvPool's `xla()`
                self.has_env_pool |= is_a(one, _ENV_POOL)
                self._hold_env(f"{name}.env", one)

    def _read(self, function: types.FunctionType) -> list[_Step]:
        """Note the words of its code, and return the steps that name a variable. Many closures share one code."""
        code = function.__code__
        if id(code) not in self._steps:
            self._steps[id(code)] = list(_steps_of(code))
            self._words.update(words_in(code))
            self.stored |= set() if function.__name__ in _SETTING_UP else _stored_by(code)
        return self._steps[id(code)]

    def _cell(self, function: types.FunctionType, name: str, cell: types.CellType) -> str:
        is_nested = id(function.__code__) in self._nested
        if is_nested and name in self._locals and self.place_of(name).read() is Cell(cell).read():
            self.add(name, self.place_of(name))
            self.shared.append(Cell(cell))
            return name
        if id(cell) not in self._cells:
            self._cells[id(cell)] = self._unused(f"{function.__name__}.{name}")
            self.add(self._cells[id(cell)], Cell(cell))
        return self._cells[id(cell)]

    def _unused(self, label: str) -> str:
        return self._labels.unused(label, lambda one: one in self.places or one in self._reserved)


class _Step(NamedTuple):
    operation: str
    name: str


def _steps_of(code: types.CodeType) -> Iterator[_Step]:
    steps = [one for inner in codes_in(code) for one in dis.get_instructions(inner) if one.opcode != dis.EXTENDED_ARG]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":  # the two steps before it load its level and its names
            yield _Step(step.opname, "." * steps[index - 2].argval + step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "STORE_DEREF"):
            yield _Step(step.opname, step.argval)


def _stored_by(code: types.CodeType) -> set[str]:
    """Return the attributes that this code assigns, apart from the functions and classes that it defines."""
    return {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_ATTR"}


@per_class
def _is_tensor_class(cls: type) -> bool:
    """Return False for a subclass, which may have attributes that matter."""
    return short_name(cls) in ("torch.Tensor", "torch.Parameter") and "torch.Tensor" in lineage(cls)


def _native_fields(base: type, value: Any, *names: str) -> list[Any]:
    """Return what a built-in class keeps under these names, whatever the value's own class puts in front of that."""
    return [member(base, name).__get__(value) for name in names]


def _functions_of(descriptor: Any) -> list[Any]:
    if issubclass(type(descriptor), property):
        return _native_fields(property, descriptor, "fget", "fset")
    return _native_fields(
        staticmethod if issubclass(type(descriptor), staticmethod) else classmethod, descriptor, "__func__"
    )


def _named(namespace: dict[Any, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in namespace.items() if type(name) is str]
