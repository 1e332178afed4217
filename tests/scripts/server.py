"""Run each command in a fresh fork of a process that has imported the libraries, and has run no script.

This is a plain script, so that no fork has pytest or the tests among its modules. Each line of stdin is a job in JSON:

    folder    where to run
    command   ["python", FILE] or ["savegame", "run", ...]
    signal    its name, or null
    step      the pass at whose beginning the signal is sent
    saved     the step of the checkpoint that SIGKILL waits for
    lingers   that pass takes long enough for savegame to look for an inner loop

Each line of stdout is the answer, with the `code`, `stdout` and `stderr` of the process.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import sys
import time
import traceback
import types
from pathlib import Path

import gymnasium
import numpy as np
import torch

import savegame.cli.run
import savegame.launch.script

LIMIT_SECONDS = 60  # for one process


def warm_up():
    """Import what every run would import later."""
    torch.set_num_threads(1)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    optimizer.zero_grad()
    optimizer.step()
    for name in ("CartPole-v1", "FrozenLake-v1"):
        gymnasium.make(name).reset(seed=0)
    for name in ("Batches", "Checkpointer", "resumable"):
        getattr(savegame, name)
    for package in (savegame.state, savegame.discovery):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    gc.collect()
    gc.freeze()


def serve():
    """Answer jobs until stdin ends. Only a fork returns, with the command that it is to run."""
    for line in sys.stdin:
        job = json.loads(line)
        (child_input, to_child), (from_child, child_output) = os.pipe(), os.pipe()
        errors = Path(job["folder"], "stderr.txt")
        pid = os.fork()
        if pid == 0:
            os.setpgid(0, 0)
            os.dup2(child_input, 0)
            os.dup2(child_output, 1)
            os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), 2)
            os.close(to_child)
            os.chdir(job["folder"])
            return job["command"]
        os.close(child_output)
        code, output = supervise(pid, job, to_child, from_child)
        for descriptor in (child_input, to_child, from_child):
            os.close(descriptor)
        print(json.dumps({"code": code, "stdout": output, "stderr": errors.read_text()}), flush=True)
    os._exit(0)


def supervise(pid, job, to_child, from_child):
    """Let the script take one pass after another, and stop it as the job says. Return its exit code and output."""
    output, deadline = "", time.monotonic() + LIMIT_SECONDS
    while time.monotonic() < deadline:
        if not select.select([from_child], [], [], 0.1)[0]:
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break  # it has ended, but its workers hold the pipe open
            continue
        text = os.read(from_child, 1 << 16).decode()
        if not text:
            break
        output += text
        if job["signal"] and text.endswith(f"pass {job['step']}\n"):
            if job["signal"] == "SIGKILL":
                await_checkpoint(job, deadline)
            os.kill(pid, signal.Signals[job["signal"]])
            time.sleep(0.15 * job["lingers"])
        os.write(to_child, b"." * text.count("pass "))
    else:
        output += "timed out\n"
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)  # the fork's own group, which has its workers
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), output


def await_checkpoint(job, deadline):
    while not any(Path(job["folder"], "run").glob(f"step-{job['saved']:09d}*")) and time.monotonic() < deadline:
        time.sleep(0.002)


def run_python(file):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(file)
    sys.argv = [file]
    exec(compile(Path(file).read_text(), main.__file__, "exec"), vars(main))


def run_savegame(arguments):
    """Run the command up to where it would start a new Python, and then run its launcher here."""
    words, execvp = [], os.execvp
    os.execvp = lambda _, command: words.extend(command)
    savegame.cli.main(arguments, standalone_mode=False)
    os.execvp = execvp
    sys.argv = words[words.index("savegame.launch") :]
    savegame.launch.script.main()


def run(command):
    """Run a command as a new interpreter would, and return its exit code."""
    sys.path[0] = os.getcwd()
    sys.dont_write_bytecode = True
    np.random.seed()
    torch.default_generator.seed()
    try:
        if command[0] == "python":
            run_python(command[1])
        else:
            run_savegame(command[1:])
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


if __name__ == "__main__":
    warm_up()
    savegame.discovery.waking.PATIENCE = 0.001
    os._exit(run(serve()))
