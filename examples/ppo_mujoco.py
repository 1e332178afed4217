"""PPO on a vectorised, normalised MuJoCo env, as one flat script. Kill it at any moment and start it again."""

import argparse

import gymnasium as gym
import torch
from torch import nn

import savegame

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--directory", default="runs/ppo_mujoco")
parser.add_argument("--env", default="Hopper-v5")
parser.add_argument("--updates", type=int, default=500)
parser.add_argument("--rollout", type=int, default=512, help="steps of each env in one update")
parser.add_argument("--every", type=int, default=10, help="updates between checkpoints")
args = parser.parse_args()
ENVS, GAMMA, LAMBDA, CLIP, RATE = 4, 0.99, 0.95, 0.2, 3e-4

torch.manual_seed(0)
envs = gym.make_vec(args.env, ENVS, vectorization_mode="sync", wrappers=[gym.wrappers.ClipAction])
envs = episodes = gym.wrappers.vector.RecordEpisodeStatistics(envs)
envs = gym.wrappers.vector.NormalizeReward(gym.wrappers.vector.NormalizeObservation(envs), gamma=GAMMA)
(inputs,), (outputs,) = envs.single_observation_space.shape, envs.single_action_space.shape


def network(width):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, width))


agent = nn.ModuleDict({"actor": network(outputs), "critic": network(1)})
agent.log_std = nn.Parameter(torch.zeros(outputs))
optimizer = torch.optim.Adam(agent.parameters(), RATE, eps=1e-5)


def policy(obs):
    return torch.distributions.Normal(agent.actor(obs), agent.log_std.exp())


def tensor(array):
    return torch.tensor(array, dtype=torch.float32)


next_obs, ended = tensor(envs.reset(seed=0)[0]), torch.zeros(ENVS)

for update in savegame.resumable(range(args.updates), args.directory, every=args.every):  # all that savegame adds
    rows = []
    with torch.no_grad():
        for _ in range(args.rollout):
            obs, real = next_obs, 1 - ended  # the step after an episode's last one only resets the env
            action = policy(obs).sample()
            next_obs, reward, terminated, truncated = map(tensor, envs.step(action.numpy())[:4])
            ended = torch.maximum(terminated, truncated)
            rows.append((obs, action, reward, next_obs, terminated, ended, real))
        obs, action, reward, after, terminated, cut, real = map(torch.stack, zip(*rows, strict=True))
        value = agent.critic(obs)[..., 0]
        advantage = reward + GAMMA * (1 - terminated) * agent.critic(after)[..., 0] - value
        for t in reversed(range(args.rollout - 1)):
            advantage[t] += GAMMA * LAMBDA * (1 - cut[t]) * advantage[t + 1]
        obs, action, target, advantage = (x[real == 1] for x in (obs, action, advantage + value, advantage))
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        old_log_prob = policy(obs).log_prob(action).sum(-1)

    optimizer.param_groups[0]["lr"] = RATE * (1 - update / args.updates)
    for _ in range(10):
        for batch in torch.randperm(len(obs)).split(64):
            ratio = (policy(obs[batch]).log_prob(action[batch]).sum(-1) - old_log_prob[batch]).exp()
            gain = torch.minimum(ratio * advantage[batch], ratio.clamp(1 - CLIP, 1 + CLIP) * advantage[batch])
            loss = 0.5 * (agent.critic(obs[batch])[:, 0] - target[batch]).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()

    mean_return = sum(episodes.return_queue) / max(1, len(episodes.return_queue))
    print(f"update {update + 1}: mean return {mean_return:.1f}", flush=True)
envs.close()
