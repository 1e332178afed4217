"""The functions, classes and outputs that `state` reached at the start. A restarted script makes the same ones.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

import types
from collections.abc import Callable, Container
from typing import Any

from savegame.state.kinds import outputs
from savegame.state.objects.lineage import imported


class KnownCode:
    def __init__(self) -> None:
        self.by_name: dict[str, Any] = {}  # None for a name that two of them have
        self.label_of: Callable[[Any], str | None] = lambda value: None  # in the census
        self.words: Container[str] = ()  # of the program's own code
        self._at: dict[str, tuple[str, Any]] = {}  # by path: the name, and the value unless it is a bound method
        self._homes: dict[int, str] = {}  # by `id`: a name that has the path in it
        self._owners: dict[str, int] = {}  # by the path of a bound method: the `id` of its object

    def add(self, path: str, name: str, value: Any) -> None:
        is_method = type(value) is types.MethodType  # it would keep its object alive
        self._at[path] = name, None if is_method else value
        if outputs.is_method(value):
            self._owners[path] = id(value.__self__)
        if not is_method:
            first = self.by_name.get(name, value)
            self.by_name[name] = first if outputs.is_same_code(first, value) else None
            self.by_name[f"{name} at {path}"] = value
            self._homes.setdefault(id(value), f"{name} at {path}")

    def began_at(self, path: str) -> Any:
        """Return the code that was at this path, or None if there was none or a bound method."""
        return self._at.get(path, ("", None))[1]

    def factories(self) -> list[Any]:
        """Return the factories of defaultdicts, whose values may be defaultdicts with factories of their own."""
        return [value for path, (_, value) in self._at.items() if path.endswith(".default_factory") and value]

    def label_for(self, path: str, value: Any, *, is_in_set: bool) -> str | None:
        """Return the label of an object of the start that neither its path nor its name would find."""
        if self.began_at(path) is value and not is_in_set:
            return None
        is_plain = type(value) is not types.MethodType and imported(outputs.name_of(value)) is value
        return None if is_plain else self.label_of(value)

    def has_other_owner(self, path: str, method: types.MethodType) -> bool:
        owner = method.__self__
        return self._owners.get(path, id(owner)) != id(owner) and not outputs.stays_live(owner)

    def is_replaced(self, path: str, value: Any) -> bool:
        return path in self._at and not self.is_unchanged(path, outputs.name_of(value), value)

    def is_unchanged(self, path: str, name: str, value: Any) -> bool:
        first_name, first = self._at.get(path, ("", None))
        return first_name == name and (first is None or outputs.is_same_code(first, value))

    def name_for(self, name: str, value: Any) -> str:
        """Return a name under which another process finds this very code, or nothing."""
        if name not in self.by_name or outputs.is_same_code(self.by_name[name], value):
            return name
        return name if type(value) is types.MethodType else self._homes.get(id(value), f"another {name}")

    def output_for(self, name: str, value: Any) -> str:
        """Return a name for an output, which tells one of the start from others of its class."""
        return self._homes.get(id(value), name)
