import random
import signal
import zlib
from types import SimpleNamespace

import gym
import pytest
import torch
import treetensor.torch as ttorch
from ding.data import DequeBuffer
from ding.data.buffer.middleware import use_time_check
from ding.envs import BaseEnvManagerV2, DingEnvWrapper, SubprocessEnvManagerV2
from ding.framework import task
from ding.framework.context import OfflineRLContext, OnlineRLContext
from ding.framework.middleware import data_pusher
from ding.framework.task import VoidMiddleware
from ding.reward_model import RndRewardModel
from ding.utils import deep_merge_dicts

import savegame
from savegame.integrations.ding import CkptSaver
from tests.floor.ding_scripts import make_policy
from tests.floor.frozen import frozen, states
from tests.integrations.forking import KILLED, server_of
from tests.support import assert_same, flip_bit

server = server_of("tests.floor.ding_scripts")


def files(directory):
    return sorted(path.name for path in (directory / "ckpt").iterdir() if path.is_file())


def saved(directory, name):
    return torch.load(directory / "ckpt" / f"{name}.pth.tar")


@pytest.mark.parametrize(
    ("algorithm", "piece"),
    [
        ("dqn", "target updates"),
        ("prioritized dqn", "priorities"),
        ("sac", "alpha"),
        ("td3", "updates"),
        ("ppo", "normaliser"),
    ],
)
def test_a_killed_run_restores_every_piece_and_ends_as_under_the_stock_saver(server, tmp_path, algorithm, piece):
    server.run("train", tmp_path / "stock", algorithm, saver="stock")
    server.run("train", tmp_path, algorithm, stop=[7, "SIGKILL"], returncode=KILLED)
    server.run("train", tmp_path, algorithm)

    expected, resumed = states(tmp_path / "stock"), states(tmp_path)
    assert list(resumed) == [6, 7, 8, 9, 10, 11, "end"]
    assert_same(resumed, {step: expected[step] for step in resumed})
    assert resumed[6][piece] != expected[0][piece]

    assert files(tmp_path) == sorted([*files(tmp_path / "stock"), "final.pth.tar"])  # none under max_step there
    assert_same(frozen(saved(tmp_path, "iteration_12")), frozen(saved(tmp_path / "stock", "iteration_12")))
    best = max((state for state in expected.values() if "score" in state), key=lambda state: state["score"])
    assert_same(frozen(saved(tmp_path, "eval")), best["learned"])
    assert frozen(saved(tmp_path / "stock", "eval")) != best["learned"]
    server.run("open_with_stock_loader", tmp_path / "ckpt/final.pth.tar", algorithm, tmp_path)
    assert_same(states(tmp_path), expected["end"]["learned"])


def test_preemption_and_limits(server, tmp_path):
    server.run("train", tmp_path / "whole", iterations=100, limit=70)
    server.run("train", tmp_path, iterations=100, limit=50, stop=[3, "SIGTERM"], returncode=128 + signal.SIGTERM)
    for limit, iterations in ((50, [4, 5, 6]), (50, []), (70, [7, 8])):  # finished, until the limit is raised
        server.run("train", tmp_path, iterations=100, limit=limit)
        assert list(states(tmp_path)) == [*iterations, "end"]
    assert_same(states(tmp_path)["end"], states(tmp_path / "whole")["end"])


class Policy:
    """The least that CkptSaver needs. Its weight counts the updates."""

    def __init__(self):
        self._model = torch.nn.Linear(1, 1, bias=False)
        self._model.weight.data.zero_()
        self.temperature, self.updates, self.extra = 1.0, 0, "new"

    @property
    def learn_mode(self):
        return SimpleNamespace(state_dict=self._state_dict, load_state_dict=self._load)

    def _state_dict(self):
        return {"model": self._model.state_dict(), "extra": self.extra}

    def _load(self, state):
        self.extra = state["extra"]

    def learn(self, ctx, updates=3):
        self._model.weight.data += updates
        self.updates += updates
        ctx.train_iter += updates


def weight(directory, name):
    return saved(directory, name)["model"]["weight"].item()


def run(directory, iterations, *before, policy=None, context=OnlineRLContext, **options):
    policy = policy or Policy()
    with task.start(ctx=context()):
        saver = CkptSaver(policy, directory, **options)
        for middleware in (*before, lambda ctx: policy.learn(ctx, 3 * (ctx.total_step > 1)), saver):
            task.use(middleware)
        task.run(max_step=iterations)
    return saver


def evaluator(scores):
    def evaluate(ctx):
        ctx.eval_value = scores.get(ctx.total_step, ctx.eval_value)

    return evaluate


@pytest.mark.parametrize("context", [OnlineRLContext, OfflineRLContext])
def test_file_names_and_cadence(tmp_path, context):
    run(tmp_path / "ckpt", 5, train_freq=5, context=context)
    run(tmp_path, 7, train_freq=5, context=context)
    assert files(tmp_path) == [f"{name}.pth.tar" for name in ("final", "iteration_0", "iteration_12", "iteration_6")]
    assert [weight(tmp_path, name) for name in ("iteration_0", "iteration_6", "final")] == [0, 6, 15]
    run(tmp_path / "bare", 3, save_finish=False, context=context)
    assert files(tmp_path / "bare") == []


@pytest.mark.parametrize(("mode", "updates", "score"), [("max", 3, 9.0), ("min", 12, 1.0)])
def test_the_best_file_holds_the_weights_that_were_scored_also_after_a_restart(tmp_path, mode, updates, score):
    for iterations in (5, 8):
        run(tmp_path, iterations, evaluator({2: 5.0, 3: 9.0, 4: None, 5: 7.0, 6: 1.0}), mode=mode)
    best = savegame.Run(tmp_path / "ckpt/savegame-best").best
    assert (weight(tmp_path, "eval"), best.step, best.score) == (updates, updates, score)


def test_a_stop_by_other_middleware_is_final_unless_skipped(tmp_path):
    def solved(ctx):
        task.finish = ctx.total_step == 3

    for options, updates in (({}, 6), ({}, 6), ({"skip": ["progress.finished_by"]}, 12)):
        run(tmp_path, 6, solved, **options)
        assert weight(tmp_path, "final") == updates


def test_numbers_that_training_changed_are_restored_and_configured_ones_are_not(tmp_path):
    first, second = Policy(), Policy()
    first.extra, second.temperature = "learnt", 2.0
    run(tmp_path, 4, policy=first)
    assert run(tmp_path, 4, policy=second).resumed.exact
    assert (second.updates, second.temperature, second.extra) == (6, 2.0, "learnt")


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_edited_learning_rate_follows_settings(tmp_path, settings):
    def restart(rate):
        cfg, policy = make_policy("ppo")
        cfg.policy.learn.update(learning_rate=rate, lr_scheduler={"epoch_num": 4, "min_lr_lambda": 0})
        policy = type(policy)(cfg.policy)
        with task.start(ctx=OnlineRLContext()):
            saver = CkptSaver(policy, tmp_path, settings=settings)
            task.use(lambda ctx: (policy._optimizer.step(), policy._lr_scheduler.step()) and None).use(saver)
            task.run(max_step=2)
        return policy._optimizer.param_groups[0]["lr"], saver.resumed

    restart(0.01)
    rate, report = restart(0.04)
    assert (rate, bool(report.overwritten)) == ((0.02, False) if settings == "script" else (0.005, True))


def test_nan_and_damage_are_passed_over(tmp_path):
    policy = Policy()
    poison = lambda ctx: ctx.total_step == 4 and policy._model.weight.data.fill_(float("nan"))  # noqa: E731
    run(tmp_path, 5, poison, evaluator({2: 1.0}), policy=policy, train_freq=3)
    assert files(tmp_path) == [f"{name}.pth.tar" for name in ("eval", "iteration_0", "iteration_3", "iteration_6")]
    flip_bit(savegame.Run(tmp_path / "ckpt/savegame").at(6).path / "model.safetensors")
    assert run(tmp_path, 5).resumed.step == 3 and weight(tmp_path, "final") == 9


def test_a_long_buffer_of_episodes_and_its_use_counts(tmp_path):
    def pipeline(directory, iterations):
        buffer = DequeBuffer(size=300)
        buffer.use(use_time_check(buffer, max_use=1000))

        def collect(ctx):
            ctx.episodes = [[ttorch.Tensor({"obs": {"a": torch.rand(2)}})] for _ in range(110)]

        random.seed(0), torch.manual_seed(0)
        run(directory, iterations, collect, data_pusher(None, buffer), lambda ctx: buffer.sample(100))
        assert buffer.indices.get(buffer.storage[17].index) == 17
        return [(type(row.data[0].obs), frozen(row.data), row.meta) for row in buffer.storage]

    pipeline(tmp_path, 3)
    assert pipeline(tmp_path, 4) == pipeline(tmp_path / "whole", 4)


def test_old_rows_of_a_full_buffer_are_not_written_again(tmp_path, tiny_parts):
    buffer = DequeBuffer(size=256)

    def collect(ctx):
        ctx.trajectories = [{"obs": torch.rand(256)} for _ in range(4 if ctx.total_step else 256)]

    run(tmp_path, 4, collect, data_pusher(None, buffer), every=3)
    stats = savegame.Run(tmp_path / "ckpt/savegame").latest.stats
    assert stats["bytes_written"] < stats["bytes_total"] / 5


def test_a_reward_model_is_found(tmp_path):
    def pipeline():
        settings = deep_merge_dicts(RndRewardModel.default_config(), {"obs_shape": 2, "hidden_size_list": [4, 4]})
        model = RndRewardModel(settings, "cpu", tb_logger=False)
        run(tmp_path, 2, lambda ctx: model._running_mean_std_rnd_obs.update(torch.rand(3, 2).numpy()))
        return frozen([model.reward_model.state_dict(), model._running_mean_std_rnd_obs._mean])

    assert pipeline() == pipeline()


@pytest.mark.parametrize("cls", [BaseEnvManagerV2, SubprocessEnvManagerV2])
def test_envs_that_cannot_be_captured_start_anew_and_are_reported(tmp_path, cls):
    def make():
        env = gym.make("CartPole-v1")
        env.unwrapped.engine = zlib.compressobj()  # native state, as of a physics engine
        return DingEnvWrapper(env)

    def pipeline():
        envs = cls([make], cls.default_config())
        envs.seed(0)
        launches = cls is BaseEnvManagerV2
        return run(tmp_path, 1, lambda ctx: launches and envs.launch()).resumed, envs

    pipeline()
    report, envs = pipeline()
    assert envs.closed and not report.exact and report.inexact[0].startswith("env")


def test_in_async_mode(tmp_path):
    for iterations in (2, 4):
        policy = Policy()
        with task.start(async_mode=True, ctx=OnlineRLContext()):
            task.use(task.serial(policy.learn, evaluator({1: 1.0}))).use(CkptSaver(policy, tmp_path))
            task.run(max_step=iterations)
    assert (weight(tmp_path, "eval"), weight(tmp_path, "final")) == (6, 12)


def test_in_a_loop_of_the_users_own(tmp_path):
    for total in (6, 12):
        policy = Policy()
        with task.start(ctx=OnlineRLContext()):
            saver = CkptSaver(policy, tmp_path, train_freq=6)
            while not task.finish:
                policy.learn(task.ctx)
                task.finish = task.ctx.train_iter >= total
                saver(task.ctx)
        assert weight(tmp_path, "final") == weight(tmp_path, f"iteration_{total}") == total


@pytest.mark.parametrize(
    ("role", "expected"), [("collector", None), ("learner", ["final.pth.tar"]), ("evaluator", ["eval.pth.tar"])]
)
def test_roles(tmp_path, monkeypatch, role, expected):
    """Only the flag of a parallel run is set. No router is started."""
    with task.start(ctx=OnlineRLContext()), monkeypatch.context() as patch:
        patch.setattr(task, "router", SimpleNamespace(is_active=True))
        task.add_role(task.role(role))
        saver = CkptSaver(Policy(), tmp_path)
        assert isinstance(saver, VoidMiddleware) == (expected is None)
        task.use(evaluator({0: 1.0})).use(saver).run(max_step=1)
    assert expected is None or files(tmp_path) == expected


def test_refuses_to_resume_one_rank_of_several(tmp_path, monkeypatch):
    monkeypatch.setattr("savegame.integrations.ding._saver.world_size", lambda: 2)
    run(tmp_path, 3)
    with pytest.raises(savegame.SavegameError, match="only this rank"):
        run(tmp_path, 4)
    assert weight(tmp_path, "final") == 3


def test_refuses_at_start_up(tmp_path):
    with pytest.raises(TypeError, match="takes the policy itself"):
        run(tmp_path, 1, policy=Policy().learn_mode)
    buffer = DequeBuffer(size=4)
    del buffer.meta_index
    with pytest.raises(savegame.SavegameError, match=r"DI-engine 0\.5\.3: DequeBuffer has no 'meta_index'"):
        run(tmp_path, 1, data_pusher(None, buffer))
    assert run(tmp_path, 1).resumed is None
