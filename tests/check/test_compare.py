import collections
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch

import savegame
from savegame.check import compare
from savegame.check.digest import digest

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    value: object


def changed(array, index, value):
    array[index] = value
    return array


CASES = [
    (0.0, -0.0, "x: 0.0 vs -0.0"),
    (1, True, "x: 1 (int) vs True (bool)"),
    (np.float32(0.1), np.float32(0.2), "x: 0.1 vs 0.2"),
    ({"a": float("nan")}, {"a": float("nan"), "b": 1}, "x.b: missing vs present"),
    ([1, 2, 3], [1, 5, 6], "x.1: 2 vs 5"),
    (collections.deque([1]), collections.deque([1, 2]), "x: length 1 vs 2"),
    ({1}, {2}, "x: {1} vs {2}"),
    (Pair(1, Box("a")), Pair(1, Box("b")), "x.right.value: 'a' vs 'b'"),
    (np.zeros(2), np.zeros(3), "x: float64 (2,) vs float64 (3,)"),
    (np.array([{"a": 1}]), np.array([{"a": 2}]), "x.0.a: 1 vs 2"),
    (np.zeros((2, 3)).T, changed(np.zeros((3, 2)), (2, 0), np.nan), "x: 0.0 vs nan at [2, 0]; 1 of 6 elements differ"),
    (
        np.zeros(5 << 20, np.uint8),
        changed(np.zeros(5 << 20, np.uint8), slice(-2, None), 9),
        "x: 0 vs 9 at [5242878]; 2 of 5242880 elements differ",
    ),
    (torch.tensor(0.1), torch.tensor(0.2), "x: 0.1 vs 0.2"),
    (torch.ones(1, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.bfloat16), "x: 1.0 vs 0.0"),
    (random.Random(0), random.Random(1), "x: the generators are in different states"),
    (np.random.default_rng(0), np.random.default_rng(1), "x: the generators are in different states"),
]


@pytest.mark.parametrize(("one", "other", "text"), CASES, ids=[case[2] for case in CASES])
def test_differences_in_memory_on_disk_and_by_fingerprint(tmp_path, one, other, text):
    assert list(map(str, compare.differences(one, other, "x"))) == [text]
    assert list(compare.differences(one, copy.deepcopy(one))) == []
    assert digest(one) == digest(copy.deepcopy(one)) != digest(other)
    first, second = savegame.save(tmp_path / "a", {"x": one}), savegame.save(tmp_path / "b", {"x": other})
    assert list(map(str, compare.between(first, second))) == [text]
    assert compare.between(first, second, ignore=["x"]) == compare.between(first, first) == []


def test_cycles_and_long_chains():
    def ring(value):
        nodes = [{"value": 0} for _ in range(3000)]
        for node, after in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
            node["next"] = after
        nodes[-1]["value"] = value
        return nodes[0]

    assert compare.differences(ring(1), ring(1)) == []
    assert [one.detail for one in compare.differences(ring(1), ring(2))] == ["1 vs 2"]


def test_arrays_without_elements_and_missing_items(tmp_path):
    first = savegame.save(tmp_path / "a", {"x": [np.zeros((0, 3)), 1], "y": 1})
    second = savegame.save(tmp_path / "b", {"x": [np.zeros((0, 3)), 2]})
    assert list(map(str, compare.between(first, second))) == ["x.1: 1 vs 2", "y: present vs missing"]
