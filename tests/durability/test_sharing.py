"""One writer, any number of readers."""

import errno
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import savegame
from savegame.run import stored
from savegame.store import locks
from tests.durability.workload import Workload, leftovers, resumed
from tests.support import script_environment

WRITER = """
import os, sys
from tests.durability.workload import resumed
work, ckpt = resumed(sys.argv[1])
work.save_next(ckpt)
if not os.fork():  # an env worker, which outlives the trainer and answers for as long as it is asked
    print("forked", flush=True)
    for line in sys.stdin:
        print("alive", flush=True)
    os._exit(0)
os.wait()
"""
SAVER = """
import sys
import numpy as np, savegame
from savegame.store import fs
def stop(*paths):
    print("written", flush=True)
    sys.stdin.read()
fs.rename = stop
savegame.save(sys.argv[1], {"weights": np.arange(9)})
"""


@contextmanager
def running(code, path, ready):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], text=True, env=script_environment(), **pipes) as child:
        try:
            assert child.stdout.readline() == f"{ready}\n"
            yield child
        finally:
            child.kill()


def test_a_second_writer_is_refused_by_name_until_the_first_is_killed_though_its_workers_live(tmp_path):
    with running(WRITER, tmp_path, "forked") as writer:
        with pytest.raises(savegame.RunLockedError, match=f"process {writer.pid} on {socket.gethostname()}"):
            resumed(tmp_path)
        assert locks.has_writer(tmp_path) and Workload().check_run(tmp_path) == [1]
        writer.send_signal(signal.SIGKILL)
        writer.wait()
        assert not locks.has_writer(tmp_path)
        work, ckpt = resumed(tmp_path)
        with ckpt:
            work.save_next(ckpt)
        print(file=writer.stdin, flush=True)
        assert writer.stdout.readline() == "alive\n"
    assert work.check_run(tmp_path) == [1, 2]


def test_what_a_killed_save_left_goes_at_the_next_save_there_and_not_while_it_lives(tmp_path):
    with running(SAVER, tmp_path / "first", "written"):
        theirs = leftovers(tmp_path)
        savegame.save(tmp_path / "second", [2])
        assert len(theirs) == 2 and sorted(leftovers(tmp_path)) == sorted(theirs)
    savegame.save(tmp_path / "third", [3])
    assert sorted(os.listdir(tmp_path)) == ["second", "third"]


def test_the_save_of_another_host_is_left_alone_for_a_day(tmp_path):
    folder = tmp_path / ".saving-00000000-0123456789ab"
    folder.mkdir()
    (lock := folder.with_name(f"{folder.name}.lock")).touch()
    savegame.save(tmp_path / "model", [1])
    assert folder.exists()
    os.utime(lock, (0, 0))
    savegame.save(tmp_path / "model", [1], overwrite=True)
    assert os.listdir(tmp_path) == ["model"]


def test_a_new_writer_reclaims_only_what_is_savegames(seam, tmp_path):
    ours = [".writing-0123456789ab/a", ".deleting-0123456789ab/b/c", "marks/.writing-0123456789ab"]
    theirs = [".writing-notes/a", "videos/a.mp4", "step-by-step/manifest.json"]
    for name in ours + theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    savegame.Checkpointer(tmp_path, {"a": {}}).close()
    assert [name for name in ours + theirs if (tmp_path / name).exists()] == theirs


def test_without_file_locks_the_threads_of_one_process_still_take_turns(seam, tmp_path):
    seam.refuse(errno.ENOLCK, "try_lock")
    first, second = locks.FileLock(tmp_path / "lock"), locks.FileLock(tmp_path / "lock")
    assert first.acquire(0) and not second.acquire(0)
    first.release()
    assert second.acquire(0)
    second.release()


def overtaken(seam, read, write):
    """The results of `read` when `write` happens before its first operation, before its second, and so on."""
    number = countdown = 0
    reader = threading.current_thread()

    def hook(name, perform, *arguments):
        nonlocal countdown
        if threading.current_thread() is reader and (countdown := countdown - 1) == 0:
            seam.hook = None
            write()
        return perform(*arguments)

    while countdown <= 0:
        number = countdown = number + 1
        seam.hook = hook
        result = read()
        seam.hook = None
        yield result
    assert number > 3


def test_readers_work_while_retention_deletes(seam, tmp_path):
    work, ckpt = resumed(tmp_path, keep_last=1)

    def write():
        work.save_next(ckpt, score=work.step)

    def load_one_in_particular():
        with suppress(savegame.CheckpointNotFoundError):  # and never an error that speaks of damage
            checkpoint = savegame.Run(tmp_path).latest
            checkpoint.verify()
            work.check(checkpoint.load(), checkpoint.step)

    with ckpt:
        write()
        for values in overtaken(seam, lambda: savegame.load(tmp_path), write):
            assert values["progress"]["step"] >= work.step - 1
            work.check(values, values["progress"]["step"])
        assert all(overtaken(seam, lambda: savegame.Run(tmp_path).best, write))
        list(overtaken(seam, load_one_in_particular, write))


def test_a_listing_that_shows_neither_the_old_checkpoint_nor_the_new(seam, tmp_path):
    work, ckpt = resumed(tmp_path, keep_last=1)
    with ckpt:
        work.save_next(ckpt)

    def miss_once(name, perform, *arguments):
        seam.hook = None if name == "scan" else miss_once
        return [] if name == "scan" else perform(*arguments)

    seam.hook = miss_once
    assert savegame.Run(tmp_path).latest.step == 1


def test_a_load_while_the_checkpoint_is_overwritten(seam, tmp_path):
    work = Workload()

    def write():
        work.move_to(work.step + 1)
        savegame.save(tmp_path / "model", work.values, overwrite=True)

    write()
    for values in overtaken(seam, lambda: savegame.load(tmp_path / "model"), write):
        work.check(values, values["progress"]["step"])


def test_marks_count_however_many_change_at_once_and_however_they_arrive(seam, tmp_path):
    work, ckpt = resumed(tmp_path, keep_last=1, keep_every=1000)
    run = savegame.Run(tmp_path)
    with ckpt:
        for _ in range(3):
            work.save_next(ckpt, hold=True)
        run.at(1).set_score(9)
        for score in range(-200, 0):  # more than the journal holds
            run.at(2).set_score(score)
        work.save_next(ckpt)
        assert work.check_run(tmp_path) == [1, 3, 4]
        (tmp_path / "marks" / f"{stored(run.at(4)).key}.pin").touch()
        work.save_next(ckpt)
        assert work.check_run(tmp_path) == [1, 3, 4, 5]
        run.at(4).set_score(5)
        work.save_next(ckpt)
        run.at(1).set_score(1)  # the pinned one is the best now
        work.save_next(ckpt)
        assert work.check_run(tmp_path) == [3, 4, 7]
    assert len(list(tmp_path.glob("marks/c*"))) == 2
