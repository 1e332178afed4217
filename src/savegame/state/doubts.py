"""Finds what training has done that a restore could not repeat, and says so before the run is stopped."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from savegame.arrays import is_tensor
from savegame.format.manifest import TRAINING_ITEM, Gap
from savegame.snapshot.sources import Encoded
from savegame.state import gradients, records
from savegame.state.edits import top_of
from savegame.state.handlers.base import Facet
from savegame.state.handlers.modules import ModuleHandler
from savegame.state.start import LoopStart
from savegame.state.visits import Visit, Visits, split

log = logging.getLogger("savegame")

_REBOUND = (
    "still has its first JAX arrays, and the script no longer holds it. Keep a tree that training replaces in a dict, "
    'as in `loop["params"] = update(loop["params"])`, and give that dict. Or use savegame.resumable()'
)
_GRAPH = (
    "has a graph that no backward pass has used, and a graph cannot be saved. Save after the backward pass, or "
    "detach() the tensor if none follows"
)
_BY_ID = "has the id() of objects as keys, and those differ at each start. Key it by name or by position"
_MADE = "is a new %s that the loop has made. A resume fails unless the script makes one there before the loop"


def note(start: LoopStart, encoded: Mapping[str, Encoded], visits: Visits, *, starts: bool) -> None:
    """Adds gaps to the items of a capture. Those of the start count as told."""
    if starts:
        start.told.update(gap.reason for item in encoded.values() for gap in item.gaps)
        return
    for name in start.let_go:  # after `params = update(params)`, an item `params` is still the first tree
        if name in encoded and start.shapes[name].firsts.are_all(encoded[name].arrays):
            encoded[name].gaps.append(Gap(name, _REBOUND))
    made = [visit for visit in visits.singles if id(visit.value) not in start.origins.by_id]
    of_modules = list(encoded).index(TRAINING_ITEM) if TRAINING_ITEM in encoded else -1
    if (visit := next(_awaiting_backward(made, visits, of_modules), None)) is not None:
        list(encoded.values())[split(visit.number)[0]].gaps.append(Gap(str(visit.path), _GRAPH))
    for visit in visits.singles:
        if isinstance(visit.value, dict) and visit.scope.complete and _is_keyed_by_id(visit.value, start):
            list(encoded.values())[split(visit.number)[0]].gaps.append(Gap(str(visit.path), _BY_ID))
    start.unbuilt = list(_unbuilt(start, made))


def warn(start: LoopStart, encoded: Mapping[str, Encoded]) -> None:
    """At a save: once of each reason, since a list may have a thousand gaps."""
    for gap in (*start.unbuilt, *(gap for item in encoded.values() for gap in item.gaps)):
        if gap.reason not in start.told and not gap.declared:
            start.told.add(gap.reason)
            log.warning("%s", gap)


def _awaiting_backward(made: list[Visit], visits: Visits, of_modules: int) -> Iterator[Visit]:
    """`of_modules` is the position of the item of their attributes. An object there only caches a forward pass."""
    results = [visit for visit in made if is_tensor(visit.value) and visit.value.grad_fn is not None]
    attributes = (visit for visit in visits.singles if split(visit.number)[0] == of_modules) if results else ()
    caches = {visit.path for visit in attributes if records.is_pure_python(visit.value.__class__)}
    return (visit for visit in results if not top_of(visit.path, caches) and gradients.awaits_backward(visit.value))


def _is_keyed_by_id(found: dict[Any, Any], start: LoopStart) -> bool:
    key = next(iter(dict.keys(found)), None)
    return type(key) is int and key in start.origins.by_id


def _unbuilt(start: LoopStart, made: list[Visit]) -> Iterator[Gap]:
    """The objects of a `resumable` that can only be filled, where the start had none of their class."""
    for visit in made:
        handler, scope = visit.handler, visit.scope
        if handler is None or handler.builds or isinstance(handler, Facet | ModuleHandler):
            continue
        cls = type(visit.value)
        if scope.complete and visit.defines and not (scope.private or scope.in_env):
            if start.origins.classes.get(visit.path) is not cls:
                yield Gap(visit.path, _MADE % cls.__name__)
