"""Finds the values that two starts of a script set up differently, and says what has become of each."""

from __future__ import annotations

import ast
import json
import logging
from collections.abc import Callable, Container, Mapping
from typing import Any

from savegame.discovery.settings import Setting
from savegame.discovery.variables import VARIABLES
from savegame.loop.peers import own_rank
from savegame.loop.report import ResumeReport

log = logging.getLogger("savegame")

ITEMS, SEEDING = "what the loop goes over", "the seeding"
Settings = Mapping[str, Setting]


def as_text(settings: Settings) -> str:
    """One string, which costs a save less than hundreds would."""
    return json.dumps({path: one.text for path, one in settings.items()})


def settle(report: ResumeReport, saved: str, now: Settings, look: Callable[[], Settings], live: Container[str]) -> str:
    """After a restore. Returns what the next start is to compare with.

    `saved` is the earlier start's, `now` is this one's, and `look` gives what holds at the moment.
    `live` are the labels of the variables that a restore leaves alone.
    """
    before: dict[str, str] = json.loads(saved)
    edited = {path: one.text for path, one in now.items() if before.get(path, one.text) != one.text}
    for path, one in look().items() if edited else ():
        if path in edited and one.entry and one.text == before[path]:  # a saved object holds the config
            one.entry.write(now[path].value)
    restored = {path: one.text for path, one in look().items()} if edited else {}
    # A rate that merely decayed is no edit.
    report.overwritten = [one for one in report.overwritten if one[0] in edited or one[0] not in now]
    lines, remembered = [], dict(now)
    for path, text in edited.items():
        name, old = path.removeprefix(f"{VARIABLES}."), before[path]
        if restored.get(path) == old:
            remembered[path] = Setting(old)
            if all(path != one[0] for one in report.overwritten):
                report.overwritten.append((path, _value(text), _value(old)))
        elif name in live or now[path].entry or path in (ITEMS, SEEDING):
            report.changed[name] = _value(old), _value(text)
            lines.append(f"{name} was {old}, and is now {text}")
    lines += (f"{path} is {ours!r} in the script, but stays {its!r}" for path, ours, its in report.overwritten)
    if lines and not own_rank():
        remedy = "To have an edit hold that a saved value replaced, give its path to `skip`. " * bool(
            report.overwritten
        )
        log.warning(
            "The script's settings differ from those of the run that it continues:\n  %s\n"
            "%sFor a new run, use another directory.",
            *("\n  ".join(lines), remedy),
        )
    return as_text(remembered)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
