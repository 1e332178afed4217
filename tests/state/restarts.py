"""Runs a program straight and with restarts. A program returns its `state`, its step, and what shows its result."""

import copy
import random

import numpy as np
import pytest
import torch

import savegame
from tests.support import assert_same

STEPS = 8
# Where each process stops, and the step to which the last one then rolls back.
SCHEDULES = {"once": ((3, STEPS), None), "twice": ((2, 5, STEPS), None), "rollback": ((1, 6, STEPS), 1)}
SCHEDULES |= {"rollback-without-restart": ((STEPS,), 3)}
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def cases(programs):
    return pytest.mark.parametrize("program", programs, ids=lambda program: program.__name__)


def start(program):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return program()


def straight(program):
    _, step, show = start(program)
    for index in range(STEPS):
        step(index)
    return show()


def run(program, directory, stop, *, back_to=None, **options):
    """One process. Returns the program's result, and the report of the last restore."""
    state, step, show = start(program)
    with savegame.Checkpointer(directory, state, every=None, keep_last=None) as ckpt:
        for index in range(ckpt.resume(**options), stop):
            step(index)
            if index + 1 in (back_to, stop):
                ckpt.save(index + 1)
        if back_to is not None:
            assert ckpt.resumed is None or ckpt.resumed.exact, ckpt.resumed
            for index in range(ckpt.rollback(back_to), stop):
                step(index)
    return copy.deepcopy(show()), ckpt.resumed


def assert_resumes_exactly(program, directory, schedule):
    stops, back_to = SCHEDULES[schedule]
    for stop in stops:
        result, resumed = run(program, directory, stop, back_to=back_to if stop == STEPS else None)
        assert resumed is None or resumed.exact, resumed
    assert_same(result, straight(program))
