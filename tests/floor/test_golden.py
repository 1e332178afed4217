"""Runs that an earlier release saved under DI-engine and ML-Agents go on there."""

import pytest

from tests.golden.checks import Checks, stored_runs
from tests.integrations.forking import server_of

pytestmark = pytest.mark.xdist_group("golden")
server = server_of("tests.golden.programs.floor")
stored = stored_runs("floor", ["ding_dqn", "mlagents_sac"], slow=["ding_sac", "mlagents_self_play"])


class TestFloorAdapters(Checks):
    pass
