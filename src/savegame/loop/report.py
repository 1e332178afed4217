"""What a resume did."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, cast

from savegame.format.manifest import Gap
from savegame.loop.peers import name_ranks
from savegame.policy import spelling
from savegame.policy.quantities import format_duration
from savegame.run import Checkpoint


@dataclass
class ResumeReport:
    """What a resume did. It prints as a summary.

    Attributes:
        checkpoint: The checkpoint that was restored.
        items: The names of the restored items.
        passed_over: `(path, why)` for each newer checkpoint that is damaged or unhealthy.
        overwritten: `(path, live, saved)` for each edited setting that the checkpoint replaced.
        skipped: What kept its live value because of `skip`.
        new: What kept its live value because of `allow_new`.
        gaps: What the checkpoint could not hold. Each has a `path` and a `reason`.
        changed: `(then, now)` for each library version, device or setting that differs from the save's.
    """

    checkpoint: Checkpoint
    items: list[str]
    passed_over: list[tuple[str, str]] = field(default_factory=list)
    overwritten: list[tuple[str, Any, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    changed: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def step(self) -> int:
        """The step that was restored."""
        return self.checkpoint.step

    @property
    def inexact(self) -> list[str]:
        """The reasons why the state is not all that the saved run had."""
        ranks: dict[str, list[int | None]] = {}
        for gap in dict.fromkeys(self.gaps):
            ranks.setdefault(str(gap), []).append(gap.rank)
        return [text if None in on else f"{name_ranks(cast(list[int], on))}: {text}" for text, on in ranks.items()]

    @property
    def exact(self) -> bool:
        """True if the live objects now hold everything that they held at the save."""
        return not (self.gaps or self.skipped or self.new)

    def __str__(self) -> str:
        age = format_duration(max(0, time.time() - self.checkpoint.time))
        skipping = spelling.options(skip=[path for path, _, _ in self.overwritten[:1]])
        sections = {
            "items": [", ".join(self.items)] if self.items else [],
            "passed over": [why for _, why in self.passed_over],
            "overwritten": [f"{path}: {live!r} -> {saved!r}" for path, live, saved in self.overwritten],
            "remedy": [f"to keep the script's value of one, use {skipping}"] if self.overwritten else [],
            "kept live": self.skipped,
            "new": self.new,
            "inexact": self.inexact,
            "changed": [f"{name}: {then} -> {now}" for name, (then, now) in self.changed.items()],
        }
        how = "exactly" if self.exact else "inexactly"
        lines = [f"Resumed step {self.step} {how} from {self.checkpoint.path}, saved {age} ago"]
        for title, rows in sections.items():
            shown = rows if len(rows) <= 10 else [*rows[:9], f"and {len(rows) - 9} more"]
            lines += (f"  {'' if index else title:12} {row}" for index, row in enumerate(shown))
        return "\n".join(lines)
