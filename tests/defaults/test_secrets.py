"""No text that the script set up is stored or printed, whatever it is called."""

import base64
import json
import sys
import zlib

import pytest

import savegame

pytestmark = pytest.mark.pythons

SCRIPT = """
import argparse, copy, functools, itertools
A, B = "HUSH in a global", {"nested": {"url": "postgres://host/db?pw=HUSH"}}
command, environment = " ".join(sys.argv), dict(os.environ)
config = {"lr": 0.1, "other": os.environ["ROTATED"]}
unused = dict(seed=1, anything="HUSH in a call")

class Judge:
    def __init__(self, word):
        self.word, self.calls, self.raw = word, 0, word.encode()
        self.options = argparse.Namespace(size=3, other=sys.argv[2])
        self.pool = itertools.cycle([word, "HUSH in a cycle"])
        self.ask = functools.partial(print, "HUSH in a partial")

judge, copies, header, later = Judge(os.environ["ROTATED"]), [], None, None
loop = savegame.resumable(range(int(os.environ["STEPS"])), "run", every=1, keep_last=None)
for step in loop:
    judge.calls += len(environment) > 0 < len(command) + len(B) + len(config)
    next(judge.pool)
    copies.append(copy.copy(judge))
    header = header or {"Authorization": "Bearer " + os.environ["ROTATED"]}
    later = later or [A, os.environ.get("READ_BY_" + "A_LIBRARY")]
word = os.environ["ROTATED"]
assert (judge.word, judge.raw.decode(), copies[0].word, config["other"]) == (word,) * 4
assert header == {"Authorization": f"Bearer {word}"} and judge.options.other == sys.argv[2]
assert later == [A, "HUSH of a library"] and environment["ROTATED"] == word
print(judge.calls, loop.resumed and loop.resumed.exact)
print(loop.resumed, repr(loop.resumed), file=sys.stderr)
"""


def all_stored(folder):
    for file in (file for file in folder.rglob("*") if file.is_file()):
        yield file.read_bytes()
        if file.name == "manifest.json":
            items = json.loads(file.read_text())["items"].values()
            yield from (zlib.decompress(base64.b64decode(item["firsts"])) for item in items if item["firsts"])


def test_no_key_is_stored_or_printed_and_a_rotated_one_holds(start, tmp_path):
    exact = sys.version_info < (3, 14)  # from which on a cycle does not tell its place
    for steps, word, expected in ((2, "HUSH first", None), (4, "HUSH first", exact), (6, "HUSH next", exact)):
        variables = {"STEPS": str(steps), "ROTATED": word, "READ_BY_A_LIBRARY": "HUSH of a library"}
        result = start(SCRIPT, "--option", f"{word} argument", **variables)
        assert result.stdout.strip() == f"{steps} {expected}", result.stderr
        assert "HUSH" not in result.stderr
    assert not any(b"HUSH" in stored for stored in all_stored(tmp_path / "run"))
    assert "loop.judge.word: another text" in result.stderr or "config.other" in result.stderr


CURRICULUM = """
class Teacher:
    def __init__(self):
        self.task, self.notes = FIRST, []

teacher = Teacher()
with savegame.Checkpointer("run", {"teacher": teacher, "listed": {"name": "given by the user"}}) as ckpt:
    if not ckpt.resume():
        teacher.notes.append("made by " + "training".upper())
        ckpt.save(1)
print(teacher.task, teacher.notes, not ckpt.resumed or ckpt.resumed.exact)
"""


def test_a_text_that_the_set_up_chose_is_found_again(start):
    script = CURRICULUM.replace("FIRST", f"random.choice({[f'task number {n}' for n in range(99)]})")
    assert start(script).stdout == start(script).stdout


def test_a_text_that_the_set_up_made_at_random_is_a_gap(start):
    script = CURRICULUM.replace("FIRST", "''.join(random.choices('abc', k=30))")
    start(script)
    result = start(script)
    assert result.stdout.endswith("False\n") and "teacher.task held a text" in result.stderr


def test_what_is_listed_or_made_by_training_loads_as_it_was(start, tmp_path):
    start(CURRICULUM.replace("FIRST", "'reach the goal'"))
    saved = savegame.Run(tmp_path / "run").latest
    assert saved.load("listed") == {"name": "given by the user"}
    assert saved.load("teacher.notes") == ["made by TRAINING"]
    assert saved.load("teacher.task").startswith("<withheld ")
