"""Lightning: `Trainer(callbacks=[SavegameCallback(directory)])`, then `fit` as before.

For the package `pytorch_lightning`, import that before the callback. A signal lets the batch finish, and any validation
that follows it.

These are its items, for `skip` and `load`:

- `model`: the `LightningModule`, with pending gradients and the attributes that training changed.
- `optimizer`, `scheduler`, `optimizer_2`, ...: also parameter groups that fine-tuning has added.
- `train_data`, `val_data`: each loader's position, generators and workers, as for `Batches`.
- `progress`, `position`: the loops' counters, whether training was told to stop, and the accumulation, clipping and
  validation period if a hook changed them.
- `metrics`: what `self.log` has gathered in the epoch, which schedulers and early stopping read.
- `callbacks`: the `state_dict` of each callback that has one.
- a callback's class name: the attributes of one that has none. If you add such a callback to a run, name it in
  `allow_new`.
- `plugins`: the `state_dict` of the data module and of the precision plugin.
- `datamodule`: the data module's generators, and those of its numbers that training changed.

Everything up to `on_train_start` runs as on a new run, the sanity check included, and then the checkpoint is restored.
For a checkpoint from within an epoch, `on_train_epoch_start` is then called again, with the random numbers that it had.
That sets the dataset up for the epoch. A second restore undoes what it did to the saved items, so such a checkpoint is
read twice.

If a script calls `fit` again with the same model and callback, Lightning makes new optimizers. So each further call is
a run of its own, in `NAME-fit2`, `NAME-fit3` and so on, and a restart passes through the finished ones. With a `Mirror`
or a `Logger`, give each call its own callback and directory.

After a larger `max_epochs` or `max_steps`, training goes on with a new epoch. To go on after early stopping or
`max_time`, pass `skip=["progress.trainer"]`. Besides those of `Batches`, the report can name these gaps:

- `dataset_reads_the_model`: a stream, or a dataset in workers, holds a method or an attribute of the module, such as
  its replay buffer. Pass `mid_epoch=False`.
- `batch_read_ahead`: a loader with no length gives batches of a class of your own. Lightning has read one ahead, and
  that one is lost. Use dicts, lists and tuples of tensors.
- `not_a_DataLoader`: the batches come from another iterable than a `DataLoader`, a list or a range. As many as it had
  given are dropped.
- `optimizer_replaced`: a hook has given the trainer another optimizer or scheduler. Only those from
  `configure_optimizers` are saved.
- `validation_by_the_clock`: `val_check_interval` is a duration.
- `reduced_over_a_process_group`: a metric is logged with `sync_dist_group`. Its running value starts again.
- an attribute of `model`: the module keeps a `DataLoader` in an attribute. Return it from `train_dataloader` without
  keeping it.

Parameter groups that training added are looked up in the run's own directory. So `start_from` refuses a run that has
some, and so does the first start after a fetch from a mirror.
"""

from savegame.integrations.lightning._callback import SavegameCallback

__all__ = ["SavegameCallback"]
