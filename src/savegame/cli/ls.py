"""`savegame ls`"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

import click

from savegame.cli import common
from savegame.policy.quantities import format_duration, format_size
from savegame.run import Checkpoint, Run, open_entry, retention_of, stored
from savegame.store import keeper
from savegame.store.bucket import is_url


@click.command()
@click.argument("run")
@common.json_option
def command(run: str, as_json: bool) -> None:
    """List a run's checkpoints, and why each is kept.

    "own" is what no other checkpoint shares, and so what deleting it would free.
    """
    rows, total = describe(common.open_run(run))
    if as_json:
        return common.print_json(rows)
    if not rows:
        return common.say(f"{run} has no checkpoints.")
    common.print_table(
        ("checkpoint", ">step", ">age", ">score", ">size", ">own", "kept as"),
        (
            (
                *(row["name"], row["step"], format_duration(max(1, round(time.time() - row["time"]))), row["score"]),
                *(format_size(row["bytes"]), format_size(row["own_bytes"]), _why(row)),
            )
            for row in rows
        ),
    )
    common.say(f"{len(rows)} checkpoint{'s' * (len(rows) > 1)} in {format_size(total)}")


def _why(row: dict[str, Any]) -> str:
    notes = ["final"] * row["final"] + ["UNHEALTHY"] * (not row["healthy"])
    return ", ".join([*(row["kept"] or ["due for deletion"]), *notes])


def describe(run: Run) -> tuple[list[dict[str, Any]], int]:
    """A row for each checkpoint, and the bytes that they take together."""
    listing = stored(run).scan()
    facts, checkpoints = stored(run).facts(listing), [open_entry(run, entry) for entry in listing.entries]
    why, files = retention_of(listing).reasons(facts), [_sizes(checkpoint) for checkpoint in checkpoints]
    users = Counter(key for sizes in files for key in sizes)
    rows = [
        {
            "name": entry.path.name,
            "path": str(checkpoint.path),
            "step": checkpoint.step,
            "commit": checkpoint.commit,
            "time": checkpoint.time,
            "score": fact.score,
            "bytes": sum(sizes.values()),
            "own_bytes": sum(size for key, size in sizes.items() if users[key] == 1),
            "kept": why[fact.commit],
            "final": checkpoint.final,
            "healthy": checkpoint.healthy,
        }
        for entry, checkpoint, fact, sizes in zip(listing.entries, checkpoints, facts, files, strict=True)
    ]
    return rows, sum({key: size for sizes in files for key, size in sizes.items()}.values())


def _sizes(checkpoint: Checkpoint) -> dict[Hashable, int]:
    if is_url(checkpoint.path):
        return {file.hash: file.size for _, file in stored(checkpoint).manifest.files()}
    return keeper.sizes_under(checkpoint.path)
