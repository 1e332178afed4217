"""DI-engine pipelines as its examples write them, in one process."""

import copy
import os
import signal
from pathlib import Path

import gym
import torch
from ding.data import DequeBuffer
from ding.data.buffer.middleware import PriorityExperienceReplay
from ding.envs import BaseEnvManagerV2, DingEnvWrapper
from ding.framework import middleware as stock
from ding.framework import task
from ding.framework.context import OnlineRLContext
from ding.policy import DQNPolicy, PPOPolicy, SACPolicy, TD3Policy
from ding.utils import deep_merge_dicts, read_file, set_pkg_seed
from easydict import EasyDict

from savegame.integrations.ding import CkptSaver
from tests.floor.frozen import frozen, seen, write

SMALL = {"actor_head_hidden_size": 8, "critic_head_hidden_size": 8}
DQN = {
    "model": {"obs_shape": 4, "action_shape": 2, "encoder_hidden_size_list": [8, 8]},
    "learn": {"update_per_collect": 2, "batch_size": 8, "target_update_freq": 5, "learning_rate": 0.01},
    "other": {"eps": {"type": "exp", "start": 0.9, "end": 0.1, "decay": 100}},
}
ALGORITHMS = {
    "dqn": (DQNPolicy, "CartPole-v1", DQN),
    "prioritized dqn": (DQNPolicy, "CartPole-v1", {**DQN, "priority": True, "priority_IS_weight": False}),
    "sac": (
        SACPolicy,
        "Pendulum-v1",
        {
            "model": {"obs_shape": 3, "action_shape": 1, "action_space": "reparameterization", **SMALL},
            "learn": {"update_per_collect": 2, "batch_size": 8, "auto_alpha": True},
        },
    ),
    "td3": (
        TD3Policy,
        "Pendulum-v1",
        {
            "model": {"obs_shape": 3, "action_shape": 1, "action_space": "regression", "twin_critic": True, **SMALL},
            "learn": {"update_per_collect": 2, "batch_size": 8, "actor_update_freq": 5},
        },
    ),
    "ppo": (
        PPOPolicy,
        "CartPole-v1",
        {
            "model": {"obs_shape": 4, "action_shape": 2, "encoder_hidden_size_list": [8, 8], **SMALL},
            "learn": {"epoch_per_collect": 1, "batch_size": 4, "value_norm": True},
        },
    ),
}


def make_policy(algorithm):
    cls, _, settings = ALGORITHMS[algorithm]
    common = {"cuda": False, "collect": {"n_sample": 8, "unroll_len": 1}, "eval": {"evaluator": {"eval_freq": 4}}}
    policy = deep_merge_dicts(deep_merge_dicts(cls.default_config(), common), copy.deepcopy(settings))
    cfg = EasyDict(seed=0, policy=policy, env={"n_evaluator_episode": 1, "stop_value": 1e9})
    set_pkg_seed(0, use_cuda=False)
    return cfg, cls(cfg.policy)


def make_envs(algorithm, count):
    make = lambda: DingEnvWrapper(gym.make(ALGORITHMS[algorithm][1], max_episode_steps=11))  # noqa: E731
    return BaseEnvManagerV2([make] * count, BaseEnvManagerV2.default_config())


def state_of(ctx, policy, buffer, envs):
    found = {name: getattr(ctx, name) for name in ("total_step", *sorted(ctx._kept_keys))}
    found["learned"] = policy.learn_mode.state_dict()
    found["alpha"] = getattr(policy, "_log_alpha", None), getattr(policy, "_alpha", None)
    found["target updates"] = getattr(getattr(policy, "_target_model", None), "_update_count", None)
    found["updates"] = getattr(policy, "_forward_learn_cnt", None)
    if normaliser := getattr(policy, "_running_mean_std", None):
        found["normaliser"] = normaliser._mean, normaliser._var, normaliser._count
    found["buffer"] = [(type(row.data).__name__, dict(sorted(row.data.items())), row.meta) for row in buffer.storage]
    found["priorities"] = [(one.sum_tree.value, one.max_priority, one.pivot) for one in buffer._middleware]
    found["observations"] = None if envs.closed else envs.ready_obs
    return frozen(found)


def train(directory, algorithm="dqn", *, iterations=12, limit=None, stop=None, saver="savegame", **options):
    """`stop` is an iteration and the name of a signal for it. `limit` is the env steps of a termination checker."""
    directory = Path(directory)
    directory.mkdir(exist_ok=True)
    with task.start(ctx=OnlineRLContext()):
        collector_env, evaluator_env = make_envs(algorithm, 2), make_envs(algorithm, 1)
        cfg, policy = make_policy(algorithm)
        buffer = DequeBuffer(size=44)
        if "prioritized" in algorithm:
            buffer.use(PriorityExperienceReplay(buffer, IS_weight=False))

        def watch(ctx):
            seen()[ctx.total_step] = state_of(ctx, policy, buffer, collector_env)
            if stop and ctx.total_step == stop[0]:
                if stop[1] == "SIGKILL":
                    ours.wait()
                os.kill(os.getpid(), getattr(signal, stop[1]))

        def watch_score(ctx):
            seen()[ctx.total_step]["score"] = float(ctx.eval_value)

        task.use(watch)
        task.use(stock.interaction_evaluator(cfg, policy.eval_mode, evaluator_env))
        task.use(watch_score)
        if "dqn" in algorithm:
            task.use(stock.eps_greedy_handler(cfg))
        task.use(stock.StepCollector(cfg, policy.collect_mode, collector_env, 16 if algorithm == "sac" else 0))
        if algorithm == "ppo":
            task.use(stock.gae_estimator(cfg, policy.collect_mode))
            task.use(stock.multistep_trainer(policy.learn_mode))
        else:
            task.use(stock.data_pusher(cfg, buffer))
            task.use(stock.OffPolicyLearner(cfg, policy.learn_mode, buffer))
        ours = (CkptSaver if saver == "savegame" else stock.CkptSaver)(policy, str(directory), train_freq=5, **options)
        task.use(ours)
        if limit:
            task.use(stock.termination_checker(max_env_step=limit))
        task.run(max_step=iterations)
        seen()["end"] = state_of(task.ctx, policy, buffer, collector_env)
    write(seen(), directory)


def open_with_stock_loader(path, algorithm, directory):
    _, policy = make_policy(algorithm)
    policy.learn_mode.load_state_dict(read_file(path))
    assert type(torch.load(path)) is dict
    write(frozen(policy.learn_mode.state_dict()), Path(directory))
