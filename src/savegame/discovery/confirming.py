"""Tells from the live objects whether a loop can lead to a sign of training, where the source leaves that open.

`simulate(agent)` trains if `agent` learns, and not if it acts at random. So this follows the loop's variables to the
functions that they hold, and to the methods for which the code met so far has a name. It runs none of them.
"""

from __future__ import annotations

import ast
import gc
import itertools
import sys
import types
from collections.abc import Container, Iterable
from typing import Any

from savegame.discovery import signs
from savegame.state.objects import records, territory
from savegame.state.objects.bytecode import codes_in
from savegame.state.objects.territory import Owner

_IMPLIED = ("__call__", "forward", "__init__", "__iter__", "__next__", "__enter__", "__getattr__")
_SAMPLE = 100  # entries of each container. What follows them, as in a replay buffer, is taken to be alike.


def leads_to(words: frozenset[str], frame: types.FrameType, loop: ast.For | ast.While, files: Container[str]) -> bool:
    """Return True if the loop may call one of `words`. Besides the user's code, that in `files` is read."""
    walk = _Walk(files)
    variables = {**frame.f_globals, **frame.f_locals}
    for node in ast.walk(loop):
        if isinstance(node, ast.Name):
            walk.pending.append(variables.get(node.id))
        elif isinstance(node, ast.Attribute):
            walk.words.add(node.attr)
    if not walk.words.isdisjoint(signs.IMPORTING):
        return True
    while walk.pending and walk.words.isdisjoint(words):
        walk.advance()
    return not walk.words.isdisjoint(words)


class _Walk:
    def __init__(self, files: Container[str]) -> None:
        self.pending: list[Any] = []
        self.words = set(_IMPLIED)
        self._files = files
        self._namespaces: list[Any] = []  # of classes and modules. Their members count once there is a word for them.
        self._seen: dict[int, Any] = {}

    def advance(self) -> None:
        while self.pending:
            value = self.pending.pop()
            if gc.is_tracked(value) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self.pending += self._leads_of(value)
        members = (namespace[name] for namespace in self._namespaces for name in self.words & namespace.keys())
        self.pending += [one for one in members if gc.is_tracked(one) and id(one) not in self._seen]

    def _leads_of(self, value: Any) -> Iterable[Any]:
        cls = type(value)
        if cls is types.FunctionType:
            return self._leads_of_function(value)
        if issubclass(cls, type):
            for base in value.__mro__:
                self._add_namespace(records.members_of(base), base.__module__)
            return ()
        if issubclass(cls, types.ModuleType):
            self._add_namespace(records.dict_of(value), records.dict_of(value).get("__name__"))
            return ()
        if cls is types.FrameType or str(cls.__module__).partition(".")[0] in ("logging", "threading", "savegame"):
            return ()
        if cls is types.GeneratorType and value.gi_frame:
            return [*value.gi_frame.f_locals.values(), *self._read(value.gi_code, value.gi_frame.f_globals)]
        if cls is list or cls is tuple:
            return itertools.islice(value, _SAMPLE)
        if cls is dict:  # one with names for keys may be an object's attributes
            return value.values() if type(next(iter(value), None)) is str else itertools.islice(value.values(), _SAMPLE)
        return [cls, *gc.get_referents(value)[: 10 * _SAMPLE]]

    def _leads_of_function(self, function: types.FunctionType) -> list[Any]:
        held = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
        return [*held, *self._read(function.__code__, function.__globals__)]

    def _read(self, code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
        """Note the words of some code, and return the globals and modules that it names."""
        if not self._is_read(namespace):
            return []
        names = {name for inner in codes_in(code) for name in inner.co_names}
        self.words |= names
        return [namespace.get(name, sys.modules.get(name)) for name in names]

    def _add_namespace(self, members: Any, module_name: Any) -> None:
        module = sys.modules.get(module_name)
        if module is None or self._is_read(records.dict_of(module)):
            self._namespaces.append(members)

    def _is_read(self, namespace: dict[str, Any]) -> bool:
        return namespace.get("__file__") in self._files or territory.owner_of(namespace) is Owner.USER
