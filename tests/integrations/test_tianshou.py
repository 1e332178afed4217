import pytest

from tests.integrations.forking import KILLED, assert_same_result, server_of

server = server_of("tests.integrations.tianshou_scripts")


@pytest.mark.parametrize(("kind", "workers"), [("dqn", False), ("ppo", False), ("sac", False), ("dqn", True)])
def test_killed_twice_it_ends_as_the_trainers_own_run(server, tmp_path, kind, workers):
    server.run("straight", tmp_path, kind, workers=workers)
    for epoch in (1, 3):
        server.run("train", tmp_path, kind, kill_at=epoch, workers=workers, returncode=KILLED)
    output = server.run("train", tmp_path, kind, workers=workers)
    assert "Resumed step 3 exactly" in output, output
    assert_same_result(tmp_path)
