"""Modules, optimizers and tensors as *holders* of attributes and members, and what each held at the loop's start.

The *census* is all that a run can reach beyond the states of its items (`state/census/`).
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from savegame.arrays import import_torch, is_tensor
from savegame.state.kinds import modules, outputs
from savegame.state.kinds.modules import Submodules, is_lazy, wrapped_child
from savegame.state.kinds.optimizers import parameters_of
from savegame.state.objects import records
from savegame.state.objects.bytecode import function_in, names_of
from savegame.state.objects.lineage import bases, lineage, module_of, per_class
from savegame.state.objects.sharded import is_sharded
from savegame.state.objects.territory import is_users

FLAG = "requires_grad"
SLOTS = ("_modules", "_parameters", "_buffers")
HOOKS_OF_TENSORS = ("_backward_hooks", "_post_accumulate_grad_hooks")
SCALAR_CLASSES = frozenset((type(None), bool, int, float, str, bytes))
# The trainers' own wiring, which leads to everything else.
_WIRING = {
    "_trainer",
    "_fabric",
    "_metric_attributes",  # Lightning's, by `id`
    "_hf_hook",
    "_flat_weights",
    "_flat_weight_refs",
    "_all_weights",
    "_flat_weights_names",
}
# What torch and its schedulers and scalers keep on any optimizer.
_OPTIMIZER_WIRING = re.compile(
    "defaults|state|param_groups|step|grad_scale|found_inf|_optimizer_.*_hooks|_opt_called|_step_count|_warned_.*"
    "|_zero_grad_profile_name"
)
# Their containers are caches and descriptions of inputs.
_TENSORS_ONLY = ("torchrl.", "tensordict.")
_FRAMEWORKS = ("torch.", *_TENSORS_ONLY)
Member = tuple[str, int | None, Any]  # its slot, its `id` unless it may be rebound freely, and its shape and dtype


@dataclass
class First:
    """A module or an optimizer at the start. It does not hold that object itself."""

    cls: type
    fixed: dict[str, Any] = field(default_factory=dict)  # the attributes that can only change by being replaced
    digests: dict[str, str] = field(default_factory=dict)  # of the others
    ids: dict[str, int] = field(default_factory=dict)  # of those too
    members: dict[str, Member] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)  # the members themselves, for a rollback
    addresses: dict[str, int] = field(default_factory=dict)  # of the members' memory; see `moved_members`
    trained: set[str] = field(default_factory=set)  # attributes that a checkpoint had as changed, and that stay so


class Firsts(dict[Any, First]):
    """By the `id` of each module, optimizer and trainable tensor of the start."""

    def of(self, holder: Any) -> First:
        """Return the holder's entry. One that is not of the start is taken as it is now."""
        return self.get(id(holder)) or first_of(holder)

    def children(self, module: Any) -> dict[str, Any]:
        """Return the submodules that a module had at the start."""
        first = self.of(module)
        return {name: first.objects[name] for name, member in first.members.items() if member[0] == "_modules"}


def first_of(holder: Any) -> First:
    first = First(class_of(holder), members=members_of(holder), objects=member_objects(holder))
    first.addresses = {name: one.data_ptr() for name, one in first.objects.items() if _is_movable(one)}
    for name, value in attributes_of(holder).items():
        if is_fixed(value):
            first.fixed[name] = value
        else:
            first.ids[name] = id(value)
    return first


@functools.cache
def _internals() -> frozenset[str]:
    return frozenset(vars(import_torch().nn.Module())) | _WIRING


@per_class
def _takes_tensors_only(cls: type) -> bool:
    return any(name.startswith(_TENSORS_ONLY) for name in lineage(cls))


def is_module(value: Any) -> bool:
    return modules.is_module_class(type(value))


def is_fixed(value: Any) -> bool:
    """Return True if it is the same for as long as it is the same object."""
    if type(value) in SCALAR_CLASSES:
        return True
    if type(value) is tuple:
        return all(type(inner) in SCALAR_CLASSES or (type(inner) is not tuple and is_fixed(inner)) for inner in value)
    return issubclass(type(value), np.generic | enum.Enum) or outputs.stays_live(value)


def is_output(value: Any) -> bool:
    """Return True for such as the handle of a hook, which stays as long as the hook does."""
    return outputs.stays_live(value) and not outputs.is_code(value)


def is_same_value(first: Any, value: Any) -> bool:
    if type(first) is not type(value):
        return False
    if type(value) is tuple:
        return len(first) == len(value) and all(map(is_same_value, first, value))
    if outputs.stays_live(value):
        return outputs.is_same_code(first, value) or (is_output(value) and is_output(first))
    return bool(first == value) if type(value) is int else repr(first) == repr(value)


def class_of(holder: Any) -> type:
    """Return a holder's class. A lazy module counts as what it will become."""
    return getattr(type(holder), "cls_to_become", None) or modules.without_parametrizations(type(holder))


def attributes_of(holder: Any) -> dict[str, Any]:
    """Return those of one module, without its submodules, or of an optimizer or a tensor."""
    if not is_module(holder):
        return {FLAG: holder.requires_grad} if is_tensor(holder) else _undeclared(holder)
    own = vars(holder)
    found = {f"{name}.{FLAG}": one.requires_grad for name, one in holder._parameters.items() if one is not None}
    for name in sorted(holder._non_persistent_buffers_set.intersection(holder._buffers.keys())):
        if not is_lazy(holder._buffers[name]) and not is_sharded(holder._buffers[name]):
            found[name] = holder._buffers[name]
    if is_scripted(holder):
        names = holder._concrete_type.get_attributes().keys() - _internals() - {*holder._parameters.keys()}
        found.update((name, getattr(holder, name)) for name in sorted(names - {*holder._buffers.keys()}))
    elif not wrapped_child(type(holder)):
        for name in sorted(own.keys() - _internals()):
            if type(own[name]) in SCALAR_CLASSES or (
                name[:2] != "__" and _is_state(holder, own[name])
            ):  # FSDP's is not
                found[name] = own[name]
    return found


def slots_of_tensor(tensor: Any, words: Container[str]) -> dict[str, Any]:
    """Return a tensor's hooks and attributes. Libraries keep notes there, under names that are not among `words`."""
    found = {name: one for name, one in vars(tensor).items() if not name.startswith("_") or name in words}
    return found | {name: hooks for name in HOOKS_OF_TENSORS if (hooks := getattr(tensor, name, None))}


def is_scripted(holder: Any) -> bool:
    """Return True for a module of TorchScript, whose attributes are native."""
    return "_concrete_type" in vars(holder)


def _undeclared(optimizer: Any) -> dict[str, Any]:
    """Return the attributes of a user's optimizer, unless a `state_dict` of its own says what its state is."""
    if type(optimizer).__module__.startswith("torch.") or declares_state(optimizer):
        return {}
    return {name: value for name, value in sorted(vars(optimizer).items()) if not _OPTIMIZER_WIRING.fullmatch(name)}


def declares_state(optimizer: Any) -> bool:
    cls = type(optimizer)
    return not cls.__module__.startswith("torch.") and cls.state_dict is not import_torch().optim.Optimizer.state_dict


def wiring_of(optimizer: Any) -> list[str]:
    """Return what the census need not watch of one that declares its state. It may leave its own slots out of that."""
    wiring = {"step", "_opt_called", *filter(_OPTIMIZER_WIRING.fullmatch, vars(optimizer))}
    return list(wiring if any(map(is_sharded, parameters_of(optimizer))) else wiring - {"state"})


def left_out_of(module: Any) -> list[str]:
    """Return the attributes that the user's subclass of a TorchRL module sets, and `attributes_of` passes over."""
    if not _takes_tensors_only(type(module)):
        return []
    own = (base for base in bases(type(module)) if is_users(module_of(base)))
    functions = (function_in(one) for base in own for one in records.members_of(base).values())
    assigned = {name for one in functions if one for name in names_of(one.__code__, "STORE_ATTR")}
    return sorted(assigned - attributes_of(module).keys() - _internals())


def _is_state(module: Any, value: Any) -> bool:
    if is_sharded(value) or is_lazy(value):
        return False
    if not _takes_tensors_only(type(module)) or is_tensor(value):
        return True
    return (
        not type(module).__module__.startswith(_FRAMEWORKS)
        and not isinstance(value, dict | list | tuple)
        and (not type(value).__module__.startswith(_FRAMEWORKS))
    )


def member_objects(holder: Any) -> dict[str, Any]:
    """Return a module's submodules, parameters and persistent buffers, or an optimizer's groups and parameters."""
    if is_tensor(holder):
        return {}
    if not is_module(holder):
        return {str(number): (group, list(group["params"])) for number, group in enumerate(holder.param_groups)}
    return {name: value for _, name, value in in_slots(holder)}


def in_slots(module: Any) -> list[tuple[str, str, Any]]:
    passing = module._non_persistent_buffers_set
    return [(slot, name, one) for slot in SLOTS for name, one in getattr(module, slot).items() if name not in passing]


def members_of(holder: Any) -> dict[str, Member]:
    """Describe what `member_objects` gives, so that a change of it shows."""
    if is_module(holder):
        return {name: _described(slot, value) for slot, name, value in in_slots(holder)}
    groups = () if is_tensor(holder) else enumerate(holder.param_groups)
    return {str(at): ("", None, [_described("_parameters", one) for one in group["params"]]) for at, group in groups}


def _described(slot: str, value: Any) -> Member:
    if slot == "_modules" or value is None:
        return slot, id(value), None
    is_rebound_freely = slot == "_buffers" or is_sharded(value)  # FSDP puts other tensors there during a pass
    return slot, None if is_rebound_freely else id(value), None if is_lazy(value) else (value.shape, value.dtype)


def changed_members(holder: Any, first: First) -> list[str]:
    """Return the names of the members that came, went, or are others than at the start."""
    now = members_of(holder)
    if now == first.members:
        return []
    objects = member_objects(holder)
    differing = (name for name in {**first.members, **now} if now.get(name) != first.members.get(name))
    return [name for name in differing if not _is_as_good(first, name, now.get(name), objects.get(name))]


def _is_movable(member: Any) -> bool:
    torch = import_torch()
    return type(member) in (torch.nn.Parameter, torch.Tensor) and member.layout is torch.strided


def moved_members(first: First) -> list[str]:
    """Return the tensors that lie in other memory than at the start, as after `target.data = online.data`."""
    return [name for name, address in first.addresses.items() if first.objects[name].data_ptr() != address]


def _is_as_good(first: First, name: str, member: Member | None, value: Any) -> bool:
    """Return True if a member only looks changed: it was lazy, or is another tensor of the same memory."""
    before, old = first.members.get(name), first.objects.get(name)
    if before is None or member is None or before[0] != member[0]:
        return False
    if not before[0]:  # a group of an optimizer
        return len(before[2]) == len(member[2]) and all(
            then == now or (then[2] is None and then[1] == now[1])
            for then, now in zip(before[2], member[2], strict=True)
        )
    if before[0] == "_modules" or old is None or value is None:
        return False
    if before[2] is None:
        return before[1] == member[1]
    return before[2] == member[2] and (is_sharded(old) or (old is not value and old.data_ptr() == value.data_ptr()))


def holders_of(root: Any, children: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    """Return a module and its submodules by path, or an optimizer or a tensor under the empty path."""
    if not is_module(root):
        return {"": root}
    return (Submodules(root, children) if children else Submodules(root)).by_name


def parameters_in(holder: Any) -> dict[str, Any]:
    """Return the tensors of one holder that may have gradients."""
    if is_module(holder):
        return {name: one for name, one in holder._parameters.items() if one is not None and one.is_leaf}
    return {"": holder} if is_tensor(holder) else {}
