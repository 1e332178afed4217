"""Callbacks for Hugging Face transformers: one for the stock `Trainer`, and one for RL trainers with an env.

`SavegameCallback` needs the trainer, because a plain callback cannot make it skip the data that it has seen. It moves
itself to the front of the callbacks, so that the others see the restored state. If one of yours acts as training or an
epoch begins, the checkpoint is restored once more after that. A step is saved after its logging and
evaluation. `load_best_model_at_end` needs the Trainer's own checkpoints, and savegame's final one still holds the last
weights. To go on after early stopping, raise the patience.

These are its items, for `skip` and `load`:

- `ref_model`: TRL's reference model, if it moves or is sharded.
- `model`, `optimizer`, `lr_scheduler`: their states. Under fp16 there is also a `scaler`.
- `trainer_state`: the step, the epoch, tokens, FLOs and the best metric.
- `callbacks`: the attributes that other callbacks export, such as early stopping's count.
- `process`: for each rank, the log history and what it takes to rebuild the next batches.

With several ranks, each saves an unsharded module's buffers in an item `NAME_buffers`, which `from_pretrained` and
`warm_start` do not see. Such a run resumes on any number of ranks from two up, but not in one process.

A reference model of TRL that moves or is sharded is the item `ref_model`. On another number of ranks, TRL generates its
completions anew. The resume is reported as inexact in these cases:

- You use `dataloader_persistent_workers` with an `IterableDataset`, or after the Trainer has evaluated.
- You use workers with `dataloader_in_order=False`, with `dispatch_batches` over an indexed dataset, or in a loader of
  your own that accelerate has not prepared.
- You use workers, and have changed their number, the batch size or the dataset's length. This lasts until the next
  epoch.
- You use `ignore_data_skip` or vLLM, or have edited the sampler.
- The dataset gives other batches when it is read again, as one does that uses a count of its reads.

One batch is loaded again at a resume, so a list to which the dataset appends as it is read gets those entries twice.

`ModelSaveCallback` keeps its checkpoints in `save_dir/savegame`. From those it writes `last.pt`, `model_step_NNNNNN.pt`
and the same names as ONNX in `exported/`, with rank 0's values under the keys that GR00T's own callback writes. Nothing
is saved while `env.is_evaluating`. The step at which training stops is on the disk before `on_step_end` returns, so the
script may end with `os._exit`. The export calls the policy with `get_example_obs(env)`, and is not tried again if the
first one fails.

These are its items, for `skip` and `load`:

- `policy`, `value_model`, `disc_model`: each child of the model, under its name.
- `optimizer`, `lr_scheduler`, `args`: their states, and the adaptive learning rate.
- `trainer_state`: for each rank, every attribute but the log history and the configured limits.
- `env`: for each rank, `env.get_env_state_dict()`.

If the trainer has loaded a file whose step has a checkpoint, that checkpoint is restored. After a file of any other
step, the run goes on from what was loaded. An edited learning rate gets its saved value back, with a warning. To have
the edit hold, pass `settings: script`, and do not let the trainer load a file, because it takes the rate from there.

- A GPU simulator's episodes are not in `get_env_state_dict()`, so the report always marks `env` as inexact. If your
  env's state dict is complete, the resumed run ends with the same weights.
- `gear_sonic` checks for the end only after a step, so a finished run that you restart trains one more step.
"""

from savegame.integrations.transformers._model_save import ModelSaveCallback
from savegame.integrations.transformers._trainer import SavegameCallback

__all__ = ["ModelSaveCallback", "SavegameCallback"]
