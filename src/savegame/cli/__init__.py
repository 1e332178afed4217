"""The `savegame` command. Each subcommand is a module with a `command`, imported only when it is used.

`show` and `diff` list a container of more than 255 entries as `PATH.length` and `PATH.digest`, unless it is a dict with
text keys. Its stacked arrays have names such as `replay.*.obs`, and long columns of plain values such as
`replay.graph.float`.

With `--json`, NaN and infinity are strings. Progress bars and warnings go to standard error. The command needs torch
only for torch's own files, and JAX only to import Orbax's folders. In `.npz`, bfloat16 and float8 become float32, and
int4 becomes int8. An imported checkpoint belongs to no run, and its step is 0.

In `ls` of a folder, a run's state is the first of these that applies:

- `unreadable`: the run cannot be opened. A warning says why.
- `running`: a process holds the run's lock. This needs a filesystem with locks.
- `damaged`: a checkpoint's manifest cannot be read. Only `verify` reads the other files.
- `diverged`: the newest checkpoint is unhealthy: its weights have NaN or infinity.
- `finished`: the newest checkpoint is the final one, or the Logger saw the run end with no error.
- `interrupted`: the Logger saw a signal end the run.
- `failed`: the Logger saw an exception end the run.
- `killed`: the Logger saw the run start, and never saw it end.
- `stopped`: there is no Logger to tell how it ended.
"""

from __future__ import annotations

import importlib
import logging
from typing import Any

import click

from savegame._version import __version__
from savegame.errors import SavegameError
from savegame.format.names import printable

_MODULES = {
    "ls": "ls",
    "show": "show",
    "verify": "verify",
    "diff": "diff",
    "pin": "marking:pin",
    "unpin": "marking:unpin",
    "rollback": "rollback",
    "prune": "prune",
    "import": "import_",
    "export": "export",
    "report": "report",
    "check": "check",
    "run": "run",
}


class _Commands(click.Group):
    """A group that imports a subcommand when it is used, and shows expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module, _, name = _MODULES[cmd_name].partition(":")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), name or "command")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (SavegameError, OSError, ValueError, ImportError) as error:
            raise click.ClickException(printable(str(error), keep="\n")) from error


class _WarningFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "Warning: " + printable(record.getMessage(), keep="\n")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="savegame")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Look into, check and manage checkpoints.

    A checkpoint is named by its path, or by its run followed by "latest", "best" or a step.
    """
    handler, log = logging.StreamHandler(), logging.getLogger("savegame")
    handler.setLevel(logging.WARNING)
    handler.setFormatter(_WarningFormatter())
    log.addHandler(handler)
    ctx.call_on_close(lambda: log.removeHandler(handler))
