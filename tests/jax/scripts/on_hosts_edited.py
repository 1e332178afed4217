"""The training of on_hosts.py, with lines that save it: `on_hosts_edited.py checkpointer|resumable DIRECTORY`.

With STOP, `resumable` ends after that many steps and shows the state before each.
"""

import os
import sys

import savegame  # before JAX, whose shutdown at exit then comes before savegame's own last work

# isort: split
from on_hosts import STEPS, begin, observe, show, train

how, directory = sys.argv[1:]


def with_a_checkpointer(carry, rng):
    ckpt = savegame.Checkpointer(directory, {"carry": carry, "rng": rng}, every=4, total=STEPS)  # it is never closed
    for step in range(ckpt.resume(), STEPS):
        carry.update(train(carry, observe(rng)))
        ckpt.step(step + 1)
    return carry


def with_resumable(carry, rng):
    count = 0
    for step in savegame.resumable(range(int(os.environ.get("STOP", STEPS))), directory, every=4):
        assert count == step
        if "STOP" in os.environ:
            show("before", carry)
        carry, count = train(carry, observe(rng)), count + 1
    return carry


show("end", {"checkpointer": with_a_checkpointer, "resumable": with_resumable}[how](*begin()))
