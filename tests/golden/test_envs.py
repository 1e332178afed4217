"""Environments that an earlier release saved in mid-episode go on from there."""

import pytest

from tests.golden.checks import Checks, stored_runs
from tests.integrations.forking import server_of

pytestmark = pytest.mark.xdist_group("golden envs")
server = server_of("tests.golden.programs.envs")
stored = stored_runs(
    "envs", ["classic", "mujoco", "atari", "sync", "async", "homemade", "sb3_dummy", "box2d"], slow=["sb3_subproc"]
)


class TestEnvs(Checks):
    pass
