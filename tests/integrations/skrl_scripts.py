"""skrl's stock trainer with tiny agents."""

import os
import signal

import gymnasium as gym
import numpy as np
import torch
from pettingzoo import ParallelEnv
from skrl.agents.torch.dqn import DQN
from skrl.agents.torch.ppo import PPO, PPO_RNN
from skrl.agents.torch.sac import SAC
from skrl.agents.torch.td3 import TD3
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.models.torch import DeterministicMixin, GaussianMixin, Model
from skrl.multi_agents.torch.ippo import IPPO
from skrl.resources.noises.torch import GaussianNoise, OrnsteinUhlenbeckNoise
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.resources.schedulers.torch import KLAdaptiveLR
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed

from savegame.integrations.skrl import attach
from tests.integrations.stopping import stop

TIMESTEPS = 40
SETUPS = ("ppo", "ppo_rnn", "sac", "dqn", "td3_and_ppo", "ippo")


class Net(Model):
    def __init__(self, spaces, outputs=1, takes_actions=False, memory_for=0):
        Model.__init__(self, **spaces)
        self.takes_actions, self.memory_for = takes_actions, memory_for
        self.first = torch.nn.Linear(self.num_observations + takes_actions, 8)
        self.cell = torch.nn.GRUCell(8, 8) if memory_for else None
        self.last = torch.nn.Linear(8, outputs)

    def get_specification(self):
        return {"rnn": {"sequence_length": 1, "sizes": [(1, self.memory_for, 8)]}} if self.memory_for else {}

    def compute(self, inputs, role):
        seen = [inputs["observations"], *([inputs["taken_actions"]] if self.takes_actions else [])]
        hidden = self.first(torch.cat(seen, 1)).tanh()
        if self.cell is None:
            return self.last(hidden), {}
        hidden = self.cell(hidden, inputs["rnn"][0][0])
        return self.last(hidden), {"rnn": [hidden[None]]}


class Value(DeterministicMixin, Net):
    def __init__(self, *arguments, **options):
        Net.__init__(self, *arguments, **options)
        DeterministicMixin.__init__(self)


class Policy(GaussianMixin, Net):
    def __init__(self, *arguments, **options):
        Net.__init__(self, *arguments, **options)
        GaussianMixin.__init__(self)
        self.log_std = torch.nn.Parameter(torch.zeros(1))

    def compute(self, inputs, role):
        mean, more = Net.compute(self, inputs, role)
        return mean, {**more, "log_std": self.log_std}


class Chase(ParallelEnv):
    def __init__(self):
        self.possible_agents, self.state_space = ["cat", "mouse"], gym.spaces.Box(-9, 9, (2,))
        self.observation_spaces = dict.fromkeys(self.possible_agents, self.state_space)
        self.action_spaces = dict.fromkeys(self.possible_agents, gym.spaces.Box(-1, 1, (1,)))
        self.rng = np.random.default_rng(0)

    def state(self):
        return self.places.copy()

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self.places, self.time = list(self.possible_agents), self.rng.random(2, np.float32), 0
        return self._each(self.state()), self._each({})

    def step(self, actions):
        self.places, self.time = self.places + 0.1 * np.concatenate(list(actions.values())), self.time + 1
        self.agents = self.agents if self.time < 7 else []
        gap = abs(float(self.places[0] - self.places[1]))
        return self._each(self.state()), {"cat": -gap, "mouse": gap}, self._each(False), self._each(not self.agents), {}


def make_agent(kind, env, count, rate):
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space, "device": "cpu"}
    cfg = {
        "learning_rate": rate,
        "experiment": {"experiment_name": "own", "write_interval": 8, "checkpoint_interval": 8},
    }
    if kind.startswith("ppo"):
        more = {"memory_for": count if kind == "ppo_rnn" else 0}
        cls, models = (
            PPO_RNN if kind == "ppo_rnn" else PPO,
            {"policy": Policy(spaces, **more), "value": Value(spaces, **more)},
        )
        cfg |= {"rollouts": 8, "learning_epochs": 2, "mini_batches": 2, "learning_rate_scheduler": KLAdaptiveLR}
        for name, size in (("observation", env.observation_space), ("value", 1)):
            cfg[f"{name}_preprocessor"] = RunningStandardScaler
            cfg[f"{name}_preprocessor_kwargs"] = {"size": size, "device": "cpu"}
        return cls(models=models, memory=RandomMemory(memory_size=8, num_envs=count, device="cpu"), cfg=cfg, **spaces)
    cfg |= {"batch_size": 4, "random_timesteps": 6, "learning_starts": 12}
    models = {f"{copy}critic_{n}": Value(spaces, takes_actions=True) for copy in ("", "target_") for n in (1, 2)}
    if kind == "sac":
        cls, models["policy"] = SAC, Policy(spaces)
        cfg["learning_rate_scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR
        cfg["learning_rate_scheduler_kwargs"] = {"T_max": TIMESTEPS}
    elif kind == "td3":
        cls, models["policy"], models["target_policy"] = TD3, Value(spaces), Value(spaces)
        cfg["exploration_noise"], cfg["smooth_regularization_noise"] = OrnsteinUhlenbeckNoise, GaussianNoise
        cfg["exploration_noise_kwargs"] = {"theta": 0.1, "sigma": 0.2, "base_scale": 1, "device": "cpu"}
        cfg["smooth_regularization_noise_kwargs"] = {"mean": 0, "std": 0.1, "device": "cpu"}
    else:
        cls, models = DQN, {name: Value(spaces, 2) for name in ("q_network", "target_q_network")}
        cfg |= {"target_update_interval": 5, "exploration_scheduler": lambda timestep, _: 1 - timestep / TIMESTEPS}
    return cls(models=models, memory=RandomMemory(memory_size=16, num_envs=count, device="cpu"), cfg=cfg, **spaces)


def make_team(env, rate):
    spaces = {"observation_space": env.state_space("cat"), "action_space": env.action_space("cat"), "device": "cpu"}
    cfg = {"rollouts": 8, "learning_epochs": 2, "learning_rate": rate, "learning_rate_scheduler": KLAdaptiveLR}
    for name in ("learning_rate_scheduler", "observation_preprocessor", "state_preprocessor", "value_preprocessor"):
        cfg[f"{name}_kwargs"] = {one: {} for one in env.possible_agents}
    return IPPO(
        possible_agents=env.possible_agents,
        models={name: {"policy": Policy(spaces), "value": Value(spaces)} for name in env.possible_agents},
        memories={name: RandomMemory(memory_size=8, device="cpu") for name in env.possible_agents},
        **{name: getattr(env, name) for name in ("observation_spaces", "state_spaces", "action_spaces")},
        device="cpu",
        cfg=cfg,
    )


def build(setup, rate=3e-3, timesteps=TIMESTEPS, native=False, count=2):
    """SAC and DQN have one env, which the trainer resets. The others have a vector env, or one for several agents."""
    set_seed(0)
    kinds = setup.split("_and_")

    def make():
        return gym.make("CartPole-v1" if setup == "dqn" else "Pendulum-v1", max_episode_steps=7)

    if setup == "ippo":
        env = wrap_env(Chase(), "pettingzoo", verbose=False)
        agents = make_team(env, rate)
    else:
        inner = make() if setup in ("sac", "dqn") else gym.vector.SyncVectorEnv([make] * count * len(kinds))
        if native:
            inner.handle = os.walk(".")
        env = wrap_env(inner, "gymnasium", verbose=False)
        env.action_space.seed(0)
        agents = [make_agent(kind, env, env.num_envs // len(kinds), rate) for kind in kinds]
    cfg = {"timesteps": timesteps, "headless": True, "close_environment_at_exit": False}
    return SequentialTrainer(env=env, agents=agents, cfg=cfg)


def outcome(trainer):
    found = []
    for agent in trainer.agents if isinstance(trainer.agents, list) else [trainer.agents]:
        teams = agent.checkpoint_modules.values() if isinstance(agent, IPPO) else [agent.checkpoint_modules]
        for one in (one for team in teams for one in team.values()):
            found.append(one.param_groups[0]["lr"] if hasattr(one, "param_groups") else dict(one.state_dict()))
        found.append([agent.checkpoint_best_modules["timestep"], agent._cumulative_rewards])
    return [found, np.random.random(), torch.rand(1)]


def train(folder, setup, saving=True, kill_at=None, by=signal.SIGKILL, calls=1, edits=None, **options):
    os.chdir(folder)
    trainer = build(setup, **edits or {})

    def score(trainer):
        if kill_at == saver.checkpointer._step + 1:
            stop(saver, by)

    saver = saving and attach(trainer, "run", every=10, score=score, **options)
    for _ in range(calls):
        trainer.train()
    print(saver and saver.resumed)
    torch.save(outcome(trainer), "resumed.pt" if saving else "straight.pt")
