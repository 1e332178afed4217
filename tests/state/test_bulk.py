"""Plain data of any shape is ordinary, and an array costs what its memory costs. These tests need only NumPy."""

import collections
import copy
import dataclasses
import math
import os
import struct

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import savegame
from savegame.format import limits
from tests.support import assert_same

pytestmark = pytest.mark.pythons

Transition = collections.namedtuple("Transition", "observation action reward done")


@dataclasses.dataclass(eq=False)
class Link:
    value: int
    after: "Link | None" = None


def save(directory, state):
    with savegame.Checkpointer(directory, state, every=None) as ckpt:
        ckpt.resume()
        ckpt.save(1)


def resume(directory, state):
    with savegame.Checkpointer(directory, state, every=None) as ckpt:
        assert ckpt.resume() == 1
    return ckpt.resumed


def load(directory):
    return savegame.Run(directory).latest.load("loop", types=[Link, Transition])["value"]


@pytest.fixture(params=["into nothing", "into its like", "rollback", "load"])
def restored(request, tmp_path):
    """Return a function that saves what `make` gives, and returns what a restore makes of it."""

    def restored(make):
        loop = {"value": make() if request.param == "into its like" else None}
        with savegame.Checkpointer(tmp_path, {"loop": loop}, every=None) as ckpt:
            ckpt.resume()
            loop["value"] = make()
            ckpt.save(1)
            if request.param == "rollback":
                ckpt.rollback(1)
                assert ckpt.resumed.exact
                return loop["value"]
        if request.param == "load":
            return load(tmp_path)
        loop = {"value": make() if request.param == "into its like" else None}
        assert resume(tmp_path, {"loop": loop}).exact
        return loop["value"]

    return restored


anew_and_in_place = pytest.mark.parametrize("restored", ["into nothing", "rollback"], indirect=True)


def size_of(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


def test_containers_that_hold_themselves(restored):
    def make():
        items, table, queue, boxes = [1], {}, collections.deque(maxlen=3), np.empty(2, object)
        items += [items, table]
        table.update(table=table, queue=queue)
        queue.extend([queue, boxes])
        boxes[0], boxes[1] = boxes, items
        return items

    items = restored(make)
    table, (queue, boxes) = items[2], items[2]["queue"]
    assert items[1] is items and table["table"] is table and table["queue"] is queue and queue.maxlen == 3
    assert boxes[0] is boxes and boxes[1] is items


@pytest.mark.parametrize("count", [1, 300])
def test_cycles_through_tuples_sets_and_keys(restored, count):
    def cycle(number):
        link, children = Link(number), []
        edge = ((children,), Transition(link, 1, 0.5, False))
        children.append(edge)
        link.after = {"edge": edge, (link, 0): frozenset([link]), "open": {link}}
        return edge

    edges = restored(lambda: [cycle(number) for number in range(count)])
    assert len(edges) == count
    for number, edge in enumerate(edges):
        link = edge[1].observation
        assert edge[0][0][0] is edge is link.after["edge"] and link.value == number
        assert link.after[link, 0] == link.after["open"] == {link}


@pytest.mark.parametrize("restored", ["into nothing"], indirect=True)
def test_a_linked_chain_of_100_000(restored):
    def make():
        head = None
        for number in range(100_000):
            head = Link(number, head)
        return head

    head, values = restored(make), []
    while head is not None:
        values.append(head.value)
        head = head.after
    assert values == list(reversed(range(100_000)))


def test_tuples_nested_deeper_than_the_stack(restored):
    def make():
        path = ()
        for number in range(3000):
            path = (number, path)
        return path

    path = restored(make)
    for number in reversed(range(3000)):
        assert path[0] == number
        path = path[1]
    assert path == ()


def test_shared_tuples_are_not_unfolded(restored, tmp_path):
    def make():
        tree = ([0],)
        for _ in range(60):
            tree = (tree, tree)
        return tree

    tree = restored(make)
    shares = [(tree := tree[0]) and tree[0] is tree[1] for _ in range(59)]
    assert all(shares)
    assert tree[0] == ([0],)
    assert size_of(tmp_path) < 200_000


@anew_and_in_place
@pytest.mark.parametrize("length", [255, 256, 4096, 4097])
def test_lists_of_any_length(restored, length):
    def make():
        rng = np.random.default_rng(0)
        frames = list(rng.random((length + 1, 2), np.float32))
        frames[-1] = np.zeros((0, 3), np.int8)
        return {
            "rewards": [0, *rng.random(length - 3).tolist(), True, np.float32(1)],
            "names": [f"level {number % 7}" for number in range(length)],
            "replay": collections.deque((Transition(one, np.int64(3), 0.5, False) for one in frames[:-1]), length),
            "next": frames[1:],
        }

    found = restored(make)
    assert_same(found, make())
    assert all(one.observation is frame for one, frame in zip(list(found["replay"])[1:], found["next"], strict=False))


ODD = {
    "uneven dicts": [{}, {"a": 1, "b": 2}, {"b": 2.0, "a": None}, {"a": {"a": []}}, {1: 1, "1": 2}, {"a.b": 1, "": 2}],
    "keys": [{(0, 1): 1.0, (0, (1, "x")): 2.0, (): 3, None: 4, 1.5: 5, b"x": 6, frozenset([1]): 7, (np.int64(2),): 8}],
    "ints": [0, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64, 2**53 + 1, -(7**400), True, np.uint64(2**64 - 1)],
    "strings": ["", "\0", "a\0", "\ud800", "\ud83d", "\ude00", "\ud83d\ude00", "😀", "é\n", "NaN", b"", b"\xff\0"],
    "numpy's strings": [np.str_("a"), np.str_("bcd"), np.str_(""), np.bytes_(b"x"), np.array(["a", "é\0b"])],
    "floats": [math.nan, math.inf, -math.inf, -0.0, 5e-324, np.float32("nan"), np.float16(-0.0), complex(1, math.inf)],
    "objects": [np.array(None, object), np.array({"a": 1}), np.empty((0, 2), object), np.array([[1], None], object)],
}


@anew_and_in_place
@pytest.mark.parametrize("name", ODD)
def test_odd_values_alone_and_in_bulk(restored, name):
    def make():
        return [copy.deepcopy(ODD[name]), [one for _ in range(300) for one in copy.deepcopy(ODD[name])]]

    assert_same(restored(make), make())


@pytest.mark.parametrize("count", [1, 5000])
def test_a_nan_keeps_its_bits_and_each_is_a_key_of_its_own(restored, count):
    bits = struct.pack("<Q", 0xFFF8_0000_0000_0123)
    values, table = restored(lambda: (list(struct.unpack("<d", bits)) * count, {float("nan"): n for n in range(3)}))
    assert struct.pack(f"<{count}d", *values) == bits * count
    assert list(table.values()) == [0, 1, 2]


VIEWS = {
    "windows": lambda series: sliding_window_view(series, 200),
    "every other window, reversed": lambda series: sliding_window_view(series, 400)[::-2],
    "windows of a column": lambda series: sliding_window_view(series.reshape(-1, 2)[:, 1], 400),
    "broadcast": lambda series: np.broadcast_to(series, (200, len(series))),
    "broadcast scalar": lambda series: np.broadcast_to(series[0].item(), (1000, 1000)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_an_overlapping_view_costs_what_its_memory_costs(restored, tmp_path, name):
    def make():
        return VIEWS[name](np.random.default_rng(0).random(10_000))

    found = restored(make)
    assert_same(found, make())
    assert found.strides == make().strides
    assert size_of(tmp_path) < 300_000


@anew_and_in_place
@pytest.mark.parametrize("name", list(VIEWS)[:-1])
def test_an_overlapping_view_still_follows_its_base(restored, name):
    def make():
        series = np.random.default_rng(0).random(2000)
        return VIEWS[name](series), series

    view, series = restored(make)
    series += 1
    assert_same(view, VIEWS[name](series))


@pytest.fixture
def dataset(tmp_path):
    np.save(tmp_path / "dataset.npy", np.random.default_rng(0).random((20_000, 8)))
    return tmp_path / "dataset.npy"


def mapping(dataset):
    rows = np.load(dataset, mmap_mode="r")
    return {"loop": {"value": [rows, rows[100:, 2], np.asarray(rows)[::-1]]}}


def test_a_read_only_map_is_noted_and_not_copied(tmp_path, dataset):
    save(tmp_path / "run", mapping(dataset))
    assert size_of(tmp_path / "run") < 50_000
    os.utime(dataset, (1, 1))  # as when it is copied to another node
    expected = mapping(dataset)["loop"]["value"]
    for state in (mapping(dataset), {"loop": {"value": None}}):
        assert resume(tmp_path / "run", state).exact
        assert_same(state["loop"]["value"], expected)
        assert not any(one.flags.writeable for one in state["loop"]["value"])
    assert_same(load(tmp_path / "run"), expected)


@pytest.mark.parametrize("rows", [20_000, 20_001], ids=["other values", "other size"])
def test_a_mapped_file_that_changed_is_reported_by_resume_and_refused_by_load(tmp_path, dataset, rows):
    os.utime(dataset, (1, 1))
    save(tmp_path / "run", mapping(dataset))
    np.save(dataset, np.zeros((rows, 8)))
    with pytest.raises(savegame.SavegameError, match=r"dataset\.npy"):
        load(tmp_path / "run")
    if rows == 20_000:
        report = resume(tmp_path / "run", mapping(dataset))
        assert not report.exact and "dataset.npy" in str(report.inexact)
    else:
        with pytest.raises(savegame.StateMismatchError, match=r"dataset\.npy"):
            resume(tmp_path / "run", mapping(dataset))


def test_a_state_past_the_limit_is_refused_and_the_run_is_intact(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 10_000)
    loop = {"value": list(range(1000))}
    with savegame.Checkpointer(tmp_path, {"loop": loop}, every=None) as ckpt:
        ckpt.resume()
        ckpt.save(1)
        loop["value"] = list(range(20_000))
        with pytest.raises(savegame.UnsupportedValueError, match=r"loop.*more than 10,000 values.*arrays"):
            ckpt.save(2)
        assert load(tmp_path) == list(range(1000))
        loop["value"] = np.array(loop["value"])
        ckpt.save(3)
    assert_same(load(tmp_path), np.arange(20_000))


@pytest.mark.parametrize("count", [2, 2000])
def test_arrays_that_the_script_holds_through_tuples_are_not_written_when_they_have_moved(tmp_path, count):
    def run(directory, stop):
        firsts = [(np.full(2, float(n)),) for n in range(count)]
        rows = list(firsts)
        with savegame.Checkpointer(directory, {"rows": rows}) as ckpt:
            for step in range(ckpt.resume(), stop):
                rows.append(rows.pop(0))
                ckpt.save(step + 1)
        return [[row[0].tolist() for row in some] for some in (firsts, rows)]

    run(tmp_path / "stopped", 1)
    assert run(tmp_path / "stopped", 3) == run(tmp_path / "straight", 3)


def test_a_key_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "KEY_DEPTH", 500)
    key = ()
    for _ in range(600):
        key = (key,)
    with pytest.raises(savegame.SavegameError, match="nests deeper than 500"):
        savegame.save(tmp_path / "saved", {key: 1})
    assert not list(tmp_path.iterdir())


def test_long_integers_keep_their_places_among_many_short_ones(restored):
    def make():
        return [1 << 63 if number in (0, 4095, 4096, 9999) else -number for number in range(10_000)]

    assert restored(make) == make()


def test_many_defaultdicts_keep_their_own_factories(restored):
    def make():
        return [collections.defaultdict((float, list, None)[number % 3], {number: 1}) for number in range(600)]

    assert [(one.default_factory, one) for one in restored(make)] == [(one.default_factory, one) for one in make()]
