"""The trainer types, under the real mlagents-learn."""

import json
import shutil
import signal

import onnx
import pytest
import torch

import savegame
from tests.floor.frozen import frozen, states
from tests.integrations.forking import KILLED, server_of
from tests.support import assert_same, flip_bit

CURRICULUM = {
    "goal": {
        "curriculum": [
            {
                "name": name,
                "value": value,
                "completion_criteria": {"behavior": "Walker", "measure": "progress", "threshold": threshold},
            }
            for name, value, threshold in (("near", 0.1, 0.25), ("far", 0.5, 0.75))
        ]
        + [{"name": "farthest", "value": 0.9}]
    }
}
SELF_PLAY = {"save_steps": 20, "swap_steps": 20, "team_change": 70, "window": 3, "play_against_latest_model_ratio": 0.2}
TEAMS = {"behaviors": ["Walker?team=0", "Walker?team=1"], "grouped": True}


server = server_of("tests.floor.mlagents_scripts")


def config(kind, *, options=None, hyperparameters=None, names=("Walker",), **settings):
    sac = {"buffer_size": 400, "steps_per_update": 8, "init_entcoef": 0.5}
    tuned = {
        "batch_size": 16,
        **(sac if "sac" in kind else {"buffer_size": 40, "num_epoch": 1}),
        **(hyperparameters or {}),
    }
    behavior = {
        "trainer_type": kind,
        "hyperparameters": tuned if options is None else {**tuned, "savegame": options},
        "network_settings": {"hidden_units": 8, "num_layers": 1, "normalize": True},
        "max_steps": 191,  # training ends once it is passed
        "checkpoint_interval": 64,
        **settings,
    }
    return {"behaviors": dict.fromkeys(names, behavior), "environment_parameters": CURRICULUM}


def stock(settings):
    """The same with ML-Agents' own trainers. Their export fails on this torch, which ends them at their first save."""
    behaviors = {
        name: {**one, "trainer_type": one["trainer_type"].removeprefix("savegame_"), "checkpoint_interval": 10**6}
        for name, one in settings["behaviors"].items()
    }
    return {**settings, "behaviors": behaviors}


def files(directory, behavior="Walker"):
    return sorted(path.name for path in (directory / "run" / behavior).iterdir() if path.is_file())


def run_of(directory, behavior="Walker"):
    return savegame.Run(directory / "run" / behavior / "savegame")


def status(directory):
    return json.loads((directory / "run/run_logs/training_status.json").read_text())


CURIOUS = {"extrinsic": {}, **{name: {"network_settings": {"hidden_units": 4}} for name in ("curiosity", "rnd")}}
MEMORY = {"hidden_units": 8, "num_layers": 1, "memory": {"memory_size": 4, "sequence_length": 4}}
CONSTANT = {"learning_rate_schedule": "constant"}  # and so are beta and epsilon, for the stock names
SETUPS = {
    "ppo with curiosity": (config("savegame_ppo", reward_signals=CURIOUS, hyperparameters=CONSTANT), {}),
    "ppo with memory": (config("savegame_ppo", network_settings=MEMORY, hyperparameters={"shared_critic": True}), {}),
    "sac": (config("savegame_sac", max_steps=191, checkpoint_interval=128), {}),
    "poca with self-play": (config("savegame_poca", self_play=SELF_PLAY), TEAMS),
    "two behaviors": (config("savegame_ppo", names=("Walker", "Hopper")), {"behaviors": ["Walker", "Hopper"]}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_killed_run_restores_every_piece_and_ends_as_under_the_stock_trainer(server, tmp_path, setup):
    settings, env = SETUPS[setup]
    saved_at = 256 if setup == "two behaviors" else 128
    assert "onnx" in server.run("train", tmp_path / "stock", stock(settings), **env, returncode=1)
    server.run("train", tmp_path, settings, **env, stop=[saved_at + 16, "kill when written"], returncode=KILLED)
    server.run("train", tmp_path, settings, **env)

    expected, resumed = states(tmp_path / "stock"), states(tmp_path)
    assert list(resumed) == list(expected)[list(expected).index(saved_at) :] and "end" in resumed
    assert_same(resumed, {step: expected[step] for step in resumed})
    first, then = expected[0]["Walker"], resumed[saved_at]["Walker"]
    assert resumed[saved_at]["lessons"]["goal"] > 0 and resumed[saved_at]["parameters"]["goal"] > 0.1
    assert any(len(rows) for rows in then["buffer"].values())
    if setup == "sac":
        assert then["optimizer._log_ent_coef"]["continuous"] != first["optimizer._log_ent_coef"]["continuous"]
    if "self-play" in setup:
        assert len(then["pool"][0]["policy_snapshots"]) == 3 and len(set(then["pool"][2])) > 1


@pytest.fixture(scope="module")
def finished(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    server.run("train", directory, config("savegame_ppo", keep_checkpoints=2))
    return directory


@pytest.fixture
def copy(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_writes_the_files_of_the_stock_saver(finished):
    assert files(finished) == ["Walker-128.onnx", "Walker-128.pt", "Walker-192.onnx", "Walker-192.pt", "checkpoint.pt"]
    folder = finished / "run" / "Walker"
    assert (finished / "run/Walker.onnx").read_bytes() == (folder / "Walker-192.onnx").read_bytes()
    model = onnx.load(finished / "run/Walker.onnx")
    onnx.checker.check_model(model)
    assert {"version_number", "continuous_actions", "discrete_actions"} <= {one.name for one in model.graph.output}
    for name, step in (("Walker-128.pt", 128), ("checkpoint.pt", "end")):
        assert_same(frozen(torch.load(folder / name)["Policy"]), states(finished)[step]["Walker"]["policy.actor"])
    assert [entry["steps"] for entry in status(finished)["Walker"]["checkpoints"]] == [128, 192]
    assert status(finished)["Walker"]["final_checkpoint"]["file_path"].endswith("Walker.onnx")
    assert run_of(finished).latest.final


def test_keep_checkpoints_and_the_status_file_outlast_a_kill(server, tmp_path, finished):
    settings = config("savegame_ppo", keep_checkpoints=2)
    server.run("train", tmp_path, settings, stop=[80, "kill when written"], returncode=KILLED)
    assert status(tmp_path)["goal"] == {"lesson_num": 1}
    server.run("train", tmp_path, settings, stop=[128, "kill"], returncode=KILLED)  # with that save in flight
    (tmp_path / "run/run_logs/training_status.json").unlink()  # then the env starts in the first lesson
    server.run("train", tmp_path, settings)
    assert files(tmp_path) == files(finished)
    assert_same(states(tmp_path), {step: states(finished)[step] for step in states(tmp_path)})


def test_a_finished_run_takes_no_further_step(server, copy):
    server.run("train", copy, config("savegame_ppo"))
    assert states(copy) == {} and run_of(copy).latest.step == 192


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_edited_learning_rate_holds_as_under_the_stock_trainer(server, copy, settings):
    tuned = {"learning_rate": 0.02, "learning_rate_schedule": "constant"}
    edited = config("savegame_ppo", options={"settings": settings}, hyperparameters=tuned, max_steps=255)
    printed = server.run("train", copy, edited)
    assert states(copy)["end"]["Walker"]["optimizer.optimizer"]["param_groups"][0]["lr"] == 0.02
    assert "Resumed step" in printed and "overwritten" not in printed  # the report is shown, as it is inexact


def test_resume_beats_init_path_and_passes_over_damage(server, copy, finished):
    flip_bit(run_of(copy).at(192).path / "optimizer_value_optimizer.safetensors")
    server.run("train", copy, config("savegame_ppo", init_path=str(finished / "run/Walker/checkpoint.pt")))
    assert next(iter(states(copy))) == 128
    assert_same(states(copy)["end"], states(finished)["end"])


def test_a_failed_resume_writes_nothing_and_strict_can_be_turned_off(server, copy, finished):
    contents = lambda: {path: path.read_bytes() for path in (copy / "run/Walker").rglob("[!.]*") if path.is_file()}  # noqa: E731
    before, deeper = contents(), {"hidden_units": 8, "num_layers": 2, "normalize": True}
    text = server.run("train", copy, config("savegame_ppo", network_settings=deeper, max_steps=223), returncode=1)
    assert "StateMismatchError" in text and contents() == before

    lenient = config("savegame_ppo", network_settings=deeper, max_steps=223, options={"strict": False})
    assert "live, but not saved" in server.run("train", copy, lenient)
    loaded, saved = states(copy)[192]["Walker"]["policy.actor"], states(finished)["end"]["Walker"]["policy.actor"]
    assert_same({key: loaded[key] for key in saved}, dict(saved))


@pytest.mark.parametrize("source", ["--initialize-from", "savegame folder"])
def test_initialises_from_another_run_at_step_zero(server, copy, finished, source):
    flags = ["--initialize-from", "run"] if source == "--initialize-from" else []
    settings = config("savegame_ppo", max_steps=15, **({} if flags else {"init_path": str(run_of(copy).directory)}))
    server.run("train", copy, settings, *flags, run_id="next")
    for part in ("policy.actor", "optimizer._critic", "optimizer.optimizer"):
        loaded, saved = states(copy)[0]["Walker"][part], states(finished)["end"]["Walker"][part]
        assert_same(loaded, saved)


def test_runs_move_between_the_stock_trainer_and_ours(server, tmp_path):
    """Each resumes from the other's checkpoint.pt and replay buffer."""
    tuned = {"save_replay_buffer": True}
    server.run("train", tmp_path, config("savegame_sac", hyperparameters=tuned, max_steps=63))
    ours = states(tmp_path)["end"]["Walker"]
    shutil.rmtree(run_of(tmp_path).directory)
    server.run("train", tmp_path, stock(config("sac", hyperparameters=tuned, max_steps=95)), returncode=1)
    theirs = states(tmp_path)
    assert_same(theirs[64]["Walker"]["optimizer.q_network"], ours["optimizer.q_network"])
    assert {len(rows) for rows in theirs[64]["Walker"]["buffer"].values()} == {
        len(rows) for rows in ours["buffer"].values()
    }
    server.run("train", tmp_path, config("savegame_sac", hyperparameters=tuned, max_steps=127))
    taken_over = states(tmp_path)[96]["Walker"]
    for part in ("policy.actor", "optimizer.q_network", "optimizer.value_optimizer"):
        assert_same(taken_over[part], theirs["end"]["Walker"][part])
    assert any(len(rows) for rows in taken_over["buffer"].values())


def test_force_starts_over_and_keeps_the_old_run(server, copy, finished):
    server.run("train", copy, config("savegame_ppo"), "--force", stop=[16, "kill when written"], returncode=KILLED)
    assert savegame.Run(copy / "run/Walker/savegame-replaced").latest.step == 192
    server.run("train", copy, config("savegame_ppo"), stop=[16, "SIGINT"])
    assert_same(states(copy), {step: states(finished)[step] for step in (0, 16)})


def test_inference_reads_and_does_not_write(server, copy, finished):
    checkpoints = run_of(copy).checkpoints
    server.run("train", copy, config("savegame_ppo"), "--inference")
    assert_same(states(copy)[192]["Walker"]["policy.actor"], states(finished)["end"]["Walker"]["policy.actor"])
    assert run_of(copy).checkpoints == checkpoints


@pytest.mark.parametrize(("name", "returncode"), [("SIGTERM", 128 + signal.SIGTERM), ("SIGINT", 0)])
def test_a_signal_saves_and_exports_every_behavior(server, tmp_path, name, returncode):
    settings, env = SETUPS["two behaviors"]
    server.run("train", tmp_path, settings, **env, stop=[32, name], returncode=returncode)
    for behavior in env["behaviors"]:
        assert (run_of(tmp_path, behavior).latest.step, run_of(tmp_path, behavior).latest.final) == (16, False)
        assert f"{behavior}-16.pt" in files(tmp_path, behavior) and (tmp_path / f"run/{behavior}.onnx").exists()


@pytest.mark.parametrize("accident", ["NaN", "error"])
def test_an_accident_replaces_no_good_file(server, tmp_path, finished, accident):
    server.run("train", tmp_path, config("savegame_ppo"), stop=[80, accident], returncode=1)
    assert files(tmp_path) == ["Walker-64.onnx", "Walker-64.pt", "checkpoint.pt"]
    assert_same(
        frozen(torch.load(tmp_path / "run/Walker/checkpoint.pt")["Policy"]),
        states(finished)[64]["Walker"]["policy.actor"],
    )
    server.run("train", tmp_path, config("savegame_ppo"), stop=[96, "SIGINT"])
    assert_same(states(tmp_path), {step: states(finished)[step] for step in (64, 80, 96)})


def test_a_threaded_trainer_saves_from_its_own_thread(server, tmp_path):
    settings = config("savegame_sac", threaded=True, max_steps=383, options={"every": 32, "keep_last": None})
    server.run("train", tmp_path, settings, stop=[112, "kill when written"], returncode=KILLED)
    before = run_of(tmp_path).checkpoints
    server.run("train", tmp_path, settings)
    after = run_of(tmp_path).checkpoints[len(before) :]
    assert 0 < before[-1].step < after[0].step and after[-1].final
    for checkpoint in before + after[:1]:  # nothing was caught on its way into the buffer
        assert {len(rows) for rows in checkpoint.load("buffer").values()} <= {checkpoint.step}


def test_the_saver_alone_serves_a_stock_trainer(server, tmp_path):
    settings = config("ppo", max_steps=79, checkpoint_interval=32, keep_checkpoints=2)
    server.run("train_with_the_saver_alone", tmp_path, settings, stop=[64, "kill when written"], returncode=KILLED)
    server.run("train_with_the_saver_alone", tmp_path, settings)
    assert next(iter(states(tmp_path))) == 60 and (tmp_path / "run/Walker.onnx").exists()
    assert files(tmp_path) == ["Walker-60.onnx", "Walker-60.pt", "Walker-92.onnx", "Walker-92.pt", "checkpoint.pt"]


def test_a_misspelt_option_stops_the_start(server, tmp_path):
    text = server.run("train", tmp_path, config("savegame_ppo", options={"evrey": 5}), returncode=1)
    assert "hyperparameters.savegame: 'evrey' is not an option. Did you mean 'every'?" in text
