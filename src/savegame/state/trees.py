"""Plans a tree node by node: references, arrays, code and immutable values here, and the rest by its kind."""

from __future__ import annotations

import enum
import types
from functools import cached_property
from typing import Any, cast

from savegame.arrays import is_array, is_tensor, jax_arrays, leaf_of
from savegame.format import nodes
from savegame.format.manifest import Gap
from savegame.format.nodes import Node
from savegame.state import (
    containers,
    handlers,
    items,
    jax_values,
    objects,
    outputs,
    parts,
    records,
    sharded,
    unpacking,
    values,
)
from savegame.state.context import Action, At, Promise, difference, live_name
from savegame.state.handlers.base import MISSING, PRIVATE, Place
from savegame.state.placement import Want
from savegame.state.planner import NEW, Planner, needs_grad


class TreePlanner(Planner):
    _repeats = False  # an object that is planned already is being planned into a second live one

    def plan(self, node: Node, live: Any, path: str, at: At) -> Action:
        context = self.context
        if (context.skip and context.skips(path)) or (path in context.held.kept and live is not MISSING):
            return self._kept(node, live)
        if isinstance(live, items.Wrapper):
            return self._wrapped(node, live, path, at)
        tag = nodes.tag_of(node)
        if tag == "keep":
            return self._code(node, live, path, at)
        if tag == "array":
            return self._array(node, live, path, at)
        if tag == "ref":
            return self._reference(node, live, path, at)
        if type(node) is dict and node.get("id") in self.made and not self._repeats:
            return self.made[node["id"]].peek
        if tag == "object":
            return objects.plan(self, node, live, path, at)
        if tag == "part":
            return self._part(node)
        if live is not MISSING and self._must_stay(live, node, at):
            return context.problem(path, difference(live, node))
        if tag in containers.TAGS:
            return containers.plan(self, node, live, path, at)
        if at.place is Place.FIXED:
            return context.problem(path, difference(live, node))
        return self._immutable(node, live, path)

    def _must_stay(self, live: Any, node: Node, at: At) -> bool:
        """Whether plain data must not take the place of this live value."""
        if not at.own or self.context.twins.is_accounted_for(live):
            return False
        if nodes.tag_of(node) == "record" and node["class"] == records.class_name(type(live)):
            return False  # it was saved by its attributes
        return needs_grad(live) or handlers.is_live_object(live, in_env=at.in_env)

    def _immutable(self, node: Node, live: Any, path: str) -> Action:
        if type(node) is not dict:
            return lambda: node
        if node["t"] == "columns":
            return unpacking.plan(self, node, unpacking.NOTHING, NEW)
        inner = self.plan(node["v"], MISSING, path, NEW) if type(node["v"]) in (dict, list) else lambda: node["v"]
        if node["t"] == "enum":
            return self._enum(node, inner(), live, path)
        self.spend_on(node)
        return lambda: values.decode(node, inner())

    def _enum(self, node: Node, value: Any, live: Any, path: str) -> Action:
        cls: Any = self.class_of(node, "enum", live, NEW)
        member = None if cls is None else cls.__members__.get(node["name"])
        if member is None and cls is not None and issubclass(cls, enum.Flag) and type(value) is int:
            member = cls(value)
        if member is None and not self.context.loads:
            return self.no_class(node, path)
        if member is None:
            member = records.Record(node["class"], {"name": node["name"], "value": value}, "enum")
        return lambda: member

    def _kept(self, node: Node, live: Any) -> Action:
        """What else refers to a skipped object refers to the live one."""
        if type(node) is dict and "id" in node and node["t"] != "array" and live is not MISSING:
            self.made.setdefault(node["id"], Promise(None, items.unwrap(live)))
        return lambda: live

    def _wrapped(self, node: Node, wrapper: items.Wrapper, path: str, at: At) -> Action:
        if isinstance(wrapper, items.Ring):
            self.rings.append((path, wrapper))
        inner = self.plan(node, wrapper.item, path, at)
        if at.place in PRIVATE:
            return inner

        def rewrap() -> items.Wrapper:
            wrapper.item = inner()
            return wrapper

        return rewrap

    def _reference(self, node: Node, live: Any, path: str, at: At) -> Action:
        owner, number = self.of(node.get("item", self.name)), node["to"]
        if at.place is Place.FIXED:
            self.context.last_checks.append(lambda: cast(TreePlanner, owner)._check_fixed(number, live, path, at))
        self.context.unplanned.append((owner, number, live, path, at))
        if at.place in PRIVATE:
            self.lent.append(lambda: owner.object(number))
        return lambda: live if at.place is Place.FIXED else owner.object(number)

    def _check_fixed(self, number: int, live: Any, path: str, at: At) -> None:
        """Two items were one object, and the script now makes two. Each gets its values."""
        node, row = self.index.locate(number)
        if row is not None:
            if not self.context.twins.is_accounted_for(live):
                self.context.problem(path, "saved as a row of another item, which it no longer is")
        elif is_array(live) or self.made[number].value is not live:
            self._repeats = True
            self.context.first_actions.append(self.plan(node, live, path, at))
            self._repeats = False

    def plan_referred(self, number: int, live: Any, path: str, at: At) -> None:
        """Plan an object that is referred to, unless it is planned: it lies far down, or in what is not restored."""
        if number in self.made:
            return
        node, row = self.index.locate(number)
        if node["id"] in self.made:
            return
        if node["t"] == "array":
            action = self.define(node, self._array(node, live, path, at))
        elif row is None:
            action = self.plan(node, live, self.far_paths.get(number, path), at)
            self.made.setdefault(number, Promise(action))  # one that was refused or skipped defines nothing
        else:
            action = unpacking.plan(self, node, unpacking.NOTHING, NEW)
        self.context.first_actions.append(action)

    @cached_property
    def far_paths(self) -> dict[int, str]:
        return {node["id"]: f"{self.name}.$far.{index}" for index, node in enumerate(self.item.far)}

    def _code(self, node: Node, live: Any, path: str, at: At) -> Action:
        """A function, class or output stays as the script has it, unless training put another in its place."""
        context = self.context
        if context.loads:
            return lambda: None
        name = node.get("code", node.get("output"))
        if "v" in node:
            return self._method(node, live, path, at)
        if live is not MISSING and self._is_kept(node, live, path):
            return lambda: live
        known = context.start.origins.code
        found = known.began_at(path) if "code" in node and not node.get("new") else None
        if found is not None or (found := known.by_name.get(name)) is not None:
            return lambda: found
        if live is MISSING and not at.own and at.in_env:
            return context.problem(
                path, "saved code or an output, which cannot be built; reset the env before resume()"
            )
        if "code" in node or (name is not None and not at.own):
            context.findings.gaps.append(Gap(path, f"was {name}, which the script has not made"))
        return lambda: live

    def _is_kept(self, node: Node, live: Any, path: str) -> bool:
        """Whether the live code is the saved one, or the script's own where training has never changed that."""
        start = self.context.start
        if node.get("new"):
            return bool(outputs.name_of(live) == node["code"])
        return "code" not in node or start.is_now or not start.origins.code.is_replaced(path, live)

    def _method(self, node: Node, live: Any, path: str, at: At) -> Action:
        owner = self._reference(node["v"], getattr(live, "__self__", MISSING), f"{path}.__self__", at.below(at.own))

        def bound() -> Any:
            target, is_kept = owner(), live is not MISSING and self._is_kept(node, live, path)
            if is_kept and type(live) is types.MethodType:
                return live if live.__self__ is target else types.MethodType(live.__func__, target)
            if is_kept:
                is_other = type(live) is types.BuiltinMethodType and type(live.__self__) is type(target)
                return getattr(target, live.__name__) if is_other else live
            native = getattr(type(target), node["code"].rpartition(".")[2], None)
            if type(native) is types.MethodDescriptorType:
                return native.__get__(target)
            members = (one for base in type(target).__mro__ for one in records.members_of(base).values())
            for function in members:
                if type(function) is types.FunctionType and outputs.name_of(function) == node["code"]:
                    return types.MethodType(function, target)
            self.context.findings.gaps.append(Gap(path, f"was {node['code']}, which the script has not made"))
            return live

        return bound

    def _array(self, node: Node, live: Any, path: str, at: At) -> Action:
        context, index = self.context, node["i"]
        if sharded.is_sharded(live):
            copy, late = at.place is Place.COPY, context.may_be_new(path)
            found = context.shards.plan(self.name, self.item, index, live, path, copy=copy, late=late)
            return context.problem(path, found) if isinstance(found, str) else found
        spec = self.item.arrays[index]
        want = context.placement.want(self.name, self.item.arrays, index)
        if "id" in node:
            self.made.setdefault(node["id"], Promise(lambda: want.value))
        if context.loads:
            return lambda: want.value
        if spec.kind == jax_arrays.KIND:
            return self._immutable_array(node, want, live, path, at)
        if is_tensor(live) and is_array(live):
            want.device = leaf_of(live).device
        if problem := self.offer(want, node.get("id"), live, path, at):
            return context.problem(path, problem)
        if at.place not in PRIVATE and (
            spec.grad or getattr(live, "requires_grad", False) is True or spec.kind == "parameter"
        ):
            context.tensors.append((path, lambda: want.value))
        # A further live array that had to be filled stays where it is.
        is_fixed = bool(want.offers) and want.offers[-1].leaf.value is live and want.offers[-1].fixed
        return lambda: live if is_fixed else want.value

    def _immutable_array(self, node: Node, want: Want, live: Any, path: str, at: At) -> Action:
        context = self.context
        if at.place is Place.FIXED or (live is not MISSING and self._must_stay(live, node, at)):
            return context.problem(path, f"saved a JAX array, live {live_name(live)}")
        if problem := jax_values.problem_with(want.spec):
            return context.problem(path, problem)
        if want.arrival is None or want.arrival.live is None:
            want.arrival = context.placement.arrivals.expect(want.spec, live)
        return lambda: want.value

    def _part(self, node: Node) -> Action:
        item, indexes = parts.cut(node, self.item)
        if not self.context.keeps_parts:
            return self.nested(item).plan(item.tree, MISSING, "", NEW)
        wants = [self.context.placement.want(self.name, self.item.arrays, index) for index in indexes]
        item.files = []
        return lambda: parts.Part(item, [want.value for want in wants])
