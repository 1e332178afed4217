"""The loggers, handlers and adapters of `logging` that training made.

A logger is found again by its name, and the census has its settings (`state/census/logging_setup.py`). A handler is
built from its attributes, but only one that writes to a stream, to memory or to a log of the run.
"""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from savegame.format.graph import Node
from savegame.state.kinds.base import Captured, Handler, Scope
from savegame.state.kinds.functions import CodeHandler
from savegame.state.objects import lookup, records, territory
from savegame.state.objects.lineage import bases, class_name, module_of, short_name

_BUILT = frozenset(
    f"logging.{name}"
    for name in (
        *("Filterer", "Handler", "NullHandler", "StreamHandler", "BufferingHandler", "MemoryHandler", "QueueHandler"),
        *("FileHandler", "BaseRotatingHandler", "RotatingFileHandler", "WatchedFileHandler", "LoggerAdapter"),
        "TimedRotatingFileHandler",
    )
)
_STREAMS = ("stderr", "stdout", "__stderr__", "__stdout__")
_OF_PROCESS = ("lock", "_builtin_open", "baseFilename", "extMatch")


def handler_for(output: Any) -> Handler | None:
    if issubclass(type(output), logging.Logger):
        return _LOGGER if logging.root.manager.loggerDict.get(output.name) is output else None
    if not _may_be_built(type(output)):
        return None
    return _FILE_HANDLER if issubclass(type(output), logging.FileHandler) and not _is_spent(output) else _HANDLER


def _may_be_built(cls: type) -> bool:
    others = (base for base in bases(cls)[:-1] if not territory.is_users(module_of(base)))
    return issubclass(cls, logging.Handler | logging.LoggerAdapter) and _BUILT.issuperset(map(short_name, others))


def _is_spent(handler: Any) -> bool:
    """Return True for the handler of a file that it will never open again."""
    return type(handler) is logging.FileHandler and handler.mode == "w" and bool(vars(handler).get("_closed"))


class LoggerHandler(CodeHandler):
    name = "logger"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(obj.name)

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return logging.getLogger


class LogHandlerHandler(CodeHandler):
    """Its info has the `log` that it writes to, or the name of its standard `stream`."""

    def __init__(self, name: str, *, is_output: bool) -> None:
        self.name, self.is_output = name, is_output

    def capture(self, obj: Any, scope: Scope) -> Captured:
        fields = records.fields_of(obj)
        state, info = {name: one for name, one in fields.items() if name not in _OF_PROCESS}, {}
        if isinstance(obj, logging.FileHandler):
            info["log"] = os.path.realpath(obj.baseFilename)
        if "extMatch" in fields:
            info["suffixes"] = obj.extMatch.pattern
        standard = (name for name in _STREAMS if state.get("stream", state) is getattr(sys, name))
        if name := next(standard, None):
            state["stream"], info["stream"] = None, name
        return Captured(state, info)

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        lookup.load_module(node.class_name.partition(":")[0], ["logging.handlers"])
        alike = [cls for cls in lookup.all_classes() if class_name(cls) == node.class_name]
        if not alike or not _may_be_built(alike[-1]):
            return None
        cls, info = alike[-1], node.info

        def build(state: Any) -> Any:
            made: Any = object.__new__(cls)
            if isinstance(made, logging.Handler):
                logging.Handler.__init__(made)
            vars(made).update((name, one) for name, one in state.items() if name not in _OF_PROCESS)
            if info.get("stream") in _STREAMS:
                made.stream = getattr(sys, info["stream"])
            if "suffixes" in info:
                made.extMatch = re.compile(info["suffixes"], re.ASCII)
            if isinstance(made, logging.FileHandler):
                if not (self.is_output or _is_spent(made)):
                    raise ValueError(f"{info['log']} is not known to be a log of this run")
                vars(made).update(baseFilename=info["log"], stream=state.get("stream"), _builtin_open=open)
            if vars(made).get("_name"):
                made.set_name(made.name)
            return made

        return build


_LOGGER = LoggerHandler()
_HANDLER = LogHandlerHandler("log handler", is_output=False)
_FILE_HANDLER = LogHandlerHandler("log file handler", is_output=True)
BUILDERS = (_LOGGER, _HANDLER, _FILE_HANDLER)
