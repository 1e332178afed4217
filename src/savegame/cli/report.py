"""`savegame report`"""

from __future__ import annotations

import json
import logging
import sys
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from savegame.cli import printable
from savegame.policy.quantities import format_size
from savegame.report.page import render
from savegame.run import Run, open_source
from savegame.store import durable

log = logging.getLogger("savegame")

_NAME = "report.html"


@click.command()
@click.argument("run")
@click.option("-o", "--output", type=click.Path(path_type=Path), help=f"Where to write it.  [default: RUN/{_NAME}]")
@click.option("--json", "as_json", is_flag=True, help="Describe the file as JSON.")
def command(run: str, output: Path | None, as_json: bool) -> None:
    """Write a run's curves, drift, costs and videos as one HTML file that works offline."""
    if "://" in run:
        raise ValueError(f"A report is made from a run's folder, with its logs, and {run} is a URL.")
    source = open_source(run)
    if not isinstance(source, Run):
        raise ValueError(f"{run} is one checkpoint, and a report covers a run. Name the run's folder.")
    target = output or Path(run).expanduser()
    if target.is_dir():
        target /= _NAME
    elif target.exists() and target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{target} exists and is not an HTML file, so it is left as it is. Choose another -o.")
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Comparing weights", total=1)
        document, facts = render(source.directory, lambda share: bar.update(task, completed=share))
    for problem in facts.problems:
        log.warning("%s", problem)
    try:
        durable.make_directory(durable.absolute(target).parent)
        durable.replace_file(durable.absolute(target), document)
    except OSError as error:
        raise OSError(f"{target} cannot be written: {error.strerror or error}. Choose another place with -o.") from None
    if as_json:
        counts = {"checkpoints": len(facts.kept), "metrics": list(facts.metrics), "problems": facts.problems}
        click.echo(json.dumps({"path": str(durable.absolute(target)), "bytes": len(document), **counts}, indent=2))
    else:
        click.echo(printable(f"Wrote {target} ({format_size(len(document))})"))
