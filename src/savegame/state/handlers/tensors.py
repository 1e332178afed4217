"""TensorDicts, and subclasses of tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from savegame.arrays import import_torch, is_tensor
from savegame.state.handlers.base import Captured, Handler, Place, Scope

# Its rows are of its class too. One that training made is restored as a plain tensor, which behaves alike.
MEMORY_MAPPED = "tensordict.memmap:MemoryMappedTensor"


def is_plain(value: Any) -> bool:
    """Whether this is a TensorDict of tensors. Any other goes by its `state_dict`."""
    cls = type(value)
    if cls.__name__ != "TensorDict" or not cls.__module__.startswith("tensordict."):
        return False
    return all(is_tensor(inner) or is_plain(inner) for inner in value.values())


def handler_of(value: Any) -> Handler | None:
    if is_tensor(value):
        torch, cls = import_torch(), type(value)
        holds_its_data = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and value.layout is torch.strided
        is_subclass = cls not in (torch.Tensor, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(value)
        return SubclassHandler() if is_subclass and holds_its_data else None
    return TensorDictHandler() if is_plain(value) else None


class SubclassHandler(Handler):
    """Such as a memory-mapped tensor. Its elements are restored in place, and the rest is the script's."""

    name = "tensor"
    place = Place.FIXED

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
        torch = import_torch()
        with torch._C.DisableTorchFunctionSubclass():
            return Captured(obj.detach().as_subclass(torch.Tensor))

    def restore(self, obj: Any, state: Any, info: dict[str, Any]) -> Any:
        return obj


class TensorDictHandler(Handler):
    """They are data: restored in place where there is a live one, and built where there is none."""

    name = "tensordict"
    place = Place.LOOSE
    builds = True

    def scope(self, outer: Scope) -> Scope:
        return outer

    def capture(self, obj: Any, path: str, scope: Scope) -> Captured:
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


def tensordict_builder() -> Callable[[Any], Any] | None:
    cls = getattr(sys.modules.get("tensordict"), "TensorDict", None)
    if cls is None:
        return None

    def build(state: Any) -> Any:
        return cls(state["data"], batch_size=state["batch_size"], names=state["names"], device=_device(state))

    return build


def _device(state: Any) -> Any:
    """Its tensors are where they were restored to, which need not be where they were saved from."""
    found = (inner.device for inner in state["data"].values())
    return None if state["device"] is None else next(found, state["device"])
