"""Small Stable-Baselines3 training scripts."""

import os
import queue
import signal

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import ARS, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, SimpleMultiObsEnv
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from savegame.integrations.sb3 import SavegameCallback
from tests.integrations.forking import kill_self

TOTAL = 192
SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 3, "device": "cpu"}


def small():
    return {**SMALL, "policy_kwargs": dict(SMALL["policy_kwargs"])}


def off(**options):
    return {"learning_starts": 40, "batch_size": 8, "buffer_size": 100, "train_freq": 4, **small(), **options}


def on(**options):
    return {"n_steps": 8, "batch_size": 8, "n_epochs": 1, **small(), **options}


def pendulums(count=1, length=13, **options):
    return make_vec_env("Pendulum-v1", count, env_kwargs={"max_episode_steps": length}, **options)


def in_workers(count):
    return pendulums(count, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})


class Opaque(gym.Wrapper):
    """Holds something native, like a simulator that cannot be captured."""

    def __init__(self, env):
        super().__init__(env)
        self.handle = queue.SimpleQueue()


def grid():
    np.random.seed(0)  # it draws its observations when it is made
    return SimpleMultiObsEnv(random_start=True)


SETUPS = {
    "dqn": lambda: DQN("MlpPolicy", "CartPole-v1", target_update_interval=21, exploration_fraction=0.9, **off()),
    "dqn_compact": lambda: DQN(
        "MlpPolicy",
        VecFrameStack(make_vec_env("CartPole-v1", 2), 3),
        **off(optimize_memory_usage=True, replay_buffer_kwargs={"handle_timeout_termination": False}),
    ),
    "dqn_her": lambda: DQN(
        "MultiInputPolicy",
        BitFlippingEnv(n_bits=5, max_steps=7),
        **off(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs={"copy_info_dict": True}),
    ),
    "sac": lambda: SAC("MlpPolicy", VecNormalize(pendulums(2)), **off(n_steps=3)),
    "sac_gsde": lambda: SAC("MlpPolicy", pendulums(), **off(use_sde=True, use_sde_at_warmup=True)),
    "sac_her": lambda: SAC(
        "MultiInputPolicy",
        BitFlippingEnv(n_bits=5, max_steps=7, continuous=True),
        **off(replay_buffer_class=HerReplayBuffer, train_freq=(1, "episode")),
    ),
    "td3": lambda: TD3(
        "MlpPolicy", pendulums(2), **off(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)))
    ),
    "td3_mujoco": lambda: TD3("MlpPolicy", "Hopper-v5", **off(action_noise=NormalActionNoise(np.zeros(3), np.ones(3)))),
    "ppo": lambda: PPO("MlpPolicy", VecNormalize(pendulums(2)), learning_rate=lambda left: left * 1e-2, **on()),
    "ppo_gsde_workers": lambda: PPO("MlpPolicy", VecNormalize(VecMonitor(in_workers(2))), **on(use_sde=True)),
    "ppo_dict": lambda: PPO("MultiInputPolicy", grid(), **on(n_steps=16)),
    "a2c": lambda: A2C("MlpPolicy", VecFrameStack(make_vec_env("CartPole-v1", 2), 2), n_steps=4, **small()),
    "ars": lambda: ARS(
        "MlpPolicy", VecNormalize(pendulums(length=4)), n_delta=2, delta_std=lambda left: left, **small()
    ),
    "recurrent": lambda: RecurrentPPO(
        "MlpLstmPolicy", pendulums(2), **on(policy_kwargs={"net_arch": [], "lstm_hidden_size": 4})
    ),
    "dqn_opaque": lambda: DQN("MlpPolicy", Opaque(gym.make("CartPole-v1")), **off()),
}


class At(BaseCallback):
    """Does something in mid-rollout, at the first timestep that reaches `step`."""

    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def _on_step(self):
        if self.step is None or not 0 <= self.num_timesteps - self.step < self.model.n_envs:
            return True
        return self.action() is not False


def evaluator(**options):
    return EvalCallback(pendulums(seed=9), n_eval_episodes=1, verbose=0, **{"eval_freq": 20, **options})


def outcome(model):
    """Everything that should be equal at the end, read without savegame."""
    found = {"parameters": model.get_parameters(), "steps": model.num_timesteps, "obs": model._last_obs}
    found["episodes"] = [(one["r"], one["l"]) for one in model.ep_info_buffer]
    if buffer := getattr(model, "replay_buffer", None):
        found["replay"] = [buffer.observations, buffer.actions, buffer.rewards, buffer.dones, buffer.pos, buffer.full]
    if normalizer := model.get_vec_normalize_env():
        found["normalizer"] = [vars(normalizer.obs_rms), vars(normalizer.ret_rms), normalizer.returns]
    return {**found, "entropy": getattr(model, "log_ent_coef", None)}


def train(setup, result, directory=None, *, kill_at=None, how="SIGKILL", totals=(TOTAL,), reset=True, evaluate=False):
    """Without a directory, savegame has no part in it."""
    model = SETUPS[setup]()
    saver = None

    def stop():
        saver.checkpointer.wait()  # so that the test knows which checkpoint is the last
        kill_self() if how == "SIGKILL" else os.killpg(os.getpid(), getattr(signal, how))

    killer, evaluation = At(kill_at, stop), evaluator() if evaluate else None
    for total in totals:
        saver = directory and SavegameCallback(directory, every=32, evaluation=evaluation)
        model.learn(total, callback=[saver, killer] if saver else None, reset_num_timesteps=reset)
        if saver and saver.resumed:
            print("resumed", saver.resumed.step, saver.resumed.exact)
    torch.save({**outcome(model), "evaluation": evaluation and evaluation.best_mean_reward}, result)


def crash_then_terminate(directory):
    try:
        SETUPS["dqn"]().learn(TOTAL, callback=[SavegameCallback(directory), At(10, lambda: 1 / 0)])
    except ZeroDivisionError:
        signal.raise_signal(signal.SIGTERM)
