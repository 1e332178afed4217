"""Compiles a file with a hook in the heads of some loops. Every line keeps its number.

while step < total:              for __savegame_pass__ in HOOK(0):
    ...                              if not step < total: break
                                     ...
                                 if HOOK.has_returned: return HOOK.take_result()
"""

from __future__ import annotations

import ast
import copy
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from savegame.discovery.orders import HOOK
from savegame.state.frames.liveness import in_scope

Numbers = Mapping[ast.For | ast.While, int]
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
WHILE: Any = object()  # stands for the iterable that a `while` does not have


class IdleHook:
    """Takes the hook's place in a function that was pickled by value and sent to another process."""

    has_returned = False

    def __call__(self, number: int, iterable: Iterable[Any] = WHILE) -> Iterable[Any]:
        return itertools.repeat(None) if iterable is WHILE else iterable


def compile_with_hooks(tree: ast.Module, numbers: Numbers, file: str) -> types.CodeType:
    """Compile a module with hooks on its loops, and leave `tree` as it is.

    `numbers` has the loops to hook, each with the number that it gives the hook.
    """
    return compile(_rewritten(tree, numbers, can_return=False), file, "exec", dont_inherit=True)


def _rewritten(node: Any, numbers: Numbers, can_return: bool) -> Any:
    """Return a copy of a statement, in which the blocks are rewritten."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        can_return = _can_return_a_value(node)
    new = copy.copy(node)
    for field in _BLOCKS:
        if block := getattr(node, field, None):
            setattr(new, field, list(_rewritten_block(block, numbers, can_return)))
    return new


def _rewritten_block(block: list[Any], numbers: Numbers, can_return: bool) -> Iterator[Any]:
    lines = [loop.lineno for loop in numbers]
    for node in block:
        if isinstance(node, ast.stmt) and not any(node.lineno <= line <= (node.end_lineno or 0) for line in lines):
            yield node
        elif isinstance(node, ast.For | ast.While) and node in numbers:
            yield from _hooked(_rewritten(node, numbers, can_return), numbers[node], can_return)
        else:
            yield _rewritten(node, numbers, can_return)


def _hooked(loop: ast.For | ast.While, number: int, can_return: bool) -> list[ast.stmt]:
    returning = _code(f"if {HOOK}.has_returned: return {HOOK}.take_result()" if can_return else "", loop)
    if isinstance(loop, ast.For):
        (statement,) = _code(f"{HOOK}({number})", loop.iter)
        statement.value.args.append(loop.iter)
        loop.iter = statement.value
        loop.orelse = loop.orelse and [*returning, *loop.orelse]
        return [loop, *returning]
    if not loop.orelse:
        (new,) = _code(f"for __savegame_pass__ in {HOOK}({number}):\n if not TEST: break", loop)
        return [_filled(new, loop), *returning]
    # The `else` also runs when a restart passes the finished loop by, which then ends as a `for` does.
    ended = f"__savegame_ended_{number}__"
    before, new, after = _code(
        f"{ended} = False\n"
        f"for __savegame_pass__ in {HOOK}({number}):\n if not TEST:\n  {ended} = True\n  break\n"
        f"else: {ended} = True\n"
        f"if {ended}: pass",
        loop,
    )
    after.body = loop.orelse
    return [before, _filled(new, loop), *returning, after]


def _filled(new: Any, loop: ast.While) -> Any:
    new.body[0].test.operand = loop.test
    new.body += loop.body
    return ast.copy_location(new, loop)


def _code(text: str, place: ast.stmt | ast.expr) -> list[Any]:
    """Parse statements, and put them all where `place` begins."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr):
            node.lineno = node.end_lineno = place.lineno
            node.col_offset = node.end_col_offset = place.col_offset
    return tree.body


def _can_return_a_value(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    if isinstance(node, ast.AsyncFunctionDef):
        return not any(isinstance(one, ast.Yield) for line in node.body for one in in_scope(line))
    return isinstance(node, ast.FunctionDef)
