"""Works out which functions an expression may stand for, by following names through assignments and imports.

The order of statements plays no part: a name may mean anything that is ever assigned to it.
"""

from __future__ import annotations

import ast
import builtins
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path

from savegame.discovery import signs
from savegame.discovery.outline import UNKNOWN, Assigned, Class, Definition, FileOutline, Instance, ScopeBlock, Unknown
from savegame.discovery.sources import Dotted, ImportPaths

# A `Dotted` is a module or something in a library. A `str` is an attribute of that name, of any object.
Meaning = ScopeBlock | Class | Instance | Dotted | Unknown | str
# Each has True if the source leads to it, and False if it merely has the name of the attribute.
Meanings = dict[Meaning, bool]
_TAKING_OUT = ("get", "pop", "values", "items")  # of a dict
_NOT_WRAPPING = signs.SCANS | signs.STARTING
_MOST_DEPTH = 40


class Resolver:
    def __init__(self, outlines: Mapping[Path, FileOutline], files: ImportPaths) -> None:
        self._outlines, self._files = outlines, files
        self._attributes: dict[str, list[Definition]] = defaultdict(list)
        self._known: dict[Hashable, Meanings] = {}
        self._depth = 0
        for outline in outlines.values():
            for name, definition in outline.attributes:
                self._attributes[name].append(definition)

    def of(self, node: ast.expr, scope: ScopeBlock) -> Meanings:
        """Return what an expression may be or hold. The caller must not change the result."""
        if isinstance(node, ast.Name):
            return self._name(node.id, scope)
        if isinstance(node, ast.Attribute):
            return self._once(node, lambda: self._attribute(node, scope))
        if isinstance(node, ast.Call):
            return self._once(node, lambda: self._result(node, scope))
        if isinstance(node, ast.Lambda):
            function = self._outlines[scope.source.path].functions.get(node)
            return {function: True} if function else {}
        parts = _parts_of(node)
        return _merged(self.of(part, scope) for part in parts) if parts else {}

    def methods(self, cls: Class) -> dict[str, ScopeBlock]:
        """Return those that it defines or inherits."""
        found, lineage = dict[str, ScopeBlock](), [cls]
        for one in lineage:
            found = one.methods | found
            bases = _merged(self.of(base, one.scope) for base in one.node.bases)
            lineage += [base for base in bases if isinstance(base, Class) and base not in lineage]
        return found

    def _once(self, key: Hashable, work: Callable[[], Meanings]) -> Meanings:
        """Remember an answer. A question that comes up within its own answer, as in `f = jit(f)`, adds nothing."""
        if key not in self._known:
            if self._depth > _MOST_DEPTH:
                return {UNKNOWN: True}
            self._known[key] = {}
            self._depth += 1
            self._known[key] = work()
            self._depth -= 1
        return self._known[key]

    def _defined(self, key: Hashable, definitions: list[Definition]) -> Meanings:
        if key not in self._known:
            plain = [one for one in definitions if not isinstance(one, Assigned)]
            found = self._known[key] = _merged(map(self._plain, plain))
            assigned = [self.of(*one) for one in definitions if isinstance(one, Assigned)]
            self._known[key] = _merged([found, *assigned])
        return self._known[key]

    def _plain(self, meaning: Meaning) -> Meanings:
        return self._imported(meaning) if isinstance(meaning, Dotted) else {meaning: True}

    def _name(self, name: str, scope: ScopeBlock) -> Meanings:
        while name not in scope.names and scope.parent:
            scope = scope.parent
        if name in scope.names:
            if (scope, name) not in self._known and self._depth > _MOST_DEPTH:
                return {UNKNOWN: True}
            self._depth += 1
            found = self._defined((scope, name), scope.names[name])
            self._depth -= 1
            return found
        if hasattr(builtins, name):
            return {Dotted(("builtins", name)): True}
        starred = (one for one in scope.names.get("*", ()) if isinstance(one, Dotted))
        return _merged(self._imported(Dotted((*one.parts[:-1], name), one.root)) for one in starred)

    def _imported(self, name: Dotted) -> Meanings:
        return self._once(name, lambda: self._look_up(name) or {name: True})

    def _look_up(self, name: Dotted) -> Meanings:
        for file, rest in self._files.modules_in(name):
            if len(rest) == 1 and file in self._outlines:
                module = self._outlines[file].module
                found = self._name(rest[0], module)
                return found if rest[0] in module.names else {**found, name: True}
        return {}

    def _attribute(self, node: ast.Attribute, scope: ScopeBlock) -> Meanings:
        holders, found = self.of(node.value, scope), list[Meanings]()
        for holder, is_sure in holders.items():
            if isinstance(holder, Dotted):
                found.append(self._imported(Dotted((*holder.parts, node.attr), holder.root)) if is_sure else {})
            elif isinstance(holder, Class | Instance):
                method = self.methods(holder if isinstance(holder, Class) else holder.of).get(node.attr)
                found.append({method: is_sure} if method else {})
        if not _is_imported(node, scope) and not _is_super(node.value):
            by_name = self._defined(node.attr, self._attributes.get(node.attr, []))
            found.append({node.attr: True, **{one: False for one in by_name if one != node.attr}})
        return _merged(found)

    def _result(self, call: ast.Call, scope: ScopeBlock) -> Meanings:
        if isinstance(call.func, ast.Call):  # as in `jit(train)(key)`, which gives data
            return {}
        if _is_super(call) and scope.owner:
            return _merged(self.of(base, scope.owner.scope) for base in scope.owner.node.bases)
        found: list[Meanings] = []
        for callee, is_sure in self.of(call.func, scope).items():
            if isinstance(callee, Class):
                found.append({Instance(callee): is_sure})
            elif isinstance(callee, ScopeBlock):
                returned = self._returned(callee)
                found.append(returned if is_sure else dict.fromkeys(returned, False))
            elif isinstance(callee, Dotted) and callee.parts[-1] in signs.DIFFERENTIATING:
                found.append({callee: is_sure})
            elif isinstance(callee, Dotted) and callee.parts[-1] not in _NOT_WRAPPING and is_sure:
                found += [self.of(one, scope) for one in arguments_of(call)]  # it may wrap them, as `partial` does
        method = call.func
        if isinstance(method, ast.Attribute) and (method.attr in _TAKING_OUT or isinstance(method.value, ast.Call)):
            found.append(self.of(method.value, scope))  # as in `Agent().to(device)`
        return _merged(found)

    def _returned(self, function: ScopeBlock) -> Meanings:
        """Return what a call of the function may give.

        A generator stands for its function, since whoever draws from it runs that.
        """
        if function.is_generator:
            return {function: True}
        return self._once(function, lambda: _merged(self.of(one, function) for one in function.returned))


def arguments_of(call: ast.Call) -> Iterator[ast.expr]:
    yield from call.args
    yield from (one.value for one in call.keywords)


def _merged(several: Iterable[Meanings]) -> Meanings:
    merged: Meanings = {}
    for meanings in several:
        for meaning, is_sure in meanings.items():
            merged[meaning] = is_sure or merged.get(meaning, False)
    return merged


def _parts_of(node: ast.expr) -> list[ast.expr]:
    """Return the expressions that a container holds, or that a choice is made from."""
    if isinstance(node, ast.Subscript | ast.Starred | ast.DictComp):
        return [node.value]
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return node.elts
    if isinstance(node, ast.Dict | ast.BoolOp):
        return node.values
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.ListComp | ast.GeneratorExp):
        return [node.elt]
    return []


def _is_super(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"


def _is_imported(node: ast.expr, scope: ScopeBlock) -> bool:
    """Return True for `module.name`, whose last part is then no object's attribute."""
    if not isinstance(node, ast.Attribute) or not isinstance(node.value, ast.Name):
        return False
    while node.value.id not in scope.names and scope.parent:
        scope = scope.parent
    definitions = scope.names.get(node.value.id, [UNKNOWN])
    return all(isinstance(one, Dotted) and len(one.parts) == 1 and not one.root for one in definitions)
