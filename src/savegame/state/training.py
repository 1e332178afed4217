"""What training leaves in modules, optimizers and parameters that no `state_dict` has. It is an item, and each rank's.

That is parameters that only an optimizer holds, pending gradients, `requires_grad`, plain attributes and
non-persistent buffers. The last three are settings as often as state, so they are told apart by three values: at the
first start, at the save, and at this start. What training changed is restored. The rest stays the script's.
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import import_torch, is_array, is_tensor
from savegame.format.manifest import Gap
from savegame.format.nodes import Node
from savegame.state import gradients, outputs
from savegame.state.digest import digest
from savegame.state.encoder import Encoder
from savegame.state.handlers.base import MISSING, Scope
from savegame.state.handlers.modules import Submodules, is_lazy, wrapped_child
from savegame.state.handlers.optimizers import parameters_of
from savegame.state.lineage import lineage
from savegame.state.sharded import is_sharded

FLAG = "requires_grad"
CLASS = "__class__"  # of a submodule; a lazy one counts as what it will become
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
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


class Attribute(NamedTuple):
    owner: Any  # a module or an optimizer, or for FLAG a tensor
    name: str
    value: Any


@dataclass(slots=True)
class Baseline:
    """An attribute at the start."""

    value: Any  # if it cannot change; else MISSING
    address: int  # the `id` of the value
    digest: str | None  # None while `value` says it all


Baselines = dict[str, dict[str, Baseline]]  # by the home of a module or tensor, and the path below it


@functools.cache
def _internals() -> frozenset[str]:
    return frozenset(vars(import_torch().nn.Module())) | _WIRING


@functools.lru_cache(maxsize=1024)
def _takes_tensors_only(cls: Any) -> bool:
    return any(name.startswith(_TENSORS_ONLY) for name in lineage(cls))


def is_fixed(value: Any) -> bool:
    """Whether it is the same for as long as it is the same object."""
    cls = type(value)
    if cls in _SCALARS:
        return True
    return (
        all(map(is_fixed, value))
        if cls is tuple
        else isinstance(value, np.generic | enum.Enum) or outputs.stays_live(value)
    )


def attributes_of(root: Any) -> Iterator[tuple[str, Attribute]]:
    """Of a module, an optimizer or a tensor, by their paths below it."""
    if is_tensor(root):
        yield FLAG, Attribute(root, FLAG, root.requires_grad)
        return
    if not is_module(root):
        yield from ((name, Attribute(root, name, vars(root)[name])) for name in _undeclared(root))
        return
    internals = _internals()
    for prefix, module in Submodules(root).by_name.items():
        start, own = f"{prefix}." if prefix else "", vars(module)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{start}{name}.{FLAG}", Attribute(parameter, FLAG, parameter.requires_grad)
        for name in sorted(module._non_persistent_buffers_set.intersection(module._buffers.keys())):
            if not is_lazy(module._buffers[name]) and not is_sharded(module._buffers[name]):
                yield start + name, Attribute(module, name, module._buffers[name])
        if wrapped_child(module.__class__) or "_concrete_type" in own:  # TorchScript's attributes are native
            continue
        yield start + CLASS, Attribute(module, CLASS, getattr(type(module), "cls_to_become", None) or type(module))
        for name in sorted(own.keys() - internals):
            value = own[name]
            if type(value) in _SCALARS or (name[:2] != "__" and _is_state(module, value)):  # FSDP's wiring is not
                yield start + name, Attribute(module, name, value)


def gradient_path(flag_path: str) -> str:
    return flag_path.removesuffix(FLAG) + "grad"


def is_output(value: Any) -> bool:
    """Such as the handle of a hook, which stays as long as the hook does."""
    return outputs.stays_live(value) and not outputs.is_code(value)


def is_module(value: Any) -> bool:
    return isinstance(value, import_torch().nn.Module)


def buffers_of(owner: Any) -> dict[str, Any]:
    return owner._buffers if is_module(owner) else {}  # TorchScript's is no dict, and has no `get`


def _undeclared(optimizer: Any) -> list[str]:
    """The attributes of a user's optimizer, unless a `state_dict` of its own says what its state is."""
    cls = type(optimizer)
    if cls.__module__.startswith("torch.") or cls.state_dict is not import_torch().optim.Optimizer.state_dict:
        return []
    return sorted(name for name in vars(optimizer) if not _OPTIMIZER_WIRING.fullmatch(name))


def _is_state(module: Any, value: Any) -> bool:
    if is_sharded(value) or is_lazy(value):
        return False
    if not _takes_tensors_only(module.__class__) or is_tensor(value):
        return True
    return (
        not type(module).__module__.startswith(_FRAMEWORKS)
        and not isinstance(value, dict | list | tuple)
        and (not type(value).__module__.startswith(_FRAMEWORKS))
    )


def stepped_by(optimizer: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Its parameters, with the paths that they have if nothing else holds them."""
    return ((f"{path}.parameters.{number}", one) for number, one in enumerate(parameters_of(optimizer)))


def empty_info() -> dict[str, Any]:
    return {"first": {}, "changed": [], "buffers": [], "deleted": [], "spent": [], "no_gradient": [], "classes": {}}


class Recorder:
    """Encodes the item. With `starts`, it takes the baselines too."""

    def __init__(self, encoder: Encoder, baselines: Baselines, *, starts: bool) -> None:
        self._encoder = encoder
        self._baselines = baselines
        self._starts = starts
        self._attributes: dict[str, Node] = {}
        self._gradients: dict[str, Node] = {}
        self._strays: dict[str, Node] = {}
        self._info = empty_info()
        self._seen: set[int] = set()  # the `id` of each parameter

    def add_strays(self, optimizers: list[tuple[str, Any]]) -> None:
        """The parameters that these step, and that are saved nowhere else. Call it last.

        A frozen one is never stepped. Modules that rebind a counter leave such parameters behind.
        """
        stepped = (pair for path, optimizer in optimizers for pair in stepped_by(optimizer, path))
        strays = [
            (path, one) for path, one in stepped if id(one) not in self._seen and is_array(one) and one.requires_grad
        ]
        saved = {leaf.layout()[0] for leaf, _ in self._encoder.visits.arrays} if strays else set()
        for path, parameter in strays:
            if id(parameter) not in self._seen and parameter.data_ptr() not in saved:
                self._strays[path] = self._encoder.encode(parameter, path)
                self.add(path, path, parameter)

    def add(self, path: str, home: str, root: Any) -> None:
        """`home` is where its twin lies at a start."""
        known = self._baselines.setdefault(home, {}) if self._starts else self._baselines.get(home, {})
        count, spent, unused = 0, False, []
        for below, attribute in attributes_of(root):
            before = known.get(below)
            count += before is not None
            if before is None or before.value is not attribute.value or before.digest:
                self._attribute(f"{path}.{below}", attribute, before, known, below)
            if attribute.name is not FLAG or not attribute.owner.is_leaf:
                continue
            self._seen.add(id(attribute.owner))
            gradient = attribute.owner.grad
            if gradient is not None and not gradients.is_spent(gradient):
                self._gradient(gradient_path(f"{path}.{below}"), gradient)
            elif gradient is not None and not gradient.is_sparse:
                spent = True
            elif attribute.value:
                unused.append(below)
        if spent:
            self._info["spent"].append(path)
            self._info["no_gradient"] += (gradient_path(f"{path}.{below}") for below in unused)
        if count < len(known) and not self._starts:
            gone = sorted(known.keys() - dict(attributes_of(root)).keys())
            self._info["deleted"] += (f"{path}.{below}" for below in gone if not is_output(known[below].value))

    def _gradient(self, path: str, gradient: Any) -> None:
        encoder = self._encoder
        if is_sharded(gradient):
            encoder.result.gaps.append(Gap(path, "is a sharded gradient that no step has used. Save after the step"))
        else:
            self._gradients[path] = encoder.anonymous(gradient.detach(), path)

    def _attribute(
        self, path: str, attribute: Attribute, before: Baseline | None, known: dict[str, Baseline], below: str
    ) -> None:
        encoder, value = self._encoder, attribute.value
        if attribute.name is CLASS:
            if self._starts:
                known[below] = Baseline(value, id(value), None)
            elif before is not None:
                self._info["classes"][path] = value.__qualname__
            return
        fixed = is_fixed(value)
        if self._starts and fixed:
            known[below] = Baseline(value, id(value), None)
            if type(value) is tuple or outputs.stays_live(value):  # so that the functions in it can be found
                encoder.encode(value, path)
            return
        node = encoder.encode(value, path)
        if self._starts:
            known[below] = Baseline(MISSING, id(value), self._digest(node))
        elif before is not None:
            first = before.digest or self._fixed_digest(before.value)
            if fixed and first == self._digest(node):
                return
            self._info["first"][path] = first
        if before is None or fixed or (type(node) is dict and node["t"] == "ref" and before.address != id(value)):
            self._info["changed"].append(path)
        if attribute.name is not FLAG and attribute.name in buffers_of(attribute.owner):
            self._info["buffers"].append(path)
        self._attributes[path] = node

    def _digest(self, node: Node) -> str:
        return digest(node, lambda index: self._encoder.result.arrays[index].leaf)

    def _fixed_digest(self, value: Any) -> str:
        mark = self._encoder.mark()
        found = self._digest(self._encoder.encode(value, ""))
        self._encoder.rewind(mark)
        return found

    def finish(self) -> bool:
        """Tells whether there is anything to save."""
        encoder = self._encoder
        encoder.finish()
        found = {"attributes": self._attributes, "gradients": self._gradients, "parameters": self._strays}
        inner = [{"t": "dict", "k": list(one), "v": list(one.values())} for one in found.values()]
        state = {"t": "dict", "k": list(found), "v": inner}
        encoder.result.tree = {
            "t": "object",
            "kind": "training",
            "class": "savegame:training",
            "v": state,
            "info": self._info,
        }
        return any((*found.values(), encoder.result.gaps, *self._info.values()))


SCOPE = Scope(keeps_code=True, lenient=True)
