"""The page for one run."""

from __future__ import annotations

import base64
import math
import statistics
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from savegame.listeners.logger.values import flatten
from savegame.policy.quantities import format_duration, format_size
from savegame.report import drift, figures, markup
from savegame.report.facts import RunFacts, SaveRecord, Video, gather
from savegame.report.markup import escape, section, table, when
from savegame.store.logs import Row

VIDEO_BYTES = 40_000_000
_MOST_VIDEOS = 12


class _Page:
    """The sections of a run's page, as HTML."""

    def __init__(self, facts: RunFacts, moved: drift.Drift | None, document: markup.Document) -> None:
        self.facts, self.moved = facts, moved
        self._plot = document.plot

    def body(self) -> str:
        facts = self.facts
        titles = ("step ", "saved (UTC)", "score ", "size ", "its own ", "kept as")
        checkpoints = table(titles, [_checkpoint_row(save) for save in facts.kept])
        events = [(f"{row['step']:,}", when(row["time"]), what) for row in facts.events if (what := _describe(row))]
        texts = [(name, f"{step:,}", text) for name, (step, text) in facts.texts.items()]
        settings = table(("setting", "value"), list(flatten(facts.settings).items()), most=math.inf)
        versions = [f"{name} {version}" for name, version in facts.environment.items()]
        sections = [
            section("Training", self._training(), 2 if len(facts.metrics) in (2, 4) else 3),
            section("Weight drift", self._drift(), 2),
            section("Save cost and disk use", self._cost()),
            section("Videos", self._videos(), 4),
            section("Checkpoints", [checkpoints]),
            section("Events", [table(("step ", "when (UTC)", "what"), events)]),
            section("Text", [table(("name", "step ", "last value"), texts)]),
            section("Config", [settings]),
        ]
        top = [self._header(), markup.problems(facts.problems), self._tiles()]
        return "".join([*top, *sections, markup.footer(versions)])

    def _header(self) -> str:
        facts = self.facts
        start = facts.starts[-1] if facts.starts else {}
        last = next((event for event in reversed(facts.events) if event.get("event") in ("start", "end")), None)
        status = last and last.get("status", "running or killed")
        pill = (
            f'<span class="pill {"good" if status == "finished" else "warn"}">{escape(status)}</span>' if status else ""
        )
        tags = start["tags"] if isinstance(start.get("tags"), list) else []
        pills = pill + "".join(f'<span class="pill">{escape(tag)}</span>' for tag in tags)
        notes = f"<p>{escape(start['notes'])}</p>" if start.get("notes") else ""
        return f"<header><h1>{escape(facts.name)}</h1>{pills}{notes}</header>"

    def _tiles(self) -> str:
        facts, best = self.facts, self.facts.best
        tiles = []
        if facts.kept:
            tiles.append(("Latest step", f"{facts.kept[-1].step:,}", f"{when(facts.kept[-1].time)} UTC"))
        if best:
            tiles.append(("Best score", f"{best.score:.5g}", f"at step {best.step:,}"))
        made = f"of {facts.saves[-1].commit:,} saved" if facts.saves else "none saved yet"
        tiles.append(("Checkpoints", f"{len(facts.kept):,}", made))
        if facts.starts:
            tiles.append(("Restarts", f"{len(facts.restarts):,}", _how_restarted(facts)))
        if stalls := [save.stall_seconds for save in facts.saves if save.stall_seconds is not None]:
            median = format_duration(statistics.median(stalls))
            tiles.append(("Median stall", median, f"{format_duration(max(stalls))} at most"))
        tiles.append(
            ("On disk", format_size(facts.disk_bytes), f"{format_size(facts.checkpoint_bytes)} in checkpoints")
        )
        return markup.tiles(tiles)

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
                        f'<div class="card"><h3>{escape(video.name)}<span class="note">step {video.step:,}</span></h3>'
                        f'<video controls muted loop playsinline src="data:video/mp4;base64,{source}"></video></div>'
                    )
        yield from reversed(cards)
        if left_out := len(self.facts.videos) - len(cards):
            yield f'<p class="note wide">{left_out:,} more are in the run\'s logs/videos folder.</p>'


def _checkpoint_row(save: SaveRecord) -> list[str]:
    notes = list(save.reasons)
    if not save.healthy:
        notes.append("has NaN")
    if save.abandoned:
        notes.append("rolled back")
    score = "" if save.score is None else f"{save.score:.6g}"
    sizes = format_size(save.own_bytes + save.shared_bytes), format_size(save.own_bytes)
    return [f"{save.step:,}", when(save.time), score, *sizes, ", ".join(notes)]


def _how_restarted(facts: RunFacts) -> str:
    """Sum up the restarts by the worst kind among them."""
    if not facts.restarts:
        return "never restarted"
    if inexact := sum(start.get("exact") is False for start in facts.starts[1:]):
        return f"{inexact} inexact"
    if afresh := sum(start.get("exact") is None for start in facts.starts[1:]):
        return f"{afresh} from the beginning"
    return "resumed exactly"


def _describe(event: Row) -> str | None:
    """Return the text for an alert, a start or an end, and None for the events that the page leaves out."""
    kind = event.get("event")
    if kind == "alert":
        return f"Alert ({event.get('kind')}): {' '.join(str(event.get('message')).split())}"
    if kind == "end":
        return str(event.get("status")).capitalize()
    if kind != "start":
        return None
    resumed = "Resumed exactly" if event.get("exact") else "Resumed inexactly"
    what = resumed if event.get("commit") else "Started"
    changed = event["changed"] if isinstance(event.get("changed"), dict) else {}
    pairs = (f"{name}: {' → '.join(map(repr, pair))}" for name, pair in changed.items() if isinstance(pair, list))
    return "; ".join([what, *pairs])


def render(directory: Path, progress: Callable[[float], None] = lambda share: None) -> tuple[bytes, RunFacts]:
    """Return the page's bytes, and the facts that it shows. The run is only read."""
    document = markup.Document()
    facts = gather(directory)
    body = _Page(facts, drift.measure(facts, progress), document).body()
    return document.render(facts.name, body), facts
