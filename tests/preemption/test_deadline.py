"""After a signal the commit comes first, and no listener keeps the process past its grace period."""

import http.server
import json
import signal
import threading

import numpy as np
import pytest

import savegame
from savegame.listeners import Logger, TorchFile
from savegame.loop import deadline
from tests.logs.support import events, offline, steps


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name in ("LEAST_SECONDS", "BRIEF_SECONDS"):
        monkeypatch.setattr(deadline, name, 0.05)


class Stuck:
    """Blocks in one of its methods until the test is over."""

    def __init__(self, event):
        self.entered, self.released = threading.Event(), threading.Event()
        setattr(self, event, self.block)

    def block(self, *arguments):
        self.entered.set()
        assert self.released.wait(120)


@pytest.fixture
def stuck():
    made = []
    yield lambda event: made.append(Stuck(event)) or made[-1]
    for listener in made:
        listener.released.set()


class Recorder:
    def __init__(self):
        self.heard, self.is_closed = [], threading.Event()

    def committed(self, checkpoint):
        self.heard.append(checkpoint.step)

    def closed(self):
        self.closed_on = threading.current_thread()
        self.is_closed.set()


def stop_at(ckpt, step):
    signal.raise_signal(signal.SIGTERM)
    ckpt.step(step)


@pytest.mark.parametrize("event", ["committed", "alert", "closed"])
def test_a_stuck_listener_holds_up_neither_the_commit_nor_the_exit_nor_the_others(tmp_path, stuck, event, caplog):
    blocker, other = stuck(event), Recorder()
    options = {"keep_last": 1, "max_bytes": 1, "grace_period": "0.2s"}  # over the budget: an alert at the first save
    with pytest.raises(savegame.Interrupted) as stop:
        with savegame.Checkpointer(tmp_path, {"w": np.ones(3)}, listeners=[blocker, other], **options) as ckpt:
            ckpt.save(1)
            assert event == "closed" or blocker.entered.wait(60)
            stop_at(ckpt, 2)
    assert stop.value.step == savegame.Run(tmp_path).latest.step == 2
    assert other.is_closed.wait(60) and other.heard == [1, 2]
    assert "Stuck has not finished" in caplog.text
    if event == "committed":  # it may still be reading
        savegame.Run(tmp_path).at(1).verify()
    with savegame.Checkpointer(tmp_path, {"w": np.ones(3)}) as ckpt:
        assert ckpt.resume() == 2


def test_a_slow_listener_hears_everything_in_order_within_the_grace_period(tmp_path, caplog):
    class Slow(Recorder):
        def committed(self, checkpoint):
            assert ready.wait(60)
            super().committed(checkpoint)

    class Releaser:
        def closed(self):
            ready.set()

    ready, slow = threading.Event(), Slow()
    with pytest.raises(savegame.Interrupted):
        with savegame.Checkpointer(tmp_path, {}, keep_last=1, listeners=[slow, Releaser()], grace_period="1h") as ckpt:
            ckpt.save(1)
            stop_at(ckpt, 2)
    assert slow.heard == [1, 2] and slow.is_closed.is_set()
    assert [one.step for one in savegame.Run(tmp_path).checkpoints] == [2]
    assert "has not finished" not in caplog.text


def test_there_is_a_deadline_without_a_grace_period(tmp_path, stuck, monkeypatch):
    monkeypatch.setattr(deadline, "USUAL_SECONDS", 0.1)
    with pytest.raises(savegame.Interrupted), savegame.Checkpointer(tmp_path, {}, listeners=[stuck("closed")]) as ckpt:
        stop_at(ckpt, 1)
    assert savegame.Run(tmp_path).latest.step == 1


@pytest.mark.parametrize("caught", [False, True])
def test_a_run_that_is_not_stopping_has_no_deadline(tmp_path, caught):
    listener = Recorder()
    with savegame.Checkpointer(tmp_path, {}, listeners=[listener], grace_period="1ms") as ckpt:
        if caught:
            with pytest.raises(savegame.Interrupted):
                stop_at(ckpt, 1)
        ckpt.step(2)
    assert listener.closed_on is threading.current_thread()


def test_a_signal_while_the_run_closes_ends_the_wait_for_an_export(tmp_path, stuck, monkeypatch, caplog):
    class Signaller:
        def closed(self):
            threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM)).start()

    monkeypatch.setattr(TorchFile, "_write", stuck("write").write)
    listeners = [Signaller(), TorchFile("last.pt")]
    with pytest.raises(savegame.Interrupted):
        with savegame.Checkpointer(tmp_path, {"w": np.ones(3)}, listeners=listeners, grace_period="0.1s") as ckpt:
            ckpt.save(1)
    assert "TorchFile has not finished" in caplog.text


def test_after_a_signal_savegames_own_listeners_close_side_by_side(tmp_path, monkeypatch, caplog):
    logger_closed = threading.Event()
    monkeypatch.setattr(TorchFile, "_write", lambda *arguments: logger_closed.wait(120))
    monkeypatch.setattr(Logger, "closed", lambda logger, real=Logger.closed: (real(logger), logger_closed.set()))
    listeners = [TorchFile("last.pt"), Logger(summary=False)]
    with pytest.raises(savegame.Interrupted):
        with savegame.Checkpointer(tmp_path, {"w": np.ones(3)}, listeners=listeners, grace_period="1min") as ckpt:
            stop_at(ckpt, 1)
    assert "has not finished" not in caplog.text
    assert events(tmp_path, "end")[0]["status"] == "interrupted"


@pytest.mark.parametrize(
    ("grace", "closing_at", "ends_at"),
    [(30, 105, 130), (30, 140, 141), (None, 140, 160), (30, 50, 130), (None, 50, 120)],
)
def test_when_the_deadline_is_for_a_signal_at_100(monkeypatch, grace, closing_at, ends_at):
    now = closing_at
    monkeypatch.setattr(deadline, "monotonic", lambda: now)
    monkeypatch.setattr(deadline, "LEAST_SECONDS", 1)
    limit = deadline.Deadline(grace, lambda: 100)
    limit.begin_closing()
    now = ends_at - 0.1
    assert not limit.has_passed()
    now = ends_at
    assert limit.has_passed()


@pytest.mark.parametrize(("value", "error"), [(30, TypeError), ("30", ValueError), ("0s", ValueError)])
def test_a_grace_period_is_a_duration(tmp_path, value, error):
    with pytest.raises(error, match="grace_period"):
        savegame.Checkpointer(tmp_path, {}, grace_period=value)


class FailingWandB(http.server.BaseHTTPRequestHandler):
    """Lets a run start, and answers all else with 503."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        data = {"viewer": {"id": "1", "entity": "team", "username": "me"}, "model": None}
        if b"upsertBucket" in body:
            project = {"id": "1", "name": "games", "entity": {"id": "1", "name": "team"}}
            bucket = {"id": "1", "name": json.loads(body)["variables"]["name"], "displayName": "x", "project": project}
            data = {"upsertBucket": {"bucket": bucket, "inserted": True}}
        failing = self.path != "/graphql" or b"Artifact" in body or b"RunFiles" in body
        answer = json.dumps({"data": data}).encode()
        self.send_response(503 if failing else 200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *arguments):
        pass


def test_the_real_wandb_client_with_a_failing_server_does_not_hold_up_the_exit(start, tmp_path):
    code = """
        import json
        os.environ.update(json.loads(sys.argv[1]))
        from savegame.listeners import Logger
        logger = Logger(wandb={"project": "games", "entity": "team"}, model_artifact="w")
        with savegame.Checkpointer("run", {"w": np.ones(3)}, listeners=[logger], grace_period="2s") as ckpt:
            ckpt.resume()
            logger.log({"loss": 1.0}, 1)
            ckpt.save(1)
            pause("update")
            logger.log({"loss": 0.5}, 2)
            ckpt.step(2)
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FailingWandB) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40, "HOME": str(tmp_path)}
        try:
            job = start(code, json.dumps({**offline(tmp_path / "home"), **online}))
            job.signal_at("update", signal.SIGTERM)
            job.finish(143)
        finally:
            server.shutdown()
    assert "Uploading artifacts to W&B has not finished" in job.errors and "\nW&B has not finished" in job.errors
    assert "Traceback" not in job.errors
    assert savegame.Run(tmp_path / "run").latest.step == 2
    assert steps(tmp_path / "run", "train/loss") == [1, 2]
    assert events(tmp_path / "run", "end")[0]["status"] == "interrupted"
