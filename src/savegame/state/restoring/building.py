"""Carries a plan out, once its arrays have been read.

Plain data is built a table at a time: first the values and the empty containers, then the tuples, then the contents.
What a handler restores, and all above it, is finished one node at a time, children first.

*Extras* are what training has done to an object beyond its own state (`state/capturing/extras.py`). A *blueprint* has
the attributes from which an object that training made is built anew (`state/kinds/base.py`).
"""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

import numpy as np

from savegame.arrays import bulk
from savegame.format.graph import PARENTS, Address, Node, Table
from savegame.format.manifest import Gap
from savegame.format.paths import join
from savegame.saved import memory
from savegame.state.capturing.holding import is_immutable_table
from savegame.state.kinds import reducible
from savegame.state.kinds.base import MISSING, Place
from savegame.state.objects import records, values
from savegame.state.objects.lineage import inherits
from savegame.state.objects.records import CONTAINERS, DICTS
from savegame.state.restoring import mismatch
from savegame.state.restoring.containers import (
    REFILLABLE,
    contents_of,
    copy_replacing,
    enum_member,
    fill_dicts,
    fill_records,
    refill,
    rows_of,
    same_or,
    set_attributes,
)
from savegame.state.restoring.plan import Fill, Load, Plan
from savegame.state.restoring.sets import Sets

_DONE, _PENDING, _OPEN = 0, 1, 2


def _is_made_whole(table: Table) -> bool:
    """Return True if its objects cannot exist before their children do."""
    return is_immutable_table(table) or table.type in ("value", "enum")


class Building:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._graph = plan, plan.graph
        self._held = np.empty(self._graph.size, object)
        self._exists = np.zeros(self._graph.size, bool)
        self._waiting: list[int] = []  # nodes on a cycle, whose children did not all exist
        self._opened: list[int] = []  # nodes that wait for their children
        self._sketched: set[int] = set()  # those of them that have been given some fields meanwhile
        self.gaps: list[Gap] = []
        self.sets = Sets(plan.source)
        self._turns: list[tuple[int, Load, Any]] = []
        plan.value = self.value
        plan.placement.finish()
        needed = plan.needed.copy()
        needed[[*plan.values, *plan.arrays]] = False
        self._nodes = {table: _rows(needed, table) for table in self._graph.tables if needed[table.span].any()}
        for table, nodes in self._nodes.items():
            self._begin(table, nodes)
        self._place_planned()
        self._make_immutables()
        self._state = np.zeros(self._graph.size, np.uint8)
        if seeds := self._one_at_a_time():
            self._state[list(self._graph.ancestors(seeds))] = _PENDING
            self._state[~needed] = _DONE
        is_alike = self._state == _DONE
        fills = [node for node in plan.fills if is_alike[node] and needed[node]]
        is_alike[fills] = False
        for kinds in (("record", "list", "deque", "objects", "bytearray"), ("dict", "set")):  # a hash may need fields
            for table, nodes in self._nodes.items():
                if table.type in kinds and table.type in PARENTS and not _is_made_whole(table):
                    self._fill_all(table, nodes[is_alike[nodes]])
            for node in fills:
                if self._graph.table_of(node).type in kinds:
                    self._finish(node)

    def _begin(self, table: Table, nodes: np.ndarray) -> None:
        """Make a table's values, or its containers without their contents."""
        if _is_made_whole(table) or table.type in ("object", "pointer", "extras"):
            return
        where = table.span if len(nodes) == table.size else nodes
        rows = slice(None) if len(nodes) == table.size else nodes - table.start
        self._exists[where] = True
        if table.type == "float" and table.head.get("kind") in values.NANS:
            self._held[where] = bulk.boxed([values.NANS[table.head["kind"]]], 1)
        elif table.type in ("bool", "int", "float"):
            self._held[where] = table.data[rows]
        elif table.type == "array":
            self._place_arrays(table, nodes)
        elif table.type in PARENTS:
            self._held[where] = bulk.boxed(self._shells(table, len(nodes)), len(nodes))
        elif table.type != "none":
            data = map(bytearray, table.data) if table.type == "bytearray" else table.data
            self._held[where] = bulk.boxed(data, table.size)[rows]

    def _place_arrays(self, table: Table, nodes: np.ndarray) -> None:
        indexes = table.data[nodes - table.start]
        order = np.argsort(indexes, kind="stable")
        edges = [0, *(np.flatnonzero(np.diff(indexes[order])) + 1).tolist(), len(nodes)]
        ordered, firsts = nodes[order], indexes[order][edges[:-1]].tolist()
        for index, start, stop in zip(firsts, edges, edges[1:], strict=False):
            want = self._plan.placement.want(Address(table.item, index))
            if not (want.spec.rows or want.view):
                for node in ordered[start:stop].tolist():
                    self._held[node] = want.value
            else:
                some, rows = ordered[start:stop], bulk.boxed(want.value, len(want.value))
                self._held[some] = rows if len(some) == len(rows) else rows[table.ranks[some - table.start]]

    def _class(self, table: Table) -> Any:
        return self._plan.classes.get(table) or (CONTAINERS.get(table.type) if table.type != "record" else None)

    def _shells(self, table: Table, count: int) -> Iterator[Any]:
        cls, head = self._class(table), table.head
        if table.type == "objects":
            self._plan.source.spend(8 * count * int(np.prod(head["shape"], dtype=float)))
            return map(np.empty, repeat(tuple(head["shape"]), count), repeat(object))
        if table.type == "record" and cls is None:
            return (records.Record(head["class"], {}, head["kind"]) for _ in range(count))
        if table.type == "record":
            return map(cls.__new__ if cls is types.SimpleNamespace else object.__new__, repeat(cls, count))
        base = next((known for known in DICTS.values() if inherits(cls, [known])), CONTAINERS[table.type])
        shells = list(map(base.__new__, repeat(cls, count)))
        if table.type == "deque":
            bulk.drain(map(base.__init__, shells, repeat(()), repeat(head.get("maxlen"))))
        return iter(shells)

    def _place_planned(self) -> None:
        plan = self._plan
        targets: list[tuple[int, Fill | Load]] = [*plan.fills.items(), *plan.objects.items()]
        known = {node: entry.target for node, entry in targets if entry.target is not MISSING} | plan.values
        for node, value in (*known.items(), *((node, action()) for node, action in plan.arrays.items())):
            self._held[node], self._exists[node] = value, True

    def _make_immutables(self) -> None:
        """Make the tuples and the like whose children exist, for as long as that gets on. The rest are made singly."""
        is_planned = np.zeros(self._graph.size, bool)
        is_planned[list(self._plan.fills)] = True
        pending = {
            table: nodes[~is_planned[nodes]]
            for table, nodes in self._nodes.items()
            if _is_made_whole(table) and table.type != "frozenset" and "attrs" not in table.head
        }
        while left := sum(map(len, pending.values())):
            for table, nodes in reversed(pending.items()):
                if len(nodes):
                    pending[table] = self._make_ready(table, nodes)
            if sum(map(len, pending.values())) > left - 1 - left // 8:
                return

    def _make_ready(self, table: Table, nodes: np.ndarray) -> np.ndarray:
        """Return the nodes that could not be made yet."""
        places, counts = self._graph.places_of(nodes)
        cells = self._graph.cells[places]
        is_there = self._exists[cells]
        if table.type == "value":  # its arguments must be complete
            is_there &= ~self._graph.mask(("list", "dict", "record", "set", "deque"))[cells]
        is_ready = np.ones(len(nodes), bool)
        if not is_there.all():
            is_ready[np.repeat(np.arange(len(nodes)), counts)[~is_there]] = False
            cells, counts = cells[np.repeat(is_ready, counts)], counts[is_ready]
        ready = nodes[is_ready]
        made = self._whole(table, ready, rows_of(self._held[cells].tolist(), counts))
        self._held[ready], self._exists[ready] = bulk.boxed(made, len(ready)), True
        left: np.ndarray = nodes[~is_ready]
        return left

    def _whole(self, table: Table, nodes: Any, rows: Iterator[tuple[Any, ...]]) -> Iterator[Any]:
        """Make objects that get their children at once."""
        cls, head = self._class(table), table.head
        if table.type == "value":
            return map(values.build, repeat(head["class"]), rows)
        if table.type == "enum":
            names = (table.data[node - table.start]["name"] for node in nodes)
            return (
                enum_member(self._plan.classes.get(table), head, name, *row)
                for name, row in zip(names, rows, strict=True)
            )
        if cls is None:
            return (
                records.Record(head["class"], dict(zip(head["keys"], row, strict=True)), head["kind"]) for row in rows
            )
        if table.type == "frozenset":
            return map(self.sets.frozen, map(self._graph.__getitem__, nodes), repeat(cls), rows)
        return rows if cls is tuple else map(tuple.__new__, repeat(cls), rows)

    def _one_at_a_time(self) -> list[int]:
        """Return the nodes that cannot be finished with their table."""
        plan, graph = self._plan, self._graph
        found = [*plan.objects, *plan.later, *(node for node, one in plan.values.items() if one is MISSING)]
        is_record = None
        for table, nodes in self._nodes.items():
            if "attrs" in table.head or table.head.get("self"):
                found += nodes.tolist()
            elif _is_made_whole(table):
                found += nodes[~self._exists[nodes]].tolist()
            elif table.type in ("dict", "set") and "named" not in table.head:  # the hash of a key may need a dict
                is_record = graph.mask(("record",)) if is_record is None else is_record
                places, counts = graph.places_of(nodes)
                keys = np.flatnonzero(is_record[graph.cells[places][:: 2 if table.type == "dict" else 1]])
                found += np.unique(np.repeat(nodes, counts // (2 if table.type == "dict" else 1))[keys]).tolist()
        return found

    def _fill_all(self, table: Table, nodes: np.ndarray) -> None:
        if not len(nodes):
            return
        places, counts = self._graph.places_of(nodes)
        shells, children = self._held[nodes], self._held[self._graph.cells[places]]
        if table.type == "record":
            fill_records(shells.tolist(), table.head["keys"], children)
        elif table.type == "dict":
            fill_dicts(shells, table.head, children, counts)
        elif table.type == "objects":
            for shell, row in zip(shells, rows_of(children.tolist(), counts), strict=True):
                refill(shell, row)
        elif table.type == "set":
            self.sets.fill_all(table, nodes, shells.tolist(), list(rows_of(children.tolist(), counts)))
        else:
            extend = CONTAINERS[table.type].extend
            pieces = map(islice, repeat(iter(children.tolist())), counts[counts > 0].tolist())
            bulk.drain(map(extend, shells[counts > 0].tolist(), pieces))

    def value(self, top: int) -> Any:
        """Finish a node and all below it, and return its value."""
        state, stack = self._state, [top]
        while stack:
            node = stack[-1]
            if state[node] == _PENDING:
                state[node] = _OPEN
                self._opened.append(node)
                below = self._below(node)
                stack += below[state[below] == _PENDING][::-1].tolist()
            elif state[stack.pop()] == _OPEN:
                state[node] = _DONE
                if not self._finish(node):
                    self._waiting.append(node)
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            self._waiting = [node for node in reversed(waiting) if not self._finish(node)]
            if len(self._waiting) == len(waiting):
                raise ValueError("some values that cannot be changed hold each other")
        return self._held[top]

    def restored(self, nodes: list[int]) -> dict[int, Any]:
        """Return the values of those of these nodes that have been built."""
        return {node: self._held[node] for node in nodes if self._exists[node]}

    def take_turns(self) -> None:
        """Restore the objects that come after the rest of their item."""
        turns, self._turns = self._turns, []
        for _, load, state in sorted(turns, key=lambda turn: turn[0]):
            self._load(load, state)

    def _below(self, node: int) -> np.ndarray:
        """Return the nodes that must be finished before this one."""
        graph, load, fill = self._graph, self._plan.objects.get(node), self._plan.fills.get(node)
        cells = graph.cells[graph.first[node] : graph.first[node + 1]]
        if load is not None and load.blueprint is not None:
            return np.array([load.blueprint.number, *(cells if load.builder else ())], np.int64)
        if load is not None:
            return np.array([*load.members, *(cells if load.handler or load.builder else ())], np.int64)
        return np.delete(cells, list(fill.replaced)) if fill is not None and fill.replaced else cells

    def _finish(self, number: int) -> bool:
        """Return False if the node has to wait for a child that does not exist yet."""
        if not self._exists[self._below(number)].all():
            return False
        node, plan = self._graph[number], self._plan
        if number in plan.objects:
            value = self._finish_object(node, plan.objects[number])
        elif number in plan.later:
            value = plan.later[number](self._held[node.state.number])
        else:
            value = self._finish_container(node, plan.fills.get(number) or Fill())
        self._held[number], self._exists[number] = value, True
        return True

    def _finish_container(self, node: Node, fill: Fill) -> Any:
        graph, head = self._graph, node.head
        if node.type == "bytearray":
            self._held[node.number][:] = node.data
            return self._held[node.number]
        children = self._held[graph.cells[graph.first[node.number] : graph.first[node.number + 1]]].tolist()
        for position, value in fill.replaced.items():
            children[position] = value
        attributes = children.pop() if "attrs" in head else {}
        if node.type in ("set", "frozenset") or (node.type == "dict" and not head.get("named")):
            self._sketch()
        contents = contents_of(node, children, fill)
        if _is_made_whole(node.table):
            row = tuple(contents.values() if isinstance(contents, dict) else contents)
            earlier = self._held[node.number] if self._exists[node.number] else fill.live  # a cycle may hold it by now
            target = same_or(earlier, next(self._whole(node.table, [node.number], iter([row]))))
            targets = [target]
        else:
            targets = [target := self._held[node.number], *fill.copies]
            if node.number in self._sketched:  # so that its fields come in their order
                records.set_fields(target, {})
            for filled in targets:
                if node.type == "set":
                    self.sets.fill(node, filled, contents, is_twin=fill.target is not MISSING)
                else:
                    records.set_fields(filled, contents) if node.type == "record" else refill(filled, contents)
        for filled in targets:
            set_attributes(filled, head, attributes)
        return target

    def _sketch(self) -> None:
        """Give the new records that wait for their children the fields that exist. On a cycle, a hash may need them."""
        opened, self._opened = self._opened, []
        for number in (one for one in opened if self._state[one] == _OPEN and self._exists[one]):
            table, fill = self._graph.table_of(number), self._plan.fills.get(number)
            if table.type == "record" and not _is_made_whole(table) and (fill is None or fill.target is MISSING):
                self._sketched.add(number)
                for key, child in zip(table.head["keys"], self._graph.children(number), strict=True):
                    if self._exists[child] and self._held[child] is not MISSING:
                        records.set_field(self._held[number], key, self._held[child])

    def _finish_object(self, node: Node, load: Load) -> Any:
        state = self._held[node.state.number]
        if load.blueprint is not None and load.builder is None:
            records.set_fields(load.target, self._held[load.blueprint.number])
            if load.handler is not None:
                load.handler.built(load.target)
            return load.target
        if load.builder is not None:
            made = load.builder(state if load.blueprint is None else self._held[load.blueprint.number])
            if load.handler is None:
                return made
            load.target = made
        if not load.turn:
            return self._load(load, state)
        self._turns.append((load.turn, load, state))
        return load.target

    def _load(self, load: Load, state: Any) -> Any:
        for action in load.before:
            action()
        if (handler := load.handler) is None:
            return load.target
        with mismatch.loader_of(load.path):
            restored = self._hand_over(load, state)
        self.gaps += (replace(gap, path=join(load.path, gap.path)) for gap in handler.omissions(load.target))
        for other in load.copies:
            handler.restore(other, state, load.info)
        if restored is not load.target and load.must_stay and records.is_pure_python(type(load.target)):
            return records.set_fields(load.target, records.fields_of(restored))
        if restored is not load.target and load.must_stay and handler is reducible.HANDLER:
            self.gaps.append(Gap(load.path, reducible.REPLACED))
        return restored

    def _hand_over(self, load: Load, state: Any) -> Any:
        """Call a loader. If it spoils a container or an array of its own that it was handed, call it with copies."""
        assert load.handler
        plan, fills = self._plan, self._plan.fills
        shared = [fills[node].target for node in load.shared if node in fills and load.handler.place is Place.COPY]
        before = [(one, copy.copy(one)) for one in shared if isinstance(one, REFILLABLE)]
        borrowed = [want for want in load.borrowed if want.is_direct and want.taken]
        spare = copy_replacing(state, {id(one): was for one, was in before}) if before or borrowed else None
        restored = load.handler.restore(load.target, state, load.info)
        is_emptied = any(len(one) != len(was) for one, was in before)
        if not is_emptied and all(
            plan.source.holds(want.item, want.spec, want.taken.leaf) for want in borrowed if want.taken
        ):
            return restored
        for one, was in before:
            refill(one, was)
        copies = {want: memory.new_leaf(want.spec, want.taken.leaf.device) for want in borrowed if want.taken}
        for want, leaf in copies.items():
            plan.source.read({want.item: {want.index: leaf}})
        spare = copy_replacing(spare, {id(want.value): leaf.value for want, leaf in copies.items()})
        return load.handler.restore(load.target, spare, load.info)


def _rows(needed: np.ndarray, table: Table) -> np.ndarray:
    nodes: np.ndarray = np.arange(table.start, table.span.stop, dtype=np.int32)[needed[table.span]]
    return nodes
