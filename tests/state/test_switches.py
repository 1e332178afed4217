"""What a loop switches in mid-run: its scheduler's class, its arrays' order, and settings of the process."""

import sqlite3
import types

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import savegame
from tests.files.support import Script
from tests.state.restarts import assert_resumes_exactly, cases, run


class Agent:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def switching_to(make):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    loop = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)}

    def step(i):
        optimizer.zero_grad()
        net(torch.randn(4, 2)).square().mean().backward()
        optimizer.step()
        loop["scheduler"].step()
        if i == 1:
            loop["scheduler"] = make(optimizer)

    return {"net": net, "optimizer": optimizer, "loop": loop}, step, lambda: net.weight.detach()


def averages_weights_at_the_end():
    return switching_to(lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.01))


def keeps_views_of_a_dict():
    values = {0: 1.0}
    agent = Agent(values=values, numbers=values.values(), pairs=None)

    def step(i):
        agent.pairs = agent.pairs or values.items()
        values[i + 1] = sum(agent.numbers) + len(agent.pairs)

    return {"agent": agent}, step, lambda: values


def rebinds_arrays_in_another_order():
    loop = {"array": np.zeros((40, 33), "f4"), "tensor": torch.zeros(3, 4).T}
    seen = []

    def step(i):
        seen.append((loop["array"].sum(0), loop["array"].strides, loop["tensor"].stride()))
        loop["array"], loop["tensor"] = np.asfortranarray(np.random.rand(40, 33), "f4"), torch.rand(4, 3)

    return {"loop": loop, "seen": seen}, step, lambda: seen


def evaluates_in_a_namespace():
    loop = {"names": {"x": np.longdouble(1)}}

    def step(i):
        loop["names"]["x"] = eval("abs(x) / 3 + 1", loop["names"])

    return {"loop": loop}, step, lambda: repr(loop["names"]["x"])


def keeps_subclasses_of_arrays():
    scores = np.ma.masked_all(8)
    loop = {"scores": scores, "gain": np.ones((2, 2)).view(np.matrix), "frozen": None, "rows": None}

    def step(i):
        scores[i % 8] = np.random.rand() + (loop["frozen"]["bonus"] + loop["rows"].reward.sum() if i else 0)
        loop["gain"] = loop["gain"] * np.random.rand(2, 2)
        loop["frozen"] = types.MappingProxyType({"bonus": scores.mean()})
        loop["rows"] = np.rec.fromarrays([np.arange(i + 1), np.random.rand(i + 1)], names="step,reward")

    return {"loop": loop}, step, lambda: [scores.filled(-1), np.asarray(loop["gain"]), type(loop["gain"]).__name__]


def rebinds_views_of_arrays_that_it_drops():
    loop = {"array": np.zeros((40, 33), "f4"), "tensor": torch.zeros(8)[::2], "frames": []}
    seen = []

    def step(i):
        first = [frame.flags.c_contiguous for frame in loop["frames"][:1]]
        seen.append((np.ones(40, "f4") @ loop["array"], np.sign(loop["array"].strides), first))
        seen.append((loop["array"].flags.f_contiguous, loop["tensor"].is_contiguous()))
        loop["array"], loop["tensor"] = np.asfortranarray(np.random.rand(40, 66), "f4")[::-1, ::2], torch.rand(4)
        loop["frames"] += [np.random.rand(2, 3)[:, ::-1] for _ in range(150)]

    return {"loop": loop, "seen": seen}, step, lambda: [seen, loop["frames"]]


def parametrizes_a_layer():
    net = torch.nn.Linear(3, 4)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)

    def step(i):
        if i == 1:
            torch.nn.utils.parametrizations.spectral_norm(net)
        optimizer.zero_grad()
        net(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()

    return {"net": net, "optimizer": optimizer}, step, lambda: dict(net.state_dict())


def prunes_a_layer_for_good():
    net = torch.nn.Linear(3, 4)

    def step(i):
        if i == 1:  # the weight now comes after the bias
            prune.remove(prune.l1_unstructured(net, "weight", 0.2), "weight")

    return {"net": net}, step, lambda: torch.nn.utils.parameters_to_vector(net.parameters()).detach()


def hooks_a_bare_tensor():
    mean, loop = torch.zeros(3, requires_grad=True), {"hook": None}
    optimizer = torch.optim.SGD([mean], 0.1)

    def step(i):
        optimizer.zero_grad()
        (mean - 1).square().sum().backward()
        optimizer.step()
        if i == 1:
            loop["hook"] = mean.register_hook(torch.tanh)
        if i == 6:
            loop["hook"].remove()

    return {"mean": mean, "optimizer": optimizer, "loop": loop}, step, lambda: mean.detach()


@pytest.mark.parametrize("schedule", ["once", "twice", "rollback-without-restart"])
@cases(
    [
        *(averages_weights_at_the_end, keeps_views_of_a_dict, rebinds_arrays_in_another_order),
        *(evaluates_in_a_namespace, keeps_subclasses_of_arrays, rebinds_views_of_arrays_that_it_drops),
        *(parametrizes_a_layer, prunes_a_layer_for_good, hooks_a_bare_tensor),
    ]
)
def test_a_restarted_program_ends_as_a_straight_one(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


class Native(torch.optim.lr_scheduler.ExponentialLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, 0.5)
        self.handle = memoryview(b"")

    def state_dict(self):
        return {"last_epoch": self.last_epoch}


def test_a_new_object_that_cannot_be_built_is_not_taken_for_the_one_that_it_replaced(tmp_path):
    run(lambda: switching_to(Native), tmp_path, 3)
    _, resumed = run(lambda: switching_to(Native), tmp_path, 5)
    assert "loop.scheduler was a Native that the loop had made, and is the script's StepLR" in str(resumed)


def test_a_rollback_does_not_load_an_object_into_the_one_that_replaced_it(tmp_path):
    with pytest.raises(savegame.StateMismatchError, match="saved a StepLR, which the loop has since replaced"):
        run(averages_weights_at_the_end, tmp_path, 5, back_to=1)


def test_a_connection_to_sqlite_is_a_gap(tmp_path):
    for _ in range(2):
        agent = Agent(trials=sqlite3.connect(":memory:"))
        with savegame.Checkpointer(tmp_path, {"agent": agent}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
        agent.trials.close()
    assert [gap.path for gap in ckpt.resumed.gaps] == ["agent.trials"]


def test_switches_that_the_loop_has_turned_are_turned_again(tmp_path):
    code = """
        import csv, io, torch
        table = io.StringIO()
        writer = csv.writer(table, lineterminator=",")
        loop = savegame.resumable(range(6), "run", every=2)
        for step in loop:
            if step == 1:
                torch.set_default_dtype(torch.float64)
                torch.set_float32_matmul_precision("medium")
                torch.set_grad_enabled(False)
                np.seterr(over="raise")
                torch.backends.cudnn.benchmark = True
                torch.set_num_threads(3)
            writer.writerow([step])
            stop(step)
        print(torch.ones(1).dtype, torch.get_float32_matmul_precision(), loop.resumed.exact)
        print(torch.is_grad_enabled(), np.geterr()["over"], table.getvalue())
        assert torch.backends.cudnn.benchmark and torch.get_num_threads() == 3
    """
    script = Script(tmp_path, code)
    script.kill(3)
    script.kill(5)
    assert script.finish().stdout.split() == ["torch.float64", "medium", "True", "False", "raise", "0,1,2,3,4,5,"]
