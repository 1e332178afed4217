import collections
import copy
import importlib.util
import json
import os
import random
import re
import threading

import numpy as np
import pytest
import torch
from torch import nn

from savegame import (
    CorruptCheckpointError,
    SaveFailedError,
    SavegameError,
    UnsupportedValueError,
    export_onnx,
    read_foreign,
)
from savegame.transfer.onnx_export import checking
from tests.support import assert_same
from tests.transfer.onnx_support import Exported, assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


class Lambda(nn.Module):
    """forward(self, ...) is the given function, with `self.linear` to use."""

    def __init__(self, forward):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.forward = forward.__get__(self)


class Recurrent(nn.Module):
    def __init__(self, layers=1):
        super().__init__()
        self.normaliser, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.memory, self.head = nn.LSTM(4, 8, layers), nn.Linear(8, 2)

    def forward(self, obs, state):
        features, state = self.memory(self.normaliser(obs).unsqueeze(0), state)
        self.features = features  # part of a graph, which deepcopy refuses
        return self.head(self.dropout(features.squeeze(0))), state


def generators():
    return [torch.get_rng_state(), np.random.get_state(), random.getstate()]


@pytest.mark.parametrize("layers", [1, 2])
def test_a_recurrent_policy_with_a_normaliser_in_training_mode(path, layers):
    policy = Recurrent(layers)
    policy(torch.randn(16, 4) * 3 + 1, None)[0].sum().backward()
    policy.memory.eval()
    modes, weights, drawn = [m.training for m in policy.modules()], copy.deepcopy(policy.state_dict()), generators()
    features, gradient = policy.features, policy.head.weight.grad.clone()

    zeros = torch.zeros(layers, 1, 8)
    assert export_onnx(policy, (torch.zeros(1, 4), (zeros, zeros)), path, recurrent="state", step=np.int64(7)) == path

    assert_same([policy.state_dict(), generators(), policy.head.weight.grad], [weights, drawn, gradient])
    assert [m.training for m in policy.modules()] == modes and policy.features is features
    assert os.listdir(path.parent) == [path.name]
    model = Exported(path)
    assert model.inputs == {"obs": ["batch", 4], "state_0": [layers, "batch", 8], "state_1": [layers, "batch", 8]}
    assert json.loads(model.metadata["recurrent"]) == {"state_0": "next_state_0", "state_1": "next_state_1"}
    assert model.metadata["step"] == "7" and model.outputs["output"] == ["batch", 2]
    policy.eval()
    for size in (1, 3):
        theirs = ours = (torch.zeros(layers, size, 8),) * 2
        for obs in torch.randn(20, size, 4):
            action, *theirs = model(obs, *theirs)
            expected, ours = policy(obs, ours)
            assert_close([action, *theirs], [expected, *ours])


def test_dict_observations_carry_their_order_and_sizes(path):
    policy = Lambda(
        lambda self, obs: {"action": self.linear(torch.cat(list(obs.values()), -1)), "joints": obs["joints"]}
    )
    example = {"velocity": np.zeros((1, 3)), "joints": torch.zeros(1, 1)}
    export_onnx(policy, example, path, metadata={"robot": "g1", "gains": np.ones(2)})
    model, obs = Exported(path), {"velocity": torch.randn(7, 3), "joints": torch.randn(7, 1)}
    assert json.loads(model.metadata["inputs"]) == [
        {"name": "velocity", "shape": ["batch", 3], "dtype": "float32"},
        {"name": "joints", "shape": ["batch", 1], "dtype": "float32"},
    ]
    assert list(model.outputs) == ["action", "output_joints"]
    assert (model.metadata["robot"], model.metadata["gains"]) == ("g1", "[1.0, 1.0]") and "step" not in model.metadata
    assert_close(model(*obs.values()), list(policy(obs).values()))


Pair = collections.namedtuple("Pair", "left right")
X = torch.ones(1, 4)


@pytest.mark.parametrize(
    "forward, example, names",
    [
        (lambda self, a, b: self.linear(a - b), (X, X), ["a", "b"]),
        (lambda self, obs: self.linear(obs[0] - obs[1]), (X, X), ["obs_0", "obs_1"]),
        (lambda self, obs: self.linear(obs[0] - obs[1]), [X, X], ["obs_0", "obs_1"]),
        (lambda self, obs: self.linear(obs.left - obs.right), Pair(X, X), ["left", "right"]),
        (lambda self, b, a=None: self.linear(a - b), {"a": X, "b": X}, ["a", "b"]),
        (lambda self, *obs: self.linear(obs[0] - obs[1]), (X, X), ["input_0", "input_1"]),
        (lambda self, a, b: self.linear(a["x"] - b["x"]), ({"x": X}, {"x": X}), ["a_x", "b_x"]),
        (lambda self, a, unused, b, greedy: greedy and self.linear(a - b), (X, X, X, True), ["a", "b"]),
    ],
)
def test_forms_of_input(path, forward, example, names):
    policy = Lambda(forward)
    model, (a, b) = Exported(export_onnx(policy, example, path)), torch.randn(2, 6, 4)
    assert list(model.inputs) == names
    assert_close(model(a, b), [policy.linear(a - b)])


def test_images_tokens_masks_and_discrete_actions(path):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.eyes, self.task = nn.Conv2d(1, 3, 4), nn.Embedding(1, 3)

        def forward(self, image, task, allowed):
            logits = (self.eyes(image / 255).flatten(1) + self.task(task)).masked_fill(~allowed, -torch.inf)
            return logits, logits.argmax(-1)

    def inputs(size):
        image = torch.randint(256, (size, 1, 4, 4), dtype=torch.uint8)
        return image, torch.zeros(size, dtype=torch.long), torch.tensor([[True, False, True]] * size)

    policy, batch = Policy(), inputs(9)
    model = Exported(export_onnx(policy, inputs(1), path, output_names=["logits", "action"]))
    assert model.outputs == {"logits": ["batch", 3], "action": ["batch"]}
    assert_close(model(*batch), list(policy(*batch)))


def test_stated_batch_axes_and_state_that_is_not_last(path):
    policy = Lambda(lambda self, obs, memory, gain: (memory + 1, self.linear(obs) * gain + memory))
    options = {"input_names": ["x", "h", "g"], "output_names": ["h2", "y"], "recurrent": {"h": "h2"}}
    example = (torch.zeros(1, 1, 4), torch.zeros(1, 2), torch.ones(1))
    model = Exported(export_onnx(policy, example, path, batch_axes={"x": 1, "g": None}, **options))
    assert model.inputs == {"x": [1, "batch", 4], "h": ["batch", 2], "g": [1]}
    assert model.outputs["y"] == [1, "batch", 2] and model.metadata["recurrent"] == '{"h": "h2"}'


def test_wrapped_modules_and_the_callers_modes(path):
    linear, obs = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), torch.randn(3, 4)
    expected = linear(obs)  # before DataParallel moves it to the GPU, if there is one
    wrapped = torch.compile(nn.Sequential(nn.DataParallel(linear)), backend="eager")
    with torch.inference_mode(), torch.autocast("cpu"):
        export_onnx(wrapped, torch.zeros(1, 4), path)
    assert_close(Exported(path)(obs), [expected])


def exporting():
    return torch.onnx.is_in_onnx_export()


@pytest.mark.parametrize(
    "forward, message",
    [
        (lambda self, x: self.linear(x) + 0.25 * exporting(), r"largest difference is 0\.25\d*, in output"),
        (lambda self, x: self.linear(x * (1 + 0.01 * exporting())), "largest difference"),  # right for zeros
        (lambda self, x: self.linear(x if exporting() else x.clamp(-1, 1)), "largest difference"),
        (lambda self, x: self.linear(x) if x.sum() >= 0 else -self.linear(x), "largest difference"),
        (lambda self, x: self.linear(torch.from_numpy(np.tanh(x.numpy()))), r"shape \(2, 2\), not \(1, 2\)"),
        (lambda self, x: self.linear(x) / len(x), "largest difference"),  # right at the traced batch size
        (lambda self, x: self.linear(x) * (torch.nan if exporting() else 1), "largest difference is inf"),
        (lambda self, x: self.linear(x).argmax(-1) + int(exporting()), "largest difference is 1,"),
        (lambda self, x: torch.cat([x * 0 - 1e8, x + 0.01 * exporting()], -1), r"largest difference is 0\.01"),
    ],
)
def test_a_wrong_export_is_refused_and_the_old_file_stays(path, forward, message):
    path.write_bytes(b"old")
    with pytest.raises(SavegameError, match=f"(?s)does not match the module.*{message}"):
        export_onnx(Lambda(forward), torch.zeros(1, 4), path, dynamo=False)
    assert os.listdir(path.parent) == [path.name] and path.read_bytes() == b"old"


def test_a_fault_that_shows_only_once_state_is_carried(path):
    policy = Lambda(lambda self, x, t: (self.linear(x) * (t.clamp(max=15) if exporting() else t), t + 1))
    with pytest.raises(SavegameError, match=r"in output \(batch size \d, step (1[7-9]|20)\)"):
        export_onnx(policy, (X, torch.zeros(1, 1)), path, recurrent="t", dynamo=False)


@pytest.mark.slow
def test_the_other_exporter_takes_over_where_tracing_fails(path):
    policy = Lambda(lambda self, x: self.linear(x).sinh() + random.random() * np.random.rand() * 0)
    drawn = generators()
    with pytest.raises(SavegameError, match=r"(?s)export failed.*aten::sinh"):
        export_onnx(policy, X, path, dynamo=False)
    assert_same(generators(), drawn)
    policy, obs = Lambda(lambda self, x: self.linear(x).sinh()), torch.randn(6, 4)
    drawn = generators()
    export_onnx(policy, X, path)
    assert_same(generators(), drawn)
    assert_close(Exported(path)(obs), [policy(obs)])
    assert os.listdir(path.parent) == [path.name]


def test_a_branch_that_the_check_never_took_is_a_warning(path, caplog):
    export_onnx(Recurrent(), (X, (torch.zeros(1, 1, 8),) * 2), path)
    assert not caplog.records
    export_onnx(Lambda(lambda self, x: self.linear(x) if x.max() < 1e9 else x[:, :2]), X, path)
    assert re.search(r"for a constant at .*test_export_onnx.py:\d+", caplog.text)


def test_rounding_behind_a_tiny_variance_is_no_mismatch(path, monkeypatch):
    policy = nn.Sequential(nn.BatchNorm1d(64, eps=1e-8), nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8))
    policy[0].running_mean.uniform_(50, 100)
    policy[0].running_var.uniform_(1e-6, 1e-5)
    example = policy[0].running_mean + torch.randn(32, 64) / 1000
    export_onnx(policy, example, path, dynamo=False)
    monkeypatch.setattr(checking, "_rounding", lambda *arguments: 0)
    with pytest.raises(SavegameError, match="largest difference"):
        export_onnx(policy, example, path, dynamo=False)


def test_a_module_that_is_defined_for_some_inputs_only(path):
    policy = Lambda(lambda self, x: self.linear(x.log()))
    assert_close(Exported(export_onnx(policy, X, path))(X * 2), [policy(X * 2)])
    with pytest.raises(CorruptCheckpointError, match="is an ONNX model"):
        read_foreign(path)


def test_sampled_outputs_must_be_declared(path):
    policy = Lambda(lambda self, x: {"mean": self.linear(x), "sample": self.linear(x) + torch.randn_like(x[:, :2])})
    drawn = generators()
    with pytest.raises(ValueError, match=r"draws random numbers.*unchecked=\['sample'\]"):
        export_onnx(policy, X, path)
    model = Exported(export_onnx(policy, X, path, unchecked="sample"))
    assert_same(generators(), drawn)
    assert not torch.equal(model(X)[1], model(X)[1])


def test_a_closure_cannot_reach_the_live_module(path):
    policy = nn.Sequential(nn.BatchNorm1d(4))
    policy.forward = lambda obs: policy[0](obs)
    with pytest.raises(UnsupportedValueError, match="calls a BatchNorm1d that is not one of its submodules"):
        export_onnx(policy, torch.randn(8, 4), path)
    assert policy[0].num_batches_tracked == 0 and not nn.modules.module._global_forward_pre_hooks


def remembering(self, x):
    self.total = getattr(self, "total", 0) + x
    return self.linear(self.total)


def locked():
    policy = nn.Linear(4, 2)
    policy.lock = threading.Lock()
    return policy


@pytest.mark.parametrize(
    "options, message",
    [
        ({"module": Lambda(remembering)}, "keeps state between calls"),
        ({"module": Lambda(lambda self, x: torch.distributions.Normal(x, 1))}, "not a Normal"),
        ({"module": Lambda(lambda self, x: x * torch.nan)}, "gives NaN"),
        ({"module": Lambda(lambda self, x: x.view(1, 4))}, "fails at another batch size"),
        ({"module": locked()}, "cannot be copied"),
        ({"module": lambda x: x}, "must be a torch.nn.Module"),
        ({"example_inputs": torch.ones(4)}, "Give each example input a batch dimension"),
        ({"example_inputs": torch.ones(1, 5)}, "fails on example_inputs"),
        ({"example_inputs": 3}, "holds no tensor"),
        ({"input_names": ["a", "b"]}, "one name for each of input"),
        ({"output_names": ["input"]}, "different names"),
        ({"recurrent": "memory"}, "the inputs are input"),
        ({"recurrent": "input"}, "cannot be fed back"),
        ({"recurrent": {"input": "nothing"}}, "must map inputs"),
        ({"recurrent": True}, "must name the arguments"),
        ({"batch_axes": {"input": 2}}, "one of its axes"),
        ({"unchecked": ["output"]}, "but not all"),
        ({"metadata": {"step": 1}}, "written by savegame"),
        ({"metadata": {"env": object()}}, "fit into JSON"),
        ({"tolerance": float("nan")}, "tolerance must be"),
    ],
)
def test_bad_arguments(path, options, message):
    with pytest.raises((TypeError, ValueError, UnsupportedValueError), match=message):
        export_onnx(**{"module": nn.Linear(4, 2), "example_inputs": X, "path": path, **options})
    assert not os.listdir(path.parent)


def test_a_path_that_cannot_be_written(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(SaveFailedError, match="folder could not be written"):
        export_onnx(nn.Linear(4, 2), X, tmp_path / "folder")
    assert os.listdir(tmp_path) == ["folder"]


def test_a_missing_package_names_the_extra(path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnxruntime" else name)
    with pytest.raises(ImportError, match="extra 'onnx': pip install onnxruntime"):
        export_onnx(nn.Linear(4, 2), X, path)
