"""What `savegame run` tells the script's process, and how it gets itself into the command."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from savegame.discovery import candidates
from savegame.errors import SavegameError

VARIABLE = "SAVEGAME_RUN"  # holds the Orders as JSON
HOOK = "__savegame_loop__"  # the builtin that the loop calls
HASH_SEED, FIXED_SEED = "PYTHONHASHSEED", "0"  # with it, sets of strings have one order at every start
_LAUNCHER = ("-m", "savegame.discovery.launch")
_STARTS_RANKS = ("torch.distributed.run", "torch.distributed.launch")


@dataclass
class Orders:
    directory: str
    file: str  # of the loop, as is `line`
    line: int
    is_module: bool  # the script is named as a module
    exclude: list[str]
    options: dict[str, Any]
    dry_run: bool


@dataclass(frozen=True)
class Command:
    words: list[str]  # with the launcher in front of the script
    script: Path | None  # None for a module that is not below the working directory
    is_module: bool

    @classmethod
    def parse(cls, words: Sequence[str]) -> Command:
        for index, word in enumerate(words[1:], 1):
            if words[index - 1] == "-m" and word not in _STARTS_RANKS:
                return cls([*words[: index - 1], *_LAUNCHER, *words[index:]], _file_of(word), True)
            if word.endswith(".py") and not word.startswith("-"):
                return cls([*words[:index], *_LAUNCHER, *words[index:]], Path(word), False)
        raise SavegameError(
            f"`{shlex.join(words)}` names no Python script. Write it as `python train.py ...`, "
            "`python -m package.train ...` or `torchrun ... train.py ...`."
        )


def _file_of(module: str) -> Path | None:
    found = list(candidates.files_of(f"{module}.__main__", [Path.cwd()]))
    return found[-1] if found else None
