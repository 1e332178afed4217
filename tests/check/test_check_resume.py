import collections
import itertools
import random
import threading
import time
import weakref
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import savegame
from tests.check.trainer import Trainer


def paths(entries):
    return [entry.path for entry in entries]


def added(result, **variables):
    """The printed lines, as if they were pasted into a dict."""
    return eval("{\n" + "\n".join(result.lines) + "\n}", {"savegame": savegame, **variables})


def test_a_complete_state_passes(capsys):
    result = savegame.check_resume(Trainer, Trainer.update, state=Trainer.state)
    assert result
    assert capsys.readouterr().out == (
        "Exact: resumed at round 1 and at round 2, the run matched the straight one up to round 3.\n"
    )


@pytest.mark.parametrize(
    ("forgotten", "untracked", "line", "differs"),
    [
        ("lr", ["trainer.lr"], 'savegame.attrs(trainer, "lr")', "optimizer.param_groups.0.lr"),
        (
            "normaliser",
            ["trainer.normaliser.mean", "trainer.normaliser.count"],
            'savegame.attrs(trainer.normaliser, "mean", "count")',
            "net.0.weight",
        ),
        ("rng", ["trainer.rng"], 'savegame.attrs(trainer, "rng")', "net.0.weight"),
        ("target", ["trainer.target"], 'savegame.attrs(trainer, "target")', "net.0.weight"),
        ("env", ["trainer.env"], 'savegame.attrs(trainer, "env")', "obs.obs"),
    ],
)
def test_what_is_forgotten_is_named_and_the_printed_line_mends_it(forgotten, untracked, line, differs, capsys):
    result = savegame.check_resume(Trainer, Trainer.update, state=lambda trainer: trainer.state(forgotten))
    assert not result
    assert result.verdict == "loses state"
    assert paths(result.untracked) == untracked
    assert differs in paths(result.differences)
    assert "resumed at round 1, the run differs from the straight one at round 2" in result.summary
    assert line in capsys.readouterr().out

    def mended(trainer):
        return {**trainer.state(forgotten), **added(result, trainer=trainer)}

    assert savegame.check_resume(Trainer, Trainer.update, state=mended)


def test_build_may_return_the_state_itself():
    def advance(state):
        state["obs"].target.update()

    result = savegame.check_resume(lambda: Trainer().state("lr"), advance)
    assert result.lines == ['"trainer": savegame.attrs(trainer, "lr"),']


def test_an_item_that_the_loop_rebinds():
    result = savegame.check_resume(Trainer, Trainer.update, state=lambda t: {**t.state(), "obs": t.obs})
    assert (result.verdict, paths(result.untracked)) == ("loses state", ["trainer.obs"])


def test_what_a_modules_state_dict_leaves_out_is_restored():
    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(2, 2))
            self.body[0].calls = 0
            self.register_buffer("hidden", torch.zeros(2), persistent=False)

    def advance(state):
        policy = state["policy"]
        policy.body[0].calls += 1
        policy.hidden += 1
        policy.body[0].bias.data += policy.hidden * policy.body[0].calls

    assert savegame.check_resume(lambda: {"policy": Policy()}, advance)


def test_a_forgotten_scheduler_is_named_as_a_whole():
    def build():
        trainer = Trainer()
        trainer.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, 10)
        return trainer

    def advance(trainer):
        trainer.optimizer.step()
        trainer.scheduler.step()

    result = savegame.check_resume(build, advance, state=Trainer.state)
    assert (result.verdict, result.lines) == ("loses state", ['"trainer": savegame.attrs(trainer, "scheduler"),'])


class Walker:
    def __init__(self):
        self.x, self.steps = np.zeros(3), 0
        self.rng = np.random.default_rng(0)

    def state_dict(self):
        return {"x": self.x, "steps": self.steps, "rng": self.rng}

    def load_state_dict(self, state):
        vars(self).update(state)

    def walk(self):
        self.x += self.rng.random(3)
        self.steps += 1


def listed(walker):
    """With `attrs`, the walker's other attributes are not saved."""
    return {"walker": savegame.attrs(walker, "x", "steps", "rng")}


def test_a_value_that_a_load_state_dict_drops_is_made_good():
    class Careless(Walker):
        def load_state_dict(self, state):
            self.x, self.rng = state["x"], state["rng"]

    assert savegame.check_resume(Careless, Careless.walk)


@pytest.mark.parametrize("changes_in_round", [1, 3])
def test_a_value_that_has_made_no_difference_yet_is_still_reported(changes_in_round):
    def advance(walker):
        walker.walk()
        if walker.steps == changes_in_round:
            walker.best = walker.x.copy()

    result = savegame.check_resume(Walker, advance, state=listed)
    assert (result.verdict, bool(result), paths(result.untracked)) == ("exact", False, ["walker.best"])
    assert "first value" in result.untracked[0].why
    assert savegame.check_resume(Walker, advance, state=listed, ignore=["walker.best"])


def test_scratch_space_and_start_times_are_not_reported():
    def build():
        walker = Walker()
        walker.batch, walker.started, walker.lock = np.zeros(3), time.perf_counter(), threading.Lock()
        walker.itself = [walker]
        return walker

    def advance(walker):
        walker.batch[:] = walker.rng.random(3)
        walker.x += walker.batch

    assert savegame.check_resume(build, advance)


def test_chance_is_told_from_lost_state():
    def advance(walker):
        walker.x += np.random.default_rng().random(3)

    result = savegame.check_resume(Walker, advance)
    assert (result.verdict, paths(result.differences), result.untracked) == ("not deterministic", ["walker.x"], [])


def test_an_unseeded_start_is_no_obstacle():
    def build():
        walker = Walker()
        walker.rng, walker.speed = np.random.default_rng(), 1
        return walker

    def accelerate(walker):
        walker.speed += 1
        walker.x += walker.speed * walker.rng.random(3)

    assert savegame.check_resume(build, Walker.walk)
    result = savegame.check_resume(build, accelerate, state=listed)
    assert (result.verdict, paths(result.untracked)) == ("loses state", ["walker.speed"])


def test_frozen_weights_that_are_random_and_not_saved():
    def build():
        walker = Walker()
        walker.projection = np.random.rand(3)
        return walker

    def advance(walker):
        walker.x += walker.projection * np.random.rand()

    result = savegame.check_resume(build, advance)
    assert (result.verdict, paths(result.untracked)) == ("loses state", ["walker.projection"])
    assert "made differently at each start" in str(result)


def test_a_generator_outside_build_is_named():
    shared = random.Random(0)

    def advance(walker):
        walker.x += shared.random()

    result = savegame.check_resume(Walker, advance)
    assert (result.verdict, paths(result.untracked)) == ("not deterministic", ["shared"])


def test_state_in_a_closure_or_beside_the_items():
    def build():
        x, counter, speed = np.zeros(1), itertools.count(), 0

        def step():
            nonlocal speed
            speed += 1
            x[0] += speed + next(counter)

        return {"state": {"x": x}, "step": step, "epsilon": 1.0}

    def advance(objects):
        objects["step"]()
        objects["epsilon"] /= 2

    result = savegame.check_resume(build, advance, state=lambda objects: objects["state"])
    assert sorted(paths(result.untracked)) == ["counter", 'objects["epsilon"]', "speed"]
    assert '"objects": savegame.attrs(objects, "epsilon"),' in result.lines


def test_an_object_that_is_replaced_is_named_and_not_its_attributes():
    def build():
        walker = Walker()
        walker.episode = SimpleNamespace(length=0)
        return walker

    def advance(walker):
        walker.episode = SimpleNamespace(length=walker.episode.length + 1)
        walker.x += walker.episode.length

    lines = savegame.check_resume(build, advance, state=listed).lines
    assert lines == ['"walker_attrs": savegame.attrs(walker, "episode"),']


def test_a_long_buffer_of_transitions():
    def build():
        walker = Walker()
        walker.replay = collections.deque([(np.zeros(3), 0, False)] * 1000, maxlen=1000)
        return walker

    def advance(walker):
        walker.walk()
        walker.replay.append((walker.x.copy(), walker.steps, True))

    assert paths(savegame.check_resume(build, advance, state=listed).untracked) == ["walker.replay"]
    assert savegame.check_resume(build, advance, state=lambda walker: {"walker": walker, "replay": walker.replay})


def test_a_growing_pool_is_one_entry():
    def advance(walker):
        walker.walk()
        walker.pool = [*getattr(walker, "pool", []), SimpleNamespace(x=walker.x.copy())]

    assert paths(savegame.check_resume(Walker, advance, state=listed).untracked) == ["walker.pool"]


def test_a_saved_clock_can_be_ignored_and_idle_items_are_pointed_out():
    def build():
        return {"walker": Walker(), "log": {"time": 0}, "unused": np.zeros(2)}

    def advance(state):
        state["walker"].walk()
        state["log"]["time"] = time.perf_counter_ns()

    assert savegame.check_resume(build, advance).verdict == "not deterministic"
    result = savegame.check_resume(build, advance, ignore="log.time")
    assert result
    assert result.notes == ["Not put to the test, because they did not change: unused."]


@pytest.mark.parametrize(
    ("learns_in", "when"), [((), "up to round 3"), ((3,), "before round 1"), ((1,), "after round 1")]
)
def test_weights_that_stand_still_make_it_inconclusive(learns_in, when):
    def build():
        return {"net": torch.nn.Sequential(torch.nn.BatchNorm1d(2)), "walker": Walker()}

    def advance(state):
        state["walker"].walk()
        state["net"](torch.randn(4, 2))  # its statistics change, as in any warm-up
        state["net"][0].bias.data += state["walker"].steps in learns_in

    result = savegame.check_resume(build, advance)
    assert not result and result.verdict == "inconclusive"
    assert f"the weights (net) did not change {when}" in result.summary
    assert savegame.check_resume(build, advance, ignore=["net"])


def test_weights_in_arrays_are_told_from_a_buffer():
    def advance(state):
        state["replay"][:] = np.random.rand()

    result = savegame.check_resume(lambda: {"params": {"a": np.ones(2)}, "replay": np.zeros(4)}, advance)
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_that_were_never_written_are_not_compared(axis):
    def build():
        return {"w": np.zeros(1), "buffer": {"count": 0, "rows": None}, "speed": SimpleNamespace(value=1)}

    def advance(state):
        buffer = state["buffer"]
        buffer["count"] += 1
        state["w"] += 1
        if buffer["count"] == 2:  # after the first interruption, and with what was in that memory
            buffer["rows"] = np.random.default_rng().random((20, 2) if axis == 0 else (2, 20))
        if buffer["count"] >= 2:
            buffer["rows"].swapaxes(0, axis)[buffer["count"] - 2] = state["speed"].value = state["speed"].value + 1

    result = savegame.check_resume(build, advance, rounds=4)
    assert (
        result and f"Compared only the written part of buffer.rows, {[3, 2] if axis == 0 else [2, 3]}." in result.notes
    )
    result = savegame.check_resume(build, advance, rounds=4, state=lambda state: {**state, "speed": {}})
    assert (result.verdict, paths(result.differences)) == ("loses state", ["buffer.rows"])


def test_a_torchrl_buffer_that_is_not_full():
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    def advance(state):
        is_first = not len(state["replay"])
        state["replay"].extend(TensorDict(x=torch.rand(1), done=torch.tensor([False]), batch_size=1))
        if is_first:
            state["replay"].storage._storage["done"][1:].view(torch.uint8).fill_(7)  # as in a used heap
        state["w"] += state["replay"].sample(2)["x"].sum()

    result = savegame.check_resume(
        lambda: {"replay": ReplayBuffer(storage=LazyTensorStorage(8)), "w": torch.zeros(1)}, advance
    )
    assert result.verdict == "exact" and not [path for path in paths(result.untracked) if "_last_cursor" not in path]


def test_timings_are_not_suggested_and_iterators_get_a_remedy():
    def build():
        walker = Walker()
        walker.seconds, walker.numbers = 0.0, (number for number in range(9))
        walker.batches = iter(torch.utils.data.DataLoader(range(9)))
        return walker

    def advance(walker):
        walker.seconds += time.perf_counter()
        walker.x += next(walker.numbers) + int(next(walker.batches))

    result = savegame.check_resume(build, advance)
    assert paths(result.untracked) == ["walker.numbers", "walker.batches"]
    assert "put the generator in the state" in result.lines[0] and "savegame.Batches(loader)" in result.lines[1]


def test_an_inexact_item_never_passes():
    result = savegame.check_resume(Walker, Walker.walk, state=lambda walker: {"walker": savegame.inexact(walker)})
    assert not result
    assert "walker: declared inexact" in str(result)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_real_simulators_with_clocks_in_their_wrappers(mode):
    def build():
        wrappers = [gym.wrappers.NormalizeObservation]
        envs = gym.make_vec("Hopper-v5", 2, vectorization_mode=mode, wrappers=wrappers)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        return SimpleNamespace(envs=gym.wrappers.vector.RecordEpisodeStatistics(envs))

    def advance(job):
        for _ in range(30):
            job.envs.step(job.envs.action_space.sample())

    assert savegame.check_resume(build, advance, state=vars)


def test_it_leaves_no_files_and_the_global_generators_as_they_were(tmp_path):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = draws()
    seed()
    assert savegame.check_resume(Walker, lambda walker: (walker.walk(), draws()), scratch=tmp_path)
    assert draws() == expected
    assert not list(tmp_path.iterdir())


def test_one_set_of_objects_is_alive_at_a_time():
    alive = weakref.WeakSet()

    def build():
        assert not alive
        alive.add(walker := Walker())
        walker.cycle = walker
        return walker

    assert savegame.check_resume(build, Walker.walk)


def test_a_check_that_would_prove_nothing_is_refused():
    with pytest.raises(ValueError, match="changed nothing"):
        savegame.check_resume(Walker, lambda walker: None)
    walker = Walker()
    with pytest.raises(ValueError, match="must make new objects"):
        savegame.check_resume(lambda: walker, Walker.walk)
    with pytest.raises(ValueError, match="rounds"):
        savegame.check_resume(Walker, Walker.walk, rounds=1)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="must be functions"):
        savegame.check_resume(walker := Walker(), walker.walk)
    with pytest.raises(TypeError, match="one argument"):
        savegame.check_resume(Walker, walker.walk)
    with pytest.raises(TypeError, match="state=lambda"):
        savegame.check_resume(Trainer, Trainer.update)
