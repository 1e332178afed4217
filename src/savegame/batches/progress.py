"""Shows how far a replay of batches has come."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from savegame.loop.peers import own_rank
from savegame.state.global_random import generators_kept

_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[], None]]:
    """Show a bar, and yield the call that advances it. It has no thread, because workers are forked while it shows."""
    with generators_kept():  # rich draws from Python's generator when it is imported
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True, quiet=own_rank() != 0)
    columns = ("savegame: replaying batches", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    task, drawn = bar.add_task("", total=total), time.monotonic()

    def advance() -> None:
        nonlocal drawn
        bar.advance(task)
        if time.monotonic() - drawn > _REDRAW_SECONDS:
            drawn = time.monotonic()
            with generators_kept():
                bar.refresh()

    if not console.is_terminal:  # a log file gets the bar only once it is complete
        console.print(f"savegame: replaying {total} batches to find the loader's place", highlight=False)
    with bar:
        yield advance
