"""When the Checkpointer saves, what it keeps, and where it resumes."""

import datetime
import gc
import shutil
import threading

import numpy as np
import pytest

import savegame
from savegame import checkpointer
from savegame.store import fs
from tests.support import run_code

pytestmark = pytest.mark.pythons


def steps(directory):
    return [checkpoint.step for checkpoint in savegame.Run(directory).checkpoints]


def train(directory, scores, **options):
    """Resumes, then takes one step for each of `scores`: a dict by step, or just the steps."""
    progress = {"step": 0}
    with savegame.Checkpointer(directory, {"progress": progress}, **{"every": 1, **options}) as ckpt:
        assert ckpt.resume() == progress["step"]
        for step in scores:
            progress["step"] = step
            ckpt.step(step, score=scores[step] if isinstance(scores, dict) else None)
    return steps(directory)


@pytest.mark.parametrize(
    ("options", "taken", "kept"),
    [
        ({"every": 10, "keep_last": None}, [4, 9, 13, 19, 47, 50], [13, 47, 50]),
        ({"every": [4, 6], "keep_last": None}, range(1, 13), [4, 6, 8, 12]),
        ({"every": None, "total": 7}, [3, 6, 9, 12], [9]),
        ({"keep_last": 2}, range(1, 6), [4, 5]),
        ({"keep_last": 1, "keep_every": 10}, [4, 12, 14, 20, 23], [12, 20, 23]),
        ({"every": None, "keep_last": 1, "keep_every": 10}, [4, 12, 14, 20, 23], [12, 20]),
        ({"every": None, "keep_last": 1}, {1: 5, 2: 7, 3: 6, 4: 7}, [2]),
        ({"keep_last": 1, "keep_best": 2, "mode": "min"}, {1: 5, 2: 3, 3: 4, 4: 9, 5: None}, [2, 3, 5]),
        ({"every": None, "keep_best": 0}, {1: 5}, []),
        ({"keep_last": 1}, {1: 1, 2: float("nan"), 3: float("inf"), 4: 0}, [1, 4]),
    ],
)
def test_triggers_and_retention(tmp_path, options, taken, kept):
    assert train(tmp_path, taken, **options) == kept


@pytest.mark.parametrize("every", ["30s", datetime.timedelta(seconds=30), ["30s", 1000]])
def test_a_time_trigger(tmp_path, monkeypatch, every):
    now = [0]
    monkeypatch.setattr(checkpointer, "monotonic", lambda: now[0])
    with savegame.Checkpointer(tmp_path, {}, every=every) as ckpt:
        ckpt.resume()
        saved = [step for step, now[0] in enumerate([10, 29, 31, 60, 62], 1) if ckpt.step(step)]
    assert saved == steps(tmp_path) == [3, 5]


def test_auto_spends_a_hundredth_of_the_time(tmp_path, monkeypatch):
    now = [0]

    class Slow:
        def state_dict(self):
            now[0] += 2
            return {}

        load_state_dict = state_dict

    monkeypatch.setattr(checkpointer, "monotonic", lambda: now[0])
    with savegame.Checkpointer(tmp_path, {"slow": Slow()}, every="auto", keep_last=None) as ckpt:
        for step in range(ckpt.resume(), 700):
            now[0] += 1
            ckpt.step(step + 1)
    assert steps(tmp_path) == [1, 201, 401, 601]


def test_steps_scores_and_meta(tmp_path):
    with savegame.Checkpointer(tmp_path, {}, total=5) as ckpt:
        assert (ckpt.resume(), ckpt.resumed) == (0, None)
        assert ckpt.step(np.int64(5), score=np.float32(0.5), meta={"lesson": (1, 2)})
    latest = savegame.Run(tmp_path).latest
    assert (latest.step, latest.score, latest.meta, latest.final) == (5, 0.5, {"lesson": (1, 2)}, True)


def test_a_restart_remembers_the_best(tmp_path):
    train(tmp_path, {1: 10, 2: 5}, keep_last=1)
    assert train(tmp_path, {3: 6, 4: None}, keep_last=1) == [1, 4]
    assert savegame.Run(tmp_path).best.score == 10


def test_after_a_rollback_the_lower_step_is_the_latest(tmp_path):
    train(tmp_path, [500, 600, 700])
    progress = {"step": 0}
    with savegame.Checkpointer(tmp_path, {"progress": progress}, keep_last=2) as ckpt:
        assert ckpt.rollback(500) == progress["step"] == 500
    assert train(tmp_path, []) == [700, 500]
    assert train(tmp_path, [550], keep_last=1) == [550]


def test_rollback_to_the_best_and_to_a_missing_step(tmp_path):
    train(tmp_path, {1: 1, 2: 8, 3: 2})
    with savegame.Checkpointer(tmp_path, {"progress": {}}) as ckpt:
        assert (ckpt.resume(), ckpt.rollback("best")) == (3, 2)
        with pytest.raises(savegame.CheckpointNotFoundError, match=r"no checkpoint of step 9\. It has: 2, 3"):
            ckpt.rollback(9)


def test_start_from_is_only_read_and_only_used_once(tmp_path):
    train(tmp_path / "a", [1, 2])
    before = {path: path.stat().st_ctime_ns for path in (tmp_path / "a").rglob("*")}
    for expected in (2, 3):
        progress = {}
        with savegame.Checkpointer(tmp_path / "b", {"progress": progress}, keep_last=1) as ckpt:
            assert ckpt.resume(start_from=tmp_path / "a") == progress["step"] == expected
            progress["step"] += 1
            ckpt.save(progress["step"])
    assert steps(tmp_path / "b") == [4]
    assert {path: path.stat().st_ctime_ns for path in (tmp_path / "a").rglob("*")} == before


def test_a_used_directory_refuses_to_save_before_a_resume(tmp_path):
    train(tmp_path, [1])
    with savegame.Checkpointer(tmp_path, {"other": {}}) as ckpt:
        with pytest.raises(savegame.SavegameError, match=r"Call resume\(\)"):
            ckpt.step(1)
        with pytest.raises(savegame.StateMismatchError):
            ckpt.resume()
        with pytest.raises(savegame.SavegameError, match=r"Call resume\(\)"):
            ckpt.save(1)
    assert steps(tmp_path) == [1]


def test_required(tmp_path):
    with savegame.Checkpointer(tmp_path, {}) as ckpt, pytest.raises(savegame.CheckpointNotFoundError):
        ckpt.resume(required=True)


def test_another_process_scores_a_held_checkpoint_and_pins_another(tmp_path):
    weights = np.zeros(1)
    with savegame.Checkpointer(tmp_path, {"weights": weights}, keep_last=1) as ckpt:

        def save(*numbers, hold=False):
            for weights[0] in numbers:
                ckpt.save(int(weights[0]), hold=hold)
            ckpt.wait()
            return steps(tmp_path)

        save(1, 2, hold=True)
        assert save(3, 4) == [1, 2, 4]
        code = """
            import sys, savegame
            run = savegame.Run(sys.argv[1])
            run.at(1).set_score(7), run.at(2).set_score(3), run.at(4).pin()
        """
        run_code(code, tmp_path)
        assert save(5, 6) == [1, 4, 6]
        assert not ckpt.step(7, score=6)
        savegame.Run(tmp_path).at(4).unpin()
        assert save(8) == [1, 8]
    best = savegame.Run(tmp_path).best
    assert (best.score, best.load("weights")[0]) == (7, 1)


def test_the_disk_budget_counts_shared_files_once_and_gives_way(tmp_path, caplog):
    rng = np.random.default_rng(0)
    state = {"frozen": rng.random(50_000), "changing": np.zeros(12_500)}  # 400 kB and 100 kB
    with savegame.Checkpointer(tmp_path, state, keep_last=None, max_bytes="790kB") as ckpt:
        for step in range(1, 11):
            rng.random(out=state["changing"])
            ckpt.save(step)
            ckpt.wait()
            if step == 6:
                assert (steps(tmp_path), caplog.text) == ([4, 5, 6], "")
            if step >= 6:
                savegame.Run(tmp_path).latest.pin()
    assert steps(tmp_path) == [6, 7, 8, 9, 10]
    assert caplog.text.count("over its disk budget") == 1


def test_what_the_run_did_not_write_is_never_deleted(tmp_path):
    train(tmp_path, [1])
    first = savegame.Run(tmp_path).latest.path
    shutil.copytree(first, tmp_path / "my copy")
    (first / "notes.txt").write_text("mine")
    train(tmp_path, [2, 3], keep_last=1, max_bytes=1)
    assert savegame.load(tmp_path / "my copy") == {"progress": {"step": 1}}
    assert (tmp_path / "extras" / first.name / "notes.txt").read_text() == "mine"


def test_leaving_the_block_takes_no_snapshot_and_says_so(tmp_path, caplog):
    assert train(tmp_path, range(1, 14), every=10) == [10]
    assert "3 steps unsaved" in caplog.text


def test_a_second_checkpointer_closes_the_first(tmp_path):
    first = savegame.Checkpointer(tmp_path, {})
    first.save(4)
    with savegame.Checkpointer(tmp_path, {}) as second:
        assert second.resume() == 4
    with pytest.raises(savegame.SavegameError, match="closed"):
        first.step(5)


def test_listeners_hear_everything_and_cost_no_save(tmp_path, caplog):
    heard = []

    class Hearing:
        def resumed(self, start):
            heard.append(("resumed", start.step))

        def committed(self, checkpoint):
            heard.append(("committed", checkpoint.load("progress")["step"]))

        def closed(self):
            heard.append("closed")

    class Failing:
        def committed(self, checkpoint):
            raise RuntimeError("out of order")

    assert train(tmp_path, [1, 2], listeners=[Failing(), Hearing()]) == [1, 2]
    assert heard == [("resumed", 0), ("committed", 1), ("committed", 2), "closed"]
    assert "out of order" in caplog.text


def test_a_lease_keeps_a_checkpoint_until_it_ends(tmp_path):
    with savegame.Checkpointer(tmp_path, {}, keep_last=1) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        with savegame.Run(tmp_path).latest.lease():
            ckpt.save(2)
            ckpt.wait()
            assert steps(tmp_path) == [1, 2]
    assert steps(tmp_path) == [2]


@pytest.mark.frameworks
def test_the_values_at_the_call_are_saved(tmp_path, monkeypatch):
    import torch

    policy = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(policy.parameters())
    state = {"policy": policy, "optimizer": optimizer, "log": [[0]], "replay": np.ones(1 << 18), "rows": []}
    state["rows"] += ((np.ones(2), [1]) for _ in range(300))

    def update():
        policy(torch.ones(2)).sum().backward()
        optimizer.step()

    update()
    weight, changed, create = policy.weight.tolist(), threading.Event(), fs.create
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.resume()
        monkeypatch.setattr(fs, "create", lambda *a, **k: changed.wait(60) and create(*a, **k))
        ckpt.save(1, meta=state["log"])
        update()
        state["log"][0].append(1), state["replay"].fill(2), state["rows"][5][0].fill(2), state["rows"][5][1].clear()
        changed.set()
    saved = savegame.load(tmp_path)
    assert (saved["policy"]["weight"].tolist(), saved["optimizer"]["state"][0]["step"]) == (weight, 1)
    assert saved["log"] == savegame.Run(tmp_path).latest.meta == [[0]]
    assert (saved["replay"].max(), saved["rows"][5][0].max(), saved["rows"][5][1]) == (1, 1, [1])


def test_saves_faster_than_the_disk_drop_nothing_and_level_off(tmp_path):
    code = """
        import resource, sys, numpy as np, savegame
        heard, peaks = [], []
        class Hearing:
            def committed(self, checkpoint):
                heard.append(checkpoint.step)
        weights = np.random.default_rng(0).random(1 << 16)
        with savegame.Checkpointer(sys.argv[1], {"weights": weights}, listeners=[Hearing()]) as ckpt:
            for step in range(200):
                weights += 1
                ckpt.save(step)
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert heard == list(range(200))
        assert peaks[-1] - peaks[20] < 10_000, peaks  # kB; a queue of snapshots would take 90,000
    """
    run_code(code, tmp_path)


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "raise RuntimeError"])
def test_a_script_that_ends_without_close_finishes_its_save(tmp_path, ending):
    code = f"""
        import atexit, sys, threading, numpy as np, savegame
        from savegame.store import fs
        ckpt = savegame.Checkpointer(sys.argv[1], {{"replay": np.arange(1 << 20)}})
        ckpt.resume()
        exiting, create = threading.Event(), fs.create
        atexit.register(exiting.set)
        fs.create = lambda *a, **k: exiting.wait() and create(*a, **k)
        ckpt.save(7)
        {ending}
    """
    run_code(code, tmp_path, returncode=int("raise" in ending))
    assert np.array_equal(savegame.Run(tmp_path).at(7).load("replay"), np.arange(1 << 20))


@pytest.mark.parametrize(
    "options",
    [
        *({"every": value} for value in (0, -1, 1.5, "soon", "10", True)),
        *({"keep_last": 0}, {"keep_best": -1}, {"mode": "high"}, {"total": 0}, {"max_bytes": "lots"}),
        *({"on_error": "ignore"}, {"types": [3]}, {"listeners": ["logger"]}, {"staging_bytes": -1}),
    ],
    ids=str,
)
def test_wrong_options_are_refused_before_anything_is_made(tmp_path, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options)).removesuffix("s")):
        savegame.Checkpointer(tmp_path / "run", {}, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("running", [True, False])
def test_the_cycle_collector_is_left_as_it_was(tmp_path, running):
    gc.enable() if running else gc.disable()
    try:
        train(tmp_path, [1]), train(tmp_path, [2])
        with pytest.raises(savegame.CheckpointNotFoundError):
            savegame.load(tmp_path, "absent")
        assert gc.isenabled() == running
    finally:
        gc.enable()
