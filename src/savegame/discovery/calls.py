"""The call graph of a program: which code may run which, and how sure that is."""

from __future__ import annotations

import ast
import enum
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from savegame.discovery import signs
from savegame.discovery.meanings import Meaning, Meanings, Resolver, arguments_of
from savegame.discovery.outline import UNKNOWN, Block, Class, FileOutline, Instance, LoopBlock, ScopeBlock
from savegame.discovery.sources import Dotted, ImportPaths

CALLED = ("__call__", "forward")  # what calling an object runs
_ITERATED = ("__iter__", "__next__")


class Doubt(enum.IntEnum):
    NONE = 0  # the source leads from the call to the function
    BY_NAME = 1  # a method has the name that is called
    BY_VALUE = 2  # a parameter is called, and may hold any callable object, or any function that is passed around


class Scan(Block):
    """A call of `lax.scan` or the like, as a loop of its own."""

    def __init__(self, within: Block, call: ast.Call) -> None:
        super().__init__(within.scope)
        self.within, self.calls = within, [call]


class CallGraph:
    def __init__(self, outlines: Mapping[Path, FileOutline], files: ImportPaths) -> None:
        functions = [one for outline in outlines.values() for one in outline.functions.values()]
        scopes = [*(outline.module for outline in outlines.values()), *functions]
        self.loops = [loop for scope in scopes for loop in scope.loops]
        self.scans: list[Scan] = []
        self.traced: set[Block] = set()  # the functions that are given to `jit`, `compile` or the like
        self.started: dict[ScopeBlock, Block] = {}  # those that run in a new process or thread, with who starts each
        self.words: dict[Block, set[str]] = defaultdict(set)  # the methods and the libraries' functions that it calls
        self.used: set[Dotted] = set()  # the names in libraries that are called or passed
        self._resolver = Resolver(outlines, files)
        self._callees: dict[Block, dict[Block, Doubt]] = defaultdict(dict)
        self._callers: dict[Block, dict[Block, Doubt]] = defaultdict(dict)
        self._any_value = Block(scopes[0])  # it calls whatever a parameter may hold
        for block in (*scopes, *self.loops):
            for call in block.calls:
                self._add_call(block, call)
        for scan in self.scans:
            self._add_call(scan, scan.calls[0])
        for loop in self.loops:
            self._add_loop(loop)
        for function in functions:
            self._add_function(function)

    def reached_from(self, starts: Iterable[Block], most: Doubt, not_into: Container[Block] = ()) -> set[Block]:
        """Return `starts` and what they may run. A block of `not_into` is in the result, but is not followed."""
        return _closure(starts, self._callees, most, not_into)

    def calling(self, words: frozenset[str], most: Doubt) -> set[Block]:
        """Return the blocks that may lead to a call of one of these words."""
        direct = (block for block, called in self.words.items() if not words.isdisjoint(called))
        return _closure(direct, self._callers, most, ())

    def _link(self, caller: Block, callee: Block, doubt: Doubt) -> None:
        least = min(doubt, self._callees[caller].get(callee, doubt))
        self._callees[caller][callee] = self._callers[callee][caller] = least

    def _link_methods(self, caller: Block, cls: Class, names: Iterable[str], doubt: Doubt) -> None:
        methods = self._resolver.methods(cls)
        for name in methods.keys() & names:
            self._link(caller, methods[name], doubt)

    def _add_call(self, block: Block, call: ast.Call) -> None:
        callees = self._resolver.of(call.func, block.scope)
        self._add_callees(block, callees)
        libraries = [one for one, is_sure in callees.items() if isinstance(one, Dotted) and is_sure]
        if _is_open(call.func, callees):
            self._link(block, self._any_value, Doubt.BY_VALUE)
        if any(_last_word(one) in signs.STARTING for one in callees) and ScopeBlock not in map(type, callees):
            targets = [*call.args[:1], *(one.value for one in call.keywords if one.arg in ("target", "fn"))]
            for target in targets:
                functions = self._resolver.of(target, block.scope)
                self.started.update({one: block for one in functions if isinstance(one, ScopeBlock)})
            return
        tracers = {one.parts[-1] for one in libraries if _is_tracing(one)}
        if tracers & signs.SCANS and not isinstance(block, Scan):
            self.scans.append(Scan(block, call))
        is_users = len(libraries) < len(callees) or not callees
        is_passed_on = is_users or any(one.parts[-1] == "partial" for one in libraries)
        for argument in arguments_of(call):
            given = self._resolver.of(argument, block.scope)
            self._add_argument(block, given, is_passed_on)
            if tracers and not is_users and argument in call.args[:3]:  # `fori_loop` takes its function third
                self.traced.update(one for one, is_sure in given.items() if isinstance(one, ScopeBlock) and is_sure)

    def _add_callees(self, block: Block, callees: Meanings) -> None:
        for callee, is_sure in callees.items():
            doubt = Doubt.NONE if is_sure else Doubt.BY_NAME
            if isinstance(callee, str):
                self.words[block].add(callee)
            elif isinstance(callee, Dotted):
                self.words[block].add(callee.parts[-1])
                self.used.add(callee)
            elif isinstance(callee, ScopeBlock):
                self._link(block, callee, doubt)
            elif isinstance(callee, Instance):
                self._link_methods(block, callee.of, CALLED, doubt)
            elif isinstance(callee, Class):
                self._link_methods(block, callee, ("__init__", "__post_init__", "__enter__", "__exit__"), doubt)
                self._use_bases(callee)

    def _use_bases(self, cls: Class) -> None:
        for base in cls.node.bases:
            self.used.update(one for one in self._resolver.of(base, cls.scope) if isinstance(one, Dotted))

    def _add_argument(self, block: Block, given: Meanings, is_passed_on: bool) -> None:
        """Link a block to what it passes as an argument.

        Whoever is given a function may call it: at once, or later through a parameter or an attribute.
        """
        for one, is_sure in given.items():
            doubt = Doubt.NONE if is_sure else Doubt.BY_NAME
            if isinstance(one, ScopeBlock):
                self._link(block, one, doubt)
                if is_passed_on and is_sure:
                    self._link(self._any_value, one, Doubt.BY_VALUE)
            elif isinstance(one, Instance):
                self._link_methods(block, one.of, (*CALLED, "__next__"), doubt)
            elif isinstance(one, Dotted):
                self.used.add(one)

    def _add_loop(self, loop: LoopBlock) -> None:
        self._link(loop.scope, loop, Doubt.NONE)
        if isinstance(loop.node, ast.While):
            return
        for one, is_sure in self._resolver.of(loop.node.iter, loop.scope).items():
            doubt = Doubt.NONE if is_sure else Doubt.BY_NAME
            if isinstance(one, ScopeBlock) and one.is_generator:
                self._link(loop, one, doubt)
            elif isinstance(one, Instance):
                self._link_methods(loop, one.of, _ITERATED, doubt)

    def _add_function(self, function: ScopeBlock) -> None:
        if function.owner and function.name in CALLED:
            self._link(self._any_value, function, Doubt.BY_VALUE)
        for decorator in getattr(function.node, "decorator_list", ()):
            assert function.parent
            parts = [decorator.func, *decorator.args] if isinstance(decorator, ast.Call) else [decorator]
            names = [one for part in parts for one in self._resolver.of(part, function.parent)]
            tracers = {one.parts[-1] for one in names if isinstance(one, Dotted) and _is_tracing(one)}
            if tracers:
                self.traced.add(function)
                self.words[function] |= tracers
            elif not function.owner:  # the decorator may register it, as a command for instance
                self._link(function.parent, function, Doubt.BY_VALUE)


def _is_open(callee: ast.expr, meanings: Meanings) -> bool:
    """Return True if the source does not show what is called."""
    if isinstance(callee, ast.Attribute):
        return UNKNOWN in meanings and getattr(callee.value, "id", None) == "self"
    return not meanings or meanings.get(UNKNOWN, False)


def _last_word(meaning: Meaning) -> Meaning:
    return meaning.parts[-1] if isinstance(meaning, Dotted) else meaning


def _is_tracing(name: Dotted) -> bool:
    if name.parts == ("torch", "compile"):
        return True
    return name.parts[0] in signs.TRACING_PACKAGES and name.parts[-1] in signs.TRACING


def _closure(
    starts: Iterable[Block], links: Mapping[Block, Mapping[Block, Doubt]], most: Doubt, not_into: Container[Block]
) -> set[Block]:
    found = set(starts)
    queue = list(found)
    for block in queue:
        for other, doubt in links.get(block, {}).items():
            if doubt <= most and other not in found:
                found.add(other)
                if other not in not_into:
                    queue.append(other)
    return found
