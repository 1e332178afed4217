"""Turns what a Checkpointer is given into what it works with."""

from __future__ import annotations

import logging
import math
from typing import Any

from savegame.loop.coordinator import Coordinator
from savegame.loop.peers import world_size
from savegame.loop.signals import SignalGuard
from savegame.policy import quantities
from savegame.run import as_score

log = logging.getLogger("savegame")


def coordinator_for(signals: SignalGuard, distributed: bool, rank_timeout_seconds: float) -> Coordinator:
    """Return the coordinator of a single process, or that of a group of ranks."""
    if not distributed or world_size() == 1:
        return Coordinator(signals)
    from savegame.loop.ranks.group import RankGroup

    return RankGroup(rank_timeout_seconds, signals)


def cap(value: int | str | None, name: str) -> int | None:
    """Return a cap on memory in bytes, or None if none was given."""
    return None if value is None else quantities.size(value, name, least=0)


def check_settings(settings: str | None) -> None:
    if settings not in ("saved", "script", None):
        raise ValueError(f'settings must be "saved", "script" or None, not {settings!r}')


def classes(types: Any) -> tuple[type, ...]:
    found = (types,) if isinstance(types, type) else tuple(types)
    if not all(isinstance(cls, type) for cls in found):
        raise TypeError(f"types must be classes, not {types!r}")
    return found


def finite_score(score: Any, ranks: int) -> float | None:
    """Return the score as a float, or None if there is none or it is not finite."""
    value = None if score is None else as_score(score)
    if value is not None and not math.isfinite(value):
        if not (ranks > 1 and math.isnan(value)):  # that is how a rank says that it has none
            log.warning("The score %s is ignored.", value)
        return None
    return value
