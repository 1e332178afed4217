"""The device under test, and what only CUDA has. With DEVICE=cpu each of those has a plain stand-in."""

import os
from contextlib import contextmanager

import torch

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


def allocated_bytes():
    return torch.cuda.memory_allocated() if CUDA else 0


def peak_bytes():
    return torch.cuda.max_memory_allocated() if CUDA else 0


def limit_memory(nbytes):
    """For the rest of this process. Others on the same GPU are not affected."""
    if CUDA:
        torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])
