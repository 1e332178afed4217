"""`savegame report`"""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import click

from savegame.cli import common
from savegame.policy.quantities import format_size
from savegame.report import page, sweep_page
from savegame.store import durable
from savegame.store.bucket import is_url

log = logging.getLogger("savegame")

_NAME = "report.html"


@click.command()
@click.argument("run")
@click.option("-o", "--output", type=click.Path(path_type=Path), help=f"Where to write it.  [default: RUN/{_NAME}]")
@click.option(
    "--group-by",
    metavar="SETTING",
    multiple=True,
    help="For a folder of runs: a setting to group them by. Repeat it for several.",
)
@common.json_option
def command(run: str, output: Path | None, group_by: tuple[str, ...], as_json: bool) -> None:
    """Write a run's curves, drift, costs and videos as one HTML file that works offline.

    For a folder of runs, the page has their curves grouped by settings, with the spread over seeds, and a table.
    """
    if is_url(run):
        raise click.UsageError("A report needs the run's own directory, with its logs, and not a mirror.")
    source = common.open_run(run)
    target = output or Path(run).expanduser()
    if target.is_dir():
        target /= _NAME
    elif target.exists() and target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{target} exists and is not an HTML file, so it is left as it is. Choose another -o.")
    summary: dict[str, Any]
    if runs := common.runs_below(source):
        with common.progress("Reading the runs", 1) as advance:
            document, sweep = sweep_page.render(source.directory, runs, group_by, advance)
        groups = [{"label": group.label, "runs": [member.name for member in group.runs]} for group in sweep.groups]
        summary = {"runs": len(runs), "groups": groups, "metrics": list(sweep.metrics), "problems": sweep.problems}
    elif group_by:
        raise click.UsageError("--group-by needs a folder of runs.")
    else:
        with common.progress("Comparing weights", 1) as advance:
            document, facts = page.render(source.directory, advance)
        summary = {"checkpoints": len(facts.kept), "metrics": list(facts.metrics), "problems": facts.problems}
    for problem in summary["problems"]:
        log.warning("%s", problem)
    try:
        durable.make_directory(durable.absolute(target).parent)
        durable.replace_file(durable.absolute(target), document)
    except OSError as error:
        raise OSError(f"{target} cannot be written: {error.strerror or error}. Choose another place with -o.") from None
    text = f"Wrote {target} ({format_size(len(document))})"
    common.report(as_json, text, path=durable.absolute(target), bytes=len(document), **summary)
