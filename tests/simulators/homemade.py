"""Envs as people write them around a physics engine, with no help for savegame."""

import ctypes
import random

import gymnasium as gym
import numpy as np

import savegame

LIBC = ctypes.CDLL(None)
LIBC.calloc.restype = ctypes.c_void_p


class Paddles(gym.Env):
    """A pymunk space that outlasts its episodes. It draws from the global generators."""

    def __init__(self):
        import pymunk

        self.action_space = gym.spaces.Box(-1, 1, (2,), float)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3, 2), float)
        self.space, self.balls, self.wind = pymunk.Space(), [pymunk.Body(1, 1) for _ in range(3)], {"east": 0.0}
        self.space.gravity = 0, -10
        self.space.add(pymunk.Segment(self.space.static_body, (-99, 0), (99, 0), 0.1))
        for ball in self.balls:
            self.space.add(ball, pymunk.Circle(ball, 0.5))

    def observe(self):
        return np.array([ball.position for ball in self.balls])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        for height, ball in enumerate(self.balls, 1):
            ball.position = self.np_random.random() + random.random(), height
        return self.observe(), {}

    def step(self, action):
        self.balls[0].apply_impulse_at_local_point(tuple(action + self.wind["east"] + np.random.normal(0, 0.1)))
        self.space.step(0.05)
        return self.observe(), self.balls[0].position.x, False, False, {}


class Ball(gym.Env):
    """PyBullet, with nothing to show for it but two ints."""

    def __init__(self):
        import pybullet

        self.action_space = gym.spaces.Box(-1, 1, (3,), float)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), float)
        self.client = pybullet.connect(pybullet.DIRECT)
        on = {"physicsClientId": self.client}
        pybullet.setGravity(0, 0, -9.8, **on)
        pybullet.createMultiBody(0, pybullet.createCollisionShape(pybullet.GEOM_PLANE, **on), **on)
        self.ball = pybullet.createMultiBody(1, pybullet.createCollisionShape(pybullet.GEOM_SPHERE, **on), **on)

    def reset(self, *, seed=None, options=None):
        import pybullet

        super().reset(seed=seed)
        place = np.array([0, 0, 0.5 + self.np_random.random() / 100])
        pybullet.resetBasePositionAndOrientation(self.ball, place, (0, 0, 0, 1), self.client)
        return place, {}

    def step(self, action):
        import pybullet

        pybullet.applyExternalForce(self.ball, -1, action, (0, 0, 0), pybullet.WORLD_FRAME, self.client)
        pybullet.stepSimulation(self.client)
        return np.array(pybullet.getBasePositionAndOrientation(self.ball, self.client)[0]), 0.0, False, False, {}

    def close(self):
        import pybullet

        pybullet.disconnect(self.client)


class Counter(gym.Env):
    """Its state is in C's memory, at an address that it keeps in an int."""

    def __init__(self):
        self.action_space, self.observation_space = gym.spaces.Discrete(3), gym.spaces.Discrete(1 << 30)
        self.handle = LIBC.calloc(1, 8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(int(self.np_random.integers(9)))[0], {}

    def step(self, action):
        count = ctypes.c_int64.from_address(self.handle)
        count.value += int(action)
        return count.value, 0.0, False, False, {}


class DeclaredCounter(Counter):
    pass


savegame.register_simulator(DeclaredCounter)
