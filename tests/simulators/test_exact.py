import pytest

from tests.simulators.harness import assert_exact


@pytest.mark.parametrize(
    "family",
    [
        "BOX2D",
        "ENGINES",
        "ATARI",
        pytest.param("ZOO", marks=pytest.mark.slow),
        pytest.param("COMPOSER", marks=pytest.mark.slow),
        pytest.param("POOLS", marks=[pytest.mark.floor_only, pytest.mark.slow]),
        pytest.param("GYM_POOLS", marks=pytest.mark.floor_only),
    ],
)
def test_three_episodes_after_a_resume(tmp_path, family):
    assert_exact("light", family, tmp_path)
