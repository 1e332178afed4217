"""A *routine* is the source of a function or of a module, together with its code.

A *rest* is what a function does from a stop on, compiled on its own (`rests.py`).
"""

from __future__ import annotations

import ast
import functools
import gc
import inspect
import sys
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

import xxhash

from savegame.state.frames import sources
from savegame.state.frames.liveness import assigned
from savegame.state.objects import bytecode, records, territory

ITERABLE = ".0"  # the argument of a generator expression

_of_rests: dict[int, tuple[CodeType, Routine]] = {}  # by the `id` of the code of each rest


@dataclass(eq=False)
class Routine:
    code: CodeType
    namespace: dict[str, Any]
    body: list[ast.stmt]
    within: tuple[ast.AST, ...]  # the definitions around the body, the innermost last

    @property
    def is_function(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_OPTIMIZED)

    @property
    def name(self) -> str:
        """The module and qualified name, such as "agents.ppo:Agent.update"."""
        return f"{territory.name_of(self.namespace)}:{_qualified(self.within)}"

    @property
    def class_name(self) -> str | None:
        return next((one.name for one in reversed(self.within) if isinstance(one, ast.ClassDef)), None)

    def note_rest(self, code: CodeType) -> None:
        _of_rests[id(code)] = code, self


def is_rest(code: CodeType) -> bool:
    return id(code) in _of_rests


def of_frame(frame: FrameType) -> Routine | None:
    code = frame.f_code
    return _of_rests[id(code)][1] if is_rest(code) else of_code(code, frame.f_globals)


def of_code(code: CodeType, namespace: dict[str, Any], tree: ast.Module | None = None) -> Routine | None:
    """Return None if the source is not at hand. `tree` is that of its file, if the caller has it."""
    tree = tree or sources.tree_of(code, namespace)
    if tree is None:
        return None
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return Routine(code, namespace, tree.body, ())
    found = [path for path in _definitions(tree).get((code.co_name, code.co_firstlineno), ()) if _fits(path[-1], code)]
    return Routine(code, namespace, _body_of(found[0][-1]), found[0]) if len(found) == 1 else None


def named(name: str) -> list[Routine]:
    """Return the functions that have this name, in the order of their lines. Nothing is imported."""
    module, _, qualified = name.partition(":")
    running = [one for one in territory.frames_from(sys._getframe(1)) if territory.name_of(one.f_globals) == module]
    roots = [(frame.f_code, frame.f_globals) for frame in running if not is_rest(frame.f_code)]
    namespaces = [records.dict_of(sys.modules.get(module)), *(frame.f_globals for frame in running)]
    for namespace in {id(one): one for one in namespaces}.values():
        roots += ((one.__code__, one.__globals__) for one in _functions_at(namespace, qualified))
    short = qualified.rpartition(".")[2]
    codes = {
        id(code): (code, home) for root, home in roots for code in bytecode.codes_in(root) if code.co_name == short
    }
    found = (of_code(code, home) for code, home in codes.values())
    return sorted((one for one in found if one and one.name == name), key=lambda one: one.code.co_firstlineno)


def _functions_at(namespace: dict[str, Any], qualified: str) -> list[FunctionType]:
    """Return the outermost function of a qualified name, with those that its decorators hide."""
    first, *rest = qualified.partition(".<locals>.")[0].split(".")
    found = namespace.get(first)
    for part in rest:
        found = records.members_of(found).get(part) if issubclass(type(found), type) else None
    functions = [one for one in (found, bytecode.function_in(found)) if type(one) is FunctionType]
    for function in functions:
        inner = (one for cell in function.__closure__ or () for one in gc.get_referents(cell))
        functions += (one for one in inner if type(one) is FunctionType and one not in functions)
    return functions


def digest_of(node: ast.AST) -> str:
    return xxhash.xxh3_64_hexdigest(ast.unparse(node).encode("utf-8", "surrogatepass"))[:8]


@functools.lru_cache(maxsize=64)
def _definitions(tree: ast.Module) -> dict[tuple[str, int], list[tuple[ast.AST, ...]]]:
    """Return the way to each function and generator expression, by the name and the first line of its code."""
    found: dict[tuple[str, int], list[tuple[ast.AST, ...]]] = {}
    unvisited: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(tree, ())]
    for node, within in unvisited:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.GeneratorExp):
            within = (*within, node)
        if isinstance(node, ast.FunctionDef | ast.GeneratorExp):
            first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((_name_of(node), first), []).append(within)
        unvisited += ((child, within) for child in ast.iter_child_nodes(node))
    return found


def _name_of(node: ast.AST) -> str:
    return str(getattr(node, "name", "<genexpr>"))


def _qualified(within: tuple[ast.AST, ...]) -> str:
    outer = (_name_of(one) + (".<locals>" * (not isinstance(one, ast.ClassDef))) for one in within[:-1])
    return ".".join([*outer, *map(_name_of, within[-1:])]) or "<module>"


def _fits(node: ast.AST, code: CodeType) -> bool:
    """Tell generator expressions on one line apart, by their variables."""
    if not isinstance(node, ast.GeneratorExp):
        return True
    return assigned(one.target for one in node.generators) <= {*code.co_varnames, *code.co_cellvars}


@functools.lru_cache(maxsize=256)
def _body_of(node: ast.AST) -> list[ast.stmt]:
    """Write a generator expression out as statements."""
    if isinstance(node, ast.FunctionDef):
        return node.body
    assert isinstance(node, ast.GeneratorExp)
    inner: ast.stmt = ast.Expr(ast.Yield(node.elt))
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            inner = ast.If(test, [inner], [])
        source = ast.Name(ITERABLE, ast.Load()) if clause is node.generators[0] else clause.iter
        inner = ast.For(clause.target, source, [inner], [])
    return [ast.fix_missing_locations(ast.copy_location(inner, node))]
