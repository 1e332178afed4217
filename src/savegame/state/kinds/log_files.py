"""The files that training opened for writing, and the writers of `csv` that it made for files.

A restore opens such a file again, to add to it. It does so only for a log of the run, which the resume then cuts back.
"""

from __future__ import annotations

import csv
import gc
import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from savegame.format.graph import Node
from savegame.state.kinds.base import MISSING, Captured, Handler, Scope
from savegame.state.kinds.functions import CodeHandler

_PLAIN_WRITER = type(csv.writer(io.StringIO()))
_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace")
_COLUMNS = ("fieldnames", "restval", "extrasaction")


def handler_for(output: Any) -> Handler | None:
    is_writer = type(output) in (_PLAIN_WRITER, csv.DictWriter)
    if path_of(_file_of(output) if is_writer else output) is None:
        return None
    return _CSV_WRITER if is_writer else _LOG_FILE


def path_of(file: Any) -> str | None:
    """Return the real path of a file that is open for writing only, and that would be written at its end."""
    with suppress(OSError, TypeError, ValueError):  # it is closed, or has no name
        raw = file.buffer if type(file) is io.TextIOWrapper else file
        raw = raw.raw if type(raw) is io.BufferedWriter else raw
        if type(raw) is io.FileIO and not raw.readable():
            path, status = os.path.realpath(os.fsdecode(raw.name)), os.fstat(raw.fileno())  # type: ignore[arg-type]
            is_at_end = "a" in raw.mode or raw.tell() == status.st_size
            return path if is_at_end and os.path.isfile(path) and os.path.samestat(os.stat(path), status) else None
    return None


def dialect_of(reader_or_writer: Any) -> dict[str, Any]:
    return {name: getattr(reader_or_writer.dialect, name) for name in _DIALECT}


def _plain(writer: Any) -> Any:
    return writer.writer if type(writer) is csv.DictWriter else writer


def _file_of(writer: Any) -> Any:
    """Return the file that a writer writes to. A writer holds only the `write` method of its file."""
    methods = (one for one in gc.get_referents(_plain(writer)) if getattr(one, "__name__", None) == "write")
    return getattr(next(methods, None), "__self__", None)


class _Reopened(CodeHandler):
    """Its info has the `log` that it writes to."""

    is_output = True


class LogFileHandler(_Reopened):
    name = "log file"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        if type(obj) is io.TextIOWrapper:
            how = {"encoding": obj.encoding, "errors": obj.errors, "buffering": 1 if obj.line_buffering else -1}
        else:
            how = {"buffering": 0 if type(obj) is io.FileIO else -1}
        return Captured(None, {"log": path_of(obj), **how})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        info = node.info

        def reopen(state: Any) -> Any:
            if path_of(live) == info["log"]:
                return live
            if "encoding" not in info:
                return open(info["log"], "ab", info["buffering"])
            return open(info["log"], "a", info["buffering"], info["encoding"], info["errors"], newline="")

        return reopen


class CsvWriterHandler(_Reopened):
    name = "csv writer"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        file = _file_of(obj)
        columns = {name: getattr(obj, name) for name in _COLUMNS} if type(obj) is csv.DictWriter else {}
        if columns and type(obj.fieldnames) not in (list, tuple):  # such as the keys of the first row
            columns["fieldnames"] = list(obj.fieldnames)
        info = {"log": path_of(file), "dialect": dialect_of(_plain(obj))}
        return Captured({"file": file, **columns}, info)

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        dialect = {name: node.info["dialect"][name] for name in _DIALECT}

        def build(state: Any) -> Any:
            if (file := state.get("file", MISSING)) in (MISSING, None):  # which is a gap
                return live
            columns = {name: state[name] for name in _COLUMNS if name in state}
            return csv.DictWriter(file, **columns, **dialect) if columns else csv.writer(file, **dialect)

        return build


_LOG_FILE, _CSV_WRITER = LogFileHandler(), CsvWriterHandler()
BUILDERS = (_LOG_FILE, _CSV_WRITER)
