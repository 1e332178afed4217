"""Scripts in process groups of their own, which stop at named places so that a test can signal them there."""

import os
import select
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

from tests.support import script_environment

PRELUDE = """
import os, signal, sys
import numpy as np
import savegame

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have started the tests with it ignored

def pause(name):
    os.write(1, f"at {name}\\n".encode())
    os.read(0, 1)
"""


class Job:
    def __init__(self, directory, code, *arguments):
        script = directory / "job.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        self._errors = directory / "errors.txt"
        self._output = []
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-u", script, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                cwd=directory,
                env=script_environment(),
                start_new_session=True,
            )

    @property
    def errors(self):
        return self._errors.read_text()

    def _line(self):
        assert select.select([self.process.stdout], [], [], 240)[0], f"the job hangs\n{self._output}\n{self.errors}"
        return self.process.stdout.readline().decode()

    def reach(self, name):
        while (line := self._line()) != f"at {name}\n":
            assert line, f"the job ended before {name!r}\n{self._output}\n{self.errors}"
            self._output.append(line.strip())

    def go_on(self):
        self.process.stdin.write(b".")

    def signal_at(self, name, *numbers, group=False):
        self.reach(name)
        for number in numbers:
            (os.killpg if group else os.kill)(self.process.pid, number)
        with suppress(BrokenPipeError):  # the signal may have been fatal
            self.go_on()

    def finish(self, code):
        """The lines that it printed. The pipe ends only once every process of the job has."""
        while line := self._line():
            assert not line.startswith("at "), f"the job went on to {line}"
            self._output.append(line.strip())
        assert self.process.wait(240) == code, f"exit {self.process.returncode}\n{self._output}\n{self.errors}"
        return self._output

    def kill(self):
        if self.process.returncode is None:  # not reaped yet, so the group's number is still ours
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()
