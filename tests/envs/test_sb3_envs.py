import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from tests.envs.harness import digest, resumed


@pytest.mark.parametrize(("cls", "options"), [(DummyVecEnv, {}), (SubprocVecEnv, {"start_method": "fork"})])
@pytest.mark.filterwarnings("ignore")
def test_a_vec_env_is_an_item(tmp_path, cls, options):
    def build(seed):
        logs = str(tmp_path / f"logs{seed}")
        env = make_vec_env("CartPole-v1", 2, seed, monitor_dir=logs, vec_env_cls=cls, vec_env_kwargs=options)
        env = VecNormalize(VecFrameStack(env, 3))
        env.reset()
        return env

    def play(env, count):
        return [digest(env.step(actions)) for actions in np.random.default_rng(0).integers(2, size=(count, 2))]

    saved, live = build(1), build(5)
    play(saved, 45)
    assert resumed(tmp_path, saved, live).exact
    assert live.env_method("get_episode_times") == saved.env_method("get_episode_times")
    assert play(live, 200) == play(saved, 200)
    saved.close()
    live.close()
