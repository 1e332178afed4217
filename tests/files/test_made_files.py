"""Logs that the loop opens and keeps, and files that it writes whole and reads back."""

import os
import pickle
import shutil

import pytest

import savegame
from tests.files.support import Script

LOGS = """
import csv

class Logger:
    file = writer = None

    def log(self, row):
        if self.writer is None:
            self.file = open("lazy.log", "a", encoding="utf-16")
            self.writer = csv.DictWriter(self.file, row.keys(), delimiter=";")
            self.writer.writeheader()
        self.writer.writerow(row)

logger, sheet, sheet_file, part = Logger(), None, open("sheet.log", "w"), open("part-0.log", "wb")
for step in savegame.resumable(range(30), "run", every=10):
    logger.log({"step": step, "name": "é"})
    if step == 0:
        sheet = csv.writer(sheet_file, lineterminator="|")
    sheet.writerow([step, step / 3])
    if step % 8 == 7:
        part.close()
        part = open(f"part-{step}.log", "wb")
    part.write(b"%d " % step)
    stop(step)
for file in (logger.file, sheet_file, part):
    file.close()
"""
POOL = """
import glob, pathlib, pickle
{imports}
os.makedirs("pool", exist_ok=True)
rng, weights = np.random.default_rng(0), np.ones(2)
loop = savegame.resumable(range(30), "run", every=10)
for step in loop:
    if step % 2 == 0:
        name = f"pool/{{len(os.listdir('pool')):02d}}"
        {write}
    weights += {read}(str(rng.choice(sorted(glob.glob("pool/*"))))) / 8
    pathlib.Path(f"snapshot-{{step}}.txt").write_text(str(weights))
    stop(step)
print(weights.tolist(), loop.resumed is None or loop.resumed.exact)
"""
WAYS = {
    "NumPy": ("", "np.save(name, weights)", "np.load"),
    "archive": ("", "np.savez(name, w=weights)", "(lambda path: np.load(path)['w'])"),
    "renamed": ("", "np.save('next.npy', weights); os.replace('next.npy', name)", "np.load"),
    "torch": ("import torch", "torch.save(weights, name)", "(lambda path: torch.load(path, weights_only=False))"),
}
OVERWRITES = """
weights = np.ones(2)
loop = savegame.resumable(range(30), "run", every=10)
for step in loop:
    if step % int(sys.argv[1]) == 0:
        np.save("opponent.npy", weights)
    weights += np.load("opponent.npy") / 8
    stop(step)
print(*(gap.path for gap in loop.resumed.gaps))
"""


def logs_of(script):
    return {path.name: path.read_bytes() for path in script.folder.glob("*.log")}


def pool(folder, way):
    imports, write, read = WAYS[way]
    return Script(folder, POOL.format(imports=imports, write=write, read=read))


def test_files_and_csv_writers_that_the_loop_made_go_on(tmp_path):
    straight, killed = Script(tmp_path / "straight", LOGS), Script(tmp_path / "killed", LOGS)
    straight.finish()
    killed.kill(13)
    killed.kill(18, signal="SIGTERM")
    killed.kill(25)
    assert "inexact" not in killed.finish().stderr
    assert logs_of(killed) == logs_of(straight) and len(logs_of(killed)) == 6


def test_a_copy_of_a_run_does_not_open_the_logs_of_the_original(tmp_path):
    code = """
        file = None
        for step in savegame.resumable(range(30), "run", every=10):
            file = file or open("lazy.log", "a")
            print(step, file=file, flush=True)
            stop(step)
    """
    original = Script(tmp_path / "original", code)
    original.kill(13)
    before = original.read("lazy.log")
    shutil.copytree(original.folder / "run", tmp_path / "copy/run")
    copy = Script(tmp_path / "copy", code)
    copy.finish()
    assert original.read("lazy.log") == before and copy.read("lazy.log").split()[-2:] == [b"28", b"29"]


@pytest.mark.parametrize("way", WAYS)
def test_a_pool_on_the_disk_is_as_it_was_at_the_checkpoint(tmp_path, way):
    killed = pool(tmp_path / "killed", way)
    killed.kill(5)
    killed.kill(17)
    assert killed.finish().stdout == pool(tmp_path / "straight", way).finish().stdout
    moved = sorted(path.name[:2] for path in killed.folder.glob("run/cut/*"))
    assert moved == ["00", "01", "02", "05", "06", "07", "08"]  # and no snapshot, since none is read back


def test_the_diary_of_a_stranger_moves_no_file(tmp_path):
    script = pool(tmp_path, "NumPy")
    script.kill(17)
    (other := tmp_path / "other").mkdir()
    (other / "notes").write_text("kept")
    with open(tmp_path / "run/.files/diary", "a") as diary:
        diary.write(f'\n["read", "{other}", "guess"]\n["new", "{other}/notes", ""]\n["torn')
    assert script.finish().stdout.endswith("True\n") and (other / "notes").read_text() == "kept"


@pytest.mark.parametrize(("period", "is_gap"), [(3, True), (1, False)])
def test_an_overwritten_file_is_a_gap_if_the_loop_reads_it_too_early(tmp_path, period, is_gap):
    script = Script(tmp_path, OVERWRITES)
    script.kill(17, str(period))
    assert script.finish(str(period)).stdout.split() == [str(tmp_path / "opponent.npy")] * is_gap


@pytest.mark.parametrize("count", ['os.listdir("pool")', 'glob.glob("pool/*.npy")'])
def test_a_folder_that_the_loop_only_lists_is_as_it_was_too(tmp_path, count):
    code = f"""
        import glob
        os.makedirs("pool", exist_ok=True)
        for step in savegame.resumable(range(30), "run", every=10):
            assert len({count}) == step
            np.save(f"pool/{{step}}.npy", step)
            stop(step)
    """
    script = Script(tmp_path, code)
    script.kill(17)
    assert "inexact" not in script.finish().stderr and len(list(tmp_path.glob("pool/*"))) == 30


def test_a_file_that_the_set_up_writes_over_is_a_gap_if_the_loop_reads_it(tmp_path):
    script = Script(tmp_path, 'np.save("opponent.npy", np.ones(2))' + OVERWRITES)
    script.kill(16, "3", signal="SIGTERM")
    assert script.finish("3").stdout.split() == [str(tmp_path / "opponent.npy")]


def test_the_functions_that_a_run_wraps_can_be_sent_to_a_worker(tmp_path):
    with savegame.Checkpointer(tmp_path, {"loop": {}}) as ckpt:
        ckpt.resume()
        opener, lister = pickle.loads(pickle.dumps((open, os.listdir)))
        opener(tmp_path / "note", "w").close()
        assert "note" in lister(tmp_path)


def test_a_kill_early_in_a_second_phase_leaves_the_files_of_the_first(tmp_path):
    code = """
        os.makedirs("pool", exist_ok=True)
        for step in savegame.resumable(range(10), "run", every=10):
            np.save(f"pool/{step}.npy", step)
        for late in savegame.resumable(range(10, 20), "run", every=10):
            assert len(os.listdir("pool")) == late
            np.save(f"pool/{late}.npy", late)
            stop(late)
    """
    script = Script(tmp_path, code)
    script.kill(13)
    script.finish()
    assert len(list(tmp_path.glob("pool/*"))) == 20 and len(list(tmp_path.glob("run/cut/*"))) == 4


def test_a_file_that_a_later_step_deleted_from_a_pool_is_a_gap(tmp_path):
    code = """
        os.makedirs("pool", exist_ok=True)
        loop = savegame.resumable(range(30), "run", every=10)
        for step in loop:
            np.save(f"pool/{step:02d}.npy", step)
            names = sorted(os.listdir("pool"))
            oldest = np.load(f"pool/{names[0]}")
            if len(names) > 3:
                os.remove(f"pool/{names[0]}")
            stop(step)
        print(*(gap.path for gap in loop.resumed.gaps))
    """
    script = Script(tmp_path, code)
    script.kill(10)
    assert script.finish().stdout.split() == [str(tmp_path / "pool/07.npy")]


ASKING = """
import shutil
from pathlib import Path

def is_readable(path):
    try:
        open(path).close()
    except FileNotFoundError:
        return False
    return True

ways = {
    "written": (os.path.exists, lambda path: Path(path).write_text("done")),
    "touched": (lambda path: Path(path).exists(), lambda path: Path(path).touch()),
    "opened": (is_readable, lambda path: shutil.copy2("train.py", path)),
    "listed": (lambda path: os.path.basename(path) in os.listdir("listed"), lambda path: open(path, "w").close()),
}
seen = []
for name in ways:
    os.makedirs(name, exist_ok=True)
for step in savegame.resumable(range(30), "run", every=10):
    for name, (exists, make) in ways.items():
        if step >= 13 and not exists(f"{name}/marker"):
            make(f"{name}/marker")
            seen.append((name, step))
    if step >= 12:
        has_header = os.path.exists("late.log")
        with open("late.log", "a") as log:
            print(*([] if has_header else ["step"]), step, file=log)
    stop(step)
print(seen, open("late.log").read())
"""


def test_a_file_that_the_loop_asks_for_is_not_found_too_early(tmp_path):
    killed = Script(tmp_path / "killed", ASKING)
    killed.kill(13)
    killed.kill(15)
    finished = killed.finish()
    assert finished.stdout == Script(tmp_path / "straight", ASKING).finish().stdout and "inexact" not in finished.stderr


REPEATING = """
import shutil

os.makedirs("pool", exist_ok=True)
sizes = []
for step in savegame.resumable(range(30), "run", every=10):
    os.mkdir(f"epoch-{step}")
    with open(f"once-{step}", "x") as file, open(f"epoch-{step}/weights", "w") as weights:
        file.write("x"), weights.write("w")
    if step >= 3:
        os.remove(f"once-{step - 3}")
        shutil.rmtree(f"epoch-{step - 3}")
    os.makedirs(f"pool/{step}/inner")
    np.save(f"pool/{step}/inner/weights.npy", step)
    sizes.append(len(os.listdir("pool")))
    stop(step)
print(sizes, sorted(name for name in os.listdir() if "-" in name))
"""


def test_files_and_folders_can_be_made_and_deleted_once_more(tmp_path):
    killed = Script(tmp_path / "killed", REPEATING)
    killed.kill(16)
    killed.kill(12)
    finished = killed.finish()
    assert finished.stdout == Script(tmp_path / "straight", REPEATING).finish().stdout
    assert "inexact" not in finished.stderr


def test_a_file_that_a_later_step_has_edited_in_place_is_a_gap(tmp_path):
    code = """
        import dbm.dumb, zipfile
        if not os.path.exists("count"):
            open("count", "w").close()
        loop = savegame.resumable(range(30), "run", every=10)
        for step in loop:
            with open("count", "r+") as file:
                file.write(str(len(file.read())))
            with zipfile.ZipFile("archive.zip", "a") as archive, dbm.dumb.open("shelf") as shelf:
                archive.writestr(str(step), shelf.setdefault(str(step), "row"))
            stop(step)
        print(*sorted({os.path.basename(gap.path).partition(".")[0] for gap in loop.resumed.gaps}))
    """
    script = Script(tmp_path, code)
    script.kill(13)
    assert script.finish().stdout.split() == ["archive", "count", "shelf"]


def test_what_the_set_up_spoils_is_a_gap_once_it_is_read(tmp_path):
    code = """
        import shutil, tempfile
        import numpy as np
        shutil.rmtree("pool", ignore_errors=True), os.mkdir("pool")
        np.save("best.npy", 0), np.save("unread.npy", 0)
        spool, loop = tempfile.TemporaryFile(), savegame.resumable(range(20), "run", every=10)
        for step in loop:
            if step == 5:
                np.save("best.npy", step), np.save("unread.npy", step), np.save("pool/first.npy", step)
            os.mkdir("scratch"), np.save("scratch/one.npy", step), os.listdir("scratch"), shutil.rmtree("scratch")
            spool.write(b"row")
            stop(step)
        np.load("best.npy"), os.listdir("pool")
        print(*sorted(os.path.basename(gap.path) for gap in loop.resumed.gaps))
    """
    script = Script(tmp_path, code)
    script.kill(13)
    assert script.finish().stdout.split() == ["best.npy", "loop.spool", "pool"]


def test_a_log_that_is_open_for_reading_too_is_no_gap(tmp_path):
    code = """
        log = open("rows.log", "w+")
        for step in savegame.resumable(range(30), "run", every=10):
            print(step, file=log)
            stop(step)
        log.seek(0)
        assert log.read().split() == list(map(str, range(30)))
    """
    script = Script(tmp_path, code)
    script.kill(13)
    assert "inexact" not in script.finish().stderr


def test_a_run_that_the_loop_deletes_is_made_again_only_by_a_save(tmp_path):
    run = tmp_path / "runs/one"
    with open(tmp_path / "rows.log", "w") as log, savegame.Checkpointer(run, {}) as ckpt:
        log.write(f"{ckpt.resume()} ")
        ckpt.save(1)
        ckpt.wait()
        shutil.rmtree(run)
        (tmp_path / "runs").rmdir()
        (tmp_path / "snapshot").write_text("weights")
        assert not (tmp_path / "runs").exists()
        log.write("1 ")
        ckpt.save(2)
    with open(tmp_path / "rows.log", "w"), savegame.Checkpointer(run, {}) as ckpt:
        assert ckpt.resume() == 2 and (tmp_path / "rows.log").read_text() == "0 1 "
