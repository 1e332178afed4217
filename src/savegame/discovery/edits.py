"""Finds the values that two starts of a script set up differently, and says what has become of each."""

from __future__ import annotations

import ast
import json
import logging
from collections.abc import Callable, Container, Mapping
from typing import Any

from savegame.discovery import constants, labels
from savegame.discovery.settings import Setting
from savegame.discovery.variables import VARIABLES
from savegame.format import paths
from savegame.loop.peers import own_rank
from savegame.loop.report import ResumeReport
from savegame.state.start.merge import Change, merge

log = logging.getLogger("savegame")

ITEMS, SEEDING = "what the loop goes over", "the seeding"
Settings = Mapping[str, Setting]


def as_text(settings: Settings) -> str:
    """One string, which costs a save less than hundreds would."""
    return json.dumps({path: one.text for path, one in settings.items()})


def settle(
    report: ResumeReport, saved: str, now: Settings, look: Callable[[set[str]], Settings], live: Container[str]
) -> str:
    """After a restore. Returns what the next start is to compare with.

    `saved` is the earlier start's, `now` is this one's, and `look` gives what holds at the moment at some paths.
    `live` are the labels of the variables that a restore leaves alone.
    """
    before: dict[str, str] = {labels.upgraded(path): text for path, text in json.loads(saved).items()}
    edited = {path: one.text for path, one in now.items() if before.get(path, one.text) != one.text}
    entries = {path for path in edited if now[path].entry}
    for path, restored in look(entries.union(*map(paths.above, entries))).items():
        is_undone = path in entries and merge(before[path], restored.text, edited[path]) is Change.EDITED
        if is_undone and restored.entry:  # a saved object holds the config, and brought the old value back
            restored.entry.write(now[path].value)
    lines = []
    for path, text in edited.items():
        name, old = path.removeprefix(f"{VARIABLES}."), before[path]
        if name in live or now[path].entry or path in (ITEMS, SEEDING):
            report.changed[name] = _value(old), _value(text)
            lines.append(f"{name} was {old}, and is now {text}")
    held = {(path.rpartition(".")[2], text) for path, text in edited.items() if now[path].entry}
    report.overwritten = [one for one in report.overwritten if not _is_entry(one[0], one[1], held, edited)]
    if lines and not own_rank():
        log.warning(
            "The script's settings differ from those of the run that it continues:\n  %s\n"
            "The run goes on with the new values. If you meant to start a new one, use another directory.",
            "\n  ".join(lines),
        )
    return as_text(now)


def _is_entry(path: str, live: Any, held: Container[tuple[str, str]], edited: Container[str]) -> bool:
    """Whether this is a config's entry, which has the script's value again. OmegaConf keeps each in a node."""
    names = path.removesuffix("._val").replace("._content.", ".")
    return (names.rpartition(".")[2], constants.repr_of(live)) in held and (names in edited or names != path)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
