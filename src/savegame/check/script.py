"""The check for a whole command, which runs once for each trial with its Checkpointer taken over.

A *trial* is one start of the script. The *straight* trial is not interrupted, and the others resume from one of its
checkpoints. Its safe points, the calls of `step()`, are known by their *count* from the start of training.
"""

from __future__ import annotations

import itertools
import os
import re
import shlex
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from savegame.check import hashes, originals, plan
from savegame.check.plan import TrialPlan
from savegame.check.result import CheckResult
from savegame.check.trial import Moment, Point, Trial
from savegame.check.verdict import ResumeTest
from savegame.check.walk import Seen
from savegame.discovery.orders import FIXED_SEED, HASH_SEED
from savegame.errors import SavegameError
from savegame.format.names import printable
from savegame.run import Checkpoint
from savegame.state.start.plain_values import has_timestamp

# These start the script somewhere else, or without our environment, where it would train in its real directory.
_DETACHING = ("sbatch", "qsub", "bsub", "ssh", "docker", "podman", "kubectl", "sudo")
_TAIL_LINES = 25


def check_script(
    command: Sequence[str], scratch: Path, wanted: TrialPlan, ignore: Sequence[str], progress: Callable[[str], None]
) -> CheckResult:
    """Run a command straight through and from a checkpoint, and return how the runs compare."""
    if (program := Path(command[0]).name) in _DETACHING:
        raise ValueError(
            f"{program} would start the script out of reach of the check. Put `savegame check` inside it instead."
        )
    try:
        return _check(_ScriptRunner(command, scratch, progress), command, wanted, ignore)
    finally:
        for path in originals.put_back(scratch):
            progress(printable(f"Put back {path}, which the script had changed"))


def _check(runner: _ScriptRunner, command: Sequence[str], wanted: TrialPlan, ignore: Sequence[str]) -> CheckResult:
    straight = runner.trial("straight", wanted)
    at = _choose_interruption(straight, wanted, ignore)
    straight.earlier = [point.checkpoint for count, point in straight.points.items() if count < at]
    straight.points = {count: point for count, point in straight.points.items() if count >= at}
    if _names_today(runner.directories[0]):
        time.sleep(1)  # so that a name with the time in it differs
    counts = list(straight.points)

    ready: list[Trial] = []  # a resume that has been run already, and need not be repeated

    def resume(at: int, seed: str | None = None) -> Trial:
        if ready:
            return ready.pop()
        return runner.trial("resumed", TrialPlan(counts, resumed_at=at), straight.points[at].checkpoint, seed)

    def again() -> Trial:
        return runner.trial("straight", TrialPlan(counts))

    def name(count: int) -> str:
        return f"step {straight.points[count].checkpoint.step}"

    longer = "--at STEP, or with more --seconds"
    test = ResumeTest(
        straight, resume, again, ignore, name, variables_come_late=True, longer=longer, ignoring="--ignore"
    )
    reseeded = None if runner.has_users_seed else resume(at, hashes.OTHER_SEED)
    if reseeded and hashes.leaves_no_trace(test, reseeded):
        ready, reseeded = [reseeded], None
    result = test.judge([at])
    if reseeded:
        hashes.judge(result, test, reseeded)
    _judge_directory(result, runner.directories, command)
    return result


def _judge_directory(result: CheckResult, directories: list[str], command: Sequence[str]) -> None:
    """Amend the result if a real restart would not find its checkpoint, which the check hands over by itself."""
    first, *others = dict.fromkeys(directories)
    remedy = "Give it a name without the time or a random part. Under Hydra, keep it out of the output directory."
    if others:
        result.notes.insert(0, f"Given its checkpoint: {result.summary}" if result.verdict == "exact" else remedy)
        found = f"Never resumes: each start names another run directory, as {first} and then {others[0]}."
        result.summary = f"{found} {remedy}" if result.verdict == "exact" else f"{found}\n{result.summary}"
        result.verdict = "loses state"
    elif _names_today(first) and not any(map(_names_today, [*command, os.getcwd()])):
        result.notes.append(f"{first} holds today's date. If the script computes that, a later restart starts afresh.")


def _names_today(text: str) -> bool:
    """Return True if a text holds today's date, or the time in seconds since 1970."""
    return has_timestamp(text) or re.search(time.strftime(r"(%y\D?%m\D?%d|%b%d)"), text) is not None


def _choose_interruption(straight: Trial, wanted: TrialPlan, ignore: Sequence[str]) -> int:
    """Return the count to resume from: near the middle, or later if the weights had not changed by then."""
    counts = [count for count, point in straight.points.items() if point.checkpoint.step >= (wanted.at or 0)]
    if len(counts) < 2:
        after = "" if wanted.at is None else f" from step {wanted.at} on"
        raise SavegameError(
            f"The script reached fewer than two safe points{after}. The check needs one call of step() to stop at and "
            "a later one to compare at: train for longer, or change --at and --until."
        )
    if wanted.at is not None:
        return counts[0]
    middle = max(count for count in counts[:-1] if plan.is_power_of_two(count + 1) and count * 1.5 <= counts[-1])
    fair = (count for count in counts[:-1] if count >= middle and straight.idle_side(count, ignore) is None)
    return next(fair, middle)


class _ScriptRunner:
    """Makes trials by starting the command, each time with a scratch directory of its own."""

    def __init__(self, command: Sequence[str], scratch: Path, progress: Callable[[str], None]) -> None:
        self.directories: list[str] = []  # the real one that each trial named
        self.has_users_seed = os.environ.get(HASH_SEED, "").isdecimal()  # and not "random"
        self._seed = os.environ[HASH_SEED] if self.has_users_seed else FIXED_SEED
        self._command = command
        self._scratch = scratch
        self._progress = progress
        self._numbers = itertools.count(1)

    def trial(self, name: str, wanted: TrialPlan, source: Checkpoint | None = None, seed: str | None = None) -> Trial:
        """Run the script once, from the checkpoint `source` if there is one, and return what its notes tell."""
        directory = self._scratch / f"{next(self._numbers)}-{name}"
        (directory / plan.RUN).mkdir(parents=True)
        wanted.write(directory)
        if source is not None:
            shutil.copytree(source.path, directory / plan.RUN / source.path.name, copy_function=_link_or_copy)
        self._progress("Running straight through" if source is None else f"Resuming from step {source.step}")
        code = self._run(directory, seed or self._seed)
        trial, stopped, resumed = None, False, False
        notes = list(plan.notes(directory))
        self.directories += [note["path"] for note in notes if note["kind"] == "directory"][:1]
        for note in notes:
            live = {path: Seen(*fields) for path, fields in note.get("live", {}).items()}
            if note["kind"] == "second":
                raise SavegameError("The script makes two Checkpointers, and the check follows only one.")
            if note["kind"] == "start":
                trial = Trial(Moment(live, note["weights"]), {}, note["inexact"])
                resumed = note["resumed"]
            elif note["kind"] == "point" and trial:
                checkpoint = Checkpoint(directory / plan.RUN / note["folder"])
                trial.points[note["count"]] = Point(live, note["weights"], checkpoint)
                trial.rebound.update(note["rebound"])
            stopped |= note["kind"] == "stop"
        if trial and source and not resumed and (stopped or not code or "Call resume()" in _tail(directory)):
            raise SavegameError(
                "The script did not call resume() on a run that has a checkpoint. It must resume when the same "
                "command is run again; resume() returns 0 on a new run."
            )
        if code and not stopped:
            raise SavegameError(f"The {name} run failed with exit code {code}. Its last output:\n{_tail(directory)}")
        if trial is None:
            raise SavegameError(f"`{shlex.join(self._command)}` made no savegame.Checkpointer.")
        return trial

    def _run(self, directory: Path, seed: str) -> int:
        """Run the command with this PYTHONHASHSEED, and return its exit code."""
        environment = {**os.environ, plan.VARIABLE: str(directory), "WANDB_MODE": "disabled", HASH_SEED: seed}
        with (directory / "output.log").open("wb") as output:
            process = subprocess.Popen(
                self._command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
            )
        try:
            return process.wait()
        except BaseException:
            # It must be gone before its directory is. A launcher is given the time to stop what it started.
            process.terminate()
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(10)
            process.kill()
            process.wait()
            raise


def _tail(directory: Path) -> str:
    with (directory / "output.log").open(errors="replace") as output:
        return "".join(deque(output, _TAIL_LINES)).rstrip()


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
