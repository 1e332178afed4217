"""The batch script of docs/preemption.md, with stand-ins for SLURM's commands."""

import re
from signal import SIGTERM, SIGUSR1

import pytest

import savegame
from tests.support import ROOT

JOB = """
    if len(sys.argv) > 1:  # the batch step, which SLURM does not signal
        signal.signal(signal.SIGUSR1, signal.SIG_IGN), signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.environ.update(SLURM_JOB_ID="17", PYTHON=sys.executable)
        os.execvp("bash", ["bash", "-c", sys.argv[1]])
    signal.signal(signal.SIGUSR1, signal.SIG_DFL), signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with savegame.Checkpointer("run", {"x": {}}, total=5) as ckpt:
        for i in range(ckpt.resume(), 5):
            if i == 2:
                pause("update")
            ckpt.step(i + 1)
"""
STAND_INS = 'srun() { "$PYTHON" job.py; }; scontrol() { echo scontrol "$@"; }\n'


@pytest.mark.parametrize(("number", "commands"), [(SIGUSR1, ["scontrol requeue 17"]), (SIGTERM, [])])
def test_the_job_requeues_itself_only_at_the_time_limit(start, tmp_path, number, commands):
    (script,) = re.findall(r"```bash\n(#!.*?)```", (ROOT / "docs/preemption.md").read_text(), re.DOTALL)
    job = start(JOB, STAND_INS + script)
    job.signal_at("update", number, group=True)
    assert job.finish(128 + number) == commands
    assert savegame.Run(tmp_path / "run").latest.step == 3

    assert start(JOB, STAND_INS + script).finish(0) == []
    assert savegame.Run(tmp_path / "run").latest.final
