"""`savegame report`: a run as one HTML file that works offline.

Metrics, videos, restarts and the costs of deleted checkpoints need a `Logger`. The score plot shows only scores that
were saved with a checkpoint. A metric with more than 400 points is averaged, in a band from each stretch's lowest value
to its highest. The page takes about 5 MB, plus up to 12 videos and 40 MB.

Drift is the norm of a layer's change over that of its old weights, and a change from all zeros counts as 100%. The
report compares up to 40 of the kept checkpoints, so set `keep_every` to see the whole run. The map shows the 60 layers
that moved most. A cell is empty where the layer has NaN, or where its shape differs from that in the newest checkpoint.

Only the tensors of torch modules and JAX's parameters are read, about 64 MiB at a time. The latter are nnx's `Param`s,
and arrays under a name such as `params`. If a run has neither, every floating-point array is used, except those whose
names suggest a replay buffer, an optimizer or an environment. A damaged checkpoint is left out. A warning names it, and
so does the top of the page.

In a folder, runs form a group if their configs are equal apart from seeds, where they ran, and a name that no two runs
share. Runs with no config are grouped by their paths, ignoring the seed and the time. So `ppo/seed1` goes with
`ppo/seed2`. Paths also separate runs that have the same settings and the same seed. Each curve is averaged down to 200
points, and a group's mean is dotted where it covers fewer runs.
"""
