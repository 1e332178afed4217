"""Tells a script that depends on the hashes of strings from one that only holds such a hash.

Without PYTHONHASHSEED, each start of Python hashes strings in its own way. The check's first resume runs under another
seed than the straight run, as a real restart would. If it matches, the seed does not matter. Otherwise the script is
judged under one seed, and that first resume then shows what the other seed alone does.
"""

from __future__ import annotations

from savegame.check.compare import Difference
from savegame.check.result import CheckResult
from savegame.check.trial import Trial
from savegame.check.verdict import Experiment
from savegame.discovery.orders import HASH_SEED

OTHER_SEED = "1"

_DEPENDS = (
    "Depends on string hashes, which differ at each start of Python. Set PYTHONHASHSEED=0 for every start, as "
    "`savegame run` does, or keep the order of sets and hash() out of training."
)


def leaves_no_trace(experiment: Experiment, resumed: Trial) -> bool:
    """Return True if a resume under the other seed is just like the straight run."""
    return not _lost_orders(resumed) and not experiment.first_difference(experiment.straight, resumed, after=-1)


def judge(result: CheckResult, experiment: Experiment, resumed: Trial) -> None:
    """Amend the result of a check under one seed by a resume under the other."""
    if result.verdict not in ("exact", "inconclusive"):
        return
    harmless: list[str] = []
    found: list[Difference] = []
    while first := experiment.first_difference(experiment.straight, resumed, *harmless, after=-1):
        # What the script computes at its start differs at once. It matters only if something else comes to differ.
        is_start = first[0] == min(resumed.points)
        paths = [one.path for one in first[1] if (is_start or _is_hash(one)) and one.path not in harmless]
        if not paths:
            found = first[1]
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
    return [f"Inexact: {reason}" for reason in resumed.inexact if HASH_SEED in reason]
