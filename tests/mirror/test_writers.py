"""Several writers on one mirror."""

import shutil
import signal
import subprocess
import sys

import pytest

import savegame
from savegame.listeners import Mirror
from savegame.store import remote_index
from savegame.store.bucket import Bucket
from tests.mirror import schedules
from tests.mirror.proxy import DENIED, NOT_IMPLEMENTED, SLOW_DOWN
from tests.mirror.training import Alerts, Job, build, steps, train
from tests.support import assert_same, flip_bit, script_environment

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.s3)])
def anywhere(request, folder):
    return folder.as_uri() if request.param == "file" else request.getfixturevalue("url")


@pytest.mark.parametrize("seed", range(20))
def test_under_any_schedule_the_newest_and_the_best_stay_whole(tmp_path, folder, seed):
    assert schedules.run(seed, folder.as_uri(), tmp_path)["checks"] > 1


@pytest.mark.floor
def test_and_so_they_do_on_a_server(tmp_path, url):
    assert schedules.run(27, url, tmp_path)["checks"] > 1


@pytest.mark.floor
def test_the_later_job_takes_over_and_the_earlier_stops_with_one_alert(tmp_path, anywhere):
    with Job(tmp_path / "old", anywhere) as old:
        assert old.save(1)
        with Job(tmp_path / "new", anywhere) as new:
            assert new.start == 1
            assert [old.save(2), old.save(3), new.save(20), old.save(4)] == [False, False, True, False]
        assert not old.save(5)
        assert old.ckpt.rollback(5) == 5
    assert (steps(anywhere), steps(tmp_path / "old"), new.alerts) == ([20], [5], [])
    assert len(old.alerts) == 1 and "Another process has taken over" in old.alerts[0]


def test_of_two_that_start_a_run_at_once_one_is_mirrored(tmp_path, anywhere):
    with Job(tmp_path / "a", anywhere) as first, Job(tmp_path / "b", anywhere) as second:
        assert [first.save(1), second.save(2), first.save(3)] == [False, True, False]
    assert (steps(anywhere), len(first.alerts), second.alerts) == ([2], 1, [])


def test_a_job_that_only_resumes_gives_the_mirror_back(tmp_path, anywhere):
    with Job(tmp_path / "trainer", anywhere) as trainer:
        trainer.save(1)
        assert train(tmp_path / "evaluator", anywhere, [], keep_last=1)[0] == 1
        assert trainer.save(2)
    assert (steps(anywhere), trainer.alerts) == ([2], [])


def test_the_loser_may_take_over_when_it_is_started_again(tmp_path, folder):
    url = folder.as_uri()
    with Job(tmp_path / "a", url) as first:
        first.save(1)
        with Job(tmp_path / "b", url) as second:
            second.save(20), first.save(2)
    with Job(tmp_path / "a", url) as again:  # its second commit, and not the other's
        assert again.start == 2
    assert steps(url) == [2]
    assert_same(savegame.load(url), again.state)


def test_a_writer_that_wakes_to_find_its_number_free_again_has_still_lost(tmp_path, anywhere, monkeypatch):
    create = Bucket.create

    def pause_first(bucket, key, data):
        monkeypatch.setattr(Bucket, "create", create)
        train(tmp_path / "new", anywhere, [None] * 3, keep_last=1)
        assert key.removeprefix("index/") not in bucket.list("index")
        create(bucket, key, data)

    with Job(tmp_path / "old", anywhere) as old:
        old.save(1)
        monkeypatch.setattr(Bucket, "create", pause_first)
        assert not old.save(2)
    assert len(old.alerts) == 1 and "taken over" in old.alerts[0]
    assert [one.verify() or one.step for one in savegame.Run(anywhere).checkpoints] == [4]


def test_real_processes_that_are_stopped_and_continued(tmp_path, url):
    code = """if True:
        import sys
        from tests.mirror.training import Job
        with Job(*sys.argv[1:]) as job:
            for step in range(job.start + 1, job.start + 9):
                job.ckpt.save(step)
                print(step, flush=True)
                job.ckpt.wait(), job.mirror.wait(60)
        print(len(job.alerts))
    """
    options = {"stdout": subprocess.PIPE, "text": True, "env": script_environment()}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "old", url], **options) as old:
        try:
            old.stdout.readline(), old.stdout.readline()
            old.send_signal(signal.SIGSTOP)
            start, state = train(tmp_path / "new", url, [None] * 3, keep_last=1)
        finally:
            old.send_signal(signal.SIGCONT)
        assert old.stdout.read().split()[-2:] == ["8", "1"]
    assert steps(url) == [start + 3]
    assert_same(train(tmp_path / "third", url, [])[1], state)


def test_a_write_whose_answer_is_lost_is_not_taken_for_a_rival(tmp_path, url, proxy):
    seen = set()

    def lose_once(request):
        if request.command == "PUT" and "/index/" in request.path and request.path not in seen:
            seen.add(request.path)
            return SLOW_DOWN

    proxy.lose_answer = lose_once
    with Job(tmp_path, url) as job:
        assert job.save(1) and job.save(2)
    assert (steps(url), job.alerts, len(seen)) == ([2], [], 3)


def test_a_store_without_conditional_writes_works_with_a_warning(tmp_path, url, proxy, caplog):
    proxy.refuse = lambda request: NOT_IMPLEMENTED if "If-None-Match" in request.headers else None
    with Job(tmp_path / "old", url) as old:
        assert old.save(1) and caplog.text.count("has no conditional writes") == 1
        with Job(tmp_path / "new", url) as new:
            assert (new.save(20), old.save(2)) == (True, False)
    assert steps(url) == [20]


def test_a_busy_store_is_not_taken_for_one_without_them(tmp_path, url, proxy, caplog):
    refusals = iter([SLOW_DOWN] * 4)
    proxy.refuse = lambda request: next(refusals, None) if request.command == "PUT" and armed else None
    armed = False
    train(tmp_path / "a", url, [None])
    armed = True
    assert train(tmp_path / "b", url, [None])[0] == 1
    assert steps(url) == [1, 2] and "conditional" not in caplog.text


def test_the_right_to_read_is_enough_to_resume(tmp_path, url, proxy):
    train(tmp_path / "a", url, [None])
    proxy.refuse = lambda request: None if request.command == "GET" else DENIED
    with Job(tmp_path / "b", url) as job:
        assert job.start == 1 and job.mirror.wait(60)
    assert job.alerts == []


@pytest.mark.parametrize("damage", [flip_bit, lambda path: path.write_bytes(b"")], ids=["a bit", "empty"])
def test_a_damaged_index_costs_no_checkpoint_and_no_pin(tmp_path, folder, caplog, damage):
    url = folder.as_uri()
    with Job(tmp_path / "a", url) as job:
        job.save(1), savegame.Run(tmp_path / "a").latest.pin(), job.save(2), job.save(3)
    damage(max((folder / "index").iterdir()))
    assert steps(url) == [1, 3] and "is damaged, so every manifest counts" in caplog.text
    assert train(tmp_path / "b", url, [None], keep_last=1)[0] == 3
    assert [one.verify() or one.step for one in savegame.Run(url).checkpoints] == [1, 4]


def test_an_index_of_a_later_release_is_refused(tmp_path, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(remote_index, "LAYOUT", remote_index.LAYOUT + 1)
        train(tmp_path / "a", folder.as_uri(), [None])
    with pytest.raises(savegame.FormatVersionError, match="Upgrade savegame"):
        train(tmp_path / "b", folder.as_uri(), [])


def test_a_damaged_manifest_is_set_aside_and_a_deleted_one_is_given_up(tmp_path, folder):
    url = folder.as_uri()
    train(tmp_path / "a", url, [None] * 3, keep_every=1, keep_last=1)
    next(folder.glob("manifests/*c0001*")).unlink()
    flip_bit(next(folder.glob("manifests/*c0002*")))
    with Job(tmp_path / "b", url) as job:
        job.save(4)
    assert steps(url) == [3, 4] and len(list(folder.glob("damaged/*c0002*"))) == 1
    assert "It was moved to damaged/" in job.alerts[-1]


def test_a_mirror_that_is_emptied_is_filled_again(tmp_path, folder):
    with Job(tmp_path / "a", folder.as_uri()) as job:
        job.save(1)
    with Job(tmp_path / "a", folder.as_uri()) as job:
        job.mirror.wait(60)
        for child in folder.iterdir():
            shutil.rmtree(child)
        assert job.save(2)
    assert_same(savegame.load(folder.as_uri()), job.state)


def test_a_deleted_run_directory_costs_the_mirror_no_pin_and_no_score(tmp_path, folder):
    url, run = folder.as_uri(), tmp_path / "run"
    with Job(run, url) as job:
        job.save(1), savegame.Run(run).latest.pin()
        job.save(2), savegame.Run(run).latest.set_score(7)
        job.save(3)
        for child in [*run.glob("step-*"), run / "marks"]:
            shutil.rmtree(child)
        assert job.save(4)
    found = [(one.step, one.pinned, one.score, one.verify()) for one in savegame.Run(url).checkpoints]
    assert found == [(1, True, None, None), (2, False, 7, None), (4, False, None, None)]


def test_a_lowered_score_and_an_ended_pin_arrive_though_their_checkpoints_are_gone(tmp_path, url, proxy, quick):
    with Job(tmp_path, url) as job:
        job.save(1, score=9), job.save(2), savegame.Run(tmp_path).latest.pin(), job.save(3)
        proxy.refuse = lambda request: DENIED
        savegame.Run(tmp_path).at(1).set_score(0), savegame.Run(tmp_path).at(2).unpin()
        job.ckpt.save(4, score=5), job.ckpt.save(5), job.ckpt.wait()
        assert steps(tmp_path) == [4, 5]
        proxy.refuse = lambda request: None
    assert (steps(url), savegame.Run(url).best.step) == ([4, 5], 4)


def test_a_job_that_is_behind_leaves_the_mirror_alone_and_closes_at_once(tmp_path, folder):
    url, alerts = folder.as_uri(), Alerts()
    train(tmp_path / "a", url, [None])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    train(tmp_path / "a", url, [None] * 3)
    mirror = Mirror(url, timeout="1h")
    mirror._fetch = lambda directory: False  # as when the store did not answer
    with savegame.Checkpointer(tmp_path / "b", build(), listeners=[mirror, alerts]) as ckpt:
        ckpt.save(ckpt.resume() + 1)
    assert steps(url) == [2, 3, 4] and len(alerts) == 1 and "has newer commits" in alerts[0]
