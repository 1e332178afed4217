"""Tells a script that depends on the hashes of strings from one that only holds such a hash.

Without PYTHONHASHSEED, each start of Python hashes strings in its own way. The check's first resume runs under another
seed than the straight (uninterrupted) run, as a real restart would. If it matches, the seed does not matter. Otherwise
the script is judged under one seed, and that first resume then shows what the other seed alone does.
"""

from __future__ import annotations

from savegame.check.compare import Difference
from savegame.check.result import CheckResult
from savegame.check.trial import Trial
from savegame.check.verdict import ResumeTest
from savegame.discovery.orders import HASH_SEED

OTHER_SEED = "1"

_DEPENDS = (
    "Depends on string hashes, which differ at each start of Python. Set PYTHONHASHSEED=0 for every start, as "
    "`savegame run` does, or keep the order of sets and hash() out of training."
)


def leaves_no_trace(test: ResumeTest, resumed: Trial) -> bool:
    """Return True if a resume under the other seed is just like the straight run."""
    return not _lost_orders(resumed) and not test.first_difference(test.straight, resumed, after=-1)


def judge(result: CheckResult, test: ResumeTest, resumed: Trial) -> None:
    """Amend the result of a check under one seed by a resume under the other."""
    if result.verdict not in ("exact", "inconclusive"):
        return
    harmless: list[str] = []
    found: list[Difference] = []
    while first := test.first_difference(test.straight, resumed, *harmless, after=-1):
        count, differences = first
        # What the script computes at its start differs at once. It matters only if something else comes to differ.
        is_start = count == min(resumed.points)
        excusable = [difference.path for difference in differences if is_start or _is_hash(difference)]
        paths = [path for path in excusable if path not in harmless]
        if not paths:
            found = differences
            break
        harmless += paths
    if found or _lost_orders(resumed):
        result.notes[:0] = [*_lost_orders(resumed), f"Under one seed: {result.summary}"]
        result.verdict, result.summary, result.differences = "loses state", _DEPENDS, found
    elif harmless:
        result.notes.append(f"Different under another {HASH_SEED}, with no effect on the rest: {', '.join(harmless)}.")


def _is_hash(difference: Difference) -> bool:
    return difference.is_number and "hash" in difference.path.rpartition(".")[2]


def _lost_orders(resumed: Trial) -> list[str]:
    """Return a note for each set whose order the resume could not bring back under the other seed."""
    return [f"Inexact: {reason}" for reason in resumed.inexact if HASH_SEED in reason]
