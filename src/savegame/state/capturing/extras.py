"""*Extras*: what training has done to an object that the object's own state does not show. They are each rank's own.

Each is a node with two children, the object and a dict by paths below it. Its kind says what the dict holds:

    attributes  plain attributes, non-persistent buffers and `requires_grad`, of a module, an optimizer or a tensor
    members     the submodules, parameters and buffers that training added, replaced or resized
    gradients   those that the loop may still use
    parameters  those that only this optimizer holds
    slots       the hooks and attributes of a tensor that training made
    memory      the arrays of a native object that others are views of
    blueprint   all attributes of an object that training made, from which it is built anew

Attributes are settings as often as state, so they are compared with the start. What training changed is restored, and
the rest stays the script's.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *facet* is one side of a
live object, saved on its own (`state/kinds/base.py`).
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Container, Iterator
from typing import Any, Protocol

import numpy as np

from savegame.arrays import is_array, leaf_of
from savegame.format.paths import join, top_of
from savegame.saved.digest import digest
from savegame.saved.source import Source
from savegame.state.capturing.batches import Flaw, Literal
from savegame.state.capturing.holders import (
    FLAG,
    SCALAR_CLASSES,
    First,
    Firsts,
    attributes_of,
    changed_members,
    class_of,
    first_of,
    holders_of,
    in_slots,
    is_module,
    is_output,
    is_same_value,
    moved_members,
    parameters_in,
    slots_of_tensor,
)
from savegame.state.capturing.walked import Met, Notes, Walked
from savegame.state.kinds import modules, optimizers
from savegame.state.kinds.base import MISSING, Facet, Scope
from savegame.state.objects import gradients, stand_ins
from savegame.state.objects.sharded import is_sharded

_SHARDED_GRADIENT = Flaw("is a sharded gradient that no step has used. Save after the step")
_KEPT_SHARDED_GRADIENT = Flaw("is a sharded gradient that the loop keeps across steps. Discard it with zero_grad()")


class Known(Protocol):
    """The objects of the start."""

    def has(self, value: Any) -> bool: ...

    def is_member(self, value: Any) -> bool: ...

    def is_remade(self, value: Any) -> bool: ...


class Reached(Protocol):
    """The census of the start."""

    @property
    def words(self) -> Container[str]: ...

    def has(self, value: Any) -> bool: ...

    def is_claimed(self, value: Any) -> bool: ...


class ExtrasRecorder:
    """Finds the extras of the objects that a walk meets. With `starts`, it fills in `firsts` instead.

    `entries` gives the extras of the `census`, once it is told what the walk has met.
    """

    def __init__(
        self,
        firsts: Firsts,
        origins: Known,
        item: str,
        *,
        starts: bool,
        census: Reached | None = None,
        entries: Callable[[Container[int]], list[Literal]] | None = None,
    ) -> None:
        self._census, self._entries = census, entries
        self.item = item  # that the extras are saved in
        self.all_gradients = False  # also those that the loop has been seen to discard
        self._firsts, self._is_known, self.is_member, self._starts = firsts, origins.has, origins.is_member, starts
        self._is_remade = origins.is_remade
        self._undigested: list[tuple[Literal, list[tuple[First, str]]]] = []

    def is_made(self, value: Any) -> bool:
        return not self._starts and (not self._is_known(value) or self._is_remade(value))

    def is_new_code(self, code: Any) -> bool:
        return self._census is not None and not self._census.has(code)

    def is_frameworks(self, value: Any) -> bool:
        return self._census is not None and self._census.is_claimed(value)

    def extras(self, notes: Notes) -> Iterator[list[Literal]]:
        """Yield, for as long as it is asked, the extras of what the walk has met since it was last asked."""
        self._undigested, covered = [], set[int]()  # the `id` of each tensor whose gradient is looked after
        objects = tensors = 0
        stepping, lenders = list[Any](), list[Met]()
        entries = self._entries
        while True:
            new, objects = notes.objects[objects:], len(notes.objects)
            found = [extra for met in new for extra in self._of_object(met, covered)]
            stepping += (met.value for met in new if met.handler is optimizers.OPTIMIZER)
            lenders += (met for met in new if met.handler.lends_memory and not met.scope.lasting)
            if not found:  # every module has been seen
                bare, tensors = notes.tensors[tensors:], len(notes.tensors)
                found += self._of_made_tensors(bare)
                bare = [one for one in bare if gradients.may_be_trained(one) or id(one) in self._firsts]
                found += (extra for one in bare if id(one) not in covered for extra in self._of_tensor(one, covered))
            if not found and entries is not None:
                found, entries = entries(notes.seen), None
            if not found:
                found += filter(None, (_strays(optimizer, covered, notes) for optimizer in stepping))
                stepping.clear()
            if not found and lenders and not self._starts:
                found, lenders = list(_viewed_memory(lenders, notes)), []
            yield found

    def _of_object(self, met: Met, covered: set[int]) -> Iterator[Literal]:
        value, handler = met.value, met.handler
        is_torchs = handler is modules.MODULE or handler is optimizers.OPTIMIZER
        if handler.builds or isinstance(handler, Facet) or (met.scope.lasting and not is_torchs):
            return
        is_made = self.is_made(value) and (self._is_remade(value) or not self.is_member(value))
        if is_torchs and not (self._starts or self.is_member(value) or id(value) in self._firsts):
            is_made = self._census is not None or is_made  # only the census had it, and that cannot tell what changed
        if handler is optimizers.OPTIMIZER and not is_made:
            is_made = bool(changed_members(value, self._firsts.of(value)))
        blueprint = handler.blueprint(value) if is_made else None
        if blueprint is not None:
            scope = Scope(in_env=met.scope.in_env, notes_files=True, in_blueprint=True, opaque=bool(handler.turn))
            yield _extra("blueprint", value, blueprint, {"optional": not is_torchs}, scope)
        if is_torchs and not (met.is_part_of_module and self._is_known(value)):
            holders = holders_of(value)
            if blueprint is None:
                yield from self._changes(value, holders)
            yield from _gradients(value, holders, covered, self.all_gradients)

    def _of_made_tensors(self, tensors: list[Any]) -> Iterator[Literal]:
        """Yield the slots of those that the census, which watches the others, does not have."""
        if (census := self._census) is None:
            return
        for tensor in (one for one in tensors if not census.has(one) and self.is_made(one)):
            if slots := slots_of_tensor(tensor, census.words):
                yield _extra("slots", tensor, slots, None, Scope(notes_files=True, in_census=True))

    def _of_tensor(self, tensor: Any, covered: set[int]) -> Iterator[Literal]:
        if tensor.is_leaf:
            yield from _gradients(tensor, {"": tensor}, covered, self.all_gradients)
            first = self._firsts.get(id(tensor))
            if self._starts:
                self._firsts[id(tensor)] = first_of(tensor)
            elif first is None or first.trained or first.fixed[FLAG] != tensor.requires_grad:
                yield _extra("attributes", tensor, {FLAG: tensor.requires_grad}, None)

    def _changes(self, root: Any, holders: dict[str, Any]) -> Iterator[Literal]:
        if self._starts:
            yield from self._note_start(root, holders)
            return
        attributes, members = dict[str, Any](), dict[str, Any]()
        info: dict[str, Any] = {"first": {}, "buffers": [], "deleted": [], "classes": {}}
        layout: dict[str, Any] = {"slots": {}, "orders": {}}
        for prefix, holder in holders.items():
            if members and top_of(prefix, members):
                continue
            first = self._firsts.get(id(holder))
            _compare_attributes(holder, first, prefix, attributes, info)
            if first is not None and is_module(holder):
                _compare_members(holder, first, prefix, members, layout)
                if moved := moved_members(first):
                    info.setdefault("moved", []).extend(join(prefix, name) for name in moved)
        if layout["orders"]:
            yield _extra("members", root, members, layout, Scope(notes_files=True, in_blueprint=True))
        if attributes or any(info.values()):
            yield _extra("attributes", root, attributes, info)

    def _note_start(self, root: Any, holders: dict[str, Any]) -> Iterator[Literal]:
        """Have the walk meet each attribute that needs a digest, or that may hold code."""
        attributes, places = {}, []
        for prefix, holder in holders.items():
            first = self._firsts[id(holder)] = self._firsts.get(id(holder)) or first_of(holder)
            for name, value in attributes_of(holder).items():
                is_plain = type(value) in SCALAR_CLASSES or (
                    type(value) is tuple and SCALAR_CLASSES.issuperset(map(type, value))
                )
                if not is_plain:
                    attributes[join(prefix, name)] = value
                    places.append((first, name))
        if attributes:
            self._undigested.append((_extra("attributes", root, attributes, None), places))
            yield self._undigested[-1][0]

    def take_digests(self, walked: Walked, source: Source) -> None:
        """Complete `firsts`, once the capture of the start is finished."""
        for extra, places in self._undigested:
            entries = walked.graph[walked.graph.children(int(walked.nodes_of([id(extra)])[0]))[1]]
            for (first, name), node in zip(places, entries.values(), strict=True):
                if name in first.ids:
                    first.digests[name] = digest_of_attribute(walked.graph[node], self.item, source)
        self._undigested = []


def digest_of_attribute(node: Any, item: str, source: Source, most: int | None = None) -> str:
    """Return the digest by which a change of an attribute is noticed.

    An object that an item holds is restored with that item, so only being rebound changes the attribute.
    """
    return "0:elsewhere" if node.table.item != item and node.type != "array" else digest(node, source, most=most)


def _extra(kind: str, owner: Any, entries: dict[str, Any], info: Any, scope: Scope | None = None) -> Literal:
    return Literal("extras", {"kind": kind}, [owner, entries], info, scope)


def _compare_attributes(holder: Any, first: First | None, prefix: str, found: dict[str, Any], info: Any) -> None:
    """Add the attributes that changed or may have. `info["first"]` has a digest for each that only may have."""
    now = attributes_of(holder)
    for name, value in now.items():
        if first is not None and name not in first.trained:
            before = first.fixed.get(name, MISSING)
            if before is value or (before is not MISSING and is_same_value(before, value)):
                continue
            if name in first.digests:
                info["first"][join(prefix, name)] = [first.digests[name], first.ids[name] == id(value)]
        found[join(prefix, name)] = value
        if is_module(holder) and name in holder._non_persistent_buffers_set:
            info["buffers"].append(join(prefix, name))
    if first is None:
        return
    if class_of(holder) is not first.cls:
        info["classes"][prefix] = class_of(holder).__qualname__
    if gone := (first.fixed.keys() | first.ids.keys()) - now.keys():
        wanted = (name for name in gone if not name.endswith(f".{FLAG}") and not is_output(first.fixed.get(name)))
        info["deleted"] += sorted(join(prefix, name) for name in wanted)


def _compare_members(module: Any, first: First, prefix: str, found: dict[str, Any], layout: Any) -> None:
    changed = changed_members(module, first)
    order = [*module._modules.keys(), *module._parameters.keys()]
    if not changed and order == [name for name, one in first.members.items() if one[0] != "_buffers"]:
        return
    now = {name: (slot, value) for slot, name, value in in_slots(module)}
    layout["orders"][prefix] = list(now)
    for name in changed:
        layout["slots"][join(prefix, name)] = now[name][0] if name in now else None
        if name in now:
            found[join(prefix, name)] = now[name][1]


def _gradients(root: Any, holders: dict[str, Any], covered: set[int], takes_all: bool) -> Iterator[Literal]:
    """Yield the gradients that are stored, with the info that docs/format.md explains."""
    stored, unused, kept, stepped, spent = dict[str, Any](), [], [], [], False
    for prefix, holder in holders.items():
        for name, parameter in parameters_in(holder).items():
            covered.add(id(parameter))
            gradient = parameter.grad
            kept += [gradient_path(prefix, name)] if gradients.is_kept(parameter) else []
            is_left_out = gradient is not None and _is_left_out(parameter, takes_all)
            if gradient is None or (is_left_out and gradient.is_sparse):
                unused += [(prefix, name)] if parameter.requires_grad else []
            elif is_left_out:
                spent = True
            elif is_sharded(gradient):
                flaw = _KEPT_SHARDED_GRADIENT if gradients.is_spent(gradient) else _SHARDED_GRADIENT
                stored[gradient_path(prefix, name)] = Literal("keep", info={"flaw": flaw})
            else:
                stored[gradient_path(prefix, name)] = gradient.detach()
                stepped += [gradient_path(prefix, name)] if gradients.was_stepped(gradient) else []
    if stored or spent or kept:
        info = {"spent": spent, "unused": [gradient_path(*place) for place in unused] if spent else []}
        info |= {name: paths for name, paths in (("kept", kept), ("stepped", stepped)) if paths}
        yield _extra("gradients", root, stored, info, Scope(private=True, opaque=True))


def _is_left_out(parameter: Any, takes_all: bool) -> bool:
    if stand_ins.is_stand_in(parameter.grad):  # stored, its zeros would pass for the gradient
        return True
    if is_sharded(parameter.grad):
        return gradients.is_spent(parameter.grad) and not gradients.is_kept(parameter)
    return not takes_all and gradients.is_doomed(parameter)


def gradient_path(prefix: str, name: str) -> str:
    return join(join(prefix, name), "grad")


def _viewed_memory(lenders: list[Met], notes: Notes) -> Iterator[Literal]:
    """Yield the arrays of these native objects that an array of the walk lies in, so that it is saved as their view."""
    walked = (array for arrays in notes.arrays for array in filter(_borrows, arrays))
    if not (addresses := sorted(leaf_of(array).layout()[0] for array in walked if not array.dtype.hasobject)):
        return

    def is_viewed(array: Any) -> bool:
        low, high = leaf_of(array).extent()
        return bisect_left(addresses, low) < bisect_left(addresses, high)

    for met in lenders:
        if viewed := {name: array for name, array in met.handler.memory(met.value).items() if is_viewed(array)}:
            yield _extra("memory", met.value, viewed, None, Scope(opaque=True))


def _borrows(array: Any) -> bool:
    """Return True if a NumPy array's memory is not NumPy's own."""
    return (base := array.base) is not None and (type(base) is not np.ndarray or base.base is not None)


def _strays(optimizer: Any, covered: set[int], notes: Notes) -> Literal | None:
    """Return an extra for the optimizer's trainable parameters that nothing else saves, if there are any.

    A frozen parameter is never stepped. Modules that rebind a counter leave such parameters behind.
    """
    stepped = enumerate(optimizers.parameters_of(optimizer))
    found = {
        f"parameters.{number}": one for number, one in stepped if id(one) not in covered and id(one) not in notes.seen
    }
    found = {name: one for name, one in found.items() if is_array(one) and one.requires_grad}
    return _extra("parameters", optimizer, found, None) if found else None
