import signal

import pytest
from skrl.trainers.torch import StepTrainer

import savegame
from savegame.integrations.skrl import attach
from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.integrations.skrl_scripts import SETUPS, TIMESTEPS, build, outcome
from tests.integrations.stopping import assert_checks_as_exact, train_in_a_new_interpreter
from tests.support import assert_same

server = server_of("tests.integrations.skrl_scripts")


@pytest.fixture(autouse=True)
def own_files_go_to_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("setup", SETUPS)
def test_killed_twice_it_ends_as_a_run_without_savegame(server, tmp_path, setup):
    server.run("train", tmp_path, setup, saving=False)
    server.run("train", tmp_path, setup, kill_at=13, returncode=KILLED)  # in a rollout, or before learning starts
    server.run("train", tmp_path, setup, kill_at=28, by=signal.SIGTERM, returncode=128 + signal.SIGTERM)  # at a reset
    if setup == "ppo_rnn":
        output = train_in_a_new_interpreter("skrl_scripts", tmp_path, setup)
    else:
        output = server.run("train", tmp_path, setup)
    assert "Resumed step 28 exactly" in output, output
    assert "28/40" in output and "overwritten" not in output and "changed" not in output, output
    assert_same_result(tmp_path)
    latest = savegame.Run(tmp_path / "run").latest
    assert (latest.step, latest.final, latest.healthy) == (TIMESTEPS, True, True)


@pytest.mark.parametrize("kill_at", [16, pytest.param(23, marks=pytest.mark.slow)])
def test_a_script_that_trains_twice_resumes_in_the_right_call(server, tmp_path, kill_at):
    script = {"calls": 2, "edits": {"timesteps": 15}}
    server.run("train", tmp_path, "dqn", saving=False, **script)
    server.run("train", tmp_path, "dqn", kill_at=kill_at, returncode=KILLED, **script)
    server.run("train", tmp_path, "dqn", **script)
    assert_same_result(tmp_path)


def trained(setup, directory=None, *, options=None, **edits):
    trainer = build(setup, **edits)
    trainer.saver = directory and attach(trainer, directory, **options or {})
    trainer.train()
    return trainer


def test_a_finished_run_trains_no_further_unless_the_total_grows():
    first = outcome(trained("ppo", "run", timesteps=14))
    assert_same(outcome(trained("ppo", "run", timesteps=14)), first)
    assert len(savegame.Run("run").checkpoints) == 1
    assert_same(outcome(trained("ppo", "run", timesteps=24)), outcome(trained("ppo", timesteps=24)))


def test_an_env_that_cannot_be_saved_is_a_gap_and_new_episodes_start():
    trained("ppo_rnn", "run", timesteps=10, native=True)
    trainer = trained("ppo_rnn", "run", timesteps=10, native=True)
    assert "handle" in trainer.saver.resumed.inexact[0] and trainer.agents._rollout == 10
    assert not trainer.agents._rnn_initial_states["policy"][0].any()
    angle = trainer.env._env.envs[0].unwrapped.state
    assert trainer.env.reset()[0][0, 2] == pytest.approx(angle[1])


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_edited_rate_follows_its_schedule_only_when_asked(settings):
    trained("sac", "run", timesteps=16)
    resumed = trained("sac", "run", timesteps=20, rate=1e-3, options={"settings": settings})
    straight = trained("sac", timesteps=20, rate=1e-3 if settings == "script" else 3e-3)
    rates = [one.agents.policy_optimizer.param_groups[0]["lr"] for one in (resumed, straight)]
    assert rates[0] == rates[1] and bool(resumed.saver.resumed.overwritten) == (settings == "saved")


def test_an_edited_adaptive_rate_keeps_its_factor():
    def rate(*arguments, **edits):
        trainer = trained("ppo", *arguments, timesteps=10, options={"settings": "script"}, **edits)
        return trainer.agents.optimizer.param_groups[0]["lr"]

    assert (adapted := rate("run")) == rate("run") != 3e-3
    assert rate("run", rate=7e-4) == pytest.approx(7e-4 * adapted / 3e-3)


def test_the_score_may_come_from_another_trainers_evaluation():
    judge, scores = build("dqn", timesteps=2), iter([1, 3, 2, 0])
    trained("dqn", "run", timesteps=4, options={"score": lambda trainer: judge.eval() or next(scores)})
    assert (savegame.Run("run").best.step, savegame.Run("run").latest.step) == (2, 4)


@pytest.mark.slow
def test_savegame_check_finds_it_exact(tmp_path):
    assert_checks_as_exact("skrl_scripts", tmp_path, "ppo", at=13)


def test_another_trainer_is_refused():
    stock = build("dqn")
    with pytest.raises(TypeError, match=r"not a StepTrainer.*resumable"):
        attach(StepTrainer(env=stock.env, agents=stock.agents, cfg={"close_environment_at_exit": False}), "run")
