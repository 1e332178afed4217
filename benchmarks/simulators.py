"""What a journal costs a PPO run of CleanRL's size, and how fast it is replayed."""

import statistics
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import savegame

ROLLOUT, ITERATIONS, EPOCHS, MINIBATCHES = 128, 24, 4, 4


def _box2d(name):
    return lambda: gym.make_vec(name, 4, vectorization_mode="sync")


def _pool(name):
    import envpool

    return envpool.make(name, env_type="gymnasium", num_envs=4, seed=0, num_threads=1)


ENVS = {
    "LunarLander": _box2d("LunarLander-v3"),
    "BipedalWalker": _box2d("BipedalWalker-v3"),
    "EnvPool's CartPole": lambda: _pool("CartPole-v1"),
}


def _network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class _Ppo:
    def __init__(self, envs):
        space, inputs = envs.single_action_space, envs.single_observation_space.shape[0]
        self.is_discrete = isinstance(space, gym.spaces.Discrete)
        self.actor = _network(inputs, space.n if self.is_discrete else space.shape[0])
        self.critic = _network(inputs, 1)
        self.optimizer = torch.optim.Adam([*self.actor.parameters(), *self.critic.parameters()], 2.5e-4)

    def policy(self, obs):
        if self.is_discrete:
            return torch.distributions.Categorical(logits=self.actor(obs))
        return torch.distributions.Independent(torch.distributions.Normal(self.actor(obs), 1), 1)

    @torch.no_grad()
    def act(self, obs):
        policy = self.policy(obs := torch.as_tensor(obs, dtype=torch.float32))
        return obs, (action := policy.sample()), policy.log_prob(action), self.critic(obs)[:, 0]

    def update(self, rows):
        obs, actions, old, values, rewards, ended = map(torch.stack, zip(*rows, strict=True))
        advantages = torch.zeros_like(values)
        for at in reversed(range(len(rows) - 1)):
            ahead = 0.99 * ~ended[at] * (values[at + 1] + 0.95 * advantages[at + 1])
            advantages[at] = rewards[at] + ahead - values[at]
        batch = [one.flatten(0, 1) for one in (obs, actions, old, advantages, advantages + values)]
        for picks in (one for _ in range(EPOCHS) for one in torch.randperm(len(batch[0])).chunk(MINIBATCHES)):
            obs, actions, old, advantages, returns = (one[picks] for one in batch)
            ratio = (self.policy(obs).log_prob(actions) - old).exp()
            gain = torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2))
            self.optimizer.zero_grad()
            ((self.critic(obs)[:, 0] - returns).square().mean() / 2 - gain.mean()).backward()
            self.optimizer.step()


def _iteration(ppo, twins, obs):
    """Step a plain and a recorded env in turns. Returns the last observation, and the processor time of each part."""
    rows, spent, began = [], [0.0, 0.0], time.process_time()
    for step in range(ROLLOUT):
        row = ppo.act(obs)
        for which in (step % 2, 1 - step % 2):
            actions, started = row[1].numpy(), time.process_time()
            obs, reward, terminated, truncated, _ = twins[which].step(actions)
            spent[which] += time.process_time() - started
        rows.append((*row, torch.as_tensor(np.float32(reward)), torch.as_tensor(terminated | truncated)))
    ppo.update(rows)
    return obs, {"added": spent[1] - spent[0], "run": time.process_time() - began - spent[1]}


def _measure(make, directory):
    twins = [make() for _ in range(3)]
    obs, *_ = (one.reset(seed=0)[0] for one in twins)
    ppo, times, steps = _Ppo(twins[0]), [], ITERATIONS * ROLLOUT * len(obs)
    with savegame.Checkpointer(directory, {"envs": twins[1]}, every=None) as ckpt:
        for _ in range(ITERATIONS):
            obs, spent = _iteration(ppo, twins, obs)
            times.append(spent)
        ckpt.save(steps)
    with savegame.Checkpointer(directory, {"envs": twins[2]}, every=None) as ckpt:
        started = time.process_time()
        ckpt.resume()
        resume = time.process_time() - started
    assert ckpt.resumed.exact
    return {
        "steps": steps,
        "added": statistics.median(one["added"] for one in times) * ITERATIONS / steps,
        "share": statistics.median(one["added"] / one["run"] for one in times),
        "resume": resume,
    }


def simulators(folder):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # idle threads would count as the run's time
    try:
        return {name: _measure(make, folder / str(number)) for number, (name, make) in enumerate(ENVS.items())}
    finally:
        torch.set_num_threads(threads)
