import errno
import os
import shutil
import threading

import pytest
import torch

import savegame
from savegame.listeners import TorchFile
from savegame.store import fs
from tests.support import assert_same, run_code


class Alerts(list):
    def alert(self, alert):
        self.append(alert)


def train(directory, listeners, steps, scores=(), **options):
    """The bias is the step, so a file shows which checkpoint it came from."""
    policy = torch.nn.Linear(2, 1)
    options = {"every": 1, "keep_last": 1, **options}
    with savegame.Checkpointer(directory, {"policy": policy}, listeners=listeners, **options) as ckpt:
        ckpt.resume()
        for step in steps:
            policy.bias.data.fill_(step)
            ckpt.step(step, score=dict(scores).get(step))
    return policy


def step_in(path):
    return torch.load(path, weights_only=True)["bias"].item()


def files(directory):
    return sorted(path.name for path in directory.glob("*.pt"))


def test_rolling_numbered_best_and_final_files(tmp_path):
    listeners = [
        TorchFile("last.pt", item="policy"),
        TorchFile("models/{step:03d}.pt", item="policy"),
        TorchFile("best.pt", when="best", item="policy"),
        TorchFile(tmp_path / "final.pt", when="final"),
        TorchFile("even/{step}.pt", when=lambda c: c.step % 2 == 0, build=lambda c: {"step": c.step}),
    ]
    run = tmp_path / "run"
    policy = train(run, listeners, range(1, 6), {1: 1.0, 2: 5.0, 4: 3.0}, total=5)
    assert (step_in(run / "last.pt"), step_in(run / "best.pt")) == (5, 2)
    assert [step_in(run / f"models/00{step}.pt") for step in range(1, 6)] == [1, 2, 3, 4, 5]
    assert_same(torch.load(tmp_path / "final.pt", weights_only=True), {"policy": policy.state_dict()})
    assert files(run / "even") == ["2.pt", "4.pt"] and torch.load(run / "even/4.pt") == {"step": 4}
    assert [checkpoint.step for checkpoint in savegame.Run(run).checkpoints] == [2, 5]


def test_a_slow_file_neither_blocks_training_nor_loses_its_checkpoint(tmp_path):
    go, policy, alerts = threading.Event(), torch.nn.Linear(2, 1), Alerts()
    built = []

    def build(checkpoint):
        assert go.wait(120)
        built.append(checkpoint.step)
        return checkpoint.load("policy")

    numbered = TorchFile("{step}.pt", build=lambda c: go.wait(120) and c.load("policy"))
    listeners = [numbered, TorchFile("last.pt", build=build), alerts]
    with savegame.Checkpointer(tmp_path, {"policy": policy}, every=1, keep_last=1, listeners=listeners) as ckpt:
        for step in range(1, 21):
            policy.bias.data.fill_(step)
            ckpt.step(step)
        ckpt.wait()
        assert files(tmp_path) == []
        go.set()
        numbered.wait()
        assert [step_in(tmp_path / f"{step}.pt") for step in range(1, 21)] == list(range(1, 21))
    assert len(built) <= 2 and step_in(tmp_path / "last.pt") == 20
    assert len(alerts) == 1 and "16 files behind" in alerts[0].message


def test_keep_follows_commit_order_across_restarts_and_spares_other_files(tmp_path):
    (tmp_path / "1.pt").write_bytes(b"the user's")
    train(tmp_path, [TorchFile("{step}.pt", item="policy", keep=2)], [500, 600, 700], keep_last=3)
    assert files(tmp_path) == ["1.pt", "600.pt", "700.pt"]
    listeners = [TorchFile("{step}.pt", item="policy", keep=2)]
    with savegame.Checkpointer(tmp_path, {"policy": torch.nn.Linear(2, 1)}, listeners=listeners) as ckpt:
        ckpt.rollback(500)
        ckpt.save(550)
    assert files(tmp_path) == ["1.pt", "500.pt", "550.pt"]


def test_keep_removes_the_folders_of_old_steps(tmp_path):
    train(tmp_path, [TorchFile("out/{step}/policy.pt", item="policy", keep=1)], [1, 2, 3])
    assert os.listdir(tmp_path / "out") == ["3"]


@pytest.mark.parametrize("keep_best", [0, 1])
@pytest.mark.parametrize("mode, sign", [("max", 1), ("min", -1)])
def test_the_best_file_survives_a_restart(tmp_path, keep_best, mode, sign):
    def session(scores):
        signed = {step: sign * score for step, score in scores.items()}
        listener = TorchFile("best.pt", when="best", item="policy")
        train(tmp_path, [listener], scores, signed, keep_best=keep_best, mode=mode)
        return step_in(tmp_path / "best.pt")

    assert [session({1: 10, 2: 5}), session({3: 6}), session({4: 11, 5: 0})] == [1, 1, 4]


def test_a_late_score_goes_to_the_weights_that_were_scored(tmp_path):
    policy, listener = torch.nn.Linear(2, 1), TorchFile("best.pt", when="best", item="policy")
    with savegame.Checkpointer(tmp_path, {"policy": policy}, keep_last=1, listeners=[listener]) as ckpt:
        for step in (1, 2, 3):
            policy.bias.data.fill_(step)
            ckpt.save(step, hold=step == 1, score=1.0 if step == 2 else None)
        ckpt.wait()
        listener.wait()
        assert step_in(tmp_path / "best.pt") == 2
        savegame.Run(tmp_path).at(1).set_score(9.0)
    assert step_in(tmp_path / "best.pt") == 1


def test_nan_weights_replace_nothing(tmp_path):
    policy = torch.nn.Linear(2, 1)
    listeners = [TorchFile("last.pt", item="policy"), TorchFile("{step}.pt", item="policy", keep=1)]
    with savegame.Checkpointer(tmp_path, {"policy": policy}, listeners=listeners) as ckpt:
        for step, value in enumerate([7.0, float("nan")], 1):
            policy.bias.data.fill_(value)
            ckpt.save(step)
    assert files(tmp_path) == ["1.pt", "last.pt"] and step_in(tmp_path / "last.pt") == 7


def test_a_full_disk_leaves_the_old_file_and_training_goes_on(tmp_path, monkeypatch):
    train(tmp_path, [TorchFile("out/last.pt", item="policy")], [1])
    write, written, alerts = fs.write, [], Alerts()

    def filling(fd, data):
        if os.path.dirname(os.readlink(f"/dev/fd/{fd}")) == str(tmp_path / "out"):
            written.append(len(data))
            if len(written) > 3:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(fd, data)

    monkeypatch.setattr(fs, "write", filling)
    train(tmp_path, [TorchFile("out/last.pt", item="policy"), alerts], [2, 3])
    assert os.listdir(tmp_path / "out") == ["last.pt"] and step_in(tmp_path / "out/last.pt") == 1
    assert alerts[-1].kind == "export" and "step 3" in alerts[-1].message and "No space left" in alerts[-1].message
    assert savegame.Run(tmp_path).latest.step == 3


def test_files_that_a_kill_prevented_are_written_at_the_next_resume(tmp_path):
    code = """
        import os, sys, threading, torch, savegame
        from savegame.listeners import TorchFile

        writing = threading.Event()
        def stuck(value, sink):
            sink.write(b"half a file")
            writing.set()
            threading.Event().wait()
        torch.save = stuck
        policy = torch.nn.Linear(2, 1)
        listeners = [TorchFile("out/{step}.pt", item="policy")]
        ckpt = savegame.Checkpointer(sys.argv[1], {"policy": policy}, keep_last=1, listeners=listeners)
        for step in (1, 2, 3):
            policy.bias.data.fill_(step)
            ckpt.save(step)
        ckpt.wait()
        writing.wait()
        os._exit(9)
    """
    run_code(code, tmp_path, returncode=9)
    assert len(os.listdir(tmp_path / "out")) == 1 and files(tmp_path / "out") == []
    train(tmp_path, [TorchFile("out/{step}.pt", item="policy")], [4])
    assert {name: step_in(tmp_path / "out" / name) for name in os.listdir(tmp_path / "out")} == {
        f"{step}.pt": step for step in (1, 2, 3, 4)
    }


def test_a_listener_added_later_starts_at_the_newest_and_repeats_nothing(tmp_path):
    train(tmp_path, [], [1, 2, 3], keep_last=None)
    built = []
    for _ in range(2):
        train(tmp_path, [TorchFile("{step}.pt", build=lambda c: built.append(c.step))], [], keep_last=None)
    assert built == [3]


@pytest.mark.parametrize("kept", [0, 1])
def test_checkpoints_deleted_by_hand_do_not_silence_the_listener(tmp_path, kept):
    def listeners():
        return [TorchFile("last.pt", item="policy"), TorchFile("best.pt", item="policy", when="best")]

    train(tmp_path, listeners(), [1, 2, 3], {3: 9.0}, keep_last=None)
    for checkpoint in savegame.Run(tmp_path).checkpoints[kept:]:
        shutil.rmtree(checkpoint.path)
    train(tmp_path, listeners(), [7, 8, 9][kept:], {9: 1.0})
    assert step_in(tmp_path / "last.pt") == step_in(tmp_path / "best.pt") == 9


def test_numbered_files_count_towards_the_disk_budget(tmp_path):
    alerts = Alerts()
    listener = TorchFile("{step}.pt", build=lambda c: torch.zeros(100_000))
    state = {"policy": torch.nn.Linear(2, 1)}
    with savegame.Checkpointer(tmp_path, state, keep_last=9, max_bytes="1MB", listeners=[listener, alerts]) as ckpt:
        counts = []
        for step in range(1, 6):
            ckpt.save(step)
            ckpt.wait()
            listener.wait()
            counts.append(len(savegame.Run(tmp_path).checkpoints))
    assert counts[1] == 2 and counts[-1] == 1 and len(files(tmp_path)) == 5
    assert [alert.kind for alert in alerts] == ["disk_budget"]


def test_a_wrong_item_is_an_alert_that_lists_the_right_ones(tmp_path):
    alerts = Alerts()
    train(tmp_path, [TorchFile("last.pt", item="actor"), alerts], [1])
    assert "has no 'actor'. Its items are: policy" in alerts[0].message


@pytest.mark.parametrize(
    "pattern, options, message",
    [
        ("{epoch}.pt", {}, "may hold only"),
        ("{}.pt", {}, "may hold only"),
        ("{step.pt", {}, "may hold only"),
        ("{step:s}.pt", {}, "may hold only"),
        ("models/", {}, "must name a file"),
        ("", {}, "must name a file"),
        ("last.pt", {"keep": 2}, "has no {step}"),
        ("{step}.pt", {"keep": 0}, "at least 1"),
        ("last.pt", {"when": "last"}, "when must be"),
        ("last.pt", {"item": "policy", "build": dict}, "not both"),
        ("last.pt", {"item": ["policy"]}, "one name"),
    ],
)
def test_bad_arguments(pattern, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TorchFile(pattern, **options)
