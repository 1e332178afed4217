"""Tells from its bytes what a file is."""

from __future__ import annotations

import os
import re
from typing import IO

_HEAD_BYTES = 1024
_HDF5 = b"\x89HDF"
_AGAIN = "Download or copy it again."
_UNPACK = "Unpack it first."
# How a file starts -> what it is, and what to do about it.
_OTHERS = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer, and not the file that it stands for. Run `git lfs pull`.",
    rb"(\.\./|/)*(\.git/)?annex/objects/": "a git-annex pointer, and not the file itself. Run `git annex get`.",
    rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml.*?>\s*|<!--.*?-->\s*)*<(!doctype html|html|head|body|meta|title|script|h1|div)": (
        "an HTML page{title}, most likely an error or a login page that a download got in place of the file. "
        "Download it again from a direct link."
    ),
    rb"\s*<(\?xml|Error>)": "an XML document{title}, most likely a storage service's error. " + _AGAIN,
    rb"\x1f\x8b": "a gzip archive. " + _UNPACK,
    rb"BZh\d": "a bzip2 archive. " + _UNPACK,
    rb"\xfd7zXZ": "an xz archive. " + _UNPACK,
    rb"\x28\xb5\x2f\xfd": "a zstd archive. " + _UNPACK,
    rb"7z\xbc\xaf|Rar!": "a 7z or RAR archive. " + _UNPACK,
    rb"(?s).{257}ustar": "a tar archive. " + _UNPACK,
    _HDF5: "an HDF5 file. Read it with h5py.",
    rb"GGUF": "a GGUF model, which savegame does not read.",
    rb"(?s)\x08.\x12.(pytorch|tf2onnx|onnx)": "an ONNX model. Use the checkpoint that it was exported from.",
    rb"\x78[\x01\x5e\x9c\xda]": "a zlib stream, as joblib writes. Read it with the tool that wrote it.",
    rb"\x00+\Z": "filled with zeros at its start, as after a crash during a write. Use an earlier copy.",
}
# MessagePack has no mark. What flax writes starts with a dict's first name or with an array, inside any lists or dicts.
_MSGPACK = re.compile(
    rb"(?s)([\x91-\x9f]|[\x81-\x8f][\x00-\x7f])*"
    rb"(([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[ -~\xc2-\xf4]|(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93)"
)


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return head


def format_of(file: IO[bytes], size: int) -> str | None:
    """Return "zip", "npy", "safetensors", "pickle", "msgpack", "json" or None."""
    head = _head(file)
    if head[4:9] == b"\0\0\0\0{":  # first, since the length before it can look like anything
        return "safetensors"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    if _MSGPACK.match(head):
        return "msgpack"
    if re.match(rb"\(+[dlip]|\(*c[\w.]+\n[\w.]+\n|[\]}]q|\([KMJGX\]}]", head):  # protocols 0 and 1 have no mark
        file.seek(size - 1, os.SEEK_SET)
        stops = file.read(1) == b"."
        file.seek(0)
        if stops:
            return "pickle"
    return "json" if re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", head) else None


def is_hdf5(file: IO[bytes]) -> bool:
    return _head(file).startswith(_HDF5)


def identify(file: IO[bytes]) -> str | None:
    """Return what a file of a known but unreadable kind is and what to do about it, to follow "... is"."""
    head = _head(file)
    for start, text in _OTHERS.items():
        if re.match(start, head):
            title = re.search(rb"(?i)<(?:title|code)>([^<]{1,100})<", head)
            return text.format(title=f" ({title[1].decode(errors='replace').strip()!r})" if title else "")
    return None


def explain(file: IO[bytes]) -> str:
    """Return what any file that is no checkpoint is, to follow "... is"."""
    head = _head(file)
    if not head:
        return "empty: its write or download never began. " + _AGAIN
    if known := identify(file):
        return known
    if re.fullmatch(rb"[\t\r\n\x20-\x7e]+", head[:100]):
        return f"text, and not a checkpoint. It starts with {head[:100].decode()!r}."
    return (
        f"in no format that savegame knows: it starts with {head[:8].hex(' ')}. savegame reads torch.save files, "
        "pickles, safetensors, .npy, .npz, Stable-Baselines3 zips, flax's msgpack files and Orbax's folders."
    )
