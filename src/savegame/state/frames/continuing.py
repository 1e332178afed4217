"""Saves a frame that is at a stop, and goes on from what was saved.

A frame is saved as a *mark*, which is JSON that finds its stop again, and a *state*, which has the values.

A *stop* is a place in a function from which it can go on (`stops.py`). A *rest* is what a function does from a stop on,
compiled on its own (`rests.py`).
"""

from __future__ import annotations

import ast
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType
from typing import Any

from savegame.state.frames import managers, routines, slots, stops
from savegame.state.frames.rests import HOOK, Rest, rest_of
from savegame.state.objects import frames

Mark = dict[str, Any]
State = dict[str, Any]
PASSED = object()  # what the rest of a pass returns at its end


@dataclass
class Broke:
    """What it returns at a `break`."""

    line: int


class CannotGoOn(Exception):
    """Its text says why, after the name of the function."""


def held_at(frame: FrameType, stop: stops.Stop) -> list[Any]:
    """Return the state of each block that is under way."""
    held = None if not stop.is_usable else slots.held_by(frame) if stop.open_blocks() else []
    values = None if held is None else stop.values_among(held)
    if values is None:
        raise CannotGoOn("is in the middle of an expression, or is handling an exception")
    values = [one.value if type(one) in (_Once, _Entered) else one for one in values]
    for at, block in enumerate(stop.open_blocks()):
        if isinstance(block, ast.withitem):
            name, values[at] = type(values[at]).__name__, managers.state_of(values[at])
            if values[at] is None:
                raise CannotGoOn(f"is inside a `with` of a {name}")
    return values


def freeze(frame: FrameType, rest: Rest) -> tuple[Mark, State]:
    """Save the frame of a function."""
    routine, own = rest.routine, slots.variables_of(frame)
    is_it = [one.code is routine.code for one in routines.named(routine.name)]
    if not (rest.is_faithful and any(is_it)):
        raise CannotGoOn("cannot be found by its name")
    shared = [name for name in rest.cells if _cell_of_caller(routine, name) is own[name]]
    cells = [name for name in rest.cells if name not in shared and (name in rest.live or _is_held(own, name))]
    names = sorted(rest.live.intersection(rest.own).difference(rest.cells))
    saved = [name for name in names if name in own] + cells
    mark: Mark = {"routine": routine.name, "nth": is_it.index(True), "shared": shared}
    mark |= {**stops.mark_of(rest.stop, routine.body), "names": saved}
    mark["unbound"] = [name for name in names if name not in own]
    return mark, {**{name: own[name] for name in saved}, "(blocks)": held_at(frame, rest.stop)}


def _is_held(own: dict[str, Any], name: str) -> bool:
    """Return True if a closure has the cell. The frame, `own` and the call have it too."""
    return sys.getrefcount(own[name]) > 3


def _cell_of_caller(routine: routines.Routine, name: str) -> Any:
    frame = frames.sharing(routine.code, name)
    return frame and slots.variables_of(frame)[name]


def find(mark: Mark) -> Rest:
    """Return the rest that a frame with this mark goes on with."""
    alike = routines.named(mark["routine"])
    routine = alike[mark["nth"]] if mark["nth"] < len(alike) else None
    if routine is None or (stop := stops.find(mark, routine.body)) is None:
        raise CannotGoOn("is no longer in the script as it was")
    rest = rest_of(routine, stop)
    known = {*mark["names"], *mark["unbound"], *mark["shared"]}
    if new := sorted(rest.live.intersection(rest.own) - known):
        raise CannotGoOn(f"has been edited, and now needs the variable {new[0]}")
    if any(_cell_of_caller(routine, name) is None for name in mark["shared"] if name in rest.cells):
        raise CannotGoOn("shares a variable with a function that is not running")
    return rest


def thaw(rest: Rest, mark: Mark, state: State, inner: Callable[[], Any]) -> Callable[[], Any]:
    """Return the function that goes on. `inner` does what its stop was in the middle of."""
    if lost := [name for name in mark["names"] if name not in state]:
        raise CannotGoOn(f"has lost its variable {lost[0]}")
    values = {name: state[name] for name in mark["names"]}
    values |= {name: _cell_of_caller(rest.routine, name) for name in mark["shared"]}
    for name in list(values):  # an edit may have added or removed a closure
        if type(values[name]) is not CellType and name in rest.cells:
            values[name] = CellType(values[name])
        elif type(values[name]) is CellType and name not in rest.cells:
            values.update((name, one) for one in gc.get_referents(values.pop(name)))
    return function_of(rest, values, state["(blocks)"], inner)


def function_of(
    rest: Rest,
    values: dict[str, Any],
    blocks: list[Any],
    inner: Callable[[], Any],
    on_start: Callable[[FrameType], None] = lambda frame: None,
) -> Callable[[], Any]:
    """Return a function that runs the rest of a stopped routine.

    `values` has the variables that are bound, and the cell of each that closures share.
    """
    if len(blocks) != len(rest.stop.open_blocks()):
        raise CannotGoOn("has lost what one of its loops goes over")
    shared = {*rest.routine.code.co_cellvars, *rest.routine.code.co_freevars}
    names = [name for name in rest.own if name in values and name not in shared]
    code, given = rest.compile(names), [values[name] for name in names]
    hook = Hook(rest, [] if rest.yields else given, blocks, inner, on_start)
    cells = {**{name: values[name] if name in values else CellType() for name in rest.cells}, HOOK: CellType(hook)}
    function = FunctionType(code, rest.routine.namespace, closure=tuple(cells[name] for name in code.co_freevars))
    return functools.partial(function, *given) if rest.yields else function


def hook_of(frame: FrameType) -> Hook:
    """Return that of a rest."""
    hook: Hook = slots.variables_of(frame)[HOOK].cell_contents
    return hook


@dataclass
class Hook:
    """Gives a rest each saved value once, and then lets go of it."""

    rest: Rest
    _values: list[Any]
    _blocks: list[Any]
    _inner: Callable[[], Any] | None
    _on_start: Callable[[FrameType], None]

    def variables(self) -> list[Any]:
        self._on_start(sys._getframe(1))
        values, self._values = self._values, []
        return values

    def _take(self, number: int) -> Any:
        value, self._blocks[number] = self._blocks[number], None
        return value

    def once(self, number: int) -> _Once:
        return _Once(self._take(number), self._blocks, number)

    def iterable(self, number: int) -> UnderWay:
        return UnderWay(self._take(number))

    def entered(self, number: int) -> _Entered:
        return _Entered(managers.enter(self._take(number)))

    def call(self) -> Any:
        inner, self._inner = self._inner, None
        assert inner
        return inner()

    arrive = call

    def delegate(self) -> Delegate:
        return Delegate(self.call())

    def passed(self) -> object:
        return PASSED

    def broke(self, line: int) -> Broke:
        return Broke(line)


class UnderWay:
    """Gives an iterator to a `for`. The iterator's own `__iter__` might start it again."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


class _Once:
    """Holds the iterator of a loop for the rest of one pass. After a `break` it is dropped, as it would have been."""

    def __init__(self, value: Any, blocks: list[Any], number: int) -> None:
        self.value, self._blocks, self._number, self._has_begun = value, blocks, number, False

    def __iter__(self) -> _Once:
        return self

    def __next__(self) -> None:
        if self._has_begun:
            self._blocks[self._number] = self.value
            raise StopIteration
        self._has_begun = True


class _Entered:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __enter__(self) -> None:
        """Do nothing, since the context manager has been entered already."""

    def __exit__(self, *error: Any) -> Any:
        return self.value.__exit__(*error)


class Delegate:
    """What a generator's `yield from` goes on with. Its first value only brings the generator to that place."""

    def __init__(self, value: Any) -> None:
        self.value, self._has_begun = value, False

    def __iter__(self) -> Delegate:
        return self

    def __next__(self) -> Any:
        if self._has_begun:
            return next(self.value)
        self._has_begun = True
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)  # `send`, `throw` and `close`
