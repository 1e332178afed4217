"""TRL's trainers under the callback for the stock Trainer. Each run is a new process."""

import pytest
import torch

import savegame
from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.support import assert_same

pytestmark = pytest.mark.xdist_group("trl")
server = server_of("tests.integrations.trl_scripts")

LORA = {"lora": {"r": 2, "lora_dropout": 0.1}}
MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 2}
ACCUMULATING = {"gradient_accumulation_steps": 2}
# One generation lasts for four steps, and an epoch has one generation.
REUSING = {"num_iterations": 2, "steps_per_generation": 4, **ACCUMULATING}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_resumes_exactly(run, folder, setup, steps):
    """`run` takes the arguments of the script's `train`."""
    run(folder, setup, saving=False)
    for resumed, killed in zip([None, *steps], [*steps, None], strict=True):
        output = run(folder, setup, kill_at=killed, returncode=KILLED if killed else 0)
        assert resumed is None or f"Resumed step {resumed} exactly" in output, output
    assert_same_result(folder)


@pytest.fixture
def folder(server, tmp_path):
    server.run("save_base_model", tmp_path)
    return tmp_path


def on_ranks(server, count):
    return lambda *arguments, **options: server.run("train_on_ranks", count, *arguments, **options)


@pytest.fixture
def alone(server):
    return lambda *arguments, **options: server.run("train", *arguments, **options)


def test_grpo_is_killed_at_every_step_of_a_generation(alone, folder):
    assert_resumes_exactly(alone, folder, {"method": "grpo", **REUSING, **MOVING}, [4, 5, 6, 7])


@pytest.mark.parametrize(
    ("method", "setup", "steps"),
    [
        ("grpo", {**LORA, "num_iterations": 2, "steps_per_generation": 2, "max_steps": 15}, [13]),
        ("rloo", {**REUSING, **MOVING}, [5]),
        ("rloo", {**LORA, **REUSING}, [6]),
        ("dpo", {**MOVING, **ACCUMULATING}, [5]),
        ("dpo", {**LORA, **ACCUMULATING}, [4]),
        slow("grpo", {**LORA, **REUSING, **EVALUATING}, range(1, 9)),
        slow("grpo", {"steps_per_generation": 3, **ACCUMULATING, **MOVING}, range(1, 9)),
        slow("grpo", {"beta": 0.0}, [1, 6, 7]),
        slow("grpo", {**REUSING, "dataloader_num_workers": 1}, [3, 4, 5]),
        slow("grpo", {**REUSING, "stream": True}, [1, 3, 5]),
        slow("grpo", {**REUSING, "lora": {"r": 2, "init_lora_weights": "pissa"}}, [5]),
        slow("rloo", {**REUSING, **MOVING, **EVALUATING}, range(1, 9)),
        slow("dpo", {**MOVING, **ACCUMULATING, **EVALUATING}, range(1, 9)),
        slow("dpo", {"precompute_ref_log_probs": True}, [3, 7]),
    ],
)
def test_a_killed_run_ends_with_the_same_weights_and_log(alone, folder, method, setup, steps):
    assert_resumes_exactly(alone, folder, {"method": method, **setup}, steps)


def test_frozen_weights_are_written_and_copied_once_for_a_run(server, tmp_path):
    server.run("save_base_model", tmp_path, hidden_size=512, intermediate_size=1024, num_hidden_layers=7)
    for steps in (3, 5):  # the second start goes on from the first's files
        server.run("train_and_note_copies", tmp_path, {"method": "dpo", "lora": {"r": 8}, "max_steps": steps})
        copied = torch.load(tmp_path / "copied.pt")
        first, *later = savegame.Run(tmp_path / "run").checkpoints
        adapters = [tensor for name, tensor in first.load("model").items() if "lora" in name]
        changed = 3 * sum(tensor.nbytes for tensor in adapters)  # with Adam's two moments
        assert max(size for step, size in copied.items() if step > 1) <= 1.2 * changed

    assert len(adapters) == 98 and first.stats["bytes_written"] > 10 * changed and len(later) == 4
    seen = {file.stat().st_ino for file in first.path.rglob("*")}
    for checkpoint in later:
        sizes = {file.stat().st_ino: file.stat().st_size for file in checkpoint.path.rglob("*") if file.is_file()}
        assert 0.9 * changed < sum(sizes[new] for new in sizes.keys() - seen) <= 1.2 * changed
        seen |= sizes.keys()


def test_completions_of_a_shorter_generation_are_made_anew(alone, folder):
    alone(folder, {"method": "grpo", "steps_per_generation": 2}, kill_at=2, returncode=KILLED)
    output = alone(folder, {"method": "grpo", "steps_per_generation": 4, "max_steps": 4})
    assert "Resumed step 2 inexactly" in output and "generated anew" in output, output
    assert "the loader gives other batches" in output, output


@pytest.mark.parametrize(
    "setup",
    [
        {"method": "grpo", **REUSING, **MOVING, **FSDP, **EVALUATING, "steps_per_generation": 2},
        slow({"method": "grpo", **LORA, **REUSING, **FSDP, "steps_per_generation": 2}),
        slow({"method": "stock", "loads_shards": True, **EVALUATING, **ACCUMULATING}),
        slow({"method": "dpo", **FSDP, **EVALUATING}),
        slow({"method": "grpo", **REUSING, **MOVING, "steps_per_generation": 2}),
    ],
    ids=["fsdp", "fsdp with lora", "stock, loaded in shards", "fsdp with a fixed reference", "ddp"],
)
def test_two_ranks_resume_exactly(server, folder, setup):
    assert_resumes_exactly(on_ranks(server, 2), folder, setup, [5])


def test_a_rank_that_is_killed_as_it_saves_leaves_the_last_whole_checkpoint(server, folder):
    run, setup = on_ranks(server, 2), {"method": "stock", **FSDP, **EVALUATING, **ACCUMULATING}
    run(folder, setup, saving=False)
    run(folder, setup, kill_saving=7, rank_timeout="5s", returncode=1)  # the other rank finds its peer gone
    output = run(folder, setup)
    assert "Resumed step 6 exactly" in output, output
    assert_same_result(folder)


@pytest.mark.parametrize("counts", [(2, 3), slow((3, 2))])
def test_a_sharded_run_goes_on_with_another_number_of_ranks(server, folder, counts):
    """It is killed while completions are in use, which a new rank does not have."""
    setup = {"method": "grpo", "num_iterations": 2, **MOVING, **FSDP, "max_steps": 5}
    on_ranks(server, counts[0])(folder, setup, kill_at=3, returncode=KILLED)
    saved = savegame.Run(folder / "run").at(3).load()
    output = on_ranks(server, counts[1])(folder, setup, keeps_start=True)
    assert "Resumed step 3 inexactly" in output, output
    start = torch.load(folder / "start.pt")
    assert_same([start["model"], start["reference"]], [dict(saved["model"]), dict(saved["ref_model"])])
    assert_same(start["moments"], [slots["exp_avg"] for _, slots in sorted(saved["optimizer"]["state"].items())])
    assert savegame.Run(folder / "run").latest.step == 5


@pytest.mark.slow
def test_a_finished_sharded_run_goes_on_once_max_steps_is_raised(server, folder):
    run, setup = on_ranks(server, 2), {"method": "stock", **FSDP, "lr_scheduler_type": "constant"}
    run(folder, setup, saving=False)
    for steps in (5, 5, 9):
        output = run(folder, {**setup, "max_steps": steps})
    assert "Resumed step 5 exactly" in output, output
    assert_same_result(folder)
