"""`savegame report`"""

from __future__ import annotations

import logging
from pathlib import Path

import click

from savegame.cli import common
from savegame.policy.quantities import format_size
from savegame.report.page import render
from savegame.store import durable
from savegame.store.bucket import is_url

log = logging.getLogger("savegame")

_NAME = "report.html"


@click.command()
@click.argument("run")
@click.option("-o", "--output", type=click.Path(path_type=Path), help=f"Where to write it.  [default: RUN/{_NAME}]")
@common.json_option
def command(run: str, output: Path | None, as_json: bool) -> None:
    """Write a run's curves, drift, costs and videos as one HTML file that works offline."""
    if is_url(run):
        raise click.UsageError("A report needs the run's own directory, with its logs, and not a mirror.")
    source = common.open_run(run)
    target = output or Path(run).expanduser()
    if target.is_dir():
        target /= _NAME
    elif target.exists() and target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{target} exists and is not an HTML file, so it is left as it is. Choose another -o.")
    with common.progress("Comparing weights", 1) as advance:
        document, facts = render(source.directory, advance)
    for problem in facts.problems:
        log.warning("%s", problem)
    try:
        durable.make_directory(durable.absolute(target).parent)
        durable.replace_file(durable.absolute(target), document)
    except OSError as error:
        raise OSError(f"{target} cannot be written: {error.strerror or error}. Choose another place with -o.") from None
    told = {"path": durable.absolute(target), "bytes": len(document), "checkpoints": len(facts.kept)}
    text = f"Wrote {target} ({format_size(len(document))})"
    common.report(as_json, text, **told, metrics=list(facts.metrics), problems=facts.problems)
