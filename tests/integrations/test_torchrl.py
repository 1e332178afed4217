import logging
import signal

import pytest
import torch
from tensordict import NonTensorData, TensorDict
from torchrl import data, envs, trainers

import savegame
from savegame.integrations.torchrl import SavegameHook
from savegame.integrations.torchrl._tensordicts import pack, unpack
from tests.integrations.forking import KILLED, assert_same_result, server_of
from tests.integrations.torchrl_scripts import SETUPS, TOTAL, Native, build, outcome, replay_of
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*experimental")

server = server_of("tests.integrations.torchrl_scripts")


@pytest.mark.parametrize("setup", SETUPS)
def test_killed_twice_it_ends_as_a_run_without_savegame(server, tmp_path, setup):
    server.run("train", setup, tmp_path / "straight.pt")
    script = ("train", setup, tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, scratch=tmp_path / "scratch", kill_at=36, returncode=KILLED)
    server.run(*script, scratch=tmp_path / "scratch", kill_at=96, returncode=KILLED)  # the buffer has wrapped
    assert "resumed 72 True" in server.run(*script, scratch=tmp_path / "scratch")
    assert_same_result(tmp_path)
    latest = savegame.Run(tmp_path / "run").latest
    assert (latest.step, latest.final) == (TOTAL, True)


def test_sigterm_saves_after_the_batch_and_policy_files_go_on_where_they_were(server, tmp_path):
    server.run("train", "sac", tmp_path / "straight.pt", files=tmp_path / "expected")
    script = ("train", "sac", tmp_path / "resumed.pt", tmp_path / "run")
    server.run(*script, files=tmp_path / "files", kill_at=36, terminate=True, returncode=128 + signal.SIGTERM)
    assert savegame.Run(tmp_path / "run").latest.step == 36
    server.run(*script, files=tmp_path / "files", kill_at=96, returncode=KILLED)
    server.run(*script, files=tmp_path / "files")
    assert_same_result(tmp_path)
    names = [f"policy_step_{number:08d}.pt" for number in range(1, 10)]
    assert sorted(path.name for path in (tmp_path / "files").iterdir()) == names
    for name in names:
        assert_same(torch.load(tmp_path / "files" / name), torch.load(tmp_path / "expected" / name))


def train(trainer, directory, **options):
    hook = SavegameHook(directory, **options)
    hook.register(trainer)
    trainer.train()
    return hook


def straight(trainer):
    trainer.train()
    return outcome(trainer)


def test_a_finished_run_trains_no_further_unless_the_total_grows(tmp_path):
    train(first := build("sac", 24), tmp_path)
    train(again := build("sac", 24), tmp_path)
    assert_same(outcome(again), outcome(first))
    assert len(savegame.Run(tmp_path).checkpoints) == 1
    train(longer := build("sac", 48), tmp_path)
    assert_same(outcome(longer), straight(build("sac", 48)))


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_edited_learning_rate_and_schedule_follow_settings(tmp_path, settings):
    def run(total, **edits):
        trainer, rates = build("ppo", total, **edits), []
        trainer.register_op("post_optim", lambda: rates.append(trainer.optimizer.param_groups[0]["lr"]))
        return train(trainer, tmp_path, settings=settings).resumed, rates

    _, earlier = run(24)
    report, rates = run(36, rate=0.04, decay=0.5)
    assert rates[len(earlier)] == (0.04 * 0.5 * 0.5 if settings == "script" else 1e-2 * 0.9 * 0.9)
    overwritten = {path.rpartition(".")[2] for path, *_ in report.overwritten}
    assert overwritten >= {"initial_lr", "gamma"} if settings == "saved" else not overwritten


def test_a_collector_that_runs_out_gets_a_final_save(tmp_path):
    for _ in range(2):
        train(build("by_hand", 1000, collector_frames=24), tmp_path)
        assert [(one.step, one.final) for one in savegame.Run(tmp_path).checkpoints] == [(24, True)]


def test_early_stopping_ends_the_run_and_other_stops_do_not(tmp_path):
    def run(stop_at=None):
        trainer = build("sac")
        trainer.register_op("post_steps_log", lambda batch: {"flat": 0.0})
        trainer.register_op("post_steps", lambda: trainer.collected_frames == stop_at and trainer.request_stop())
        trainers.EarlyStopping(monitor="flat", patience=24, wait_for=0).register(trainer)
        train(trainer, tmp_path)
        return trainer.collected_frames, savegame.Run(tmp_path).latest.final

    assert [run(stop_at=12), run(), run()] == [(12, False), (48, True), (48, True)]


def test_the_best_checkpoint_has_the_weights_that_were_scored(tmp_path):
    trainer, weights = build("by_hand"), {}
    policy = trainer.collector.policy

    def note():
        weights[trainer.collected_frames] = {key: value.clone() for key, value in policy.state_dict().items()}

    trainer.register_op("post_steps", note)
    train(trainer, tmp_path, score="total_r_evaluation", keep_best=3, every=None)
    scores = dict(zip([12, 48, 84], map(float, trainer._log_dict["total_r_evaluation"]), strict=True))
    run = savegame.Run(tmp_path)
    assert {one.step: one.score for one in run.checkpoints} == {**scores, TOTAL: None}
    assert_same(dict(run.best.load("policy")), weights[run.best.step])


def test_a_score_that_is_never_logged_is_reported(tmp_path, caplog):
    train(build("by_hand", 12), tmp_path, score="reward")
    assert "score='reward' was never logged" in caplog.text and "r_evaluation" in caplog.text


@pytest.mark.parametrize("emptied", [False, True])
def test_every_incremental_save_of_the_buffer_is_right(tmp_path, tiny_parts, caplog, emptied):
    trainer = build("by_hand", 168, storage=data.LazyTensorStorage(100))
    replay, checked = replay_of(trainer), []
    trainer._batch_process_ops.insert(0, (lambda batch: batch.set("wide", torch.rand(12, 64)), {}))

    def check(batch):
        hook.checkpointer.wait()
        if latest := savegame.Run(tmp_path).latest:
            assert_same(latest.load("replay.rows.wide")[: len(replay)], replay[:]["wide"])
            checked.append([one.stat().st_nlink > 1 for one in (latest.path / "replay").rglob("*wide*")])
        if emptied and trainer.collected_frames >= 60:
            replay.empty()

    trainer._batch_process_ops.insert(0, (check, {}))
    hook = SavegameHook(tmp_path, every=12)
    hook.register(trainer)
    with caplog.at_level(logging.WARNING, "savegame"):
        trainer.train()
    assert not [record for record in caplog.records if record.name == "savegame"]
    assert len(checked) == 13 and sum(checked[-1]) > len(checked[-1]) / 2


def test_rows_that_were_never_written_are_saved_as_zeros(tmp_path):
    trainer = build("sac", 12)
    trainer.register_op("post_steps", lambda: replay_of(trainer).storage._storage["observation"][12:].fill_(7))
    train(trainer, tmp_path)
    saved = savegame.Run(tmp_path).latest.load("replay.rows.observation")
    assert saved[:12].all() and not saved[12:].any()


def test_a_list_storage_resumes_exactly(tmp_path):
    train(build("by_hand", 48, storage=data.LazyStackStorage(40)), tmp_path)
    train(resumed := build("by_hand", 60, storage=data.LazyStackStorage(40)), tmp_path)
    expected = build("by_hand", 60, storage=data.LazyStackStorage(40))
    assert_same(outcome(resumed), straight(expected))


def normalised():
    return envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.VecNorm(in_keys=["observation", "reward"]))


@pytest.mark.parametrize("options", [{"env": normalised}, {"writer": data.TensorDictMaxValueWriter}])
def test_parts_whose_own_loading_falls_short_resume_exactly(tmp_path, options):
    train(build("sac", 48, **options), tmp_path)
    train(resumed := build("sac", 72, **options), tmp_path)
    assert_same(outcome(resumed), straight(build("sac", 72, **options)))


def test_a_memory_map_stays_in_its_scratch_directory(tmp_path):
    train(build("dqn", 12, scratch=tmp_path / "scratch"), tmp_path / "a")
    train(trainer := build("dqn", 24, scratch=tmp_path / "scratch"), tmp_path / "b", start_from=tmp_path / "a")
    assert str(replay_of(trainer).storage._storage["observation"].filename).startswith(str(tmp_path / "scratch"))
    assert len(replay_of(trainer)) == 24


def test_a_buffer_of_another_size_is_refused_unless_it_is_skipped(tmp_path):
    train(build("by_hand", 12), tmp_path)
    with pytest.raises(savegame.StateMismatchError, match=r"saved with the shape \(50,\), and now has \(60,\)"):
        train(build("by_hand", 24, storage=data.LazyTensorStorage(60)), tmp_path)
    train(trainer := build("by_hand", 24, storage=data.LazyTensorStorage(60)), tmp_path, skip=["replay"])
    assert (len(replay_of(trainer)), trainer.collected_frames) == (12, 24)


def test_an_env_that_cannot_be_saved_is_reported_and_starts_new_episodes(tmp_path, caplog):
    train(build("sac", 12, env=Native), tmp_path)
    assert "Native cannot be saved" in caplog.text
    hook = train(trainer := build("sac", 24, env=Native), tmp_path)
    assert not hook.resumed.exact
    assert replay_of(trainer)[:]["next", "done"].flatten().nonzero().flatten().tolist() == [6, 12 + 6]


def test_asynchronous_collection_resumes_and_is_reported_as_inexact(tmp_path):
    train(build("thread", 24), tmp_path, every=12)
    saved = savegame.Run(tmp_path).latest
    trainer = build("thread", saved.step + 24)
    hook = train(trainer, tmp_path, every=12)
    assert not hook.resumed.exact and hook.resumed.step == saved.step
    assert replay_of(trainer).write_count >= saved.step + 24
    assert savegame.Run(tmp_path).latest.final


def test_a_collector_in_other_processes_resumes_and_is_reported_as_inexact(server, tmp_path):
    script = ("train", "processes", tmp_path / "result.pt", tmp_path / "run")
    server.run(*script, kill_at=60, returncode=KILLED)
    assert "resumed 48 False" in server.run(*script)
    _, optimizer, _, frames, updates = torch.load(tmp_path / "result.pt")
    assert (frames, updates, optimizer["state"][0]["step"]) == (TOTAL, 9, 9)


def test_tensordicts_with_text_come_back(tmp_path):
    value = TensorDict(x=torch.ones(2), note=NonTensorData("hello", batch_size=[2]), batch_size=[2], names=["time"])
    value["each"] = torch.stack([NonTensorData("a"), NonTensorData("b")])
    savegame.save(tmp_path / "one", {"value": pack(value)})
    back = unpack(savegame.load(tmp_path / "one")["value"])
    assert (back["note"], list(back["each"]), back.names) == ("hello", ["a", "b"], ["time"])


@pytest.mark.parametrize("path", ["collector._carrier", "replay_buffer.writer._cursor", "_log_dict"])
def test_a_version_without_a_private_attribute_is_refused_at_the_start(tmp_path, monkeypatch, path):
    owner = trainer = build("sac")
    *owners, name = path.split(".")
    for one in owners:
        owner = getattr(owner, one)
    monkeypatch.delattr(owner if name in vars(owner) else type(owner).__mro__[1], name)
    with pytest.raises(savegame.SavegameError, match=rf"version of torchrl \d.*'{name}'"):
        train(trainer, tmp_path)
    assert trainer.collected_frames == 0
