"""DQN on Atari with sticky actions. A save writes only the part of the replay buffer that is new."""

import argparse
import copy

import ale_py
import gymnasium as gym
import numpy as np
import torch
from torch import nn

import savegame


class Replay:
    """Row i holds an observation and what came of acting on it. The observation that followed is in row i + 1."""

    def __init__(self, capacity):
        self.obs = np.zeros((capacity, 4, 84, 84), np.uint8)
        self.action = np.zeros(capacity, np.int64)
        self.reward = np.zeros(capacity, np.float32)
        self.terminated = np.zeros(capacity, bool)
        self.truncated = np.zeros(capacity, bool)
        self.written = 0

    def add(self, *row):
        i = self.written % len(self.obs)
        self.obs[i], self.action[i], self.reward[i], self.terminated[i], self.truncated[i] = row
        self.written += 1

    def sample(self, rng, count):
        capacity = len(self.obs)
        i = rng.integers(max(0, self.written - capacity), self.written - 1, count) % capacity
        i = i[~self.truncated[i]]  # what followed these was not kept
        columns = self.obs[i], self.action[i], self.reward[i], self.terminated[i], self.obs[(i + 1) % capacity]
        return map(torch.from_numpy, columns)


def make_network(actions):
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions)),
    )


def main(args):
    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(args.env, frameskip=1))
    env = gym.wrappers.FrameStackObservation(gym.wrappers.RecordEpisodeStatistics(env), 4)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    q = make_network(env.action_space.n)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), 1e-4)
    replay = Replay(args.capacity)
    obs = env.reset(seed=0)[0]

    # The Ring is optional: it spares each save a pass over the buffer. All other state is found.
    ring = {"replay": savegame.Ring(savegame.attrs(replay), written=lambda: replay.written)}
    for step in savegame.resumable(range(args.steps), args.directory, every=args.every, state=ring):
        if rng.random() < max(0.01, 1 - step / (0.1 * args.steps)):
            action = rng.integers(env.action_space.n)
        else:
            with torch.no_grad():
                action = q(torch.from_numpy(obs)[None] / 255).argmax().item()
        next_obs, reward, terminated, truncated, info = env.step(action)
        replay.add(obs, action, np.sign(reward), terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if "episode" in info:
            print(f"step {step + 1}: return {info['episode']['r']}", flush=True)

        if step >= args.warmup and step % 4 == 0:
            before, actions, rewards, last, after = replay.sample(rng, args.batch)
            with torch.no_grad():
                wanted = rewards + 0.99 * ~last * target(after / 255).amax(1)
            loss = nn.functional.huber_loss(q(before / 255).gather(1, actions[:, None])[:, 0], wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step % args.target_every == 0:
            target.load_state_dict(q.state_dict())
    env.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="runs/dqn_atari")
    parser.add_argument("--env", default="ALE/Breakout-v5")
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--capacity", type=int, default=100_000, help="rows of 28 kB")
    parser.add_argument("--warmup", type=int, default=20_000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--target-every", type=int, default=1000)
    parser.add_argument("--every", type=int, default=10_000, help="steps between checkpoints")
    main(parser.parse_args())
