"""Runs a script straight, and with kills, each start in a process of its own."""

import textwrap

from tests.support import run_python

# `stop(step)` kills the process in the pass that STOP names, once the last save is durable.
PRELUDE = """\
import os, signal, sys, time
import numpy as np
import savegame

def stop(step):
    if os.environ.get("STOP") == str(step):
        from savegame.loop import registry
        registry.holder_of(savegame.Run(os.environ.get("RUN", "run")).directory).wait()
        os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))
"""


class Script:
    def __init__(self, folder, code, command=()):
        self.folder, self._command = folder, command
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(PRELUDE + textwrap.dedent(code))

    def finish(self, *arguments, **environment):
        return run_python(*self._command, "train.py", *arguments, cwd=self.folder, **environment)

    def kill(self, step, *arguments, signal="SIGKILL", **environment):
        options = {"cwd": self.folder, "returncode": None, "STOP": str(step), "SIGNAL": signal, **environment}
        result = run_python(*self._command, "train.py", *arguments, **options)
        assert result.returncode not in (0, 1), result.stderr
        return result

    def read(self, name):
        return (self.folder / name).read_bytes()

    def cut(self):
        return b"".join(path.read_bytes() for path in sorted(self.folder.glob("run/cut/*")))

    def in_checkpoints(self):
        """The bytes of all files of all checkpoints. Small logs are not compressed."""
        return b"".join(path.read_bytes() for path in self.folder.glob("run/step-*/**/*") if path.is_file())
