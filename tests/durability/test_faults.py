"""Errors from the operating system at every operation."""

import errno
import itertools
import os
import threading

import numpy as np
import pytest

import savegame
from savegame.snapshot import units
from savegame.store import durable
from tests.durability import mounts
from tests.durability.workload import Alerts, leftovers, noise, resumed

FULL = (errno.ENOSPC, errno.EDQUOT)


class Fault:
    """A hook that fails the operation with this number: "once", "afterwards" (it is done, and fails), or "for good"."""

    def __init__(self, number, code, manner):
        self.number, self.code, self.manner = number, code, manner
        self.hit = None  # the operation's name
        self._count = itertools.count()

    def __call__(self, name, perform, *arguments):
        count = next(self._count)
        if count < self.number or (count > self.number and self.manner != "for good"):
            return perform(*arguments)
        self.hit = self.hit or name
        if name == "fsync":  # the kernel drops the pages, and a second fsync would report success
            size = os.fstat(arguments[0]).st_size
            os.pwrite(arguments[0], bytes(size), 0)
        elif name == "close" or (self.manner == "afterwards" and name not in ("create", "open_read", "open_lock")):
            perform(*arguments)
        raise OSError(self.code, os.strerror(self.code))


def faults(code, manner):
    """One for each operation, until one is numbered past the last."""
    for number in itertools.count():
        yield (fault := Fault(number, code, manner))
        if not fault.hit:
            assert number > 20
            return


KINDS = [
    (errno.ENOSPC, "once"),
    (errno.EDQUOT, "for good"),
    (errno.EIO, "once"),
    (errno.EIO, "afterwards"),
    (errno.EIO, "for good"),
    (errno.EACCES, "once"),
]
each_kind = pytest.mark.parametrize(("code", "manner"), KINDS, ids=[f"{errno.errorcode[c]} {m}" for c, m in KINDS])


def passes(code, manner):
    return code not in FULL and manner != "for good"


@each_kind
def test_a_fault_at_every_operation_of_a_save(seam, tmp_path, code, manner):
    alerts, failures, descriptors = Alerts(), 0, len(os.listdir("/dev/fd"))
    work, ckpt = resumed(tmp_path, keep_last=1, listeners=[alerts])
    with ckpt:
        for _ in range(7):  # until the ring is full, and saves are alike
            work.save_next(ckpt)
        for fault in faults(code, manner):
            good, seam.hook = work.step, fault
            del seam.pauses[:], alerts[:]
            try:
                work.save_next(ckpt)
                good = work.step
            except savegame.SaveFailedError as error:
                failures += 1
                assert not passes(code, manner), (fault.hit, error)
                assert os.strerror(code) in str(error)
                assert code not in FULL or "The save needs up to" in str(error)
                assert "save_failed" in dict(alerts)
                assert manner == "for good" or not leftovers(tmp_path)
            seam.hook = None
            assert not (code in FULL and seam.pauses), "a full disk does not pass by waiting"
            assert len(seam.pauses) <= 8 * len(durable.RETRY_DELAYS)
            assert not (passes(code, manner) and alerts), (fault.hit, alerts)
            steps = work.check_run(tmp_path)
            assert good in steps
            if good != work.step or alerts:
                work.save_next(ckpt)
                assert work.check_run(tmp_path)[-1] == work.step
                assert "ring" not in dict(alerts)
                work.save_next(ckpt)  # so that the Ring is trusted again when the next fault comes
            assert not leftovers(tmp_path), fault.hit
    print(f"{fault.number} operations, {failures} failed saves")
    assert passes(code, manner) or failures > 20
    assert len(os.listdir("/dev/fd")) <= descriptors


@each_kind
def test_a_fault_at_every_operation_of_a_resume(seam, tmp_path, code, manner):
    work, ckpt = resumed(tmp_path, keep_last=1)
    with ckpt:
        work.save_next(ckpt)
        savegame.Run(tmp_path).latest.pin()
    for fault in faults(code, manner):
        seam.hook = fault
        try:
            work, ckpt = resumed(tmp_path)
            ckpt.close()
            assert work.step == 1, "it must never start afresh"
        except (savegame.SavegameError, OSError):
            assert not passes(code, manner), fault.hit
    seam.hook = None
    assert work.check_run(tmp_path) == [1]


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize(("code", "manner"), KINDS[:1] + KINDS[3:5], ids=["full", "unconfirmed", "broken"])
def test_a_fault_at_every_operation_of_an_overwrite(seam, tmp_path, monkeypatch, code, manner, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("savegame.store.fs.exchange", lambda *paths: os.close(-1))
    monkeypatch.setattr(durable, "_DIRECT_FROM_BYTES", 4096)
    path = tmp_path / "model"
    savegame.save(path, {"w": np.arange(1100), "n": 0})
    good = 0
    for fault in faults(code, manner):
        seam.hook, number = fault, fault.number + 1
        try:
            savegame.save(path, {"w": np.arange(1100) + number, "n": number}, overwrite=True)
            allowed = [number]
        except savegame.SaveFailedError:
            assert not passes(code, manner), fault.hit
            allowed = [good, number] if manner == "for good" else [good]
        seam.hook = None
        found = savegame.load(path)
        good = found["n"]
        assert good in allowed and np.array_equal(found["w"], np.arange(1100) + good)
        savegame.save(path, found, overwrite=True)
        assert os.listdir(tmp_path) == ["model"], fault.hit


@pytest.mark.parametrize("most", [1000, 4096, 100_000])
def test_short_writes(seam, tmp_path, monkeypatch, most):
    monkeypatch.setattr(units, "MIN_PART_BYTES", 512 << 10)  # large enough for direct I/O

    def hook(name, perform, *arguments):
        return perform(arguments[0], arguments[1][:most]) if name == "write" else perform(*arguments)

    seam.hook = hook
    state = {"policy": {"large": noise(100_000, 0), "small": noise(300, 1)}}
    savegame.save(tmp_path / "model", state).verify()
    work, ckpt = resumed(tmp_path / "run", 512 << 10)
    with ckpt:
        work.save_next(ckpt)
    assert work.check_run(tmp_path / "run") == [1]


def test_a_write_that_makes_no_progress_is_an_error(seam, tmp_path):
    seam.hook = lambda name, perform, *arguments: 0 if name == "write" else perform(*arguments)
    with pytest.raises(savegame.SaveFailedError, match="nothing was written"):
        savegame.save(tmp_path / "model", {"a": 1})


def test_retries_back_off_and_leave_the_training_thread_alone(seam, tmp_path, monkeypatch):
    work, ckpt = resumed(tmp_path)
    pauses = []
    monkeypatch.setattr(durable.time, "sleep", lambda seconds: pauses.append((seconds, threading.current_thread())))
    with ckpt:
        work.save_next(ckpt)
        seam.refuse(errno.EIO, "fsync")
        with pytest.raises(savegame.SaveFailedError, match="Input/output error"):
            work.save_next(ckpt)
    assert [seconds for seconds, _ in pauses] == [0.02, 0.1, 0.4, 1.5]
    assert threading.current_thread() not in [thread for _, thread in pauses]


@pytest.mark.parametrize("call", ["step", "save", "wait", "close"])
def test_the_error_reaches_whichever_call_comes_next(seam, tmp_path, call):
    _, ckpt = resumed(tmp_path)
    seam.refuse(errno.ENOSPC, "write")
    ckpt.save(1)
    ckpt._pipeline.wait()
    with pytest.raises(savegame.SaveFailedError, match="step 1"):
        getattr(ckpt, call)(*([2] if call in ("step", "save") else []))
    ckpt.close()


def test_a_failed_save_that_streams_from_the_training_thread(seam, tmp_path):
    work, ckpt = resumed(tmp_path, staging_bytes=0, on_error="warn")
    with ckpt:
        work.save_next(ckpt)
        seam.refuse(errno.ENOSPC, "write", when=lambda fd, data: len(data) > 8000)
        work.save_next(ckpt)
        assert work.check_run(tmp_path) == [1] and not leftovers(tmp_path)
        seam.hook = None
        work.save_next(ckpt)
    assert work.check_run(tmp_path) == [1, 3]


def test_one_checkpoint_that_cannot_be_deleted_does_not_keep_the_others(seam, tmp_path):
    alerts = Alerts()
    work, ckpt = resumed(tmp_path, keep_last=1, listeners=[alerts])
    seam.refuse(errno.EBUSY, "rename", when=lambda source, target: source.name.endswith("c0001"))
    with ckpt:
        for _ in range(4):
            work.save_next(ckpt)
        assert work.check_run(tmp_path) == [1, 4] and "busy" in dict(alerts)["retention"]
        seam.hook = None
    assert work.check_run(tmp_path) == [4]


def test_a_mark_can_be_taken_away_on_a_full_disk(seam, tmp_path):
    work, ckpt = resumed(tmp_path, keep_last=1)
    with ckpt:
        work.save_next(ckpt)
        first = savegame.Run(tmp_path).latest
        first.pin()
        work.save_next(ckpt)
        work.save_next(ckpt)
        seam.refuse(errno.ENOSPC, "write")
        first.unpin()
    assert work.check_run(tmp_path) == [3]


def test_running_out_of_descriptors_is_not_taken_for_damage(seam, tmp_path):
    work, ckpt = resumed(tmp_path)
    with ckpt:
        work.save_next(ckpt)
        work.save_next(ckpt)
    seam.refuse(errno.EMFILE, "open_read", when=lambda path: "c0002/policy" in str(path))
    with pytest.raises(savegame.SavegameError, match="cannot be read now: Too many open files"):
        resumed(tmp_path)


def test_keep_one_and_a_real_disk_fills_during_the_second_save(tmp_path):
    disk, weights = tmp_path / "disk", noise(3 << 17, 5).copy()
    try:
        with mounts.tmpfs(disk, "5m") as remount:
            with savegame.Checkpointer(disk / "run", {"weights": weights}, keep_last=1) as ckpt:
                ckpt.save(1)
                weights += np.uint64(1)
                ckpt.save(2)
                with pytest.raises(savegame.SaveFailedError, match=r"No space.*up to 3.1\d MB.* has 2.\d+ MB free"):
                    ckpt.wait()
                assert not leftovers(disk / "run")
                assert np.array_equal(savegame.load(disk / "run", "weights"), noise(3 << 17, 5))
            with pytest.raises(OSError, match="No space"):
                (disk / "filler").write_bytes(bytes(5 << 20))
            with savegame.Checkpointer(disk / "run", {"weights": weights}, keep_last=1) as ckpt:
                assert ckpt.resume() == 1, "a resume needs no free space"
                remount("size=16m")
                weights += np.uint64(1)
                ckpt.save(2)
            assert [one.step for one in savegame.Run(disk / "run").checkpoints] == [2]
            assert np.array_equal(savegame.load(disk / "run", "weights"), weights)
    except mounts.Unavailable as reason:
        pytest.skip(str(reason))
