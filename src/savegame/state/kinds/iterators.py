"""Python's own iterators, those of `itertools`, and generators that are used up."""

from __future__ import annotations

import builtins
import collections
import ctypes
import gc
import itertools
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

from savegame.format.graph import Node
from savegame.state.frames.continuing import UnderWay
from savegame.state.kinds import readers, suspended
from savegame.state.kinds.base import MISSING, Accepts, Captured, Handler, Kind, Place, Saved, Scope
from savegame.state.objects import records
from savegame.state.objects.lineage import member, module_of


def _used_up() -> Any:
    generator = (one for one in [0])
    generator.close()
    return generator


def _inside(view: Callable[[Any], Any]) -> Callable[[Any, int], Any]:
    def make(entries: Any, left: int) -> Any:
        iterator = iter(view(entries))
        collections.deque(itertools.islice(iterator, len(entries) - left), 0)
        return iterator

    return make


_OF_DICTS = {"dict_valueiterator": _inside(dict.values), "dict_itemiterator": _inside(dict.items)}
_TAKING_ALL = ("product", "permutations", "combinations", "combinations_with_replacement")  # of what they are given
_WHEN_USED_UP = (("chain", 0), ("islice", 2))  # the numbers of arguments that these then tell
_PRIVATE = ("_grouper", "__loader__")  # of itertools. The first cannot be made apart from its `groupby`.
_MAKERS: dict[str, Any] = {
    **{name: vars(builtins)[name] for name in ("iter", "reversed", "enumerate", "zip", "map", "filter")},
    **{name: one for name, one in vars(itertools).items() if type(one) is type and name not in _PRIVATE},
    **_OF_DICTS,
    "_deque_iterator": type(iter(collections.deque())),
    "generator": _used_up,
}


def kind_of(cls: type) -> Kind | None:
    if cls is types.GeneratorType:
        return Kind(
            "unknown", refine=lambda generator: suspended.kind_of(generator) if generator.gi_frame else ITERATOR
        )
    if (kind := readers.kind_of(cls)) is not None:
        return kind
    is_pythons = module_of(cls) in ("builtins", "itertools", "collections", "_collections")
    is_iterator = member(cls, "__next__") is not None or cls is _MAKERS["_tee_dataobject"]  # which two tees share
    if not is_pythons or not is_iterator or records.is_pure_python(cls):
        return None
    return Kind("object", refine=lambda iterator: ITERATOR if recipe_of(iterator) else None)  # type: ignore[arg-type,return-value]


def recipe_of(iterator: Any) -> tuple[str, tuple[Any, ...], Any] | None:
    """Return the name of what makes the iterator, its arguments and its position. None if Python does not tell."""
    name = type(iterator).__name__
    if name == "generator":
        return None if iterator.gi_frame else (name, (), None)
    if name in _OF_DICTS and (left := operator.length_hint(iterator)):  # pickle would get a copy of the values
        return name, (gc.get_referents(iterator)[0], left), None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # those of itertools tell nothing from Python 3.14 on
            maker, arguments, *position = iterator.__reduce__()
    except (TypeError, RuntimeError):  # the second if its dict has changed size
        return None
    is_known = _MAKERS.get(maker.__name__) is maker
    is_at_start = not position or (maker is iter and position[0] == 0)  # that of a dict comes back as that of a list
    return (maker.__name__, arguments, None if is_at_start else position[0]) if is_known else None


def build(state: Any) -> Any:
    name, arguments, position = state
    if name in _TAKING_ALL and any(type(one) not in (tuple, int) for one in arguments):
        raise ValueError(f"{name} is given something that may never end")
    iterator = _MAKERS[name](*(UnderWay(one) if _may_start_again(one) else one for one in arguments))
    if position is not None:
        iterator.__setstate__(position)
    if not position and (name, len(arguments)) in _WHEN_USED_UP and arguments[1:] in ((), (0,)):
        next(iterator, None)  # at which it lets go of its source, as the saved one had
    return iterator


def _may_start_again(value: Any) -> bool:
    """Return True for an iterator that is written in Python. Its `__iter__` has been called once already."""
    return type(member(type(value), "__next__")) is types.FunctionType


class IteratorHandler(Handler):
    name = "iterator"
    place = Place.LOOSE
    builds = True
    accepts = Accepts.GAPS

    def scope(self, outer: Scope) -> Scope:
        return outer

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(recipe_of(obj))

    def live_state(self, obj: Any, saved: Saved) -> Any:
        return recipe_of(obj) or MISSING

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        return build

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        new = build(state)
        if type(obj) is types.GeneratorType is type(new):
            obj.close()
        elif type(obj) is type(new):
            _swap(obj, new)
        elif state[:2] == ("iter", ((),)) and "__length_hint__" in vars(type(obj)):  # all are alike once used up
            collections.deque(obj, 0)
        else:
            return new
        return obj


def _swap(one: Any, other: Any) -> None:
    """Exchange all that two native iterators of one class hold, which is the only way to move most of them.

    Each reference just changes its holder, so the counts stay right.
    """
    start = object.__basicsize__
    bodies = [(ctypes.c_char * (type(one).__basicsize__ - start)).from_address(id(it) + start) for it in (one, other)]
    bodies[0].raw, bodies[1].raw = bodies[1].raw, bodies[0].raw


ITERATOR = IteratorHandler()
BUILDERS = (ITERATOR, *readers.BUILDERS)
