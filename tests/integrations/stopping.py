"""What the scripts of kill tests share."""

import os
import signal
import sys

import torch

from tests.support import run_code, run_python


def stop(saver, by=signal.SIGKILL):
    """Signal the whole job, once the last save is on the disk. The test server gave it a process group of its own."""
    saver.checkpointer.wait()
    os.killpg(0, by)


def train_in_a_new_interpreter(scripts, folder, setup):
    """Unlike a fork of the test server, it has other addresses and another order of sets. Returns what it printed."""
    result = run_code(f"from tests.integrations.{scripts} import train; train({str(folder)!r}, {setup!r})")
    return result.stdout + result.stderr


def assert_checks_as_exact(scripts, folder, setup, at):
    (folder / "script.py").write_text(f"from tests.integrations.{scripts} import train\ntrain('.', {setup!r})")
    result = run_python("-m", "savegame", "check", "--at", at, "--", sys.executable, "script.py", cwd=folder)
    assert "Exact" in result.stdout + result.stderr


def run_two_ranks(folder, script):
    child = os.fork()
    rank = int(child == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{folder}/meeting-{os.getpgid(0)}"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    script(rank)
    if child:
        assert os.waitpid(child, 0)[1] == 0
