"""Finding the runs in a folder, and reading their settings and metrics."""

import math
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import savegame
from savegame.cli import main
from savegame.listeners import Logger
from savegame.store import search


def make_run(path, config=None):
    listeners = [Logger(config, summary=False)] if config else []
    with savegame.Checkpointer(path, {"policy": {"w": np.zeros(2)}}, listeners=listeners) as ckpt:
        ckpt.save(1, score=1)


def found(folder):
    return [str(run.directory.relative_to(folder)) for run in savegame.find_runs(folder)]


def test_runs_at_any_depth_in_natural_order(tmp_path):
    for name in ("ppo/seed10", "ppo/seed2", "ppo/seed2/finetune", "dqn", "logs/a", ".trash/old"):
        make_run(tmp_path / name)
    savegame.save(tmp_path / "exported", {"w": np.zeros(2)})
    (tmp_path / "notes").mkdir()
    with savegame.Checkpointer(tmp_path / "starting", {}) as ckpt:
        ckpt.resume()
        assert found(tmp_path) == ["dqn", "logs/a", "ppo/seed2", "ppo/seed2/finetune", "ppo/seed10", "starting"]
    assert found(tmp_path / "dqn") == ["."] and found(tmp_path / "notes") == []


def test_numbers_in_names_count_by_their_value(tmp_path):
    names = ["lr3e-05/s1", "lr0.0003/s1", "lr0.0003/s2", "lr0.003/s1", "lr0.003/s2", "lr1/s1"]
    for name in names:
        (tmp_path / name / "step-000000001-c0001").mkdir(parents=True)
    assert found(tmp_path) == names


def test_links_and_copies_without_hidden_files(tmp_path):
    for name in ("sweep/b", "scratch/c", "beside"):
        make_run(tmp_path / name)
    sweep = tmp_path / "sweep"
    shutil.copytree(sweep / "b", sweep / "copy", ignore=shutil.ignore_patterns(".*"))
    for name, target in {"a": "b", "far": "../scratch", "up": "..", "broken": "gone", "loop": "loop"}.items():
        (sweep / name).symlink_to(target)
    assert found(sweep) == ["b", "copy", "far/c"]


def test_what_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    for name, message in (("file", "is not a folder"), ("nowhere", "does not exist")):
        with pytest.raises(savegame.CheckpointNotFoundError, match=message):
            savegame.find_runs(tmp_path / name)
    with pytest.raises(ValueError, match="searches a local folder"):
        savegame.find_runs("memory://sweep")


def test_config_and_metrics_follow_a_resume(tmp_path):
    for stop, lr in ((3, 0.1), (4, 0.2)):
        logger = Logger({"optimizer": {"lr": lr}}, summary=False)
        with savegame.Checkpointer(tmp_path, {}, every=2, listeners=[logger]) as ckpt:
            for step in range(ckpt.resume() + 1, stop + 1):
                logger.log({"lr": lr, "note": "text"}, step)
                ckpt.step(step)
            for step, value in ((4, 2), (4, math.inf), (1, 7)):
                logger.log({"return": value}, step, "eval") if stop == 4 else None
    with (tmp_path / "logs/metrics.jsonl").open("a") as file:
        file.write('{"step":5,"ti')
    run = savegame.Run(tmp_path)
    assert run.config == {"optimizer": {"lr": 0.2}}
    assert {name: (curve.steps.tolist(), curve.values.tolist()) for name, curve in run.metrics().items()} == {
        "train/lr": ([1, 2, 3, 4], [0.1, 0.1, 0.2, 0.2]),
        "eval/return": ([1, 4, 4], [7, 2, math.inf]),
    }


def test_a_run_with_no_logs_or_a_damaged_config(tmp_path):
    make_run(tmp_path)
    run = savegame.Run(tmp_path)
    assert (run.config, run.metrics()) == ({}, {})
    (tmp_path / "logs").mkdir()
    for text in ("{", "[]"):
        (tmp_path / "logs/config.json").write_text(text)
        with pytest.raises(savegame.SavegameError, match=r"config\.json"):
            _ = run.config


@pytest.fixture
def sweep(tmp_path):
    for name in ("seed1", "seed2"):
        make_run(tmp_path / "sweep/ppo" / name)
    return tmp_path / "sweep"


def resume(directory, **options):
    with savegame.Checkpointer(directory, {}) as ckpt:
        ckpt.resume(**options)


CALLS = {
    "load": savegame.load,
    "Checkpoint": savegame.Checkpoint,
    "read_foreign": savegame.read_foreign,
    "warm_start": lambda folder: savegame.warm_start(torch.nn.Linear(1, 1), folder),
    "at": lambda folder: savegame.Run(folder).at(1),
    "start_from": lambda folder: resume(folder.parent / "new", start_from=folder),
    "required": lambda folder: resume(folder, required=True),
}


@pytest.mark.parametrize("call", CALLS)
def test_errors_name_the_runs_below(sweep, call):
    with pytest.raises(savegame.CheckpointNotFoundError, match=r"Runs below it: ppo/seed1, ppo/seed2\."):
        CALLS[call](sweep)
    assert found(sweep) == ["ppo/seed1", "ppo/seed2"]


@pytest.mark.parametrize(
    "words",
    [
        "show X",
        "show X best",
        "verify X",
        "diff X X",
        "pin X 1",
        "prune X",
        "rollback X latest",
        "export X -o X.npz",
        "import X X2",
    ],
)
def test_commands_name_the_runs_below(sweep, words):
    result = CliRunner().invoke(main, [word.replace("X", str(sweep)) for word in words.split()])
    assert result.exit_code == 1 and "Runs below it: ppo/seed1, ppo/seed2." in result.output


def test_the_hint_is_short_and_its_search_is_bounded(tmp_path, monkeypatch):
    for seed in range(11):
        (tmp_path / f"s{seed}/step-000000001-c0001").mkdir(parents=True)
    assert "s6, s7 and 3 more." in search.runs_hint(tmp_path)
    monkeypatch.setattr(search, "_HINT_FOLDERS", 3)
    assert ": s0, s1 and perhaps more." in search.runs_hint(tmp_path)
