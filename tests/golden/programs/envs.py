"""Loops that play environments with random actions. Each is saved in the middle of an episode that is not its first."""

import contextlib
import functools

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

import savegame
from tests.golden.programs.homemade import Shooter
from tests.golden.recording import Golden, digest, entry_point, global_generators, terminate_if

gym.register_envs(ale_py)

ATTRIBUTES = (
    *("_np_random", "state", "_elapsed_steps", "obs_rms", "return_rms", "discounted_reward", "accumulated_reward"),
    *("obs_queue", "last_action", "episode_count", "episode_returns", "episode_lengths", "return_queue", "lives"),
    *("_autoreset_envs", "prev_dones", "ret_rms", "returns", "old_obs", "rewards", "total_steps"),
)


def held_by(env):
    """What each layer holds, from the outermost to the simulator."""
    own = vars(env)
    found = {name: own[name] for name in ATTRIBUTES if name in own}
    if isinstance(env, vec_env.VecFrameStack):
        found["stack"] = env.stacked_obs.stacked_obs
    if "data" in own:
        found["data"] = [env.data.time, env.data.qpos, env.data.qvel, env.data.qacc_warmstart, env.data.xpos]
        found["model"] = [env.model.body_mass, env.model.opt.gravity]
    if "ale" in own:
        found["emulator"] = [env.ale.getRAM(), env.ale.getFrameNumber(), env.ale.getEpisodeFrameNumber()]
    if isinstance(env, Shooter):
        found |= env.held()
    layers = {type(env).__name__: found}
    if "env" in own or "venv" in own:
        return layers | held_by(own.get("env") or own["venv"])
    if isinstance(env, gym.vector.VectorEnv):
        return layers | {"members": env.call("held")}
    if isinstance(env, vec_env.VecEnv):
        return layers | {"members": env.env_method("held")}
    return layers


class Member(gym.Wrapper):
    """Lets a vector env ask what one of its envs holds, in whichever process that is."""

    def held(self):
        return held_by(self.env)


class Randomised(gym.Wrapper):
    def reset(self, **options):
        result = self.env.reset(**options)
        self.unwrapped.model.body_mass[1:] = self.np_random.uniform(1, 5, self.unwrapped.model.nbody - 1)
        self.unwrapped.model.opt.gravity[2] = -self.np_random.uniform(5, 15)
        return result


def classic():
    env = wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1", max_episode_steps=12))
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.StickyAction(env, 0.5)))
    return wrappers.FrameStackObservation(env, 3)


def mujoco():
    return wrappers.NormalizeObservation(Randomised(gym.make("Hopper-v5", max_episode_steps=12)))


def atari():
    env = gym.make("ALE/Breakout-v5", max_episode_steps=24, frameskip=1, repeat_action_probability=0.9)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, 0, 2, screen_size=32), 2)


def cartpole(steps):
    return Member(wrappers.NormalizeObservation(gym.make("CartPole-v1", max_episode_steps=steps)))


def vector(cls, **options):
    """The first member is owed its reset at the save."""
    env = cls([functools.partial(cartpole, steps) for steps in (6, 8)], **options)
    env = wrappers.vector.RecordEpisodeStatistics(env)
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env))


def monitored():
    return Member(Monitor(gym.make("CartPole-v1", max_episode_steps=8)))


def sb3(cls, **options):
    return vec_env.VecNormalize(vec_env.VecFrameStack(cls([monitored, monitored], **options), 2))


def begin(env):
    env.action_space.seed(0)
    if isinstance(env, vec_env.VecEnv):
        env.seed(0)
        return env.reset()
    return env.reset(seed=0)[0]


def advance(env):
    """The observation, the reward and the flags."""
    if isinstance(env, vec_env.VecEnv):
        return env.step(np.array([env.action_space.sample() for _ in range(env.num_envs)]))[:3]
    observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
    if isinstance(env, gym.Env) and (terminated or truncated):
        observation = env.reset()[0]
    return observation, reward, terminated, truncated


def play(make, total, stop):
    env = make()
    loop = {"observation": begin(env), "history": ""}
    with contextlib.suppress(savegame.Interrupted):
        with savegame.Checkpointer("run", {"env": env, "loop": loop}, every=None) as ckpt:
            for step in range(ckpt.resume(), total):
                outcome = advance(env)
                loop["observation"] = outcome[0]
                loop["history"] = digest([loop["history"], outcome])
                terminate_if(step + 1 == stop)
                ckpt.step(step + 1)
    state = {"env": held_by(env), "loop": loop, "actions": env.action_space.np_random, **global_generators()}
    return ckpt.resumed, state


def play_inexactly(total, stop):
    """The stored checkpoints have no journal of Box2D, only statistics and generators. Each step is a new episode."""
    env = wrappers.NormalizeObservation(gym.make("LunarLander-v3"))
    begin(env)
    with contextlib.suppress(savegame.Interrupted), savegame.Checkpointer("run", {"env": env}, every=None) as ckpt:
        for step in range(ckpt.resume(), total):
            env.reset()
            advance(env)
            terminate_if(step + 1 == stop)
            ckpt.step(step + 1)
    return ckpt.resumed, {"statistics": env.obs_rms, "generators": [env.np_random, env.action_space.np_random]}


ENVS = {
    "classic": classic,
    "mujoco": mujoco,
    "atari": atari,
    "sync": lambda: vector(gym.vector.SyncVectorEnv),
    "async": lambda: vector(gym.vector.AsyncVectorEnv, context="fork"),
    "homemade": Shooter,
    "sb3_dummy": lambda: sb3(vec_env.DummyVecEnv),
    "sb3_subproc": lambda: sb3(vec_env.SubprocVecEnv, start_method="fork"),
}
GOLDENS = {name: Golden(functools.partial(play, make), 20) for name, make in ENVS.items()}
GOLDENS["box2d"] = Golden(play_inexactly, 3)
call = entry_point(GOLDENS)
