"""Scenarios for two ranks that start their own process groups, as under srun or mp.spawn. They come last."""

import os
from datetime import timedelta

import torch.distributed as dist

from savegame import Checkpointer, Run, per_rank
from tests.ranks.launch import free_port
from tests.ranks.rigs import gather


def the_group_may_be_destroyed_before_the_last_save_is_written(directory, rank):
    """With tcp://, the store lives in rank 0's process, and would end with its group."""
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    directory.mkdir(exist_ok=True)
    methods = {"tcp": f"tcp://127.0.0.1:{gather(free_port())[0]}", "file": f"file://{directory}/store"}
    dist.destroy_process_group()
    for name, method in methods.items():
        dist.init_process_group("gloo", init_method=method, rank=rank, world_size=2, timeout=timedelta(seconds=120))
        with Checkpointer(directory / name, {"own": per_rank([rank])}) as ckpt:
            dist.destroy_process_group()
            ckpt.save(1)
        assert Run(directory / name).latest.load("own", rank=1) == [1]
