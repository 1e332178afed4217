"""Element types: their names in a manifest, their sizes and their safetensors codes."""

from __future__ import annotations

import json
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from savegame.format import narrow

# name -> (bytes per element, safetensors code). Types without a code are stored as bytes.
_KNOWN: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "int8": (1, "I8"),
    "uint16": (2, "U16"),
    "int16": (2, "I16"),
    "uint32": (4, "U32"),
    "int32": (4, "I32"),
    "uint64": (8, "U64"),
    "int64": (8, "I64"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float32": (4, "F32"),
    "float64": (8, "F64"),
    **dict.fromkeys(narrow.ONE_BYTE, (1, None)),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float4_e2m1fn_x2": (1, None),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
}
NAME_OF_CODE = {code: name for name, (_, code) in _KNOWN.items() if code}


def is_known(name: str) -> bool:
    return name in _KNOWN


def safetensors_code(name: str) -> str | None:
    return _KNOWN.get(name, (0, None))[1]


def item_bytes(name: str) -> int:
    return _KNOWN[name][0] if name in _KNOWN else numpy_dtype(name).itemsize


@lru_cache(maxsize=256)
def numpy_name(dtype: np.dtype[Any]) -> str:
    """Return a common type's plain name, and for any other its `.npy` description as JSON text."""
    if dtype.isnative and dtype.name in _KNOWN:
        return dtype.name
    if dtype.hasobject or dtype.isbuiltin == 2 or dtype.kind not in "biufcmMSUV":
        raise TypeError(f"arrays of dtype {dtype} cannot be stored")
    return json.dumps(np.lib.format.dtype_to_descr(dtype))


@lru_cache(maxsize=256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the type that `numpy_name` gave this name. Raise TypeError unless it is plain data."""
    if name in _KNOWN:
        extension = getattr(sys.modules.get("ml_dtypes"), name, None)
        return np.dtype(extension or name)
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(_description(json.loads(name)))
    if dtype.hasobject or dtype.subdtype or dtype.kind not in "biufcmMSUV":
        raise TypeError(f"{name} is not a plain element type")
    return dtype


def _description(parsed: Any) -> Any:
    """Undo JSON's turning of a structured description's tuples into lists."""
    if isinstance(parsed, str):
        return parsed
    return [
        (name if isinstance(name, str) else tuple(name), _description(inner), *map(tuple, shape))
        for name, inner, *shape in parsed
    ]


# name -> (bytes per real number, the lowest bit pattern without its sign that is infinity or NaN)
_NON_FINITE_FROM = {
    "float8_e4m3fn": (1, 0x7F),
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3": (1, 0x78),
    "float8_e3m4": (1, 0x70),
    "float16": (2, 0x7C00),
    "complex32": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F800000),
    "complex64": (4, 0x7F800000),
    "float64": (8, 0x7FF0 << 48),
    "complex128": (8, 0x7FF0 << 48),
}


def can_be_nan(name: str) -> bool:
    return name in _NON_FINITE_FROM or name.endswith("fnuz")


def all_finite(name: str, data: np.ndarray) -> bool:
    """Return True if raw bytes of this type hold no NaN or infinity.

    This takes two integer reductions, and no temporary array.
    """
    if name.endswith("fnuz"):  # the pattern of minus zero is their NaN
        return not data.size or int(data.view(np.int8).min()) > -128
    if name not in _NON_FINITE_FROM or not data.size:
        return True
    width, first = _NON_FINITE_FROM[name]
    sign = 1 << (8 * width - 1)
    return int(data.view(f"i{width}").max()) < first and int(data.view(f"u{width}").max()) < sign + first


def count_nonfinite(name: str, data: np.ndarray) -> tuple[int, int]:
    """Count the numbers in raw bytes of this type that are not finite, and those of them that are NaN."""
    if name.endswith("fnuz"):
        return (count := int(np.count_nonzero(data.view(np.int8) == -128))), count
    width, first = _NON_FINITE_FROM[name]
    magnitudes = data.view(f"u{width}") & ((1 << (8 * width - 1)) - 1)
    return int(np.count_nonzero(magnitudes >= first)), int(np.count_nonzero(magnitudes > first))
