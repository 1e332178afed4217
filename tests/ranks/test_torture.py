import pytest

from tests.support import run_python


@pytest.mark.slow
def test_ranks_that_are_killed_at_random_resume_whole(tmp_path):
    assert "5 rounds" in run_python("-m", "tests.ranks.torture", tmp_path, 5).stdout
