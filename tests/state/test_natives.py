"""The state that native libraries keep: their global generators, and their objects."""

import ctypes
import functools

import cv2
import numba
import numpy as np
import pytest
import torch

import savegame
from tests.state.restarts import assert_resumes_exactly, cases, each_schedule

LIBC = ctypes.CDLL(None)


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


@each_schedule
@cases([draws_from_native_generators])
def test_it_resumes_exactly(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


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
