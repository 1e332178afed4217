"""A *stage* is a part of a script that has a run of its own: a framework's trainer, or all of the script's own loops.

Most scripts have one, which saves into the directory that `savegame run` was given. A restart meets the stages in the
same order, and so finds the run of each.
"""

from __future__ import annotations

import collections
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from savegame.discovery import jobs
from savegame.format.names import printable


class Stages:
    def __init__(self, directory: str) -> None:
        self.is_training = False  # a loop or a trainer is being saved, so whatever runs inside it is a part of that
        self._directory = directory
        self._counts = collections.Counter[str]()  # by job
        self._pid = os.getpid()

    @property
    def have_begun(self) -> bool:
        return bool(self._counts)

    def can_begin(self) -> bool:
        is_main = os.getpid() == self._pid and threading.current_thread() is threading.main_thread()
        return is_main and not self.is_training

    def job(self) -> str:
        """Return the directory of the script's first stage. Each job of a sweep has its own."""
        return jobs.directory_for(self._directory)

    def begin(self) -> str:
        """Return the directory for a further stage. Deleting the first stage's deletes them all."""
        job = self.job()
        self._counts[job] += 1
        return job if self._counts[job] == 1 else os.path.join(job, f"stage-{self._counts[job]}")

    @contextmanager
    def training(self) -> Iterator[None]:
        self.is_training = True
        try:
            yield
        finally:
            self.is_training = False


def say(text: str) -> None:
    """Tell the user, from the first rank only."""
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        print(printable(f"savegame: {text}"), file=sys.stderr, flush=True)
