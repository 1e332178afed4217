"""Simulators whose state cannot be read. Their calls are recorded in a *journal*, and a resume replays them.

Attributes that you assign to the env are recorded too, and so are your draws from its generators and from the global
ones of Python and NumPy. A subclass of a known simulator needs its whole history. `max_replay` limits the sum for all
the envs of a process, and past it the histories are dropped with a warning. EnvPool and `AtariVectorEnv` have no
episodes of their own, so without their history nothing is replayed.
"""
