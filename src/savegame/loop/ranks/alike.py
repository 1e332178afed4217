"""Stores once the files that a rank has just as rank 0 has them, though nobody has said that they would be alike.

Rank 0 sends the hashes of the files that it is about to write, and then the files as it wrote them. Each other rank
writes its different files in between, and then links the rest. All of it happens in the background.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import xxhash

from savegame.format.specs import FileSpec, parse_file
from savegame.loop.ranks.channel import Channel
from savegame.snapshot.taking import Part, Snapshot
from savegame.store import parallel
from savegame.store.blobs import Blob
from savegame.store.draft import Draft


def _hashes(plan: Snapshot | None) -> dict[Part, str]:
    """Return the hash of each part that a snapshot has copied."""

    def hash_of(part: Part) -> str:
        staged = part[0].staged[part[1]]
        return staged.hash() if isinstance(staged, Blob) else xxhash.xxh3_128_hexdigest(staged.data)

    parts = [(unit, index) for unit in (plan.units() if plan else ()) for index in unit.staged]
    return dict(zip(parts, parallel.run(hash_of, parts, parallel.CPU_THREADS), strict=True))


@contextmanager
def lending(channel: Channel, commit: int, plan: Snapshot | None) -> Iterator[None]:
    """Surround rank 0's writing of its own items. The other ranks hear from it even if that fails."""
    hashes: dict[Part, str] = {}
    try:
        try:
            hashes = _hashes(plan)
        finally:
            channel.send_all(f"offer/{commit}", list(hashes.values()))
        yield
    finally:
        written = (unit.done.get(index) for unit, index in hashes)
        channel.send_all(f"files/{commit}", [asdict(file) for file in written if file])


class Borrowing:
    """Another rank's side of one save. `folder` is where rank 0 writes. Raises RankLostError if that is silent."""

    def __init__(self, channel: Channel, commit: int, folder: Path) -> None:
        self._channel, self._commit, self._folder = channel, commit, folder
        self._offered = set(self._receive("offer"))
        self._hashes: dict[Part, str] = {}
        self._files: dict[str, FileSpec] | None = None

    def _receive(self, name: str) -> list[object]:
        (message,) = self._channel.receive(f"{name}/{self._commit}", [0], "to write its part")
        return list(message)

    def choose(self, plan: Snapshot) -> set[Part]:
        self._hashes = {part: content for part, content in _hashes(plan).items() if content in self._offered}
        return set(self._hashes)

    def rank_0s_files(self) -> dict[str, FileSpec]:
        """Wait for the files, and return them by their content. Call it for each save, so that no message is left."""
        if self._files is None:
            self._files = {file.content_hash: file for file in map(parse_file, self._receive("files"))}
        return self._files

    def fetch(self, draft: Draft) -> None:
        files = self.rank_0s_files() if self._hashes else {}

        def link(part: Part) -> None:
            unit, index = part
            if (theirs := files.get(self._hashes[part])) is not None:
                if (ours := draft.link_from(self._folder, theirs, unit.place(index))) is not None:
                    unit.done[index] = ours

        draft.pace.run(link, list(self._hashes))
