"""`savegame prune`"""

from __future__ import annotations

from dataclasses import asdict

import click

from savegame.cli import common
from savegame.errors import CheckpointNotFoundError, CorruptCheckpointError
from savegame.format.names import printable
from savegame.policy.quantities import format_size
from savegame.policy.retention import Retention
from savegame.run import Run, open_entry, retention_of, stored
from savegame.store import keeper, locks, search
from savegame.store.catalog import Listing


@click.command()
@click.argument("run")
@click.option("--keep-last", type=click.IntRange(1), help="Newest checkpoints to keep. Default: as the run does.")
@click.option("--keep-best", type=click.IntRange(0), help="Best scores to keep. Default: as the run does.")
@click.option("--max-bytes", metavar="SIZE", help='A disk budget, such as "50GB". Default: the run\'s.')
@click.option("--dry-run", "-n", is_flag=True, help="Only say what would be deleted.")
@common.json_option
def command(run: str, dry_run: bool, as_json: bool, **given: int | str | None) -> None:
    """Delete checkpoints by the run's rules, or by stricter ones.

    Safe beside a live writer. Pinned, held and keep_every checkpoints stay, and so does the newest that verifies.
    """
    opened = common.open_run(run, local=True)
    listing = stored(opened).scan()
    if not listing.entries and (hint := search.runs_hint(opened.directory)):
        raise CheckpointNotFoundError(f"{run} holds no checkpoint.{hint}")
    rules = asdict(retention_of(listing)) | {name: value for name, value in given.items() if value is not None}
    pruning = keeper.Keeper(opened.directory, listing, Retention.parse(**rules))
    _note_damage(opened, listing, pruning)
    sizes = {entry.head.commit: keeper.sizes_under(entry.path) for entry in listing.entries}
    deleted = pruning.apply(dry_run=dry_run, ignore_busy=not locks.has_writer(opened.directory)).deleted
    gone = {key: size for entry in deleted for key, size in sizes.pop(entry.head.commit).items()}
    still_used = {key for files in sizes.values() for key in files}
    freed = sum(size for key, size in gone.items() if key not in still_used)
    if as_json:
        return common.print_json({"deleted": [entry.path for entry in deleted], "bytes": freed, "dry_run": dry_run})
    for entry in deleted:
        common.say(f"{'Would delete' if dry_run else 'Deleted'} {entry.path}")
    common.say(
        f"{'That would free' if dry_run else 'Freed'} {format_size(freed)}." if deleted else "Nothing to delete."
    )


def _note_damage(run: Run, listing: Listing, pruning: keeper.Keeper) -> None:
    """Verify from the newest checkpoint back to a sound one, so that none goes in favour of a damaged one."""
    for entry in reversed(listing.entries):
        try:
            open_entry(run, entry).verify()
        except CorruptCheckpointError as error:
            click.echo(f"Warning: {printable(str(error))}", err=True)
            pruning.note_damaged(entry.head.commit)
        except LookupError:  # a writer has deleted it, for a newer one
            return
        else:
            if not entry.head.unhealthy:
                return
