"""The test that `check_resume` and `savegame check` both make, and what follows from its outcome.

One run goes straight through, and others resume from its checkpoints. If they differ, a second straight run and a
second resume tell lost state from chance. Each run is a `Trial`. Its saves are known by their *count*, the number of
rounds or safe points since the start of training, and `at` is always the count that a run was resumed from.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from savegame.check import advice, compare, unwritten, weights
from savegame.check.compare import Difference
from savegame.check.result import CheckResult, Untracked
from savegame.check.trial import Trial
from savegame.check.walk import Live, Seen, containers_of
from savegame.discovery.variables import PROGRESS, VARIABLES
from savegame.format.manifest import RANDOM_ITEM

_GENERATORS = ("Generator", "RandomState", "Random")
_CHANCE = (
    "Look for a generator without a seed, the time, the order of a set, threads, or GPU kernels that are not "
    "deterministic. If only clock readings differ, give their paths to %s."
)
_NO_SUSPECT = (
    "No attribute was found missing. Look for state in native objects, iterators, class attributes and gradients "
    "that add up across steps, and for code that runs again after a resume, such as seeding or env.reset()."
)


@dataclass
class ResumeTest:
    """A straight run, and the means to make the other runs that it is compared with."""

    straight: Trial
    resume: Callable[[int], Trial]  # runs on from the straight run's save of this count
    again: Callable[[], Trial]  # runs straight through once more
    ignore: Sequence[str]
    name_point: Callable[[int], str]  # a count as the user knows it, such as "step 500"
    # A script's variable that does not exist yet at the resume is one that the loop assigns before it reads it.
    variables_come_late: bool = False
    longer: str = "more rounds"  # how to have the check train for longer
    ignoring: str = "`ignore`"  # the option that takes the paths of what may differ
    _unwritten: dict[str, list[int]] = field(default_factory=dict)  # buffers, and the part of each that was compared
    _second_resumes: dict[int, Trial] = field(default_factory=dict)

    def judge(self, interruptions: Sequence[int]) -> CheckResult:
        """Resume from each of these counts, and return the verdict."""
        resumed = {at: self.resume(at) for at in interruptions}
        texts = list(dict.fromkeys(path for at, trial in resumed.items() for path in self._texts_of_start(at, trial)))
        self.ignore = [*self.ignore, *texts]
        timings = [path for at, trial in resumed.items() for path in self._saved_timings(at, trial)]
        self.ignore = [*self.ignore, *timings]
        lost = {at: self._lost(at, trial) for at, trial in resumed.items()}
        inexact = list(dict.fromkeys(reason for trial in resumed.values() for reason in trial.inexact))
        for at, trial in resumed.items():
            if found := self.first_difference(self.straight, trial, after=at):
                suspects = {path: seen for later in lost if later >= at for path, seen in lost[later].items()}
                result = self._explain(at, trial, *found, suspects)
                break
        else:
            result = self._matched(resumed, lost, exact=not inexact)
            if result.verdict == "exact":
                self._require_learning(result, interruptions)
        if texts := [path for path in texts if not path.startswith(f"{PROGRESS}.")]:
            result.notes.append(f"Not compared, because each start makes another text: {', '.join(texts)}.")
        if timings:
            result.notes.append(f"Taken for timings, because any two runs differ in them: {', '.join(timings)}.")
        result.notes += (f"Compared only the written part of {path}, {ends}." for path, ends in self._unwritten.items())
        result.notes += (f"Inexact: {reason}" for reason in inexact)
        return result

    def _texts_of_start(self, at: int, resumed: Trial) -> list[str]:
        """Return the paths of the texts that a resume has left as its own start made them, such as a log's path."""
        found = self._differences(self.straight, resumed, at) if at in resumed.points else []
        return [one.path for one in found if one.is_withheld or one.path == f"{PROGRESS}.settings"]

    def _saved_timings(self, at: int, resumed: Trial) -> list[str]:
        """Return the paths of saved numbers that differ between any two runs, and so are taken for timings.

        `resumable` saves a script's rates and durations too. Where one steers training, the weights differ.
        """
        has_found_state = PROGRESS in resumed.last.checkpoint.items
        if not (has_found_state and weights.paths_of(self.straight.start.weights, self.ignore)):
            return []
        found = self.first_difference(self.straight, resumed, after=at)
        if not (found and all(difference.is_number for difference in found[1])):
            return []
        again = self._resumed_again(at)
        counts = resumed.points.keys() & again.points.keys()
        varying = [difference for count in sorted(counts) for difference in self._differences(resumed, again, count)]
        numbers = [difference.path for difference in varying if difference.is_number]
        paths = [path for path in numbers if path.startswith(f"{VARIABLES}.")]
        return list(dict.fromkeys(re.sub(r"\.\d+$", "", path) for path in paths))  # a list of them as a whole

    def _require_learning(self, result: CheckResult, interruptions: Sequence[int]) -> None:
        """Make the result inconclusive unless the weights changed both before and after some interruption.

        State that only learning changes is still as the script sets it up, or is not read, until learning begins.
        """
        sides = {at: self.straight.idle_side(at, self.ignore) for at in interruptions}
        if None in sides.values():
            return
        at, last = min(sides), self.name_point(max(self.straight.points))
        when = {
            "ever": f"up to {last}",
            "before": f"before {self.name_point(at)}, where the run was resumed",
            "after": f"after {self.name_point(at)}, where the run was resumed",
        }
        paths = weights.paths_of(self.straight.start.weights, self.ignore)
        names = list(dict.fromkeys(map(self._holder, paths)))
        result.verdict = "inconclusive"
        result.summary = (
            f"Inconclusive: the runs matched, but the weights ({', '.join(names[:4])}) did not change "
            f"{when[str(sides[at])]}."
        )
        result.notes.append(
            f"Get past the warm-up with {self.longer}. If they are not meant to change, give those to {self.ignoring}."
        )

    def _holder(self, path: str) -> str:
        """Return the start of a path: its item, or its variable if the loop found its own state."""
        return ".".join(path.split(".")[: 2 if path.startswith(f"{VARIABLES}.") else 1])

    def _differences(self, one: Trial, other: Trial, count: int, *unless: str) -> list[Difference]:
        """Compare two trials' checkpoints of one count, apart from the paths in `unless` and unwritten rows."""

        def written(path: str, shape: Sequence[int]) -> list[int]:
            ends = unwritten.written_part(path, shape, (one.checkpoints, other.checkpoints), first.step)
            if ends != list(shape):
                partly[path] = ends
            return ends

        partly: dict[str, list[int]] = {}
        first, second = one.points[count].checkpoint, other.points[count].checkpoint
        found = compare.between(first, second, [*self.ignore, *unless], written)
        differing = {difference.path for difference in found}
        self._unwritten |= {path: ends for path, ends in partly.items() if path not in differing}
        return found

    def first_difference(
        self, one: Trial, other: Trial, *unless: str, after: int
    ) -> tuple[int, list[Difference]] | None:
        """Return the first count beyond `after` at which two trials differ, with the differences there."""
        for count, point in one.points.items():
            if count <= after:
                continue
            if count not in other.points:
                return count, [Difference("step", f"{point.checkpoint.step} vs the end of the run")]
            if found := self._differences(one, other, count, *unless):
                return count, found
        return None

    def _lost(self, at: int, resumed: Trial) -> Live:
        """Return what the straight run held at the save, and the resumed one does not hold after the restore."""
        roots = {seen.root for seen in resumed.start.live.values()}
        return {
            path: seen
            for path, seen in self.straight.points[at].live.items()
            if (seen.digest or seen.saves_itself)
            and not _same(seen, resumed.start.live.get(path))
            and not (self.variables_come_late and seen.root not in roots)
            and not any(compare.is_ignored(whole, self.ignore) for whole in (path, *containers_of(path)))
        }

    def _changed(self, path: str) -> bool:
        """Return True if the value at `path` changed during the straight run."""
        first = self.straight.start.live.get(path)
        return any(path in point.live and not _same(point.live[path], first) for point in self.straight.points.values())

    def _matched(self, resumed: dict[int, Trial], lost: dict[int, Live], *, exact: bool) -> CheckResult:
        """Return the result for resumes that all matched the straight run. It names lost values that may yet matter."""
        last = max(self.straight.points)
        end, left_out = self.straight.points[last].live, {}
        recovered = set()  # scratch space: further steps made it right again
        for at, trial in resumed.items():
            for path, seen in lost[at].items():
                if at < last and (path not in end or _same(end[path], trial.points[last].live.get(path))):
                    recovered.add(path)
                elif self._changed(path) and not seen.outside and (at < last or path not in recovered):
                    left_out[path] = seen
        left_out = self._without_timings(left_out, min(resumed), resumed[min(resumed)])
        points = [self.name_point(at) for at in resumed if at < last]
        summary = (
            f"resumed at {' and at '.join(points)}, the run matched the straight one up to {self.name_point(last)}"
        )
        result = CheckResult("exact", f"Exact: {summary}.", untracked=self._untracked(left_out))
        if not exact:
            result.verdict, result.summary = "loses state", f"Not exact, because an item is not, although {summary}."
        elif left_out:
            result.summary = f"Exact so far: {summary}. But some values would be lost, and may matter later."
            result.notes.append(f"If training never reads one of them, give its path to {self.ignoring}.")
        first, final = (self.straight.points[count].checkpoint for count in (min(resumed), last))
        moved = compare.changed_items(first, final)
        if idle := [name for name in final.items if name not in (*moved, PROGRESS)]:
            result.notes.append(f"Not put to the test, because they did not change: {', '.join(idle)}.")
        return result

    def _explain(self, at: int, resumed: Trial, count: int, found: list[Difference], lost: Live) -> CheckResult:
        """Return the result for a resume that differs at `count`: lost state, or a run that is not deterministic."""
        # Among values that never changed, a scalar is mostly a time or a name, but an array is unseeded weights.
        suspects = {path: seen for path, seen in lost.items() if self._changed(path) or not seen.scalar}
        suspects = suspects or lost
        # A global generator that nobody seeds is harmless as long as nobody draws from it.
        chance = self.first_difference(self.straight, self.again(), RANDOM_ITEM, after=-1)
        if chance and (drift := self.first_difference(resumed, self._resumed_again(at), after=at)):
            summary = (
                f"Not deterministic: two straight runs already differ at {self.name_point(chance[0])}, so a resume "
                f"cannot be judged. Two resumes from one checkpoint differ at {self.name_point(drift[0])}:"
            )
            # Among all the values that differ, only these can be the cause.
            causes = {path: seen for path, seen in suspects.items() if seen.outside or seen.type in _GENERATORS}
            return CheckResult(
                "not deterministic", summary, drift[1], self._untracked(causes), [_CHANCE % self.ignoring]
            )
        summary = (
            f"Loses state: resumed at {self.name_point(at)}, the run differs from the straight one at "
            f"{self.name_point(count)} (straight vs resumed):"
        )
        restored = self._differences(self.straight, resumed, at)
        untracked = self._untracked(self._without_timings(suspects, at, resumed))
        notes = [f"Saved, but different right after the restore: {difference}" for difference in restored[:5]]
        if len(untracked) > 1:
            notes.append("A value that every step overwrites before it reads it, like a rollout buffer, can stay out.")
        if not (untracked or restored or resumed.inexact):
            notes.append(_NO_SUSPECT)
        return CheckResult("loses state", summary, found, untracked, notes)

    def _untracked(self, lost: Live) -> list[Untracked]:
        return advice.untracked(lost, self.straight, self._changed)

    def _without_timings(self, lost: Live, at: int, resumed: Trial) -> Live:
        """Drop the floats that two resumes from one checkpoint end with differently. Saving a time would not help."""
        if not (floats := [path for path, seen in lost.items() if seen.type == "float"]):
            return lost
        ends = resumed.last.live, self._resumed_again(at).last.live
        timings = {path for path in floats if path in ends[0] and not _same(ends[0][path], ends[1].get(path))}
        return {path: seen for path, seen in lost.items() if path not in timings}

    def _resumed_again(self, at: int) -> Trial:
        if at not in self._second_resumes:
            self._second_resumes[at] = self.resume(at)
        return self._second_resumes[at]


def _same(seen: Seen, other: Seen | None) -> bool:
    return other is not None and seen.digest == other.digest
