"""The command line: savegame's options are taken out, and LeRobot reads the rest."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from savegame import SavegameError
from savegame.integrations.lerobot._support import check_lerobot
from savegame.listeners import Mirror

PREFIX = "--savegame."
HELP = """\
This is lerobot-train with savegame's checkpoints. It needs --output_dir, and the same command continues the run.

  --savegame.NAME=VALUE  an option of savegame.Checkpointer or of its resume(), such as --savegame.every=5min,
                         --savegame.keep_last=2 or --savegame.settings=saved
  --savegame.mirror=URL  also keep the checkpoints in an object store
"""
_TEXT = ("mirror", "start_from")
_REFUSED = {
    "total": "Use --steps.",
    "directory": "Use --output_dir.",
    "distributed": "The run always spans all processes.",
    **dict.fromkeys(("state", "listeners", "types"), "It takes Python objects."),
}


def main() -> None:
    try:
        _train()
    except SavegameError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


def _train() -> None:
    check_lerobot()
    from savegame.integrations.lerobot._training import Training

    if {"--help", "-h"} & set(sys.argv):
        print(HELP)
    options, sys.argv[1:] = split_arguments(sys.argv[1:])  # LeRobot reads sys.argv in several places
    if "mirror" in options:
        try:
            options["listeners"] = [Mirror(options.pop("mirror"))]
        except (ImportError, ValueError) as error:
            raise SavegameError(f"{PREFIX}mirror: {error}") from None
    Training(options).run()


def split_arguments(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return savegame's options, and the arguments that are left for LeRobot."""
    options, left = {}, []
    words = iter(arguments)
    for word in words:
        if not word.startswith(PREFIX):
            left.append(word)
            continue
        name, has_value, text = word.removeprefix(PREFIX).partition("=")
        if name in _REFUSED:
            raise SavegameError(f"{PREFIX}{name} cannot be set here. {_REFUSED[name]}")
        if not has_value:
            text = next(words, "")
        if not text or text.startswith("--"):
            raise SavegameError(f"{PREFIX}{name} has no value. Write {PREFIX}{name}=VALUE.")
        options[name] = text if name in _TEXT else _value(name, text)
    return options, left


def _value(name: str, text: str) -> Any:
    """Parse an option's value as YAML, as LeRobot does with its own."""
    import yaml  # it comes with LeRobot

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise SavegameError(
            f"{PREFIX}{name}={text} cannot be read. Give a number, a word, true, false, null or a list such as [a,b]."
        ) from None
