"""A container that another thread changes during a save gives a consistent checkpoint."""

import collections
import contextlib
import itertools
import sys
import threading
import types

import numpy as np
import pytest

import savegame


@contextlib.contextmanager
def changing(change):
    """Calls `change` with ever higher numbers, on a thread that gets its turn as often as Python allows."""
    stop, interval = threading.Event(), sys.getswitchinterval()

    def work():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            change(number)

    thread = threading.Thread(target=work)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


ROWS = {"int": int, "array": lambda n: np.full(2, n), "tuple": lambda n: (n, np.full(2, n)), "list": lambda n: [n]}


def number_in(row):
    return row if isinstance(row, int) else row[0]


def saves_under(change, value, directory):
    with savegame.Checkpointer(directory, {"value": value}, keep_last=None) as ckpt:
        ckpt.resume()
        with changing(change):
            for step in range(1, 4):
                ckpt.save(step)
        ckpt.wait()
    saved = [checkpoint.load("value") for checkpoint in savegame.Run(directory).checkpoints]
    assert len(saved) == 3
    return saved


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("size", [100, 2000])
@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_each_key_keeps_its_value(tmp_path, cls, size, row):
    table = cls(((key, "key"), ROWS[row](key)) for key in range(size))

    def change(number):
        table[size + number, "key"] = ROWS[row](size + number)
        del table[number, "key"]

    for saved in saves_under(change, table, tmp_path):
        assert len(saved) in (size, size + 1)
        assert all(key == number_in(value) for (key, _), value in saved.items())


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("size", [100, 2000])
def test_a_deque_is_saved_as_it_was_at_one_moment(tmp_path, size, row):
    rows = collections.deque(map(ROWS[row], range(size)), size)
    for saved in saves_under(lambda number: rows.append(ROWS[row](size + number)), rows, tmp_path):
        first = number_in(saved[0])
        assert list(map(number_in, saved)) == list(range(first, first + size))


@pytest.mark.parametrize("cls", [dict, list, types.SimpleNamespace])
def test_rows_that_change_their_fields_stay_whole(tmp_path, cls):
    rows = [[n] if cls is list else cls(n=n) for n in range(1000)]
    fields = [vars(row) if cls is types.SimpleNamespace else row for row in rows]

    def change(number):
        row = fields[number % 1000]
        if cls is list:
            row[:] = row[:1] * (3 - len(row))
        elif row.pop("again", None) is None:
            row["again"] = row["n"]

    for saved in saves_under(change, rows, tmp_path):
        found = [row if cls is list else (row if cls is dict else vars(row)).values() for row in saved]
        assert [set(values) for values in found] == [{n} for n in range(1000)]


@pytest.mark.parametrize("slots", [False, True])
def test_a_class_that_another_thread_adds_to_is_saved_and_resumed(tmp_path, slots):
    """The first pickle of an instance adds `__slotnames__` to its class, and listeners pickle in the background."""

    def count(self):
        self.total += 1

    members = {f"method_{number}": count for number in range(3000)}
    cls = type("Tally", (), {**members, **({"__slots__": ("total",)} if slots else {})})

    def change(number):
        if number % 100:
            setattr(cls, f"__note_{number % 100}__", None)
        else:
            for name in [name for name in vars(cls).copy() if name.startswith("__note_")]:
                delattr(cls, name)

    def start(total):
        tally = cls()
        tally.total = total
        return tally, savegame.Checkpointer(tmp_path, {"tally": tally})

    with changing(change):
        tally, ckpt = start(0)
        with ckpt:
            ckpt.resume()
            tally.total = 7
            ckpt.save(1)
        tally, ckpt = start(1)  # another start, so that the resume reads the methods to tell settings from state
        with ckpt:
            ckpt.resume()
    assert tally.total == 7
