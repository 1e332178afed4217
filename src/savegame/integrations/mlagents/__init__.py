"""Unity ML-Agents: the trainer types savegame_ppo, savegame_sac and savegame_poca, and the model saver they use.

`hyperparameters.savegame` takes `strict`, and any option of `Checkpointer` or its `resume`. A trainer takes a
checkpoint at each `checkpoint_interval`, at the end, and by default every 10 minutes. The score is the mean reward
since the last update. All behaviors are saved at the same moment, except that a `threaded` trainer goes by its own
triggers.

A behavior's checkpoints lie in its folder `savegame/`, and the stock `.pt` and `.onnx` files are written from them. The
ONNX graph is traced on the training thread, and a failed export is only a warning. SAC with `save_replay_buffer` also
writes `last_replay_buffer.hdf5` when it exits.

These are its items, for `skip` and `load`:

- `policy`, `global_step`, `optimizer_NAME`, `module_NAME`: all that the stock saver has.
- `entropy_coefficient`: SAC's entropy coefficient.
- `curiosity_optimizer`, `gail_optimizer`, `rnd_optimizer`, `cloning`: the optimizers of reward signals and of
  behavioral cloning.
- `buffer`: SAC's replay buffer, or the experience that PPO and POCA have gathered for their next update.
- `trainer`: update counters and recent rewards.
- `self_play`: the opponent pool, its ratings, the opponents in play and the swap counters.
- `run`: the lessons, their smoothed rewards, and which team is learning.

These are the effects of the command's flags:

- `--resume`: the newest usable checkpoint is restored, or else `checkpoint.pt`. `init_path` is ignored. Networks that
  do not fit are an error, and nothing is overwritten.
- `--resume`, with `strict: false`: if the networks have changed, the step and the weights that fit are loaded, with a
  warning for the rest. The buffer and the opponent pool start empty.
- `--initialize-from` or `init_path`: the weights that fit are loaded, with a warning for the rest, and the step is 0.
  `init_path` may be a `.pt` file, a savegame run or one checkpoint.
- `--force`: the run starts over. Its old checkpoints move to `savegame-replaced`, and stay there until the next
  `--force`.
- `--inference`: the policy is loaded, and nothing is saved.

As with the stock trainers, the hyperparameters and their schedules come from the config, so an edited `learning_rate`
holds. The rate of a reward signal is the exception. It gets its saved value back, with a warning, unless you set
`settings: script`.

If the env is between episodes at the checkpoint, the run ends as one that never stopped does. Behavioral cloning sees
its demonstrations in another order, and threaded trainers do not repeat themselves.

In a trainer type of your own, return a `SavegameModelSaver` from `create_model_saver`. It covers the first three
entries of the items above. `save_checkpoint` returns before its files are written, and `wait()` and `copy_final_model`
wait for them.
"""

from savegame.integrations.mlagents._saver import SavegameModelSaver

__all__ = ["SavegameModelSaver"]
