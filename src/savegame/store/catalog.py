"""What a run directory holds, as its manifests tell it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError
from savegame.format import names
from savegame.format.manifest import Manifest
from savegame.store import durable, fs, marks, reader

RUN_ID = ".run-id"


@dataclass(frozen=True)
class Entry:
    """One checkpoint in a listing."""

    path: Path
    head: Manifest  # without its items

    @property
    def key(self) -> str:
        """The name under which its marks are stored."""
        return marks.key_of(self.head.commit, self.head.hash)

    @property
    def in_place(self) -> bool:
        """False for a copy or a renamed folder, which is the user's and is never deleted."""
        return self.path.name == names.folder_name(self.head.step, self.head.commit)


@dataclass
class Listing:
    """The checkpoints that a run had at one scan."""

    run_id: str | None = None
    entries: list[Entry] = field(default_factory=list)  # in commit order
    unreadable: dict[Path, CorruptCheckpointError] = field(default_factory=dict)
    last_commit: int = 0  # the highest number in use


_Cache = dict[tuple[str, int, int], Entry]  # by folder name, and the inode and time of the manifest


def scan(directory: Path, cache: _Cache | None = None) -> Listing:
    """List a run. `cache` spares reading the manifests that an earlier scan read."""
    listing, found, looked_at = Listing(), [], set[str]()
    old: _Cache = {} if cache is None else cache
    new: _Cache = {}
    # A checkpoint only vanishes once it has a successor, but a listing that a writer overtakes may show neither.
    # So list at least twice. A later round looks only at what is new, and so catches up with any writer.
    rounds_left = 2
    while rounds_left:
        rounds_left -= 1
        for child in durable.retry(lambda: fs.scan(directory)):
            if child.name.startswith(".") or child.name in looked_at:
                continue
            looked_at.add(child.name)
            number = names.commit_in(child.name)
            try:
                if entry := _entry(child, old, new, expected=number is not None):
                    found.append(entry)
                    number = max(number or 0, entry.head.commit)
            except CheckpointNotFoundError:
                rounds_left = 1
            except CorruptCheckpointError as error:
                if number is not None:  # any other folder may have a manifest.json of its own
                    listing.unreadable[Path(child.path)] = error
            listing.last_commit = max(listing.last_commit, number or 0)
    old.clear()
    old.update(new)

    found = sorted((entry for entry in found if entry.head.commit), key=lambda e: (e.head.commit, e.in_place))
    listing.run_id = _run_id(directory, found)
    own = [entry for entry in found if entry.head.run_id == listing.run_id]
    # Checkpoints of another run count only while there are no others: someone put them here to resume from.
    listing.entries = list({entry.head.commit: entry for entry in own or found}.values())
    return listing


def _entry(child: os.DirEntry[str], old: _Cache, new: _Cache, *, expected: bool) -> Entry | None:
    """Return the checkpoint in a folder, or None if it holds none. `expected` says that the name is a checkpoint's."""
    if not child.is_dir(follow_symlinks=False):
        if expected and child.is_symlink():  # ignoring it could make a run look empty
            raise CorruptCheckpointError(
                f"{child.path} is a symbolic link, which a run does not follow. Move the folder itself here."
            )
        return None
    try:
        info = fs.stat(f"{child.path}/{names.MANIFEST}")
    except OSError:
        return _read(child) if expected else None
    signature = (child.name, info.st_ino, info.st_mtime_ns)
    new[signature] = old.get(signature) or _read(child)
    return new[signature]


def _read(child: os.DirEntry[str]) -> Entry:
    return Entry(Path(child.path), reader.read_manifest(Path(child.path), with_items=False))


def _run_id(directory: Path, found: list[Entry]) -> str | None:
    """Return the run's id: the one in its file, or if that is damaged or missing, one from the manifests."""
    written = (durable.read_small(directory / RUN_ID) or b"").decode("latin-1").strip()
    in_use = dict.fromkeys(entry.head.run_id for entry in reversed(found))
    if written in in_use:
        return written
    # Ids are random, so one that is cut short or half the same is a damaged copy. It must not disown the run.
    for run_id in in_use:
        if run_id.startswith(written) or sum(a == b for a, b in zip(written, run_id, strict=False)) >= 16:
            return run_id
    return written if written.isprintable() and 0 < len(written) <= 64 else next(iter(in_use), None)
