"""One checkpoint folder outside any run, in place of `torch.save` and `torch.load`."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from savegame.errors import SaveFailedError, SavegameError
from savegame.format import names
from savegame.format.leaves import is_array
from savegame.format.manifest import RESERVED_ITEMS, ROOT_ITEM, Manifest
from savegame.loop.environment import describe_environment
from savegame.run import Checkpoint, open_checkpoint, replaced_copy
from savegame.state.capture import Capture
from savegame.store import durable, fs, reader
from savegame.store.staging import Staging
from savegame.store.writer import Writer, failure, stats_of

_MOST_ITEMS = 64


def save(path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False) -> Checkpoint:
    """Write `tree` as a checkpoint folder, which is durable when this returns.

    The keys of a dict become its items. `overwrite` replaces an earlier result of `save`, and never anything else.
    """
    target = durable.absolute(path)
    _check_target(target, overwrite)
    start = time.time()
    encoded = (
        Capture().items(tree) if _is_items(tree) else Capture().items({ROOT_ITEM: tree}, paths={ROOT_ITEM: "tree"})
    )
    writer, draft = Writer(Staging(0)), None
    try:
        durable.make_directory(target.parent)
        plan, draft = writer.begin(encoded, durable.hidden_sibling(target, "writing"), 0)
        contents = Manifest(
            uuid.uuid4().hex, 0, 0, start, writer.write(plan, draft), environment=describe_environment()
        )
        contents.stats = stats_of(contents, draft.bytes_written, time.time() - start, 0.0)
        draft.seal(contents)
        if target.exists():
            _replace(draft.path, target)
        else:
            draft.publish(target)
    except OSError as error:
        raise failure(error, f"Saving {target}", target.parent, encoded) from error
    finally:
        if draft is not None:
            draft.discard()
    return Checkpoint(target)


def load(
    path: str | os.PathLike[str], item: str | None = None, *, device: Any = None, types: Iterable[type] = ()
) -> Any:
    """Read a checkpoint folder, or the newest checkpoint of a run. See `Checkpoint.load`."""
    return open_checkpoint(path).load(item, device=device, types=types)


def _is_items(tree: Any) -> bool:
    """Items are stored apart, so a dict of many values, or of one array under two keys, stays one tree."""
    if type(tree) is not dict or len(tree) > _MOST_ITEMS:
        return False
    arrays = [id(value) for value in tree.values() if is_array(value)]
    return all(type(key) is str and key and key not in RESERVED_ITEMS for key in tree) and len(set(arrays)) == len(
        arrays
    )


def _check_target(target: Path, overwrite: bool) -> None:
    if not os.path.lexists(target) or (target.is_dir() and not target.is_symlink() and not fs.scan(target)):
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
    for found in durable.files_under(target):
        if Path(found.path) not in ours:
            raise SaveFailedError(
                f"{target} also holds {found.path}, which replacing it would delete. Move that first."
            )


def _replace(new: Path, target: Path) -> None:
    """Afterwards `new` holds the old checkpoint or nothing. At every moment `load(target)` finds one of the two."""
    try:
        fs.exchange(new, target)
    except OSError as error:
        if error.errno not in durable.UNSUPPORTED:
            raise
        old = replaced_copy(target)
        durable.remove_tree(old)
        durable.retry(lambda: fs.rename(target, old))
        try:
            durable.sync_directory(target.parent)
            durable.retry(lambda: fs.rename(new, target))
        except OSError:
            fs.rename(old, target)
            raise
        durable.sync_directory(target.parent)
        fs.rename(old, new)
    durable.sync_directory(target.parent)
