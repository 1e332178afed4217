"""Training runs under the adapters whose frameworks are only in the second environment."""

import contextlib
import functools

from ding.data import DequeBuffer
from ding.data.buffer.middleware import PriorityExperienceReplay
from ding.framework import OnlineRLContext, middleware, task
from mlagents.trainers.trainer_controller import TrainerController

import savegame
from savegame.integrations.ding import CkptSaver
from tests.floor import ding_scripts, mlagents_scripts
from tests.golden.recording import Golden, entry_point, global_generators, terminate_if

UPDATES = 2  # in each of DI-engine's iterations
UNITY_STEP = 32


def train_ding(algorithm, total, stop):
    with task.start(ctx=OnlineRLContext()):
        envs = ding_scripts.make_envs(algorithm, 2)
        cfg, policy = ding_scripts.make_policy(algorithm)
        buffer = DequeBuffer(size=10)
        if "dqn" in algorithm:
            buffer.use(PriorityExperienceReplay(buffer, IS_weight=False))
            task.use(middleware.eps_greedy_handler(cfg))
        task.use(middleware.StepCollector(cfg, policy.collect_mode, envs))
        task.use(middleware.data_pusher(cfg, buffer))
        task.use(middleware.OffPolicyLearner(cfg, policy.learn_mode, buffer))
        task.use(lambda ctx: terminate_if(ctx.train_iter == stop))
        saver = CkptSaver(policy, ".", save_finish=False)
        task.use(saver)
        with contextlib.suppress(savegame.Interrupted):
            task.run(max_step=total // UPDATES)
        return saver.resumed, {**ding_scripts.state_of(task.ctx, policy, buffer, envs), **global_generators()}


def unity_config(kind, hyperparameters, **settings):
    criteria = {"behavior": "Walker", "measure": "progress", "threshold": 0.2}
    lessons = [{"name": "near", "value": 0.1, "completion_criteria": criteria}, {"name": "far", "value": 0.5}]
    behavior = {
        "trainer_type": kind,
        "hyperparameters": {"batch_size": 8, "savegame": {"keep_last": 1}, **hyperparameters},
        "network_settings": {"hidden_units": 4, "num_layers": 1, "normalize": True},
        "max_steps": 4 * UNITY_STEP,  # schedules and lessons follow it, so the total is kept apart
        **settings,
    }
    return {"behaviors": {"Walker": behavior}, "environment_parameters": {"goal": {"curriculum": lessons}}}


def train_mlagents(config, env, total, stop):
    """Stops between episodes, where nothing is lost with the env."""
    advance, reset = TrainerController.advance, TrainerController.reset_env_if_ready
    create, seen = TrainerController._create_trainers_and_managers, {}

    def look(controller, manager):
        trainer = controller.trainers["Walker"]
        seen["report"] = getattr(trainer, "trainer", trainer).model_saver.resumed
        seen["state"] = mlagents_scripts.state_of(controller, manager.env)

    def begin_turn(controller, manager):
        if controller.trainers["Walker"].get_step >= total:
            look(controller, manager)
            raise KeyboardInterrupt
        return advance(controller, manager)

    def end_turn(controller, manager):
        reset(controller, manager)
        if controller.trainers["Walker"].get_step == stop:
            look(controller, manager)
            terminate_if(True)

    def create_in_order(controller, manager, behaviors):  # a set, whose order differs between processes
        create(controller, manager, sorted(behaviors))

    TrainerController.advance, TrainerController.reset_env_if_ready = begin_turn, end_turn
    TrainerController._create_trainers_and_managers = create_in_order
    with contextlib.suppress(savegame.Interrupted):
        mlagents_scripts.train(".", config, **env)
    return seen["report"], {"trainers": seen["state"]}


def unity(config, **env):
    return Golden(functools.partial(train_mlagents, config, env), UNITY_STEP, run="run/Walker/savegame")


SELF_PLAY = {"save_steps": 10, "swap_steps": 10, "team_change": 40, "window": 2}
GOLDENS = {
    "ding_dqn": Golden(functools.partial(train_ding, "prioritized dqn"), 6, run="ckpt/savegame"),
    "ding_sac": Golden(functools.partial(train_ding, "sac"), 6, run="ckpt/savegame"),
    "mlagents_sac": unity(unity_config("savegame_sac", {"buffer_size": 20, "steps_per_update": 8})),
    "mlagents_self_play": unity(
        unity_config("savegame_poca", {"buffer_size": 24, "num_epoch": 1}, self_play=SELF_PLAY),
        behaviors=["Walker?team=0", "Walker?team=1"],
        grouped=True,
    ),
}
call = entry_point(GOLDENS)
