"""What was one object stays one, two stay two, and a restore writes only into the right objects."""

import collections
import dataclasses
import gc
import types

import numpy as np
import pytest
import torch

import savegame
from tests.state.restarts import STEPS, assert_resumes_exactly, cases, each_schedule, run, straight
from tests.support import assert_same


@dataclasses.dataclass
class Slot:
    t: int = 0


class Node:
    def __init__(self, parent):
        self.visits, self.children, self.parent = 0, [], parent


def begins_as_a_constant():
    first = np.zeros(3)
    loop = types.SimpleNamespace(h=first)

    def step(i):
        loop.h = first if i == 6 else loop.h + 1

    return {"loop": savegame.attrs(loop, "h")}, step, lambda: (loop.h, first)


def current_episode_is_listed():
    s = {"episodes": [], "current": None}

    def step(i):
        if i % 4 == 0:
            s["current"] = []
            s["episodes"].append(s["current"])
        s["current"].append(i)

    return {"s": s}, step, lambda: s


def agents_share_a_generator():
    s = {"rng": np.random.default_rng(0), "agents": [], "drawn": []}

    def step(i):
        if i < 2:
            s["agents"].append({"rng": s["rng"]})
        s["drawn"] += [int(agent["rng"].integers(1000)) for agent in s["agents"]]

    return {"s": s}, step, lambda: s["drawn"]


def row_of_another_item():
    buffer, s = np.zeros((4, 2)), {"row": None}

    def step(i):
        if i % 4 == 0:
            s["row"] = buffer[i // 4]
        s["row"] += i

    return {"buffer": buffer, "s": s}, step, lambda: buffer


def numpy_view_of_a_tensor():
    s = {}

    def step(i):
        if i == 0:
            s["tensor"] = torch.zeros(3, 4)
            s["column"] = s["tensor"].numpy()[::-1, 1]
        s["column"][0] += 1
        s["tensor"] *= 2

    return {"s": s}, step, lambda: s


def search_tree():
    tree = types.SimpleNamespace(root=Node(None), leaf=None)

    def step(i):
        node = Node(tree.leaf or tree.root)
        node.parent.children.append(node)
        tree.leaf = node
        while node:
            node.visits, node = node.visits + 1, node.parent

    return {"tree": savegame.attrs(tree)}, step, lambda: (tree.root.visits, tree.root.children[0].visits)


def shared_only_at_the_start():
    obs, x = {"image": np.zeros(2)}, [0]
    s = {"frames": collections.deque([obs] * 4, maxlen=4), "search": {"best": x, "current": x}}

    def step(i):
        s["frames"].append({"image": sum(frame["image"] for frame in s["frames"]) + 1})
        s["search"].update(best=[s["search"]["current"][0] + 1], current=[s["search"]["best"][0] * 2])

    return s, step, lambda: s


def slots(count):
    every = [Slot() for _ in range(count)]
    first = every[0]

    def step(i):
        first.t += i

    return {"slots": every}, step, lambda: (first, every[0])


def few_slots():
    return slots(255)


def many_slots():
    return slots(256)


def object_array():
    data = np.zeros(3, object)

    def step(i):
        data[0] += i

    return {"tree": {"data": data}}, step, lambda: data


def long_tuple_of_dicts():
    agents = tuple({"return": 0.0} for _ in range(256))

    def step(i):
        agents[0]["return"] += i

    return {"agents": agents}, step, lambda: agents


class Batch:
    def __init__(self, **fields):
        self.__dict__.update(fields)


class VectorBuffer:
    """As in Tianshou: the arrays are made at the first write, and the buffer of each env is a view of them."""

    def __init__(self):
        self.data, self.buffers = Batch(), [Batch(data=Batch(), index=0) for _ in range(2)]

    def add(self, value):
        if not vars(self.data):
            self.data = Batch(obs=np.zeros((16, 1)), done=np.zeros(16, bool))
            for number, buffer in enumerate(self.buffers):
                buffer.data = Batch(**{name: one[8 * number :][:8] for name, one in vars(self.data).items()})
        for number, buffer in enumerate(self.buffers):
            self.data.obs[8 * number + buffer.index] = value
            buffer.index += 1


def views_made_at_the_first_write():
    buffer = VectorBuffer()
    return {"buffer": savegame.attrs(buffer)}, buffer.add, lambda: buffer.buffers[1].data.obs


def views_made_at_the_start():
    buffer = VectorBuffer()
    buffer.buffers[0].index = buffer.buffers[1].index = -1
    buffer.add(0)
    return {"buffer": buffer}, buffer.add, lambda: buffer.buffers[1].data.obs


def nested_defaultdicts():
    q = collections.defaultdict(lambda: collections.defaultdict(lambda: collections.defaultdict(lambda: 1.0)))

    def step(i):
        q[i % 2][i // 4][i] += 1

    return {"q": q}, step, lambda: {a: {b: dict(row) for b, row in rows.items()} for a, rows in q.items()}


def large_table_of_defaultdicts():
    q = collections.defaultdict(lambda: collections.defaultdict(lambda: 1.0))

    def step(i):
        for place in range(300):
            q[place, 0][i] += 1

    return {"q": q}, step, lambda: {key: dict(row) for key, row in q.items()}


def defaultdicts_inside_a_factorys_dicts():
    q = collections.defaultdict(lambda: {"n": 0, "values": collections.defaultdict(lambda: np.random.rand())})

    def step(i):
        q[i % 2]["values"][i] += 1

    return {"q": q}, step, lambda: {key: dict(row["values"]) for key, row in q.items()}


class Counter:
    def __init__(self, seen):
        self.seen = seen

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class CopyingCounter(Counter):
    def load_state_dict(self, state):
        self.seen.clear()
        self.seen.extend(state["seen"])


def shared_with_a_state_dict(cls=Counter):
    log = {"seen": []}
    counter = cls(log["seen"])
    return {"counter": counter, "log": log}, lambda i: counter.seen.append(i), lambda: (log, counter.seen)


def shared_with_a_state_dict_that_copies():
    return shared_with_a_state_dict(CopyingCounter)


def array_shared_with_a_state_dict():
    log = {"seen": np.zeros(2)}
    counter = Counter(log["seen"])

    def step(i):
        counter.seen += i

    return {"counter": counter, "log": log}, step, lambda: (log, counter.seen)


def later_shared_with_a_state_dict():
    log, counter = {}, Counter(None)

    def step(i):
        if i == 0:
            log["seen"] = counter.seen = []
            log["rng"] = np.random.default_rng(0)
        counter.seen.append(int(log["rng"].integers(100)))

    return {"counter": counter, "log": log}, step, lambda: (log["seen"], counter.seen)


def generator_shared_with_a_state_dict():
    rng, drawn = np.random.default_rng(0), []
    counter = Counter(rng)
    state = {"counter": counter, "rng": rng, "drawn": drawn}
    return state, lambda i: drawn.extend([rng.random(), counter.seen.random()]), lambda: drawn


def double_buffers():
    front, back = np.zeros(2), np.ones(2)
    s = {"front": front, "back": back}

    def step(i):
        s["back"] += s["front"] + 1
        s["front"], s["back"] = s["back"], s["front"]

    return {"s": s}, step, lambda: (s, front, back)


PROGRAMS = [
    *(begins_as_a_constant, current_episode_is_listed, agents_share_a_generator, row_of_another_item),
    *(numpy_view_of_a_tensor, search_tree, shared_only_at_the_start, few_slots, many_slots, object_array),
    *(long_tuple_of_dicts, views_made_at_the_first_write, views_made_at_the_start, nested_defaultdicts),
    *(large_table_of_defaultdicts, defaultdicts_inside_a_factorys_dicts, shared_with_a_state_dict),
    *(shared_with_a_state_dict_that_copies, array_shared_with_a_state_dict, later_shared_with_a_state_dict),
    *(generator_shared_with_a_state_dict, double_buffers),
]


@each_schedule
@cases(PROGRAMS)
def test_a_restarted_program_ends_as_a_straight_one(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


@pytest.fixture(params=["collecting", "not collecting"])
def collector(request):
    if request.param == "not collecting":
        gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda size: np.zeros(1 << 18)], ids=["np", "torch", "large"])
@pytest.mark.parametrize("rows", [None, 1, 300])
def test_the_scripts_own_variable_is_restored_with_the_dict_that_names_it(tmp_path, collector, make, rows):
    def train(directory, stop):
        obs, replay = make(2), []
        loop = {"obs": obs}
        with savegame.Checkpointer(directory, {"replay": replay, "loop": loop}, every=1) as ckpt:
            for i in range(ckpt.resume(), stop):
                following = obs + 1
                if rows:
                    replay.append((obs, i, following))
                    replay += [(following[:2] + 0, i, following[:2] + 1) for _ in range(rows - 1)]
                loop["obs"] = obs = following
                del following
                ckpt.step(i + 1)
        assert ckpt.resumed is None or ckpt.resumed.exact
        return obs, replay

    for stop in (1, 3):
        train(tmp_path / "restarted", stop)
    assert_same(train(tmp_path / "restarted", 5), train(tmp_path / "straight", 5))


def test_a_defaultdict_whose_factory_training_made_has_it_again(tmp_path):
    with savegame.Checkpointer(tmp_path, {"s": (s := {})}) as ckpt:
        ckpt.resume()
        s["q"] = collections.defaultdict(lambda: 1.0, a=2.0)
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, {"s": (s := {})}) as ckpt:
        ckpt.resume()
    assert s == {"q": {"a": 2.0}} and s["q"]["b"] == 1.0 and ckpt.resumed.exact


def two_items_share():
    first, second = {"log": [], "n": 0}, {}

    def step(i):
        second["log"], second["weights"] = first["log"], first.setdefault("weights", np.zeros(4))
        second["half"] = first["weights"][2:]
        first["log"].append({"step": i})
        first["weights"] += 1

    return {"first": first, "second": second}, step, lambda: (first, second)


def test_a_path_is_loaded_through_references(tmp_path):
    (_, second), _ = run(two_items_share, tmp_path, 2)
    checkpoint = savegame.Run(tmp_path).latest
    assert_same(checkpoint.load("second"), second)
    assert_same(checkpoint.load("second.half"), second["half"])
    assert checkpoint.load("second.log.1.step") == 1
    whole = checkpoint.load()
    assert whole["first"]["log"] is whole["second"]["log"]
    assert np.shares_memory(whole["first"]["weights"], whole["second"]["half"])


def test_an_item_is_restored_without_the_one_that_it_refers_to(tmp_path):
    (_, second), _ = run(two_items_share, tmp_path, 2)
    savegame.Run(tmp_path).latest.restore({"second": (live := {})})
    assert_same(live, second)


@pytest.mark.parametrize("skip", ["first", "first.log"])
def test_what_is_skipped_keeps_its_live_value_though_another_item_refers_to_it(tmp_path, skip):
    run(two_items_share, tmp_path, 2)
    (first, second), _ = run(two_items_share, tmp_path, 2, skip=[skip])
    assert first["log"] == []
    assert_same(second["weights"], np.full(4, 2.0))


def test_skipping_a_reference_leaves_the_object_restored(tmp_path):
    run(two_items_share, tmp_path, 2)
    (first, second), _ = run(two_items_share, tmp_path, 2, skip=["second"])
    assert len(first["log"]) == 2 and second == {}


def test_a_skipped_container_is_not_written_through_another_that_holds_it(tmp_path):
    def program():
        log = []
        holder = {"log": log, "n": 0}

        def step(i):
            log.append(i)
            holder["n"] += 1

        return {"holder": holder, "log": log}, step, lambda: (holder, log)

    run(program, tmp_path, 2)
    (holder, log), _ = run(program, tmp_path, 2, skip=["log"])
    assert holder["n"] == 2 and log == [] and holder["log"] is log


def test_a_new_item_may_share_with_a_saved_one(tmp_path):
    def with_a_new_item():
        state, step, _ = two_items_share()
        third = {"log": state["first"]["log"]}
        return {"third": third, **state}, step, lambda: third["log"]

    run(two_items_share, tmp_path, 2)
    with pytest.raises(savegame.StateMismatchError, match="third"):
        run(with_a_new_item, tmp_path, STEPS)
    assert run(with_a_new_item, tmp_path, STEPS, allow_new=["third"])[0] == straight(with_a_new_item)


def test_a_rollback_takes_an_array_in_meta(tmp_path):
    with savegame.Checkpointer(tmp_path, {"x": {}}) as ckpt:
        ckpt.save(1, meta=np.ones(2))
    with savegame.Checkpointer(tmp_path, {"x": {}}) as ckpt:
        assert ckpt.rollback(1) == 1


def test_views_that_a_restore_has_built_can_go_through_torch_save(tmp_path):
    whole = torch.arange(3.0)
    with savegame.Checkpointer(tmp_path / "run", {"loop": (loop := {})}) as ckpt:
        loop.update(whole=whole, part=whole[1:])
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path / "run", {"loop": (loop := {})}) as ckpt:
        ckpt.resume()
    torch.save(loop, tmp_path / "loop.pt")
    assert torch.load(tmp_path / "loop.pt")["part"].tolist() == [1, 2]
