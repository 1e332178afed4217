"""Decides which earlier checkpoints stay because they hold something that the newest has lost.

Such a checkpoint is a *fallback*. Each manifest lists those that are still needed. Nothing here can tell a diverged
array from one in which NaN is normal, so a fallback is only kept. A resume does not prefer it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from savegame.format.manifest import Fallback

MOST_BEFORE_NAN = 4  # checkpoints
# As `savegame ls` gives them.
REASONS = {"nonfinite": "before NaN", "nan": "before NaN", "skip": "before skip", "phase": "end of a loop"}


class Tally(NamedTuple):
    """Counts of one array's elements."""

    nonfinite: int
    nan: int  # counted apart, since a table that is masked with infinity can still turn NaN
    size: int


Tallies = Mapping[str, Tally]  # by the name of the array


def after_save(earlier: Sequence[Fallback], commit: int, before: Tallies, now: Tallies) -> list[Fallback]:
    """Return the fallbacks of a new checkpoint. The one before it is `commit`, and had `earlier` and `before`.

    An array that has gained NaN keeps the checkpoint before that, until its count is back to what it was there.
    """
    found: list[Fallback] = []
    for cause in ("nonfinite", "nan"):
        counts = {name: count for name, tally in now.items() if (count := getattr(tally, cause))}
        for one in (one for one in earlier if one.cause == cause):
            still = {name: then for name, then in one.paths.items() if counts.get(name, 0) > then}
            found.append(Fallback(one.commit, cause, still))
            counts = {name: count for name, count in counts.items() if name not in still}
        previous = {name: getattr(before[name], cause) for name in counts if name in before}
        found.append(Fallback(commit, cause, {name: then for name, then in previous.items() if counts[name] > then}))
    return [
        *(one for one in earlier if one.cause in ("skip", "phase")),
        *_gravest([one for one in found if one.paths], now),
    ]


def _gravest(found: list[Fallback], now: Tallies) -> list[Fallback]:
    """Limit their number. The arrays with the least left that is finite count first, and then the earliest."""

    def rank(one: Fallback) -> tuple[float, int]:
        return -max(now[name].nonfinite / now[name].size for name in one.paths), one.commit

    commits = list(dict.fromkeys(one.commit for one in sorted(found, key=rank)))[:MOST_BEFORE_NAN]
    return [one for one in found if one.commit in commits]


def after_skip(earlier: Sequence[Fallback], commit: int, patterns: Iterable[str]) -> list[Fallback]:
    """Return the fallbacks after a resume from `commit` that skipped these patterns.

    A requeued job skips the same again. So each pattern keeps the first and the last checkpoint that it applied to.
    """
    found = list(earlier)
    for pattern in patterns:
        alike = [one for one in found if one.cause == "skip" and pattern in one.paths]
        found = [one for one in found if one not in alike[1:]]
        if not alike or alike[0].commit != commit:
            found.append(Fallback(commit, "skip", {pattern: 0}))
    return found


def after_phase(earlier: Sequence[Fallback], commit: int, phase: int) -> list[Fallback]:
    """Return the fallbacks once a loop has ended with this commit, which every restart needs to pass the loop by."""
    return [*earlier, Fallback(commit, "phase", {str(phase): 0})]


def end_of_phase(fallbacks: Sequence[Fallback], phase: int) -> int | None:
    return next((one.commit for one in fallbacks if one.cause == "phase" and str(phase) in one.paths), None)


def after_rollback(restored: Sequence[Fallback], newest: Sequence[Fallback]) -> list[Fallback]:
    """Return the fallbacks when a run goes on from an earlier checkpoint. What was skipped since stays skipped."""
    return [one for one in restored if one.cause != "skip"] + [one for one in newest if one.cause == "skip"]
