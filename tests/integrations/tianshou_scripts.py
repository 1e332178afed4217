"""Tianshou's trainers, by their own `run()` and by the recipe of the docs."""

import os

os.environ["NUMBA_DISABLE_JIT"] = "1"  # or each run compiles for twenty seconds

import gymnasium as gym
import numpy as np
import torch
from tianshou import algorithm as algorithms
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, SubprocVectorEnv, VectorEnvNormObs
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils import TensorboardLogger
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from torch.utils.tensorboard import SummaryWriter

import savegame
from tests.integrations.forking import kill_self

EPOCHS = 4


def dqn(space, rate):
    net = Net(state_shape=4, action_shape=2, hidden_sizes=[8])
    policy = DiscreteQLearningPolicy(model=net, action_space=space, eps_training=0.3)
    return algorithms.DQN(
        policy=policy, optim=AdamOptimizerFactory(lr=rate), target_update_freq=7, n_step_return_horizon=2
    )


def ppo(space, rate):
    body = Net(state_shape=4, hidden_sizes=[8])
    policy = DiscreteActorPolicy(actor=DiscreteActor(preprocess_net=body, action_shape=2), action_space=space)
    optim = AdamOptimizerFactory(lr=rate).with_lr_scheduler_factory(LRSchedulerFactoryLinear(2 * EPOCHS, 40, 20))
    return algorithms.PPO(policy=policy, critic=DiscreteCritic(preprocess_net=body), optim=optim, return_scaling=True)


def sac(space, rate):
    actor = ContinuousActorProbabilistic(
        preprocess_net=Net(state_shape=3, hidden_sizes=[8]), action_shape=1, unbounded=True
    )
    critic = ContinuousCritic(preprocess_net=Net(state_shape=3, action_shape=1, hidden_sizes=[8], concat=True))
    optim = AdamOptimizerFactory(lr=rate)
    policy = SACPolicy(actor=actor, action_space=space)
    return algorithms.SAC(
        policy=policy, policy_optim=optim, critic=critic, critic_optim=optim, alpha=AutoAlpha(-1, 0.0, optim)
    )


def build(kind, rate, vector):
    np.random.seed(0)
    torch.manual_seed(0)
    name = "Pendulum-v1" if kind == "sac" else "CartPole-v1"
    envs, test_envs = (vector([lambda: gym.make(name, max_episode_steps=15)] * 2) for _ in range(2))
    if kind == "ppo":
        envs, test_envs = VectorEnvNormObs(envs), VectorEnvNormObs(test_envs, update_obs_rms=False)
        test_envs.set_obs_rms(envs.get_obs_rms())
    envs.seed(0)
    test_envs.seed(10)
    algorithm = globals()[kind](gym.make(name).action_space, rate)
    buffer = PrioritizedVectorReplayBuffer(100, 2, alpha=0.6, beta=0.4) if kind == "dqn" else VectorReplayBuffer(100, 2)
    params = (OnPolicyTrainerParams if kind == "ppo" else OffPolicyTrainerParams)(
        training_collector=Collector(algorithm, envs, buffer, exploration_noise=True),
        test_collector=Collector(algorithm, test_envs),
        test_step_num_episodes=2,
        max_epochs=EPOCHS,
        epoch_num_steps=40,
        collection_step_num_env_steps=20,
        batch_size=8,
        logger=TensorboardLogger(SummaryWriter("board")),
        show_progress=False,
        **({} if kind == "ppo" else {"update_step_num_gradient_steps_per_sample": 0.2}),
    )
    return algorithm.create_trainer(params)


def keep(trainer, name):
    weights = {name: one.detach() for name, one in trainer.algorithm.named_parameters()}
    torch.save([weights, trainer.params.training_collector.collect_step, float(trainer._best_score)], name)


def straight(folder, kind, rate=0.01, workers=False):
    os.chdir(folder)
    trainer = build(kind, rate, SubprocVectorEnv if workers else DummyVectorEnv)
    trainer.run()
    keep(trainer, "straight.pt")
    print("rate", trainer.algorithm._optimizers[0]._optim.param_groups[0]["lr"])


def train(folder, kind, kill_at=None, rate=0.01, workers=False, **options):
    os.chdir(folder)
    trainer = build(kind, rate, SubprocVectorEnv if workers else DummyVectorEnv)
    trainer.reset()
    envs = trainer.params.training_collector.env
    pids = workers and [worker.process.pid for worker in envs.workers]
    algorithm = trainer.algorithm
    optimizers = [one._optim for one in algorithm._optimizers]
    state = {"algorithm": algorithm, "optimizers": optimizers, "schedulers": algorithm.lr_schedulers}
    loop = savegame.resumable(range(EPOCHS), "run", state=state, every=1, exclude=["pids"], **options)
    for epoch in loop:
        if epoch == kill_at:
            loop.checkpointer.wait()
            kill_self()
        trainer.execute_epoch()
        if trainer._stop_fn_flag:
            break
    print(loop.resumed)
    print("pids", [worker.process.pid for worker in envs.workers] == pids if workers else None)
    print("rate", algorithm._optimizers[0]._optim.param_groups[0]["lr"])
    keep(trainer, "resumed.pt")
