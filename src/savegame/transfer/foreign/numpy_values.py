"""NumPy's dtypes, arrays and scalars from their pickled parts.

NumPy's own `__setstate__` trusts its input, so these are made through the public constructors, which check it.
"""

from __future__ import annotations

import math
import re
from typing import Any, Protocol

import numpy as np

from savegame.errors import UnsupportedValueError
from savegame.transfer.foreign.pickles import Name, PickledCall
from savegame.transfer.foreign.reading import Reading, import_reader


class Convert(Protocol):
    """A function that turns a part of a pickle's description into its value."""

    reading: Reading

    def __call__(self, node: Any) -> Any: ...


class NotBuilt(Exception):
    """The value is well formed, but of a variety that stays a record."""


def dtype_named(name: str) -> np.dtype[Any]:
    """Return one of NumPy's types of number, or one that ml_dtypes adds for JAX, such as bfloat16."""
    if re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64|128)|complex(64|128|256)|(date|time)\w+64\[\w+\]", name):
        return np.dtype(name)
    added = re.fullmatch(r"(u?int|b?float|b?complex)\d+\w*", name)
    found = getattr(import_reader("ml_dtypes", "ml_dtypes"), name, None) if added else None
    if found is None:
        raise UnsupportedValueError(f"it has an array of dtype {name!r}, which neither NumPy nor ml_dtypes can make.")
    dtype: np.dtype[Any] = np.dtype(found)
    return dtype


def dtype_of(node: Any, convert: Convert) -> np.dtype[Any]:
    """Build the dtype that a pickled `numpy.dtype(...)` describes."""
    if not isinstance(node, PickledCall) or node.name != "numpy:dtype":
        raise NotBuilt
    code = node.args[0]
    if isinstance(code, Name) and code.text.startswith("ml_dtypes:"):
        return dtype_named(code.text.partition(":")[2])
    if type(code) is not str or not re.fullmatch(r"[biufcmMOSUV]\d+", code):
        raise NotBuilt
    _, order, subarray, names, fields, size, *rest = node.state
    if subarray is not None:
        return np.dtype((dtype_of(subarray[0], convert), subarray[1]))
    if names is not None:
        formats = [dtype_of(fields[name][0], convert) for name in names]
        if any(inner.hasobject for inner in formats):
            raise NotBuilt
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code[0] == "O":
        return np.dtype(object)
    if code[0] in "mM":
        unit, count = convert(rest[2][1][:2])
        unit = unit.decode() if isinstance(unit, bytes) else unit
        code += "" if unit == "generic" else f"[{count}{unit}]"
    found: np.dtype[Any] = np.dtype(order + code)
    return found


def dtype(call: PickledCall, convert: Convert) -> Any:
    found = dtype_of(call, convert)
    if found.hasobject or found.subdtype:
        raise NotBuilt
    return found


def filled(data: Any, element: np.dtype[Any], shape: tuple[int, ...], order: Any) -> np.ndarray:
    """Return a writable array over these bytes, once their length is seen to fit."""
    if type(data) is str:
        data = data.encode("latin1")
    if type(data) not in (bytes, bytearray) or len(data) != math.prod(shape) * element.itemsize:
        raise ValueError(f"the data of an array does not fit its shape {shape}")
    if not data:
        return np.zeros(shape, element)
    flat = np.frombuffer(data, element)
    return (flat if flat.flags.writeable else flat.copy()).reshape(shape, order=order)


def array(call: PickledCall, convert: Convert) -> np.ndarray:
    *_, shape, described, fortran, data = call.state
    element, shape = dtype_of(described, convert), convert(shape)
    if not element.hasobject:
        return filled(convert(data), element, shape, "F" if fortran else "C")
    objects = np.empty(len(data), object)
    for index, inner in enumerate(data):
        objects[index] = convert(inner)
    return objects.reshape(shape)


def array_from_buffer(call: PickledCall, convert: Convert) -> np.ndarray:
    data, described, shape, order, *axes = call.args
    if order == "K":  # the shape is in the order of memory
        return filled(convert(data), dtype_of(described, convert), shape, "C").transpose(axes[0])
    return filled(convert(data), dtype_of(described, convert), shape, order)


def scalar(call: PickledCall, convert: Convert) -> Any:
    element, data = dtype_of(call.args[0], convert), convert(call.args[1])
    if element.hasobject:
        return data
    return filled(data, element, (), "C")[()] if element.itemsize else element.type().item()


BUILDERS = {
    "numpy:dtype": dtype,
    "numpy._core.multiarray:_reconstruct": array,
    "numpy._core.multiarray:scalar": scalar,
    "numpy._core.numeric:_frombuffer": array_from_buffer,
}
TYPES = {
    f"numpy:{name}": np.dtype(name.rstrip("_")).type
    for name in "bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
}
