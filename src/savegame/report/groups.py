"""Which runs of a sweep are seeds of one experiment, and their curves taken together."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from savegame.report.sweep import RunSummary, differing, identity, text_of
from savegame.store.logs import Curve

MOST_POINTS = 200

_SEED = re.compile(r"(^|[._-])seed$", re.IGNORECASE)
_PLACE = re.compile(r"(^|[._-])(device|gpu|gpu_id|host|hostname|port)$", re.IGNORECASE)
_LABEL = re.compile(
    r"^(name|id)$|(^|[._-])(run|exp|experiment|job|trial|log|logging|logger|out|output|save|work|checkpoint|wandb)"
    r"[._-]?(name|id|dir|directory|path|folder)$|(^|[._-])(timestamp|date|start_time|uuid)$",
    re.IGNORECASE,
)
_SEED_IN_NAME = re.compile(r"(seed[-_=]?|(?<![a-z0-9])s)([0-9]+)", re.IGNORECASE)
_TIME_IN_NAME = re.compile(r"(?<!\d)(20\d\d-\d\d-\d\d(.\d\d[-:]\d\d([-:]\d\d)?)?|20\d{6}[-_]\d{4,6}|1[5-9]\d{8})(?!\d)")


@dataclass
class RunGroup:
    """Runs that are seeds of one experiment."""

    label: str
    runs: list[RunSummary]


class Band(NamedTuple):
    """A group's curve: at each step the mean, lowest and highest of the runs with a value there, and their number."""

    steps: np.ndarray
    mean: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    runs: np.ndarray


def shown(runs: Sequence[RunSummary]) -> list[str]:
    """Return the settings that differ, without those that only name a run."""
    configured = [run for run in runs if run.settings]

    def only_names_the_run(name: str) -> bool:
        return bool(_LABEL.search(name)) and len({identity(run, name) for run in configured}) == len(configured)

    return [name for name in differing(runs) if not only_names_the_run(name)]


def compared(runs: Sequence[RunSummary]) -> list[str]:
    """Return the shown settings that tell experiments apart: not a seed, nor where a run ran."""
    return [name for name in shown(runs) if not (_SEED.search(name) or _PLACE.search(name))]


def by_settings(runs: Sequence[RunSummary], settings: Sequence[str]) -> list[RunGroup]:
    """Group the runs that agree in these settings."""
    alike = _split(runs, lambda run: tuple(identity(run, name) for name in settings))
    return [RunGroup(_label(members[0], settings), members) for members in alike]


def automatic(runs: Sequence[RunSummary]) -> list[RunGroup]:
    """Group the runs by the compared settings.

    Folder names decide for runs with no settings, and between two runs of one seed.
    """
    groups = []
    for group in by_settings([run for run in runs if run.settings], compared(runs)):
        seeds = [seed for run in group.runs if (seed := _seed(run))]
        parts = _split(group.runs, _experiment) if len(set(seeds)) < len(seeds) else [group.runs]
        if len(parts) == 1:
            groups.append(group)
        else:
            groups += (RunGroup(f"{_experiment(members[0])}: {group.label}", members) for members in parts)
    bare = _split([run for run in runs if not run.settings], _experiment)
    return [*groups, *(RunGroup(_experiment(members[0]), members) for members in bare)]


def _split(runs: Sequence[RunSummary], key: Callable[[RunSummary], Hashable]) -> list[list[RunSummary]]:
    parts: dict[Hashable, list[RunSummary]] = {}
    for run in runs:
        parts.setdefault(key(run), []).append(run)
    return list(parts.values())


def _label(run: RunSummary, settings: Sequence[str]) -> str:
    return ", ".join(f"{name}={text_of(run, name)}" for name in settings if name in run.settings) or "same settings"


def _seed(run: RunSummary) -> tuple[str | None, ...]:
    """Return the seeds in a run's settings, or else those in its name."""
    recorded = tuple(
        identity(run, name) for name, value in run.settings.items() if _SEED.search(name) and value is not None
    )
    return recorded or tuple(number for _, number in _SEED_IN_NAME.findall(run.name))


def _experiment(run: RunSummary) -> str:
    """Return the run's name with a * for its seed and its time."""
    return _SEED_IN_NAME.sub(r"\1*", _TIME_IN_NAME.sub("*", run.name))


def thinned(curve: Curve) -> Curve:
    """Reduce a curve to one value for each step, and to means over stretches if that leaves more than `MOST_POINTS`."""
    _, starts = np.unique(curve.steps, return_index=True)
    if len(starts) > MOST_POINTS:
        starts = starts[np.linspace(0, len(starts), MOST_POINTS, endpoint=False).astype(int)]
    counts = np.diff(starts, append=len(curve.steps))
    with np.errstate(all="ignore"):
        steps, values = (np.add.reduceat(column.astype(float), starts) / counts for column in curve)
    return Curve(steps, np.where(np.isfinite(values), values, np.nan))


def band(curves: Sequence[Curve]) -> Band:
    """Combine thinned curves. Runs log at steps of their own, so each is interpolated, and never beyond its ends."""
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    if len(steps) > MOST_POINTS:
        ends = [curve.steps[end] for curve in curves for end in (0, -1)]
        steps = np.union1d(np.linspace(steps[0], steps[-1], MOST_POINTS), ends)
    values = np.array([np.interp(steps, *curve, left=np.nan, right=np.nan) for curve in curves])
    runs = np.isfinite(values).sum(axis=0)
    with np.errstate(all="ignore"):
        mean = np.nansum(values, axis=0) / runs
    return Band(steps, mean, np.fmin.reduce(values), np.fmax.reduce(values), runs)
