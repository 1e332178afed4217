"""A run may have several loops, one after another. Each is a *phase*.

A restart restores the last checkpoint of each phase that has ended, and passes its loop by. So the code between the
loops runs on the state that it had the first time, and makes again what the next loop needs.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from savegame.format.manifest import Gap, Manifest
from savegame.loop.experiment import Program
from savegame.policy import fallbacks
from savegame.run import Checkpoint, stored

log = logging.getLogger("savegame")

Candidate = TypeVar("Candidate")
_LEFT_OUT = "the run began with a loop that the script no longer has, so what only that one changed is not restored"


@dataclass
class Phase:
    """One loop of a run, and where the run stands in relation to it."""

    number: int = 0
    first: int = 0  # the step at which it begins
    follows_saved: bool = False  # the newest checkpoint has the state with which the phase before it ended
    program: Program | None = None
    gaps: list[Gap] = field(default_factory=list)  # of the phases that this start has passed by
    is_past: bool = False  # the run has gone on to a later one
    later: list[Checkpoint] = field(default_factory=list)  # the checkpoints of the last phase then, the newest first
    before: Checkpoint | None = None  # the newest checkpoint, if that is of an earlier phase

    def choose(self, offered: Sequence[Candidate], directory: Path) -> Sequence[Candidate]:
        """Return the checkpoints that this loop may restore, and note where the run is."""
        readable = [found for found in offered if isinstance(found, Checkpoint)]
        if not readable or Path(readable[0].path).parent != directory:
            return offered
        newest = stored(readable[0]).head
        if newest.position.phase < self.number:
            self.before = readable[0]
            return []
        if newest.position.phase > self.number:
            commit = fallbacks.end_of_phase(newest.fallbacks, self.number)
            ends = [found for found in readable if found.commit == commit]
            if not (ends and self._is_like(newest) and not self._is_like(stored(ends[0]).head)):
                self.later = [found for found in readable if _phase_of(found) == newest.position.phase]
                return self._past(ends, is_missing=commit is not None and not ends)
            self.number, self.gaps = newest.position.phase, [*self.gaps, Gap("", _LEFT_OUT)]
        return [found for found in offered if not isinstance(found, Checkpoint) or _phase_of(found) == self.number]

    def _past(self, ends: list[Candidate], *, is_missing: bool) -> list[Candidate]:
        self.is_past = True
        if is_missing:
            log.warning("The checkpoint with which this loop ended is gone, so the loop runs again, without saving.")
        return ends

    def _is_like(self, head: Manifest) -> bool:
        return self.program is not None and self.program.is_like(head.givens)


def _phase_of(checkpoint: Checkpoint) -> int:
    return stored(checkpoint).head.position.phase
