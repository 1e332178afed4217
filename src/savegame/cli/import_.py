"""`savegame import`"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from savegame.cli import common
from savegame.errors import SavegameError
from savegame.format.names import printable
from savegame.single import save
from savegame.store import durable
from savegame.transfer.foreign import containers, orbax_folders, read_path, sniff
from savegame.transfer.foreign.reading import LeftOut

log = logging.getLogger("savegame")

# A folder with one of these in it is one checkpoint: of transformers, or of LeRobot.
_ONE_CHECKPOINT = ("trainer_state.json", "model.safetensors*", "pytorch_model.bin*", "pretrained_model")
_SUFFIXES = (
    ".pt",
    ".pth",
    ".pth.tar",
    ".ckpt",
    ".safetensors",
    ".npz",
    ".npy",
    ".pkl",
    ".zip",
    ".index.json",
    ".msgpack",
)


@click.command()
@click.argument("source")
@click.argument("dest")
@click.option("--overwrite", is_flag=True, help="Replace what an earlier import wrote.")
@common.json_option
def command(source: str, dest: str, overwrite: bool, as_json: bool) -> None:
    """Convert other tools' checkpoints. No code from them runs.

    A file, or a folder that is one checkpoint, becomes the checkpoint DEST. Of any other folder, each checkpoint
    in it becomes one under DEST. Exits with 1 if any could not be converted.
    """
    origin, target = durable.absolute(source), durable.absolute(dest)
    passed_over = LeftOut()
    jobs = list(_jobs(origin, target, passed_over))
    if not jobs:
        raise containers.nothing_found(origin, passed_over, "checkpoint of another tool")
    rows = []
    with common.progress("Importing", len(jobs)) as advance:
        for job_source, job_target in jobs:
            rows.append(_convert(job_source, job_target, overwrite))
            advance(1)
    for sentence in [*(sentence for row in rows for sentence in row.get("left_out", ())), *passed_over.sentences()]:
        log.warning("%s", sentence)
    if as_json:
        common.print_json(rows)
    else:
        for row in rows:
            if "error" in row:
                click.echo(printable(f"FAILED    {row['error']}", keep="\n"))  # a command may be on a line of its own
            else:
                common.say(f"imported  {row['source']} -> {row['path']}")
    if any("error" in row for row in rows):
        raise SystemExit(1)


def _convert(source: Path, target: Path, overwrite: bool) -> dict[str, Any]:
    """Import one checkpoint, and return its row of the output."""
    left_out = LeftOut()
    try:
        items = save(target, read_path(source, left_out), overwrite=overwrite).items
    except (SavegameError, OSError) as error:
        return {"source": source, "error": str(error).replace("overwrite=True", "--overwrite")}
    except MemoryError:
        return {"source": source, "error": f"{source} is too large to convert in the memory that this process can use."}
    return {"source": source, "path": target, "items": items, "left_out": left_out.sentences()}


def _jobs(source: Path, target: Path, passed_over: LeftOut) -> Iterator[tuple[Path, Path]]:
    """Yield each checkpoint at or below `source`, with the path that it is to be imported to."""
    if not source.is_dir() or _is_checkpoint_folder(source):
        yield source, target
        return
    for key, path in containers.listing(source, passed_over).items():
        if containers.is_savegame(path):
            passed_over.add(str(source), path.name)
        elif path.is_dir() or _is_checkpoint_file(path):
            yield from _jobs(path, target / key, passed_over)
        else:
            containers.pass_over(path, passed_over)


def _is_checkpoint_folder(folder: Path) -> bool:
    return orbax_folders.is_step(folder) or any(any(folder.glob(name)) for name in _ONE_CHECKPOINT)


def _is_checkpoint_file(path: Path) -> bool:
    """Tell a checkpoint by its content, or by its name, since a damaged one must be reported."""
    if path.name.endswith(_SUFFIXES):
        return True
    with path.open("rb") as file:
        return sniff.format_of(file, path.stat().st_size) not in (None, "json")
