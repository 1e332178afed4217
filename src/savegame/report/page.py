"""The HTML. Everything from the run passes through `_e`, and the page may not load anything from anywhere."""

from __future__ import annotations

import base64
import html
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

from savegame._version import __version__
from savegame.errors import missing_extra
from savegame.listeners.logger.summary import printable
from savegame.listeners.logger.values import flatten
from savegame.policy.quantities import format_duration, format_size
from savegame.report import drift, figures
from savegame.report.facts import RunFacts, Video, gather
from savegame.store.logs import Row

VIDEO_BYTES = 40_000_000
_MOST_VIDEOS = 12
_MOST_ROWS = 200
_ASSETS = ("page.css", "page.js")
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:; media-src data:"
)


def _e(value: Any) -> str:
    return html.escape(printable(str(value)))


def _when(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):
        return ""


def _table(head: Sequence[str], rows: Sequence[Sequence[Any]], *, most: float = _MOST_ROWS) -> str:
    """A head that ends in a space is that of a column of numbers."""
    if not rows:
        return ""

    def cells(tag: str, row: Iterable[Any]) -> str:
        sorts = (' class="n"' if name.endswith(" ") else "" for name in head)
        return "<tr>" + "".join(f"<{tag}{sort}>{_e(cell)}</{tag}>" for sort, cell in zip(sorts, row, strict=True))

    left_out = int(max(0, len(rows) - most))
    note = f'<p class="note">{left_out:,} earlier rows are left out.</p>' if left_out else ""
    body = "".join(cells("td", row) for row in rows[left_out:])
    return f'<div class="card wide scroll">{note}<table><thead>{cells("th", head)}<tbody>{body}</table></div>'


def _section(title: str, cards: Iterable[str], columns: int = 3) -> str:
    content = "".join(cards)
    return content and f'<section><h2>{title}</h2><div class="grid of{columns}">{content}</div></section>'


class _Page:
    def __init__(self, facts: RunFacts, moved: drift.Drift | None) -> None:
        self.facts, self.moved = facts, moved
        self.figures: list[figures.Figure] = []

    def body(self) -> str:
        facts = self.facts
        problems = "".join(f'<p class="problem">{_e(problem)}</p>' for problem in facts.problems)
        checkpoints = _table(
            ("step ", "saved (UTC)", "score ", "size ", "its own ", "kept as"),
            [
                (
                    f"{save.step:,}",
                    _when(save.time),
                    "" if save.score is None else f"{save.score:.6g}",
                    format_size(save.own_bytes + save.shared_bytes),
                    format_size(save.own_bytes),
                    ", ".join([*save.reasons, *["has NaN"] * (not save.healthy), *["rolled back"] * save.abandoned]),
                )
                for save in facts.kept
            ],
        )
        events = [(f"{one['step']:,}", _when(one["time"]), what) for one in facts.events if (what := _describe(one))]
        texts = [(name, f"{step:,}", text) for name, (step, text) in facts.texts.items()]
        settings = _table(("setting", "value"), list(flatten(facts.settings).items()), most=math.inf)
        versions = [f"{name} {version}" for name, version in facts.environment.items()]
        sections = [
            _section("Training", self._training(), 2 if len(facts.metrics) in (2, 4) else 3),
            _section("Weight drift", self._drift(), 2),
            _section("Save cost and disk use", self._cost()),
            _section("Videos", self._videos(), 4),
            _section("Checkpoints", [checkpoints]),
            _section("Events", [_table(("step ", "when (UTC)", "what"), events)]),
            _section("Text", [_table(("name", "step ", "last value"), texts)]),
            _section("Config", [settings]),
        ]
        footer = " · ".join([f"Written {_when(time.time())} UTC by savegame {__version__}", *versions])
        return f"{self._header()}{problems}{self._tiles()}{''.join(sections)}<footer>{_e(footer)}</footer>"

    def _header(self) -> str:
        facts = self.facts
        start = facts.starts[-1] if facts.starts else {}
        last = next((one for one in reversed(facts.events) if one.get("event") in ("start", "end")), None)
        status = last and last.get("status", "running or killed")
        pill = f'<span class="pill {"good" if status == "finished" else "warn"}">{_e(status)}</span>' if status else ""
        tags = start["tags"] if isinstance(start.get("tags"), list) else []
        pills = pill + "".join(f'<span class="pill">{_e(tag)}</span>' for tag in tags)
        notes = f"<p>{_e(start['notes'])}</p>" if start.get("notes") else ""
        return f"<header><h1>{_e(facts.name)}</h1>{pills}{notes}</header>"

    def _tiles(self) -> str:
        facts, best = self.facts, self.facts.best
        tiles = []
        if facts.kept:
            tiles.append(("Latest step", f"{facts.kept[-1].step:,}", f"{_when(facts.kept[-1].time)} UTC"))
        if best:
            tiles.append(("Best score", f"{best.score:.5g}", f"at step {best.step:,}"))
        made = f"of {facts.saves[-1].commit:,} saved" if facts.saves else "none saved yet"
        tiles.append(("Checkpoints", f"{len(facts.kept):,}", made))
        if facts.starts:
            inexact = sum(start.get("exact") is False for start in facts.starts[1:])
            afresh = sum(start.get("exact") is None for start in facts.starts[1:])
            how = f"{inexact} inexact" if inexact else f"{afresh} from the beginning" if afresh else "resumed exactly"
            tiles.append(("Restarts", f"{len(facts.restarts):,}", how if facts.restarts else "never restarted"))
        if stalls := [save.stall_seconds for save in facts.saves if save.stall_seconds is not None]:
            median = format_duration(statistics.median(stalls))
            tiles.append(("Median stall", median, f"{format_duration(max(stalls))} at most"))
        tiles.append(
            ("On disk", format_size(facts.disk_bytes), f"{format_size(facts.checkpoint_bytes)} in checkpoints")
        )
        cards = (f'<div class="card"><h3>{a}</h3><b>{_e(b)}</b><p class="note">{_e(c)}</p></div>' for a, b, c in tiles)
        return f'<div class="tiles">{"".join(cards)}</div>'

    def _plot(self, title: str, figure: figures.Figure, note: str = "", sort: str = "") -> str:
        self.figures.append(figure)
        height = f' style="height:{int(figure["layout"].pop("height"))}px"' if "height" in figure["layout"] else ""
        return (
            f'<div class="card {sort}"><h3>{_e(title)}<span class="note">{_e(note)}</span></h3>'
            f'<div class="plot" id="plot-{len(self.figures) - 1}"{height}></div></div>'
        )

    def _training(self) -> Iterable[str]:
        facts = self.facts
        if figure := figures.score(facts):
            better = "higher" if facts.mode == "max" else "lower"
            yield self._plot("Score", figure, f"of each save, by step; {better} is better", "wide")
        for name in sorted(facts.metrics, key=lambda name: not name.startswith("eval/")):
            last = facts.metrics[name].values[-1]
            yield self._plot(name, figures.metric(name, facts.metrics[name], facts), f"last {last:.5g}")
        if not facts.metrics:
            yield '<p class="note wide">This run has no metrics. savegame.listeners.Logger records them.</p>'

    def _drift(self) -> Iterable[str]:
        if self.moved is None:
            yield '<p class="note wide">This takes two checkpoints with weights. keep_every= keeps more of them.</p>'
            return
        some = f"; the {figures.MOST_LAYERS} that moved most" if len(self.moved.layers) > figures.MOST_LAYERS else ""
        note = f"size of the change, relative to the weights{some}"
        yield self._plot("Since the checkpoint before", figures.drift_map(self.moved), note)
        first = f"Since step {self.moved.saves[0].step:,}"
        yield self._plot(first, figures.drift_lines(self.moved), "the layers that moved most", "tall")

    def _cost(self) -> Iterable[str]:
        if self.facts.saves:
            yield self._plot("Time", figures.save_time(self.facts), "of each save", "tall")
            yield self._plot("Bytes", figures.save_bytes(self.facts), "of each save", "tall")
        if self.facts.kept:
            yield self._plot("Disk", figures.disk(self.facts), "of each kept checkpoint", "tall")

    def _videos(self) -> Iterable[str]:
        by_name: dict[str, list[Video]] = {}
        for video in self.facts.videos:
            by_name.setdefault(video.name, []).append(video)
        share = max(1, _MOST_VIDEOS // max(1, len(by_name)))
        chosen = [video for videos in by_name.values() for video in drift.spread(videos, share)]
        cards, room = [], VIDEO_BYTES
        for video in sorted(chosen, key=lambda video: -video.step):  # the newest get the room
            with suppress(OSError):
                if (size := video.path.stat().st_size) <= room:
                    room -= size
                    source = base64.b64encode(video.path.read_bytes()).decode()
                    cards.append(
                        f'<div class="card"><h3>{_e(video.name)}<span class="note">step {video.step:,}</span></h3>'
                        f'<video controls muted loop playsinline src="data:video/mp4;base64,{source}"></video></div>'
                    )
        yield from reversed(cards)
        if left_out := len(self.facts.videos) - len(cards):
            yield f'<p class="note wide">{left_out:,} more are in the run\'s logs/videos folder.</p>'


def _describe(event: Row) -> str | None:
    kind = event.get("event")
    if kind == "alert":
        return f"Alert ({event.get('kind')}): {' '.join(str(event.get('message')).split())}"
    if kind == "end":
        return str(event.get("status")).capitalize()
    if kind != "start":
        return None
    what = "Started" if not event.get("commit") else "Resumed exactly" if event.get("exact") else "Resumed inexactly"
    changed = event["changed"] if isinstance(event.get("changed"), dict) else {}
    pairs = (f"{name}: {' → '.join(map(repr, pair))}" for name, pair in changed.items() if isinstance(pair, list))
    return "; ".join([what, *pairs])


def render(directory: Path, progress: Callable[[float], None] = lambda share: None) -> tuple[bytes, RunFacts]:
    """The file's bytes, and what they tell of. Only reads the run."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise missing_extra("A report", "report", "plotly") from error

    facts = gather(directory)
    page = _Page(facts, drift.measure(facts, progress))
    body = page.body()
    data = json.dumps(page.figures, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    style, script = (resources.files("savegame.report").joinpath(name).read_text("utf-8") for name in _ASSETS)
    document = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_e(facts.name)} · savegame</title><style>{style}</style></head>\n<body><main>{body}</main>\n"
        f'<script type="application/json" id="figures">{data}</script>\n'
        f"<script>{get_plotlyjs()}</script>\n<script>{script}</script></body></html>\n"
    )
    return document.encode(), facts
