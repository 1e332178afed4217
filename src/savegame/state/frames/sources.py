"""The source of running code, as it was when that was compiled. A file may have been edited since."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Iterable
from types import CodeType
from typing import Any

from savegame.state.objects import bytecode, territory

_TIMED = "<timed exec>"  # a notebook's cell under `%%time`

rewritten: dict[str, str] = {}  # by file: the text of those whose loops `savegame run` has hooked
_noted: dict[str, str] = {}


def note(namespaces: Iterable[dict[str, Any]]) -> None:
    """Read the files of these modules now, in case they are edited while the run goes on."""
    for namespace in namespaces:
        if type(file := namespace.get("__file__")) is str and file.endswith(".py"):
            _noted[file] = _read(file, namespace)


def text_now(code: CodeType, namespace: dict[str, Any]) -> str:
    """Return the present text of the file, cell or command that has this code, or nothing."""
    file = code.co_filename
    if file == _TIMED:
        running = (frame for frame in territory.frames_from(sys._getframe(1)) if frame.f_code.co_name == "time")
        return str(next((frame.f_locals["expr"] for frame in running if "expr_ast" in frame.f_code.co_varnames), ""))
    if text := rewritten.get(file) or _read(file, namespace):
        return text
    if file == "<string>" and sys.argv[0] == "-c":
        return sys.orig_argv[-len(sys.argv)]
    home = namespace.get("__file__")  # of a function that cloudpickle has sent by value
    return _read(home, {}) if type(home) is str and _has(_read(home, {}), code) else ""


def tree_of(code: CodeType, namespace: dict[str, Any]) -> ast.Module | None:
    """Return the tree of the text that a function was compiled from, or None if that is not at hand."""
    if code.co_filename in rewritten:
        return parsed(rewritten[code.co_filename])
    noted = _noted.get(code.co_filename, "")
    text = noted if _has(noted, code) else text_now(code, namespace)
    return parsed(text) if _has(text, code) else None


@functools.lru_cache(maxsize=64)
def parsed(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when the text was imported
        return ast.parse(text)


def _read(file: str, namespace: dict[str, Any]) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file, namespace))


def _has(text: str, code: CodeType) -> bool:
    return outline_of(code) in _outlines(text)


@functools.lru_cache(maxsize=64)
def _outlines(text: str) -> set[tuple[Any, ...]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            whole = compile(parsed(text), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return set()
    return set(map(outline_of, bytecode.codes_in(whole)))


def outline_of(code: CodeType) -> tuple[Any, ...]:
    """Return what two compilations of a function have in common, whatever surrounds it."""
    constants = [one for one in code.co_consts if type(one) in (int, float, bytes) or _is_text(one)]
    lines = frozenset(line for _, _, line in code.co_lines())
    return code.co_name, code.co_firstlineno, code.co_names, code.co_varnames, code.co_freevars, repr(constants), lines


def _is_text(constant: Any) -> bool:
    """Return whether a constant is a string of the program's own.

    Python 3.10 has the qualified names of inner functions among the constants.
    """
    return type(constant) is str and "<locals>" not in constant
