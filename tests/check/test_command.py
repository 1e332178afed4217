import sys
import textwrap

import pytest
from click.testing import CliRunner

import savegame
from savegame.cli import main
from tests.support import run_python

FLAT = """
    import os, pathlib
    import numpy as np
    import savegame

    class Upload:
        def opened(self, *_):
            pathlib.Path("uploaded").touch()

    np.random.seed(0)
    weights, next_obs, world = np.zeros(3), np.ones(3), np.random.default_rng(0)
    state = {"weights": weights, "world": world, "loop": savegame.attrs(globals(), "next_obs")}
    with savegame.Checkpointer("runs/real", state, every=50, total=200, listeners=[Upload()]) as ckpt:
        for i in range(ckpt.resume(), 200, 10):
            action = next_obs * np.random.rand()
            weights += action
            next_obs = world.random(3)
            ckpt.step(i + 10)
    np.save("model.npy", weights)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(*options, code, edits=(), script=FLAT):
        for old, new in edits:
            assert old in script
            script = script.replace(old, new)
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        result = CliRunner().invoke(main, ["check", *options, "--", sys.executable, "train.py"], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return check


def files(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


def test_a_correct_script_passes_and_its_real_run_is_untouched(check, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(FLAT))
    run_python("train.py", cwd=tmp_path)
    (tmp_path / "uploaded").unlink()
    (tmp_path / "model.npy").unlink()
    before = files(tmp_path / "runs")
    output = check(code=0)
    assert output.endswith("Exact: resumed at step 70, the run matched the straight one up to step 200.\n")
    assert files(tmp_path / "runs") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["runs", "train.py"]


def test_the_files_that_the_script_changes_are_put_back(check, tmp_path):
    script = """
        import os, shutil, tempfile, numpy as np, torch, savegame
        log, weights = open("log.txt", "w"), np.zeros(3)
        shutil.rmtree("videos", ignore_errors=True)
        saver = type("Saver", (), {})()
        saver.folder = tempfile.mkdtemp(dir=".")
        for step in savegame.resumable(range(20), "run"):
            weights += len(saver.folder)
            torch.save(step, "best.pt")
            np.save("next.npy", weights)
            os.replace("next.npy", "last.npy")
    """
    (tmp_path / "videos").mkdir()
    names = ["log.txt", "best.pt", "last.npy", "videos/final.mp4"]
    for name in names:
        (tmp_path / name).write_text("weeks of work")
    output = check(code=0, script=script)
    assert [(tmp_path / name).read_text() for name in names] == ["weeks of work"] * 4
    assert output.count("Put back") == 4 and "each start makes another text: loop.saver.folder" in output


def test_a_rebound_next_obs_is_caught_and_the_printed_line_mends_it(check):
    right = '"loop": savegame.attrs(globals(), "next_obs")'
    output = check(code=1, edits=[(right, '"next_obs": next_obs')])
    assert "Loses state: resumed at step 70, the run differs from the straight one at step 80" in output
    assert "\n  weights  " in output
    assert "next_obs  ndarray, was rebound, so the item 'next_obs' still holds its first value" in output
    line = output.partition("Add to `state`:")[2].strip()
    assert line == '"variables": savegame.attrs(globals(), "next_obs"),'
    check(code=0, edits=[(right, line)])


def test_variables_of_a_main_function(check):
    body = textwrap.indent(FLAT.replace('"world": world, "loop": savegame.attrs(globals(), "next_obs")', ""), "    ")
    output = check(code=1, script=f"    def main():{body}\n    main()")
    line = output.partition("Add to `state`:")[2].split("\n")[1].strip()
    assert line == '"locals": savegame.attrs(locals(), "next_obs", "world"),'
    check(code=0, script=f"    def main():{body}\n    main()", edits=[("state = {", "state = {" + line)])


def test_a_late_start_of_learning_moves_the_interruption(check):
    edits = [
        ("np.random.seed(0)", "np.random.seed(0); alpha = 1.0"),
        ("weights += action", "weights += action * (alpha := alpha * 0.9) if i > 100 else 0"),
    ]
    assert "Loses state: resumed at step 150" in check(code=1, edits=edits)
    output = check("--until", "100", code=1, edits=edits)
    assert "Inconclusive: the runs matched, but the weights (weights) did not change up to step 100." in output


def test_a_directory_that_is_new_at_each_start(check):
    output = check(code=1, edits=[('"runs/real"', 'f"runs/{int(time.time())}"'), ("import os,", "import time, os,")])
    assert "Never resumes: each start names another run directory" in output


def test_a_script_that_is_not_deterministic(check):
    output = check(code=1, edits=[("np.random.rand()", "np.random.default_rng().random()")])
    assert "Not deterministic: two straight runs already differ at step 70" in output


def test_a_loop_that_starts_over(check):
    output = check(code=1, edits=[("range(ckpt.resume(),", "range(0 * ckpt.resume(),")])
    assert "80 vs 10" in output


def test_code_that_runs_again_after_the_resume(check):
    edits = [
        (
            "        for i in range(ckpt.resume(),",
            "        first = ckpt.resume(); np.random.seed(0)\n        for i in range(first,",
        )
    ]
    output = check(code=1, edits=edits)
    assert "savegame.random.numpy" in output
    assert "such as seeding" in output


def test_an_unsaved_value_that_made_no_difference_fails_only_when_strict(check):
    edits = [("np.random.seed(0)", "history = []"), ("weights += action", "weights += action; history.append(i)")]
    assert 'savegame.attrs(globals(), "history")' in check(code=0, edits=edits)
    check("--strict", code=1, edits=edits)
    check("--strict", "--ignore", "history", code=0, edits=edits)


def test_an_endless_script_is_stopped_without_its_requeue_running(check, tmp_path):
    script = """
        import itertools, pathlib, savegame
        progress = {"sum": 0}
        try:
            ckpt = savegame.Checkpointer("runs/real", {"progress": progress})
            for i in itertools.count(ckpt.resume(required=True)):
                progress["sum"] += i
                ckpt.step(i + 1)
        except (savegame.Interrupted, Exception):
            pathlib.Path("requeued").touch()
    """
    assert "step 3, the run matched the straight one up to step 8." in check("--seconds", "0", code=0, script=script)
    output = check("--at", "1000", "--until", "1500", "--scratch", "kept", code=0, script=script)
    assert "step 1000, the run matched the straight one up to step 1500." in output
    assert [savegame.Run(run).latest.step for run in tmp_path.glob("kept/*/*/run")] == [1500, 1500]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept", "train.py"]


def test_without_a_total_what_follows_the_block_does_not_run_either(check, tmp_path):
    assert "up to step 160" in check(code=0, edits=[("total=200, ", "")])
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.slow
def test_through_an_adapter(check, tmp_path):
    script = """
        from stable_baselines3 import A2C
        from savegame.integrations.sb3 import SavegameCallback

        model = A2C("MlpPolicy", "CartPole-v1", n_steps=16, seed=0)
        model.learn(16 * 12, callback=SavegameCallback("runs/real"))
        model.save("final")
    """
    assert "\nExact: resumed" in check("--strict", code=0, script=script)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ([], ("weights += action", "1 / 0"), "ZeroDivisionError"),
        ([], ("np.random.seed(0)", "raise SystemExit"), "made no savegame.Checkpointer"),
        ([], ("ckpt.resume()", "0"), "did not call resume()"),
        ([], ("weights += action", "savegame.Checkpointer('runs/other', {})"), "two Checkpointers"),
        ([], ("ckpt.step(i + 10)", "pass"), "fewer than two safe points"),
        (["--at", "500"], ("", ""), "fewer than two safe points from step 500 on"),
    ],
)
def test_a_script_that_cannot_be_checked_is_an_error(check, tmp_path, options, edit, message):
    assert message in check(*options, code=1, edits=[edit])
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Missing argument"),
        (["--at", "5", "--until", "5", "--", "true"], "later than --at"),
        (["--", "./no-such-program"], "no-such-program"),
        (["--", "./missing/sbatch", "job.sh"], "Put `savegame check` inside it"),
    ],
)
def test_wrong_usage(arguments, message):
    result = CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)
    assert result.exit_code
    assert message in result.output
