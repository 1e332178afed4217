"""Playing a policy that was trained with normalisers on several envs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import savegame
from savegame import CheckpointNotFoundError, StateMismatchError, warm_start
from savegame.integrations.sb3 import SavegameCallback
from tests.support import ROOT, assert_same, run_code


def vector(count, name="Pendulum-v1"):
    envs = gym.make_vec(name, count, vectorization_mode="sync")
    return gym.wrappers.vector.NormalizeObservation(gym.wrappers.vector.NormalizeReward(envs))


def single(name="Pendulum-v1"):
    return gym.wrappers.NormalizeObservation(gym.make(name))


def play(env, steps=10):
    seen = [env.reset(seed=1)[0]]
    for _ in range(steps):
        seen.append(env.step(np.zeros(env.action_space.shape, np.float32))[0])
    return np.array(seen)


def save(path, **state):
    with savegame.Checkpointer(path, state) as ckpt:
        ckpt.save(1, score=1)
    return savegame.Run(path).best


def moments(holder):
    return holder.mean, holder.var, holder.count


@pytest.fixture
def trained():
    envs = vector(4)
    play(envs, 20)
    return envs


@pytest.mark.parametrize("make", [lambda: vector(1), single, lambda: gym.vector.SyncVectorEnv([single])])
@pytest.mark.parametrize("options", [{}, {"item": "envs"}])
def test_four_envs_are_played_on_one_with_frozen_statistics(tmp_path, trained, make, options):
    env = make()
    assert "frozen" in str(warm_start(env, save(tmp_path, envs=trained), **options))
    raw, statistics = play(gym.make("Pendulum-v1")), trained.obs_rms
    expected = (raw - statistics.mean) / np.sqrt(statistics.var + 1e-8)
    np.testing.assert_allclose(play(env).reshape(raw.shape), expected, rtol=1e-6)


def test_the_advice_of_a_refused_restore_works(tmp_path, trained):
    best, env = save(tmp_path, envs=trained), vector(1)
    with pytest.raises(StateMismatchError, match="warm_start"):
        best.restore({"envs": env})
    assert sorted(warm_start(env, best, item="envs").loaded) == ["obs_rms", "return_rms"]
    play(env)
    assert_same(moments(env.obs_rms), moments(trained.obs_rms))
    assert_same(moments(env.env.return_rms), moments(trained.env.return_rms))


def test_policy_and_env_in_one_call_or_neither(tmp_path, trained, caplog):
    old, new = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
    save(tmp_path, policy=old, envs=trained)
    with pytest.raises(StateMismatchError, match=r"mismatched +obs_rms +\(3,\) +\(4,\)"):
        warm_start({"policy": new, "envs": single("CartPole-v1")}, tmp_path)
    assert not torch.equal(new.weight, old.weight)
    report = warm_start({"policy": new, "envs": (env := single())}, tmp_path)
    assert report.loaded == ["policy.weight", "policy.bias", "envs.obs_rms"] and not caplog.text
    assert torch.equal(new.weight, old.weight) and env.obs_rms.count == trained.obs_rms.count


def test_a_dry_run_and_training_on_from_a_live_env(trained):
    env, count = single(), trained.obs_rms.count
    assert warm_start(env, trained, dry_run=True).loaded == ["obs_rms"]
    assert env.obs_rms.count < 1 and env.update_running_mean
    warm_start(env, trained, freeze=False)
    play(env, 5)
    assert (env.obs_rms.count, trained.obs_rms.count) == (pytest.approx(count + 6), count)


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_normaliser_in_each_env_is_pooled(tmp_path, kind):
    envs, env = kind([single] * 2), single()
    try:
        play(envs, 50)
        assert "pooled over 2 envs" in str(warm_start(env, save(tmp_path, envs=envs)))
        if kind is gym.vector.AsyncVectorEnv:
            with pytest.raises(ValueError, match="in the function that makes each env"):
                warm_start(envs, tmp_path)
    finally:
        envs.close()
    raw = play(gym.make_vec("Pendulum-v1", 2, vectorization_mode="sync"), 50).reshape(-1, 3)
    np.testing.assert_allclose([env.obs_rms.mean, env.obs_rms.var], [raw.mean(0), raw.var(0)], rtol=1e-3, atol=1e-4)


def test_stable_baselines3_from_its_adapter_and_its_own_file(tmp_path):
    def model_on(count):
        return PPO("MlpPolicy", VecNormalize(make_vec_env("Pendulum-v1", count)), n_steps=16, batch_size=16, n_epochs=1)

    model = model_on(4).learn(64, callback=SavegameCallback(tmp_path / "run"))
    model.env.save(tmp_path / "statistics.pkl")
    player, other = model_on(1), single()
    warm_start({"policy": player.policy, "normalizer": player.env}, tmp_path / "run")
    observation = player.env.reset()
    assert_same(observation, model.env.normalize_obs(player.env.get_original_obs()))
    assert_same(player.predict(observation, deterministic=True), model.predict(observation, deterministic=True))
    for source in (tmp_path / "run", tmp_path / "statistics.pkl"):
        warm_start(other := single(), source)
        assert_same(moments(other.obs_rms), moments(model.env.obs_rms))


def test_observations_that_are_a_dict(tmp_path):
    def in_parts():
        env = gym.make("Pendulum-v1")
        space = gym.spaces.Dict(angle=gym.spaces.Box(-1, 1, (2,)), speed=gym.spaces.Box(-8, 8, (1,)))
        return gym.wrappers.TransformObservation(env, lambda obs: {"angle": obs[:2], "speed": obs[2:]}, space)

    old, new = VecNormalize(make_vec_env(in_parts, 4)), VecNormalize(make_vec_env(in_parts, 1))
    old.reset()
    assert warm_start(new, save(tmp_path, env=old)).loaded == ["obs_rms.angle", "obs_rms.speed", "return_rms"]
    new.reset()
    assert_same(*([moments(one) for one in env.obs_rms.values()] for env in (new, old)))


def test_which_normaliser_is_meant(tmp_path, trained):
    best = save(tmp_path, envs=trained, eval_env=single(), world={"size": 3}, tasks=vector(2))
    with pytest.raises(CheckpointNotFoundError, match=r"several normalisers that differ: envs.*eval_env.*item="):
        warm_start(single(), best)
    with pytest.raises(CheckpointNotFoundError, match=r"no normaliser's statistics under 'world'.*tasks"):
        warm_start(single(), best, item="world")
    assert warm_start(single(), best, item="tasks").loaded == ["obs_rms"]
    warm_start(env := single(), {"scale": vars(trained.obs_rms)}, item="scale")
    assert_same(moments(env.obs_rms), moments(trained.obs_rms))


def test_an_env_that_lacks_the_normaliser(trained, caplog):
    with pytest.raises(ValueError, match=r"has no normaliser.*Wrap it"):
        warm_start(gym.make("Pendulum-v1"), trained)
    warm_start(gym.wrappers.NormalizeReward(gym.make("Pendulum-v1")), trained)
    assert "a normaliser that this env lacks" in caplog.text


def test_a_wrapper_with_no_switch_is_not_called_frozen(trained):
    env = gym.Wrapper(gym.make("Pendulum-v1"))
    env.obs_rms = gym.wrappers.utils.RunningMeanStd(shape=(3,))
    with pytest.raises(ValueError, match="freeze=False"):
        warm_start(env, trained)
    assert env.obs_rms.count < 1
    warm_start(env, trained, freeze=False)
    assert_same(moments(env.obs_rms), moments(trained.obs_rms))


@pytest.mark.parametrize(
    "run, item",
    [
        ("envs/classic", None),
        ("adapters/sb3_ppo", None),
        ("envs/sync", "env.SyncVectorEnv"),
        ("envs/async", "env.AsyncVectorEnv"),
    ],
)
def test_runs_of_format_1(run, item):
    env = single("CartPole-v1" if item else "Pendulum-v1")
    report = warm_start(env, ROOT / "tests/golden/v1" / run / "run", item=item)
    assert report.loaded == ["obs_rms"] and ("pooled over 2 envs" in str(report)) == bool(item)
    assert env.obs_rms.count > 1 and env.obs_rms.mean.any()


def test_wrong_arguments(trained):
    with pytest.raises(ValueError, match="not to an env"):
        warm_start(single(), trained, resize=True)
    with pytest.raises(ValueError, match="keys of the dict are the items"):
        warm_start({"envs": single()}, {}, item="envs")
    with pytest.raises(TypeError, match="not a dict of Tensor"):
        warm_start(torch.nn.Linear(1, 1).state_dict(), {})


def test_it_needs_no_torch(tmp_path, trained):
    save(tmp_path, envs=trained)
    code = """
        import sys
        sys.modules["torch"] = None
        import gymnasium as gym, savegame
        env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
        savegame.warm_start(env, sys.argv[1])
        print(round(env.obs_rms.count))
    """
    assert run_code(code, tmp_path).stdout.strip() == "84"
