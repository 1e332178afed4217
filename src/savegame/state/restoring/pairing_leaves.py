"""Plans the nodes that hold no other saved values: arrays, mapped files, code, and pointers to objects.

The *census* is all that a run can reach beyond the states of its items (`state/census/`). A *twin* is what a restarted
script builds in place of an object of the start (`state/start/origins.py`). A *want* is a saved array that the restore
needs (`wants.py`). An *offer* is a live array that a saved one could be read into (`wants.py`).
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from savegame.arrays import is_array, is_immutable, is_tensor, jax_arrays, leaf_of
from savegame.format.graph import Address, Node
from savegame.format.manifest import Gap
from savegame.format.paths import matches
from savegame.saved.source import PART, Source
from savegame.state import kinds
from savegame.state.kinds import outputs
from savegame.state.kinds.base import MISSING, PRIVATE, Place
from savegame.state.kinds.modules import is_lazy
from savegame.state.objects import lookup, mapped, records, sharded
from savegame.state.objects.lineage import bases, imported, short_name
from savegame.state.restoring.likeness import live_name, needs_grad
from savegame.state.restoring.pairing import Pairing
from savegame.state.restoring.plan import At
from savegame.state.restoring.wants import Offer, Want, fits
from savegame.state.start import jax_values

_LENT = 1 << 20  # the rank of an offer of an array that only a loader is handed

_FUNCTIONS = ("builtins.function", ".cython_function_or_method")
_NOT_MADE = "was %s, which the script has not made, so it is not put back. Make or define it before the loop"


class Leaves:
    """`read_part` gives the value of a part that is loaded, and not restored."""

    def __init__(self, pairing: Pairing, read_part: Callable[[Source, Node], Any]) -> None:
        self._pairing, self._plan, self._read_part = pairing, pairing.plan, read_part
        self._code = pairing.baseline.code
        self.unmade: dict[int, Gap] = {}  # by the node of code or an output that the script has not made
        self.lost: set[int] = set()  # the nodes of code and gaps for which the script has no value
        self._factories: dict[str, Any] = {}
        self.tensors: dict[int, str] = {}  # the path of each bare tensor that may have a gradient, by node
        self.mapped: list[tuple[str, Node]] = []
        pairing.visitors.update(array=self._array, keep=self._keep, pointer=self._pointer)
        pairing.visitors.update(mapped=self._mapped, part=self._part)

    def finish(self) -> None:
        """Want every needed array that no live one was paired with."""
        plan, pairing = self._plan, self._pairing
        pairing.findings.gaps += self.unmade.values()
        for table in (table for table in plan.graph.tables if table.type == "array"):
            needed = plan.needed[table.span].copy()
            needed[
                [node - table.start for node in (*plan.arrays, *plan.values) if table.start <= node < table.span.stop]
            ] = False
            rows = np.flatnonzero(needed)
            indexes, firsts = np.unique(table.data[rows], return_index=True)
            for index, row in zip(indexes.tolist(), rows[firsts].tolist(), strict=True):
                want = plan.placement.want(Address(table.item, index))
                if want.spec.kind == jax_arrays.KIND and not plan.loads and want.arrival is None:
                    self._immutable(want, MISSING, want.spec.name)
                elif want.spec.grad or want.spec.kind == "parameter":
                    self.tensors.setdefault(table.start + row, want.spec.name)

    def _array(self, node: Node, live: Any, path: str, at: At) -> Any:
        plan, pairing = self._plan, self._pairing
        address = plan.source.address(node)
        if sharded.is_sharded(live) and not is_immutable(live):
            copy, late = at.place is Place.COPY, pairing.rules.may_be_new(path)
            item = plan.source.items[address.item]
            found = plan.shards.plan(address.item, item, address.index, live, path, copy=copy, late=late)
            if isinstance(found, str):
                return pairing.problem(path, found)
            plan.arrays[node.number] = found
            return MISSING
        want = plan.placement.want(address)
        if want.spec.kind == jax_arrays.KIND:
            if at.place is Place.FIXED or (live is not MISSING and pairing.must_stay(live, node, at)):
                return pairing.problem(path, f"saved a JAX array, live {live_name(live)}")
            return self._immutable(want, live, path)
        if is_tensor(live) and _is_storable(live):
            want.device = (want.column or want).device = leaf_of(live).device
        if text := self._offer(want, node, live, path, at):
            return pairing.problem(path, text)
        if at.place not in PRIVATE and is_tensor(live) and (live.requires_grad or (at.rebuilds and want.spec.grad)):
            self.tensors.setdefault(node.number, path)
        # A further live array that had to be filled stays where it is.
        is_fixed = bool(want.offers) and want.offers[-1].leaf.value is live and want.offers[-1].fixed
        return live if is_fixed else MISSING

    def _immutable(self, want: Want, live: Any, path: str) -> Any:
        if text := jax_values.problem_with(want.spec):
            return self._pairing.problem(path, text)
        if want.arrival is None or want.arrival.live is None:
            want.arrival = self._plan.placement.arrivals.expect(want.spec, live)
        return MISSING

    def _offer(self, want: Want, node: Node, live: Any, path: str, at: At) -> str | None:
        """Offer the array its twins. Returns why the live one would not do, if it has to."""
        twins, spec, late = self._pairing.twins, want.spec, self._pairing.rules.may_be_new(path)
        named = twins.reserved.get(node.number, MISSING)
        must_stay = at.place in (Place.FIXED, Place.WEIGHTS)
        if not must_stay and at.place not in PRIVATE:
            is_spoken_for = twins.is_spoken_for(live, in_env=at.in_env, rebuilds=at.rebuilds)
            live = MISSING if not at.own or is_spoken_for or twins.is_stray_view(live) else live
        must_stay = must_stay or (needs_grad(live) and named is MISSING and not at.rebuilds)
        if _is_storable(named) and fits(named, spec, want.shape):
            want.offers.append(Offer(leaf_of(named), path, needs_grad(named), -1, late))
        if _is_storable(live) and fits(live, spec, want.shape):
            if must_stay or at.place is not Place.COPY:
                is_fixed = must_stay and id(live) not in self._plan.movable
                want.offers.append(Offer(leaf_of(live), path, is_fixed, path.count("."), late))
            elif spec.parts is not None and want.column is None and at.lends and at.load is not None:
                want.offers.append(Offer(leaf_of(live), path, False, _LENT, late))
                at.load.borrowed.append(want)
            return None
        if (live is MISSING and at.place is not Place.FIXED) or is_lazy(live) or at.rebuilds:
            return None
        is_strict = must_stay and not (at.place is Place.WEIGHTS and not is_array(live))
        in_ring = at.place is Place.LOOSE and is_array(live) and self._is_in_ring(path)
        is_object = at.place is not Place.WEIGHTS and not twins.is_accounted_for(live) and kinds.is_live_object(live)
        return _difference(live, want) if is_strict or in_ring or is_object else None

    def _is_in_ring(self, path: str) -> bool:
        return any(
            path.startswith(f"{root}.")
            and (ring.arrays is None or any(matches(path[len(root) + 1 :], pattern) for pattern in ring.arrays))
            for root, ring in self._pairing.rings
        )

    def _mapped(self, node: Node, live: Any, path: str, at: At) -> Any:
        if node.number not in self._plan.values:
            found = self._plan.values[node.number] = mapped.find(node.info, live)
            if found is None:
                self._pairing.problem(
                    path, f"saved a map of the file {node.info['file']}, which is gone or has another size"
                )
            self.mapped.append((path, node))
        return MISSING

    def _part(self, node: Node, live: Any, path: str, at: At) -> Any:
        if node.number not in self._plan.values:
            inner = self._plan.source.inside(node)
            self._plan.values[node.number] = self._read_part(inner, inner.graph.root(PART))
        return MISSING

    def _keep(self, node: Node, live: Any, path: str, at: At) -> Any:
        """Leave code, an output or a gap as the script has it, unless training put other code in its place."""
        if live is not MISSING or node.number not in self._plan.values:
            self.unmade.pop(node.number, None)
            self._plan.values[node.number] = None if self._plan.loads else self._kept(node, live, path, at)
            (self.lost.add if self._plan.values[node.number] is MISSING else self.lost.discard)(node.number)
        return MISSING

    def _kept(self, node: Node, live: Any, path: str, at: At) -> Any:
        info = node.info
        name = info.get("code", info.get("output"))
        if "label" in info:
            if (found := self._labelled(info)) is not None:
                return found
            info = {**info, "new": "code" in info}
        if live is not MISSING and self._is_kept(info, live, path) and (at.own or not lookup.has_fresh_output(name)):
            return live
        found = self._code.began_at(path) if "code" in info and not info.get("new") else None
        if name is not None and (found is not None or (found := self._find(name, path, info)) is not None):
            return found
        if live is MISSING and not at.own and at.in_env and not at.rebuilds:
            return self._pairing.problem(
                path, "saved code or an output, which cannot be built; reset the env before resume()"
            )
        if "code" in info or (name is not None and not at.own):
            self.unmade[node.number] = Gap(path, _NOT_MADE % name)
        return live

    def _labelled(self, info: dict[str, Any]) -> Any:
        """Return the object that has this label in the census, unless an edit has given that to another."""
        census = self._pairing.baseline.census
        found = census and census.object_at(str(info["label"]))
        return found if found is not None and outputs.name_of(found) == info.get("code", info.get("output")) else None

    def _find(self, name: str, path: str, info: dict[str, Any]) -> Any:
        if "code" not in info:
            return lookup.fresh_output(name) or self._only_output(name)
        found = self._code.by_name.get(name)
        if found is None and name not in self._code.by_name and "instance" not in info:
            found = lookup.code_named(name, self._holders, self._code.words)
        return self._inner_factory(name) if found is None and path.endswith(".default_factory") else found

    def _only_output(self, name: str) -> Any:
        """Return the output of the start that has this name, unless several do. Its class has that name too."""
        if (found := self._code.by_name.get(name)) is None and name in self._code.by_name:
            homes = (one for home, one in self._code.by_name.items() if home.startswith(f"{name} at "))
            alike = {id(one): one for one in homes if not outputs.is_code(one)}
            return alike.popitem()[1] if len(alike) == 1 else None
        return found

    @cached_property
    def _holders(self) -> list[type]:
        """The classes of the saved objects, as far as they are loaded, and those of the census's objects."""
        named = (imported(table.head.get("class", "")) for table in self._plan.graph.tables)
        census = self._pairing.baseline.census
        live = {id(type(one)): type(one) for one in census.keeper.outside_objects()} if census else {}
        return [*(cls for cls in named if issubclass(type(cls), type)), *live.values()]

    def _inner_factory(self, name: str) -> Any:
        """Learn the factory of the defaultdicts inside one from a value that its own factory makes."""
        if name not in self._factories:
            self._factories[name], outer = None, self._code.factories()
            for factory in outer:
                inside = f"{outputs.name_of(factory)}.<locals>."
                if name.removeprefix("another ").startswith(inside) and len(outer) < 64:
                    outer += filter(None, [getattr(factory(), "default_factory", None)])
                if outputs.name_of(factory) == name:
                    self._factories[name] = factory
        return self._factories[name]

    def _is_kept(self, info: dict[str, Any], live: Any, path: str) -> bool:
        """Return True if the live code is the saved one, or the script's own where training has never changed that."""
        if info.get("new"):
            return bool(outputs.name_of(live) == info["code"])
        return "code" not in info or self._pairing.baseline.is_now or not self._code.is_replaced(path, live)

    def _pointer(self, node: Node, live: Any, path: str, at: At) -> Any:
        plan, kind = self._plan, node.head["kind"]
        if plan.loads:
            plan.values[node.number] = None
        elif live is not MISSING or node.number not in plan.later:
            self._pairing.need(plan.graph.children(node.number))
            plan.later[node.number] = self._method(node, live, path) if kind == "method" else _weak(kind, live)
        return MISSING

    def _method(self, node: Node, live: Any, path: str) -> Callable[[Any], Any]:
        name, is_kept = node.info["code"], live is not MISSING and self._is_kept(node.info, live, path)
        findings, elsewhere = self._pairing.findings, None if is_kept else self._find(name, path, node.info)
        unmade = self.unmade

        def bound(target: Any) -> Any:
            if is_kept and type(live) is types.MethodType:
                return live if live.__self__ is target else types.MethodType(live.__func__, target)
            if is_kept:
                is_other = type(live) is types.BuiltinMethodType and type(live.__self__) is type(target)
                return getattr(target, live.__name__) if is_other else live
            native = getattr(type(target), name.rpartition(".")[2], None)
            if type(native) is types.MethodDescriptorType:
                return native.__get__(target)
            for function in (one for base in bases(type(target)) for one in records.members_of(base).values()):
                if short_name(type(function)).endswith(_FUNCTIONS) and outputs.name_of(function) == name:
                    return types.MethodType(function, target)
            if type(elsewhere) is types.FunctionType:  # training has bound it to this one object
                return types.MethodType(elsewhere, target)
            findings.gaps.append(unmade.setdefault(node.number, Gap(path, _NOT_MADE % name)))
            return live

        return bound


def _weak(kind: str, live: Any) -> Callable[[Any], Any]:
    def pointing(target: Any) -> Any:
        if kind == "proxy":
            return weakref.proxy(target)
        if type(live) is weakref.ref and live() is target:  # it may have a callback
            return live
        return weakref.ref(set() if target is None else target)  # that set is gone at once

    return pointing


def _is_storable(live: Any) -> bool:
    return is_array(live) and not getattr(live, "is_meta", False)


def _difference(live: Any, want: Want) -> str:
    spec, shape = want.spec, want.shape
    if not _is_storable(live):
        return f"saved an array {shape}, live {'a meta tensor' if is_array(live) else live_name(live)}"
    if is_immutable(live):
        return f"saved {spec.kind}, live jax"
    leaf = leaf_of(live)
    if leaf.shape != shape:
        return f"saved {shape}, live {leaf.shape}"
    if leaf.dtype != spec.dtype:
        return f"saved {spec.dtype}, live {leaf.dtype}"
    return f"saved {spec.kind}, live {leaf.kind}"
