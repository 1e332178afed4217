import json
import shutil
import signal
import threading

import numpy as np
import pytest
import torch

import savegame
from savegame.listeners import Mirror
from savegame.listeners.mirror import download
from savegame.run import stored
from savegame.store.bucket import Bucket
from tests.mirror.training import advance, build, steps, train
from tests.support import assert_same, flip_bit, run_code, run_python

pytestmark = pytest.mark.xdist_group("s3")  # one server for all


@pytest.fixture
def traffic(monkeypatch):
    """Bytes that travel, counted on their way to and from the real server."""
    counts, put, get = {"up": [], "down": []}, Bucket.put, Bucket.get
    monkeypatch.setattr(Bucket, "put", lambda self, key, data, n: (put(self, key, data, n), counts["up"].append(n)))
    monkeypatch.setattr(Bucket, "get", lambda *a: (data := get(*a), counts["down"].append(len(data)))[0])
    return counts


def test_a_new_machine_resumes_and_remembers_the_best(tmp_path, url, server, tiny_parts):
    _, first = train(tmp_path / "a", url, [1, 9, 2, 3, 4], keep_last=2, keep_every=3)
    assert steps(url) == steps(tmp_path / "a") == [2, 3, 4, 5]
    shutil.rmtree(tmp_path / "a")
    start, second = train(tmp_path / "b", url, [], keep_last=2, keep_every=3)
    assert (start, steps(tmp_path / "b")) == (5, [2, 5])
    assert_same(second, first)
    train(tmp_path / "b", url, [8, None], keep_last=1, keep_every=3)
    run = savegame.Run(url)
    assert (steps(url), run.best.score) == ([2, 3, 6, 7], 9)
    needed = {f"objects/{file.hash}" for one in run.checkpoints for _, file in stored(one).manifest.files()}
    assert sorted(key.partition(".")[0] for key in server.objects(url)) == sorted(needed)
    assert (len(server.objects(url, "manifests")), len(server.objects(url, "index"))) == (4 + 1, 2)


def test_a_stale_disk_catches_up_with_the_mirror(tmp_path, url):
    train(tmp_path / "a", url, [None] * 2)
    _, ahead = train(tmp_path / "b", url, [None] * 2)
    start, state = train(tmp_path / "a", url, [])
    assert start == 4
    assert_same(state, ahead)


def test_pins_and_late_scores_travel(tmp_path, url):
    with savegame.Checkpointer(tmp_path / "a", build(), keep_last=1, listeners=[Mirror(url)]) as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(step, hold=True)
        ckpt.wait()
        run = savegame.Run(tmp_path / "a")
        run.at(1).set_score(7), run.at(2).set_score(3), run.at(2).pin()
    assert [(one.step, one.score, one.pinned) for one in savegame.Run(url).checkpoints] == [
        *((1, 7, False), (2, 3, True), (3, None, False), (4, None, False))
    ]
    train(tmp_path / "b", url, [])
    assert (savegame.Run(tmp_path / "b").best.score, steps(tmp_path / "b")) == (7, [1, 3, 4])


def test_over_a_thousand_objects_and_one_per_cent_new(tmp_path, url, server, tiny_parts, traffic):
    state = build(1100)
    np.random.default_rng(0).random(out=state["replay"])
    state["replay"] = np.repeat(state["replay"], 4, 1)  # 4 KiB a row
    state = {"policy": state["policy"], **{f"replay{i}": state["replay"][i * 275 : i * 275 + 275] for i in range(4)}}
    mirror = Mirror(url)
    with savegame.Checkpointer(tmp_path / "a", state, keep_last=1, listeners=[mirror]) as ckpt:
        ckpt.save(1), ckpt.wait(), mirror.wait(60)
        traffic["up"].clear()
        for index in range(4):
            state[f"replay{index}"][:3] += 1
        ckpt.save(2)
    manifest = (savegame.Run(tmp_path / "a").latest.path / "manifest.json").stat().st_size
    assert len(server.objects(url)) > 1000
    assert sum(traffic["up"]) - manifest < 1.1 * 12 * 4096
    assert_same(savegame.load(url), state)


def test_readers_take_urls_and_download_only_what_they_read(tmp_path, url, traffic):
    state = {"policy": torch.nn.Linear(4, 2), "replay": np.random.default_rng(0).random(1 << 18)}
    state["large"] = torch.nn.Linear(2300, 2000)  # a multipart upload
    with savegame.Checkpointer(tmp_path, state, listeners=[Mirror(url)]) as ckpt:
        ckpt.save(5, score=1)
    traffic["down"].clear()
    module = torch.nn.Linear(4, 2)
    assert sorted(savegame.warm_start(module, url).loaded) == ["bias", "weight"]
    assert_same(module.state_dict(), state["policy"].state_dict())
    assert_same(savegame.load(savegame.Run(url).best.path, "large.bias"), state["large"].bias.data)
    assert sum(traffic["down"]) < 200_000
    assert json.loads(run_python("-m", "savegame", "ls", url, "--json").stdout)[0]["step"] == 5
    assert run_python("-m", "savegame", "verify", url).stdout.startswith("ok")
    with savegame.Checkpointer(tmp_path / "other", state) as ckpt:
        assert ckpt.resume(start_from=url) == 5
    with pytest.raises(savegame.SavegameError, match="only read"):
        savegame.Run(url).latest.pin()


def test_a_damaged_object_is_named_passed_over_and_sent_again(tmp_path, url, server):
    train(tmp_path / "a", url, [None] * 2)
    file = stored(savegame.Run(url).latest).items["policy"].files[0]
    (key,) = (key for key in server.objects(url) if file.hash in key)
    server.store(url).put(key, bytes(file.size))
    assert "policy.safetensors (item 'policy')" in run_python("-m", "savegame", "verify", url, returncode=1).stdout
    assert train(tmp_path / "b", url, [None])[0] == 1
    savegame.Run(url).latest.verify()


def test_local_damage_does_not_spread(tmp_path, url, caplog):
    with savegame.Checkpointer(tmp_path, build()) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        savegame.Run(tmp_path).latest.pin()
    flip_bit(savegame.Run(tmp_path).latest.path / "policy.safetensors")
    with savegame.Checkpointer(tmp_path, build(), listeners=[Mirror(url)]) as ckpt:
        ckpt.resume(skip=["policy"])
    assert steps(url) == [] and "That checkpoint is not mirrored" in caplog.text


def test_another_runs_prefix_is_left_alone(tmp_path, url, caplog):
    train(tmp_path / "a", url, [None])
    with savegame.Checkpointer(tmp_path / "b", build(), listeners=[Mirror(url)]) as ckpt:
        ckpt.save(7), ckpt.save(8)
    assert steps(url) == [1] and "has not caught up" in caplog.text


def test_killed_at_any_request_every_manifest_is_whole(tmp_path, url, monkeypatch, tiny_parts):
    checked, state = [], build(4)

    def check_after(name):
        request = getattr(Bucket, name)

        def checking(self, keys, *rest):
            for one in [[key] for key in keys] if name == "delete" else [keys]:
                with lock:
                    request(self, one, *rest)
                    found = savegame.Run(url).checkpoints
                    checked.append([checkpoint.verify() or checkpoint.step for checkpoint in found])

        monkeypatch.setattr(Bucket, name, checking)

    lock = threading.Lock()
    check_after("put"), check_after("delete")
    train(tmp_path, url, [None] * 4, state, keep_last=1)
    assert checked[-1] == [4] and [3] in checked
    assert all(checked[checked.index([1]) :])


@pytest.mark.slow
def test_the_server_is_killed_mid_upload_and_restarted(tmp_path, url, server, monkeypatch, tiny_parts):
    put, count, alerts, failed = Bucket.put, iter(range(10**6)), [], threading.Event()

    class Hearing:
        def alert(self, alert):
            alerts.append(alert.kind), failed.set()

    monkeypatch.setattr(Bucket, "put", lambda *a: (next(count) == 20 and server.kill(), put(*a)))
    state = build()
    state["replay"] += np.random.default_rng(0).random((64, 128))
    with savegame.Checkpointer(tmp_path / "a", state, listeners=[Mirror(url), Hearing()]) as ckpt:
        ckpt.save(1)
        assert failed.wait(120)
        for step in range(2, 7):  # training goes on
            advance(state, step)
            ckpt.save(step)
        ckpt.wait()
        server.start()
    assert (alerts, steps(url)) == (["mirror"], [6])
    assert_same(train(tmp_path / "b", url, [])[1], state)


def test_preemption_waits_for_the_upload(tmp_path, url):
    code = """
        import signal, sys, numpy as np, savegame
        state = {"replay": np.random.default_rng(0).random(1 << 20)}
        with savegame.Checkpointer(sys.argv[1], state, listeners=[savegame.listeners.Mirror(sys.argv[2])]) as ckpt:
            ckpt.resume()
            signal.raise_signal(signal.SIGTERM)
            ckpt.step(3)
    """
    run_code(code, tmp_path, url, returncode=128 + signal.SIGTERM)
    assert steps(url) == [3]


def test_a_silent_store_holds_up_neither_a_resume_nor_training_nor_the_exit(tmp_path, url, dead, caplog, monkeypatch):
    train(tmp_path, url, [None])
    monkeypatch.setattr(download, "_GLANCE_SECONDS", 0.2)
    with savegame.Checkpointer(tmp_path, build(), listeners=[Mirror(url, timeout=0.2, endpoint=dead)]) as ckpt:
        for step in range(ckpt.resume() + 1, 8):
            ckpt.save(step)
    assert steps(tmp_path) == [5, 6, 7]
    assert "Resuming from the local" in caplog.text and "has not caught up" in caplog.text
    code = """
        import sys, savegame
        mirror = savegame.listeners.Mirror(sys.argv[2], timeout=0.2, endpoint=sys.argv[3])
        savegame.Checkpointer(sys.argv[1], {}, listeners=[mirror]).save(1)
    """
    run_code(code, tmp_path / "other", url, dead)


@pytest.mark.parametrize("fault", ["silent", "wrong key", "no bucket"])
def test_an_unreachable_mirror_is_never_a_fresh_start(tmp_path, url, dead, caplog, fault, quick):
    options = {
        "silent": {"endpoint": dead, "client_options": {"timeout": "50ms"}},
        "wrong key": {"secret_access_key": "another-secret", "session_token": "a-session-token"},
        "no bucket": {},
    }[fault]
    mirror = Mirror("s3://misspelt/run" if fault == "no bucket" else url, timeout=0.1, **options)
    with savegame.Checkpointer(tmp_path, build(), listeners=[mirror]) as ckpt:
        with pytest.raises(savegame.MirrorError, match="does not start afresh") as caught:
            ckpt.resume()
        with pytest.raises(savegame.SavegameError, match=r"Call resume\(\)"):
            ckpt.save(1)
    said = str(caught.getrepr(style="native")) + caplog.text + repr(mirror)
    assert not any(secret in said for secret in ("savegame-test-", "another-secret", "a-session-token"))


@pytest.mark.parametrize("wrong", ["bucket/run", "http://127.0.0.1/run", "s3://id:hush/@b/run", "az://c/run?sig=hush"])
def test_wrong_urls_are_refused_without_being_quoted(wrong):
    with pytest.raises(ValueError, match="URL") as caught:
        Mirror(wrong)
    assert "hush" not in str(caught.value)


def test_a_folder_as_the_mirror(tmp_path):
    with pytest.raises(savegame.MirrorError):  # a disk that is not mounted must not look empty
        Mirror((tmp_path / "disk").as_uri())
    (tmp_path / "disk").mkdir()
    _, state = train(tmp_path / "a", (tmp_path / "disk").as_uri(), [None] * 5, wait=False)
    assert_same(train(tmp_path / "b", (tmp_path / "disk").as_uri(), [])[1], state)
