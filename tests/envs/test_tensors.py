"""Envs that hold tensors, modules and the script's configuration."""

import weakref

import omegaconf
import torch

from tests.envs.harness import play, resumed, start
from tests.envs.homemade import Base


class Duel(Base):
    def __init__(self, config):
        super().__init__()
        self.config, self.me = config, weakref.proxy(self)
        self.opponent = torch.nn.Linear(3, 3)
        self.bodies = torch.zeros(2, 3)
        self.first, self.shape = self.bodies[0], self.bodies.shape
        self.generator = torch.Generator()

    def begin(self):
        self.generator.manual_seed(int(self.np_random.integers(99)))
        self.config.level += 1

    @torch.no_grad()
    def move(self, action):
        self.first += torch.rand(3, generator=self.generator)
        self.opponent.bias += 0.1
        return *self.opponent(self.bodies.sum(0)).tolist(), self.me.config.level


def build():
    return Duel(omegaconf.OmegaConf.create({"level": 0, "sizes": [1, 2]}))


def test_tensors_and_modules_are_restored_in_place(tmp_path):
    saved, live = start(build(), 1), build()
    play(saved, 20)
    weight, bodies, config = live.opponent.weight, live.bodies, live.config
    assert resumed(tmp_path, saved, live).exact
    assert play(live, 200) == play(saved, 200)
    assert live.opponent.weight is weight and live.bodies is bodies and live.config is config


class Clears(Base):
    def __init__(self):
        super().__init__()
        self.table, self.opponent = torch.ones(3), torch.nn.Linear(1, 1)

    def state_dict(self):
        return {"table": self.table, "opponent": self.opponent, "rule": abs}

    def load_state_dict(self, state):
        self.table.zero_().add_(state["table"])
        self.given = state


def test_a_state_dict_gets_new_arrays_and_its_own_live_objects(tmp_path):
    saved, live = Clears(), Clears()
    assert resumed(tmp_path, saved, live).exact
    assert live.table.tolist() == [1, 1, 1] and live.opponent.weight.equal(saved.opponent.weight)
    assert live.given["opponent"] is live.opponent and live.given["rule"] is abs
