"""Whoever does what a message says about another tool's file, word for word, ends with the right weights."""

import ast
import itertools
import re
import runpy
import shlex
import sys

import h5py
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import savegame
from savegame import SavegameError, warm_start
from savegame.cli import main
from tests.support import assert_same


def follow(module, source, choose=0, **options):
    """Call warm_start with the arguments that each message gives, until nothing is missing. Returns the messages."""
    messages = []
    for _ in range(5):
        try:
            report = warm_start(module, source, **options)
            if not report.missing and not report.mismatched:
                return messages
            messages.append(str(report))
        except SavegameError as error:
            messages.append(str(error))
        offers = re.findall(r"(?m)(?:pass |^  )((?:item=None, )?rename=\{.*\}|item=\S+)", messages[-1])
        assert offers, messages[-1]
        call = ast.parse(f"f({offers[choose if 'Several parts' in messages[-1] else 0]})", mode="eval").body
        options |= {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    raise AssertionError(messages[-1])


def mlp(*sizes):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ELU())]
    return nn.Sequential(*layers[:-1])


def prefixed(**modules):
    return nn.ModuleDict(modules).state_dict()


def rsl_rl_model(outputs, observations=5, std_type="scalar"):
    from rsl_rl.models import MLPModel
    from tensordict import TensorDict

    example = TensorDict({"policy": torch.zeros(1, observations)}, [1])
    gaussian = {"class_name": "GaussianDistribution", "std_type": std_type} if std_type else None
    options = {"hidden_dims": [8, 4], "obs_normalization": True, "distribution_cfg": gaussian}
    model = MLPModel(example, {"own": ["policy"]}, "own", outputs, **options)
    model.obs_normalizer.update(torch.randn(int(torch.randint(2, 999, ())), observations))
    for parameter in model.parameters():
        parameter.data.uniform_()
    return model


def older_rsl_rl_file(actor, critic, layout):
    """Version 3 has the normalisers in the model. Version 2 has them beside it, under one of two names."""
    std = {name.removesuffix("_param"): value for name, value in actor.distribution.state_dict().items()}
    model = {**std, **prefixed(critic=critic.mlp, actor=actor.mlp)}
    if layout == "inside":
        model |= prefixed(critic_obs_normalizer=critic.obs_normalizer, actor_obs_normalizer=actor.obs_normalizer)
        return {"model_state_dict": model, "iter": 9, "infos": None}
    return {
        "model_state_dict": model,
        "optimizer_state_dict": torch.optim.Adam(actor.parameters()).state_dict(),
        "obs_norm_state_dict": actor.obs_normalizer.state_dict(),
        f"{layout}_obs_norm_state_dict": critic.obs_normalizer.state_dict(),
    }


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("layout, critic_inputs", [("inside", 5), ("inside", 7), ("critic", 5), ("privileged", 7)])
def test_older_files_of_rsl_rl_load_with_their_normalisers(tmp_path, layout, critic_inputs, imported):
    actor, critic, source = rsl_rl_model(2), rsl_rl_model(1, critic_inputs, None), tmp_path / "model_9.pt"
    torch.save(older_rsl_rl_file(actor, critic, layout), source)
    if imported:
        source = savegame.save(tmp_path / "imported", savegame.read_foreign(source))
    for old, new, options in [
        (actor, rsl_rl_model(2), {}),
        (actor, rsl_rl_model(2), {"item": "actor"}),
        (critic, rsl_rl_model(1, critic_inputs, None), {}),
    ]:
        messages = follow(new, source, **options)
        assert_same(new.state_dict(), old.state_dict())
        assert sum("rename=" in message for message in messages) == 1


def test_normalisers_that_the_names_do_not_tell_apart_are_both_offered():
    actor, critic = rsl_rl_model(2), rsl_rl_model(1, 5, None)
    for choose, old in enumerate([actor, critic]):
        new = rsl_rl_model(1, 5, None)
        follow(new, older_rsl_rl_file(actor, critic, "privileged"), choose)
        assert_same(new.mlp.state_dict(), critic.mlp.state_dict())
        assert_same(new.obs_normalizer.state_dict(), old.obs_normalizer.state_dict())


def test_neither_the_critics_normaliser_nor_a_std_for_its_logarithm_is_suggested():
    source = older_rsl_rl_file(rsl_rl_model(2), rsl_rl_model(1, 5, None), "inside")["model_state_dict"]
    source = {name: value for name, value in source.items() if not name.startswith("actor_obs")}
    report = warm_start(rsl_rl_model(2, std_type="log"), source, rename={"actor": "mlp"})
    assert len(report.missing) == 5 and "rename=" not in str(report)


LAYOUTS = {
    "flat": lambda online, target: prefixed(target=target, online=online),
    "suffix": lambda online, target: prefixed(q_net_target=target, q_net=online),
    "tianshou": lambda online, target: prefixed(model_old=target, model=online),
    "target more alike": lambda online, target: prefixed(target=nn.ModuleDict({"net": target}), q=online),
    "nested": lambda online, target: {"targetNet": target.state_dict(), "qNet": online.state_dict()},
    "beside": lambda online, target: {**online.state_dict(), "target": target.state_dict()},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_of_an_online_and_a_target_network_the_online_one_is_loaded(layout, wrapped):
    online, target, new = (mlp(4, 8, 2) for _ in range(3))
    messages = follow(nn.ModuleDict({"net": new}) if wrapped else new, layout(online, target))
    assert_same(new.state_dict(), online.state_dict())
    assert "target network" in messages[0]


def test_a_module_with_a_target_network_of_its_own_gets_both():
    online, target = mlp(4, 8, 2), mlp(4, 8, 2)
    new = nn.ModuleDict({"q_target": mlp(4, 8, 2), "q": mlp(4, 8, 2)})
    follow(new, prefixed(model=online, model_old=target))
    assert_same(new.state_dict(), prefixed(q_target=target, q=online))


def test_the_online_network_of_stable_baselines3s_dqn(tmp_path):
    from stable_baselines3 import DQN

    model, new = DQN("MlpPolicy", "CartPole-v1", buffer_size=1, policy_kwargs={"net_arch": [8]}), mlp(4, 8, 2)
    nn.init.zeros_(model.q_net_target.q_net[0].weight)
    model.save(tmp_path / "dqn.zip")
    follow(new, tmp_path / "dqn.zip")
    assert_same(new.state_dict(), model.q_net.q_net.state_dict())


def test_twin_critics_are_both_offered_and_their_targets_are_not():
    critics = {name: mlp(4, 8, 1) for name in ("qf1_target", "qf1", "qf2_target", "qf2")}
    for choose, name in enumerate(["qf1", "qf2"]):
        new = mlp(4, 8, 1)
        (message,) = follow(new, prefixed(**critics), choose)
        assert_same(new.state_dict(), critics[name].state_dict())
        assert message.count("rename=") == 2


def refusals(source, tmp_path):
    """What warm_start and `savegame import` say."""
    with pytest.raises(SavegameError) as caught:
        warm_start(nn.Linear(3, 2), source)
    result = CliRunner().invoke(main, ["import", str(source), str(tmp_path / "imported")])
    assert result.exit_code == 1
    return str(caught.value), result.output


def conversion_in(message):
    """The command's arguments, and the file to pass afterwards."""
    converted, command = re.search(r"pass (.*) instead:\n  python (.*)", message).groups()
    return shlex.split(command), converted


def write_hdf5(folder, layer):
    with h5py.File(folder / "agent.h5", "w") as file:
        file.update({f"net/{name}": value.numpy() for name, value in layer.state_dict().items()})


def write_distributed(folder, layer):
    from torch.distributed import checkpoint

    checkpoint.save({"net": layer.state_dict()}, checkpoint_id=folder, no_dist=True)


@pytest.mark.parametrize("write, kind", [(write_hdf5, "HDF5"), (write_distributed, "torch.distributed.checkpoint,")])
def test_a_folder_in_another_format_is_named_and_its_conversion_works(tmp_path, monkeypatch, write, kind):
    old, new, folder = nn.Linear(3, 2), nn.Linear(3, 2), tmp_path / "my run"
    folder.mkdir()
    write(folder, old)
    (folder / "config.json").write_text("{}")
    from_python, from_command = refusals(folder, tmp_path)
    assert kind in from_python and conversion_in(from_python) == conversion_in(from_command)
    (flag, program, *arguments), converted = conversion_in(from_python)
    monkeypatch.setattr(sys, "argv", [flag, *arguments])
    if flag == "-c":
        exec(program, {})
    else:
        runpy.run_module(program, run_name="__main__")
    follow(new, converted)
    assert_same(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("given", ["", "ckpt-1", "ckpt-1.index", "ckpt-1.data-00000-of-00001"])
def test_a_tensorflow_checkpoint_is_named_by_any_of_its_paths(tmp_path, given):
    folder = tmp_path / "tf"
    folder.mkdir()
    (folder / "checkpoint").write_text('model_checkpoint_path: "ckpt-1"\n')
    (folder / "ckpt-1.index").write_bytes(bytes(40) + bytes.fromhex("57fb808b247547db"))
    (folder / "ckpt-1.data-00000-of-00001").write_bytes(b"\x80\x02 floats that start as a pickle does")
    for message in refusals(folder / given, tmp_path):
        assert "ckpt-1.index is a TensorFlow checkpoint" in message and "no checkpoint" not in message
        arguments, converted = conversion_in(message)
        assert arguments[2:] == [str(folder / "ckpt-1"), converted]
    np.savez(converted, bias=np.ones(2))
    assert list(savegame.read_foreign(folder)) == ["ckpt-1"]
