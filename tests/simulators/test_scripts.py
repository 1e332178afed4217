import sys

import pytest

from tests.simulators import scripts
from tests.simulators.harness import assert_survives_a_kill
from tests.support import run_python

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "vector"), [("LunarLander-v3", "SyncVectorEnv"), ("BipedalWalker-v3", "AsyncVectorEnv")]
)
def test_a_flat_script_under_savegame_run(tmp_path, name, vector):
    assert_survives_a_kill(scripts.FLAT, [name, vector], tmp_path, every=20, at=70)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("ENGINES", "pybullet"),
        pytest.param("ENGINES", "pymunk", marks=slow),
        pytest.param("ENGINES", "declared", marks=slow),
        pytest.param("BOX2D", "car", marks=slow),
        pytest.param("ATARI", "wrapped", marks=slow),
        pytest.param("ZOO", "multiwalker", marks=slow),
        pytest.param("ZOO", "pistonball", marks=slow),
        pytest.param("COMPOSER", "reach", marks=slow),
        pytest.param("POOLS", "breakout", marks=[pytest.mark.floor_only, slow]),
        pytest.param("GYM_POOLS", "wrapped", marks=[pytest.mark.floor_only, slow]),
    ],
)
def test_other_simulators_under_savegame_run(tmp_path, family, name):
    assert_survives_a_kill(scripts.OF_A_PLAYER, ["tests.simulators.light", family, name], tmp_path)


def test_stable_baselines3(tmp_path):
    (tmp_path / "train.py").write_text(scripts.SB3)
    straight = run_python("train.py", 64, "run", 256, "straight", cwd=tmp_path).stdout.splitlines()[1]
    resumed = run_python("train.py", 256, "run", cwd=tmp_path)
    assert resumed.stdout.splitlines() == [straight] and resumed.stderr.count("from step 64") == 2


def test_a_physics_server_that_no_env_owns_is_a_gap(tmp_path):
    (tmp_path / "train.py").write_text(scripts.BULLET_WITHOUT_AN_ENV)
    run_python("train.py", 2, cwd=tmp_path)
    assert "pybullet has a world that no env in the state owns" in run_python("train.py", 4, cwd=tmp_path).stdout


@slow
def test_a_library_that_the_loop_calls_is_a_gap_unless_it_is_excluded(tmp_path):
    (tmp_path / "train.py").write_text(scripts.C_WITHOUT_AN_ENV)
    for arguments, expected in ((["a"], "libc belongs to a native library"), (["b", "libc"], "[]")):
        run_python("train.py", 2, *arguments, cwd=tmp_path)
        assert expected in run_python("train.py", 4, *arguments, cwd=tmp_path).stdout


@slow
def test_the_check_of_a_resume_passes(tmp_path):
    (tmp_path / "train.py").write_text(scripts.FLAT)
    script = sys.executable, "train.py", "BipedalWalker-v3", "SyncVectorEnv"
    run_python("-m", "savegame", "run", "run", "--check", "--", *script, cwd=tmp_path)
