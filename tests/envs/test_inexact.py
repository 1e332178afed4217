import logging
import os
import signal

import gymnasium as gym
import numpy as np
import pytest

import savegame
from tests.envs import homemade
from tests.envs.harness import OLD, play, resumed, start
from tests.envs.standard import Async, Sync, cartpole, normalised, outside, short, vector, wrapped

pytestmark = pytest.mark.filterwarnings("ignore")


class Handle(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.engine = homemade.Native()


class OwnNormaliser(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean, self.var, self.count, self.previous = 0.0, 1.0, 0, None

    def observation(self, observation):
        self.count += 1
        self.mean, self.previous = self.mean + (observation - self.mean) / self.count, observation
        return observation - self.mean


def means(env):
    return [one.mean for one in env.call("obs_rms")]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_a_new_env_normalises_an_observation_in_the_same_way(tmp_path):
    saved, live = start(gym.wrappers.NormalizeObservation(cartpole()), 1), gym.wrappers.NormalizeObservation(cartpole())
    play(saved, 50)
    resumed(tmp_path, saved, live)
    raw = np.arange(4, dtype=np.float32)
    assert live.observation(raw).tobytes() == saved.observation(raw).tobytes()


def test_a_handle_is_named_at_construction(tmp_path, caplog):
    savegame.Checkpointer(tmp_path, {"env": Handle(gym.make("LunarLander-v3"))}).close()
    (message,) = warnings_in(caplog)
    assert message.startswith("env cannot be captured exactly: Handle.engine.ticks")


@pytest.mark.parametrize(
    "inner",
    [
        wrapped(short("LunarLander-v3", 500), Handle),
        pytest.param(wrapped(short("Pendulum-v1", 500), Handle), marks=pytest.mark.floor),
    ],
)
def test_statistics_are_restored_and_no_half_episode(tmp_path, inner):
    make = wrapped(inner, OwnNormaliser, normalised)
    saved, live = start(make(), 1), start(make(), 2)
    play(saved, 20)
    before = live.get_wrapper_attr("previous")
    report = resumed(tmp_path, saved, live)
    assert not report.exact and "reset it after a resume" in str(report)
    for read in (lambda get: get("obs_rms").mean, lambda get: get("return_rms").var, lambda get: get("mean")):
        assert np.array_equal(read(live.get_wrapper_attr), read(saved.get_wrapper_attr))
    assert live.get_wrapper_attr("previous") is before
    for name in ("_elapsed_steps", "episode_lengths", "returns" if OLD else "discounted_reward"):
        assert np.all(live.get_wrapper_attr(name) == 0) and np.all(saved.get_wrapper_attr(name) != 0)
    assert live.np_random.random() == saved.np_random.random()
    live.reset()
    play(live, 5)


@pytest.mark.floor
@pytest.mark.parametrize("cls", [Sync, Async])
def test_one_such_env_makes_the_vector_inexact(tmp_path, cls):
    saved, live = (cls([wrapped(cartpole, normalised), wrapped(cartpole, Handle, normalised)]) for _ in range(2))
    play(start(saved, 1), 5)
    report = resumed(tmp_path, saved, start(live, 2))
    assert "Handle.engine.ticks is a generator" in report.inexact[0]
    np.testing.assert_equal(means(live), means(saved))
    assert tuple(live.call("get_wrapper_attr", "_elapsed_steps")) == (0, 0)


@pytest.mark.floor
def test_an_env_that_states_its_state_is_believed_unless_declared_inexact(tmp_path):
    saved, live = start(homemade.Declared(), 1), homemade.Declared()
    play(saved, 3)
    assert resumed(tmp_path / "a", saved, homemade.Declared()).exact
    assert not resumed(tmp_path / "b", savegame.inexact(saved), savegame.inexact(live)).exact
    assert live.count == 3


def test_a_wrappers_state_dict_does_not_vouch_for_the_simulator(tmp_path):
    class Counts(gym.Wrapper):
        count = 0

        def state_dict(self):
            return self.count

        def load_state_dict(self, state):
            self.count = state

    saved, live = Counts(Handle(cartpole())), Counts(Handle(cartpole()))
    saved.count = 3
    assert not resumed(tmp_path, saved, live).exact
    assert live.count == 3


@pytest.mark.floor
def test_a_handle_that_appears_later_makes_that_save_inexact(tmp_path):
    env = start(cartpole(), 1)
    with savegame.Checkpointer(tmp_path, {"env": env}) as ckpt:
        env.unwrapped.stream = homemade.Native().ticks
        ckpt.save(1)
        ckpt.resume()
        assert "CartPoleEnv.stream" in ckpt.resumed.inexact[0]


@pytest.mark.floor
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_dead_worker_costs_only_the_episodes(tmp_path, number):
    env, progress = outside(start(vector(Async)(), 1)), {"updates": 7}
    inner = env.unwrapped
    env.reset()
    play(env, 5)
    ckpt = savegame.Checkpointer(tmp_path, {"env": env, "progress": progress})
    earlier = means(inner)
    play(env, 5)
    latest = means(inner)
    os.kill(inner.processes[0].pid, number)
    inner.processes[0].join()
    ckpt.save(1)
    ckpt.close()
    inner.close(terminate=True)

    live, progress = outside(vector(Async)()), {}
    with savegame.Checkpointer(tmp_path, {"env": live, "progress": progress}) as ckpt:
        assert ckpt.resume() == 1
    assert progress == {"updates": 7} and "has lost a worker" in ckpt.resumed.inexact[0]
    assert np.array_equal(live.env.obs_rms.mean, env.env.obs_rms.mean)
    np.testing.assert_equal(means(live.unwrapped), [earlier[0], latest[1]])
    play(start(live, 2), 5)
    live.close()


@pytest.mark.floor
def test_a_step_in_flight_is_left_alone(tmp_path):
    env, twin = (start(vector(Async, cartpole)(), 1) for _ in range(2))
    actions = np.array([0, 1])
    env.step_async(actions)
    assert "waiting for its workers" in resumed(tmp_path, env, vector(Async, cartpole)()).inexact[0]
    assert np.array_equal(env.step_wait()[0], twin.step(actions)[0])


class Fails(homemade.Declared):
    def state_dict(self):
        raise RuntimeError("no state today")


@pytest.mark.floor
def test_an_error_in_a_worker_does_not_end_it(tmp_path):
    env = start(vector(Async, Fails)(), 1)
    assert "RuntimeError: no state today" in resumed(tmp_path, env, vector(Async, Fails)()).inexact[0]
    play(env, 3)


def own_worker(*arguments, **options):
    gym.vector.async_vector_env._async_worker(*arguments, **options)


def test_a_custom_worker_is_not_trusted(tmp_path):
    saved, live = (start(vector(Async, cartpole, worker=own_worker)(), 1) for _ in range(2))
    assert "custom worker" in resumed(tmp_path, saved, live).inexact[0]
    play(saved, 3)
