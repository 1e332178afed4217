"""Gradients that the loop keeps across an optimizer's step."""

import copy
import os
import pickle
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import savegame
from savegame.arrays import weak_ref
from tests.state.restarts import STEPS, assert_resumes_exactly, cases, each_schedule, run, start, straight
from tests.support import assert_same

pytestmark = pytest.mark.old_torch


def program(before=lambda i, net, optimizer: None, after=lambda i, net, optimizer: None, *, compiles=False):
    def build():
        net = nn.Linear(2, 2)
        optimizer, forward = torch.optim.Adam(net.parameters(), 0.1), net
        if compiles:
            torch.compiler.reset()
            forward = torch.compile(net, backend="aot_eager", fullgraph=True)

        def step(i):
            loss = forward(torch.randn(4, 2)).square().mean()
            before(i, net, optimizer)
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 5)
            optimizer.step()
            after(i, net, optimizer)

        return {"net": net, "optimizer": optimizer}, step, lambda: [one.detach() for one in net.parameters()]

    return build


def never_zeroes():
    return program()()


def zeroes_now_and_then():
    return program(after=lambda i, net, optimizer: i % 5 == 4 and optimizer.zero_grad())()


def decays_through_data():
    return program(after=lambda i, net, optimizer: [one.grad.data.mul_(0.5) for one in net.parameters()])()


def keeps_only_at_first_and_late():
    """The second process sees only new gradients until its save, so it has to be told."""
    return program(lambda i, net, optimizer: i not in (1, 5) and optimizer.zero_grad())()


def discards(i, net, optimizer):
    optimizer.zero_grad()


def stored_gradients(directory):
    item = savegame.run.stored(savegame.Run(directory).latest).items.get("savegame.training")
    return [spec.name for spec in item.arrays] if item else []


@each_schedule
@cases([never_zeroes, zeroes_now_and_then, decays_through_data, keeps_only_at_first_and_late])
def test_kept_gradients_come_back(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


def test_a_restored_gradient_that_the_next_step_meets_again_counts_as_kept(tmp_path):
    keeps = program(lambda i, net, optimizer: i not in (1, 5) and optimizer.zero_grad())
    for stop in (1, 5, STEPS):
        result, resumed = run(keeps, tmp_path, stop)
    assert resumed.exact
    assert_same(result, straight(keeps))


@pytest.mark.parametrize("compiles", [False, True])
def test_discarded_gradients_are_left_out_after_two_steps(tmp_path, compiles):
    loop = program(discards, compiles=compiles)
    for stop, count in ((1, 2), (3, 0), (3, 0), (4, 2), (STEPS, 0)):
        result, resumed = run(loop, tmp_path, stop)
        assert len(stored_gradients(tmp_path)) == count and (resumed is None or resumed.exact)
    assert_same(result, straight(loop))


def test_a_second_checkpointer_does_not_make_gradients_look_kept(tmp_path):
    with savegame.Checkpointer(tmp_path / "other", {"numbers": []}):
        run(program(discards), tmp_path / "run", 3)
    assert not stored_gradients(tmp_path / "run")


@pytest.mark.parametrize("cause", ["signal", "final"])
def test_the_last_save_has_all_gradients(tmp_path, cause):
    loop = program(lambda i, net, optimizer: i != 3 and optimizer.zero_grad())
    state, step, _ = start(loop)
    with pytest.raises(SystemExit), savegame.Checkpointer(tmp_path, state, every=None) as ckpt:
        for index in range(3):
            step(index)
        if cause == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        ckpt.save(3, final=cause == "final")
        raise SystemExit
    result, resumed = run(loop, tmp_path, STEPS)
    assert resumed.exact
    assert_same(result, straight(loop))


USES = {
    "adds": lambda net, optimizer: None,
    "steps": lambda net, optimizer: (optimizer.step(), optimizer.zero_grad()),
    "reads": lambda net, optimizer: (net.weight.grad.norm(), optimizer.zero_grad()),
    "reads-data": lambda net, optimizer: (net.weight.grad.data.tolist(), optimizer.zero_grad()),
    "copies": lambda net, optimizer: (copy.deepcopy(net.weight.grad), optimizer.zero_grad()),
    "pickles": lambda net, optimizer: (pickle.dumps(net.weight.grad), optimizer.zero_grad()),
    "edits-data": lambda net, optimizer: net.weight.grad.data.mul_(0.5),
}
HARMLESS = {
    "in-place": lambda net, optimizer: optimizer.zero_grad(set_to_none=False),
    "by-module": lambda net, optimizer: net.zero_grad(set_to_none=False),
    "data": lambda net, optimizer: [one.grad.data.zero_() for one in net.parameters()],
    "foreach": lambda net, optimizer: torch._foreach_zero_([one.grad for one in net.parameters()]),
    "moves": lambda net, optimizer: (net.to("cpu"), net.weight.grad.shape, optimizer.zero_grad()),
    "adds": lambda net, optimizer: (net.bias.sum().backward(), optimizer.zero_grad()),
}


def once(action):
    return program(lambda i, net, optimizer: action(net, optimizer) if i == 3 else optimizer.zero_grad())


@pytest.mark.parametrize("use", USES)
def test_using_a_gradient_that_was_left_out_is_a_gap(tmp_path, use, caplog):
    run(once(USES[use]), tmp_path, 3)
    assert run(once(USES[use]), tmp_path, 3)[1].exact  # a save before any step does not hide it
    _, resumed = run(once(USES[use]), tmp_path, STEPS)
    assert [gap.path for gap in resumed.gaps] in (["net.weight.grad"], ["net.bias.grad"])
    assert caplog.text.count("was left out") == 1
    assert len(stored_gradients(tmp_path)) == 2


@pytest.mark.parametrize("action", HARMLESS)
def test_zeroing_or_discarding_it_is_none(tmp_path, action):
    run(loop := once(HARMLESS[action]), tmp_path, 3)
    result, resumed = run(loop, tmp_path, STEPS)
    assert resumed.exact
    assert_same(result, straight(loop))


def test_a_compiled_step_may_discard_it(tmp_path):
    def loop():
        torch.compiler.reset()
        net = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(net.parameters(), 0.1)

        @torch.compile(backend="eager")
        def forward(x):
            for one in net.parameters():
                if one.grad is not None:
                    one.grad = None
            return net(x).square().mean()

        def step(i):
            forward(torch.randn(4, 2)).backward()
            optimizer.step()

        return {"net": net, "optimizer": optimizer}, step, lambda: net.weight.detach()

    assert_resumes_exactly(loop, tmp_path, "once")


RANK = """
import sys, torch, savegame
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/store", rank=0, world_size=1)
WRAP = {"fsdp": fully_shard, "ddp": torch.nn.parallel.DistributedDataParallel}
WRAP["views"] = lambda net: WRAP["ddp"](net, gradient_as_bucket_view=True)

def run(name, how, period, stop):
    torch.manual_seed(0)
    net = WRAP[how](torch.nn.Linear(2, 2))
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    with savegame.Checkpointer(f"{sys.argv[1]}/{name}{how}{period}", {"net": net, "optimizer": optimizer}) as ckpt:
        for step in range(ckpt.resume(), stop):
            if step % period == 0:
                optimizer.zero_grad()
            net(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
        ckpt.save(stop)
    return net(torch.ones(2)).tolist(), ckpt.resumed

for how in WRAP:
    for period in (1, 4):
        run("b", how, period, 3)
        result, resumed = run("b", how, period, 7)
        if (how, period) == ("fsdp", 4):
            assert "keeps across steps" in resumed.inexact[0], resumed
        else:
            assert resumed.exact and result == run("a", how, period, 7)[0], (how, period, resumed)
torch.distributed.destroy_process_group()
"""


@pytest.mark.frameworks  # FSDP2
def test_under_ddp_kept_gradients_come_back_and_under_fsdp_they_are_a_gap(tmp_path):
    subprocess.run([sys.executable, "-c", RANK, str(tmp_path)], check=True)


def test_a_gradient_that_only_torch_holds_outlives_a_weak_reference_that_was_followed():
    parameter = torch.zeros(3, requires_grad=True)
    parameter.grad = torch.ones(3)
    held = weak_ref(parameter.grad)()
    parameter.grad = None
    assert held.tolist() == [1, 1, 1]
