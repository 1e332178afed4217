"""rl_games' stock runner on tiny configs. The envs are in this process, since its own vector env needs Ray."""

import os
import signal

import gymnasium as gym
import numpy as np
import torch
from rl_games.common import env_configurations, vecenv
from rl_games.common.algo_observer import DefaultAlgoObserver
from rl_games.common.ivecenv import IVecEnv
from rl_games.torch_runner import Runner

from savegame.integrations.rl_games import attach
from tests.integrations.stopping import run_two_ranks, stop

EPOCHS = 7
SETUPS = ("adaptive", "discrete_linear", "lstm_central_value", "sac")


class Envs(IVecEnv):
    def __init__(self, _, count, name, seed, states=False, native=False):
        self.envs = gym.vector.SyncVectorEnv([lambda: gym.make(name, max_episode_steps=11)] * count)
        self.first_seed, self.states, self.level = seed, states, 0
        self.handle = os.walk(".") if native else None

    def _seen(self, obs):
        return {"obs": obs, "states": obs * 2} if self.states else obs

    def reset(self):
        seed, self.first_seed = self.first_seed, None
        return self._seen(self.envs.reset(seed=seed)[0])

    def step(self, actions):
        obs, rewards, terminated, truncated, _ = self.envs.step(actions)
        self.level += 1
        return self._seen(obs), rewards, terminated | truncated, {"time_outs": truncated}

    def get_env_info(self):
        return {"observation_space": self.envs.single_observation_space, "action_space": self.envs.single_action_space}

    def get_env_state(self):
        return {"level": self.level}

    def set_env_state(self, state):
        self.given = state


vecenv.register("LOCAL", Envs)
env_configurations.register("local", {"vecenv_type": "LOCAL"})


class Watcher(DefaultAlgoObserver):
    """It has state of its own, and stops the run at the end of an epoch."""

    def __init__(self, act):
        self.act, self.epochs = act, 0

    def after_print_stats(self, frame, epoch_num, total_time):
        self.epochs += 1
        self.act(epoch_num)


def parameters(setup, **edits):
    default = {"name": "default"}
    mlp = {"units": [8], "activation": "elu", "initializer": default}
    continuous = {
        **{"mu_activation": "None", "sigma_activation": "None", "mu_init": default, "fixed_sigma": True},
        "sigma_init": {"name": "const_initializer", "val": 0},
    }
    network = {"name": "actor_critic", "separate": False, "mlp": mlp, "space": {"continuous": continuous}}
    algo, model = "a2c_continuous", "continuous_a2c_logstd"
    config = {
        **{"name": "tiny", "env_name": "local", "env_config": {"name": "Pendulum-v1"}, "num_actors": 2},
        **{"device": "cpu", "torch_compile": False, "print_stats": False, "reward_shaper": {"scale_value": 0.1}},
        **{"max_epochs": EPOCHS, "save_best_after": 1, "normalize_input": True, "normalize_value": True},
        **{"normalize_advantage": True, "gamma": 0.99, "tau": 0.95, "learning_rate": 1e-3, "lr_schedule": "adaptive"},
        **{"kl_threshold": 0.001, "grad_norm": 1.0, "truncate_grads": True, "entropy_coef": 0.01, "e_clip": 0.2},
        **{"horizon_length": 8, "minibatch_size": 8, "mini_epochs": 2, "critic_coef": 1, "clip_value": True},
        "bounds_loss_coef": 0.001,
    }
    if setup == "discrete_linear":
        algo, model, network["space"] = "a2c_discrete", "discrete_a2c", {"discrete": {}}
        config |= {"env_config": {"name": "CartPole-v1"}, "lr_schedule": "linear", "schedule_entropy": True}
        config |= {"epochs_between_resets": 3}
    if setup == "lstm_central_value":
        network["rnn"] = {"name": "lstm", "units": 4, "layers": 1}
        critic = {"name": "actor_critic", "central_value": True, "mlp": mlp, "rnn": network["rnn"]}
        config["env_config"]["states"] = config["torch_compile"] = True
        config["central_value_config"] = {
            **{"network": critic, "minibatch_size": 8, "mini_epochs": 2, "learning_rate": 1e-3},
            **{"lr_schedule": "linear", "clip_value": True, "normalize_input": True},
        }
    if setup == "sac":
        algo, model = "sac", "soft_actor_critic"
        network = {"name": model, "separate": True, "mlp": mlp, "space": {"continuous": {}}, "log_std_bounds": [-5, 2]}
        config |= {"num_steps_per_episode": 5, "num_warmup_steps": 3, "replay_buffer_size": 36, "batch_size": 8}
        config["policy_frequency"] = 1
        config |= {
            "init_alpha": 1,
            "learnable_temperature": True,
            "actor_lr": 1e-2,
            "critic_lr": 1e-2,
            "alpha_lr": 0.01,
        }
    found = {"seed": 1, "torch_threads": 1, "algo": {"name": algo}, "model": {"name": model}, "network": network}
    return {"params": {**found, "config": config | edits}}


def outcome(agent, result):
    networks = [agent.model, getattr(agent, "central_value_net", agent.model)]
    weights = [list(one.state_dict().values()) for one in networks]
    rates = [one.param_groups[0]["lr"] for one in vars(agent).values() if isinstance(one, torch.optim.Optimizer)]
    counts = [agent.frame, agent.algo_observer.epochs, float(result[0]), result[1]]
    return [weights, rates, counts, agent.game_rewards.mean, np.random.random(), torch.rand(1)]


def train(folder, setup, saving=True, kill_at=None, by=signal.SIGKILL, edits=None, rank=None, **options):
    os.chdir(folder)
    torch.compiler.set_stance("force_eager")  # the wrapper of torch.compile, without the minutes that it takes
    watcher = Watcher(lambda epoch: epoch == kill_at and stop(saver, by))
    runner = Runner(watcher)
    runner.load(parameters(setup, **edits or {}))
    saver = saving and attach(runner, "run", every=2, **options)
    create, results = runner.algo_factory.create, []

    def noting_the_result(*names, **more):
        agent = create(*names, **more)
        if rank is not None:  # its own set-up of ranks insists on CUDA
            agent.multi_gpu, agent.world_size, agent.global_rank = True, 2, rank
            torch.cuda.set_device = lambda _: None
            torch.manual_seed(rank)
        train = agent.train
        agent.train = lambda: results.append(train())
        return agent

    runner.algo_factory.create = noting_the_result
    runner.run({"train": True})
    agent = watcher.algo
    print(saver and saver.resumed, "\ngiven", getattr(agent.vec_env, "given", None))
    torch.save(outcome(agent, results[0]), f"{'resumed' if saving else 'straight'}{rank or ''}.pt")


def train_on_two_ranks(folder, **options):
    run_two_ranks(folder, lambda rank: train(folder, "adaptive", rank=rank, **options))
