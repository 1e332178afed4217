"""What a commit costs rank 0 as the number of ranks grows.

Rank 0 is a real Checkpointer in torch's fake process group, with a real TCPStore on loopback. Its state is a sharded
model with Adam, and a generator. The other ranks are replayed: each gets a copy of the files that rank 0 has written,
and sends rank 0's report with its own folder and offsets. The clock runs only once all those reports are in the store,
so the times are rank 0's own work. They lie in the background, and are no part of the stall.
"""

import argparse
import json
import logging
import os
import shutil
import socket
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the backend)

import savegame
from benchmarks.gpu.report import table
from savegame.format import manifest, names
from savegame.loop.ranks import group, parts
from savegame.loop.ranks.channel import Channel
from savegame.loop.ranks.pipeline import RankPipeline
from savegame.policy.quantities import format_size

ROWS = 4  # of each tensor, on each rank
COMMITS = 3  # the first, which deletes nothing, is not counted
STAGES = ("messages", "merging", "folders", "manifest", "deleting")


class Replayed(Channel):
    """Rank 0's channel, to ranks that agree with all it says, and report what it has written."""

    def _welcome(self):
        pass

    def receive(self, tag, senders, action, *, pings=True):
        return super().receive(tag, senders, action, pings=pings) if tag.startswith("part/") else [None] * len(senders)

    def close(self, last_words):
        self.gone.update(dict.fromkeys(self.others, last_words))
        super().close(last_words)

    def replay(self, pipeline, job):
        """Do what the other ranks would. Until this returns, rank 0 takes no message."""
        commit, text = job.contents.commit, manifest.to_json([vars(job.part), job.shards]).decode()
        with self.changed:
            for rank in self.others:
                folder = pipeline._folder(commit, rank) / f"rank-{rank}"
                shutil.copytree(pipeline._folder(commit, 0) / "rank-0", folder)
                message = json.loads(text.replace('"rank-0/', f'"rank-{rank}/'))
                for _, rows in message[0]["prints"].values():
                    for offset in (row[3] for row in rows if row[3]):
                        offset[0] = rank * ROWS
                sender = mock.Mock(wraps=self, rank=rank, session=self.session, gone={}, _broken=None, _last_sent={})
                Channel.send(sender, 0, f"part/{commit}", message)
            os.sync()  # as each rank has, before it reports


class Clock:
    """Adds up the time in some functions, by stage. One that is called inside another counts only for its own."""

    def __init__(self, stack):
        self.seconds, self._stack, self._inside = Counter(), stack, []

    def watch(self, stage, owner, name):
        function = getattr(owner, name)

        def timed(*arguments, **options):
            self._inside.append(stage)
            start = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                self._inside.pop()
                self.seconds[stage] += (spent := time.perf_counter() - start)
                self.seconds.subtract(dict.fromkeys(self._inside[-1:], spent))

        self._stack.enter_context(mock.patch.object(owner, name, timed))


def _state(count, tensors):
    mesh = init_device_mesh("cpu", (count,))

    def sharded():
        return {f"layers.{n}.weight": DTensor.from_local(torch.rand(ROWS, 8), mesh, [Shard(0)]) for n in range(tensors)}

    return {"model": sharded(), "optimizer": {"mean": sharded(), "square": sharded()}, "rng": np.random.default_rng(0)}


def _join(count, stack):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach(), use_libuv=False)
    dist.init_process_group("fake", store=store, rank=0, world_size=count)
    stack.callback(dist.destroy_process_group)


def measure(count, tensors, folder):
    """Return the median seconds of each stage, and the size of the manifest."""
    write = RankPipeline._write

    def write_for_all(pipeline, job):
        top = write(pipeline, job)
        pipeline._channel.replay(pipeline, job)
        return top

    with ExitStack() as stack:
        _join(count, stack)
        stack.enter_context(mock.patch.object(group, "Channel", Replayed))
        stack.enter_context(mock.patch.object(RankPipeline, "_write", write_for_all))
        ckpt = stack.enter_context(savegame.Checkpointer(folder, _state(count, tensors), keep_last=1))
        clock, commits = Clock(stack), []
        clock.watch("folders", RankPipeline, "_lead")  # all that no other stage takes
        clock.watch("writing", RankPipeline, "_write")
        clock.watch("messages", Channel, "receive")
        clock.watch("messages", Channel, "send_all")
        clock.watch("merging", parts, "compare")
        clock.watch("merging", parts.Share, "merge")
        clock.watch("manifest", RankPipeline, "_publish")
        clock.watch("deleting", RankPipeline, "retain")
        for step in range(COMMITS):
            clock.seconds.clear()
            ckpt.save(step)
            ckpt.wait()
            commits.append(clock.seconds.copy())
    latest = savegame.Run(folder).latest
    assert latest.load("model")["layers.0.weight"].shape[0] == count * ROWS
    medians = {stage: statistics.median(one[stage] for one in commits[1:]) for stage in STAGES}
    return medians, (latest.path / names.MANIFEST).stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[4, 16, 64, 256], help="the numbers of ranks")
    parser.add_argument("--tensors", type=int, default=20, help="of the model; Adam has twice as many")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="on the disk to measure")
    arguments = parser.parse_args()
    logging.getLogger("savegame").setLevel(logging.ERROR)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for count in arguments.ranks:
        with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as scratch:
            medians, size = measure(count, arguments.tensors, Path(scratch))
        times = (f"{seconds * 1000:,.0f}" for seconds in (*medians.values(), sum(medians.values())))
        rows.append([f"{count:,}", *times, format_size(size)])
    print(f"Milliseconds for a commit of {3 * arguments.tensors} sharded tensors.\n")
    print(table(["ranks", *STAGES, "all", "manifest's size"], rows))


if __name__ == "__main__":
    main()
