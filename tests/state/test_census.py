"""What the items of a Checkpointer lead to, beyond their own states, is restored or named."""

import collections
import contextlib
import functools
import itertools
import os
import queue
import threading
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import savegame
from tests.state.restarts import assert_resumes_exactly, cases, each_schedule, run, straight
from tests.support import assert_same


class Agent:
    def __init__(self, **fields):
        vars(self).update(fields)


def drawing_from(**fields):
    """The program of an agent whose `draw` has state."""
    agent, seen = Agent(**fields), []
    return {"agent": agent, "seen": seen}, lambda i: seen.append(agent.draw(i)), lambda: seen


def closure():
    total = 0

    def draw(i):
        nonlocal total
        total += i
        return total

    return drawing_from(draw=draw)


def default_argument():
    return drawing_from(draw=lambda i, log=[]: log.append(i) or sum(log))


def partial_of_a_generator():
    return drawing_from(draw=functools.partial(lambda rng, i: rng.random(), np.random.default_rng(3)))


def cache_of_draws():
    rng = np.random.default_rng(0)
    return drawing_from(draw=(lambda cached: lambda i: cached(i % 3))(functools.cache(lambda key: rng.random())))


def factory():
    table = collections.defaultdict(itertools.count().__next__)
    return drawing_from(table=table, draw=lambda i: table[i])


def replaced_factory():
    tables = {"q": collections.defaultdict(lambda: 0)}

    def step(i):
        if i == 1:
            tables["q"] = collections.defaultdict(lambda: 7, tables["q"])
        tables["q"][i] += i

    return {"tables": tables}, step, lambda: dict(tables["q"])


def class_attribute_and_method():
    class Counter:
        calls = 0

        def draw(self, i):
            Counter.calls += 1
            if Counter.calls == 2:
                Counter.draw = Counter.later
            return Counter.calls

        def later(self, i):
            Counter.calls += 10
            return Counter.calls

    counter, seen = Counter(), []
    return {"counter": counter, "seen": seen}, lambda i: seen.append(counter.draw(i)), lambda: seen


def cycle():
    tasks = itertools.cycle("abcde")
    return drawing_from(draw=lambda i: next(tasks))


def attribute_of_a_thread():
    class Collector(threading.Thread):
        frames = 0

        def draw(self, i):
            self.frames += i
            return self.frames

    collector = Collector()
    return drawing_from(collector=collector, draw=collector.draw)


def hook_that_training_adds():
    net, seen = nn.Linear(2, 2), []

    def step(i):
        if i in (1, 4):
            net.register_forward_hook(lambda module, given, result: result * (i + 1))
        seen.append(net(torch.ones(2)).detach())

    return {"net": net, "seen": seen}, step, lambda: seen


def attribute_of_a_tensor():
    class Aged(torch.Tensor):
        pass

    tensor = torch.zeros(2).as_subclass(Aged)
    tensor.age = 0
    return {"agent": Agent(tensor=tensor)}, lambda i: setattr(tensor, "age", tensor.age + i), lambda: tensor.age


class Schedule:
    def __init__(self):
        self.rate, self.steps, self.history = 1.0, 0, []

    def step(self, i):
        self.rate, self.steps = self.rate / 3, self.steps + 1
        self.history.append(self.rate * self.steps)

    def state_dict(self):
        return {"rate": round(self.rate, 2)}

    def load_state_dict(self, state):
        self.rate = state["rate"]


def state_dict_that_omits_and_rounds():
    schedule = Schedule()
    return {"schedule": schedule}, schedule.step, lambda: vars(schedule)


def tensor_of_a_constant():
    first, seen = np.ones(3), []
    agent = Agent(hidden=torch.from_numpy(first), reset=lambda: torch.from_numpy(first))

    def step(i):
        agent.hidden = agent.reset() if i % 4 == 3 else agent.hidden + i + 1
        seen.append(agent.hidden.clone())

    return {"agent": agent, "seen": seen}, step, lambda: seen


def row_of_a_table_outside():
    table = np.zeros((3, 2))
    agent = Agent(row=None, pick=lambda i: table[i % 3])

    def step(i):
        if i % 4 == 0:
            agent.row = agent.pick(i)
        agent.row += i + 1

    return {"agent": agent}, step, lambda: table


def task_from_outside():
    tasks = [SimpleNamespace(wins=0) for _ in range(3)]
    agent = Agent(task=None, pick=lambda i: tasks[i % 3])

    def step(i):
        if i % 4 == 0:
            agent.task = agent.pick(i)
        agent.task.wins += i

    return {"agent": agent}, step, lambda: [task.wins for task in tasks]


@each_schedule
@cases(
    [
        *(closure, default_argument, partial_of_a_generator, cache_of_draws, factory, replaced_factory),
        *(cycle, attribute_of_a_thread, hook_that_training_adds, attribute_of_a_tensor),
        *(
            state_dict_that_omits_and_rounds,
            tensor_of_a_constant,
        ),
    ]
)
def test_a_restarted_program_ends_as_a_straight_one(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


@cases([class_attribute_and_method, row_of_a_table_outside, task_from_outside])
def test_what_a_rollback_cannot_undo_is_named_and_a_restart_is_exact(tmp_path, program):
    assert_resumes_exactly(program, tmp_path / "restarted", "twice")
    run(program, tmp_path, 1)
    run(program, tmp_path, 6)
    result, resumed = run(program, tmp_path, 8, back_to=1)
    if resumed.exact:
        assert_same(result, straight(program))
    else:
        assert "Restart the script" in resumed.inexact[0]


def test_a_variable_of_the_environment_that_the_loop_sets_comes_back(tmp_path, monkeypatch):
    def program():
        monkeypatch.setenv("LEVEL", "1")
        return (
            {"seen": []},
            lambda i: os.environ.update(LEVEL=str(int(os.environ["LEVEL"]) + i)),
            lambda: os.environ["LEVEL"],
        )

    assert_resumes_exactly(program, tmp_path, "twice")


def test_what_training_leaves_alone_is_not_stored_and_stays_the_scripts(tmp_path):
    def program(scale):
        table = np.ones(100_000)
        return drawing_from(draw=lambda i: scale * table[i])

    run(lambda: program(1), tmp_path, 2)
    result, resumed = run(lambda: program(5), tmp_path, 4)
    assert result == [1, 1, 5, 5] and resumed.exact
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 200_000


def test_an_array_that_each_start_draws_anew_is_a_gap(tmp_path):
    def program():
        features = np.random.default_rng().random(8)
        return drawing_from(draw=lambda i: features[i])

    run(program, tmp_path, 2)
    _, resumed = run(program, tmp_path, 4)
    assert [gap.path for gap in resumed.gaps] == ["agent.draw.features.value"] and "seed" in resumed.inexact[0]


def test_a_loader_that_changes_native_state_is_named(tmp_path):
    class Native(bytearray):
        def state_dict(self):
            return {"level": self[0]}

        def load_state_dict(self, state):
            self[0] = state["level"] // 2

    def program():
        native = Native(1)
        return {"native": native}, lambda i: native.__setitem__(0, native[0] + 3), lambda: None

    run(program, tmp_path, 2)
    _, resumed = run(program, tmp_path, 4)
    assert [gap.path for gap in resumed.gaps] == ["native.level"]


def test_a_generator_in_a_closure_is_named_once_with_a_remedy(tmp_path, caplog):
    def program():
        numbers = eval("(i for i in range(99))")  # it has no source
        return drawing_from(draw=lambda i: next(numbers))

    for stop in (2, 4):
        caplog.clear()
        _, resumed = run(program, tmp_path, stop)
        assert caplog.text.count("agent.draw.numbers") == 1 and "Keep its position" in caplog.text
    assert not resumed.exact


def test_a_run_stops_rather_than_go_on_without_weights_that_it_trains(tmp_path):
    def updates():
        net = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(net.parameters())
        with contextlib.ExitStack():  # inside which it cannot be saved
            while True:
                net(torch.ones(2)).backward()
                yield optimizer.step()

    def program():
        agent = Agent(updates=updates())
        return {"agent": agent}, lambda i: next(agent.updates), lambda: None

    with pytest.raises(savegame.UnsupportedValueError, match=r"agent\.updates.*untrained"):
        run(program, tmp_path, 2)


def test_an_env_with_a_gap_keeps_the_weights_that_it_trains(tmp_path):
    class Curious(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            net = nn.Linear(2, 1)
            self.bonus = Agent(net=net, optimizer=torch.optim.Adam(net.parameters()))
            self.native = queue.SimpleQueue()

    def program():
        env = Curious(gym.make("CartPole-v1"))

        def step(i):
            env.bonus.optimizer.zero_grad()
            env.bonus.net(torch.ones(2) * i).square().backward()
            env.bonus.optimizer.step()

        return {"env": env}, step, lambda: dict(env.bonus.net.state_dict())

    run(program, tmp_path, 3)
    result, resumed = run(program, tmp_path, 8)
    assert_same(result, straight(program))
    assert [gap.path for gap in resumed.gaps] == ["env"]


def test_two_runs_in_one_process_leave_each_others_items_alone(tmp_path):
    def start():
        wins = [0]
        return wins, Agent(rival=lambda: wins[0])

    wins, agent = start()
    with savegame.Checkpointer(tmp_path / "a", {"wins": wins}) as first:
        with savegame.Checkpointer(tmp_path / "b", {"agent": agent}) as second:
            wins[0] = 1
            second.save(1)
            wins[0] = 2
            first.save(2)
    wins, agent = start()
    with savegame.Checkpointer(tmp_path / "a", {"wins": wins}) as first:
        with savegame.Checkpointer(tmp_path / "b", {"agent": agent}) as second:
            assert (first.resume(), second.resume(), agent.rival()) == (2, 1, 2)
