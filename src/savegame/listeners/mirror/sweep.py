"""Deletes from a store what its index no longer needs.

A deletion has no condition, and one that a paused writer decided on may arrive hours later. It must be harmless then.
So only names of a generation below the index's are deleted, and once the index has stopped needing such a name, no
writer uses it again: if the same bytes return, they go up under the generation of that time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from savegame.store import remote_index
from savegame.store.bucket import Bucket
from savegame.store.remote import MANIFESTS, MARKS, OBJECTS, RemoteContents, hashes_of


def sweep(bucket: Bucket, there: RemoteContents, check_running: Callable[[], None]) -> None:
    """Delete the unneeded manifests, objects, indexes and old marks. `check_running` raises when it is time to stop."""
    if len(there.stored) < len(there.index.manifests):  # what the others need is unknown
        return
    for folder, garbage in ((MANIFESTS, _manifests), (OBJECTS, _objects), (remote_index.FOLDER, _indexes)):
        check_running()
        bucket.delete([f"{folder}/{name}" for name in sorted(garbage(bucket.list(folder), there))])
    check_running()
    bucket.delete([f"{MARKS}/{name}" for name in bucket.list(MARKS) if remote_index.is_mark_name(name)])


def _manifests(names: Iterable[str], there: RemoteContents) -> Iterator[str]:
    needed = set(there.index.manifests)
    for name in names:
        parsed = remote_index.parse_manifest_name(name)
        if parsed and name not in needed and parsed[1] < there.index.generation:
            yield name


def _objects(names: Iterable[str], there: RemoteContents) -> Iterator[str]:
    needed = hashes_of(there.stored)
    for name in names:
        parsed = remote_index.parse_object_name(name)
        if parsed and parsed[0] not in needed and parsed[1] < there.index.generation:
            yield name


def _indexes(names: Iterable[str], there: RemoteContents) -> Iterator[str]:
    """Yield the old indexes. The one before the newest stays, for its marks, in case the newest is damaged."""
    for name in names:
        number = remote_index.number_in(name)
        if number is not None and number < there.index.number - 1:
            yield name
