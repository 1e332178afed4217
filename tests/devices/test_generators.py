"""The generators of accelerators, as far as torch's Python side of them runs without one."""

import types

import pytest
import torch

import savegame
from savegame.arrays import cuda_runtime


class Lazy:
    """Starts as `torch.cuda` and `torch.xpu` do: calls queue up until then, and the last seed runs after them."""

    def __init__(self, seed):
        self.state, self.started, self.queued = None, False, []
        self.seed = torch.tensor([seed], dtype=torch.uint8)

    def init(self):
        if not self.started:
            self.started, self.state = True, [*self.queued, self.seed][-1]

    def set_rng_state(self, state, index=0):
        if self.started:
            self.state = state
        else:
            self.queued.append(state)

    def install(self, monkeypatch, name):
        calls = {"is_available": lambda: True, "is_initialized": lambda: self.started, "device_count": lambda: 1}
        calls |= {"get_rng_state_all": lambda: [self.state], "get_rng_state": lambda: self.state}
        calls |= {"get_device_name": lambda: "simulated"}
        calls |= {"init": self.init, "set_rng_state": self.set_rng_state, "synchronize": lambda *index: None}
        for call, function in calls.items():
            if hasattr(getattr(torch, name), call):  # so that nothing is called which torch lacks
                monkeypatch.setattr(getattr(torch, name), call, function)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: True, raising=False)
        if name == "mps":
            monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
            self.init()
        return self


@pytest.mark.parametrize("name", ["cuda", "xpu", "mps"])
def test_a_generator_is_restored_over_a_queued_seed_or_reported(tmp_path, name):
    with pytest.MonkeyPatch.context() as patch, savegame.Checkpointer(tmp_path, {}) as ckpt:
        Lazy(1).install(patch, name).init()
        ckpt.save(1)
    with pytest.MonkeyPatch.context() as patch, savegame.Checkpointer(tmp_path, {}) as ckpt:
        generator = Lazy(2).install(patch, name)
        ckpt.resume()
        generator.init()
        assert generator.state.tolist() == [1] and ckpt.resumed.exact
    with savegame.Checkpointer(tmp_path, {}) as ckpt:
        ckpt.resume()
        assert not ckpt.resumed.exact and name.upper() in str(ckpt.resumed)


def test_a_refusal_to_pin_leaves_no_error_for_the_next_kernel(monkeypatch):
    pending = []

    def launch(*shape, device):
        if pending:
            raise RuntimeError(pending.pop())

    runtime = types.SimpleNamespace(cudaHostRegister=lambda *arguments: pending.append("invalid argument") or 1)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(torch, "ones", launch)
    assert not cuda_runtime.Runtime("cuda:0").register(4096, 4096)
    assert not pending
