"""TorchRL: `SavegameHook(directory).register(trainer)`, and `PolicyCheckpointHook` for policy-only files.

The hook saves after all other hooks of a batch, and `setup` ops run at every start, after the restore. `EvaluatorHook`
cannot give the score, because it reports after the weights have moved on.

These are its items, for `skip` and `load`:

- `policy`: the collector's policy, with its exploration modules.
- `loss`, `optimizer`: all networks and targets, and the optimizer. A second optimizer is `optimizer_2`.
- `replay`: the buffer's storage, sampler, writer and generator. A second buffer is `replay_2`.
- `env`: the simulators, also in a `SerialEnv` or `ParallelEnv`, their transforms, and the last observation.
- `hooks`: each of the trainer's modules and ops that has a `state_dict`, such as target updaters and schedulers, and
  the evaluation envs.
- `collector`, `counters`: the counts of frames and updates, and the newest logged values.
- `adjusted`, `progress`: the trainer's own tensors and the numbers that training has changed, and whether early
  stopping ended the run.

For a tensor storage with a round-robin writer, a save copies only the rows that were written since the last one. With
other writers, changes are found by hashing. A list storage is walked in full at every save, which is slow for a large
one. On a resume, a `LazyMemmapStorage` overwrites the files in its `scratch_dir`. Make a buffer with that storage
before training starts, because a resume cannot build one.

An `EnvBase` of your own is saved through its `state_dict` if it overrides that, and otherwise by its attributes. With
`async_collection=True`, new episodes start. Of `trainer._log_dict`, only the newest value of each metric comes back.

`PolicyCheckpointHook` never deletes a file, and a failed write raises `SaveFailedError` at its next call. The hook's
`state_dict` holds only its progress, so a resume never overrides a new `directory` or `interval`. After a restart
without that state, the numbers go on from the highest file in the directory. After a resume from a checkpoint that is
older than some files, their numbers come up again. An equal file then stays as it is, and a different one is kept as
`NAME.pt.1`.
"""

from savegame.integrations.torchrl._hook import SavegameHook
from savegame.integrations.torchrl._policy_files import PolicyCheckpointHook

__all__ = ["PolicyCheckpointHook", "SavegameHook"]
