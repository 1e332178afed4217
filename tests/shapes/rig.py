"""Programs mark their training loops as `for step in LOOP(...)`, and call `tick(...)` wherever they may be stopped."""

import json
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

import savegame
from savegame.run import stored
from tests.support import run_python

DRIVER = str(Path(__file__).with_name("driver.py"))
MARK = re.compile(r"LOOP\((.*)\):")


@dataclass
class Trial:
    straight: str
    starts: list[dict]
    folder: Path

    @property
    def stdout(self):
        return "".join(start["stdout"] for start in self.starts)

    @property
    def stderr(self):
        return "".join(start["stderr"] for start in self.starts)

    @property
    def within(self):
        """How many starts went on from the middle of a pass."""
        return self.stderr.count("and a part of the next")

    def assert_exact(self):
        assert self.starts[-1]["code"] == 0, self.starts[-1]["stderr"]
        assert self.stdout == self.straight, self.stderr
        assert "inexact" not in self.stderr, self.stderr
        return self


def write(folder, source, interface):
    source = textwrap.dedent(source)
    plain = MARK.sub(r"(\1):", source)
    marked = MARK.sub(r'__import__("savegame").resumable((\1), "run"):', source)
    (folder / "straight.py").write_text(plain)
    (folder / "train.py").write_text(plain if interface == "run" else marked)


def trial(folder, source, interface="resumable", strides=(1,)):
    """Stop each start after so many ticks, in turn. With 0 it runs to its end, and a negative number is the last."""
    write(folder, source, interface)
    found = json.loads(run_python(DRIVER, "train.py", interface, *map(str, strides), cwd=folder).stdout)
    assert found["straight"]["code"] == 0, found["straight"]["stderr"]
    return Trial(found["straight"]["stdout"], found["starts"], folder)


def positions(folder):
    return [stored(one).head.position for one in savegame.Run(folder / "run").checkpoints]
