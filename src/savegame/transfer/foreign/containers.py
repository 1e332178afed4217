"""Files, zip archives and folders: picks each one's reader, and names the file in any error."""

from __future__ import annotations

import base64
import collections
import errno
import io
import json
import logging
import os
import pickle
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedValueError
from savegame.format import names
from savegame.store import catalog, durable
from savegame.transfer.foreign import readers, sniff

log = logging.getLogger("savegame")

# Beside other files, one that is named like this must be readable. Any other that is not is passed over.
_SUFFIX = re.compile(
    r"(\.(safetensors|bin)\.index\.json|\.pth\.tar|\.(pt|pth|ckpt|bin|safetensors|np[yz]|pkl|zip|json))$"
)
_TEXT = re.compile(r"\.(ya?ml|toml)$|^_stable_baselines3_version$|^system_info\.txt$")
_FORMATS = {"zip": "zip archive", "npy": ".npy file", "safetensors": "safetensors file", "json": "JSON file"}
_DEEPEST_ARCHIVE = 3
_SKIPPED: Any = object()
# What a reader may raise on bytes that make no sense.
_MALFORMED = (
    *(ArithmeticError, AssertionError, AttributeError, EOFError, LookupError, RuntimeError, SyntaxError, TypeError),
    *(ValueError, pickle.PickleError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def is_savegame(path: Path) -> bool:
    """Whether this is a run or a checkpoint. Other tools write a manifest.json too."""
    if not path.is_dir():
        return False
    folders = [path.name, *os.listdir(path)]
    if catalog.RUN_ID in folders or any(names.commit_in(name) is not None for name in folders):
        return True
    manifest = path / names.MANIFEST
    return not manifest.is_symlink() and b"savegame" in (durable.read_small(manifest) or b"")[:256]


@contextmanager
def _reading(where: str, kind: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{where}: {error}") from None
    except (*_MALFORMED, MemoryError, OSError) as error:
        if (
            isinstance(error, OSError) and error.errno != errno.EINVAL
        ):  # a damaged archive can ask for a negative offset
            raise
        problem = str(error) or type(error).__name__
        if isinstance(error, EOFError | struct.error) or "truncated" in problem or problem == "File is not a zip file":
            problem = "it ends too early, as after an interrupted write or download"
        elif isinstance(error, MemoryError):
            problem = "it asks for more memory than there is"
        elif isinstance(error, RecursionError):
            problem = "it nests too deeply"
        raise CorruptCheckpointError(
            f"{where} is a damaged {_FORMATS.get(kind, kind)}: {problem:.300}. Use another copy of it.", file=where
        ) from error


def read_file(path: Path, *, among_others: bool = False) -> Any:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if sniff.format_of(file, size) == "json" and (index := _index_in(file)):
            return _read_shards(path, index)
        if among_others:
            return _read_member(file, size, path.name, str(path), 0)
        return _read(file, size, str(path), 0)


def _read(file: IO[bytes], size: int, where: str, depth: int) -> Any:
    kind = sniff.format_of(file, size)
    if kind is None or kind == "json":
        raise CorruptCheckpointError(f"{where} is {sniff.explain(file)}", file=where)
    with _reading(where, kind):
        if kind == "zip":
            return _read_zip(file, where, depth)
        read = {"npy": readers.read_npy, "safetensors": readers.read_safetensors, "pickle": readers.read_pickle}
        return read[kind](file, size)


def _read_member(file: IO[bytes], size: int, name: str, where: str, depth: int) -> Any:
    """A file among others, which may also be a configuration, or of no interest."""
    kind = sniff.format_of(file, size)
    if _TEXT.search(name):
        return file.read().decode(errors="replace")
    if kind == "json" and (name.endswith(".json") or name == "data"):
        with _reading(where, kind):
            return json.loads(file.read())
    if _SUFFIX.search(name) or kind not in (None, "json"):
        return _read(file, size, where, depth)
    log.info("%s is not part of a checkpoint, and was not read.", where)
    return _SKIPPED


def _keys(files: Iterable[str]) -> dict[str, str]:
    """Each file's key: its name without the suffix, unless another file would get the same."""
    stems = {name: _SUFFIX.sub("", name) or name for name in files}
    uses = collections.Counter(stems.values())
    return {name: stem if uses[stem] == 1 else name for name, stem in stems.items()}


def _read_zip(file: IO[bytes], where: str, depth: int) -> Any:
    if depth > _DEEPEST_ARCHIVE:
        raise RecursionError
    with zipfile.ZipFile(file) as archive:
        if (prefix := readers.torch_prefix(archive)) is not None:
            with _reading(where, "torch.save file"):
                return readers.read_torch(archive, prefix)
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
        if any(name.endswith("/data/0") for name in members):
            raise ValueError("it has the storages of a torch.save file, but not the rest")
        tree = {}
        for name, key in _keys(members).items():
            size = archive.getinfo(name).file_size
            with archive.open(name) as member:
                # Going back in a member means reading it again, which a nested archive would do for each tensor.
                inner = io.BytesIO(member.read()) if sniff.format_of(member, size) == "zip" else member
                value = _read_member(inner, size, name, f"{where}: {name}", depth + 1)
                if value is not _SKIPPED:
                    member.read()  # the checksum is compared at the end
                    tree[key] = value
        if members and not tree:
            raise CorruptCheckpointError(f"{where} is a zip archive with no checkpoint in it: {_some(members)}.")
        if "_stable_baselines3_version" in tree and isinstance(tree.get("data"), dict):
            tree["data"] = {name: _sb3_value(value) for name, value in tree["data"].items()}
        return tree


def _sb3_value(value: Any) -> Any:
    if not isinstance(value, dict) or ":serialized:" not in value:
        return value
    data = base64.b64decode(value[":serialized:"])
    return readers.read_pickle(io.BytesIO(data), len(data))


def _index_in(file: IO[bytes]) -> dict[str, str] | None:
    """Which shard holds each tensor, if this JSON file is the index of a sharded model."""
    found = None
    if b'"weight_map"' in file.read(1 << 20):
        file.seek(0)
        with _reading(str(file.name), "json"):
            found = json.loads(file.read())
    file.seek(0)
    index = found.get("weight_map") if isinstance(found, dict) else None
    return index if isinstance(index, dict) and all(type(shard) is str for shard in index.values()) else None


def _read_shards(path: Path, index: dict[str, str]) -> dict[str, Any]:
    shards = {}
    for name in dict.fromkeys(index.values()):
        if name != os.path.basename(name):
            raise CorruptCheckpointError(f"{path} names the shard {name!r}, which is not in its own folder.")
        if not (path.parent / name).is_file():
            raise CorruptCheckpointError(f"{path} names the shard {name}, which is missing. Copy the whole folder.")
        with (path.parent / name).open("rb") as file:
            shards[name] = _read(file, os.fstat(file.fileno()).st_size, str(path.parent / name), 0)
    for key, name in index.items():
        if not isinstance(shards[name], dict) or key not in shards[name]:
            raise CorruptCheckpointError(f"{path} places {key} in {name}, which does not hold it.")
    return {key: shards[name][key] for key, name in index.items()}


def listing(folder: Path) -> dict[str, Path]:
    """A folder's files and folders by key. An index stands for its shards; links to folders are not followed."""
    found = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    if any(path.suffix == ".distcp" for path in found):
        raise UnsupportedValueError(
            f"{folder} was written by torch.distributed.checkpoint. Convert it first: "
            "python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE"
        )
    shards: set[str] = set()
    for path in found:
        if path.name.endswith(".index.json"):
            with path.open("rb") as file:
                shards.update((_index_in(file) or {}).values())
    wanted = [
        path.name
        for path in found
        if path.name not in shards
        and (not path.is_symlink() if path.is_dir() else path.is_file() or _SUFFIX.search(path.name))
    ]
    return {key: folder / name for name, key in _keys(wanted).items()}


def read_folder(folder: Path, only: Collection[str] | None = None) -> dict[str, Any]:
    """`only` limits the keys that are read."""
    tree = _read_folder(folder, only)
    if not tree:
        raise CheckpointNotFoundError(f"{folder} holds no checkpoint. Its files: {_some(os.listdir(folder))}.")
    return tree


def _read_folder(folder: Path, only: Collection[str] | None = None) -> dict[str, Any]:
    tree = {}
    for key, path in listing(folder).items():
        if only is not None and key not in only:
            continue
        if is_savegame(path):
            log.warning("%s was written by savegame, and is left out. Read it with savegame.load().", path)
        elif path.is_dir():
            tree.update({key: inner} if (inner := _read_folder(path)) else {})
        elif not path.is_file():
            raise CorruptCheckpointError(f"{path} is a link to a file that is missing.", file=str(path))
        elif (value := read_file(path, among_others=True)) is not _SKIPPED:
            tree[key] = value
    return tree


def _some(files: list[str]) -> str:
    return ", ".join(sorted(files)[:10]) + (", ..." if len(files) > 10 else "") or "none"
