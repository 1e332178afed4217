"""rsl_rl: `attach(runner, directory)`, then `runner.learn(n)` as before.

These are its items, for `skip` and `load`:

- `policy`: the actor or student, with its observation normaliser.
- `critic`, `teacher`, `optimizer` and so on: every other module and optimizer of the algorithm, under the name of its
  attribute.
- `algorithm`: the adaptive learning rate, update counters, and tensors such as SAC's `log_alpha`.
- `rnd`, `rnd_optimizer`, `rnd_progress`: random network distillation, with its schedule and reward average.
- `replay`: SAC's buffer, which keeps its saved capacity. A save copies only the rows that were written since the last
  one.
- `env`: the env, the last observations, and recurrent hidden states.
- `adjusted`: the rest of the algorithm: a subclass's own buffers and objects, and any number that training has changed.
- `counters`, `statistics`: the iteration, and the logger's running episode statistics.

An env that has `state_dict` and `load_state_dict` is saved through them. Any other is saved by its attributes, apart
from `cfg` and `extras`, if all of them can be stored. Otherwise new episodes start, hidden states are cleared, and
`init_at_random_ep_len` applies again.

With several ranks, each saves its own env, buffer and generators. If you change the script, these rules hold:

- An edited learning rate or env setting holds. PPO then adapts its rate from the new value.
- The algorithm's other hyperparameters always come from the script. So do SAC's rates under the cosine schedule.
- To train a finished run further, raise `n`. It counts from where the runner was before the resume: from 0, or from the
  file that the script gave to `runner.load`.
- A script may call `learn` several times. After a restart, the calls that had finished run no iteration.
"""

from savegame.integrations.rsl_rl._runner import attach

__all__ = ["attach"]
