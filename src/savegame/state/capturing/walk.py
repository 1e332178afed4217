"""The one walk over live objects. It sorts what it meets by class, and handles each class a list at a time.

Nothing recurses, and for plain data no Python runs for a single object. Each place that holds a value is a *cell*,
numbered in the order of the walk. An object belongs to the first cell that it is met in.

A node's *home* is the cell that names it (`format/graph.py`). *Extras* are what training has done to an object beyond
its own state (`extras.py`). A *blueprint* has the attributes from which an object that training made is built anew
(`state/kinds/base.py`). A *facet* is one side of a live object, saved on its own (`state/kinds/base.py`).
"""

from __future__ import annotations

import sys
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from savegame.arrays import bulk, is_immutable, is_tensor
from savegame.arrays.bulk import Picks
from savegame.errors import unsupported
from savegame.format import limits
from savegame.format.graph import Graph, Table
from savegame.format.manifest import Gap
from savegame.state import items, kinds
from savegame.state.capturing import forms
from savegame.state.capturing.batches import Batch, Flaw, Literal, Redirect
from savegame.state.capturing.walked import Cells, Homes, Met, Notes, TableRows, Walked
from savegame.state.kinds import envs, functions, loaders, log_files, loggers, modules, outputs
from savegame.state.kinds.base import Captured, Facet, Handler, Kind, Place, Scope
from savegame.state.objects.lineage import package

_SCALAR_FORMS = frozenset(("none", "bool", "int", "float", "str", "scalar"))
_SHARED_FORMS = frozenset(("sequence", "dict", "record", "stand-in", "enum", "value", "bytes", "bytearray", "literal"))
_LITERAL = Kind("literal")


@dataclass(eq=False, slots=True)
class _Queue:
    item: str
    scope: Scope
    kind: Kind
    is_scalar: bool
    values: list[Any]
    cells: Cells


class LoopStart(Protocol):
    """Tells a walk what there was when the loop started."""

    def is_made(self, value: Any) -> bool:
        """Return True for an object with a handler that training made."""

    def is_new_code(self, code: Any) -> bool: ...

    def is_member(self, value: Any) -> bool:
        """Return True for an object that is saved as a part of another, as a submodule is."""

    def is_frameworks(self, value: Any) -> bool:
        """Return True for an object that an adapter looks after."""


class Walk:
    """Call `add` for each item, and `finish` for the graph.

    Args:
        roots: The items. Each is saved under its own name, and referred to from wherever else it is met.
        start: Without it, nothing counts as made by training.
        lasting: The `id` of each env that cannot be captured exactly.
        shallow: Stop at objects that have handlers, and call none.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        start: LoopStart | None = None,
        lasting: Iterable[int] = (),
        *,
        shallow: bool = False,
    ) -> None:
        self.notes = Notes()
        self._roots, self._start, self._lasting, self._shallow = dict(roots), start, set(lasting), shallow
        self._rows: dict[str, dict[Any, TableRows]] = {name: {} for name in roots}
        self._texts: dict[str, dict[str, int]] = {name: {} for name in roots}
        self._queues: dict[tuple[str, Scope], dict[int, _Queue]] = {}  # by the `id` of their class
        self._scalars: dict[tuple[str, int], _Queue] = {}  # they lead nowhere, so they wait until the end
        self._waiting: deque[_Queue] = deque()
        self._pointers: list[tuple[_Queue, Any, int]] = []
        self._repeats, self._firsts = array("i"), array("i")  # cells, and the cells that their objects belong to
        self._size, self._extras_from = len(roots), sys.maxsize  # cells
        for cell, value in enumerate(roots.values()):
            if (key := _key_of(items.unwrap(value))) is not None:
                self.notes.seen.setdefault(key, cell)

    def add(self, item: str, scope: Scope) -> None:
        """Walk all that an item reaches, and no earlier one has."""
        self._meet(item, [self._roots[item]], scope, list(self._roots).index(item))
        self._run()

    def add_extras(self, item: str, extras: list[Literal], scope: Scope) -> None:
        """Walk extras, which are saved in this item though its root does not lead to them. They come last."""
        self._extras_from = min(self._extras_from, self._size)
        self._meet(item, extras, scope)
        self._run()

    def _meet(self, item: str, values: list[Any], scope: Scope, first: int | None = None) -> None:
        """Give each value a cell, and queue it with the others of its class. The list becomes the walk's."""
        if first is None:
            first, self._size = self._size, self._size + len(values)
        if self._size > limits.VALUES:
            raise unsupported(
                item, f"a state of more than {limits.VALUES:,} values cannot be stored. Keep them in arrays."
            )
        queues = self._queues.setdefault((item, scope), {})
        if len(values) < bulk.MANY:
            for cell, value in enumerate(values, first):
                queue = queues.get(id(type(value))) or self._new_queue(item, scope, type(value))
                if not queue.values and not queue.is_scalar:
                    self._waiting.append(queue)
                queue.values.append(value)
                queue.cells.append(cell)
            return
        for cls, picks, alike in bulk.by_class(values):
            queue = queues.get(id(cls)) or self._new_queue(item, scope, cls)
            if not queue.values and not queue.is_scalar:
                self._waiting.append(queue)
            cells = np.arange(len(alike), dtype=np.int32) if picks is None else np.array(picks, np.int32)
            cells += first
            queue.cells.frombytes(cells.data.cast("B"))
            queue.values = _joined(queue.values, alike)

    def _new_queue(self, item: str, scope: Scope, cls: type) -> _Queue:
        if (queue := self._scalars.get((item, id(cls)))) is None:
            kind = _LITERAL if cls is Literal else _kind_in(scope, cls)
            queue = _Queue(item, scope, kind, kind.form in _SCALAR_FORMS, [], array("i"))
            if queue.is_scalar:
                self._scalars[item, id(cls)] = queue
            elif kind.form in ("record", "enum", "sequence", "dict"):
                self.notes.classes[id(cls)] = cls
        self._queues[item, scope][id(cls)] = queue
        return queue

    def _run(self) -> None:
        while self._waiting:
            self._empty(self._waiting.popleft())

    def _empty(self, queue: _Queue) -> None:
        values, cells, queue.values, queue.cells = queue.values, queue.cells, [], array("i")
        if (refine := queue.kind.refine) is None:
            return self._store(queue, queue.kind, values, cells)
        if issubclass(type(values[0]), Facet):
            return self._objects(queue, values, values, cells)
        for kind, picks in bulk.group(list(map(refine, values))):
            self._store(queue, kind, bulk.take(values, picks), _take(cells, picks))

    def _store(self, queue: _Queue, kind: Kind, values: list[Any], cells: Cells) -> None:
        """Make rows of objects of one kind, and meet their children."""
        scope, form = queue.scope, kind.form
        if (refine := self._by_start(kind, type(values[0]), scope)) is not None:
            for other, picks in bulk.group(list(map(refine, values))):
                self._store_as(queue, other or kind, bulk.take(values, picks), _take(cells, picks))
        elif form == "wrapper":
            for wrapper, cell in zip(values, cells, strict=True):
                self.notes.wrappers.append((cell, wrapper))
                self._meet(queue.item, [wrapper.item], scope, cell)
        elif form == "pointer":
            self._pointers += ((queue, value, cell) for value, cell in zip(values, cells, strict=True))
        else:
            self._store_as(queue, kind, values, cells)

    def _by_start(self, kind: Kind, cls: type, scope: Scope) -> Callable[[Any], Kind | None] | None:
        """Return what gives an object another kind, if that depends on whether it is of the start."""
        start, seen = self._start, self.notes.seen
        if start is None:
            return None
        if scope.in_blueprint and _may_be_rebuilt(kind, cls):
            return lambda value: kinds.PLAIN_OBJECT if start.is_made(value) else None
        if kind in (kinds.CODE, kinds.OUTPUT) and not scope.private:
            return lambda code: _handler_for_new(code, scope) if start.is_new_code(code) else None
        if kind.form == "loader":
            return lambda loader: kinds.PLAIN_OBJECT if start.is_new_code(loader) and loaders.is_idle(loader) else None
        if scope.in_census and (kind.form == "record" or kind is kinds.STATE_DICT):
            return lambda value: kinds.OUTPUT if start.is_frameworks(value) and id(value) not in seen else None
        return None

    def _store_as(self, queue: _Queue, kind: Kind, values: list[Any], cells: Cells, *, are_new: bool = False) -> None:
        if isinstance(kind, Handler):
            return self._objects(queue, [kind] * len(values), values, cells)
        new: Picks = None
        if kind.form == "str":
            new = self._new_among(cells, values, self._texts[queue.item])
        elif not are_new and (kind.form in _SHARED_FORMS or (kind.form == "array" and _is_shared(values[0], queue))):
            new = self._new_objects(values, cells)
        if new is not None:
            values, cells = bulk.take(values, new), _take(cells, new)
        if kind is kinds.PLAIN_OBJECT and values:
            self.notes.classes[id(type(values[0]))] = type(values[0])
        for batch in forms.FORMS[kind.form](values, kind, queue.scope) if values else ():
            picks = batch.picks
            chosen = (values, cells) if picks is None else (bulk.take(values, picks), _take(cells, picks))
            if isinstance(batch, Redirect):
                self._store_as(queue, batch.kind, *chosen, are_new=True)
            else:
                self._add_rows(queue, kind, batch, *chosen)
        return None

    def _new_objects(self, values: list[Any], cells: Cells) -> Picks:
        """Do as `_new_among` does. An object that only its container holds needs no looking up."""
        if len(values) < bulk.MANY or is_tensor(values[0]):  # extras refer to tensors
            return self._new_among(cells, map(id, values), self.notes.seen)
        is_shared = bulk.count_holders(values) > 1
        if is_shared.all():
            return self._new_among(cells, map(id, values), self.notes.seen)
        if type.__dict__["__weakrefoffset__"].__get__(type(values[0])):
            is_shared |= np.fromiter(map(weakref.getweakrefcount, values), bool, len(values))
        if not is_shared.any():
            return None
        shared, is_new = np.flatnonzero(is_shared), ~is_shared
        new = self._new_among(_take(cells, shared), bulk.ids_in(values)[shared].tolist(), self.notes.seen)
        is_new[shared if new is None else shared[new]] = True
        return np.flatnonzero(is_new)

    def _new_among(self, cells: Cells, keys: Any, seen: dict[Any, int]) -> Picks:
        """Return those that are met for the first time, and note where the others belong."""
        known = len(seen)
        firsts = list(map(seen.setdefault, keys, cells))
        if len(seen) - known == len(cells):
            return None
        self._repeats += cells
        self._firsts.fromlist(firsts)
        if len(cells) < bulk.MANY:
            return [position for position, cell in enumerate(cells) if cell == firsts[position]]
        return np.flatnonzero(np.frombuffer(cells, np.int32) == np.frombuffer(self._firsts[-len(cells) :], np.int32))

    def _add_rows(self, queue: _Queue, kind: Kind, batch: Batch, values: list[Any], cells: Cells) -> None:
        cls = id(type(values[0])) if batch.type in ("record", "enum") else None  # two classes may have one name
        key = (batch.type, kind, cls, *batch.head.items())
        tables = self._rows[queue.item]
        rows = tables.get(_ARRAYS if batch.type == "array" else key)
        if rows is None:
            rows = TableRows(Table(batch.type, queue.item, batch.head), kind)
            tables[_ARRAYS if batch.type == "array" else key] = rows
        rows.cells += cells
        if not queue.is_scalar or batch.type == "keep":
            rows.values += values
        if batch.data is not None:
            rows.data.append(batch.data)
        if batch.type == "array" and not queue.scope.private:
            leaves = batch.data.leaves
            if leaves[0].kind in ("tensor", "parameter") and (len(leaves) == len(values) or leaves[0].grad):
                self.notes.tensors += values
            elif leaves[0].kind == "numpy":
                self.notes.arrays.append(values)
        if batch.children is None or batch.counts is None:
            return
        scope = batch.scope or queue.scope
        if scope.group is not queue.scope.group and scope.group is not None:
            self.notes.groups.append((cells[0], scope.group))
        self.notes.made_up.update(map(id, batch.made_up))
        rows.counts.fromlist(batch.counts)
        rows.spans.append((self._size, len(batch.children), scope.private))
        self._meet(queue.item, batch.children, scope)

    def _objects(self, queue: _Queue, handlers: list[Handler], values: list[Any], cells: Cells) -> None:
        """Have each object's handler save it. The states of neighbours with one scope are met together."""
        found = map(partial(self._capture, queue), handlers, values, cells)
        for scope, alike in groupby(filter(None, found), itemgetter(0)):
            states: list[Any] = []
            for _, met in alike:
                rows = self._rows_of_object(queue.item, met)
                rows.cells.append(met.cell)
                rows.values.append(met.value)
                rows.data.append([met.captured.info])
                rows.counts.append(1)
                rows.spans.append((self._size + len(states), 1, scope.private))
                states.append(met.captured.state)
            self._meet(queue.item, states, scope)

    def _rows_of_object(self, item: str, met: Met) -> TableRows:
        handler, tables = met.handler, self._rows[item]
        key = type(handler), handler.name, (name := handler.class_name(met.value))
        if key not in tables:
            tables[key] = TableRows(Table("object", item, {"kind": handler.name, "class": name}), handler)
        return tables[key]

    def _capture(self, queue: _Queue, handler: Handler, value: Any, cell: int) -> tuple[Scope, Met] | None:
        """Return the scope of an object's state, and what its handler saves. None if it has been met before."""
        key, outer, notes = handler.identity(value), queue.scope, self.notes
        if key is not None and (first := notes.seen.setdefault(key, cell)) != cell:
            self._repeats.append(cell)
            self._firsts.append(first)
            return None
        if key is not None and not isinstance(handler, Facet):
            notes.seen.setdefault(id(value), cell)
        scope = handler.scope(outer._replace(lasting=True) if id(value) in self._lasting else outer)
        captured = Captured(None) if self._shallow else _captured(handler, value, scope)
        is_part = handler is modules.MODULE and cell >= self._extras_from and self._is_member(value)
        if captured.group is not None and not (scope.in_blueprint or scope.repeats or is_part):
            scope = scope._replace(group=captured.group)
        if scope.group is not outer.group and scope.group is not None:
            notes.groups.append((cell, scope.group))
        own_scope = outer if outer.lasting == scope.lasting else outer._replace(lasting=scope.lasting)
        notes.objects.append(met := Met(cell, value, handler, captured, own_scope, is_part))
        cls = handler.class_of(value)
        notes.classes[id(cls)] = cls
        if handler.place is Place.FIELDS:
            notes.made_up.add(id(captured.state))
        return scope, met

    def follow_pointers(self) -> bool:
        """Store bound methods and weak references, now that it is known which of their objects are saved.

        Returns False if there were none.
        """
        pointers, self._pointers = self._pointers, []
        for queue, pointer, cell in pointers:
            name, target = _pointing(pointer)
            is_held = id(target) in self.notes.seen or (
                name != "method" and (target is None or self._is_member(target))
            )
            if is_held or (name == "method" and self._owns(pointer, queue.scope)):
                scope = queue.scope._replace(private=is_held)
                batch = Batch("pointer", None, {"kind": name}, [target], [1], [None], scope)
                self._add_rows(queue, kinds.POINTER, batch, [pointer], array("i", [cell]))
            else:
                kind = (
                    kinds.OUTPUT
                    if name == "proxy" or (name == "weakref" and outputs.stays_live(target))
                    else kinds.CODE
                )
                self._store_as(queue, kind, [pointer], array("i", [cell]))
        self._run()
        return bool(pointers)

    def _is_member(self, value: Any) -> bool:
        return self._start is not None and self._start.is_member(value)

    def _owns(self, method: Any, scope: Scope) -> bool:
        """Return True for a method that training has bound, so that no restart has its object at hand."""
        start, target = self._start, method.__self__
        if start is None or scope.private or not start.is_new_code(method):
            return False
        return not (outputs.stays_live(target) or start.is_member(target) or start.is_frameworks(target))

    def finish(self) -> Walked:
        """Number the nodes table by table, and return the graph."""
        for queue in self._scalars.values():
            if queue.values:
                self._empty(queue)
        found = [rows for tables in self._rows.values() for rows in tables.values()]
        size = 0
        for rows in found:
            rows.table.start, rows.table.size = size, len(rows.cells)
            size += len(rows.cells)
            _give_data(rows)
        node_at = np.empty(self._size, np.int32)
        node_at[np.frombuffer(b"".join(rows.cells for rows in found), np.int32)] = np.arange(size, dtype=np.int32)
        node_at[np.frombuffer(self._repeats, np.int32)] = node_at[np.frombuffer(self._firsts, np.int32)]
        first = np.zeros(size + 1, np.int32)
        for rows in found:
            if rows.counts:
                first[1:][rows.table.span] = np.frombuffer(rows.counts, np.int32)
        spans = [span for rows in found for span in rows.spans]
        cells = np.concatenate([node_at[:0], *(node_at[start : start + length] for start, length, _ in spans)])
        roots = dict(zip(self._roots, node_at[: len(self._roots)].tolist(), strict=True))
        graph = Graph([rows.table for rows in found], np.cumsum(first, out=first), cells, roots)
        graph.homes = Homes(found, spans)
        starts, lengths, is_private = np.array(spans, np.int64).reshape(-1, 3).T
        return Walked(self.notes, graph, found, node_at, (lengths, is_private == 1, starts >= self._extras_from))


_ARRAYS = ("array",)  # an item has one table of arrays, whatever their classes


def _captured(handler: Handler, value: Any, scope: Scope) -> Captured:
    try:
        captured = handler.capture(value, scope)
    except items.AbsentError as error:
        captured = Captured({error.name: Literal("keep", info={"flaw": Flaw("", str(error), is_fatal=True)})})
    target = value.target if isinstance(value, items.Attrs) else value
    if outputs.hides_state(target) and not items.registered(type(target)):
        return captured._replace(gaps=[*captured.gaps, Gap("", outputs.loader_reason(type(target)))])
    return captured


def _give_data(rows: TableRows) -> None:
    batches, table = rows.data, rows.table
    if table.type != "array":  # whose data says where each is stored
        is_numeric = bool(batches) and isinstance(batches[0], np.ndarray)
        if is_numeric:
            table.data = batches[0] if len(batches) == 1 else np.concatenate(batches)
        else:
            table.data = list(chain.from_iterable(batches))


def _joined(first: list[Any], second: list[Any]) -> list[Any]:
    """Return one list of both, which is one of them. Each object that is copied has to be fetched from memory."""
    if len(first) >= len(second):
        first += second
        return first
    second[:0] = first
    return second


def _take(cells: Cells, picks: Picks) -> Cells:
    if isinstance(picks, np.ndarray):
        return array("i", np.frombuffer(cells, np.int32)[picks].tobytes())
    return cells if picks is None else array("i", map(cells.__getitem__, picks))


def _kind_in(scope: Scope, cls: type) -> Kind:
    kind = kinds.kind_of_class(cls)
    if kind is kinds.STATE_DICT and not scope.private and id(cls) in scope.plain:
        return kinds.data_kind(cls)
    if kind is kinds.PLAIN_OBJECT and scope.in_env and outputs.may_have_own_run(cls):
        return kinds.LEARNER
    return kinds.data_kind(cls) if kind is envs.SPACE and (scope.in_env or scope.in_blueprint) else kind


def _handler_for_new(code: Any, scope: Scope) -> Handler | None:
    """Return what builds again some code, or an output, that training made."""
    handler = functions.handler_for(code) or loggers.handler_for(code)
    return handler or (None if scope.in_blueprint else log_files.handler_for(code))


def _may_be_rebuilt(kind: Kind, cls: type) -> bool:
    """Return True if, inside a blueprint, one that training made is no more than its attributes."""
    if kind is modules.MODULE or kind is envs.ENV:
        return outputs.is_plain_class(cls)
    return kind is kinds.OUTPUT and package(cls) == "gymnasium" and outputs.is_plain_class(cls)


def _is_shared(sample: Any, queue: _Queue) -> bool:
    """Return True if an array that is met again is stored only once.

    A module's file has every tensor of it, and nothing can tell a JAX array from its equal.
    """
    scope = queue.scope
    return not (is_immutable(sample) or (scope.private and scope.group is not None and scope.group.whole))


def _key_of(value: Any) -> Any:
    """Return the key under which an item's own object is seen."""
    kind = kinds.kind_of(value)
    if isinstance(kind, Handler):
        return kind.identity(value)
    is_shared = kind.form in _SHARED_FORMS or (kind.form == "array" and not is_immutable(value))
    return id(value) if is_shared else None


def _pointing(pointer: Any) -> tuple[str, Any]:
    """Return what sort of pointer it is, and to which object."""
    if type(pointer) is weakref.ref:
        return "weakref", pointer()
    if type(pointer) not in weakref.ProxyTypes:
        return "method", pointer.__self__
    try:
        return "proxy", pointer.__init__.__self__  # a method of the object itself, which the proxy hands on
    except (ReferenceError, AttributeError):
        return "proxy", pointer
