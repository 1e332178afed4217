"""Small TorchRL training scripts."""

import copy
import functools
import queue
import signal

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import data, envs, modules, objectives, trainers
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.trainers.algorithms import DQNTrainer, PPOTrainer, SACTrainer

from savegame.integrations.torchrl import PolicyCheckpointHook, SavegameHook
from tests.integrations.forking import kill_self

BATCH, TOTAL = 12, 108
QUIET = {"frame_skip": 1, "progress_bar": False}


class Drift(envs.EnvBase):
    """An env of the user's own, with its state in plain attributes."""

    def __init__(self):
        super().__init__()
        self.observation_spec = data.Composite(observation=data.Unbounded((3,)))
        self.action_spec = data.Bounded(-1.0, 1.0, (1,))
        self.reward_spec = data.Unbounded((1,))
        self.generator, self.position, self.age = torch.Generator(), torch.zeros(3), 0

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _reset(self, tensordict):
        self.position, self.age = torch.randn(3, generator=self.generator), 0
        return TensorDict(observation=self.position.clone())

    def _step(self, tensordict):
        self.position, self.age = self.position + tensordict["action"], self.age + 1
        done = torch.tensor([self.age >= 7])
        return TensorDict(observation=self.position.clone(), reward=-self.position[:1].abs(), done=done)


class Native(Drift):
    def __init__(self):
        super().__init__()
        self.simulator = queue.SimpleQueue()


def pendulum():
    return envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.StepCounter(7))


def collect(env, policy, **options):
    env.set_seed(1)
    return Collector(env, policy, frames_per_batch=BATCH, **{"total_frames": -1, **options})


def buffer(storage, **options):
    return data.TensorDictReplayBuffer(storage=storage, batch_size=5, **options)


def q_learning(env):
    width = env.observation_spec["observation"].shape[-1]
    value = modules.QValueActor(modules.MLP(width, 2, num_cells=[8]), in_keys=["observation"], spec=env.action_spec)
    greedy = modules.EGreedyModule(env.action_spec, annealing_num_steps=100)
    loss = objectives.DQNLoss(value, action_space=env.action_spec, delay_value=True)
    updater = objectives.HardUpdate(loss, value_network_update_interval=4)
    return TensorDictSequential(value, greedy), greedy, loss, updater


def by_hand(total, storage=None, collector_frames=-1, **_):
    """The plain Trainer with hooks of each sort."""
    stack = envs.CatFrames(2, dim=-1, in_keys=["observation"])
    env = envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.Compose(envs.TrajCounter(), stack, envs.RewardSum()))
    policy, greedy, loss, updater = q_learning(env)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    trainer = trainers.Trainer(
        collector=collect(env, policy, init_random_frames=30, total_frames=collector_frames),
        **{"total_frames": total, "optim_steps_per_batch": 3, "loss_module": loss, "optimizer": optimizer, **QUIET},
    )
    replay = buffer(data.LazyTensorStorage(50) if storage is None else storage)
    trainers.ReplayBufferTrainer(replay, flatten_tensordicts=True).register(trainer)
    trainers.RewardNormalizer().register(trainer)
    trainer.register_op("post_optim", updater.step)
    trainer.register_op("post_steps", greedy.step, frames=BATCH)
    trainer.register_op("setup", lambda: torch.rand(1))
    tests = envs.TransformedEnv(envs.GymEnv("CartPole-v1"), envs.CatFrames(2, dim=-1, in_keys=["observation"]))
    tests.set_seed(2)
    trainers.LogValidationReward(
        record_interval=3, record_frames=15, policy_exploration=policy, environment=tests
    ).register(trainer)
    return trainer


def dqn(total, scratch=None, count=2):
    env = envs.SerialEnv(count, lambda: envs.GymEnv("CartPole-v1"))
    policy, greedy, loss, updater = q_learning(env)
    return DQNTrainer(
        collector=collect(env, policy),
        **{"total_frames": total, "optim_steps_per_batch": 2, "loss_module": loss, **QUIET},
        optimizer=torch.optim.Adam(loss.parameters(), 1e-2),
        replay_buffer=buffer(data.LazyMemmapStorage(50, scratch_dir=scratch)),
        **{"target_net_updater": updater, "greedy_module": greedy, "enable_logging": False},
    )


def elsewhere(total, workers=False, **_):
    """Collects in a thread that writes to the buffer, or in worker processes."""
    make = functools.partial(envs.GymEnv, "CartPole-v1")
    policy, _, loss, updater = q_learning(make())
    policy, replay = copy.deepcopy(policy[0]), buffer(data.LazyTensorStorage(50))
    if workers:
        torch.multiprocessing.set_start_method("fork", force=True)
        collector = MultiSyncCollector([make] * 2, policy, frames_per_batch=BATCH, total_frames=-1)
    else:
        collector = collect(make(), policy, replay_buffer=replay)
    return DQNTrainer(
        **{"collector": collector, "total_frames": total, "optim_steps_per_batch": 1, "loss_module": loss, **QUIET},
        **{"optimizer": torch.optim.Adam(loss.parameters()), "replay_buffer": replay, "target_net_updater": updater},
        **{"enable_logging": False, "async_collection": not workers},
    )


def actor(env):
    net = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        **{"in_keys": ["loc", "scale"], "spec": env.action_spec_unbatched, "return_log_prob": True},
        distribution_class=modules.TanhNormal,
    )


def sac(total, env=Drift, writer=None, **_):
    env = env()
    policy = actor(env)
    critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[8]), in_keys=["observation", "action"])
    loss = objectives.SACLoss(policy, critic)
    replay = buffer(data.LazyTensorStorage(50), writer=writer and writer(), generator=torch.Generator().manual_seed(4))
    return SACTrainer(
        collector=collect(env, policy),
        **{"total_frames": total, "optim_steps_per_batch": 1, "loss_module": loss, **QUIET},
        **{"optimizer": torch.optim.Adam(loss.parameters(), 1e-2), "replay_buffer": replay},
        **{"target_net_updater": objectives.SoftUpdate(loss, tau=0.1), "enable_logging": False},
    )


def ppo(total, rate=1e-2, decay=0.9, count=2, **_):
    workers = envs.ParallelEnv(count, pendulum, mp_start_method="fork")
    env = envs.TransformedEnv(workers, envs.VecNormV2(["observation"], reduce_batch_dims=True))
    policy = actor(env)
    loss = objectives.ClipPPOLoss(policy, modules.ValueOperator(nn.Linear(3, 1), in_keys=["observation"]))
    optimizer = torch.optim.Adam(loss.parameters(), rate)
    return PPOTrainer(
        collector=collect(env, policy),
        # Three steps use up the sampler, which the hook only finds out at the next batch.
        **{"total_frames": total, "optim_steps_per_batch": 3, "num_epochs": 1, "loss_module": loss, **QUIET},
        replay_buffer=buffer(data.LazyTensorStorage(BATCH), sampler=data.SamplerWithoutReplacement()),
        **{"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)},
        enable_logging=False,
    )


SETUPS = {"by_hand": by_hand, "dqn": dqn, "sac": sac, "ppo": ppo}


def build(setup, total=TOTAL, **options):
    torch.manual_seed(0)
    others = {"thread": elsewhere, "processes": functools.partial(elsewhere, workers=True)}
    return {**SETUPS, **others}[setup](total, **options)


def replay_of(trainer):
    return trainer._modules["replay_buffer"].replay_buffer if trainer.replay_buffer is None else trainer.replay_buffer


def outcome(trainer):
    weights = {key: value for key, value in trainer.loss_module.state_dict().items() if torch.is_tensor(value)}
    rows = {key: torch.tensor(value.numpy()) for key, value in sorted(replay_of(trainer)[:].flatten_keys().items())}
    return [weights, trainer.optimizer.state_dict(), rows, trainer.collected_frames, trainer._optim_count]


def train(setup, result, directory=None, *, kill_at=None, terminate=False, files=None, scratch=None):
    """Without a directory, SavegameHook has no part in it."""
    trainer = build(setup, scratch=scratch)
    saver = directory and SavegameHook(directory, every=2 * BATCH)
    if saver:
        saver.register(trainer)
    if files:
        PolicyCheckpointHook(directory=files, interval=1, policy_path="collector.policy").register(trainer)

    def stop():
        if trainer.collected_frames == kill_at:
            saver.checkpointer.wait()  # so that the test knows which checkpoint is the last
            signal.raise_signal(signal.SIGTERM) if terminate else kill_self()

    trainer.register_op("post_steps", stop)
    trainer.train()
    if saver and saver.resumed:
        print("resumed", saver.resumed.step, saver.resumed.exact)
    torch.save(outcome(trainer), result)
