"""Kills a saving process, or cuts the power under it, and checks what is left."""

import logging
import os
import random
import select
import signal
import time
import traceback
from collections import Counter
from contextlib import contextmanager

import savegame
from savegame.snapshot import planning
from savegame.store import fs, parallel
from tests.durability import mounts
from tests.durability.workload import Workload, leftovers, resumed

PART_BYTES = 512 << 10  # with the store's real thresholds, and large enough for direct I/O
_PATIENCE_SECONDS = 120


def _train(directory, rng, tell, syncs):
    if not syncs:
        fs.fsync = fs.sync_directory = lambda target: None
    if rng.random() < 0.5:  # as a large buffer is saved to a slow filesystem: in subfolders, with many calls in flight
        planning.FILES_IN_ONE_FOLDER, parallel.GRACE_SECONDS = 3, -1
    # With little staging memory, a save is written partly on this thread.
    options = {"keep_last": rng.choice([1, 1, 2]), "staging_bytes": rng.choice([None, None, PART_BYTES * 2])}
    work, ckpt = resumed(directory, PART_BYTES, **options)
    assert not leftovers(directory)
    assert ckpt.resumed is None or not ckpt.resumed.passed_over
    while True:
        work.move_to(work.step + 1)
        ckpt.save(work.step, score=work.step if rng.random() < 0.2 else None)
        if rng.random() < 0.7:  # otherwise the state moves on while the save is written
            ckpt.wait()
            tell(f"{work.step}\n")


class Victim:
    """A forked process that saves as fast as it can, and tells each step that `wait()` has confirmed."""

    def __init__(self, directory, rng, syncs):
        self.confirmed = []
        self._text = b""
        self._pipe, theirs = os.pipe()
        seed = rng.random()
        self._pid = os.fork()
        if not self._pid:
            try:
                os.close(self._pipe)  # so that it ends if its parent does
                logging.disable()
                _train(directory, random.Random(seed), lambda text: os.write(theirs, text.encode()), syncs)
            except BaseException:
                os.write(theirs, f"!{traceback.format_exc()}".encode())
            finally:
                os._exit(1)
        os.close(theirs)

    @property
    def failure(self):
        return self._text.partition(b"!")[2].decode()

    def _listen(self):
        assert select.select([self._pipe], [], [], _PATIENCE_SECONDS)[0], "the saving process hangs"
        self._text += (more := os.read(self._pipe, 1 << 16))
        self.confirmed = [int(line) for line in self._text.partition(b"!")[0].split()]
        return bool(more)

    def await_confirmations(self, count):
        while len(self.confirmed) < count:
            assert self._listen(), f"the saving process failed:\n{self.failure}"

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        while self._listen():
            pass
        os.close(self._pipe)


class Torturer:
    def __init__(self, directory, seed, syncs=True):
        self.directory, self.rng, self.syncs = directory, random.Random(seed), syncs
        self.tally = Counter()
        self._floor = 0  # the newest step that was confirmed
        self._save_seconds = 0.05  # follows the machine, so that moments are spread over a save however slow it is

    @contextmanager
    def at_a_random_moment(self, confirmations):
        started, victim = time.monotonic(), Victim(self.directory, self.rng, self.syncs)
        try:
            victim.await_confirmations(confirmations)
            if confirmations:
                self._save_seconds += ((time.monotonic() - started) / (confirmations + 1) - self._save_seconds) / 4
            # Just after a confirmation is when a missing sync shows. Without one, the moment is in the start-up.
            if not confirmations or self.rng.random() < 0.8:
                time.sleep(self.rng.uniform(0, 1.5 * self._save_seconds))
            yield victim
        finally:
            victim.kill()
        self.tally["confirmed saves"] += len(victim.confirmed)
        self._floor = max([self._floor, *victim.confirmed])

    def inspect(self):
        exists = self.directory.exists()
        steps = Workload(part_bytes=PART_BYTES).check_run(self.directory) if exists else []
        newest = steps[-1] if steps else 0
        assert newest >= self._floor, f"step {self._floor} was confirmed, and the run has {steps}"
        for kind in {name.partition("-")[0] for name in leftovers(self.directory)}:
            self.tally[{".writing": "caught writing", ".deleting": "caught deleting"}[kind]] += 1
        if self.rng.random() < 0.5:  # otherwise the next victim has to clean up, and may be killed at that
            work, ckpt = resumed(self.directory, PART_BYTES)
            ckpt.close()
            assert work.step == newest and not leftovers(self.directory)


def kills(folder, count, seed):
    torturer = Torturer(folder / "killed", seed)
    for _ in range(count):
        with torturer.at_a_random_moment(torturer.rng.choice([0, 1, 1, 1, 2])) as victim:
            pass
        assert not victim.failure, victim.failure
        torturer.inspect()
    return {"kills": count, **torturer.tally}


def _cut(disk, torturer):
    with torturer.at_a_random_moment(torturer.rng.choice([1, 1, 2, 3])) as victim:
        disk.cut_power()
    assert not victim.failure or "SaveFailedError" in victim.failure, victim.failure
    disk.reboot()


def power_cuts(folder, count, seed):
    """Afterwards one more cut is made with the syncs taken out, to show that this rig can lose data at all."""
    with mounts.loop_ext4(folder) as disk:
        torturer = Torturer(disk.path / "runs" / "cut", seed)
        for _ in range(count):
            _cut(disk, torturer)
            torturer.inspect()
        for attempt in range(1, 11):  # the kernel's own timer may happen to save the data
            control = Torturer(disk.path / f"unsynced-{attempt}", seed, syncs=False)
            _cut(disk, control)
            try:
                logging.disable()
                control.inspect()
            except (AssertionError, savegame.SavegameError):
                return {"power cuts": count, **torturer.tally, "cuts until a run without syncs lost data": attempt}
            finally:
                logging.disable(logging.NOTSET)
    raise AssertionError("ten power cuts did no harm to a run without syncs, so this rig proves nothing")
