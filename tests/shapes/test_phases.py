"""Loops in sequence are phases of one run."""

import shutil

import pytest

import savegame
from savegame.listeners import Mirror
from tests.shapes.rig import positions, trial

pytestmark = pytest.mark.pythons

TWO = """
    import random
    random.seed(0)

    class Learner:
        def __init__(self, rate):
            self.rate, self.weight = rate, 0.0

        def step(self):
            self.weight += self.rate * random.random()

    def offline(learner):
        for step in LOOP(range(3)):
            learner.step()
            tick("offline", learner.weight)
        return step

    first = Learner(1.0)
    last = offline(first)
    second = Learner(first.weight + random.random())
    for step in LOOP(range(5)):
        for part in range(2):
            second.step()
            tick("online", last, second.weight)
    print(first.weight, second.weight)
"""


@pytest.mark.parametrize("interface", ["resumable", "run"])
def test_each_makes_what_it_needs_from_the_state_of_the_last(tmp_path, interface):
    trial(tmp_path, TWO, interface, strides=(2, 1)).assert_exact()
    run = savegame.Run(tmp_path / "run")
    assert (run.checkpoints[0].step, run.latest.step, run.latest.final) == (3, 8, True)
    assert [(one.phase, one.first) for one in positions(tmp_path)][:2] == [(0, 0), (1, 3)]


def test_a_second_loop_is_not_taken_for_the_first(tmp_path):
    total = 0
    for _ in savegame.resumable(range(10), tmp_path):
        total += 1
    for _ in savegame.resumable(range(10), tmp_path):
        total += 100
    assert total == 1010 and savegame.Run(tmp_path).latest.step == 20


@pytest.mark.parametrize(
    "call",
    [
        "for at in LOOP(range(2)):\n                model.weight += task\n                tick(model.weight)",
        "train(model, task)",
    ],
)
def test_a_loop_may_run_several_times(tmp_path, call):
    source = f"""
        class Model:
            weight = 0

        def train(model, task):
            for at in LOOP(range(2)):
                model.weight += task
                tick(model.weight)

        model, tasks = Model(), [1, 10, 100]
        while tasks:
            task = tasks.pop()
            {call}
    """
    trial(tmp_path, source).assert_exact()


def test_a_phase_whose_last_checkpoint_is_gone_runs_again(tmp_path):
    straight = trial(tmp_path, TWO, strides=(-7,)).straight.splitlines()
    shutil.rmtree(savegame.Run(tmp_path / "run").at(3).path)
    found = trial(tmp_path, TWO, strides=(0,))
    assert found.stdout.splitlines() == straight[:3] + straight[7:] and "runs again" in found.stderr


def test_a_phase_that_was_left_by_return_runs_again(tmp_path):
    source = TWO.replace("        return step\n", "            if step == 1:\n                return step\n")
    straight = trial(tmp_path, source, strides=(-6,)).straight.splitlines()
    assert trial(tmp_path, source, strides=(0,)).stdout.splitlines() == straight[:2] + straight[6:]


def test_a_loop_after_one_that_an_exception_ended_is_the_next_phase(tmp_path):
    source = """
        weight = 0
        try:
            for step in LOOP(range(9)):
                weight += 1
                if step == 4:
                    raise LookupError
        except LookupError:
            pass
        for step in LOOP(range(4)):
            weight += 100
            tick(weight)
    """
    trial(tmp_path, source).assert_exact()


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_log_ends_as_a_straight_runs_does(tmp_path, mode):
    source = f"""
        import sys
        log = open(sys.argv[0] + ".log", "{mode}")
        for step in LOOP(range(3)):
            tick(log.write(f"offline {{step}}\\n"))
        log.write("between\\n")
        for turn in LOOP(range(3)):
            tick(log.write(f"online {{turn}}\\n"))
        log.close()
    """
    trial(tmp_path, source).assert_exact()
    assert (tmp_path / "train.py.log").read_text() == (tmp_path / "straight.py.log").read_text()


@pytest.mark.frameworks
def test_a_new_machine_gets_the_end_of_each_phase_from_the_mirror(tmp_path, capsys):
    def train(steps):
        options, weight = {"every": 2, "keep_last": 1, "listeners": [Mirror((tmp_path / "mirror").as_uri())]}, 0
        for _ in savegame.resumable(range(4), tmp_path / "run", **options):
            weight += 1
            print("offline")
        teacher = weight
        for _ in savegame.resumable(range(steps), tmp_path / "run", **options):
            weight += teacher
        return weight

    (tmp_path / "mirror").mkdir()
    train(6)
    shutil.rmtree(tmp_path / "run")
    assert train(10) == 44 and capsys.readouterr().out.count("offline") == 4
