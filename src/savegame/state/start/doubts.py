"""Finds what training has done that a restore could not repeat, so that it is said before the run is stopped.

*Extras* are what training has done to an object beyond its own state (`state/capturing/extras.py`). A *blueprint* has
the attributes from which an object that training made is built anew (`state/kinds/base.py`). A *facet* is one side of a
live object, saved on its own (`state/kinds/base.py`).
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from savegame.arrays import is_tensor
from savegame.format.manifest import Gap
from savegame.format.paths import join
from savegame.state.capturing.capture import Capture
from savegame.state.kinds import modules, outputs
from savegame.state.kinds.base import Facet, Handler
from savegame.state.kinds.envs.chains import SpaceHandler
from savegame.state.objects import gradients, lookup
from savegame.state.objects.lineage import class_name, imported, module_of
from savegame.state.start import schedules
from savegame.state.start.baseline import Baseline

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
_OTHER_FUNCTION = (
    "has another function than at the start, which a restore cannot put back. Build one schedule for the whole run, as "
    "with SequentialLR"
)
_MADE = "is a new %s that the loop has made%s. A resume fails unless the script makes one there before the loop"
_NO_CLASS = "is a %s, a class that %s. A resume fails unless the script %s it before the loop"
_LOWEST_ID = 1 << 20


def note(baseline: Baseline, capture: Capture, let_go: set[str]) -> list[Gap]:
    """Add gaps to the items of a capture, and return what would make a resume fail."""
    for name in let_go & capture.items.keys():  # after `params = update(params)`, an item is still the first tree
        if baseline.shapes[name].firsts.are_all(capture.items[name].arrays):
            capture.items[name].gaps.append(Gap(name, _REBOUND))
    found = [(node, _GRAPH) for node in islice(_awaiting_backward(baseline, capture), 1)]
    found += ((node, _BY_ID) for node in dict.fromkeys(_keyed_by_id(baseline, capture)))
    for node, _, path, function in _functions(capture):
        if baseline.code.is_replaced(path, function):
            found.append((node, _OTHER_FUNCTION))
    for node, reason in found:
        capture.items[capture.graph.table_of(node).item].gaps.append(Gap(capture.graph.path(node), reason))
    return [*_unbuildable(baseline, capture), *_classes_to_come(baseline, capture), *capture.lost_code]


def warn(baseline: Baseline, gaps: Iterable[Gap]) -> None:
    """Warn once of each reason, since a list may have a thousand gaps."""
    for gap in gaps:
        if gap.reason not in baseline.told and not gap.declared:
            baseline.told.add(gap.reason)
            log.warning("%s", gap)


def _functions(capture: Capture) -> Iterator[tuple[int, str, str, Any]]:
    for node, met in capture.contexts.objects.items():
        scheduler = schedules.scheduler_in(met.value) if met.handler.name == "state_dict" else None
        scheduled = schedules.functions_of(scheduler) if scheduler else {}
        for name, function in ((met.captured.code or {}) | scheduled).items():
            yield node, outputs.name_of(function), join(capture.graph.path(node), name), function


def code_beside_states(capture: Capture) -> Iterator[tuple[str, str, Any]]:
    """Yield the code that no node stands for. A restore can find it by name, and cannot put another in its place."""
    return ((path, name, function) for _, name, path, function in _functions(capture))


def _awaiting_backward(baseline: Baseline, capture: Capture) -> Iterator[int]:
    """Yield the nodes of tensors whose backward pass is still to come.

    An object among a module's attributes only caches a forward pass.
    """
    for leaf, node, scope in capture.storage.leaves():
        tensor = leaf.value
        if leaf.grad and not scope.private and is_tensor(tensor) and tensor.grad_fn is not None:
            is_cache = capture.contexts.of(node).in_cache
            if not is_cache and not baseline.origins.has(tensor) and gradients.awaits_backward(tensor):
                yield node


def _keyed_by_id(baseline: Baseline, capture: Capture) -> Iterator[int]:
    """Yield the dicts among a loop's variables whose first or last key is the `id` of one of its objects."""
    graph, found = capture.graph, list[tuple[int, int]]()
    items = {graph.table_of(node).item for node, met in capture.contexts.objects.items() if met.handler.complete}
    dicts = (table for table in graph.tables if table.item in items and table.type == "dict")
    for table in (table for table in dicts if not table.head.get("named")):
        nodes = np.flatnonzero(np.diff(graph.first[table.start : table.span.stop + 1]) > 1) + table.start
        lasts = graph.first[nodes + 1] - 2 - ("attrs" in table.head)
        nodes, keys = np.tile(nodes, 2), graph.cells[np.concatenate([graph.first[nodes], lasts])]
        for numbers in (one for one in graph.tables if one.type == "int" and one.item == table.item):
            is_number = (numbers.start <= keys) & (keys < numbers.span.stop)
            values = numbers.data[keys[is_number] - numbers.start]
            found += zip(
                nodes[is_number][values > _LOWEST_ID].tolist(), values[values > _LOWEST_ID].tolist(), strict=True
            )
    are_ids = capture.walked.has_ids(np.array([key for _, key in found])) if found else ()
    for (node, key), is_id in zip(found, are_ids, strict=True):
        if (is_id or key in baseline.origins) and capture.contexts.of(node).complete:
            yield node


def _unbuildable(baseline: Baseline, capture: Capture) -> Iterator[Gap]:
    """Yield the objects that training made and that can only be filled, where the start had none of their class."""
    graph = capture.graph
    extras = (extra for extra in graph.nodes_of("extras") if extra.head["kind"] == "blueprint")
    blueprints = {graph.children(extra.number)[0]: extra.number for extra in extras}
    for node, met in capture.contexts.objects.items():
        cls, handler = type(met.value), met.handler
        holes = capture.holes.get(blueprints.get(node, -1))
        if handler.builds or isinstance(handler, Facet) or (node in blueprints and not holes):
            continue
        if (
            baseline.origins.has(met.value)
            or node in graph.roots.values()
            or outputs.is_output_class(handler.class_of(met.value))
        ):
            continue
        path, layout = graph.path(node), (met.captured.info or {}).get("layout")
        if baseline.handled.get(path) is cls and baseline.layouts.get(path, layout) == layout:
            continue
        if handler is modules.MODULE and cls in baseline.handled.values():
            continue
        yield Gap(path, _MADE % (handler.class_of(met.value).__name__, f", and its {holes[0]}" if holes else ""))


def _classes_to_come(baseline: Baseline, capture: Capture) -> Iterator[Gap]:
    """Yield an object of each class that a restart will not have when it resumes."""
    new = {class_name(cls): cls for key, cls in capture.walked.notes.classes.items() if key not in baseline.classes}
    for table in capture.graph.tables if new else ():
        cls = new.pop(table.head.get("class", ""), None)
        kind = capture.walked.rows_of(table.start).kind
        is_built_by_handler = isinstance(kind, Handler) and (kind.builds or isinstance(kind, Facet | SpaceHandler))
        if cls is not None and not is_built_by_handler and (why := _why_absent(cls, baseline)):
            yield Gap(capture.graph.path(table.start), _NO_CLASS % (cls.__name__, *why))


def _why_absent(cls: type, baseline: Baseline) -> tuple[str, str] | None:
    module, top = module_of(cls), class_name(cls).partition(":")[2].partition(".")[0]
    is_imported_later = lookup.is_env_module(module) or lookup.leading_to(module, baseline.imports)
    if module not in baseline.modules and not is_imported_later:
        return f"is from the module {module}, which was first imported in the loop", "imports"
    is_new_global = module == "__main__" and top not in baseline.names and imported(f"{module}:{top}")
    is_local = imported(class_name(cls)) is not cls
    if is_new_global or (is_local and class_name(cls).partition(":")[2] not in baseline.class_names):
        return "was first defined in the loop", "defines"
    if not lookup.Classes(loaded=True).is_trusted(cls) and not outputs.is_output_class(cls):
        return "a checkpoint may not have built", "has an object of"
    return None
