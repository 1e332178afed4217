"""The *stops* of a routine: the places from which it can go on. They are the start of a pass, a call and a `yield`."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from savegame.state.frames.routines import digest_of
from savegame.state.frames.slots import HeldByBlock

Loop = ast.For | ast.While
Yield = ast.Yield | ast.YieldFrom
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign, ast.Return)
_known: dict[ast.stmt, list[Stop]] = {}  # by the first statement of a body


class Step(NamedTuple):
    """One statement of a block."""

    block: list[ast.stmt]
    at: int

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.at]


@dataclass(eq=False)
class Stop:
    node: ast.AST | None  # the loop, the call or the `yield`. None is the start of the routine.
    steps: tuple[Step, ...]  # to the statement that is under way, or is the next
    is_usable: bool = True

    def spans(self, line: int) -> bool:
        """Return True if a frame that is at this call or `yield` can be at this line."""
        statement = self.steps[-1].statement
        last = max((one.end_lineno or 0 for one in _own_parts(statement)), default=0) if _blocks(statement) else 0
        return statement.lineno <= line <= (last or statement.end_lineno or 0)

    def open_blocks(self) -> list[ast.AST]:
        """Return the loops and the items of `with` that are under way, from the outermost in."""
        found: list[ast.AST] = []
        for outer, inner in zip(self.steps, self.steps[1:], strict=False):
            statement = outer.statement
            if isinstance(statement, Loop) and inner.block is statement.body:
                found.append(statement)
            elif isinstance(statement, ast.With):
                found += statement.items
        return found

    def values_among(self, held: Sequence[HeldByBlock]) -> list[Any] | None:
        """Return the iterator or the manager of each open block, and None for a `while`. None if they do not fit."""
        left, found = list(held), list[Any]()
        for block in reversed(self.open_blocks()):
            if isinstance(block, ast.While):
                if left and left[-1].is_loop and left[-1].line == block.lineno:  # it was compiled as a `for`
                    left.pop()
                found.append(None)
            elif left and left[-1].is_loop == isinstance(block, ast.For):
                found.append(left.pop().value)
            else:
                return None
        return found[::-1]


def stops_in(body: list[ast.stmt]) -> list[Stop]:
    """Return all stops of a routine, or of the body of a loop. The first is its start."""
    if body[0] not in _known:
        _known[body[0]] = [Stop(None, (Step(body, 0),)), *_stops_in(body, (), is_usable=True)]
    return _known[body[0]]


def _stops_in(block: list[ast.stmt], above: tuple[Step, ...], *, is_usable: bool) -> Iterator[Stop]:
    for at, statement in enumerate(block):
        if isinstance(statement, _DEFINITIONS):
            continue
        steps = (*above, Step(block, at))
        for node in (node for part in _own_parts(statement) for node in ast.walk(part)):
            if isinstance(node, ast.Call | Yield):
                yield Stop(node, steps, is_usable and _comes_first(statement, node))
        if isinstance(statement, Loop):
            yield Stop(statement, (*steps, Step(statement.body, 0)), is_usable)
        for inner in _blocks(statement):
            yield from _stops_in(inner, steps, is_usable=is_usable and _can_be_entered(statement, inner))


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    holders = (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
    return [block for one in holders for name in ("body", "orelse", "finalbody") if (block := getattr(one, name, []))]


def _own_parts(statement: ast.stmt) -> list[ast.expr]:
    """Return its expressions, without those of its blocks."""
    items = (item.context_expr for item in getattr(statement, "items", ()))
    return [*(one for one in ast.iter_child_nodes(statement) if isinstance(one, ast.expr)), *items]


def _can_be_entered(statement: ast.stmt, block: list[ast.stmt]) -> bool:
    """Return True if a resume can jump into this block. It cannot enter a handler, whose exception is not saved."""
    if isinstance(statement, ast.Try):
        return block is statement.body
    return isinstance(statement, Loop | ast.If | ast.With | ast.Match)


def _comes_first(statement: ast.stmt, node: ast.AST) -> bool:
    """Return True if the statement has only read variables before it gets to this node, so that it can begin again."""
    if isinstance(statement, ast.If):
        return _leads(statement.test, node)
    is_simple = isinstance(statement, _SIMPLE)
    is_simple |= isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name)
    value = getattr(statement, "value", None) if is_simple else None
    return value is not None and (value is node if isinstance(node, Yield) else _leads(value, node))


def _leads(expression: ast.AST, node: ast.AST) -> bool:
    if expression is node:
        return True
    for part in _in_order(expression):
        if node in ast.walk(part):
            return _leads(part, node)
        is_callee = isinstance(expression, ast.Call) and part is expression.func
        while is_callee and isinstance(part, ast.Attribute):
            part = part.value
        if not isinstance(part, ast.Name | ast.Constant):
            break
    return False


def _in_order(expression: ast.AST) -> list[ast.expr]:
    """Return the first of the parts that are sure to be evaluated, each once."""
    if isinstance(expression, ast.Call):
        return [expression.func, *expression.args, *(one.value for one in expression.keywords)]
    if isinstance(expression, ast.BinOp | ast.UnaryOp | ast.Attribute | ast.Subscript | ast.Tuple | ast.List):
        return [one for one in ast.iter_child_nodes(expression) if isinstance(one, ast.expr)]
    if isinstance(expression, ast.Compare):
        return [expression.left, expression.comparators[0]]
    if isinstance(expression, ast.NamedExpr | ast.Starred):
        return [expression.value]
    return expression.values[:1] if isinstance(expression, ast.BoolOp) else []


def mark_of(stop: Stop, body: list[ast.stmt]) -> dict[str, Any]:
    """Return what finds the stop again, also in a script that has been edited elsewhere."""
    alike = _alike(body, _title_of(stop))
    return {"stop": _title_of(stop), "number": alike.index(stop), "among": len(alike), "text": _text_of(stop)}


def find(mark: dict[str, Any], body: list[ast.stmt]) -> Stop | None:
    alike = _alike(body, mark["stop"])
    same = [stop for stop in alike if _text_of(stop) == mark["text"]]
    if len(same) != 1 and len(alike) == mark["among"]:
        same = [alike[mark["number"]]]
    return same[0] if len(same) == 1 and same[0].is_usable else None


def _alike(body: list[ast.stmt], title: str) -> list[Stop]:
    return [stop for stop in stops_in(body) if _title_of(stop) == title]


@functools.lru_cache(maxsize=4096)
def _title_of(stop: Stop) -> str:
    """Return a title such as "for batch / with / update()".

    It has no constant of the script, since that may be a secret.
    """
    node = stop.node
    titles = [_head_of(block) for block in stop.open_blocks()]
    if isinstance(node, ast.Call):
        titles.append(f"{getattr(node.func, 'attr', None) or getattr(node.func, 'id', '')}()")
    elif isinstance(node, Yield):
        titles.append("yield" if isinstance(node, ast.Yield) else "yield from")
    return " / ".join(titles)


def _head_of(block: ast.AST) -> str:
    if isinstance(block, ast.For):
        return "for " + ", ".join(one.id for one in ast.walk(block.target) if isinstance(one, ast.Name))
    return "while" if isinstance(block, ast.While) else "with"


def _text_of(stop: Stop) -> str:
    node = stop.node
    return "" if node is None else digest_of(getattr(node, "iter", None) or getattr(node, "test", node))
