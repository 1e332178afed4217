"""torch's tensors from their pickled parts, always on the CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.errors import UnsupportedValueError
from savegame.transfer.foreign.numpy_values import Convert, NotBuilt
from savegame.transfer.foreign.pickles import Name, PickledCall

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Untyped": "uint8",
    "_Untyped": "uint8",
    "QInt8": "int8",
    "QInt32": "int32",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}


@dataclass(frozen=True)
class StorageId:
    """A pickle's reference to one of the storages that `torch.save` keeps outside it."""

    key: str
    dtype: Any
    count: int  # of elements
    view: Any  # in the oldest files: (key, first element, count) of a part of it

    @classmethod
    def parse(cls, persistent: Any) -> StorageId:
        if type(persistent) is not tuple or persistent[0] != "storage" or not isinstance(persistent[1], Name):
            raise ValueError("it refers to data outside the file")
        _, kind, key, _device, count, *view = persistent
        name = kind.text.rpartition(":")[2].removesuffix("Storage")
        if name not in _STORAGES:
            raise UnsupportedValueError(f"savegame does not know its storage type {kind.text}. Try torch.load().")
        return cls(str(key), getattr(import_torch(), _STORAGES[name]), count, view[0] if view else None)

    @property
    def nbytes(self) -> int:
        return int(self.count * self.dtype.itemsize)

    def elements(self, data: np.ndarray) -> Any:
        """Return the storage's bytes as a flat tensor."""
        if data.size < self.nbytes:
            raise ValueError(f"storage {self.key} has {data.size} bytes, and not {self.nbytes}")
        flat = from_bytes(data[: self.nbytes], self.dtype)
        return flat if self.view is None else flat.narrow(0, *self.view[1:])


def from_bytes(data: np.ndarray, dtype: Any) -> Any:
    torch = import_torch()
    return torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype, device="cpu")


def constant(name: str) -> Any:
    """Return the dtype that a name stands for, or None."""
    module, _, attribute = name.partition(":")
    if module != "torch" or not attribute.islower():
        return None
    torch = import_torch()
    found = vars(torch).get(attribute)
    return found if isinstance(found, torch.dtype) else None


def _tensor(call: PickledCall, convert: Convert) -> Any:
    torch = import_torch()
    flat, offset, shape, strides, *rest = map(convert, call.args)
    if not isinstance(flat, torch.Tensor):
        raise ValueError("a tensor has no storage")
    if call.name.endswith("v3"):
        dtype = rest.pop(2)
        if not isinstance(dtype, torch.dtype):
            raise NotBuilt  # of a newer torch
        flat = flat.view(dtype) if flat.numel() else torch.empty(0, dtype=dtype, device="cpu")
    tensor = flat.as_strided(shape, strides, flat.storage_offset() + offset).detach()  # this checks the bounds
    convert.reading.expand(0, tensor.numel() * tensor.element_size())
    flags = rest[2] if len(rest) > 2 and rest[2] else {}
    tensor = tensor.conj().resolve_conj() if flags.get("conj") else tensor
    tensor = tensor.neg() if flags.get("neg") else tensor
    return tensor.requires_grad_(bool(rest and rest[0]))


def _parameter(call: PickledCall, convert: Convert) -> Any:
    torch, data = import_torch(), convert(call.args[0])
    _leave_out_attributes(call.args[3] if len(call.args) > 3 else None, convert)
    if type(data) is not torch.Tensor or data.is_sparse:
        return data
    return torch.nn.Parameter(data, bool(call.args[1]))


def _of_subclass(call: PickledCall, convert: Convert) -> Any:
    function, _, args, state = call.args
    _leave_out_attributes(state, convert)
    return convert(PickledCall(function.text, args))


def _leave_out_attributes(state: Any, convert: Convert) -> None:
    for part in state if type(state) is tuple else [state]:  # a class with slots gives a pair
        if type(part) is dict:
            for name in part:
                convert.reading.leave_out(f"the attribute {name!r} of tensors")
        elif part is not None:
            convert.reading.leave_out("the state of a tensor subclass")


def _from_device(call: PickledCall, convert: Convert) -> Any:
    return import_torch().as_tensor(convert(call.args[0]), device="cpu").to(convert(call.args[1]))


def _sparse(call: PickledCall, convert: Convert) -> Any:
    layout, parts = call.args
    if getattr(layout, "args", None) != ("torch.sparse_coo",):
        raise NotBuilt
    indices, values, shape, *coalesced = convert(parts)
    tensor = import_torch().sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return tensor.coalesce() if coalesced and coalesced[0] else tensor


def _device(call: PickledCall, convert: Convert) -> Any:
    try:
        return import_torch().device(*call.args)
    except RuntimeError:  # a backend that this torch does not know
        raise NotBuilt from None


BUILDERS = {
    "torch._utils:_rebuild_tensor": _tensor,
    "torch._utils:_rebuild_tensor_v2": _tensor,
    "torch._utils:_rebuild_tensor_v3": _tensor,
    "torch._utils:_rebuild_parameter": _parameter,
    "torch._utils:_rebuild_parameter_with_state": _parameter,
    "torch._utils:_rebuild_sparse_tensor": _sparse,
    "torch._utils:_rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils:_rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._tensor:_rebuild_from_type": _of_subclass,
    "torch._tensor:_rebuild_from_type_v2": _of_subclass,
    "torch:Size": lambda call, convert: import_torch().Size(convert(call.args[0])),
    "torch:device": _device,
}
