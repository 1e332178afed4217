"""Which names some code may read before it assigns them. Where that is not certain, a name counts as read."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Raise)


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node and all below it, but for the insides of functions and classes."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            stack += reversed(list(ast.iter_child_nodes(node)))


def reads(node: ast.AST) -> set[str]:
    """Return the names that a node reads from its scope, now or when the functions in it are called."""
    found, stack = set[str](), [node]
    while stack:  # a sum of many variables is as deep as it is long
        node = stack.pop()
        if isinstance(node, (*_COMPREHENSIONS, *FUNCTIONS)):
            found |= _read_from_outside(node)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        else:
            stack += ast.iter_child_nodes(node)
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return found


def _read_from_outside(scope: Any) -> set[str]:
    """Return what a comprehension or a function reads, other than its own variables."""
    found = set[str]().union(*map(reads, ast.iter_child_nodes(scope)))
    if isinstance(scope, _COMPREHENSIONS):
        return found - assigned(one.target for one in scope.generators) | reads(scope.generators[0].iter)
    own = {one.arg for one in ast.walk(scope.args) if isinstance(one, ast.arg)}
    own |= assigned(scope.body) if isinstance(scope.body, list) else set()
    return found - own | declared(scope) | reads(scope.args)


def declared(node: ast.AST) -> set[str]:
    """Return the names in a node's `global` and `nonlocal` statements."""
    return {name for one in ast.walk(node) if isinstance(one, ast.Global | ast.Nonlocal) for name in one.names}


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that these nodes may bind."""
    found = set()
    for node in (inner for outer in nodes for inner in in_scope(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            found.add(name)  # of a function, a class, an exception or a pattern
    return found


def read_first(body: list[ast.stmt], bound: set[str]) -> set[str]:
    """Return the names that `body` may read before it assigns them, if `bound` are assigned already."""
    found: set[str] = set()
    _block(body, bound, found)
    return found


def _block(body: list[ast.stmt], bound: set[str], found: set[str]) -> set[str]:
    """Add the names that `body` may read first to `found`. Return those that are sure to be assigned at its end."""
    for statement in body:
        bound = _statement(statement, bound, found)
    return bound


def _statement(node: ast.stmt, bound: set[str], found: set[str]) -> set[str]:
    if isinstance(node, ast.If):
        found |= reads(node.test) - bound
        yes, no = _block(node.body, bound, found), _block(node.orelse, bound, found)
        return no if isinstance(node.body[-1], _JUMPS) else yes & no
    if isinstance(node, ast.For | ast.While):
        head = [node.test] if isinstance(node, ast.While) else [node.iter, node.target]
        found |= set[str]().union(*map(reads, head)) - bound
        _block(node.body, bound | _targets(head[1:]), found)
        _block(node.orelse, bound, found)
        return bound
    if isinstance(node, ast.With):
        for item in node.items:
            found |= reads(item) - bound
            bound = bound | _targets([item.optional_vars] if item.optional_vars else [])
        after = _block(node.body, bound, found)
        return bound if any("suppress" in ast.unparse(item) for item in node.items) else after
    if isinstance(node, ast.Try):
        after = _block(node.body + node.orelse, bound, found)
        for handler in node.handlers:
            found |= reads(handler.type) - bound if handler.type else set()
            after = after & _block(handler.body, bound | {handler.name or ""}, found)
        return after | _block(node.finalbody, bound, found)
    found |= reads(node) - bound
    if isinstance(node, ast.Assign):
        return bound | _targets(node.targets)
    if isinstance(node, ast.AnnAssign) and node.value:
        return bound | _targets([node.target])
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom):
        return bound | assigned([node])
    return bound


def _targets(nodes: Iterable[ast.expr]) -> set[str]:
    found = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            found.add(node.id)
        elif isinstance(node, ast.Tuple | ast.List):
            found |= _targets(node.elts)
        elif isinstance(node, ast.Starred):
            found |= _targets([node.value])
    return found
