import errno
import threading

import pytest
import torch
from omegaconf import OmegaConf

import savegame
from savegame.integrations.torchrl import PolicyCheckpointHook
from savegame.store import fs
from tests.integrations.torchrl_scripts import build
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*experimental")


def names(directory):
    return sorted(path.name for path in directory.iterdir())


def call(hook, times):
    for _ in range(times):
        hook()
    return hook.last_checkpoint_path


def test_names_keys_and_last_path(tmp_path):
    policy, meta = torch.nn.Linear(2, 1), OmegaConf.create({"seed": 1, "env": {"name": "cart"}})
    hook = PolicyCheckpointHook(directory=tmp_path / "new", interval=2, policy=policy, prefix="p[{x}]", meta=meta)
    assert call(hook, 1) is None
    assert call(hook, 4) == tmp_path / "new" / "p[{x}]_step_00000004.pt"
    assert names(tmp_path / "new") == ["p[{x}]_step_00000002.pt", "p[{x}]_step_00000004.pt"]
    expected = {"policy_state_dict": policy.state_dict(), "step": 4, "meta": {"seed": 1, "env": {"name": "cart"}}}
    assert_same(torch.load(hook.last_checkpoint_path, weights_only=True), expected)


@pytest.mark.parametrize(("destination", "calls"), [("post_steps", 2), ("pre_epoch", 2), ("post_steps_log", 2)])
def test_in_a_trainer_by_a_dotted_path(tmp_path, destination, calls):
    trainer = build("sac", 24)
    path = "loss_module.actor_network"
    PolicyCheckpointHook(directory=tmp_path, interval=1, policy_path=path, destination=destination).register(trainer)
    trainer.train()
    assert names(tmp_path) == [f"policy_step_{number + 1:08d}.pt" for number in range(calls)]
    saved = torch.load(tmp_path / names(tmp_path)[-1])["policy_state_dict"]
    if destination != "pre_epoch":
        assert_same(saved, trainer.loss_module.actor_network.state_dict())
    build("sac").loss_module.actor_network.load_state_dict(saved)


@pytest.mark.parametrize("interval", [0, -1])
def test_off_but_still_registered(tmp_path, interval):
    trainer, hook = build("sac", 12), PolicyCheckpointHook(directory=tmp_path, interval=interval)
    hook.register(trainer)
    assert trainer.state_dict()["policy_checkpoint_hook"] == {"num_calls": 0, "last_checkpoint_path": None}
    trainer.train()
    assert call(hook, 2) is None and not names(tmp_path)


def test_a_restart_without_state_numbers_on_from_the_earlier_files(tmp_path):
    call(PolicyCheckpointHook(directory=tmp_path, interval=2, policy=torch.nn.Linear(2, 1)), 4)
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}
    last = call(PolicyCheckpointHook(directory=tmp_path, interval=2, policy=torch.nn.Linear(2, 1)), 2)
    assert last.name == "policy_step_00000006.pt"
    assert {path: path.read_bytes() for path in earlier} == earlier


def test_a_resume_from_older_state_keeps_the_files_that_it_supersedes(tmp_path):
    first = PolicyCheckpointHook(directory=tmp_path, interval=1, policy=torch.nn.Linear(2, 1))
    call(first, 1)
    state, earlier = first.state_dict(), call(first, 1).read_bytes()
    second = PolicyCheckpointHook(directory=tmp_path, interval=1, policy=torch.nn.Linear(2, 1))
    second.load_state_dict(state)
    assert_same(torch.load(call(second, 1))["policy_state_dict"], second.policy.state_dict())
    assert names(tmp_path) == ["policy_step_00000001.pt", "policy_step_00000002.pt", "policy_step_00000002.pt.1"]
    assert (tmp_path / "policy_step_00000002.pt.1").read_bytes() == earlier


def test_loaded_state_does_not_override_the_configuration(tmp_path):
    hook = PolicyCheckpointHook(directory=tmp_path / "new", interval=2, policy=torch.nn.Linear(2, 1))
    old = {"directory": str(tmp_path / "old"), "interval": 5, "prefix": "old", "meta": {"old": True}}
    hook.load_state_dict({**old, "num_calls": 7, "last_checkpoint_path": "old/old_step_00000005.pt"})
    assert hook.last_checkpoint_path.name == "old_step_00000005.pt"
    assert call(hook, 1) == tmp_path / "new" / "policy_step_00000008.pt"
    assert names(tmp_path) == ["new"] and torch.load(hook.last_checkpoint_path)["meta"] == {}


def test_a_missing_policy_is_reported_before_training(tmp_path):
    with pytest.raises(ValueError, match="Pass policy= or policy_path="):
        PolicyCheckpointHook(directory=tmp_path, interval=1)
    trainer = build("sac")
    with pytest.raises(ValueError, match=r"policy_path='loss_module.actr' leads nowhere"):
        PolicyCheckpointHook(directory=tmp_path, interval=1, policy_path="loss_module.actr").register(trainer)
    with pytest.raises(TypeError, match="gives a NoneType"):
        PolicyCheckpointHook(directory=tmp_path, interval=1, policy_path="logger").register(trainer)


def test_training_goes_on_during_the_write_and_the_file_has_the_earlier_weights(tmp_path, monkeypatch):
    release, write = threading.Event(), fs.write
    monkeypatch.setattr(fs, "write", lambda *arguments: release.wait(60) and write(*arguments))
    hook = PolicyCheckpointHook(directory=tmp_path, interval=1, policy=torch.nn.Linear(2, 1))
    before = hook.policy.weight.detach().clone()
    hook()
    hook.policy.weight.data.zero_()
    assert not list(tmp_path.glob("policy*"))
    release.set()
    assert_same(torch.load(hook.last_checkpoint_path)["policy_state_dict"]["weight"], before)


def test_a_full_disk_is_an_error_and_leaves_no_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(fs, "write", full)
    trainer = build("sac", 12)
    PolicyCheckpointHook(directory=tmp_path, interval=1, policy_path="collector.policy").register(trainer)
    with pytest.raises(savegame.SaveFailedError, match="No space left"):
        trainer.train()
    assert not names(tmp_path)
