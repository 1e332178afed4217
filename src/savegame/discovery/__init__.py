"""Finds which variables of a running loop are state: `resumable` and `savegame run`.

`resumable` refuses `enumerate(resumable(...))`. `total` defaults to the number of items. The item `resumable` is
savegame's own.

A loop may go over a file, plain or compressed, also through `csv` or a generator. `os.scandir`,
`glob.iglob` and `Path.glob` are listed whole as the loop starts. Of an iterator whose position cannot be saved, such as
a pipe or `os.walk`, a restart drops as many items as were taken, and that is a gap. If a script resumes by itself with
`range(start, stop)`, the loop goes on from savegame's checkpoint.

Constants, arguments and configs stay the script's unless training changes them. A config is an `argparse.Namespace`, an
OmegaConf config, or a dict or dataclass of plain values with a name such as `args`, `cfg` or `TrainConfig`. One that
nests deeper than 8 levels is saved as state. If a config differs from the last start, there is a warning and an entry
in `resumed.changed`. For this comparison a checkpoint stores the numbers of the start, and digests of its texts.
Another seed or another program is refused.

Under `savegame run`, each chosen loop that starts outside another is a phase of the run. So offline and then online
training are two phases, and `for seed in seeds: train(seed)` is one. If the source leaves open whether a loop trains,
its variables decide as it starts: `simulate(agent)` is a phase with an agent that learns, and not with a random one.

A loop in another thread or process, or under `jit`, is never a phase. A script that ends without a phase says that
nothing was saved. Give `--loop` if yours takes no gradients and another in the program does, as when a flag chooses
tabular Q-learning over a DQN with its own loop.

Under Hydra's `--multirun`, a restart passes the finished jobs' loops by and continues the interrupted one. With
`resumable`, give each job a directory of its own, and use `hydra.utils.to_absolute_path` if Hydra changes the working
directory.

Steps count the passes of the outermost loop, and inner loops run untouched until a save is due. To save after so many
passes of an inner loop, wrap that in `resumable` too, with the same directory.

A save inside a pass is never less exact than one at its end. Where it would be, savegame waits for a loop further out,
and warns after three seconds. That happens in these places:

- While a graph awaits its backward pass, as in REINFORCE's episode, or while a file or a lock that the pass opened is
  in use.
- In a comprehension, an `except` or a `finally`, or a call that is part of a larger expression.
- In a `with` of a library, other than tqdm and torch's `no_grad`, `autocast` and the like.
- Inside a loop that has both `else` and `break`. Under `resumable`, also inside one that has a `return`.
- With several ranks, and off the main thread.

You may edit the script between starts. If the place of the save is gone, or now needs another variable, that pass
begins again and the resume is inexact.

Nothing can see into a CUDA graph, so for a loop that replays one, all variables of the loop's function and module are
saved.
"""
