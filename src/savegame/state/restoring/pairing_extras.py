"""Plans and applies the extras that `extras.py` saves. They follow their objects to whichever twins those get.

A *twin* is what a restarted script builds in place of an object of the start (`state/start/origins.py`). *Extras* are
what training has done to an object beyond its own state (`state/capturing/extras.py`). A *blueprint* has the attributes
from which an object that training made is built anew (`state/kinds/base.py`).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from savegame.arrays import is_tensor
from savegame.format.graph import Node
from savegame.format.manifest import Gap
from savegame.format.paths import join, top_of
from savegame.saved.digest import size_of
from savegame.state.capturing import extras
from savegame.state.capturing.holders import (
    FLAG,
    SLOTS,
    First,
    attributes_of,
    changed_members,
    class_of,
    holders_of,
    is_module,
    is_output,
    is_scripted,
    moved_members,
    parameters_in,
)
from savegame.state.census import lenses
from savegame.state.kinds import optimizers
from savegame.state.kinds.base import MISSING, Place
from savegame.state.kinds.modules import follow_parametrizations, is_lazy
from savegame.state.objects import gradients, stand_ins
from savegame.state.objects.sharded import is_sharded
from savegame.state.restoring.pairing import Pairing
from savegame.state.restoring.plan import At, Load
from savegame.state.start.merge import Change, merge

_VIEWS_LOST = "had views, which now have memory of their own. Keep a copy() of it, or make its owner before the loop"


@dataclass
class ExtrasOwner:
    """A module, an optimizer or a tensor that is restored."""

    node: int
    value: Any
    path: str
    is_rebuilt: bool = False  # from its blueprint, which has all its attributes
    is_checked: bool = True  # an optimizer's parameters are compared with the saved names
    assigned: dict[str, int] = field(default_factory=dict)  # the node of each attribute that is restored
    changed: set[str] = field(default_factory=set)  # those of them that training changed


class Extras:
    """Without `is_whole`, only what a module or an object needs to take its saved state is restored."""

    def __init__(self, pairing: Pairing, *, is_whole: bool) -> None:
        self._pairing, self._graph, self._firsts = pairing, pairing.graph, pairing.baseline.firsts
        self._is_whole = is_whole
        self.owners: list[ExtrasOwner] = []
        self._saved: dict[tuple[int, str], Node] = {}  # by the owner's node and the kind
        self.stand_ins = stand_ins.StandIns()
        self._planned = 0
        self._item = ""  # that they are saved in
        for extra in self._graph.nodes_of("extras"):
            self._saved[self._graph.children(extra.number)[0], extra.head["kind"]] = extra
            self._item = extra.table.item

    def _entries(self, owner: int, kind: str) -> tuple[dict[str, Node], dict[str, Any]]:
        """Return the entries and the info of some extras."""
        if (extra := self._saved.get((owner, kind))) is None:
            return {}, {}
        return dict(self._graph[self._graph.children(extra.number)[1]].entries() or ()), extra.info

    def blueprint(self, node: Node) -> Node | None:
        """Return the attributes of an object that training made, if it can be built from them."""
        extra = self._saved.get((node.number, "blueprint"))
        return None if extra is None or extra.info.get("holes") else self._graph[self._graph.children(extra.number)[1]]

    def is_made(self, node: Node) -> bool:
        """Return True for an object that training made, whether or not it can be built."""
        return (node.number, "blueprint") in self._saved

    def note(self, node: Node, value: Any, path: str, *, is_rebuilt: bool = False, is_checked: bool = True) -> None:
        if node.kind in ("module", "optimizer"):
            self.owners.append(ExtrasOwner(node.number, value, path, is_rebuilt, is_checked))

    def modules(self) -> list[tuple[str, Any]]:
        """Return the modules that keep the members which they have now, by path."""
        found = (one for one in self.owners if is_module(one.value) and not one.is_rebuilt)
        return [(one.path, one.value) for one in found if not self._pairing.plan.objects[one.node].changed]

    def plan_members(self, node: Node, module: Any, load: Load) -> None:
        """Plan to give a module the members of its start, and then those that training had given it at the save."""
        pairing, (members, layout) = self._pairing, self._entries(node.number, "members")
        holders, changed = holders_of(module, self._firsts.children), set(layout.get("slots", ()))
        for prefix, holder in holders.items():
            first = self._firsts.get(id(holder))
            since = [] if first is None or pairing.baseline.is_now else changed_members(holder, first)
            changed.update(join(prefix, name) for name in since)
            if since or prefix in layout.get("orders", ()):
                order = layout.get("orders", {}).get(prefix)
                saved = {
                    name: (layout["slots"][path], members.get(path))
                    for path in layout.get("slots", ())
                    if (name := _below(path, prefix))
                }
                load.before.append(partial(self._set_members, holder, self._firsts.of(holder), since, saved, order))
        load.changed, load.members = frozenset(changed), [member.number for member in members.values()]
        for path, member in members.items():
            pairing.postponed.append(
                partial(pairing.pair, member, MISSING, join(load.path, path), At(Place.LOOSE, False, rebuilds=True))
            )

    def _set_members(self, module: Any, first: First, since: list[str], saved: Any, order: list[str] | None) -> None:
        places = {
            name: (first.members[name][0], first.objects[name]) if name in first.members else None for name in since
        }
        for name, (slot, node) in saved.items():
            places[name] = None if slot is None or node is None else (slot, self._pairing.plan.value(node.number))
        for name, place in places.items():
            for slot in SLOTS:
                getattr(module, slot).pop(name, None)
            if place is not None and place[0] in SLOTS:
                vars(module).pop(name, None)
                module._non_persistent_buffers_set.discard(name)
                getattr(module, place[0])[name] = place[1]
        for name in order or first.members:  # it is the order of a Sequential's layers
            for slot in (getattr(module, slot) for slot in SLOTS):
                if name in slot:
                    slot[name] = slot.pop(name)
        follow_parametrizations(module)

    def plan_moves(self, node: Node, module: Any, weights: Any, load: Load) -> None:
        """Let the weights whose `.data` training has assigned share memory as they did at the save.

        The others stay where the script has put them. `weights` is the module's live `state_dict`.
        """
        pairing, moved = self._pairing, set(self._entries(node.number, "attributes")[1].get("moved", ()))
        if not self._is_whole or (pairing.baseline.is_now and not moved):
            return
        saved = dict(node.entries() or ())
        for prefix, holder in holders_of(module).items():
            first = self._firsts.of(holder)
            since = moved_members(first)
            for name in (name for name in first.addresses if name in since or join(prefix, name) in moved):
                key, tensor = join(prefix, name), first.objects[name]
                is_shown = is_tensor(weights.get(key)) and weights[key].is_set_to(tensor)
                if is_shown and key in saved and not pairing.rules.skips(join(load.path, key)):
                    pairing.plan.movable[id(weights[key])] = weights[key]
                    load.before.append(partial(self._move, tensor, saved[key].number, first, name))

    def _move(self, tensor: Any, node: int, first: First, name: str) -> None:
        value = self._pairing.plan.value(node)
        if is_tensor(value) and (value.shape, value.dtype, value.device) == (tensor.shape, tensor.dtype, tensor.device):
            tensor.data = value.data
        first.addresses[name] = 0  # so later checkpoints have it as moved too

    def undo_groups(self, optimizer: Any, load: Load) -> bool:
        """Plan to give an optimizer the parameters of its start, if training has given it others since."""
        first = self._firsts.get(id(optimizer))
        if first is None or self._pairing.baseline.is_now or not changed_members(optimizer, first):
            return False

        def undo() -> None:
            optimizer.param_groups[:] = [group for group, _ in first.objects.values()]
            for group, parameters in first.objects.values():
                group["params"][:] = parameters
            optimizer.state.clear()

        load.before.append(undo)
        return True

    def plan(self, tensors: dict[int, str]) -> None:
        """Plan the extras of all that has been paired, and of what those lead to. `tensors` has the bare ones."""
        pairing = self._pairing
        if not self._is_whole:
            return
        while self._planned < len(self.owners):
            owner, self._planned = self.owners[self._planned], self._planned + 1
            if not owner.is_rebuilt:
                self._plan_attributes(owner)
                self._plan_strays(owner)
            pairing.need([node.number for node in self._entries(owner.node, "gradients")[0].values()])
            pairing.run()
        for (node, kind), extra in self._saved.items():
            if self._graph[node].type == "array" and pairing.plan.needed[node]:
                tensors.setdefault(node, extra.path)
                entries = self._entries(node, kind)[0]
                if kind != "slots":
                    pairing.need([one.number for one in entries.values()])
                for name, one in entries.items() if kind == "slots" else ():
                    pairing.pair(one, MISSING, join(extra.path, name), At(Place.LOOSE, False))
            elif kind == "memory" and node in pairing.plan.objects:
                self._plan_memory(node, pairing.plan.objects[node])
        pairing.run()

    def _plan_memory(self, owner: int, load: Load) -> None:
        """Read the arrays that had views into a native object's own, so that the views lie in those again."""
        if load.handler is None:
            return
        live = {} if load.target is MISSING or load.builder else load.handler.memory(load.target)
        for name, node in self._entries(owner, "memory")[0].items():
            if name in live:
                self._pairing.pair(node, live[name], join(load.path, name), At(Place.FIXED))
            else:
                self._pairing.findings.gaps.append(Gap(join(load.path, name), _VIEWS_LOST))

    def _plan_strays(self, owner: ExtrasOwner) -> None:
        saved, _ = self._entries(owner.node, "parameters")
        in_modules = {id(one) for _, module in self.modules() for one in module.parameters()} if saved else set()
        for number, parameter in enumerate(optimizers.parameters_of(owner.value) if saved else ()):
            node, path = saved.get(f"parameters.{number}"), f"{owner.path}.parameters.{number}"
            if node is None or self._pairing.rules.skips(path):
                continue
            if id(parameter) in in_modules:
                text = "was a standalone parameter, and now belongs to a module. Undo that, or skip the optimizer"
                self._pairing.problem(path, text)
            else:
                self._pairing.pair(node, parameter, path, At(Place.FIXED))

    def _plan_attributes(self, owner: ExtrasOwner) -> None:
        saved, info = self._entries(owner.node, "attributes")
        holders = holders_of(owner.value, self._firsts.children) if saved else {}
        for below, node in saved.items():
            prefix, name = _split(below)
            holder, path = holders.get(prefix), join(owner.path, below)
            if holder is None or self._pairing.rules.skips(path):
                continue
            if info.get("classes", {}).get(prefix) in (None, class_of(holder).__qualname__):
                self._plan_attribute(owner, below, node, holder, name, info.get("first", {}).get(below))

    def _plan_attribute(self, owner: ExtrasOwner, below: str, node: Node, holder: Any, name: str, first: Any) -> None:
        pairing, path = self._pairing, join(owner.path, below)
        is_comparable = id(holder) in self._firsts and node.type != "object"  # which is state, and no setting
        now = self._firsts.of(holder).digests.get(name)
        change = self._change(node, first, now) if is_comparable else Change.TRAINED
        if Change.TRAINED not in change:
            if Change.EDITED in change:
                pairing.findings.edited.append(path)
                return
            if pairing.baseline.is_now:
                return
        elif text := pairing.baseline.shapes_differ(pairing.plan.source, path):
            if not pairing.keeps(path):
                pairing.problem(path, text)
            return
        known = len(pairing.findings.problems)
        live = MISSING if name.endswith(FLAG) else _attribute(holder, name)
        stays = pairing.pair(node, live, path, At(Place.LOOSE))
        pairing.run()
        if problems := pairing.findings.problems[known:]:  # no reason to refuse the weights
            del pairing.findings.problems[known:]
            if change:
                pairing.findings.gaps.append(Gap(path, f"cannot be restored: {problems[0][1]}"))
        elif stays is MISSING:
            owner.assigned[below] = node.number
        if Change.TRAINED in change:
            owner.changed.add(below)

    def _change(self, node: Node, first: Any, now: str | None) -> Change:
        """Tell who changed an attribute.

        `first` has the attribute's digest at the first start, and whether it is still the same object.
        """
        if first is None or (not first[1] and node.table.item != self._item):
            return Change.TRAINED
        saved = extras.digest_of_attribute(node, self._item, self._pairing.plan.source, size_of(first[0]))
        return merge(first[0] or saved, saved, now)  # format 2 only says that it did not change

    def apply(self, tensors: dict[int, str]) -> None:
        """Set attributes, flags and gradients, once every object has its state."""
        if not self._is_whole:
            return
        value = self._pairing.plan.value
        bare = [ExtrasOwner(node, value(node), path) for node, path in tensors.items()]
        bare = [one for one in bare if is_tensor(one.value) and one.value.is_leaf]
        for owner in bare:
            saved = self._entries(owner.node, "attributes")[0]
            for name, node in self._entries(owner.node, "slots")[0].items():
                if (slot := value(node.number)) is not MISSING:
                    lenses.TENSOR.put(owner.value, name, slot)  # type: ignore[misc]
            owner.assigned, owner.changed = {name: node.number for name, node in saved.items()}, set(saved)
        rebuilt = {id(one) for owner in self.owners if owner.is_rebuilt for one in _parameters_below(owner.value)}
        for owner in (*self.owners, *bare):
            if id(owner.value) in rebuilt and not owner.assigned:  # its blueprint has the flag
                owner.value.requires_grad_(bool(self._pairing.plan.source.spec(self._graph[owner.node]).grad))
            elif not owner.is_rebuilt:
                self._set_attributes(owner, holders_of(owner.value))
        given = set[int]()  # a parameter may have several owners, of which one has its gradient
        for owner in sorted((*self.owners, *bare), key=lambda one: (one.node, "gradients") not in self._saved):
            self._set_gradients(owner, given)

    def _set_attributes(self, owner: ExtrasOwner, holders: dict[str, Any]) -> None:
        pairing, (saved, info) = self._pairing, self._entries(owner.node, "attributes")
        load = pairing.plan.objects.get(owner.node)
        for prefix, holder in holders.items():
            first = self._firsts.get(id(holder))
            if first is None or (load is not None and load.changed and top_of(prefix, load.changed)):
                continue
            then, now = (
                info.get("classes", {}).get(prefix, first.cls.__qualname__),
                class_of(holder).__qualname__,
            )
            if then != now:
                reason = f"was a {then}, and is a {now}. Build the one that was saved before resume()"
                pairing.findings.gaps.append(Gap(join(owner.path, prefix), reason))
            elif not pairing.baseline.is_now:
                self._undo(holder, first, join(owner.path, prefix), {_below(below, prefix) for below in saved})
        for below, node in (*((below, None) for below in info.get("deleted", ())), *owner.assigned.items()):
            prefix, name = _split(below)
            if prefix in holders and not pairing.rules.skips(join(owner.path, below)):
                value = MISSING if node is None else pairing.plan.value(node)
                _assign(holders[prefix], name, value, is_buffer=below in info.get("buffers", ()))
        for prefix, name in map(_split, owner.changed):
            if prefix in holders:
                self._firsts.of(holders[prefix]).trained.add(name)

    def _undo(self, holder: Any, first: First, path: str, saved: set[str | None]) -> None:
        """Undo what training has changed since a checkpoint that it had not changed by then."""
        now = attributes_of(holder)
        for name in {*now, *first.fixed}:
            before, value = first.fixed.get(name, MISSING), now.get(name, MISSING)
            is_settled = name in saved or self._pairing.rules.skips(join(path, name))
            if name in first.ids or is_settled or is_output(value) or is_output(before):
                continue
            first.trained.discard(name)
            if before is not value and not (name.endswith(FLAG) and MISSING in (before, value)):
                _assign(holder, name, before)

    def _set_gradients(self, owner: ExtrasOwner, given: set[int]) -> None:
        pending, info = self._entries(owner.node, "gradients")
        unused, rules = set(info.get("unused", ())), self._pairing.rules
        kept, stepped = set(info.get("kept", ())), set(info.get("stepped", ()))
        for prefix, holder in holders_of(owner.value).items():
            for name, parameter in parameters_in(holder).items():
                below = extras.gradient_path(prefix, name)
                if id(parameter) in given or (rules.skip and rules.skips(join(owner.path, below))):
                    continue
                given.add(id(parameter))
                stand_ins.release(parameter.grad)
                if below in kept:
                    gradients.keep(parameter)
                if below in pending and pending[below].type != "keep":
                    gradients.put(parameter, self._pairing.plan.value(pending[below].number))
                    gradients.set_stepped(parameter.grad, has_been=below in stepped)
                elif not info.get("spent") or below in unused:
                    parameter.grad = None
                elif parameter.requires_grad and not is_sharded(parameter) and not is_lazy(parameter):
                    self.stand_ins.put(parameter, join(owner.path, below))


def _parameters_below(root: Any) -> Iterator[Any]:
    return (one for holder in holders_of(root).values() for one in parameters_in(holder).values())


def _split(below: str) -> tuple[str, str]:
    """Return the path of a submodule and the name in it: ("head", "bias.requires_grad") for a parameter's flag."""
    path, flag, _ = below.rpartition(f".{FLAG}") if below.endswith(f".{FLAG}") else (below, "", "")
    prefix, _, name = path.rpartition(".")
    return prefix, name + flag


def _below(path: str, prefix: str) -> str | None:
    """Return the last part of the path, if the rest is `prefix`."""
    above, name = _split(path)
    return name if above == prefix else None


def _attribute(holder: Any, name: str) -> Any:
    is_buffer = is_module(holder) and name in holder._buffers
    return holder._buffers[name] if is_buffer else vars(holder).get(name, MISSING)


def _assign(holder: Any, name: str, value: Any, *, is_buffer: bool = False) -> None:
    if name.endswith(FLAG):
        tensor = holder if name == FLAG else dict(holder._parameters.items()).get(name.removesuffix(f".{FLAG}"))
        if tensor is not None and tensor.requires_grad != value:
            tensor.requires_grad_(value)
        return
    if is_scripted(holder):
        if value is not MISSING:
            setattr(holder, name, value)
        return
    is_buffer = is_buffer or (is_module(holder) and name in holder._non_persistent_buffers_set)
    place = holder._buffers if is_buffer else vars(holder)
    if value is MISSING:
        place.pop(name, None)
        return
    place[name] = value
    if is_buffer:
        holder._non_persistent_buffers_set.add(name)
        vars(holder).pop(name, None)
