import collections
import copy

import gymnasium as gym
import numpy as np
import pytest

import savegame
from tests.envs import homemade
from tests.envs.harness import assert_exact, play, resumed, start
from tests.envs.standard import Async, Sync, cartpole, normalised, pendulum, vector
from tests.support import assert_same

pytestmark = [pytest.mark.floor, pytest.mark.filterwarnings("ignore")]


def played(env, count=5, seed=1):
    play(start(env, seed), count)
    return env


@pytest.mark.slow_on_floor
def test_continues_byte_for_byte_in_a_new_process(tmp_path):
    assert_exact("tests.envs.homemade", "HOMEMADE", tmp_path)


def test_references_into_the_env_stay_valid(tmp_path):
    saved, live = played(normalised(homemade.Views())), start(normalised(homemade.Views()), 2)
    statistics, grid, generator = live.get_wrapper_attr("obs_rms"), live.unwrapped.grid, live.np_random
    resumed(tmp_path, saved, live)
    assert statistics.count == saved.get_wrapper_attr("obs_rms").count
    assert grid.any() and np.array_equal(grid, saved.unwrapped.grid)
    assert generator.random() == saved.np_random.random()


def test_constants_are_not_overwritten(tmp_path):
    before = copy.deepcopy((homemade.TASKS, homemade.LEVELS, homemade.START.tolist()))
    saved, live = played(homemade.Constants()), start(homemade.Constants(), 2)
    assert saved.task is not live.task and saved.level is not live.level
    resumed(tmp_path, saved, live)
    assert saved.task is live.task and saved.level is live.level
    assert (homemade.TASKS, homemade.LEVELS, homemade.START.tolist()) == before


class KeepsFirst(gym.Wrapper):
    def reset(self, **options):
        self.first, info = self.env.reset(**options)
        return self.first, info


class AsDict(gym.ObservationWrapper):
    def observation(self, observation):
        return {"state": observation}


@pytest.mark.parametrize("inner", [lambda env: env, AsDict], ids=["array", "dict"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_observation_that_the_env_also_holds_gets_its_own_value(tmp_path, inner, order):
    def build(seed):
        env = KeepsFirst(inner(cartpole()))
        return dict([("env", env), ("loop", {"obs": env.reset(seed=seed)[0]})][::order])

    saved, live = build(1), build(2)
    saved["loop"]["obs"] = saved["env"].step(0)[0]
    resumed(tmp_path, saved, live)
    np.testing.assert_equal(live["loop"], saved["loop"])
    np.testing.assert_equal(live["env"].first, saved["env"].first)


def test_callables_keep_their_live_values(tmp_path):
    saved, live = played(homemade.Shooter()), homemade.Shooter()
    live.reward = reward = lambda hits: -1
    assert resumed(tmp_path, saved, live).exact
    assert live.reward is reward and live.hooks == [print, np.tanh]


def test_a_rollback_drops_attributes_that_were_made_since(tmp_path):
    env = homemade.Smooth(cartpole())
    with savegame.Checkpointer(tmp_path, {"env": env}) as ckpt:
        ckpt.save(0)
        played(env)
        ckpt.rollback(0)
    assert "average" not in vars(env)


def test_skip_keeps_one_setting(tmp_path):
    saved, live = played(cartpole()), gym.make("CartPole-v1", max_episode_steps=99)
    resumed(tmp_path, saved, live, skip=["env.TimeLimit._max_episode_steps"])
    assert (live._max_episode_steps, live._elapsed_steps) == (99, 5)


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (cartpole, pendulum, "saved CartPoleEnv.*live PendulumEnv"),
        (lambda: normalised(cartpole()), cartpole, "saved .*NormalizeObservation"),
        (vector(Sync, cartpole), lambda: Sync([cartpole]), "2 envs.*1 envs"),
        (vector(Async, cartpole), vector(Async, lambda: homemade.Smooth(cartpole())), "AsyncVectorEnv.0 .*Smooth"),
    ],
)
def test_another_env_is_refused_before_anything_changes(tmp_path, saved, live, message):
    saved, live, twin = played(saved()), start(live(), 2), start(live(), 2)
    with pytest.raises(savegame.StateMismatchError, match=message):
        resumed(tmp_path, saved, live)
    assert play(live, 5) == play(twin, 5)


def test_rendering_may_differ_between_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    saved = played(gym.make("CartPole-v1", render_mode="rgb_array"))
    live = gym.make("CartPole-v1", disable_env_checker=True)
    if gym.__version__[0] != "0":  # pygame is only installed beside 1.x
        saved.render()
    assert resumed(tmp_path, saved, live).exact
    assert live.render_mode is None and play(live, 5) == play(saved, 5)


def test_equal_runs_have_equal_checkpoints(tmp_path):
    for name in "ab":
        env = played(vector(Async)(), 30)
        savegame.save(tmp_path / name, {"env": env})
        env.close()
    first, second = (savegame.load(tmp_path / name)["env"]["AsyncVectorEnv"]["$workers"] for name in "ab")
    assert_same(*(describe(one) for one in (first, second)))


def describe(value):
    value = vars(value) if type(value).__name__ == "RunningMeanStd" else value
    if isinstance(value, dict):
        return {key: describe(inner) for key, inner in value.items()}
    if isinstance(value, list | collections.deque):
        return list(map(describe, value))
    return value.bit_generator.state if isinstance(value, np.random.Generator) else value


def test_a_space_is_an_item(tmp_path):
    saved, live = homemade.Goals().action_space, homemade.Goals().action_space
    saved.seed(1)
    resumed(tmp_path, {"space": saved}, {"space": live})
    np.testing.assert_equal(dict(live.sample()), dict(saved.sample()))
