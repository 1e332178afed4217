"""Tensors, their subclasses, and TensorDicts."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from savegame.arrays import import_torch, is_array, is_tensor
from savegame.format.graph import Node
from savegame.state.kinds.base import Captured, Handler, Kind, Place, Scope
from savegame.state.objects.lineage import lineage, short_name

# Its rows are of its class too. One that training made is restored as a plain tensor, which behaves alike.
MEMORY_MAPPED = "tensordict.memmap:MemoryMappedTensor"


def is_plain(value: Any) -> bool:
    """Return True for a TensorDict of tensors. Any other goes by its `state_dict`."""
    cls = type(value)
    if cls.__name__ != "TensorDict" or not cls.__module__.startswith("tensordict."):
        return False
    return all(is_tensor(inner) or is_plain(inner) for inner in value.values())


def kind_of(cls: type) -> Kind | None:
    if short_name(cls) == "tensordict.TensorDict":
        return Kind("object", refine=lambda value: _TENSORDICT if is_plain(value) else None)  # type: ignore[arg-type,return-value]
    if "torch.Tensor" not in lineage(cls):
        return None
    torch = import_torch()
    if cls is torch.Tensor or cls is torch.nn.Parameter:
        return Kind("array")
    if "torch.UninitializedTensorMixin" in lineage(cls):
        return Kind("lazy")
    if short_name(cls) == "torch.DTensor":
        return Kind("shard")
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # type: ignore[attr-defined]
        return None
    return Kind("object", refine=lambda value: _SUBCLASS if value.layout is torch.strided else None)  # type: ignore[arg-type,return-value]


def elements_of(value: Any) -> Any:
    """Return a tensor of a subclass as a plain one of the same memory, and anything else as it is."""
    if not is_tensor(value) or is_array(value) or (kind := kind_of(type(value))) is None or kind.form != "object":
        return value
    torch = import_torch()
    with torch._C.DisableTorchFunctionSubclass():
        return value.detach().as_subclass(torch.Tensor)


class SubclassHandler(Handler):
    """Such as a memory-mapped tensor. Its elements are restored in place, and the rest is the script's."""

    name = "tensor"
    place = Place.FIXED

    def capture(self, obj: Any, scope: Scope) -> Captured:
        return Captured(elements_of(obj))

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        return (lambda tensor: tensor) if node.class_name == MEMORY_MAPPED else None

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return obj


class TensorDictHandler(Handler):
    """They are data: restored in place where there is a live one, and built where there is none."""

    name = "tensordict"
    place = Place.LOOSE
    builds = True

    def scope(self, outer: Scope) -> Scope:
        return outer

    def capture(self, obj: Any, scope: Scope) -> Captured:
        names = list(obj.names) if any(obj.names) else None
        return Captured({"data": dict(obj.items()), "batch_size": obj.batch_size, "device": obj.device, "names": names})

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        live, saved = dict(obj.items()), state["data"]
        if list(live) != list(saved) or any(live[key] is not saved[key] for key in live):
            obj.clear()
            obj.batch_size = state["batch_size"]
            obj.update(saved)
        if state["names"]:
            obj.names = state["names"]
        return obj

    def builder(self, node: Node, live: Any) -> Callable[[Any], Any] | None:
        cls = getattr(sys.modules.get("tensordict"), "TensorDict", None)
        return cls and (
            lambda state: cls(
                state["data"], batch_size=state["batch_size"], names=state["names"], device=_device(state)
            )
        )


_SUBCLASS, _TENSORDICT = BUILDERS = SubclassHandler(), TensorDictHandler()


def _device(state: Any) -> Any:
    """Return the device for a restored TensorDict.

    Its tensors are where they were restored to, which need not be where they were saved from.
    """
    found = (inner.device for inner in state["data"].values())
    return None if state["device"] is None else next(found, state["device"])
