"""What training leaves in modules and parameters that no `state_dict` has. It is an item of its own, and each rank's.

That is pending gradients, `requires_grad`, plain attributes and non-persistent buffers. The last three are settings
as often as state, so they are told apart by three values: at the first start, at the save, and at this start. What
training changed is restored. The rest stays the script's.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from savegame.arrays import import_torch, is_tensor
from savegame.format.manifest import Gap
from savegame.format.nodes import Node
from savegame.state import gradients, outputs
from savegame.state.digest import digest
from savegame.state.encoder import Encoder
from savegame.state.handlers.base import MISSING, Scope
from savegame.state.handlers.modules import Submodules, is_lazy, wrapped_child
from savegame.state.lineage import lineage
from savegame.state.sharded import is_sharded

FLAG = "requires_grad"
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
# The trainers' own wiring, which leads to everything else.
_WIRING = {
    "_trainer",
    "_fabric",
    "_hf_hook",
    "_flat_weights",
    "_flat_weight_refs",
    "_all_weights",
    "_flat_weights_names",
}
# Their containers are caches and descriptions of inputs.
_TENSORS_ONLY = ("torchrl.", "tensordict.")
_FRAMEWORKS = ("torch.", *_TENSORS_ONLY)


class Attribute(NamedTuple):
    owner: Any  # a module, or for FLAG a tensor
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
    """Of a module or a tensor, by their paths below it."""
    if is_tensor(root):
        yield FLAG, Attribute(root, FLAG, root.requires_grad)
        return
    internals = _internals()
    for prefix, module in Submodules(root).by_name.items():
        start, own = f"{prefix}." if prefix else "", vars(module)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{start}{name}.{FLAG}", Attribute(parameter, FLAG, parameter.requires_grad)
        for name in module._non_persistent_buffers_set & module._buffers.keys():
            if not is_lazy(module._buffers[name]) and not is_sharded(module._buffers[name]):
                yield start + name, Attribute(module, name, module._buffers[name])
        if wrapped_child(module.__class__):
            continue
        for name in sorted(own.keys() - internals):
            value = own[name]
            if type(value) in _SCALARS or (name[:2] != "__" and _is_state(module, value)):  # FSDP's wiring is not
                yield start + name, Attribute(module, name, value)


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


def parameters_of(root: Any) -> Iterator[tuple[str, Any]]:
    return ((path[: -len(FLAG) - 1], one.owner) for path, one in attributes_of(root) if one.name is FLAG)


class Recorder:
    """Encodes the item. With `starts`, it takes the baselines too."""

    def __init__(self, encoder: Encoder, baselines: Baselines, *, starts: bool) -> None:
        self._encoder = encoder
        self._baselines = baselines
        self._starts = starts
        self._attributes: dict[str, Node] = {}
        self._gradients: dict[str, Node] = {}
        self._info: dict[str, Any] = {"first": {}, "changed": [], "buffers": [], "deleted": [], "spent": []}

    def add(self, path: str, home: str, root: Any) -> None:
        """`home` is where its twin lies at a start."""
        known, count, spent = (
            self._baselines.setdefault(home, {}) if self._starts else self._baselines.get(home, {}),
            0,
            False,
        )
        for below, attribute in attributes_of(root):
            before = known.get(below)
            count += before is not None
            if before is None or before.value is not attribute.value or before.digest:
                self._attribute(f"{path}.{below}", attribute, before, known, below)
            if attribute.name is FLAG and attribute.owner.is_leaf and (gradient := attribute.owner.grad) is not None:
                if gradients.is_spent(gradient):
                    spent = True
                else:
                    self._gradient(f"{path}.{below}"[: -len(FLAG)] + "grad", gradient)
        self._info["spent"] += [path] * spent
        if count < len(known) and not self._starts:
            self._info["deleted"] += (f"{path}.{below}" for below in known.keys() - dict(attributes_of(root)).keys())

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
        fixed = is_fixed(value)
        if self._starts and fixed:
            known[below] = Baseline(value, id(value), None)
            if outputs.stays_live(value):
                encoder.code(value, path)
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
        if attribute.name is not FLAG and attribute.name in attribute.owner._buffers:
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
        found = {"attributes": self._attributes, "gradients": self._gradients}
        inner = [{"t": "dict", "k": list(one), "v": list(one.values())} for one in found.values()]
        state = {"t": "dict", "k": list(found), "v": inner}
        encoder.result.tree = {
            "t": "object",
            "kind": "training",
            "class": "savegame:training",
            "v": state,
            "info": self._info,
        }
        return bool(
            self._attributes or self._gradients or encoder.result.gaps or self._info["spent"] or self._info["deleted"]
        )


SCOPE = Scope(keeps_code=True, lenient=True)
