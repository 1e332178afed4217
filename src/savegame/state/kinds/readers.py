"""What a loop over a file or a folder goes over. A restore moves it to its place, or opens it again."""

from __future__ import annotations

import bz2
import csv
import ctypes
import gc
import gzip
import io
import itertools
import lzma
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import xxhash

from savegame.format.graph import Node
from savegame.format.manifest import Gap
from savegame.state.kinds import log_files, outputs
from savegame.state.kinds.base import Accepts, Captured, Handler, Kind, Place, Scope

CSV_READER = type(csv.reader(()))
_BINARY: dict[type, Callable[..., Any]] = {
    **{io.BufferedReader: open, io.FileIO: io.FileIO},
    **{cls: cls for cls in (gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile)},
}
_GZIP = b"\x1f\x8b"
_HEAD_BYTES = 4096  # tell one file from another
_WORD = ctypes.sizeof(ctypes.c_void_p)
_MOST_BYTES_OF_A_CHARACTER = 8  # "\r\n" in UTF-32
_CHANGED = "has other contents where the loop was reading, so it may skip or repeat lines. Restore the file"
_GONE = "no longer has %s, which the loop had yet to come to. Put that back, or loop over a list that does not change"
_RECOUNTED = (
    "is a %s, whose position cannot be saved, so a restart drops as many items as the loop had taken. They may be "
    "other ones. Loop over a list of them"
)

_followed: weakref.WeakSet[Any] = weakref.WeakSet()  # a dataset's files are not, since `batches` sees to those


def follow(file: Any) -> None:
    """Make the position of a file state, if it has one and is only read."""
    with suppress(OSError, ValueError):  # it is closed, or detached
        binary = _binary_of(file)
        if type(binary) in _BINARY and not binary.writable() and binary.seekable() and _position(file):
            _followed.add(file)


def kind_of(cls: type) -> Kind | None:
    if cls is io.TextIOWrapper or any(cls is one for one in _BINARY):
        return Kind("output", refine=lambda file: _FILE if file in _followed and not file.closed else None)  # type: ignore[arg-type,return-value]
    if cls is CSV_READER:
        return Kind("unknown", refine=lambda reader: _CSV if _is_saved(_lines_of(reader)) else None)  # type: ignore[arg-type,return-value]
    return _LISTING if cls is Listing else _COUNT if cls is Recounted else None


def _binary_of(file: Any) -> Any:
    return file.buffer if type(file) is io.TextIOWrapper else file


def _decoder_of(file: io.TextIOWrapper) -> Any:
    return next(one for one in gc.get_referents(file) if hasattr(one, "getstate"))


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """Return the `newline` that a file was opened with, which CPython keeps next to its decoder."""
    words = list((ctypes.c_size_t * (io.TextIOWrapper.__basicsize__ // _WORD)).from_address(id(file)))
    pointer = words[words.index(id(_decoder_of(file))) + 1]
    return next((one for one in gc.get_referents(file) if id(one) == pointer), None)


def _name_of(file: Any) -> str:
    binary = _binary_of(file)
    name = getattr(getattr(binary, "_fp", binary), "name", "")
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""


def _head_of(name: str) -> str:
    with suppress(OSError, ValueError):
        if os.path.isfile(name):
            with open(name, "rb") as file:
                head = file.read(_HEAD_BYTES)
            is_dated = head.startswith(_GZIP)  # a set-up that packs the same data again writes another time
            return xxhash.xxh3_128_hexdigest(head[:4] + head[8:] if is_dated else head)
    return ""


def _is_there(info: dict[str, Any]) -> bool:
    """Return True if the file that a checkpoint names may be opened. That may be any, so it must know how it begins."""
    return bool(info["head"]) and _head_of(info["name"]) == info["head"]


def _open_again(info: dict[str, Any]) -> Any:
    binary = {cls.__name__: opener for cls, opener in _BINARY.items()}[info["class"]](info["name"], "rb")
    follow(file := io.TextIOWrapper(binary, *info["text"]) if "text" in info else binary)
    return file


def _unread(file: io.TextIOWrapper) -> str:
    """Return the text that a file has decoded and not yet given out. `tell` refuses while it is looped over.

    CPython keeps that text, and how much of it is used, at a fixed distance from the file's `__dict__`.
    """
    address = id(file) + io.TextIOWrapper.__dictoffset__ - 8 * _WORD
    pointer, used = ctypes.c_size_t.from_address(address).value, ctypes.c_ssize_t.from_address(address + _WORD).value
    texts = [one for one in gc.get_referents(file) if type(one) is str and id(one) == pointer]
    if pointer and not (texts and 0 <= used <= len(texts[0])):
        raise ValueError("this Python lays a text file out in another way")
    return texts[0][used:] if texts else ""


def _position(file: Any) -> dict[str, int]:
    if type(file) is not io.TextIOWrapper:
        return {"bytes": file.tell()}
    unread, decoder = _unread(file), _decoder_of(file)
    held = repr((unread, decoder.getstate())).encode("utf-8", "surrogatepass")
    return {"bytes": file.buffer.tell(), "unread": len(unread), "digest": xxhash.xxh32_intdigest(held)}


def _read_again(file: Any, start: int, position: dict[str, int]) -> None:
    """Have a text file decode its bytes from `start` to a position at once, and use up what was used there."""
    file.seek(start)
    chunks = iter([file.buffer.read(position["bytes"] - start)])
    method = "read1" if hasattr(file.buffer, "read1") else "read"
    vars(file.buffer)[method] = lambda size: next(chunks, b"")  # the file calls it by name
    try:
        if start < position["bytes"]:
            file.read(1)
            file.read(max(0, len(_unread(file)) - position["unread"]))
    finally:
        del vars(file.buffer)[method]


class _InPlace(Handler):
    place = Place.LOOSE
    accepts = Accepts.GAPS
    _gaps: Sequence[Gap] = ()

    def scope(self, outer: Scope) -> Scope:
        return outer

    def blueprint(self, obj: Any) -> None:
        return None

    def omissions(self, obj: Any) -> Sequence[Gap]:
        gaps, self._gaps = self._gaps, ()
        return gaps


class FileHandler(_InPlace):
    name = "read file"
    builds = is_code = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        info: dict[str, Any] = {"class": type(_binary_of(obj)).__name__, "name": (name := _name_of(obj))}
        if type(obj) is io.TextIOWrapper:
            info["text"] = [obj.encoding, obj.errors, _newline_of(obj)]
        return Captured(_position(obj), {**info, "head": _head_of(name)})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        info = node.info
        return (lambda state: self._move(_open_again(info), state)) if _is_there(info) else None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if _name_of(obj) != info["name"] and _is_there(info):  # training has gone on to another file
            obj = _open_again(info)
        elif _head_of(_name_of(obj)) != info["head"]:
            self._gaps = [Gap("", _CHANGED)]
        return self._move(obj, state)

    def _move(self, obj: Any, state: Any) -> Any:
        if type(obj) is not io.TextIOWrapper or "unread" not in state:
            obj.seek(state["bytes"])
            return obj
        near = (state["bytes"] - _MOST_BYTES_OF_A_CHARACTER * (state["unread"] + 2)) // 4 * 4
        for start in (*range(near, max(0, near - 4), -1), 0):  # one is the first byte of a character
            with suppress(UnicodeError):
                _read_again(obj, start, state)
                if _position(obj) == state:
                    return obj
        self._gaps = [Gap("", _CHANGED)]
        return obj


def _lines_of(reader: Any) -> Any:
    return next((one for one in gc.get_referents(reader) if isinstance(one, Iterator)), None)


def _is_saved(lines: Any) -> bool:
    return not outputs.is_file_class(type(lines)) or (lines in _followed and not lines.closed)


class CsvReaderHandler(_InPlace):
    name = "csv reader"
    builds = is_code = True

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured({"lines": _lines_of(obj), "line_num": obj.line_num}, {"dialect": log_files.dialect_of(obj)})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        info = node.info
        return lambda state: self.restore(live, state, info)

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if not isinstance(lines := state.get("lines"), Iterator):  # which is a gap
            return obj
        if type(obj) is not CSV_READER or _lines_of(obj) is not lines:
            obj = csv.reader(lines, **info["dialect"])
        count = ctypes.c_ulong.from_address(id(obj) + CSV_READER.__basicsize__ - _WORD)  # its last field
        if count.value == obj.line_num:
            count.value = state["line_num"]
        return obj


class Listing:
    """The entries of a folder, or the matches of a pattern, as they were when the loop began."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self.entries = {os.fsencode(entry): entry for entry in entries}
        self.names, self.taken = list(self.entries), 0

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Any:
        if self.taken >= len(self.names):
            raise StopIteration
        self.taken += 1
        return self.entries[self.names[self.taken - 1]]


class ListingHandler(_InPlace):
    name = "listing"

    def capture(self, obj: Listing, scope: Scope) -> Captured:
        return Captured({"left": b"\0".join(obj.names[obj.taken :])})

    def restore(self, obj: Listing, state: Any, info: dict[str, Any]) -> Any:
        left = state["left"].split(b"\0") if state["left"] else []
        obj.names, obj.taken = [name for name in left if name in obj.entries], 0
        self._gaps = [Gap("", _GONE % os.fsdecode(name)) for name in left if name not in obj.entries][:1]
        return obj


class Recounted:
    """Counts the items of an iterator whose position cannot be saved."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator, self.taken = iterator, 0

    def __iter__(self) -> Recounted:
        return self

    def __next__(self) -> Any:
        item = next(self.iterator)
        self.taken += 1
        return item


class RecountedHandler(_InPlace):
    name = "recounted"

    def capture(self, obj: Recounted, scope: Scope) -> Captured:
        return Captured({"taken": obj.taken}, gaps=[Gap("", _RECOUNTED % type(obj.iterator).__name__)])

    def restore(self, obj: Recounted, state: Any, info: dict[str, Any]) -> Any:
        sum(1 for _ in itertools.islice(obj, max(0, state["taken"] - obj.taken)))
        return obj


_FILE, _CSV, _LISTING, _COUNT = FileHandler(), CsvReaderHandler(), ListingHandler(), RecountedHandler()
BUILDERS = (_FILE, _CSV)
