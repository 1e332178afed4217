"""Immutable values that JSON lacks: large and odd scalars, and small standard types as a name and a plain value."""

from __future__ import annotations

import base64
import datetime
import decimal
import fractions
import math
import pathlib
import struct
import sys
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.format import dtypes, narrow
from savegame.format.nodes import Node

_LONGEST_ARGUMENT = 1 << 16
_NNX = "flax.nnx.pytreelib"

_Codec = tuple[type, Callable[[Any], Any], Callable[[Any], Any]]


def _moment(value: datetime.datetime | datetime.time) -> str:
    if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:
        raise TypeError("a time in a named zone cannot be stored; convert it with .astimezone(timezone.utc)")
    return value.isoformat()


_CODECS: dict[str, _Codec] = {
    "complex": (complex, lambda v: [v.real, v.imag], lambda v: complex(*v)),
    "range": (range, lambda v: [v.start, v.stop, v.step], lambda v: range(*v)),
    "slice": (slice, lambda v: [v.start, v.stop, v.step], lambda v: slice(*v)),
    "ellipsis": (type(...), lambda v: None, lambda v: ...),
    "datetime": (datetime.datetime, _moment, datetime.datetime.fromisoformat),
    "time": (datetime.time, _moment, datetime.time.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda v: [v.days, v.seconds, v.microseconds], lambda v: datetime.timedelta(*v)),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "fraction": (fractions.Fraction, lambda v: list(v.as_integer_ratio()), lambda v: fractions.Fraction(v[0], v[1])),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "path": (type(pathlib.Path()), pathlib.Path.as_posix, pathlib.Path),
    "posix_path": (pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    "windows_path": (pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
}
_NAMES = {cls: name for name, (cls, _, _) in _CODECS.items()}


def take_apart(value: Any) -> tuple[str, Any] | None:
    """The name and plain value of `value`, if it is of one of these types."""
    if name := _NAMES.get(type(value)):
        return name, _CODECS[name][1](value)
    if isinstance(value, np.dtype):
        return "numpy.dtype", dtypes.numpy_name(value)
    if isinstance(value, type) and issubclass(value, np.number | np.bool_):
        return "numpy.type", dtypes.numpy_name(np.dtype(value))
    if type(value).__name__ == "PytreeState" and type(value).__module__ == _NNX:  # it names a trace of this process
        return "nnx.PytreeState", None
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.Size):
            return "torch.Size", list(value)
        if isinstance(value, torch.device):
            return "torch.device", str(value)
        if isinstance(value, torch.dtype):
            return "torch.dtype", str(value).removeprefix("torch.")
        if type(value) is torch.Tensor and value.is_sparse:
            return "torch.sparse", [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
    return None


def build(name: str, plain: Any) -> Any:
    if name in _CODECS:
        return _CODECS[name][2](plain)
    if name in ("numpy.dtype", "numpy.type") and plain in narrow.DTYPES and "ml_dtypes" not in sys.modules:
        return plain  # NumPy alone has no such type
    if name == "numpy.dtype":
        return dtypes.numpy_dtype(plain)
    if name == "numpy.type":
        return dtypes.numpy_dtype(plain).type
    if name == "nnx.PytreeState":
        return sys.modules[_NNX].PytreeState() if _NNX in sys.modules else None
    if name == "torch.Size":
        return import_torch().Size(plain)
    if name == "torch.device":
        return import_torch().device(plain)
    if name == "torch.dtype" and isinstance(dtype := vars(import_torch()).get(plain), import_torch().dtype):
        return dtype
    if name == "torch.sparse":
        indices, data, shape, coalesced = plain
        return import_torch().sparse_coo_tensor(indices, data, shape, is_coalesced=coalesced, check_invariants=True)
    raise ValueError(f"unknown value type {name!r}")


def decode(node: Node, inner: Any) -> Any:
    """The value of an int, float, str, bytes, scalar or value node, whose `v` has been decoded as `inner`."""
    tag = node["t"]
    if tag == "int":
        return int(inner, 16)
    if tag == "float":
        return struct.unpack("<d", bytes.fromhex(inner))[0]
    if tag == "str":
        return bytes.fromhex(inner).decode("utf-32-le", "surrogatepass")
    if tag == "scalar":
        return np.frombuffer(bytearray.fromhex(inner), dtypes.numpy_dtype(node["dtype"])).reshape(())[()]
    if tag == "value":
        if node["class"] != "slice":
            check_arguments(inner)
        return build(node["class"], inner)
    return base64.b64decode(inner) if isinstance(inner, str) else inner.tobytes()


def check_arguments(value: Any) -> None:
    """A range or an empty array takes no room, and a constructor that iterates over it may take all there is."""
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            check_arguments(inner)
    elif isinstance(value, range) and value[_LONGEST_ARGUMENT:]:
        raise ValueError("a range is in the place of plain values")
    elif (
        isinstance(value, np.ndarray) and not value.nbytes and math.prod(filter(None, value.shape)) > _LONGEST_ARGUMENT
    ):
        raise ValueError("an empty array is in the place of plain values")
