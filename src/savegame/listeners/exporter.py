"""What listeners that turn checkpoints into single files share: which checkpoints, under what name, for how long."""

from __future__ import annotations

import json
import os
import string
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import xxhash

from savegame.errors import CheckpointNotFoundError, SavegameError
from savegame.listeners.worker import Worker
from savegame.loop.deadline import Deadline
from savegame.loop.events import Hooks, Start, hooks_of, warn_unfinished
from savegame.policy import quantities
from savegame.policy.clock import RunClock
from savegame.run import Checkpoint, Run, stored
from savegame.store import durable, fs

When = Literal["every", "best", "final"] | Callable[[Checkpoint], bool]

_LEDGERS = ".exports"
_LONG_QUEUE = 16


@dataclass
class _Ledger:
    """What one listener has written. It is on disk, so that a restart neither repeats nor skips a file."""

    commit: int  # the checkpoint that was exported last
    score: float | None = None
    steps: list[int] = field(default_factory=list)  # of the numbered files, oldest first; no other is ever deleted

    @classmethod
    def read(cls, path: Path) -> _Ledger | None:
        """Return the ledger in a file, or None if it is missing or damaged."""
        with suppress(OSError, ValueError, TypeError):
            found = cls(**json.loads(path.read_bytes()))
            if all(type(number) is int for number in (found.commit, *found.steps)):
                return found
        return None


class Exporter:
    """The base of the listeners that write one file for a checkpoint.

    Subclasses supply `_write`. All but the choice of checkpoints happens on a thread of the listener's own.
    """

    _run: Run

    def __init__(self, pattern: str | os.PathLike[str], when: When, keep: int | None) -> None:
        self._pattern = os.path.expanduser(pattern)
        self._numbered = _has_step(self._pattern)
        if not callable(when) and when not in ("every", "best", "final"):
            raise ValueError(f'when must be "every", "best", "final" or a function of a checkpoint, not {when!r}')
        self._when = when
        self._keep = None if keep is None else quantities.count(keep, "keep")
        if keep is not None and not self._numbered:
            raise ValueError(f"keep limits numbered files, and {self._pattern!r} has no {{step}}")
        self._name = type(self).__name__
        self._worker: Worker | None = None
        self._deadline = Deadline.never()

    def _attach(self, deadline: Deadline, clock: RunClock) -> None:
        if self._worker is None:
            self._deadline = deadline

    def _write(self, checkpoint: Checkpoint, path: Path, temporary: Path) -> None:
        """Put the file at `path` in one step, by way of `temporary`."""
        raise NotImplementedError

    def opened(self, run: Run, alert: Any) -> None:
        if self._worker is not None:
            raise SavegameError(f"This {self._name} already serves {self._run.directory}. Give each run its own.")
        self._run, self._alert = Run(run.directory), alert
        key = _digest(self._pattern, self._when if isinstance(self._when, str) else "")
        self._ledger_path = run.directory / _LEDGERS / f"{key}.json"
        # The same name after a restart, so the next export takes away what a killed one left.
        self._temporary = f".writing-{_digest(key, str(run.directory))}"
        self._ledger: _Ledger | None = None
        self._seen = 0
        self._behind = False
        self._failed: Checkpoint | None = None
        self._worker = Worker(self._name, lambda error: alert("export", f"{self._name} failed: {error}"))

    def resumed(self, start: Start) -> None:
        """Make up for exports that a kill prevented."""
        if self._worker is None or self._ledger is not None or start.run.directory != self._run.directory:
            return
        checkpoints = self._run.checkpoints
        self._ledger = _Ledger.read(self._ledger_path) if checkpoints else None
        if self._ledger is not None and self._ledger.commit > checkpoints[-1].commit:
            # The user deleted the newest checkpoints, so their numbers will be given out again.
            self._ledger = _Ledger(checkpoints[-1].commit - 1, None, self._ledger.steps)
            self._worker.submit(self._record)
        if self._ledger is None:  # a listener that joins a run late begins with its newest checkpoint
            self._ledger = _Ledger(checkpoints[-1].commit - 1 if checkpoints and self._when != "best" else 0)
            self._worker.submit(self._record)
        if self._when == "best":
            self._look_for_best()
            return
        self._seen = self._ledger.commit
        if not self._numbered and not self.path_of(0).exists():
            self._seen -= 1
        for checkpoint in checkpoints:
            self.committed(checkpoint)

    def committed(self, checkpoint: Checkpoint) -> None:
        if self._worker is None or checkpoint.path.parent != self._run.directory or checkpoint.commit <= self._seen:
            return
        self._seen = checkpoint.commit
        if self._when == "best":
            self._look_for_best(checkpoint)
        elif checkpoint.healthy and self._wants(checkpoint):
            self._worker.submit(partial(self._export, checkpoint), checkpoint, replaces=self.path_of(checkpoint.step))
            if self._worker.waiting >= _LONG_QUEUE and not self._behind:
                self._behind = True
                self._alert(
                    "export",
                    f"{self._name} is {_LONG_QUEUE} files behind, and their checkpoints stay on disk until it has "
                    "caught up. Choose fewer with when=, or use a name without {step}.",
                )

    def wait(self) -> None:
        """Return once the files of all committed checkpoints are durable. Call it after `Checkpointer.wait()`."""
        if (worker := self._worker) is not None:
            self._look_for_late_best()
            worker.wait()

    def _look_for_late_best(self) -> None:
        if self._when == "best" and self._ledger is not None:
            self._look_for_best()  # a score may have come in since the last commit

    def closed(self) -> None:
        if self._worker is not None:
            self._look_for_late_best()
            if not self._worker.stop(self._deadline):
                warn_unfinished(self._name)  # the next start makes up for it
            self._worker = None

    def _wants(self, checkpoint: Checkpoint) -> bool:
        return bool(self._when(checkpoint)) if callable(self._when) else self._when == "every" or checkpoint.final

    def path_of(self, step: int) -> Path:
        """Return where the file of this `step` goes. A subclass may name it differently."""
        return self._run.directory / self._pattern.format(step=step)

    def _look_for_best(self, new: Checkpoint | None = None) -> None:
        assert self._worker is not None
        if new is not None and new.score is not None:
            self._worker.submit(self._export_best, new)  # leased, since under keep_best=0 nothing else keeps it
        else:
            self._worker.submit(self._export_best, replaces="best")

    def _export_best(self) -> None:
        """Export the run's best checkpoint, unless the file has that one or a better one already."""
        best, ledger = self._run.best, self._ledger
        if best is None or best == self._failed or (score := best.score) is None:
            return
        if ledger is not None and ledger.score is not None:
            rules = stored(best).head.retention
            if best.commit == ledger.commit:
                if self.path_of(best.step).exists():
                    if score != ledger.score:  # corrected since; later ones are compared with this
                        ledger.score = score
                        self._record()
                    return
            elif rules.get("keep_best") == 0:  # the run has forgotten its best, and the file must not get worse
                if score <= ledger.score if rules.get("mode") == "max" else score >= ledger.score:
                    return
        with ExitStack() as stack:
            try:
                stack.enter_context(best.lease())
            except CheckpointNotFoundError:
                return  # a better one has taken its place, and has its own job
            self._export(best)

    def _export(self, checkpoint: Checkpoint) -> None:
        """Write one checkpoint's file, delete those beyond `keep`, and update the ledger."""
        path = self.path_of(checkpoint.step)
        try:
            self._write(checkpoint, path, path.with_name(self._temporary))
        except Exception as error:
            reason = str(error) if isinstance(error, SavegameError | OSError) else f"{type(error).__name__}: {error}"
            self._alert("export", f"{self._name} could not write {path} for step {checkpoint.step}: {reason}")
            self._failed = checkpoint  # one alert will do, however long it stays the best
            return
        ledger = self._ledger = self._ledger or _Ledger(0)
        ledger.commit, ledger.score = checkpoint.commit, checkpoint.score
        if self._numbered:
            ledger.steps = [*(step for step in ledger.steps if step != checkpoint.step), checkpoint.step]
        try:
            while self._keep is not None and len(ledger.steps) > self._keep:
                self._remove(self.path_of(ledger.steps[0]))
                del ledger.steps[0]
        finally:
            self._record()

    def _remove(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            durable.retry(lambda: fs.unlink(path))
        if path.parent != self.path_of(-1).parent:  # a folder of this step's own
            with suppress(OSError):
                fs.rmdir(path.parent)

    def _record(self) -> None:
        assert self._ledger is not None
        durable.make_directory(self._ledger_path.parent)
        durable.replace_file(self._ledger_path, json.dumps(asdict(self._ledger)).encode())


@hooks_of.register
def _hooks(exporter: Exporter) -> Hooks:
    return Hooks(attach=exporter._attach)


def pattern_in(folder: Path, name: str) -> str:
    """Return the pattern for `name` in `folder`. Only `name` may have `{step}`: the folder's own braces are doubled."""
    return os.path.join(str(folder).replace("{", "{{").replace("}", "}}"), name)


def _has_step(pattern: str) -> bool:
    """Return True if each step gets a name of its own. Raise ValueError for a pattern that cannot name a file."""
    try:
        fields = {name for _, name, _, _ in string.Formatter().parse(pattern) if name is not None}
        example = pattern.format(step=1) if fields <= {"step"} else None
    except (ValueError, LookupError):
        example = None
    if example is None:
        raise ValueError(
            f"the pattern {pattern!r} may hold only {{step}}, with a format such as {{step:06d}}. Double other braces."
        )
    if os.path.basename(example) in ("", ".", ".."):
        raise ValueError(f"the pattern {pattern!r} must name a file, and not a folder. Add a name at its end.")
    return bool(fields)


def _digest(*parts: str) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())
