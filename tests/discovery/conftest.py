import builtins
import itertools
import runpy
import sys
import textwrap

import pytest

from savegame.discovery import sequence
from tests.discovery.support import CrashError

HEAD = """
import argparse, collections, dataclasses, functools, itertools, random, time
import numpy as np
import savegame
random.seed(0), np.random.seed(0)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a program as a new process would. Its `tick()` raises at call number `crash`."""
    monkeypatch.syspath_prepend(tmp_path)
    numbers = itertools.count()

    def run(source, directory="run", crash=None, **names):
        script = tmp_path / f"script{next(numbers)}.py"
        script.write_text(HEAD + textwrap.dedent(source))

        def tick():
            builtins.ticks += 1
            if builtins.ticks == crash:
                raise CrashError

        monkeypatch.setattr("builtins.ticks", 0, raising=False)  # where a resume does not restore it
        monkeypatch.setattr("builtins.tick", tick, raising=False)
        monkeypatch.setattr(sequence, "_turns", {})
        try:
            found = runpy.run_path(str(script), {"D": tmp_path / directory, **names}, "program")
        finally:
            sys.modules.pop("helpers", None)
        return {**found, "passes": builtins.ticks}

    return run
