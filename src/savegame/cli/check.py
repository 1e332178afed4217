"""`savegame check`"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import click

from savegame.format.names import printable

_STEP = click.IntRange(min=1)
Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = (
    click.option("--at", type=_STEP, metavar="STEP", help="Interrupt the check here. By default near the middle."),
    click.option("--until", type=_STEP, metavar="STEP", help="Check up to here. By default as far as --seconds goes."),
    click.option("--seconds", type=click.FloatRange(min=0), default=10, show_default=True, help="How long to check."),
    click.option("--ignore", multiple=True, metavar="PATH", help="A value that may differ; * matches all. Repeatable."),
    click.option("--strict", is_flag=True, help="Also fail the check for unsaved values that made no difference."),
    click.option(
        "--scratch",
        type=click.Path(file_okay=False, path_type=Path),
        help="Keep the check's runs and their output in a new folder in this directory.",
    ),
)


def options(function: Function) -> Function:
    """Add the check's options to a command. `savegame run --check` has them too."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


@click.command("check", context_settings={"allow_interspersed_args": False})
@click.argument("script", nargs=-1, required=True, metavar="-- COMMAND...")
@options
def command(
    script: tuple[str, ...],
    at: int | None,
    until: int | None,
    seconds: float,
    ignore: tuple[str, ...],
    strict: bool,
    scratch: Path | None,
) -> None:
    """Test that a training script resumes exactly.

    Runs it straight through and again from a checkpoint, as in `savegame check -- python train.py`, and compares.
    Its Checkpointer writes to a scratch directory and has no listeners. Exits with 1 unless the runs match
    while the weights change.
    """
    import tempfile  # `savegame run` shares the options, and starts faster without these imports

    from savegame.check.plan import TrialPlan
    from savegame.check.script import check_script

    if at is not None and until is not None and until <= at:
        raise click.UsageError("--until must be later than --at.")
    with ExitStack() as stack:
        if scratch is None:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="savegame-check-"))
        else:
            scratch.mkdir(parents=True, exist_ok=True)
            directory = tempfile.mkdtemp(prefix="savegame-check-", dir=scratch)
            _say(f"Keeping the runs in {directory}")
        wanted = TrialPlan(at=at, until=until, seconds=seconds)
        result = check_script(script, Path(directory).resolve(), wanted, ignore, _say)
    click.echo(printable(str(result), keep="\n"))
    has_passed = bool(result) if strict else result.verdict == "exact"
    if not has_passed:
        raise SystemExit(1)


def _say(text: str) -> None:
    click.echo(text, err=True)
