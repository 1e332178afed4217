"""Starts the scripts of `unedited`, which know nothing of savegame. They call `tick`, which may signal their job."""

import builtins
import importlib
import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

import savegame.cli
import savegame.launch.script
from savegame.loop import registry

SCRIPTS = Path(__file__).parent / "unedited"


def define_tick(last, by):
    def tick():
        if next(sys.ticks) == last:  # nothing restores a variable of `sys`
            if by == signal.SIGKILL:
                for checkpointer in registry._open.values():
                    checkpointer.wait()  # so that the next start has something to resume
            os.killpg(0, by)

    builtins.tick, sys.ticks = tick, itertools.count(1)


def start(folder, script, *arguments, options=None, stop_at=None, by=None):
    """Run a script in `folder`. With `options`, that is under `savegame run`, in this same process."""
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    define_tick(stop_at, by)
    sys.argv = [str(SCRIPTS / script), *arguments]
    if options is None:
        runpy.run_path(sys.argv[0], run_name="__main__")
        return
    words, os.execvp = [], lambda _, command: words.extend(command)
    command = ["run", "run", *options, "--", "python", *sys.argv]
    savegame.cli.main(command, standalone_mode=False)
    sys.argv = words[words.index("savegame.launch") :]
    savegame.launch.script.main()


for name in ("rl_games", "rsl_rl", "skrl", "torchrl"):
    importlib.import_module(f"tests.integrations.{name}_scripts")
for name in ("stable_baselines3", "transformers.trainer", "lightning"):
    importlib.import_module(name)
