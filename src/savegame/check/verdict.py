"""The experiment that both checks make, and what follows from its outcome.

One run goes straight through, and others resume from its checkpoints. If they differ, a second straight run and a
second resume tell lost state from chance.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from savegame.check import compare
from savegame.check.compare import Difference
from savegame.check.result import CheckResult, Untracked
from savegame.check.walk import GLOBAL, LOCAL, OUTSIDE, Live, Seen
from savegame.format import nodes
from savegame.format.manifest import RANDOM_ITEM
from savegame.run import Checkpoint, stored

_CHANCE = (
    "Look for a generator without a seed, the time, the order of a set, threads, or GPU kernels that are not "
    "deterministic. If only clock readings differ, ignore them by their paths."
)
_NO_SUSPECT = (
    "No attribute was found missing. Look for state in native objects, iterators, class attributes and gradients "
    "that add up across steps, and for code that runs again after a resume, such as seeding or env.reset()."
)


@dataclass
class Point:
    checkpoint: Checkpoint
    live: Live


@dataclass
class Trial:
    """One run. A resumed one has its first point right after the restore."""

    start: Live
    points: dict[int, Point]  # by the number of safe points since the start of training, in order
    inexact: list[str] = field(default_factory=list)
    rebound: dict[str, str] = field(default_factory=dict)  # variables that an item was made from, and the item


@dataclass
class Experiment:
    straight: Trial
    resume: Callable[[int], Trial]
    again: Callable[[], Trial]
    ignore: Sequence[str]
    name_point: Callable[[int], str]
    # A script's variable that does not exist yet at the resume is one that the loop assigns before it reads it.
    variables_come_late: bool = False

    def judge(self, interruptions: Sequence[int]) -> CheckResult:
        resumed = {at: self.resume(at) for at in interruptions}
        lost = {at: self._lost(at, trial) for at, trial in resumed.items()}
        inexact = list(dict.fromkeys(reason for trial in resumed.values() for reason in trial.inexact))
        for at, trial in resumed.items():
            if found := self._first_difference(self.straight, trial, after=at):
                suspects = {path: seen for later in lost if later >= at for path, seen in lost[later].items()}
                result = self._explain(at, trial, *found, suspects)
                break
        else:
            result = self._matched(resumed, lost, exact=not inexact)
        result.notes += (f"Inexact: {reason}" for reason in inexact)
        return result

    def _first_difference(
        self, one: Trial, other: Trial, *unless: str, after: int
    ) -> tuple[int, list[Difference]] | None:
        for count, point in one.points.items():
            if count <= after:
                continue
            if count not in other.points:
                return count, [Difference("step", f"{point.checkpoint.step} vs the end of the run")]
            if found := compare.between(point.checkpoint, other.points[count].checkpoint, [*self.ignore, *unless]):
                return count, found
        return None

    def _lost(self, at: int, resumed: Trial) -> Live:
        """What the straight run held at the save, and the resumed one does not hold after the restore."""
        roots = {seen.root for seen in resumed.start.values()}
        return {
            path: seen
            for path, seen in self.straight.points[at].live.items()
            if not _same(seen, resumed.start.get(path))
            and not (self.variables_come_late and seen.root not in roots)
            and not any(compare.is_ignored(one, self.ignore) for one in (path, *_above(path)))
        }

    def _changed(self, path: str) -> bool:
        first = self.straight.start.get(path)
        return any(path in point.live and not _same(point.live[path], first) for point in self.straight.points.values())

    def _matched(self, resumed: dict[int, Trial], lost: dict[int, Live], *, exact: bool) -> CheckResult:
        last = max(self.straight.points)
        end, left_out = self.straight.points[last].live, {}
        recovered = set()  # scratch space: further steps made it right again
        for at, trial in resumed.items():
            for path, seen in lost[at].items():
                if at < last and (path not in end or _same(end[path], trial.points[last].live.get(path))):
                    recovered.add(path)
                elif self._changed(path) and not seen.outside and (at < last or path not in recovered):
                    left_out[path] = seen
        points = [self.name_point(at) for at in resumed if at < last]
        summary = (
            f"resumed at {' and at '.join(points)}, the run matched the straight one up to {self.name_point(last)}"
        )
        result = CheckResult("exact", f"Exact: {summary}.", untracked=self._untracked(left_out))
        if not exact:
            result.verdict, result.summary = "loses state", f"Not exact, because an item is not, although {summary}."
        elif left_out:
            result.summary = f"Exact so far: {summary}. But some values would be lost, and may matter later."
            result.notes.append("If training never reads one of them, ignore it by its path.")
        first, final = (self.straight.points[count].checkpoint for count in (min(resumed), last))
        moved = compare.changed_items(first, final)
        if idle := [name for name in final.items if name not in moved]:
            result.notes.append(f"Not put to the test, because they did not change: {', '.join(idle)}.")
        return result

    def _explain(self, at: int, resumed: Trial, count: int, found: list[Difference], lost: Live) -> CheckResult:
        # Of what never changed, a scalar is mostly a time or a name, but an array is weights made without a seed.
        suspects = {path: seen for path, seen in lost.items() if self._changed(path) or not seen.scalar}
        suspects = suspects or lost
        # A global generator that nobody seeds is harmless as long as nobody draws from it.
        chance = self._first_difference(self.straight, self.again(), RANDOM_ITEM, after=-1)
        if chance and self._first_difference(resumed, self.resume(at), after=at):
            summary = (
                f"Not deterministic: two straight runs already differ at {self.name_point(chance[0])}, so a resume "
                "cannot be judged."
            )
            # Of all that went its own way, these can be the cause.
            causes = self._untracked(
                {p: seen for p, seen in suspects.items() if seen.outside or seen.type in _GENERATORS}
            )
            return CheckResult("not deterministic", summary, chance[1], causes, [_CHANCE])
        summary = (
            f"Loses state: resumed at {self.name_point(at)}, the run differs from the straight one at "
            f"{self.name_point(count)} (straight vs resumed):"
        )
        restored = compare.between(self.straight.points[at].checkpoint, resumed.points[at].checkpoint, self.ignore)
        untracked = self._untracked(suspects)
        notes = [f"Saved, but different right after the restore: {one}" for one in restored[:5]]
        if len(untracked) > 1:
            notes.append("A value that every step overwrites before it reads it, like a rollout buffer, can stay out.")
        if not (untracked or restored or resumed.inexact):
            notes.append(_NO_SUSPECT)
        return CheckResult("loses state", summary, found, untracked, notes)

    def _untracked(self, lost: Live) -> list[Untracked]:
        rebound, last = self.straight.rebound, self.straight.points[max(self.straight.points)]
        saved = {node.get("class") for item in stored(last.checkpoint).items.values() for node in nodes.walk(item.tree)}
        whole, changed = {}, set()
        for path, seen in lost.items():
            if not any(above in lost for above in _above(path)):
                moved, owner = self._changed(path), last.live.get(seen.owner)
                if owner and owner.saves_itself and owner.saves_itself not in saved:  # a forgotten scheduler, say
                    path, seen = seen.owner, owner
                whole[path] = seen
                changed |= {path} if moved else set()
        paths = sorted(whole, key=lambda path: path not in rebound)
        names: dict[str, dict[str, None]] = {}
        for path in paths:
            names.setdefault(whole[path].owner, {})[whole[path].name] = None
        taken = set(last.checkpoint.items)
        lines = {owner: _attrs_line(owner, list(names[owner]), taken) for owner in names.keys() - {LOCAL, OUTSIDE}}
        found = []
        for path in paths:
            seen = whole[path]
            why = "changed" if path in changed else "is made differently at each start"
            if path in rebound:
                why = f"was rebound, so the item {rebound[path]!r} still holds its first value; take that out"
            elif path not in self.straight.start:
                why = "appeared; give it a first value (None will do) before the Checkpointer is made"
            elif seen.outside:
                why = "changed, and build() does not make it anew"
            line = lines.get(seen.owner) or _variable_line(seen, taken, path in rebound)
            found.append(Untracked(path, f"{seen.type}, {why}", line))
        return found


_GENERATORS = ("Generator", "RandomState", "Random")


def _same(seen: Seen, other: Seen | None) -> bool:
    return other is not None and seen.digest == other.digest


def _above(path: str) -> list[str]:
    """The containers that hold it."""
    return [path[:index] for index, char in enumerate(path) if char == "["]


def _item_name(wanted: str, taken: set[str]) -> str:
    name = re.sub(r"\W+", "_", wanted).strip("_")
    while name in taken:
        name += "_attrs"
    return name


def _attrs_line(owner: str, names: list[str], taken: set[str]) -> str:
    """By name, which is right whether the loop changes the value in place or rebinds it."""
    quoted = ", ".join(f'"{name}"' for name in names)
    return f'"{_item_name("variables" if owner == GLOBAL else owner, taken)}": savegame.attrs({owner}, {quoted}),'


def _variable_line(seen: Seen, taken: set[str], rebound: bool) -> str:
    if seen.in_place and not rebound:
        return f'"{_item_name(seen.name, taken)}": {seen.name},  # and change it in place only'
    return f"# {seen.name} is a function's variable, which no resume can assign: keep it in a dict or a dataclass"
