"""A run that is stopped and started again writes the same models as plain lerobot-train, byte for byte."""

import re
import signal

import pytest

from tests.integrations.forking import KILLED
from tests.lerobot.support import ACT, DIFFUSION, VQBET, assert_same_models, into
from tests.ranks.launch import free_port, torchrun
from tests.support import run_python

AUGMENTED = ["--dataset.image_transforms.enable=true"]
ACCUMULATING = ["--accelerator.gradient_accumulation.steps=3"]
HELD_OUT = ["--dataset.eval_split=0.3", "--eval_steps=2"]
TERMINATED = 128 + signal.SIGTERM


def compare(server, tmp_path, arguments, *saved_steps):
    """Kills the run soon after each of `saved_steps`, which are multiples of 2 or 5."""
    server.run("plain", into(tmp_path / "plain", arguments))
    arguments = [*into(tmp_path / "run", arguments), "--savegame.every=2"]
    outputs, start = [], 0
    for saved in saved_steps:
        outputs.append(server.run("train", arguments, ["SIGKILL", saved + 1 - start, saved], returncode=KILLED))
        start = saved
    outputs.append(server.run("train", arguments))
    for saved, output in zip(saved_steps, outputs[1:], strict=True):
        assert f"Resumed step {saved} exactly" in output
        assert "WARNING" not in output.partition("Resumed step")[2]
    assert_same_models(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_act_with_augmentation_in_workers_restarts_in_a_new_interpreter(server, images, tmp_path, start):
    arguments = [*ACT, *images, *AUGMENTED, "--num_workers=2", f"--dataloader_multiprocessing_context={start}"]
    arguments += ["--steps=8", "--save_freq=7"]
    server.run("plain", into(tmp_path / "plain", arguments))
    arguments = into(tmp_path / "run", arguments)
    server.run("train", [*arguments, "--savegame.every=3"], ["SIGKILL", 5, 3], returncode=KILLED)
    assert "Resumed step 3 exactly" in run_python("-m", "savegame.integrations.lerobot", *arguments).stderr
    assert_same_models(tmp_path / "run", tmp_path / "plain")

    ours, theirs = (server.run("act", tmp_path / run / "checkpoints/last/pretrained_model") for run in ("run", "plain"))
    assert ours.partition("action [[")[2] == theirs.partition("action [[")[2] != ""


def test_a_scheduler_and_an_average_within_an_accumulation_in_a_new_interpreter(server, states, tmp_path):
    arguments = [*DIFFUSION, *states, *ACCUMULATING, "--ema.type=warmup"]
    server.run("plain", into(tmp_path / "plain", arguments))
    arguments = into(tmp_path / "run", arguments)
    server.run("train", [*arguments, "--savegame.every=8"], ["SIGKILL", 9, 8], returncode=KILLED)
    assert "Resumed step 8 exactly" in run_python("-m", "savegame.integrations.lerobot", *arguments).stderr
    assert_same_models(tmp_path / "run", tmp_path / "plain")
    assert "action [[" in server.run("act", tmp_path / "run/checkpoints/last/pretrained_model_ema")


def test_in_mid_epoch_at_its_end_and_at_an_export(server, states, tmp_path):
    compare(server, tmp_path, [*ACT, *states, *ACCUMULATING], 4, 6, 10)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_with_held_out_episodes(server, states, tmp_path, workers):
    """The diffusion loss draws noise in an evaluation too."""
    compare(server, tmp_path, [*DIFFUSION, *states, *HELD_OUT, f"--num_workers={workers}"], 6)


@pytest.mark.parametrize(
    "loading",
    [["--num_workers=0"], pytest.param(["--num_workers=2", "--persistent_workers=false"], marks=pytest.mark.slow)],
    ids=["in the main process", "in workers that end with the epoch"],
)
def test_with_augmentation(server, images, tmp_path, loading):
    compare(server, tmp_path, [*ACT, *images, *AUGMENTED, *loading, "--steps=8", "--save_freq=6"], 4)


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_with_a_streaming_dataset(server, states, tmp_path, workers):
    compare(server, tmp_path, [*ACT, *states, "--dataset.streaming=true", f"--num_workers={workers}"], 4, 8)


def test_with_evaluation_in_an_env(server, states, tmp_path):
    """A rollout draws noise, and leaves observations and actions in the policy's queues."""
    env = ["--env.type=pusht", "--env.obs_type=environment_state_agent_pos", "--env.episode_length=3"]
    env += ["--env_eval_freq=6", "--eval.n_episodes=1", "--eval.batch_size=1", "--eval.use_async_envs=false"]
    compare(server, tmp_path, [*DIFFUSION, *states, *env, "--ema.type=warmup"], 6)


@pytest.mark.slow
def test_vqbet_before_and_after_its_change_of_phase(server, images, tmp_path):
    compare(server, tmp_path, [*VQBET, *images, "--steps=8"], 2, 6)


@pytest.mark.slow
def test_in_bfloat16(server, states, tmp_path):
    compare(server, tmp_path, [*ACT, *states, *ACCUMULATING, "--accelerator.mixed_precision=bf16"], 4)


@pytest.mark.slow
def test_a_stream_with_augmentation_is_exact_without_workers_and_says_so_with_them(server, images, tmp_path):
    arguments = [*ACT, *images, *AUGMENTED, "--dataset.streaming=true", "--steps=6"]
    compare(server, tmp_path, arguments, 2)
    arguments = into(tmp_path / "workers", [*arguments, "--num_workers=1"])
    server.run("train", arguments, ["SIGTERM", 2, None], returncode=TERMINATED)
    assert "batches.augmentation_in_workers" in server.run("train", arguments).partition("step 2 inexactly")[2]


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_signal_to_the_whole_job_saves_the_step_in_progress(server, states, tmp_path, start):
    """In the second epoch, when the workers have filled their caches."""
    arguments = [*ACT, *states, *ACCUMULATING, "--num_workers=2", f"--dataloader_multiprocessing_context={start}"]
    server.run("plain", into(tmp_path / "plain", arguments))
    server.run("train", into(tmp_path / "run", arguments), ["SIGTERM", 7, None], returncode=TERMINATED)
    assert "Resumed step 7 exactly" in server.run("train", into(tmp_path / "run", arguments))
    assert_same_models(tmp_path / "run", tmp_path / "plain")


def test_two_ranks(server, states, tmp_path):
    arguments = [*DIFFUSION, *states, *HELD_OUT, "--accelerator.gradient_accumulation.steps=2"]
    server.run("on_two_ranks", free_port(), "plain", into(tmp_path / "plain", arguments))
    arguments = [*into(tmp_path / "run", arguments), "--savegame.every=7"]  # which waits for the accumulation's end
    server.run("on_two_ranks", free_port(), "train", arguments, ["SIGKILL", 10, 8], returncode=KILLED)
    assert "Resumed step 8 exactly" in server.run("on_two_ranks", free_port(), "train", arguments)
    assert_same_models(tmp_path / "run", tmp_path / "plain")


@pytest.mark.slow
def test_two_ranks_under_torchrun_with_batch_norm_and_workers(server, images, tmp_path):
    arguments = [*DIFFUSION, *images, *AUGMENTED, "--num_workers=1", "--policy.use_group_norm=false", "--steps=7"]
    server.run("on_two_ranks", free_port(), "plain", into(tmp_path / "plain", arguments))
    arguments = into(tmp_path / "run", arguments)
    server.run(
        "on_two_ranks", free_port(), "train", [*arguments, "--savegame.every=4"], ["SIGKILL", 5, 4], returncode=KILLED
    )
    assert "Resumed step 4 exactly" in torchrun(2, "-m", "savegame.integrations.lerobot", *arguments).stderr
    assert_same_models(tmp_path / "run", tmp_path / "plain")


@pytest.mark.slow
def test_two_ranks_that_hold_the_same_policy_stop_together_on_a_signal(server, states, tmp_path):
    arguments = [*DIFFUSION, *states]
    server.run("on_two_ranks", free_port(), "plain", into(tmp_path / "plain", arguments))
    arguments = into(tmp_path / "run", arguments)
    server.run("on_two_ranks", free_port(), "train", arguments, ["SIGTERM", 7, None], returncode=TERMINATED)
    assert re.search(r"Resumed step \d+ exactly", server.run("on_two_ranks", free_port(), "train", arguments))
    assert_same_models(tmp_path / "run", tmp_path / "plain")
