"""Many runs under one folder."""

from __future__ import annotations

import os

from savegame.errors import CheckpointNotFoundError
from savegame.run import Run
from savegame.store import durable, search
from savegame.store.bucket import is_url


def find_runs(directory: str | os.PathLike[str]) -> list[Run]:
    """Return the runs in a folder, at any depth, in the order of their paths: `seed2` comes before `seed10`.

    `directory` is a local folder, and is in the list if it is a run itself. A run that has started is found even if it
    has no checkpoint yet. Hidden folders are not searched, and a run that links also lead to is listed once.
    """
    if is_url(directory):
        raise ValueError(f"find_runs searches a local folder, not {directory}. Open one mirror with savegame.Run(url).")
    folder = durable.absolute(directory)
    if not folder.is_dir():
        raise CheckpointNotFoundError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    return [Run(path) for path in search.runs_in(folder)]
