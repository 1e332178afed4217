"""Scenarios for two ranks: timers, scores and signals that only one of them knows of."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch.distributed as dist

import savegame
from savegame import Checkpointer, Run, per_rank
from tests.ranks.rigs import Events, collective, gather


def _steps(directory):
    return [one.step for one in Run(directory).checkpoints]


def a_timer_saves_all_ranks_at_the_same_call(directory, rank):
    """Ranks run at uneven speeds, and with few collectives they are many calls apart."""
    for stride in (1, 50):
        at, saved, pace = [0], [], random.Random(rank)
        options = {"every": "1h" if rank else "0.02s", "keep_last": None}  # only rank 0's clock counts
        with Checkpointer(directory / str(stride), {"at": at, "own": per_rank(at)}, **options) as ckpt:
            ckpt.resume()
            while at[0] % stride or min(gather(len(saved))) < 8:
                time.sleep(pace.choice([0, 0, 0.001]))
                at[0] += 1
                if ckpt.step(at[0]):
                    saved.append(at[0])
        assert gather(saved) == [saved, saved] and _steps(ckpt.directory) == saved
        assert [one.load("own", rank=1) for one in Run(ckpt.directory).checkpoints] == [[step] for step in saved]


def step_neither_talks_nor_waits(directory, rank):
    with Checkpointer(directory, {}, every=10**6) as ckpt:
        ckpt.resume()
        sent, channel = [], ckpt._coordinator.channel
        send, channel.send = channel.send, lambda *message: sent.append(message)
        for turn in (0, 1):  # while one rank makes its calls, the other is inside a collective
            if rank == turn:
                assert not any(ckpt.step(step) for step in range(5000))
            dist.barrier()
        channel.send = send
    assert not sent
    with pytest.raises(savegame.SavegameError, match="is closed"):
        ckpt.step(5001)


def scores_are_averaged(directory, rank):
    scores = {1: (1, 3), 2: (0, 3), 3: (9, -6), 4: (0.1, 5.9), 5: (float("nan"), 4), 6: (float("nan"),) * 2}
    with Checkpointer(directory, {}, every=None, keep_last=None) as ckpt:
        saved = [step for step, pair in scores.items() if ckpt.step(step, score=pair[rank])]
    assert saved == [1, 4, 5]
    assert [one.score for one in Run(directory).checkpoints] == [2, 3, 4]


def a_score_on_one_rank_alone_never_hangs(directory, rank):
    for alone in (0, 1):
        with Checkpointer(directory / str(alone), {}, every=2) as ckpt:
            if rank == alone:
                with pytest.raises(savegame.SaveFailedError, match=rf'rank {1 - rank} passed none.*float\("nan"\)'):
                    ckpt.step(1, score=1.0)
            else:
                assert not ckpt.step(1)
            collective()
            assert ckpt.step(2, score=5.0 if rank == alone else None)  # all save here anyway
        assert (Run(ckpt.directory).best.step, Run(ckpt.directory).best.score) == (2, 5.0)


def a_signal_to_one_rank_stops_all(directory, rank):
    for name, signalled, call in [("one", [1], "step"), ("first", [0], "step"), ("all", [0, 1], "step"),
                                  ("saving", [1], "save")]:  # fmt: skip
        at, events = np.zeros(1), Events()
        with pytest.raises(savegame.Interrupted) as caught:
            with Checkpointer(directory / name, {"at": per_rank(at)}, listeners=[events]) as ckpt:
                for step in range(1, 10**6):
                    if step == 5 and rank in signalled:
                        os.kill(os.getpid(), signal.SIGTERM)
                    collective()
                    at[0] = step
                    getattr(ckpt, call)(step)
        assert caught.value.code == 143 and caught.value.step == step in (5, 6)
        assert gather(step) == [step, step]
        assert _steps(ckpt.directory)[-1] == step and (call == "save" or len(_steps(ckpt.directory)) == 1)
        assert Run(ckpt.directory).latest.load("at", rank=rank)[0] == step


def a_signal_after_the_last_call_costs_no_checkpoint(directory, rank):
    try:
        with Checkpointer(directory, {}, total=2) as ckpt:
            if rank == 0:
                ckpt.step(1), ckpt.step(2)
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                ckpt.step(1), ckpt.step(2)
    except savegame.Interrupted as stop:
        assert (rank, stop.step) == (1, 2)
    else:
        assert rank == 0
    assert Run(directory).latest.final
