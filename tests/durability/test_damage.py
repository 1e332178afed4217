"""Bits that flip, and files that are cut short or go missing."""

import errno
import math
import os
import shutil
import time

import numpy as np
import pytest

import savegame
from savegame.format import manifest
from savegame.snapshot import writer
from savegame.store import parallel
from tests.durability.workload import PART_BYTES, Alerts, Workload, noise, resumed
from tests.support import assert_same, flip_bit


def rewrite(path, change):
    data = path.read_bytes()
    path.chmod(0o644)
    path.write_bytes(change(data))


DAMAGE = {
    "first bit": lambda path: flip_bit(path, 0),
    "header bit": lambda path: flip_bit(path, 20),
    "last bit": flip_bit,
    "short": lambda path: rewrite(path, lambda data: data[:-1]),
    "empty": lambda path: rewrite(path, lambda data: b""),
    "long": lambda path: rewrite(path, lambda data: data + b" "),
    "zeroed": lambda path: rewrite(path, lambda data: bytes(len(data))),
    "missing": os.unlink,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


def saved(directory, count, **options):
    work, ckpt = resumed(directory, **options)
    with ckpt:
        for _ in range(count):
            work.save_next(ckpt)
    return savegame.Run(directory).latest


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_any_file_is_named_and_resume_takes_the_checkpoint_before(seam, tmp_path, caplog, kind):
    newest = saved(tmp_path / "whole", 3, keep_last=2)
    files = files_in(newest.path)
    assert "manifest.json" in files and any(name.endswith(".zst") for name in files)
    for name in files:
        run = shutil.copytree(tmp_path / "whole", tmp_path / "run")  # a copy shares no file
        DAMAGE[kind](run / newest.path.name / name)
        with pytest.raises(savegame.CorruptCheckpointError, match=name) as caught:
            savegame.Run(run).at(3).verify()
        assert caught.value.file == name
        caplog.clear()
        work, ckpt = resumed(run)
        ckpt.close()
        assert work.step == 2 and name in caplog.text and name in ckpt.resumed.passed_over[0][1]
        shutil.rmtree(run)


def test_every_single_bit_is_covered(seam, tmp_path):
    tree = {"small": np.arange(3, dtype=np.uint8), "large": np.repeat(np.uint8([1, 0]), [PART_BYTES, PART_BYTES])}
    checkpoint = savegame.save(tmp_path / "model", tree)
    assert files_in(checkpoint.path) == ["large/large-00000.safetensors.zst", "manifest.json", "small.safetensors"]
    for name in files_in(checkpoint.path):
        path = checkpoint.path / name
        path.chmod(0o644)
        whole = path.read_bytes()
        item = name[:5]
        with path.open("r+b", buffering=0) as file:
            for bit in range(8 * len(whole)):
                data = bytearray(whole)
                data[bit // 8] ^= 1 << bit % 8
                os.pwrite(file.fileno(), data, 0)
                with pytest.raises(savegame.CorruptCheckpointError) as caught:
                    manifest.loads(bytes(data), "") if name == "manifest.json" else checkpoint.load(item)
                assert caught.value.file == name
            os.pwrite(file.fileno(), whole, 0)
    checkpoint.verify()


def test_one_tensor_that_is_read_alone_is_verified_too(tmp_path):
    checkpoint = savegame.save(tmp_path / "model", {"policy": {"a": noise(50_000, 1), "b": noise(10, 2)}})
    flip_bit(checkpoint.path / "policy.safetensors")
    with pytest.raises(savegame.CorruptCheckpointError, match=r"policy\.safetensors"):
        checkpoint.load("policy.b")


def test_two_files_that_change_places(seam, tmp_path):
    folder = saved(tmp_path, 1).path / "frozen"
    first, second = sorted(folder.iterdir())
    for source, target in ((first, folder / "x"), (second, first), (folder / "x", second)):
        source.rename(target)
    with pytest.raises(savegame.CorruptCheckpointError, match="frozen-00000"):
        savegame.load(tmp_path)


@pytest.mark.parametrize("alike", [False, True], ids=["unlike parts", "identical parts"])
@pytest.mark.parametrize("part", [0, 5, 11])
def test_the_re_read_finds_a_damaged_shared_part_in_time_and_writes_it_anew(seam, tmp_path, monkeypatch, part, alike):
    monkeypatch.setattr(writer, "REREAD_BYTES", 4 * writer._REREAD_FILE_BYTES)
    words = PART_BYTES // 8
    frozen, alerts = np.tile(noise(words, 7), 12) if alike else noise(12 * words, 7).copy(), Alerts()
    with savegame.Checkpointer(tmp_path, {"frozen": frozen}, keep_last=2, listeners=[alerts]) as ckpt:
        for step in (1, 2):
            ckpt.save(step)
        ckpt.wait()
        run = savegame.Run(tmp_path)
        flip_bit(run.latest.path / f"frozen/frozen-{part:05d}.safetensors")
        for checkpoint in run.checkpoints[-1 if alike else 0 :]:
            with pytest.raises(savegame.CorruptCheckpointError):
                checkpoint.verify()
        for step in range(3, 3 + math.ceil(13 / 4)):  # the parts, and the file of the global generators
            ckpt.save(step)
    assert [kind for kind, _ in alerts] == ["damage"] and "frozen/frozen-000" in alerts[0][1]
    run.latest.verify()
    assert np.array_equal(run.latest.load("frozen"), frozen)


@pytest.mark.parametrize("slow", ["open_read", "link"])
def test_no_thread_links_a_file_before_its_re_read_is_over(seam, tmp_path, monkeypatch, slow):
    for name in ("IO_THREADS", "SLOW_IO_THREADS", "SLOW_CALL_THREADS"):
        monkeypatch.setattr(parallel, name, 4)
    state = {"parts": noise(12 * PART_BYTES // 8, 7), "small": noise(10, 8)}
    with savegame.Checkpointer(tmp_path, state, keep_last=1) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
        ckpt.wait()
        for name in ("parts/parts-00005.safetensors", "small.safetensors"):
            flip_bit(savegame.Run(tmp_path).latest.path / name)

        def hook(name, perform, *arguments):
            time.sleep(0.005 * (name == slow))
            return perform(*arguments)

        seam.hook = hook
        ckpt.save(3)
    assert_same(savegame.load(tmp_path), state)


@pytest.mark.parametrize("links", [True, False], ids=["linked", "copied"])
@pytest.mark.parametrize("kind", ["short", "last bit", "unreadable"])
def test_a_lost_file_is_never_carried_on(seam, tmp_path, monkeypatch, kind, links):
    if not links:
        monkeypatch.setattr(writer, "REREAD_BYTES", 0)  # the copy itself must notice
    alerts = Alerts()
    work, ckpt = resumed(tmp_path, keep_last=1, listeners=[alerts])
    with ckpt:
        work.save_next(ckpt)
        work.save_next(ckpt)
        path = savegame.Run(tmp_path).latest.path / "frozen/frozen-00001.safetensors"
        if kind != "unreadable":
            DAMAGE[kind](path)

        def hook(name, perform, *arguments):
            if name == "link" and not links:
                raise OSError(errno.EPERM, "no links")
            if name == "open_read" and kind == "unreadable" and str(arguments[0]) == str(path):
                raise OSError(errno.EIO, "a bad sector")
            return perform(*arguments)

        seam.hook = hook
        work.save_next(ckpt)
    assert "frozen-00001" in dict(alerts)["damage"]
    assert work.check_run(tmp_path) == [3] and not (tmp_path / "extras").exists()


def test_a_damaged_part_that_changes_while_it_is_written_anew_fails_that_save_only(seam, tmp_path):
    work, ckpt = resumed(tmp_path, keep_last=1)
    with ckpt:
        work.save_next(ckpt)
        work.save_next(ckpt)
        flip_bit(savegame.Run(tmp_path).latest.path / "frozen/frozen-00000.safetensors")

        def train_meanwhile(name, perform, *arguments):
            if name == "open_read":
                work.values["frozen"][0] = 1
            return perform(*arguments)

        seam.hook = train_meanwhile
        with pytest.raises(savegame.SaveFailedError, match=r"frozen-00000.*The next save writes it anew"):
            work.save_next(ckpt)
        seam.hook = None
        work.values["frozen"][0] = work.at(0)["frozen"][0]
        work.save_next(ckpt)
    assert work.check_run(tmp_path) == [4]


def test_after_a_crash_the_message_names_the_lost_item_and_its_remedy_works(seam, tmp_path):
    flip_bit(saved(tmp_path, 3).path / "frozen/frozen-00000.safetensors")
    work = Workload()
    with savegame.Checkpointer(tmp_path, work.state) as ckpt:
        with pytest.raises(savegame.CorruptCheckpointError) as caught:
            ckpt.resume()
        assert """The item 'frozen' is lost. resume(skip=["frozen"])""" in str(caught.value)
        assert "The live objects were partly overwritten" in str(caught.value)
    work = Workload()
    with savegame.Checkpointer(tmp_path, work.state) as ckpt:
        assert ckpt.resume(skip=["frozen"]) == 3
        work.check(work.values, 3)
        work.save_next(ckpt)
    assert resumed_step(tmp_path) == 4


def resumed_step(directory):
    work, ckpt = resumed(directory)
    ckpt.close()
    return work.step


@pytest.mark.parametrize("options", [{"keep_last": 1}, {"keep_last": 2, "max_bytes": "1GB"}], ids=["one", "budget"])
@pytest.mark.parametrize("what", ["step-*", "step-*c0003", "step-*c0002", "step-*/frozen", "step-*/manifest.json"])
def test_the_user_deletes_things_between_two_saves(seam, tmp_path, what, options):
    work, ckpt = resumed(tmp_path, **options)
    with ckpt:
        for _ in range(3):
            work.save_next(ckpt)
        for path in list(tmp_path.glob(what)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

        def train_meanwhile(name, perform, *arguments):
            if name == "create":  # the snapshot has been taken
                work.spoil()
            return perform(*arguments)

        seam.hook = train_meanwhile
        work.save_next(ckpt)
        seam.hook = None
    assert resumed_step(tmp_path) == 4


def test_the_user_deletes_the_previous_checkpoint_at_every_operation_of_a_save(seam, tmp_path):
    work, ckpt = resumed(tmp_path, keep_last=1)
    with ckpt:
        work.save_next(ckpt)
        countdown = number = 0

        def hook(name, perform, *arguments):
            nonlocal countdown
            if (countdown := countdown - 1) == 0:
                shutil.rmtree(previous, ignore_errors=True)
            return perform(*arguments)

        while countdown <= 0:
            previous = savegame.Run(tmp_path).latest.path
            countdown = number = number + 1
            seam.hook = hook
            work.save_next(ckpt)
            seam.hook = None
            assert work.check_run(tmp_path) == [work.step]
    assert number > 50


@pytest.mark.parametrize("manifest_is_whole", [True, False])
def test_retention_never_deletes_a_users_files(seam, tmp_path, manifest_is_whole):
    work, ckpt = resumed(tmp_path, keep_last=1)
    theirs = ["export.safetensors", "frozen/notes.txt"]
    with ckpt:
        work.save_next(ckpt, meta='{"path":"export.safetensors","size":1}')
        first = savegame.Run(tmp_path).latest.path
        for name in theirs:
            (first / name).write_text("mine")
        if not manifest_is_whole:
            flip_bit(first / "manifest.json")
        work.save_next(ckpt)
    assert work.check_run(tmp_path) == [2] and files_in(tmp_path / "extras" / first.name) == theirs


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_the_files_beside_the_checkpoints_costs_nothing(seam, tmp_path, kind):
    work, ckpt = resumed(tmp_path, keep_last=1)
    with ckpt:
        work.save_next(ckpt, score=5)
        work.save_next(ckpt)
        savegame.Run(tmp_path).latest.pin()
        work.save_next(ckpt)
    for name in (".run-id", "marks/.changes"):
        DAMAGE[kind](tmp_path / name)
    saved(tmp_path, 2, keep_last=1)
    assert work.check_run(tmp_path) == [1, 2, 5]
