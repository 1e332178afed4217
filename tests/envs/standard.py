"""Factories of Gymnasium's own envs and wrappers, for 0.29 and for 1.x."""

import functools
import os

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from tests.envs.harness import OLD


def short(name, steps=25, **options):
    return functools.partial(gym.make, name, max_episode_steps=steps, **options)


def wrapped(make, *layers):
    return lambda: functools.reduce(lambda env, layer: layer(env), layers, make())


def registered(package):
    return {
        name: short(name)
        for name, spec in gym.registry.items()
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith(f"gymnasium.envs.{package}.")
    }


def stack(env):
    return wrappers.FrameStack(env, 4) if OLD else wrappers.FrameStackObservation(env, 4)


def normalised(env):
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(env))
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


CLASSIC = {
    **registered("classic_control"),
    **registered("toy_text"),
    "another lake in each process": short("FrozenLake-v1", desc=generate_random_map(seed=os.getpid())),
}
MUJOCO = {name: make for name, make in registered("mujoco").items() if name.endswith("-v4" if OLD else "-v5")}

cartpole, pendulum = short("CartPole-v1"), short("Pendulum-v1")
WRAPPERS = {
    "normalised": wrapped(pendulum, wrappers.ClipAction, wrappers.FlattenObservation, normalised),
    "stack": wrapped(cartpole, stack),
    "time": wrapped(cartpole, wrappers.TimeAwareObservation),
    "rescale": wrapped(pendulum, lambda env: wrappers.RescaleAction(env, -1, 1)),
    "autoreset": wrapped(cartpole, wrappers.AutoResetWrapper if OLD else wrappers.Autoreset),
    "twice": wrapped(cartpole, wrappers.NormalizeObservation, stack, wrappers.NormalizeObservation),
}
if not OLD:
    WRAPPERS |= {
        "zero padding": wrapped(cartpole, lambda env: wrappers.FrameStackObservation(env, 3, padding_type="zero")),
        "delay": wrapped(cartpole, lambda env: wrappers.DelayObservation(env, 3)),
        "max and skip": wrapped(pendulum, lambda env: wrappers.MaxAndSkipObservation(env, 3)),
        "sticky": wrapped(pendulum, lambda env: wrappers.StickyAction(env, 0.5, (1, 3))),
        "dicts": wrapped(cartpole, lambda env: wrappers.TimeAwareObservation(env, flatten=False), stack),
    }


def vector(cls, make=None, **options):
    make = make or wrapped(cartpole, normalised)
    return lambda: cls([make, make], **options)


def outside(env):
    kit = wrappers if OLD else wrappers.vector
    return kit.NormalizeReward(kit.NormalizeObservation(kit.RecordEpisodeStatistics(env)))


Sync, Async = gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv
MODES = {"": {}} if OLD else {mode.name: {"autoreset_mode": mode} for mode in gym.vector.AutoresetMode}
SYNC = {
    **{f"sync {name}": vector(Sync, cartpole, **mode) for name, mode in MODES.items()},
    "wrapped": wrapped(vector(Sync, cartpole), outside),
    "no copy": vector(Sync, cartpole, copy=False),
}
if not OLD:
    SYNC |= {
        "native": lambda: gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point"),
        "transformed": wrapped(
            vector(Sync, pendulum),
            wrappers.vector.ClipAction,
            wrappers.vector.FlattenObservation,
            lambda env: wrappers.vector.ClipReward(env, -1, 1),
        ),
    }
ASYNC = {
    **{f"async {name}": vector(Async, cartpole, **mode) for name, mode in MODES.items()},
    **{
        f"piped {name}": vector(Async, cartpole, shared_memory=False, **mode)
        for name, mode in MODES.items()
        if name != "SAME_STEP"
    },
    "wrapped": wrapped(vector(Async, cartpole), outside),
    "Hopper": lambda: Async([wrapped(short("InvertedPendulum-v4"), wrappers.RecordEpisodeStatistics)]),
    "spawned": lambda: Async([cartpole], context="spawn"),
}
