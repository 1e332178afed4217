"""Encodes the values that have handlers, and what users wrap their items in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from savegame.errors import unsupported
from savegame.format.manifest import Gap
from savegame.format.nodes import Node, matches, tag_of
from savegame.policy import quantities
from savegame.snapshot.sources import Array, RingHint
from savegame.state import generators, handlers, items, outputs, packing, pytrees, records, schedules, sharded
from savegame.state.data_encoder import DataEncoder
from savegame.state.handlers.base import Handler, Place, Scope
from savegame.state.handlers.modules import ModuleHandler, is_lazy
from savegame.state.handlers.optimizers import OptimizerHandler
from savegame.state.handlers.pytrees import VariableHandler
from savegame.state.known_code import KnownCode
from savegame.state.lineage import class_of
from savegame.state.parts import Part
from savegame.state.visits import Visits

_OTHER_FUNCTION = (
    "has another function than at the start, which a restore cannot put back. Build one schedule for the whole run, as "
    "with SequentialLR"
)
_OTHER_OWNER = "is a method of an object that training chose, and that is not saved. Keep that object in the state too"


class OwnPlace(NamedTuple):
    """Something that each rank has for itself: a generator, an env, or what is marked `per_rank`."""

    path: str
    trained: bool  # a module or an optimizer


@dataclass
class Findings:
    """What a capture learns of its items as a whole."""

    among_ranks: bool = False  # takes this rank's shard for a DTensor, and fills in the next three
    own: dict[str, list[OwnPlace]] = field(default_factory=dict)  # by item, as are the next two
    generators: dict[str, list[tuple[str, Any]]] = field(default_factory=dict)
    shards: dict[str, dict[int, sharded.Placement]] = field(default_factory=dict)  # and by array index
    written: dict[str, int] = field(default_factory=dict)  # by each Ring's path
    modules: list[tuple[str, Any]] = field(default_factory=list)
    optimizers: list[tuple[str, Any, dict[str, Any]]] = field(default_factory=list)  # with their nodes' `info`
    schedulers: list[tuple[str, Any]] = field(default_factory=list)  # only at the start
    code: KnownCode | None = None  # of the start


class LiveEncoder(DataEncoder):
    def __init__(
        self, found: Findings, visits: Visits, names: Sequence[str], position: int, path: str, scope: Scope
    ) -> None:
        super().__init__(visits, names, position, path, scope)
        self._found = found
        self._name = names[position]

    def mark(self) -> tuple[Any, ...]:
        return super().mark(), len(self._found.modules), len(self._found.optimizers)

    def rewind(self, mark: tuple[Any, ...]) -> None:
        super().rewind(mark[0])
        del self._found.modules[mark[1] :], self._found.optimizers[mark[2] :]

    def code(self, value: Any, path: str) -> Node:
        node, first = super().code(value, path), self._found.code
        if first is not None and "code" in node and not first.is_unchanged(path, node["code"], value):
            node.update(code=first.name_for(node["code"], value), new=True)
        return node

    def unsaved_owner(self, method: Any, path: str) -> None:
        if self._found.code is not None and self._found.code.has_other_owner(path, method):
            self.result.gaps.append(Gap(path, _OTHER_OWNER))

    def columns(self, rows: list[Any], path: str, label: packing.Label) -> Node:
        return packing.pack(self, rows, path, label)

    def is_plain_class(self, sample: Any) -> bool:
        cls = class_of(sample)
        kind = records.record_kind(cls)
        if kind is None and not ((self.takes_objects or self.scope.keeps_code) and outputs.is_plain_object(sample)):
            return False
        if pytrees.is_value(cls) or pytrees.role_of(cls):  # each needs its scope
            return False
        if kind == "enum" or isinstance(sample, items.Wrapper | Part) or outputs.hides_state(sample):
            return False
        return handlers.handler_of(sample, in_env=self.scope.in_env) is None and not outputs.stays_live(sample)

    def special(self, value: Any, path: str) -> Node:
        if is_lazy(value):
            return {"t": "keep"}
        if sharded.is_sharded(value):
            return self._shard(value, path)
        handler = None if isinstance(value, items.Wrapper) else handlers.handler_of(value, in_env=self.scope.in_env)
        if type(handler) is Handler and type(value) in self.scope.plain and not self.scope.private:
            handler = None
        if self._found.among_ranks and not self.scope.in_columns:
            self._note_own(value, handler, path)
        if handler is None and not isinstance(value, items.Wrapper | Part):
            return NotImplemented
        if self.scope.in_columns and not (handler is not None and handler.builds):
            raise unsupported(path, "must be restored in place")
        if isinstance(value, Part):
            self.result.gaps += (Gap(path, f"has a part whose {gap}") for gap in value.item.gaps)
            return value.splice(self.result.arrays, self.group, path)
        if handler is None:
            return self._wrapped(value, path)
        key, encode = handler.identity(value), partial(self._object, handler)
        return self.nested(encode, value, path) if key is None else self.shared(encode, value, path, key, handler)

    def _wrapped(self, wrapper: items.Wrapper, path: str) -> Node:
        first = len(self.result.arrays)
        node = self.encode(wrapper.item, path)
        if isinstance(wrapper, items.Inexact):
            self.result.gaps.append(Gap(path, "declared inexact", declared=True))
        elif isinstance(wrapper, items.Ring) and tag_of(node) != "ref":
            self._promise(wrapper, self.result.arrays[first:], path)
        return node

    def _object(self, handler: Handler, value: Any, path: str) -> Node:
        mark, first = self.mark(), len(self.result.gaps)
        node = self._captured(handler, value, path, handler.scope(self.scope))
        gaps = self.result.gaps[first:]
        if gaps and (other := handler.instead(value, path, self.scope, gaps)):
            self.rewind(mark)
            node = self._captured(handler, value, path, other[0])
            self.result.gaps[first:] = [other[1]]
        return node

    def _captured(self, handler: Handler, value: Any, path: str, scope: Scope) -> Node:
        captured = handler.capture(value, path, scope)
        if isinstance(handler, VariableHandler):
            scope = scope._replace(role=pytrees.role_of(class_of(value)))
        self.result.gaps += captured.gaps
        if outputs.hides_state(target := value.target if isinstance(value, items.Attrs) else value):
            self.result.gaps += [outputs.hidden_gap(target, path)] * (not items.registered(type(target)))
        self.visits.classes.add(cls := handler.class_of(value))
        if isinstance(handler, ModuleHandler):
            self._found.modules.append((path, value))
        elif isinstance(handler, OptimizerHandler) and captured.info is not None:
            self._found.optimizers.append((path, value, captured.info))
        elif (scheduler := schedules.scheduler_in(value)) is not None:
            self._found.schedulers += [(path, scheduler)] if scope.starts else []
            captured.code |= schedules.functions_of(scheduler)
        for name, function in captured.code.items():
            self._note_code(function, path, f"{path}.{name}")
        stands_for_fields = handler.place is Place.FIELDS and isinstance(captured.state, dict)
        encode = self.fields if stands_for_fields else self.encode
        state = self.within(
            scope, partial(self.grouped, captured.group, encode) if captured.group else encode, captured.state, path
        )
        node = {"t": "object", "kind": handler.name, "class": records.class_name(cls), "v": state}
        return node if captured.info is None else {**node, "info": captured.info}

    def _note_code(self, function: Any, owner: str, path: str) -> None:
        """Code that no node stands for. A restore can find it by name, and cannot put another in its place."""
        if self._found.code is None:
            self.visits.code.append((path, outputs.name_of(function), function))
        elif self._found.code.is_replaced(path, function):
            self.result.gaps.append(Gap(owner, _OTHER_FUNCTION))

    def _shard(self, value: Any, path: str) -> Node:
        if self.scope.in_columns:
            raise unsupported(path, "a DTensor must be restored in place")
        leaf, placement = sharded.shard_of(value, path)
        if not self._found.among_ranks and placement.shape != placement.whole:
            raise unsupported(
                path,
                "this rank holds only a shard of this DTensor. Save it with a Checkpointer that every rank makes, "
                "or gather it with full_tensor().",
            )
        node = self.array(leaf, path, may_overlap=False)
        if self._found.among_ranks:
            self._found.shards.setdefault(self._name, {})[node["i"]] = placement
        return node

    def _note_own(self, value: Any, handler: Handler | None, path: str) -> None:
        if generators.kind_of(value):
            self._found.generators.setdefault(self._name, []).append((path, value))
        elif not isinstance(value, items.PerRank) and not (handler and handler.per_rank):
            return
        places = self._found.own.setdefault(self._name, [])
        if not (places and not places[-1].trained and f"{path}.".startswith(f"{places[-1].path}.")):
            inner = handlers.handler_of(items.unwrap(value))
            places.append(OwnPlace(path, isinstance(inner, ModuleHandler | OptimizerHandler)))

    def _promise(self, ring: items.Ring, arrays: list[Array], path: str) -> None:
        hint = RingHint(quantities.count(ring.written(), f"{path}: written()", least=0), ring.margin, ring.axis)
        self._found.written[path] = hint.written
        for pattern in (None,) if ring.arrays is None else ring.arrays:
            named = [array for array in arrays if pattern is None or matches(array.name[len(path) + 1 :], pattern)]
            # A buffer may allocate its arrays at the first write.
            if not named and (hint.written or any(array.leaf.shape for array in arrays)):
                have = ", ".join(array.name[len(path) + 1 :] for array in arrays[:20]) or "none"
                raise unsupported(
                    path, f"the Ring names {pattern or 'its arrays'!r}, but the item's arrays are: {have}"
                )
            for array in named:
                array.ring = hint if ring.axis < len(array.leaf.shape) else None
