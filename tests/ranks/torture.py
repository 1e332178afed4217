"""Kills or signals one of three ranks at random moments, again and again, and checks every resume.

    python -m tests.ranks.torture DIRECTORY [ROUNDS] [SEED]

Ranks are forked, so that torch is imported once.
"""

import logging
import multiprocessing
import os
import random
import signal
import sys
import time
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

import savegame
from tests.ranks.launch import free_port

RANKS, ROWS = 3, 16


def rows_after(step, rank):
    """What the ring of a rank holds: the i-th row ever written is all 1 + i + rank."""
    last = np.arange(ROWS) + (step - 1 - np.arange(ROWS)) // ROWS * ROWS
    return np.where(last >= 0, 1 + last + rank, 0)


def train(directory, rank, port, report, stepped):
    logging.disable(logging.WARNING)
    address, patience = f"tcp://127.0.0.1:{port}", timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=RANKS, timeout=patience)
    total, ring, progress = torch.zeros(3, dtype=torch.int64), np.zeros((ROWS, 1 << 14), np.int64), [0]
    replay = savegame.per_rank(savegame.Ring(ring, written=lambda: progress[0]))
    state = {"total": total, "progress": progress, "replay": replay}
    with savegame.Checkpointer(directory, state, every=[7, "0.05s"], keep_last=1) as ckpt:
        step = ckpt.resume()
        assert ckpt.resumed is None or (ckpt.resumed.exact and not ckpt.resumed.passed_over), str(ckpt.resumed)
        assert progress == [step] and total.tolist() == [RANKS * step] * 3
        assert (ring == rows_after(step, rank)[:, None]).all()
        report.put(step)
        while True:
            dist.all_reduce(gradient := torch.ones(3, dtype=torch.int64))
            total += gradient
            ring[step % ROWS] = 1 + step + rank
            step = progress[0] = step + 1
            ckpt.step(step, score=step % 5 + rank if step % 11 == 0 else None)
            if rank == 0:
                stepped.release()


def main(directory, rounds=20, seed=0):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    chance, context, committed = random.Random(int(seed)), multiprocessing.get_context("fork"), 0
    for _ in range(int(rounds)):
        report, stepped, port = context.Queue(), context.Semaphore(0), free_port()
        ranks = [context.Process(target=train, args=(directory, rank, port, report, stepped)) for rank in range(RANKS)]
        try:
            for rank in ranks:
                rank.start()
            assert [report.get(timeout=120) for _ in ranks] == [committed] * RANKS
            assert all(stepped.acquire(timeout=120) for _ in range(chance.randrange(25)))
            time.sleep(chance.uniform(0, 0.03))
            number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            os.kill(chance.choice(ranks).pid, number)
            if number == signal.SIGTERM:
                for rank in ranks:
                    rank.join(120)
                assert [rank.exitcode for rank in ranks] == [143] * RANKS
            else:
                time.sleep(chance.uniform(0, 0.1))  # the others live on for a moment, as under a launcher
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        checkpoints = savegame.Run(directory).checkpoints
        for checkpoint in checkpoints:
            checkpoint.verify()
        assert (checkpoints[-1].step if checkpoints else 0) >= committed
        committed = checkpoints[-1].step if checkpoints else 0
    print(f"{rounds} rounds, to step {committed}")


if __name__ == "__main__":
    main(*sys.argv[1:])
