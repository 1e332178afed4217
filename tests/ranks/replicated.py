"""Scenarios for two ranks: what is written where, what is refused, and which checkpoint is resumed."""

import errno
import io
import itertools
import os
import runpy
import shutil
import threading
from contextlib import redirect_stdout
from datetime import timedelta

import gymnasium
import numpy as np
import pytest
import torch
import torch.distributed as dist

import savegame
from savegame import Checkpointer, Run, per_rank
from savegame.loop.events import Hooks, hooks_of
from savegame.loop.ranks import channel, group
from savegame.run import stored
from tests.ranks.launch import EXAMPLE, EXAMPLE_OPTIONS
from tests.ranks.rigs import Events, before_each_file, collective, draws, gather, learner, leftovers, seed_all, train
from tests.ranks.rigs import whole as tensors_of
from tests.support import assert_same, flip_bit


def _agent(seed, rank):
    state = learner(seed)
    state["model"] = torch.nn.parallel.DistributedDataParallel(state["model"])
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=seed + rank)
    seed_all(seed + rank)
    own = {"rng": np.random.default_rng(seed + rank), "env": env, "returns": per_rank([float(seed + rank)])}
    return {**state, **own, "progress": {"names": {"a", "b", "c", "d", "e"}, "updates": seed}}


def _future(state, rank):
    train(state, [7], rank)
    return [draws(state["rng"]), state["env"].step(0)[0], list(state["returns"].item), tensors_of(state)]


def each_rank_continues_exactly(directory, rank):
    state, events = _agent(10, rank), Events()
    with Checkpointer(directory, state, every=2, listeners=[events]) as ckpt:
        for step in range(ckpt.resume(), 2):
            train(state, [step], rank)
            ckpt.step(step + 1, meta={"by": rank})
    expected = _future(state, rank)
    assert events.heard == ([] if rank else ["opened", "resumed 0", "committed 2", "closed"])

    latest = Run(directory).latest
    files = {str(path.relative_to(latest.path)) for path in latest.path.rglob("*.safetensors")}
    assert {name for name in files if "model" in name or "optimizer" in name} == {
        "model.safetensors",
        "optimizer.safetensors",
    }
    assert {"rank-0/env.safetensors", "rank-1/env.safetensors"} <= files
    assert latest.meta == {"by": 0} and not leftovers(directory)

    state = _agent(20, rank)
    with Checkpointer(directory, state) as ckpt:
        assert ckpt.resume() == 2
        assert ckpt.resumed.exact and set(ckpt.resumed.changed) <= {"env.CartPoleEnv.state"}, str(ckpt.resumed)
    assert_same(_future(state, rank), expected)


def own_items_stay_incremental_across_a_restart(directory, rank):
    rows = np.random.default_rng(rank).integers(0, 255, (64, 1 << 17), np.uint8)
    frozen = np.random.default_rng(5).random(1 << 19)
    for step in (1, 3):
        with Checkpointer(directory, {"replay": per_rank(rows), "frozen": frozen}, keep_last=None) as ckpt:
            ckpt.resume()
            for inner in (step, step + 1):
                rows[inner + rank] += 1
                ckpt.save(inner)
    first, *later = Run(directory).checkpoints
    assert 1 < first.stats["bytes_written"] / (2 * rows.nbytes + frozen.nbytes) < 1.02
    assert len(later) == 3 and all(one.stats["bytes_written"] < 0.15 * rows.nbytes for one in later)
    assert_same(later[-1].load("replay", rank=rank), rows)


def an_unmarked_item_that_differs_is_an_error(directory, rank):
    norm, large = torch.nn.BatchNorm1d(3), np.ones(1 << 19)
    norm(torch.arange(6.0).reshape(2, 3) + rank)
    large[-1] = rank
    cases = {
        r"norm\.running_mean differs between ranks 0 and 1": {"norm": norm},
        r"progress\.episodes differs": {"progress": {"step": 1, "episodes": rank}},
        "replay differs": {"replay": large},
        "view differs": {"view": large[::-2]},
        "shape differs": {"shape": np.zeros((1, 2) if rank else (2, 1))},
        "extra is unmarked on rank 1": {"extra": [1]} if rank else {},
    }
    for message, state in cases.items():
        with Checkpointer(directory, state, on_error="warn") as ckpt:
            ckpt.save(1)
            with pytest.raises(savegame.SaveFailedError, match=rf"{message}.*savegame\.per_rank"):
                ckpt.wait()
    assert not Run(directory).checkpoints and not leftovers(directory)


def an_item_that_drifts_apart_later_is_caught(directory, rank):
    weights = np.ones(1 << 19)
    with Checkpointer(directory, {"weights": weights}) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
        weights[77] += rank
        ckpt.save(3)
        with pytest.raises(savegame.SaveFailedError, match="weights differs"):
            ckpt.wait()
    assert Run(directory).latest.step == 2


def an_item_may_be_on_one_rank_only(directory, rank):
    for value, step in ((1, 0), (2, 1)):
        state = {"evaluations": per_rank([value])} if rank else {}
        with Checkpointer(directory, state) as ckpt:
            assert ckpt.resume() == step
            ckpt.save(1)
    assert not rank or state["evaluations"].item == [1]


def steps_and_options_must_agree(directory, rank):
    with pytest.raises(ValueError, match="every and keep_every must be the same on all ranks"):
        Checkpointer(directory, {}, every=5 + rank)
    with pytest.raises(savegame.UnsupportedValueError, match="count: a bare int"):
        Checkpointer(directory, {"count": 3} if rank else {})
    with Checkpointer(directory, {}) as ckpt:
        ckpt.save(5 + rank)
        with pytest.raises(savegame.SaveFailedError, match="Rank 0 saved step 5 while rank 1 saved step 6"):
            ckpt.wait()


def damage_to_one_part_sends_all_ranks_back(directory, rank):
    shared, own = np.zeros(4), np.zeros(4)
    state = {"shared": shared, "own": per_rank(own)}
    with Checkpointer(directory, state) as ckpt:
        for step in (1, 2, 3):
            shared[:], own[:] = step, step + 10 * rank
            ckpt.save(step)
    if rank == 0:
        flip_bit(Run(directory).at(3).path / "rank-1/own.safetensors")
        (Run(directory).at(2).path / "rank-1/own.safetensors").unlink()
    dist.barrier()
    with Checkpointer(directory, state) as ckpt:
        assert ckpt.resume() == 1
        assert ["rank-1/own.safetensors" in why for _, why in ckpt.resumed.passed_over] == [True, True]
        assert (shared[0], own[0]) == (1, 1 + 10 * rank)
        with pytest.raises(savegame.CorruptCheckpointError, match=r"rank-1/own\.safetensors"):
            ckpt.rollback(3)
        assert ckpt.rollback(1) == 1
    assert (Run(directory).latest.step, Run(directory).latest.commit) == (1, 4)
    with Checkpointer(directory, {**state, "own": per_rank(np.zeros(4 + rank))}) as ckpt:
        with pytest.raises(savegame.StateMismatchError, match=r"saved \(4,\), live \(5,\)"):
            ckpt.resume()


def nan_on_one_rank_makes_the_checkpoint_unhealthy(directory, rank):
    local = torch.nn.Linear(2, 2)
    with Checkpointer(directory, {"local": per_rank(local)}, keep_last=1) as ckpt:
        ckpt.save(1)
        local.bias.data[0] = float("nan") if rank else 0.0
        ckpt.save(2)
        assert ckpt.resume() == 1 and local.bias.isfinite().all()
    assert [one.healthy for one in Run(directory).checkpoints] == [True, False]


def what_ranks_hold_alike_is_written_once(directory, rank):
    state = {"noise": np.random.default_rng(0).random(1 << 18), "ones": np.ones(1 << 18), "own": np.full(3, rank)}
    created = []
    with Checkpointer(directory, {"all": per_rank(state)}, every=None) as ckpt, before_each_file(created.append):
        for step in (1, 2):
            state["noise"] += 1
            state["ones"] += 1
            ckpt.save(step), ckpt.wait()
        assert rank == 0 or {path.name.partition(".")[0] for path in created} <= {"all", "savegame"}
        state["noise"][0] = rank
        ckpt.save(3)
    assert_same(Run(directory).latest.load("all", rank=rank), state)
    Run(directory).latest.verify()
    parts = sorted(Run(directory).latest.path.glob("rank-1/all/*"))
    apart = [path.name for path in parts if not path.samefile(str(path).replace("rank-1", "rank-0"))]
    assert apart == ["noise-00000.safetensors"] and any(path.suffix == ".zst" for path in parts)


def a_full_disk_on_one_rank_fails_all_at_the_same_call(directory, rank):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    for failing in (1, 0):
        with Checkpointer(directory / str(failing), {"own": per_rank(own := np.zeros(3))}, every=None) as ckpt:
            ckpt.save(1)
            ckpt.wait()
            own += 2 - rank
            with before_each_file(full, rank == failing):
                ckpt.save(2)
                with pytest.raises(savegame.SaveFailedError, match=f"on rank {failing} failed: .*No space"):
                    for step in range(2, 10**6):
                        collective()
                        ckpt.step(step)
            assert gather(step) == [step, step]
            assert [one.step for one in Run(ckpt.directory).checkpoints] == [1]
            dist.barrier()
            ckpt.save(step)
        assert Run(ckpt.directory).latest.load("own", rank=1)[0] == 1 and not leftovers(ckpt.directory)


def nothing_is_committed_until_a_slow_rank_is_done(directory, rank):
    go = threading.Event()
    with Checkpointer(directory, {"own": per_rank(np.full(3, rank))}) as ckpt:
        with before_each_file(lambda path: go.wait(), rank == 1):
            ckpt.save(1)
            for step in range(2, 200):
                collective()
                ckpt.step(step)
            seen = gather(Run(directory).checkpoints)
            go.set()
            ckpt.wait()
        assert seen == [[], []] and Run(directory).latest.step == 1


def a_rank_that_is_too_slow_costs_one_save(directory, rank):
    go, events = threading.Event(), Events()
    with Checkpointer(directory, {"own": per_rank(np.full(3, rank))}, on_error="warn", listeners=[events]) as ckpt:
        with before_each_file(lambda path: go.wait(), rank == 1):
            if rank == 0:
                ckpt._coordinator.channel.timeout = 0.3
            ckpt.save(1)
            if rank == 0:
                ckpt.wait()
                ckpt._coordinator.channel.timeout = 600
            dist.barrier()
            go.set()
        ckpt.save(2)
    assert [one.step for one in Run(directory).checkpoints] == [2] and not leftovers(directory)
    assert rank or "timed out after waiting 300 ms for rank 1 to write its part" in events.alerts[0].message


def a_deleted_directory_is_made_again_between_saves_and_during_one(directory, rank):
    events, doomed = Events(), []

    def delete(path):
        if path.name == "manifest.json" and doomed:
            shutil.rmtree(doomed.pop())

    state = {"shared": np.ones(3), "own": per_rank(np.full(3, rank))}
    with Checkpointer(directory, state, every=None, listeners=[events]) as ckpt, before_each_file(delete):
        ckpt.save(1), ckpt.wait()
        if rank == 0:
            shutil.rmtree(directory)
        dist.barrier()
        ckpt.save(2), ckpt.wait()
        assert Run(directory).at(2).load("own", rank=1)[0] == 1
        dist.barrier()
        doomed.append(directory)
        ckpt.save(3)
        again = next(step for step in itertools.count(4) if (collective(), ckpt.step(step))[1])
    assert gather(again) == [again, again] and [one.step for one in Run(directory).checkpoints] == [again]
    Run(directory).latest.verify()
    assert rank or [alert.kind for alert in events.alerts] == ["directory", "save_failed", "directory"]


def a_rank_that_leaves_is_not_waited_for(directory, rank):
    for leaving in (1, 0):
        with Checkpointer(directory / str(leaving), {}) as ckpt:
            if rank != leaving:
                ckpt.save(1)
                with pytest.raises(savegame.SaveFailedError, match=f"waiting for rank {leaving} .* has closed"):
                    ckpt.wait()
        dist.barrier()
        assert not leftovers(ckpt.directory) and not Run(ckpt.directory).checkpoints


def ranks_need_a_shared_filesystem(directory, rank):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "VISIBLE_SECONDS", 0.1)
        (directory / str(rank)).mkdir(parents=True)
        with pytest.raises(savegame.SavegameError, match="Ranks need a shared filesystem, and rank 1 does not see"):
            Checkpointer(directory / str(rank), {})
    if rank:
        (directory / "mount").symlink_to("0")
    with Checkpointer(directory / ("mount" if rank else "0"), {}) as ckpt:  # one folder under two names
        ckpt.save(1)
    assert Run(directory / "0").latest.step == 1


def a_checkpointer_on_one_rank_does_not_hang(directory, rank):
    for alone in (0, 1):
        if rank == alone:
            with pytest.raises(savegame.SavegameError, match=rf"for rank {1 - rank} to make .*distributed=False"):
                Checkpointer(directory, {}, rank_timeout=timedelta(seconds=0.2))
            events = Events()
            with Checkpointer(directory / str(rank), {"a": [1]}, distributed=False, listeners=[events]) as ckpt:
                ckpt.save(1)
            assert "committed 1" in events.heard
            assert stored(Run(ckpt.directory).latest).head.environment["ranks"] == 1
        dist.barrier()
    with Checkpointer(directory / "both", {}) as ckpt:  # what those attempts left in the store does no harm
        ckpt.save(1)
    assert os.path.isdir(Run(directory / "both").latest.path / "rank-1")


def rank_0_fetches_before_the_others_list(directory, rank):
    with Checkpointer(directory / "elsewhere", {"own": per_rank([rank])}) as ckpt:
        ckpt.save(4)

    class Fetcher(Events):
        def fetch(self, target):
            self.heard.append("fetch")
            source = Run(directory / "elsewhere").latest.path
            return bool(source.rename(target / source.name))

    hooks_of.register(Fetcher, lambda listener: Hooks(fetch=listener.fetch))
    dist.barrier()
    fetcher, own = Fetcher(), []
    with Checkpointer(directory / "run", {"own": per_rank(own)}, listeners=[fetcher]) as ckpt:
        assert (ckpt.resume(), own) == (4, [rank])
        ckpt.save(5)
    assert ("fetch" in fetcher.heard) == (rank == 0)
    own.clear()
    with Checkpointer(directory / "fork", {"own": per_rank(own)}) as ckpt:
        assert (ckpt.resume(start_from=directory / "run"), own) == (5, [rank])


def a_report_larger_than_a_store_value_arrives(directory, rank):
    text = np.random.default_rng(rank).bytes(5000).hex()
    with pytest.MonkeyPatch.context() as patch, Checkpointer(directory, {"notes": per_rank([text])}) as ckpt:
        patch.setattr(channel, "_CHUNK_BYTES", 1000)
        ckpt.save(1)
    assert Run(directory).latest.load("notes", rank=rank) == [text]


def a_ring_that_is_broken_on_one_rank_is_reported(directory, rank):
    rows, written, events = np.ones((64, 1 << 13)), [0], Events()
    state = {"replay": per_rank(savegame.Ring(rows, written=lambda: written[0]))}
    with Checkpointer(directory, state, listeners=[events]) as ckpt:
        ckpt.save(1)
        rows[0], written[0] = 2, 1
        rows[40] += rank
        ckpt.save(2)
    assert [alert.kind for alert in events.alerts] == ([] if rank else ["ring"])
    assert_same(Run(directory).latest.load("replay", rank=rank), rows)


def every_rank_may_be_given_the_logger_and_the_mirror(directory, rank):
    from savegame.listeners import Logger, Mirror

    (directory / "bucket").mkdir(parents=True, exist_ok=True)
    for machine, start in (("first", 0), ("second", 1)):
        logger, own = Logger(), [rank + 10 * start]
        listeners = [logger, Mirror((directory / "bucket").as_uri())]
        with Checkpointer(directory / machine, {"own": per_rank(own)}, every=1, listeners=listeners) as ckpt:
            assert (ckpt.resume(), own) == (start, [rank])
            logger.log({f"from_rank_{rank}": 1}, start + 1)
            ckpt.step(start + 1)
    dist.barrier()
    logged = b"".join(path.read_bytes() for path in (directory / "first").rglob("*") if path.is_file())
    assert b"from_rank_0" in logged and b"from_rank_1" not in logged
    own.clear()
    with Checkpointer(directory / "fork", {"own": per_rank(own)}) as ckpt:
        assert (ckpt.resume(start_from=(directory / "bucket").as_uri()), own) == (2, [rank])


def run_the_example_uninterrupted(directory, rank):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as output:
        patch.setattr(dist, "init_process_group", lambda backend: None)
        patch.setattr(dist, "destroy_process_group", lambda: None)
        patch.setattr("sys.argv", [str(EXAMPLE), str(directory), *EXAMPLE_OPTIONS])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    (directory / f"output-{rank}.txt").write_text(output.getvalue())
    assert Run(directory).latest.final


def save_streams_for_other_rank_counts(directory, rank):
    seed_all(rank)
    state = {"own": per_rank([rank]), "rng": np.random.default_rng(rank), "in_step": np.random.default_rng(9)}
    state["mixed"] = {"weights": np.arange(3.0), "rng": np.random.default_rng(10 + rank)}
    state["local"] = per_rank(torch.nn.Linear(1, 1))
    state["local"].item.bias.data.fill_(7 + rank)
    state["in_step"].random()
    with Checkpointer(directory / "run", state) as ckpt:
        ckpt.save(3)
    torch.save(draws(state["rng"], state["mixed"]["rng"], state["in_step"]), directory / f"draws-{rank}.pt")
