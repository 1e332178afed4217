import pytest

from tests.simulators import scripts
from tests.simulators.harness import assert_exact, assert_survives_a_kill, with_packages
from tests.support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]  # Warp and Genesis compile their kernels at first use

CASES = pytest.mark.parametrize(
    ("module", "family", "name", "packages"),
    [
        pytest.param("light", "POOLS", "breakout", ["envpool"], id="envpool"),
        pytest.param("heavy", "PUSHT", "pusht", ["pusht"], id="pusht"),
        pytest.param("heavy", "BULLET", "ant", ["bullet"], id="bullet"),
        pytest.param("heavy", "PROCGEN", "starpilot", ["procgen"], id="procgen"),
        pytest.param("heavy", "ROBOSUITE", "lift", ["robosuite"], id="robosuite"),
        pytest.param("heavy", "MANISKILL", "pick", ["maniskill"], id="maniskill"),
        pytest.param("heavy", "MUJOCO_WARP", "hopper", ["mjwarp", "warp"], id="mujoco_warp"),
        pytest.param("heavy", "NEWTON", "xpbd", ["newton", "warp"], id="newton"),
        pytest.param("heavy", "GENESIS", "box", ["genesis"], id="genesis"),
    ],
)


@CASES
def test_three_episodes_after_a_resume(tmp_path, module, family, name, packages):
    assert_exact(module, family, tmp_path, packages)


@CASES
def test_under_savegame_run(tmp_path, module, family, name, packages):
    assert_survives_a_kill(scripts.OF_A_PLAYER, [f"tests.simulators.{module}", family, name], tmp_path, packages)


def test_mjlab_under_rsl_rl(tmp_path):
    (tmp_path / "train.py").write_text(scripts.MJLAB)

    def train(*arguments):
        done = run_python("train.py", *arguments, cwd=tmp_path, timeout=1500, **with_packages("mjlab", "warp"))
        return done.stdout.split("FINAL")[1]

    train("stopped", 2)
    assert train("stopped", 5) == train("straight", 5)
