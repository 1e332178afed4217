"""Copies a checkpoint's files without decoding them, and verifies them on the way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import xxhash

from savegame.errors import CorruptCheckpointError
from savegame.format import names
from savegame.format.manifest import Manifest
from savegame.format.specs import FileSpec
from savegame.policy import fallbacks
from savegame.policy.clock import RunClock
from savegame.store import catalog, durable, fs, locks, marks, parallel, reader
from savegame.store.catalog import Entry
from savegame.store.draft import Draft

_CHUNK_BYTES = 4 << 20


def chunks(folder: reader.Folder, file: FileSpec, item: str) -> Iterator[bytes]:
    """Yield a file's bytes as they are stored. If they are not the right ones, raise in place of ending."""
    with reader.blame(folder, item, file.path):
        if folder.size(file) != file.size:
            raise ValueError(f"it has {folder.size(file)} bytes, not {file.size}")
        state = xxhash.xxh3_128()
        with folder.open(file) as source:
            while chunk := source.read(_CHUNK_BYTES):
                state.update(chunk)
                yield chunk
        if state.hexdigest() != file.hash:
            raise ValueError("its hash does not match")


def fill(
    draft: Draft, folder: reader.Folder, contents: Manifest, verified: dict[str, Path]
) -> dict[str, CorruptCheckpointError]:
    """Put a checkpoint's files into a draft, leaving out the damaged ones, whose errors it returns by hash.

    `verified` gives files at hand by their hash. They are linked, and it gains the new ones.
    """
    damaged = {}

    def copy(pair: tuple[str, FileSpec]) -> None:
        item, file = pair
        target = draft.place(file.path)
        if file.hash in verified:
            with suppress(OSError):
                return fs.link(verified[file.hash], target)
        try:
            durable.write_file(target, partial(chunks, folder, file, item))
            verified[file.hash] = target
        except CorruptCheckpointError as error:
            damaged[file.hash] = error
            fs.unlink(target)

    parallel.run(copy, list(contents.files()), parallel.IO_THREADS)
    return damaged


def commit_again(entry: Entry) -> Path:
    """Make an earlier checkpoint the newest of its run, which must have no writer."""
    directory, folder = entry.path.parent, reader.LocalFolder(entry.path)
    lock, draft = locks.lock_writer(directory), Draft(durable.hidden_sibling(entry.path, "writing"))
    try:
        source = reader.read_manifest(entry.path)
        for error in reader.damage(folder, source):
            raise error
        listing = catalog.scan(directory)
        clock = RunClock()
        clock.pass_by(listing.entries[-1].head.time)
        contents = replace(source, commit=listing.last_commit + 1, time=clock.now(), score=None)
        contents.final = contents.hold = contents.milestone = False
        contents.retention = listing.entries[-1].head.retention
        contents.fallbacks = fallbacks.after_rollback(source.fallbacks, listing.entries[-1].head.fallbacks)
        contents.stats = {**source.stats, "stall_seconds": 0.0, "write_seconds": 0.0, "bytes_written": 0}
        at_hand = {file.hash: entry.path / file.path for _, file in source.files()}
        for error in fill(draft, folder, contents, at_hand).values():
            raise error
        draft.seal(contents)
        notes = marks.Marks(directory)
        with notes.locked():
            if suspect := notes.read().get(entry.key, {}).get(marks.SUSPECT):
                notes.put(marks.key_of(contents.commit, contents.hash), marks.SUSPECT, suspect)
        target = directory / names.folder_name(contents.step, contents.commit)
        draft.publish(target)
        return target
    finally:
        draft.discard()
        lock.release()
