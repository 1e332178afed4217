"""Small rsl_rl training scripts."""

import os
import queue
import signal

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import DistillationRunner, OffPolicyRunner, OnPolicyRunner
from tensordict import TensorDict

from savegame.integrations.rsl_rl import attach
from tests.integrations.forking import kill_self

TOTAL = 9


class Reach(VecEnv):
    """Points that should stay at the origin, seen through noise that is drawn at every look."""

    num_envs, num_actions, max_episode_length, device = 4, 2, 7, "cpu"
    step_dt, unwrapped = 0.02, property(lambda self: self)

    def __init__(self):
        self.cfg = {}
        self.generator = torch.Generator().manual_seed(1)
        self.position = torch.randn(self.num_envs, 2, generator=self.generator)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)

    def get_observations(self):
        return TensorDict({"policy": self.position + 0.1 * torch.randn(self.num_envs, 2)}, batch_size=[self.num_envs])

    def step(self, actions):
        self.position = self.position + 0.1 * actions
        self.episode_length_buf += 1
        rewards, dones = -self.position.norm(dim=1), self.episode_length_buf >= self.max_episode_length
        self.last_view = self.get_observations()  # an attribute that a new env lacks
        self.position[dones] = torch.randn(self.num_envs, 2, generator=self.generator)[dones]
        self.episode_length_buf[dones] = 0
        return self.get_observations(), rewards, dones, {"time_outs": dones, "final_obs": self.last_view}


class Native(Reach):
    """Like a GPU simulator, it holds something that cannot be read."""

    def __init__(self):
        super().__init__()
        self.simulator = queue.SimpleQueue()


class Declared(Native):
    def state_dict(self):
        return {"position": self.position, "lengths": self.episode_length_buf, "random": self.generator.get_state()}

    def load_state_dict(self, state):
        self.position, self.episode_length_buf = state["position"], state["lengths"]
        self.generator.set_state(state["random"])


def network(kind="MLPModel", distribution=None, **more):
    stochastic = {"distribution_cfg": {"class_name": distribution}} if distribution else {}
    return {"class_name": kind, "hidden_dims": [8], "obs_normalization": True, **stochastic, **more}


def ppo(kind="MLPModel", rnd=None, **more):
    algorithm = {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 2, "rnd_cfg": rnd}
    return OnPolicyRunner, {
        "algorithm": algorithm,
        "actor": network(kind, "GaussianDistribution", **more),
        "critic": network(kind, **more),
        "obs_groups": {"actor": ["policy"], "critic": ["policy"], **({"rnd_state": ["policy"]} if rnd else {})},
    }


def curious_ppo():
    sizes = {"num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
    schedule = {"mode": "linear", "initial_step": 0, "final_step": 100, "final_value": 0.0}
    normalised = {"state_normalization": True, "reward_normalization": True}
    return ppo(rnd={"weight": 1.0, "weight_schedule": schedule, **sizes, **normalised})


def sac(capacity=4 * 17):
    sizes = {"num_updates": 3, "batch_size": 8, "num_warmup_transitions": 50, "replay_buffer_capacity": capacity}
    return OffPolicyRunner, {
        "algorithm": {"class_name": "SAC", "num_bins": 11, **sizes},
        "actor": network(distribution="SquashedGaussianDistribution"),
        "critic": network("QMLPModel"),
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
    }


def distillation():
    recurrent = {"rnn_type": "gru", "rnn_hidden_dim": 4}
    return DistillationRunner, {
        "algorithm": {"class_name": "Distillation", "gradient_length": 5},
        "student": network("RNNModel", "GaussianDistribution", **recurrent),
        "teacher": network("RNNModel", "GaussianDistribution", **recurrent),
        "obs_groups": {"student": ["policy"], "teacher": ["policy"]},
    }


SETUPS = {
    "ppo": (ppo, Reach),
    "ppo_lstm": (lambda: ppo("RNNModel", rnn_type="lstm", rnn_hidden_dim=4), Declared),
    "ppo_rnd": (curious_ppo, Reach),
    "sac": (sac, Reach),
    "distillation": (distillation, Reach),
}


def build(setup, env=None, log_dir=None, **options):
    torch.manual_seed(0)
    configure, default = SETUPS[setup]
    runner_class, config = configure(**options)
    env = (env or default)()
    runner = runner_class(env, {"num_steps_per_env": 5, "save_interval": 100, **config}, log_dir)
    runner.logger.git_status_repos = []
    runner.alg.teacher_loaded = True
    return runner


def outcome(runner):
    logged = {name: list(values) for name, values in runner.logger.step_buffers.items()}
    found = [runner.alg.save(), runner.current_learning_iteration, runner.env.position, runner.alg.learning_rate]
    return [*found, logged, runner.logger.tot_timesteps if logged else None]


def train(setup, result, directory=None, *, kill_at=None, terminate=False, calls=(TOTAL,), log_dir=None):
    """Without a directory, savegame has no part in it."""
    runner = build(setup, log_dir=log_dir)
    saver = directory and attach(runner, directory, every=2)

    def stop(runner, iteration, *_):
        if iteration == kill_at:
            saver.checkpointer.wait()  # so that the test knows which checkpoint is the last
            signal.raise_signal(signal.SIGTERM) if terminate else kill_self()

    runner.iteration_callbacks.append(stop)
    for count in calls:
        runner.learn(count, init_at_random_ep_len=True)
    if saver and saver.resumed:
        print("resumed", saver.resumed.step, saver.resumed.exact)
    torch.save(outcome(runner), result)


def train_on_two_ranks(folder, directory=None, *, kill_at=None):
    """rsl_rl's own set-up insists on CUDA. This gives it the same over gloo."""
    child = os.fork()
    rank = int(child == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{folder}/meeting-{os.getpgid(0)}"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)

    def configure(runner):
        runner.gpu_world_size, runner.is_distributed, runner.gpu_global_rank = 2, True, rank
        runner.cfg["multi_gpu"] = {"global_rank": rank, "local_rank": rank, "world_size": 2}

    OnPolicyRunner._configure_multi_gpu = configure
    runner = build("ppo_lstm")
    torch.manual_seed(rank)
    saver = directory and attach(runner, directory, every=2)

    def stop(runner, iteration, *_):
        if iteration == kill_at:
            saver.checkpointer.wait()
            torch.distributed.barrier()
            os.killpg(0, signal.SIGKILL)  # the test server gave this script a process group of its own

    runner.iteration_callbacks.append(stop)
    runner.learn(5)
    torch.save(outcome(runner), f"{folder}/{'resumed' if directory else 'straight'}{rank}.pt")
    torch.distributed.barrier()
