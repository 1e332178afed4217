"""Finds the libraries that a class's code uses, and the ints that are addresses.

An object whose code calls a native library may keep its state there, with only a number to show for it.
"""

from __future__ import annotations

import bisect
import contextlib
import importlib.machinery
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from savegame.state.objects import bytecode, records, territory
from savegame.state.objects.lineage import bases, lineage, module_of, package, per_class, short_name
from savegame.state.objects.territory import Owner

# Their native functions only compute or draw. What state they have is in objects, which a capture meets.
STATELESS = frozenset(
    (
        *("scipy", "cv2", "PIL", "pygame", "shapely", "skimage", "sklearn", "pandas", "matplotlib", "imageio", "yaml"),
        *("tree", "optree", "lxml", "psutil", "xxhash", "zstandard", "orjson", "regex", "pydantic_core", "h5py"),
        *("dm_control", "dm_env", "gym", "pettingzoo", "glfw", "OpenGL", "pyglet", "networkx", "einops"),
    )
)
_FOREIGN = frozenset(("ctypes.CDLL", "_ctypes.CFuncPtr", "_ctypes.PyCFuncPtr", "_cffi_backend.Lib", "cffi.FFI"))
_LOADING = frozenset(("CDLL", "PyDLL", "cdll", "windll", "LoadLibrary", "load_library", "from_address", "dlopen"))
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_LOWEST_ADDRESS = 1 << 20


class Uses(NamedTuple):
    libraries: frozenset[str] = frozenset()  # the packages that the code names, other than its own
    natives: frozenset[str] = frozenset()  # those whose native functions it calls, and that may keep state


def is_foreign(cls: type) -> bool:
    """Return True for a library that ctypes or cffi has loaded, and for its functions."""
    return not _FOREIGN.isdisjoint(lineage(cls))


@per_class
def used_by(cls: type) -> Uses:
    """Follow the methods of a class through the user's code and that of its own package."""
    written = [base for base in bases(cls) if not _is_known(module_of(base))]
    return _Search({package(base) for base in written}).run(written)


def libraries_named_by(cls: type) -> frozenset[str]:
    """Return the packages that the methods of one class name, whoever wrote it."""
    return _Search({package(cls)}).run([cls]).libraries


def _is_known(module: str) -> bool:
    return module.partition(".")[0] in STATELESS or territory.owner_of_module(module) is Owner.PLATFORM


def _is_extension(module: str) -> bool:
    return str(records.dict_of(sys.modules.get(module)).get("__file__")).endswith(_EXTENSIONS)


class _Search:
    def __init__(self, own: set[str]) -> None:
        self._own, self._met = own, set[int]()
        self._libraries, self._natives = set[str](), set[str]()
        self._waiting: list[Any] = []  # functions and classes

    def run(self, classes: Iterable[type]) -> Uses:
        self._waiting += classes
        while self._waiting:
            code = self._waiting.pop()
            if id(code) in self._met:
                continue
            self._met.add(id(code))
            if type(code) is types.FunctionType:
                self._function(code)
                continue
            for value in (*records.members_of(code).values(), *bases(code)[1:]):
                self._value(bytecode.function_in(value) or value, set())
        return Uses(frozenset(self._libraries), frozenset(self._natives))

    def _function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        words = set(bytecode.words_in(code))
        values = [namespace[name] for name in bytecode.globals_of(code) & namespace.keys()]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                values.append(cell.cell_contents)
        for name in filter(None, bytecode.names_of(code, "IMPORT_NAME")):
            if name in sys.modules:
                values.append(sys.modules[name])
            elif name.partition(".")[0] not in self._own:
                self._libraries.add(name.partition(".")[0])
        for value in values:
            self._value(value, words)

    def _value(self, value: Any, words: set[str]) -> None:
        """Look for native code behind a value.

        `words` are those of the code that names it, which may be names of its attributes.
        """
        cls = type(value)
        if is_foreign(cls):
            self._natives.add(package(cls).lstrip("_"))
        elif issubclass(cls, types.ModuleType):
            self._module(value, words)
        elif cls is types.FunctionType:
            self._follow(territory.name_of(value.__globals__), value)
        elif issubclass(cls, type):
            self._natives.update(["ctypes"] if is_foreign(value) else [])
            self._follow(module_of(value), value)
        elif cls is types.BuiltinFunctionType or short_name(cls).endswith(".cython_function_or_method"):
            self._native(str(value.__module__ or "builtins"))
        else:
            self._follow(module_of(cls), cls)

    def _follow(self, module: str, code: Any) -> None:
        is_ours = module.partition(".")[0] in self._own or territory.is_users(module)
        if is_ours and not _is_extension(module):
            self._waiting.append(code)
        elif module:
            self._libraries.add(module.partition(".")[0])

    def _native(self, module: str) -> None:
        self._libraries.add(module.partition(".")[0])
        if not _is_known(module):
            self._natives.add(module.partition(".")[0])

    def _module(self, module: types.ModuleType, words: set[str], above: tuple[Any, ...] = ()) -> None:
        namespace = records.dict_of(module)
        name = territory.name_of(namespace)
        if name in ("ctypes", "numpy.ctypeslib") and not _LOADING.isdisjoint(words):
            self._natives.add("ctypes")
        if _is_extension(name):
            return self._native(name)
        if name.partition(".")[0] not in self._own and not territory.is_users(name):
            self._libraries.add(name.partition(".")[0])
            if _is_known(name):
                return None
        for value in (namespace[word] for word in words & namespace.keys()):
            if not issubclass(type(value), types.ModuleType):
                self._value(value, words)
            elif value not in (*above, module):
                self._module(value, words, (*above, module))
        return None


class Addresses:
    """Tells whether an int points into this process's memory. The map of that is read once, and only if needed."""

    def __init__(self) -> None:
        self._edges: list[int] | None = None

    def __contains__(self, value: Any) -> bool:
        if type(value) is not int or value < _LOWEST_ADDRESS or value % 4:
            return False
        if self._edges is None:
            self._edges = _mapped()
        return bisect.bisect_right(self._edges, value) % 2 == 1

    def are_in(self, value: Any) -> bool:
        """Return True for an address, and for a list, a tuple or a dict that has one."""
        if type(value) in (list, tuple, dict):
            return any(map(self.__contains__, [*value, *value.values()] if type(value) is dict else list(value)))
        return value in self


def _mapped() -> list[int]:
    """Return the start and the end of each range of mapped memory, in order."""
    try:
        with open("/proc/self/maps", "rb") as file:
            return [int(edge, 16) for line in file for edge in line.partition(b" ")[0].split(b"-")]
    except OSError:  # then all that a 64-bit process could have
        return [1 << 32, 1 << 47]
