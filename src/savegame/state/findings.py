"""What the user asks of a restore, and what planning it finds out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from savegame.format.manifest import Gap
from savegame.format.paths import above, matches, top_of


@dataclass(frozen=True)
class Rules:
    """Where a restore leaves the live values alone."""

    skip: tuple[str, ...] = ()
    allow_new: tuple[str, ...] = ()
    kept: frozenset[str] = frozenset()  # the paths of edited settings that stay as the script has them
    dropped: frozenset[str] = frozenset()  # and of those that the script no longer has
    had: frozenset[str] = frozenset()  # the paths at which the run's first start had a value
    alias: tuple[str, str] = ("", "")  # an item's name, and the path at which the user sees it
    maps: Mapping[tuple[str, int], str | None] | None = None  # the saved arrays that mapped files: see `SavedMaps`
    logs: frozenset[str] = frozenset()  # the files that a restore may open again, to add to them

    def _seen(self, path: str) -> str:
        return self.alias[1] + path.removeprefix(self.alias[0])

    def skips(self, path: str) -> bool:
        return any(matches(self._seen(path), pattern) for pattern in self.skip)

    def may_be_new(self, path: str) -> bool:
        return any(matches(self._seen(path), pattern) for pattern in self.allow_new)

    def keeps(self, path: str) -> bool:
        return self._seen(path) in self.kept

    def drops(self, path: str) -> bool:
        return self._seen(path) in self.dropped

    def was_there(self, path: str) -> bool:
        return self._seen(path) in self.had

    def is_edited(self, path: str) -> bool:
        """Return True at and below an edit that holds."""
        return top_of(self._seen(path), self.kept | self.dropped) is not None

    def reaches_below(self, path: str) -> bool:
        """Return True if some rule may name a path below this one."""
        if not (self.skip or self.allow_new or self.kept or self.dropped):
            return False
        start = f"{self._seen(path)}."
        return start[:-1] in self._above_edits or any(
            fixed.startswith(start) or start.startswith(fixed) for fixed in self._fixed_starts
        )

    @cached_property
    def _above_edits(self) -> set[str]:
        return {higher for path in self.kept | self.dropped for higher in above(path)}

    @cached_property
    def _fixed_starts(self) -> list[str]:
        """Return what each pattern has before its first wildcard."""
        return [re.split(r"[*?]", f"{pattern}.")[0] for pattern in (*self.skip, *self.allow_new)]


@dataclass
class Findings:
    """What planning a restore finds out. All but the gaps are paths."""

    problems: list[tuple[str, str]] = field(default_factory=list)  # each with why it does not fit
    unsaved: list[str] = field(default_factory=list)  # the problems that `allow_new` would end
    absent: list[str] = field(default_factory=list)  # saved objects that the script has not made
    skipped: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)  # settings that the script now makes otherwise, and keeps
    gaps: list[Gap] = field(default_factory=list)

    def add(self, other: Findings | None) -> None:
        for column in fields(self) if other else ():
            getattr(self, column.name).extend(getattr(other, column.name))

    def moved(self, old: str, new: str) -> Findings:
        """Return the same with paths that begin with `new` in place of `old`."""

        def at(path: str) -> str:
            return new + path.removeprefix(old)

        paths = {name: list(map(at, getattr(self, name))) for name in ("unsaved", "absent", "skipped", "new", "edited")}
        problems = [(at(path), text) for path, text in self.problems]
        return Findings(problems, gaps=[replace(gap, path=at(gap.path)) for gap in self.gaps], **paths)

    def not_saved(self, path: str, text: str = "live, but not saved") -> None:
        self.problems.append((path, text))
        self.unsaved.append(path)


def problem(path: str, text: str) -> Findings:
    return Findings([(path, text)])
