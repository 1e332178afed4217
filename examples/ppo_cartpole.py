"""PPO on CartPole, as a script that knows nothing of checkpoints. docs/tutorial.md makes it resumable with no edit.

python examples/ppo_cartpole.py
"""

import argparse
import hashlib
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

ROLLOUT, EPOCHS, BATCH, GAMMA, LAMBDA, CLIP = 256, 4, 128, 0.99, 0.95, 0.2

parser = argparse.ArgumentParser(description="PPO on CartPole")
parser.add_argument("--updates", type=int, default=40)
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float32)


torch.set_num_threads(1)
torch.manual_seed(args.seed)
env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
policy, critic = network(2), network(1)
optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], args.lr)
obs, episode_return, returns = env.reset(seed=args.seed)[0], 0.0, deque(maxlen=10)

for update in range(1, args.updates + 1):
    rows = []
    with torch.no_grad():
        for _ in range(ROLLOUT):
            action = int(torch.multinomial(policy(tensor(obs)).softmax(-1), 1))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminated, terminated or truncated))
            obs, episode_return = next_obs, episode_return + reward
            if terminated or truncated:
                returns.append(episode_return)
                obs, episode_return = env.reset()[0], 0.0

        states, actions, rewards, next_states, terminal, ended = map(tensor, zip(*rows, strict=True))
        values = critic(states)[:, 0]
        advantages = rewards + GAMMA * (1 - terminal) * critic(next_states)[:, 0] - values
        for t in reversed(range(ROLLOUT - 1)):
            advantages[t] += GAMMA * LAMBDA * (1 - ended[t]) * advantages[t + 1]
        targets, advantages = advantages + values, (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        old_log_probs = Categorical(logits=policy(states)).log_prob(actions)

    for _ in range(EPOCHS):
        for batch in torch.randperm(ROLLOUT).split(BATCH):
            ratio = (Categorical(logits=policy(states[batch])).log_prob(actions[batch]) - old_log_probs[batch]).exp()
            gain = torch.minimum(ratio * advantages[batch], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[batch])
            loss = 0.5 * (critic(states[batch])[:, 0] - targets[batch]).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"update {update}: mean return {np.mean(returns):.0f}", flush=True)

weights = nn.utils.parameters_to_vector(policy.parameters()).detach().numpy()
print("weights", hashlib.sha256(weights.tobytes()).hexdigest()[:16])
