"""The channel and the schedule for more ranks than this machine can start: here each rank is a thread."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from savegame.loop.ranks.channel import Channel, RankLostError
from savegame.loop.ranks.schedule import SaveSchedule


def on_ranks(count, function, timeout=120):
    import torch.distributed as dist

    store = dist.HashStore()

    def run(rank):
        channel = Channel(store, rank, count, timeout)
        try:
            return function(channel)
        finally:
            channel.close(0)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("stride", [1, 25])
def test_many_ranks_act_at_the_same_calls(stride):
    barrier = threading.Barrier(12)  # stands for the script's collectives

    def loop(channel):
        signals, pace, seen = SimpleNamespace(pending=None), random.Random(channel.rank), []
        schedule = SaveSchedule(channel, signals)
        barrier.wait(120)
        schedule.deadline = 0
        while True:
            time.sleep(pace.choice([0, 0, 0.001]))
            if schedule.calls % stride == 0:
                barrier.wait(120)
            if len(seen) == 10 and channel.rank in (5, 9):
                signals.pending = signal.SIGTERM
            if orders := schedule.enter():
                seen.append((schedule.calls, orders))
                schedule.deadline = 0
                if "stop" in orders:
                    barrier.wait(120)
                    return seen

    first, *others = on_ranks(12, loop)
    assert others == [first] * 11 and len(first) > 10 and first[-1][1]["stop"] == signal.SIGTERM


def test_a_rank_that_shows_it_is_working_is_waited_for(monkeypatch):
    """On a clock that moves only when rank 1 hears from rank 0, ten time-outs pass without one."""
    from savegame.loop.ranks import channel as module

    now, heard = [0.0], threading.Semaphore(0)
    monkeypatch.setattr(module, "monotonic", lambda: now[0])

    def fetch(channel):
        if channel.rank:
            deliver = channel._deliver
            channel._deliver = lambda *message: (deliver(*message), heard.release())
            channel.send(0, "ready", None)
            return channel.receive("done", [0], "to fetch")
        channel.receive("ready", [1], "to listen")
        with channel.working():
            polled = threading.Event()
            channel.tick = polled.set
            assert polled.wait(60)
            while now[0] < 1000:
                now[0] += 50
                channel.hurry()
                assert heard.acquire(timeout=60)
        channel.send(1, "done", now[0])

    assert on_ranks(2, fetch, timeout=100)[1] == [1000]


def test_a_store_that_is_gone_is_an_error_and_no_hang():
    def lose(channel):
        def refuse(*arguments):
            raise RuntimeError("Connection reset by peer")

        channel._store = SimpleNamespace(compare_set=refuse, add=refuse)
        with pytest.raises(RankLostError, match="lost its connection to the others: Connection reset"):
            channel.receive("never", channel.others, "to answer")

    on_ranks(2, lose)
