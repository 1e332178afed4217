"""New processes for kill tests, without importing the framework in each.

A server imports one module of training scripts and builds nothing. Each run is a fork of that server.
"""

import atexit
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

from tests.support import assert_same, script_environment

KILLED = -signal.SIGKILL


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


class Server:
    def __init__(self, module):
        command = [sys.executable, "-m", "tests.integrations.forking", module]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, env=script_environment(), **pipes)

    def run(self, function, *arguments, returncode=0, **options):
        """Call a function of the module in a new process, and return what that printed."""
        with tempfile.NamedTemporaryFile("r") as output:
            print(json.dumps([function, arguments, options, output.name], default=str), file=self._process.stdin)
            self._process.stdin.flush()
            status = int(self._process.stdout.readline())
            text = Path(output.name).read_text()
        assert status == returncode, f"exit {status}\n{text}"
        return text

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=300)


def server_of(module):
    """A fixture."""

    @pytest.fixture(scope="module")
    def server():
        with Server(module) as started:
            yield started

    return server


def assert_same_result(folder):
    torch = importlib.import_module("torch")
    assert_same(*(torch.load(folder / name, weights_only=False) for name in ("resumed.pt", "straight.pt")))


def _child(module, function, arguments, options, output):
    os.setsid()  # so that a script can signal its whole job
    signal.alarm(240)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for fd, path, mode in ((0, os.devnull, os.O_RDONLY), (1, output, os.O_WRONLY), (2, output, os.O_WRONLY)):
        os.dup2(os.open(path, mode | os.O_APPEND), fd)
    sys.stdout.reconfigure(line_buffering=True)
    atexit._clear()  # those of the server
    status = 0
    try:
        getattr(module, function)(*arguments, **options)
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    os._exit(status)


def _serve(name):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module = importlib.import_module(name)
    importlib.import_module("torch._dynamo")  # or the first optimizer of each run takes seconds
    for line in sys.stdin:
        if not (pid := os.fork()):
            answers.close()
            _child(module, *json.loads(line))
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.killpg(pid, signal.SIGKILL)  # env workers that it left behind
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
