"""The batch script of docs/tutorial.md, under the real torchrun and with stand-ins for SLURM's commands."""

import os
import re
from signal import SIGTERM, SIGUSR1

import pytest

import savegame
from tests.ranks.launch import torchrun_arguments
from tests.support import ROOT

BATCH = """
    os.environ.update(SLURM_JOB_ID="17", PYTHON=sys.executable, GLOO_SOCKET_IFNAME="lo")
    os.execvp("bash", ["bash", "-c", sys.argv[1]])
"""
STAND_INS = """
srun() { echo $BASHPID > step.pid; exec "$PYTHON" "${@:2}"; }
scancel() { kill "-${1#--signal=}" "$(cat step.pid)"; }
scontrol() { echo scontrol "$@"; }
"""
TRAIN = """
import itertools, os, time
import numpy as np
import savegame

rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    import torch.distributed as dist
    dist.init_process_group("gloo")
done = np.zeros(1, int)
with savegame.Checkpointer("run", {"done": savegame.per_rank(done)}, grace_period="4min") as ckpt:
    start = ckpt.resume()
    assert done[0] == start * (rank + 1)
    if os.path.exists("crash"):
        raise RuntimeError("a fault in the script")
    for step in itertools.count(start + 1):
        if "RANK" in os.environ:
            dist.barrier()
        time.sleep(0.01)
        done += rank + 1
        ckpt.step(step)
        if start:
            ckpt.save(step, final=True)
            break
        if (step, rank) == (3, 0):
            print("at update", flush=True)
"""


@pytest.fixture
def submit(start, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (script,) = re.findall(r"```bash\n(#!.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)

    def submit(ranks):
        launcher = " ".join(torchrun_arguments(ranks)) if ranks > 1 else ""  # with its address and a free port
        return start(BATCH, STAND_INS + re.sub(r"srun .*\.py", f"srun python {launcher} train.py", script))

    return submit


@pytest.mark.parametrize(("ranks", "code"), [(1, 143), (2, 1)])
def test_at_the_time_limit_the_job_saves_requeues_itself_and_goes_on(submit, tmp_path, ranks, code):
    job = submit(ranks)
    job.reach("update")
    os.kill(job.process.pid, SIGUSR1)
    assert job.finish(code) == ["scontrol requeue 17"]
    step = savegame.Run(tmp_path / "run").latest.step
    assert step > 3 and job.errors.count(f"A restart continues from step {step}.") == ranks

    assert submit(ranks).finish(0) == []
    last = savegame.Run(tmp_path / "run").latest
    assert last.final and last.load("done", rank=ranks - 1)[0] == (step + 1) * ranks


def test_a_cancelled_job_saves_and_is_not_requeued(submit, tmp_path):
    job = submit(1)
    job.reach("update")
    os.killpg(job.process.pid, SIGTERM)
    assert job.finish(143) == []
    assert savegame.Run(tmp_path / "run").latest.step > 3


def test_a_job_that_crashes_is_not_requeued(submit, tmp_path):
    (tmp_path / "crash").touch()
    assert submit(1).finish(1) == []
