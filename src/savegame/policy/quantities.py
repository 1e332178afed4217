"""Sizes, durations, counts and lists of names as people type them."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def count(value: Any, name: str, *, least: int = 1) -> int:
    """Return a whole number as an int, or raise an error about `name`. `1e6` counts, since configs are full of them."""
    if type(value) is not int:
        value = scalar(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a whole number, not {value!r}")
        if not math.isfinite(value) or value != math.floor(value):
            raise ValueError(f"{name} must be a whole number, not {value!r}")
        value = math.floor(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def scalar(value: Any) -> Any:
    """Return the Python number in a NumPy scalar, or in an array or tensor of one element. Leave all else as it is."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (2,))) == 1:
        return value.item()
    return value


def names(value: Any, name: str) -> tuple[str, ...]:
    """Return one name or several as a tuple, or raise an error about `name`."""
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(text, str) for text in found):
        raise TypeError(f"{name} must be a name or a list of names, not {value!r:.80}")
    return found


def size(value: Any, name: str, *, least: int = 1) -> int:
    """Return bytes, from a number or from text such as "50 GB" (powers of 1000) or "1.5GiB" (powers of 1024)."""
    if not isinstance(value, str):
        return count(value, name, least=least)
    match = re.fullmatch(rf"\s*({_NUMBER}(?:e\+?\d+)?)\s*(?:([kmgtp])(i?)b?|b|bytes?)?\s*", value.lower(), re.ASCII)
    if match:
        nbytes = float(match[1]) * (1024 if match[4] else 1000) ** ("kmgtp".index(match[3]) + 1 if match[3] else 0)
        if math.isfinite(nbytes) and (match[3] or nbytes.is_integer()):  # "1.5" has lost its unit
            return count(round(nbytes), name, least=least)
    raise ValueError(f'{name} must be a size such as "50GB" or "1.5 GiB", not {value!r}')


def seconds(value: str | timedelta, name: str) -> float:
    """Return seconds, from a timedelta or from text such as "30s", "10 min" or "2h30m"."""
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif not isinstance(value, str):
        raise TypeError(f'{name} must be a timedelta or a duration such as "30s", not {value!r}')
    else:
        term = rf"{_NUMBER}\s*([a-z]+)\s*"
        terms = re.findall(term, value.lower(), re.ASCII)
        whole = re.fullmatch(rf"\s*(?:{term})+", value.lower(), re.ASCII)
        # "10M" is as likely to mean ten million steps as ten minutes.
        if not whole or any(unit not in _SECONDS for _, unit in terms) or re.fullmatch(r"[\s\d.]+M\s*", value):
            raise ValueError(
                f'{name} must be a duration such as "30s", "10min" or "2h30m", not {value!r}. Give steps as an int.'
            )
        total = sum(float(number) * _SECONDS[unit] for number, unit in terms)
    if not 0 < total < math.inf:
        raise ValueError(f"{name} must be a duration above zero, not {value!r}")
    return total


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(nbytes) < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


def format_duration(total: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if total >= length * 0.9995:
            return f"{total / length:.3g} {unit}"
    return f"{total * 1000:.3g} ms"
