"""savegame run"""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from savegame.cli import check
from savegame.discovery.orders import FIXED_SEED, HASH_SEED, VARIABLE, Command, Orders
from savegame.errors import SavegameError
from savegame.policy import quantities
from savegame.policy.triggers import Triggers


@click.command("run")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.argument("script", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--every", multiple=True, help='Passes of the loop, a duration or "auto". Repeatable.  [default: 10min]')
@click.option("--keep-last", metavar="COUNT|all", help="How many checkpoints to keep.  [default: the run's, or 3]")
@click.option("--keep-every", metavar="PASSES|never", help="Also keep one for each so many.  [default: the run's]")
@click.option(
    "--loop", multiple=True, metavar="FILE:LINE", help="A training loop, in place of those found. Repeatable."
)
@click.option("--exclude", multiple=True, metavar="NAME", help="A variable that is not to be saved. Repeatable.")
@click.option("--skip", multiple=True, metavar="PATH", help="A saved value that is not to be restored. Repeatable.")
@click.option("--allow-new", multiple=True, metavar="PATH", help="A value that need not have been saved. Repeatable.")
@click.option("--no-check-health", is_flag=True, help="For a model in which NaN or infinity is normal.")
@click.option(
    "--settings",
    type=click.Choice(["saved", "script"]),
    help='By default, edits hold. With "saved" they do not, and with "script" all that differs counts as one.',
)
@click.option("--max-replay", default="10min", show_default=True, help="How long a resume may replay simulators.")
@click.option("--dry-run", is_flag=True, help="Run up to the first loop, show what would be saved, and stop.")
@click.option("--check", "checks", is_flag=True, help="Test the resume as `savegame check` does, and stop.")
@check.options
@click.pass_context
def command(
    context: click.Context,
    /,
    directory: Path,
    script: tuple[str, ...],
    every: tuple[str, ...],
    keep_last: str | None,
    keep_every: str | None,
    loop: tuple[str, ...],
    exclude: tuple[str, ...],
    skip: tuple[str, ...],
    allow_new: tuple[str, ...],
    no_check_health: bool,
    settings: str | None,
    max_replay: str,
    dry_run: bool,
    checks: bool,
    **of_check: Any,
) -> None:
    """Run a training script, unedited, so that it saves and resumes.

    As in `savegame run runs/ant -- python train.py --seed 1`. The same command continues the run.
    """
    if dry_run and checks:
        raise click.UsageError("--dry-run and --check are separate runs. Give one of them.")
    for name in of_check:
        if not checks and context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name} is an option of --check. Add that, or leave this out.")
    triggers = [int(one) if one.isdecimal() else one for one in every or ("10min",)]
    Triggers.parse(triggers)
    quantities.seconds(max_replay, "--max-replay")
    rules = {**_rule("keep_last", keep_last, "all"), **_rule("keep_every", keep_every, "never")}
    parsed = Command.parse(script)
    options: dict[str, Any] = {"every": triggers, "skip": skip, "settings": settings, "max_replay": max_replay}
    options |= {"allow_new": allow_new, "check_health": not no_check_health, **rules}
    loops = [_place(text) for text in loop]
    orders = Orders(str(directory.absolute()), loops, parsed.is_module, list(exclude), options, dry_run)
    os.environ[VARIABLE] = json.dumps(dataclasses.asdict(orders))
    os.environ[HASH_SEED] = os.environ.get(HASH_SEED) or FIXED_SEED
    if checks:
        context.invoke(check.command, script=tuple(parsed.words), **of_check)
        return
    try:
        os.execvp(parsed.words[0], parsed.words)  # so signals and the exit code need no passing on
    except OSError as error:
        raise SavegameError(f"Cannot start {parsed.words[0]}: {error.strerror}") from error


def _rule(name: str, text: str | None, word_for_none: str) -> dict[str, int | None]:
    """A rule that is not given stays as the run has stored it."""
    if text is None:
        return {}
    if text == word_for_none:
        return {name: None}
    if not text.isdecimal() or int(text) < 1:
        raise click.UsageError(f"--{name.replace('_', '-')} takes a number from 1 or {word_for_none!r}, not {text!r}.")
    return {name: int(text)}


def _place(text: str) -> tuple[str, int]:
    file, _, line = text.rpartition(":")
    if not file or not line.isdecimal():
        raise ValueError(f"--loop takes FILE:LINE, such as train.py:120, and not {text!r}")
    return os.path.realpath(file), int(line)
