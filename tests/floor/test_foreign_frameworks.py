"""read_foreign and warm_start on what ML-Agents and DI-engine write, with the oldest NumPy."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import savegame
from tests.support import assert_same

pytestmark = pytest.mark.floor


def assert_reads_as_torch_does(path, tmp_path):
    expected, tree = torch.load(path, weights_only=False), savegame.read_foreign(path)
    assert_same(tree, expected)
    assert_same(savegame.save(tmp_path / "imported", tree).load(), expected)


def test_ml_agents(tmp_path, monkeypatch):
    from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
    from mlagents.trainers.policy.torch_policy import TorchPolicy
    from mlagents.trainers.ppo.optimizer_torch import PPOSettings, TorchPPOOptimizer
    from mlagents.trainers.settings import NetworkSettings, TrainerSettings
    from mlagents.trainers.torch_entities.networks import SimpleActor
    from mlagents_envs.base_env import ActionSpec, BehaviorSpec, DimensionProperty, ObservationSpec, ObservationType

    network = NetworkSettings(normalize=True, hidden_units=8)
    settings = TrainerSettings(hyperparameters=PPOSettings(), network_settings=network)

    def make(seed, actions):
        observation = ObservationSpec((4,), (DimensionProperty.NONE,), ObservationType.DEFAULT, "obs")
        spec = BehaviorSpec([observation], ActionSpec.create_continuous(actions))
        return TorchPolicy(seed, spec, network, SimpleActor, {"conditional_sigma": False, "tanh_squash": False})

    policy, saver = make(0, 2), TorchModelSaver(settings, str(tmp_path))
    saver.register(policy)
    saver.register(TorchPPOOptimizer(policy, settings))
    monkeypatch.setattr(saver, "export", lambda *arguments: None)  # its own ONNX export fails on a recent torch
    saver.save_checkpoint("Walker", 100)
    assert_reads_as_torch_does(tmp_path / "Walker-100.pt", tmp_path)

    same = make(1, 2).actor
    assert savegame.warm_start(same, tmp_path / "checkpoint.pt").item == "Policy"
    assert_same(same.state_dict(), policy.actor.state_dict())
    report = savegame.warm_start(make(1, 3).actor, tmp_path / "checkpoint.pt", resize=True)
    assert len(report.resized) == 3 and not report.mismatched


def test_di_engine(tmp_path):
    from ding.framework import task
    from ding.framework.middleware import CkptSaver
    from ding.policy import DQNPolicy

    def make():
        config = DQNPolicy.default_config()
        config.model.update(obs_shape=4, action_shape=2, encoder_hidden_size_list=[8, 8])
        return DQNPolicy(config, enable_field=["learn"])

    policy = make()
    with task.start():
        CkptSaver(policy, str(tmp_path), train_freq=1)(SimpleNamespace(train_iter=0, eval_value=1.0))
    path = tmp_path / "ckpt/eval.pth.tar"
    assert_reads_as_torch_does(path, tmp_path)
    assert list(savegame.read_foreign(path.parent)) == ["eval", "iteration_0"]

    model = make()._model
    with pytest.raises(savegame.CheckpointNotFoundError, match=r"(?s)item='model'.*item='target_model'"):
        savegame.warm_start(model, path)
    savegame.warm_start(model, path, item="model")
    assert_same(model.state_dict(), policy._model.state_dict())


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickles_of_numpy_1_and_2(tmp_path, protocol):
    values = [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.array([None, 1], object), np.array([1], "M8[s]")]
    (tmp_path / "one").write_bytes(pickle.dumps(values, protocol))
    (tmp_path / "two").write_bytes(pickle.dumps(values, 2).replace(b"numpy.core", b"numpy._core"))
    np.savez(tmp_path / "three", *values)
    tree = savegame.read_foreign(tmp_path)
    assert_same([tree["one"], tree["two"], tree["three"]["arr_2"]], [values, values, values[2]])
