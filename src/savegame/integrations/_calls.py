"""A script that calls a framework's training function several times, on one learner and one run."""

from __future__ import annotations

from savegame.format.manifest import Gap
from savegame.state.start.baseline import Baseline
from savegame.state.tracker import LaterCall


class Calls:
    """How far a script has got through its calls of a training function. Give it to each `Adapter.open`.

    A restart makes the same calls again. Those that had finished train no further, and the live objects are *caught up*
    once a call has ended that no checkpoint is later than. All calls are compared with the start of the first, so what
    one has changed or made is still saved in the next.

    Args:
        hooks: The framework's base class of callbacks, if a script may give each call other ones.

    Attributes:
        count: How many calls have ended.
        caught_up: Whether the last call has ended so. The next then restores nothing: pass `at_step` to `open`.
    """

    def __init__(self, hooks: type | None = None) -> None:
        self._hooks = () if hooks is None else (hooks,)
        self.count = 0
        self.caught_up = False
        self._baseline: Baseline | None = None

    def end(self, *, caught_up: bool) -> None:
        """Count a call that has run to its end or had nothing left to do, and note if the objects are `caught_up`."""
        self.count += 1
        self.caught_up = caught_up

    def _later_call(self) -> LaterCall | None:
        """Describe the present call to the engine. Return None for the first, which takes the baseline."""
        return LaterCall(self._baseline, self.count) if self._baseline is not None and self.count else None

    def _take_postponed(self) -> list[Gap]:
        """Return, once, the gaps that the last restore has left for a later call to close."""
        census = None if self._baseline is None else self._baseline.census
        if census is None:
            return []
        gaps, census.postponed = census.postponed, []
        return gaps
