import signal

import pytest
import torch

import savegame
from savegame.integrations.rl_games import attach
from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.integrations.rl_games_scripts import EPOCHS, SETUPS, Runner, parameters
from tests.integrations.stopping import train_in_a_new_interpreter
from tests.support import assert_same

server = server_of("tests.integrations.rl_games_scripts")


@pytest.mark.parametrize("setup", [pytest.param("adaptive", marks=pytest.mark.slow), *SETUPS[1:]])
def test_killed_twice_it_ends_as_a_run_without_savegame(server, tmp_path, setup):
    server.run("train", tmp_path, setup, saving=False)
    server.run("train", tmp_path, setup, kill_at=3, returncode=KILLED)  # SAC: the checkpoint is from the warm-up
    server.run("train", tmp_path, setup, kill_at=5, by=signal.SIGTERM, returncode=128 + signal.SIGTERM)
    if setup == "lstm_central_value":
        output = train_in_a_new_interpreter("rl_games_scripts", tmp_path, setup)
    else:
        output = server.run("train", tmp_path, setup)
    assert "Resumed step 5 exactly" in output and "overwritten" not in output and "changed" not in output, output
    assert_same_result(tmp_path)
    latest = savegame.Run(tmp_path / "run").latest
    assert (latest.step, latest.final) == (EPOCHS, True)


@pytest.mark.parametrize("setup", [pytest.param("adaptive", marks=pytest.mark.slow), "sac"])
def test_a_finished_run_trains_no_further_unless_the_limit_grows(server, tmp_path, setup):
    server.run("train", tmp_path, setup, saving=False)
    for _ in range(2):
        server.run("train", tmp_path, setup, edits={"max_epochs": 4})
        assert torch.load(tmp_path / "resumed.pt")[2][-1] == savegame.Run(tmp_path / "run").latest.step == 4
    server.run("train", tmp_path, setup)
    assert_same_result(tmp_path)


def test_an_env_that_cannot_be_saved_is_a_gap_and_gets_its_own_state_back(server, tmp_path):
    edits = {"env_config": {"name": "Pendulum-v1", "states": True, "native": True}}
    server.run("train", tmp_path, "lstm_central_value", edits=edits, kill_at=3, returncode=KILLED)
    output = server.run("train", tmp_path, "lstm_central_value", edits=edits)
    assert "Resumed step 2 inexactly" in output and "env.vec_env.handle" in output
    assert "given {'level': 16}" in output


def test_two_ranks_keep_their_own_normalisers_and_agree_that_the_run_is_finished(server, tmp_path):
    limit = {"edits": {"max_epochs": -1, "max_frames": 150}}
    server.run("train_on_two_ranks", tmp_path, saving=False, **limit)
    server.run("train_on_two_ranks", tmp_path, kill_at=3, returncode=KILLED, **limit)
    for _ in range(2):
        server.run("train_on_two_ranks", tmp_path, **limit)
        assert_same_result(tmp_path)
        assert_same(torch.load(tmp_path / "resumed1.pt"), torch.load(tmp_path / "straight1.pt"))


def rates_in_use(setup, folder, options, **edits):
    """Those of the optimizer's steps, with the entropy coefficient and the clip range that each had."""
    runner, seen = Runner(), []
    runner.load(parameters(setup, train_dir=str(folder), torch_compile=False, **edits))
    agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    agent.optimizer.register_step_pre_hook(
        lambda one, *_: seen.append((one.param_groups[0]["lr"], agent.entropy_coef, agent.e_clip))
    )
    saver = options is not None and attach(agent, folder / "run", **options)
    agent.train()
    return seen, saver and saver.resumed


def test_an_edited_linear_schedule_holds_from_the_first_step_only_when_asked(tmp_path):
    edits = {"learning_rate": 5e-3, "entropy_coef": 0.1, "e_clip": 0.3, "max_epochs": 5}
    straight, _ = rates_in_use("discrete_linear", tmp_path, None, **edits)
    for settings in ("saved", "script"):
        rates_in_use("discrete_linear", tmp_path / settings, {}, max_epochs=2)
        seen, report = rates_in_use("discrete_linear", tmp_path / settings, {"settings": settings}, **edits)
        assert (seen == straight[8:]) == (settings == "script")
        assert ("configured.learning_rate" in [path for path, *_ in report.overwritten]) == (settings == "saved")


def test_an_adaptive_rate_begins_again_only_if_it_was_edited(tmp_path):
    straight, _ = rates_in_use("adaptive", tmp_path, None, max_epochs=2)
    script = ("adaptive", tmp_path, {"settings": "script"})
    rates_in_use(*script, max_epochs=1)
    assert rates_in_use(*script, max_epochs=2)[0] == straight[4:]
    assert rates_in_use(*script, max_epochs=3, learning_rate=7e-4)[0][0][0] == 7e-4


def test_it_takes_an_agent_too_and_an_error_gives_the_run_up(tmp_path):
    runner = Runner()
    runner.load(parameters("adaptive", train_dir=str(tmp_path)))
    agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    saver = attach(agent, tmp_path / "run", score=lambda agent: 1 / (3 - agent.epoch_num))
    with pytest.raises(ZeroDivisionError):
        agent.train()
    assert not saver.is_open and savegame.Run(tmp_path / "run").best.step == 2
    with pytest.raises(TypeError, match="takes a Runner or an agent, and then the directory"):
        attach(tmp_path, runner)
