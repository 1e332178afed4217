"""A restart whose script has other settings than the run's first start."""

import argparse
import copy
import logging
import shutil
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as S

import savegame

SCHEDULES = {
    "none": lambda optimizer, n: [],
    "lambda": lambda optimizer, n: [S.LambdaLR(optimizer, lambda t: 1 - t / n)],
    "multiplicative": lambda optimizer, n: [S.MultiplicativeLR(optimizer, lambda t: 1 - 1 / n)],
    "step": lambda optimizer, n: [S.StepLR(optimizer, n // 4)],
    "multistep": lambda optimizer, n: [S.MultiStepLR(optimizer, [n // 4, n // 2])],
    "constant": lambda optimizer, n: [S.ConstantLR(optimizer, total_iters=n // 2)],
    "linear": lambda optimizer, n: [S.LinearLR(optimizer, total_iters=n)],
    "exponential": lambda optimizer, n: [S.ExponentialLR(optimizer, 1 - 1 / n)],
    "polynomial": lambda optimizer, n: [S.PolynomialLR(optimizer, n, 2.0)],
    "cosine": lambda optimizer, n: [S.CosineAnnealingLR(optimizer, n)],
    "restarts": lambda optimizer, n: [S.CosineAnnealingWarmRestarts(optimizer, n // 4, 2)],
    "cyclic": lambda optimizer, n: [S.CyclicLR(optimizer, 0.01, optimizer.defaults["lr"], n // 2)],
    "one cycle": lambda optimizer, n: [S.OneCycleLR(optimizer, float(optimizer.defaults["lr"]), total_steps=n)],
    "swa": lambda optimizer, n: [torch.optim.swa_utils.SWALR(optimizer, 0.01, n)],
    "sequential": lambda optimizer, n: [
        S.SequentialLR(optimizer, [S.LinearLR(optimizer), S.CosineAnnealingLR(optimizer, n)], [n // 4])
    ],
    "chained": lambda optimizer, n: [S.ChainedScheduler([S.ConstantLR(optimizer), S.StepLR(optimizer, n // 4)])],
    "two": lambda optimizer, n: [S.ExponentialLR(optimizer, 0.9), S.MultiStepLR(optimizer, [n // 4])],
}


def train(directory, schedule, rate, length, until, *, tensor=False, **resume):
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(net.parameters(), torch.tensor(rate) if tensor else rate, foreach=False)
    schedulers, seen = SCHEDULES[schedule](optimizer, length), {}
    with savegame.Checkpointer(directory, {"net": net, "optimizer": optimizer, "schedulers": schedulers}) as ckpt:
        for step in range(ckpt.resume(**resume), until):
            seen[step] = float(optimizer.param_groups[0]["lr"]), optimizer.param_groups[0]["betas"]
            optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
        ckpt.save(until)
    return seen, ckpt.resumed


@pytest.mark.parametrize(("rate", "length"), [(0.5, 12), (0.1, 24)])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_rate_follows_the_edited_schedule_from_the_first_step(tmp_path, schedule, rate, length):
    train(tmp_path / "run", schedule, 0.1, 12, 5)
    first, report = train(tmp_path / "run", schedule, rate, length, 8, settings="script")
    second, again = train(tmp_path / "run", schedule, rate, length, 11)
    straight, _ = train(tmp_path / "straight", schedule, rate, length, 11)
    assert first | second == {step: straight[step] for step in range(5, 11)}
    assert report.exact and not report.overwritten and not again.overwritten and not again.changed


@pytest.mark.parametrize("schedule", ["none", "cosine", "lambda"])
def test_a_tensor_rate_follows_too(tmp_path, schedule):
    train(tmp_path / "run", schedule, 0.1, 12, 5, tensor=True)
    seen, _ = train(tmp_path / "run", schedule, 0.5, 24, 8, tensor=True, settings="script")
    assert seen.items() <= train(tmp_path / "straight", schedule, 0.5, 24, 8, tensor=True)[0].items()


@pytest.mark.parametrize("settings", ["saved", "script"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_rate_that_merely_decayed_is_no_edit(tmp_path, caplog, schedule, settings):
    train(tmp_path / "run", schedule, 0.1, 12, 5)
    seen, report = train(tmp_path / "run", schedule, 0.1, 12, 8, settings=settings)
    assert not report.overwritten and not report.changed and not caplog.records
    assert seen.items() <= train(tmp_path / "straight", schedule, 0.1, 12, 8)[0].items()


def test_an_overridden_edit_is_warned_of_at_every_start_until_it_holds(tmp_path, caplog):
    train(tmp_path / "run", "cosine", 0.1, 10, 3)
    straight, _ = train(tmp_path / "straight", "cosine", 0.1, 10, 7)
    for until in (5, 7):
        caplog.clear()
        seen, report = train(tmp_path / "run", "cosine", 0.1, 30, until, settings="saved")
        assert report.overwritten == [("schedulers.0.T_max", 30, 10)] and seen.items() <= straight.items()
        assert caplog.records[0].levelno == logging.WARNING and "T_max" in caplog.text
    _, report = train(tmp_path / "run", "cosine", 0.1, 30, 9)
    assert report.changed == {"schedulers.0.T_max": (10, 30)}


def test_a_plateau_keeps_its_reductions(tmp_path):
    for rate, patience in ((0.1, 0), (0.4, 5)):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], rate)
        scheduler = S.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)
        with savegame.Checkpointer(tmp_path, {"optimizer": optimizer, "scheduler": scheduler}) as ckpt:
            for _ in range(ckpt.resume(settings="script"), 3):
                scheduler.step(1.0)
            ckpt.save(3)
    assert (optimizer.param_groups[0]["lr"], scheduler.patience, scheduler.best) == (0.1, 5, 1.0)


@pytest.mark.parametrize("vector", [None, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
@pytest.mark.parametrize("settings", ["saved", "script"])
def test_an_envs_settings(tmp_path, settings, vector):
    for g, gamma, horizon in ((10.0, 0.99, 100), (3.7, 0.9, 200)):

        def make(g=g, gamma=gamma, horizon=horizon):
            return gym.wrappers.NormalizeReward(gym.make("Pendulum-v1", g=g, max_episode_steps=horizon), gamma=gamma)

        env = vector([make], **{"context": "fork"} if vector is gym.vector.AsyncVectorEnv else {}) if vector else make()
        env.reset()  # with another state at each start, which is no edit
        with savegame.Checkpointer(tmp_path, {"env": env}) as ckpt:
            ckpt.resume(settings=settings)
            ckpt.save(1)
        read = (lambda name, env=env: env.get_attr(name)[0]) if vector else env.get_wrapper_attr
        found = [read(name) for name in ("g", "gamma", "_max_episode_steps")]
        env.close()
    listed = {path.rpartition(".")[2]: (live, saved) for path, live, saved in ckpt.resumed.overwritten}
    edits = {"g": (3.7, 10.0), "gamma": (0.9, 0.99), "_max_episode_steps": (200, 100)}
    assert (found, listed) == (([10.0, 0.99, 100], edits) if settings == "saved" else ([3.7, 0.9, 200], {}))


class Agent:
    def __init__(self, weights, epsilon):
        self.weights, self.epsilon, self.born, self.goal = np.array(weights), epsilon, time.time(), None
        self.reset()

    def reset(self):
        self.goal = np.random.default_rng().random()


@pytest.mark.parametrize("settings", ["saved", "script"])
def test_plain_objects_and_dicts(tmp_path, settings):
    def make(n):
        loop = {"clip": 0.1 * n, "count": n, "args": argparse.Namespace(sizes=[n, n])}
        return {"agent": Agent([1.0, n], epsilon=1 / n), "loop": loop}

    first, state = make(1), make(2)
    with savegame.Checkpointer(tmp_path, first) as ckpt:
        first["agent"].epsilon, first["loop"]["count"] = 0.3, 10
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.resume(settings=settings)
    edits = {
        "agent.epsilon": (0.3, 0.5),
        "agent.weights": ([1, 1], [1, 2]),
        "loop.args.sizes": ([1, 1], [2, 2]),
        "loop.clip": (0.1, 0.2),
    }
    agent, loop = state.values()
    found = [agent.epsilon, agent.weights.tolist(), loop["args"].sizes, loop["clip"]]
    assert found == [pair[settings == "script"] for pair in edits.values()]
    assert ckpt.resumed.changed | {path: (saved, live) for path, live, saved in ckpt.resumed.overwritten} == edits
    assert (agent.goal, agent.born, loop["count"]) == (first["agent"].goal, first["agent"].born, 10)


def test_a_rollback_keeps_the_edits_that_hold(tmp_path):
    with savegame.Checkpointer(tmp_path, {"loop": {"clip": 0.1}}) as ckpt:
        ckpt.save(1)
    loop = {"clip": 0.2}
    with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
        ckpt.resume(settings="script")
        ckpt.save(2)
        ckpt.rollback(1)
    assert loop == {"clip": 0.2}


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_retry_with_objects_that_trained_on_sees_only_real_edits(tmp_path, scheduled):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
    group, state = optimizer.param_groups[0], {"optimizer": optimizer}
    if scheduled:
        state["scheduler"] = S.StepLR(optimizer, 2, 0.5)
    with pytest.raises(KeyError), savegame.Checkpointer(tmp_path, state) as ckpt:
        for step in range(3):
            optimizer.step()
            state["scheduler"].step() if scheduled else group.update(lr=group["lr"] / 2)
            if step == 0:
                ckpt.save(1)
                saved = group["lr"]
        raise KeyError
    group["weight_decay"] = 0.1
    with savegame.Checkpointer(tmp_path, state) as ckpt:
        ckpt.resume(settings="script")
    assert group["lr"] == saved and ckpt.resumed.changed == {"optimizer.param_groups.0.weight_decay": (0, 0.1)}


def test_a_checkpoint_without_first_values_is_judged_by_its_own(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("savegame.state.start.settings.Settings.survey", lambda *arguments: None)
        train(tmp_path / "run", "cosine", 0.1, 10, 3)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert not train(tmp_path / "copy", "cosine", 0.1, 10, 5)[1].overwritten
    seen, _ = train(tmp_path / "run", "cosine", 0.5, 30, 5, settings="script")
    assert seen.items() <= train(tmp_path / "straight", "cosine", 0.5, 30, 5)[0].items()


def test_an_unknown_choice_is_refused(tmp_path):
    with savegame.Checkpointer(tmp_path, {}) as ckpt, pytest.raises(ValueError, match='"saved", "script" or None'):
        ckpt.resume(settings="mine")


def test_objects_that_were_loaded_before_the_resume_do_not_become_the_first_start(tmp_path):
    def build():
        return torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)

    def run(optimizer, decay):
        with savegame.Checkpointer(tmp_path, {"optimizer": optimizer}) as ckpt:
            step = ckpt.resume(settings="script")
            optimizer.param_groups[0]["lr"] *= decay
            ckpt.save(step + 1)
        return optimizer.param_groups[0]["lr"]

    assert [run(used := build(), 0.5), run(used, 0.5), run(build(), 1)] == [0.05, 0.025, 0.025]


class Greedy:
    def __init__(self):
        self.calls = 0


class Softmax(Greedy):
    pass


def start(directory, loop, *, train=lambda loop: None, **resume):
    with savegame.Checkpointer(directory, {"loop": loop}, types=[Greedy]) as ckpt:
        step = ckpt.resume(**resume)
        found = copy.deepcopy(loop)
        train(loop)
        ckpt.save(step + 1)
    return found, ckpt.resumed


ABSENT = "<absent>"
RESHAPED = {
    "set": ({"a", "b"}, {"a", "c"}, ("loop.x", "<text>", "<text>")),
    "emptied set": ({1}, set(), ("loop.x", set(), {1})),
    "added key": ({"a": 1}, {"a": 1, "b": 2}, ("loop.x.b", 2, ABSENT)),
    "first key": ({}, {"b": {"c": 2}}, ("loop.x.b", "<dict>", ABSENT)),
    "dotted key": ({"a": 1}, {"a": 1, "b.c": 2}, ("loop.x.b.c", 2, ABSENT)),
    "dropped key": ({"a": 1, "b": 2}, {"a": 1}, ("loop.x.b", ABSENT, 2)),
    "added field": (argparse.Namespace(a=1), argparse.Namespace(a=1, b=2), ("loop.x.b", 2, ABSENT)),
    "dropped field": (argparse.Namespace(a=1, b=2), argparse.Namespace(a=1), ("loop.x.b", ABSENT, 2)),
    "longer list": ([{"a": 1}], [{"a": 1}, {"a": 2}], ("loop.x.1", "<dict>", ABSENT)),
    "shorter tuple": (({"a": 1}, {"a": 2}), ({"a": 1},), ("loop.x.1", ABSENT, "<dict>")),
    "None to dict": (None, {"a": 1}, ("loop.x", "<dict>", None)),
    "dict to None": ({"a": 1}, None, ("loop.x", None, "<dict>")),
    "added secret": ({"a": 1}, {"a": 1, "api_key": "k"}, ("loop.x.api_key", "<text>", ABSENT)),
}


@pytest.mark.parametrize("case", RESHAPED)
def test_an_edit_of_a_containers_entries_is_listed_until_it_holds(tmp_path, case):
    first, edited, listed = RESHAPED[case]

    def restart(value, **resume):
        found, report = start(tmp_path, {"x": copy.deepcopy(value), "count": 0}, train=count, **resume)
        return found["x"], report

    def count(loop):
        loop["count"] += 1

    restart(first)
    for _ in range(2):
        found, report = restart(edited)
        assert (found, report.overwritten) == (first, [listed])
    found, report = restart(edited, settings="script")
    assert (found, report.overwritten, report.changed) == (edited, [], {listed[0]: (listed[2], listed[1])})
    found, report = restart(edited)
    assert (found, report.overwritten, report.changed) == (edited, [], {})
    assert savegame.Run(tmp_path).latest.load()["loop"]["count"] == 5


def test_an_added_key_holds_beside_those_that_training_added(tmp_path):
    start(tmp_path, {"a": 1}, train=lambda loop: loop.update(best=7))
    found, report = start(tmp_path, {"a": 1, "table": np.ones(100)}, settings="script")
    assert (found["best"], found["table"].sum(), list(report.changed)) == (7, 100, ["loop.table"])


def test_an_object_of_another_class_is_an_edit(tmp_path):
    start(tmp_path, {"explore": Greedy()}, train=lambda loop: setattr(loop["explore"], "calls", 3))
    found, report = start(tmp_path, {"explore": Softmax()})
    assert type(found["explore"]) is Greedy
    assert report.overwritten == [("loop.explore", "<Softmax instance>", "<Greedy instance>")]
    found, report = start(tmp_path, {"explore": Softmax()}, settings="script")
    assert found["explore"].calls == 3 and len(report.overwritten) == 1  # the script may have chosen it at random
    assert type(start(tmp_path, {"explore": Softmax()}, skip=["loop.explore"])[0]["explore"]) is Softmax


def test_a_larger_population_is_listed_and_skip_keeps_the_new_member(tmp_path):
    def train(loop):
        for member in loop["members"]:
            member.calls += 1

    def members(size, **resume):
        found, report = start(tmp_path, {"members": [Greedy() for _ in range(size)]}, train=train, **resume)
        return [member.calls for member in found["members"]], report and report.overwritten

    members(2)
    assert members(3) == ([1, 1], [("loop.members.2", "<Greedy instance>", ABSENT)])
    assert members(3, skip=["loop.members.2"]) == ([2, 2, 0], [])


@pytest.mark.parametrize(
    ("filled", "skipped"),
    [
        ({"x": [{"obs": np.ones(50)}] * 3}, {"x": []}),
        ({"x": [float(n) for n in range(500)]}, {"x": []}),
        ({"x": np.ones(50)}, {"x": None}),
        ({"x": np.ones(50)}, {}),
        ({"x": {"mean": 0.123456789}}, {"x": {}}),
        ({"x": [[0.123456789], [0.987654321]]}, {"x": [[0.192837465], [0.564738291], [0.918273645]]}),
        ({"x": {"a": 1, (0, 1): 2.0}}, {}),
    ],
)
def test_a_setup_that_is_random_or_skipped_at_a_restart_is_restored(tmp_path, filled, skipped):
    start(tmp_path, copy.deepcopy(filled))
    for _ in range(2):
        found, report = start(tmp_path, copy.deepcopy(skipped), settings="script")
        assert repr(found) == repr(filled) and not report.changed and not report.overwritten


def test_entries_that_training_changed_are_state(tmp_path):
    def train(loop):
        loop.update(seen={1, 2}, stats={"n": 5}, queue=[{"a": 1}], late=4)

    start(tmp_path, {"seen": {0}, "stats": {"n": 0}, "queue": [{"a": 1}, {"a": 2}]}, train=train)
    for _ in range(2):
        loop = {"seen": {9}, "queue": [{"a": 1}, {"a": 2}, {"a": 3}], "late": 0}
        found, report = start(tmp_path, loop, settings="script")
        assert found == {"seen": {1, 2}, "stats": {"n": 5}, "queue": [{"a": 1}], "late": 4} and not report.changed
    assert start(tmp_path, {}, settings="script")[0] == found
