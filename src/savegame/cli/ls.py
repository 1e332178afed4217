"""`savegame ls`"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from savegame.cli import common
from savegame.policy.quantities import format_duration, format_size
from savegame.run import Checkpoint, Run, open_entry, retention_of, stored
from savegame.store import keeper
from savegame.store.bucket import is_url

log = logging.getLogger("savegame")


@click.command()
@click.argument("run")
@common.json_option
def command(run: str, as_json: bool) -> None:
    """List a run's checkpoints, or the runs in a folder.

    For a run: why each checkpoint is kept. "own" is what no other shares, and so what deleting it would free.
    For a folder: each run's state, step, best score and size, and the settings in which the runs differ.
    """
    opened = common.open_run(run)
    if runs := common.runs_below(opened):
        return _list_runs(opened.directory, runs, as_json)
    rows, total = describe(opened)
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


def _list_runs(folder: Path, runs: list[Run], as_json: bool) -> None:
    from savegame.report import groups, sweep  # listing one run starts sooner without them

    summaries = [sweep.summarise(run, folder) for run in runs]
    for problem in (problem for one in summaries for problem in one.problems):
        log.warning("%s", problem)
    differing = sweep.differing(summaries) if as_json else groups.shown(summaries)
    if as_json:
        for one in summaries:
            one.settings = {name: one.settings[name] for name in differing if name in one.settings}
        return common.print_json([asdict(one) for one in summaries])
    common.print_table(
        ("run", "state", ">step", ">best", ">size", *(f"<{name}" for name in differing)),
        (
            [one.name, one.state, one.step, one.best_score, format_size(one.bytes)]
            + [sweep.text_of(one, name) for name in differing]
            for one in summaries
        ),
    )
    common.say(f"{len(runs)} run{'s' * (len(runs) > 1)} in {format_size(sum(one.bytes for one in summaries))}")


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
