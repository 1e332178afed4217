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
        for old in earlier:
            if old.cause != cause:
                continue
            still = {name: then for name, then in old.paths.items() if counts.get(name, 0) > then}
            found.append(Fallback(old.commit, cause, still))
            counts = {name: count for name, count in counts.items() if name not in still}
        previous = {name: getattr(before[name], cause) for name in counts if name in before}
        found.append(Fallback(commit, cause, {name: then for name, then in previous.items() if counts[name] > then}))
    unrelated = [old for old in earlier if old.cause in ("skip", "phase")]
    return unrelated + _gravest([fallback for fallback in found if fallback.paths], now)


def _gravest(found: list[Fallback], now: Tallies) -> list[Fallback]:
    """Return those of a few checkpoints: first for the arrays with the least left that is finite, then the earliest."""

    def rank(fallback: Fallback) -> tuple[float, int]:
        return -max(now[name].nonfinite / now[name].size for name in fallback.paths), fallback.commit

    commits = list(dict.fromkeys(fallback.commit for fallback in sorted(found, key=rank)))[:MOST_BEFORE_NAN]
    return [fallback for fallback in found if fallback.commit in commits]


def after_skip(earlier: Sequence[Fallback], commit: int, patterns: Iterable[str]) -> list[Fallback]:
    """Return the fallbacks after a resume from `commit` that skipped these patterns.

    A requeued job skips the same again. So each pattern keeps the first and the last checkpoint that it applied to.
    """
    found = list(earlier)
    for pattern in patterns:
        alike = [fallback for fallback in found if fallback.cause == "skip" and pattern in fallback.paths]
        found = [fallback for fallback in found if fallback not in alike[1:]]
        if not alike or alike[0].commit != commit:
            found.append(Fallback(commit, "skip", {pattern: 0}))
    return found


def after_phase(earlier: Sequence[Fallback], commit: int, phase: int) -> list[Fallback]:
    """Return the fallbacks once a loop has ended with this commit, which every restart needs to pass the loop by."""
    return [*earlier, Fallback(commit, "phase", {str(phase): 0})]


def end_of_phase(fallbacks: Sequence[Fallback], phase: int) -> int | None:
    """Return the commit with which this loop ended, if it is among the fallbacks."""
    return next((kept.commit for kept in fallbacks if kept.cause == "phase" and str(phase) in kept.paths), None)


def after_rollback(restored: Sequence[Fallback], newest: Sequence[Fallback]) -> list[Fallback]:
    """Return the fallbacks when a run goes on from an earlier checkpoint. What was skipped since stays skipped."""
    return [kept for kept in restored if kept.cause != "skip"] + [kept for kept in newest if kept.cause == "skip"]
