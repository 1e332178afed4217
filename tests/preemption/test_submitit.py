"""Jobs of submitit's local executor, with no option set."""

import pytest

from tests.support import run_python

JOB = """
import os, signal, sys
import savegame, submitit

def train(signals):
    total, loop = 0, savegame.resumable(range(20), "run")
    for step in loop:
        total += step
        if step in signals and not loop.resumed:
            loop.checkpointer.wait()
            print("saved", [one.step for one in savegame.Run("run").checkpoints], file=open("seen", "a"))
            signal.raise_signal(getattr(signal, signals[step]))
    return loop.resumed and loop.resumed.step, total

class Training(submitit.helpers.Checkpointable):
    def __call__(self, signals):
        return train(signals)
"""


def submit(folder, function, signals, **environment):
    (folder / "job.py").write_text(JOB)
    code = f"import job, submitit; print(submitit.LocalExecutor('logs').submit({function}, {signals}).result())"
    return run_python("-c", code, cwd=folder, timeout=100, **environment).stdout.strip()


@pytest.mark.parametrize("function", ["job.Training()", "job.train"])
def test_the_warning_signal_saves_and_the_job_is_requeued(tmp_path, function):
    assert submit(tmp_path, function, {7: "SIGUSR2"}) == "(8, 190)"


def test_the_sigterm_before_it_saves_and_leaves_the_job_to_be_requeued(tmp_path):
    signals = {3: "SIGTERM", 7: "SIGHUP"}
    assert submit(tmp_path, "job.Training()", signals, SUBMITIT_PREEMPT_SIGNAL="HUP") == "(8, 190)"
    assert (tmp_path / "seen").read_text().splitlines() == ["saved []", "saved [4]"]


def test_a_function_of_the_launching_script_which_is_sent_by_value(tmp_path):
    launch = "print(submitit.LocalExecutor('logs').submit(train, {7: 'SIGUSR2'}).result())"
    (tmp_path / "launch.py").write_text(JOB + launch)
    assert run_python("launch.py", cwd=tmp_path, timeout=100).stdout.strip() == "(8, 190)"
