"""Reads a checkpoint's files straight into arrays, in parallel, and verifies every byte on the way."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash
import zstandard

from savegame.arrays import Leaf, memory, wait_for_devices
from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, SavegameError, raise_if_out_of_memory
from savegame.format import limits, manifest, names, safetensors
from savegame.format.manifest import Item, Manifest
from savegame.format.specs import ArraySpec, FileSpec
from savegame.policy.quantities import format_size
from savegame.store import blobs, durable, fs, parallel, shards

_CHUNK_BYTES = 2 << 20  # hashed while it is still in the cache
_THREADS = max(parallel.IO_THREADS, parallel.CPU_THREADS)
Targets = Mapping[int, Leaf]  # by index into an item's arrays


class Folder(Protocol):
    """Where a checkpoint's files come from. `str()` names it in messages. Failures are OSError or ValueError."""

    def open(self, file: FileSpec) -> Any:
        """Return a binary file with `read`, `readinto` and `seek`, usable in a `with`."""

    def size(self, file: FileSpec) -> int: ...

    def exists(self) -> bool:
        """Return false once the checkpoint has been deleted."""


class LocalFolder:
    """A `Folder` on a filesystem."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pace = parallel.Pace()
        self._checked: set[str] = {""}

    def __str__(self) -> str:
        return str(self.path)

    def _inside(self, relative: str) -> str:
        """Return the full path of a file, having checked that no folder on the way is a symbolic link."""
        parent = relative.rpartition("/")[0]
        if parent not in self._checked:
            if not stat.S_ISDIR(fs.stat(self._inside(parent)).st_mode):
                raise ValueError(f"{parent} is a symbolic link, or no folder")
            self._checked.add(parent)
        return f"{self.path}/{relative}"

    def size(self, file: FileSpec) -> int:
        found = fs.stat(self._inside(file.path))
        if not stat.S_ISREG(found.st_mode):
            raise ValueError("it is a symbolic link, or no plain file")
        return found.st_size

    def open(self, file: FileSpec) -> Any:
        return fs.open_read(self._inside(file.path))

    def exists(self) -> bool:
        try:
            return stat.S_ISDIR(os.stat(self.path).st_mode)
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ENOTDIR)


def read_manifest(path: Path, *, with_items: bool = True) -> Manifest:
    return manifest.loads(manifest_bytes(path), str(path), with_items=with_items)


def manifest_bytes(path: Path) -> bytes:
    def read() -> bytes:
        with fs.open_read(path / names.MANIFEST) as file:
            found = os.fstat(file.fileno())
            if not stat.S_ISREG(found.st_mode) or found.st_size > limits.MANIFEST_BYTES:
                raise ValueError(f"it is not a plain file of at most {limits.MANIFEST_BYTES >> 20} MiB")
            return file.readall()

    with blame(LocalFolder(path), None, names.MANIFEST):
        return durable.retry(read)


@contextmanager
def blame(folder: Folder, item: str | None, path: str) -> Iterator[None]:
    """Turn whatever goes wrong with one file into an error that names it."""
    try:
        yield
    except (OSError, ValueError, zstandard.ZstdError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            # Not the checkpoint's fault, so a resume must not pass over it.
            raise SavegameError(f"{folder}: {path} cannot be read now: {error.strerror}.") from error
        raise_if_out_of_memory(error, f"{folder}: {path}")
        if not folder.exists():
            raise CheckpointNotFoundError(
                f"{folder} does not exist, or was deleted while it was read. Pin a checkpoint to keep it."
            ) from None
        if isinstance(error, OSError):
            problem = (
                "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror or error}"
            )
        else:
            problem = f"is damaged: {error}"
        owner = f" (item {item!r})" if item else ""
        raise CorruptCheckpointError(f"{folder}: {path}{owner} {problem}.", item=item, file=path) from error


def _check_size(folder: Folder, file: FileSpec) -> None:
    size = folder.size(file)
    if size != file.size:
        raise ValueError(f"it has {size} bytes, not {file.size}")


class _Stream:
    """A reader that takes exact amounts from a file, and hashes them."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.state = xxhash.xxh3_128()

    def into(self, out: np.ndarray) -> None:
        view = out.data
        while view:
            count = self._source.readinto(view[:_CHUNK_BYTES])
            if not count:
                raise ValueError("it ends too soon")
            self.state.update(view[:count])
            view = view[count:]

    def take(self, nbytes: int) -> bytes:
        out = np.empty(nbytes, np.uint8)
        self.into(out)
        return out.tobytes()

    def skip(self, nbytes: int) -> None:
        with memory.scratch() as buffer:
            for start in range(0, nbytes, _CHUNK_BYTES):
                self.into(buffer[: min(_CHUNK_BYTES, nbytes - start)])

    def fill(self, leaf: Leaf, start: int, stop: int) -> None:
        """Read the next bytes into bytes `start` to `stop` of an array."""
        if leaf.address:
            self.into(leaf.view(start, stop))
            return
        step = max(1, _CHUNK_BYTES // leaf.grain) * leaf.grain
        with leaf.scratch() as buffer:
            for at in range(start, stop, step):
                chunk = (buffer if step <= buffer.size else np.empty(step, np.uint8))[: min(step, stop - at)]
                self.into(chunk)
                leaf.write(at, chunk)

    def expect(self, digest: str | None) -> None:
        """Raise ValueError unless what was read has this hash."""
        if self.state.hexdigest() != digest:
            raise ValueError("its hash does not match")

    def header(self, file_bytes: int) -> tuple[int, list[safetensors.Tensor]]:
        """Read a safetensors header. Return its size and its tensors."""
        length = safetensors.header_length(self.take(min(8, file_bytes)), file_bytes)
        return 8 + length, safetensors.parse(self.take(length), file_bytes - 8 - length)


def _fetch(source: Any, buffer: np.ndarray, nbytes: int) -> np.ndarray:
    """Read the next bytes of a file into a scratch buffer. Those of a local file come from the disk, not its cache."""
    done = durable.read_uncached(source, buffer, nbytes) if isinstance(source, io.FileIO) else 0
    while done < nbytes and (count := source.readinto(buffer[done:nbytes].data)):
        done += count
    if done != nbytes:
        raise ValueError("it is not of the size that the manifest says")
    return buffer[:nbytes]


def verify_stored(folder: Folder, file: FileSpec, *, item: str | None = None) -> None:
    """Check a file's bytes as they are stored."""

    def read() -> None:
        _check_size(folder, file)
        state = xxhash.xxh3_128()
        with folder.open(file) as source, memory.scratch() as buffer:
            for start in range(0, file.size, buffer.size):
                state.update(_fetch(source, buffer, min(buffer.size, file.size - start)).data)
        if state.hexdigest() != file.hash:
            raise ValueError("its hash does not match")

    with blame(folder, item, file.path):
        durable.retry(read)


def _read_whole_arrays(folder: Folder, file: FileSpec, wanted: list[tuple[ArraySpec, Leaf]], alone: bool) -> None:
    """Read arrays that share a file. With `alone`, only their own bytes, checked against their own hashes."""
    with folder.open(file) as source:
        stream = _Stream(source)
        start, tensors = stream.header(file.size)
        by_key = {spec.key: (spec, leaf) for spec, leaf in wanted}
        if len(by_key) < len(wanted) or by_key.keys() - {tensor.key for tensor in tensors}:
            raise ValueError("it lacks a tensor that the manifest lists")
        for tensor in tensors:
            if tensor.key not in by_key:
                if not alone:
                    stream.skip(tensor.stop - tensor.start)
                continue
            spec, leaf = by_key[tensor.key]
            if (tensor.code, tensor.shape) != safetensors.stored_as(spec.dtype, spec.shape):
                raise ValueError(f"tensor {tensor.key!r:.80} is not as the manifest says")
            if not leaf.nbytes:
                continue
            if alone:
                source.seek(start + tensor.start)
                stream.state.reset()
            stream.fill(leaf, 0, leaf.nbytes)
            if alone:
                stream.expect((file.tensors or {}).get(tensor.key))
        if not alone:
            stream.expect(file.hash)


def _read_part(folder: Folder, file: FileSpec, leaf: Leaf, start: int, stop: int) -> None:
    """Read one part into bytes `start` to `stop` of its array, and verify it.

    A buffer is large and is read once, so its parts bypass the page cache. A model's files may have more readers.
    """
    if file.size > memory.SCRATCH_BYTES:
        raise ValueError("it is larger than a part can be")
    with folder.open(file) as source, leaf.scratch() as buffer:
        data = _fetch(source, buffer, file.size)
        if xxhash.xxh3_128_hexdigest(data.data) != file.hash:
            raise ValueError("its hash does not match")
        if not file.content:
            header_bytes = _part_header(io.BytesIO(data[: fs.BLOCK_BYTES].tobytes()).read, stop - start)
            if file.size - header_bytes != stop - start:
                raise ValueError("it is not as long as its tensor")
            leaf.write(start, data[header_bytes:])
            return
        unpacked = zstandard.ZstdDecompressor(max_window_size=2 * limits.PART_BYTES).stream_reader(data.data)
        stream = _Stream(unpacked)
        _part_header(stream.take, stop - start)
        stream.fill(leaf, start, stop)
        if unpacked.read(1):
            raise ValueError("it is longer than its tensor")
        stream.expect(file.content)


def _part_header(take: Callable[[int], bytes], data_bytes: int) -> int:
    """Check the header of a part, and return its size."""
    length = safetensors.header_length(take(8), fs.BLOCK_BYTES)
    safetensors.parse(take(length), data_bytes)
    return 8 + length


def _clear(leaf: Leaf, start: int, stop: int) -> None:
    """Zero a part. Pages that are zero already are only read, so an unused buffer stays non-resident."""
    if not (leaf.address and blobs.is_zero(leaf.view(start, stop))):
        leaf.write(start, np.zeros(stop - start, np.uint8))


def _tasks(folder: Folder, item: Item, targets: Targets) -> Iterator[tuple[FileSpec | None, Callable[[], None]]]:
    """Yield the reads that fill the targets, each with its file. An all-zero part has no file."""
    shared: dict[int, list[tuple[ArraySpec, Leaf]]] = {}
    for spec, leaf in shards.stored(item, targets):
        if spec.parts is None:
            assert spec.file is not None
            shared.setdefault(spec.file, []).append((spec, leaf))
            continue
        leaf = shards.as_cut(spec, leaf)
        for part, span in zip(spec.parts, spec.spans(), strict=True):
            if part is None:
                yield None, partial(_clear, leaf, *span)
            else:
                yield item.files[part], partial(_read_part, folder, item.files[part], leaf, *span)
    for number, wanted in shared.items():
        file = item.files[number]
        alone = file.tensors is not None and sum(leaf.nbytes for _, leaf in wanted) < file.size // 2
        alone = alone and len(wanted) < max(2, len(file.tensors or ()))
        yield file, partial(_read_whole_arrays, folder, file, wanted, alone)


def check_sizes(folder: Folder, items: Mapping[str, Item], wanted: Mapping[str, Any]) -> None:
    """Check that the files of the `wanted` array indexes are there and of the right size."""

    def check(pair: tuple[str, FileSpec]) -> None:
        name, file = pair
        with blame(folder, name, file.path):
            durable.retry(partial(_check_size, folder, file))

    files: list[tuple[str, FileSpec]] = []
    for name, indexes in wanted.items():
        item = items[name]
        specs = [piece for index in indexes for piece in item.arrays[index].pieces]
        numbers = {n for spec in specs for n in (spec.parts or [spec.file]) if n is not None}
        files += ((name, item.files[number]) for number in sorted(numbers))
    _pace_of(folder).run(check, files)


def _pace_of(folder: Folder) -> parallel.Pace:
    return folder.pace if isinstance(folder, LocalFolder) else parallel.Pace()


def check_memory(folder: Folder, items: Mapping[str, Item], wanted: Mapping[str, Iterable[int]]) -> None:
    """Refuse to read these array indexes into new host memory if they cannot fit: a few bytes can declare terabytes."""
    needed = 0
    specs = (items[name].arrays[index] for name, indexes in wanted.items() for index in indexes)
    for spec in (piece for whole in specs for piece in whole.pieces):
        parts = zip(spec.parts, spec.spans(), strict=True) if spec.parts and not spec.rows else ()
        empty = sum(stop - start for part, (start, stop) in parts if part is None)
        needed += spec.nbytes - empty + empty // 16  # all-zero parts stay non-resident
        needed += spec.shape[0] * limits.ROW_BYTES if spec.rows else 0
    if needed > limits.memory_bytes():
        raise SavegameError(
            f"{folder} needs {format_size(needed)} of memory to load, and this machine has "
            f"{format_size(limits.memory_bytes())}. Load single items, or restore into memory-mapped arrays."
        )


def read(folder: Folder, items: Mapping[str, Item], targets: Mapping[str, Targets], *, are_new: bool = False) -> None:
    """Fill the targets, which must have their arrays' dtypes and shapes. An error leaves them undefined.

    If they `are_new` and on the host, this leaves the devices alone, so it may run beside the capture of a CUDA graph.
    """

    def run(task: tuple[str, FileSpec | None, Callable[[], None]]) -> None:
        name, file, action = task
        if file is None:
            return action()
        with blame(folder, name, file.path):
            return durable.retry(action)

    tasks = [(name, *task) for name, leaves in targets.items() for task in _tasks(folder, items[name], leaves)]
    total = sum(leaf.nbytes for leaves in targets.values() for leaf in leaves.values())
    if not are_new or any(leaf.device != "cpu" for leaves in targets.values() for leaf in leaves.values()):
        wait_for_devices()  # queued work may still read or write the targets
    parallel.run(run, tasks, max(_THREADS, _pace_of(folder).io_threads) if total > _CHUNK_BYTES else 1)


def holds(item: Item, spec: ArraySpec, leaf: Leaf) -> bool:
    """Return True if `leaf` has the saved contents of an array that is stored in parts."""
    assert spec.parts is not None
    parts, spans, leaf = spec.parts, spec.spans(), shards.as_cut(spec, leaf)
    wait_for_devices()

    def same(index: int) -> bool:
        blob, part = blobs.Blob.part(leaf, *spans[index]), parts[index]
        return blob.is_zero() if part is None else blob.hash() == item.files[part].content_hash

    return all(parallel.run(same, range(len(parts)), parallel.CPU_THREADS))


def damage(
    folder: Folder, contents: Manifest, progress: Callable[[int], None] | None = None
) -> list[CorruptCheckpointError]:
    """Read every file from the disk, and return an error for each that is not as the manifest says."""

    def check(pair: tuple[str, FileSpec]) -> CorruptCheckpointError | None:
        try:
            verify_stored(folder, pair[1], item=pair[0])
        except CorruptCheckpointError as error:
            return error
        finally:
            if progress:
                progress(pair[1].size)
        return None

    return [error for error in parallel.run(check, list(contents.files()), _THREADS) if error]
