"""The page for a folder of runs."""

from __future__ import annotations

import difflib
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from savegame.errors import SavegameError
from savegame.policy.quantities import format_size
from savegame.report import facts, figures, groups, markup, sweep
from savegame.report.groups import RunGroup
from savegame.report.markup import TableCell
from savegame.report.sweep import RunSummary
from savegame.run import Run
from savegame.store.logs import Curve

_SHOWN_GROUPS = 10


@dataclass
class SweepFacts:
    """All that is known of a folder of runs. `problems` names what could not be read."""

    name: str
    runs: list[RunSummary]
    groups: list[RunGroup] = field(default_factory=list)  # the best first
    settings: list[str] = field(default_factory=list)  # those that the groups go by
    modes: set[str] = field(default_factory=set)  # of the runs that have a score
    scores: dict[str, Curve] = field(default_factory=dict)  # by run
    metrics: dict[str, dict[str, Curve]] = field(default_factory=dict)  # by metric and run
    problems: list[str] = field(default_factory=list)

    def best_first(self, score: float | None) -> float:
        """Return a key to sort by. Scores are not ranked where some runs maximise theirs and others minimise."""
        if score is None or len(self.modes) != 1:
            return math.inf
        return -score if self.modes == {"max"} else score


def render(
    folder: Path, runs: Sequence[Run], group_by: Sequence[str], progress: Callable[[float], None]
) -> tuple[bytes, SweepFacts]:
    """Return the page's bytes, and the facts that it shows. The runs are only read."""
    document = markup.Document()
    found = SweepFacts(folder.name, [sweep.summarise(run, folder) for run in runs])
    _check_names(group_by, found.runs)
    for run in found.runs:
        _add_curves(found, run)
        progress(1 / len(runs))
    if len(found.modes) > 1:
        found.problems.append("Some runs maximise their score and others minimise it, so none is called the best.")
    found.settings = list(group_by) or groups.compared(found.runs)
    unranked = groups.by_settings(found.runs, group_by) if group_by else groups.automatic(found.runs)
    found.groups = sorted(unranked, key=lambda group: found.best_first(_mean_score(group)))
    return document.render(found.name, _body(found, document)), found


def _check_names(group_by: Sequence[str], runs: Sequence[RunSummary]) -> None:
    known = sorted({name for run in runs for name in run.settings})
    for name in group_by:
        if name not in known:
            offers = difflib.get_close_matches(name, known) or sweep.differing(runs)
            remedy = f"Choose among: {', '.join(offers)}." if offers else "A Logger's config records them."
            raise ValueError(f"No run has the setting {name!r} to group by. {remedy}")


def _add_curves(found: SweepFacts, run: RunSummary) -> None:
    """Add a run's scores and metrics, thinned at once so that only one run's whole history is in memory."""
    try:
        gathered = facts.gather(run.path)
    except (SavegameError, OSError) as error:
        found.problems += dict.fromkeys([*run.problems, str(error)])
        return
    found.problems += dict.fromkeys([*run.problems, *gathered.problems])
    scored = [(save.step, save.score) for save in gathered.saves if save.score is not None and not save.abandoned]
    if scored:
        found.scores[run.name] = groups.thinned(Curve(*np.array(scored, float).T))
        found.modes.add(gathered.mode)
    for name, curve in gathered.metrics.items():
        found.metrics.setdefault(name, {})[run.name] = groups.thinned(curve)


def _scores(group: RunGroup) -> list[float]:
    return [run.best_score for run in group.runs if run.best_score is not None]


def _mean_score(group: RunGroup) -> float | None:
    return statistics.fmean(_scores(group)) if _scores(group) else None


def _body(found: SweepFacts, document: markup.Document) -> str:
    differing = sweep.differing(found.runs)
    configured = next((run for run in found.runs if run.settings), None)
    shared = [pair for pair in configured.settings.items() if pair[0] not in differing] if configured else []
    ignored = ", ".join(name for name in differing if name not in found.settings)
    groups_note = "tick those to draw" + (f"; runs of one group may differ in {ignored}" if ignored else "")
    band_note = "each group's mean, in a band from its lowest run to its highest; dotted where some runs have no value"
    parts = [
        f"<header><h1>{markup.escape(found.name)}</h1></header>",
        markup.problems(found.problems),
        markup.tiles(_tiles(found)),
        markup.section("Groups", [_group_table(found)], note=groups_note),
        markup.section("Curves", _plots(found, document), 2, band_note),
        markup.section("Runs", [_run_table(found, groups.shown(found.runs))], note="click a heading to sort"),
        markup.section("Settings that all share", [markup.table(("setting", "value"), shared, most=math.inf)]),
        markup.footer(),
    ]
    return "".join(parts)


def _tiles(found: SweepFacts) -> Iterator[tuple[str, str, str]]:
    states = ", ".join(f"{count} {state}" for state, count in Counter(run.state for run in found.runs).most_common())
    yield "Runs", f"{len(found.runs):,}", states
    run, group = min(found.runs, key=lambda run: found.best_first(run.best_score)), found.groups[0]
    if math.isfinite(found.best_first(run.best_score)):
        yield "Best group", f"{_mean_score(group):.5g}", group.label
        yield "Best run", f"{run.best_score:.5g}", f"{run.name}, at step {run.best_step:,}"
    checkpoints = sum(run.checkpoints for run in found.runs)
    yield "On disk", format_size(sum(run.bytes for run in found.runs)), f"{checkpoints:,} checkpoints"


def _plots(found: SweepFacts, document: markup.Document) -> Iterator[str]:
    def figure(curves: dict[str, Curve]) -> figures.Figure:
        traces = []
        for index, group in enumerate(found.groups):
            if members := [curves[run.name] for run in group.runs if run.name in curves]:
                traces += figures.group_traces(index, group.label, groups.band(members), len(members))
        return figures.of_groups(traces)

    if found.scores:
        yield document.plot("Score", figure(found.scores), "of each save, by step", "wide")
    for name in sorted(found.metrics, key=lambda name: not name.startswith("eval/")):
        yield document.plot(name, figure(found.metrics[name]), css_class="tall")
    if not found.metrics:
        yield '<p class="note wide">These runs have no metrics. savegame.listeners.Logger records them.</p>'


def _group_table(found: SweepFacts) -> str:
    rows = []
    for index, group in enumerate(found.groups):
        scores, ticked = _scores(group), " checked" if index < _SHOWN_GROUPS else ""
        box = (
            f'<input type="checkbox" data-group="{index}" aria-label="Draw group {index + 1}" '
            f'style="accent-color:{figures.color_of(index)}"{ticked}>'
        )
        deviation = statistics.stdev(scores) if len(scores) > 1 else None
        spread = [_mean_score(group), deviation, min(scores, default=None), max(scores, default=None)]
        rows.append([TableCell(str(index + 1), index, box), _count(len(group.runs)), *map(_score, spread), group.label])
    head = ("group", "runs ", "mean best score ", "standard deviation ", "lowest ", "highest ", "settings")
    return markup.table(head, rows, most=math.inf, sortable=True)


def _run_table(found: SweepFacts, differing: list[str]) -> str:
    numbers = {run.name: index for index, group in enumerate(found.groups) for run in group.runs}
    rows = []
    for run in found.runs:
        index = numbers[run.name]
        dot = f'<i class="dot" style="background:{figures.color_of(index)}"></i>'
        group = TableCell(str(index + 1), index, dot)
        best = _score(run.best_score), _count(run.best_step)
        size = TableCell(format_size(run.bytes), run.bytes)
        settings = [TableCell(sweep.text_of(run, name), facts.number(run.settings.get(name))) for name in differing]
        rows.append([run.name, group, run.state, _count(run.step), *best, size, *settings])
    head = ("run", "group", "state", "step ", "best score ", "at step ", "size ", *map(str.rstrip, differing))
    return markup.table(head, rows, most=math.inf, sortable=True)


def _count(value: int | None) -> TableCell:
    return TableCell("" if value is None else f"{value:,}", value)


def _score(value: float | None) -> TableCell:
    return TableCell("" if value is None else f"{value:.5g}", value)
