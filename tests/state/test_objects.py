"""Any plain object is an item, and one that does not fit is refused before anything is touched."""

import collections
import concurrent.futures
import copy
import functools
import logging
import os
import queue
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from tensordict import MemoryMappedTensor, TensorDict

import savegame
from tests.state.restarts import STEPS, assert_resumes_exactly, cases, each_schedule, run, straight
from tests.support import assert_same

os.environ.setdefault("MUJOCO_GL", "disable")


class Replay:
    __slots__ = ("position", "rows")

    def __init__(self):
        self.rows, self.position = np.zeros((4, 2), np.float32), 0

    def add(self, row):
        self.rows[self.position % 4] = row
        self.position += 1


class Agent:
    def __init__(self):
        self.net, self.replay = torch.nn.Linear(2, 1), Replay()
        self.target = copy.deepcopy(self.net)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.9**step)
        self.rng, self.log, self.act = np.random.default_rng(0), logging.getLogger("agent"), self.explore

    def explore(self):
        return self.rng.random(2)

    def exploit(self):
        return self.replay.rows.mean(0)

    def step(self, i):
        self.replay.add(self.act())
        rows = torch.from_numpy(self.replay.rows)
        self.optimizer.zero_grad()
        (self.net(rows) - self.target(rows).detach() + 1).square().sum().backward()
        self.optimizer.step()
        self.schedule.step()
        self.best = min(getattr(self, "best", 9), self.net.bias.item())
        if i == 3:
            self.act, self.target = self.exploit, copy.deepcopy(self.net)


def agent():
    one = Agent()
    return {"agent": one}, one.step, lambda: (dict(one.net.state_dict()), one.replay.rows, one.best)


def agent_and_its_parts():
    state, step, show = agent()
    return {**state, "optimizer": state["agent"].optimizer, "net": state["agent"].net}, step, show


def chooses_among_lambdas():
    s = types.SimpleNamespace(moves=[lambda x: x + 1, lambda x: x * 2], x=1)
    s.move = s.moves[0]

    def step(i):
        s.x, s.move = s.move(s.x), s.moves[i > 0]

    return {"s": savegame.attrs(s, "move", "moves", "x")}, step, lambda: s.x


def raised(base, exponent):
    return base**exponent


def scaling(factor):
    return lambda x: x * factor


def makes_the_same_closure_again():
    one = Agent()
    one.scale = scaling(2)
    return {"agent": one}, lambda i: setattr(one, "scale", scaling(2)), lambda: one.scale(1)


def memory_mapped():
    rows = MemoryMappedTensor.zeros(STEPS, 2)
    s = {"inner": MemoryMappedTensor.zeros(2)}
    storage = TensorDict({"obs": torch.zeros(STEPS, 2)}, [STEPS]).memmap_()

    def step(i):
        rows[i] = storage["obs"][i] = torch.randn(2)
        s["inner"] += 1
        s["last"] = rows[i]

    def show():
        assert isinstance(s["inner"], MemoryMappedTensor) and isinstance(storage["obs"], MemoryMappedTensor)
        return [one.tolist() for one in (rows, s["inner"], s["last"], storage["obs"])]

    return {"rows": rows, "s": s, "storage": storage}, step, show


def dm_control_env(domain, task):
    from dm_control import suite

    env = suite.load(domain, task, task_kwargs={"random": 0, "time_limit": 0.7})
    seen, spec = [], env.action_spec()
    env.reset()

    def step(i):
        for _ in range(12):
            result = env.step(np.random.uniform(spec.minimum, spec.maximum))
            seen.append((result.reward, result.first(), *map(np.copy, result.observation.values())))

    return {"env": env, "seen": seen}, step, lambda: seen


def dm_control_walker():
    return dm_control_env("walker", "walk")


def dm_control_reacher():
    """Each episode moves the target, which is part of the model."""
    return dm_control_env("reacher", "easy")


def pettingzoo_turns():
    from pettingzoo.classic import tictactoe_v3

    env, seen = tictactoe_v3.env(), []
    env.reset(seed=0)
    for name in env.possible_agents:
        env.action_space(name).seed(0)

    def step(i):
        for _ in range(3):
            if not env.agents:
                env.reset()
            obs, reward, done, _, _ = env.last()
            seen.append((obs["observation"].copy(), reward))
            env.step(None if done else env.action_space(env.agent_selection).sample(obs["action_mask"]))

    return {"env": env, "seen": seen}, step, lambda: seen


def pettingzoo_parallel():
    from pettingzoo.classic import rps_v2

    env, seen = rps_v2.parallel_env(max_cycles=5), []
    env.reset(seed=0)
    for number, name in enumerate(env.possible_agents):
        env.action_space(name).seed(number)

    def step(i):
        for _ in range(3):
            if not env.agents:
                env.reset()
            seen.append(copy.deepcopy(env.step({name: env.action_space(name).sample() for name in env.agents})))

    return {"env": env, "seen": seen}, step, lambda: seen


PROGRAMS = [agent, agent_and_its_parts, chooses_among_lambdas, makes_the_same_closure_again, memory_mapped]
PROGRAMS += [dm_control_walker, dm_control_reacher, pettingzoo_turns, pettingzoo_parallel]


@each_schedule
@cases(PROGRAMS)
def test_a_restarted_program_ends_as_a_straight_one(tmp_path, program, schedule):
    assert_resumes_exactly(program, tmp_path, schedule)


def of_another_thread():
    local, pool = threading.local(), concurrent.futures.ThreadPoolExecutor(1)
    pool.submit(setattr, local, "count", 1).result()
    weakref.finalize(local, pool.shutdown)
    return local


@pytest.mark.parametrize(
    "make",
    [of_another_thread, lambda: os.walk("."), queue.SimpleQueue, lambda: open(__file__)],
    ids=["local", "generator", "queue", "reader"],
)
def test_an_attribute_that_cannot_be_read_is_a_gap(tmp_path, make):
    def program():
        state, step, show = agent()
        state["agent"].source = make()
        return state, step, show

    run(program, tmp_path, 3)
    result, resumed = run(program, tmp_path, STEPS)
    assert not resumed.exact and "agent.source is" in str(resumed)
    assert_same(result, straight(agent))


@pytest.mark.parametrize(
    "make", [scaling, lambda factor: functools.partial(raised, factor)], ids=["closure", "partial"]
)
def test_a_function_that_training_made_is_built_again(tmp_path, make):
    def program():
        one, seen = Agent(), []
        one.scale = make(1)

        def step(index):
            seen.append(one.scale(2))
            one.scale = make(index + 2)

        return {"agent": one, "seen": seen}, step, lambda: seen

    assert_resumes_exactly(program, tmp_path, "twice")


class Simulator:
    def __init__(self, count, wrap):
        self.count, self.steps, self.x = count, 0, wrap(torch.zeros(count, 2))


class Declared:
    def __init__(self, x):
        self.x = x

    def state_dict(self):
        return {"x": self.x}

    def load_state_dict(self, state):
        self.x = state["x"]


def in_a_module(x):
    module = torch.nn.Module()
    module.hidden = x
    return module


PLACES = {
    "attribute": lambda x: x,
    "numpy": lambda x: {"deep": [(x.numpy(),)]},
    "deque": lambda x: collections.deque([x, x + 1], 4),
    "column": lambda x: [x + i for i in range(300)],
    "tensordict": lambda x: TensorDict({"x": x}, [len(x)]),
    "state_dict": Declared,
}


@pytest.mark.parametrize("item", [lambda one: one, savegame.attrs], ids=["plain", "attrs"])
@pytest.mark.parametrize("place", PLACES)
def test_more_envs_are_refused_before_anything_is_touched(tmp_path, place, item):
    for _ in range(2):
        simulator, weights = Simulator(16, PLACES[place]), np.ones(2)
        with savegame.Checkpointer(tmp_path, {"weights": weights, "simulator": item(simulator)}) as ckpt:
            simulator.steps = ckpt.resume() + 1
            ckpt.save(simulator.steps)
    simulator, weights = Simulator(32, PLACES[place]), np.zeros(2)
    with savegame.Checkpointer(tmp_path, {"weights": weights, "simulator": item(simulator)}) as ckpt:
        with pytest.raises(savegame.StateMismatchError, match=r"simulator\.x.*saved \(16, 2\), live \(32, 2\)"):
            ckpt.resume()
        assert (simulator.count, simulator.steps, weights.any()) == (32, 0, False)
        assert ckpt.resume(skip=["simulator"]) == 2 and weights.all() and simulator.count == 32


def test_more_envs_are_refused_where_only_a_modules_attribute_shows_them(tmp_path):
    module = in_a_module(torch.zeros(16, 2))
    with savegame.Checkpointer(tmp_path, {"policy": module}) as ckpt:
        ckpt.resume()
        module.hidden = module.hidden + 1
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, {"policy": (module := in_a_module(torch.zeros(32, 2)))}) as ckpt:
        with pytest.raises(savegame.StateMismatchError, match=r"policy\.hidden.*saved \(16, 2\), live \(32, 2\)"):
            ckpt.resume()
        assert ckpt.resume(skip=["policy.hidden"]) == 1 and module.hidden.shape == (32, 2)


def test_an_array_that_training_resized_takes_its_saved_shape(tmp_path):
    def program():
        s = {"x": np.zeros(1)}
        return {"s": s}, lambda i: i < 2 and s.update(x=np.append(s["x"], i)), lambda: s

    assert_resumes_exactly(program, tmp_path, "twice")
