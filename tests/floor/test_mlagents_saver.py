"""The model saver by itself, against the stock one."""

import threading

import pytest
import torch
from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.ppo.optimizer_torch import PPOSettings, TorchPPOOptimizer
from mlagents.trainers.sac.optimizer_torch import SACSettings, TorchSACOptimizer
from mlagents.trainers.settings import NetworkSettings, SerializationSettings, TrainerSettings
from mlagents.trainers.torch_entities.networks import SimpleActor
from mlagents_envs.exception import UnityPolicyException

import savegame
from savegame.integrations.mlagents import SavegameModelSaver
from savegame.integrations.mlagents._trainers import trainer_types
from tests.floor.frozen import frozen
from tests.floor.mlagents_scripts import SPEC

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.fixture
def make(tmp_path):
    savers = []

    def saver(name="run", load=False, cls=SavegameModelSaver, sac=False, network=None, init_path=None, **options):
        shape = NetworkSettings(**{"hidden_units": 4, "num_layers": 1, **(network or {})})
        tuned = SACSettings() if sac else PPOSettings()
        settings = TrainerSettings(hyperparameters=tuned, network_settings=shape, init_path=init_path)
        policy = TorchPolicy(0, SPEC, shape, SimpleActor, {"conditional_sigma": sac, "tanh_squash": sac})
        savers.append(cls(settings, str(tmp_path / name), load, **options))
        savers[-1].register(policy)
        savers[-1].optimizer = (TorchSACOptimizer if sac else TorchPPOOptimizer)(policy, settings)
        savers[-1].register(savers[-1].optimizer)
        return savers[-1]

    yield saver
    for made in savers:
        getattr(made, "close", bool)()


def contents(saver):
    return frozen({name: module.state_dict() for name, module in saver.modules.items()})


@pytest.fixture
def trained(make):
    saver = make()
    saver.initialize_or_load()
    optimizer = saver.modules["Optimizer:value_optimizer"]
    sum(parameter.sum() for parameter in optimizer.param_groups[0]["params"] if parameter.requires_grad).backward()
    optimizer.step()
    saver.policy.set_step(7)
    saver.save_checkpoint("Walker", 7)
    saver.close()
    return saver


def test_only_policies_and_optimizers_can_be_registered(make):
    with pytest.raises(UnityPolicyException, match="Linear"):
        make().register(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("cls", [SavegameModelSaver, TorchModelSaver])
def test_both_savers_resume_and_initialise_from_what_ours_wrote(make, trained, tmp_path, cls):
    resumed = make(load=True, cls=cls)
    resumed.initialize_or_load()
    assert contents(resumed) == contents(trained)
    started = make("next", cls=cls, init_path=str(tmp_path / "run/Walker-7.pt"))
    started.initialize_or_load()
    assert started.policy.get_current_step() == 0
    assert {**contents(started), "global_step": None} == {**contents(trained), "global_step": None}


@pytest.mark.parametrize("resume", [True, False])
def test_loads_into_another_policy_alone(make, trained, tmp_path, resume):
    saver = make(load=True) if resume else make("next", init_path=str(tmp_path / "run/checkpoint.pt"))
    before, other = contents(saver), make("other").policy
    saver.initialize_or_load(other)
    assert frozen(other.actor.state_dict()) == contents(trained)["Policy"]
    assert other.get_current_step() == (7 if resume else 0) and contents(saver) == before


@pytest.mark.parametrize(
    ("change", "warnings"),
    [
        (
            {"network": {"hidden_units": 6}},
            ["saved (4, 3), live (6, 3)", "value_optimizer: saved for other parameters"],
        ),
        ({"network": {"num_layers": 2}}, ["seq_layers.2.weight: live, but not saved"]),
        ({"sac": True}, ["log_sigma: saved, but not live", "Optimizer:q_network: not saved"]),
    ],
)
def test_what_does_not_fit_warns_when_initialising_and_stops_a_resume(
    make, trained, tmp_path, caplog, change, warnings
):
    started = make("next", init_path=str(tmp_path / "run/checkpoint.pt"), **change)
    started.initialize_or_load()
    assert all(warning in caplog.text for warning in warnings)
    bias = "action_model._continuous_distribution.mu.bias"
    assert contents(started)["Policy"][bias] == contents(trained)["Policy"][bias]
    assert not started.modules["Optimizer:value_optimizer"].state

    (tmp_path / "native").mkdir()
    written = (tmp_path / "run/checkpoint.pt").read_bytes()
    (tmp_path / "native/checkpoint.pt").write_bytes(written)
    for name in ("run", "native"):
        resumed = make(name, load=True, **change)
        with pytest.raises(savegame.StateMismatchError):
            resumed.initialize_or_load()
        with pytest.raises(savegame.SavegameError, match="until initialize_or_load"):
            resumed.save_checkpoint("Walker", 0)
        assert (tmp_path / name / "checkpoint.pt").read_bytes() == written


def test_a_file_of_another_tool_is_refused(make, tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(savegame.StateMismatchError, match="is not from ML-Agents"):
        make(init_path=str(tmp_path / "other.pt")).initialize_or_load()


@pytest.mark.parametrize("convert", [True, False])
def test_saves_twice_for_a_step_from_any_thread_and_copies_the_final_model(make, tmp_path, monkeypatch, convert):
    monkeypatch.setattr(SerializationSettings, "convert_to_onnx", convert)
    saver = make()
    saver.initialize_or_load()
    generator = torch.get_rng_state()
    thread = threading.Thread(target=saver.save_checkpoint, args=("Walker", 5))
    thread.start()
    thread.join()
    onnx, others = saver.save_checkpoint("Walker", 5)
    saver.copy_final_model(onnx)
    assert [onnx, *others] == [str(tmp_path / "run" / name) for name in ("Walker-5.onnx", "Walker-5.pt")]
    assert frozen(torch.load(others[0])) == contents(saver) and torch.equal(torch.get_rng_state(), generator)
    assert (tmp_path / "run.onnx").exists() == convert
    saver.export(str(tmp_path / "now"), "Walker")
    assert (tmp_path / "now.onnx").read_bytes() == (tmp_path / "run/Walker-5.onnx").read_bytes()


def test_a_file_is_replaced_and_never_written_in_place(make, trained, tmp_path):
    held = tmp_path / "held.pt"
    held.hardlink_to(tmp_path / "run/checkpoint.pt")
    saver = make(load=True)
    saver.initialize_or_load()
    saver.policy.set_step(9)
    saver.save_checkpoint("Walker", 9)
    saver.wait()
    assert frozen(torch.load(held)) == contents(trained) != frozen(torch.load(tmp_path / "run/checkpoint.pt"))


def test_a_failed_export_costs_only_its_file(make, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.onnx, "export", lambda *arguments, **options: 1 / 0)
    saver = make()
    saver.initialize_or_load()
    saver.copy_final_model(saver.save_checkpoint("Walker", 5)[0])
    assert "could not write" in caplog.text and not list(tmp_path.rglob("*.onnx"))
    assert frozen(torch.load(tmp_path / "run/Walker-5.pt")) == contents(saver)


def test_refuses_a_version_that_keeps_state_elsewhere(make):
    saver = make(sac=True)
    del saver.optimizer._log_ent_coef
    with pytest.raises(savegame.SavegameError, match=r"mlagents 1\.1\.0: TorchSACOptimizer has no '_log_ent_coef'"):
        saver.register(saver.optimizer)


def test_a_trainer_without_a_controller_says_so(make, tmp_path):
    trainers, settings = trainer_types()
    tuned = TrainerSettings(hyperparameters=settings["savegame_ppo"]())
    trainer = trainers["savegame_ppo"]("Walker", 1, tuned, True, False, 0, str(tmp_path))
    with pytest.raises(savegame.SavegameError, match="TrainerController"):
        trainer.add_policy(None, make().policy)
