"""A mirror in each released layout still opens, whole. `golden/v1` was written by the first release."""

import random
import shutil

import pytest

import savegame
from savegame.listeners import Mirror
from savegame.store.bucket import Bucket
from tests.mirror.golden_state import FOLDER, build
from tests.support import assert_same

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(
    params=[
        pytest.param((path.name, place), marks=marks, id=f"{path.name}-{place}")
        for path in sorted(FOLDER.iterdir())
        for place, marks in (("file", ()), ("s3", pytest.mark.s3))
    ]
)
def golden(request, tmp_path):
    layout, place = request.param
    if place == "file":
        return shutil.copytree(FOLDER / layout, tmp_path / "store").as_uri()
    url = request.getfixturevalue("url")
    store = request.getfixturevalue("server").store(url)
    for path in (FOLDER / layout).glob("*/*"):
        store.put(path.relative_to(FOLDER / layout).as_posix(), path.read_bytes())
    return url


def contents(url):
    checkpoints = savegame.Run(url).checkpoints
    for checkpoint in checkpoints:
        checkpoint.verify()
        assert_same(checkpoint.load(), build(checkpoint.step))
    return [(one.step, one.score, one.pinned) for one in checkpoints]


def test_it_reads(golden):
    assert contents(golden) == [(1, 1, True), (2, 9, False), (4, 4, False)]
    assert savegame.Run(golden).best.step == 2
    assert savegame.Checkpoint(f"{golden}/step-000000002-c0002").meta == {"step": 2}


def test_a_new_machine_resumes_from_it_and_goes_on(tmp_path, golden):
    state = build(0)
    with savegame.Checkpointer(tmp_path / "run", state, keep_last=1, listeners=[Mirror(golden)]) as ckpt:
        assert ckpt.resume() == 4 and ckpt.resumed.exact
        assert random.random() == random.Random(1).random()
        assert_same(state, build(4))
        state["policy"]["w"][:] = 5 / 4
        ckpt.save(5)
    assert contents(golden) == [(1, 1, True), (2, 9, False), (5, None, False)]
    hashes = [name.partition(".")[0] for name in Bucket(golden).list("objects")]
    assert len(hashes) == len(set(hashes))  # nothing went up again
