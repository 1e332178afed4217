"""What a program tells by identity or by shared memory comes back so, or is a gap."""

import math

import numpy as np
import torch

from tests.state.restarts import assert_resumes_exactly, cases, each_schedule, run

ROW = np.dtype([("reward", "f8"), ("action", "i4")])


def writing_through(buffer, view_at, add):
    """Each step adds to the view that the step before it took."""
    loop = {"buffer": buffer, "last": None}

    def step(index):
        if loop["last"] is not None:
            add(loop["last"])
        loop["last"] = view_at(loop["buffer"], index)

    return {"loop": loop}, step, lambda: (np.asarray(loop["buffer"]).tobytes(), type(loop["last"]).__name__)


def reward(row):
    row["reward"] += 1


def a_row_of_a_structured_array():
    return writing_through(np.zeros(8, ROW), lambda buffer, index: buffer[index], reward)


def a_row_of_a_record_array():
    return writing_through(np.zeros(8, ROW).view(np.recarray), lambda buffer, index: buffer[index], reward)


def a_slice_of_a_masked_array():
    return writing_through(np.ma.zeros(8), lambda buffer, index: buffer[index:][:1], lambda view: view.__iadd__(1))


def a_librarys_nan():
    marks = []

    def show():
        return [(one is np.nan, one is math.nan, repr(one)) for one in marks]

    return {"marks": marks}, lambda index: marks.extend((np.nan, math.nan, float("nan"), index / 2)), show


class DivergedError(RuntimeError):
    def __init__(self, step):
        super().__init__(f"at {step}")
        self.step = step


def kept_exceptions():
    errors = []

    def step(index):
        errors.append(DivergedError(index) if index % 2 else KeyError(index))

    return {"errors": errors}, step, lambda: [(repr(error), vars(error)) for error in errors]


def halve(gradient):
    return gradient / 2


def a_hook_on_a_thawed_parameter():
    net = torch.nn.Linear(2, 1)
    net.weight.requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step(index):
        if index == 0:
            net.weight.requires_grad_().register_hook(halve)
        optimizer.zero_grad()
        net(torch.ones(2)).square().backward()
        optimizer.step()

    return {"net": net, "optimizer": optimizer}, step, net.state_dict


def a_hook_on_an_added_layer():
    net = torch.nn.Sequential(torch.nn.Linear(2, 2))

    def step(index):
        if index == 0:
            net.append(torch.nn.Linear(2, 1))[1].weight.register_hook(halve)
            net[1].bias.rate = 0.5
        net.zero_grad()
        net(torch.ones(2)).square().backward()
        for parameter in net.parameters():
            parameter.data -= getattr(parameter, "rate", 0.1) * parameter.grad

    return {"net": net}, step, net.state_dict


class Player:
    def __init__(self, number):
        self.rivals, self.scores, self.number = set(), {}, number

    def __hash__(self):
        return self.number


def players_that_hash_each_other():
    players = [Player(0)]

    def step(index):
        players.append(new := Player(index + 1))
        for one, other in ((new, players[-2]), (players[-2], new)):
            one.rivals.add(other)
            one.scores[other] = index

    def show():
        return [(list(vars(one)), [one.scores[other] for other in one.rivals]) for one in players]

    return {"players": players}, step, show


HOOKS = [a_hook_on_a_thawed_parameter, a_hook_on_an_added_layer]
VIEWS = [a_row_of_a_structured_array, a_row_of_a_record_array, a_slice_of_a_masked_array]


@each_schedule
@cases([*VIEWS, *HOOKS, a_librarys_nan, kept_exceptions, players_that_hash_each_other])
def test_a_restart_goes_on_as_a_straight_run(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


class Copying:
    def __init__(self):
        self.rows = np.zeros((8, 2))

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"].copy()


def test_a_view_that_a_loader_has_untied_is_a_gap(tmp_path):
    def program():
        return writing_through(Copying(), lambda buffer, index: buffer.rows[index], lambda view: view.__iadd__(1))

    run(program, tmp_path, 3)
    (gap,) = run(program, tmp_path, 4)[1].gaps
    assert (gap.path, "was a view" in gap.reason) == ("loop.last", True)


class Holder:
    row = None


def test_a_row_that_cannot_be_stored_is_a_gap(tmp_path):
    def program():
        holder, rows = Holder(), np.zeros(8, [("info", "O")])
        return {"holder": holder}, lambda index: setattr(holder, "row", rows[index]), list

    run(program, tmp_path, 3)
    assert [gap.path for gap in run(program, tmp_path, 4)[1].gaps] == ["holder.row"]
