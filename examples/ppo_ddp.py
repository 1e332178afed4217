"""PPO on CartPole across several ranks. Kill it at any moment and run it again: it ends with the same weights.

    torchrun --nproc-per-node 2 examples/ppo_ddp.py runs/cartpole

The loop is the one that a single process would have. Each rank steps its own envs, and DDP averages the gradients.
"""

import argparse
import hashlib
import logging
from collections import deque

import gymnasium
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import savegame

ENVS, HORIZON, EPOCHS, MINIBATCHES = 4, 64, 4, 2
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Policy(nn.Module):
    def __init__(self, observations, actions):
        super().__init__()
        self.actor, self.critic = mlp(observations, actions), mlp(observations, 1)

    def forward(self, obs):
        return self.actor(obs), self.critic(obs).squeeze(-1)


class Collector:
    """One rank's envs, and where it is in their episodes."""

    def __init__(self, seed):
        self.envs = [gymnasium.make("CartPole-v1") for _ in range(ENVS)]
        self.obs = np.stack([env.reset(seed=seed * ENVS + index)[0] for index, env in enumerate(self.envs)])
        self.running = np.zeros(ENVS)
        self.returns = deque(maxlen=20)

    @torch.no_grad()
    def collect(self, policy):
        rows = []
        for _ in range(HORIZON):
            obs, rewards, ends = torch.tensor(self.obs), torch.zeros(ENVS), torch.zeros(ENVS)
            logits, values = policy(obs)
            choice = torch.distributions.Categorical(logits=logits)
            actions = choice.sample()
            for index, env in enumerate(self.envs):
                self.obs[index], reward, terminated, truncated, _ = env.step(int(actions[index]))
                self.running[index] += reward
                rewards[index], ends[index] = reward, terminated or truncated
                if truncated and not terminated:
                    rewards[index] += GAMMA * policy(torch.tensor(self.obs[index]))[1]
                if terminated or truncated:
                    self.returns.append(float(self.running[index]))
                    self.obs[index], self.running[index] = env.reset()[0], 0
            rows.append((obs, actions, choice.log_prob(actions), values, rewards, ends))
        obs, actions, log_probs, values, rewards, ends = map(torch.stack, zip(*rows, strict=True))
        advantages, carried, following = torch.zeros_like(values), 0, policy(torch.tensor(self.obs))[1]
        for t in reversed(range(HORIZON)):
            discount = GAMMA * (1 - ends[t])
            carried = advantages[t] = rewards[t] + discount * (following + LAMBDA * carried) - values[t]
            following = values[t]
        return [column.flatten(0, 1) for column in (obs, actions, log_probs, advantages, advantages + values)]


def update(policy, optimizer, batch):
    for _ in range(EPOCHS):
        for rows in torch.randperm(ENVS * HORIZON).chunk(MINIBATCHES):
            obs, actions, old_log_probs, advantages, targets = (column[rows] for column in batch)
            logits, values = policy(obs)
            ratio = (torch.distributions.Categorical(logits=logits).log_prob(actions) - old_log_probs).exp()
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            (0.5 * (values - targets).square() - gain).mean().backward()
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--every", type=int, default=10, help="updates between saves")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    policy = DistributedDataParallel(Policy(observations=4, actions=2))  # this gives all ranks rank 0's weights
    for _ in range(2):  # DDP rearranges its gradients once, and with three ranks or more that changes the rounding
        sum(output.sum() for output in policy(torch.zeros(1, 4))).backward()
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    collector = Collector(seed=rank)

    # What the loop finds, such as the collector, is saved for each rank. These are the same on all, and written once.
    replicated = {"policy": policy, "optimizer": optimizer}
    loop = savegame.resumable(range(args.updates), args.directory, state=replicated, every=[args.every, "1min"])
    for done in loop:
        update(policy, optimizer, collector.collect(policy.module))
        if (done + 1) % args.every == 0:
            loop.score(np.mean(collector.returns))  # each rank gives its own, and the checkpoint gets their mean
        if rank == 0:
            print(f"update {done + 1}: return {np.mean(collector.returns):.1f}", flush=True)

    if rank == 0:
        weights = nn.utils.parameters_to_vector(policy.parameters()).detach().numpy()
        print("weights", hashlib.sha256(weights.tobytes()).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
