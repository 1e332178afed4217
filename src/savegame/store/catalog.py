"""What a run directory holds, as its manifests tell it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError
from savegame.format import names
from savegame.format.manifest import Manifest
from savegame.store import durable, fs, marks, reader

RUN_ID = ".run-id"


@dataclass(frozen=True)
class Entry:
    path: Path
    head: Manifest  # without its items

    @property
    def key(self) -> str:
        return marks.key_of(self.head.commit, self.head.hash)

    @property
    def in_place(self) -> bool:
        """False for a copy or a renamed folder, which is the user's and is never deleted."""
        return self.path.name == names.folder_name(self.head.step, self.head.commit)


@dataclass
class Listing:
    run_id: str | None = None
    entries: list[Entry] = field(default_factory=list)  # in commit order
    unreadable: dict[Path, CorruptCheckpointError] = field(default_factory=dict)
    last_commit: int = 0  # the highest number in use


def scan(directory: Path, cache: dict[tuple[str, int, int], Entry] | None = None) -> Listing:
    """List a run. `cache` spares reading the manifests that an earlier scan read."""
    while True:
        listing, vanished = _scan(directory, {} if cache is None else cache)
        # A checkpoint only vanishes once it has a successor, which this listing may be too old to show.
        if not vanished:
            return listing


def _scan(directory: Path, cache: dict[tuple[str, int, int], Entry]) -> tuple[Listing, bool]:
    listing, found, vanished = Listing(), [], False
    seen: dict[tuple[str, int, int], Entry] = {}
    for child in durable.retry(lambda: fs.scan(directory)):
        number = names.commit_in(child.name)
        if child.name.startswith(".") or not child.is_dir(follow_symlinks=False):
            continue
        path = Path(child.path)
        try:
            try:
                info = fs.stat(path / names.MANIFEST)
                signature = (child.name, info.st_ino, info.st_mtime_ns)
            except OSError:
                if number is None:
                    continue
                signature = (child.name, 0, 0)
            entry = cache.get(signature) or Entry(path, reader.read_manifest(path, with_items=False))
            found.append(seen.setdefault(signature, entry))
            number = max(number or 0, entry.head.commit)
        except CheckpointNotFoundError:
            vanished = True
        except CorruptCheckpointError as error:
            if number is not None:  # any other folder may have a manifest.json of its own
                listing.unreadable[path] = error
        listing.last_commit = max(listing.last_commit, number or 0)
    cache.clear()
    cache.update(seen)

    found = sorted((entry for entry in found if entry.head.commit), key=lambda e: (e.head.commit, e.in_place))
    written = durable.retry(lambda: durable.read_small(directory / RUN_ID))
    listing.run_id = (written or b"").decode(errors="replace").strip() or (found[-1].head.run_id if found else None)
    own = [entry for entry in found if entry.head.run_id == listing.run_id]
    # Checkpoints of another run count only while there are no others: someone put them here to resume from.
    listing.entries = list({entry.head.commit: entry for entry in own or found}.values())
    return listing, vanished
