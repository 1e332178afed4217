"""What the scripts of kill tests share."""

import os
import signal

import torch


def stop(saver, by=signal.SIGKILL):
    """Signal the whole job, once the last save is on the disk. The test server gave it a process group of its own."""
    saver.checkpointer.wait()
    os.killpg(0, by)


def run_two_ranks(folder, script):
    child = os.fork()
    rank = int(child == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{folder}/meeting-{os.getpgid(0)}"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    script(rank)
    if child:
        assert os.waitpid(child, 0)[1] == 0
