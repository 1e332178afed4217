"""What a warm start did, or would do."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

_RESULTS = ("loaded", "resized", "mismatched", "missing", "unexpected", "excluded")
_ROWS_EACH = 20


@dataclass(repr=False)
class WarmStartReport:
    """What a warm start did. Each weight's name is in one of its lists, and it prints as a table.

    Attributes:
        source: What the weights were read from.
        item: Where in the source they were found. It is empty for the whole source.
        dry_run: Whether nothing was changed.
        loaded: The weights that were copied whole.
        resized: Those that got the overlap with the source's.
        mismatched: Those that do not fit the source's, and keep their values.
        missing: Those that are only in the module.
        unexpected: Those that are only in the source, under the source's names.
        excluded: Those that `include` or `exclude` left out.
    """

    source: str
    item: str
    dry_run: bool
    loaded: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    _cells: dict[tuple[str, str], tuple[str, str, str]] = field(default_factory=dict)
    _hints: list[str] = field(default_factory=list)

    def _add(self, result: str, name: str, saved_shape: str, live_shape: str, note: str = "") -> None:
        getattr(self, result).append(name)
        self._cells[result, name] = (saved_shape, live_shape, note)

    def _table(self) -> list[str]:
        """Return the lines of the table, and then the hints."""
        rows = [("result", "weight", "source", "module", "")]
        for result in _RESULTS:
            names = getattr(self, result)
            rows += ((result, name, *self._cells[result, name]) for name in names[:_ROWS_EACH])
            if len(names) > _ROWS_EACH:
                rows.append((result, f"and {len(names) - _ROWS_EACH} more", "", "", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [*(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows), *self._hints]

    @property
    def _origin(self) -> str:
        return f"{self.source} ({self.item})" if self.item else self.source

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(names)} {result}" for result in _RESULTS if (names := getattr(self, result)))
        title = "Dry run of a warm start" if self.dry_run else "Warm start"
        return "\n".join([f"{title} from {self._origin}: {counts}", *self._table()])


@dataclass
class PendingLoad:
    """A warm start that has been checked, and has changed nothing yet."""

    report: WarmStartReport
    apply: Callable[[], None]
    doubtful: bool  # worth a warning


def joined(plans: Mapping[str, PendingLoad]) -> PendingLoad:
    """Combine the plans for several items into one. Each name starts with its item's."""
    first = next(iter(plans.values())).report
    report = WarmStartReport(first.source, "", first.dry_run)
    for item, plan in plans.items():
        for (result, name), cells in plan.report._cells.items():
            report._add(result, f"{item}.{name}", *cells)
        report._hints += (hint for hint in plan.report._hints if hint not in report._hints)

    def apply() -> None:
        for plan in plans.values():
            plan.apply()

    return PendingLoad(report, apply, any(plan.doubtful for plan in plans.values()))
