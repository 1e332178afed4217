"""Notices that an array which training never changed has other values in this start, as a new dataset has."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping

from savegame.format.manifest import RESERVED_ITEMS
from savegame.format.paths import matches
from savegame.loop.report import ResumeReport
from savegame.snapshot.sources import Array, Encoded
from savegame.state.census import probes
from savegame.state.tracker import Tracker

log = logging.getLogger("savegame")

_MOST_NAMED = 3


def _candidates(items: Mapping[str, Encoded]) -> Iterator[Array]:
    """Leave out weights, and buffers that have a `Ring`: those are there to be trained."""
    for name, item in items.items():
        for array in item.arrays if name not in RESERVED_ITEMS else ():
            is_trained = array.group.whole or array.ring or array.leaf.grad
            if array.steady and not is_trained and array.leaf.device == "cpu" and not array.leaf.immutable:
                yield array


def digests(items: Mapping[str, Encoded]) -> dict[str, str]:
    return {array.name: probes.digest(array.leaf) for array in _candidates(items)}


def report_replaced(report: ResumeReport, first: dict[str, str], now: dict[str, str], tracker: Tracker) -> None:
    """Report the arrays that this start made otherwise than the first, and that a restore gave the first values.

    The restore is right for what a set-up draws at random, and that cannot be told from a new file.
    """
    known = [*report.skipped, *report.new, *report.changed, *(path for path, _, _ in report.overwritten)]
    known += (gap.path for gap in report.gaps if gap.path)
    differing = {name for name in first if now.get(name, first[name]) != first[name]}
    differing = {name for name in differing if not any(matches(name, path) for path in known)}
    restored = (one for one in _candidates(tracker.look().items) if one.name in differing) if differing else ()
    replaced = [one.name for one in restored if probes.digest(one.leaf) == first[one.name]]
    for name in replaced:
        report.changed[name] = "data that training never changed", "other data in this start, which is NOT used"
    if replaced:
        more = f" and {len(replaced) - _MOST_NAMED} more" if len(replaced) > _MOST_NAMED else ""
        log.warning(
            "This start has other data in %s%s than the first had, and training never changed that. The saved data is "
            'restored, which is right if the set-up draws it at random. To use the new data, resume with skip=["%s"], '
            "or with --skip %s under savegame run.",
            *(", ".join(replaced[:_MOST_NAMED]), more, replaced[0], replaced[0]),
        )
