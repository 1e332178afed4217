"""Finds the files that this process has open for writing, and hears of those that it opens later.

Only Python's own file objects can be logs. Of native code, it hears of `torch.save`, SQLite and h5py.
"""

from __future__ import annotations

import builtins
import functools
import gc
import io
import logging
import multiprocessing
import os
import pathlib
import pkgutil
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from savegame.state.objects import records, territory
from savegame.state.objects.lineage import module_of

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_LAYERS = (io.TextIOWrapper, *_BUFFERS, io.FileIO)  # from the outermost
_COMPRESSORS = ("gzip", "bz2", "lzma", "compression")  # their files are whole only when they are closed
_CONTAINERS = ("zipfile", "tarfile", "wave", "dbm", "mailbox", "tempfile")  # their files are no logs
# These open the files of a framework or of the script, not savegame's.
_FOR_OTHERS = ("savegame.integrations.lightning._loggers", "savegame.state.kinds.log_files")
_PASSING_ON = ("pathlib", "genericpath", __name__)
_TORCH_WRITER = "_open_zipfile_writer"  # of `torch.serialization`. It opens a path in native code.


class Opened(NamedTuple):
    """A regular file that is open for writing."""

    file: Any  # the outermost layer
    raw: io.FileIO
    status: os.stat_result
    is_compressed: bool = False

    @property
    def appends(self) -> bool:
        return "a" in self.raw.mode


class Observer:
    """Hears of the calls of `open` that are not savegame's own, between `watch` and `unwatch`."""

    def redirect(self, path: str, mode: str) -> str:
        """Return the path to open in place of this one."""
        return path

    def opened(self, path: str, opened: Opened) -> None:
        """Hear that a file has been opened with "w", "x" or "a"."""

    def replacing(self, path: str) -> None:
        """Hear that a file is about to be renamed to this path, or to be made there."""

    def moving(self, source: str, target: str | None) -> bool:
        """Hear that a file is about to be renamed, or deleted if there is no `target`. Return True to prevent that."""
        return False

    def editing(self, path: str) -> None:
        """Hear that native code is about to open a file that it may read and change in place."""

    def listing(self, path: str) -> None:
        """Hear that a folder is about to be listed."""

    def removing(self, path: str) -> None:
        """Hear that a file is about to be deleted."""

    def using(self, path: str, mode: str) -> None:
        """Hear that a library is about to open a file that is no log, such as an archive."""

    def making_folder(self, path: str) -> bool:
        """Hear that a folder is about to be made. Return True if one that is there already is to count as new."""
        return False

    def removing_folder(self, path: str) -> None:
        """Hear that an empty folder is about to be deleted."""

    def missing(self, path: str) -> None:
        """Hear that the user's code has asked for a file, and found none."""


_observers: list[weakref.ref[Observer]] = []
_own: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
_replaced: list[tuple[Any, str, Any, Any]] = []  # the owner and name of each `open`, what it was and what it is


def watch(observer: Observer) -> None:
    """Wrap `open`. An audit hook would do too, but it slows every `id()` for the rest of the process."""
    _observers[:] = [*(one for one in _observers if one() not in (None, observer)), weakref.ref(observer)]
    accessor = getattr(pathlib, "_normal_accessor", None)  # Python 3.10's has its own name for `open`
    for owner in () if _replaced else filter(None, (builtins, io, accessor)):
        _wrap(owner, "open", _open)
    if type(getattr(numpys := sys.modules.get("numpy.lib._datasource"), "open", None)) is FunctionType:
        _wrap(numpys, "open", _open)  # `np.loadtxt` calls it, and it keeps the `open` that there was at its import
    for reference in list(vars(logging)["_handlerList"]):  # each keeps the `open` that there was when it was made
        if type(getattr(handler := reference(), "_builtin_open", None)) is BuiltinFunctionType:
            _wrap(handler, "_builtin_open", _open)


def wrap_others() -> None:
    """Extend `watch` to renames, listings, deletions, files that are asked for, and what native code opens."""
    natives = [
        (sys.modules.get("torch.serialization"), _TORCH_WRITER, _open_natively),
        (sys.modules.get("h5py._hl.files"), "make_fid", _open_hdf5),
        *((sys.modules.get(name), "connect", _connect) for name in ("sqlite3", "sqlite3.dbapi2")),
    ]
    connect = getattr(sys.modules.get("_sqlite3"), "connect", None)
    if connect is not None and any(one.get("connect") is connect for one in territory.users_modules()):
        _audit_connections()
    of_os = {
        **dict.fromkeys(("replace", "rename"), functools.partial(_move, "replacing", 2)),
        **dict.fromkeys(("listdir", "scandir"), functools.partial(_tell, "listing", 1)),
        **dict.fromkeys(("remove", "unlink"), functools.partial(_move, "removing", 1)),
        "rmdir": functools.partial(_tell, "removing_folder", 1),
        "mkdir": _make_folder,
        "stat": _ask,
        "open": _open_descriptor,
    }
    owners = os, getattr(pathlib, "_normal_accessor", None)
    for owner, name, call in (*natives, *((owner, *pair) for owner in owners for pair in of_os.items())):
        if hasattr(owner, name) and not any(one[:2] == (owner, name) for one in _replaced):
            _wrap(owner, name, call)


@functools.cache
def _audit_connections() -> None:
    """Hear of SQLite's `connect` where the user's code has it by a `from` import, which no wrapper can replace."""
    sys.addaudithook(lambda event, arguments: _tell_of_database(arguments[0]) if event == "sqlite3.connect" else None)


class _Wrapper(functools.partial[Any]):
    """A class does not bind it, as it would a function. It is pickled by name, as what it wraps would be."""

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"{self.__module__}:{self.args[-1].__name__}",)

    def __eq__(self, other: object) -> bool:
        """Count as the function that it wraps, in sets such as `os.supports_fd`."""
        return other is self or other is self.args[-1]

    def __hash__(self) -> int:
        return hash(self.args[-1])


def _wrap(owner: Any, name: str, call: Any) -> None:
    plain = getattr(owner, name)
    wrapper = functools.update_wrapper(_Wrapper(call, plain), plain)
    _replaced.append((owner, name, plain, wrapper))
    setattr(owner, name, wrapper)


def unwatch(observer: Observer | None) -> None:
    _observers[:] = [one for one in _observers if one() not in (None, observer)]
    while _replaced and not _observers:
        owner, name, plain, wrapper = _replaced.pop()
        if getattr(owner, name) is wrapper:
            setattr(owner, name, plain)


def _open(plain: Any, /, file: Any, mode: Any = "r", *arguments: Any, **options: Any) -> Any:
    observers = _listening()
    if not observers or type(mode) is not str or not isinstance(file, str | bytes | os.PathLike):
        return plain(file, mode, *arguments, **options)
    caller = _package_of(sys._getframe(1))
    if caller == "savegame" or caller in _CONTAINERS:
        for observer in () if caller in ("savegame", "tempfile") else observers:
            observer.using(os.fsdecode(file), mode)
        result = plain(file, mode, *arguments, **options)
        if "r" not in mode and (raw := _raw_of(result)) is not None:
            _own.add(raw)
        return result
    path = given = os.fsdecode(file)
    for observer in observers:
        path = observer.redirect(path, mode)
    try:
        result = plain(file if path is given else path, mode, *arguments, **options)
    except FileNotFoundError:
        _tell_missing(given, sys._getframe(1))
        raise
    if "r" not in mode and path is given and (opened := describe(result, caller in _COMPRESSORS)):
        for observer in observers:
            observer.opened(path, opened)
    return result


def _open_natively(plain: Any, /, file: Any, *arguments: Any, **options: Any) -> Any:
    for observer in _listening() if isinstance(file, str) else ():
        file = observer.redirect(file, "wb")
    return plain(file, *arguments, **options)


def _open_hdf5(plain: Any, /, name: Any, mode: Any, *arguments: Any, **options: Any) -> Any:
    for observer in _listening() if isinstance(name, bytes) else ():
        if mode in ("a", "r+"):
            observer.editing(os.fsdecode(name))
        else:
            observer.using(os.fsdecode(name), str(mode))
    return plain(name, mode, *arguments, **options)


def _connect(plain: Any, /, database: Any, *arguments: Any, **options: Any) -> Any:
    _tell_of_database(database)
    return plain(database, *arguments, **options)


def _tell_of_database(database: Any) -> None:
    path = os.fsdecode(database) if isinstance(database, str | bytes | os.PathLike) else ""
    path = unquote(urlsplit(path).path) if path.startswith("file:") else path
    for observer in _listening() if path not in ("", ":memory:") else ():
        observer.editing(path)


def _ask(plain: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call `os.stat`, as every test for a file's existence does."""
    try:
        return plain(*arguments, **options)
    except FileNotFoundError as error:
        if isinstance(error.filename, str | os.PathLike) and options.get("dir_fd") is None:
            _tell_missing(os.fsdecode(error.filename), sys._getframe(1))
        raise


def _tell_missing(path: str, frame: FrameType) -> None:
    if (caller := _caller_from(frame)) and territory.owner_of(caller.f_globals) is territory.Owner.USER:
        for observer in _listening():
            observer.missing(path)


def _open_descriptor(plain: Any, /, path: Any, flags: int, *arguments: Any, **options: Any) -> Any:
    """Call `os.open`, by which `Path.touch` makes a file."""
    if flags & os.O_CREAT and sys._getframe(1).f_code.co_name == "touch" and not os.path.lexists(path):
        for observer in _listening():
            observer.replacing(os.fsdecode(path))
    return plain(path, flags, *arguments, **options)


def _make_folder(plain: Any, /, path: Any, *arguments: Any, **options: Any) -> Any:
    if options.get("dir_fd") is None and _package_of(sys._getframe(1)) != "savegame":
        if any([observer.making_folder(os.fsdecode(path)) for observer in _listening()]):  # noqa: C419
            return None
    return plain(path, *arguments, **options)


def _listening() -> list[Observer]:
    return [observer for reference in _observers if (observer := reference()) is not None]


def _tell(event: str, count: int, plain: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call a function of `os`. The observers first hear of its last argument, if it is given just `count` paths."""
    if _is_heard(count, arguments, options):
        for observer in _listening():
            getattr(observer, event)(os.fsdecode(arguments[-1]))
    return plain(*arguments, **options)


def _move(event: str, count: int, plain: Any, /, *arguments: Any, **options: Any) -> Any:
    """Rename or delete a file, unless an observer prevents it."""
    if _is_heard(count, arguments, options):
        source, target = os.fsdecode(arguments[0]), os.fsdecode(arguments[1]) if count > 1 else None
        if any(observer.moving(source, target) for observer in _listening()):
            return None
    return _tell(event, count, plain, *arguments, **options)


def _is_heard(count: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    is_by_path = len(arguments) == count and all(isinstance(one, str | os.PathLike) for one in arguments)
    return is_by_path and not any(options.values()) and _package_of(sys._getframe(1)) != "savegame"


def _caller_from(frame: FrameType) -> FrameType | None:
    """Return the frame whose code wants a file, past those that only pass the call on."""
    callers = territory.frames_from(frame)
    return next((one for one in callers if not str(one.f_globals.get("__name__")).startswith(_PASSING_ON)), None)


def _package_of(frame: FrameType) -> str:
    """Return the package whose code opens a file."""
    caller = _caller_from(frame)
    name = str(caller.f_globals.get("__name__")) if caller else ""
    return "" if name in _FOR_OTHERS else name.partition(".")[0]


def _raw_of(file: Any) -> io.FileIO | None:
    file = file.buffer if type(file) is io.TextIOWrapper else file  # None if it is detached
    file = file.raw if type(file) in _BUFFERS else file
    return file if type(file) is io.FileIO else None


def describe(file: Any, is_compressed: bool = False) -> Opened | None:
    raw = _raw_of(file)
    try:
        if raw is None or not raw.writable():
            return None
        status = os.fstat(raw.fileno())
    except (OSError, ValueError):  # it is closed
        return None
    return Opened(file, raw, status, is_compressed) if stat.S_ISREG(status.st_mode) and status.st_nlink else None


def is_standard_stream(status: os.stat_result) -> bool:
    """Return True for the file that the process's stdout or stderr goes to."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return False


def held() -> Iterator[tuple[str, Opened]]:
    """Yield the path of each file that is open for writing now."""
    if not _may_hold_any():
        return
    objects = gc.get_objects()
    classes = list(map(type, objects))
    distinct = dict(zip(map(id, classes), classes, strict=True))  # a metaclass may forbid hashing
    owners = {key: module_of(cls).partition(".")[0] for key, cls in distinct.items()}
    wanted = {*map(id, _LAYERS), *(key for key, package in owners.items() if package in _COMPRESSORS + _CONTAINERS)}
    found = list(compress(objects, map(wanted.__contains__, map(id, classes))))
    del objects, classes
    wrappers = (one for one in found if type(one) not in _LAYERS)
    wrapped = {_raw_of(part): owners[id(type(one))] for one in wrappers for part in records.dict_of(one).values()}
    seen = set(_own)
    for file in sorted((one for one in found if type(one) in _LAYERS), key=lambda one: _LAYERS.index(type(one))):
        if (opened := describe(file)) and opened.raw not in seen and wrapped.get(opened.raw) not in _CONTAINERS:
            seen.add(opened.raw)
            if not _is_parents(opened) and (path := _path_of(opened)):
                yield path, opened._replace(is_compressed=opened.raw in wrapped)


def _is_parents(opened: Opened) -> bool:
    """Return True for a file that came with a fork. A flush would write what the parent has buffered a second time."""
    with suppress(OSError):
        theirs = f"/proc/{os.getppid()}/fd/{opened.raw.fileno()}"
        return multiprocessing.parent_process() is not None and os.path.samestat(os.stat(theirs), opened.status)
    return False


def _may_hold_any() -> bool:
    """Ask the system first, which spares most programs the look at all their objects."""
    if sys.platform != "linux" or not os.path.isdir("/proc/self/fd"):
        return True
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            link, status = f"/proc/self/fd/{name}", os.fstat(int(name))
            is_named = stat.S_ISREG(status.st_mode) and status.st_nlink and not is_standard_stream(status)
            if is_named and os.lstat(link).st_mode & stat.S_IWUSR and not os.readlink(link).endswith(".writer.lock"):
                return True
    return False


def _path_of(opened: Opened) -> str | None:
    """Return the real path of an open file, whose name may be relative to a folder that the script has left since."""
    for name in (f"/proc/self/fd/{opened.raw.fileno()}", opened.raw.name):
        with suppress(OSError, TypeError):
            if os.path.samestat(os.stat(path := os.path.realpath(os.fsdecode(name))), opened.status):
                return path
    return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_observers.clear)
