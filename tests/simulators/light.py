"""The simulators that CI installs."""

import importlib
import random

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, RecordEpisodeStatistics, TimeLimit

from tests.envs.harness import digest
from tests.simulators import homemade
from tests.simulators.harness import Player


def lander(**options):
    return gym.make("LunarLander-v3", **options)


def walker(steps=40, **options):
    return gym.make("BipedalWalker-v3", max_episode_steps=steps, **options)


def wrapped(env):
    return NormalizeObservation(RecordEpisodeStatistics(env))


class Curriculum(Player):
    """Sets an attribute of the simulator, and draws from its generator."""

    def act(self):
        core = self.env.unwrapped
        if core.np_random.random() < 0.05:
            core.wind_power = core.wind_power + 1
        return super().act()


class Filming(Player):
    """LunarLander's `render` removes bodies from its world."""

    def act(self):
        if self.observation[1] > 1.39:
            self.env.render()
        return super().act()


BOX2D = {
    "lander": lambda: Player(lander().unwrapped),
    "wrapped": lambda: Player(wrapped(lander(continuous=True, enable_wind=True))),
    "curriculum": lambda: Curriculum(lander(enable_wind=True)),
    "filmed": lambda: Filming(lander(render_mode="rgb_array", max_episode_steps=12)),
    "walker": lambda: Player(wrapped(walker(hardcore=True))),
    "car": lambda: Player(gym.make("CarRacing-v3", max_episode_steps=3, domain_randomize=True)),
    "sync": lambda: Player(SyncVectorEnv([lambda: wrapped(lander())] * 2)),
    "async": lambda: Player(AsyncVectorEnv([lambda: wrapped(walker())] * 2, context="fork")),
}


class Drawing(Player):
    """Shares the global generators with its env."""

    def __init__(self, env):
        random.seed(1)
        np.random.seed(1)
        super().__init__(env)

    def act(self):
        return np.random.uniform(-1, 1, self.env.action_space.shape) * random.random()


def limited(cls):
    return lambda: TimeLimit(cls(), 20)


ENGINES = {
    "pymunk": lambda: Drawing(limited(homemade.Paddles)()),
    "pymunk_sync": lambda: Drawing(SyncVectorEnv([limited(homemade.Paddles)] * 2)),
    "pybullet": lambda: Player(limited(homemade.Ball)()),
    "pybullet_sync": lambda: Player(SyncVectorEnv([limited(homemade.Ball)] * 2)),
    "pybullet_async": lambda: Player(AsyncVectorEnv([limited(homemade.Ball)] * 2, context="fork")),
    "declared": lambda: Player(limited(homemade.DeclaredCounter)()),
}


def atari_vector(**options):
    from ale_py.vector_env import AtariVectorEnv

    options = {"max_num_frames_per_episode": 160, "repeat_action_probability": 0.25, **options}
    return AtariVectorEnv("pong", 2, num_threads=2, **options)


ATARI = {"wrapped": lambda: Player(gym.wrappers.vector.RecordEpisodeStatistics(atari_vector()))}


class Pool(Player):
    """EnvPool is seeded when it is made, and its action space is that of one env."""

    def __init__(self, name, interface, wrap=lambda env: env, **options):
        import envpool

        pool = envpool.make(name, env_type=interface, num_envs=3, seed=1, **options)
        vars(pool)["num_envs"] = 3  # as CleanRL does
        self.env = wrap(pool)
        self.env.reset()
        self.env.action_space.seed(1)

    def step(self, actions):
        return self.env.step(actions)

    def advance(self):
        *outcome, _ = self.step(np.array([self.act() for _ in range(3)]))
        return digest(outcome), any(flags[0] for flags in outcome[2:])


class Sending(Pool):
    def step(self, actions):
        self.env.send(actions)
        return self.env.recv()


POOLS = {
    "cartpole": lambda: Pool("CartPole-v1", "gymnasium"),
    "sent": lambda: Sending("CartPole-v1", "gymnasium"),
    "breakout": lambda: Pool("Breakout-v5", "gymnasium", max_episode_steps=20, repeat_action_probability=0.25),
}
GYM_POOLS = {"wrapped": lambda: Pool("CartPole-v1", "gym", importlib.import_module("gym").Wrapper)}


class Parallel(Player):
    """PettingZoo's parallel interface."""

    def __init__(self, env):
        self.env = env
        env.reset(seed=1)
        for seed, agent in enumerate(env.agents):
            env.action_space(agent).seed(seed)

    def advance(self):
        if not self.env.agents:
            return digest(self.env.reset()[0]), False
        outcome = self.env.step({agent: self.env.action_space(agent).sample() for agent in self.env.agents})
        return digest([dict(one) for one in outcome[:4]]), not self.env.agents


class InTurn(Parallel):
    """PettingZoo's interface for agents that take turns."""

    def advance(self):
        if not self.env.agents:
            return digest(self.env.reset()), False
        *outcome, _ = self.env.last()
        self.env.step(None if any(outcome[2:]) else self.env.action_space(self.env.agent_selection).sample())
        return digest(outcome), not self.env.agents


def zoo(name):
    return importlib.import_module(f"pettingzoo.{name}")


class Composer(Player):
    def __init__(self):
        from dm_control import composer
        from dm_control.manipulation import reach

        self.env = composer.Environment(reach.reach_site_features(), time_limit=0.2, random_state=1)
        self.env.reset()
        self.generator = np.random.default_rng(1)

    def advance(self):
        spec = self.env.action_spec()
        step = self.env.step(self.generator.uniform(spec.minimum, spec.maximum))
        return digest([step.reward, dict(step.observation)]), step.last()


ZOO = {
    "multiwalker": lambda: Parallel(zoo("sisl.multiwalker_v10").parallel_env(max_cycles=15)),
    "multiwalker_in_turn": lambda: InTurn(zoo("sisl.multiwalker_v10").env(max_cycles=8)),
    "pistonball": lambda: Parallel(zoo("butterfly.pistonball_v6").parallel_env(n_pistons=4, max_cycles=6)),
    "zombies": lambda: Parallel(zoo("butterfly.knights_archers_zombies_v11").parallel_env(max_cycles=25)),
}
COMPOSER = {"reach": Composer}
