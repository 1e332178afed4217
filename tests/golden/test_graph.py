"""Sharing, origins, what training left in a module, and the newer ways of cutting arrays still come back."""

import shutil

import pytest

import savegame
from savegame.format.manifest import VERSION
from tests.golden.graph import Program
from tests.golden.state import FOLDER
from tests.support import assert_same

pytestmark = pytest.mark.parametrize("version", [f"v{number}" for number in range(2, VERSION + 1)])


def test_it_resumes_and_goes_on(tmp_path, version):
    shutil.copytree(FOLDER / version / "graph", tmp_path / "run")
    straight, resumed = Program(), Program()
    for step in range(1, 5):
        straight.advance(step)
    with savegame.Checkpointer(tmp_path / "run", resumed.state) as ckpt:
        assert ckpt.resume() == 3 and ckpt.resumed.exact
        resumed.advance(4)
    assert_same(resumed.observe(), straight.observe())


def test_it_has_what_it_is_kept_for(version):
    text = (savegame.Run(FOLDER / version / "graph").latest.path / "manifest.json").read_text()
    own = (
        ('"refs"', '"far":[{', '"links":[[', "net.weight.grad")
        if version == "v2"
        else ('"t":"ref"', '"views":[{', '"gradients"')
    )
    for word in ('"axis"', '"part_sizes"', '"held"', '"steady"', *own):
        assert word in text
