"""A suspended generator goes on from its `yield`, and none of its code runs twice."""

import pytest

from tests.shapes.rig import trial

pytestmark = pytest.mark.pythons

HEAD = """
import functools, itertools, random
import numpy as np
random.seed(0)

def batches(count):
    rng = np.random.default_rng(0)
    print("begun")
    while True:
        order = rng.permutation(count)
        for start in range(0, count, 2):
            yield order[start : start + 2].tolist(), random.random()
        yield "between", rng.random()

def echo():
    total = 0
    try:
        while True:
            sent = yield total
            total += sent or 1
    except KeyError:
        pass
    yield "thrown"

class Owner:
    def __init__(self):
        self.count, self.source = 0, self.counted()

    def counted(self):
        while True:
            self.count += 1
            yield from (self.count * one for one in range(2) if self.count)

def maker():
    source = batches(4)
    return lambda: next(source)
"""
SHAPES = {
    "variable": ("source = batches(4)", "next(source)"),
    "started": ("source = echo(); next(source)", "source.send(step)"),
    "thrown": ("source = echo(); next(source)", "next(source) if step < 5 else source.throw(KeyError())"),
    "cycle": ("owner = Owner()", "next(owner.source), owner.count"),
    "closure": ("draw = maker()", "draw()"),
    "wrapped": ("source = enumerate(zip(batches(4), echo()))", "next(source)"),
    "expression": ("scale = 2; source = (one * scale for one in range(99) for _ in 'ab')", "next(source)"),
    "made": ("sources = []", "sources.append(echo()), [next(one) for one in sources[:-1]]"),
    "shared": ("source = batches(4); others = {'same': source}", "next(source), next(others['same'])"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_it_goes_on(tmp_path, name):
    set_up, value = SHAPES[name]
    trial(tmp_path, f"{HEAD}\n{set_up}\nfor step in LOOP(range(6)):\n    tick({value})\n").assert_exact()


@pytest.mark.parametrize("items", ["zip(range(5), batches(4))", "enumerate(one for one in 'abc')"])
def test_resumable_takes_it(tmp_path, items):
    trial(tmp_path, f"{HEAD}\nfor item in LOOP({items}):\n    tick(item)\nprint('end')").assert_exact()


def test_resumable_takes_one_that_reads_what_the_loop_changes(tmp_path):
    source = """
        def until(limit):
            while total < limit:
                yield total + 1
            print("over")

        total = 0
        for more in LOOP(until(20)):
            total += more
            tick(total)
    """
    assert len(trial(tmp_path, source).assert_exact().starts) == 6


@pytest.mark.parametrize(
    ("set_up", "reason"),
    [
        ("source = batches(4); draw = source.__next__; source", "where no other can be put"),
        ("def draw(source=batches(4)): return next(source)", "where no other can be put"),
        ("lines = (line for line in open(__file__)); draw = lambda: next(lines)", "cannot be read"),
    ],
)
def test_what_cannot_go_on_is_named(tmp_path, set_up, reason):
    found = trial(tmp_path, f"{HEAD}\n{set_up}\nfor step in LOOP(range(3)):\n    tick(draw())\n")
    assert found.starts[-1]["code"] == 0 and "inexactly" in found.stderr and reason in found.stderr, found.stderr
