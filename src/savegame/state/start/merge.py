"""The three-way merge: the one rule that tells what training changed from what the user edited."""

from __future__ import annotations

import enum
from typing import Any


class Change(enum.Flag):
    NONE = 0
    TRAINED = enum.auto()
    EDITED = enum.auto()


def merge(first: Any, saved: Any, now: Any) -> Change:
    """Say who changed a value, from its digests at the run's first start, at the save, and at this start.

    >>> merge(first="0.1", saved="0.05", now="0.1")
    <Change.TRAINED: 1>
    """
    trained = Change.NONE if saved == first else Change.TRAINED
    return trained if now == first else trained | Change.EDITED
