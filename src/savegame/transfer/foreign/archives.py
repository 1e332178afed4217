"""Zip archives: whether one can be unpacked, and those that torch writes."""

from __future__ import annotations

import io
import zipfile
from typing import Any

import numpy as np

from savegame.errors import UnsupportedValueError
from savegame.state.objects.records import Record
from savegame.transfer.foreign import pickles, readers
from savegame.transfer.foreign.reading import Reading
from savegame.transfer.foreign.torch_values import StorageId

CONSTANTS = "CONSTANTS"  # as TorchScript's code calls them
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_MOST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_ENCRYPTED = 1
_BOOKKEEPING = ("version", "byteorder", ".format_version", ".storage_alignment", ".data/")
_SCRIPT_PARTS = {
    "code/": "its TorchScript code",
    "bytecode.pkl": "its TorchScript code",
    "traced_inputs": "the inputs that it was traced with",
}
# A member that marks another of torch's formats -> the writer, and the call that reads it.
_OTHER_FORMATS = {
    "archive_format": ("torch.export", "torch.export.load(FILE).state_dict"),
    "serialized_exported_program.json": ("torch.export", "torch.export.load(FILE).state_dict"),
    ".data/extern_modules": ("torch.package", "torch.package.PackageImporter(FILE)"),
}


def unpacked_size(archive: zipfile.ZipFile, size: int) -> int:
    """Return the members' total size, or raise if one cannot be unpacked. `size` is that of the archive."""
    for info in archive.infolist():
        if info.flag_bits & _ENCRYPTED:
            raise UnsupportedValueError("it is encrypted. Unpack it first.")
        if info.compress_type not in _METHODS:
            raise UnsupportedValueError(f"it is compressed by zip method {info.compress_type}. Unpack it first.")
        growth = _MOST_GROWTH.get(info.compress_type)
        if info.compress_size > size or (growth and info.file_size > growth * info.compress_size):
            raise ValueError(f"the size of {info.filename} is impossible")
    return sum(info.file_size for info in archive.infolist())


def torch_prefix(archive: zipfile.ZipFile) -> str | None:
    """Return the folder inside an archive of `torch.save` or `torch.jit.save`, or None for another tool's archive."""
    names = set(archive.namelist())
    for name in sorted(names):
        folder, _, member = name.partition("/") if "/" in name else ("", "", name)
        prefix = folder and f"{folder}/"
        if not {f"{prefix}version", f"{prefix}.data/version"} & names:
            continue
        if member == "data.pkl" and prefix:
            return prefix
        if member in _OTHER_FORMATS:
            writer, call = _OTHER_FORMATS[member]
            raise UnsupportedValueError(
                f"it was written by {writer}, whose files savegame does not read. If you trust it, open it with {call}."
            )
    return None


def read_torch(archive: zipfile.ZipFile, prefix: str, reading: Reading) -> Any:
    """Read what `torch.save` or `torch.jit.save` wrote into the folder `prefix` of an archive."""
    members = {info.filename.removeprefix(prefix): info for info in archive.infolist()}
    if not members["data.pkl"].CRC:  # torch can be told to write no checksums
        for info in members.values():
            del info.CRC
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise UnsupportedValueError("it was written on a big-endian machine, and only torch.load converts those")
    data: dict[str, np.ndarray] = {}

    def read(part: str) -> Any:
        """Read the pickle `part.pkl`, whose storages are in the folder `part`."""

        def storage(found: StorageId) -> np.ndarray:
            name = f"{part}/{found.key}"
            if name not in data:
                if name not in members:
                    raise ValueError(f"storage {found.key} is missing")
                with archive.open(members[name]) as file:
                    data[name] = readers.read_bytes(file, members[name].file_size)
            return data[name]

        text = archive.read(members.pop(f"{part}.pkl"))
        return readers.convert(pickles.describe(io.BytesIO(text), len(text)), reading, storage)

    tree = read("data")
    # Freezing moves every weight here, and tracing each tensor that is no parameter or buffer.
    if isinstance(tree, Record) and "constants.pkl" in members and (constants := read("constants")):
        name = CONSTANTS
        while name in vars(tree):
            name += "_"
        vars(tree)[name] = {f"c{index}": value for index, value in enumerate(constants)}
    for name, info in members.items():
        if info.file_size and name not in data and not name.startswith(_BOOKKEEPING):
            reading.leave_out(next((text for start, text in _SCRIPT_PARTS.items() if name.startswith(start)), name))
    return tree
