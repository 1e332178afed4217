"""The exports, restarts with other arguments, and what is refused."""

import re
import shutil

import pytest

import savegame
from savegame.integrations.lerobot._command import split_arguments
from tests.integrations.forking import KILLED
from tests.lerobot.support import ACT, DIFFUSION, assert_same_models, into, models, train_config
from tests.support import flip_bit, run_python

LAST_WEIGHTS = "checkpoints/000014/pretrained_model/model.safetensors"


@pytest.fixture(scope="module")
def plain(server, states, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain") / "run"
    server.run("plain", into(directory, [*ACT, *states]))
    return directory


@pytest.fixture(scope="module")
def killed_at_7(server, states, tmp_path_factory):
    directory = tmp_path_factory.mktemp("killed") / "run"
    server.run("train", into(directory, [*ACT, *states, "--savegame.every=7"]), ["SIGKILL", 9, 7], returncode=KILLED)
    return directory


@pytest.fixture
def arguments(states, tmp_path):
    return into(tmp_path / "run", [*ACT, *states])


@pytest.fixture
def run(killed_at_7, tmp_path):
    return shutil.copytree(killed_at_7, tmp_path / "run", symlinks=True)


def exports(directory):
    return sorted(path.name for path in (directory / "checkpoints").iterdir())


def rates_in(output):
    return [float(rate) for rate in re.findall(r"rate=(\S+)", output)]


def error_of(output):
    assert "Traceback" not in output
    return output.partition("error: ")[2]


@pytest.mark.slow
def test_a_kill_during_an_export_leaves_whole_models_and_the_restart_makes_up_for_it(
    server, arguments, plain, tmp_path
):
    run = tmp_path / "run"
    server.run("train_killed_in_export", arguments, 2, returncode=KILLED)
    assert exports(run) == [".writing", "000005", "last"]
    assert (run / "checkpoints/last").readlink().name == "000005"
    server.run("train", arguments)
    assert exports(run) == ["000005", "000010", "000014", "last"]
    assert_same_models(run, plain)


def test_a_last_export_that_fails_is_an_error_and_the_same_command_mends_it(server, arguments, run, plain):
    (run / "checkpoints").mkdir(exist_ok=True)
    shutil.rmtree(run / "checkpoints/.writing", ignore_errors=True)
    (run / "checkpoints/.writing").write_text("in the way")
    assert "000014 could not be written" in error_of(server.run("train", arguments, returncode=1))
    (run / "checkpoints/.writing").unlink()
    assert "0step" in server.run("train", arguments)  # the progress bar
    assert (run / "checkpoints/last").readlink().name == "000014"
    assert models(run).items() <= models(plain).items()


def test_models_are_written_on_a_filesystem_that_cannot_sync(server, arguments, run, plain):
    assert "has no file sync" in server.run("train_without_fsync", arguments)
    assert exports(run)[-2:] == ["000014", "last"] and models(run).items() <= models(plain).items()


def test_a_damaged_checkpoint_is_passed_over(server, arguments, run, plain):
    flip_bit(savegame.Run(run).latest.path / "policy.safetensors")
    assert "Resumed step 5 exactly" in server.run("train", arguments)
    assert_same_models(run, plain)


def test_weights_that_diverged_are_not_exported(server, arguments, run):
    output = server.run("train_diverging", arguments, 4, returncode=1)
    assert "its weights hold NaN or infinity" in output
    assert exports(run) == ["000005", "000010", "last"]
    assert (run / "checkpoints/last").readlink().name == "000010"


def test_without_save_checkpoint_the_run_is_saved_and_no_model_is_written(server, arguments, tmp_path):
    server.run("train", [*arguments, "--save_checkpoint=false"])
    assert [one.step for one in savegame.Run(tmp_path / "run").checkpoints] == [14]
    assert not (tmp_path / "run/checkpoints").exists()


def test_a_finished_run_goes_on_with_more_steps_and_keeps_its_trackers_name(server, arguments, plain, tmp_path):
    server.run("train", [*arguments, "--steps=5", "--trackio.run_name=first"])
    output = server.run("train", [*arguments, "--log_freq=3"])
    assert "trained with:\n  --steps: 5 -> 14\n" in output
    assert "--log_freq" not in output
    assert models(tmp_path / "run")[LAST_WEIGHTS] == models(plain)[LAST_WEIGHTS]
    tracker = train_config(tmp_path / "run")["trackio"]
    assert (tracker["run_name"], tracker["resume"]) == ("first", "allow")


def test_an_edited_rate_is_overwritten_with_a_warning_under_settings_saved(server, arguments, run, plain):
    output = server.run("train", [*arguments, "--policy.optimizer_lr=0.002", "--savegame.settings=saved"])
    assert "optimizer.param_groups.0.lr: 0.002 -> 0.01" in output
    assert models(run)[LAST_WEIGHTS] == models(plain)[LAST_WEIGHTS]


def test_an_edited_rate_follows_its_schedule_from_the_first_step(server, states, tmp_path):
    arguments, edit = [*DIFFUSION, *states], "--policy.optimizer_lr=0.002"
    expected = rates_in(server.run("train_printing_rates", into(tmp_path / "new", [*arguments, edit])))
    arguments = into(tmp_path / "run", arguments)
    server.run("train", arguments, ["SIGKILL", 7, 5], returncode=KILLED)
    output = server.run("train_printing_rates", [*arguments, edit])
    assert rates_in(output) == expected[5:]
    assert len(set(expected[5:])) == 9


def test_an_export_starts_a_fine_tuning(server, states, plain, run, arguments, tmp_path):
    server.run("train", arguments)
    tuning = [*states, *(one for one in ACT if not one.startswith("--policy.")), "--steps=6"]
    tuning.append(f"--policy.path={run}/checkpoints/last/pretrained_model")
    server.run("plain", into(tmp_path / "plain", tuning))
    server.run("train", into(tmp_path / "tuned", [*tuning, "--savegame.every=2"]), ["SIGKILL", 3, 2], returncode=KILLED)
    assert "Resumed step 2 exactly" in server.run("train", into(tmp_path / "tuned", tuning))
    assert_same_models(tmp_path / "tuned", tmp_path / "plain")


def test_another_seed_is_refused_with_a_remedy_that_works(server, arguments, run):
    arguments += ["--seed=1"]
    for _ in range(2):  # the second remedy is for the order of the data
        error = error_of(server.run("train", arguments, returncode=1))
        arguments.append(re.findall(r"--savegame\.\w+=[^ ']*\]", error)[0])
    assert "Resumed step 7" in server.run("train", arguments)


def test_other_batches_are_refused_with_a_remedy_that_works(server, arguments, run):
    arguments += ["--batch_size=2", "--num_workers=1"]
    error = error_of(server.run("train", arguments, returncode=1))
    assert "--batch_size was 4 and is 2, --num_workers was 0 and is 1" in error
    remedy = next(word for word in error.split() if word.startswith("--savegame."))
    assert "Resumed step 7 inexactly" in server.run("train", [*arguments, remedy])
    assert savegame.Run(run).latest.step == 14


def test_the_models_of_plain_lerobot_are_not_overwritten(server, arguments, plain, tmp_path):
    shutil.copytree(plain, tmp_path / "run", symlinks=True)
    assert "--policy.path=" in error_of(server.run("train", arguments, returncode=1))
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["checkpoints"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--output_dir=null", "--output_dir is missing"),
        ("--resume=true", "Leave it out"),
        ("--parallelism.dp_shard=2", "Sharded training"),
        ("--savegame.mirror=nowhere", "named by a URL"),
        ("--savegame.evry=5", "Did you mean 'every'?"),
        ("--savegame.every=often", "'often'"),
        ("--savegame.total=5", "Use --steps"),
        ("--savegame.every", "has no value"),
        ("--savegame.skip=[a", "cannot be read"),
    ],
)
def test_bad_arguments(server, arguments, tmp_path, argument, message):
    assert message in error_of(server.run("train", [*arguments, argument], returncode=1))
    assert not (tmp_path / "run").exists()


def test_options_are_taken_out_of_the_arguments():
    words = ["--steps=5", "--savegame.every", "5min", "--seed", "1", "--savegame.keep_last=null"]
    words += ["--savegame.skip=[a,b]", "--savegame.start_from=007"]
    options = {"every": "5min", "keep_last": None, "skip": ["a", "b"], "start_from": "007"}
    assert split_arguments(words) == (options, ["--steps=5", "--seed", "1"])


def test_help_has_both_kinds_of_options(server):
    output = server.run("train", ["--help"])
    assert "--savegame.NAME=VALUE" in output
    assert "--batch_size" in output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("eval_dataloader", "held_out", "train has no 'eval_dataloader'"),
        ("cycle(dataloader)", "iter(dataloader) or cycle", "nothing would be saved"),
        ("range(step, cfg.steps)", "range(step + 1, cfg.steps + 1)", "nothing would be saved"),
    ],
)
def test_a_lerobot_with_another_loop_is_refused_before_it_trains(server, arguments, old, new, message):
    error = error_of(server.run("train_edited_lerobot", arguments, old, new, returncode=1))
    assert "does not know this version of lerobot" in error
    assert message in error


def test_a_lerobot_without_the_script_is_refused(tmp_path):
    (tmp_path / "lerobot").mkdir()
    (tmp_path / "lerobot/__init__.py").touch()
    result = run_python("-m", "savegame.integrations.lerobot", cwd=tmp_path, returncode=1)
    assert "lerobot has no 'scripts.lerobot_train'" in error_of(result.stderr)
