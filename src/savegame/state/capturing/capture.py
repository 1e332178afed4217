"""Live objects to a graph. The graph still points at the live arrays; the snapshot copies those.

*Extras* are what training has done to an object beyond its own state (`extras.py`). A *blueprint* has the attributes
from which an object that training made is built anew (`state/kinds/base.py`).
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import bulk, jax_arrays, leaf_of, wait_for_devices
from savegame.errors import unsupported
from savegame.format import graph_checks, tables
from savegame.format.graph import Graph, Node
from savegame.format.manifest import TRAINING_ITEM, Gap
from savegame.format.paths import above, join, matches
from savegame.policy import quantities
from savegame.saved.source import Source
from savegame.snapshot.sources import Array, Encoded, Group, RingHint
from savegame.state import items, kinds
from savegame.state.capturing.batches import Flaw
from savegame.state.capturing.context import Context, Contexts
from savegame.state.capturing.extras import ExtrasRecorder
from savegame.state.capturing.known_code import KnownCode
from savegame.state.capturing.plans import Plans
from savegame.state.capturing.storage import Storage
from savegame.state.capturing.walk import Walk
from savegame.state.capturing.walked import Met, TableRows, Walked
from savegame.state.kinds import modules, optimizers, outputs, standard
from savegame.state.kinds.base import Accepts, Scope, Shortfall
from savegame.state.kinds.envs import chains
from savegame.state.objects import lookup, mapped, native_code
from savegame.state.objects.lineage import class_name, module_of
from savegame.state.objects.territory import is_users

_OTHER_OWNER = "is a method of an object that training chose, and that is not saved. Keep that object in the state too"
_ONLY_DATA = "a value of type %s cannot be stored. Keep it out of the state, or keep a name for it in its place."
_FOREIGN = "belongs to a native library, whose state cannot be read"
_LOST = "is %s, which a restart will not have. Make or define it before the loop"
_ONLY_A_SHARD = (
    "this rank holds only a shard of this DTensor. Save it with a Checkpointer that every rank makes, or gather it "
    "with full_tensor()."
)
_ONLY_SOME_SHARDS = (
    "this JAX array lies partly on devices of other processes. Save it in the state of a Checkpointer that every "
    "process makes, or gather it with jax.experimental.multihost_utils.process_allgather()."
)


class MayDiffer(items.PerRank):
    """An item that each rank saves only because nobody has said if it is the same on all. A new rank takes rank 0's."""


class OwnPlace(NamedTuple):
    """Something that each rank has for itself: a generator, an env, or what is marked `per_rank`."""

    path: str
    trained: bool  # a new rank takes rank 0's, as of a module or an optimizer


class Capture:
    """One pass over some items.

    Args:
        state: The items.
        recorder: Finds what training did to objects outside their states. Without one the capture is for `load`,
            which has no live objects, so whatever stays live is refused.
        code: The code of the loop's start, against which that of now is named.
        among_ranks: Take this rank's shard for a DTensor, and find what each rank has for itself.
        scope: That of the items.
        titles: What the paths in some items begin with, in place of their names.
        plans: Those of the last save.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        recorder: ExtrasRecorder | None = None,
        code: KnownCode | None = None,
        *,
        among_ranks: bool = False,
        scope: Scope = Scope(),  # noqa: B008
        titles: Mapping[str, str] | None = None,
        plans: Plans | None = None,
    ) -> None:
        wait_for_devices()  # the walk may copy values
        self._state = {**state, recorder.item: state.get(recorder.item)} if recorder else dict(state)
        self._recorder, self._known_code, self._scope, self._titles = recorder, code, scope, dict(titles or {})
        self._take({})
        if self._envs_with_gaps:
            self._take({id(self.walked.value(node)): gaps for node, gaps in self._envs_with_gaps.items()})
        self.own: dict[str, list[OwnPlace]] = {}  # by item, as is the next
        self.generators: dict[str, list[tuple[str, Any]]] = {}
        self.written: dict[str, int] = {}  # by each Ring's path
        if among_ranks:
            self._find_own()
        if plans is not None:
            plans.follow(self.graph)
        self.storage = Storage(self.contexts, self.items, self._ring_hints(), self.own, plans or Plans())
        self.shards = self.storage.shards if among_ranks else self._no_shards()
        self._splice_parts()
        if self.optimizers:
            names = optimizers.ParameterNames(self.modules)
            for met in self.walked.notes.objects:
                if met.handler is optimizers.OPTIMIZER and met.captured.info is not None:
                    met.captured.info["parameters"] = names.describe(met.value)

    def _take(self, lasting: Mapping[int, list[Gap]]) -> None:
        """Walk the items, and name what stays live. `lasting` has the gaps of the envs that cannot be captured."""
        self.walked = self._walk(lasting)
        self.graph = self.walked.graph
        self.graph.set_titles(self._titles)
        self.contexts = Contexts(self.walked, for_load=self._recorder is None, in_env=self._scope.in_env)
        self.items = {name: Encoded(dict, []) for name in self._state}  # `encode` gives them their graphs
        self.code: list[tuple[str, str, Any]] = []  # the path, the name and the value of what stays live
        self.lost_code: list[Gap] = []  # a restore makes a gap of each, unless the script then has such code
        self.made_outputs: list[Gap] = []  # a restart has none of these, unless the loop makes them again
        self.holes: dict[int, list[Gap]] = {}  # the gaps in blueprints, by the node of their extras
        self._envs_with_gaps: dict[int, list[Gap]] = {}
        self.modules, self.optimizers = self._objects_of(modules.MODULE), self._objects_of(optimizers.OPTIMIZER)
        for cell, group in self.walked.notes.groups:
            group.name = self.graph.path(self.walked.node(cell))
        for rows in self.walked.rows:
            if rows.table.type in ("keep", "pointer", "mapped", "part"):
                self._describe(rows)
            elif rows.table.type == "record" and (why := chains.native_gap(type(rows.values[0]))):
                for node in filter(self._is_in_env, range(rows.table.start, rows.table.span.stop)):
                    self._add_gap(node, Gap(self.graph.path(node), why))
        for node, met in self.contexts.objects.items():
            self._note_gaps(node, met, lasting)
            if met.handler.is_output and self.contexts.of(node).env is None:
                self.made_outputs.append(Gap(self.graph.path(node), _LOST % outputs.name_of(met.value)))
        for cell, wrapper in self.walked.notes.wrappers:
            if isinstance(wrapper, items.Explained):
                node = self.walked.node(cell)
                self._add_gap(node, Gap(self.graph.path(node), items.unwrap(wrapper)))
            elif isinstance(wrapper, items.Inexact):
                node = self.walked.node(cell)
                self._add_gap(node, Gap(self.graph.path(node), "declared inexact", declared=True))

    def _walk(self, lasting: Mapping[int, list[Gap]]) -> Walked:
        recorder = self._recorder
        walk = Walk(self._state, recorder, lasting)
        for name in self._state:
            walk.add(name, self._scope)
        found = recorder.extras(walk.notes) if recorder else iter(())
        while (extras := next(found, None)) or walk.follow_pointers():
            if recorder and extras:
                walk.add_extras(recorder.item, extras, self._scope)
        return walk.finish()

    def _is_in_env(self, node: int) -> bool:
        return self._scope.in_env or self.contexts.of(node).env is not None

    def _objects_of(self, handler: Any) -> list[tuple[str, Any]]:
        found = self.contexts.objects.items()
        return [(self.graph.path(node), met.value) for node, met in found if met.handler is handler]

    def _describe(self, rows: TableRows) -> None:
        """Give each row of a table the `info` that is stored for it."""
        table = rows.table
        for row, value in enumerate(rows.values):
            node, given = table.start + row, table.data[row]
            if table.type == "mapped":
                if not self._scope.starts:
                    mapped.seal(given)
            elif table.type == "part":
                for gap in value.item.gaps:
                    self._add_gap(node, Gap(self.graph.path(node), f"has a part whose {gap}"))
            elif isinstance(flaw := given.get("flaw") if type(given) is dict else given, Flaw):
                table.data[row] = self._flawed(node, flaw)
            elif rows.kind.form in ("code", "output") or table.head.get("kind") == "method":
                table.data[row] = self._live(node, value, is_code=rows.kind is not kinds.OUTPUT)

    def _flawed(self, node: int, flaw: Flaw) -> dict[str, Any]:
        path, context = self.graph.path(node), self.contexts.of(node)
        if flaw.is_gone and (context.complete or context.extras is not None):
            return {}  # the user has not listed it, and a pass that read it would fail
        is_accepted = context.accepts is Accepts.GAPS or (flaw.refusal is None and self._recorder is not None)
        if flaw.is_fatal or not is_accepted:
            raise unsupported(path, flaw.refusal or flaw.reason)
        self._add_gap(node, Gap(path, flaw.reason), context)
        return {"gap": flaw.reason}

    def _live(self, node: int, value: Any, *, is_code: bool) -> dict[str, Any]:
        """Return the info of code or of an output."""
        path, name, first = self.graph.path(node), outputs.name_of(value), self._known_code
        if self.contexts.of(node).accepts is Accepts.DATA and not self._may_lie_in_data(path, value, is_code=is_code):
            raise unsupported(path, _ONLY_DATA % type(value).__name__)
        self.code.append((path, name, value))
        if native_code.is_foreign(type(value)) and self._is_in_env(node):
            self._add_gap(node, Gap(path, _FOREIGN))
        if first is None:
            return {"code" if is_code else "output": name}
        is_kept = self.graph.table_of(node).type == "keep"
        if is_kept and (label := first.label_for(path, value, is_in_set=self._is_in_set(node))):
            return {"code" if is_code else "output": name, "label": label}
        if is_kept and outputs.is_method(value) and first.has_other_owner(path, value):
            self._add_gap(node, Gap(path, _OTHER_OWNER))
        if first.is_unchanged(path, name, value):
            return {"code" if is_code else "output": name}
        name = first.name_for(name, value) if is_code else first.output_for(name, value)
        info: dict[str, Any] = {"code": name, "new": True} if is_code else {"output": name}
        if is_code and name == class_name(type(value)):  # which must not be taken for the class
            info["instance"] = True
        extras, env = self.contexts.of(node).extras, self.contexts.of(node).env
        is_in_made_env = env is not None and bool(self._recorder and self._recorder.is_made(self.walked.value(env)))
        is_in_blueprint = extras is not None and self.graph[extras].head["kind"] in ("blueprint", "members")
        is_users_output = not is_code and is_users(module_of(type(value)))  # whose attributes may be state
        if (is_in_blueprint or is_users_output) and self._is_lost(node, name, info):
            self._add_gap(node, Gap(path, _LOST % name))
        elif is_code and not (is_in_made_env or path.endswith(".default_factory")) and self._is_lost(node, name, info):
            self.lost_code.append(Gap(path, _LOST % name))
        elif not is_code and env is None and self._is_lost(node, name, info):
            self.made_outputs.append(Gap(path, _LOST % name))
        return info

    def _is_in_set(self, node: int) -> bool:
        holder = self.graph.parent(node)
        return holder is not None and self.graph.table_of(holder).type in ("set", "frozenset")

    def _may_lie_in_data(self, path: str, value: Any, *, is_code: bool) -> bool:
        """Return True if a value that stays live is accepted even where the user has given only data."""
        if path.endswith(".default_factory"):
            return True
        if self._recorder is None:
            return False
        if type(value) is weakref.ref or outputs.is_description(type(value)):
            return True
        return not is_code and not outputs.is_file_class(type(value))

    def _is_lost(self, node: int, name: str, info: dict[str, Any]) -> bool:
        """Return True if a restart could not find this code or output, which training has put here, by its name."""
        if self.graph.table_of(node).type == "pointer" or lookup.has_fresh_output(name):
            return False
        known = self._known_code and self._known_code.by_name.get(name)
        is_nameless = "instance" in info or "output" in info
        holders, words = self.walked.notes.classes.values(), self._known_code.words if self._known_code else ()
        return known is None and (is_nameless or lookup.code_named(name, holders, words) is None)

    def _note_gaps(self, node: int, met: Met, lasting: Mapping[int, list[Gap]]) -> None:
        if id(met.value) in lasting:
            path = self.graph.path(node)
            self._add_gap(node, chains.summary(path, lasting[id(met.value)]))
        for gap in met.captured.gaps:
            path = self.graph.path(node)
            path = path.rpartition(".")[0] if path.endswith((".$workers", ".$journal")) else path
            context = self.contexts.of(self.graph.children(node)[0]) if met.handler.name == "layer" else None
            self._add_gap(node, replace(gap, path=join(path, gap.path)), context)

    def _add_gap(self, node: int, gap: Gap, context: Context | None = None) -> None:
        context = context or self.contexts.of(node)
        if context.extras is not None and self.graph[context.extras].info.get("optional"):
            self.holes.setdefault(context.extras, []).append(gap)
            self.graph[context.extras].info["holes"] = True
        elif context.env is not None and not self._scope.in_env and not isinstance(gap, Shortfall):
            if not self.contexts.objects[context.env].scope.lasting:
                self._envs_with_gaps.setdefault(context.env, []).append(gap)
        else:
            self.items[self.graph.table_of(node).item].gaps.append(gap)

    def _find_own(self) -> None:
        wrapped = [(self.walked.node(cell), one) for cell, one in self.walked.notes.wrappers]
        marked = [(node, items.unwrap(one)) for node, one in wrapped if isinstance(one, items.PerRank)]
        undeclared = {node for node, wrapper in wrapped if isinstance(wrapper, MayDiffer)}
        found = [(node, met.value) for node, met in self.contexts.objects.items() if met.handler.per_rank]
        for name in (name for name, value in self._state.items() if _is_per_rank(value)):
            self.own[name] = []  # also if its object is saved in another item
        covered = set[tuple[str, str]]()  # the item and the path of each place that stands for all below it
        for node, value in sorted(marked + found, key=lambda pair: len(self.graph.path(pair[0]))):
            item, path, handler = self.graph.table_of(node).item, self.graph.path(node), kinds.handler_of(value)
            if handler is standard.GENERATOR:
                self.generators.setdefault(item, []).append((path, value))
            places = self.own.setdefault(item, [])
            if covered.isdisjoint((item, top) for top in (path, *above(path))):
                places.append(OwnPlace(path, node in undeclared or handler in (modules.MODULE, optimizers.OPTIMIZER)))
                covered.update([] if places[-1].trained else [(item, path)])
        for name, places in self.own.items():
            if not places:
                places.append(OwnPlace(name, trained=True))

    def _no_shards(self) -> dict[str, Any]:
        for name, shards in self.storage.shards.items():
            for index, placement in shards.items():
                if placement.shape != placement.whole:
                    raise unsupported(self.items[name].arrays[index].name, _ONLY_A_SHARD)
        for array in (array for item in self.items.values() for array in item.arrays):
            if type(array.leaf) is jax_arrays.SplitLeaf:
                raise unsupported(array.name, _ONLY_SOME_SHARDS)
        return {}

    def _ring_hints(self) -> dict[int, RingHint]:
        """Return the hint for each array that a Ring names."""
        hints: dict[int, RingHint] = {}
        for cell, ring in self.walked.notes.wrappers:
            if not isinstance(ring, items.Ring):
                continue
            node = self.graph[self.walked.node(cell)]
            hint = RingHint(
                quantities.count(ring.written(), f"{node.path}: written()", least=0), ring.margin, ring.axis
            )
            self.written[node.path] = hint.written
            found, has_rows = _arrays_below(node)
            arrays = {number: (name, self.walked.value(number).shape) for number, name in found.items()}
            for pattern in (None,) if ring.arrays is None else ring.arrays:
                named = [number for number, (name, _) in arrays.items() if pattern is None or matches(name, pattern)]
                # A buffer may allocate its arrays at the first write.
                if not named and not has_rows and (hint.written or any(shape for _, shape in arrays.values())):
                    have = ", ".join(name for name, _ in list(arrays.values())[:20]) or "none"
                    what = pattern or "its arrays"
                    raise unsupported(node.path, f"the Ring names {what!r}, but the item's arrays are: {have}")
                hints.update((number, hint) for number in named if ring.axis < len(arrays[number][1]))
        return hints

    def _splice_parts(self) -> None:
        for node in self.graph.nodes_of("part"):
            item, path = node.table.item, node.path
            group = Group(self.graph.titles.get(item, item)) if (earlier := self._group_in(item)) is None else earlier
            info = self.walked.value(node.number).splice(self.items[item].arrays, group, path)
            node.table.data[node.number - node.table.start] = info

    def _group_in(self, item: str) -> Group | None:
        title = self.graph.titles.get(item, item)
        return next(
            (one.group for one in self.items[item].arrays if one.group.name == title and not one.group.whole), None
        )

    def encode(self, *, later: bool = False) -> dict[str, Encoded]:
        """Return the items as they are stored. The item of extras is left out if it has nothing.

        With `later`, an item's arrays lack the columns of its graph until its `finish` is called.
        """
        for name, item in self.items.items():
            group = Group(f"{self.graph.titles.get(name, name)}.graph")
            item.encode = partial(_encode, self.graph, name, partial(_add_column, item.arrays, group, Counter()))
            if not later:
                item.finish()
        for name, item in self.items.items() if self.own else ():  # numbers in a rank's own item differ between ranks
            others = {table.get("item") for table in item.graph["tables"]} | {view.base_item for view in item.views}
            if name not in self.own and not others.isdisjoint({*self.own, TRAINING_ITEM}):
                self.own[name] = [OwnPlace(name, trained=True)]
        training = self.items.get(TRAINING_ITEM)
        if training is not None and not (any(self.graph.nodes_of("extras")) or training.gaps or training.origins):
            del self.items[TRAINING_ITEM]
        return self.items

    def source(self) -> Source:
        """Return a way to read the live values as if they were saved."""
        specs = {
            name: replace(item).item([array.spec() for array in item.arrays], []) for name, item in self.items.items()
        }
        leaves = {name: [array.leaf for array in item.arrays] for name, item in self.items.items()}
        source = Source(None, specs, leaves, self.graph)
        for name, item in self.items.items():
            source.weights.update((name, index) for index, array in enumerate(item.arrays) if array.group.health)
        return source

    def check_separate(self) -> None:
        for name in self.shards.keys() & self.own.keys():
            raise unsupported(
                name,
                f"holds sharded tensors, which belong to all ranks, and {self.own[name][0].path}, which each "
                "rank has for itself. Make them separate items, and leave the sharded one without per_rank().",
            )


def _encode(graph: Graph, item: str, store: tables.Store) -> tables.Stored:
    """Return an item's stored graph, unless a reader would refuse it for its keys."""
    try:
        if not tables.is_inline(graph, item):  # or else it is too small to be refused
            graph_checks.check_keys(graph)
    except ValueError as error:
        raise unsupported(graph.titles.get(item) or item, f"cannot be stored, since {error}.") from None
    return tables.encode(graph, item, store)


def _add_column(arrays: list[Array], group: Group, names: Counter[str], name: str, column: np.ndarray) -> int:
    names[name] += 1
    name += f"~{names[name]}" if names[name] > 1 else ""
    arrays.append(Array(leaf_of(column), f"{group.name}.{name}", group, is_column=True))
    return len(arrays) - 1


def _is_per_rank(value: Any) -> bool:
    while isinstance(value, items.Wrapper) and not isinstance(value, items.PerRank):
        value = value.item
    return isinstance(value, items.PerRank)


def _arrays_below(top: Node) -> tuple[dict[int, str], bool]:
    """Return the path below `top` of each array, and whether there are long containers, whose rows are no rings."""
    unvisited, seen, found, has_rows = [("", top)], {top.number}, {}, False
    for path, node in unvisited:
        node = node.state if node.type == "object" else node
        if node.type == "array":
            found[node.number] = path
        elif node.type in ("list", "deque", "tuple", "dict") and len(node) >= bulk.MANY and not node.head.get("named"):
            has_rows = True
        else:
            unvisited += ((join(path, key), child) for key, child in node.entries() or () if child.number not in seen)
            seen.update(node.graph.children(node.number))
    return found, has_rows
