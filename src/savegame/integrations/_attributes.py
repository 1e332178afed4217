"""An object as an item without some of its attributes, and with one of its methods replaced."""

from __future__ import annotations

import copy
import enum
import numbers
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from savegame.state.items import Attrs, is_configuration
from savegame.state.kinds.base import MISSING, Accepts, AttrsHandler, Captured, Saved, Scope, Stray
from savegame.state.objects import records

_DEEPEST_SETTING = 8  # of nested containers; this also ends the walk of one that holds itself


def all_but(obj: Any, *names: str, where: Callable[[str, Any], bool] | None = None) -> Attrs:
    """Make an item of the attributes of `obj`, also those that training adds, except the ones in `names`.

    With `where`, an attribute is also left out while `where(name, value)` is false. As in any plain object, code and
    outputs stay live, and what cannot be saved is a gap. A `state_dict` method of `obj` itself is not used. An
    attribute that leads back to `obj` brings in all of it, so name that one too.
    """
    return _AllBut(obj, names, where)


def rest_of(obj: Any, *names: str, where: Callable[[str, Any], bool] | None = None) -> Attrs:
    """Make an item as `all_but` does with `names` and `where`, of an `obj` that holds settings beside its state.

    Numbers and text, and lists and dicts of those, are saved only once they differ from what they are now. So the
    script's edit of a setting that training never changes takes effect. Make it once, before training.
    """
    return _RestOf(obj, names, where)


class _AllBut(Attrs, AttrsHandler):
    accepts = Accepts.GAPS

    def __init__(self, target: Any, names: tuple[str, ...], where: Callable[[str, Any], bool] | None) -> None:
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f'Give each name as a string, as in all_but(agent, "config", "env"), not {names!r}')
        if not hasattr(target, "__dict__") and not records.is_pure_python(target.__class__):
            raise TypeError(f"This takes an object with attributes, not a {type(target).__name__}")
        super().__init__(target, ())
        self._left_out, self._where = frozenset(names), where

    def read(self) -> dict[str, Any]:
        fields = records.fields_of(self.target).items()
        return {name: value for name, value in fields if self._is_wanted(name, value)}

    def looks_after(self) -> set[str]:
        return {*self.read(), *self._left_out}

    def _is_wanted(self, name: str, value: Any) -> bool:
        if name in self._left_out or is_configuration(value):
            return False
        return self._where is None or self._where(name, value)

    def capture(self, obj: Attrs, scope: Scope) -> Captured:
        return Captured(self.read(), {"complete": True})

    def only_saved(self, obj: Attrs, name: Any) -> Stray:
        return Stray.LEAVE if name in self._left_out else Stray.FOLLOW

    def only_live(self, obj: Attrs, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        """Leave a new setting to the script, and also whatever a checkpoint of only some attributes lacks."""
        is_setting = value is None or isinstance(value, int | float | str)
        return Stray.REFUSE if info.get("complete") and not is_setting else Stray.LEAVE


class _RestOf(_AllBut):
    also_takes = ("state_dict",)  # in format 1, a dict of the numbers that had changed

    def __init__(self, target: Any, names: tuple[str, ...], where: Callable[[str, Any], bool] | None) -> None:
        super().__init__(target, names, where)
        self._first = {name: copy.deepcopy(value) for name, value in self.read().items() if _is_plain(value)}

    def capture(self, obj: Attrs, scope: Scope) -> Captured:
        if scope.starts:
            return super().capture(obj, scope)
        changed = {name: value for name, value in self.read().items() if not self._is_unchanged(name, value)}
        return Captured(changed, {"complete": True})

    def _is_unchanged(self, name: str, value: Any) -> bool:
        first = self._first.get(name, MISSING)
        return type(first) is type(value) and _is_plain(value) and bool(first == value)

    def live_state(self, obj: Attrs, saved: Saved) -> Any:
        return self.read()

    def only_live(self, obj: Attrs, name: Any, value: Any, info: dict[str, Any]) -> Stray:
        return Stray.LEAVE if _is_plain(value) else super().only_live(obj, name, value, info)


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (dict, list, tuple) and depth < _DEEPEST_SETTING:
        return all(_is_plain(inner, depth + 1) for inner in (value.values() if type(value) is dict else value))
    return value is None or isinstance(value, numbers.Number | str | enum.Enum | type | types.FunctionType)


@contextmanager
def shadowed(obj: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Put `function` in the place of the method `name` within this block, on this one `obj`."""
    earlier = {name: vars(obj)[name]} if name in vars(obj) else {}
    vars(obj)[name] = function
    try:
        yield
    finally:
        del vars(obj)[name]
        vars(obj).update(earlier)
