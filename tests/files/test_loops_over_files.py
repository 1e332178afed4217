"""The training loop goes over a file or a folder, or over what the set-up makes of the run's own files."""

import bz2
import csv
import glob
import gzip
import json
import os
import shutil
import sys
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest

import savegame
from tests.files.support import Script

ROWS = [json.dumps([step, "é€😀" * (step % 40)], ensure_ascii=False) for step in range(300)]


class Killed(Exception):
    pass


def text(name, ending="\n", opener=open, **options):
    with opener(name, "wt", newline=ending, **options) as file:
        file.writelines(f"{row}\n" for row in ROWS)
    return opener(name, "rt", **options)


def table():
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("step", "text"), *((step, f"two\n{row}") for step, row in enumerate(ROWS))])
    return open("rows.csv", newline="")


def folder():
    os.makedirs("pool", exist_ok=True)
    for step in range(30):
        Path(f"pool/{step}").touch()
    return Path("pool")


def shards(names):
    for name, opener in zip(names, (open, gzip.open), strict=True):
        for row in csv.reader(opener(name, "rt", newline=""), delimiter=";"):
            yield row[0]


def barred():
    from tqdm import tqdm

    return enumerate(tqdm(csv.reader(line for line in table() if line), disable=True))


def expression():
    return (json.loads(line) for line in text("rows"))


def parsed(file):
    for line in file:
        yield json.loads(line)


ITERABLES = {
    "text": lambda: text("rows"),
    "CRLF": lambda: text("rows", "\r\n"),
    "UTF-16": lambda: text("rows", encoding="utf-16"),
    "BOM": lambda: text("rows", encoding="utf-8-sig"),
    "binary": lambda: text("rows").detach(),
    "gzip": lambda: text("rows.gz", opener=gzip.open),
    "bz2": lambda: text("rows.bz2", opener=bz2.open).detach(),
    "enumerate": lambda: enumerate(text("rows"), 1),
    "map": lambda: map(json.loads, islice(text("rows"), 1, None)),
    "zip": lambda: zip(range(1000), text("one"), text("other"), strict=False),
    "chain": lambda: chain(text("one"), text("other")),
    "expression": expression,
    "generator": lambda: parsed(text("rows")),
    "bar": barred,
    "reader": lambda: csv.reader(table()),
    "DictReader": lambda: csv.DictReader(table()),
    "scandir": lambda: os.scandir(folder()),
    "iglob": lambda: glob.iglob(f"{folder()}/*"),
    "iterdir": lambda: map(str, folder().iterdir()),
}
BY_VERSION = {  # these depend on how Python is built
    "opened late": lambda: shards([text("one", "\r\n").name, text("other.gz", opener=gzip.open).name]),
    "glob": lambda: enumerate(folder().glob("*")),
}


def train(items, directory, kill=None, every=7):
    seen, loop = [], savegame.resumable(items, directory, every=every)
    for item in loop:
        if len(seen) == kill:
            raise Killed
        seen.append(repr(item))
    return seen, loop.resumed


def killed(items, at, every=7):
    with pytest.raises(Killed):
        train(items, "run", at, every)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [*ITERABLES, *(pytest.param(name, marks=pytest.mark.pythons) for name in BY_VERSION)])
def test_a_loop_over_a_file_or_a_folder_goes_on_where_it_was(name):
    make = (ITERABLES | BY_VERSION)[name]
    expected = list(map(repr, make()))
    every = len(expected) * 2 // 5
    killed(make(), every + 2, every)
    killed(make(), 2 * every + 2, every)
    for _ in range(2):
        seen, report = train(make(), "run", every=every)
        assert seen == expected and report.exact


def test_the_body_may_read_from_the_file_too():
    def pairs(kill):
        seen = []
        with table() as file:
            reader = csv.reader(file)
            next(reader)
            for row in (loop := savegame.resumable(reader, "run", every=40)):
                if len(seen) == kill:
                    raise Killed
                seen.append((int(row[0]), int(next(reader)[0]), reader.line_num))
        return seen, loop.resumed

    with pytest.raises(Killed):
        pairs(90)
    seen, report = pairs(None)
    assert seen == [(step, step + 1, 2 * step + 5) for step in range(0, 300, 2)] and report.exact


def test_a_file_that_was_edited_under_the_loop_is_a_gap():
    killed(text("rows"), 10)
    Path("rows").write_text("other\n" * 9000)
    assert "has other contents" in train(open("rows"), "run", every=None)[1].inexact[0]


def test_a_listing_has_the_entries_that_it_began_with():
    names = [entry.name for entry in os.scandir(folder())]
    killed(map(os.path.basename, os.scandir("pool")), 10)
    Path("pool/new").touch()
    os.remove(f"pool/{names[0]}")
    os.remove(f"pool/{names[-1]}")
    seen, report = train(map(os.path.basename, os.scandir("pool")), "run")
    assert seen == list(map(repr, names[:-1])) and f"no longer has pool/{names[-1]}" in report.inexact[0]


def test_an_iterator_without_a_position_is_counted_and_is_a_gap():
    for step in range(12):
        os.makedirs(f"tree/{step}")
    killed(os.walk("tree"), 10)
    seen, report = train(os.walk("tree"), "run")
    assert seen == list(map(repr, os.walk("tree"))) and "drops as many items" in report.inexact[0]


def test_a_script_that_moves_the_start_of_its_range_goes_on_from_the_checkpoint():
    killed(range(40), 10)
    killed(range(9, 40), 33)
    seen, report = train(range(32, 40), "run")
    assert seen == list(map(repr, range(40))) and report.exact and not report.checkpoint.final


def test_a_set_up_that_looks_at_the_files_of_the_run_makes_gaps(tmp_path):
    code = """
        number = 0
        while os.path.exists(f"exp{number}"):
            number += 1
        os.makedirs(f"exp{number}")
        for step in [step for step in range(20) if not os.path.exists(f"done{step}")]:
            open(f"done{step}", "w").close()
            with open(f"exp{number}/rows", "a") as rows:
                print(step, file=rows)
            stop(step)
        np.loadtxt(f"exp{number}/rows")
    """
    script = Script(tmp_path, code, ("-m", "savegame", "run", "run", "--every", "5", "--", sys.executable))
    script.kill(7)
    said = script.finish(STOP="7", SIGNAL="SIGKILL").stderr  # which is no edit
    assert "phase" not in said and "other items" in said and "exp1/rows lacks" in said


def test_a_pool_that_went_with_the_process_is_a_gap():
    def fill(pool):
        os.mkdir(pool)
        for step in (loop := savegame.resumable(range(20), "run", every=7)):
            if loop.resumed or step == 10:
                return loop.resumed
            np.savetxt(f"{pool}/{step}", [step])
            np.loadtxt(f"{pool}/{step}")

    fill("first")
    shutil.rmtree("first")
    assert "first is gone" in fill("second").inexact[0]
