"""`savegame pin` and `savegame unpin`"""

from __future__ import annotations

import click

from savegame.cli import common


@click.command()
@click.argument("path")
@click.argument("which", required=False)
@common.json_option
def pin(path: str, which: str | None, as_json: bool) -> None:
    """Keep a checkpoint until it is unpinned."""
    checkpoint = common.find(path, which)
    checkpoint.pin()
    common.report(as_json, f"Pinned {checkpoint.path}", path=checkpoint.path, pinned=True)


@click.command()
@click.argument("path")
@click.argument("which", required=False)
@common.json_option
def unpin(path: str, which: str | None, as_json: bool) -> None:
    """Take away a checkpoint's pin and hold."""
    checkpoint = common.find(path, which)
    checkpoint.unpin()
    common.report(as_json, f"Unpinned {checkpoint.path}", path=checkpoint.path, pinned=False)
