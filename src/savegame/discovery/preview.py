"""What `savegame run --dry-run` prints."""

from __future__ import annotations

import textwrap

from savegame.discovery import settings
from savegame.discovery.variables import Variables
from savegame.state.objects.lineage import short_name
from savegame.state.tracker import look_once


def describe(variables: Variables) -> str:
    values, saved = variables.values(), {**variables.own_items, **variables.state()}
    live = {label: value for label, value in values.items() if label not in saved}
    encoded = look_once(variables.items()).items
    sections = {
        "Saved": [f"{label} ({short_name(type(value)).partition('.')[2]})" for label, value in saved.items()],
        "Saved once the loop assigns them": variables.unbound(),
        "Settings, which stay the script's": [label for label in live if not settings.is_wiring(live[label])],
        "Code and outputs, which stay live": [one for one in live if settings.is_wiring(live[one]) and "." not in one],
    }
    lines = []
    for title, names in sections.items():
        if names:
            lines += [f"{title}:", textwrap.fill(", ".join(names), 100, initial_indent="  ", subsequent_indent="  ")]
    if gaps := [f"  {gap}" for item in encoded.values() for gap in item.gaps]:
        lines += ["Cannot be saved, so a resume is inexact:", *gaps]
    return "\n".join(lines)
