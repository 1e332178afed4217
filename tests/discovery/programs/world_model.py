"""In the shape of DreamerV3: a generator samples the replay, which is a dict of lists of small arrays."""

import collections
import functools

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from witness import digest, slots_of, tick, weights_of


class Stepper:
    """It keeps the generator of parameters that its optimizer has used up."""

    def __init__(self, parameters):
        self.parameters, self.adam = parameters, torch.optim.Adam(parameters, 0.01)

    def __call__(self, module, loss):
        module.requires_grad_(True)
        loss().backward()
        self.adam.step(), self.adam.zero_grad()
        module.requires_grad_(False)


class World(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.heads = nn.GRUCell(3, 4), nn.ModuleDict({"reward": nn.Linear(4, 1)})
        self.stepper = Stepper(self.parameters())

    def loss(self, batch):
        return (self.heads["reward"](self.cell(batch["obs"])).squeeze(-1) - batch["reward"]).square().mean()


class Behaviour(nn.Module):
    def __init__(self, world):
        super().__init__()
        self.world, self.actor = world, nn.Linear(4, 1)
        self.stepper = Stepper(self.actor.parameters())

    def loss(self, batch):
        latent = self.world.cell(batch["obs"])
        return -self.world.heads["reward"](latent + self.actor(latent).tanh()).mean()


class Agent(nn.Module):
    def __init__(self, batches):
        super().__init__()
        self.batches, self.steps, self.world = batches, 0, torch.compile(World(), backend="eager")
        self.explorer = self.behaviour = Behaviour(self.world)

    def __call__(self, obs, latent, learns=True):
        if learns:
            batch = next(self.batches)
            self.world.stepper(self.world, lambda: self.world.loss(batch))
            self.behaviour.stepper(self.behaviour.actor, lambda: self.behaviour.loss(batch))
            self.steps += 1
        latent = self.world.cell(torch.tensor(obs), latent)
        return (self.explorer.actor(latent) + torch.randn(1)).numpy(), latent


def optimizers_in(module):
    """Leaves each submodule in the `vars()` of its parent, as well as in `_modules`."""
    for one in module.modules():
        vars(one).update(one._modules)
        yield from (value.adam for value in vars(one).values() if isinstance(value, Stepper))


def sample(episodes):
    rng = np.random.RandomState(0)
    while True:
        episode = episodes[rng.choice(list(episodes))]
        rows = rng.randint(len(episode["obs"]), size=3)
        yield {key: torch.tensor(np.stack([column[row] for row in rows])) for key, column in episode.items()}


def play(policy, env, episodes, steps, carried=(None, None)):
    obs, latent = carried
    for _ in range(steps):
        is_first = obs is None
        if is_first:
            obs, latent = env.reset(seed=len(episodes))[0], None
        action, latent = policy(obs, latent)
        if is_first:
            episodes[f"episode-{len(episodes)}"] = {"obs": [], "action": [], "reward": []}
        after, reward, _, is_over, _ = env.step(action)
        for column, value in zip(next(reversed(episodes.values())).values(), (obs, action, reward), strict=True):
            column.append(np.array(value, np.float32))
        obs = None if is_over else after
    return obs, latent


def show(agent, episodes):
    tick(
        agent.steps // 2,
        weights=weights_of(agent),
        slots=slots_of(agent, agent.world.stepper.adam, agent.behaviour.stepper.adam),
        replay={f"{name}.{key}": list(map(digest, one[key])) for name, one in episodes.items() for key in one},
        is_wired=agent.batches.gi_frame.f_locals["episodes"] is episodes
        and all(getattr(one, name) is child for one in agent.modules() for name, child in one._modules.items()),
    )


def main():
    torch.manual_seed(0)
    env, test_env = (gym.make("Pendulum-v1", max_episode_steps=5) for _ in range(2))
    episodes = collections.OrderedDict()
    carried = play(lambda obs, latent: (torch.randn(1).numpy(), None), env, episodes, 6)
    agent = Agent(sample(episodes)).requires_grad_(False)
    while agent.steps < 32:
        show(agent, episodes)
        play(functools.partial(agent, learns=False), test_env, {}, 2)
        carried = play(agent, env, episodes, 2, carried)
        torch.save([agent.state_dict(), [one.state_dict() for one in optimizers_in(agent)]], "latest.pt")
    show(agent, episodes)


if __name__ == "__main__":
    main()
