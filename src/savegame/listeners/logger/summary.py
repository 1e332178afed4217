"""The summaries at a run's start and end."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from savegame.format.names import printable
from savegame.listeners.logger.values import flatten

_LISTED = 12


def listing(values: Mapping[str, Any]) -> str:
    """Return the first few values on one line, such as `lr=0.001  seed=1  and 3 more`."""
    flat = flatten(values)
    shown = [f"{name}={value:.6g}" if type(value) is float else f"{name}={value!s:.40}" for name, value in flat.items()]
    return "  ".join(shown[:_LISTED]) + (f"  and {len(shown) - _LISTED} more" if len(shown) > _LISTED else "")


def show(title: str, rows: Mapping[str, str | None]) -> None:
    """Print a title and the rows that are not empty to standard error."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows.items():
        if text:
            table.add_row(Text(f"  {label}"), Text(printable(text)))
    console = Console(file=sys.stderr, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a job's log file is searched line by line
    with console.capture() as captured:
        console.print(Text(printable(title), style="bold"), table)
    sys.stderr.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
