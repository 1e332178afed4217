"""Under each adapter, a run goes on with another number of envs by the remedy that its refusal gives."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from rl_games.torch_runner import Runner
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import savegame
from savegame.integrations import Adapter, rl_games, rsl_rl, skrl
from savegame.integrations.sb3 import SavegameCallback
from savegame.integrations.torchrl import SavegameHook
from tests.advice import followed
from tests.integrations import rl_games_scripts, rsl_rl_scripts, sb3_scripts, skrl_scripts, torchrl_scripts
from tests.support import assert_same


@pytest.fixture
def goes_on(tmp_path, monkeypatch):
    """`train(count, until, watch, **options)` passes `watch` a function that gives all that was learned."""
    monkeypatch.chdir(tmp_path)
    learned, at_open, real = [], [], Adapter.open

    def open_and_look(adapter, *arguments, **options):
        step = real(adapter, *arguments, **options)
        look()
        return step

    def look():
        at_open.append(copy.deepcopy(learned[-1]()))

    def check(train, counts, steps):
        train(counts[0], steps[0], learned.append)
        saved = copy.deepcopy(learned[-1]())
        monkeypatch.setattr(Adapter, "open", open_and_look)
        options, _ = followed(partial(train, counts[1], steps[1], learned.append))
        assert_same(at_open[-1], saved)
        latest = savegame.Run("run").latest
        assert latest.healthy and latest.final and latest.step >= steps[1], options
        train(counts[1], steps[1], learned.append)  # the remedy is for one start

    check.look = look
    return check


def states(*objects):
    return [dict(one.state_dict()) for one in objects]


@pytest.mark.parametrize("setup", ["ppo", "ppo_rnn", "td3_and_ppo"])
def test_skrl_in_the_middle_of_a_rollout(goes_on, setup):
    def train(count, until, watch, **options):
        trainer = skrl_scripts.build(setup, timesteps=until, count=count)
        agents = trainer.agents if isinstance(trainer.agents, list) else [trainer.agents]
        watch(lambda: [states(*agent.checkpoint_modules.values()) for agent in agents])
        skrl.attach(trainer, "run", **options)
        trainer.train()

    goes_on(train, (2, 4), (19, 40))


SB3 = {
    "ppo": lambda env: PPO("MlpPolicy", env, **sb3_scripts.on(use_sde=True)),
    "recurrent": lambda env: RecurrentPPO(
        "MlpLstmPolicy", env, **sb3_scripts.on(policy_kwargs={"net_arch": [], "lstm_hidden_size": 4})
    ),
    "sac": lambda env: SAC("MlpPolicy", env, **sb3_scripts.off()),
    "td3": lambda env: TD3(
        "MlpPolicy", env, **sb3_scripts.off(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)))
    ),
}


@pytest.mark.parametrize("counts", [(2, 4), (4, 2), (1, 2)])
@pytest.mark.parametrize("setup", SB3)
def test_sb3(goes_on, setup, counts):
    def train(count, until, watch, **options):
        env = VecNormalize(sb3_scripts.pendulums(count))
        model = SB3[setup](env)
        watch(lambda: [model.get_parameters(), vars(env.obs_rms), vars(env.ret_rms)])
        model.learn(until, callback=SavegameCallback("run", **options))

    goes_on(train, counts, (64, 128))


@pytest.mark.parametrize("env", [rsl_rl_scripts.Reach, rsl_rl_scripts.Declared, rsl_rl_scripts.Native])
@pytest.mark.parametrize("setup", ["ppo_lstm", "ppo_rnd", "sac"])
def test_rsl_rl(goes_on, monkeypatch, setup, env):
    def train(count, until, watch, **options):
        monkeypatch.setattr(rsl_rl_scripts.Reach, "num_envs", count)
        runner = rsl_rl_scripts.build(setup, env, log_dir="logs")
        learners = torch.nn.Module | torch.optim.Optimizer
        watch(partial(states, *(one for one in vars(runner.alg).values() if isinstance(one, learners))))
        rsl_rl.attach(runner, "run", **options)
        runner.learn(until)

    goes_on(train, (4, 6), (4, 8))


@pytest.mark.parametrize("setup", ["adaptive", "lstm_central_value", "sac"])
def test_rl_games(goes_on, setup):
    def train(count, until, watch, **options):
        def learned():
            own = vars(watcher.algo)
            optimizers = [one for one in own.values() if isinstance(one, torch.optim.Optimizer)]
            return states(own["model"], own.get("central_value_net", own["model"]), *optimizers)

        runner = Runner(watcher := rl_games_scripts.Watcher(lambda epoch: None))
        parameters = rl_games_scripts.parameters(setup, num_actors=count, max_epochs=until, torch_compile=False)
        runner.load(parameters)
        watch(learned)
        rl_games.attach(runner, "run", **options)
        runner.run({"train": True})

    goes_on(train, (2, 4), (4, 7))


@pytest.mark.parametrize("setup", ["dqn", "ppo"])
def test_torchrl(goes_on, monkeypatch, setup):
    def train(count, until, watch, **options):
        trainer = torchrl_scripts.build(setup, until, count=count)
        moments = [getattr(trainer.collector.env, "transform", None)] if setup == "ppo" else []
        watch(
            lambda: [
                [one.detach() for one in trainer.loss_module.parameters()],
                states(trainer.optimizer),
                [one._loc.to_dict() for one in moments],
            ]
        )
        SavegameHook("run", **options).register(trainer)
        monkeypatch.setattr(trainer.collector, "reset", lambda reset=trainer.collector.reset: (goes_on.look(), reset()))
        try:
            trainer.train()
        finally:
            trainer.collector.shutdown()

    goes_on(train, (2, 3), (2 * torchrl_scripts.BATCH, 4 * torchrl_scripts.BATCH))
