"""Element types that NumPy lacks, widened to types that it has. No value changes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class _Float(NamedTuple):
    """The bit layout of one narrow floating-point type."""

    exponent_bits: int
    mantissa_bits: int
    least_exponent: int
    nans: tuple[int, ...] | None = None  # their bit patterns; None if the highest exponent is special, as in IEEE 754


_FLOATS = {
    "float4_e2m1fn": _Float(2, 1, 0, ()),
    "float6_e2m3fn": _Float(2, 3, 0, ()),
    "float6_e3m2fn": _Float(3, 2, -2, ()),
    "float8_e3m4": _Float(3, 4, -2),
    "float8_e4m3": _Float(4, 3, -6),
    "float8_e5m2": _Float(5, 2, -14),
    "float8_e4m3fn": _Float(4, 3, -6, (127, 255)),
    "float8_e4m3fnuz": _Float(4, 3, -7, (128,)),
    "float8_e4m3b11fnuz": _Float(4, 3, -10, (128,)),
    "float8_e5m2fnuz": _Float(5, 2, -15, (128,)),
    "float8_e5m3fnu": _Float(5, 3, -14, (255,)),
}
_INTEGERS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (1, 2, 4)}
ONE_BYTE = (*_FLOATS, *_INTEGERS, "float8_e8m0fnu")  # each element takes the low bits of a byte
DTYPES = ("bfloat16", *ONE_BYTE)


def as_numpy(raw: np.ndarray, dtype: str) -> np.ndarray:
    """Return raw elements as a type that NumPy has. Narrow floats become float32, and narrow integers take 8 bits."""
    if dtype == "bfloat16":
        return np.asarray(raw.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    if dtype in ONE_BYTE:
        return np.asarray(values_of(dtype)[raw.view(np.uint8)])
    return raw.view(dtype)


def values_of(dtype: str) -> np.ndarray:
    """Return the value of each of the 256 bytes."""
    patterns = np.arange(256)
    if dtype in _INTEGERS:
        span = 1 << _INTEGERS[dtype]
        if dtype.startswith("u"):
            return (patterns % span).astype(np.uint8)
        return ((patterns + span // 2) % span - span // 2).astype(np.int8)
    if dtype == "float8_e8m0fnu":
        return np.where(patterns == 255, np.nan, 2.0 ** (patterns - 127)).astype(np.float32)
    exponent_bits, mantissa_bits, least_exponent, nans = _FLOATS[dtype]
    exponent, fraction = (patterns >> mantissa_bits) % (1 << exponent_bits), patterns / (1 << mantissa_bits) % 1
    values = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 1 + least_exponent)
    if nans is None:
        values = np.where(exponent == (1 << exponent_bits) - 1, np.where(fraction == 0, np.inf, np.nan), values)
    values[list(nans or ())] = np.nan
    return np.asarray(np.where(patterns >> (exponent_bits + mantissa_bits) & 1, -values, values), np.float32)
