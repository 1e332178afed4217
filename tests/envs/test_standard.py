import pytest

from tests.envs import standard
from tests.envs.harness import OLD, assert_exact

pytestmark = [pytest.mark.floor, pytest.mark.filterwarnings("ignore")]
COSTLY = [pytest.param(name, marks=pytest.mark.slow_on_floor) for name in ("CLASSIC", "MUJOCO", "ASYNC")]


@pytest.mark.parametrize("family", ["WRAPPERS", "SYNC", *COSTLY])
def test_continues_byte_for_byte_in_a_new_process(family, tmp_path):
    assert_exact("tests.envs.standard", family, tmp_path)


def test_no_env_is_left_out():
    assert len({name.partition("-")[0] for name in standard.MUJOCO}) == 11
    assert len(standard.CLASSIC) >= (11 if OLD else 12)
