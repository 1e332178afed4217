"""An env as users write them. Checkpoints name these classes, so they keep their names and their module."""

import collections
import dataclasses
import enum
import random

import gymnasium as gym
import numpy as np

Point = collections.namedtuple("Point", "x y")


class Weather(enum.Enum):
    CALM = 1
    STORM = 2


@dataclasses.dataclass
class Task:
    goal: int


TASKS = [Task(goal) for goal in range(5)]


class Ship:
    def __init__(self, world):
        self.world, self.rng, self.hits = world, world.np_random, 0


class Bullet:
    __slots__ = ("owner", "place")

    def __init__(self, owner):
        self.owner, self.place = owner, Point(0, 0)


class Shooter(gym.Env):
    """Cycles, shared objects and generators, views, constants, and objects that a new env lacks. All in integers."""

    def __init__(self):
        self.observation_space = gym.spaces.Box(0, 10**6, (4,), np.int64)
        self.action_space = gym.spaces.Discrete(3)
        self.reward = lambda hits: hits / 2
        self.dice = random.Random(3)
        self.grid = np.zeros((3, 2), np.int64)
        self.column = self.grid[:, 1]
        self.visits = collections.defaultdict(int)
        self.recent = collections.deque(maxlen=3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ships = [Ship(self), Ship(self)]
        self.ships[0].rival, self.ships[1].rival = self.ships[::-1]
        self.active, self.bullets, self.weather, self.seen, self.age = self.ships[0], [], Weather.CALM, set(), 0
        self.log = self.same_log = []
        self.task = TASKS[0]
        return np.zeros(4, np.int64), {}

    def step(self, action):
        action = int(action)
        self.age += 1
        self.active = self.active.rival
        self.active.hits += action
        self.bullets = [*self.bullets[-2:], Bullet(self.active)]
        for bullet in self.bullets:
            bullet.place = Point(bullet.place.x + int(bullet.owner.rng.integers(9)), bullet.owner.world.age)
        self.weather = Weather.STORM if self.age > 3 else Weather.CALM
        self.task = TASKS[1 + self.np_random.integers(4)]
        self.row = self.grid[action]
        self.row += self.dice.randrange(9)
        self.visits[self.weather, action] += 1
        self.seen.add(action)
        self.log.append(action)
        self.recent.append(self.reward(self.ships[0].hits))
        observation = [sum(self.bullets[0].place), self.column.sum(), sum(self.same_log), self.task.goal]
        return np.array(observation), sum(self.recent), self.age >= 12, False, {}

    def held(self):
        plain = ("dice", "grid", "visits", "recent", "weather", "seen", "age", "log", "task", "row")
        return {
            "values": {name: getattr(self, name) for name in plain},
            "ships": [(ship.hits, self.ships.index(ship.rival), ship is self.active) for ship in self.ships],
            "bullets": [(bullet.place, self.ships.index(bullet.owner)) for bullet in self.bullets],
            "constants": (TASKS, self.task is TASKS[self.task.goal]),
            "cycles": [ship.world is self and ship.rng is self.np_random for ship in self.ships],
            "shared": self.log is self.same_log,
            "views": [np.shares_memory(view, self.grid) for view in (self.column, self.row)],
        }
