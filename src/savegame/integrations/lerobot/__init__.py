"""LeRobot: `python -m savegame.integrations.lerobot` trains, and `Logger` serves scripts written for early versions.

Importing this does not import LeRobot.

`--savegame.NAME=VALUE` sets an option of `Checkpointer` or of its `resume`, and is read as YAML. For several processes,
start the module with `torchrun -m`. A step is one batch, also within a gradient accumulation.

At each `--save_freq` and at the end, a background thread writes `pretrained_model/` from the checkpoint. With
`--ema.type` it writes `pretrained_model_ema/` too. The files are those that plain `lerobot-train` writes, so
`lerobot-eval` and `--policy.path` read them. They are never deleted. `--save_checkpoint=false` turns them off, and the
run still resumes.

A step's folder appears whole or not at all, and `last` moves only afterwards. If a kill prevents an export, the next
start writes it. Weights that hold NaN or infinity are not exported. A failed export is a warning, except that the
command exits with an error if the final model is missing.

These are its items, for `skip` and `load`:

- `policy`: the weights and buffers, and the gradients of an accumulation in progress.
- `optimizer`, `scheduler`, `scaler`, `ema`: each if the run has one.
- `accumulation`: the place within a gradient accumulation.
- `preprocessor`, `postprocessor`: the normalisers' statistics.
- `batches`, `eval_batches`: the place in the data, and the generators of the loader's workers.
- `augmentation`: the generator of augmentation on the GPU.

The averages in the first log line after a restart cover only the steps since then. A restart continues the same Trackio
run, and warns of the arguments that differ.

- A larger `--steps` continues a finished run. A schedule that depends on `--steps` takes the new length.
- An edited learning rate or schedule holds, and the rate follows the new schedule from the first step.
- Another `--seed`, `--batch_size`, `--num_workers` or dataset size is refused, because the data could not continue
  where it was. `--savegame.skip=[batches,eval_batches]` reads the data from its beginning instead.
- `--resume=true` is refused, and so is a directory of plain `lerobot-train`. To take over such a run, pass its model as
  `--policy.path` with a new `--output_dir`. The optimizer and the step count then start afresh.
- Sharded training (`--parallelism.dp_shard`) and remote jobs (`--job.target`) are refused.
- With several processes, a save or a signal waits for the end of a gradient accumulation. Choose a `--save_freq` that
  is a multiple of the accumulation's length. A resume from within an accumulation is reported as inexact there.
- A streaming dataset resumes exactly, unless its workers augment images or `--seed` is null. Both are reported as
  inexact.

The `Logger` needs no LeRobot. It writes `models/ID.pt` and `buffers/ID.pkl` with the objects' own `save`, so training
waits for those. `finish` takes no checkpoint, so pass `total`. Without a `state`, a metric that is logged for an
earlier step again has its history cut back to there. W&B is used when `cfg.wandb` has `enable`, `project` and `entity`,
and gets the files as artifacts unless `disable_artifact` is set. A restart in the same `log_dir` continues the same W&B
run.
"""

from savegame.integrations.lerobot._logger import Logger

__all__ = ["Logger"]
