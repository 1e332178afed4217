"""Gymnasium environments and spaces, Stable-Baselines3's vector envs, and the simulators inside them.

Functions, classes, `render_mode`, windows, loggers and locks in an env stay as the script made them. An attribute that
points to a constant, as in `self.task = TASKS[i]`, points to the same one after a resume. What `register` saves of a
wrapper must cover the envs inside it, while a wrapper's `state_dict` need not. A wrapper that the loop made with a new
lambda cannot be built again, nor can a simulator other than MuJoCo.

An `AsyncVectorEnv` with a custom `worker` is inexact, and so is a save that finds a worker dead or a step in flight.
Workers must be able to import savegame.

Of an env that cannot be captured, the normalisers are still restored. An object counts as one if it has a mean and a
variance, or if its class name contains `RunningMean`, `RunningStat` or `Normali`. If a wrapper is itself a normaliser,
its attributes with names like `mean`, `var`, `std` and `count` are restored. For a worker that could not answer, the
checkpoint has the statistics that it gave last.

In a few Atari games, such as Yars' Revenge, the first frame after a resume can have stale pixels, which a frame skip
above 2 never observes. A save while 3-D Tic-Tac-Toe is thinking in the middle of a frame is inexact. Sticky actions are
tracked by a proxy that replaces `env.unwrapped.ale` at the first capture. If the env has been stepped by then, that
capture may try a few frames to find the held action, which changes the screen but not the game.

Wall time in episode statistics continues from its saved value, so it differs between runs. Warp's runtime, kernels and
meshes stay as the script makes them.
"""

from __future__ import annotations

from savegame.state.kinds.base import Kind
from savegame.state.kinds.envs import layers, natives
from savegame.state.kinds.envs.chains import EnvHandler, SpaceHandler

ENV = EnvHandler()
SPACE = SpaceHandler()  # an env may change its spaces of goals as a run goes, so there all their attributes are saved


def kind_of(cls: type) -> Kind | None:
    if layers.is_env_class(cls):
        return ENV
    return SPACE if layers.is_space_class(cls) else natives.kind_of(cls)
