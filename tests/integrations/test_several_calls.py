"""What an earlier call of a training function has changed or made is training's, and no part of the script's set-up."""

import importlib
import sys

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import savegame
from savegame.integrations.sb3 import SavegameCallback
from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.support import assert_same

server = server_of("tests.integrations.several_calls")


SLOW = ["same", "workers", "new_env workers", "spare_callback"]


@pytest.mark.parametrize("shape", ["new_callback new_env", *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)])
def test_killed_in_later_calls_it_ends_as_a_run_without_savegame(server, tmp_path, shape):
    server.run("train", shape, tmp_path / "straight.pt")
    script = ("train", shape, tmp_path / "resumed.pt", tmp_path / "run")
    for step in (34, 50, 76, 90):  # just after the first call, in the second, and twice in the third
        assert "inexact" not in server.run(*script, kill_at=step, returncode=KILLED)
    output = server.run(*script)
    assert "resumed 88 True" in output and "inexact" not in output
    assert_same_result(tmp_path)
    if "workers" not in shape:  # a text that the script sets between calls may be a secret
        token = savegame.Run(tmp_path / "run").latest.load("env.simulator.DummyVecEnv.envs.0.Shaped.token")
        assert token.startswith("<withheld")


class Counting(BaseCallback):
    def __init__(self, fails_at=None):
        super().__init__()
        self.count, self.fails_at = 0, fails_at

    def _on_step(self):
        self.count += 1
        return self.count != self.fails_at or 1 / 0


def test_a_restart_that_does_not_reach_the_call_of_a_saved_callback_is_inexact(tmp_path):
    def learn(*totals):
        model = A2C("MlpPolicy", "CartPole-v1", n_steps=4, seed=0)
        for total in totals:
            saver = SavegameCallback(tmp_path)
            model.learn(total, callback=[saver, Counting()], reset_num_timesteps=False)
        return saver.resumed

    learn(8, 8)
    assert "call1.Counting.count: was saved for a later call" in learn(24).inexact[0]


def test_a_module_of_the_user_may_be_imported_between_calls(tmp_path, monkeypatch):
    (tmp_path / "late_evaluation.py").write_text("scores = []")
    monkeypatch.syspath_prepend(tmp_path)
    model = A2C("MlpPolicy", "CartPole-v1", n_steps=4, seed=0).learn(8, SavegameCallback(tmp_path / "run"))
    importlib.import_module("late_evaluation")
    model.learn(8, SavegameCallback(tmp_path / "run"), reset_num_timesteps=False)
    del sys.modules["late_evaluation"]
    assert savegame.Run(tmp_path / "run").latest.step == 16


def test_a_later_call_that_raised_is_made_again_with_a_new_callback(tmp_path):
    model = A2C("MlpPolicy", "CartPole-v1", n_steps=4, seed=0).learn(8, [SavegameCallback(tmp_path), Counting()])
    with pytest.raises(ZeroDivisionError):
        model.learn(16, [SavegameCallback(tmp_path, every=4), Counting(fails_at=10)])
    saver, counting = SavegameCallback(tmp_path), Counting()
    model.learn(16, [saver, counting])
    assert (saver.resumed.step, saver.resumed.exact, counting.count) == (16, True, 16)


@pytest.mark.parametrize("is_named", [False, True])
def test_an_env_that_was_set_aside_and_comes_back_is_restored_or_reported(tmp_path, caplog, is_named):
    def learn(directory, fails_at=None):
        first, second = (make_vec_env("CartPole-v1", seed=seed) for seed in (0, 1))
        model = A2C("MlpPolicy", first, n_steps=4, seed=0)
        for env, limit in ((first, None), (second, fails_at), (first, None)):
            model.set_env(env)
            saver = SavegameCallback(directory, every=4, state={"first": first} if is_named else {})
            model.learn(16, [saver, Counting(limit)], reset_num_timesteps=False)
        return model.get_parameters()

    with pytest.raises(ZeroDivisionError):
        learn(tmp_path / "run", fails_at=10)
    resumed = learn(tmp_path / "run")
    assert ("env.simulator: is an env of an earlier call" in caplog.text) != is_named
    if is_named:
        assert "inexact" not in caplog.text
        assert_same(resumed, learn(tmp_path / "straight"))
