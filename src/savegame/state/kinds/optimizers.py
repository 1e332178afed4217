"""torch optimizers. They are restored into the groups and tensors that they have, since others hold those too.

A *blueprint* has the attributes from which an object that training made is built anew (`base.py`).
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Iterator
from typing import Any

from savegame.arrays import import_torch, is_tensor
from savegame.format.paths import join
from savegame.snapshot.sources import Group
from savegame.state.findings import Findings, problem
from savegame.state.kinds.base import Captured, Handler, Kind, Place, Saved, Scope, is_hollow_optimizer
from savegame.state.kinds.modules import Submodules, is_lazy
from savegame.state.objects.lineage import is_a, lineage
from savegame.state.objects.sharded import is_sharded


def kind_of(cls: type) -> Kind | None:
    if "torch.Optimizer" not in lineage(cls):
        return None
    return Kind("object", refine=lambda value: OPTIMIZER if is_optimizer(value) else None)  # type: ignore[arg-type,return-value]


def is_optimizer(value: Any) -> bool:
    """Return True for a torch optimizer with groups of its own.

    A subclass that only forwards to another optimizer has no groups of its own, and goes by its `state_dict`.
    """
    return is_a(value, "torch.Optimizer") and "param_groups" in vars(value) and not is_hollow_optimizer(type(value))


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class ParameterNames:
    """What some modules call each parameter. torch itself matches an optimizer's slots by position."""

    def __init__(self, modules: Iterable[tuple[str, Any]]) -> None:
        self._paths = []
        self._names: dict[int, list[str]] = {}
        for path, root in modules:
            self._paths.append(f"{path}.")
            for prefix, module in Submodules(root).by_name.items():
                owner = join(path, prefix) if prefix else path
                for name, found in module._parameters.items():
                    self._names.setdefault(id(found), []).append(join(owner, name))

    def describe(self, optimizer: Any) -> list[list[Any]]:
        """Return the name and shape of each parameter, by group."""
        return [
            [[self._names.get(id(p), [None])[0], None if is_lazy(p) else list(p.shape)] for p in group["params"]]
            for group in optimizer.param_groups
        ]

    def differences(self, optimizer: Any, described: list[list[Any]], path: str) -> Iterator[tuple[str, str]]:
        saved = (one for group in described for one in group)
        for slot, ((name, shape), parameter) in enumerate(zip(saved, parameters_of(optimizer), strict=True)):
            names = self._names.get(id(parameter), [])
            if name and name not in names and name.startswith(tuple(self._paths)):
                yield f"{path}.state.{slot}", f"saved for {name}, live for {names[0] if names else 'another'}"
            elif shape is not None and not is_lazy(parameter) and tuple(shape) != tuple(parameter.shape):
                owner = f" ({name})" if name else ""
                yield f"{path}.state.{slot}", f"saved {tuple(shape)}, live {tuple(parameter.shape)}{owner}"


class OptimizerHandler(Handler):
    name = "optimizer"
    place = Place.SLOTS
    strict = True

    def members(self, obj: Any) -> Iterator[tuple[str, Any]]:
        yield "param_groups", obj.param_groups
        yield from ((f"param_groups.{number}", group) for number, group in enumerate(obj.param_groups))

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(obj.state_dict(), {}, Group("", True, self.name))

    def blueprint(self, obj: Any) -> dict[str, Any] | None:
        fields = None if any(map(is_sharded, parameters_of(obj))) else super().blueprint(obj)
        if fields and hasattr(fields.get("step"), "_wrapped_by_lr_sched"):  # it only serves a scheduler's warning
            del fields["step"]
        return fields

    def built(self, obj: Any) -> None:
        obj._patch_step_function()  # without it, the hooks of a step are not run

    def live_state(self, obj: Any, saved: Saved) -> Any:
        """Return the optimizer's `state_dict` for the restore to fill.

        A sharded parameter's slots are made here, sharded like it: taking a step to make them changes training.
        """
        state, parameters = obj.state_dict(), parameters_of(obj)
        if not any(map(is_sharded, parameters)) or not isinstance(state.get("state"), dict):
            return state
        numbers = (number for group in state["param_groups"] for number in group["params"])
        owners = {number: one for number, one in zip(numbers, parameters, strict=False) if is_sharded(one)}
        slots, torch = {number: dict(slot) for number, slot in state["state"].items()}, import_torch()
        saved_slots = dict(saved.node.entries() or ()).get("state")
        for number, slot in (saved_slots and saved_slots.entries()) or ():
            for key, node in (number in owners and slot.entries()) or ():
                spec = saved.source.spec(node) if node.type == "array" else None
                if spec is not None and spec.shape == tuple(owners[number].shape) and spec.kind != "numpy":
                    if (spec.shape or spec.shards) and key not in slots.setdefault(number, {}):
                        slots[number][key] = torch.empty_like(owners[number], dtype=getattr(torch, spec.dtype))
        return {**state, "state": slots}

    def check(self, obj: Any, saved: Saved) -> Findings | None:
        node, live_class = saved.node, type(obj).__qualname__
        are_torchs = node.class_name.startswith("torch.") and type(obj).__module__.startswith("torch.")
        if are_torchs and (saved_class := node.class_name.rpartition(":")[2]) != live_class:
            return problem(saved.path, f"saved {saved_class}, live {live_class}")
        sizes = [len(group) for group in node.info["parameters"]], [len(one["params"]) for one in obj.param_groups]
        if sizes[0] != sizes[1]:
            return problem(f"{saved.path}.param_groups", f"saved with {sizes[0]} parameters, live {sizes[1]}")
        return None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        if any(map(is_tensor, state.get("state", {}))):  # torch would take it, and fail at the next save
            raise ValueError("a slot belongs to no parameter")
        saved_slots = {number: dict(slot) for number, slot in state.get("state", {}).items() if isinstance(slot, dict)}
        saved_groups = [dict(group) for group in state.get("param_groups", ())]
        befores = [_Before(one) for one in (obj, *_wrapped_by(obj))]
        if type(obj).load_state_dict is import_torch().optim.Optimizer.load_state_dict:
            state = {**state, "state": _sealed(state["state"])}
        obj.load_state_dict(state)  # a subclass may do more there, so it is called, and its copies are then undone
        loaded = [one for one in befores if one.is_replaced()] or befores[:1]  # a wrapper may only hand the state on
        loaded[0].make_exact(saved_groups, saved_slots)
        kept = collections.ChainMap(*(before.take_back() for before in loaded))
        for one in (before.optimizer for before in reversed(befores)):  # a wrapper's loader hands the copies on
            one.param_groups[:] = [kept.get(id(group), group) for group in one.param_groups]
            one.param_groups = kept.get(id(one.param_groups), one.param_groups)
            one.state = kept.get(id(one.state), one.state)
        return obj


class _Before:
    """The groups and slots that an optimizer had before torch's loader put copies in their place."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self._groups, self._slots = optimizer, optimizer.param_groups, optimizer.state
        self._group_dicts, self._slot_dicts = list(self._groups), dict(self._slots)
        self._copies: list[Any] = []  # held, so that no other object gets the `id` of one

    def is_replaced(self) -> bool:
        return self.optimizer.state is not self._slots

    def make_exact(self, saved_groups: list[dict[str, Any]], saved_slots: dict[Any, Any]) -> None:
        """Put the saved values in the place of those that torch has cast."""
        optimizer = self.optimizer
        for group, saved in zip(optimizer.param_groups, saved_groups, strict=False):
            group.update(
                {key: _exact(value, group[key]) for key, value in saved.items() if key in group.keys() - {"params"}}
            )
        numbers = [number for group in saved_groups for number in group["params"]]
        for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):
            if number in saved_slots and parameter in optimizer.state:
                exact = _exact(saved_slots[number], optimizer.state[parameter])
                optimizer.state[parameter] = _refilled(self._slot_dicts.get(parameter), exact)

    def take_back(self) -> dict[int, Any]:
        """Fill the earlier groups and slots. Returns each by the `id` of its copy."""
        slots, groups = self.optimizer.state, self.optimizer.param_groups
        self._copies = [slots, groups, *groups]
        kept = {id(slots): _refilled(self._slots, slots)}
        if len(groups) == len(self._group_dicts):
            self._groups[:] = map(_refilled, self._group_dicts, self._copies[2:])
            kept |= zip(map(id, self._copies[1:]), [self._groups, *self._groups], strict=True)
        return kept


OPTIMIZER = OptimizerHandler()


def _wrapped_by(optimizer: Any) -> list[Any]:
    held = (value if type(value) in (list, tuple) else [value] for value in vars(optimizer).values())
    return [one for values in held for one in values if is_optimizer(one)]


class _Sealed:
    """Stands in for a slot's value that torch would try to rebuild from its elements, and fail."""


def _sealed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sealed(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_sealed, value))
    return _Sealed() if isinstance(value, Iterable) and not is_tensor(value) else value


def _exact(saved: Any, loaded: Any) -> Any:
    """Return a loaded state with the saved values in place of those that loading changed.

    torch copies the groups, casts every slot to its parameter's dtype, and takes strings apart.
    """
    if is_tensor(saved) and is_tensor(loaded):
        return saved if saved.device == loaded.device else saved.to(loaded.device)
    if isinstance(loaded, _Sealed):
        return saved
    if isinstance(saved, dict) and isinstance(loaded, dict):
        exact = {key: _exact(saved[key], value) if key in saved else value for key, value in loaded.items()}
        found = copy.copy(saved)  # of the same class, and with the same factory
        found.clear()
        for key, value in exact.items():
            found[key] = value
        return found
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(saved) == len(loaded):
        return type(saved)(map(_exact, saved, loaded))
    return saved if type(saved) is type(loaded) and not isinstance(saved, int | float) else loaded


def _refilled(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or old is new:
        return new
    old.clear()
    old.update(new)
    return old
