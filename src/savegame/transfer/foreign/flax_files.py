"""The MessagePack files that `flax.serialization` writes. Neither flax nor JAX is imported."""

from __future__ import annotations

import math
from typing import IO, Any

import numpy as np

from savegame.errors import UnsupportedValueError
from savegame.transfer.foreign import numpy_values
from savegame.transfer.foreign.reading import Reading, check_memory, import_reader

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # flax's extension types
_CHUNKED = "__msgpack_chunked_array__"
# What flax and early releases of Orbax write in place of an array that they keep in another file.
_PLACEHOLDERS = ("//GDAPlaceholder:", "PLACEHOLDER://")


def read_msgpack(file: IO[bytes], reading: Reading) -> Any:
    """Return a tree of dicts and NumPy arrays, or a list for several in a row."""
    msgpack = import_reader("msgpack", "msgpack")
    check_memory(reading.size)

    def extension(code: int, data: bytes) -> Any:
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(data))
        if code not in (_ARRAY, _SCALAR):
            raise UnsupportedValueError(f"it has values of MessagePack's extension {code}, which flax does not write.")
        shape, name, content = msgpack.unpackb(data)
        array = numpy_values.filled(content, numpy_values.dtype_named(name), tuple(shape), "C")
        return array[()] if code == _SCALAR else array

    unpacker = msgpack.Unpacker(
        file, max_buffer_size=reading.size, strict_map_key=False, ext_hook=extension, object_hook=_mapping
    )
    found = []
    try:
        while unpacker.tell() < reading.size:
            found.append(unpacker.unpack())
            if not isinstance(found[-1], dict | list | np.ndarray):
                raise ValueError("other bytes follow its tree")
    except msgpack.OutOfData:
        raise EOFError from None
    return found[0] if len(found) == 1 else found


def _mapping(found: dict[Any, Any]) -> Any:
    """Return a dict as it is, or the array that it stands for: flax cuts one of over 1 GiB into a dict of chunks."""
    for key, value in found.items():
        if type(value) is str and value.startswith(_PLACEHOLDERS):
            raise UnsupportedValueError(
                f"the array {key!r} is kept outside this file. Restore the checkpoint with the library that wrote it."
            )
    if _CHUNKED not in found:
        return found
    shape, chunks = ([part[str(index)] for index in range(len(part))] for part in (found["shape"], found["chunks"]))
    if sum(chunk.size for chunk in chunks) != math.prod(shape):
        raise ValueError(f"the chunks of an array do not fit its shape {tuple(shape)}")
    return np.concatenate(chunks).reshape(shape)
