"""Compiles what a routine does from a stop on.

The rest of a `for` loop that is in mid-pass is this, so that `break` and `continue` keep their meaning:

    for _ in once:
        the statements after the stop
    else:
        for target in the saved iterator:
            the body

Every line keeps its number, so tracebacks are the script's own, and a rest can be saved like its routine.

A *stop* is a place in a function from which it can go on (`stops.py`). A *rest* is what a function does from a stop on,
compiled on its own.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import inspect
from collections import Counter
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

from savegame.state.frames import slots, sources
from savegame.state.frames.liveness import assigned, declared, read_first, reads
from savegame.state.frames.routines import Routine
from savegame.state.frames.stops import Loop, Step, Stop
from savegame.state.objects import bytecode

HOOK = "__savegame_rest__"  # a variable of each rest, which gives it what was saved. See `continuing.Hook`.
_NAME, _UNUSED = "__savegame_function__", "__savegame_unused__"
_READ_ALL = frozenset(("locals", "vars", "eval", "exec"))

Node = TypeVar("Node", bound=ast.AST)


@dataclass(eq=False)
class Rest:
    """With `loop`, it ends with the pass of that loop, and returns what `Hook.passed` or `Hook.broke` gives."""

    routine: Routine
    stop: Stop
    loop: Loop | None = None

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        body = _Unrolling(self.stop).rest_of(self.stop.steps)
        if self.loop is not None:
            body = list(map(_Breaking().visit, copy.deepcopy(body)))
            once = ast.For(ast.Name(_UNUSED, ast.Store()), ast.Tuple([ast.Constant(None)], ast.Load()), body, [])
            body = [_placed(once, self.loop), _placed(ast.Return(_ask("passed")), self.loop)]
        first = self.routine.code.co_varnames[0] if self.routine.code.co_argcount else None
        return [_Moving(first).visit(statement) for statement in copy.deepcopy(body)]

    @functools.cached_property
    def cells(self) -> list[str]:
        """The variables of the routine that closures share, as far as the rest mentions them."""
        code, mentioned = self.routine.code, self.live | self.assigned | _names_in(self.body)
        return sorted(mentioned & {*code.co_cellvars, *code.co_freevars}) if self.routine.is_function else []

    @functools.cached_property
    def live(self) -> set[str]:
        """The names that it may read before it assigns them."""
        found = read_first(self.body, set())
        return found | set(self.own) if self.reads_all else found

    @functools.cached_property
    def assigned(self) -> set[str]:
        return assigned(self.body) - {_UNUSED}

    @property
    def own(self) -> list[str]:
        """The variables of the routine. Those of a module are its globals."""
        return slots.names_of(self.routine.code) if self.routine.is_function else []

    @property
    def yields(self) -> bool:
        return bool(self.routine.code.co_flags & inspect.CO_GENERATOR) and self.loop is None

    @functools.cached_property
    def reads_all(self) -> bool:
        calls = (one for line in self.body for one in ast.walk(line) if isinstance(one, ast.Call) and len(one.args) < 2)
        return any(getattr(one.func, "id", "") in _READ_ALL - ({"vars"} if one.args else set()) for one in calls)

    @property
    def is_faithful(self) -> bool:
        """False if it would not mean the same as a function of its own."""
        is_mangled = any(name.startswith(f"_{self.routine.class_name}__") for name in self.own)
        return not is_mangled and (self.routine.is_function or not self.reads_all)

    def compile(self, variables: list[str]) -> CodeType:
        """Return the code of a function that gets these variables from the hook, or if it yields as arguments."""
        routine, head = self.routine, list[ast.stmt]()
        is_global = self.assigned - set(self.own)
        head += [ast.Global(sorted(is_global))] if is_global else []
        head += [ast.Nonlocal(self.cells)] if self.cells else []
        targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in variables]
        head += [] if self.yields else [ast.Assign([ast.Tuple(targets, ast.Store())], _ask("variables"))]
        place = self.stop.steps[-1].statement
        function = _function(_NAME, variables * self.yields, [*(_placed(one, place) for one in head), *self.body])
        tree = _within_class(routine.class_name, _function("outer", [HOOK, *self.cells], [function]))
        flags = routine.code.co_flags & __future__.annotations.compiler_flag
        module = compile(tree, routine.code.co_filename, "exec", flags, dont_inherit=True)
        code = next(one for one in bytecode.codes_in(module) if one.co_name == _NAME)
        names = {name: getattr(routine.code, name) for name in ("co_name", "co_qualname") if hasattr(code, name)}
        code = code.replace(co_consts=_with_originals(code, routine.code), **names)
        routine.note_rest(code)
        return code


@functools.lru_cache(maxsize=256)
def rest_of(routine: Routine, stop: Stop, loop: Loop | None = None) -> Rest:
    return Rest(routine, stop, loop)


class _Unrolling:
    def __init__(self, stop: Stop) -> None:
        self._stop, self._blocks = stop, stop.open_blocks()

    def rest_of(self, steps: tuple[Step, ...]) -> list[ast.stmt]:
        (block, at), statement = steps[0], steps[0].statement
        first = self._around(statement, steps[1].block, self.rest_of(steps[1:])) if steps[1:] else self._at(statement)
        return [*(_placed(one, statement) for one in first), *block[at + 1 :]]

    def _at(self, statement: ast.stmt) -> list[ast.stmt]:
        node = self._stop.node
        if node is None:
            return [statement]
        if isinstance(node, Loop):
            return [ast.Expr(_ask("arrive")), statement]
        if isinstance(node, ast.Call):
            other: ast.expr = _ask("call")
        else:
            other = ast.Yield(None) if isinstance(node, ast.Yield) else ast.YieldFrom(_ask("delegate"))
        return [copy.deepcopy(statement, {id(node): _placed(other, node)})]

    def _around(self, statement: ast.stmt, block: list[ast.stmt], inner: list[ast.stmt]) -> list[ast.stmt]:
        if isinstance(statement, Loop) and block is statement.body:
            number, again = self._blocks.index(statement), copy.copy(statement)
            if isinstance(again, ast.For):
                again.iter = _placed(_ask("iterable", number), again.iter)
            return [ast.For(ast.Name(_UNUSED, ast.Store()), _ask("once", number), inner, [again])]
        if isinstance(statement, ast.With):
            items = [ast.withitem(_ask("entered", self._blocks.index(item))) for item in statement.items]
            return [ast.With(items, inner)]
        if isinstance(statement, ast.Try):
            return [ast.Try(inner, statement.handlers, statement.orelse, statement.finalbody)]
        return inner


class _Breaking(ast.NodeTransformer):
    """Makes each `break` of the outermost loop a `return` that tells its line."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, Loop):
            node.orelse = list(map(self.visit, node.orelse))
            return node
        if isinstance(node, ast.Break):
            return _placed(ast.Return(_ask("broke", node.lineno)), node)
        return node if isinstance(node, ast.expr) else self.generic_visit(node)


class _Moving(ast.NodeTransformer):
    """Changes what would not work in another function. `first` is the routine's first argument."""

    def __init__(self, first: str | None) -> None:
        self._first = first

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            return node
        if isinstance(node, ast.Global | ast.Nonlocal):
            return _placed(ast.Pass(), node)
        if isinstance(node, ast.AnnAssign):  # a name that is declared global cannot have an annotation
            node = _placed(ast.Pass() if node.value is None else ast.Assign([node.target], node.value), node)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super" and self._first and not node.args:
            node.args = [_placed(ast.Name(name, ast.Load()), node) for name in ("__class__", self._first)]
        return self.generic_visit(node)


def _ask(name: str, *arguments: int) -> ast.expr:
    method = ast.Attribute(ast.Name(HOOK, ast.Load()), name, ast.Load())
    return ast.Call(method, [ast.Constant(one) for one in arguments], [])


def _placed(node: Node, where: ast.AST) -> Node:
    """Put a new node at the start of an old one."""
    if not hasattr(node, "lineno"):
        start = {"lineno": where.lineno, "col_offset": 0}  # type: ignore[attr-defined]
        vars(node).update(start, end_lineno=start["lineno"], end_col_offset=0)
    return ast.fix_missing_locations(node)


def _function(name: str, parameters: list[str], body: list[ast.stmt]) -> ast.stmt:
    (function,) = ast.parse(f"def {name}(): pass").body
    assert isinstance(function, ast.FunctionDef)
    function.args.args, function.body = [_placed(ast.arg(one), function) for one in parameters], body
    return function


def _within_class(name: str | None, function: ast.stmt) -> ast.Module:
    """Return a module with the function inside a class of this name, after which private attributes are named."""
    module = ast.parse(f"class {name}: pass" if name else "if True: pass")
    module.body[0].body = [function]  # type: ignore[attr-defined]
    return module


def _names_in(body: list[ast.stmt]) -> set[str]:
    return {name for line in body for name in (*reads(line), *declared(line))}


def _with_originals(code: CodeType, original: CodeType) -> tuple[Any, ...]:
    """Return the constants of a rest, with the routine's own inner functions, by which a restore finds those."""
    inner = [one for one in original.co_consts if type(one) is CodeType]
    counts = Counter(map(sources.outline_of, inner))
    known = {outline: one for one in inner if counts[outline := sources.outline_of(one)] == 1}
    return tuple(known.get(sources.outline_of(one), one) if type(one) is CodeType else one for one in code.co_consts)
