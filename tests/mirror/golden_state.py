"""What the golden mirrors hold. `python -m tests.mirror.golden_state FOLDER` writes one."""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import savegame

FOLDER = Path(__file__).parent / "golden"


def build(step):
    """Every checkpoint shares the file of `frozen`."""
    frozen = np.frombuffer(random.Random(0).randbytes(256), np.uint8).copy()
    return {"policy": {"w": np.full(3, step / 4)}, "frozen": frozen}


def write(folder):
    """Step 1 is pinned, step 2 is the best by a late score, step 3 is dropped, and step 4 is the newest."""
    folder.mkdir(parents=True)
    state, mirror = build(0), savegame.listeners.Mirror(folder.resolve().as_uri())
    with tempfile.TemporaryDirectory() as directory:
        with savegame.Checkpointer(directory, state, keep_last=1, listeners=[mirror]) as ckpt:
            ckpt.resume()
            random.seed(1), np.random.seed(1)
            for step in (1, 2, 3, 4):
                state["policy"]["w"][:] = step / 4
                ckpt.save(step, score=None if step == 2 else step, hold=step == 2, meta={"step": step})
                ckpt.wait(), mirror.wait(60)
                if step == 1:
                    savegame.Run(directory).latest.pin()
                if step == 2:
                    savegame.Run(directory).latest.set_score(9)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
