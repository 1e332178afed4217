"""A log that the loop writes ends as a straight run's does."""

import os
import shutil
import subprocess
import sys

import pytest

import savegame
from tests.files.support import Script

# One script with a log of each sort, since a start takes a second.
SET_UP = """
import csv, gzip, logging, pathlib
written, appended = open("written.log", "w"), open("appended.log", "a")
binary, raw = open("binary.log", "wb"), open("raw.log", "ab", buffering=0)
sheet_file = open("sheet.log", "w", newline="", encoding="utf-8-sig")
sheet, status = csv.writer(sheet_file), open("status.log", "w")
sheet.writerow(["step", "value"])
print("step value", file=appended)
logger = logging.getLogger("train")
logger.setLevel(logging.INFO)
for name, mode in (("handler_w.log", "w"), ("handler_a.log", "a")):
    logger.addHandler(logging.FileHandler(name, mode))
logger.addHandler(logging.FileHandler("delayed.log", "a", delay=True))
logger.info("set up")
with open("headed.log", "w") as file:
    file.write("step value\\n")

def write(step, value):
    print(step, value, file=written)
    print(step, value, file=appended, flush=step % 2 == 0)
    binary.write(np.float64(value).tobytes())
    raw.write(b"same\\n")
    sheet.writerow([step, value])
    logger.info("%d %r", step, value)
    status.seek(0)
    status.write(f"{step:4d}")
    status.flush()
    for name in ("reopened.log", "headed.log"):
        with open(name, "a") as file:
            print(step, value, file=file)
    if step >= 12:
        with pathlib.Path("late.log").open("a") as file:
            print(step, file=file)
    with gzip.GzipFile("packed.log", "ab", mtime=0) as file:
        file.write(b"%d\\n" % step)
    pathlib.Path("latest.log").write_text(str(step))

rng = np.random.default_rng(0)
"""
BODY = """
    write(step, rng.random())
    stop(step)
"""
END = """
print("done", file=appended)
logger.info("done")
"""
LOOPS = {
    "resumable": f'for step in savegame.resumable(range(30), "run", every=10):{BODY}',
    "Checkpointer": f"""with savegame.Checkpointer("run", {{"rng": rng}}, every=10, total=30) as ckpt:
  for step in range(ckpt.resume(), 30):{BODY}    ckpt.step(step + 1)""",
    "run": f"for step in range(30):{BODY}",
}


def logs_of(script):
    return {path.name: path.read_bytes() for path in sorted(script.folder.glob("*.log"))}


def make(folder, way):
    code, command = SET_UP + LOOPS[way] + END, ()
    if way == "run":
        line = len(Script(folder, SET_UP).read("train.py").splitlines()) + 1
        command = ("-m", "savegame", "run", "run", "--every", "10", "--loop", f"train.py:{line}", "--", sys.executable)
    return Script(folder, code, command)


@pytest.mark.pythons
@pytest.mark.parametrize("way", LOOPS)
def test_logs_of_all_sorts_survive_kills_and_a_restart_of_the_finished_run(tmp_path, way):
    straight, killed = make(tmp_path / "straight", way), make(tmp_path / "killed", way)
    straight.finish()
    assert len(logs_of(straight)) == 14
    said = [killed.kill(4), killed.kill(15), killed.kill(17), killed.kill(22, signal="SIGTERM"), killed.kill(27)]
    for _ in range(2):
        said.append(killed.finish())
        assert logs_of(killed) == logs_of(straight)
    assert not [line for one in said for line in one.stderr.splitlines() if ".log" in line or "inexact" in line]


ROWS = """
log = open("log.txt", sys.argv[1])
for step in savegame.resumable(range(30), os.environ.get("RUN", "run"), every=10):
    print("row", step, file=log, flush=True)
    stop(step)
"""
REOPENED = """
for step in savegame.resumable(range(30), "run", every=10):
    with open("log.txt", "a") as log:
        print("row", step, file=log)
    stop(step)
"""
NO_MARKS = "\nos.setxattr = lambda *arguments: None"


def rows(*steps):
    return b"".join(b"row %d\n" % step for step in range(*steps))


def test_what_is_cut_is_kept_and_an_older_log_stays(tmp_path):
    script = Script(tmp_path, ROWS)
    (tmp_path / "log.txt").write_bytes(b"last week\n")
    script.kill(14, "a")
    script.finish("a")
    assert script.read("log.txt") == b"last week\n" + rows(30)
    assert script.cut() == rows(10, 15)


@pytest.mark.parametrize("code", [ROWS, REOPENED], ids=["held", "reopened"])
@pytest.mark.parametrize("when", ["before the save", "after the save", "after the kill"])
def test_a_file_that_others_write_is_not_cut(tmp_path, code, when):
    at = {"before the save": 5, "after the save": 12}.get(when)
    other = f"    if step == {at} and 'STOP' in os.environ: os.system('echo row 99 >> log.txt')\n"
    script = Script(tmp_path, code.replace("    stop(", other + "    stop("))
    script.kill(14, "a")
    if at is None:
        subprocess.run("echo row 99 >> log.txt", shell=True, cwd=tmp_path, check=True)
    before = script.read("log.txt")
    assert "something else writes to it" in script.finish("a").stderr
    assert script.read("log.txt") == before + rows(10, 30)


def test_a_set_up_that_logs_the_time_is_not_taken_for_another_writer(tmp_path):
    banner = 'print("began at", time.time(), file=log, flush=True)\nif "FAIL" in os.environ: os._exit(3)\nfor step'
    script = Script(tmp_path, ROWS.replace("for step", banner))
    (tmp_path / "log.txt").write_bytes(b"last week\n")
    script.kill(14, "a")
    head = script.read("log.txt").removesuffix(rows(15))
    script.kill(0, "a", FAIL="1")
    script.finish("a")
    assert script.read("log.txt") == head + rows(30)


def test_a_log_that_the_loop_empties_now_and_then_is_not_filled_again(tmp_path):
    script = Script(tmp_path, REOPENED.replace('"a"', '"a" if step % 10 else "w"'))
    script.kill(15)
    script.kill(17)
    assert script.read("log.txt") == rows(10, 18)
    script.finish()
    assert script.read("log.txt") == rows(20, 30)


def test_an_edited_log_stays_as_it_is(tmp_path):
    script = Script(tmp_path, ROWS)
    script.kill(14, "a")
    (tmp_path / "log.txt").write_bytes(rows(1, 15))
    assert "has been edited" in script.finish("a").stderr
    assert script.read("log.txt") == rows(1, 15) + rows(10, 30)


def test_stdout_and_the_loggers_own_files_are_left_alone(tmp_path):
    code = """
    from savegame.listeners import Logger
    logger, twin = Logger(), open("/dev/stdout", "a")
    for step in savegame.resumable(range(30), "run", every=10, listeners=[logger]):
        print("row", step, file=twin, flush=True)
        logger.log({"value": step}, step + 1)
        stop(step)
    """
    script = Script(
        tmp_path, code, ("-c", "import os, sys; os.system(f'exec {sys.executable} train.py >> out') and exit(9)")
    )
    script.kill(14)
    script.finish()
    assert script.read("out") == rows(15) + rows(10, 30)
    assert not (tmp_path / "run/.files").exists()


@pytest.mark.parametrize(("mode", "is_stored"), [("w", True), ("a", False)])
def test_a_checkpoint_has_only_what_a_restart_would_lose(tmp_path, mode, is_stored):
    script = Script(tmp_path, ROWS.replace("for step", 'print("key=hunter2", file=log)\nfor step'))
    script.kill(14, mode)
    script.finish(mode)
    item = savegame.Run(tmp_path / "run").latest.load("savegame.files")
    assert [body.tobytes() for body in item["bodies"].values()] == [rows(30)] * is_stored
    assert b"hunter2" not in script.in_checkpoints()
    assert (b"row 29" in script.in_checkpoints()) == is_stored


def test_a_checkpoint_alone_brings_the_log_to_another_folder(tmp_path):
    first, second = Script(tmp_path / "first", ROWS), Script(tmp_path / "second", ROWS)
    first.kill(14, "w")
    shutil.copytree(first.folder / "run", second.folder / "run", ignore=shutil.ignore_patterns(".files"))
    second.finish("w")
    assert (first.read("log.txt"), second.read("log.txt")) == (rows(15), rows(30))


def test_a_copy_of_a_project_leaves_the_first_ones_log_alone(tmp_path):
    first = Script(tmp_path / "first", REOPENED)
    first.kill(14)
    shutil.copytree(first.folder, tmp_path / "second")
    second = Script(tmp_path / "second", REOPENED)
    second.finish()
    assert (first.read("log.txt"), second.read("log.txt")) == (rows(15), rows(30))


def test_a_filesystem_without_marks_will_do(tmp_path):
    script = Script(tmp_path, NO_MARKS + REOPENED)
    script.kill(14)
    script.finish()
    assert script.read("log.txt") == rows(30)


@pytest.mark.parametrize("marks", ["", NO_MARKS], ids=["marks", "none"])
def test_a_log_that_is_opened_after_resume_has_its_header_once(tmp_path, marks):
    code = """
with savegame.Checkpointer("run", {}, every=10, total=30) as ckpt:
    start = ckpt.resume()
    held, same = open("held.log", "w"), open("same.log", "w", buffering=1)
    careful = open("careful.log", "a" if start else "w")
    print("header", file=held)
    with open("reopened.log", "w") as file:
        print("header", file=file)
    for step in range(start, 30):
        with open("reopened.log", "a") as file:
            for one in (held, careful, file):
                print("row", step, file=one, flush=True)
        print("tick", file=same)
        stop(step)
        ckpt.step(step + 1)
"""
    script = Script(tmp_path, marks + code)
    script.kill(14)
    script.kill(25)
    headed = b"header\n" + rows(30)
    for _ in range(2):
        script.finish()
        expected = {"careful.log": rows(30), "held.log": headed, "reopened.log": headed, "same.log": b"tick\n" * 30}
        assert logs_of(script) == expected


@pytest.mark.parametrize("mode", "wa")
def test_two_loops_share_a_log(tmp_path, mode):
    code = """
    log = open("log.txt", sys.argv[1])
    for step in savegame.resumable(range(10), "first", every=5):
        print("row", step, file=log, flush=True)
    print("second", file=log)
    for step in savegame.resumable(range(10, 30), "run", every=10):
        print("row", step, file=log, flush=True)
        stop(step)
    """
    script = Script(tmp_path, code)
    script.kill(24, mode)
    script.finish(mode)
    assert script.read("log.txt") == rows(10) + b"second\n" + rows(10, 30)


def test_a_compressed_stream_is_never_cut(tmp_path):
    script = Script(tmp_path, "\nimport gzip" + ROWS.replace("open(", "gzip.open("))
    script.kill(14, "at", signal="SIGTERM")
    before = script.read("log.txt")
    said = script.finish("at").stderr
    assert "is compressed and stays open" in said and "inexactly" in said
    assert script.read("log.txt").startswith(before)
    assert not script.cut()


def test_a_run_from_elsewhere_cannot_touch_a_file_that_it_names(tmp_path):
    """The stranger knows the file's path and its contents, but not its mark."""
    script = Script(tmp_path, REOPENED)
    script.kill(14)
    (tmp_path / "log.txt").unlink()
    (tmp_path / "log.txt").write_bytes(rows(15))
    Script(tmp_path, REOPENED.replace("log.txt", "other.txt")).finish()
    assert script.read("log.txt") == rows(15)


def test_start_from_leaves_the_other_runs_log_alone(tmp_path):
    script = Script(tmp_path, REOPENED)
    script.kill(14)
    Script(tmp_path, REOPENED.replace('"run"', '"fork", start_from="run"')).finish()
    assert script.read("log.txt") == rows(15) + rows(10, 30)


@pytest.mark.parametrize("text", ["", "{", '{"directory": 1}\n', '{"directory": "", "cwd": ""}\n9 {"key": "../x"}\n'])
def test_a_damaged_ledger_cuts_nothing(tmp_path, text):
    with open(tmp_path / "log.txt", "a") as log, savegame.Checkpointer(tmp_path / "run", {}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        log.write("after the save\n")
    (tmp_path / "run/.files/ledger").write_text(text)
    with savegame.Checkpointer(tmp_path / "run", {}) as ckpt:
        assert ckpt.resume() == 1
    assert (tmp_path / "log.txt").read_text() == "after the save\n"


def test_a_rollback_in_mid_run_leaves_the_log_and_skip_does_too(tmp_path):
    with open(tmp_path / "log.txt", "a") as log:
        with savegame.Checkpointer(tmp_path / "run", {}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
            log.write("diverged\n")
            ckpt.rollback(1)
            log.write("again\n")
        with savegame.Checkpointer(tmp_path / "run", {}) as ckpt:
            ckpt.resume(skip=["savegame.files"])
    assert (tmp_path / "log.txt").read_text() == "diverged\nagain\n"


def test_a_save_of_a_large_log_writes_only_its_end(tmp_path):
    for start in range(2):
        with open(tmp_path / "log.bin", "wb") as log, savegame.Checkpointer(tmp_path / "run", {}) as ckpt:
            step = ckpt.resume()
            assert log.tell() == start * ((16 << 20) + 1000)
            if not start:
                log.write(os.urandom(16 << 20))
                ckpt.save(step := step + 1)
            log.write(os.urandom(1000))
            ckpt.save(step + 1)
        assert savegame.Run(tmp_path / "run").latest.stats["bytes_written"] < 1 << 20


def test_open_is_itself_again_after_a_run_without_logs(tmp_path):
    with savegame.Checkpointer(tmp_path / "run", {}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        with pytest.raises(FileNotFoundError):
            open(tmp_path / "no/such", "a")
    code = """
        import io
        plain = open
        with savegame.Checkpointer("again", {}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
        assert open is io.open is plain
    """
    Script(tmp_path, code).finish()


@pytest.mark.parametrize("package", ["tensorboard", "tensorboardX"])
@pytest.mark.parametrize("late", [False, True], ids=["before the loop", "after resume"])
def test_tensorboard_shows_each_step_once(tmp_path, package, late):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    make_writer = 'writer = SummaryWriter("run/board")'
    code = f"""
from {"torch.utils.tensorboard" if package == "tensorboard" else package} import SummaryWriter
{"" if late else make_writer + '; writer.add_scalar("first", 1, 0)'}
with savegame.Checkpointer("run", {{}}, every=10, total=30) as ckpt:
    start = ckpt.resume()
    {make_writer if late else ""}
    for step in range(start, 30):
        writer.add_scalar("loss", step, 1000 * step)
        if step % 10 in (3, 4):
            time.sleep(0.1)
            writer.flush()
        stop(step)
        ckpt.step(step + 1)
writer.close()
"""
    script = Script(tmp_path, code)
    script.kill(14)
    script.kill(15)
    script.finish()
    events = EventAccumulator(str(tmp_path / "run/board"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(0, 30_000, 1000))
    assert late or len(events.Scalars("first")) == 1
    assert not list(tmp_path.glob("run/cut/*tfevents*"))
