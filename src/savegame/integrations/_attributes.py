"""An object as an item, without some of its attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from savegame.state import records
from savegame.state.handlers.base import AttrsHandler, Captured, Scope, Stray
from savegame.state.items import Attrs, is_configuration


def all_but(obj: Any, *names: str, where: Callable[[str, Any], bool] | None = None) -> Attrs:
    """An item made of the attributes of `obj`, also those that training adds, except the ones in `names`.

    With `where`, an attribute is also left out while `where(name, value)` is false. As in any plain object, code and
    outputs stay live, and what cannot be saved is a gap. A `state_dict` method of `obj` itself is not used. An
    attribute that leads back to `obj` brings in all of it, so name that one too.
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'all_but() takes each name as a string, as in all_but(agent, "config", "env"), not {names!r}')
    if not hasattr(obj, "__dict__") and not records.is_pure_python(obj.__class__):
        raise TypeError(f"all_but() takes an object with attributes, not a {type(obj).__name__}")
    return _AllBut(obj, frozenset(names), where)


class _AllBut(Attrs, AttrsHandler):
    def __init__(self, target: Any, left_out: frozenset[str], where: Callable[[str, Any], bool] | None) -> None:
        super().__init__(target, ())
        self._left_out, self._where = left_out, where

    def read(self, path: str) -> dict[str, Any]:
        fields = records.fields_of(self.target).items()
        return {name: value for name, value in fields if self._is_wanted(name, value)}

    def _is_wanted(self, name: str, value: Any) -> bool:
        if name in self._left_out or is_configuration(value):
            return False
        return self._where is None or self._where(name, value)

    def scope(self, outer: Scope) -> Scope:
        return super().scope(outer)._replace(lenient=True)

    def capture(self, obj: Attrs, path: str, scope: Scope) -> Captured:
        return Captured(self.read(path), {"complete": True})

    def only_saved(self, obj: Attrs, name: Any) -> Stray:
        return Stray.LEAVE if name in self._left_out else Stray.FOLLOW

    def only_live(self, obj: Attrs, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        """A new setting is the script's. So is all that a checkpoint of only some attributes does not have."""
        is_setting = value is None or isinstance(value, int | float | str)
        return Stray.REFUSE if info.get("complete") and not is_setting else Stray.LEAVE
