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
    """Return the absolute run directory, or under a check what stands in for it. Adapters must not see the real one."""
    if VARIABLE not in os.environ:
        return durable.absolute(directory)
    scratch = Path(os.environ[VARIABLE])
    if not (real := durable.absolute(directory)).is_relative_to(scratch) and is_first_rank():
        add_note(scratch, "directory", path=str(real))
    return scratch / RUN


def is_first_rank() -> bool:
    return not (own_rank() and int(os.environ.get("WORLD_SIZE", 2)) > 1)


def is_power_of_two(count: int) -> bool:
    return count > 0 and count & (count - 1) == 0


@dataclass
class TrialPlan:
    """Where one start of the script is to save and to stop.

    Safe points, the calls of `step()`, are counted and not named by their steps. So a run that resumes at a wrong step
    still lines up.
    """

    counts: list[int] | None = None  # where to save, ending at the last. None leaves that to the fields below.
    resumed_at: int = 0  # the count of the checkpoint that is in the run directory
    at: int | None = None  # the step to interrupt at
    until: int | None = None  # the step to stop at
    seconds: float = 0  # how long to train, without `until`

    def write(self, directory: Path) -> None:
        (directory / _PLAN).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, directory: Path) -> TrialPlan:
        return cls(**json.loads((directory / _PLAN).read_text()))


def add_note(directory: Path, kind: str, **fields: Any) -> None:
    """Tell the parent process of an event in the script."""
    with (directory / _NOTES).open("a") as file:
        file.write(json.dumps({"kind": kind, **fields}) + "\n")


def notes(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the script's notes in order, without a last one that was cut short."""
    if (directory / _NOTES).exists():
        with (directory / _NOTES).open() as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))
