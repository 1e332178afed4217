"""One checkpoint folder outside any run, in place of `torch.save` and `torch.load`."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from savegame.arrays import is_array
from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError, SaveFailedError, SavegameError
from savegame.format import names
from savegame.format.manifest import RESERVED_ITEMS, ROOT_ITEM, Manifest
from savegame.loop.environment import describe_environment
from savegame.run import Checkpoint, checkpoint_of, open_checkpoint, replaced_copy
from savegame.snapshot.staging import Staging
from savegame.snapshot.writer import Writer, failure, stats_of
from savegame.state.tracker import for_load
from savegame.store import collector, durable, fs, reader
from savegame.store.stored import StoredCheckpoint
from savegame.store.workspace import workspace

_MOST_ITEMS = 64
_LOAD_TRIES = 20


def save(path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False) -> Checkpoint:
    """Write one checkpoint outside any run, in place of `torch.save`. It is durable when this returns.

    Args:
        path: The folder to write.
        tree: What to save. The keys of a dict become the checkpoint's items.
        overwrite: Replace an earlier result of `save`. Nothing else is ever replaced.
    """
    target = durable.absolute(path)
    start, began = time.time(), time.monotonic()
    with collector.paused():
        encoded = for_load(tree) if _is_items(tree) else for_load({ROOT_ITEM: tree}, {ROOT_ITEM: "tree"})
    writer = Writer(Staging(0))
    try:
        if not os.path.lexists(target) and os.path.isdir(replaced_copy(target)):  # a save was killed half-way
            durable.rename(replaced_copy(target), target)
        _check_target(target, overwrite)
        durable.make_directory(target.parent)
        durable.sync_ancestors(target)
        with workspace(target.parent) as folder:
            plan, draft = writer.begin(encoded, folder, 0)
            contents = Manifest(
                uuid.uuid4().hex, 0, 0, start, writer.write(plan, draft), environment=describe_environment()
            )
            contents.stats = stats_of(contents, draft.bytes_written, time.monotonic() - began, 0.0)
            draft.seal(contents)
            if os.path.lexists(target):
                _check_target(target, overwrite)  # it may have appeared meanwhile
                _replace(folder, target)
            else:
                draft.publish(target)
    except OSError as error:
        raise failure(error, f"Saving {target}", target.parent, encoded) from error
    return checkpoint_of(StoredCheckpoint(target, replace(contents, items={})))


def load(
    path: str | os.PathLike[str], item: str | None = None, *, device: Any = None, types: Iterable[type] = ()
) -> Any:
    """Read a checkpoint, in place of `torch.load`.

    Args:
        path: A checkpoint's folder, or a run, which stands for its newest checkpoint. It may be a mirror's URL.
        item: The one item or dotted path to read. By default the result is all that was saved.
        device: Where tensors go. The default is the CPU.
        types: Classes that may be built. An object whose class is not available becomes a `Record`.
    """
    types, tries = tuple(types), 1
    checkpoint = open_checkpoint(path)
    while True:
        try:
            return checkpoint.load(item, device=device, types=types)
        except (CheckpointNotFoundError, CorruptCheckpointError):
            # Retention may have deleted it meanwhile, or a `save` replaced it. Then its successor is the answer.
            failed, checkpoint, tries = checkpoint, open_checkpoint(path), tries + 1
            if checkpoint == failed or tries > _LOAD_TRIES:
                raise


def _is_items(tree: Any) -> bool:
    """Return True if the tree is a dict whose entries can be the checkpoint's items.

    Items are stored apart, so a dict of many values, or of one array under two keys, stays one tree.
    """
    if type(tree) is not dict or len(tree) > _MOST_ITEMS:
        return False
    if not all(type(key) is str and key and key not in RESERVED_ITEMS for key in tree):
        return False
    arrays = [id(value) for value in tree.values() if is_array(value)]
    return len(set(arrays)) == len(arrays)


def _check_target(target: Path, overwrite: bool) -> None:
    """Raise unless the target is free, or is an earlier result of `save` that may be replaced."""
    if not os.path.lexists(target) or (target.is_dir() and not target.is_symlink() and _is_empty(target)):
        return
    try:
        earlier = reader.read_manifest(target)
    except SavegameError:
        raise SaveFailedError(f"{target} exists and is not a readable checkpoint. Choose another path.") from None
    if earlier.commit or target.is_symlink():
        raise SaveFailedError(f"{target} belongs to a run or is a link, and is never replaced. Choose another path.")
    if not overwrite:
        raise SaveFailedError(f"{target} exists. Pass overwrite=True to replace it.")
    ours = {target / names.MANIFEST, *(target / file.path for _, file in earlier.files())}
    for found in durable.retry(lambda: durable.files_under(target)):
        if Path(found.path) not in ours:
            raise SaveFailedError(
                f"{target} also holds {found.path}, which replacing it would delete. Move that first."
            )


def _is_empty(folder: Path) -> bool:
    return not durable.retry(lambda: fs.scan(folder))


def _replace(new: Path, target: Path) -> None:
    """Put `new` in the place of `target`. At every moment `load(target)` finds one of the two.

    Afterwards `new` holds the old checkpoint or nothing.
    """
    inode = durable.retry(lambda: fs.stat(new)).st_ino
    try:
        fs.exchange(new, target)
    except OSError:
        if durable.retry(lambda: fs.stat(new)).st_ino == inode:  # a swap may have happened though it was not confirmed
            _replace_in_steps(new, target)
            return
    try:
        durable.sync_directory(target.parent)
    except OSError:
        with suppress(OSError):  # the old one must not be deleted for one that may not last
            fs.exchange(new, target)
        raise


def _replace_in_steps(new: Path, target: Path) -> None:
    """Do `_replace` by renames, on a system that cannot swap two folders."""
    old = replaced_copy(target)
    if old.is_symlink():
        fs.unlink(old)
    durable.retry(lambda: durable.remove_tree(old))
    durable.rename(target, old)
    try:
        durable.sync_directory(target.parent)
        durable.rename(new, target)
        try:
            durable.sync_directory(target.parent)
        except OSError:
            fs.rename(target, new)
            raise
    except OSError:
        with suppress(OSError):  # otherwise `load` and the next `save` find it where it is
            fs.rename(old, target)
        raise
    with suppress(OSError):
        durable.rename(old, new)
