"""Plans the restore of plain mutable data and tuples: into a twin where there is one, and else into a new object."""

from __future__ import annotations

import collections
import copy
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.format import nodes
from savegame.format.manifest import Gap
from savegame.format.nodes import Node
from savegame.state import generators, outputs, pytrees, records, values
from savegame.state.context import Action, At, difference
from savegame.state.entries import children, elements, entries, refuse
from savegame.state.handlers.base import MISSING, PRIVATE, Place, Stray
from savegame.state.lineage import set_by_constructor
from savegame.state.planner import NEW, Planner
from savegame.state.records import CONTAINERS, DICTS, FACTORIES

TAGS = (*CONTAINERS, "record", "objects", "generator", "bytearray")


def plan(planner: Planner, node: Node, live: Any, path: str, at: At) -> Action:
    if type(node) is list:
        node = {"t": "list", "v": node}
    if (equal := planner.filled_elsewhere(node, live, at)) is not None:
        if equal:
            return lambda: live
        if at.place is Place.FIXED:
            return planner.context.problem(path, "is also another item, which was saved with other values")
    tag = node["t"]
    if tag == "dict":
        return _dict(planner, node, live, path, at)
    if tag == "record":
        return _record(planner, node, live, path, at)
    return (_sequence if tag in CONTAINERS else _other)(planner, node, live, path, at)


def _container_class(planner: Planner, node: Node, live: Any, at: At) -> Any:
    """None if it is a subclass that a restore needs and does not have."""
    base = CONTAINERS[node["t"]]
    if "class" not in node:
        return base
    found = DICTS.get(node["class"]) or planner.class_of(node, node["t"], live, at)
    return found or (base if planner.context.loads else None)


def _attributes(planner: Planner, node: Node, basis: Any, path: str, at: At) -> Callable[[Any], None]:
    """What sets the attributes of an instance of a container's subclass."""
    if "attrs" not in node:
        return lambda target: None
    own = getattr(basis, "__dict__", {})
    at = at._replace(place=Place.COPY) if at.place in PRIVATE else at
    found = entries(
        planner, node["attrs"], {} if own is basis else own, path, at, only_live=lambda key, value: Stray.LEAVE
    )
    return lambda target: getattr(target, "__dict__", {}).update(found())


def _dict(planner: Planner, node: Node, live: Any, path: str, at: At) -> Action:
    cls = _container_class(planner, node, live, at)
    if cls is None:
        return planner.no_class(node, path)
    twin = planner.twin(
        node, live, path, at, lambda one: type(one) is cls or (at.place is Place.FIXED and isinstance(one, dict))
    )
    if twin is MISSING and at.place is Place.FIXED:
        return planner.context.problem(path, difference(live, node))
    basis = twin if twin is not MISSING else live if isinstance(live, dict) else {}
    below, target = at.below(twin is not MISSING), twin
    if twin is MISSING:
        target = next((known for known in DICTS.values() if issubclass(cls, known)), dict).__new__(cls)
    factory = _factory(planner, node, basis, path) if isinstance(target, collections.defaultdict) else None
    strays: dict[str, Any] = (
        {"only_saved": refuse, "only_live": refuse} if at.place is Place.WEIGHTS and basis is live else {}
    )
    _learn_inner_factory(planner, node, factory)
    found = entries(planner, node, basis, path, below, **strays)
    set_attributes = _attributes(planner, node, basis, path, below)

    def apply() -> Any:
        refill(target, found())
        if isinstance(target, collections.defaultdict):
            target.default_factory = factory
        if node.get("self") and type(target) is not dict:
            object.__setattr__(target, "__dict__", target)
        set_attributes(target)
        return target

    return planner.define(node, apply, target)


def _factory(planner: Planner, node: Node, basis: Any, path: str) -> Any:
    context, live = planner.context, getattr(basis, "default_factory", None)
    if live is not None or context.loads:
        return live or FACTORIES.get(node.get("factory"))
    if "code" not in node:
        return FACTORIES.get(node.get("factory"))
    found = context.factories.get(node["code"]) or context.start.origins.code.by_name.get(node["code"])
    if found is None:
        context.findings.gaps.append(
            Gap(path, f"had the default_factory {node['code']}, which the script has not made")
        )
    return found


def _learn_inner_factory(planner: Planner, node: Node, factory: Any) -> None:
    """Learns the factory of the defaultdicts inside one from a value that its own factory makes."""
    context = planner.context
    first: Node = node["v"][0] if type(node["v"]) is list and node["v"] else None
    if (
        factory is not None
        and nodes.tag_of(first) == "dict"
        and "code" in first
        and first["code"] not in context.factories
    ):
        inner = getattr(factory(), "default_factory", None)
        if inner is not None and outputs.name_of(inner) == first["code"]:
            context.factories[first["code"]] = inner


def refill(target: Any, found: Any) -> Any:
    """Past the methods of a subclass, which may do more than store."""
    if not isinstance(target, dict):
        base: Any = next(base for base in (list, collections.deque, set) if isinstance(target, base))
        base.clear(target)
        (set.update if base is set else base.extend)(target, found)
        return target
    if type(target) in (dict, collections.defaultdict):
        target.clear()
        target.update(found)
        return target
    base = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
    base.clear(target)
    mirror = getattr(target, "__dict__", {})
    for key, value in found.items():
        base.__setitem__(target, key, value)
        if key in mirror:  # a dict that mirrors its items as attributes
            mirror[key] = value
    return target


def _sequence(planner: Planner, node: Node, live: Any, path: str, at: At) -> Action:
    base, cls, maxlen = CONTAINERS[node["t"]], _container_class(planner, node, live, at), node.get("maxlen")
    if cls is None:
        return planner.no_class(node, path)

    def fits(one: Any) -> bool:
        is_like = type(one) is cls or ("class" not in node and isinstance(one, base) and not hasattr(one, "_fields"))
        return is_like and not (at.in_env and getattr(one, "maxlen", None) != maxlen)

    if base in (tuple, frozenset):
        twin, below = MISSING, at
        if at.place is Place.FIXED and not fits(live):
            return planner.context.problem(path, difference(live, node))
    else:
        twin = planner.twin(node, live, path, at, fits)
        below = at.below(twin is not MISSING)
        if twin is MISSING and at.place is Place.FIXED:
            return planner.context.problem(path, difference(live, node))
        if twin is not MISSING and getattr(twin, "maxlen", None) != maxlen:
            return planner.context.problem(path, f"saved with maxlen {maxlen}, live {twin.maxlen}")
    basis = twin if twin is not MISSING else live if isinstance(live, base) else ()
    if base in (set, frozenset):
        found = elements(planner, node["v"], [], path, NEW._replace(in_env=at.in_env))
    else:
        found = elements(planner, node["v"], list(basis), path, below, in_step=base is not collections.deque)
    set_attributes = _attributes(planner, node, basis, path, below.below(below.own))
    target = twin
    if twin is MISSING and base not in (tuple, frozenset):
        target = base.__new__(cls)
        base.__init__(target, (), *[maxlen] * (base is collections.deque))

    def apply() -> Any:
        value = refill(target, found()) if target is not MISSING else same_or(live, base.__new__(cls, found()), at)
        set_attributes(value)
        return value

    return planner.define(node, apply, target)


def same_or(live: Any, new: Any, at: At) -> Any:
    """The live tuple, if it holds just what the new one does."""
    if at.place is Place.FIXED or not isinstance(new, tuple):
        return live if at.place is Place.FIXED else new
    is_same = type(live) is type(new) and len(live) == len(new) and all(a is b for a, b in zip(live, new, strict=True))
    return live if is_same else new


def _record(planner: Planner, node: Node, live: Any, path: str, at: At) -> Action:
    context, kind = planner.context, node["kind"]
    cls = planner.class_of(node, kind, live, at)
    if at.place is Place.FIXED and type(live) is not cls:
        return context.problem(path, difference(live, node))
    if cls is None and not context.loads:
        return planner.no_class(node, path)
    pairs = list(zip(node["k"], node["v"], strict=True))
    if cls is not None and issubclass(cls, tuple):
        fields = records.fields_of(live) if type(live) is cls else {}
        strays: dict[str, Any] = {"only_saved": refuse, "only_live": refuse} if fields else {}
        parts = children(planner, pairs, fields, path, at, **strays)
        return lambda: same_or(live, records.build(cls, {**fields, **parts()}), at)
    if at.place is not Place.FIXED and planner.item.origins is not None and cls and pytrees.is_value(cls):
        at = at._replace(own=False)
    if type(live) is cls and at.place is not Place.FIXED and _lacks_optimizer(planner, node, live, path):
        live = _copy_of(live, node)
    twin = planner.twin(node, live, path, at, lambda one: type(one) is cls)
    basis = twin if twin is not MISSING else live
    target = twin if twin is not MISSING else shell(cls, node)
    fields = records.fields_of(basis) if type(basis) is cls else {}

    def only_live(name: str, value: Any) -> Stray:
        if name in getattr(cls, "__dataclass_fields__", ()) and not at.in_env:  # it would be left without a value
            return Stray.REFUSE
        if twin is MISSING or cls is None or not (outputs.stays_live(value) or set_by_constructor(cls, name)):
            return Stray.FOLLOW
        if not (at.in_env or outputs.stays_live(value) or context.is_skipped(nodes.join(path, name))):
            context.findings.new.append(nodes.join(path, name))
        return Stray.LEAVE

    found = children(planner, pairs, fields, path, at.below(twin is not MISSING), only_live=only_live)
    return planner.define(node, lambda: set_fields(target, found()), target)


def _lacks_optimizer(planner: Planner, node: Node, live: Any, path: str) -> bool:
    """Whether no live optimizer is left for this object, as for an agent that training has cloned."""
    twins, fields = planner.context.twins, records.fields_of(live)
    for name, one in zip(node["k"], node["v"], strict=True):
        if nodes.tag_of(one) == "object" and one["kind"] == "optimizer" and name in fields:
            inner, is_named = nodes.join(path, name), (planner.name, one.get("id")) in twins.reserved
            if not is_named and twins.began_at(inner) is MISSING and not twins.is_free(fields[name], inner):
                return (planner.name, node.get("id")) not in twins.reserved
    return False


def _copy_of(live: Any, node: Node) -> Any:
    """Only in a copy of the whole does the optimizer step the copied module."""
    saved = dict(zip(node["k"], node["v"], strict=True))
    fields = ((name, one) for name, one in records.fields_of(live).items() if type(one) is not types.MethodType)
    shared = {id(one): one for name, one in fields if nodes.tag_of(saved.get(name)) in ("ref", "keep")}
    try:
        return copy.deepcopy(live, shared)
    except Exception:  # whatever its attributes have against being copied. The plan then names the optimizer.
        return live


def shell(cls: type | None, node: Node) -> Any:
    """An object without attributes."""
    return records.Record(node["class"], {}, node["kind"]) if cls is None else records.build(cls, {})


def set_fields(target: Any, fields: dict[str, Any]) -> Any:
    for name in records.fields_of(target).keys() - fields.keys():
        object.__delattr__(target, name)
    for name, value in fields.items():
        records.set_field(target, name, value)
    return target


def _other(planner: Planner, node: Node, live: Any, path: str, at: At) -> Action:
    tag = node["t"]

    def fits(one: Any) -> bool:
        if tag == "objects":
            return type(one) is np.ndarray and one.dtype == object and list(one.shape) == node["shape"]
        return type(one) is bytearray if tag == "bytearray" else generators.kind_of(one) == node["kind"]

    twin = planner.twin(node, live, path, at, fits)
    if twin is MISSING and at.place is Place.FIXED:
        return planner.context.problem(path, difference(live, node))
    if tag == "objects":
        return _objects(planner, node, twin, live.ravel().tolist() if fits(live) else [], path, at)
    inner = planner.plan(node["v"], MISSING, path, NEW)
    planner.spend_on(node)

    def apply() -> Any:
        if tag == "bytearray":
            target = bytearray() if twin is MISSING else twin
            target[:] = values.decode(node, inner())
            return target
        values.check_arguments(state := inner())
        if twin is MISSING:
            return generators.build(node["kind"], state)
        generators.set_state(twin, state)
        return twin

    return planner.define(node, apply, twin)


def _objects(planner: Planner, node: Node, twin: Any, pattern: list[Any], path: str, at: At) -> Action:
    count = len(node["v"]) if type(node["v"]) is list else node["v"]["n"]
    planner.context.spend(8 * count)
    target = np.empty(count, object).reshape(node["shape"]) if twin is MISSING else twin
    lives = pattern if twin is MISSING else twin.ravel().tolist()
    found = elements(planner, node["v"], lives, path, at.below(twin is not MISSING))

    def apply() -> Any:
        for index, element in zip(np.ndindex(target.shape), found(), strict=True):
            target[index] = element
        return target

    return planner.define(node, apply, target)
