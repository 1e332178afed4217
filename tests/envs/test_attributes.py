"""Whatever an attribute holds, it comes back, or is left alone as configuration, or makes the env inexact."""

import collections
import dataclasses
import datetime
import enum
import fractions
import pathlib
import queue
import random
import socket
import sys
import threading
import time
import types

import numpy as np
import pytest

from tests.envs.harness import resumed
from tests.envs.homemade import Base, Point
from tests.support import assert_same

pytestmark = pytest.mark.floor


class Keys(enum.IntFlag):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Cell:
    x: int


class Path(list):
    pass


def holding(value):
    env = Base()
    env.value = value
    return env


def values(n):
    return {
        "flag": Keys(n + 1),
        "dollar": {"$": "keep", "n": n},
        "keys": {1: n, "1": [n], (1, 2): {n}, Cell(n): n, Point(n, 0): n},
        "ordered": collections.OrderedDict((key, [key]) for key in range(n, -1, -1)),
        "counter": collections.Counter("ab" * n),
        "frozen": frozenset({Cell(n)}),
        "subclass": Path([n, [n]]),
        "long": [(index, np.float32(n)) for index in range(300 * n)],
        "long, of objects": [Cell(index) for index in range(300 * n)],
        "long, of arrays": collections.deque((np.full(2, index) for index in range(300 * n)), 1000),
        "strings": np.array(["ab" * n]),
        "records": np.full(2, n, [("a", "i4"), ("b", "f8")]),
        "fortran": np.asfortranarray(np.arange(6).reshape(2, 3) * n),
        "broadcast": np.broadcast_to(n, (2, 2)),
        "zero dimensions": np.array(n),
        "bytes": bytearray([n] * n),
        "standard": [datetime.date(2020, 1, n), fractions.Fraction(1, n), pathlib.Path(str(n)), range(n), 1 << 70 * n],
        "namespace": types.SimpleNamespace(n=n),
    }


@pytest.mark.parametrize("live", [None, values(1)], ids=["into nothing", "in place"])
def test_values_come_back(tmp_path, live):
    live = holding(live)
    assert resumed(tmp_path, holding(values(2)), live).exact
    assert_same(live.value, values(2))


def test_configuration_stays(tmp_path):
    def settings():
        return {"log": sys.__stderr__, "xp": np, "lock": threading.RLock(), "dtype": np.float32, "rule": [lambda: 0]}

    kept = settings()
    live = holding({**kept, "n": 0})
    assert resumed(tmp_path, holding({**settings(), "n": 1}), live).exact
    assert live.value == {**kept, "n": 1}


def test_a_date_as_a_tuple_does_not_cost_the_resume(tmp_path):
    assert not resumed(tmp_path, holding(time.gmtime(0)), holding(None)).exact


@pytest.mark.parametrize(
    "make",
    [
        lambda: (n for n in "ab"),
        lambda: np.char.array(["a"]),
        lambda: {"deep": [types.SimpleNamespace(dice=random.SystemRandom())]},
        lambda: socket.socketpair(),
        lambda: queue.SimpleQueue(),
    ],
)
def test_what_cannot_be_read_is_never_exact(tmp_path, make):
    live = holding(kept := make())
    report = resumed(tmp_path, holding(make()), live)
    assert "Base.value" in report.inexact[0] and live.value is kept
