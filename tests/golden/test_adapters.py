"""Runs that an earlier release saved through an adapter go on under that adapter."""

import pytest

from tests.golden.checks import Checks, stored_runs
from tests.integrations.forking import server_of

NAMES = ["sb3_ppo", "sb3_sac", "rsl_rl_lstm", "rsl_rl_sac", "torchrl_sac", "transformers", "model_save", "lerobot"]

pytestmark = pytest.mark.xdist_group("golden adapters")
server = server_of("tests.golden.programs.adapters")
stored = stored_runs("adapters", NAMES, slow=["torchrl_hooks", "torchrl_ppo"])


class TestAdapters(Checks):
    pass
