"""Which checkpoints to keep, and why."""

from __future__ import annotations

import enum
import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from savegame.policy import quantities

# Reasons that the disk budget may override, in the order in which it does.
_YIELDING = ("recent", "top score")


class Stored(enum.Enum):
    """The default of each rule: what the run has stored, or the usual on a new run."""

    RULE = enum.auto()

    def __repr__(self) -> str:
        return "STORED"


STORED = Stored.RULE


@dataclass(frozen=True)
class Facts:
    """What retention needs to know of one checkpoint."""

    commit: int
    score: float | None = None
    healthy: bool = True
    milestone: bool = False
    pinned: bool = False
    held: bool = False  # waiting for a score
    busy: bool = False  # a listener is working on it
    foreign: bool = False  # not written here by this run
    damaged: bool = False
    released: bool = False  # by `unpin`, so it is no other's fallback
    fallbacks: tuple[tuple[int, str], ...] = ()  # the commits that it needs kept while it is the newest, and why


@dataclass(frozen=True)
class Retention:
    """The rules of a run for what to keep. `Checkpointer` explains each."""

    keep_last: int | None = 3
    keep_best: int = 1
    mode: str = "max"
    keep_every: int | None = None
    max_bytes: int | None = None

    @classmethod
    def parse(
        cls, keep_last: Any = 3, keep_best: Any = 1, mode: Any = "max", keep_every: Any = None, max_bytes: Any = None
    ) -> Retention:
        if mode not in ("max", "min"):
            raise ValueError(f'mode must be "max" or "min", not {mode!r}')
        return cls(
            None if keep_last is None else quantities.count(keep_last, "keep_last"),
            quantities.count(keep_best, "keep_best", least=0),
            mode,
            None if keep_every is None else quantities.count(keep_every, "keep_every"),
            None if max_bytes is None else quantities.size(max_bytes, "max_bytes"),
        )

    def but(self, given: Mapping[str, Any]) -> Retention:
        """Return these rules with the given ones in their place."""
        return self.parse(**{**asdict(self), **given})

    def ranked(self, checkpoints: Iterable[Facts], count: int) -> list[Facts]:
        """Return the `count` best, best first. Of equal scores the earlier wins."""
        sign = -1 if self.mode == "max" else 1
        usable = (facts for facts in checkpoints if facts.healthy and not facts.damaged)
        scored = ((sign * facts.score, facts.commit, facts) for facts in usable if facts.score is not None)
        return [facts for _, _, facts in heapq.nsmallest(count, scored, key=lambda row: row[:2])]

    def enters_best(self, score: float, best: Sequence[Facts]) -> bool:
        """Return True if a new checkpoint with this score would be kept for it, beside the `best` so far."""
        new = Facts(max((facts.commit for facts in best), default=0) + 1, score)
        return new in self.ranked([*best, new], self.keep_best)

    def reasons(self, checkpoints: Sequence[Facts]) -> dict[int, list[str]]:
        """Return why each checkpoint is kept, by commit. They come in commit order; one with no reason can go."""
        why: dict[int, list[str]] = {facts.commit: [] for facts in checkpoints}
        whole = [facts for facts in checkpoints if not facts.damaged]
        recent = whole[-self.keep_last :] if self.keep_last else whole
        for facts in checkpoints:
            if not recent or facts.commit >= recent[0].commit or self.keep_last is None:
                why[facts.commit].append("newest" if facts is checkpoints[-1] else "recent")
            flags = ("milestone", "pinned", "held", "busy", "foreign")
            why[facts.commit] += (flag for flag in flags if getattr(facts, flag))
        healthy = next((facts for facts in reversed(whole) if facts.healthy), None)
        if healthy is not None and healthy is not checkpoints[-1]:
            why[healthy.commit].append("newest healthy")
        needed = why.keys() - {facts.commit for facts in checkpoints if facts.released}
        newest = (*checkpoints[-1:], *whole[-1:])
        for commit, reason in dict.fromkeys(pair for facts in newest for pair in facts.fallbacks):
            if commit in needed:
                why[commit].append(reason)
        for place, facts in enumerate(self.ranked(checkpoints, self.keep_best)):
            why[facts.commit].append("top score" if place else "best")
        # A damaged best does not displace a whole one, but stays: its weights may still be readable.
        if self.keep_best and len(whole) < len(checkpoints):
            for facts in self.ranked([replace(facts, damaged=False) for facts in checkpoints], 1):
                if "best" not in why[facts.commit]:
                    why[facts.commit].append("best")
        return why

    def within_budget(
        self,
        checkpoints: Sequence[Facts],
        why: Mapping[int, list[str]],
        files: Mapping[int, Mapping[Hashable, int]],
        other_bytes: int = 0,
    ) -> tuple[list[int], int]:
        """Return the further commits to delete for `max_bytes`, and the bytes in use then, which may still be over.

        `files` gives each commit's file sizes, under keys that are equal for a shared file.
        """
        kept = [facts for facts in checkpoints if why[facts.commit]]
        users = Counter(key for facts in kept for key in files[facts.commit])
        used = other_bytes + sum({key: size for facts in kept for key, size in files[facts.commit].items()}.values())
        yielding = [facts for facts in kept if set(why[facts.commit]) <= set(_YIELDING)]
        scored = self.ranked([facts for facts in yielding if "top score" in why[facts.commit]], len(yielding))
        dropped = []
        for facts in [facts for facts in yielding if facts not in scored] + scored[::-1]:
            if self.max_bytes is None or used <= self.max_bytes:
                break
            users.subtract(files[facts.commit].keys())
            used -= sum(size for key, size in files[facts.commit].items() if not users[key])
            dropped.append(facts.commit)
        return dropped, used


def given_rules(*rules: Any) -> dict[str, Any]:
    """Return by name the rules that the user has given. They come in the order of the fields of `Retention`."""
    return {field.name: rule for field, rule in zip(fields(Retention), rules, strict=True) if rule is not STORED}
