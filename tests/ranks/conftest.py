import os

import pytest

from tests.ranks.launch import TWO_RANKS, launch_once


@pytest.fixture
def root(tmp_path_factory):
    """Where two ranks have run their scenarios."""
    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    launch_once(path, 2, *TWO_RANKS)
    return path
