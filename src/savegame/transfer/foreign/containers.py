"""Files, zip archives and folders: picks each one's reader, and names the file in any error."""

from __future__ import annotations

import base64
import collections
import errno
import importlib.util
import io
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
from savegame.policy.quantities import format_size
from savegame.store import durable, search
from savegame.transfer.foreign import archives, conversions, flax_files, orbax_folders, readers, sniff
from savegame.transfer.foreign.reading import LeftOut, Reading, check_memory, some

# Beside other files, one that is named like this must be readable. Any other that is not is passed over.
_SUFFIX = re.compile(
    r"(\.(safetensors|bin)\.index\.json|\.pth\.tar|\.(pt|pth|ckpt|bin|safetensors|np[yz]|pkl|zip|json|msgpack))$"
)
_TEXT = re.compile(r"\.(ya?ml|toml)$|^_stable_baselines3_version$|^system_info\.txt$")
_FORMATS = {
    "zip": "zip archive",
    "npy": ".npy file",
    "safetensors": "safetensors file",
    "json": "JSON file",
    "msgpack": "msgpack file",
}
_DEEPEST_ARCHIVE = 3
_SKIPPED: Any = object()
# What a reader may raise on bytes that make no sense.
_MALFORMED = (
    *(ArithmeticError, AssertionError, AttributeError, EOFError, LookupError, RuntimeError, SyntaxError, TypeError),
    *(ValueError, pickle.PickleError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def is_savegame(path: Path) -> bool:
    """Return True for a run or a checkpoint of savegame. Other tools write a manifest.json too."""
    if not path.is_dir():
        return False
    if names.commit_in(path.name) is not None or search.is_run(path):
        return True
    manifest = path / names.MANIFEST
    return not manifest.is_symlink() and b"savegame" in (durable.read_small(manifest) or b"")[:256]


@contextmanager
def _explained(reading: Reading, kind: str) -> Iterator[None]:
    """Name the file in any error, and tell a damaged file from a valid one that cannot be read here."""
    where = reading.where
    try:
        yield
    except UnsupportedValueError as error:
        raise UnsupportedValueError(f"{where}: {error}") from None
    except MemoryError:
        raise UnsupportedValueError(
            f"{where} is too large for the memory that this process can use: it holds {format_size(reading.size)}, "
            "and is read whole. Open it on a machine with more, or raise the process's limit."
        ) from None
    except RecursionError:
        raise UnsupportedValueError(
            f"{where} nests more deeply than Python's recursion limit allows. sys.setrecursionlimit() raises it."
        ) from None
    except (*_MALFORMED, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # damage can ask for a negative offset
            raise
        problem = str(error) or type(error).__name__
        if isinstance(error, EOFError | struct.error):
            problem = "it ends too early, as after an interrupted write or download"
        raise CorruptCheckpointError(
            f"{where} is a damaged {_FORMATS.get(kind, kind)}: {problem:.300}. Use another copy of it.", file=where
        ) from error


def read_file(path: Path, left_out: LeftOut, *, among_others: bool = False) -> Any:
    """Read a file in whatever format it has. `among_others` is for a folder's file, which may give `_SKIPPED`."""
    with path.open("rb") as file:
        reading = Reading(str(path), os.fstat(file.fileno()).st_size, left_out)
        if not among_others and sniff.is_hdf5(file):
            raise CorruptCheckpointError(conversions.for_hdf5(path), file=str(path))
        if sniff.format_of(file, reading.size) == "json" and (index := _index_in(file)):
            return _read_shards(path, index, left_out)
        return _read_member(file, reading, path.name, 0) if among_others else _read(file, reading, 0)


def _read(file: IO[bytes], reading: Reading, depth: int) -> Any:
    kind = sniff.format_of(file, reading.size)
    if kind is None or kind == "json":
        raise CorruptCheckpointError(f"{reading.where} is {sniff.explain(file)}", file=reading.where)
    if kind == "zip":
        return _read_zip(file, reading, depth)
    read = {
        "npy": readers.read_npy,
        "safetensors": readers.read_safetensors,
        "pickle": readers.read_pickle,
        "msgpack": flax_files.read_msgpack,
    }
    with _explained(reading, kind):
        return read[kind](file, reading)


def _read_member(file: IO[bytes], reading: Reading, name: str, depth: int) -> Any:
    """Read a file of a folder or an archive. It may also be a configuration, or of no interest: `_SKIPPED`."""
    kind = sniff.format_of(file, reading.size)
    if _TEXT.search(name):
        with _explained(reading, "text file"):
            return file.read().decode(errors="replace")
    if kind == "json" and (name.endswith(".json") or name == "data"):
        with _explained(reading, kind):
            return readers.read_json(file, reading)
    if kind == "msgpack" and not importlib.util.find_spec("msgpack"):  # a model's folder may have it for flax too
        reading.leave_out("everything (to read it, run: pip install msgpack)")
        return _SKIPPED
    if _SUFFIX.search(name) or kind not in (None, "json"):
        return _read(file, reading, depth)
    return _SKIPPED


def _keys(files: Iterable[str]) -> dict[str, str]:
    """Return each file's key in the tree: its name without the suffix, unless another file would get the same."""
    stems = {name: _SUFFIX.sub("", name) or name for name in files}
    uses = collections.Counter(stems.values())
    return {name: stem if uses[stem] == 1 else name for name, stem in stems.items()}


def _read_zip(file: IO[bytes], reading: Reading, depth: int) -> Any:
    with _explained(reading, "zip"):
        if depth > _DEEPEST_ARCHIVE:
            raise UnsupportedValueError(f"it lies inside more than {_DEEPEST_ARCHIVE} archives. Unpack it first.")
        if not zipfile.is_zipfile(file):  # its table of contents comes last
            raise EOFError
        archive = zipfile.ZipFile(file)  # which holds nothing to close, since `file` is the caller's
        reading.size = archives.unpacked_size(archive, reading.size)
        check_memory(reading.size)
        prefix = archives.torch_prefix(archive)
    if (before := min((info.header_offset for info in archive.infolist()), default=0)) > 0:
        reading.leave_out(f"{format_size(before)} before its last archive")
    if prefix is None:
        return _read_members(archive, reading, depth)
    with _explained(reading, "torch.save file"):
        return archives.read_torch(archive, prefix, reading)


def _read_members(archive: zipfile.ZipFile, reading: Reading, depth: int) -> dict[str, Any]:
    """Read an archive that is not torch's as a dict of its files."""
    members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
    with _explained(reading, "zip"):
        if any(name.endswith("/data/0") for name in members):
            if any(name.endswith("/data.pkl") and name.count("/") > 1 for name in members):
                raise UnsupportedValueError("it holds an unpacked torch.save file. Use the file as torch wrote it.")
            raise ValueError("it has the storages of a torch.save file, but not the rest")
    tree = {}
    for name, key in _keys(members).items():
        inner = Reading(f"{reading.where}: {name}", archive.getinfo(name).file_size, reading.left_out)
        with _explained(reading, "zip"):
            member = archive.open(name)
            if sniff.format_of(member, inner.size) == "zip":
                member = io.BytesIO(member.read())  # going back in a member would mean reading it again
        with member:
            value = _read_member(member, inner, name, depth + 1)
            if value is _SKIPPED:
                reading.leave_out(name)
                continue
            with _explained(reading, "zip"):
                member.read()  # the checksum is compared at the end
        tree[key] = value
    if members and not tree:
        listed = some(sorted(members))
        raise CorruptCheckpointError(f"{reading.where} is a zip archive with no checkpoint in it: {listed}.")
    if "_stable_baselines3_version" in tree and isinstance(tree.get("data"), dict):
        with _explained(reading, "zip"):
            tree["data"] = {name: _sb3_value(value, reading) for name, value in tree["data"].items()}
    return tree


def _sb3_value(value: Any, reading: Reading) -> Any:
    """Decode a value of Stable-Baselines3's `data`, where what JSON lacks is a pickle in base64."""
    if not isinstance(value, dict) or ":serialized:" not in value:
        return value
    return readers.read_inner_pickle(base64.b64decode(value[":serialized:"]), reading)


def _index_in(file: IO[bytes]) -> dict[str, str] | None:
    """Return which shard holds each tensor, if this JSON file is the index of a sharded model."""
    found = None
    if b'"weight_map"' in file.read(1 << 20):
        file.seek(0)
        reading = Reading(str(file.name), os.fstat(file.fileno()).st_size, LeftOut())
        with _explained(reading, "json"):
            found = readers.read_json(file, reading)
    file.seek(0)
    index = found.get("weight_map") if isinstance(found, dict) else None
    return index if isinstance(index, dict) and all(type(shard) is str for shard in index.values()) else None


def _read_shards(path: Path, index: dict[str, str], left_out: LeftOut) -> dict[str, Any]:
    """Read a sharded model as one state dict, given its index."""
    shards = {}
    for name in dict.fromkeys(index.values()):
        if name != os.path.basename(name):
            raise CorruptCheckpointError(f"{path} names the shard {name!r}, which is not in its own folder.")
        if not (path.parent / name).is_file():
            raise CorruptCheckpointError(f"{path} names the shard {name}, which is missing. Copy the whole folder.")
        with (path.parent / name).open("rb") as file:
            reading = Reading(str(path.parent / name), os.fstat(file.fileno()).st_size, left_out)
            shards[name] = _read(file, reading, 0)
    for key, name in index.items():
        if not isinstance(shards[name], dict) or key not in shards[name]:
            raise CorruptCheckpointError(f"{path} places {key} in {name}, which does not hold it.")
    for name, shard in shards.items():
        for key in shard:
            if index.get(key) != name:
                left_out.add(str(path.parent / name), f"{key} (not in the index)")
    return {key: shards[name][key] for key, name in index.items()}


def listing(folder: Path, left_out: LeftOut) -> dict[str, Path]:
    """Return a folder's files and folders by key. An index stands for its shards; links to folders are not followed."""
    found = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    if orbax_folders.is_step(folder):
        found = [path for path in found if path.name not in orbax_folders.BOOKKEEPING]
    if any(path.suffix == ".distcp" for path in found):
        raise UnsupportedValueError(conversions.for_distributed_checkpoint(folder))
    shards: set[str] = set()
    for path in found:
        if path.name.endswith(".index.json"):
            with path.open("rb") as file:
                shards.update((_index_in(file) or {}).values())
    wanted = []
    for path in found:
        if path.is_dir() and path.is_symlink():
            left_out.add(str(folder), f"{path.name} (a link to a folder)")
        elif orbax_folders.is_unfinished(path):
            left_out.add(str(folder), f"{path.name} (a save that Orbax did not finish)")
        elif conversions.is_tensorflow_file(path):  # its raw bytes can look like any format
            remedy = conversions.for_tensorflow(path.with_suffix(""))
            left_out.add(str(folder), f"{path.with_suffix('.index').name} (a TensorFlow checkpoint)", remedy)
        elif not (path.is_dir() or path.is_file() or _SUFFIX.search(path.name)):
            left_out.add(str(folder), path.name)
        elif path.name not in shards:
            wanted.append(path.name)
    return {key: folder / name for name, key in _keys(wanted).items()}


def pass_over(path: Path, left_out: LeftOut) -> None:
    """Note that a file in a folder is not read, with a remedy if its format is known."""
    with path.open("rb") as file:
        if sniff.is_hdf5(file):
            remedy: str | None = conversions.for_hdf5(path)
        else:
            known = sniff.identify(file)
            remedy = known and f"{path} is {known}"
    left_out.add(str(path.parent), path.name, remedy)


def nothing_found(folder: Path, left_out: LeftOut, wanted: str = "checkpoint") -> CheckpointNotFoundError:
    """Return the error for a folder in which nothing could be read. It says what is there instead."""
    runs = search.runs_hint(folder)
    if not runs and (remedies := left_out.remedies()):
        return CheckpointNotFoundError(f"{folder} has no file in a format that savegame reads.{remedies}")
    hint = runs or f" Its files: {some(sorted(os.listdir(folder)))}."
    return CheckpointNotFoundError(f"{folder} holds no {wanted}.{hint}")


def read_folder(folder: Path, left_out: LeftOut, only: Collection[str] | None = None) -> Any:
    """Read a folder as a dict of its files, or of those whose keys are in `only`. Raise if none can be read."""
    if any(map(orbax_folders.is_unfinished, (folder, folder.parent))):
        raise CorruptCheckpointError(f"{folder} is a save that Orbax did not finish. Use an earlier step.")
    if orbax_folders.is_tree(folder):
        return _read_orbax(folder, left_out)
    tree = _read_folder(folder, left_out, only)
    if not tree:
        raise nothing_found(folder, left_out)
    return tree


def _read_orbax(folder: Path, left_out: LeftOut) -> Any:
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    with _explained(Reading(str(folder), size, left_out), "Orbax checkpoint"):
        return orbax_folders.read_tree(folder)


def _read_json(path: Path, left_out: LeftOut) -> Any:
    reading = Reading(str(path), path.stat().st_size, left_out)
    with path.open("rb") as file, _explained(reading, "json"):
        return readers.read_json(file, reading)


def _read_folder(folder: Path, left_out: LeftOut, only: Collection[str] | None = None) -> dict[str, Any]:
    tree = {}
    for key, path in listing(folder, left_out).items():
        if only is not None and key not in only:
            continue
        if is_savegame(path):
            left_out.add(str(folder), f"{path.name} (written by savegame: read it with savegame.load())")
        elif path.is_dir() and orbax_folders.is_tree(path):
            tree[key] = _read_orbax(path, left_out)
        elif path.is_dir() and (item := orbax_folders.json_item(path)):
            tree[key] = _read_json(item, left_out)
        elif path.is_dir():
            if inner := _read_folder(path, left_out):
                tree[key] = inner
        elif not path.is_file():
            raise CorruptCheckpointError(f"{path} is a link to a file that is missing.", file=str(path))
        elif (value := read_file(path, left_out, among_others=True)) is _SKIPPED:
            pass_over(path, left_out)
        else:
            tree[key] = value
    return tree
