"""The real W&B client, offline, each time in a process of its own. What it recorded is read back."""

import json
import re
import shutil
import signal
import textwrap
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import savegame
from savegame.listeners.logger.artifacts import Artifacts
from savegame.listeners.logger.to_wandb import WandB, artifact_name
from savegame.loop.deadline import Deadline
from savegame.store.keeper import sizes_under
from tests.logs.support import events, offline, recorded
from tests.support import run_code

PRELUDE = """
import os, random, signal, sys
import numpy as np
import savegame
from savegame.listeners import Logger
run = sys.argv[1]
"""
TRAINER = """
random.seed(0), np.random.seed(0)
logger = Logger(
    {"lr": float(sys.argv[3]), "env": {"name": "pong"}}, name="pong", notes="a note", tags=["a", "b" * 70],
    wandb=sys.argv[2] != "local" and {"project": "games"},
)
w = np.zeros(1)
with savegame.Checkpointer(run, {"w": w}, every=100, total=200, listeners=[logger]) as ckpt:
    for i in range(ckpt.resume(), 200):
        w += random.random() + np.random.rand()
        logger.log({"w": w}, i + 1)
        if i + 1 == 150:
            logger.log_video(np.zeros((2, 16, 16, 3), np.uint8), 150)
        ckpt.step(i + 1)
        if i + 1 == 130 and sys.argv[2] == "kill":
            ckpt.wait()
            logger._session._feed.wait(120)
            os.kill(os.getpid(), signal.SIGKILL)
print(w[0].hex(), random.random(), np.random.rand())
"""


@pytest.fixture
def script(tmp_path):
    def run(code, *arguments, run="run", **options):
        environment = offline(tmp_path / "home")
        return run_code(
            PRELUDE + textwrap.dedent(code), tmp_path / run, *arguments, cwd=tmp_path, **options, **environment
        )

    return run


def test_saved_at_100_logged_to_130_killed_and_resumed(tmp_path, script):
    script(TRAINER, "kill", 0.1, returncode=-signal.SIGKILL)
    resumed = script(TRAINER, "finish", 0.2)
    assert resumed.stdout == script(TRAINER, "local", 0.1, run="plain").stdout  # bit for bit as without W&B or a kill
    assert "failed" not in resumed.stderr

    killed, second = recorded(tmp_path / "run/logs")
    assert killed.folder.name.rpartition("-")[2] == second.run.run_id
    assert [start["wandb_id"] for start in events(tmp_path / "run", "start")] == [second.run.run_id] * 2
    assert [step for step, _ in second.series("train/w")] == list(range(101, 201))
    assert {metric.step_metric for metric in second.of("metric") if metric.name == "train/w"} == {"step"}
    assert (second.run.project, second.run.display_name, second.run.notes) == ("games", "pong", "a note")
    assert list(second.run.tags) == ["a", "b" * 64]
    assert (second.config["lr"], second.config["env"]) == (0.2, {"name": "pong"})
    stats = savegame.Run(tmp_path / "run").latest.stats
    for name in ("stall_seconds", "write_seconds", "bytes_written"):
        assert second.series(f"save/{name}") == [(200, stats[name])]
    ((step, path),) = second.series("eval/video.path")
    own = tmp_path / "run/logs/videos/eval-video-step-000000150.mp4"
    assert (step, (second.folder / "files" / path).read_bytes()) == (150, own.read_bytes())
    assert (second.of("exit")[0].exit_code, second.of("artifact")) == (0, [])


def test_50_uploads_with_two_checkpoints_kept_under_an_awkward_name(tmp_path, script):
    result = script(
        """
        name = "atari/pong:v5 " + "x" * 200
        logger = Logger(name=name, wandb=True, model_artifact="policy", buffer_artifact=["replay"], summary=False)
        state = {"policy": np.zeros(25_000), "replay": np.zeros(25_000), "other": np.zeros(3)}
        with savegame.Checkpointer(run, state, every=1, total=50, keep_last=1, listeners=[logger]) as ckpt:
            for i in range(ckpt.resume(), 50):
                state["policy"][:], state["replay"][:] = np.random.rand(2, 25_000)
                ckpt.step(i + 1, score=-abs(i + 1 - 3))
                ckpt.wait()
                logger._session.artifacts.wait()
        """
    )
    assert "failed" not in result.stderr
    (session,) = recorded(tmp_path / "run/logs")
    for kind, item in (("model", "policy"), ("buffer", "replay")):
        uploads = session.artifacts(kind)
        assert [json.loads(one.metadata)["step"] for one in uploads] == list(range(1, 51))
        assert [set(one.aliases) - {"latest"} for one in uploads] == [{"best"}] * 3 + [set()] * 46 + [{"final"}]
        assert all("latest" in one.aliases for one in uploads)
        (name,) = {one.name for one in uploads}
        assert re.fullmatch(rf"atari-pong-v5-x+-[0-9a-f]{{8}}-{kind}", name) and len(name) == 128
        for entry in uploads[-1].manifest.contents:  # as a download would lay them out
            assert entry.skip_cache
            (tmp_path / kind / entry.path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(entry.local_path, tmp_path / kind / entry.path)
        assert len(uploads[-1].manifest.contents) == 2
        expected = savegame.Run(tmp_path / "run").latest.load(item)
        assert np.array_equal(savegame.Checkpoint(tmp_path / kind).load(item), expected)
    assert [one.step for one in savegame.Run(tmp_path / "run").checkpoints] == [3, 50]
    used = sum(sizes_under(tmp_path / "run").values()) + sum(sizes_under(tmp_path / "home").values())
    assert used < 2_000_000  # of the 20 MB that were uploaded


def test_alerts_one_artifact_switched_off_and_a_preemption(tmp_path, script):
    script(
        """
        import errno, torch
        from savegame.store import fs

        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        policy, seed = torch.nn.Linear(2, 2), torch.get_rng_state()
        logger = Logger(wandb=True, model_artifact="policy")
        state = {"policy": policy, "replay": np.zeros(3)}
        with savegame.Checkpointer(run, state, max_bytes=1, on_error="warn", listeners=[logger]) as ckpt:
            ckpt.resume()
            logger.log({"loss": policy.bias.sum()}, 1)
            ckpt.save(1)
            ckpt.wait()
            logger._session.artifacts.wait()
            write, fs.write = fs.write, full
            ckpt.save(2)
            ckpt.wait()
            fs.write = write
            policy.weight.data[0, 0] = torch.nan
            assert torch.equal(seed, torch.get_rng_state())
            signal.raise_signal(signal.SIGTERM)
            ckpt.step(3)
        """,
        returncode=143,
    )
    (session,) = recorded(tmp_path / "run/logs")
    alerts = {alert.title: (alert.level, alert.text) for alert in session.of("alert")}
    assert alerts["Over the disk budget"][0] == "WARN"
    assert alerts["A save failed"][0] == "ERROR" and "No space" in alerts["A save failed"][1]
    assert "policy.weight" in alerts["Weights turned NaN or infinite"][1]
    assert [(one.type, json.loads(one.metadata)["step"]) for one in session.of("artifact")] == [("model", 1)]
    assert (len(session.of("preempting")), session.of("exit")[0].exit_code) == (1, 143)


def test_an_existing_run_is_reused_left_open_and_continued_later(tmp_path, script):
    script(
        """
        import wandb

        for options in ({"projekt": "x"}, {"config": {}}):
            try:
                Logger(wandb=options)
            except TypeError as error:
                assert next(iter(options)) in str(error)
            else:
                raise AssertionError(options)

        own = wandb.init(id="mine", tags=["own"], config={"seed": 1})
        logger = Logger({"lr": 0.1}, tags=["ours"], notes="a note", wandb=True)
        with savegame.Checkpointer(run, {"w": np.zeros(1)}, listeners=[logger]) as ckpt:
            ckpt.resume()
            logger.log({"a": 1, "b*c": 2}, 5)
            ckpt.save(5)
        assert wandb.run is own
        own.log({"after": 1})
        own.finish()

        logger = Logger(wandb=True, model_artifact="w")
        ckpt = savegame.Checkpointer(run, {"w": np.zeros(1)}, listeners=[logger])
        ckpt.resume()
        logger.log({"a": 2}, 6)
        ckpt.save(6, final=True)  # and the interpreter exits with all of it in flight
        """
    )
    (own,), (later,) = recorded(tmp_path / "home"), recorded(tmp_path / "run/logs")
    assert (own.series("train/a"), own.series("train/b*c"), own.history[-1]["after"]) == ([(5, 1)], [(5, 2)], 1)
    assert (own.config["seed"], own.config["lr"], list(own.run.tags), own.run.notes) == (
        1,
        0.1,
        ["own", "ours"],
        "a note",
    )
    assert (later.run.run_id, later.series("train/a")) == ("mine", [(6, 2)])
    assert [set(one.aliases) for one in later.artifacts("model")] == [{"latest", "final"}]


@pytest.mark.parametrize("name", ["", "///", "üñí", "a b:c/d" * 50, ".hidden."])
def test_artifact_names_are_valid_and_belong_to_one_run(name):
    assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", artifact_name(name, "one", "model"))
    assert artifact_name(name, "one", "model") != artifact_name(name, "two", "model")


class SlowLink(savegame.listeners.Listener):
    """The uploads, with a client that is online: its `wait` blocks until `go` is set, and only then reads the files."""

    def __init__(self, items):
        self.items, self.go, self.begun, self.sent, self.alerts = items, threading.Event(), threading.Event(), [], []

    def opened(self, run, alert):
        link = self

        class Artifact:
            def __init__(self, name, type, metadata):
                self.step, self.paths = metadata["step"], []

            def add_file(self, path, **_):
                self.paths.append(Path(path))

            def wait(self):
                link.begun.set()
                assert link.go.wait(120) and all(path.exists() for path in self.paths)
                link.sent.append((self.step, self.aliases))

        def log_artifact(artifact, aliases):
            artifact.aliases = aliases

        client = WandB.__new__(WandB)
        client._wandb = types.SimpleNamespace(Artifact=Artifact)
        client.run = types.SimpleNamespace(id="id", offline=False, disabled=False, log_artifact=log_artifact)
        self.uploads = Artifacts(client, run, "name", self.items, alert, Deadline.never())
        self.committed, self.closed, self.alert = self.uploads.committed, self.uploads.close, self.alerts.append


def test_a_slow_link_skips_to_the_newest_and_loses_neither_best_nor_final(tmp_path):
    link = SlowLink({"model": ["w"]})
    with savegame.Checkpointer(tmp_path, {"w": np.zeros(1)}, every=1, total=20, keep_last=1, listeners=[link]) as ckpt:
        for step in range(1, 21):
            ckpt.step(step, score=-abs(step - 5))
            ckpt.wait()
            assert link.begun.wait(120)
            assert len(savegame.Run(tmp_path).checkpoints) <= 4
        link.go.set()
    assert link.sent == [(1, ["latest", "best"]), (5, ["latest", "best"]), (19, ["latest"]), (20, ["latest", "final"])]
    assert ([one.step for one in savegame.Run(tmp_path).checkpoints], link.alerts) == ([5, 20], [])


def test_a_late_score_moves_best_and_a_wrong_item_is_one_alert(tmp_path):
    link = SlowLink({"model": ["w"], "buffer": ["replya"]})
    link.go.set()
    with savegame.Checkpointer(tmp_path, {"w": np.zeros(1)}, listeners=[link]) as ckpt:
        for step in (1, 2):
            ckpt.save(step, hold=True)
            ckpt.wait()
            link.uploads.wait()
        savegame.Run(tmp_path).at(1).set_score(3)
    assert link.sent == [(1, ["latest"]), (2, ["latest"]), (1, ["best"]), (2, ["latest"])]
    assert [str(alert) for alert in link.alerts] == ["buffer_artifact names 'replya', but the state's items are: w."]
