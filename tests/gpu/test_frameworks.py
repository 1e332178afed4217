"""Frameworks on the device. A GPU machine may lack them and have no network, so a missing one is skipped by name."""

import pytest
import torch

from tests.gpu.device import CUDA, DEVICE
from tests.gpu.support import Outcome, assert_resumes_exactly, descend, kill_after_saves, mlp, noise, train


def cuda_graph_module(directory, kill):
    from tensordict.nn import CudaGraphModule

    net = mlp()
    optimizer = torch.optim.Adam(net.parameters(), capturable=CUDA)

    def update(batch):
        output = net(batch)
        descend(optimizer, output)
        return output.detach()

    fast = CudaGraphModule(update, warmup=2)
    state = {"net": net, "optimizer": optimizer}
    return train(directory, kill, state, lambda step: fast(noise(64, 32)), net.state_dict)


def test_the_cuda_graph_module_of_tensordict(tmp_path):
    pytest.importorskip("tensordict")
    assert_resumes_exactly(cuda_graph_module, tmp_path)


SB3_SETUPS = {
    "sac_gsde": ("SAC", "Pendulum-v1", {"buffer_size": 5000, "batch_size": 16, "train_freq": 4, "use_sde": True}),
    "ppo": ("PPO", "CartPole-v1", {"n_steps": 64, "n_epochs": 2}),
    "ppo_gsde": ("PPO", "Pendulum-v1", {"n_steps": 64, "n_epochs": 2, "use_sde": True}),
}


def sb3(directory, kill, setup):
    import stable_baselines3
    from stable_baselines3.common.callbacks import ConvertCallback

    from savegame.integrations.sb3 import SavegameCallback

    algorithm, env, options = SB3_SETUPS[setup]
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", env, seed=0, device=DEVICE, **options)
    saver = SavegameCallback(directory, every=64)

    def on_step(*_):
        if kill and model.num_timesteps == 200:
            kill_after_saves(saver.checkpointer)
        return True

    model.learn(320, callback=[saver, ConvertCallback(on_step)])
    return Outcome.of(model.policy.state_dict(), saver.resumed)


@pytest.mark.parametrize("setup", SB3_SETUPS)
def test_stable_baselines3(tmp_path, setup):
    pytest.importorskip("stable_baselines3")
    assert_resumes_exactly(sb3, tmp_path, setup)


def rsl_rl(directory, kill, setup):
    from savegame.integrations.rsl_rl import attach
    from tests.integrations.rsl_rl_scripts import SETUPS

    configure, env_class = SETUPS[setup]
    env, (runner_class, config) = env_class(), configure()
    env.device, env.generator = DEVICE, torch.Generator(DEVICE).manual_seed(1)
    env.position, env.episode_length_buf = env.position.to(DEVICE), env.episode_length_buf.to(DEVICE)
    torch.set_default_device(DEVICE)
    runner = runner_class(env, {**config, "num_steps_per_env": 5, "save_interval": 100}, None, device=DEVICE)

    def score(runner):
        if kill and runner.current_learning_iteration >= 5:
            kill_after_saves(saver.checkpointer)

    saver = attach(runner, directory, every=2, score=score)
    runner.learn(9)
    return Outcome.of(runner.alg.get_policy().state_dict(), saver.resumed)


@pytest.mark.parametrize("setup", ["ppo_lstm", "sac"])
def test_rsl_rl(tmp_path, setup):
    pytest.importorskip("rsl_rl")
    assert_resumes_exactly(rsl_rl, tmp_path, setup)
