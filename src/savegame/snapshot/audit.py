"""Checks a detector that does not read everything: some of the parts that it calls unchanged are hashed anyway."""

from __future__ import annotations

from dataclasses import dataclass, replace

FULL_AUDITS = 3  # the first saves hash everything
AUDIT_BYTES = 16 << 20  # hashed by each later save, shared among the audited arrays; at least one part of each


@dataclass(frozen=True)
class Occasion:
    """What detectors know of the save as a whole."""

    commit: int
    audit_all: bool
    audited_bytes: int  # of all arrays that are under audit
    on_device: bool  # whether work on the device is allowed
    has_base: bool  # whether there is a previous commit with files to link


@dataclass(frozen=True)
class Audit:
    """How far the checking of one array has come. A *lap* hashes each part once, over several saves."""

    clean_commit: int  # commits up to this one are known to be right
    lap_commit: int  # the last commit before this lap began
    saves: int = 1
    cursor: int = 0  # the next part to audit
    broken: bool = False

    @classmethod
    def begun(cls, commit: int, before: Audit | None) -> Audit:
        """Return the audit that starts at this commit. A detector that was found `broken` stays so."""
        return cls(commit, commit, broken=before is not None and before.broken)

    def advanced(self, occasion: Occasion, nbytes: int, count: int) -> tuple[Audit, range]:
        """Return the audit after this save, and which parts this save audits of `count` that take `nbytes` in all."""
        commit, state = occasion.commit, replace(self, saves=self.saves + 1)
        amount = max(1, AUDIT_BYTES * count // max(nbytes, occasion.audited_bytes))
        if occasion.audit_all or self.saves < FULL_AUDITS or amount >= count:
            return replace(state, clean_commit=commit, lap_commit=commit, cursor=0), range(count)
        parts = range(count)[self.cursor : self.cursor + amount]
        if parts.stop < count:
            return replace(state, cursor=parts.stop), parts
        return replace(state, cursor=0, clean_commit=self.lap_commit, lap_commit=commit), parts
