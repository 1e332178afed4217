"""Every export starts an interpreter that imports torch, so each test shows several things."""

import os
import threading
import time

import pytest
import torch
from torch import nn

import savegame
from savegame.listeners import OnnxExport
from tests.support import assert_same, run_python
from tests.transfer.onnx_support import Exported, assert_close

X = torch.zeros(1, 4)


class Alerts(list):
    def alert(self, alert):
        self.append(alert.message)


def make_policy():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def train(directory, make_listeners):
    """Returns where training ended, and the actions of each step's policy on some observations."""
    torch.manual_seed(0)
    policy, probe, actions = make_policy(), torch.randn(5, 4), {}
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    state, listeners = {"policy": policy, "optimizer": optimizer}, make_listeners(policy)
    with savegame.Checkpointer(directory, state, every=10, total=30, keep_last=1, listeners=listeners) as ckpt:
        for step in range(ckpt.resume() + 1, 31):
            optimizer.zero_grad()
            policy.train()(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            actions[step] = policy.eval()(probe).detach()
            ckpt.step(step, score={10: 5.0, 20: 1.0}.get(step))
            if step == 20 and hasattr(listeners[0], "wait"):  # so that training goes on after an export, too
                ckpt.wait()
                listeners[0].wait()
    return [policy.state_dict(), optimizer.state_dict(), torch.get_rng_state()], probe, actions


def test_best_and_numbered_exports_have_their_checkpoints_weights_and_leave_training_alone(tmp_path):
    alerts = Alerts()
    ended, probe, actions = train(
        tmp_path / "with",
        lambda policy: [
            OnnxExport("best.onnx", policy, X, when="best"),
            OnnxExport("onnx/{step}.onnx", policy, X, input_names=["obs"]),
            alerts,
        ],
    )
    assert_same(ended, train(tmp_path / "without", lambda policy: [alerts])[0])
    assert alerts == []
    for name, step in {"best": 10, "onnx/10": 10, "onnx/20": 20, "onnx/30": 30}.items():
        model = Exported(tmp_path / "with" / f"{name}.onnx")
        assert model.metadata["step"] == str(step)
        assert_close(model(probe), [actions[step]])
    assert list(model.inputs) == ["obs"]


def test_failed_exports_do_not_stop_training(tmp_path):
    alerts = Alerts()

    def first(checkpoint):
        return checkpoint.step == 10

    ended, _, _ = train(
        tmp_path / "with",
        lambda policy: [
            OnnxExport("crash.onnx", policy, X, when=first, wrap=lambda module: os._exit(3)),
            OnnxExport("hang.onnx", policy, X, when=first, wrap=lambda module: time.sleep(600), timeout=0.2),
            OnnxExport("other.onnx", lambda: make_policy()[:2], X, when=first),
            alerts,
        ],
    )
    assert_same(ended, train(tmp_path / "without", lambda policy: [alerts])[0])
    assert savegame.Run(tmp_path / "with").latest.final and not list(tmp_path.rglob("*.onnx"))
    crash, hang, other = sorted(alerts)
    assert "crash.onnx for step 10: the export process ended with code 3" in crash
    assert "stopped after 0.2 s" in hang and "does not fit the module" in other and "3.weight" in other


SCRIPT = """
import sys, torch, savegame
from savegame.listeners import OnnxExport

with open("started", "a") as file:
    file.write("once")

class Actor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 2))
        self.act = lambda obs: self.linear(obs)  # a copy of this still points at the live module

    def forward(self, obs):
        print("chatter")
        self.last = self.act(obs)
        return self.last

class Deployed(torch.nn.Module):
    def __init__(self, items):
        super().__init__()
        self.actor, self.mean = items["actor"], items["statistics"]["mean"]

    def forward(self, obs):
        return self.actor(obs - self.mean)

state = {"actor": Actor(), "statistics": {"mean": torch.zeros(4)}}
example = state["actor"](torch.ones(1, 4)).repeat(1, 2)
listener = OnnxExport("final.onnx", state, example, wrap=Deployed, when="final")
ckpt = savegame.Checkpointer("run", state, listeners=[listener])
for step in (1, 2):
    state["actor"].linear.bias.data += 1
    state["statistics"]["mean"] += 1
    ckpt.save(step, final=step == 2)
torch.save(Deployed(state)(torch.eye(4)).detach(), "expected.pt")
assert "onnxruntime" not in sys.modules
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_or_a_close_exports_its_own_classes(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run_python("train.py", cwd=tmp_path)
    assert (tmp_path / "started").read_text() == "once" and len(result.stderr.splitlines()) == 1
    model = Exported(tmp_path / "run/final.onnx")
    assert model.metadata["step"] == "2"
    assert_close(model(torch.eye(4)), [torch.load(tmp_path / "expected.pt")])


def test_mistakes_show_at_construction():
    policy = make_policy()
    for arguments, options, message in [
        ((3, X), {}, "module must be"),
        (({"policy": policy}, X), {}, "wrap must be"),
        ((policy, X), {"opset_version": 17}, "no option 'opset_version'"),
        ((policy, X), {"timeout": 0}, "above zero"),
        ((policy, X), {"tolerance": -1}, "tolerance must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            OnnxExport("policy.onnx", *arguments, **options)
    normaliser = nn.BatchNorm1d(4)
    with pytest.raises(savegame.UnsupportedValueError, match="BatchNorm1d whose weights would not come from the"):
        OnnxExport("policy.onnx", policy, X, wrap=lambda restored: nn.Sequential(normaliser, restored))
    policy.lock = threading.Lock()
    with pytest.raises(savegame.UnsupportedValueError, match="pass a function that builds one"):
        OnnxExport("policy.onnx", policy, X)
