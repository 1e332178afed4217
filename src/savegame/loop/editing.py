"""Applies `resume(settings=)`: says which edited settings a restore replaces, or makes them hold."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from savegame.arrays import Leaf
from savegame.errors import CorruptCheckpointError
from savegame.format.manifest import Item
from savegame.format.nodes import matches
from savegame.loop.report import ResumeReport
from savegame.state import placement, schedules
from savegame.state.context import Source
from savegame.state.edits import Edits, Held
from savegame.state.plain_values import ABSENT
from savegame.state.settings import Settings


def find(settings: Settings, source: Source, saved: Mapping[str, Item], skip: tuple[str, ...]) -> Edits:
    def read(item: str, index: int) -> Leaf:
        leaf = placement.new_leaf(saved[item].arrays[index], "cpu")
        source.read({item: {index: leaf}})
        return leaf

    wanted = {name: item for name, item in saved.items() if not any(matches(name, pattern) for pattern in skip)}
    try:
        return settings.compare(wanted, read)
    except (ValueError, TypeError, AttributeError, KeyError) as error:  # a manifest can hold anything
        raise CorruptCheckpointError(f"{source}: its settings are malformed: {error!r:.200}") from error


def held(settings: Settings, edits: Edits) -> Held:
    holding = [edit for edit in edits.replaced if settings.are_scripts and edit.is_certain]
    dropped = frozenset(edit.path for edit in holding if edit.live is ABSENT)
    return Held(frozenset(edit.path for edit in holding) - dropped, dropped)


def finish(settings: Settings, edits: Edits, report: ResumeReport) -> None:
    """After the restore."""
    kept = (*report.skipped, *report.new)
    skipped = {edit.path for edit in edits.replaced if any(matches(edit.path, path) for path in kept)}
    holding = set[str]().union(*held(settings, edits)) - skipped
    settings.restored(edits, skipped | holding)
    for path, live, saved, *_ in edits.replaced:
        if path in holding:
            report.changed[path] = saved, live
        elif path not in skipped:
            report.overwritten.append((path, live, saved))
    for path in sorted(edits.others):
        if path.endswith("()"):
            report.changed[path.removesuffix("()")] = "as at the last start", "as the script has it now"
    if settings.are_scripts:
        factors = {}
        for edit in edits.replaced:
            if edit.path in holding and edit.path.endswith(".lr"):
                with suppress(TypeError, ValueError, ZeroDivisionError):  # it was None or 0, or is no rate
                    factors[edit.path] = edit.saved / float(edit.first)
        schedules.follow_script(settings.schedules, {*holding, *edits.others}, factors)
