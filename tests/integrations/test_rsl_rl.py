import logging
import signal

import pytest
import torch

import savegame
from savegame.integrations.rsl_rl import attach
from savegame.listeners import TorchFile
from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.integrations.rsl_rl_scripts import SETUPS, TOTAL, Native, build, outcome
from tests.support import assert_same

server = server_of("tests.integrations.rsl_rl_scripts")


@pytest.mark.parametrize("setup", SETUPS)
def test_killed_twice_it_ends_as_a_run_without_savegame(server, tmp_path, setup):
    server.run("train", setup, tmp_path / "straight.pt")
    script = ("train", setup, tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, kill_at=3, returncode=KILLED)  # SAC: the checkpoint is from the warm-up
    server.run(*script, kill_at=7, returncode=KILLED)  # after its buffer has wrapped
    assert "resumed 6 True" in server.run(*script)
    assert_same_result(tmp_path)
    latest = savegame.Run(tmp_path / "run").latest
    assert (latest.step, latest.final) == (TOTAL, True)


def test_sigterm_saves_at_once_and_the_logs_and_native_files_go_on(server, tmp_path):
    server.run("train", "ppo", tmp_path / "straight.pt", log_dir=tmp_path / "other")
    script = ("train", "ppo", tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, log_dir=tmp_path / "logs", kill_at=4, terminate=True, returncode=128 + signal.SIGTERM)
    assert "resumed 5 True" in server.run(*script, log_dir=tmp_path / "logs")
    assert_same_result(tmp_path)
    assert_same(*(torch.load(tmp_path / name / "model_8.pt") for name in ("logs", "other")))


@pytest.mark.parametrize("kill_at", [3, 7])
def test_a_script_with_several_learn_calls_resumes_in_the_right_one(server, tmp_path, kill_at):
    server.run("train", "ppo", tmp_path / "straight.pt", calls=[1, 2, 6])
    script = ("train", "ppo", tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, calls=[1, 2, 6], kill_at=kill_at, returncode=KILLED)
    server.run(*script, calls=[1, 2, 6])
    assert_same_result(tmp_path)


def test_each_of_two_ranks_gets_its_own_env_and_generators_back(server, tmp_path):
    server.run("train_on_two_ranks", tmp_path)
    server.run("train_on_two_ranks", tmp_path, tmp_path / "run", kill_at=3, returncode=KILLED)
    server.run("train_on_two_ranks", tmp_path, tmp_path / "run")
    results = {path.stem: torch.load(path) for path in tmp_path.glob("*.pt")}
    assert_same(results["resumed0"], results["straight0"])
    assert_same(results["resumed1"], results["straight1"])
    assert not torch.equal(results["resumed0"][2], results["resumed1"][2])


def learn(setup, count, directory=None, **options):
    runner = build(setup)
    if directory:
        attach(runner, directory, **options)
    runner.learn(count)
    return runner


def test_a_finished_run_trains_no_further_unless_the_total_grows(tmp_path):
    first = outcome(learn("ppo_lstm", 2, tmp_path))
    assert_same(outcome(learn("ppo_lstm", 2, tmp_path)), first)
    assert len(savegame.Run(tmp_path).checkpoints) == 1
    assert_same(outcome(learn("ppo_lstm", 4, tmp_path)), outcome(learn("ppo_lstm", 4)))


def test_iterations_count_on_from_a_native_file(tmp_path):
    learn("ppo", 3).save(tmp_path / "model.pt")
    for _ in range(2):
        runner = build("ppo")
        runner.load(tmp_path / "model.pt")
        attach(runner, tmp_path / "run")
        runner.learn(2)
        assert runner.current_learning_iteration + 1 == savegame.Run(tmp_path / "run").latest.step == 5


def test_learn_can_be_called_again_after_an_exception(tmp_path):
    runner = build("sac")
    attach(runner, tmp_path, every=2)
    runner.iteration_callbacks.append(lambda runner, iteration, *_: 1 / (5 - iteration))
    with pytest.raises(ZeroDivisionError):
        runner.learn(7)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    runner.iteration_callbacks.clear()
    runner.learn(7)
    assert_same(outcome(runner), outcome(learn("sac", 7)))


def test_rsl_rl_loads_the_best_policy_from_a_torch_file(tmp_path):
    best = TorchFile("best.pt", when="best", build=lambda one: {"actor_state_dict": one.load("policy"), "infos": None})
    learn("ppo", 4, tmp_path, score=lambda runner: -abs(runner.current_learning_iteration - 1), listeners=[best])
    player = build("ppo")
    player.load(tmp_path / "best.pt", load_cfg={"actor": True})
    assert_same(player.alg.get_policy().state_dict(), learn("ppo", 2).alg.get_policy().state_dict())


@pytest.mark.parametrize("setup", ["ppo_lstm", "sac"])
def test_an_env_that_cannot_be_saved_is_reported_and_starts_new_episodes(tmp_path, caplog, setup):
    curriculum = {"level": torch.tensor([4])}
    first = build(setup, Native)
    attach(first, tmp_path, state={"curriculum": curriculum})
    first.learn(2)
    assert "Native cannot be saved" in caplog.text and "env.simulator" in caplog.text

    runner, curriculum = build(setup, Native), {"level": torch.tensor([0])}
    saver = attach(runner, tmp_path, state={"curriculum": curriculum})
    runner.learn(2, init_at_random_ep_len=True)
    assert not saver.resumed.exact and curriculum["level"] == 4
    assert_same(runner.alg.save(), first.alg.save())
    assert runner.env.episode_length_buf.any()
    if setup == "sac":
        assert runner.alg.storage.dones[9].all() and not first.alg.storage.dones[9].any()
    else:
        assert runner.alg.actor.get_hidden_state() is None


def test_the_learning_rate_can_be_changed(tmp_path):
    learn("ppo", 2, tmp_path)
    runner = learn("ppo", 2, tmp_path, skip=["algorithm.learning_rate", "optimizer.param_groups.*.lr"])
    assert runner.alg.learning_rate == runner.alg.optimizer.param_groups[0]["lr"] == 1e-3
    assert learn("ppo", 2, tmp_path).alg.learning_rate != 1e-3


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_edited_learning_rate_follows_settings(tmp_path, settings):
    adapted = learn("ppo", 2, tmp_path).alg.learning_rate
    runner = build("ppo")
    runner.alg.learning_rate = runner.alg.optimizer.param_groups[0]["lr"] = 3e-4
    saver = attach(runner, tmp_path, settings=settings)
    runner.learn(2)
    expected = 3e-4 if settings == "script" else adapted
    assert runner.alg.learning_rate == runner.alg.optimizer.param_groups[0]["lr"] == expected
    paths = ["algorithm.learning_rate", "optimizer.param_groups.0.lr"]
    assert saver.resumed.overwritten == [(path, 3e-4, adapted) for path in paths if settings == "saved"]


def test_an_adapted_rate_is_no_edit_after_several_learn_calls_and_restarts(tmp_path, caplog):
    def run(calls, directory=None):
        runner = build("ppo")
        if directory:
            attach(runner, directory, settings="script")
        for count in calls:
            runner.learn(count)
        return outcome(runner)

    for last in (1, 2, 3):
        assert_same(run([1, 1, last], tmp_path), run([1, 1, last]))
    assert not caplog.records


def test_the_replay_buffer_is_saved_incrementally(tmp_path, tiny_parts, caplog):
    runner = build("sac", capacity=4 * 400)
    runner.cfg["num_steps_per_env"] = 70
    attach(runner, tmp_path, every=1, keep_last=None)
    with caplog.at_level(logging.WARNING, "savegame"):
        runner.learn(7)
    assert not caplog.records
    last = savegame.Run(tmp_path).latest
    files = list((last.path / "replay").iterdir())
    assert sum(one.stat().st_nlink > 1 for one in files) > len(files) / 2
    assert_same(last.load("replay")["actions"], runner.alg.storage.actions)


def test_a_version_without_a_private_attribute_is_refused_at_the_start(tmp_path):
    runner = build("sac")
    del runner.alg._num_steps_since_update
    attach(runner, tmp_path)
    with pytest.raises(savegame.SavegameError, match=r"version of rsl-rl-lib \d.*'_num_steps_since_update'"):
        runner.learn(1)
    del runner.iteration_callbacks
    with pytest.raises(savegame.SavegameError, match="'iteration_callbacks'"):
        attach(runner, tmp_path)
