"""Finds the values that two starts of a script set up differently, and says what has become of each."""

from __future__ import annotations

import ast
import json
import logging
from collections.abc import Callable, Container, Mapping
from typing import Any

from savegame.discovery import constants, labels
from savegame.discovery.settings import Setting
from savegame.discovery.variables import VARIABLES, Variables
from savegame.format import paths
from savegame.loop.peers import own_rank
from savegame.loop.report import ResumeReport
from savegame.state.start.givens import Since
from savegame.state.start.merge import Change, merge
from savegame.state.start.plain_values import TEXT, is_veiled, looks_drawn, veiled

log = logging.getLogger("savegame")

ITEMS, SEEDING = "what the loop goes over", "the seeding"
Settings = Mapping[str, Setting]


def as_text(settings: Settings) -> str:
    """Return the settings as one string, which costs a save less than hundreds would."""
    return json.dumps({path: veiled(one.text) for path, one in settings.items()})


def items_in(saved: str) -> str:
    """Return what the loop went over, from the result of `as_text`."""
    return str(json.loads(saved).get(ITEMS, ""))


def settle(
    report: ResumeReport,
    saved: str,
    now: Settings,
    look: Callable[[set[str]], Settings],
    variables: Variables,
    since: Since,
) -> str:
    """Apply and report the edited settings after a restore, and return what the next start is to compare with.

    `saved` is the earlier start's, `now` is this one's, and `look` gives what holds at the moment at some paths.
    """
    before = {labels.upgraded(path): veiled(text) for path, text in json.loads(saved).items()}
    edited = {path: text for path, one in now.items() if before.get(path, text := veiled(one.text)) != text}
    drawn = {path: Setting(before[path]) for path in edited if _undo_draw(path, before[path], variables, since)}
    edited = {path: text for path, text in edited.items() if path not in drawn}
    entries = {path for path in edited if now[path].entry}
    for path, restored in look(entries.union(*map(paths.above, entries))).items():
        is_undone = path in entries and merge(before[path], veiled(restored.text), edited[path]) is Change.EDITED
        if is_undone and restored.entry:  # a saved object holds the config, and brought the old value back
            restored.entry.write(now[path].value)
    lines = []
    for path, text in edited.items():
        name = path.removeprefix(f"{VARIABLES}.")
        if name in variables.settings or now[path].entry or path in (ITEMS, SEEDING):
            old, new = report.changed[name] = _value(before[path]), _value(text)
            lines.append(
                f"{name} has changed" if TEXT in (old, new) else f"{name} was {before[path]}, and is now {text}"
            )
    held = {(path.rpartition(".")[2], repr(_value(text))) for path, text in edited.items() if now[path].entry}
    report.overwritten = [one for one in report.overwritten if not _is_entry(one[0], one[1], held, edited)]
    if lines and not own_rank():
        log.warning(
            "The script's settings differ from those of the run that it continues:\n  %s\n"
            "The run goes on with the new values. If you meant to start a new one, use another directory.",
            "\n  ".join(lines),
        )
    return as_text({**now, **drawn})


def _undo_draw(path: str, before: str, variables: Variables, since: Since) -> bool:
    """Give a constant its earlier value, if nothing was edited and the set-up has drawn it. Returns whether it did."""
    label = path.removeprefix(f"{VARIABLES}.")
    is_drawn = since.is_noisy or looks_drawn(before) or "seed" in label.lower()
    if since.is_edited or not is_drawn or label not in variables.settings or isinstance(value := _value(before), str):
        return False
    variables.put_setting(label, value)
    return True


def _is_entry(path: str, live: Any, held: Container[tuple[str, str]], edited: Container[str]) -> bool:
    """Return whether this is a config's entry, which has the script's value again. OmegaConf keeps each in a node."""
    names = path.removesuffix("._val").replace("._content.", ".")
    return (names.rpartition(".")[2], constants.repr_of(live)) in held and (names in edited or names != path)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return TEXT if is_veiled(text) else text
