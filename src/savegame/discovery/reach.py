"""Follows a loop's variables into the user's code, and finds the variables that this code uses in turn.

The graph engine leaves functions, classes and modules alone, so their globals, closures and attributes are found here.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from savegame.arrays import is_array
from savegame.discovery import settings
from savegame.discovery.places import Attribute, Cell, Held, Key, Local, Place
from savegame.state import outputs, pytrees
from savegame.state.formulas import words_in
from savegame.state.frames import local_names
from savegame.state.handlers.base import MISSING, has_state_dict
from savegame.state.lineage import class_of, is_a, lineage

_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parent.parent) + os.sep, "<frozen")
_ROWS = 256  # of a longer sequence, the first so many stand for all
_SEQUENCES = (list, tuple, collections.deque)
_CACHED: Any = type(functools.cache(len))
_ENV_POOL = "envpool.EnvPoolMixin"
_ENVS = frozenset((_ENV_POOL, "gymnasium.Env", "gymnasium.VectorEnv"))
_STATELESS_BASES = ("builtins", "abc", "typing")
_SETTING_UP = ("__init__", "__post_init__", "load_state_dict")
_NOT_OF_A_CLASS = ("_abc_impl", "_is_protocol", "_field_defaults", "_fields")


class Reach:
    def __init__(self, frame: types.FrameType, exclude: tuple[str, ...]) -> None:
        self.places: dict[str, Place] = {}  # by label
        self.rebound: set[str] = set()  # the labels that some function assigns to
        self.excluded: set[str] = set()
        self.owners: dict[str, Any] = {}  # the user's modules, classes and functions, which may gain attributes
        self.caches: dict[str, Any] = {}  # the user's functions under `functools.cache`
        self.declaring: dict[str, Any] = {}  # the objects of the user's classes that have a `state_dict`
        self.stored = _stored_by(frame.f_code)  # the names of the attributes that the user's code assigns
        self.has_graph = False  # whether it replays a CUDA graph, which may use any variable
        self.has_env_pool = False  # whether compiled code steps one
        self._frame, self._exclude = frame, exclude
        self._locals = local_names(frame)
        self._package = str(frame.f_globals.get("__name__")).partition(".")[0]
        self._seen: dict[int, Any] = {}
        self._namespaces: list[dict[str, Any]] = []  # of each, the variables count that some code has a word for
        self._words = set(words_in(frame.f_code))
        self._held: dict[str, Any] = {}
        self._unvisited: collections.deque[tuple[str, Any]] = collections.deque()

    def place_of(self, name: str) -> Place:
        """Of a name in the loop."""
        return Local(self._frame, name) if name in self._locals else Key(self._frame.f_globals, name)

    def add(self, label: str, place: Place) -> None:
        if label in self._exclude:
            self.excluded.add(label)
        elif label not in self.places:
            self.places[label] = place
            self._unvisited.append((label, place.read()))

    def add_import(self, name: str, namespace: dict[str, Any]) -> None:
        """`name` begins with a dot for each level of a relative import, which code in `namespace` makes."""
        with suppress(ImportError):
            module = sys.modules.get(importlib.util.resolve_name(name, namespace.get("__package__")))
            self._unvisited.append((name, module))

    def follow(self) -> None:
        while self._unvisited or self._held:
            while self._unvisited:
                self._visit(*self._unvisited.popleft())
            for namespace in self._namespaces:
                for name in sorted(self._words & namespace.keys()):
                    self._global(namespace, name)
            while self._held and not self._unvisited:
                label = next(iter(self._held))
                if id(value := self._held.pop(label)) not in self._seen:  # no variable leads to it
                    self.add(label, Held(value))

    def _visit(self, label: str, value: Any) -> None:
        if value is MISSING or id(value) in self._seen or settings.is_constant(value):
            return
        self._seen[id(value)] = value
        self.has_graph |= is_a(value, "torch.CUDAGraph")
        if type(value) is _CACHED and self._is_users(getattr(value.__wrapped__, "__globals__", {})):
            self.caches[label] = value
        if isinstance(value, types.ModuleType):
            self._module(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            self._hold(f"{label}.__self__", value.__self__)
            self._unvisited.append((label, getattr(value, "__func__", None)))
        elif isinstance(value, functools.partial):
            for key, inner in (("func", value.func), *enumerate(value.args), *value.keywords.items()):
                self._hold(f"{label}.{key}", inner)
        elif isinstance(value, property):
            self._unvisited += ((label, value.fget), (label, value.fset))
        elif isinstance(value, staticmethod | classmethod):
            self._unvisited.append((label, value.__func__))
        elif is_a(value, "tqdm.tqdm") and getattr(value, "iterable", MISSING) is None:
            self.add(f"{label}.n", Attribute(value, "n"))  # the loop moves this bar itself, and may read it
        elif is_array(value):
            self._unvisited += ((label, hook) for hook in (getattr(value, "_backward_hooks", None) or {}).values())
        elif outputs.is_code(value) or not settings.is_wiring(value):
            self._unvisited.append((label, type(value)))
            self._unvisited += ((f"{label}.{key}", inner) for key, inner in _contents(value))
            if has_state_dict(value) and all(map(self._is_users_class, type(value).__mro__)):
                self.declaring[label] = value

    def _is_users_class(self, cls: type) -> bool:
        module = sys.modules.get(cls.__module__)
        return cls.__module__ in _STATELESS_BASES or (module is not None and self._is_users(vars(module)))

    def _own(self, owner: Any) -> None:
        label = owner.__name__
        while label in self.owners:
            label += "'"
        self.owners[label] = owner

    def _hold(self, label: str, value: Any) -> None:
        if settings.is_constant(value) or settings.is_wiring(value):
            self._unvisited.append((label, value))
        else:
            self._held[label] = value

    def _hold_env(self, label: str, env: Any) -> None:
        """Under the name that the script has for it, if it has one."""
        names = (name for name in (*self._locals, *self._frame.f_globals) if self.place_of(name).read() is env)
        if name := next(names, None):
            self.add(name, self.place_of(name))
        else:
            self._hold(self._unused(label), env)

    def _is_users(self, namespace: dict[str, Any]) -> bool:
        if namespace is self._frame.f_globals or str(namespace.get("__name__")).partition(".")[0] == self._package:
            return True
        file = namespace.get("__file__")
        if not isinstance(file, str) or file.startswith(_LIBRARIES) or f"-packages{os.sep}" in file:
            return False
        return not _is_installed(file, str(namespace.get("__name__")))

    def _global(self, namespace: dict[str, Any], name: str) -> str:
        is_plain = namespace is self._frame.f_globals and name not in self._locals
        label = name if is_plain else f"{namespace.get('__name__')}.{name}"
        if not name.startswith("__"):
            self.add(label, Key(namespace, name))
        return label

    def _module(self, module: types.ModuleType) -> None:
        namespace = vars(module)
        is_folder = namespace.get("__file__") is None and "__path__" in namespace
        if self._is_users(namespace) or is_folder:
            self._namespaces.append(namespace)
            if namespace is not self._frame.f_globals:
                self._own(module)

    def _class(self, cls: type) -> None:
        self._unvisited += (("", base) for base in cls.__bases__)
        module = sys.modules.get(cls.__module__)
        if module is None or not self._is_users(vars(module)) or issubclass(cls, enum.Enum):
            return
        self._own(cls)
        for name, value in list(vars(cls).items()):
            if hasattr(type(value), "__get__"):
                self._unvisited.append((name, value))
            elif not name.startswith("__") and name not in _NOT_OF_A_CLASS:
                self.add(self._unused(f"{cls.__name__}.{name}"), Attribute(cls, name))

    def _function(self, function: types.FunctionType) -> None:
        code, name = function.__code__, function.__name__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_users(function.__globals__):  # it may be a decorator around a function that is
            inner = [*(Cell(cell).read() for cell in cells.values()), vars(function).get("__wrapped__")]
            if isinstance(registry := vars(function).get("registry"), types.MappingProxyType):  # of `singledispatch`
                inner += registry.values()
            self._unvisited += ((name, one) for one in inner if isinstance(one, types.FunctionType | types.MethodType))
            for index, one in enumerate(held for cell in inner for held in (cell if type(cell) is tuple else [cell])):
                if pytrees.is_mutable(one):  # as under `nnx.cached_partial`
                    self._hold(self._unused(f"{name}.{index}"), one)
                elif not _ENVS.isdisjoint(lineage(class_of(one))):  # as in the functions of EnvPool's `xla()`
                    self.has_env_pool |= is_a(one, _ENV_POOL)
                    self._hold_env(f"{name}.env", one)
            return
        self._own(function)
        self._words.update(words_in(code))
        self.stored |= set() if name in _SETTING_UP else _stored_by(code)
        cells.pop("__class__", None)  # for super()
        labels = {variable: self._cell(function, variable, cell) for variable, cell in cells.items()}
        steps = [one for inner in _codes(code) for one in dis.get_instructions(inner) if one.opcode != dis.EXTENDED_ARG]
        for index, instruction in enumerate(steps):
            operation, argument = instruction.opname, instruction.argval
            if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._global(function.__globals__, argument)
            elif operation == "STORE_GLOBAL":
                self.rebound.add(self._global(function.__globals__, argument))
            elif operation == "STORE_DEREF" and argument in labels:
                self.rebound.add(labels[argument])
            elif operation == "IMPORT_NAME":  # the two steps before it load its level and its names
                self.add_import("." * steps[index - 2].argval + argument, function.__globals__)
        for key, value in (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()):
            self._hold(self._unused(f"{name}.default.{key}"), value)
        for key, value in vars(function).items():
            if key.startswith("__"):
                self._unvisited.append((name, value))
            else:
                self.add(self._unused(f"{name}.{key}"), Key(vars(function), key))

    def _cell(self, function: types.FunctionType, name: str, cell: types.CellType) -> str:
        is_nested = any(code is function.__code__ for code in _codes(self._frame.f_code))
        if is_nested and name in self._locals and self.place_of(name).read() is Cell(cell).read():
            self.add(name, self.place_of(name))
            return name
        for label, place in self.places.items():
            if isinstance(place, Cell) and place.cell is cell:
                return label
        self.add(label := self._unused(f"{function.__name__}.{name}"), Cell(cell))
        return label

    def _unused(self, label: str) -> str:
        while label in self.places or label in self._held:
            label += "'"
        return label


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _stored_by(code: types.CodeType) -> set[str]:
    """Not by the functions and classes that it defines."""
    return {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_ATTR"}


@functools.cache
def _is_installed(file: str, module: str) -> bool:
    """Whether pip put it there, as `pip install --target` does outside site-packages."""
    top, parents = module.partition(".")[0], Path(file).parents
    root = next((folder.parent for folder in parents if folder.name == top), parents[0])
    return any(root.glob(f"{top}-*.dist-info"))


def _contents(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        pairs = enumerate(list(dict.items(value)))
        yield from ((key if type(key) is str else index, inner) for index, (key, inner) in pairs)
    elif isinstance(value, _SEQUENCES):
        yield from zip(range(_ROWS), value, strict=False)
    yield from settings.attributes_of(value).items()
