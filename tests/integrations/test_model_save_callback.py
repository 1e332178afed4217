import errno
import os
import socket
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerState, TrainingArguments

import savegame
from savegame.integrations.transformers import ModelSaveCallback
from savegame.store import durable, fs
from tests.integrations.forking import KILLED, server_of
from tests.integrations.model_save_scripts import Env, RLTrainer
from tests.support import assert_same

server = server_of("tests.integrations.model_save_scripts")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return trainer_in(tmp_path_factory.mktemp("reference")).train().result()


def trainer_in(directory, options=None, **settings):
    return RLTrainer(ModelSaveCallback(directory, 4, 2, **{"export": False, **(options or {})}), **settings)


def read(path):
    return torch.load(path, weights_only=False)


def names(directory, suffix=".pt"):
    return sorted(path.name for path in directory.iterdir() if path.suffix == suffix)


def steps(directory):
    return [checkpoint.step for checkpoint in savegame.Run(directory / "savegame").checkpoints]


ALL_FILES = ["last.pt", "model_step_000004.pt", "model_step_000008.pt", "model_step_000012.pt"]


@pytest.mark.parametrize("load", [False, True], ids=["plain restart", "the trainer loads last.pt"])
def test_killed_and_restarted_script_ends_in_the_same_state(server, tmp_path, reference, load):
    server.run("main", tmp_path, kill_at=11, load=load, returncode=KILLED)
    server.run("main", tmp_path, load=load)
    result = read(tmp_path / "result-0.out")
    assert result.pop("resumed") in (2, 4, 6, 8, 10)
    assert_same(result, reference)
    assert names(tmp_path) == ALL_FILES  # although the script ends in os._exit
    assert_same(read(tmp_path / "last.pt")["optimizer_state_dict"], reference["optimizer"])


@pytest.mark.parametrize("script", ["main", "stock_trainer"])
def test_each_rank_gets_its_own_buffers_env_and_generators_back(server, tmp_path, script):
    def run(directory, **options):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        return server.run("on_two_ranks", script, directory, port, **options).splitlines()[-1]

    assert run(tmp_path / "whole") == "[0, 0]"
    assert "-9" in run(tmp_path, kill_at=9)
    assert run(tmp_path) == "[0, 0]"
    results = [read(tmp_path / f"result-{rank}.out") for rank in (0, 1)]
    for rank, result in enumerate(results):
        assert result["resumed"] in (6, 8)
        assert_same({**result, "resumed": None}, read(tmp_path / "whole" / f"result-{rank}.out"))
    buffer = "policy.mean" if script == "main" else "seen"
    assert not torch.equal(results[0]["weights"][buffer], results[1]["weights"][buffer])
    if script == "main":
        last = read(tmp_path / "last.pt")
        assert_same(last["env_state_dict"]["motion_lib"]["position"], results[0]["rest"][-1])
        assert_same(last["policy_state_dict"]["mean"], results[0]["weights"][buffer])


@pytest.mark.parametrize("critics", [True, False])
def test_the_files_hold_what_save_checkpoint_writes(tmp_path, critics):
    directory = tmp_path / "{odd}"
    trainer = trainer_in(directory, {"keep_last": None}, value=critics, disc=critics)
    parts = trainer.model, trainer.optimizer, trainer.lr_scheduler, trainer.state
    write = lambda step: ModelSaveCallback.save_checkpoint(  # noqa: E731
        *parts, trainer.env.get_env_state_dict(), trainer.args, tmp_path / f"{step}.pt"
    )
    trainer.train(write)
    assert steps(directory) == [2, 4, 6, 8, 10, 12]  # one snapshot where both cadences meet
    assert names(directory) == ALL_FILES and len(trainer.state.log_history) == 12
    keys = {"policy", "value", "optimizer", "lr_scheduler", "env", *(["disc"] if critics else [])}
    for name, step in (("model_step_000004.pt", 4), ("last.pt", 12)):
        saved, expected = read(directory / name), read(tmp_path / f"{step}.pt")
        assert set(saved) == {"state", "args", *(f"{key}_state_dict" for key in keys)}
        assert (type(saved["state"]), type(saved["args"])) == (TrainerState, TrainingArguments)
        assert saved["state"].global_step == step and "log_history" not in vars(saved["state"])
        assert (saved["value_state_dict"] is not None) == critics
        assert saved.pop("args").learning_rate == expected.pop("args").learning_rate != 0.01
        assert_same(saved, expected)


@pytest.mark.parametrize(("keep_last", "exact"), [(None, True), (1, False)])
def test_an_earlier_file_that_the_trainer_loads_stands(tmp_path, reference, keep_last, exact):
    trainer_in(tmp_path, {"keep_last": keep_last}).train()
    seen = []
    trainer = trainer_in(tmp_path, checkpoint=tmp_path / "model_step_000004.pt").train(seen.append)
    assert seen == list(range(5, 13))
    assert torch.equal(trainer.env.position, reference["rest"][-1]) == exact  # the generators are in no .pt file


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_edited_learning_rate_follows_settings(tmp_path, settings):
    trainer_in(tmp_path, steps=2).train()
    adapted = trainer_in(tmp_path, {"settings": settings}, steps=3).train().args.learning_rate  # and not edited
    assert adapted == trainer_in(tmp_path / "whole", steps=3).train().args.learning_rate
    callback = ModelSaveCallback(tmp_path, export=False, settings=settings)
    trainer = RLTrainer(callback, steps=4, rate=0.5).train()
    before = 0.5 if settings == "script" else adapted
    assert trainer.optimizer.param_groups[0]["lr"] in (before * 0.9, before * 1.1)
    assert any(path.startswith("optimizer") for path, *_ in callback.resumed.overwritten) == (settings == "saved")


def test_nothing_is_saved_while_the_env_is_evaluating(tmp_path):
    trainer = trainer_in(tmp_path, {"keep_last": None})
    trainer.train(lambda step: setattr(trainer.env, "is_evaluating", step in (4, 5, 12)))
    assert steps(tmp_path) == [2, 6, 8, 10] and names(tmp_path) == ["last.pt", "model_step_000008.pt"]


def test_training_goes_on_while_a_file_is_written(tmp_path, monkeypatch):
    trained, rename = threading.Event(), fs.rename

    def slow(source, target):
        assert not str(target).endswith(".pt") or trained.wait(120)
        rename(source, target)

    monkeypatch.setattr(fs, "rename", slow)
    before = []
    trainer_in(tmp_path).train(lambda step: step == 12 and (before.extend(names(tmp_path)), trained.set()))
    assert before == [] and names(tmp_path) == ALL_FILES


def test_nan_does_not_replace_last_and_reaches_wandb(tmp_path, monkeypatch, reference):
    alerts = []
    run = SimpleNamespace(alert=lambda title, text, level: alerts.append((title, level)))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=run))
    trainer = trainer_in(tmp_path)
    trainer.train(lambda step: step == 7 and trainer.model.policy.bias.data.fill_(float("nan")))
    assert read(tmp_path / "last.pt")["state"].global_step == 6 and names(tmp_path) == ALL_FILES[:2]
    assert alerts == [("savegame: unhealthy", "WARN")]
    assert_same(trainer_in(tmp_path).train().result(), reference)


def test_past_max_disk_usage_only_last_is_written(tmp_path, monkeypatch):
    alerts = []
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=SimpleNamespace(alert=lambda **a: alerts.append(a))))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").write_bytes(bytes(2 << 20))  # the working directory does not count
    callback = ModelSaveCallback("run", 4, 2, 2**-20, export=False)

    def fill(step):
        if step == 7:  # by now the save of step 6 has waited for that of step 4
            (tmp_path / "run/video").write_bytes(bytes(2 << 20))

    RLTrainer(callback).train(fill)
    assert callback.save_last_only and names(tmp_path / "run") == ALL_FILES[:2]
    assert read(tmp_path / "run/last.pt")["state"].global_step == 12
    assert [alert["title"] for alert in alerts] == ["savegame: disk usage"]


def test_a_full_disk_stops_the_run(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    trainer = trainer_in(tmp_path, steps=4).train()
    good = (tmp_path / "last.pt").read_bytes()
    with pytest.raises(savegame.SaveFailedError, match="space"):
        trainer_in(tmp_path).train(lambda step: monkeypatch.setattr(fs, "write", full))
    with pytest.raises(OSError, match="space"):
        ModelSaveCallback.save_checkpoint(trainer.model, None, None, trainer.state, {}, None, tmp_path / "last.pt")
    assert (tmp_path / "last.pt").read_bytes() == good


def test_a_file_is_tried_five_times_and_synced_before_it_appears(tmp_path, monkeypatch):
    trainer, calls, fsync, rename = trainer_in(tmp_path), [], fs.fsync, fs.rename

    def flaky(fd):
        calls.append("fsync")
        if len(calls) < 5:
            raise OSError(errno.EIO, "I/O error")
        fsync(fd)

    monkeypatch.setattr(durable, "RETRY_DELAYS", [0] * len(durable.RETRY_DELAYS))
    monkeypatch.setattr(fs, "fsync", flaky)
    monkeypatch.setattr(fs, "rename", lambda *paths: (calls.append("rename"), rename(*paths)))
    ModelSaveCallback.save_checkpoint(trainer.model, None, None, trainer.state, {}, None, tmp_path / "one.pt")
    assert calls[:6] == ["fsync"] * 5 + ["rename"] and os.listdir(tmp_path) == ["one.pt"]


def test_exports_the_policy(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    callback = ModelSaveCallback(tmp_path, 2, 2)
    trainer = RLTrainer(callback, steps=2).train()
    example = callback.get_example_obs(trainer.env)
    assert_same(example, {name: rows[:1] for name, rows in trainer.env.obs_buf_dict.items()})
    assert names(tmp_path / "exported", ".onnx") == ["last.onnx", "model_step_000002.onnx"]
    for path in (tmp_path / "exported").glob("*.onnx"):
        (action,) = onnxruntime.InferenceSession(path).run(None, {"actor_obs": example["actor_obs"].numpy()})
        torch.testing.assert_close(torch.from_numpy(action), trainer.model.policy(example))


@pytest.mark.parametrize("kept_as", ["_last_obs_dict", None])
def test_an_env_without_obs_buf_dict_needs_no_option(tmp_path, monkeypatch, caplog, kept_as):
    """gear_sonic's env keeps its observations under another name. Another may not keep them at all."""

    def observe(env):
        vars(env).pop("obs_buf_dict", None)
        vars(env)[kept_as or "other"] = {"actor_obs": env.position, "nested": {"image": torch.ones(4, 2)}}
        return {"actor_obs": env.position}

    monkeypatch.setattr(Env, "observe", observe)
    callback = ModelSaveCallback(tmp_path, 4, 2)
    trainer = RLTrainer(callback, steps=2).train()
    assert names(tmp_path / "exported", ".onnx") == ["last.onnx"] and "export" not in caplog.text
    example = callback.get_example_obs(trainer.env)
    assert example["actor_obs"].shape == (1, 3) and ("nested" in example) == bool(kept_as)
    assert not trainer.model.policy._forward_pre_hooks


def test_export_policy_to_onnx_writes_the_live_policy_and_leaves_training_alone(tmp_path, monkeypatch, reference):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    callback = ModelSaveCallback(tmp_path, 4, 2, export=False)
    trainer, expected = RLTrainer(callback), []

    def export(step):
        if step == 3:
            callback.export_policy_to_onnx(trainer.env, trainer.state, trainer.model)
            expected.append(trainer.model.policy({"actor_obs": torch.ones(1, 3)}))

    assert_same(trainer.train(export).result(), reference)
    assert names(tmp_path / "exported", ".onnx") == ["last.onnx", "model_step_000003.onnx"]
    for path in (tmp_path / "exported").iterdir():
        (action,) = onnxruntime.InferenceSession(path).run(None, {"actor_obs": torch.ones(1, 3).numpy()})
        torch.testing.assert_close(torch.from_numpy(action), expected[0])


def test_save_last_only_holds_for_the_steps_at_which_it_is_set(tmp_path):
    callback = ModelSaveCallback(tmp_path, 4, 2, export=False)
    RLTrainer(callback).train(lambda step: setattr(callback, "save_last_only", 5 <= step <= 8))
    assert names(tmp_path) == ["last.pt", "model_step_000004.pt", "model_step_000012.pt"]


def test_check_disk_usage_works_before_training_and_warns_once(tmp_path, caplog):
    callback = ModelSaveCallback(tmp_path, max_disk_usage=2**-20)
    (tmp_path / "video").write_bytes(bytes(3 << 18))
    os.link(tmp_path / "video", tmp_path / "same")
    callback.check_disk_usage()
    assert not callback.save_last_only
    callback.max_disk_usage /= 2
    callback.check_disk_usage(), callback.check_disk_usage()
    assert callback.save_last_only and caplog.text.count("over max_disk_usage") == 1


def test_a_policy_that_cannot_be_exported_costs_one_alert(tmp_path, caplog, reference):
    trainer = trainer_in(tmp_path, {"export": True})
    trainer.model.policy.lock = threading.Lock()
    assert_same(trainer.train().result(), reference)
    assert caplog.text.count("No further export is tried") == 1 and names(tmp_path) == ALL_FILES


def test_refuses_at_start_up(tmp_path, monkeypatch):
    for wrong in ({"save_frequency": 0}, {"save_last_frequency": -1}, {"max_disk_usage": "1TB"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            ModelSaveCallback(tmp_path, **wrong)
    trainer = trainer_in(tmp_path)
    trainer.handler.env = None
    with pytest.raises(TypeError, match="use SavegameCallback"):
        trainer.train()
    monkeypatch.delattr(Env, "load_env_state_dict")
    with pytest.raises(savegame.SavegameError, match="Env has no 'load_env_state_dict'"):
        trainer_in(tmp_path).train()
