"""What `savegame run --dry-run` prints."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from savegame.discovery import settings
from savegame.discovery.candidates import Candidate
from savegame.discovery.iterables import Items
from savegame.discovery.syntax import Loop
from savegame.discovery.variables import Variables
from savegame.state.objects.lineage import short_name
from savegame.state.tracker import look_once


def describe(frame: FrameType, loop: Loop, items: Iterable[Any], exclude: Iterable[str]) -> str:
    variables = Variables(frame, loop, None, tuple(exclude), Items(items).changeable())
    values, saved = variables.values(), {**variables.own_items, **variables.state()}
    live = {label: value for label, value in values.items() if label not in saved}
    sections = {
        "Saved": [f"{label} ({short_name(type(value)).partition('.')[2]})" for label, value in saved.items()],
        "Saved once the loop assigns them": variables.unbound(),
        "Settings, which stay the script's": [label for label in live if not settings.is_wiring(live[label])],
        "Code and outputs, which stay live": [one for one in live if settings.is_wiring(live[one]) and "." not in one],
    }
    return _listing(sections, variables.items())


def describe_items(items: Mapping[str, Any]) -> str:
    """Describe what a framework's adapter would save."""
    also = ["all else that the trainer's callbacks, its data and your own modules lead to"]
    return _listing({"Saved, with all that they hold": list(items), "Saved once training changes it": also}, items)


def _listing(sections: Mapping[str, list[str]], items: Mapping[str, Any]) -> str:
    lines = []
    for title, names in sections.items():
        if names:
            lines += [f"{title}:", textwrap.fill(", ".join(names), 100, initial_indent="  ", subsequent_indent="  ")]
    if gaps := [f"  {gap}" for item in look_once(items).items.values() for gap in item.gaps]:
        lines += ["Cannot be saved, so a resume is inexact:", *gaps]
    return "\n".join(lines)


def other_loops(loops: list[Candidate]) -> str:
    """Return the text that lists these loops, with a line end after each line."""
    listed = "".join(f"  {loop}{'  (if it turns out to train)' if loop.wanted else ''}\n" for loop in loops)
    return listed and f"Other loops that would be phases of the run:\n{listed}"
