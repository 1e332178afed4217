"""A training state that is a function of its step, so that any checkpoint can be checked without a record of it."""

import re
from functools import lru_cache

import numpy as np

import savegame

PART_BYTES = 8192  # small, but the global generators still share one file
LEFTOVER = re.compile(r"\.(writing|deleting|saving)-")


@lru_cache(maxsize=16)
def noise(count, seed):
    return np.random.default_rng(seed).integers(1, 1 << 63, count, np.uint64)


class Workload:
    """It has a file of each sort: rewritten, linked, compressed, all zero at first, and covered by a Ring.

    An array of `part_bytes` fills one part. The default suits the `seam` fixture.
    """

    def __init__(self, step=0, part_bytes=PART_BYTES):
        self.words = part_bytes // 8
        self.rows_per_step = self.words // 2 + 1
        self.values = self.at(step)
        ring = savegame.Ring(self.values["replay"], written=lambda: self.step * self.rows_per_step)
        self.state = {**self.values, "replay": ring}

    @property
    def step(self):
        return self.values["progress"]["step"]

    def at(self, step):
        capacity, written = 3 * self.words, step * self.rows_per_step
        last_row = written - 1 - (written - 1 - np.arange(capacity)) % capacity  # that went to each index
        numbers = np.maximum(last_row + 1, 0).astype(np.uint64)
        return {
            "policy": {"weight": noise(self.words * 3 // 4, 1) + np.uint64(step), "bias": np.full(3, step)},
            "frozen": noise(2 * self.words, 2).copy(),
            "replay": {
                "obs": (numbers + np.uint64(self.rows_per_step - 1)) // np.uint64(self.rows_per_step),
                "reward": numbers * noise(capacity, 3),
            },
            "progress": {"step": step},
        }

    def move_to(self, step):
        target = self.at(step)
        for name in ("policy", "replay"):
            for key, array in target[name].items():
                self.values[name][key][:] = array
        self.values["progress"]["step"] = step

    def save_next(self, ckpt, **options):
        self.move_to(self.step + 1)
        ckpt.save(self.step, **options)
        ckpt.wait()

    def spoil(self):
        """So that whatever a resume fails to restore shows."""
        for array in _arrays(self.values):
            array[:] = 12345
        return self

    def check(self, values, step):
        """Raise unless `values` are the state at `step`, with nothing from any other."""
        expected = self.at(step)
        assert values["progress"] == {"step": step}, f"{values['progress']} in the checkpoint of step {step}"
        for found, right in zip(_arrays(values), _arrays(expected), strict=True):
            assert found.dtype == right.dtype and np.array_equal(found, right), f"wrong values at step {step}"

    def check_run(self, directory):
        """Raise unless every checkpoint that a reader can see is whole. Returns their steps."""
        checkpoints = savegame.Run(directory).checkpoints
        assert [one.path for one in checkpoints] == sorted(directory.glob("step-*"), key=_commit)
        for checkpoint in checkpoints:
            self.check(checkpoint.load(), checkpoint.step)
        return [checkpoint.step for checkpoint in checkpoints]


def _arrays(values):
    return [*values["policy"].values(), values["frozen"], *values["replay"].values()]


def leftovers(directory):
    folders = [folder for folder in (directory, directory / "marks") if folder.is_dir()]
    return [path.name for folder in folders for path in folder.iterdir() if LEFTOVER.match(path.name)]


def resumed(directory, part_bytes=PART_BYTES, **options):
    """What a restarted script does. Returns its workload, which is checked, and its open Checkpointer."""
    work = Workload(part_bytes=part_bytes)
    ckpt = savegame.Checkpointer(directory, work.state, every=None, **options)
    try:
        if any(ckpt.directory.glob("step-*")):
            work.spoil()
        work.check(work.values, ckpt.resume())
    except BaseException:
        ckpt.close()
        raise
    return work, ckpt


class Alerts(list):
    """A listener that keeps (kind, message) of each alert."""

    def alert(self, alert):
        self.append((alert.kind, alert.message))


def _commit(path):
    return int(path.name.rpartition("-c")[2])
