"""Weights in and out: warm starts, other tools' files and ONNX.

In `warm_start`, a run stands for its newest healthy checkpoint. `item` is a dotted path that may lead into a state
dict, and None means the whole source. If there are no weights at the path, it looks for exactly one state dict of that
name at any depth, ignoring case and a `_state_dict` at the end. For the default item it then takes the source's only
state dict, or the model of a Hugging Face or LeRobot folder. Otherwise the error lists the candidates, such as "actor"
for rsl_rl and "model" for DI-engine.

The prefixes that `torch.compile`, DDP, `DataParallel` and FSDP add are ignored. The first rule of `rename` that fits
replaces the start of a name, in whole dotted parts: `{"actor": ""}` drops a prefix, and
`{"layers.*.fc": "blocks.*.linear"}` keeps the layer's number. A rule is suggested only where the names support it, and
parts that fit equally well are offered as choices. A target network is never suggested for an online one.

Weights that are tied in the module stay tied, so loading one of their names loads them all. If the source has different
values for them, the first is loaded and the others count as mismatched.

`resize` copies the gates of an LSTM or GRU one by one. `zero_new_inputs` zeroes the new columns of layers and the new
channels of convolutions, and never a normaliser's statistics or a parameter such as `log_std`.

In JAX, names are the dotted paths in the tree, and `item` defaults to the one place that has the model's names. For an
immutable tree, pass `held = {"policy": tree}` and take the result from there. `resize` knows nothing of gates or heads
that share a kernel, and a torch weight is not transposed.

For an env, these rules hold. If one entry of a dict cannot be loaded at all, no entry is changed.

- Normalisers are Gymnasium's `NormalizeObservation` and `NormalizeReward`, for one env or a vector, Stable-Baselines3's
  `VecNormalize`, and any attribute of a wrapper that has a `mean` and a `var`. They are paired by the attribute's name.
- The source can also be a live env, or the pickle of a `VecNormalize`. Without `item`, savegame searches the items that
  have `env`, `norm` or `rms` in their names.
- If each sub-env has its own normaliser, their statistics are pooled, as if one had seen all the observations.
- If several normalisers differ, as with a training env and an evaluation env or two stacked wrappers, the error lists
  them. Choose one with `item`.
- Freezing a wrapper of your own needs an attribute `update_running_mean` or `training`. Pass `freeze=False` to go on
  training.
- Settings such as `epsilon` and clipping stay as you built the wrapper. Leave out the reward normaliser to see true
  returns.
- Normalisers in worker processes can be read from a checkpoint. To load them, call `warm_start` in the function that
  makes each env.
"""
