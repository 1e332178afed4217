import os
import signal
import subprocess
import sys
from contextlib import suppress

import savegame
from tests.ranks.launch import EXAMPLE, EXAMPLE_OPTIONS, torchrun, torchrun_arguments
from tests.support import assert_same, script_environment


def test_ppo_on_two_ranks_is_killed_and_ends_with_the_same_weights(root, tmp_path):
    reference = root / "run_the_example_uninterrupted"
    command = [sys.executable, *torchrun_arguments(2), EXAMPLE, tmp_path / "killed", *EXAMPLE_OPTIONS]
    environment = script_environment(GLOO_SOCKET_IFNAME="lo")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as launcher:
        try:
            # Saving step 4 has waited for step 2 to be committed.
            assert any(line.startswith(b"update 4:") for line in launcher.stdout)
        finally:
            for pid in children_of(launcher.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    assert launcher.returncode != 0
    step = savegame.Run(tmp_path / "killed").latest.step
    assert 2 <= step < 12

    resumed = torchrun(2, EXAMPLE, tmp_path / "killed", *EXAMPLE_OPTIONS)
    assert f"Resumed step {step} exactly" in resumed.stderr
    assert resumed.stdout.splitlines() == (reference / "output-0.txt").read_text().splitlines()[step:]
    for item in ("policy", "optimizer"):
        assert_same(savegame.load(tmp_path / "killed", item), savegame.load(reference, item))
    assert savegame.Run(tmp_path / "killed").best.score == savegame.Run(reference).best.score


def children_of(parent):
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/stat") as file:
            if int(file.read().rpartition(")")[2].split()[1]) == parent:
                yield pid
