"""SAC with everything on the GPU: the envs, an [envs, time, features] replay buffer, and each step as one CUDA graph.

Kill it at any moment and start it again: it ends with the same weights.

    python examples/sac_gpu.py
    python examples/sac_gpu.py --device cpu --envs 64 --capacity 1000 --batch 256 --steps 3000
"""

import argparse
import copy
import math

import torch
from torch import nn

import savegame

OBS, ACTIONS, EPISODE_STEPS = 3, 1, 200
GAMMA, TAU, RATE = 0.98, 0.02, 2e-3


class Pendulums:
    """Gymnasium's Pendulum, many at once. A CUDA graph replays fixed addresses, so every update is in place."""

    def __init__(self, count):
        self.angle, self.speed = self.starts(count)
        self.age = torch.randint(EPISODE_STEPS, (count,))  # so that episodes do not all end together

    def starts(self, count):
        return (2 * torch.rand(count) - 1) * math.pi, 2 * torch.rand(count) - 1

    def observe(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed / 8], 1)

    def step(self, action):
        """Returns the reward and the observation that follows, from before any reset."""
        torque, tilt = 2 * action[:, 0], (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(tilt**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed.add_(0.05 * (15 * self.angle.sin() + 3 * torque)).clamp_(-8, 8)
        self.angle.add_(0.05 * self.speed)
        next_obs, over = self.observe(), self.age.add_(1) >= EPISODE_STEPS
        for live, start in zip((self.angle, self.speed), self.starts(len(over)), strict=True):
            live.copy_(torch.where(over, start, live))
        self.age.masked_fill_(over, 0)
        return reward[:, None], next_obs


class Replay:
    """Each step writes one column. savegame finds that out, and saves only the new columns."""

    WIDTHS = (OBS, ACTIONS, 1, OBS)

    def __init__(self, envs, capacity):
        self.data = torch.zeros(envs, capacity, sum(self.WIDTHS))
        self.count = torch.zeros(1, dtype=torch.int64)  # a graph would freeze a Python number

    def add(self, obs, action, reward, next_obs):
        column = torch.cat([obs, action, reward, next_obs], 1)[:, None]
        self.data.index_copy_(1, self.count % self.data.shape[1], column)
        self.count.add_(1)

    def sample(self, batch):
        envs, capacity, _ = self.data.shape
        times = torch.randint(1 << 62, (batch,)) % self.count.clamp(max=capacity)
        return self.data[torch.randint(envs, (batch,)), times].split(self.WIDTHS, 1)


def network(inputs, outputs, width):
    layers = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)]
    return nn.Sequential(*layers)


class Agent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.actor = network(OBS, 2 * ACTIONS, width)
        self.critics = nn.ModuleList(network(OBS + ACTIONS, 1, width) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(-1.0))

    def act(self, obs):
        """A squashed Gaussian's sample and its log-probability. torch.distributions would wait for the device."""
        mean, log_std = self.actor(obs).chunk(2, 1)
        noise, log_std = torch.randn_like(mean), log_std.clamp(-5, 2)
        action = (mean + noise * log_std.exp()).tanh()
        log_prob = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std - (1 - action**2 + 1e-6).log()
        return action, log_prob.sum(1, keepdim=True)


def values(critics, obs, action):
    return torch.stack([critic(torch.cat([obs, action], 1)) for critic in critics])


def learn(agent, optimizer, obs, action, reward, next_obs):
    with torch.no_grad():
        alpha, (next_action, next_log_prob) = agent.log_alpha.exp(), agent.act(next_obs)
        goal = reward + GAMMA * (values(agent.targets, next_obs, next_action).amin(0) - alpha * next_log_prob)
    optimizer.zero_grad()
    (values(agent.critics, obs, action) - goal).square().mean().backward()
    new_action, log_prob = agent.act(obs)
    actor_loss = (alpha * log_prob - values(agent.critics, obs, new_action).amin(0)).mean()
    alpha_loss = -agent.log_alpha * (log_prob.detach().mean() - ACTIONS)
    (actor_loss + alpha_loss).backward(inputs=[*agent.actor.parameters(), agent.log_alpha])
    optimizer.step()
    with torch.no_grad():
        for target, online in zip(agent.targets.parameters(), agent.critics.parameters(), strict=True):
            target.lerp_(online, TAU)


def as_cuda_graph(function):
    """Calls `function` three times, as a capture needs, and returns what replays it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def main(args):
    torch.set_default_device(args.device)
    torch.manual_seed(args.seed)
    on_gpu = args.device == "cuda"
    envs, replay, agent = Pendulums(args.envs), Replay(args.envs, args.capacity), Agent(args.width)
    rate, mean_reward = torch.tensor(RATE), torch.zeros(())
    trained = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, rate, fused=True, capturable=on_gpu)

    def act_and_learn():
        with torch.no_grad():
            obs = envs.observe()
            action = agent.act(obs)[0]
            reward, next_obs = envs.step(action)
            replay.add(obs, action, reward, next_obs)
            mean_reward.lerp_(reward.mean(), 0.02)
        learn(agent, optimizer, *replay.sample(args.batch))

    # A resume fills the live tensors in place, so a graph that was captured before it stays valid.
    advance = as_cuda_graph(act_and_learn) if on_gpu else act_and_learn

    for step in savegame.resumable(range(args.steps), args.directory, every=args.every):
        rate.fill_(RATE * (1 - step / args.steps))
        advance()
        if (step + 1) % args.every == 0:
            print(f"step {step + 1}: mean return {EPISODE_STEPS * mean_reward.item():.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--directory", default="runs/sac_gpu")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--capacity", type=int, default=8192, help="steps of each env that the buffer holds")
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--width", type=int, default=128, help="of the hidden layers")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--every", type=int, default=500, help="steps between checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. See --help for sizes that suit --device cpu.")
    main(arguments)
