"""DQN on CartPole. Kill it at any moment and start it again: it ends with the same weights.

python examples/dqn_cartpole.py runs/cartpole
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import savegame

LEARNING_STARTS, TRAIN_EVERY, UPDATES, BATCH, GAMMA = 1000, 125, 50, 128, 0.99
EVALUATE_EVERY = 4000


class Replay:
    def __init__(self, capacity):
        self.obs, self.next_obs = torch.zeros(capacity, 4), torch.zeros(capacity, 4)
        self.action = torch.zeros(capacity, dtype=torch.int64)
        self.reward, self.done = torch.zeros(capacity), torch.zeros(capacity)
        self.count = 0

    def add(self, obs, action, reward, next_obs, done):
        row = self.count % len(self.obs)
        self.obs[row], self.next_obs[row] = torch.from_numpy(obs), torch.from_numpy(next_obs)
        self.action[row], self.reward[row], self.done[row] = action, reward, float(done)
        self.count += 1

    def sample(self):
        rows = torch.randint(min(self.count, len(self.obs)), (BATCH,))
        return self.obs[rows], self.action[rows], self.reward[rows], self.next_obs[rows], self.done[rows]


@torch.no_grad()
def act(policy, obs):
    return int(policy(torch.from_numpy(obs)).argmax())


def learn(policy, target, optimizer, replay):
    target.load_state_dict(policy.state_dict())
    for _ in range(UPDATES):
        obs, action, reward, next_obs, done = replay.sample()
        with torch.no_grad():
            goal = reward + GAMMA * (1 - done) * target(next_obs).max(1).values
        loss = nn.functional.smooth_l1_loss(policy(obs).gather(1, action[:, None])[:, 0], goal)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def evaluate(policy, episodes=3):
    env, total = gym.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        obs, over = env.reset(seed=seed)[0], False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(act(policy, obs))
            total, over = total + reward, terminated or truncated
    return total / episodes


def main(directory, steps, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env, replay, rng = gym.make("CartPole-v1"), Replay(1_000_000), np.random.default_rng(seed)
    policy = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    target = copy.deepcopy(policy)
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-3, fused=True)
    obs, total = env.reset(seed=seed)[0], 0.0
    logger = savegame.listeners.Logger(name="DQN on CartPole")

    # This line finds the state, resumes and saves. The logger and the scores are only for the report.
    loop = savegame.resumable(range(1, steps + 1), directory, every=1000, keep_every=4000, listeners=[logger])
    for step in loop:
        explore = rng.random() < max(0.04, 1 - step / 8000)
        action = int(rng.integers(2)) if explore else act(policy, obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        replay.add(obs, action, reward, next_obs, terminated)
        obs, total = next_obs, total + reward
        if terminated or truncated:
            logger.log({"return": total}, step)
            obs, total = env.reset()[0], 0.0
        if step >= LEARNING_STARTS and step % TRAIN_EVERY == 0:
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 - step / steps)
            logger.log({"loss": learn(policy, target, optimizer, replay)}, step)
        if step % EVALUATE_EVERY == 0:
            loop.score(score := evaluate(policy))
            print(f"step {step}  return {score:.0f}", flush=True)
        elif step % TRAIN_EVERY == 0:
            print(f"step {step}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="DQN on CartPole")
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=24_000)
    parser.add_argument("--seed", type=int, default=1)
    main(**vars(parser.parse_args()))
