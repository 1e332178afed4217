"""Random programs end as their straight runs do, however they share and rebind, and none is refused."""

import os
import random

import pytest

import savegame
from savegame.arrays import bulk
from savegame.state.capturing import storage
from tests.state.programs import Program

STEPS = 8
COUNT = int(os.environ.get("PROGRAMS", 200))


def run(seed, directory, stop, *, rolls_back=False):
    program = Program(seed)
    program.start()
    with savegame.Checkpointer(directory, program.state, every=None, keep_last=None) as ckpt:
        first = ckpt.resume()
        assert ckpt.resumed is None or ckpt.resumed.exact
        for step in range(first, stop):
            program.step(step)
            if step % 3 == 0 or step == stop - 1:
                ckpt.save(step + 1)
        if rolls_back:
            for step in range(ckpt.rollback(4), stop):
                program.step(step)
    return program.result()


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_program_that_is_restarted_ends_as_a_straight_one(tmp_path, tiny_parts, monkeypatch, seed):
    if seed % 10:  # the others have sequences on both sides of the real threshold, and take longer
        monkeypatch.setattr(bulk, "MANY", 5)
        monkeypatch.setattr(storage, "_STACKED_FROM", 5)
    straight = Program(seed)
    straight.start()
    for step in range(STEPS):
        straight.step(step)
    for stop in sorted(random.Random(seed).sample(range(1, STEPS), 1 + seed % 2)):
        run(seed, tmp_path, stop)
    assert run(seed, tmp_path, STEPS, rolls_back=seed % 3 == 0) == straight.result()
