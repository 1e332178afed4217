"""TensorDicts of any class and content as plain dicts. The engine builds only plain ones that hold tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensordict
import torch

_TAG = "__tensordict__"


def pack(value: Any) -> Any:
    """Return the same tree with plain dicts for its TensorDicts. `unpack` builds new ones from those."""
    if isinstance(value, tensordict.MemoryMappedTensor):
        return value.as_subclass(torch.Tensor)
    if isinstance(value, tensordict.NonTensorData | tensordict.NonTensorStack):
        data = value.data if isinstance(value, tensordict.NonTensorData) else value.tolist()
        return {_TAG: {"batch_size": list(value.batch_size), "class": type(value).__name__}, "data": data}
    if isinstance(value, tensordict.TensorDictBase):
        names = list(value.names) if any(value.names) else None
        about = {"batch_size": list(value.batch_size), "device": value.device, "names": names}
        return {_TAG: about, **{key: pack(inner) for key, inner in value.items()}}
    return _mapped(pack, value)


def unpack(value: Any) -> Any:
    if type(value) is not dict or _TAG not in value:
        return _mapped(unpack, value)
    about = value[_TAG]
    if about.get("class") == "NonTensorData":
        return tensordict.NonTensorData(value["data"], batch_size=about["batch_size"])
    if about.get("class") == "NonTensorStack":
        return tensordict.NonTensorStack.from_list(value["data"])
    entries = {key: unpack(inner) for key, inner in value.items() if key != _TAG}
    # The tensors are on their saved device if this machine has it.
    device = about["device"] and next((entry.device for entry in entries.values() if entry.device), "cpu")
    return tensordict.TensorDict(entries, batch_size=about["batch_size"], device=device, names=about["names"])


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: function(inner) for key, inner in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
