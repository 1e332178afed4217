"""Whatever training made is restored, and never into an object that is something else."""

import copy
import io
import multiprocessing
import operator
import os
import queue
import random
import subprocess
import sys
import weakref
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer

import savegame
from tests.state.restarts import assert_resumes_exactly, each_schedule, run
from tests.support import run_code


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


def learn(net, optimizer, rival=torch.sin):
    x = torch.randn(5, 3)
    optimizer.zero_grad()
    (net(x) - rival(-x).detach()).square().mean().backward()
    optimizer.step()


def states(*objects):
    return [one.state_dict() for one in objects]


class Agent:
    def __init__(self):
        self.net = mlp()
        self.optimizer = Adam(self.net.parameters(), 0.05)
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda count: 0.9**count)

    def learn(self, rival=torch.sin):
        learn(self.net, self.optimizer, rival)
        self.scheduler.step()

    def show(self):
        return states(self.net, self.optimizer, self.scheduler)


def league_of_modules():
    agent, league = Agent(), []

    def step(index):
        agent.learn(random.choice(league or [torch.sin]))
        league.append(copy.deepcopy(agent.net).requires_grad_(False).train(index % 2 == 0))
        del league[:-4]

    return {"agent": agent, "league": league}, step, lambda: [agent.show(), states(*league)]


def league_of_agents():
    league = [Agent(), Agent()]

    def step(index):
        for agent in league:
            agent.learn(random.choice(league).net)
        league.append(copy.deepcopy(random.choice(league)))
        league[-1].optimizer.param_groups[0]["eps"] *= 10
        if index % 3 == 1:
            del league[0]

    return {"league": league}, step, lambda: [agent.show() for agent in league]


def loaded_opponent():
    agent, loop = Agent(), {"rival": None}

    def step(index):
        agent.learn(loop["rival"] or torch.sin)
        if index % 3 == 0:
            torch.save(agent.net if index else nn.Sequential(nn.Linear(3, 3), nn.Dropout()), file := io.BytesIO())
            loop["rival"] = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    return {"agent": agent, "loop": loop}, step, lambda: [agent.show(), states(loop["rival"])]


def added_layers():
    net = mlp()
    optimizer = Adam(net.parameters(), 0.05)

    def step(index):
        if index % 2:
            net.insert(1, layer := nn.Linear(4, 4)) if index == 3 else net.append(layer := nn.Linear(3, 3))
            optimizer.add_param_group({"params": layer.parameters(), "lr": 0.1 / index})
        learn(net, optimizer)

    return {"net": net, "optimizer": optimizer}, step, lambda: states(net, optimizer)


def made_optimizer():
    net, loop = mlp(), SimpleNamespace(optimizer=None, scheduler=None)

    def step(index):
        if index % 4 == 0:
            loop.optimizer = SGD(net[3].parameters(), 0.1, 0.9) if index else Adam(net.parameters(), 0.05)
            phases = [lr_scheduler.LinearLR(loop.optimizer), lr_scheduler.CosineAnnealingLR(loop.optimizer, 5)]
            loop.scheduler = lr_scheduler.SequentialLR(loop.optimizer, phases, [2])
        learn(net, loop.optimizer)
        loop.scheduler.step()

    return {"net": net, "loop": loop}, step, lambda: states(net, loop.optimizer, loop.scheduler)


def reset_head():
    agent = Agent()

    def step(index):
        if index in (1, 4):
            agent.net[3] = nn.Linear(4, 3)
            agent.optimizer = Adam(agent.net.parameters(), 0.02)
            kinds = {1: partial(lr_scheduler.StepLR, step_size=2), 4: partial(lr_scheduler.ExponentialLR, gamma=0.5)}
            agent.scheduler = kinds[index](agent.optimizer)
        agent.learn()

    return {"agent": agent}, step, agent.show


def curriculum(make, has_first):
    """Make the env of a new level every four steps."""
    loop = SimpleNamespace(env=make(2) if has_first else None, seen=[])

    def step(index):
        if index % 4 == 0:
            loop.env = make(index // 4)
            loop.env.reset(seed=index)
            loop.env.action_space.seed(index)
        for _ in range(3):
            observation, reward, *ends, _ = loop.env.step(loop.env.action_space.sample())
            loop.seen.append((observation.copy(), reward))
            if np.any(ends) and not isinstance(loop.env, gym.vector.VectorEnv):
                loop.env.reset()

    return {"loop": loop}, step, lambda: loop.seen


def wrapped(level):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1", g=5.0 + level, max_episode_steps=4 + level))
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.wrappers.ClipAction(env)))
    return gym.wrappers.FrameStackObservation(env, 2 + level)


def heavier(level):
    env = gym.make("Hopper-v5", ctrl_cost_weight=0.1 * level)
    env.unwrapped.model.body_mass[:] *= 1 + level
    return env


class Bandit(gym.Env):
    def __init__(self, level):
        self.observation_space, self.action_space = gym.spaces.Box(0, 1), gym.spaces.Discrete(2 + 5 * level)

    def step(self, action):
        return self.np_random.random(1), float(action), False, False, {}


LEVELS = {
    "classic": lambda level: gym.make(["CartPole-v1", "Acrobot-v1", "CartPole-v1"][level], max_episode_steps=5),
    "wrapped": wrapped,
    "vector": lambda level: gym.vector.SyncVectorEnv([lambda: gym.make("Pendulum-v1", g=level)] * (2 + level % 2)),
    "mujoco": heavier,
    "bandit": Bandit,
}


def lazy_torchrl_buffer():
    loop = SimpleNamespace(buffer=None, seen=[])

    def step(index):
        if loop.buffer is None or index == 4:
            loop.buffer = ReplayBuffer(storage=LazyTensorStorage(10 + index), batch_size=4)
        loop.buffer.extend(TensorDict(observation=torch.randn(3, 2), batch_size=3))
        loop.seen.append(loop.buffer.sample()["observation"])

    return {"loop": loop}, step, lambda: loop.seen


class Visit:
    def __init__(self, parent=None):
        self.count, self.parent, self.above = 0, parent and weakref.ref(parent), parent and weakref.proxy(parent)


def weak_links():
    path, table = [Visit()], weakref.WeakValueDictionary()

    def step(index):
        path.append(Visit(path[-1]))
        table[index] = path[-1]
        path[-1].parent().count += 1
        path[-2 if index else -1].above.count += 10
        for visit in table.values():
            visit.count += 100
        del path[:-3]

    def show():
        return list(table), [(one.count, one.parent and one.parent() is None) for one in path]

    return {"path": path, "table": table}, step, show


def shared_counter():
    frames = multiprocessing.Value("i", 0)
    loop = {"frames": frames, "best": None}

    def step(index):
        loop["best"] = loop["best"] or multiprocessing.Value("d", 0.5)
        with frames.get_lock(), loop["best"].get_lock():
            frames.value += index
            loop["best"].value += frames.value

    return {"loop": loop}, step, lambda: [frames.value, loop["frames"] is frames, loop["best"].value]


def meta_template():
    members = [nn.Linear(3, 3) for _ in range(2)]
    stacked, template = torch.func.stack_module_state(members)[0], copy.deepcopy(members[0]).to("meta")
    optimizer = Adam(stacked.values(), 0.05)

    def ensemble(x):
        return torch.vmap(lambda weights: torch.func.functional_call(template, weights, x))(stacked)

    state = {"stacked": stacked, "template": template, "optimizer": optimizer}
    return state, lambda _: learn(ensemble, optimizer), lambda: [stacked, template.weight.is_meta]


MADE = {one.__name__: one for one in (league_of_modules, league_of_agents, loaded_opponent, added_layers, reset_head)}
MADE |= {one.__name__: one for one in (made_optimizer, lazy_torchrl_buffer, weak_links, shared_counter, meta_template)}
MADE |= {f"made_{name}_env": partial(curriculum, make, has_first=False) for name, make in LEVELS.items()}
MADE |= {f"replaced_{name}_env": partial(curriculum, make, has_first=True) for name, make in LEVELS.items()}


ROLLBACKS = [(name, schedule) for name in MADE for schedule in ("rollback", "rollback-without-restart")]
ROLLBACKS.remove(("reset_head", "rollback"))  # its first scheduler is gone by then, so that is refused


@pytest.mark.parametrize(("name", "schedule"), ROLLBACKS)
def test_what_the_loop_made_is_restored_without_a_warning(tmp_path, caplog, name, schedule):
    assert_resumes_exactly(MADE[name], tmp_path, schedule)
    assert not [record.message for record in caplog.records if record.name == "savegame"]


def test_what_the_loop_made_is_restored_in_a_new_process(tmp_path):
    for name, program in MADE.items():
        run(program, tmp_path / name, 3)
    code = """
        import sys
        from tests.state.restarts import STEPS, assert_same, run, straight
        from tests.state.test_made import MADE

        # A straight run would import the classes that a resume has to find, so those come last.
        ends = {name: run(program, f"{sys.argv[1]}/{name}", STEPS) for name, program in MADE.items()}
        for name, (result, resumed) in ends.items():
            assert resumed.step == 3 and resumed.exact, resumed
            assert_same(result, straight(MADE[name]), name)
    """
    run_code(code, tmp_path)


@each_schedule
def test_a_file_that_is_mapped_at_first_use_is_mapped_again_and_current(tmp_path, schedule):
    def program():
        loop = SimpleNamespace(rows=None)

        def step(index):
            if loop.rows is None:
                loop.rows = np.memmap(tmp_path / "rows.bin", np.float64, "w+", shape=(5, 2))
            loop.rows[index % 5] += np.random.rand(2)
            loop.rows.flush()

        return {"loop": loop}, step, lambda: [type(loop.rows), loop.rows.tobytes(), np.fromfile(tmp_path / "rows.bin")]

    assert_resumes_exactly(program, tmp_path / "run", schedule)


@pytest.mark.parametrize("schedule", ["twice", "rollback-without-restart"])
@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("begin", [lambda h0: h0, torch.detach, lambda h0: h0[0], lambda h0: h0.expand(2, 3)])
def test_a_hidden_state_that_begins_as_a_buffer_does_not_overwrite_it(tmp_path, schedule, persistent, begin):
    def program():
        net = nn.GRUCell(3, 3)
        net.register_buffer("h0", torch.randn(1, 3), persistent=persistent)
        loop = SimpleNamespace(h=begin(net.h0), total=0.0)

        def step(index):
            loop.h = begin(net.h0) if index == 4 else net(torch.randn_like(loop.h), loop.h).detach()
            loop.total += loop.h.sum().item()

        return {"loop": loop, "net": net}, step, lambda: [loop.h, loop.total, net.h0]

    assert_resumes_exactly(program, tmp_path, schedule)


@each_schedule
@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("begins_as_view", [True, False])
def test_a_rebound_view_does_not_overwrite_the_constant_that_it_viewed(tmp_path, schedule, library, begins_as_view):
    def program():
        goals = library.asarray(np.random.rand(4, 3).tolist())
        loop = SimpleNamespace(goal=goals[0] if begins_as_view else goals[0] * 0, total=0.0)

        def step(index):
            loop.total += float(loop.goal.sum())
            loop.goal = goals[index % 3 + 1] + 0.5 if index == 4 else goals[index % 3 + 1]

        return {"loop": loop}, step, lambda: [goals, loop.goal, loop.total]

    assert_resumes_exactly(program, tmp_path, schedule)


LATE_CLASS = """
import sys, savegame

def local_class():
    class Stats: pass
    return Stats

loop = {"stats": None}
with savegame.Checkpointer("run", {"loop": loop}) as ckpt:
    ckpt.resume()
    %s
    loop["stats"] = Stats()
    ckpt.save(1)
"""


@pytest.mark.parametrize(
    "line",
    [
        'Stats = sys.modules["importlib"].import_module("to" + "ols".lower()).Stats',
        "class Stats: pass",
        "Stats = local_class()",
    ],
)
def test_a_save_warns_of_a_class_that_a_restart_will_not_have(tmp_path, line):
    (tmp_path / "tools.py").write_text("class Stats: pass")
    warning = run_code(LATE_CLASS % line, cwd=tmp_path).stderr
    assert "loop.stats" in warning and "A resume fails unless the script" in warning
    run_code(LATE_CLASS.replace("loop = ", f"{line}\nloop = ") % "", cwd=tmp_path)  # the remedy


def spoilt(thing):
    thing.simulator = queue.SimpleQueue()
    return thing


class Shaping:
    def __init__(self, reward):
        self.reward = reward


def shaped(name):
    return gym.wrappers.TransformReward(gym.make(name), operator.methodcaller("__truediv__", len(name)))


UNSAVABLE = {  # what the script starts with, and what the loop puts in its place
    "module": lambda late: late and spoilt(nn.Linear(3, 3)),
    "env": lambda late: late and spoilt(gym.make("CartPole-v1")),
    "wrapper": lambda late: late and shaped("CartPole-v1"),
    "replaced wrapper": lambda late: shaped("Acrobot-v1" if late else "CartPole-v1"),
    "scheduler": lambda late: late and lr_scheduler.LambdaLR(Adam(mlp().parameters()), lambda count: 0.5**count),
    "function": lambda late: late and Shaping(lambda score: score / 2),
    "Atari": lambda late: late and gym.make("ale_py:ALE/Pong-v5"),
    "buffer on disk": lambda late: late and ReplayBuffer(storage=LazyMemmapStorage(10)),
}


@pytest.mark.parametrize("name", UNSAVABLE)
def test_a_save_warns_of_a_made_object_with_a_part_that_cannot_be_saved(tmp_path, caplog, name):
    def program():
        loop = {"made": UNSAVABLE[name](late=False)}
        return {"loop": loop}, lambda _: loop.update(made=UNSAVABLE[name](late=True)), lambda: None

    run(program, tmp_path, 1)
    assert "loop.made" in caplog.text
    with suppress(savegame.StateMismatchError):
        assert not run(program, tmp_path, 1)[1].exact


LIBRARIES = """
import copy, sys, torch, transformers, savegame

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in "abcdefgh":
            self.register_buffer(name, torch.zeros(1), persistent=False)

sizes = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.LlamaConfig(**sizes)
model, league = transformers.LlamaForCausalLM(config), []
with savegame.Checkpointer(sys.argv[1], {"model": model, "league": league}) as ckpt:
    step = ckpt.resume()
    league += [Net(), copy.deepcopy(model), transformers.LlamaForCausalLM(config)]
    ckpt.save(step + 1)
assert not step or ckpt.resumed.exact, ckpt.resumed
"""


def test_the_sets_of_names_in_libraries_objects_are_no_gap_under_another_hash_seed(tmp_path):
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", LIBRARIES, str(tmp_path)], env=environment, check=True)
