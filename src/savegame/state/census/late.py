"""The user's modules that are first imported during the loop. A census takes each in as its import ends."""

from __future__ import annotations

import importlib
import linecache
import os
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import xxhash

from savegame.format.paths import join
from savegame.state.census.sorts import Role, sort_of
from savegame.state.global_random import read_generators
from savegame.state.kinds import outputs
from savegame.state.objects import bytecode, records, territory

_IMPORTING = frozenset(("import_module", "__import__", "register"))  # with these, code may take a text for a module


Codes = Iterable[tuple[types.CodeType, dict[str, Any]]]  # each with its globals


def imports_in(codes: Codes, words: set[str]) -> set[str]:
    """Return the modules that this code may import, and that are not loaded yet."""
    return {name for name in _named_in(codes, words) if name and name not in sys.modules}


def users_modules_in(codes: Codes, words: set[str]) -> list[str]:
    """Return the user's modules that this code may import, and that are loaded already."""
    return sorted(name for name in _named_in(codes, words) if name != "__main__" and territory.is_users(name))


def _named_in(codes: Codes, words: set[str]) -> set[str]:
    found = set[str]()
    for code, namespace in codes:
        if named := list(bytecode.names_of(code, "IMPORT_NAME")):
            package = namespace.get("__package__") or ""
            above = [package.rsplit(".", level)[0] for level in range(package.count(".") + 1)] if package else []
            named += [join(home, name) for home in above for name in named]
            parts = list(bytecode.names_of(code, "IMPORT_FROM"))
            found.update(named, (join(name, part) for name in named for part in parts))
    if not _IMPORTING.isdisjoint(words):
        texts = (word.partition(":")[0] for word in words)
        found.update(text for text in texts if text.replace(".", "_").isidentifier() and text[0] != ".")
    return found


def may_have_state(name: str) -> bool:
    """Return True if a module has values that can change, or functions that assign its variables."""
    for key, value in list(records.dict_of(sys.modules[name]).items()):
        if type(value) is types.FunctionType and any(bytecode.names_of(value.__code__, "STORE_GLOBAL")):
            return True
        if not key.startswith("__") and not outputs.stays_live(value) and not _is_constant(value):
            return True
    return False


def digest_of_source(names: list[str]) -> str:
    files = (records.dict_of(sys.modules.get(name)).get("__file__") for name in names)
    return xxhash.xxh3_64_hexdigest(ascii([linecache.getlines(str(file)) for file in files]).encode())


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return sort_of(type(value), value).role is Role.CONSTANT


class ImportListener(Protocol):
    def take_late(self, names: list[str], generators: Any) -> None:
        """Hear of the user's modules that one import has loaded, of which the outermost is the last.

        If it drew from the global generators, `generators` has their states from before.
        """


class _Loading(threading.local):
    def __init__(self) -> None:
        self.depth, self.names = 0, list[str]()
        self.generators: Any = None


_listeners: weakref.WeakSet[ImportListener] = weakref.WeakSet()
_loading, _lock = _Loading(), threading.RLock()
_load = importlib._bootstrap._load_unlocked  # type: ignore[attr-defined]


def listen(listener: ImportListener) -> None:
    """Tell `listener` of later imports.

    Python has no hook for the end of an import, so this wraps the function that runs a module.
    """
    importlib._bootstrap._load_unlocked = _load_and_tell  # type: ignore[attr-defined]
    _listeners.add(listener)


def _load_and_tell(spec: Any) -> Any:
    namespace = {"__name__": spec.name, "__file__": spec.origin if spec.has_location else None}
    is_heard = bool(_listeners) and territory.owner_of(namespace) is territory.Owner.USER
    with _as_one_import():
        if is_heard and _loading.generators is None:
            _loading.generators = read_generators()
        module = _load(spec)
        _loading.names += [spec.name] if is_heard else []
    return module


@contextmanager
def _as_one_import() -> Iterator[None]:
    _loading.depth += 1
    try:
        yield
    finally:
        _loading.depth -= 1
        if not _loading.depth and _loading.generators is not None:
            names, before, _loading.names, _loading.generators = _loading.names, _loading.generators, [], None
            has_drawn = not before.items() <= read_generators().items()
            with _lock:
                for listener in list(_listeners) if names else ():
                    listener.take_late(names, before if has_drawn else None)


@contextmanager
def put_off() -> Iterator[None]:
    """Keep every census from growing during the block."""
    with _lock, _as_one_import():
        yield


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
