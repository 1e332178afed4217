"""`savegame verify`"""

from __future__ import annotations

from typing import Any

import click

from savegame.cli import common
from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError
from savegame.run import Checkpoint, Run, open_entry, open_source, stored
from savegame.store import reader, search


@click.command()
@click.argument("path")
@click.argument("which", required=False)
@common.json_option
def command(path: str, which: str | None, as_json: bool) -> None:
    """Check every file of a checkpoint or run. Exits with 1 on damage."""
    results: dict[str, list[CorruptCheckpointError]] = {}
    checkpoints: list[Checkpoint] = []
    try:
        source = open_source(path) if which is None else common.find(path, which)
    except CorruptCheckpointError as error:
        results[path] = [error]
    else:
        if isinstance(source, Run):
            listing = stored(source).scan_quietly()
            results = {f"{source.directory}/{found.name}": [error] for found, error in listing.unreadable.items()}
            checkpoints = [open_entry(source, entry) for entry in listing.entries]
        else:
            checkpoints = [source]
    total_bytes = sum(checkpoint.stats.get("bytes_total", 0) for checkpoint in checkpoints)
    with common.progress("Verifying", total_bytes) as advance:
        for checkpoint in checkpoints:
            try:
                results[str(checkpoint.path)] = reader.damage(
                    stored(checkpoint).folder, stored(checkpoint).manifest, advance
                )
            except CorruptCheckpointError as error:
                results[str(checkpoint.path)] = [error]
            except CheckpointNotFoundError:  # a writer's retention came first
                continue
    if not results:
        hint = search.runs_hint(source.directory) if isinstance(source, Run) else ""
        raise CheckpointNotFoundError(f"{path} holds no checkpoint.{hint}")
    if as_json:
        common.print_json([_row(where, errors) for where, errors in sorted(results.items())])
    else:
        for where, errors in sorted(results.items()):
            for damage in errors:
                common.say(f"DAMAGED  {damage}")
            if not errors:
                common.say(f"ok       {where}")
    if any(results.values()):
        raise SystemExit(1)


def _row(where: str, errors: list[CorruptCheckpointError]) -> dict[str, Any]:
    damage = [{"file": error.file, "item": error.item, "message": str(error)} for error in errors]
    return {"path": where, "damage": damage}
