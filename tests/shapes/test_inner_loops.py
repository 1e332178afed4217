"""A program is stopped at each pass of its inner loops. All its starts together print what one straight run does."""

import pytest

from tests.shapes.rig import positions, trial

pytestmark = pytest.mark.pythons

PROGRAMS = {
    "nested": """
        import random
        random.seed(0)
        total = 0
        for epoch in LOOP(range(2)):
            order = random.sample(range(9), 3)
            tick("epoch", epoch)
            count = 0
            for index, (x, y) in enumerate(zip(order, "abc")):
                if index == 1:
                    tick("passed over")
                    continue
                left = 2
                while left:
                    left -= 1
                    total += x * random.random()
                    tick(epoch, y, left, total)
                count += 1
            else:
                print("no break", count, index)
        print(total)
    """,
    "calls": """
        import functools, random

        class Base:
            def play(self, length):
                self.__steps = getattr(self, "_Base__steps", 0)
                gain: float = 0.0
                try:
                    for _ in range(length):
                        gain += random.random()
                        self.__steps += 1
                        tick(gain, self.__steps)
                        if gain > 1.5:
                            return gain, "early"
                except ValueError:
                    raise
                return gain, "whole"

        class Agent(Base):
            def __call__(self, episodes):
                gains = []
                while len(gains) < episodes:
                    gains.append(super().play(3))
                return [gain for gain in gains if self]

        def logged(function):
            def wrapper(*arguments):
                result = function(*arguments)
                print("returned", result)
                return result
            return wrapper

        @logged
        def collect(agents, queue):
            found = agents[0](queue.pop())
            return len(found)

        def main():
            random.seed(1)
            agents, queue, total = [Agent()], [1, 2], 0
            step = functools.partial(collect, agents)
            for turn in LOOP(range(2)):
                total += 2 * step(queue)
                print(turn, total)
            print(total, queue)

        main()
    """,
    "closures": """
        def main():
            steps, best = 0, None

            def episode(scale):
                nonlocal steps
                seen = []

                def note(value):
                    seen.append(value * scale)

                for at in range(3):
                    steps += 1
                    note(steps)
                    scale += 1
                    tick(seen, sum(one * scale for one in seen))
                return lambda: seen

            for turn in LOOP(range(2)):
                offset = turn * 10
                shifted = lambda value: value + offset
                best = episode(turn + 1)
                for at in range(2):
                    offset += 1
                    tick(shifted(steps), best())
            print(steps, best())

        main()
    """,
    "managers": """
        import contextlib

        class Depth:
            level = 0

            def __enter__(self):
                self.before, Depth.level = Depth.level, Depth.level + 1
                print("entered")

            def __exit__(self, *error):
                Depth.level = self.before
                error[0] or print("left")

        @contextlib.contextmanager
        def counted(counts):
            first = len(counts)
            yield counts
            print("added", len(counts) - first)

        counts = []
        for turn in LOOP(range(2)):
            with Depth(), counted(counts) as same, contextlib.nullcontext():
                for at in range(3):
                    same.append(at)
                    tick(Depth.level, counts)
        print(Depth.level)
    """,
    "iterators": """
        import itertools

        class Rewinding:
            def __iter__(self):
                self.at = 0
                return self

            def __next__(self):
                self.at += 1
                if self.at > 3:
                    raise StopIteration
                return self.at

        def chunks(rows):
            for start in range(0, len(rows), 2):
                yield from (row * 2 for row in rows[start : start + 2])

        data, table = Rewinding(), {"a": [], "b": []}
        for turn in LOOP(range(1)):
            for item in data:
                tick(item)
            for pair in enumerate(data):
                tick(pair)
            for key, rows in table.items():
                rows.append(key)
                tick(table)
            for row in chunks([1, 2, 3]):
                tick(row)
            for row in map(str, reversed(range(2))):
                tick(row)
    """,
    "break": """
        def main():
            total = 0
            for turn in LOOP(range(9)):
                for at in range(4):
                    total += 1
                    tick(total)
                    if at == 2:
                        break
                if turn == 0:
                    continue
                if total > 8:
                    break
            print(turn, total)

        main()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_is_done_twice(tmp_path, name):
    assert trial(tmp_path, PROGRAMS[name]).assert_exact().within >= 4


@pytest.mark.parametrize("name", ["nested", "calls"])
def test_it_needs_no_edit(tmp_path, name):
    source = PROGRAMS[name]
    assert trial(tmp_path, source, "run", strides=(2, 3)).assert_exact().within >= 1


def test_the_rest_of_a_pass_may_return_from_the_loops_function(tmp_path):
    source = """
        def main():
            total = 0
            for turn in range(9):
                at = 0
                while at < 3:
                    at, total = at + 1, total + 1
                    tick(total)
                    if total == 5:
                        return "solved"
            return "unsolved"

        print(main())
    """
    assert trial(tmp_path, source, "run", strides=(4, 0)).assert_exact().within == 1


@pytest.mark.parametrize(
    "body",
    [
        'with open("notes.txt", "w") as notes:\n                play()',
        'notes = open("notes.txt", "w")\n            for at in range(3):\n                tick(notes.write("x"))',
        "print([play() for _ in range(2)])",
        "print(tick(0), play())",
        "print(list(map(play, [2])))",
        "try:\n                1 / 0\n            except ZeroDivisionError:\n                play()",
    ],
)
def test_a_save_that_would_not_be_exact_waits_for_the_end_of_the_pass(tmp_path, body):
    source = f"""
        def play(count=2):
            for at in range(count):
                tick(at)
            return count

        for turn in LOOP(range(2)):
            {body}
    """
    found = trial(tmp_path, source).assert_exact()
    assert found.within == 0 and len(found.starts) == 3


EDITED = """
    import argparse
    args = argparse.Namespace(rate=1)

    def epoch(config):
        total = 0
        for at in range(4):
            total += config.rate
            tick(total)

    for turn in LOOP(range(2)):
        epoch(args)
"""


def test_an_edit_holds_within_the_pass(tmp_path):
    assert trial(tmp_path, EDITED, strides=(-2,)).stdout == "1\n2\n"
    edited = EDITED.replace("rate=1", "rate=10").replace(
        "        total = 0\n", "        total = 0\n        print('new')\n"
    )
    found = trial(tmp_path, edited, strides=(0,))
    assert found.stdout == "12\n22\nnew\n10\n20\n30\n40\n" and "inexact" not in found.stderr


@pytest.mark.parametrize(
    "edit", [("for at in range(4):", "at = 0\n        while (at := at + 1) < 5:"), ("total = 0", "total = more = 0")]
)
def test_a_pass_that_an_edit_has_made_unreachable_begins_again(tmp_path, edit):
    trial(tmp_path, EDITED, strides=(-2,))
    edited = EDITED.replace(*edit)
    found = trial(
        tmp_path, edited.replace("tick(total)", "tick(total + more)") if "more" in edited else edited, strides=(0,)
    )
    assert (
        found.stdout == found.straight and "so that pass begins again" in found.stderr and "inexactly" in found.stderr
    )


def test_a_file_that_is_edited_while_it_runs_is_still_saved_within_a_pass(tmp_path):
    source = EDITED.replace(
        "        total = 0\n", "        total = 0\n        __import__('os').truncate(__file__, 0)\n"
    )
    assert trial(tmp_path, source, strides=(-2,)).stdout == "1\n2\n"
    assert trial(tmp_path, source, strides=(0,)).stdout == "3\n4\n1\n2\n3\n4\n"


def test_a_timed_save_is_served_inside_a_long_pass(tmp_path):
    source = """
        import time, savegame
        for turn in savegame.resumable(range(1), "run", every="0.1s", keep_last=None):
            while not savegame.Run("run").checkpoints:
                time.sleep(0.01)
    """
    trial(
        tmp_path,
        source.replace(
            "import time, savegame", "import sys, time, savegame\n        'straight' in sys.argv[0] and sys.exit()"
        ),
        strides=(0,),
    )
    assert [bool(one.within) for one in positions(tmp_path)] == [True, False]


def test_resumable_may_wrap_an_inner_loop_too(tmp_path):
    source = """
        import os, savegame, sys
        'straight' in sys.argv[0] and sys.exit()
        total = 0
        outer = savegame.resumable(range(2), "run", keep_last=None)
        for epoch in outer:
            for batch in savegame.resumable(range(5), "run", every=2):
                if (epoch, batch) == (1, 3) and not outer.resumed:
                    outer.checkpointer.wait()
                    os._exit(143)
                total += 1
                tick(epoch, batch, total)
    """
    found = trial(tmp_path, source, strides=(0,))
    assert found.starts[1]["stdout"] == "1 2 8\n1 3 9\n1 4 10\n" and "inexact" not in found.stderr
    assert [bool(one.within) for one in positions(tmp_path)] == [True] * 4 + [False]
