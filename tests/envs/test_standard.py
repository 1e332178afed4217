import gymnasium
import pytest

from tests.envs import standard
from tests.envs.harness import OLD, assert_exact

pytestmark = [pytest.mark.floor, pytest.mark.filterwarnings("ignore")]
SLOW_IF_OLD = [pytest.mark.slow] if gymnasium.__version__.startswith("0.") else []


@pytest.mark.parametrize(
    "family", ["CLASSIC", "WRAPPERS", "SYNC", *(pytest.param(name, marks=SLOW_IF_OLD) for name in ("MUJOCO", "ASYNC"))]
)
def test_continues_byte_for_byte_in_a_new_process(family, tmp_path):
    assert_exact("tests.envs.standard", family, tmp_path)


def test_no_env_is_left_out():
    assert len({name.partition("-")[0] for name in standard.MUJOCO}) == 11
    assert len(standard.CLASSIC) >= (11 if OLD else 12)
