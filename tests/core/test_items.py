"""Items are restored in place."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest
import torch

import savegame
from tests.support import assert_same, run_code

pytestmark = pytest.mark.floor


def carry(directory, saved, live, **options):
    """Saves one item, and resumes another from it."""
    with savegame.Checkpointer(directory, {"item": saved}) as ckpt:
        ckpt.save(1)
    with savegame.Checkpointer(directory, {"item": live}, **options) as ckpt:
        ckpt.resume()
    return ckpt.resumed


@dataclasses.dataclass
class Curriculum:
    lesson: int
    returns: collections.deque
    rng: np.random.Generator
    critic: torch.nn.Module


def test_containers_and_what_they_hold_keep_their_identity(tmp_path):
    def build(lesson):
        return Curriculum(lesson, collections.deque([lesson], 5), np.random.default_rng(lesson), torch.nn.Linear(2, 1))

    saved, live = build(3), build(0)
    returns, rng, critic = live.returns, live.rng, live.critic
    carry(tmp_path, saved, live)
    assert (live.lesson, returns, rng.random()) == (3, saved.returns, saved.rng.random())
    assert_same(critic.state_dict(), saved.critic.state_dict())
    assert live.returns is returns and live.rng is rng and live.critic is critic


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ([1, 2, 3], [9]),
        ([1], [7, 8, 9]),
        ({"a": 1, 2: None}, {"b": 0}),
        ({1, 2}, {3}),
        (types.SimpleNamespace(a=1), types.SimpleNamespace(b=2)),
        ({"history": np.arange(5)}, {"history": np.arange(0)}),
        ({"obs": np.ones(2, np.float32)}, {"obs": None}),
        ((np.ones(2), [1]), (np.zeros(2), [])),
    ],
)
def test_containers_grow_and_shrink(tmp_path, saved, live):
    carry(tmp_path, saved, live)
    assert_same(live, saved)


def test_live_arrays_that_start_as_one_come_back_as_several(tmp_path):
    saved, live = collections.deque(np.full(3, i) for i in range(4)), collections.deque([np.full(3, 9)] * 4)
    carry(tmp_path, saved, live)
    assert_same(live, saved)


def test_views_of_a_restored_array_stay_valid(tmp_path):
    live = np.zeros((4, 6))
    carry(tmp_path, np.ones((4, 3)), live[:, ::2])
    assert live[0].tolist() == [1, 0, 1, 0, 1, 0]


def test_attrs_follows_names_that_are_rebound(tmp_path):
    variables = {"next_obs": np.zeros(2), "alpha": 0.1, "other": "saved"}
    with savegame.Checkpointer(tmp_path, {"loop": savegame.attrs(variables, "next_obs", "alpha")}) as ckpt:
        variables.update(next_obs=np.ones(2), alpha=0.2)
        ckpt.save(1)
        variables.update(next_obs=np.full(2, 5.0), alpha=0.3, other="live")
        ckpt.resume()
    assert_same(variables, {"next_obs": np.ones(2), "alpha": 0.2, "other": "live"})


class Noise:
    def __init__(self, level):
        self.level = level


class Agent:
    def __init__(self, rate):
        self.rate, self.noise, self.activation = rate, Noise(rate), lambda: rate


def test_attrs_without_names_takes_all_state_and_leaves_code(tmp_path):
    saved, live = Agent(1), Agent(2)
    saved.late = "set while training"
    noise = live.noise
    carry(tmp_path, savegame.attrs(saved), savegame.attrs(live))
    assert (live.rate, noise.level, live.late, live.activation()) == (1, 1, "set while training", 2)


def test_a_misspelt_attribute_is_refused_at_construction(tmp_path):
    with pytest.raises(savegame.UnsupportedValueError, match=r"agent\.rat: Agent has no 'rat'"):
        savegame.Checkpointer(tmp_path, {"agent": savegame.attrs(Agent(1), "rat")})


@pytest.mark.parametrize(
    "item", [3, "text", None, (1, 2), np.float32(1), np.broadcast_to(1, 3), (n for n in [])], ids=type
)
def test_an_item_that_cannot_be_restored_in_place_is_refused_with_a_remedy(tmp_path, item):
    with pytest.raises(savegame.UnsupportedValueError, match=r"^counter.*(attrs|Copy it)"):
        savegame.Checkpointer(tmp_path, {"counter": item})


def test_registered_types(tmp_path):
    class Built(Noise):
        pass

    class Filled(Noise):
        pass

    savegame.register(Built, save=lambda noise: noise.level, load=Built)
    savegame.register(Filled, save=vars, load=lambda noise, state: vars(noise).update(state))
    filled = Filled(0)
    live = [filled]
    carry(tmp_path, [Filled(1), Built(2), Built(3)], live)
    assert live[0] is filled
    assert [(type(one), one.level) for one in live] == [(Filled, 1), (Built, 2), (Built, 3)]


def test_a_class_that_no_live_value_shows_is_found_if_the_program_has_defined_it(tmp_path):
    Local = collections.namedtuple("Local", "a")
    live = []
    carry(tmp_path / "a", [Local(1)], live)
    assert_same(live, [Local(1)])


def test_a_class_that_the_program_has_not_defined_is_refused_by_name(tmp_path):
    code = """
        import dataclasses, savegame
        with savegame.Checkpointer("run", {"rows": [dataclasses.make_dataclass("Elsewhere", ["a"])(1)]}) as ckpt:
            ckpt.save(1)
    """
    run_code(code, cwd=tmp_path)
    refused = pytest.raises(savegame.StateMismatchError, match=r"Elsewhere.*types=")
    with savegame.Checkpointer(tmp_path / "run", {"rows": []}) as ckpt, refused:
        ckpt.resume()
    Elsewhere = dataclasses.make_dataclass("Elsewhere", ["a"])
    with savegame.Checkpointer(tmp_path / "run", {"rows": (rows := [])}, types=[Elsewhere]) as ckpt:
        ckpt.resume()
    assert rows == [Elsewhere(1)]


def test_a_load_state_dict_that_clears_first_gets_the_saved_values(tmp_path, tiny_parts):
    class Buffer:
        def __init__(self, value):
            self.rows = np.full(4000, value)

        def state_dict(self):
            return {"rows": self.rows}

        def load_state_dict(self, state):
            self.rows[:] = 0
            self.rows[:] = state["rows"]

    live = Buffer(2)
    carry(tmp_path, Buffer(1), live)
    assert (live.rows == 1).all()


def test_an_inexact_item_is_restored_and_reported(tmp_path):
    live = {"level": 0}
    report = carry(tmp_path, savegame.inexact({"level": 4}), savegame.inexact(live))
    assert (live, report.exact, report.inexact) == ({"level": 4}, False, ["item: declared inexact"])


def test_global_generators_are_restored_and_saving_draws_nothing(tmp_path):
    def draw():
        return random.gauss(0, 1), np.random.normal(), torch.randn(1).item()

    def seed():
        random.seed(1), np.random.seed(2), torch.manual_seed(3), draw()

    seed()
    expected = draw()
    seed()
    with savegame.Checkpointer(tmp_path, {}) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        assert draw() == expected
        ckpt.resume()
    assert draw() == expected


def test_a_normaliser_in_a_wrapper_is_saved_with_the_weights(tmp_path):
    code = """
        import sys, gymnasium as gym, savegame
        env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
        env.reset(seed=int(sys.argv[2]))
        with savegame.Checkpointer(sys.argv[1], {"env": env}) as ckpt:
            if not ckpt.resume(allow_new=["seed"]):
                for action in (0, 1, 1, 0, 1):
                    env.step(action)
                ckpt.save(5)
            print(env.step(0)[0].tolist(), env.obs_rms.mean.tolist(), env.reset()[0].tolist())
    """
    assert run_code(code, tmp_path, 1).stdout == run_code(code, tmp_path, 2).stdout


@pytest.mark.parametrize("key", [int, "layer{}".format, lambda number: (number, 1)])
def test_arrays_are_named_by_where_they_are_now(tmp_path, key):
    """The names of one save are used for the next while an item keeps its shape."""
    log, table = [], {key(number): {"w": np.full(2, number)} for number in range(20)}
    with savegame.Checkpointer(tmp_path, {"log": log, "table": table}) as ckpt:
        for step in range(20, 26):
            log.append(np.zeros(1))
            if step % 2:
                for at, old in enumerate(list(table)):
                    table[key(step * 100 + at)] = table.pop(old)
            ckpt.save(step)
            ckpt.wait()
            names = [spec.name for spec in savegame.run.stored(savegame.Run(tmp_path).latest).items["table"].arrays]
            assert names == [f"table.{one}.w" for one in table]
