"""Plans the objects that have handlers: into a twin, from their state, or from a blueprint if training made them.

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`). *Extras* are
what training has done to an object beyond its own state (`state/capturing/extras.py`). A *blueprint* has the attributes
from which an object that training made is built anew (`state/kinds/base.py`). A *facet* is one side of a live object,
saved on its own (`state/kinds/base.py`).
"""

from __future__ import annotations

import copy
import logging
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from savegame.arrays import is_array, leaf_of
from savegame.errors import raise_if_out_of_memory
from savegame.format.graph import Node
from savegame.format.manifest import Gap
from savegame.format.paths import top_of
from savegame.saved.translation import OLD_ENV
from savegame.state import kinds
from savegame.state.capturing.holders import SLOTS
from savegame.state.findings import Findings, problem
from savegame.state.kinds import jax, loggers, modules, optimizers, reducible, standard, tensors
from savegame.state.kinds.base import MISSING, Facet, Handler, Place, RegisteredHandler, Saved, Stray, has_state_dict
from savegame.state.kinds.envs import natives
from savegame.state.kinds.envs.chains import LAST_TURN
from savegame.state.objects import generators, records, reductions
from savegame.state.objects.lineage import class_name, set_by_constructor
from savegame.state.restoring.pairing import FOLLOW, Pairing, Strays
from savegame.state.restoring.pairing_extras import Extras
from savegame.state.restoring.plan import NEW, At, Load

_BY_PROTOCOL = {"state_dict", "registered", "declared"}  # kinds that can take each other's state
# What training made of these is restored from its blueprint, since a twin may have been constructed otherwise.
_BY_ATTRIBUTES = ("module", "optimizer", "env", "state_dict")
_REPLACED = "saved a %s, which the loop has since replaced with a %s. Use `savegame rollback`, and start again"
_OTHER_CLASS = "was a %s that the loop had made, and is the script's %s. Make it before the loop"


class Objects:
    """`read` gives the value of a node at once. `plan_old_env` plans an env of format 1, and returns its restore."""

    def __init__(
        self,
        pairing: Pairing,
        saved_extras: Extras,
        read: Callable[[Node], Any],
        plan_old_env: Callable[[Node, Any, str], tuple[Findings, Callable[[], object]]],
        *,
        sets_modes: bool,
    ) -> None:
        self._pairing, self._plan, self._twins, self._extras = pairing, pairing.plan, pairing.twins, saved_extras
        self._read, self._plan_old_env, self._sets_modes = read, plan_old_env, sets_modes
        self._postponed: set[int] = set()
        self._has_optimizers = any(table.head.get("kind") == "optimizer" for table in pairing.graph.tables)
        pairing.visitors["object"] = self._object
        pairing.stand_in_for = self._cloned_agent

    def _object(self, node: Node, live: Any, path: str, at: At) -> Any:
        self._pairing.later(lambda: self._pair(node, live, path, at))
        return MISSING

    def _pair(self, node: Node, live: Any, path: str, at: At) -> None:
        plan, earlier = self._plan, self._plan.objects.get(node.number)
        if earlier is not None and at.place is Place.FIXED and live is not earlier.target:
            self._copy(node, earlier, live, path, at)
        if earlier is not None or node.number in plan.values:
            return
        twin = MISSING if plan.loads else self._twin(node, live, at)
        if twin is not MISSING:
            self._with_twin(node, twin, live, path, at)
        elif node.number not in self._postponed:  # another path may still lead to its twin
            self._postponed.add(node.number)
            self._pairing.postponed.append(lambda: self._without_twin(node, live, path, at))

    def _copy(self, node: Node, load: Load, live: Any, path: str, at: At) -> None:
        """Give the values to a second live object, where two items were one object and the script now makes two."""
        if (handler := _handler_for(live, node)) is None or load.handler is None:
            self._pairing.mismatch(node, live, path)
        elif handler is modules.MODULE:
            load.copies.append(live)
            self._pairing.pair(node.state, MISSING, path, NEW)
        else:
            load.copies.append(live)

    def _twin(self, node: Node, live: Any, at: At) -> Any:
        handler = _handler_for(live, node)
        if at.place is Place.FIXED or isinstance(handler, Facet):
            return live if handler is None or isinstance(handler, Facet) else self._twins.take(live)
        if node.kind == standard.GENERATOR.name and node.info.get("global") in generators.global_ones():
            return self._twins.take(generators.global_ones()[node.info["global"]])
        maker = handler or kinds.building_handler(node)
        if (maker is not None and maker.frozen) or node.kind in ("FrozenDict", "pytree", "jax.Partial"):
            return MISSING
        if node.class_name == tensors.MEMORY_MAPPED and not self._pairing.baseline.origins.has(live):
            return MISSING  # a view that training made, perhaps of other rows than the saved one
        if not (handler is not None and handler.builds) and kinds.builder_of(node) is None:
            at = at._replace(place=Place.LOOSE, own=at.own or self._extras.blueprint(node) is None)
        return self._pairing.twin(node, live, at, lambda value: _handler_for(value, node) is not None)

    def _with_twin(self, node: Node, twin: Any, live: Any, path: str, at: At) -> None:
        handler, blueprint = _handler_for(twin, node), self._extras.blueprint(node)
        if handler is None:
            self._plan.values[node.number] = self._pairing.mismatch(node, live, path)
        elif node.kind == OLD_ENV:
            findings, restore = self._plan_old_env(node, twin, path)
            self._pairing.findings.add(findings)
            self._plan.objects[node.number] = Load(path, target=twin, before=[restore])
        elif blueprint is not None and node.kind in _BY_ATTRIBUTES and self._may_rebuild(node, twin, at):
            self._plan.objects[node.number] = Load(path, target=twin)  # until the modules have claimed their members
            self._pairing.postponed.append(lambda: self._rebuild(node, blueprint, twin, path, at))
        elif node.kind == "state_dict" and node.class_name != handler.class_name(twin):
            self._into_other_class(node, handler, twin, path, at)
        else:
            self._into(node, handler, twin, path, at)

    def _into_other_class(self, node: Node, handler: Handler, twin: Any, path: str, at: At) -> None:
        """Plan the restore into a live object of another class.

        That may be an edit of the script. It is none if training made either of the two objects.
        """
        pairing, classes = self._pairing, (node.class_name.partition(":")[2], type(twin).__qualname__)
        if not (pairing.baseline.is_now or pairing.baseline.origins.has(twin) or at.place is Place.FIXED):
            self._plan.values[node.number] = pairing.problem(path, _REPLACED % classes)
            return
        if self._extras.is_made(node):
            pairing.findings.gaps.append(Gap(path, _OTHER_CLASS % classes))
        self._into(node, handler, twin, path, at)

    def _may_rebuild(self, node: Node, twin: Any, at: At) -> bool:
        """Return False for an item of another class than the saved one, which nothing can take the place of."""
        return type(twin) is self._pairing.class_of(node, twin) or at.place is not Place.FIXED

    def _without_twin(self, node: Node, live: Any, path: str, at: At) -> None:
        plan, pairing = self._plan, self._pairing
        if node.number in plan.objects or node.number in plan.values:
            return
        if (handler := kinds.building_handler(node)) is not None and handler.is_code:
            return self._code(node, handler, live, path, at)
        builder = kinds.builder_of(node, live)
        if plan.loads and node.kind == jax.VariableHandler.name:  # its array is of more use outside a module
            builder = None
        if handler is reducible.HANDLER and (cls := pairing.classes.find(node.class_name, "native")) is not None:
            builder = partial(reductions.build, cls)
        if builder is not None or plan.loads:
            like = _handler_for(live, node)
            pattern = MISSING if like is None else like.live_state(live, self._saved(node, path))
            # Without a builder an object is its state, in which a reference back to the object is None.
            plan.objects[node.number] = Load(path, builder=builder) if builder else Load(path, None, None, _as_it_is)
            if pattern is MISSING:
                pairing.need([node.state.number])
            else:
                pairing.pair(node.state, pattern, path, At(Place.LOOSE, False, at.in_env))
        elif (blueprint := self._extras.blueprint(node)) is not None:
            self._rebuild(node, blueprint, MISSING, path, at)
        elif (stand_in := self._stand_in(node, live)) is not MISSING:
            self._into(node, modules.MODULE, stand_in, path, at)
        else:
            self._absent(node, live, path)

    def _code(self, node: Node, handler: Handler, live: Any, path: str, at: At) -> None:
        """Plan a closure that training made, or a part of one."""
        plan, pairing = self._plan, self._pairing
        if plan.loads:
            plan.values[node.number] = None
        elif handler.is_output and node.info["log"] not in pairing.rules.logs:
            is_called = handler in loggers.BUILDERS  # by its logger, which takes no None in its place
            plan.values[node.number] = logging.NullHandler() if is_called else live
            if is_called or (live is MISSING and not at.own):
                pairing.findings.gaps.append(Gap(path, f"wrote to {node.info['log']}, which is no log of this run"))
        elif (blank := handler.blank()) is not MISSING:
            self._into(node, handler, blank, path, at)
        elif (builder := handler.builder(node, live)) is not None:
            plan.objects[node.number] = Load(path, builder=builder)
            pairing.need([node.state.number])
        else:
            plan.values[node.number] = live
            pairing.findings.gaps.append(Gap(path, f"was {node.class_name}, which the script no longer has"))

    def _absent(self, node: Node, live: Any, path: str) -> None:
        pairing, is_absent = self._pairing, live is MISSING or live is None
        self._plan.values[node.number] = MISSING
        if is_absent:
            pairing.findings.absent.append(path)
        if is_absent or _handler_for(live, node):
            name = node.class_name.partition(":")[2]
            pairing.problem(path, f"saved {name}, but no live one to restore into; build it before resume()")
        else:
            pairing.mismatch(node, live, path)

    def _rebuild(self, node: Node, blueprint: Node, twin: Any, path: str, at: At) -> None:
        """Plan an object that training made, or an optimizer whose parameters it changed, by its attributes."""
        pairing = self._pairing
        if (native := natives.BY_NAME.get(str(node.kind))) is not None:
            load = Load(path, native, builder=native.build, blueprint=blueprint, info=node.info, turn=native.turn)
            self._plan.objects[node.number] = load
            pairing.need([blueprint.number, node.state.number])
            return
        if (cls := pairing.class_of(node, twin)) is None:
            self._plan.objects.pop(node.number, None)
            self._plan.values[node.number] = pairing.no_class(node, path)
            return
        target = twin if type(twin) is cls else records.blank(cls)
        handler = optimizers.OPTIMIZER if node.kind == "optimizer" else None
        self._plan.objects[node.number] = Load(path, handler, target, blueprint=blueprint)
        self._plan.remade.append(target)
        known = set_by_constructor(cls)
        strays = Strays(
            only_live=lambda name, value: Stray.LEAVE if name in known and name not in SLOTS else Stray.FOLLOW
        )
        below = At(Place.LOOSE, target is twin, at.in_env or node.kind == "env", rebuilds=True)
        pairing.fields(blueprint, records.fields_of(target), path, below, strays if target is twin else FOLLOW)
        self._extras.note(node, target, path, is_rebuilt=True)

    def _saved(self, node: Node, path: str, state: Any = None) -> Saved:
        return Saved(node, path, self._plan.source, self._pairing.rules, state)

    def _into(self, node: Node, handler: Handler, twin: Any, path: str, at: At) -> None:
        pairing = self._pairing
        saved = self._saved(node, path, self._read(node.state) if handler.reads_first else None)
        load = Load(path, handler, twin, info={k: v for k, v in node.info.items() if k != "eval" or self._sets_modes})
        is_undone = handler is optimizers.OPTIMIZER and self._extras.undo_groups(twin, load)
        found = None if is_undone else handler.check(twin, saved) or self._refusal(handler, twin, saved)
        if found and found.problems and at.place is not Place.FIXED and (blueprint := self._extras.blueprint(node)):
            return self._rebuild(node, blueprint, MISSING, path, at)
        pairing.findings.add(found)
        if found and found.problems:
            self._plan.values[node.number] = twin
            return None
        self._plan.objects[node.number] = load
        if (replay := handler.replay(twin, saved)) is not None:
            self._plan.replays.append((path, replay))
        may_read_simulator = at.in_env and handler.name in _BY_PROTOCOL and not handler.builds
        load.turn = handler.turn or (LAST_TURN if may_read_simulator else 0)
        load.must_stay = at.place is Place.FIXED or self._twins.is_spoken_for(twin)
        if isinstance(handler, RegisteredHandler) and handler.builds and not load.must_stay:
            load.target, load.handler, load.builder = MISSING, None, handler.entry.load
        inner = At(handler.place, True, at.in_env or handler.name == "env", at.rebuilds, load)
        live = MISSING if is_undone else handler.live_state(twin, saved)
        if handler is modules.MODULE:
            live, inner = self._weights(node, twin, live, load, inner)
        if handler is modules.MODULE or handler is optimizers.OPTIMIZER:
            self._extras.note(node, twin, path, is_checked=not is_undone)
        if handler.reads_first:
            self._plan.values[node.state.number], self._plan.needed[node.state.number] = saved.state, True
        elif inner.place is Place.FIELDS:
            strays = Strays(
                lambda name: handler.only_saved(twin, name), lambda k, v: handler.only_live(twin, k, v, load.info)
            )
            pairing.fields(node.state, live, path, inner.below(True), strays)
        elif (stays := pairing.pair(node.state, live, path, inner)) is not MISSING and handler.place is Place.FIXED:
            self._plan.objects[node.number] = Load(path, target=twin) if stays is live else load
        return None

    def _weights(self, node: Node, module: Any, live: Any, load: Load, at: At) -> tuple[Any, At]:
        """Return the live tensors that a module's saved ones are read into, and how."""
        self._twins.claimed.update(id(one) for _, one in modules.MODULE.members(module))
        self._extras.plan_members(node, module, load)
        for key in [key for key in live if load.changed and top_of(key, load.changed)]:
            del live[key]
        rebinding = modules.Rebinding(module, self._twins.is_only_held)
        load.before.insert(0, rebinding.apply)
        live.update({key: rebinding.new[key] for key in rebinding.new.keys() & live.keys()})
        if not load.changed and self._takes_other_weights(node, module, load.path):
            return live, at._replace(place=Place.COPY, lends=False)
        self._extras.plan_moves(node, module, live, load)
        return live, at

    def _refusal(self, handler: Handler, obj: Any, saved: Saved) -> Findings | None:
        """Report it if an object would refuse the saved state.

        Some of torch's objects, such as a gradient scaler, cannot load a state that lacks keys. A copy tells.
        """
        if handler.name != "state_dict" or not type(obj).__module__.startswith("torch."):
            return None
        entries, live = dict(saved.node.entries() or ()), obj.state_dict()
        if not isinstance(live, dict) or any(child.type == "array" for child in entries.values()):
            return None
        if all(key in entries or saved.rules.may_be_new(f"{saved.path}.{key}") for key in live):
            return None
        try:
            trial = copy.deepcopy(obj)
        except Exception:  # then the restore itself will tell
            return None
        try:
            trial.load_state_dict(self._read(saved.node.state))
        except Exception as error:
            return problem(saved.path, f"does not take the saved state: {type(error).__name__}: {error}")
        return None

    def _takes_other_weights(self, node: Node, module: Any, path: str) -> bool:
        """Return True if the saved weights differ from the module's in keys or shapes, and a copy of it loads them."""
        if not modules.has_own_loader(module):
            return False
        live, saved, source = modules.weights_of(module), dict(node.entries() or ()), self._plan.source
        shapes = {key: source.spec(child).shape for key, child in saved.items() if child.type == "array"}
        resized = any(is_array(live.get(key)) and leaf_of(live[key]).shape != shape for key, shape in shapes.items())
        if saved.keys() == live.keys() and not resized:
            return False
        try:
            modules.MODULE.restore(copy.deepcopy(module), self._read(node.state), {})
        except Exception as error:  # the plan will list the differences
            raise_if_out_of_memory(error, f"A copy of {path}")
            return False
        if saved.keys() <= live.keys():
            self._pairing.findings.new += (f"{path}.{key}" for key in live if key not in saved)
        return True

    def _stand_in(self, node: Node, live: Any) -> Any:
        """Return a copy of a live module to restore into, for one that training made and that has no blueprint."""
        if node.kind != "module":
            return MISSING
        if _handler_for(live, node) is None:
            alike = [
                one for one in self._pairing.baseline.origins.live_objects() if class_name(type(one)) == node.class_name
            ]
            if len(set(map(repr, alike))) != 1 or not (live is None or live is MISSING):
                return MISSING  # of two architectures, either could be meant
            live = alike[0]
        elif self._twins.is_only_held(live) and self._is_optimized(live):
            return self._twins.take(live)
        try:
            return copy.deepcopy(live)
        except Exception as error:  # whatever its attributes have against being copied
            raise_if_out_of_memory(error, node.path)
            return MISSING

    def _is_optimized(self, module: Any) -> bool:
        """Return True if an optimizer of the start steps it. That one can only be restored if the module is."""
        stepping = filter(optimizers.is_optimizer, self._pairing.baseline.origins.live_objects())
        stepped = {id(one) for optimizer in stepping for one in optimizers.parameters_of(optimizer)}
        return not stepped.isdisjoint(map(id, module.parameters()))

    def _cloned_agent(self, node: Node, live: Any, is_twin: bool) -> Any:
        """Copy a live agent if nothing else gives its optimizer a twin. The copy's steps the copy's own module."""
        if not self._has_optimizers:
            return MISSING
        saved, fields = dict(node.entries() or ()), records.fields_of(live)
        lacking = (name for name, one in saved.items() if one.kind == "optimizer" and not self._has_own_source(one))
        if all(is_twin and self._twins.can_overwrite(fields.get(name)) for name in lacking):
            return MISSING
        shared = {id(one): one for name, one in fields.items() if name in saved and self._is_shared(saved[name], one)}
        try:
            return copy.deepcopy(live, shared)
        except Exception as error:  # its attributes may refuse to be copied. The plan then names the optimizer.
            raise_if_out_of_memory(error, node.path)
            return MISSING

    def _has_own_source(self, node: Node) -> bool:
        is_planned = node.number in self._twins.reserved or node.number in self._plan.objects
        return is_planned or self._extras.blueprint(node) is not None

    def _is_shared(self, node: Node, live: Any) -> bool:
        """Return True if a clone's attribute is the very object that its original has."""
        is_elsewhere = self._plan.needed[node.number] and node.type != "array"
        return type(live) is not types.MethodType and (node.type == "keep" or bool(is_elsewhere))


def _as_it_is(state: Any) -> Any:
    return state


def _handler_for(live: Any, node: Node) -> Handler | None:
    """Return the live value's handler, if that takes what the node holds."""
    handler = None if live is MISSING or live is None else kinds.handler_of(live)
    kind = "env" if node.kind == OLD_ENV else node.kind
    if handler is standard.GENERATOR or handler is reducible.HANDLER:
        return handler if kind == handler.name and handler.class_name(live) == node.class_name else None
    if handler is None or kind in (handler.name, *handler.also_takes) or {handler.name, kind} <= _BY_PROTOCOL:
        return handler
    # In an env, format 1 took even a module by its protocol.
    return kinds.STATE_DICT if kind == "declared" and has_state_dict(live) else None
