"""Generators that are suspended, and the progress bars that training made. A restore builds each anew.

A frame is saved with a *mark*, which is JSON that finds its place again (`state/frames/continuing.py`).
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from typing import Any

from savegame.arrays import bulk
from savegame.format.graph import Node
from savegame.state.frames import continuing, managers, routines, slots, stops
from savegame.state.frames.continuing import CannotGoOn, Mark, State
from savegame.state.frames.rests import rest_of
from savegame.state.kinds.base import MISSING, Accepts, Captured, Handler, Kind, Place, Scope
from savegame.state.objects import territory
from savegame.state.objects.lineage import imported, is_a, lineage

# The platform's other generators may act on the process, as `os.walk` does.
_OF_DATA = (
    *("torch.utils.data.", "torch.nn.modules.", "torch._tensor", "tensordict.", "torchrl.data."),
    *("stable_baselines3.common.buffers", "collections", "_collections_abc", "numpy.lib."),
)
_REASON = "is a generator that %s, so it begins anew at a restart. Keep its position in a variable or an attribute"
_OF_BARS = ("iterable", "desc", "total", "leave", "disable", "unit", "unit_scale", "mininterval", "bar_format")


def kind_of(generator: Any) -> Kind:
    if _bar_of(generator) is not None:
        return OVER_BAR
    try:
        _freeze(generator)
    except CannotGoOn as error:
        return Kind("unknown", reason=_REASON % error)
    return GENERATOR


def _may_be_built(name: str) -> bool:
    module = name.partition(":")[0]
    return module.startswith(_OF_DATA) or territory.owner_of_module(module) is not territory.Owner.PLATFORM


def _freeze(generator: Any) -> tuple[Mark, State]:
    frame = generator.gi_frame
    if generator.gi_running:
        raise CannotGoOn("is running")
    if not slots.are_readable() or (routine := routines.of_frame(frame)) is None:
        raise CannotGoOn("has no source that can be read")
    if not _may_be_built(routine.name):
        raise CannotGoOn(f"belongs to {routine.name.partition(':')[0]}")
    start, *others = stops.stops_in(routine.body)
    found = [stop for stop in others if isinstance(stop.node, stops.Yield) and stop.spans(frame.f_lineno)]
    found = [start] if inspect.getgeneratorstate(generator) == inspect.GEN_CREATED else found
    if len(found) != 1:
        raise CannotGoOn("has several `yield` on one line")
    mark, state = continuing.freeze(frame, rest_of(routine, found[0]))
    blocks = zip(found[0].open_blocks(), state["(blocks)"], strict=True)
    if any(isinstance(block, ast.withitem) and managers.is_mode(value) for block, value in blocks):
        raise CannotGoOn("is inside one of torch's modes")
    if (inner := generator.gi_yieldfrom) is not None:
        state["(from)"] = inner.value if type(inner) is continuing.Delegate else inner
    return mark, state


class _Built(Handler):
    place = Place.LOOSE
    builds = is_code = frozen = True
    accepts = Accepts.GAPS

    def scope(self, outer: Scope) -> Scope:
        return outer._replace(private=False)


class GeneratorHandler(_Built):
    """If a variable cannot be restored, which is a gap, the script's own generator stays."""

    name = "suspended"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        mark, state = _freeze(obj)
        return Captured(state, mark)

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        if _has_hole(node):
            return lambda state: live
        try:
            rest = continuing.find(node.info) if _may_be_built(node.info["routine"]) else None
        except CannotGoOn:
            return None

        def build(state: State) -> Any:
            assert rest
            delegate = state.get("(from)", MISSING)
            if isinstance(rest.stop.node, ast.YieldFrom) and delegate is MISSING:
                return live
            try:
                generator = continuing.thaw(rest, node.info, state, [delegate].pop)()
            except CannotGoOn:
                return live
            if rest.stop.node is not None:
                next(generator)  # which only brings it to its `yield`
            return generator

        return None if rest is None else build


def _has_hole(generator: Node) -> bool:
    """Return True if one of its variables, or of the iterators that they are made of, could not be saved."""
    unvisited, seen = [generator.state], {generator.number}
    for node in unvisited:
        if node.type == "keep" and "gap" in node.info:
            return True
        is_part = node.type == "object" and node.kind in ("iterator", GENERATOR.name, OVER_BAR.name)
        if (is_part or (node.type in ("dict", "list", "tuple") and len(node) < bulk.MANY)) and node.number not in seen:
            seen.add(node.number)
            unvisited += map(node.graph.__getitem__, node.graph.children(node.number))
    return False


def _bar_of(generator: Any) -> Any:
    """Return the tqdm whose `__iter__` has made it, or None."""
    is_tqdms = territory.name_of(generator.gi_frame.f_globals).partition(".")[0] == "tqdm"
    is_readable = is_tqdms and slots.are_readable() and not generator.gi_running
    owner = slots.variables_of(generator.gi_frame).get("self") if is_readable else None
    return owner if is_a(owner, "tqdm.tqdm") else None


class OverBarHandler(_Built):
    """What a `for` over a tqdm has."""

    name = "over bar"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        bar = _bar_of(obj)
        while inspect.isgenerator(obj) and obj.gi_frame and _bar_of(obj) is bar:  # a subclass wraps that of its base
            if inspect.getgeneratorstate(obj) == inspect.GEN_CREATED:
                return Captured({"bar": bar, "iterable": bar.iterable, "count": bar.n - 1})
            count, held = slots.variables_of(obj.gi_frame).get("n", bar.n), slots.held_by(obj.gi_frame)
            obj = held[0].value if held else obj.gi_yieldfrom
        return Captured({"bar": bar, "iterator": obj.value if type(obj) is _Primed else obj, "count": count})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any]:
        def build(state: Any) -> Any:
            bar, iterator = state.get("bar"), state.get("iterator", MISSING)
            if iterator is MISSING and "iterable" not in state:
                return live
            items = state["iterable"] if iterator is MISSING else continuing.UnderWay(iterator)
            if not is_a(bar, "tqdm.tqdm"):
                return iter(items)
            bar.n = bar.last_print_n = state["count"]
            return _over(bar, items)

        return build


def _over(bar: Any, items: Any) -> Any:
    """Return the generator of a bar over these items, and leave the bar with its own."""
    own, bar.iterable = bar.iterable, _Primed(items)
    generator = iter(bar)
    next(generator)
    bar.iterable = own
    return generator


class _Primed(continuing.Delegate):
    def __init__(self, items: Any) -> None:
        super().__init__(iter(items))


class BarHandler(_Built):
    name = "bar"

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured({"initial": obj.n} | {name: getattr(obj, name) for name in _OF_BARS if hasattr(obj, name)})

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        cls = imported(node.class_name)
        is_bar = issubclass(type(cls), type) and "tqdm.tqdm" in lineage(cls)
        return (
            (lambda state: cls(**{name: state[name] for name in state.keys() & {"initial", *_OF_BARS}}))
            if is_bar
            else None
        )


GENERATOR, OVER_BAR, BAR = GeneratorHandler(), OverBarHandler(), BarHandler()
BUILDERS = (GENERATOR, OVER_BAR, BAR)
