"""Before Gymnasium 1.0, a normaliser has no switch that freezes it."""

import gymnasium as gym
import numpy as np

import savegame


def test_they_are_frozen_all_the_same(tmp_path):
    envs = gym.wrappers.NormalizeObservation(gym.vector.SyncVectorEnv([lambda: gym.make("Pendulum-v1")] * 4))
    envs.reset(seed=0)
    with savegame.Checkpointer(tmp_path, {"envs": envs}) as ckpt:
        ckpt.save(1)
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    savegame.warm_start(env, tmp_path)
    env.reset(seed=1)
    env.step(np.zeros(1, np.float32))
    assert env.obs_rms.count == envs.obs_rms.count and np.array_equal(env.obs_rms.mean, envs.obs_rms.mean)
