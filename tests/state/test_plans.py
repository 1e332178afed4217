"""A save that follows the last one's plan stores what a first save would, whatever was rebound in between."""

import numpy as np
import pytest
import torch
from torch import nn

import savegame
from savegame.state.capturing import plans
from tests.support import assert_same


def set_up():
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
    net[5].weight = net[4].weight
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    arrays = {f"a{number}": np.full((4, 4), number, np.float32) for number in range(10)}
    return {"net": net, "optimizer": optimizer, "arrays": arrays, "loop": {"peek": None}}


def in_place(state):
    state["net"][0].weight.data += 1
    state["arrays"]["a0"] += 1
    state["optimizer"].param_groups[0]["lr"] = 0.5


def reshaped(state):
    state["arrays"]["a1"].shape = 2, 8


CHANGES = {
    "in place": in_place,
    "reshaped": reshaped,
    "other data": lambda state: setattr(state["net"][0].weight, "data", torch.ones(4, 4)),
    "transposed": lambda state: state["net"][0].weight.data.t_(),
    "a transposed view": lambda state: state["arrays"].update(a1=state["arrays"]["a1"].T),
    "another type": lambda state: state["arrays"].update(a1=state["arrays"]["a1"].view(np.int32)),
    "tied": lambda state: setattr(state["net"][1].bias, "data", state["net"][0].bias.data),
    "untied": lambda state: setattr(state["net"][5], "weight", nn.Parameter(torch.ones(4, 4))),
    "swapped": lambda state: state["arrays"].update(a1=state["arrays"]["a2"], a2=state["arrays"]["a1"]),
    "renamed": lambda state: state["arrays"].update(b=state["arrays"].pop("a9")),
    "viewed from another item": lambda state: state["loop"].update(peek=state["arrays"]["a3"][1:]),
    "weights viewed from another item": lambda state: state["loop"].update(peek=state["net"][0].bias.data[1:]),
}


def stored(directory, change, *, earlier_saves):
    state = set_up()
    with savegame.Checkpointer(directory, state, every=None) as ckpt:
        ckpt.resume()
        for step in range(earlier_saves):
            ckpt.save(step + 1)
        change(state)
        ckpt.save(9)
    return savegame.Run(directory).latest


def described(checkpoint):
    items = savegame.run.stored(checkpoint).items
    return {name: (item.graph, item.arrays, item.views, item.links) for name, item in items.items()}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_save_stores_what_a_first_one_would(tmp_path, name):
    first, later = (stored(tmp_path / str(count), CHANGES[name], earlier_saves=count) for count in (0, 3))
    assert described(later) == described(first)
    for item in ("net", "optimizer", "arrays", "loop"):
        assert_same(later.load(item), first.load(item))


def test_plans_are_followed_while_nothing_is_rebound(tmp_path, monkeypatch):
    followed, arrays = set(), plans.Plan.arrays
    monkeypatch.setattr(plans.Plan, "arrays", lambda plan, live: followed.add(len(live.leaves)) or arrays(plan, live))
    stored(tmp_path, in_place, earlier_saves=2)
    assert followed == {10, 12, 33}
