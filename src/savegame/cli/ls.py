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
    common.print_table(("checkpoint", ">step", ">age", ">score", ">size", ">own", "kept as"), map(_line, rows))
    common.say(f"{common.counted(len(rows), 'checkpoint')} in {format_size(total)}")


def _line(row: dict[str, Any]) -> list[Any]:
    age = format_duration(max(1, round(time.time() - row["time"])))
    sizes = format_size(row["bytes"]), format_size(row["own_bytes"])
    return [row["name"], row["step"], age, row["score"], *sizes, _why_kept(row)]


def _list_runs(folder: Path, runs: list[Run], as_json: bool) -> None:
    from savegame.report import groups, sweep  # listing one run starts sooner without them

    summaries = [sweep.summarise(run, folder) for run in runs]
    for summary in summaries:
        for problem in summary.problems:
            log.warning("%s", problem)
    differing = sweep.differing(summaries) if as_json else groups.shown(summaries)
    if as_json:
        for summary in summaries:
            summary.settings = {name: summary.settings[name] for name in differing if name in summary.settings}
        return common.print_json([asdict(summary) for summary in summaries])
    rows = []
    for summary in summaries:
        settings = [sweep.text_of(summary, name) for name in differing]
        size = format_size(summary.bytes)
        rows.append([summary.name, summary.state, summary.step, summary.best_score, size, *settings])
    common.print_table(("run", "state", ">step", ">best", ">size", *(f"<{name}" for name in differing)), rows)
    total = sum(summary.bytes for summary in summaries)
    common.say(f"{common.counted(len(runs), 'run')} in {format_size(total)}")


def _why_kept(row: dict[str, Any]) -> str:
    notes = list(row["kept"]) or ["due for deletion"]
    if row["final"]:
        notes.append("final")
    if not row["healthy"]:
        notes.append("UNHEALTHY")
    return ", ".join(notes)


def describe(run: Run) -> tuple[list[dict[str, Any]], int]:
    """Return a row for each checkpoint, and the bytes that they take together."""
    listing = stored(run).scan()
    facts = stored(run).facts(listing)
    checkpoints = [open_entry(run, entry) for entry in listing.entries]
    why = retention_of(listing).reasons(facts)
    files = [_sizes(checkpoint) for checkpoint in checkpoints]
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
    """Return the size of each file, under a key that is the same in all checkpoints that share the file."""
    if is_url(checkpoint.path):
        return {file.hash: file.size for _, file in stored(checkpoint).manifest.files()}
    return keeper.sizes_under(checkpoint.path)
