"""Stores as they behave: busy, denying, forked from, and set up in ~/.aws."""

import errno
import importlib.metadata
import itertools
import os
import re
import shutil
import signal
import sys
import threading
import time

import numpy as np
import pytest

import savegame
from savegame.listeners import Mirror
from savegame.listeners.mirror import background, incoming
from savegame.loop import deadline
from savegame.run import stored
from savegame.store import fs
from savegame.store.bucket import Bucket, aws, client
from tests.mirror.conftest import KEY, SECRET
from tests.mirror.proxy import DENIED, SLOW_DOWN
from tests.mirror.training import Alerts, Job, build, steps, train
from tests.support import ROOT, assert_same, flip_bit, run_code, run_python

pytestmark = [pytest.mark.xdist_group("s3"), pytest.mark.floor]


def many_files(seed):
    return {**build(), **{f"w{number}": np.full(100, number + 100.0 * seed) for number in range(20)}}


def file_count(url):
    return len(list(stored(savegame.Run(url).latest).manifest.files()))


def files_read(proxy):
    return [path for method, path in proxy.passed if method == "GET" and "/objects/" in path]


@pytest.mark.slow_on_floor
@pytest.mark.parametrize("after_files", [0, 10])
def test_a_download_rides_out_503s_and_shows_its_progress(
    tmp_path, url, proxy, quick, caplog, monkeypatch, after_files
):
    monkeypatch.setattr(incoming, "_PROGRESS_SECONDS", 0)
    _, state = train(tmp_path / "a", url, [None], many_files(1))
    # The spell lasts until the client's own retries have run out.
    proxy.refuse = lambda _: len(files_read(proxy)) >= after_files and "Trying again" not in caplog.text and SLOW_DOWN
    assert_same(train(tmp_path / "b", url, [], many_files(2))[1], state)
    assert "SlowDown. Trying again for up to" in caplog.text
    assert len(files_read(proxy)) == len(set(files_read(proxy))) == file_count(url)
    progress = [message for message in caplog.messages if message.startswith("Downloading step 1: ")]
    done, total = progress[-1].removeprefix("Downloading step 1: ").rstrip(".").split(" of ")
    assert len(progress) == file_count(url) and done == total


def test_so_does_a_reader(tmp_path, url, proxy, quick, caplog):
    _, state = train(tmp_path, url, [None])
    proxy.refuse = lambda request: request.reads_a_file and "Trying again" not in caplog.text and SLOW_DOWN
    assert_same(savegame.load(url), state)
    assert "Trying again" in caplog.text


def test_a_download_that_gives_up_keeps_what_it_has_but_does_not_trust_it(tmp_path, url, proxy, quick, caplog):
    _, state = train(tmp_path / "a", url, [None], many_files(1))
    count = itertools.count()
    proxy.refuse = lambda request: request.reads_a_file and next(count) >= 15 and SLOW_DOWN
    with pytest.raises(savegame.MirrorError, match=r"SlowDown.*goes on from there"):
        Job(tmp_path / "b", url, many_files(2), timeout=0.1).__enter__()
    assert steps(tmp_path / "b") == []
    flip_bit(max((tmp_path / "b/.download").iterdir(), key=lambda path: path.stat().st_size))
    proxy.refuse = lambda request: None
    assert_same(train(tmp_path / "b", url, [], many_files(2))[1], state)
    assert len(files_read(proxy)) == file_count(url) + 1 and "is here already" in caplog.text
    assert not (tmp_path / "b/.download").exists()


def test_a_download_to_a_filesystem_without_hard_links(tmp_path, url, monkeypatch):
    _, state = train(tmp_path / "a", url, [9, 1], many_files(1))

    def link(source, target):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(fs, "link", link)
    assert_same(train(tmp_path / "b", url, [], many_files(2))[1], state)
    assert [one.verify() or one.step for one in savegame.Run(tmp_path / "b").checkpoints] == [1, 2]


def test_denied_deletes_give_one_alert_and_hold_up_nothing(tmp_path, url, proxy, server):
    proxy.refuse = lambda request: request.deletes and DENIED
    with Job(tmp_path, url, timeout="1h") as job:
        assert all(job.save(step) for step in (1, 2, 3, 4))
    assert steps(url) == [4] and len(job.alerts) == 1 and "AccessDenied" in job.alerts[0]
    proxy.refuse = lambda request: None
    train(tmp_path, url, [None], keep_last=1)
    assert len(server.objects(url)) == file_count(url)


def test_with_deletes_denied_a_damaged_file_is_still_sent_again(tmp_path, url, proxy, server):
    train(tmp_path / "a", url, [None] * 2)
    file = stored(savegame.Run(url).latest).items["policy"].files[0]
    server.store(url).put(next(key for key in server.objects(url) if file.hash in key), bytes(file.size))
    proxy.refuse = lambda request: request.deletes and DENIED
    assert train(tmp_path / "b", url, [None])[0] == 1
    savegame.Run(url).latest.verify()


@pytest.mark.parametrize("hanging", ["put", "create", "delete"])
def test_closing_keeps_to_the_grace_period_whatever_hangs(tmp_path, url, monkeypatch, hanging):
    reached, released, alerts = threading.Event(), threading.Event(), Alerts()
    monkeypatch.setattr(background, "_TIDYING_SECONDS", 3600)
    monkeypatch.setattr(deadline, "LEAST_SECONDS", 0.05)
    mirror = Mirror(url, timeout="1h")
    options = {"keep_last": 1, "listeners": [mirror, alerts], "grace_period": "50ms"}
    with pytest.raises(savegame.Interrupted), savegame.Checkpointer(tmp_path, build(), **options) as ckpt:
        ckpt.resume(), ckpt.save(1), ckpt.wait(), mirror.wait(60)
        monkeypatch.setattr(Bucket, hanging, lambda *_: (reached.set(), released.wait(), 1 / 0))
        ckpt.save(2), ckpt.wait()
        assert reached.wait(60)
        signal.raise_signal(signal.SIGTERM)
        ckpt.step(3)
    released.set()
    assert steps(tmp_path)[-1] == 3
    if hanging != "delete":
        assert (steps(url), len(alerts)) == ([1], 1) and "has not caught up after" in alerts[0]


def test_without_a_grace_period_a_preempted_mirror_has_its_own_timeout(tmp_path, url, monkeypatch):
    put = Bucket.put
    monkeypatch.setattr(deadline, "USUAL_SECONDS", 0)
    monkeypatch.setattr(Bucket, "put", lambda *arguments: (time.sleep(0.1), put(*arguments))[1])
    with pytest.raises(savegame.Interrupted), savegame.Checkpointer(tmp_path, build(), listeners=[Mirror(url)]) as ckpt:
        signal.raise_signal(signal.SIGTERM)
        ckpt.step(1)
    assert steps(url) == [1]


def test_a_run_whose_directory_is_deleted_goes_on_mirroring_and_keeps_its_best(tmp_path, url):
    with Job(tmp_path / "run", url) as job:
        assert job.save(1, score=9) and job.save(2)
        shutil.rmtree(tmp_path / "run")
        assert job.save(3, score=1)
    assert (steps(tmp_path / "run"), steps(url), len(job.alerts)) == ([3], [1, 3], 1)
    savegame.Run(url).latest.verify()


@pytest.mark.parametrize("prefix", ["lr=0.1,seed=2", "a b+é", "50%", "x[1]~", "t12:30@home"])
def test_prefixes_as_sweeps_name_them(tmp_path, url, prefix):
    train(tmp_path / "a", f"{url}/{prefix}", [None])
    assert train(tmp_path / "b", f"{url}/{prefix}", [])[0] == 1


FORKING = """
    import faulthandler, multiprocessing, sys, numpy as np, savegame
    from tests.mirror.training import Alerts, Job, build, steps
    directory, url = sys.argv[1:]
    large = np.random.default_rng(0).random(1 << 18)

    def child():
        faulthandler.dump_traceback_later(200, exit=True)
        print(inherited.load("policy.w")[0], savegame.load(url, "policy.w")[0])
        for refused in (job.mirror.wait, lambda: savegame.Checkpoint(url + "/step-000000009-c0009")):
            try:
                refused()
            except savegame.SavegameError as error:
                print(type(error).__name__)
        with Job(directory + "/child", url + "/own", {**build(), "large": large}) as own:
            print(own.save(7), own.save(8), flush=True)

    with Job(directory + "/parent", url) as job:
        job.save(1)
        inherited = savegame.Run(url).latest
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start(), process.join()
        print(process.exitcode, job.save(2), steps(url), steps(url + "/own"))
    print(np.array_equal(savegame.load(url + "/own", "large"), large))
"""


def test_a_forked_child_reads_and_mirrors(tmp_path, url):
    said = run_code(FORKING, tmp_path, url).stdout.splitlines()
    assert said == ["1.0 1.0", "SavegameError", "CheckpointNotFoundError", "True True", "0 True [2] [8]", "True"]


def test_a_forked_childs_upload_in_parts_is_whole_or_absent(url):
    code = """
        import os, sys
        from savegame.store.bucket import Bucket
        bucket, chunk = Bucket(sys.argv[1]), os.urandom(6 << 20)
        bucket.list("a")
        if os.fork():
            sys.exit(os.wait()[1])
        try:
            bucket.put("a/broken", (chunk * (1 // left) or chunk for left in (3, 2, 1, 0)), 4 * len(chunk))
        except ZeroDivisionError:
            bucket.put("a/whole", [chunk] * 3, 3 * len(chunk))
        print(list(bucket.list("a")), bucket.get("a/whole", 0, 1 << 30) == 3 * chunk)
    """
    assert run_code(code, url).stdout == "['whole'] True\n"


def test_the_child_of_a_program_that_uses_obstore_itself_reads(tmp_path, url):
    train(tmp_path, url, [None])
    code = """
        import faulthandler, multiprocessing, sys, obstore.store
        obstore.store.from_url(sys.argv[1], client_options={"allow_http": True}).list().collect()

        def child():
            import savegame
            faulthandler.dump_traceback_later(200, exit=True)
            print(savegame.Run(sys.argv[1]).latest.step)
            try:
                savegame.listeners.Mirror(sys.argv[1], credential_provider=lambda: {})
            except savegame.MirrorError as error:
                print("spawn" in str(error))

        multiprocessing.get_context("fork").Process(target=child).start()
    """
    assert run_code(code, url).stdout.split() == ["1", "True"]


@pytest.fixture
def home(tmp_path, url, server, dead, monkeypatch):
    """Keys, region and endpoint are only in ~/.aws. Should they be missed, a proxy of ours catches the request."""
    endpoint, folder = os.environ["AWS_ENDPOINT_URL"], tmp_path / "home/.aws"
    folder.mkdir(parents=True)
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = "
    (folder / "credentials").write_text(f"[default]\n{keys}{SECRET}\n[lab]\n{keys}{SECRET}\n[stale]\n{keys}expired\n")
    sections = ("default", "profile lab", "profile stale", "profile keyless")
    (folder / "config").write_text("".join(f"[{s}]\nregion = eu-west-2\nendpoint_url = {endpoint}\n" for s in sections))
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name, value in {"HOME": folder.parent, "HTTPS_PROXY": dead, "https_proxy": dead}.items():
        monkeypatch.setenv(name, str(value))
    assert aws.options_from_profile(url, {})["endpoint"] == endpoint
    return folder


@pytest.mark.parametrize("profile", [None, "lab"])
def test_the_mirror_the_readers_and_the_command_use_the_aws_profile(tmp_path, url, home, monkeypatch, profile):
    if profile:
        monkeypatch.setenv("AWS_PROFILE", profile)
        (home / "credentials").write_text((home / "credentials").read_text().replace(SECRET, "wrong", 1))
    _, state = train(tmp_path / "a", url, [None])
    assert train(tmp_path / "b", url, [])[0] == 1
    assert_same(savegame.load(url), state)
    assert run_python("-m", "savegame", "verify", url).stdout.startswith("ok")


def test_options_and_the_environment_come_before_the_profile(tmp_path, url, home, proxy, monkeypatch):
    regions = set()
    proxy.refuse = lambda request: regions.add(request.headers["Authorization"].split("/")[2])
    monkeypatch.setenv("AWS_PROFILE", "stale")
    with pytest.raises(savegame.MirrorError, match="SignatureDoesNotMatch"):
        steps(url)
    with Job(tmp_path, url, access_key_id=KEY, secret_access_key=SECRET) as job:
        assert job.save(1) and regions == {"eu-west-2"}
    monkeypatch.setenv("AWS_PROFILE", "lab"), monkeypatch.setenv("AWS_REGION", "us-west-1")
    assert steps(url) == [1] and regions == {"eu-west-2", "us-west-1"}


@pytest.mark.parametrize(("profile", "cause"), [("misspelt", "could not be found"), ("keyless", "has no credentials")])
def test_a_profile_that_does_not_work_is_named(url, home, monkeypatch, profile, cause):
    monkeypatch.setenv("AWS_PROFILE", profile)
    with pytest.raises(savegame.MirrorError, match=f"{profile}.*{cause}.*Check AWS_PROFILE"):
        Mirror(url)


def test_a_profile_without_boto3_says_what_to_install(url, home, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ImportError, match="pip install boto3"):
        Mirror(url)


@pytest.mark.floor_only
@pytest.mark.parametrize("package", ["numpy", "xxhash", "zstandard", "obstore", "boto3"])
def test_these_tests_run_on_the_lowest_declared_versions(package):
    (declared,) = re.findall(rf'"{package}>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert importlib.metadata.version(package) in (declared, f"{declared}.0")


def test_a_slow_upload_is_not_taken_for_a_store_that_does_not_answer(tmp_path, url, proxy, monkeypatch):
    monkeypatch.setattr(client, "_WITHOUT_UPLOAD", {"read_timeout": "1s"})
    slowed = []

    def delay(request):
        if request.command == "PUT" and "/objects/" in request.path and request.path in (slowed or [request.path]):
            slowed.append(request.path)
            time.sleep(2)

    proxy.refuse = delay
    train(tmp_path / "a", url, [None], many_files(1))
    assert steps(url) == [1] and len(slowed) == 1
