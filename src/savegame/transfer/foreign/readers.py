"""One reader for each format. They raise ValueError, EOFError and the like for a file that is damaged."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from savegame.errors import UnsupportedValueError
from savegame.format import dtypes, safetensors
from savegame.format.leaves import import_torch
from savegame.transfer.foreign import pickles, torch_values
from savegame.transfer.foreign.numpy_values import Convert
from savegame.transfer.foreign.pickles import Call, Persistent
from savegame.transfer.foreign.torch_values import StorageId
from savegame.transfer.foreign.values import Converter

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_CHUNK_BYTES = 16 << 20


def _read_bytes(file: Any, count: int) -> np.ndarray:
    data = np.empty(count, np.uint8)
    for start in range(0, count, _CHUNK_BYTES):
        part = data[start : start + _CHUNK_BYTES]
        if file.readinto(part.data) != part.size:
            raise EOFError
    return data


def _convert(description: Any, storage: Callable[[StorageId], np.ndarray] | None = None) -> Any:
    def outside(key: Any) -> Any:
        if storage is None:
            raise ValueError("it refers to data outside the file. Is it one part of an unpacked torch.save file?")
        if type(key) is tuple and key[0] == "module":  # the old format adds the source text to a module's class
            return key[1]
        found = StorageId.parse(key)
        return found.elements(storage(found))

    return Converter(outside, {"torch.storage:_load_from_bytes": _embedded_storage})(description)


def _embedded_storage(call: Call, convert: Convert) -> Any:
    """Plain `pickle` stores a tensor's data as a whole file of the old format."""
    data = convert(call.args[0])
    return read_pickle(io.BytesIO(data), len(data))


def read_pickle(file: IO[bytes], size: int) -> Any:
    """A pickle, a list for several in a row, or what `torch.save` wrote before version 1.6."""
    first = pickles.describe(file, size)
    if type(first) is int and first == _TORCH_MAGIC:
        return _read_old_torch(file, size)
    found = [_convert(first)]
    while file.tell() < size:
        found.append(_convert(pickles.describe(file, size)))
    return found[0] if len(found) == 1 else found


def _read_old_torch(file: IO[bytes], size: int) -> Any:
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
        data[key] = _read_bytes(file, declared[key].nbytes)
    return _convert(description, lambda found: data[found.key])


def torch_prefix(archive: zipfile.ZipFile) -> str | None:
    """The folder inside an archive that `torch.save` or `torch.jit.save` wrote; None for other archives."""
    names = set(archive.namelist())
    prefixes = (name.removesuffix("data.pkl") for name in names if name.partition("/")[2] == "data.pkl")
    return next((p for p in prefixes if {f"{p}version", f"{p}.data/version"} & names), None)


def read_torch(archive: zipfile.ZipFile, prefix: str) -> Any:
    members = {info.filename.removeprefix(prefix): info for info in archive.infolist()}
    if not members["data.pkl"].CRC:  # torch can be told to write no checksums
        for info in members.values():
            del info.CRC
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise UnsupportedValueError("it was written on a big-endian machine, and only torch.load converts those")
    data: dict[str, np.ndarray] = {}

    def storage(found: StorageId) -> np.ndarray:
        if found.key not in data:
            if (info := members.get(f"data/{found.key}")) is None:
                raise ValueError(f"storage {found.key} is missing")
            with archive.open(info) as file:
                data[found.key] = _read_bytes(file, info.file_size)
        return data[found.key]

    text = archive.read(members["data.pkl"])
    return _convert(pickles.describe(io.BytesIO(text), len(text)), storage)


def read_npy(file: IO[bytes], size: int) -> Any:
    layout: Any = np.lib.format
    version = layout.read_magic(file)
    _, _, element = (layout.read_array_header_1_0 if version == (1, 0) else layout.read_array_header_2_0)(file)
    if element.hasobject:
        return _convert(pickles.describe(file, size))
    file.seek(0)
    return layout.read_array(file, allow_pickle=False)


def read_safetensors(file: IO[bytes], size: int) -> dict[str, Any]:
    length = safetensors.header_length(file.read(8), size)
    text = file.read(length)
    layout = safetensors.parse(text, size - 8 - length)
    torch, tensors = import_torch(), {}
    for key, code, shape, start, stop in layout:
        dtype = getattr(torch, dtypes.NAME_OF_CODE[code], None)
        if dtype is None:
            raise UnsupportedValueError(f"torch {torch.__version__} has no dtype for {code}; a newer torch reads it")
        tensors[key] = torch_values.from_bytes(_read_bytes(file, stop - start), dtype).reshape(shape)
    # Of tied weights, the stock `save_model` writes one and notes the other names.
    for name, kept in (json.loads(text).get("__metadata__") or {}).items():
        if name not in tensors and name != "format" and kept in tensors:
            tensors[name] = tensors[kept]
    return tensors
