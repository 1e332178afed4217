"""`savegame rollback`"""

from __future__ import annotations

import click

from savegame.cli import common
from savegame.run import Run, open_source, stored
from savegame.store import copying
from savegame.store.bucket import is_url
from savegame.store.catalog import Entry


@click.command()
@click.argument("path")
@click.argument("which", required=False)
@common.json_option
def command(path: str, which: str | None, as_json: bool) -> None:
    """Make an earlier checkpoint the one that the next start resumes.

    It is verified and committed again as the newest. Nothing is deleted. The run must be stopped.
    """
    if is_url(path):
        raise click.UsageError(common.ONLY_READ)
    if which is None and isinstance(open_source(path), Run):
        raise click.UsageError('Say where to: a step or "best".')
    checkpoint = common.find(path, which)
    if checkpoint not in Run(checkpoint.path.parent).checkpoints:
        raise click.UsageError("That checkpoint is not one of a run. resume(start_from=...) starts a run from it.")
    if not checkpoint.healthy:
        raise click.ClickException("That checkpoint has NaN or infinite weights, so a resume would pass over it.")
    target = copying.commit_again(Entry(checkpoint.path, stored(checkpoint).head))
    common.report(
        as_json, f"The run now resumes from step {checkpoint.step}: {target}", path=target, step=checkpoint.step
    )
