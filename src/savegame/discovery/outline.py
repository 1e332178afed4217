"""Takes from a file what the search for loops needs: its functions, their loops, and what each calls and assigns."""

from __future__ import annotations

import ast
from collections import defaultdict
from typing import Any, NamedTuple

from savegame.discovery.sources import Dotted, SourceFile, imported_by

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LEAVES = (ast.Name, ast.Constant)
_WITHOUT_CODE = frozenset(("ctx", "op", "ops", "annotation", "returns"))


class Block:
    """Code that runs as one: an outermost loop, or all the rest of a function or a module."""

    def __init__(self, scope: ScopeBlock) -> None:
        self.scope = scope
        self.calls: list[ast.Call] = []


class LoopBlock(Block):
    def __init__(self, scope: ScopeBlock, node: ast.For | ast.While) -> None:
        super().__init__(scope)
        self.node = node


class ScopeBlock(Block):
    """A function or a module."""

    def __init__(
        self, source: SourceFile, node: Function | None, parent: ScopeBlock | None, owner: Class | None
    ) -> None:
        super().__init__(self)
        self.source, self.node, self.parent, self.owner = source, node, parent, owner
        self.names: dict[str, list[Definition]] = defaultdict(list)
        self.loops: list[LoopBlock] = []
        self.returned: list[ast.expr] = []
        self.is_generator = False

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "")


class Class:
    def __init__(self, node: ast.ClassDef, scope: ScopeBlock) -> None:
        self.node, self.scope = node, scope
        self.methods: dict[str, ScopeBlock] = {}


class Instance(NamedTuple):
    of: Class


class Assigned(NamedTuple):
    value: ast.expr
    scope: ScopeBlock


class Unknown:
    """Stands for what a parameter holds."""


UNKNOWN = Unknown()
Definition = ScopeBlock | Class | Instance | Assigned | Dotted | Unknown


class FileOutline:
    """Of one file. Unless it is the script, its `if __name__ == "__main__"` is left out."""

    def __init__(self, source: SourceFile, is_script: bool) -> None:
        self.module = ScopeBlock(source, None, None, None)
        self.functions: dict[ast.AST, ScopeBlock] = {}
        self.attributes: list[tuple[str, ScopeBlock | Assigned]] = []  # methods, and what is assigned to attributes
        self.imports: list[Dotted] = []
        self._source = source
        self._pending: list[tuple[Any, Block, Class | None]] = []
        self._push([node for node in source.tree.body if is_script or not _is_for_main(node)], self.module)
        while self._pending:  # no recursion: a sum of many terms is as deep as it is long
            self._visit(*self._pending.pop())

    def _push(self, nodes: list[Any], block: Block, owner: Class | None = None) -> None:
        self._pending += [(node, block, owner) for node in nodes if not isinstance(node, _LEAVES)]

    def _visit(self, node: Any, block: Block, owner: Class | None) -> None:
        if isinstance(node, ast.Call):
            block.calls.append(node)
            self._push([node.func, *node.args, *[one.value for one in node.keywords]], block)
        elif isinstance(node, ast.Attribute):
            self._push([node.value], block)
        elif isinstance(node, Function):
            self._function(node, block, owner)
        elif isinstance(node, ast.ClassDef):
            block.scope.names[node.name].append(defined := Class(node, block.scope))
            self._push(node.body, block, defined)
        elif isinstance(node, ast.For | ast.While) and block is block.scope and owner is None:
            self._loop(node, block.scope)
        elif isinstance(node, ast.AST):
            self._note(node, block.scope, owner)
            for field in node._fields:
                if field not in _WITHOUT_CODE and (value := getattr(node, field, None)):
                    self._push(value if isinstance(value, list) else [value], block, owner)

    def _loop(self, node: ast.For | ast.While, scope: ScopeBlock) -> None:
        scope.loops.append(loop := LoopBlock(scope, node))
        self._note(node, scope, None)
        self._push(node.body, loop)
        self._push(node.orelse, scope)
        if isinstance(node, ast.For):
            self._push([node.iter], scope)
        else:
            self._push([node.test], loop)

    def _function(self, node: Function, block: Block, owner: Class | None) -> None:
        scope = self.functions[node] = ScopeBlock(self._source, node, block.scope, owner)
        given = node.args
        parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs, *filter(None, (given.vararg, given.kwarg))]
        for parameter in parameters:
            is_self = owner and parameter is parameters[0] and parameter.arg in ("self", "cls")
            scope.names[parameter.arg].append(Instance(owner) if owner and is_self else UNKNOWN)
        if isinstance(node, ast.Lambda):
            scope.returned.append(node.body)
            self._push([node.body], scope)
            return
        self._push(node.body, scope)
        if owner:
            owner.methods[node.name] = scope
            self.attributes.append((node.name, scope))
        else:
            block.scope.names[node.name].append(scope)

    def _note(self, node: ast.AST, scope: ScopeBlock, owner: Class | None) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, Assigned(node.value, scope), owner)
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            self._assign(node.target, Assigned(node.value, scope), owner)
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign(node.target, Assigned(node.iter, scope), None)
        elif isinstance(node, ast.withitem) and node.optional_vars:
            self._assign(node.optional_vars, Assigned(node.context_expr, scope), None)
        elif isinstance(node, ast.Return) and node.value:
            scope.returned.append(node.value)
        elif isinstance(node, ast.Yield | ast.YieldFrom):
            scope.is_generator = True
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, scope)

    def _assign(self, target: ast.expr, assigned: Assigned, owner: Class | None) -> None:
        if isinstance(target, ast.Name) and owner:
            self.attributes.append((target.id, assigned))
        elif isinstance(target, ast.Name):
            assigned.scope.names[target.id].append(assigned)
        elif isinstance(target, ast.Attribute):
            self.attributes.append((target.attr, assigned))
        elif isinstance(target, ast.Tuple | ast.List):
            values = assigned.value.elts if isinstance(assigned.value, ast.Tuple) else []
            for index, part in enumerate(target.elts):
                is_paired = len(values) == len(target.elts)
                self._assign(part, assigned._replace(value=values[index]) if is_paired else assigned, owner)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: ScopeBlock) -> None:
        for alias, name in zip(node.names, imported_by(node, self._source.path), strict=True):
            self.imports.append(name)
            if isinstance(node, ast.Import) and not alias.asname:
                scope.names[name.parts[0]].append(Dotted(name.parts[:1]))
            else:
                scope.names[alias.asname or alias.name].append(name)


def _is_for_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
