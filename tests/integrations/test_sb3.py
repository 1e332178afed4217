import gc
import logging
import os
import signal
import weakref

import numpy as np
import pytest
import torch
from sb3_contrib import ARS
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

import savegame
from savegame.integrations.sb3 import SavegameCallback, _model
from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.integrations.sb3_scripts import SETUPS, TOTAL, At, evaluator, off, on, outcome, pendulums
from tests.support import assert_same

server = server_of("tests.integrations.sb3_scripts")


@pytest.mark.parametrize("setup", [name for name in SETUPS if name != "dqn_opaque"])
def test_killed_twice_it_ends_as_a_run_without_savegame(server, tmp_path, setup):
    server.run("train", setup, tmp_path / "straight.pt")
    script = ("train", setup, tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, kill_at=39, returncode=KILLED)  # off-policy: in the warm-up
    server.run(*script, kill_at=150, returncode=KILLED)  # after the buffer has wrapped
    last = savegame.Run(tmp_path / "run").latest.step
    assert 128 <= last < 150
    assert f"resumed {last} True" in server.run(*script)
    assert_same_result(tmp_path)
    assert savegame.Run(tmp_path / "run").latest.final


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT"])
def test_a_signal_to_the_whole_job_saves_at_the_next_rollout(server, tmp_path, how):
    server.run("train", "ppo_gsde_workers", tmp_path / "straight.pt")
    script = ("train", "ppo_gsde_workers", tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, kill_at=70, how=how, returncode=128 + getattr(signal, how))
    assert "resumed 80 True" in server.run(*script)
    assert_same_result(tmp_path)


def test_signals_are_not_swallowed_after_learn_has_raised(server, tmp_path):
    server.run("crash_then_terminate", tmp_path, returncode=-signal.SIGTERM)


@pytest.mark.parametrize(("setup", "reset", "kill_at"), [("td3", False, 140), ("td3", False, 100), ("a2c", True, 70)])
def test_a_script_with_several_learn_calls_resumes_in_the_right_one(server, tmp_path, setup, reset, kill_at):
    options = {"totals": [45, 45, 90], "reset": reset}
    server.run("train", setup, tmp_path / "straight.pt", **options)
    script = ("train", setup, tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, kill_at=kill_at, returncode=KILLED, **options)
    server.run(*script, **options)
    assert_same_result(tmp_path)
    assert savegame.Run(tmp_path / "run").latest.step == 48 + 48 + 96


def test_the_best_and_the_evaluator_survive_a_kill(server, tmp_path):
    server.run("train", "sac_gsde", tmp_path / "straight.pt", tmp_path / "straight", evaluate=True)
    script = ("train", "sac_gsde", tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, evaluate=True, kill_at=110, returncode=KILLED)
    server.run(*script, evaluate=True)
    assert_same_result(tmp_path)
    one, other = savegame.Run(tmp_path / "straight").best, savegame.Run(tmp_path / "run").best
    assert (one.step, one.score) == (other.step, other.score)


def test_the_best_checkpoint_has_the_weights_and_statistics_that_were_scored(tmp_path):
    evaluation = EvalCallback(VecNormalize(pendulums(seed=9), training=False), eval_freq=12, n_eval_episodes=1)
    scored = {}

    def note():
        scored[model.num_timesteps] = (
            evaluation.last_mean_reward,
            {name: value.clone() for name, value in model.policy.state_dict().items()},
            evaluation.eval_env.obs_rms.mean.copy(),
        )

    evaluation.callback = ConvertCallback(lambda *_: note() or True)
    model = SETUPS["ppo"]()
    model.learn(TOTAL, callback=SavegameCallback(tmp_path, evaluation=evaluation, every=None, keep_last=1))

    assert list(scored) == [32, 48, 80, 96, 128, 144, 176, 192]  # the first rollout's end at or past each 24
    best = savegame.Run(tmp_path).best
    score, weights, mean = scored[best.step]
    assert best.score == score == max(one[0] for one in scored.values())
    assert_same(dict(best.load("policy")), weights)
    assert_same(best.load("normalizer")["obs_rms"].mean, mean)


def test_a_finished_run_trains_no_further_unless_the_total_grows(tmp_path):
    def learn(total, directory):
        model = PPO("MlpPolicy", pendulums(), **on(use_sde=True))
        return model.learn(total, callback=directory and SavegameCallback(directory))

    first = outcome(learn(30, tmp_path))
    assert_same(outcome(learn(30, tmp_path)), first)
    assert [one.step for one in savegame.Run(tmp_path).checkpoints] == [32]
    assert_same(outcome(learn(64, tmp_path)), outcome(learn(64, None)))


@pytest.mark.parametrize(("algorithm", "options"), [(SAC, off), (PPO, on)])
def test_gsde_noise_is_restored_onto_the_device_of_the_network(tmp_path, algorithm, options):
    """The meta device stands in for a GPU: a model is built on the CPU and then moved there, without its noise."""

    def build(device):
        return algorithm("MlpPolicy", pendulums(2), **options(use_sde=True, device=device))

    build("cpu").learn(16, callback=SavegameCallback(tmp_path))
    model = build("meta")
    distribution = getattr(model, "actor", model.policy).action_dist
    assert distribution.exploration_mat.is_cpu
    savegame.Run(tmp_path).latest.restore({"gsde": _model.exploration_item(model)})
    assert distribution.exploration_mat.is_meta and distribution.exploration_matrices.is_meta


def test_a_call_that_raised_can_be_made_again(tmp_path):
    model = SETUPS["a2c"]().learn(16, callback=SavegameCallback(tmp_path))
    with pytest.raises(ZeroDivisionError):
        model.learn(16, callback=[SavegameCallback(tmp_path), At(10, lambda: 1 / 0)])
    model.learn(16, callback=SavegameCallback(tmp_path))
    assert [one.step for one in savegame.Run(tmp_path).checkpoints] == [16, 32]


def test_a_run_that_evaluation_stopped_stays_stopped(tmp_path):
    for _ in range(2):
        evaluation = evaluator(callback_on_new_best=StopTrainingOnRewardThreshold(-1e9))
        model = SETUPS["sac_gsde"]().learn(TOTAL, callback=SavegameCallback(tmp_path, evaluation=evaluation))
        assert model.num_timesteps == 20
        assert [(one.step, one.final) for one in savegame.Run(tmp_path).checkpoints] == [(20, True)]


def test_a_stop_in_mid_rollout_is_saved_as_inexact_and_goes_on(tmp_path):
    stopped = SETUPS["dqn"]().learn(TOTAL, callback=[SavegameCallback(tmp_path), At(50, lambda: False)])
    assert_same(dict(savegame.Run(tmp_path).latest.load("policy")), dict(stopped.policy.state_dict()))
    saver = SavegameCallback(tmp_path)
    assert SETUPS["dqn"]().learn(TOTAL, callback=saver).num_timesteps >= TOTAL
    assert (saver.resumed.step, saver.resumed.exact) == (50, False)
    assert "unfinished_rollout" in saver.resumed.inexact[0]


def test_an_env_that_cannot_be_saved_is_reported_and_starts_new_episodes(tmp_path):
    first = SETUPS["dqn_opaque"]().learn(44, callback=SavegameCallback(tmp_path))
    assert not first.replay_buffer.dones[43]
    saver, model = SavegameCallback(tmp_path), SETUPS["dqn_opaque"]()
    model.learn(48, callback=saver)
    assert not saver.resumed.exact
    assert model.replay_buffer.dones[43] and model.replay_buffer.timeouts[43]
    assert np.abs(model.replay_buffer.observations[44]).max() <= 0.05  # how CartPole starts


def test_other_callbacks_keep_their_rhythm_and_may_come_and_go(tmp_path, caplog):
    def learn(total, *more):
        evaluation = evaluator(eval_freq=15, log_path=tmp_path)
        SETUPS["sac_gsde"]().learn(total, callback=[SavegameCallback(tmp_path / "run"), evaluation, *more])
        return evaluation.evaluations_timesteps

    assert learn(20) == [15]
    assert learn(48, At(None, None)) == [15, 30, 45]
    assert "evaluation=" in caplog.text


def test_own_state_start_from_skip_and_allow_new(tmp_path):
    lesson = {"level": 3}
    first = SETUPS["dqn"]().learn(48, callback=SavegameCallback(tmp_path / "a", state={"lesson": lesson}))
    state = {"lesson": {"level": 0}, "added": [1]}
    saver = SavegameCallback(tmp_path / "b", state=state, start_from=tmp_path / "a", skip=["replay"], allow_new="added")
    second = SETUPS["dqn"]().learn(56, callback=saver)
    assert state == {"lesson": {"level": 3}, "added": [1]}
    assert (first.replay_buffer.pos, second.replay_buffer.pos) == (48, 8)
    assert savegame.Run(tmp_path / "a").latest.step == 48


def test_a_model_from_a_zip_file_resumes(tmp_path):
    SETUPS["sac_gsde"]().learn(8).save(tmp_path / "start")

    def learn(total, callback):
        return SAC.load(tmp_path / "start", pendulums()).learn(total, callback, reset_num_timesteps=False)

    learn(16, SavegameCallback(tmp_path / "run"))
    assert_same(outcome(learn(48, SavegameCallback(tmp_path / "run"))), outcome(learn(48, None)))


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_edited_learning_rate_holds_and_an_env_setting_follows_settings(tmp_path, caplog, settings):
    def learn(total, rate, gravity):
        env = make_vec_env("Pendulum-v1", env_kwargs={"g": gravity})
        model = PPO("MlpPolicy", env, learning_rate=lambda left: rate * (1 + left), **on())
        saver = SavegameCallback(tmp_path, settings=settings)
        model.learn(total, callback=saver)
        return model.policy.optimizer.param_groups[0]["lr"], env.get_attr("g")[0], saver.resumed

    learn(8, 1e-2, 10.0)
    assert not learn(16, 1e-2, 10.0)[2].overwritten and not caplog.records  # it has only decayed
    rate, gravity, report = learn(24, 3e-3, 5.0)
    assert (rate, gravity) == (3e-3, 5.0 if settings == "script" else 10.0)
    assert [one[1:] for one in report.overwritten] == ([] if settings == "script" else [(5.0, 10.0)])


class Annealing(PPO):
    def train(self):
        self.rounds = getattr(self, "rounds", 0) + 1
        self.ent_coef /= 2
        super().train()


def test_numbers_that_training_changes_are_restored_and_settings_are_not(tmp_path):
    def learn(total, **settings):
        model = Annealing("MlpPolicy", "CartPole-v1", **on(ent_coef=1.0, **settings))
        return model.learn(total, callback=SavegameCallback(tmp_path))

    learn(16)
    learn(24)
    model = learn(32, vf_coef=0.25)
    assert (model.rounds, model.ent_coef, model.vf_coef) == (4, 1 / 16, 0.25)


class Curious(PPO):
    """Keeps a network, an array and a list that Stable-Baselines3 knows nothing of."""

    def _setup_model(self):
        super()._setup_model()
        self.predictor, self.visits, self.history, self.layers = torch.nn.Linear(1, 1), np.zeros(2), [], [8]

    def train(self):
        self.predictor.bias.data += torch.rand(1)
        self.visits += 1
        self.history.append(self.num_timesteps)
        self.ent_coef = abs(self.predictor.bias.item()) * self.visits[0] / sum(self.history)
        super().train()


def test_what_a_subclass_adds_is_saved_or_named(tmp_path):
    def learn(total, directory, **attributes):
        model, saver = Curious("MlpPolicy", "CartPole-v1", **on()), directory and SavegameCallback(directory)
        vars(model).update(attributes)
        return model.learn(total, callback=saver), saver and saver.resumed

    learn(16, tmp_path)
    model, report = learn(32, tmp_path, layers=[16])
    assert_same(outcome(model), outcome(learn(32, None)[0]))
    assert report.exact and (model.history, model.layers) == ([8, 16, 24, 32], [16])
    learn(8, tmp_path / "gap", rows=os.walk("."))
    assert "adjusted.rows" in learn(8, tmp_path / "gap", rows=os.walk("."))[1].inexact[0]


def test_ars_goes_on_exactly_from_its_end_and_between_evaluations(tmp_path):
    def learn(total, directory, *others):
        model = ARS("LinearPolicy", pendulums(length=4), n_delta=1, zero_policy=False, seed=0)
        saver = SavegameCallback(
            directory, every=8, score=lambda model: torch.rand(1) if model.num_timesteps > 8 else 0
        )
        model.learn(total, callback=[saver, *others])
        return model.weights, outcome(model), saver.resumed and saver.resumed.exact

    learn(8, tmp_path / "run")
    with pytest.raises(ZeroDivisionError):
        learn(48, tmp_path / "run", At(30, lambda: 1 / 0))
    assert_same(learn(48, tmp_path / "run"), (*learn(48, tmp_path / "straight")[:2], True))


class Relabelling(ReplayBuffer):
    bonus = 0

    def add(self, *arguments):
        super().add(*arguments)
        self.bonus += 1
        self.rewards[0] = self.bonus


def test_a_subclass_of_the_buffer_is_saved_whole_and_promises_nothing(tmp_path):
    def build():
        return DQN("MlpPolicy", "CartPole-v1", **off(replay_buffer_class=Relabelling))

    build().learn(20, callback=SavegameCallback(tmp_path))
    buffer = build().learn(20, callback=SavegameCallback(tmp_path)).replay_buffer
    assert (buffer.bonus, buffer.rewards[0], buffer.pos) == (20, 20, 20)


@pytest.mark.parametrize("kind", ["plain", "compact", "her"])
def test_every_incremental_save_of_a_wrapping_buffer_is_right(tmp_path, monkeypatch, caplog, kind):
    from savegame.snapshot import audit, units

    monkeypatch.setattr(units, "CUT_FROM_BYTES", 256)
    monkeypatch.setattr(units, "MIN_PART_BYTES", 128)
    monkeypatch.setattr(audit, "AUDIT_BYTES", 1)
    options = {
        "plain": {},
        "compact": {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        "her": {"replay_buffer_class": HerReplayBuffer},
    }[kind]
    policy, env = ("MultiInputPolicy", BitFlippingEnv(5)) if kind == "her" else ("MlpPolicy", "CartPole-v1")
    model = DQN(policy, env, **off(learning_starts=1000, buffer_size=50, **options))
    names = ["observations", "actions", "rewards", "dones", *(["ep_start", "ep_length"] if kind == "her" else [])]
    checked = []

    class Saver(SavegameCallback):
        def _on_rollout_start(self):
            super()._on_rollout_start()
            self.checkpointer.wait()
            latest = savegame.Run(tmp_path).latest
            if latest and latest.step == model.num_timesteps:
                saved = latest.load("replay")
                assert_same([saved[name] for name in names], [getattr(model.replay_buffer, name) for name in names])
                checked.append(len(list((latest.path / "replay").iterdir())))

    with caplog.at_level(logging.WARNING, "savegame"):
        model.learn(120, callback=Saver(tmp_path, every=12))
    assert len(checked) == 9 and max(checked) > 10
    assert not caplog.records


def test_a_model_that_does_not_fit_is_refused_and_the_run_is_free_again(tmp_path):
    SETUPS["dqn"]().learn(8, callback=SavegameCallback(tmp_path))
    with pytest.raises(savegame.StateMismatchError, match=r"replay.observations +saved \(100, 1, 4\)"):
        DQN("MlpPolicy", "CartPole-v1", **off(buffer_size=200)).learn(8, callback=SavegameCallback(tmp_path))
    with pytest.raises(savegame.StateMismatchError, match="2 envs"):
        DQN("MlpPolicy", make_vec_env("CartPole-v1", 2), **off()).learn(8, callback=SavegameCallback(tmp_path))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("name", ["_n_calls", "_n_updates", "_last_original_obs", "replay_buffer.timeouts"])
def test_a_version_without_a_private_attribute_is_refused_at_the_start(tmp_path, name):
    model = SETUPS["dqn"]()
    owner, _, name = name.rpartition(".")
    delattr(getattr(model, owner) if owner else model, name)
    with pytest.raises(savegame.SavegameError, match=rf"version of stable-baselines3 \d.*'{name}'"):
        model.learn(8, callback=SavegameCallback(tmp_path))
    assert model.num_timesteps == 0


def test_wrong_arguments(tmp_path):
    with pytest.raises(TypeError, match="Did you mean 'keep_last'"):
        SavegameCallback(tmp_path, keeplast=1)
    with pytest.raises(TypeError, match="score="):
        SavegameCallback(tmp_path, evaluation=lambda model: 0)
    with pytest.raises(ValueError, match="another name"):
        SETUPS["dqn"]().learn(8, callback=SavegameCallback(tmp_path, state={"policy": {}}))
    with pytest.raises(ValueError, match="Take it out of the list"):
        twice = evaluator()
        SETUPS["sac_gsde"]().learn(8, callback=[SavegameCallback(tmp_path, evaluation=twice), twice])


def test_a_model_is_freed_after_its_run_and_its_file_needs_no_savegame(tmp_path):
    model = SETUPS["dqn"]()
    model.learn(8, callback=SavegameCallback(tmp_path / "run"))
    model.save(tmp_path / "model.zip")
    assert type(model).load(tmp_path / "model.zip")._savegame_calls == ()
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
