"""What `savegame check` and the script that it runs tell each other, through files in a scratch directory."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from savegame.loop.peers import own_rank
from savegame.store import durable

VARIABLE = "SAVEGAME_CHECK"  # holds the directory
RUN = "run"  # in it: what stands in for the script's run directory
STOPPED = 75  # the script's exit code when the check has seen enough
_PLAN, _NOTES = "plan.json", "notes.jsonl"


def redirected(directory: str | os.PathLike[str]) -> Path:
    """The absolute run directory, or under a check what stands in for it. Adapters must not see the real one."""
    if VARIABLE not in os.environ:
        return durable.absolute(directory)
    scratch = Path(os.environ[VARIABLE])
    if not (real := durable.absolute(directory)).is_relative_to(scratch) and is_first_rank():
        add_note(scratch, "directory", path=str(real))
    return scratch / RUN


def is_first_rank() -> bool:
    return not (own_rank() and int(os.environ.get("WORLD_SIZE", 2)) > 1)


@dataclass
class Plan:
    """Safe points are counted and not named by their steps, so a run that resumes at a wrong step still lines up."""

    counts: list[int] | None = None  # where to save, ending at the last. None leaves that to the fields below.
    resumed_at: int = 0  # the count of the checkpoint that is in the run directory
    at: int | None = None
    until: int | None = None
    seconds: float = 0

    def write(self, directory: Path) -> None:
        (directory / _PLAN).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, directory: Path) -> Plan:
        return cls(**json.loads((directory / _PLAN).read_text()))


def add_note(directory: Path, kind: str, **fields: Any) -> None:
    with (directory / _NOTES).open("a") as file:
        file.write(json.dumps({"kind": kind, **fields}) + "\n")


def notes(directory: Path) -> Iterator[dict[str, Any]]:
    if (directory / _NOTES).exists():
        with (directory / _NOTES).open() as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))
