"""Scenarios for three ranks, most of them on what two ranks saved."""

import os
import signal
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import savegame
from savegame import Checkpointer, Run, per_rank
from tests.ranks.rigs import before_each_file, draws, gather, learner, leftovers, seed_all, train, whole
from tests.ranks.sharding import _grids
from tests.support import assert_same


def two_ranks_shards_load_into_three(directory, rank):
    source = directory.with_name("saving_does_not_change_training")
    state = learner(1, mesh := init_device_mesh("cpu", (3,)))
    with Checkpointer(directory, state) as ckpt:
        assert ckpt.resume(start_from=source / "run") == 4 and ckpt.resumed.changed == {"ranks": (2, 3)}
        assert_same(whole(state), torch.load(source / "whole.pt"))
        train(state, [4], rank)
        ckpt.save(5)
    Run(directory).latest.restore(plain := learner(2))
    assert_same(whole(plain), whole(state))

    _, grids = _grids(mesh, 0)
    Run(directory.with_name("any_placement_loads_into_any_other")).latest.restore({"grids": grids})
    assert_same({name: one.full_tensor() for name, one in grids.items()}, _grids(mesh, 1)[0])


def a_new_rank_gets_streams_of_its_own(directory, rank):
    """Here all ranks are seeded as rank 0 was, so a new rank that kept its streams would repeat rank 0's."""
    source, found = directory.with_name("save_streams_for_other_rank_counts"), []
    for attempt in ("a", "b"):
        seed_all(0)
        state = {"own": per_rank(["fresh"]), "rng": np.random.default_rng(0), "in_step": np.random.default_rng(9)}
        state["mixed"] = {"weights": np.zeros(3), "rng": np.random.default_rng(10)}
        state["local"] = per_rank(torch.nn.Linear(1, 1))
        with Checkpointer(directory / attempt, state) as ckpt:
            assert ckpt.resume(start_from=source / "run") == 3
        found.append(gather(draws(state["rng"], state["mixed"]["rng"], state["in_step"])))
    assert found[0] == found[1]
    assert found[0][:2] == [torch.load(source / f"draws-{old}.pt") for old in (0, 1)]
    assert [len(set(stream)) for stream in zip(*found[0], strict=True)] == [3, 3, 3, 3, 3, 1]
    assert state["own"].item == [[0], [1], ["fresh"]][rank]
    assert state["local"].item.bias.item() == [7, 8, 7][rank]
    assert state["mixed"]["weights"].tolist() == [0, 1, 2]
    report = ckpt.resumed
    assert not report.exact and not report.skipped and "ranks: 2 -> 3" in str(report)
    assert "rank 2: new to the run, with a fresh start for own, rng, mixed.rng, the global generators" in report.inexact


def ddp_resumes_exactly_or_says_why_not(directory, rank):
    def start(seed, warm_up=0, **options):
        state = learner(seed)
        state["model"] = torch.nn.parallel.DistributedDataParallel(state["model"], **options)
        for _ in range(warm_up):
            state["model"](torch.zeros(1, 5)).sum().backward()
        return state

    for name, options in {"plain": {}, "warm": {"warm_up": 2}, "fixed": {"find_unused_parameters": True}}.items():
        with Checkpointer(directory / name, state := start(0, **options)) as ckpt:
            train(state, range(3), rank)
            ckpt.save(3)
        train(state, range(3, 6), rank)
        with Checkpointer(directory / name, again := start(1, **options)) as ckpt:
            train(again, range(ckpt.resume(), 6), rank)
        assert ckpt.resumed.exact == bool(options)
        if options:
            assert_same(whole(again), whole(state))
        else:
            assert "find_unused_parameters=True" in str(ckpt.resumed)


def a_rank_dies_in_the_middle_of_a_save(directory, rank):
    """Comes last. The others live to tell, because they ignore the SIGTERM that torchrun answers with."""
    go, files = threading.Event(), []
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def slow_then_dead(path):
        go.wait()
        files.append(path)
        if len(files) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def after_rank_2(path):
        with channel.changed:  # so that rank 0 can only time out on rank 1
            assert channel.changed.wait_for(lambda: 2 in channel._mail.get("part/2", ()), 60)

    seed_all(rank)  # a rank that had a file as rank 0 has it would wait for that
    own = np.full(1 << 19, float(rank))
    with Checkpointer(directory, {"own": per_rank(own)}, keep_last=1) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        own += np.arange(own.size)
        channel = ckpt._coordinator.channel
        channel.timeout = 2 if rank == 0 else 60
        with before_each_file(slow_then_dead, rank == 1), before_each_file(after_rank_2, rank == 0):
            ckpt.save(2)
            dist.barrier()
            go.set()
            with pytest.raises(savegame.SaveFailedError, match="timed out after waiting 2 s for rank 1 to write"):
                ckpt.wait()
    assert [path.name for path in directory.glob("step-*")] == ["step-000000001-c0001"] and not leftovers(directory)
    Run(directory).latest.verify()
