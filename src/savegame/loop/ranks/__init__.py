"""One Checkpointer across the ranks of `torch.distributed` or `jax.distributed`. Imported only if there are several.

Each rank may mount the run's directory under another path, and the constructor raises on all if one cannot write to it.
The step triggers, `total`, `keep_best` and `on_error` must be the same on all ranks. For the other options, and for
`meta`, `final` and `hold`, rank 0's values are used, and its clock decides a timed save. If only one rank makes a
Checkpointer, it warns after 30 seconds and raises at the time-out.

Ranks talk through torch's or JAX's key-value store, from a thread of their own. An ordinary `step()` sends nothing, and
one with a score waits for the other ranks. A score that only some ranks pass is stored if a trigger fires at that call
anyway, and otherwise counts as a failed save on those. All ranks raise a failed save at the same call, and all pass
over a checkpoint of which one part is damaged or unhealthy. A resume is exact only if it is on all.

Each rank writes into a hidden folder of its own and reports to rank 0, which moves the folders into its own and
commits. Rank 0 waits `rank_timeout` for a report, and the others wait twice as long for rank 0. A rank that has closed
is not waited for. The time-out does not apply while a rank opens or restores the run, or while rank 0 commits.

A `per_rank` item need not exist on every rank. `per_rank` of a sharded module saves the shards once, and each rank's
own buffers, which readers do not see. A sharded optimizer's slots are made by the resume, except those whose shape is
not their parameter's, such as Adafactor's.

With fewer ranks than were saved, the missing ranks' own items are dropped. A new rank's generators get a seed made from
the step, the rank and the script's seed. An item that was the same on all saved ranks gets that value.
`jax.distributed.shutdown()` first finishes the last save and closes the Checkpointer. Before the loop, JAX ignores
SIGTERM.
"""
