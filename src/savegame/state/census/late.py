"""The user's modules that are first imported during the loop. Nothing is known of their start, so all is saved."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from savegame.format.paths import join
from savegame.state.census import lenses
from savegame.state.census.lenses import Lens
from savegame.state.census.sorts import Role, sort_of
from savegame.state.kinds import outputs
from savegame.state.objects import bytecode, records, territory
from savegame.state.objects.lineage import module_of

_IMPORTING = frozenset(("import_module", "__import__", "register"))  # with these, code may take a text for a module


def imports_in(codes: Iterable[tuple[types.CodeType, dict[str, Any]]], words: set[str]) -> set[str]:
    """Return the modules that this code may import, and that are not loaded yet."""
    found = set[str]()
    for code, namespace in codes:
        if named := list(bytecode.names_of(code, "IMPORT_NAME")):
            package = namespace.get("__package__") or ""
            above = [package.rsplit(".", level)[0] for level in range(package.count(".") + 1)] if package else []
            named += [join(home, name) for home in above for name in named]
            parts = list(bytecode.names_of(code, "IMPORT_FROM"))
            found.update(named, (join(name, part) for name in named for part in parts))
    if not _IMPORTING.isdisjoint(words):
        texts = (word.partition(":")[0] for word in words)
        found.update(text for text in texts if text.replace(".", "_").isidentifier() and text[0] != ".")
    return {name for name in found if name and name not in sys.modules}


class LateModule:
    """`holders` has the module's globals, and the classes, functions, cells and caches that it defines, by label."""

    def __init__(self, name: str) -> None:
        self.name, self.holders = name, dict[str, tuple[Lens, Any]]()
        self._assigned: set[str] = set()
        unvisited, seen = [(name, lenses.GLOBALS, records.dict_of(sys.modules[name]))], set[int]()
        for label, lens, holder in unvisited:
            if id(holder) not in seen:
                seen.add(id(holder))
                self.holders[label] = lens, holder
                unvisited += self._inside(label, lens, holder)

    def _inside(self, label: str, lens: Lens, holder: Any) -> Iterator[tuple[str, Lens, Any]]:
        parts = {"__wrapped__": vars(holder).get("__wrapped__")} if lens is lenses.CACHE else lens.one(holder)
        if lens is lenses.FUNCTION:
            self._assigned.update(bytecode.names_of(holder.__code__, "STORE_GLOBAL", "STORE_ATTR"))
            parts.update(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
        for key, value in parts.items():
            role, inner = sort_of(type(value), value)
            if inner is not None and role in (Role.CLASS, Role.FUNCTION, Role.HOLDER) and self._is_own(value, role):
                yield join(label, key or "value"), inner, value

    def _is_own(self, code: Any, role: Role) -> bool:
        if role is Role.CLASS:
            return module_of(code) == self.name
        function = code if role is Role.FUNCTION else bytecode.function_in(code)
        if function is None:
            return type(code) is types.CellType
        return territory.name_of(function.__globals__) == self.name or "<locals>" in function.__qualname__

    def slots(self, words: set[str]) -> Iterator[tuple[str, str, Any]]:
        """Yield the label of a holder, and the name and value of a slot, for each that training may have changed."""
        for label, (lens, holder) in self.holders.items():
            for name, value in lens.one(holder).items() if lens.put else ():
                is_assigned = name in self._assigned or name in words or lens is lenses.CELL
                if not lens.counts(name, value, self._assigned | words) or outputs.is_output_class(type(value)):
                    continue
                if outputs.is_code(value):
                    is_state = name in self._assigned and type(value) is types.FunctionType
                else:
                    is_state = is_assigned or not _is_constant(value)
                if is_state:
                    yield label, name, value


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return sort_of(type(value), value).role is Role.CONSTANT
