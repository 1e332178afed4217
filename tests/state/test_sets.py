"""Sets come back with their order, or the resume says that they did not."""

import json
import os
import random
import subprocess
import sys
import textwrap

import pytest

import savegame
from savegame.state.objects import set_layouts

pytestmark = pytest.mark.pythons


class Bag(set):
    pass


def churn(one, rng, steps):
    """Change a set at random, and return all that its order decided."""
    shown = []
    for _ in range(steps):
        member = rng.choice([rng.randrange(500), (rng.randrange(9), rng.randrange(9)), f"s{rng.randrange(50)}"])
        action = rng.random()
        if action < 0.55 or not one:
            one.add(member)
        elif action < 0.8:
            one.discard(rng.choice(list(one)))
        else:
            shown.append(one.pop())
    return [*shown, *one]


def test_this_python_has_sets_as_expected():
    assert set_layouts.read([{0, 2}]) == [bytes([0b01000100, 0])]


@pytest.mark.parametrize("many", [3, 400])
def test_sets_go_on_as_in_a_straight_run(tmp_path, many):
    def run(directory, stop):
        rng, shown = random.Random(0), []
        twins = [set(), Bag(), set(range(100))]
        state = {"item": set(), "twins": list(twins), "made": [], "frozen": [], "rng": rng, "shown": shown}
        with savegame.Checkpointer(directory, state, every=None) as ckpt:
            for _ in range(ckpt.resume(), stop):
                state["made"] += [rng.choice([set, set, Bag])() for _ in range(many // 3)]
                shown += (churn(one, rng, rng.randrange(40)) for one in (state["item"], *twins, *state["made"]))
                state["frozen"].append(frozenset(twins[2]) - frozenset(twins[0]))
                shown += map(list, state["frozen"])
            ckpt.save(stop)
        assert ckpt.resumed is None or ckpt.resumed.exact, ckpt.resumed
        return shown

    run(tmp_path / "b", 2), run(tmp_path / "b", 4)
    assert run(tmp_path / "b", 6) == run(tmp_path / "a", 6)


def test_a_twin_with_the_same_members_gets_the_saved_table(tmp_path):
    trained, live = {1, 9, 17}, {1, 9, 17}
    with savegame.Checkpointer(tmp_path, {"one": trained}) as ckpt:
        trained.update(range(100, 200))
        trained.difference_update(range(100, 200))
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, {"one": live}) as ckpt:
        ckpt.resume()
    assert churn(live, random.Random(0), 50) == churn(trained, random.Random(0), 50)


def test_many_small_sets_take_little_room(tmp_path):
    rng = random.Random(0)
    sets = [set(rng.sample(range(100), rng.randrange(8))) for _ in range(20_000)]
    as_sets, as_lists = (savegame.save(tmp_path / c.__name__, {"x": list(map(c, sets))}) for c in (set, list))
    sizes = [sum(file.stat().st_size for file in one.path.rglob("*")) for one in (as_sets, as_lists)]
    assert sizes[0] < sizes[1] + 8 * len(sets)
    assert len((as_sets.path / "manifest.json").read_text()) < 10_000


def test_no_layout_can_spoil_a_set(tmp_path, monkeypatch):
    rng = random.Random(0)
    sets = [cls(rng.sample(range(1000, 1040), rng.randrange(7))) for _ in range(1500) for cls in (set, frozenset)]

    def forged(one):
        size = rng.choice([8, 8, 16, 32, 12])
        slots = [1] * len(one) + [rng.choice([2, 2, 2, 3])] * rng.choice([0, 1, size - len(one)])
        slots = rng.sample([*slots, *[0] * size][:size], size)
        fitting = int("".join(f"{slot:02b}" for slot in slots), 2).to_bytes(size // 4, "big")
        return rng.choice([fitting, fitting + rng.randbytes(7), rng.randbytes(rng.randrange(12))])

    with monkeypatch.context() as patch:
        patch.setattr(set_layouts, "read", lambda found: list(map(forged, found)))
        checkpoint = savegame.save(tmp_path / "saved", {"sets": sets})
    for loaded, one in zip(checkpoint.load("sets"), sets, strict=True):
        assert sorted(loaded) == sorted(one) and all((n in loaded) == (n in one) for n in range(1000, 1040))
        if type(one) is set:
            loaded.update(range(1000, 1040))
            assert sorted(loaded.pop() for _ in range(len(loaded))) == list(range(1000, 1040))


def test_members_that_are_not_the_sets_own_are_refused():
    one = {1000, 1001}
    (layout,), (first, _) = set_layouts.read([one]), one
    assert not set_layouts.arrange(one, [first, first], layout)
    assert not set_layouts.arrange(one, [first, object()], layout)
    assert not set_layouts.arrange(one | {5}, list(one), layout)


def test_without_layouts_the_members_come_back_and_a_lost_order_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(set_layouts, "_memory", lambda: None)
    for live in (set(), set()):
        with savegame.Checkpointer(tmp_path, {"one": live}) as ckpt:
            if not ckpt.resume():
                live.update(range(100))
                live.difference_update(set(range(100)) - {7, 8})
                assert list(live) == [7, 8]
                ckpt.save(1)
    manifest = json.loads((ckpt.resumed.checkpoint.path / "manifest.json").read_text())
    assert manifest["items"]["one"]["graph"]["tables"][0] == {"t": "set", "n": 1}
    assert live == {7, 8} and [gap.path for gap in ckpt.resumed.gaps] == ["one"]


SCRIPT = """
    import copy, json, sys, types
    import savegame

    class Loader:
        names = set("klmnopqrst")
        def state_dict(self): return {"names": set(self.names)}
        def load_state_dict(self, state): self.names = state["names"]

    config = types.SimpleNamespace(names=set("abcdefghij"), frozen=frozenset("0123456789"))
    seen, shown, copies, order = set(), [], [], list(config.names)
    state = {"seen": seen, "shown": shown, "config": config, "copies": copies, "loader": Loader()}
    with savegame.Checkpointer(sys.argv[1], state, every=None) as ckpt:
        for step in range(ckpt.resume(), int(sys.argv[2])):
            seen.update(f"level {step} {number}" for number in range(6))
            shown.append(seen.pop())
            copies.append(copy.deepcopy(config))
        ckpt.save(int(sys.argv[2]))
    assert "PYTHONHASHSEED" not in str(ckpt.resumed) or list(config.names) == order
    print(json.dumps([shown, ckpt.resumed and ckpt.resumed.inexact]))
"""


def test_strings_keep_their_order_under_one_hash_seed_and_are_named_under_another(tmp_path):
    def run(name, stop, seed):
        command = [sys.executable, "-c", textwrap.dedent(SCRIPT), str(tmp_path / name), str(stop)]
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)

    run("b", 3, "1")
    assert run("b", 6, "1") == [run("a", 6, "1")[0], []]
    (gap,) = run("b", 8, "2")[1]
    assert gap.startswith("seen is a set whose order did not come back") and "PYTHONHASHSEED" in gap


class Node:
    pass


def test_sets_of_objects_that_hash_by_address_keep_their_order(tmp_path):
    def numbers(group):
        return [(one[0] if type(one) is tuple else one).number for one in group]

    for start in ("new", "resumed", "again"):
        held = [Node() for _ in range(5)]
        groups = [set(held)]
        with savegame.Checkpointer(tmp_path, {"groups": groups}) as ckpt:
            step = ckpt.resume()
            if start == "new":
                made = [Node() for _ in range(40)]
                for number, node in enumerate([*held, *made]):
                    node.number = number
                groups += [set(made), frozenset(made[:2]), {(node, 1) for node in made[:9]}]
                groups[1].add(groups[1].pop())
                order = list(map(numbers, groups))
            ckpt.save(step + 1)
        if start == "new":
            popped = numbers([groups[1].pop() for _ in range(40)])
    assert ckpt.resumed.exact and list(map(numbers, groups)) == order and groups[0] == set(held)
    assert all(one in group and Node() not in group for group in groups for one in group)
    assert numbers([groups[1].pop() for _ in range(40)]) == popped


def test_large_sets_of_objects_that_hash_by_address_are_named_up_to_a_few(tmp_path):
    states = [{"groups": []}, {"groups": []}]
    for state in states:
        with savegame.Checkpointer(tmp_path, state) as ckpt:
            if not ckpt.resume():
                state["groups"] += [{Node() for _ in range(150)} for _ in range(8)]
                ckpt.save(1)
    assert [gap.path.partition(".")[0] for gap in ckpt.resumed.gaps] == ["groups"] * 5  # one may keep its order by luck
    assert " more" in ckpt.resumed.inexact[-1]
    assert all(len(group) == 150 and all(node in group for node in group) for group in state["groups"])
