import pytest

from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.integrations.stopping import train_in_a_new_interpreter

server = server_of("tests.integrations.tianshou_scripts")


@pytest.mark.parametrize("kind", ["dqn", "ppo", pytest.param("sac", marks=pytest.mark.slow)])
def test_killed_twice_it_ends_as_the_trainers_own_run(server, tmp_path, kind):
    server.run("straight", tmp_path, kind)
    for epoch in (1, 3):  # the second time, the buffer has wrapped
        server.run("train", tmp_path, kind, kill_at=epoch, returncode=KILLED)
    if kind == "dqn":
        output = train_in_a_new_interpreter("tianshou_scripts", tmp_path, kind)
    else:
        output = server.run("train", tmp_path, kind)
    assert "Resumed step 3 exactly" in output and "overwritten" not in output, output
    assert_same_result(tmp_path)


def test_envs_in_workers_go_on_and_the_live_processes_stay(server, tmp_path):
    server.run("straight", tmp_path, "dqn", workers=True)
    server.run("train", tmp_path, "dqn", kill_at=3, workers=True, returncode=KILLED)
    output = server.run("train", tmp_path, "dqn", workers=True)
    assert "Resumed step 3 exactly" in output and "pids True" in output, output
    assert_same_result(tmp_path)


@pytest.mark.parametrize(("kind", "settings"), [("dqn", "saved"), ("ppo", "script")])
def test_an_edited_rate_holds_only_when_asked(server, tmp_path, kind, settings):
    rate = server.run("straight", tmp_path, kind, rate=0.002 if settings == "script" else 0.01).splitlines()[-1]
    server.run("train", tmp_path, kind, kill_at=3, returncode=KILLED)
    output = server.run("train", tmp_path, kind, rate=0.002, settings=settings)
    assert output.endswith(f"{rate}\n") and ("overwritten" in output) == (settings == "saved"), output
