"""Run a program straight, and then stopped by SIGTERM over and over, each start in a fresh fork.

This is a plain script. Its arguments are the program's file, the interface, and the ticks after which each start
gets its signal. It prints the exit code, the output and the errors of each run as JSON.
"""

import builtins
import faulthandler
import importlib
import itertools
import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import traceback
import types
from pathlib import Path

import savegame.cli.run
import savegame.launch.script
import savegame.state
from savegame.discovery import waking

MOST_STARTS = 200


def tick(*values):
    """Print a line that must appear once, however often the program is stopped."""
    print(*values, flush=True)
    count = next(sys.ticks)
    if count == sys.last_tick:
        os.kill(os.getpid(), signal.SIGTERM)
    if 0 < sys.last_tick <= count:  # let the waker look at this place, as it would if the pass took long
        for waker in waking._running:
            waker._retries.clear()
            waker._is_posted, waker._waited = True, lambda: 100.0
            waker._update(sys._getframe())


def run_program(file, interface):
    sys.argv, sys.path[0] = [file], os.getcwd()
    if interface == "run":
        words, os.execvp = [], lambda _, command: words.extend(command)
        savegame.cli.main(["run", "run", "--keep-last", "2", "--", "python", file], standalone_mode=False)
        sys.argv = words[words.index("savegame.launch") :]
        return savegame.launch.script.main()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(file)
    return exec(compile(Path(file).read_text(), main.__file__, "exec"), vars(main))


def start(file, interface, last_tick):
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return {"code": code, "stdout": Path("stdout").read_text(), "stderr": Path("stderr").read_text()}
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    builtins.tick, sys.ticks, sys.last_tick, code = tick, itertools.count(1), last_tick, 0
    sys.dont_write_bytecode = True
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        run_program(file, interface)
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    return os._exit(code)


def warm_up(source):
    for package in (savegame.state, savegame.discovery):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    if "import torch" in source:
        torch = importlib.import_module("torch")
        torch.set_num_threads(1)
        torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()


def main(file, interface, *strides):
    warm_up(Path(file).read_text())
    straight, starts = start("straight.py", "python", 0), []
    for stride in itertools.islice(itertools.cycle(map(int, strides)), MOST_STARTS):
        starts.append(start(file, interface, abs(stride)))
        if starts[-1]["code"] != 128 + signal.SIGTERM or stride < 0:
            break
    print(json.dumps({"straight": straight, "starts": starts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
