"""Envs and wrappers as users write them."""

import collections
import dataclasses
import enum
import functools
import logging
import random
import threading

import gymnasium as gym
import numpy as np

import savegame
from tests.envs.standard import Async, Sync, cartpole, short, vector, wrapped


class Base(gym.Env):
    """Subclasses have `begin` and `move`, which returns a few numbers that show their state."""

    def __init__(self):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        self.begin()
        return np.zeros(4), {}

    def begin(self):
        pass

    def step(self, action):
        self.age += 1
        return np.resize(np.array(self.move(action), float), 4), 1.0, self.age >= 12, False, {}


class Phase(enum.Enum):
    CALM = 1
    STORM = 2


Point = collections.namedtuple("Point", "x y")


class Bullet:
    __slots__ = ("owner", "place", "speed")

    def __init__(self, owner, speed):
        self.owner, self.speed, self.place = owner, speed, Point(0.0, 0.0)


class Ship:
    def __init__(self, world):
        self.world, self.rng, self.hits = world, world.np_random, 0


class Shooter(Base):
    """Objects that come and go, refer to each other and share the env's generator."""

    def __init__(self):
        super().__init__()
        self.reward = lambda hits: hits / 2
        self.clip = functools.partial(np.clip, a_min=0, a_max=99)
        self.hooks = [print, np.tanh]
        self.log, self.lock = logging.getLogger("shooter"), threading.Lock()
        self.visits = collections.defaultdict(int)
        self.recent = collections.deque(maxlen=3)

    def begin(self):
        self.ships = [Ship(self) for _ in range(2)]
        self.active, self.bullets, self.phase, self.seen = self.ships[0], [], Phase.CALM, set()

    def move(self, action):
        self.active = self.ships[action % 2] if action else self.active
        self.active.hits += 1
        self.bullets = [*self.bullets[-2:], Bullet(self.active, self.active.rng.random())]
        for bullet in self.bullets:
            bullet.place = Point(bullet.place.x + bullet.speed, bullet.owner.world.age + bullet.owner.hits)
        if self.np_random.random() < 0.2:
            self.phase = Phase.STORM
        self.visits[self.phase, int(action)] += 1
        self.seen.add(int(action))
        self.recent.append(self.reward(self.ships[0].hits))
        calm = self.visits[Phase.CALM, 1] + (self.phase is Phase.CALM)
        return self.clip(sum(self.bullets[0].place)), sum(self.recent), calm, len(self.seen)


@dataclasses.dataclass
class Task:
    goal: float


TASKS = [Task(1.0), Task(2.0), Task(3.0), Task(4.0)]
LEVELS = {"all": [{"size": size} for size in range(5)]}
START = np.array([1.0, 2.0])


class Constants(Base):
    """Holds constants of its module, which a restore must not overwrite."""

    def begin(self):
        self.task = TASKS[self.np_random.integers(4)]
        self.level = LEVELS["all"][self.np_random.integers(5)]
        self.place = START

    def move(self, action):
        self.place = self.place + action
        return self.task.goal + 10 * (self.task is TASKS[1]), self.level["size"], *self.place


class Views(Base):
    def __init__(self):
        super().__init__()
        self.row = None
        self.grid = np.zeros((3, 2))
        self.column = self.grid[:, 1]
        self.total = functools.partial(np.sum, self.grid)
        self.cells = np.array([[], {}, None], object)

    def move(self, action):
        if self.row is not None:
            self.row += self.np_random.random()
        self.row = self.grid[action]
        self.cells[2] = self.grid[0, 0]
        return self.total(), *self.column


class Player:
    def __init__(self, style):
        self.style, self.score = style, 0.0


class Turns(Base):
    """Each player must keep its own callable, whichever of them the first attribute points to."""

    def __init__(self):
        super().__init__()
        self.current = None
        self.players = [Player(np.sin), Player(np.cos), Player(lambda score: 1)]

    def move(self, action):
        self.current = self.players[action]
        self.current.score += self.current.style(self.current.score + 1)
        return [player.score for player in self.players]


class Room:
    def __init__(self, before):
        self.before, self.next, self.dust = before, None, 0.0


class Corridor(Base):
    """A chain of objects far longer than a checkpoint may nest."""

    def __init__(self):
        super().__init__()
        self.here = room = Room(None)
        for _ in range(150):
            room.next = Room(room)
            room = room.next

    def move(self, action):
        self.here = (self.here.next if action else self.here.before) or self.here
        self.here.dust += self.np_random.random()
        return [self.here.dust]


class Goals(Base):
    """Samples from nested spaces, and widens one as a curriculum."""

    def __init__(self):
        super().__init__()
        self.goals = gym.spaces.Box(0, 1, (2,))
        self.action_space = gym.spaces.Dict(a=gym.spaces.Discrete(9), b=gym.spaces.Tuple([gym.spaces.Box(0, 1)]))

    def begin(self):
        self.goals.seed(int(self.np_random.integers(99)))
        self.goals.high += 1
        self.dice = random.Random(int(self.np_random.integers(99)))

    def move(self, action):
        return *self.goals.sample(), action["a"] + action["b"][0][0], self.dice.random()


class Native:
    """Stands for a simulator whose state is out of reach."""

    def __init__(self):
        self.ticks = eval("(tick for tick in range(10**9))")  # a generator without a source cannot be saved


class Declared(Base):
    def __init__(self):
        super().__init__()
        self.engine, self.count = Native(), 0

    def move(self, action):
        self.count = next(self.engine.ticks) + 1
        return self.count, self.np_random.random()

    def state_dict(self):
        return {"count": self.count, "age": getattr(self, "age", 0)}

    def load_state_dict(self, state):
        self.count, self.age = state["count"], state["age"]
        self.engine.ticks = iter(range(self.count, 10**9))


class Engine(Native):
    count = 0


class Driven(Base):
    def __init__(self):
        super().__init__()
        self.engine = Engine()

    def move(self, action):
        self.engine.count = next(self.engine.ticks) + 1
        return [self.engine.count]


savegame.register(
    Engine,
    save=lambda engine: engine.count,
    load=lambda engine, count: vars(engine).update(count=count, ticks=iter(range(count, 10**9))),
)


class UsesGlobals(Base):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        return super().reset(seed=seed)

    def move(self, action):
        return random.random(), np.random.normal()


class Smooth(gym.ObservationWrapper):
    """Makes an attribute on first use."""

    def observation(self, observation):
        self.average = 0.9 * getattr(self, "average", observation) + 0.1 * observation
        return self.average


class Randomised(gym.Wrapper):
    """Domain randomisation, which writes to MuJoCo's model."""

    def __init__(self, env):
        super().__init__(env)
        self.torso = self.unwrapped.data.body("torso")
        self.joints = self.unwrapped.data.qpos[2:]

    def reset(self, **options):
        result = self.env.reset(**options)
        self.unwrapped.model.body_mass[1:] = self.np_random.uniform(1, 5, self.unwrapped.model.nbody - 1)
        self.unwrapped.model.opt.gravity[2] = -self.np_random.uniform(5, 15)
        self.unwrapped.model.opt.viscosity = self.np_random.random()
        return result

    def step(self, action):
        before = self.torso.xmat.sum() + self.joints.sum()
        observation, _, *rest = self.env.step(action)
        return observation, before, *rest


HOMEMADE = {
    **{cls.__name__: cls for cls in (Shooter, Constants, Views, Turns, Corridor, Goals, Declared, Driven)},
    "declared, wrapped": wrapped(Declared, gym.wrappers.NormalizeObservation),
    "smooth": wrapped(cartpole, Smooth),
    "randomised": wrapped(short("Hopper-v4"), Randomised),
    "constants in step": vector(Sync, Constants),
    "shooters in workers": lambda: Async([Shooter]),
    "globals in workers": vector(Async, UsesGlobals),
}
