"""What a journal does when a replay is cheap, dear or impossible."""

import copy
import inspect
import logging
import pickle
import socket
from datetime import timedelta

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import savegame
from savegame.state.kinds.simulators import replaying, tape
from tests.simulators import homemade
from tests.simulators.harness import Player
from tests.simulators.light import atari_vector, lander, walker
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
NO_TIME = timedelta(microseconds=1)


def play(player, steps):
    return [player.advance()[0] for _ in range(steps)]


def save(directory, player, steps, then=lambda: None, **options):
    with savegame.Checkpointer(directory, {"player": player}, **options) as ckpt:
        start = ckpt.resume()
        play(player, steps)
        then()
        ckpt.save(start + steps)
    return player


def resume(directory, player, **options):
    with savegame.Checkpointer(directory, {"player": player}, **options) as ckpt:
        ckpt.resume()
    return ckpt.resumed


def calls_saved(directory):
    (layer, *_) = savegame.Run(directory).latest.load()["player"].env.values()
    return {name: len(list(tape.values_on(one))) for name, one in layer["$journal"].items() if name != "ends"}


def test_of_independent_episodes_only_the_last_is_kept(tmp_path):
    save(tmp_path, Player(lander(max_episode_steps=10)), 3 * 11 + 4)
    assert calls_saved(tmp_path) == {"episode": 1 + 4}


@pytest.mark.parametrize("steps", [5, 200])
def test_an_unseeded_lander_is_exact(tmp_path, steps):
    saved, live = save(tmp_path, Player(lander(), None), steps), Player(lander(), None)
    assert resume(tmp_path, live).exact
    assert play(live, 400) == play(saved, 400)


def test_a_lander_can_be_rolled_back(tmp_path):
    player = Player(lander())
    with savegame.Checkpointer(tmp_path, {"player": player}) as ckpt:
        play(player, 150)
        ckpt.save(150)
        expected = play(player, 400)
        ckpt.rollback(150)
        assert ckpt.resumed.exact and play(player, 400) == expected


def test_a_reset_between_the_checkpointer_and_the_resume_is_not_made_twice(tmp_path):
    def train(steps):
        env = walker()
        with savegame.Checkpointer(tmp_path, {"env": env}) as ckpt:
            env.reset(seed=1)
            found = [env.step(np.ones(4))[0] for _ in range(ckpt.resume(), steps)]
            ckpt.save(steps)
        return found, ckpt.resumed

    train(10)
    found, report = train(30)
    straight = walker()
    straight.reset(seed=1)
    assert report.exact
    assert_same(found, [straight.step(np.ones(4))[0] for _ in range(30)][10:])


def test_an_unseeded_walker_goes_on_with_its_episode_and_is_not_called_exact(tmp_path):
    saved, live = save(tmp_path, Player(walker(), None), 10), Player(walker(), None)
    (why,) = resume(tmp_path, live).inexact
    assert "does not begin as it did" in why and "goes on, but later ones may differ" in why
    assert play(live, 5) == play(saved, 5)


@pytest.mark.parametrize("vector", [None, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_past_the_limit_the_next_step_ends_the_episode_that_the_script_is_in(tmp_path, caplog, vector, forked_workers):
    def make():
        env = gym.wrappers.RecordEpisodeStatistics
        return Player(vector([lambda: env(walker())] * 2) if vector else env(walker()))

    saved, live = save(tmp_path, make(), 10, max_replay=NO_TIME), make()
    assert 'to replay (to allow more, give max_replay="1h")' in caplog.text
    assert "the next step ends it as truncated" in resume(tmp_path, live).inexact[0]
    observation, reward, terminated, truncated, info = live.env.step(live.act())
    assert_same(observation, saved.observation)
    assert np.all(truncated) and not np.any(terminated) and not np.any(reward) and np.all(info["episode"]["l"] == 11)
    live.has_ended = vector is None
    assert not any(live.advance()[1] for _ in range(5))


def test_past_the_limit_nothing_is_recorded(tmp_path):
    save(tmp_path, Player(walker()), 10, max_replay=NO_TIME)
    assert calls_saved(tmp_path) == {}


def test_a_lower_limit_holds_at_the_resume(tmp_path):
    save(tmp_path, Player(walker()), 10)
    assert "would take more than" in resume(tmp_path, Player(walker()), max_replay=NO_TIME).inexact[0]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_native_vector_env_ends_its_lost_episodes_in_its_own_way(tmp_path, mode):
    saved = save(tmp_path, Player(atari_vector(autoreset_mode=mode)), 10, max_replay=NO_TIME)
    live = Player(atari_vector(autoreset_mode=mode))
    assert not resume(tmp_path, live).exact
    observation, reward, _, truncated, info = live.env.step(live.act())
    assert truncated.all() and not reward.any()
    assert_same(info.get("final_obs", observation), saved.observation)
    assert not any(live.advance()[1] for _ in range(2))


def test_a_vector_env_that_returns_whichever_finish_first_is_not_replayed(tmp_path):
    saved, live = ({"env": atari_vector(batch_size=1)} for _ in range(2))
    with savegame.Checkpointer(tmp_path, saved) as ckpt:
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, live) as ckpt:
        ckpt.resume()
    assert "whichever envs finish first" in ckpt.resumed.inexact[0]


def test_an_env_that_does_not_repeat_itself_is_not_recorded_in_vain(tmp_path):
    class Pushed(Player):
        def act(self):
            self.env.unwrapped.hull.ApplyForceToCenter((50, 0), True)
            return super().act()

    save(tmp_path, Pushed(walker()), 10)
    assert "gave another result at call 1 of the 10" in resume(tmp_path, Pushed(walker())).inexact[0]
    save(tmp_path, Pushed(walker()), 10)
    assert "history" not in calls_saved(tmp_path)


def lift_lander(core):
    core.lander.position += (0, 1)


def lift_paddle(core):
    core.balls[0].position += (0, 1)


def lift_ball(core):
    import pybullet

    pybullet.resetBasePositionAndOrientation(core.ball, (0, 0, 9), (0, 0, 0, 1), core.client)


@pytest.mark.parametrize(
    ("make", "change", "named"),
    [
        (lander, lift_lander, "world"),
        (homemade.Paddles, lift_paddle, "space"),
        (homemade.Paddles, lambda core: core.wind.update(east=1.0), "wind"),
        (homemade.Ball, lift_ball, "pybullet"),
    ],
)
def test_a_change_from_outside_that_no_step_has_shown_yet_is_a_gap(tmp_path, make, change, named):
    def player():
        homemade.random.seed(0)
        return Player(make())

    saved = player()
    save(tmp_path, saved, 5, then=lambda: change(saved.env.unwrapped)).close()
    live = player()
    assert f"differs from the saved env in {named}." in resume(tmp_path, live).inexact[0]
    live.close()


def test_an_attribute_that_was_set_after_the_last_step_is_restored(tmp_path):
    saved, live = Player(lander(enable_wind=True)), Player(lander(enable_wind=True))
    save(tmp_path, saved, 5, then=lambda: setattr(saved.env.unwrapped, "wind_power", 1.5))
    assert resume(tmp_path, live).exact and play(live, 300) == play(saved, 300)


class Robot(homemade.Paddles):
    """Plans with a physics engine, and sends what it has planned."""

    def __init__(self, wire):
        super().__init__()
        self.wire = wire

    def step(self, action):
        self.wire.send(b"!")
        return super().step(action)


def test_an_env_that_may_drive_hardware_is_not_replayed(tmp_path):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        save(tmp_path, Player(Robot(ours)), 5)
        (why,) = resume(tmp_path, Player(Robot(ours))).inexact
        assert "may lead to hardware" in why and theirs.recv(100) == b"!" * 5


def test_an_address_is_not_written_back(tmp_path):
    saved, live = save(tmp_path, Player(homemade.Counter()), 5), Player(homemade.Counter())
    own = live.env.handle
    assert "Counter calls ctypes" in resume(tmp_path, live).inexact[0]
    assert live.env.handle == own != saved.env.handle


class Engine:
    def __init__(self):
        self.handle, self.steps = homemade.LIBC.calloc(1, 8), 0


def test_an_address_outside_an_env_is_a_gap_of_its_own(tmp_path):
    saved, live = Engine(), Engine()
    own = live.handle
    with savegame.Checkpointer(tmp_path, {"engine": saved}) as ckpt:
        saved.steps = 7
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, {"engine": live}) as ckpt:
        ckpt.resume()
    assert (live.handle, live.steps) == (own, 7)
    assert any(why.startswith("engine.handle is an address") for why in ckpt.resumed.inexact)


class Bare:
    """No env of Gymnasium's, and with methods of its own."""

    def __init__(self):
        self.counter, self.began = homemade.Counter(), id(self) / 3

    def add(self, amount, *, times=1):
        return self.counter.step(amount * times)[0]


def test_any_class_can_be_declared_a_simulator(tmp_path):
    savegame.register_simulator(Bare, methods=["add"], ignore=["began"])
    saved, live = Bare(), Bare()
    with savegame.Checkpointer(tmp_path, {"simulator": saved}) as ckpt:
        saved.add(2, times=3)
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, {"simulator": live}) as ckpt:
        ckpt.resume()
    assert ckpt.resumed.exact and live.add(1) == 7


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (Bare, {}, "must name methods of Bare"),
        (gym.wrappers.TimeLimit, {}, "is a wrapper"),
        ("Bare", {}, "takes a class"),
    ],
)
def test_a_wrong_declaration_is_refused(cls, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        savegame.register_simulator(cls, **options)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_recorded_env_is_on_its_own(tmp_path, clone):
    env = save(tmp_path, Player(homemade.Paddles()), 5).env
    before, other = env.observe(), clone(env)
    assert not np.array_equal(other.step(np.ones(2))[0], before)
    assert_same(env.observe(), before)
    assert "seed" in inspect.signature(env.reset).parameters


def test_a_long_history_is_written_once(tmp_path, tiny_parts, monkeypatch):
    monkeypatch.setattr(tape, "BLOCK_BYTES", 1024)
    saved, live = Player(walker()), Player(walker())
    with savegame.Checkpointer(tmp_path, {"player": saved}) as ckpt:
        for step in (1, 2):
            play(saved, 500 if step == 1 else 50)
            ckpt.save(step)
    parts = list(savegame.Run(tmp_path).latest.path.rglob("*history.full*"))
    assert len(parts) > 8 and sum(part.stat().st_nlink == 1 for part in parts) <= 4
    assert resume(tmp_path, live).exact and play(live, 150) == play(saved, 150)


def test_a_long_replay_is_announced(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(replaying, "BAR_FROM_SECONDS", 0)
    save(tmp_path, Player(walker()), 10)
    with caplog.at_level(logging.WARNING):
        resume(tmp_path, Player(walker()))
    assert "Replaying 10 calls of BipedalWalker" in caplog.text


NUMBERS = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes(endianness="=")
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary()),
    arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    NUMBERS.flatmap(arrays.from_dtype),
)


@settings(max_examples=40)
@given(st.recursive(LEAVES, lambda one: st.lists(one) | st.tuples(one, one) | st.dictionaries(st.text(), one)))
def test_a_tape_keeps_types_and_bits_and_refuses_half_a_value(value):
    encoded = tape.encode(value)
    assert_same(tape.decode(encoded), value)
    with pytest.raises(ValueError, match="ends in the middle"):
        tape.decode(encoded[:-1])


def test_a_checkpoint_restores_a_lander_that_was_never_reset(tmp_path):
    saved, env = save(tmp_path, Player(lander()), 5), lander()
    live = Player(lander(), 2)
    live.env = env
    savegame.Run(tmp_path).latest.restore({"player": live})
    assert play(live, 300) == play(saved, 300)
