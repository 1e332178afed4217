"""Logs that rotate, that span several phases or that lie elsewhere at each start, and files that native code edits."""

import re

import pytest

from tests.files.support import Script


def files_of(script):
    return {
        str(path.relative_to(script.folder)): path.read_bytes()
        for path in script.folder.glob("**/*.log*")
        if "run" not in path.parts
    }


def assert_like_straight(tmp_path, code, kills):
    straight, killed = Script(tmp_path / "straight", code), Script(tmp_path / "killed", code)
    expected = straight.finish().stdout
    said = [killed.kill(step) for step in kills]
    for _ in range(2):
        said.append(killed.finish())
        assert files_of(killed) == files_of(straight)
        assert said[-1].stdout == expected
    assert not [line for one in said for line in one.stderr.splitlines() if ".log" in line or "inexact" in line]
    return killed


PHASES = """
def add(name, *words):
    with open(name, "a") as file:
        print(*words, file=file)

held, appended = open("held.log", "w"), open("appended.log", "a")
print("header", file=held), print("header", file=appended)
add("summary.log", "header")
with open("emptied.log", "w") as file:
    print("header", file=file)
seen = []
for phase in range(3):
    own, shared = open(f"own-{phase}.log", "w"), open("shared.log", "w")
    print("header", file=own), print("header", file=shared)
    for step in savegame.resumable(range(10 * phase, 10 * phase + 10), "run", every=5):
        for file in (held, appended, own, shared):
            print(step, file=file, flush=True)
        add("reopened.log", step)
        if phase == 0:
            add("emptied.log", step), add("first.log", step)
        stop(step)
    for file in (held, appended, own):
        print("end", phase, file=file)
    own.close(), shared.close()
    os.rename("shared.log", f"renamed-{phase}.log") if phase < 2 else None
    add("summary.log", "phase", phase), add("reopened.log", "phase", phase)
    if phase < 2:
        if not os.path.exists("between.log"):
            add("between.log", "header")
        add("between.log", phase)
    seen += [len(open(name).read()) for name in ("reopened.log", "emptied.log", "between.log")]
    if os.environ.get("STOP") == f"after {phase}":
        os.kill(os.getpid(), signal.SIGKILL)
add("result.log", "result")
print(open("reopened.log").read())
"""


@pytest.mark.parametrize(
    "kills", [(12, 27), pytest.param(("after 0", 12, 17, 18, "after 1", 22, "after 2"), marks=pytest.mark.slow)]
)
def test_the_code_between_phases_writes_each_line_once(tmp_path, kills):
    assert_like_straight(tmp_path, PHASES, kills)


def test_the_code_after_a_phase_reads_a_log_as_it_was_then(tmp_path):
    code = """
        def add(text):
            with open("rows.log", "a") as file:
                print(text, file=file)
        for step in savegame.resumable(range(3), "run"):
            add(step)
        add(f"took {time.time()}")
        print(len(open("rows.log").readlines()))
        for late in savegame.resumable(range(3, 9), "run", every=2):
            add(late)
            stop(late)
    """
    script = Script(tmp_path, code)
    script.kill(7)
    before = script.read("rows.log")
    assert script.finish().stdout == "4\n" and script.read("rows.log") == before + b"8\n"
    assert script.cut().count(b"took") == 1


def test_a_finished_run_adds_a_result_only_if_it_is_new(tmp_path):
    code = """
        for step in savegame.resumable(range(3), "run"):
            pass
        for word in ("result", sys.argv[1]):
            with open("results.log", "a") as file:
                print(word, file=file)
    """
    script = Script(tmp_path, code)
    script.finish("1")
    with open(tmp_path / "results.log", "a") as file:
        file.write("of another run\n")
    for word in "122":
        script.finish(word)
    assert script.read("results.log") == b"result\n1\nof another run\nresult\n2\n"


ROTATING = """
import gzip, logging, logging.handlers

def pack(source, target):
    with open(source, "rb") as plain, gzip.GzipFile(target, "wb", mtime=0) as packed:
        packed.write(plain.read())
    os.remove(source)

if not os.path.exists("slow.log"):
    open("slow.log.1", "w").write("last week")
logger = logging.getLogger("train")
logger.setLevel(logging.INFO)
for name, size, count in (("slow.log", 103, 5), ("fast.log", 25, 2), ("packed.log", 60, 3)):
    logger.addHandler(logging.handlers.RotatingFileHandler(name, maxBytes=size, backupCount=count))
logger.handlers[-1].rotator = pack
logger.info("set up")
os.makedirs("old", exist_ok=True)
own = open("own.log", "w")
for step in savegame.resumable(range(40), "run", every=10):
    logger.info("row %03d", step)
    print(step, file=own)
    with open("reopened.log", "a") as file:
        print(step, file=file)
    if step % 3 == 2:
        own.close()
        os.rename("own.log", f"own.log-{step}")
        own = open("own.log", "w")
        os.replace("reopened.log", f"old/{step}.log")
    stop(step)
own.close()
"""


@pytest.mark.parametrize(
    "kills",
    [
        (19, 26),
        pytest.param((8, 19, 14, 26), marks=pytest.mark.slow),
        *(pytest.param((one, one + 11), marks=pytest.mark.slow) for one in range(1, 28, 3)),
    ],
)
def test_logs_that_rotate_end_as_a_straight_runs_do(tmp_path, kills):
    assert_like_straight(tmp_path, ROTATING, kills)


def test_a_log_that_rotates_by_the_clock_has_each_row_once(tmp_path):
    code = """
        import logging, logging.handlers
        handler = logging.handlers.TimedRotatingFileHandler("timed.log", "S")
        handler.namer = lambda name: f"{name}-{time.time_ns()}"
        logger = logging.getLogger("train")
        logger.addHandler(handler)
        if "STOP" not in os.environ:
            handler.rolloverAt = 0  # as if the restart came a day later
        logger.warning("set up")
        for step in savegame.resumable(range(30), "run", every=10):
            if step % 4 == 3:
                handler.rolloverAt = 0
            logger.warning(step)
            stop(step)
    """
    script = Script(tmp_path, code)
    script.kill(16)
    script.finish()
    assert sorted(map(int, re.findall(rb"\d+", b"".join(files_of(script).values())))) == list(range(30))


GAPS = """
import sqlite3
from contextlib import closing
from sqlite3 import connect
import h5py

stamp = time.time_ns()
for name in ("pool", "listed", "written"):
    os.makedirs(f"{name}-{stamp}")
held = open(f"held-{stamp}.log", "w")
if not os.path.exists("data.db"):
    with closing(connect("data.db")) as data, h5py.File("data.h5", "w") as arrays:
        data.execute("create table rows (step)")
loop = savegame.resumable(range(20), "run", every=10)
for step in loop:
    for name, opener in (("rows.db", sqlite3.connect), ("imported.db", connect)):
        with closing(opener(name)) as rows, rows:
            rows.execute("create table if not exists rows (step)")
            rows.execute("insert into rows values (?)", [step])
    with h5py.File("rows.h5", "a") as rows, h5py.File("data.h5"), closing(connect("data.db")) as data:
        rows.attrs["count"] = rows.attrs.get("count", 0) + len(data.execute("select * from rows").fetchall()) + 1
    del rows, data, opener
    np.save(f"pool-{stamp}/{step}.npy", step)
    np.load(f"pool-{stamp}/{step}.npy")
    os.listdir(f"listed-{stamp}")
    np.save(f"listed-{stamp}/{step}.npy", step)
    with open(f"appended-{stamp}.log", "a") as one:
        print(step, file=one), print(step, file=held)
    with open(f"written-{stamp}/rows.log", "a") as other:
        print(step, file=other)
    with open(f"part-{step // 5}.log", "a") as part:
        print(step, file=part)
    for name in (f"appended-{stamp}.log", held.name, part.name):
        open(name).close()
    stop(step)
print(*sorted(os.path.basename(gap.path).partition("-")[0] for gap in loop.resumed.gaps))
"""


def test_what_the_loop_cannot_find_as_it_left_it_is_a_gap(tmp_path):
    script = Script(tmp_path, GAPS)
    script.kill(13)
    assert script.finish().stdout.split() == ["appended", "held", "imported.db", "listed", "pool", "rows.db", "rows.h5"]


def test_the_code_between_phases_does_not_rotate_a_log_again(tmp_path):
    code = """
        import logging, logging.handlers
        os.setxattr = lambda *arguments: None  # without marks, nothing could find the files again
        logger = logging.getLogger("train")
        logger.addHandler(logging.handlers.RotatingFileHandler("rows.log", maxBytes=16, backupCount=9))
        for step in savegame.resumable(range(10, 20), "run", every=5):
            logger.warning(step)
        logger.warning("the second phase")
        for late in savegame.resumable(range(20, 30), "run", every=5):
            logger.warning(late)
            stop(late)
    """
    assert_like_straight(tmp_path, code, [27])


THROUGH_DESCRIPTORS = """
import numpy as np
held, rewritten = open("held.log", "ab"), open("rewritten.log", "wb")
for step in savegame.resumable(range(20), "run", every=5):
    for file in (held, rewritten):
        np.full(3, step).tofile(file)
    with open("arrays.log", "ab") as file:
        np.save(file, np.full(3, step))
    with open("raw.log", "a") as file:
        os.write(file.fileno(), b"%d\\n" % step)
    stop(step)
"""


def test_what_native_code_writes_through_a_logs_descriptor_is_cut_too(tmp_path):
    assert_like_straight(tmp_path, THROUGH_DESCRIPTORS, [12])
