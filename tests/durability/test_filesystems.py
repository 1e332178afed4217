"""Filesystems that lack something, and paths as people give them."""

import errno
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

import savegame
from savegame.listeners import Logger, TorchFile
from savegame.snapshot import units
from savegame.store import locks
from tests.durability import mounts
from tests.durability.workload import Workload, leftovers, noise, resumed
from tests.support import flip_bit


def train(directory, part_bytes=8192):
    for _ in range(2):
        work, ckpt = resumed(directory, part_bytes, keep_last=2)
        with ckpt:
            work.save_next(ckpt, score=-work.step)
            work.save_next(ckpt)
    return work


LACKS = [
    *(("hard links", "link", code) for code in ("EPERM", "ENOSYS", "ENOTSUP", "EXDEV", "EIO", "EACCES")),
    *(("file locks", "try_lock", code) for code in ("ENOLCK", "ENOSYS", "ENOTSUP")),
    *(("directory sync", "sync_directory", code) for code in ("EINVAL", "EBADF")),
    ("file sync", "fsync", "ENOTSUP"),
    ("direct I/O", "set_direct", "EINVAL"),
]


@pytest.mark.parametrize(("lack", "operation", "code"), LACKS)
def test_it_works_without_and_says_once_what_that_costs(seam, tmp_path, caplog, monkeypatch, lack, operation, code):
    part_bytes = 512 << 10 if operation == "set_direct" else 8192
    monkeypatch.setattr(units, "MIN_PART_BYTES", part_bytes)
    seam.refuse(getattr(errno, code), operation)
    assert train(tmp_path, part_bytes).check_run(tmp_path) == [1, 3, 4]
    assert len(caplog.messages) == 1 and f"has no {lack}: " in caplog.messages[0]


def test_it_works_without_all_of_them(seam, tmp_path):
    seam.refuse(errno.ENOTSUP, "exchange", *(operation for _, operation, _ in LACKS))
    assert train(tmp_path / "run").check_run(tmp_path / "run") == [1, 3, 4]
    for value in (1, 2):
        savegame.save(tmp_path / "model", {"a": value}, overwrite=True)
    assert savegame.load(tmp_path / "model") == {"a": 2} and sorted(os.listdir(tmp_path)) == ["model", "run"]


def test_exports_and_logs_need_no_file_sync_either(seam, tmp_path, caplog):
    seam.refuse(errno.ENOTSUP, "fsync")
    for last in (3, 5):
        logger = Logger(summary=False)
        listeners = [logger, TorchFile("last.pt")]
        with savegame.Checkpointer(tmp_path, {"last": [last]}, every=2, listeners=listeners) as ckpt:
            for step in range(ckpt.resume() + 1, last + 1):
                logger.log({"loss": step}, step)
                ckpt.step(step)
    assert savegame.read_foreign(tmp_path / "last.pt") == {"last": [3]}
    assert [json.loads(line)["step"] for line in (tmp_path / "logs/metrics.jsonl").open()] == [1, 2, 3, 4, 5]
    expected = ("unsaved", "has no file sync", "last: [5] -> [3]")
    assert [text for text in caplog.messages if not any(one in text for one in expected)] == []


def test_a_file_with_too_many_links_is_copied_without_a_word(seam, tmp_path, caplog):
    seam.refuse(errno.EMLINK, "link", when=lambda source, target: os.stat(source).st_nlink > 1)
    assert train(tmp_path).check_run(tmp_path) == [1, 3, 4] and not caplog.messages


def test_a_device_that_refuses_direct_writes(seam, tmp_path, monkeypatch):
    monkeypatch.setattr(units, "MIN_PART_BYTES", 512 << 10)
    direct, refused = {}, []

    def hook(name, perform, *arguments):
        if name == "set_direct":
            return direct.update([arguments])
        if name == "write" and direct.get(arguments[0]):
            refused.append(name)
            raise OSError(errno.EINVAL, "blocks are larger here")
        return perform(*arguments)

    seam.hook = hook
    assert train(tmp_path, 512 << 10).check_run(tmp_path) == [1, 3, 4] and refused


@pytest.mark.parametrize("refusal", [None, "EINVAL", "EIO"])
def test_large_parts_are_verified_past_the_page_cache(seam, tmp_path, refusal):
    values = noise(300_001, 1)  # the last part ends inside a block
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(units, "MIN_PART_BYTES", 512 << 10)
        checkpoint = savegame.save(tmp_path / "saved", {"values": values})
    if refusal:
        seam.refuse(getattr(errno, refusal), "set_direct")
    checkpoint.verify()
    strided = np.zeros((values.size, 2), values.dtype)[:, 0]
    checkpoint.restore({"values": strided})
    assert np.array_equal(checkpoint.load("values"), values) and np.array_equal(strided, values)
    for path in sorted((checkpoint.path / "values").iterdir())[::4]:
        flip_bit(path)
        for read in (checkpoint.verify, checkpoint.load):
            with pytest.raises(savegame.CorruptCheckpointError, match=f"{path.name}.* hash does not match"):
                read()
        flip_bit(path)


def test_a_scanner_makes_every_rename_fail_twice(seam, tmp_path, caplog):
    tries = []

    def twice(source, target):
        tries.append(source)
        return tries.count(source) <= 2

    seam.refuse(errno.EACCES, "rename", when=twice)
    assert train(tmp_path).check_run(tmp_path) == [1, 3, 4]
    assert seam.pauses == [0.02, 0.1] * len(set(tries)) and not caplog.messages and not leftovers(tmp_path)


def test_nothing_is_written_outside_the_destination(seam, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "there is no such folder"))
    made = []

    def hook(name, perform, *arguments):
        if name in ("create", "mkdir", "open_lock"):
            made.append(arguments[0])
        return perform(*arguments)

    seam.hook = hook
    train(tmp_path / "here")
    savegame.save(tmp_path / "here" / "model", Workload().at(1))
    assert made and all(path.is_relative_to(tmp_path / "here") for path in made)
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def read_all(directory):
    run = savegame.Run(directory)
    assert Workload().check_run(directory) == [1, 3, 4]
    assert run.best.step == 1 and run.at(3).pinned and not locks.has_writer(directory)
    run.latest.verify()
    work = Workload().spoil()
    run.latest.restore(work.state)
    work.check(work.values, 4)


def everything_about(directory):
    found = {path: path.lstat() for path in (directory, *directory.rglob("*"))}
    return {path: (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns) for path, info in found.items()}


def test_a_copy_opens_unchanged_by_reading_and_trains_on(seam, tmp_path):
    train(tmp_path / "run")
    savegame.Run(tmp_path / "run").at(3).pin()
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))  # as `cp run/*`
    shutil.rmtree(tmp_path / "run")
    before = everything_about(copy)
    read_all(copy)
    assert everything_about(copy) == before
    assert train(copy).check_run(copy) == [1, 3, 7, 8]


def test_a_read_only_mount(seam, tmp_path):
    directory = tmp_path / "disk" / "run"
    try:
        with mounts.tmpfs(directory.parent, "4m") as remount:
            train(directory)
            savegame.Run(directory).at(3).pin()
            remount("ro")
            read_all(directory)
            with pytest.raises(savegame.SaveFailedError, match="Read-only file system"):
                resumed(directory)
            with pytest.raises(savegame.SavegameError, match="Read-only file system"):
                savegame.Run(directory).latest.pin()
            with savegame.Checkpointer(tmp_path / "next", Workload().state) as ckpt:
                assert ckpt.resume(start_from=directory) == 4
    except mounts.Unavailable as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
def test_permissions_are_an_ordinary_writes_less_the_write_bits(seam, tmp_path, umask):
    before = os.umask(umask)
    try:
        train(tmp_path / "run")
        savegame.save(tmp_path / "model", Workload().at(1))
    finally:
        os.umask(before)
    for folder in (*tmp_path.glob("run/step-*"), tmp_path / "model"):
        for path in (folder, *folder.rglob("*")):
            assert stat.S_IMODE(path.stat().st_mode) & 0o777 == (0o777 if path.is_dir() else 0o444) & ~umask


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("my runs/pong 1", "work/my runs/pong 1"),
        ("résumé/日本語 [1]*?", "work/résumé/日本語 [1]*?"),
        ("~/runs/pong", "home/runs/pong"),
        (Path("~/pong"), "home/pong"),
        ("runs/pong/", "work/runs/pong"),
        ("./runs//pong/.", "work/runs/pong"),
        ("link/../pong", "home/pong"),
        ("link/pong", "home/deep/pong"),
        (b"not utf-8 \xff", "work/not utf-8 \udcff"),
        ("x" * 255, "work/" + "x" * 255),
    ],
    ids=range(10),
)
def test_paths(seam, tmp_path, monkeypatch, given, meant):
    (tmp_path / "home" / "deep").mkdir(parents=True)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "link").symlink_to(tmp_path / "home" / "deep")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    work, ckpt = resumed(given, keep_last=1)
    with ckpt:
        work.save_next(ckpt)
        assert savegame.Run(given).latest.step == 1
        os.chdir(tmp_path)  # as Hydra does
        work.save_next(ckpt)
    assert work.check_run(tmp_path / meant) == [2]
    shutil.rmtree(tmp_path / meant)
    os.chdir(tmp_path / "work")
    for value in (1, 2):
        savegame.save(given, [value], overwrite=True)
    assert savegame.load(given) == savegame.load(tmp_path / meant) == [2]


@pytest.mark.parametrize("path", ["", " ", "a\0b", "s3://bucket/run", None, 7])
def test_what_is_no_local_path_is_refused(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for call in (savegame.Checkpointer, savegame.save):
        with pytest.raises(ValueError if isinstance(path, str) else TypeError):
            call(path, {"a": np.zeros(1)})
    assert not os.listdir(tmp_path)


def test_a_file_in_the_place_of_the_run(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "run"):
        for call in (savegame.Checkpointer, savegame.save):
            with pytest.raises(savegame.SaveFailedError, match="file"):
                call(path, {"a": np.zeros(1)})
    assert (tmp_path / "file").read_text() == "mine"
