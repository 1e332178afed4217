"""Proves that a user's own loop resumes exactly, or names what was left out.

The command runs twice, and up to three times more to explain what it finds. The script must have one `resumable` loop,
adapter or Checkpointer that resumes. A `SystemExit` ends it when the check has seen enough, so the code after the loop
does not run. Files that it overwrites or deletes are first copied to the scratch directory, and `WANDB_MODE` is
`disabled`. `sbatch`, `docker`, `ssh` and `sudo` are refused, because a launcher that drops `SAVEGAME_CHECK` from the
environment would train in the real directory.

Unless you set `PYTHONHASHSEED`, the first resume hashes strings otherwise than the straight run, as a real restart
would. A hash that the script only holds is no difference, and a note names it. One other seed is a sample: a set of two
strings has the same order under every second seed.

The weights are torch's trainable parameters. A run that has none goes by its float arrays with names such as `params`,
`weights` or `w`, and failing that by all its float arrays.

The rows of a buffer that no run has written yet hold whatever was in that memory, so they are not compared, and a note
says so. They are the rows past the last that changed, along a first or second axis of 16 or more.

A start without a seed is no obstacle, because the resumed run begins from the straight run's own checkpoint. The times
in Gymnasium's and Stable-Baselines3's episode statistics, the speeds in a `transformers` log, and `meta`, are not
compared. Nor is a plain number that `resumable` found and that differs between two resumes, such as a count of steps a
second; a note names it.

To find what is left out, a check takes a fingerprint of every attribute that it can reach from your objects or the
script's variables, at the save and again after the restore. That includes what a `state_dict` omits. When the runs
differ, scratch space such as a rollout buffer is listed beside the real cause; saving it does no harm. A float that two
resumes end with differently is taken for a timing, and is not listed.

A check cannot see into native objects, most iterators, class attributes or gradients. State that is lost there still
shows as a difference, but is not named. `check_resume` runs in one process, so state that survives in an imported
module can hide from it, where `savegame check` would find it.
"""

from savegame.check.in_process import check_resume
from savegame.check.result import CheckResult

__all__ = ["CheckResult", "check_resume"]
