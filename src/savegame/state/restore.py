"""Lines a saved tree up with live objects. Planning touches nothing; it returns the actions that restore them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from savegame.arrays import is_array, leaf_of
from savegame.format import generators, nodes, records
from savegame.format.decode import Decoder, missing_classes
from savegame.format.manifest import Item
from savegame.format.nodes import Node, matches
from savegame.state import arrays, items, kinds, sharded, torch_kinds
from savegame.state.arrays import Claim, NewArrays
from savegame.state.context import Context, array_difference, live_name, saved_name
from savegame.state.kinds import MISSING, Kind, Place
from savegame.store import reader

Action = Callable[[], Any]  # restores one place, and returns the value that belongs there, or MISSING
_IN_PLACE = (Place.FIXED, Place.LOOSE)


class ItemPlan:
    def __init__(self, context: Context, name: str, item: Item) -> None:
        self.context = context
        self.name = name
        self.item = item
        self.new = NewArrays(item)
        self._decoder = Decoder(self.new.value, context.classes, kinds.rebuild)
        self._rings: list[tuple[str, items.Ring]] = []
        self._lending = True

    def plan(self, live: Any, node: Node, path: str, place: Place) -> Action:
        if self.context.skip and self.context.skips(path):
            return lambda: live
        if isinstance(live, items.Wrapper):
            if isinstance(live, items.Ring):
                self._rings.append((path, live))
            inner = self.plan(live.item, node, path, place)
            return inner if place not in _IN_PLACE else lambda: self._rewrap(live, inner())
        tag = nodes.tag_of(node)
        if tag == "keep":
            return lambda: live
        if tag == "array":
            return self._array(live, node["i"], path, place)
        if tag == "object" and live is not MISSING and live is not None:
            return self._object(live, node, path, place)
        if self._is_live_object(live):
            return self._problem(path, f"saved {saved_name(node)}, live {live_name(live)}")
        if tag == "dict" and isinstance(live, dict):
            return self._dict(live, node, path, place)
        if isinstance(live, _SEQUENCES.get(tag, ())) and not hasattr(live, "_fields"):
            return self._sequence(live, node, path, place)
        if tag == "record" and records.class_name(type(live)).partition(":")[2] == node["class"].partition(":")[2]:
            return self._record(live, node, path, place)
        value = self._fresh(node, path)
        if place in _IN_PLACE and tag == "generator" and generators.kind_of(live) == node["kind"]:
            return lambda: _take_state(live, value())
        if place in _IN_PLACE and tag in ("set", "bytearray") and type(live).__name__ == tag:
            return lambda: _refill(live, value())
        if place is Place.FIXED or _needs_grad(live):
            return self._problem(path, f"saved {saved_name(node)}, live {live_name(live)}")
        if place is Place.SLOTS and ".param_groups." in path and tag in ("plain", "float") and live is not MISSING:
            if (saved := value()) != live:
                self.context.overwritten.append((path, live, saved))
        return value

    def _rewrap(self, wrapper: items.Wrapper, value: Any) -> items.Wrapper:
        wrapper.item = value
        return wrapper

    def _is_live_object(self, live: Any) -> bool:
        if (
            live is None
            or live is MISSING
            or type(live) in (int, float, str, bool, dict, list, tuple)
            or is_array(live)
        ):
            return False
        kind = self.context.capture.kind_of(live)
        return isinstance(live, items.Attrs) or (kind is not None and not kind.builds)

    def _problem(self, path: str, text: str) -> Action:
        self.context.problems.append((path, text))
        return lambda: MISSING

    def _fresh(self, node: Node, path: str) -> Action:
        """A value that has no live counterpart."""
        if type(node) not in (list, dict):
            return lambda: node
        for inner in nodes.walk(node):
            if inner["t"] == "array":
                self.new.request(inner["i"])
            elif inner["t"] == "object" and not kinds.builder(inner):
                name = inner["class"].partition(":")[2]
                return self._problem(path, f"saved {name}, but no live one to restore into; build it before resume()")
        for name in sorted(set(missing_classes(node, self.context.classes))):
            self._problem(path, f"saved {name}, a class that is not at hand or has changed; pass it in types=")
        return lambda: self._decoder.value(node, f"{self.context.folder}: {path}")

    def _array(self, live: Any, index: int, path: str, place: Place) -> Action:
        if sharded.is_sharded(live):
            copy, late = place is Place.COPY, self.context.may_be_new(path)
            found = self.context.shards.plan(self.name, self.item, index, live, path, copy=copy, late=late)
            return self._problem(path, found) if isinstance(found, str) else found
        spec = self.item.arrays[index]
        fixed = place in (Place.FIXED, Place.WEIGHTS) or _needs_grad(live)
        if arrays.fits(live, spec):
            if fixed or place in (Place.LOOSE, Place.SLOTS) or (spec.parts is not None and self._lending):
                claim = Claim(self.name, index, leaf_of(live), path, fixed, late=self.context.may_be_new(path))
                self.context.claims.append(claim)
                return lambda: arrays.resolve(claim, self.new)
        elif not torch_kinds.is_lazy(live) and (
            (fixed and not (place is Place.WEIGHTS and not is_array(live)))
            or self._is_live_object(live)
            or (place is Place.LOOSE and is_array(live) and self._in_ring(path))
        ):
            return self._problem(path, array_difference(live, spec))
        self.new.request(
            index, live.device if is_array(live) and spec.kind != "numpy" and hasattr(live, "is_cpu") else None
        )
        return lambda: self.new.value(index)

    def _in_ring(self, path: str) -> bool:
        return any(
            path.startswith(f"{root}.")
            and (ring.arrays is None or any(matches(path[len(root) + 1 :], p) for p in ring.arrays))
            for root, ring in self._rings
        )

    def _children(
        self, live: Mapping[Any, Any], saved: Iterable[tuple[Any, Node]], path: str, place: Place, *, strict: bool
    ) -> Callable[[], dict[Any, Any]]:
        """Line up by key. Unless `strict`, plain values may come and go; live objects never may."""
        actions = {}
        for key, node in saved:
            inner = nodes.join(path, key)
            if strict and key not in live and not self.context.skips(inner):
                self._problem(inner, "saved, but not live")
            else:
                actions[key] = self.plan(live.get(key, MISSING), node, inner, place)
        kept = {}
        for key in live.keys() - actions.keys():
            value, inner = live[key], nodes.join(path, key)
            if self.context.keeps(inner):
                kept[key] = value
            elif strict or self._holds_live_object(value):
                self._problem(inner, "live, but not saved")

        def apply() -> dict[Any, Any]:
            values = {key: value for key, action in actions.items() if (value := action()) is not MISSING}
            return {**values, **{key: kept[key] for key in live if key in kept}}

        return apply

    def _holds_live_object(self, value: Any) -> bool:
        value = items.unwrap(value)
        if isinstance(value, dict | list | tuple) and not self._is_live_object(value):
            return any(map(self._holds_live_object, value.values() if isinstance(value, dict) else value))
        return self._is_live_object(value) or type(value).__name__ in ("Parameter", "DTensor")

    def _keyed(self, node: Node, path: str) -> list[tuple[Any, Node]] | None:
        """A dict's keys with their value nodes, or None if the keys cannot be had before reading."""
        pairs = nodes.children(node)
        if pairs is None or nodes.arrays_in(node["k"]):
            return None
        return [(self._fresh(key, path)(), child) for key, child in pairs]

    def _dict(self, live: dict[Any, Any], node: Node, path: str, place: Place) -> Action:
        pairs = self._keyed(node, path)
        if pairs is None:
            values = self._fresh({"t": "dict", "k": node["k"], "v": node["v"]}, path)
        else:
            inner = Place.LOOSE if place in _IN_PLACE else place
            values = self._children(live, pairs, path, inner, strict=place is Place.WEIGHTS)
        shell = self._fresh({**node, "k": [], "v": []}, path)

        def apply() -> Any:
            found, empty = values(), shell()
            target = live if place is Place.FIXED or (place is Place.LOOSE and type(live) is type(empty)) else empty
            if target is live and "attrs" in node and hasattr(live, "__dict__"):
                vars(live).update(vars(empty))
            if isinstance(live, collections.defaultdict) and isinstance(target, collections.defaultdict):
                target.default_factory = live.default_factory
            base: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
            base.clear(target)
            for key, value in found.items():
                base.__setitem__(target, key, value)
                if key in getattr(target, "__dict__", ()):  # a dict that mirrors its items as attributes
                    vars(target)[key] = value
            return target

        return apply

    def _sequence(self, live: Any, node: Node, path: str, place: Place) -> Action:
        maxlen = node["maxlen"] if isinstance(live, collections.deque) else None
        if isinstance(live, collections.deque) and place in _IN_PLACE and live.maxlen != maxlen:
            return self._problem(path, f"saved with maxlen {maxlen}, live {live.maxlen}")
        pairs = nodes.children(node)
        if pairs is None:
            values = self._columns(live, node, path, place)
        else:
            inner = place if isinstance(live, tuple) or place not in _IN_PLACE else Place.LOOSE
            by_index = self._children(dict(enumerate(live)), pairs, path, inner, strict=inner is Place.FIXED)
            values = lambda: list(by_index().values())  # noqa: E731
        if isinstance(live, tuple):
            return lambda: _same_or(live, tuple(values()))
        if place in _IN_PLACE:
            return lambda: _refill(live, values())
        return lambda: collections.deque(values(), maxlen) if isinstance(live, collections.deque) else values()

    def _columns(self, live: Any, node: Node, path: str, place: Place) -> Action:
        if any(map(self._holds_live_object, list(live)[:1])):
            return self._problem(path, "saved plain values, live objects")
        rows = self._fresh(node["v"], path)
        # A long list of separate arrays, such as an average of each parameter, is no buffer: others may hold them.
        if place not in _IN_PLACE or isinstance(live, collections.deque) or len(live) != node["v"]["n"]:
            fixed = place is Place.FIXED and isinstance(live, tuple)
            return self._problem(path, "saved with another length") if fixed else rows
        if not all(map(is_array, live)) or len({leaf_of(one).layout()[0] for one in live}) < len(live):
            return rows
        return lambda: [_copied_into(one, saved) for one, saved in zip(live, rows(), strict=True)]

    def _record(self, live: Any, node: Node, path: str, place: Place) -> Action:
        fields = records.fields_of(live)
        pairs = list(zip(node["k"], node["v"], strict=True))
        if isinstance(live, tuple):
            values = self._children(fields, pairs, path, place, strict=True)
            return lambda: _same_or(live, records.build(type(live), {**fields, **values()}))
        # A declared field that was never saved would be left without a value.
        for name in getattr(live, "__dataclass_fields__", ()):
            inner = nodes.join(path, name)
            if name in fields and name not in node["k"] and not self.context.may_be_new(inner):
                if not any(matches(inner, pattern) for pattern in self.context.skip):
                    self._problem(inner, "live, but not saved")
        values = self._children(fields, pairs, path, Place.LOOSE if place in _IN_PLACE else place, strict=False)
        if place not in _IN_PLACE:
            return lambda: records.build(type(live), values())
        return lambda: _set_fields(live, values())

    def _object(self, live: Any, node: Node, path: str, place: Place) -> Action:
        if isinstance(live, items.Attrs) and node["kind"] == "attrs":
            return self._attrs(live, node["v"], path)
        kind = self.context.capture.kind_of(live)
        if kind is None and place is not Place.FIXED and kinds.builder(node):
            return self._fresh(node, path)
        if kind is None or (
            kind.name != node["kind"] and not {kind.name, node["kind"]} <= {"state_dict", "registered"}
        ):
            return self._problem(path, f"saved {saved_name(node)}, live {live_name(live)}")
        kind.claims = self.context.claims
        if problems := kind.differences(live, node, path):
            self.context.problems += problems
            return lambda: MISSING
        first = len(self.context.claims)
        state = self.plan(kind.live_state(live, path), node["v"], path, kind.place)
        lent = [claim for claim in self.context.claims[first:] if not claim.fixed] if kind.place is Place.COPY else []
        info = dict(node.get("info") or {})
        if not self.context.set_modes:
            info.pop("eval", None)

        def apply() -> Any:
            restored = kind.restore(live, state(), info)
            if not all(self._intact(claim) for claim in lent):
                restored = self._again_from_copies(live, kind, node, path, info)
            if restored is not live and place is Place.FIXED:
                return _set_fields(live, records.fields_of(restored))
            return restored

        return apply

    def _intact(self, claim: Claim) -> bool:
        spec = self.item.arrays[self.new.root(claim.index)]
        return not claim.direct or spec.parts is None or reader.holds(self.item, spec, claim.leaf)

    def _again_from_copies(self, live: Any, kind: Kind, node: Node, path: str, info: dict[str, Any]) -> Any:
        """For a `load_state_dict` that clears its arrays before it copies into them, and so wiped what it was lent."""
        context = Context(
            self.context.folder, self.context.capture, self.context.classes, self.context.skip, self.context.allow_new
        )
        context.shards = self.context.shards
        plan = ItemPlan(context, self.name, self.item)
        plan._lending = False
        state = plan.plan(kind.live_state(live, path), node["v"], path, kind.place)
        reader.read(context.folder, {self.name: self.item}, arrays.settle(context.claims, {self.name: plan.new}))
        return kind.restore(live, state(), info)

    def _attrs(self, live: items.Attrs, node: Node, path: str) -> Action:
        current, pairs = live.read(path), self._keyed(node, path) if nodes.tag_of(node) == "dict" else None
        if pairs is None:
            values = self._fresh(node, path)
        else:
            # Attributes may be created as training goes on; named ones are exactly those named.
            known = current if live.names else {**{key: MISSING for key, _ in pairs}, **current}
            values = self._children(known, pairs, path, Place.LOOSE, strict=True)

        def apply() -> Any:
            for name, value in values().items():
                if value is not current.get(name, MISSING):
                    live.write(name, value)
            return live

        return apply


_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": collections.deque}


def _take_state(live: Any, saved: Any) -> Any:
    generators.set_state(live, generators.state_of(saved))
    return live


def _same_or(live: tuple[Any, ...], new: tuple[Any, ...]) -> tuple[Any, ...]:
    return live if len(live) == len(new) and all(a is b for a, b in zip(live, new, strict=True)) else new


def _refill(live: Any, values: Any) -> Any:
    live.clear()
    live.update(values) if isinstance(live, set) else live.extend(values)
    return live


def _set_fields(live: Any, fields: dict[str, Any]) -> Any:
    for name in records.fields_of(live).keys() - fields.keys():
        object.__delattr__(live, name)
    for name, value in fields.items():
        records.set_field(live, name, value)
    return live


def _copied_into(live: Any, saved: Any) -> Any:
    if not is_array(saved):
        return saved
    target, source = leaf_of(live), leaf_of(saved)
    if (target.kind, target.dtype, target.shape) != (source.kind, source.dtype, source.shape) or not target.writable():
        return saved
    target.write(0, source.tobytes())
    return live


def _needs_grad(live: Any) -> bool:
    """An optimizer may hold it."""
    return is_array(live) and (
        type(live).__name__ == "Parameter" or (getattr(live, "requires_grad", False) and live.is_leaf)
    )
