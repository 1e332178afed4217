"""A last save that fails is in the exit status, however the loop ended."""

import sys
import textwrap

import pytest

from tests.support import run_python

pytestmark = pytest.mark.pythons

HEAD = """
import atexit, errno, multiprocessing, os, sys
atexit.register(print, "an earlier exit handler")
import numpy as np, savegame
from savegame.store import durable

def full(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")

write, results, w = durable.write_file, open("results", "w"), np.zeros(3)
results.write("never flushed"), atexit.register(results.close)
if os.environ["DISK"] == "full":
    durable.write_file = full
"""
ENDINGS = {
    "break": """
        for i in savegame.resumable(range(9), "run"):
            w += 1
            if i == 3:
                break
    """,
    "return": """
        def train(w):
            for i in savegame.resumable(range(9), "run", every=3):
                w += 1
                if i == 3:
                    return
        train(w)
    """,
    "exit in the loop": """
        for i in savegame.resumable(range(9), "run", every=3):
            w += 1
            if i == 3:
                sys.exit()
    """,
    "exit in the block": """
        with savegame.Checkpointer("run", {"w": w}) as ckpt:
            ckpt.save(1)
            sys.exit(0)
    """,
    "an exception that is caught": """
        try:
            with savegame.Checkpointer("run", {"w": w}) as ckpt:
                ckpt.save(1)
                raise StopIteration
        except StopIteration:
            pass
    """,
    "never closed": """
        savegame.Checkpointer("run", {"w": w}).save(1)
    """,
    "never closed in a child": """
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=lambda: savegame.Checkpointer("run", {"w": w}).save(1))
        child.start(), child.join()
        sys.exit(child.exitcode)
    """,
}


def run(folder, body, *launcher, disk="full"):
    (folder / "train.py").write_text(HEAD + textwrap.dedent(body))
    result = run_python(*launcher, "train.py", cwd=folder, returncode=None, DISK=disk)
    assert "Exception ignored" not in result.stderr
    assert "an earlier exit handler" in result.stdout and (folder / "results").read_text() == "never flushed"
    return result


@pytest.mark.parametrize("body", ENDINGS.values(), ids=ENDINGS)
def test_it_exits_with_1(tmp_path, body):
    result = run(tmp_path, body)
    assert result.returncode == 1 and "No space left" in result.stderr, result.stderr
    assert run(tmp_path, body, disk="empty").returncode == 0


def test_a_while_loop_under_savegame_run_does_too(tmp_path):
    body = "step = 0\nwhile step < 5:\n    w += 1\n    step += 1\n"
    result = run(tmp_path, body, "-m", "savegame", "run", "run", "--loop", "train.py:15", "--", sys.executable)
    assert result.returncode == 1 and "lower --keep-last" in result.stderr, result.stderr


def test_a_later_save_makes_up_for_it(tmp_path):
    body = textwrap.dedent(ENDINGS["return"]) + "durable.write_file = write\ntrain(w)\n"
    assert run(tmp_path, body).returncode == 0
