"""Plans the restore of the objects that have handlers."""

from __future__ import annotations

import collections
import copy
from typing import Any

from savegame.arrays import is_array, leaf_of
from savegame.format import nodes
from savegame.format.nodes import Node
from savegame.state import containers, format1, handlers, records
from savegame.state.context import Action, At, difference
from savegame.state.entries import children, entries
from savegame.state.handlers import modules
from savegame.state.handlers.base import MISSING, PRIVATE, Facet, Handler, Place, RegisteredHandler, has_state_dict
from savegame.state.handlers.envs.chains import LAST_TURN
from savegame.state.handlers.modules import ModuleHandler
from savegame.state.handlers.optimizers import OptimizerHandler
from savegame.state.handlers.pytrees import VariableHandler
from savegame.state.handlers.tensors import SubclassHandler
from savegame.state.placement import Want
from savegame.state.planner import Planner
from savegame.store import reader

_BY_PROTOCOL = {"state_dict", "registered", "declared"}  # kinds that can take each other's state
_CONTAINERS = (dict, list, set, collections.deque)


def plan(planner: Planner, node: Node, live: Any, path: str, at: At) -> Action:
    context, builder = planner.context, handlers.builder_of(node, live)
    if context.loads and node["kind"] == VariableHandler.name:  # its array is of more use outside a module
        builder = None
    if not context.loads:
        obj = _twin(planner, node, live, path, at)
        if node["kind"] == "env" and planner.item.origins is None and obj is not MISSING:
            return _env_of_format_1(planner, node, obj, path, at)
        if (handler := _handler_for(obj, node, at)) is not None:
            return _into(planner, handler, node, obj, path, at)
        is_absent = live is MISSING or live is None
        if builder is None or at.place is Place.FIXED:
            context.findings.absent += [path] if is_absent else []
            name = node["class"].partition(":")[2]
            absent = f"saved {name}, but no live one to restore into; build it before resume()"
            return context.problem(
                path, absent if is_absent or _handler_for(live, node, at) else difference(live, node)
            )
    like = _handler_for(live, node, at)
    pattern = MISSING if like is None else like.live_state(live, path, planner)
    state = planner.plan(node["v"], pattern, path, At(Place.LOOSE, False, at.in_env))
    return planner.define(node, (lambda: builder(state())) if builder else state)


def _handler_for(live: Any, node: Node, at: At) -> Handler | None:
    """The live value's handler, if that takes what the node holds."""
    handler = None if live is MISSING or live is None else handlers.handler_of(live)
    if handler is None or node["kind"] in (handler.name, *handler.also_takes):
        return handler
    if {handler.name, node["kind"]} <= _BY_PROTOCOL:
        return handler
    if node["kind"] == "declared" and has_state_dict(live):  # in an env, format 1 took even a module by its protocol
        return Handler()
    return None


def _twin(planner: Planner, node: Node, live: Any, path: str, at: At) -> Any:
    """The object to restore into. That is a copy of a live module, if training has made one."""
    twins, handler = planner.context.twins, _handler_for(live, node, at)
    if at.place is Place.FIXED or isinstance(handler, Facet):
        return live
    if handler is not None and handler.immutable:
        return MISSING
    if node["kind"] == SubclassHandler.name and handlers.builder_of(node) and not twins.is_followed(live):
        return MISSING  # a view that training made, perhaps of other rows than the saved one
    if (handler is not None and handler.builds) or handlers.builder_of(node):
        return planner.twin(node, live, path, at, lambda one: _handler_for(one, node, at) is not None)
    named = twins.reserved.get((planner.name, node.get("id")), MISSING)
    if _handler_for(named, node, at) is not None and id(named) not in twins.taken:
        return twins.take(named)
    first = twins.began_at(path) if planner.item.origins is not None and "id" in node else MISSING
    if first is not live and _handler_for(first, node, at) is not None:  # training has put another in its place since
        return twins.take(first)
    if handler is None:
        return MISSING
    if planner.item.origins is None or "id" not in node or twins.is_free(live, path):
        return twins.take(live)
    if not isinstance(handler, ModuleHandler) or (twins.is_only_held(live) and _is_optimized(planner, live)):
        return twins.take(live) if twins.is_only_held(live) else MISSING
    try:
        return copy.deepcopy(live)
    except Exception:  # whatever its attributes have against being copied
        return MISSING


def _is_optimized(planner: Planner, module: Any) -> bool:
    """Whether an optimizer of the start steps it. That one can only be restored if the module is."""
    parameters = set(map(id, module.parameters()))
    for origin in planner.context.start.origins.by_id.values():
        if origin.is_live and isinstance(handlers.handler_of(origin.value), OptimizerHandler):
            if any(id(one) in parameters for group in origin.value.param_groups for one in group["params"]):
                return True
    return False


def _env_of_format_1(planner: Planner, node: Node, env: Any, path: str, at: At) -> Action:
    if _handler_for(env, node, at) is None:
        return planner.context.problem(path, difference(env, node))
    old = format1.OldEnv(planner.now(node["v"]), node["info"]["notes"], node["info"]["exact"])
    part = format1.as_part(old, path, planner.context.start)
    inner = planner.nested(part.item, part)
    planner.context.twins.add({inner.name: (part.item, path)}, planner.context.is_skipped)
    return inner.plan(part.item.tree, env, path, at._replace(place=Place.FIXED))


def _into(planner: Planner, handler: Handler, node: Node, obj: Any, path: str, at: At) -> Action:
    context = planner.context
    if problems := handler.differences(obj, node, path, planner) or _refusal(planner, handler, node, obj, path):
        context.findings.problems += problems
        return planner.define(node, lambda: MISSING, obj)
    info = {key: value for key, value in node.get("info", {}).items() if key != "eval" or context.sets_modes}
    inner = At(handler.place, True, at.in_env or handler.name == "env", at.lends)
    live, rebinding = handler.live_state(obj, path, planner), None
    if isinstance(handler, ModuleHandler):
        context.modules.append((path, obj))
        rebinding = modules.Rebinding(obj, context.twins.is_only_held)
        for key in rebinding.new.keys() & live.keys() if rebinding.new else ():
            live[key] = rebinding.new[key]
        if _takes_other_weights(planner, node, obj, path):
            inner = inner._replace(place=Place.COPY, lends=False)
    elif isinstance(handler, OptimizerHandler):
        context.optimizers.append((path, obj, info["parameters"]))
    offers, lent = len(planner.offers), len(planner.lent)
    state = _state(planner, handler, node["v"], obj, live, path, inner, info)
    borrowed = [want for want, offer in planner.offers[offers:] if offer.rank == 2] if inner.place in PRIVATE else []
    shared = planner.lent[lent:] if inner.place is Place.COPY else []

    def load(found: Any) -> Any:
        if rebinding:
            rebinding.apply()
        before = [(one, copy.copy(one)) for one in (action() for action in shared) if isinstance(one, _CONTAINERS)]
        restored = handler.restore(obj, found, info)
        if any(len(one) != len(was) for one, was in before):  # it emptied its own container, which it was handed
            for one, was in before:
                containers.refill(one, was)
            restored = handler.restore(obj, _copied(found, {id(one) for one, _ in before}), info)
        if not all(_is_intact(planner, want) for want in borrowed):  # likewise with an array
            again = planner.again(node["v"], handler.live_state(obj, path, planner), path, inner._replace(lends=False))
            restored = handler.restore(obj, again, info)
        if restored is not obj and (at.place is Place.FIXED or context.twins.is_spoken_for(obj)):
            return (
                containers.set_fields(obj, records.fields_of(restored))
                if records.is_pure_python(obj.__class__)
                else restored
            )
        return restored

    def apply() -> Any:
        found = state()
        turn = handler.turn or LAST_TURN * (at.in_env and handler.name in _BY_PROTOCOL and not handler.builds)
        if not turn:
            return load(found)
        context.turns.append((turn, lambda: load(found)))
        return obj

    replaces = isinstance(handler, RegisteredHandler) and handler.builds and at.place is not Place.FIXED
    return planner.define(node, apply, MISSING if replaces else obj)


def _state(
    planner: Planner, handler: Handler, node: Node, obj: Any, live: Any, path: str, at: At, info: dict[str, Any]
) -> Action:
    if at.place is not Place.FIELDS:
        return planner.plan(node, live, path, at)
    strays: dict[str, Any] = {
        "only_saved": lambda name: handler.only_saved(obj, name),
        "only_live": lambda name, value: handler.only_live(obj, name, value, info),
    }
    if isinstance(live, dict):
        return entries(planner, node, live, path, at.below(True), **strays)
    return children(planner, nodes.children(node) or (), dict(enumerate(live)), path, at.below(True), **strays)


def _refusal(planner: Planner, handler: Handler, node: Node, obj: Any, path: str) -> list[tuple[str, str]]:
    """Some of torch's objects, such as a gradient scaler, cannot load a state that lacks keys. A copy tells."""
    if handler.name != "state_dict" or not type(obj).__module__.startswith("torch.") or nodes.arrays_in(node):
        return []
    saved, live = nodes.children(node), obj.state_dict()
    if (
        saved is None
        or not isinstance(live, dict)
        or all(key in dict(saved) or planner.context.may_be_new(f"{path}.{key}") for key in live)
    ):
        return []
    try:
        trial = copy.deepcopy(obj)
    except Exception:  # then the restore itself will tell
        return []
    try:
        trial.load_state_dict(planner.now(node["v"]))
    except Exception as error:
        return [(path, f"does not take the saved state: {type(error).__name__}: {error}")]
    return []


def _takes_other_weights(planner: Planner, node: Node, module: Any, path: str) -> bool:
    """Whether the saved weights differ from the module's in keys or shapes, and a copy of it loads them anyway."""
    if not modules.has_own_loader(module):
        return False
    live, saved = modules.weights_of(module), dict(nodes.children(node) or ())
    shapes = {key: planner.item.arrays[one["i"]].shape for key, one in saved.items() if nodes.tag_of(one) == "array"}
    resized = any(is_array(live.get(key)) and leaf_of(live[key]).shape != shape for key, shape in shapes.items())
    if saved.keys() == live.keys() and not resized:
        return False
    try:
        ModuleHandler().restore(copy.deepcopy(module), planner.now(node["v"]), {})
    except Exception:  # the plan will list the differences
        return False
    planner.context.findings.new += (
        f"{path}.{key}" for key in live if key not in saved and saved.keys() <= live.keys()
    )
    return True


def _is_intact(planner: Planner, want: Want) -> bool:
    if not want.is_direct or want.spec.parts is None or want.item in planner.context.source.parts:
        return True
    assert want.taken
    return reader.holds(planner.item, want.spec, want.taken.leaf)


def _copied(value: Any, shared: set[int]) -> Any:
    """The same state with copies for these containers."""
    if id(value) in shared:
        return copy.copy(value)
    if type(value) is dict:
        return {key: _copied(inner, shared) for key, inner in value.items()}
    return type(value)(_copied(inner, shared) for inner in value) if type(value) in (list, tuple) else value
