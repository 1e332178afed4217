"""The HTML that both kinds of report share. All of a run's text passes through `escape`, and a page loads nothing."""

from __future__ import annotations

import html
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from savegame._version import __version__
from savegame.errors import missing_extra
from savegame.format.names import printable
from savegame.report.figures import Figure

_MOST_ROWS = 200
_ASSETS = ("page.css", "page.js")
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:; media-src data:"
)


@dataclass
class TableCell:
    """A cell of a sortable table. `before` is markup of our own, which is not escaped."""

    text: str
    number: float | None = None  # what it sorts by; cells without one sort by their text
    before: str = ""


def escape(value: Any) -> str:
    return html.escape(printable(str(value)))


def when(seconds: float) -> str:
    """Format a time in UTC, or return "" for one that is out of range."""
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):
        return ""


def table(
    head: Sequence[str], rows: Sequence[Sequence[Any]], *, most: float = _MOST_ROWS, sortable: bool = False
) -> str:
    """Return a table of the last `most` rows. A title in `head` that ends in a space marks a column of numbers."""
    if not rows:
        return ""
    classes = [' class="n"' if name.endswith(" ") else "" for name in head]
    titles = [f"<button>{escape(name)}</button>" if sortable else escape(name) for name in head]
    top = "".join(f"<th{style}>{title}</th>" for style, title in zip(classes, titles, strict=True))
    left_out = int(max(0, len(rows) - most))
    note = f'<p class="note">{left_out:,} earlier rows are left out.</p>' if left_out else ""
    body = "".join("<tr>" + "".join(map(_cell, row, classes)) for row in rows[left_out:])
    kind = ' class="sortable"' if sortable else ""
    return f'<div class="card wide scroll">{note}<table{kind}><thead><tr>{top}<tbody>{body}</table></div>'


def _cell(value: Any, attributes: str) -> str:
    cell = value if isinstance(value, TableCell) else TableCell(str(value))
    if cell.number is not None:
        attributes += f' data-number="{cell.number!r}"'
    return f"<td{attributes}>{cell.before}{escape(cell.text)}</td>"


def section(title: str, cards: Iterable[str], columns: int = 3, note: str = "") -> str:
    """Return the cards in a grid under a heading, or "" if there are none."""
    content = "".join(cards)
    aside = note and f'<span class="note">{escape(note)}</span>'
    return content and f'<section><h2>{title}{aside}</h2><div class="grid of{columns}">{content}</div></section>'


def tiles(figures: Iterable[tuple[str, str, str]]) -> str:
    """Return a row of tiles, each from a title, a figure and a note."""
    cards = (
        f'<div class="card"><h3>{title}</h3><b>{escape(figure)}</b><p class="note">{escape(note)}</p></div>'
        for title, figure, note in figures
    )
    return f'<div class="tiles">{"".join(cards)}</div>'


def problems(texts: Iterable[str]) -> str:
    return "".join(f'<p class="problem">{escape(text)}</p>' for text in texts)


def footer(more: Iterable[str] = ()) -> str:
    text = " · ".join([f"Written {when(time.time())} UTC by savegame {__version__}", *more])
    return f"<footer>{escape(text)}</footer>"


class Document:
    """One HTML page, with the plots that have been added to it."""

    def __init__(self) -> None:
        try:
            from plotly.offline import get_plotlyjs
        except ImportError as error:
            raise missing_extra("A report", "report", "plotly") from error
        self._library = get_plotlyjs()
        self._figures: list[Figure] = []

    def plot(self, title: str, figure: Figure, note: str = "", css_class: str = "") -> str:
        """Add a plot to the page, and return the card in which it will be drawn."""
        self._figures.append(figure)
        height = f' style="height:{int(figure["layout"].pop("height"))}px"' if "height" in figure["layout"] else ""
        return (
            f'<div class="card {css_class}"><h3>{escape(title)}<span class="note">{escape(note)}</span></h3>'
            f'<div class="plot" id="plot-{len(self._figures) - 1}"{height}></div></div>'
        )

    def render(self, title: str, body: str) -> bytes:
        """Return the whole file, with its style, scripts and plots inside it."""
        data = json.dumps(self._figures, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        style, script = (resources.files("savegame.report").joinpath(name).read_text("utf-8") for name in _ASSETS)
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(title)} · savegame</title><style>{style}</style></head>\n<body><main>{body}</main>\n"
            f'<script type="application/json" id="figures">{data}</script>\n'
            f"<script>{self._library}</script>\n<script>{script}</script></body></html>\n"
        ).encode()
