"""What the commands share: naming a checkpoint, tables, JSON and progress bars."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from savegame.errors import CheckpointNotFoundError
from savegame.format import names
from savegame.format.names import printable
from savegame.run import Checkpoint, Run, open_checkpoint, open_source
from savegame.store import search
from savegame.store.bucket import is_url
from savegame.sweeps import find_runs

ONLY_READ = "A mirror is only read. Give the run's own directory."
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def is_selector(word: str) -> bool:
    """Return True for a word that picks one of a run's checkpoints: "latest", "best" or a step."""
    return word in ("latest", "best") or (word.isascii() and word.replace("_", "").isdigit())


def find(path: str, which: str | None = None) -> Checkpoint:
    """Return the checkpoint at `path`. If that is a run, `which` picks the checkpoint: by default the latest."""
    if which is None:
        return open_checkpoint(path)
    if not is_selector(which):
        raise click.UsageError(f'A checkpoint of a run is named by "latest", "best" or a step, not {which!r}.')
    run = open_run(path)
    if which == "latest":
        found = run.latest
    elif which == "best":
        found = run.best
    else:
        found = run.at(int(which.replace("_", "")))
    if found is None:
        hint = "" if run.latest else search.runs_hint(run.directory)
        raise CheckpointNotFoundError(f"{path} has no checkpoint{' with a score' if which == 'best' else ''}.{hint}")
    return found


def open_run(path: str, *, local: bool = False) -> Run:
    """Open a run, and refuse a single checkpoint. With `local`, refuse a mirror too."""
    if local and is_url(path):
        raise click.UsageError(ONLY_READ)
    run = open_source(path)
    if not isinstance(run, Run):
        raise click.UsageError(f"{printable(path)} is one checkpoint. Give the run that it is in.")
    return run


def runs_below(run: Run) -> list[Run]:
    """Return the runs in a folder that has no checkpoint of its own. An ordinary run has none."""
    if is_url(run.directory) or any(names.commit_in(name) is not None for name in os.listdir(run.directory)):
        return []
    return [found for found in find_runs(run.directory) if found.directory != run.directory]


def print_json(value: Any) -> None:
    click.echo(json.dumps(_finite(value), indent=2, default=str, allow_nan=False))


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by their text."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def report(as_json: bool, text: str, **facts: Any) -> None:
    """Print a command's outcome: the facts as JSON, or else the text."""
    if as_json:
        print_json(facts)
    else:
        say(text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def say(text: str) -> None:
    click.echo(printable(text))


def print_table(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print rows under their titles. Nothing is cut off, so lines can be piped.

    A column whose title starts with ">" is aligned to the right, and one with "<" or neither to the left.
    """
    lines = [
        [printable(title[1:] if title[:1] in "<>" else title) for title in columns],
        *([_cell(value) for value in row] for row in rows),
    ]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = zip(columns, line, widths, strict=True)
        text = "  ".join(cell.rjust(width) if title[:1] == ">" else cell.ljust(width) for title, cell, width in cells)
        click.secho(text.rstrip(), bold=not number)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar. There is only a bar on a terminal."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bars:
        task = bars.add_task(title, total=total)
        yield lambda amount: bars.advance(task, amount)
