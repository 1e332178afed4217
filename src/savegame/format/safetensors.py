"""The safetensors header, written and parsed here so that data can stream from staging and into live arrays."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from savegame.format import dtypes, limits

PART_KEY = "data"
_ALIGNMENT = 64


class Tensor(NamedTuple):
    """One tensor of a file. Offsets count from the end of the header."""

    key: str
    code: str
    shape: tuple[int, ...]
    start: int
    stop: int


def stored_as(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Return the code and shape in the file. A type that safetensors lacks gains a last dimension of bytes."""
    code = dtypes.safetensors_code(dtype)
    return (code, shape) if code else ("U8", (*shape, dtypes.item_bytes(dtype)))


def header(tensors: Iterable[Tensor]) -> bytes:
    """Return the length prefix and JSON header, padded so that the data starts aligned."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for key, code, shape, start, stop in tensors:
        entries[key] = {"dtype": code, "shape": shape, "data_offsets": (start, stop)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def header_length(prefix: bytes, file_bytes: int) -> int:
    """Return the length of the JSON header, from a file's first 8 bytes. Raise ValueError if it cannot be right."""
    length = int.from_bytes(prefix, "little")
    if len(prefix) != 8 or length > min(limits.HEADER_BYTES, file_bytes - 8):
        raise ValueError(f"its header claims {length} bytes in a file of {file_bytes}")
    return length


def parse(text: bytes, data_bytes: int) -> list[Tensor]:
    """Return the tensors in file order. Raise ValueError unless they cover the `data_bytes` exactly."""
    if limits.too_many_tokens(text):
        raise ValueError(f"its header has more than {limits.JSON_TOKENS:,} values")
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("its header is not JSON") from None
    if type(entries) is not dict:
        raise ValueError("its header is not a JSON object")
    entries.pop("__metadata__", None)
    tensors = [_tensor(key, entry) for key, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.start, tensor.stop))
    at = 0
    for tensor in tensors:
        if tensor.start != at:
            raise ValueError(f"tensor {tensor.key!r:.80} overlaps another or leaves a gap")
        at = tensor.stop
    if at != data_bytes:
        raise ValueError(f"its tensors take {at} bytes, but it holds {data_bytes}")
    return tensors


def _tensor(key: str, entry: Any) -> Tensor:
    try:
        code, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        size = dtypes.item_bytes(dtypes.NAME_OF_CODE[code])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"tensor {key!r:.80} has no valid dtype, shape and offsets") from None
    numbers = (*shape, start, stop)
    if len(shape) > limits.DIMENSIONS + 2 or any(type(n) is not int or not 0 <= n <= limits.COUNTER for n in numbers):
        raise ValueError(f"tensor {key!r:.80} has an impossible shape or offset")
    if stop - start != size * math.prod(shape):
        raise ValueError(f"the size of tensor {key!r:.80} does not fit its shape")
    return Tensor(key, code, shape, start, stop)
