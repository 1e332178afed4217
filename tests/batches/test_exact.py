"""Batches against a bare loader in a loop without savegame."""

import itertools
import json
import signal

import pytest

import savegame
from tests.batches import loaders
from tests.batches.loaders import STEPS, bare, make, noise, train
from tests.support import assert_same, run_python

pytestmark = [
    pytest.mark.usefixtures("forked_workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def all_cases():
    """Starting workers takes most of the time, so the rarer kinds have them only in the slow tests."""
    usual = ("shuffled", "weighted", "distributed", "own_generators", "stream")
    for kind, workers in itertools.product(loaders.KINDS, ("alone", "workers", "persistent")):
        yield pytest.param(kind, workers, marks=[pytest.mark.slow] * (workers != "alone" and kind not in usual))


@pytest.mark.parametrize(("kind", "workers"), list(all_cases()))
def test_a_run_that_keeps_being_resumed_has_the_batches_and_draws_of_the_bare_loader(tmp_path, kind, workers):
    case, steps = f"{kind}-{workers}", 12 if kind != "unbatched" else 16
    expected = bare(case, steps)
    for step in range(1, steps + 1) if workers == "alone" else (1, 4, 5, 6, 8, steps):
        seen, resumed = train(tmp_path, make(case), step)
        assert seen == expected[:step]
        assert resumed is None or resumed.exact, resumed.inexact


@pytest.mark.parametrize("case", ["shuffled-three", "own_generators-alone", "walk-workers", "stream-persistent"])
def test_the_saved_state_is_that_of_a_run_that_never_stopped(tmp_path, case):
    """`savegame check` compares them."""
    assert train(tmp_path / "straight", make(case), 13)[0] == bare(case, 13)
    for step in (2, 6, 11, 13):
        train(tmp_path / "resumed", make(case), step)
    assert_same(*(savegame.Run(tmp_path / name).latest.load("batches") for name in ("resumed", "straight")))


@pytest.mark.parametrize("case", ["own_generators-alone", "shuffled-persistent"])
def test_check_resume_agrees(case):
    def advance(state):
        state["seen"] += [[next(state["batches"]), noise()] for _ in range(3)]

    result = savegame.check_resume(lambda: {"batches": savegame.Batches(make(case)), "seen": []}, advance)
    assert result, str(result)


def results(directory, case):
    return json.loads((directory / f"{case}.json").read_text())


def test_restarts_in_new_interpreters(tmp_path):
    cases = ["shuffled-alone", "weighted-workers", "distributed-persistent", "own_generators-three", "stream-workers"]
    for stop in (5, 7):  # at an epoch's end, and in the middle of one
        run_python(loaders.__file__, tmp_path, stop, *cases, returncode=-signal.SIGKILL)
    assert "Error" not in run_python(loaders.__file__, tmp_path, STEPS, *cases).stderr
    for case in cases:
        assert results(tmp_path, case) == [json.loads(json.dumps(bare(case))), [7, True]]


@pytest.mark.parametrize(
    ("name", "case"),
    [("SIGTERM", "shuffled-workers"), pytest.param("SIGUSR1", "stream-persistent", marks=pytest.mark.slow)],
)
def test_a_signal_to_the_whole_job_spares_the_workers_until_the_save(tmp_path, name, case):
    stopped = run_python(loaders.__file__, tmp_path, name, case, returncode=128 + getattr(signal, name))
    assert "Traceback" not in stopped.stderr
    seen, resumed = train(tmp_path / case, make(case))
    assert (seen, resumed.step) == (bare(case), 7)


@pytest.mark.slow
def test_spawned_workers(tmp_path):
    train(tmp_path, make("shuffled-spawned"), 7)
    assert train(tmp_path, make("shuffled-spawned"))[0] == bare("shuffled-spawned")


@pytest.mark.parametrize("case", ["own_generators-alone", "shuffled-persistent", "subclass-persistent"])
def test_a_save_before_the_first_batch_or_right_after_a_resume_and_a_resume_into_used_objects(tmp_path, case):
    expected = bare(case)

    def start():
        batches = savegame.Batches(make(case))
        return batches, savegame.Checkpointer(tmp_path, {"batches": batches}, every=None)

    def take(batches, count):
        return [[batch, noise()] for _, batch in zip(range(count), batches, strict=False)]

    for step, count in enumerate((0, 7, 0)):
        batches, ckpt = start()
        with ckpt:
            ckpt.resume()
            take(batches, count)
            ckpt.save(step + 1)
    batches, ckpt = start()
    take(batches, 3)
    with ckpt:
        ckpt.resume()
        assert batches.epoch == 1
        assert take(batches, 6) == [row[1:] for row in expected[7:13]]


def test_two_ranks_each_continue_their_own_share(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(
        """
import os, sys, torch, torch.distributed as dist
from tests.batches.loaders import *

rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/meet", rank=rank, world_size=2)

def loader():
    random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
    return DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy()), num_workers=1, collate_fn=as_list)

def run(name, steps):
    batches = savegame.Batches(loader())
    with savegame.Checkpointer(f"{sys.argv[1]}/{name}", {"batches": batches}, total=steps) as ckpt:
        seen = []
        for step in range(ckpt.resume(), steps):
            seen.append([next(batches), noise()])
            ckpt.step(step + 1)
    assert ckpt.resumed is None or ckpt.resumed.exact
    return seen

assert run("resumed", 6) + run("resumed", 11) == run("straight", 11)
dist.destroy_process_group()
assert rank or os.wait()[1] == 0
"""
    )
    run_python(script, tmp_path, GLOO_SOCKET_IFNAME="lo")

    batches = savegame.Batches(make("plain-alone"))
    with savegame.Checkpointer(tmp_path / "resumed", {"batches": batches}) as ckpt:
        assert (ckpt.resume(), ckpt.resumed.exact) == (11, False)
    assert ([sample[0] for sample in next(batches)[:3]], batches.epoch) == ([0, 1, 2], 2)  # that epoch begins again
