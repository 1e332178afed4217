import pytest

import savegame
from tests.ranks.launch import EXAMPLE, EXAMPLE_OPTIONS, torchrun
from tests.support import assert_same

KILLER = """
import os, runpy, signal, sys
import savegame

step = savegame.Checkpointer.step
savegame.Checkpointer.step = lambda self, done, **options: (
    os.kill(os.getpid(), signal.SIGKILL) if done == 5 else step(self, done, **options)
)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
def test_ppo_on_two_ranks_is_killed_and_ends_with_the_same_weights(root, tmp_path):
    reference, run = root / "run_the_example_uninterrupted", tmp_path / "run"
    (tmp_path / "killer.py").write_text(KILLER)
    killed = torchrun(2, tmp_path / "killer.py", EXAMPLE, run, *EXAMPLE_OPTIONS, returncode=1)
    assert "SIGKILL" in killed.stderr
    step = savegame.Run(run).latest.step
    assert 2 <= step <= 4

    resumed = torchrun(2, EXAMPLE, run, *EXAMPLE_OPTIONS)
    assert f"Resumed step {step} exactly" in resumed.stderr
    assert resumed.stdout.splitlines() == (reference / "output-0.txt").read_text().splitlines()[step:]
    for item in ("policy", "optimizer"):
        assert_same(savegame.load(run, item), savegame.load(reference, item))
    assert savegame.Run(run).best.score == savegame.Run(reference).best.score
