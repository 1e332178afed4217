"""The line on stderr that says whether a run is new, resumed or finished, and whether its seed is the script's."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from pathlib import Path

from savegame.arrays import is_array, leaf_of
from savegame.errors import CheckpointNotFoundError
from savegame.format.manifest import Gap
from savegame.format.paths import matches
from savegame.loop import seeds
from savegame.loop.experiment import GLOBAL_PATHS, SEED_OF, Experiment, Program
from savegame.loop.report import ResumeReport
from savegame.run import stored
from savegame.snapshot.sources import Encoded
from savegame.state.start.baseline import Baseline
from savegame.state.start.givens import Givens

log = logging.getLogger("savegame")


class Announcement:
    """What one Checkpointer tells the user as it starts. Only rank 0 says anything."""

    def __init__(self, directory: Path, total: int | None, is_leader: bool) -> None:
        self.is_held = False  # a loop that knows better whether it has finished calls `log` and `show` itself
        self._directory, self._total, self._is_leader = directory, total, is_leader
        self._seeds: dict[str, int] | None = None  # the script's
        self._keys: dict[str, int] = {}
        self._gaps: list[Gap] = []
        self._report: ResumeReport | None = None
        self._logged: object = None
        self._replaced: dict[str, int] = {}  # the run's, where the script's differ

    def inspect(self, encoded: Mapping[str, Encoded]) -> None:
        """Note the JAX keys and the gaps of the start."""
        if self._is_leader:
            self._keys = seeds.keys_in(encoded)
            self._gaps = [gap for item in encoded.values() for gap in item.gaps]

    def warn_of_gaps(self, report: ResumeReport | None = None) -> None:
        """Warn of the gaps of the start, apart from those that the report names."""
        gaps, self._gaps = self._gaps, []
        told = {gap.path for gap in report.gaps} if report else ()
        for gap in (gap for gap in gaps if gap.path not in told):
            log.log(logging.INFO if gap.declared else logging.WARNING, "%s", gap)

    def read_seeds(self, start: Baseline) -> None:
        """Read the script's seeds, once. Call it before the first restore, which replaces the generators' states."""
        if self._seeds is None:
            self._seeds = seeds.read(start) if self._is_leader else {}

    def experiment(self, start: Baseline, program: Program | None) -> Experiment:
        """Return the experiment that this start is."""
        self.read_seeds(start)
        return Experiment(start.givens or Givens(), {**(self._seeds or {}), **self._keys}, program)

    def begin(self, report: ResumeReport | None) -> dict[str, int]:
        """Announce the start, unless the line is held. Return the run's seeds, for its manifests."""
        ours, self._report = {**(self._seeds or {}), **self._keys}, report
        self.warn_of_gaps(report)
        saved = {}
        for key, seed in stored(report.checkpoint).head.environment.items() if report else ():
            if key.startswith(SEED_OF) and self._was_restored(name := key.removeprefix(SEED_OF)):
                saved[name] = seed
        self._replaced = {name: seed for name, seed in saved.items() if ours.get(name, seed) != seed}
        self._replaced = {name: seed for name, seed in self._replaced.items() if not self._is_trained_key(name)}
        if not self.is_held:
            self.show(report is not None and self._total is not None and report.step >= self._total)
        return {SEED_OF + name: seed for name, seed in {**ours, **saved}.items()}

    def _was_restored(self, name: str) -> bool:
        assert self._report
        path = GLOBAL_PATHS.get(name, name)
        return not any(matches(path, kept) for kept in (*self._report.skipped, *self._report.new))

    def _is_trained_key(self, name: str) -> bool:
        """Return True if this JAX key is the saved one already, as when a notebook's cell is run again."""
        if name not in self._keys or self._report is None:
            return False
        try:
            saved = self._report.checkpoint.load(name)
        except CheckpointNotFoundError:  # training has moved it
            return False
        return is_array(saved) and seeds.key_number(leaf_of(saved)) == self._keys[name]

    def show(self, is_finished: bool) -> None:
        if self._is_leader and log.level <= (logging.WARNING if self._replaced else logging.INFO):
            print(f"savegame: {self._state_of_run(is_finished)}{self._other_seed()}", file=sys.stderr)

    def show_past(self, report: ResumeReport) -> None:
        """Say that a loop which had ended in an earlier start is passed by."""
        if self._is_leader and log.level <= logging.INFO:
            ended = f"a loop of {self._directory} had ended at step {report.step}"
            print(f"savegame: {ended}; its state is restored{'' if report.exact else ', inexactly'}", file=sys.stderr)

    def log(self, report: ResumeReport) -> None:
        """Log the report: as a warning, unless the resume was exact and nothing has changed.

        An adapter may restore one checkpoint twice in a row, which is said once.
        """
        last, self._logged = self._logged, (report.checkpoint.path, report.inexact)
        if self._is_leader and last != self._logged:
            is_plain = report.exact and not report.changed and not report.overwritten
            log.log(logging.INFO if is_plain else logging.WARNING, "%s", report)

    def _state_of_run(self, is_finished: bool) -> str:
        report = self._report
        if report is None:
            return f"starting a new run in {self._directory}"
        inexactly = "" if report.exact else ", inexactly"
        if is_finished:
            return f"{self._directory} had already finished at step {report.step}; its state is restored{inexactly}"
        if Path(report.checkpoint.path).parent != self._directory:
            return f"starting {self._directory} from step {report.step} of {report.checkpoint.path}{inexactly}"
        ended = ", where it had finished" if report.checkpoint.final and self._total is None else ""
        within = " and a part of the next" if stored(report.checkpoint).head.position.within else ""
        return f"resuming {self._directory} from step {report.step}{within}{ended}{inexactly}"

    def _other_seed(self) -> str:
        if not self._replaced or self._seeds is None:
            return ""
        name, seed = next(iter(self._replaced.items()))
        if name in self._keys:
            found = f"That run began with another key ({name}), so the script's is NOT used"
        else:
            found = f"That run has the seed {seed} ({name}), so the script's {self._seeds[name]} is NOT used"
        return f". {found}. For another seed, start a new run in another directory."
