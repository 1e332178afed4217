"""Metrics, videos and settings, kept beside a run's checkpoints and in step with them.

These lie in the run's folder `logs/`. They count towards `max_bytes`, but are never deleted to meet it.

- `metrics.jsonl`: one line for each call, such as `{"step":100,"time":1767225600.5,"train/loss":0.01}`. NaN is written
  as `NaN`.
- `events.jsonl`: starts, ends and alerts. For each save, its `stall_seconds`, `write_seconds`, `bytes_written`,
  `bytes_total` and `score`.
- `abandoned.jsonl`: the lines that a resume or a rollback went back over.
- `config.json`: the config of the last start.
- `videos/`, `tensorboard/`, `wandb/`: mp4 files, event files, and W&B's own files.

If the config differs from that of the last start, a warning lists the changes, and so does `logger.changed`. Logging a
GPU tensor waits for the GPU. `log_video` needs the extra `video`, writes H.264, and takes values from 0 to 255, or from
0 to 1 for floats. It blocks only when two videos are waiting. Videos do not go to TensorBoard. With several ranks, only
rank 0's calls are recorded.

The metrics stay in step with the checkpoints by these rules:

- Before a checkpoint is committed, all the lines logged so far are synced to the disk.
- A resume or a rollback moves the lines that were logged after that checkpoint's snapshot to `abandoned.jsonl`.
- The steps that you log need not be the Checkpointer's. A loop may count from 0, or log by frames and save by updates.
  If it is unclear on which side of the snapshot a line falls, the line stays until its metric is logged again for that
  step.
- While the disk is full, up to 100,000 lines wait in memory. There is one warning, and training goes on.

There are two limits. A commit waits at most 2 seconds for videos that are still being encoded, so a kill can lose a
long video. And if you roll back and later return to the newer checkpoint, its lines stay in `abandoned.jsonl`.

The W&B run starts at `resume()`, unless `wandb.run` exists, and is marked as preempted after a signal. Curves are
plotted against a metric named `step`, because W&B drops rows whose own step goes back. Every alert becomes a W&B alert.
A hard kill loses the rows that its client had not yet sent. In offline mode, only the kept checkpoints' files still
exist at `wandb sync`.

Artifacts have the types `model` and `buffer`, the names `NAME-HASH-model` and `NAME-HASH-buffer`, and the aliases
`latest`, `best` and `final`. An artifact holds the items' files and the manifest, so
`savegame.Checkpoint(artifact.download()).load("policy")` opens it. Checkpoints with NaN weights are not uploaded.

An upload reads the checkpoint where it is, so it takes no further disk space. Retention leaves that checkpoint alone
until the upload ends. If saves come faster than uploads, only the newest and the best of the waiting ones are uploaded.
Closing waits for those. A late score moves the alias `best` at the next save, or at the close.
"""

from savegame.listeners.logger.core import Logger

__all__ = ["Logger"]
