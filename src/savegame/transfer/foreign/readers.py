"""One reader for each format. They raise ValueError, EOFError and the like for a file that is damaged."""

from __future__ import annotations

import importlib.util
import io
import json
import math
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from savegame.arrays import import_torch
from savegame.errors import UnsupportedValueError
from savegame.format import dtypes, limits, safetensors
from savegame.policy.quantities import format_size
from savegame.transfer.foreign import pickles, torch_values
from savegame.transfer.foreign.numpy_values import Convert, dtype_named
from savegame.transfer.foreign.pickles import Persistent, PickledCall
from savegame.transfer.foreign.reading import Reading, check_memory
from savegame.transfer.foreign.torch_values import StorageId
from savegame.transfer.foreign.values import Converter

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_CHUNK_BYTES = 16 << 20
_SPACE = re.compile(r"\s*")


def read_bytes(file: Any, count: int) -> np.ndarray:
    data = np.empty(count, np.uint8)
    for start in range(0, count, _CHUNK_BYTES):
        part = data[start : start + _CHUNK_BYTES]
        if file.readinto(part.data) != part.size:
            raise EOFError
    return data


def convert(description: Any, reading: Reading, storage: Callable[[StorageId], np.ndarray] | None = None) -> Any:
    """Turn a pickle's description into values. `storage` gives the bytes of a torch storage that it refers to."""

    def outside(key: Any) -> Any:
        if storage is None:
            raise UnsupportedValueError(
                "it refers to data outside the file. If it is one part of an unpacked torch.save file, use that file."
            )
        if type(key) is tuple and key[0] == "module":  # the old format adds the source text to a module's class
            return key[1]
        found = StorageId.parse(key)
        return found.elements(storage(found))

    return Converter(reading, outside, {"torch.storage:_load_from_bytes": _embedded_storage})(description)


def _embedded_storage(call: PickledCall, convert: Convert) -> Any:
    """Read a tensor's data from a plain pickle, which holds it as a whole file of torch's old format."""
    return read_inner_pickle(convert(call.args[0]), convert.reading)


def read_inner_pickle(data: bytes, outer: Reading) -> Any:
    return read_pickle(io.BytesIO(data), Reading(outer.where, len(data), outer.left_out))


def read_pickle(file: IO[bytes], reading: Reading) -> Any:
    """Read a pickle, several in a row as a list, or what `torch.save` wrote before version 1.6."""
    check_memory(reading.size)
    first = pickles.describe(file, reading.size)
    if type(first) is int and first == _TORCH_MAGIC:
        return _read_old_torch(file, reading)
    found = [convert(first, reading)]
    while file.tell() < reading.size:
        found.append(convert(pickles.describe(file, reading.size), reading))
    return found[0] if len(found) == 1 else found


def _read_old_torch(file: IO[bytes], reading: Reading) -> Any:
    """Read on after the magic number: two pickles of header, the object, the storages' keys and their bytes."""
    size = reading.size
    _version, _system = pickles.describe(file, size), pickles.describe(file, size)
    referred: list[Persistent] = []
    description = pickles.describe(file, size, referred)
    ids = (StorageId.parse(found.key) for found in referred if found.key[0] == "storage")
    declared, data = {found.key: found for found in ids}, {}
    for key in pickles.describe(file, size):
        if len(prefix := file.read(8)) < 8 or declared[key].nbytes > size - file.tell():
            raise EOFError
        if int.from_bytes(prefix, "little") != declared[key].count:
            raise ValueError(f"storage {key} is not of its declared size")
        data[key] = read_bytes(file, declared[key].nbytes)
    _leave_out_rest(file, reading, "object")
    return convert(description, reading, lambda found: data[found.key])


def _leave_out_rest(file: IO[bytes], reading: Reading, noun: str) -> None:
    if rest := reading.size - file.tell():
        reading.leave_out(f"{format_size(rest)} after its first {noun}")


def read_npy(file: IO[bytes], reading: Reading) -> Any:
    layout: Any = np.lib.format
    version = layout.read_magic(file)
    if version[0] > 3:
        raise UnsupportedValueError(f"it is of .npy version {version[0]}, which is newer than savegame knows.")
    read_header = layout.read_array_header_1_0 if version == (1, 0) else layout.read_array_header_2_0
    most = 1 << 20  # NumPy's own limit refuses a dtype with a few hundred fields
    shape, _, element = read_header(file, max_header_size=most)
    if not element.hasobject and math.prod(shape) * element.itemsize > reading.size - file.tell():
        raise EOFError
    check_memory(reading.size)
    if element.hasobject:
        value = convert(pickles.describe(file, reading.size), reading)
    else:
        file.seek(0)
        value = layout.read_array(file, allow_pickle=False, max_header_size=most)
    _leave_out_rest(file, reading, "array")
    return value


def read_safetensors(file: IO[bytes], reading: Reading) -> dict[str, Any]:
    """Read a safetensors file as tensors, or as NumPy arrays where torch is not installed."""
    length = safetensors.header_length(file.read(8), reading.size)
    text = file.read(length)
    if limits.too_many_tokens(text):
        raise UnsupportedValueError(f"its header is past the limit of {limits.JSON_TOKENS:,} values.")
    entries = json.loads(text)
    metadata = entries.pop("__metadata__", None) or {}
    for key, entry in entries.items():
        if entry["dtype"] not in dtypes.NAME_OF_CODE and re.fullmatch(r"[A-Z]+\d\w*", entry["dtype"]):
            raise UnsupportedValueError(
                f"{key} has the safetensors dtype {entry['dtype']}, which is newer than those that savegame reads. "
                "Open the file with safetensors.torch.load_file()."
            )
    layout = safetensors.parse(text, reading.size - 8 - length)
    check_memory(reading.size)
    build = _tensor if importlib.util.find_spec("torch") else _array
    tensors = {
        key: build(read_bytes(file, stop - start), code).reshape(shape) for key, code, shape, start, stop in layout
    }
    for name, value in metadata.items():
        if name == "format":
            continue
        if name not in tensors and value in tensors:  # of tied weights, `save_model` writes one and notes the others
            tensors[name] = tensors[value]
        else:
            reading.leave_out(f"the metadata {name!r}")
    return tensors


def _tensor(data: np.ndarray, code: str) -> Any:
    torch = import_torch()
    dtype = getattr(torch, dtypes.NAME_OF_CODE[code], None)
    if dtype is None:
        raise UnsupportedValueError(f"torch {torch.__version__} has no dtype for {code}; a newer torch reads it")
    return torch_values.from_bytes(data, dtype)


def _array(data: np.ndarray, code: str) -> Any:
    return data.view(dtype_named(dtypes.NAME_OF_CODE[code]))


def read_json(file: IO[bytes], reading: Reading) -> Any:
    """Read a JSON value, or several in a row as a list, as in a log with one on each line."""
    check_memory(reading.size)
    text, decoder = file.read().decode("utf-8-sig").strip(), json.JSONDecoder()
    found, at = [], 0
    while at < len(text):
        value, at = decoder.raw_decode(text, at)
        found.append(value)
        space = _SPACE.match(text, at)
        at = space.end() if space else at
    return found[0] if len(found) == 1 else found
