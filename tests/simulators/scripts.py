"""Training scripts that know nothing of savegame. Each kills itself if KILL_AT says so."""

FLAT = """
import hashlib, os, signal, sys
import gymnasium as gym
import numpy as np

def make():
    return gym.wrappers.RecordEpisodeStatistics(gym.make(sys.argv[1], max_episode_steps=30))

envs = getattr(gym.vector, sys.argv[2])([make, make])
obs, _ = envs.reset(seed=0)
envs.action_space.seed(0)
seen = ""
for step in range(200):
    if str(step) == os.environ.get("KILL_AT"):
        os.killpg(0, signal.SIGKILL)
    obs, reward, *_ = envs.step(envs.action_space.sample())
    seen = hashlib.sha1(seen.encode() + obs.tobytes() + reward.tobytes()).hexdigest()
print("FINAL", seen)
"""

OF_A_PLAYER = """
import hashlib, importlib, os, signal, sys

player = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])[sys.argv[3]]()
seen, episodes = "", 0
for step in range(1_000_000):
    if episodes == 2 and step % 2 == 1 and "KILL_AT" in os.environ:
        os.killpg(0, signal.SIGKILL)
    result, has_ended = player.advance()
    seen, episodes = hashlib.sha1((seen + result).encode()).hexdigest(), episodes + has_ended
    if episodes == 6:
        break
print("FINAL", seen)
"""

SB3 = """
import hashlib, sys
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from savegame.integrations.sb3 import SavegameCallback

def train(directory, name, cls, steps):
    options = {"start_method": "fork"} if cls is vec_env.SubprocVecEnv else {}
    env = make_vec_env(name, 2, env_kwargs={"max_episode_steps": 20}, vec_env_cls=cls, vec_env_kwargs=options)
    model = PPO("MlpPolicy", vec_env.VecNormalize(env), n_steps=16, batch_size=32, n_epochs=1, seed=0)
    model.learn(steps, callback=(callback := SavegameCallback(directory)))
    assert callback.resumed is None or callback.resumed.exact, callback.resumed
    env.close()
    return hashlib.sha1(model.policy.parameters_to_vector().tobytes()).hexdigest()

for steps, directory in zip(sys.argv[1::2], sys.argv[2::2]):
    cases = ("LunarLander-v3", vec_env.DummyVecEnv), ("BipedalWalker-v3", vec_env.SubprocVecEnv)
    print([train(f"{directory}-{name}", name, cls, int(steps)) for name, cls in cases])
"""

BULLET_WITHOUT_AN_ENV = """
import sys
import pybullet
import savegame

pybullet.connect(pybullet.DIRECT)
for step in (loop := savegame.resumable(range(int(sys.argv[1])), "run")):
    pybullet.stepSimulation()
print(loop.resumed and loop.resumed.inexact)
"""

C_WITHOUT_AN_ENV = """
import ctypes, sys
import savegame

libc, total = ctypes.CDLL(None), 0
for step in (loop := savegame.resumable(range(int(sys.argv[1])), sys.argv[2], exclude=sys.argv[3:])):
    total += libc.rand()
print(loop.resumed and loop.resumed.inexact)
"""

MJLAB = """
import dataclasses, hashlib, sys
import mjlab.tasks
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks import registry
from savegame.integrations.rsl_rl import attach

task = "Mjlab-Velocity-Flat-Unitree-Go1"
config, agent = registry.load_env_cfg(task), registry.load_rl_cfg(task)
config.scene.num_envs, config.seed, config.episode_length_s = 2, 1, 0.12
agent.num_steps_per_env, agent.logger = 8, "tensorboard"
runner = MjlabOnPolicyRunner(RslRlVecEnvWrapper(ManagerBasedRlEnv(config, "cpu")), dataclasses.asdict(agent))
run = attach(runner, sys.argv[1])
runner.learn(int(sys.argv[2]))
assert run.resumed is None or run.resumed.exact, run.resumed
weights = runner.alg.get_policy().state_dict().values()
print("FINAL", hashlib.sha1(b"".join(one.numpy().tobytes() for one in weights)).hexdigest())
"""
