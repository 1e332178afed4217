"""What `savegame run` tells the script's process, and how it gets itself into the command."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from savegame.errors import SavegameError

VARIABLE = "SAVEGAME_RUN"  # holds the Orders as JSON
HOOK = "__savegame_loop__"  # the builtin that a hooked loop calls
HASH_SEED, FIXED_SEED = "PYTHONHASHSEED", "0"  # with it, sets of strings have one order at every start
_LAUNCHER = ("-m", "savegame.launch")
_STARTS_RANKS = ("torch.distributed.run", "torch.distributed.launch")


@dataclass
class Orders:
    directory: str
    loops: list[tuple[str, int]]  # files and lines. With none, the script's process searches for them.
    is_module: bool  # the script is named as a module
    exclude: list[str]
    options: dict[str, Any]
    dry_run: bool


@dataclass(frozen=True)
class Command:
    words: list[str]  # with the launcher in front of the script
    is_module: bool

    @classmethod
    def parse(cls, words: Sequence[str]) -> Command:
        for index, word in enumerate(words[1:], 1):
            if words[index - 1] == "-m" and word not in _STARTS_RANKS:
                return cls([*words[: index - 1], *_LAUNCHER, *words[index:]], True)
            if word.endswith(".py") and not word.startswith("-"):
                return cls([*words[:index], *_LAUNCHER, *words[index:]], False)
        raise SavegameError(
            f"`{shlex.join(words)}` names no Python script. Write it as `python train.py ...`, "
            "`python -m package.train ...` or `torchrun ... train.py ...`."
        )
