"""Edited settings in schedulers, functions and values that users write themselves."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.optim import lr_scheduler as S

import savegame


def train(directory, make, until, *, rate=0.1, n=12, betas=(0.9, 0.999)):
    optimizer = torch.optim.Adam([torch.nn.Parameter(torch.ones(1))], rate, betas)
    scheduler, seen = make(optimizer, n), []
    with savegame.Checkpointer(directory, {"optimizer": optimizer, "scheduler": scheduler}) as ckpt:
        for _ in range(ckpt.resume(settings="script"), until):
            seen += optimizer.param_groups[0]["lr"], *optimizer.param_groups[0]["betas"]
            optimizer.step()
            scheduler.step()
        ckpt.save(until)
    return seen, ckpt.resumed


def edited_and_straight(tmp_path, make, **edits):
    train(tmp_path / "run", make, 4)
    assert not train(tmp_path / "run", make, 5)[1].changed
    return train(tmp_path / "run", make, 8, **edits)[0], train(tmp_path / "straight", make, 8, **edits)[0][15:]


class Dotted(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int


CONFIGS = {
    "dotted dict": lambda n: Dotted(n=n),
    "numpy": lambda n: types.SimpleNamespace(n=np.int64(n)),
    "named tuple": collections.namedtuple("Config", "n"),
    "slots": Slotted,
    "class attribute": lambda n: type("Config", (), {"n": n})(),
    "omegaconf": lambda n: OmegaConf.create({"n": n}),
}


@pytest.mark.parametrize("config", CONFIGS)
def test_an_edit_of_what_a_lambda_reads_holds_from_the_first_step(tmp_path, config):
    def make(optimizer, n):
        args = types.SimpleNamespace(train=types.SimpleNamespace(schedule=CONFIGS[config](n)))

        def left(step, *, args=args):
            return float(1 - step / args.train.schedule.n)

        return S.LambdaLR(optimizer, lambda step: max(0, left(step)))

    edited, straight = edited_and_straight(tmp_path, make, n=24)
    assert edited == straight


@pytest.mark.parametrize(
    ("make", "edits"),
    [
        (lambda optimizer, n: S.OneCycleLR(optimizer, 0.1, total_steps=n), {"betas": (0.9, 0.95)}),
        (lambda optimizer, n: S.MultiStepLR(optimizer, [] if n == 12 else [2]), {"n": 24}),
        (lambda optimizer, n: S.MultiStepLR(optimizer, [2] if n == 12 else []), {"n": 24}),
    ],
)
def test_edits_of_cycled_betas_and_of_empty_milestones(tmp_path, make, edits):
    edited, straight = edited_and_straight(tmp_path, make, **edits)
    assert edited == straight


class Counting(S.LRScheduler):
    def __init__(self, optimizer, n):
        self.optimizer, self.n, self.count, self.peak = optimizer, n, 0, optimizer.param_groups[0]["lr"]

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.peak * (1 - self.count / self.n)


class Wrapping(S.LRScheduler):
    def __init__(self, optimizer, n):
        self.inner = S.CosineAnnealingLR(optimizer, n)

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("make", [Counting, Wrapping])
def test_a_scheduler_with_its_own_step_stays_where_it_was(tmp_path, make):
    edited, straight = edited_and_straight(tmp_path, make, rate=0.5)
    assert edited == pytest.approx(straight)


def test_a_rollback_applies_a_plateaus_reductions_once(tmp_path):
    for rate in (0.1, 0.4):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], rate)
        scheduler = S.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        with savegame.Checkpointer(tmp_path, {"optimizer": optimizer, "scheduler": scheduler}) as ckpt:
            for _ in range(ckpt.resume(settings="script"), 3):
                scheduler.step(1.0)
            ckpt.rollback(3) if ckpt.resumed else ckpt.save(3)
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("key", "before", "after"), [("max_time", 60.0, 3600.0), ("sizes", [], [8]), ("sizes", [8], []), ("lr", np.inf, 1)]
)
def test_odd_values_are_settings(tmp_path, key, before, after):
    for value in (before, after):
        loop = {key: value, "huge": 10**5000, "mixed": [np.uint8(1), 2]}
        with savegame.Checkpointer(tmp_path, {"loop": loop}) as ckpt:
            ckpt.save(ckpt.resume(settings="script") + 1)
    assert loop[key] == after and ckpt.resumed.changed == {f"loop.{key}": (before, after)}


class Runner:
    def __init__(self, obs):
        self.obs = obs


def test_a_random_first_observation_is_no_edit(tmp_path):
    first, second = (Runner(np.random.default_rng(seed).random(2)) for seed in range(2))
    with savegame.Checkpointer(tmp_path, {"runner": first}) as ckpt:
        first.obs = first.obs + 1
        ckpt.save(1)
    with savegame.Checkpointer(tmp_path, {"runner": second}) as ckpt:
        ckpt.resume(settings="script")
    assert second.obs.tolist() == first.obs.tolist() and not ckpt.resumed.changed


class Exploration:
    def __init__(self, epsilon, decay):
        self.epsilon, self.decay = epsilon, decay

    def step(self):
        self.epsilon *= self.decay

    def state_dict(self):
        return {"epsilon": self.epsilon, "decay": self.decay}

    def load_state_dict(self, state):
        self.epsilon, self.decay = state["epsilon"], state["decay"]


def test_without_first_values_what_training_assigns_is_no_edit(tmp_path, monkeypatch):
    first, second = Exploration(1.0, 0.5), Exploration(1.0, 0.25)
    with monkeypatch.context() as patch:
        patch.setattr("savegame.state.start.settings.Settings.survey", lambda *arguments: None)
        with savegame.Checkpointer(tmp_path, {"exploration": first}) as ckpt:
            first.step()
            ckpt.save(1)
    with savegame.Checkpointer(tmp_path, {"exploration": second}) as ckpt:
        ckpt.resume(settings="script")
    assert (second.epsilon, second.decay) == (0.5, 0.25)
