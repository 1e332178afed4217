"""The working parts of a Checkpointer.

A step trigger fires when the step reaches or jumps over a multiple. `"auto"` keeps stalls to 1% of the time and the
writer to 10%, and saves at most once a second. Scores that are NaN or infinite are ignored. One save is in flight at
most, and the next waits for it. What does not fit into `staging_bytes` is written before the call returns. In a
notebook, a new Checkpointer for a directory closes the one before it. The line on stderr is off if the logger
`savegame` has the level WARNING.

Checkpoints are in the order of their commits, so after a rollback a lower step can be the newest. At most four are kept
from before an array gained NaN, first for the arrays with the least left that is finite. The last checkpoint with ranks
that a resume dropped is kept as one before a skip is. Retention never deletes what the run did not write.
`step(score=...)` compares with the scores on the disk, and spends at most 1% of the time on reading them, so it may
notice a late score a few seconds late.

Health is judged by torch's modules and optimizers. In JAX it is judged by optax's states, nnx's parameters and
statistics, and what lies under a name such as `params`, `batch_stats` or `opt_state`. The times on checkpoints and
logged rows never go back: if the clock is set back, they stand still until it has caught up.

These rules hold for signals:

- One that comes during a save lets that save finish, and the next `step()` takes another. The first signal decides the
  exit code.
- If the block ends or raises before the next `step()`, there is no new checkpoint, because the state may be half-way
  through an update. If the last save fails, `Interrupted.step` is that of the checkpoint before.
- All open Checkpointers get the flag, and the first to reach a `step()` saves and raises. A forked child drops the
  handlers and the run's lock, and never saves.
- `signals=[]` installs no handler. A signal that the process ignores stays ignored unless you list it. A handler that
  you install inside the block replaces savegame's.
- Since a vector env's workers ignore these signals, its `terminate()` sends them SIGKILL.
- Each call to a listener before the commit gets 0.5 s. Listeners then close in parallel, and get at least 1 s. The
  deadline cannot end `wandb.init`, the exit handler of a W&B run that you started, or a `closed()` of your own that was
  already running.

If the run's directory is deleted or moved, the next save makes it again, with the same id and numbering and an alert.
Earlier checkpoints, exports and videos are not brought back. A save that is under way at that moment fails: `wait()`
and `close()` raise, but `step()` saves again, unless it happens twice in a row. If another process has used the
directory meanwhile, saves fail and touch nothing. A lock file that a cleaner removes is taken again.
"""
