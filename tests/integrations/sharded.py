"""What the scripts that run FSDP2 on the CPU share."""

import os

import torch
from torch.distributed.tensor import DTensor


def run_ranks(count, folder, script):
    """Fork `count` processes with the variables that torchrun sets, and a gloo group on the loopback interface."""
    rank, children = 0, []
    for other in range(1, count):
        if not (child := os.fork()):
            rank, children = other, []
            break
        children.append(child)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    meeting = f"file://{folder}/meeting-{os.getpgid(0)}"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=count)
    script()
    assert not any(os.waitpid(child, 0)[1] for child in children)


def whole_weights(module):
    return {name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in module.state_dict().items()}


def whole_moments(optimizer):
    parameters = (one for group in optimizer.param_groups for one in group["params"])
    return [optimizer.state[one]["exp_avg"].full_tensor() for one in parameters]


def let_accelerate_shard_on_the_cpu():
    """accelerate ignores an FSDP plugin unless it runs on accelerators. This sets what it sets there."""
    from accelerate.state import AcceleratorState, DistributedType

    construct = AcceleratorState.__init__

    def construct_with_fsdp(self, *arguments, fsdp_plugin=None, **options):
        construct(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = construct_with_fsdp
