"""What torch has no call for: device memory outside its cache, and a stream outside its pool."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

_OUT_OF_MEMORY, _NON_BLOCKING = 2, 1


class DriverMemory:
    """Memory of the current device, in the form that `torch.as_tensor` takes. Only `free` gives it back."""

    def __init__(self, nbytes: int) -> None:
        address = ctypes.c_uint64()
        _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(nbytes))
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address.value, False),
        }


def free(address: int) -> None:
    _call("cuMemFree_v2", ctypes.c_uint64(address))


def new_stream() -> int:
    """Return a stream of the current device that does not wait for the default one."""
    stream = ctypes.c_void_p()
    _call("cuStreamCreate", ctypes.byref(stream), ctypes.c_uint(_NON_BLOCKING))
    return stream.value or 0


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := _library()[name](*arguments):
        raise (MemoryError if status == _OUT_OF_MEMORY else RuntimeError)(f"{name} gave CUDA error {status}")
