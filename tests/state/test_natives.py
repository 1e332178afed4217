"""The state that native libraries keep: their global generators, and their objects."""

import copy
import ctypes
import functools
import random

import cv2
import numba
import numpy as np
import pytest
import scipy.interpolate
import scipy.spatial
import scipy.stats
import torch

import savegame
from tests.state.restarts import assert_resumes_exactly, cases, each_schedule, run, start

LIBC = ctypes.CDLL(None)


class Loop:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@functools.cache
def in_numba():
    @numba.njit
    def draw(seed):
        if seed >= 0:
            np.random.seed(seed)
        return np.random.normal()  # which draws two, and keeps one

    return draw


def in_opencv():
    return cv2.randn(np.zeros(3, np.float32), 0, 1).sum().item()


def draws_from_native_generators():
    in_numba()(1), cv2.setRNGSeed(2), LIBC.srand(3)
    drawn = []
    return {"drawn": drawn}, lambda i: drawn.append((in_numba()(-1), in_opencv(), LIBC.rand())), lambda: drawn


def remaking(make, use):
    """Return a program in which an object of the set-up and one that the loop makes are each replaced in turn."""
    loop = Loop(first=make(), made=[], seen=[])

    def step(i):
        if i % 3 == 1:
            loop.first, loop.made = make(), [make()]
        loop.seen += (float(use(one)) for one in (loop.first, *loop.made))

    return {"loop": loop}, step, lambda: loop.seen


def plans_with_splines():
    return remaking(lambda: scipy.interpolate.CubicSpline([0, 1, 2], np.random.rand(3)), lambda spline: spline(0.5))


def searches_for_novelty():
    return remaking(lambda: scipy.spatial.KDTree(np.random.rand(40, 2)), lambda tree: tree.query([0, 0])[0])


def samples_from_posteriors():
    return remaking(lambda: scipy.stats.beta(2, np.random.rand()), lambda posterior: posterior.rvs() + np.random.rand())


def holds_the_global_generators():
    def make():
        return np.random.rand, random.random, torch.default_generator

    def use(held):
        own = held[0]() + held[1]() + torch.rand(1, generator=held[2])
        return own + np.random.rand() + random.random() + torch.rand(1)

    return remaking(make, use)


def refills_a_tree_that_a_closure_holds():
    tree, seen = scipy.spatial.cKDTree(np.random.rand(5, 2)), []

    def distance():
        return tree.query([0, 0])[0]

    def step(i):
        seen.append(distance())
        tree.__init__(np.random.rand(5 + i, 2))

    return {"loop": Loop(seen=seen, distance=distance)}, step, lambda: seen


def with_a_target(*, begins_tied, ties_at=(), unties_at=()):
    online = torch.nn.Linear(2, 1)
    target, optimizer = copy.deepcopy(online), torch.optim.SGD(online.parameters(), 0.1)

    def assign(data):
        for ours, theirs in zip(target.parameters(), online.parameters(), strict=True):
            ours.data = data(ours.data, theirs.data)

    def step(i):
        inputs = torch.randn(4, 2)
        optimizer.zero_grad()
        (online(inputs) - 0.5 * target(inputs).detach() - 1).square().mean().backward()
        optimizer.step()
        if i in ties_at or i in unties_at:
            assign(lambda ours, theirs: theirs if i in ties_at else (ours + theirs) / 2)

    if begins_tied:
        assign(lambda ours, theirs: theirs)
    return {"target": target, "online": online, "optimizer": optimizer}, step, lambda: target.state_dict()


def ties_its_target():
    return with_a_target(begins_tied=False, ties_at=[1])


def unties_its_target():
    return with_a_target(begins_tied=True, unties_at=[1, 6])


def ties_its_target_for_a_while():
    return with_a_target(begins_tied=False, ties_at=[0, 6], unties_at=[4])


@each_schedule
@cases(
    [
        *(draws_from_native_generators, holds_the_global_generators, plans_with_splines, samples_from_posteriors),
        *(searches_for_novelty, refills_a_tree_that_a_closure_holds),
        *(ties_its_target, unties_its_target, ties_its_target_for_a_while),
    ]
)
def test_it_resumes_exactly(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


class Forgetful:
    def __getstate__(self):
        return {}

    def __setstate__(self, state):
        self.shape = abs


def test_other_code_in_the_place_of_what_is_lost_closes_no_gap(tmp_path):
    def program():
        made = []

        def step(i):
            made.append(Forgetful())
            made[-1].shape = eval("lambda x: x", {})

        return {"made": made}, step, list

    run(program, tmp_path, 1)
    assert "made.0.shape" in run(program, tmp_path, 1)[1].inexact[0]


def test_a_container_of_numbas_that_only_code_holds_is_a_gap(tmp_path):
    class Counter:
        visits = numba.typed.List()

    def program():
        return {"counter": Counter()}, lambda i: None, list

    run(program, tmp_path, 1)
    assert "visits" in run(program, tmp_path, 1)[1].inexact[0]


def test_a_load_builds_a_native_object_only_if_asked_to(tmp_path):
    savegame.save(tmp_path / "tree", {"tree": scipy.spatial.cKDTree(np.eye(2))})
    assert type(savegame.load(tmp_path / "tree")["tree"]) is dict
    assert savegame.load(tmp_path / "tree", types=[scipy.spatial.cKDTree])["tree"].query([0, 1]) == (0, 1)


def test_check_is_not_misled_by_addresses_in_native_state():
    result = savegame.check_resume(
        lambda: start(searches_for_novelty), lambda built: built[1](1), state=lambda built: built[0]
    )
    assert result.summary.startswith("Exact:"), result


def test_saving_moves_no_generator(tmp_path):
    def draws(save):
        _, step, show = draws_from_native_generators()
        for i in range(40):  # more than C's generator has words
            step(i), save(i)
        return show()

    with savegame.Checkpointer(tmp_path, {"nothing": []}, every=None) as ckpt:
        assert draws(lambda i: i % 13 or ckpt.save(i)) == draws(lambda i: None)


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return in_opencv()


@pytest.mark.usefixtures("forked_workers")
def test_a_loaders_worker_keeps_its_native_generators(tmp_path):
    def run(directory, stop):
        cv2.setRNGSeed(4)
        batches, drawn = savegame.Batches(torch.utils.data.DataLoader(Noise(), num_workers=1)), []
        with savegame.Checkpointer(tmp_path / directory, {"batches": batches, "drawn": drawn}) as ckpt:
            drawn += (next(batches).item() for _ in range(ckpt.resume(), stop))
            ckpt.save(stop)
        return drawn

    run("resumed", 3)
    assert run("resumed", 6) == run("straight", 6)
