"""Modules and optimizers are restored whole, and the settings that training left alone stay the script's."""

import collections
import copy
import types

import numpy as np
import pytest
import torch
from torch import nn

import savegame
from tests.devices.simulated import Device
from tests.state.restarts import STEPS, assert_resumes_exactly, cases, each_schedule, run
from tests.support import assert_same

pytestmark = pytest.mark.old_torch


def learn(net, optimizer):
    optimizer.zero_grad()
    net(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()


def weights(*modules):
    return [dict(module.state_dict()) for module in modules]


def trained(net, before=lambda i: None):
    optimizer = torch.optim.Adam(net.parameters(), 0.1)

    def step(i):
        before(i)
        learn(net, optimizer)

    return {"net": net, "optimizer": optimizer}, step, lambda: weights(net)


def unfreezes():
    net = nn.Linear(2, 1)
    net.weight.requires_grad_(False)
    return trained(net, lambda i: i == 1 and net.weight.requires_grad_(True))


def freezes_for_a_while():
    net = nn.Linear(2, 1)
    return trained(net, lambda i: i in (1, 4) and net.weight.requires_grad_(i == 4))


def anneals_dropout():
    net = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5))

    def anneal(i):
        if i in (1, 3):
            net[1].p /= 2

    return trained(net, anneal)


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("mean", torch.zeros(2), persistent=False)
        self.register_buffer("carry", None, persistent=False)
        self.calls, self.hidden, self.trace = 0, None, torch.zeros(2)
        self.recent, self.noise = collections.deque(maxlen=2), np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        self.mean += x.mean(0)
        self.carry = x[0] if self.carry is None else self.carry + x[0]
        self.trace = self.trace / 2 + x[1]
        self.recent.append(self.noise.random())
        if self.calls == 2:
            self.late = x[2]
        y = super().forward(x + self.mean + self.carry + self.trace + getattr(self, "late", 0))
        y = y + (0 if self.hidden is None else self.hidden)
        self.hidden = y.detach()
        return y * self.calls * sum(self.recent)


def keeps_state_in_attributes():
    return trained(nn.Sequential(Stateful()))


def changes_an_attribute_back():
    net = Stateful()
    net.scale = [1.0]

    def change(i):
        net.scale[0] = 3.0 if i in (2, 3) else net.scale[0] if i != 4 else 1.0
        net.mean *= net.scale[0]

    return trained(net, change)


def rebinds_a_constant_attribute():
    net, first = nn.Linear(2, 1), torch.ones(1)
    net.h = first

    def change(i):
        net.h = first if i == 6 else net.h + 1
        net.bias.data += net.h

    return trained(net, change)


def rebinds_a_constant_buffer(persistent=True):
    net, first = nn.Linear(2, 1), torch.ones(1)
    net.register_buffer("h", first, persistent)

    def change(i):
        net.h = first if i == 6 else net.h + 1
        net.bias.data += net.h

    return trained(net, change)


def rebinds_a_constant_that_is_not_persistent():
    return rebinds_a_constant_buffer(persistent=False)


def traced_and_quantised():
    net = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    return trained(nn.Sequential(net, torch.ao.quantization.FakeQuantize()))


def deletes_an_attribute():
    net = nn.Linear(2, 1)
    net.warm_up = 3.0

    def change(i):
        net.bias.data += getattr(net, "warm_up", 0)
        if i == 3:
            del net.warm_up

    return trained(net, change)


def holds_an_output_with_a_graph():
    net = nn.utils.spectral_norm(nn.Linear(2, 2))
    return trained(net)


def recurrent():
    class Net(nn.LSTM):
        def forward(self, x):
            y, state = super().forward(x, getattr(self, "state", None))
            self.state = tuple(one.detach() for one in state)
            return y

    return trained(Net(2, 2))


def swaps_an_activation():
    net = nn.Sequential(nn.Linear(2, 2))
    net.activation = torch.relu
    net.register_forward_hook(lambda module, x, y: module.activation(y))
    net.choices = (torch.relu, torch.tanh)
    return trained(net, lambda i: i == 1 and setattr(net, "activation", torch.tanh))


def accumulates(set_to_none=True):
    net, bare = nn.Linear(2, 1), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([*net.parameters(), bare], 0.1)

    def step(i):
        (net(torch.randn(2)) + bare).square().sum().backward()
        if i % 4 == 3 or i == 1:
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    return {"net": net, "bare": bare, "optimizer": optimizer}, step, lambda: (weights(net), bare.detach())


def accumulates_into_zeroed_gradients():
    return accumulates(set_to_none=False)


def steps_an_unused_head_on_zeroed_gradients():
    heads = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    optimizer = torch.optim.Adam(heads.parameters(), 0.1)

    def step(i):
        optimizer.zero_grad(set_to_none=False)
        heads[i % 2](torch.randn(2)).sum().backward()
        optimizer.step()

    return {"heads": heads, "optimizer": optimizer}, step, lambda: weights(heads)


def actor_and_critic():
    actor, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizers = [torch.optim.Adam(net.parameters()) for net in (critic, actor)]

    def step(i):
        learn(critic, optimizers[0])
        learn(nn.Sequential(actor, critic), optimizers[1])

    return {"nets": [actor, critic], "optimizers": optimizers}, step, lambda: weights(actor, critic)


class Algorithm(nn.Module):
    """As in Tianshou: its `state_dict` has its optimizer's."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)
        self.optimizer = torch.optim.Adam(self.parameters())

    def state_dict(self, *args, **kwargs):
        return {**super().state_dict(*args, **kwargs), "_optimizers": [self.optimizer.state_dict()]}

    def load_state_dict(self, state, **kwargs):
        self.optimizer.load_state_dict(state.pop("_optimizers")[0])
        return super().load_state_dict(state, **kwargs)


def optimizer_in_a_state_dict():
    algorithm = Algorithm()
    return {"algorithm": algorithm}, lambda i: learn(algorithm.net, algorithm.optimizer), lambda: weights(algorithm.net)


def optimizer_in_an_attribute(*, as_item=False):
    net = nn.Linear(2, 1)
    net.optimizer = torch.optim.Adam(net.parameters())
    net.schedule = torch.optim.lr_scheduler.StepLR(net.optimizer, 2)

    def step(i):
        learn(net, net.optimizer)
        net.schedule.step()

    return {"net": net, **({"optimizer": net.optimizer} if as_item else {})}, step, lambda: weights(net)


def optimizer_in_an_attribute_and_an_item():
    return optimizer_in_an_attribute(as_item=True)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def _load_from_state_dict(self, state, prefix, *args):
        self.seen = torch.empty_like(state[prefix + "seen"])
        super()._load_from_state_dict(state, prefix, *args)


def own_loader_resizes():
    net = nn.Sequential(Growing())

    def step(i):
        net[0].seen = torch.cat([net[0].seen, torch.randn(1)])

    return {"net": net}, step, lambda: weights(net)


def scripted():
    return trained(torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))))


def lazy():
    return trained(nn.LazyLinear(2))


def target_begins_as_the_trained_one(as_items=False):
    net = nn.Linear(2, 1)
    nets, optimizer = types.SimpleNamespace(target=net, online=net), torch.optim.Adam(net.parameters(), 0.1)

    def step(i):
        if i in (1, 5):
            nets.target = copy.deepcopy(nets.online).requires_grad_(False)
        learn(lambda x: nets.online(x) - nets.target(x).detach() + 1, optimizer)

    state = {"nets": nets, "optimizer": optimizer} | ({"net": net} if as_items else {})
    return state, step, lambda: (weights(net, nets.online, nets.target), nets.target.weight.requires_grad)


def target_begins_as_another_item():
    return target_begins_as_the_trained_one(as_items=True)


def target_is_replaced_by_copies():
    net = nn.Linear(2, 1)
    nets = {"online": net, "target": copy.deepcopy(net)}
    state, step, _ = trained(net, lambda i: i % 2 and nets.update(target=copy.deepcopy(net)))
    return {"nets": nets, "optimizer": state["optimizer"]}, step, lambda: weights(net, *nets.values())


def swapped_modules():
    nets = {"a": nn.Linear(2, 1), "b": nn.Linear(2, 1)}
    first, second = nets.values()
    optimizers = [torch.optim.Adam(net.parameters(), 0.1) for net in nets.values()]

    def step(i):
        learn(nets["a"], optimizers[nets["a"] is second])
        nets["a"], nets["b"] = nets["b"], nets["a"]

    return {"nets": nets, "optimizers": optimizers}, step, lambda: weights(first, second, *nets.values())


def swapped_submodules():
    net = nn.ModuleDict({"a": nn.Linear(2, 1), "b": nn.Linear(2, 1)})
    optimizer = torch.optim.Adam(net.parameters(), 0.1)

    def step(i):
        learn(net["a"], optimizer)
        net["a"], net["b"] = net["b"], net["a"]

    return {"net": net, "optimizer": optimizer}, step, lambda: weights(net)


def target_submodule_begins_as_the_trained_one():
    net = nn.ModuleDict({"online": nn.Linear(2, 1)})
    net["target"] = net["online"]
    optimizer = torch.optim.Adam(net.parameters(), 0.1)

    def step(i):
        if i in (1, 5):
            net["target"] = copy.deepcopy(net["online"])
        learn(net["online"], optimizer)

    return {"net": net, "optimizer": optimizer}, step, lambda: weights(net)


def league_of_copies():
    net, league = nn.Linear(2, 1), []
    state, step, _ = trained(net, lambda i: i % 2 or league.append(copy.deepcopy(net)))
    return {**state, "league": league}, step, lambda: weights(net, *league)


def learning_rate_in_a_tensor():
    net, rate = nn.Linear(2, 1), torch.tensor(0.1)
    optimizer = torch.optim.Adam(net.parameters(), rate)

    def step(i):
        learn(net, optimizer)
        rate.mul_(0.5)

    return {"net": net, "optimizer": optimizer}, step, lambda: weights(net)


class Outer(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups, 0.01)
        self.param_groups = self.inner.param_groups


def wrapped_optimizer(cls=Outer, *, both=True):
    net = nn.Linear(2, 1)
    outer = cls(net.parameters())
    group = outer.param_groups[0]

    def step(i):
        learn(net, outer.inner)
        outer.param_groups[0]["lr"] *= 2
        group["eps"] *= 10

    return {"net": net, "outer": outer, **({"inner": outer.inner} if both else {})}, step, lambda: weights(net)


def only_the_outer_optimizer():
    return wrapped_optimizer(both=False)


class Sharpness(Outer):
    """As in SAM: its loader hands the groups on to the optimizer that steps."""

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


class Lookahead(Outer):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Forwarding(torch.optim.Optimizer):
    """It shares the groups of the optimizer that steps, and leaves its own slots out of its state."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, 0.01)
        self.param_groups, self.state = self.inner.param_groups, {}

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def loader_only_hands_the_state_on():
    return wrapped_optimizer(Forwarding, both=False)


def slots_left_out_of_the_state():
    net = nn.Linear(2, 1)
    outer = Forwarding(net.parameters())

    def step(i):
        learn(net, outer.inner)
        for parameter in net.parameters():
            slow = outer.state.setdefault(parameter, {"step": 0, "slow": parameter.detach().clone()})
            slow["step"] += 2
            parameter.data.copy_(slow["slow"].lerp_(parameter.data, 1 / slow["step"]))

    return {"net": net, "outer": outer}, step, lambda: weights(net)


def loader_hands_the_groups_on():
    return wrapped_optimizer(Sharpness, both=False)


def loader_takes_the_inner_groups():
    return wrapped_optimizer(Lookahead, both=False)


class Mixed(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"betas": (0.5, 0.5)})
        self.steps = 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            slot = self.state[parameter]
            if not slot:
                slot["master"], slot["name"] = parameter.detach().double(), "mixed"
                slot["deep"] = {"codes": [torch.zeros(2, dtype=torch.int8)], "pair": (torch.ones(1), np.ones(1))}
                slot["recent"] = collections.deque(maxlen=2)
                slot["counts"] = collections.defaultdict(int)
            slot["master"] -= parameter.grad.double() / 7 / self.steps
            slot["deep"]["codes"][0] += 1
            slot["recent"].append(slot["master"].clone())
            slot["counts"][self.steps] += 1
            parameter.data.copy_(slot["master"])


def slots_of_other_dtypes():
    net = nn.Linear(2, 1).bfloat16()
    optimizer = Mixed(net.parameters())

    def step(i):
        learn(lambda x: net(x.bfloat16()), optimizer)

    return {"net": net, "optimizer": optimizer}, step, lambda: (weights(net), optimizer.state_dict())


def lbfgs():
    net = nn.Linear(2, 1)
    optimizer = torch.optim.LBFGS(net.parameters(), 0.1, max_iter=2)

    def loss():
        optimizer.zero_grad()
        (found := net(torch.eye(2)).pow(4).sum()).backward()
        return found

    return {"net": net, "optimizer": optimizer}, lambda i: optimizer.step(loss), lambda: weights(net)


def parameter_only_in_an_optimizer():
    net, log_alpha = nn.Linear(2, 1), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([*net.parameters(), log_alpha], 0.1)

    def step(i):
        learn(lambda x: net(x) * log_alpha.exp(), optimizer)

    return {"net": net, "optimizer": optimizer}, step, lambda: weights(net)


def averages_keyed_by_parameters():
    net = nn.Linear(2, 1)
    shadow = {one: one.detach().clone() for one in net.parameters()}
    state, step, _ = trained(net, lambda i: [shadow[one].lerp_(one.detach(), 0.1) for one in net.parameters()])
    return {**state, "shadow": shadow}, step, lambda: list(shadow.values())


class Member:
    def __init__(self, rate):
        self.net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(rate))
        self.optimizer = torch.optim.Adam(self.net.parameters(), rate)


def population_of_clones():
    members = [Member(rate) for rate in (0.1, 0.2, 0.3)]

    def step(i):
        for member in members:
            learn(member.net, member.optimizer)
        if i % 2:
            members[:] = members[2], members[0], copy.deepcopy(members[2])
            members[2].optimizer.param_groups[0]["lr"] *= 1.2

    return {"members": members}, step, lambda: weights(*(member.net for member in members))


PROGRAMS = [
    *(averages_keyed_by_parameters, population_of_clones),
    *(unfreezes, freezes_for_a_while, anneals_dropout, keeps_state_in_attributes, changes_an_attribute_back),
    *(rebinds_a_constant_attribute, holds_an_output_with_a_graph, recurrent, swaps_an_activation, accumulates),
    *(accumulates_into_zeroed_gradients, steps_an_unused_head_on_zeroed_gradients, actor_and_critic),
    *(optimizer_in_a_state_dict, optimizer_in_an_attribute, optimizer_in_an_attribute_and_an_item, own_loader_resizes),
    *(lazy, target_begins_as_the_trained_one, target_begins_as_another_item, target_is_replaced_by_copies),
    *(swapped_modules, deletes_an_attribute),
    *(learning_rate_in_a_tensor, wrapped_optimizer, only_the_outer_optimizer, slots_of_other_dtypes, lbfgs),
    *(parameter_only_in_an_optimizer, loader_hands_the_groups_on, loader_takes_the_inner_groups, scripted),
    *(rebinds_a_constant_buffer, rebinds_a_constant_that_is_not_persistent, traced_and_quantised),
    *(loader_only_hands_the_state_on, slots_left_out_of_the_state),
]


@each_schedule
@cases(PROGRAMS)
def test_a_restarted_program_ends_as_a_straight_one(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


def head_is_replaced():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    return trained(net, lambda i: i == 1 and net.__setitem__(1, nn.Linear(2, 1)))


def replaces_an_activation():
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    return trained(net, lambda i: i == 1 and net.__setitem__(1, nn.Tanh()))


def ties_two_layers():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    return trained(net, lambda i: i == 1 and setattr(net[1].weight, "data", net[0].weight.data))


def ties_a_target():
    net, target = nn.Linear(2, 2), nn.Linear(2, 2)
    state, step, show = trained(net, lambda i: i == 1 and setattr(target.weight, "data", net.weight.data))
    return {**state, "target": target}, step, show


@each_schedule
@cases([ties_two_layers, ties_a_target])
def test_weights_that_training_tied_are_tied_again(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


@each_schedule
@cases(
    [
        *(head_is_replaced, replaces_an_activation, swapped_submodules),
        *(target_submodule_begins_as_the_trained_one, league_of_copies),
    ]
)
def test_modules_that_the_script_does_not_build_are_built_again(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


def configured(rate, *, anneals=False):
    def program():
        net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(rate))
        net.sizes = [rate]
        net.register_buffer("table", torch.full((2,), rate), persistent=False)
        net[0].bias.requires_grad_(rate == 0.5)

        def anneal(i):
            if anneals and i == 0:
                net[1].p, net.sizes[0] = 0.125, 0.125
                net.table.fill_(0.125)

        state, step, _ = trained(net, anneal)
        return state, step, lambda: ({net[1].p, *net.sizes, *net.table.tolist()}, net[0].bias.requires_grad)

    return program


def test_an_edited_setting_stays_the_scripts_over_restarts_and_a_rollback(tmp_path):
    run(configured(0.5), tmp_path, 2)
    assert run(configured(0.25), tmp_path, 4)[0] == ({0.25}, False)
    assert run(configured(0.75), tmp_path, STEPS, back_to=2)[0] == ({0.75}, False)


def test_what_training_changed_is_restored_over_an_edited_setting(tmp_path):
    run(configured(0.5, anneals=True), tmp_path, 2)
    assert run(configured(0.125), tmp_path, 4)[0][0] == {0.125}
    assert run(configured(0.25), tmp_path, 6)[0][0] == {0.125}
    assert run(configured(0.75), tmp_path, STEPS, back_to=2)[0][0] == {0.125}


def test_spent_gradients_take_no_room(tmp_path):
    net = nn.Linear(2, 1 << 16, bias=False)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with savegame.Checkpointer(tmp_path, {"net": net, "optimizer": optimizer}) as ckpt:
        ckpt.resume()
        learn(net, optimizer)
        learn(net, optimizer)
        ckpt.save(2)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 1.2 * net.weight.nbytes


def test_an_optimizer_is_restored_into_the_tensors_that_it_has(tmp_path):
    run(unfreezes, tmp_path, 3)
    state, step, _ = unfreezes()
    step(1)
    optimizer = state["optimizer"]
    held = {parameter: dict(slot) for parameter, slot in optimizer.state.items()}
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.resume()
    assert all(optimizer.state[one][key] is tensor for one, slot in held.items() for key, tensor in slot.items())
    assert_same(optimizer.state_dict(), savegame.Run(tmp_path).latest.load("optimizer"))


def test_a_scaler_that_was_switched_on_is_refused_before_anything_is_touched(tmp_path):
    state = {"net": nn.Linear(2, 2), "amp": torch.amp.GradScaler("cpu", enabled=False)}
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.save(1)
    state = {"net": nn.Linear(2, 2), "amp": torch.amp.GradScaler("cpu")}
    before = copy.deepcopy(weights(state["net"]))
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        with pytest.raises(savegame.StateMismatchError, match=r'skip=\["amp"\]'):
            ckpt.resume()
        assert_same(weights(state["net"]), before)
        assert ckpt.resume(skip=["amp"]) == 1


@pytest.mark.parametrize(("layers", "dropout", "exact"), [(2, 0.5, False), (2, 0.0, True)])
def test_the_dropout_state_of_a_cudnn_rnn_is_a_gap(tmp_path, monkeypatch, layers, dropout, exact):
    device = Device(monkeypatch)
    for _ in range(2):
        net = nn.ModuleDict({"memory": nn.LSTM(2, 2, layers, dropout=dropout)})
        for parameter in net.parameters():
            device.put(parameter)
        with savegame.Checkpointer(tmp_path, {"net": net}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
    assert ckpt.resumed.exact == exact
    assert exact or "net.memory has dropout between its layers" in str(ckpt.resumed)
