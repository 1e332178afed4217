"""DI-engine: `CkptSaver` middleware that also resumes the task pipeline.

Making a `CkptSaver` wraps `task.run`. Wherever the saver is in the pipeline, it takes checkpoints after an iteration's
backward pass, and saves the best policy straight after the evaluator. If a loop of your own calls `saver(ctx)`, both
happen at that call, and the first call resumes.

These lie under `save_dir/ckpt`:

- `iteration_{n}.pth.tar`: with `train_freq`, the policy at iteration 0, and whenever that many iterations have passed
  since the last file.
- `eval.pth.tar`: the weights that got the best `ctx.eval_value` of the whole run.
- `final.pth.tar`: with `save_finish`, the policy at `task.finish`, or when `max_step` ends the task.
- `savegame/`: the checkpoints from which a run continues.
- `savegame-best/`: the policy at its best evaluations. `keep_best` and `mode` apply here, and your `listeners` do not.

The saver finds buffers, env managers and reward models in the task's middleware. Name any other state of your own
middleware in `state`. These are its items, for `skip` and `load`:

- `model`, `target_model`, `optimizer` and so on: the entries of `learn_mode.state_dict()`.
- `policy_NAME`: the policy's other networks, optimizers and schedulers.
- `policy_attributes`: its tensors and normalisers, and the numbers that training has changed, such as SAC's alpha or a
  target's update count.
- `progress`: `ctx.total_step`, and the keys that the context keeps, such as `env_step` and `train_iter`.
- `buffer`: a `DequeBuffer`, with its priorities. A second one is `buffer_2`.
- `env`: a `BaseEnvManager` and its simulators. A second one is `env_2`.
- `reward_model`: its networks, optimizers and normalisers.
- `middleware`: episode ids, and the counts of `use_time_check`.

If you change the script, these rules hold:

- An edited learning rate or schedule holds. The policy's other numbers come from the script, unless training has
  changed them.
- If `max_step` or a `termination_checker` ended the run, raise that limit to go on.
- If `stop_value` or other middleware ended it, a restart does nothing, unless you pass `skip=["progress.finished_by"]`.

The report does not mention these limits:

- In async mode, the best policy is taken at the end of the iteration.
- With several roles, the learner writes the checkpoints and the evaluator writes the best policy. Other roles save and
  restore nothing.
- With `multi_gpu`, use the saver on rank 0 only. It saves there, and refuses to resume.
"""

from savegame.integrations.ding._saver import CkptSaver

__all__ = ["CkptSaver"]
