"""Finds the runs below a folder, from the names in each folder alone."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from savegame.format import names
from savegame.store import catalog, logs

log = logging.getLogger("savegame")

_HINT_FOLDERS = 2000  # an error about a home directory must not wait for a search through all of it
_HINT_NAMES = 8
_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)")


def is_run(folder: Path) -> bool:
    return _holds_run(os.listdir(folder))


def _holds_run(children: list[str]) -> bool:
    return catalog.RUN_ID in children or any(names.commit_in(name) is not None for name in children)


def runs_in(folder: Path) -> list[Path]:
    """Return the runs at any depth, the folder itself included, with `seed2` before `seed10`."""
    found = []
    for path, children in _walk(folder):
        if isinstance(children, OSError):
            log.warning("%s cannot be searched for runs: %s", path, children.strerror)
        elif _holds_run(children):
            found.append(path)
    return sorted(found, key=_natural)


def runs_hint(folder: Any) -> str:
    """Return sentences that name the runs below a folder, for an error that it has no checkpoint.

    The result is empty for a URL, or with no run below.
    """
    if not isinstance(folder, Path):
        return ""
    walk = _walk(folder)
    visited = itertools.islice(walk, 1, _HINT_FOLDERS)
    runs = sorted((path for path, inside in visited if isinstance(inside, list) and _holds_run(inside)), key=_natural)
    if not runs:
        return ""
    listed = ", ".join(str(path.relative_to(folder)) for path in runs[:_HINT_NAMES])
    if next(walk, None):
        listed += " and perhaps more"
    elif len(runs) > _HINT_NAMES:
        listed += f" and {len(runs) - _HINT_NAMES} more"
    return f" Runs below it: {listed}. Give the path of one; `savegame ls` and savegame.find_runs() list them all."


def _walk(top: Path) -> Iterator[tuple[Path, list[str] | OSError]]:
    """Yield each folder once, with its children's names: the nearest first, and those behind links last."""
    folders, links = deque([top]), deque[Path]()
    seen: set[str] = set()
    while folders or links:
        folder = (folders or links).popleft()
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as entries:
                children = sorted(entries, key=lambda child: child.name)
        except OSError as error:
            yield folder, error
            continue
        inside = [child.name for child in children]
        yield folder, inside
        in_run = _holds_run(inside)
        for child in children:
            if child.name.startswith(".") or names.commit_in(child.name) is not None:
                continue
            if child.is_symlink():
                # A link to a folder above would bring in all that lies beside `top`.
                if os.path.isdir(child) and not Path(real).is_relative_to(os.path.realpath(child)):
                    links.append(Path(child))
            elif child.is_dir() and not (in_run and child.name == logs.FOLDER):
                folders.append(Path(child))


def _natural(path: Path) -> list[tuple[list[Any], str]]:
    """Return a sort key in which numbers count by their value, so that `lr3e-05` comes before `lr0.001`."""

    def pieces(part: str) -> list[Any]:
        return [float(piece) if index % 2 else piece for index, piece in enumerate(_NUMBER.split(part))]

    return [(pieces(part), part) for part in path.parts]
