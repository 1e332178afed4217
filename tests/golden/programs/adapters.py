"""Training runs under each adapter. The trainers are those of the adapters' own tests."""

import contextlib
import functools

import numpy as np
import torch
from omegaconf import OmegaConf
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import savegame
from savegame.integrations import lerobot, rsl_rl, sb3, torchrl, transformers
from tests.golden.recording import Golden, entry_point, global_generators, terminate_if
from tests.integrations import model_save_scripts, rsl_rl_scripts, torchrl_scripts, transformers_script
from tests.integrations.sb3_scripts import off, on, pendulums


def arrays_of(holder):
    return {name: value for name, value in sorted(vars(holder).items()) if isinstance(value, np.ndarray | int)}


def sb3_ppo():
    return PPO("MlpPolicy", VecNormalize(pendulums(2)), **on())


def sb3_sac():
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
    return SAC("MlpPolicy", pendulums(), **off(action_noise=noise, learning_starts=16, buffer_size=40))


def train_sb3(make, total, stop):
    model = make()
    callback = sb3.SavegameCallback("run", score=lambda model: terminate_if(model.num_timesteps == stop))
    with contextlib.suppress(savegame.Interrupted):
        model.learn(total, callback=callback)
    counters = ("num_timesteps", "_n_updates", "_episode_num")
    state = {
        "parameters": model.get_parameters(),
        "counters": {name: getattr(model, name) for name in counters},
        "episodes": [(episode["r"], episode["l"]) for episode in model.ep_info_buffer],
        "observations": [model._last_obs, model._last_episode_starts, model._last_original_obs],
        "envs": [model.env.get_attr(name) for name in ("state", "np_random")],
        "exploration": [model.action_space.np_random, getattr(model.action_noise, "noise_prev", None)],
        "entropy": getattr(model, "log_ent_coef", None),
    }
    if normalizer := model.get_vec_normalize_env():
        state["normalizer"] = [normalizer.obs_rms, normalizer.ret_rms, normalizer.returns]
    if buffer := getattr(model, "replay_buffer", None):
        state["replay"] = arrays_of(buffer)
    return callback.resumed, {**state, **global_generators()}


def train_rsl_rl(setup, total, stop):
    runner = rsl_rl_scripts.build(setup)
    saver = rsl_rl.attach(runner, "run")
    runner.iteration_callbacks.append(lambda runner, iteration, *_: terminate_if(iteration + 1 == stop))
    with contextlib.suppress(savegame.Interrupted):
        runner.learn(total, init_at_random_ep_len=True)
    state = {
        "algorithm": runner.alg.save(),
        "progress": [runner.current_learning_iteration, runner.alg.learning_rate],
        "env": [runner.env.position, runner.env.episode_length_buf, runner.env.generator],
    }
    return saver.resumed, {**state, **global_generators()}


def train_torchrl(setup, total, stop):
    trainer = torchrl_scripts.build(setup, total)
    hook = torchrl.SavegameHook("run")
    hook.register(trainer)
    trainer.register_op("post_steps", lambda: terminate_if(trainer.collected_frames == stop))
    with contextlib.suppress(savegame.Interrupted):
        trainer.train()
    names = ("weights", "optimizer", "replay", "frames", "updates")
    return hook.resumed, {**dict(zip(names, torchrl_scripts.outcome(trainer), strict=True)), **global_generators()}


def train_transformers(total, stop):
    """The schedule does not depend on the total, which differs from start to start."""
    schedule = {"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2, "eval_steps": 2}
    stopper = transformers_script.At(stop, lambda: terminate_if(True))
    trainer = transformers_script.make_trainer(".", [stopper], max_steps=total, **schedule)
    callback = transformers.SavegameCallback(trainer, "run", keep_last=1, keep_best=0)
    trainer.add_callback(callback)
    with contextlib.suppress(savegame.Interrupted):
        trainer.train()
    state = {
        "model": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "scheduler": trainer.lr_scheduler.state_dict(),
        "progress": [trainer.state.global_step, trainer.state.epoch],
        "evaluations": [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry],
    }
    return callback.resumed, state


def train_model_save(total, stop):
    callback = transformers.ModelSaveCallback(".", export=False)
    trainer = model_save_scripts.RLTrainer(callback, total)
    control = trainer.handler.on_train_begin(trainer.args, trainer.state, model_save_scripts.TrainerControl())
    with contextlib.suppress(savegame.Interrupted):
        while trainer.state.global_step < total:
            trainer.update()
            terminate_if(trainer.state.global_step == stop)
            trainer.handler.on_step_end(trainer.args, trainer.state, control)
        trainer.handler.on_train_end(trainer.args, trainer.state, control)
    return callback.resumed, {**trainer.result(), **global_generators()}


def train_lerobot(total, stop):
    config = OmegaConf.create({"seed": 1, "env": {"name": "pusht"}, "fps": 10, "wandb": {"enable": False}})
    policy = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(policy.parameters(), 0.1)
    items = {"policy": policy, "optimizer": optimizer}
    with contextlib.suppress(savegame.Interrupted), lerobot.Logger("run", "job", config, items) as logger:
        for step in range(logger.resume(), total):
            loss = policy(torch.randn(8, 4)).abs().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            logger.log_dict({"loss": loss}, step)
            terminate_if(step + 1 == stop)
            logger.step(step + 1)
    return logger.resumed, {**{name: item.state_dict() for name, item in items.items()}, **global_generators()}


GOLDENS = {
    "sb3_ppo": Golden(functools.partial(train_sb3, sb3_ppo), 32),
    "sb3_sac": Golden(functools.partial(train_sb3, sb3_sac), 48),
    "rsl_rl_lstm": Golden(functools.partial(train_rsl_rl, "ppo_lstm"), 2),
    "rsl_rl_sac": Golden(functools.partial(train_rsl_rl, "sac"), 4),
    "torchrl_hooks": Golden(functools.partial(train_torchrl, "by_hand"), 60),
    "torchrl_sac": Golden(functools.partial(train_torchrl, "sac"), 24),
    "torchrl_ppo": Golden(functools.partial(train_torchrl, "ppo"), 24),
    "transformers": Golden(train_transformers, 3),
    "model_save": Golden(train_model_save, 3, run="savegame"),
    "lerobot": Golden(train_lerobot, 3),
}
call = entry_point(GOLDENS)
