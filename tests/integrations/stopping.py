"""What the scripts of kill tests share."""

import os
import signal

import torch

from tests.support import run_code


def stop(saver, by=signal.SIGKILL):
    """Signal the whole job, once the last save is on the disk. The test server gave it a process group of its own."""
    saver.checkpointer.wait()
    os.killpg(0, by)


def train_in_a_new_interpreter(scripts, folder, setup):
    """Unlike a fork of the test server, it has other addresses and another order of sets. Returns what it printed."""
    result = run_code(f"from tests.integrations.{scripts} import train; train({str(folder)!r}, {setup!r})")
    return result.stdout + result.stderr


def run_two_ranks(folder, script):
    child = os.fork()
    rank = int(child == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{folder}/meeting-{os.getpgid(0)}"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    script(rank)
    if child:
        assert os.waitpid(child, 0)[1] == 0
