"""Small immutable types, such as dates and dtypes. Each is saved as a name and a few plain arguments."""

from __future__ import annotations

import datetime
import decimal
import fractions
import math
import pathlib
import sys
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from savegame.arrays import import_torch
from savegame.format import dtypes, narrow
from savegame.state.objects.lineage import inherits, short_name

NANS = {"numpy.nan": np.nan, "math.nan": math.nan}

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
_NAMES = {id(cls): name for name, (cls, _, _) in _CODECS.items()}


_OF_TORCH = ("torch.Size", "torch.device", "torch.dtype")
OF_MANY = ("complex", "range", "slice", "timedelta", "fraction", "torch.Size", "torch.sparse", "torch.meta")


def is_value_class(cls: type) -> bool:
    return id(cls) in _NAMES or inherits(cls, [np.dtype]) or short_name(cls) in (*_OF_TORCH, "flax.PytreeState")


def is_scalar_type(cls: type) -> bool:
    """Return True for a class such as `np.float32`, which stands for a dtype."""
    return inherits(cls, (np.number, np.bool_)) and cls in np.sctypeDict.values()


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """Return the name and the arguments of a value of one of these types. Raises TypeError if it cannot be stored."""
    found = _name_and_plain(value)
    return found and (found[0], list(found[1]) if found[0] in OF_MANY else [found[1]])


def _name_and_plain(value: Any) -> tuple[str, Any] | None:
    cls, name = type(value), short_name(type(value))
    if id(cls) in _NAMES:
        return _NAMES[id(cls)], _CODECS[_NAMES[id(cls)]][1](value)
    if issubclass(cls, np.dtype):
        return "numpy.dtype", dtypes.numpy_name(value)
    if issubclass(cls, type) and is_scalar_type(value):
        return "numpy.type", dtypes.numpy_name(np.dtype(value))
    if name == "flax.PytreeState":  # it names a trace of this process
        return "nnx.PytreeState", None
    if name in _OF_TORCH:
        return name, value if name == "torch.Size" else str(value).removeprefix("torch.")
    if name in ("torch.Tensor", "torch.Parameter") and value.is_meta:  # a template, which has no elements to save
        return "torch.meta", [tuple(value.shape), value.dtype, value.requires_grad, name == "torch.Parameter"]
    if name == "torch.Tensor" and value.is_sparse:
        return "torch.sparse", [value._indices(), value._values(), tuple(value.shape), value.is_coalesced()]
    return None


def build(name: str, arguments: tuple[Any, ...]) -> Any:
    plain: Any = arguments if name in OF_MANY else arguments[0]
    if name != "slice":
        checked(arguments)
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
    if name == "torch.meta":
        torch, (shape, dtype, grad, is_parameter) = import_torch(), plain
        template = torch.empty(shape, dtype=dtype, device="meta")
        return torch.nn.Parameter(template, grad) if is_parameter else template.requires_grad_(grad)
    if name == "torch.sparse":
        indices, data, shape, coalesced = plain
        return import_torch().sparse_coo_tensor(indices, data, shape, is_coalesced=coalesced, check_invariants=True)
    raise ValueError(f"unknown value type {name!r}")


def checked(value: Any) -> Any:
    """Return the value, unless it holds a range or an empty array that a constructor would iterate over for ever."""
    unchecked, budget = [value], 1 << 20
    while unchecked:
        inner, budget = unchecked.pop(), budget - 1
        if isinstance(inner, dict | list | tuple) and budget > 0:
            unchecked += inner.values() if isinstance(inner, dict) else inner
        elif budget <= 0 or (isinstance(inner, range) and inner[_LONGEST_ARGUMENT:]):
            raise ValueError("a range or a cycle is in the place of plain values")
        elif (
            isinstance(inner, np.ndarray)
            and not inner.nbytes
            and math.prod(filter(None, inner.shape)) > _LONGEST_ARGUMENT
        ):
            raise ValueError("an empty array is in the place of plain values")
    return value
