"""Turns the values that a resume loses into the entries of `state` that would save them.

The *straight* trial is the run that was never interrupted. A *path* is a Python expression for a live value, such as
`trainer.buffer["obs"]`, and its *owner* is the expression for the object that has it as an attribute.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from savegame.check.result import Untracked
from savegame.check.trial import Trial
from savegame.check.walk import CALLER, GLOBAL, LOCAL, OUTSIDE, Live, Seen, containers_of
from savegame.run import stored


def untracked(lost: Live, straight: Trial, has_changed: Callable[[str], bool]) -> list[Untracked]:
    """Return, for each lost value, why it matters and the line that would save it."""
    whole, changed = _as_wholes(lost, straight, has_changed)
    paths = sorted(whole, key=lambda path: path not in straight.rebound)
    names_by_owner: dict[str, dict[str, None]] = {}
    for path in paths:
        seen = whole[path]
        if not seen.remedy and seen.owner not in (LOCAL, OUTSIDE):
            names_by_owner.setdefault(seen.owner, {})[seen.name] = None
    taken = set(straight.last.checkpoint.items)
    lines = {owner: _attrs_line(owner, list(names), taken) for owner, names in names_by_owner.items()}
    found = []
    for path in paths:
        seen = whole[path]
        if seen.remedy:
            line = f"# {path}: {seen.remedy}"
        else:
            line = lines.get(seen.owner) or _variable_line(seen, taken, path in straight.rebound)
        found.append(Untracked(path, f"{seen.type}, {_why(path, seen, straight, path in changed)}", line))
    return found


def _as_wholes(lost: Live, straight: Trial, has_changed: Callable[[str], bool]) -> tuple[Live, set[str]]:
    """Replace lost values by the largest things that are lost whole. Also return the paths of those that changed.

    A container stands for what is in it, and a forgotten scheduler, say, for its attributes.
    """
    live, items = straight.last.live, stored(straight.last.checkpoint).items.values()
    saved = {table.get("class") for item in items if isinstance(item.graph, dict) for table in item.graph["tables"]}
    partly_saved = {seen.owner for path, seen in live.items() if path not in lost and has_changed(path)}
    whole, changed = {}, set()
    for path, seen in lost.items():
        if any(container in lost for container in containers_of(path)):
            continue
        moved, owner = has_changed(path), live.get(seen.owner)
        if owner and owner.saves_itself and owner.saves_itself not in saved and seen.owner not in partly_saved:
            path, seen = seen.owner, owner
        path = _outermost_replaced(seen, straight) or path
        whole[path] = live.get(path, seen) if path not in lost else lost[path]
        if moved:
            changed.add(path)
    return whole, changed


def _outermost_replaced(seen: Seen, straight: Trial) -> str | None:
    """Return the path of the outermost object above a value that the run replaced by another, if there is one.

    `attrs` of such an object would stay with the first one for ever.
    """
    found, last = None, straight.last.live
    while (owner := last.get(path := seen.owner)) and owner is not seen:
        moments = (straight.start, *straight.points.values())
        identities = {moment.live[path].identity if path in moment.live else None for moment in moments}
        if len(identities) > 1:
            found = path
        seen = owner
    return found


def _why(path: str, seen: Seen, straight: Trial, has_changed: bool) -> str:
    if path in straight.rebound:
        return f"was rebound, so the item {straight.rebound[path]!r} still holds its first value; take that out"
    if path not in straight.start.live:
        return "appeared; give it a first value (None will do) before the Checkpointer is made"
    if seen.outside:
        return "changed, and build() does not make it anew"
    return "changed" if has_changed else "is made differently at each start"


def _item_name(wanted: str, taken: set[str]) -> str:
    """Return a name like `wanted` that no item has, nor another line, and add it to `taken`."""
    name = re.sub(r"[\W_]+", "_", wanted).strip("_")
    while name in taken:
        name += "_attrs"
    taken.add(name)
    return name


def _attrs_line(owner: str, names: list[str], taken: set[str]) -> str:
    """Return an entry that saves attributes by name, which works whether the loop changes or rebinds them."""
    quoted = ", ".join(f'"{name}"' for name in names)
    item = _item_name({GLOBAL: "variables", CALLER: "locals"}.get(owner, owner), taken)
    return f'"{item}": savegame.attrs({owner}, {quoted}),'


def _variable_line(seen: Seen, taken: set[str], rebound: bool) -> str:
    if seen.in_place and not rebound:
        return f'"{_item_name(seen.name, set(taken))}": {seen.name},  # and change it in place only'
    return f"# {seen.name} is a variable of another function: keep it in a dict or a dataclass, and save that"
