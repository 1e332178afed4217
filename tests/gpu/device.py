"""The device under test, and what only CUDA has. With DEVICE=cpu each of those has a plain stand-in."""

import gc
import os
from contextlib import contextmanager

import torch

from savegame.snapshot.staging import Staging

DEVICE = os.environ.get("DEVICE", "cuda")
CUDA = DEVICE == "cuda"
backend = torch.cuda if CUDA else torch.cpu  # both have Stream, stream and synchronize


def keep_busy():
    """Holds up the current stream for a fraction of a second, so that what is queued next has not run yet."""
    if CUDA:
        torch.cuda._sleep(500_000_000)


@contextmanager
def another_stream():
    with backend.stream(backend.Stream()):
        yield


def graphed(function, while_capturing=lambda: None):
    """Warms `function` up, captures it as a CUDA graph, and returns what replays it."""
    backend.synchronize()
    with another_stream():
        for _ in range(3):
            function()
    backend.synchronize()
    if not CUDA:
        while_capturing()
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
        while_capturing()
    return graph.replay


def staged_bytes():
    """What this process holds for snapshots on the device. torch does not count it."""
    stagings = (one for one in gc.get_objects() if type(one) is Staging)
    return sum(slab.size for one in stagings for pool in one._devices.values() for slab in pool.slabs)


def limit_memory(nbytes):
    """For the rest of this process. Others on the same GPU are not affected."""
    if CUDA:
        torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])
