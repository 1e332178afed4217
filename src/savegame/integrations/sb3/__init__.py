"""Stable-Baselines3: `model.learn(n, callback=SavegameCallback(directory))`.

These are its items, for `skip` and `load`:

- `policy`: all networks, including the targets.
- `optimizer`, or `actor_optimizer` and `critic_optimizer`: the optimizers. SAC also has `log_ent_coef` and
  `ent_coef_optimizer`.
- `counters`: timesteps, updates, episodes, recent episode statistics, and DQN's exploration rate.
- `replay`: the replay buffer.
- `env`: the envs with all their wrappers, also in workers, and the last observations.
- `normalizer`: `VecNormalize`'s `obs_rms` and `ret_rms`.
- `exploration`, `gsde`, `perturbations`: action noise and the action space's generator, gSDE's matrices, and ARS's
  candidates.
- `adjusted`: the rest of the model: a subclass's own networks and arrays, and any number or list that training has
  changed.
- `callbacks`, `eval_env`: each callback's `n_calls`, the records of the stock callbacks, and the envs of each
  `EvalCallback`.
- `progress`: which `learn` calls have finished, the files written between them, and the numbers that the logger has yet
  to write.

For the stock buffers (plain, dict, n-step and HER), a save copies only the rows that were written since the last one. A
subclass of a buffer is saved with all its attributes, and its changes are found by hashing. HER with
`copy_info_dict=True` stores every info dict at every save, which is slow for a large buffer.

An `EvalCallback` that is given as `evaluation` runs at the first break between rollouts after each multiple of
`eval_freq`, and a run that it has stopped stays stopped until the total changes. The model's hyperparameters and
schedules always come from the script.

With several calls of `learn`, what the code between them changed is saved, so an edit of that code does not hold once
the run is past it. If the env is not restored, the newest transitions in the buffer are marked as cut off. The log of a
`Monitor` in a worker process is not put back. `tensorboard_log` gets a new folder at each start, and `time/iterations`
counts from the restart.
"""

from savegame.integrations.sb3._callback import SavegameCallback

__all__ = ["SavegameCallback"]
