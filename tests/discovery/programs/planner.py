"""In the shape of TD-MPC2: the loop is a trainer's method, and the agent is a module that holds its optimizers."""

import copy
import time

import gymnasium as gym
import torch
from tensordict import TensorDict, from_modules
from tensordict.nn import TensorDictParams
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from witness import digest, slots_of, tick, weights_of


class Spread(nn.Module):
    """Its `state_dict` takes no arguments, so that of any module above it raises."""

    def __init__(self):
        super().__init__()
        self.register_buffer("width", torch.ones(()))

    def state_dict(self):
        return {"spread": self.width}

    def load_state_dict(self, state):
        self.width.copy_(state["spread"])

    def forward(self, values):
        self.width.lerp_(1 + values.detach().std(), 0.1)
        return values / self.width


class Critics(nn.Module):
    """Stacked weights, which are lent to a template on the meta device for each call."""

    def __init__(self, count):
        super().__init__()
        nets = [nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1)) for _ in range(count)]
        self.stack = from_modules(*nets, as_module=True)
        self.template = nets[0]
        self.stack[0].data.to("meta").to_module(self.template, preserve_module_state=False)

    def over(self, stack):
        """The same critics on other weights, which stay out of `_modules`."""
        other = copy.deepcopy(self)
        del other.stack
        vars(other)["stack"] = stack
        return other

    def forward(self, latent, action):
        def one(weights):
            with weights.to_module(self.template, preserve_module_state=False):
                return self.template(torch.cat([latent, action], -1))

        return torch.vmap(one)(self.stack).squeeze(-1)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.actor, self.critics, self.spread = nn.Linear(3, 4), nn.Linear(4, 1), Critics(2), Spread()
        self.views = TensorDictParams(self.critics.stack.data, no_convert=True)
        self.averages = TensorDictParams(self.critics.stack.data.clone(), no_convert=True)
        self.frozen, self.target = self.critics.over(self.views), self.critics.over(self.averages)
        groups = [self.encoder.parameters(), [], self.critics.parameters()]
        self.optimizer = torch.optim.Adam([{"params": group} for group in groups], 0.01)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 0.01)
        self.register_buffer("last_plan", torch.zeros(1))

    @torch.no_grad()
    def act(self, obs):
        if not hasattr(self, "planner"):
            self.planner = self.plan
        return self.planner(self.encoder(obs))

    def plan(self, latent):
        tries = (self.actor(latent) + self.last_plan) / 2 + torch.randn(4, 1)
        return self.last_plan.copy_(tries[self.frozen(latent.expand(4, 4), tries).mean(0).argmax()]).clone()

    def update(self, now, later):
        with torch.no_grad():
            ahead = self.encoder(later["obs"])
            goal = later["reward"] + 0.9 * self.target(ahead, self.actor(ahead)).amin(0)
        latent = self.encoder(now["obs"])
        (self.critics(latent, later["action"]) - goal).square().mean().backward()
        self.optimizer.step(), self.optimizer.zero_grad()
        latent = latent.detach()
        self.spread(-self.frozen(latent, self.actor(latent))).mean().backward()
        self.actor_optimizer.step(), self.actor_optimizer.zero_grad()
        self.averages.lerp_(self.views, 0.1)


class Replay:
    """Its TorchRL buffer is built from the first episode, around a sampler that is there from the start."""

    def __init__(self):
        self.sampler, self.episodes = SliceSampler(num_slices=3, traj_key="episode", truncated_key=None), 0

    def add(self, episode):
        if not self.episodes:
            self.buffer = ReplayBuffer(storage=LazyTensorStorage(4 * len(episode)), sampler=self.sampler, batch_size=6)
        self.buffer.extend(episode.set("episode", torch.full(episode.shape, self.episodes)))
        self.episodes += 1

    def sample(self):
        return self.buffer.sample().view(3, 2).unbind(1)


class Trainer:
    def __init__(self):
        self.env, self.agent, self.replay = gym.make("Pendulum-v1", max_episode_steps=3), Agent(), Replay()
        self.step, self.began = 0, time.time()

    def row(self, obs, action, reward):
        return TensorDict(obs=torch.tensor(obs), action=action, reward=torch.tensor(float(reward))).unsqueeze(0)

    def show(self):
        agent, replay = self.agent, self.replay
        tick(
            self.step,
            weights=weights_of(agent) | {str(key): digest(one) for key, one in agent.target.stack.items(True, True)},
            slots=slots_of(agent, agent.optimizer, agent.actor_optimizer),
            replay={key: digest(value) for key, value in replay.buffer[:].items()} if replay.episodes else {},
        )

    def train(self):
        is_over = True
        while self.step < 16:
            self.show()
            if is_over:
                obs, _ = self.env.reset(seed=self.step)
                self.rows = [self.row(obs, torch.zeros(1), "nan")]
            action = self.agent.act(torch.tensor(obs))
            obs, reward, _, is_over, _ = self.env.step(action.numpy())
            self.rows.append(self.row(obs, action, reward))
            if is_over:
                self.replay.add(torch.cat(self.rows))
            if self.replay.episodes:
                self.agent.update(*self.replay.sample())
            self.step += 1
        self.show()


if __name__ == "__main__":
    torch.manual_seed(0)
    Trainer().train()
