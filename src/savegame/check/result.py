"""What a check found, as data and as text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from savegame.check.compare import Difference

_SHOWN = 12


@dataclass(frozen=True)
class Untracked:
    """A live value that a resume does not bring back."""

    path: str
    why: str
    line: str  # the entry of `state` that would save it, or a comment where there can be none


@dataclass(repr=False)
class CheckResult:
    """What a check found. It is true if the resumed runs matched the straight one and nothing was left out.

    Attributes:
        verdict: "exact", "loses state", "not deterministic" or "inconclusive".
        summary: The first line of the text.
        differences: The saved values that differ, each with a `path` and a `detail`.
        untracked: The live values that a resume does not bring back, each with a `path` and a `why`.
        notes: The last lines of the text.
    """

    verdict: Literal["exact", "loses state", "not deterministic", "inconclusive"]
    summary: str
    differences: list[Difference] = field(default_factory=list)  # at the first point where there are any
    untracked: list[Untracked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def lines(self) -> list[str]:
        """The entries to add to `state`."""
        return list(dict.fromkeys(value.line for value in self.untracked))

    def __bool__(self) -> bool:
        return self.verdict == "exact" and not self.untracked

    def __repr__(self) -> str:
        """Return the whole text, so that a failed `assert` shows it."""
        shown = _some_of_each_item(self.differences)
        text = [self.summary, *_table([(difference.path, difference.detail) for difference in shown])]
        if more := len(self.differences) - len(shown):
            text.append(f"  and {more} more")
        if self.untracked:
            text += ["", "In no checkpoint:", *_table([(value.path, value.why) for value in self.untracked])]
            text += ["", "Add to `state`:", *(f"    {line}" for line in self.lines)]
        if self.notes:
            text += ["", *self.notes]
        return "\n".join(text)


def _some_of_each_item(differences: list[Difference]) -> list[Difference]:
    by_item: dict[str, list[Difference]] = {}
    for difference in differences:
        by_item.setdefault(difference.path.partition(".")[0], []).append(difference)
    return [difference for found in by_item.values() for difference in found[:3]][:_SHOWN]


def _table(rows: list[tuple[str, str]]) -> list[str]:
    width = min(48, max((len(path) for path, _ in rows), default=0))
    return [f"  {path:{width}}  {text}" for path, text in rows]
