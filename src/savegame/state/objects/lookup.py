"""Finds the classes and functions that a checkpoint names. A file never has a module imported or a function called."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import sys
import threading
import types
from collections.abc import Callable, Container, Iterable
from itertools import chain
from typing import Any

import numpy as np

from savegame.state.objects import bytecode, records, reductions
from savegame.state.objects.lineage import bases, class_name, imported, member, module_of, package, per_class
from savegame.state.objects.territory import is_users

_STANDARD_DATA = ("collections", "queue")  # the other classes of the standard library act on the process
_OF_LOGS = (
    *("logging:Formatter", "logging:Filter", "logging:LogRecord", "logging:PercentStyle", "logging:StrFormatStyle"),
    *("logging:StringTemplateStyle", "string:Template"),
)
_OPERATIONS = ("torch.nn.functional", "torch._C._nn", "torch._C._VariableFunctions")
_NAME, _QUALIFIED_NAME = (vars(type)[name].__get__ for name in ("__name__", "__qualname__"))  # past any metaclass
_FRESH: dict[str, Callable[[], Any]] = {
    "_thread:lock": threading.Lock,
    "_thread:RLock": threading.RLock,
    "threading:Event": threading.Event,
    "threading:Condition": threading.Condition,
    "multiprocessing.synchronize:Lock": multiprocessing.Lock,
    "multiprocessing.synchronize:RLock": multiprocessing.RLock,
    "multiprocessing.context:ForkContext": lambda: multiprocessing.get_context("fork"),
    "multiprocessing.context:SpawnContext": lambda: multiprocessing.get_context("spawn"),
    "multiprocessing.context:ForkServerContext": lambda: multiprocessing.get_context("forkserver"),
    "logging:RootLogger": logging.getLogger,
    "contextlib:nullcontext": contextlib.nullcontext,
}


class Classes:
    """The classes that saved objects may be built as.

    `given` are those that the program has shown. With `loaded`, so is any other that it has imported or defined, apart
    from the standard library's. Without it only classes that are data by declaration are looked for. `imports` are the
    modules that the program's own code would import later on.
    """

    def __init__(self, given: Iterable[type] = (), *, loaded: bool = False, imports: Iterable[str] = ()) -> None:
        self._given = {class_name(cls): cls for cls in (*records.NAMESPACES, *given)}
        self._loaded, self._imports = loaded, imports

    def find(self, name: str, kind: str, fields: Iterable[str] = ()) -> type | None:
        """Return the class called `name`, if it is at hand and still has this kind and these fields."""
        cls = self._given.get(name) or self._imported(name) or self._moved(name) or self._unnamed(name)
        if cls is None or not (reductions.has_setstate(cls) if kind == "native" else records.is_of_kind(cls, kind)):
            return None
        return None if kind == "namedtuple" and tuple(fields) != member(cls, "_fields") else cls

    def _imported(self, name: str) -> type | None:
        if self._loaded:
            load_module(name.partition(":")[0], self._imports)
        found = imported(name)
        return found if issubclass(type(found), type) and self.is_trusted(found) else None

    def is_trusted(self, cls: type) -> bool:
        if member(cls, "__del__") is not None and package(cls) != "gymnasium":
            return False
        if module_of(cls) == "builtins" and issubclass(cls, BaseException):
            return True
        return bool(records.record_kind(cls)) or (
            self._loaded and (not _is_standard(cls) or package(cls) in _STANDARD_DATA or class_name(cls) in _OF_LOGS)
        )

    def _moved(self, name: str) -> type | None:
        alike = [cls for known, cls in self._given.items() if known.partition(":")[2] == name.partition(":")[2]]
        return alike[0] if len(alike) == 1 else None

    def _unnamed(self, name: str) -> type | None:
        """Search all classes for one that no module has a name for, such as a function's own."""
        ending = name.rpartition(".")[2].rpartition(":")[2]
        alike = (cls for cls in (all_classes() if self._loaded else ()) if _NAME(cls) == ending)
        # A notebook cell that was run again has left older ones.
        return next((cls for cls in reversed(list(alike)) if class_name(cls) == name and self.is_trusted(cls)), None)


def all_classes() -> list[type]:
    found, level = dict[int, type](), [object]
    while level:
        below = list(chain.from_iterable(map(type.__subclasses__, level)))
        level = list(dict(zip(map(id, below), below, strict=True)).values())
        found.update(zip(map(id, level), level, strict=True))
    return list(found.values())


def qualified_names() -> set[str]:
    """Return the `__qualname__` of every class that exists now."""
    return set(map(_QUALIFIED_NAME, all_classes()))


def _is_standard(cls: type) -> bool:
    return package(cls) in sys.stdlib_module_names and not is_users(module_of(cls))


def env_modules() -> set[str]:
    """Return the modules that Gymnasium imports when one of its registered envs is made."""
    specs = getattr(sys.modules.get("gymnasium"), "registry", {}).values()
    points = (point for spec in specs for point in (spec.entry_point, spec.vector_entry_point))
    return {point.partition(":")[0] for point in points if isinstance(point, str)}


def is_env_module(module: str) -> bool:
    """Return True if a restore imports it when needed: that of a registered env, or one of Gymnasium's beside that."""
    known = env_modules()
    homes = {one.rpartition(".")[0] for one in known if one.startswith("gymnasium.envs.")}
    return module.rpartition(".")[0] in homes or any(f"{module}.".startswith(f"{one}.") for one in known)


def leading_to(module: str, imports: Iterable[str]) -> list[str]:
    """Return those of a program's `imports` that may load this module. One that ends in a dot begins a name."""
    if any(module == name or (name.endswith(".") and module.startswith(name)) for name in imports):
        return [module]
    return sorted(name for name in imports if name.partition(".")[0] == module.partition(".")[0] and name[-1] != ".")


def load_module(module: str, imports: Iterable[str]) -> None:
    """Import a module that the loop had imported, if the program's code or Gymnasium's registry names it."""
    for name in leading_to(module, imports) if module not in sys.modules else ():
        with contextlib.suppress(ImportError):
            __import__(name)
        if module in sys.modules:
            return
    if module not in sys.modules:
        for known in sorted(env_modules()):
            if module == known or module.startswith(f"{known}."):
                __import__(known)
    if module not in sys.modules and module.startswith("gymnasium.envs.") and is_env_module(module):
        with contextlib.suppress(ImportError):
            __import__(module)


def code_named(name: str, holders: Iterable[type], words: Container[str] = ()) -> Any:
    """Return the class or function of this name if a restore may put it into an object, or else None.

    That is any class outside the standard library, a function of the user's, one of torch's operations, a ufunc, or a
    function whose name is among the `words` of the program's own code. It is also a function that one of the `holders`,
    a base of one, or the module of either has a name for, and one of NumPy or their own library that their methods
    mention. A module, whose name ends in the colon, must be the user's, among the words, or of one of those libraries.
    """
    module, _, qualified = name.partition(":")
    top, classes = module.partition(".")[0], [base for cls in holders for base in bases(cls)]
    is_standard = top in sys.stdlib_module_names
    if not qualified:
        is_holders = not is_standard and top in ("numpy", *map(package, classes))
        return sys.modules.get(module) if is_users(module) or module in words or is_holders else None
    found, ending = _unwrapped(imported(name)), qualified.rpartition(".")[2]
    if issubclass(type(found), type):
        return found if not _is_standard(found) or package(found) in ("builtins", "typing", *_STANDARD_DATA) else None
    if (callable(found) and ending in words) or type(found) is np.ufunc:
        return found
    if module in ("torch", *_OPERATIONS):
        return _operation_named(qualified)
    if type(found) is types.FunctionType and is_users(module):
        return found
    if not callable(found) or is_standard:
        return None
    homes = [*classes, *(sys.modules[name] for name in set(map(module_of, classes)) & sys.modules.keys())]
    members = (value for home in homes for value in records.members_of(home).values())
    is_named = type(found) is types.FunctionType and any(found is _unwrapped(value) for value in members)
    readers = (cls for cls in classes if top in ("numpy", package(cls)) and top != "torch")
    is_own = str(getattr(found, "__module__", None)) == module  # and not one that the module has imported
    return found if is_named or (is_own and any(ending in _attributes_read_by(cls) for cls in readers)) else None


@per_class
def _attributes_read_by(cls: type) -> frozenset[str]:
    """Return those that its methods read, as in `self.convert = xp.asarray`."""
    methods = filter(None, map(bytecode.function_in, records.members_of(cls).values()))
    return frozenset(name for one in methods for name in bytecode.names_of(one.__code__, "LOAD_ATTR"))


def _unwrapped(member: Any) -> Any:
    return member.__func__ if type(member) is staticmethod else member


def _operation_named(qualified: str) -> Any:
    torch, ending = sys.modules.get("torch"), qualified.rpartition(".")[2]
    if torch is None or ending.startswith("_"):
        return None
    operations = (
        getattr(home, ending, None) for home in (torch.nn.functional, torch._C._nn, torch._C._VariableFunctions)
    )
    return next((one for one in operations if getattr(one, "__qualname__", None) == qualified), None)


def fresh_output(name: str) -> Any:
    """Return a new lock or the like for an object that is built anew, or None if `name` is of no such class."""
    return _FRESH[name]() if name in _FRESH else None


def has_fresh_output(name: str | None) -> bool:
    return name in _FRESH
