"""The line at the start of a run, and two ways to write a loop that must not fail silently."""

import logging
import random
import signal

import numpy as np
import pytest

import savegame
from savegame.loop import seeds
from savegame.state.start.baseline import Baseline

pytestmark = pytest.mark.pythons


def train(directory, until, total=None, rng=None, **resume):
    with savegame.Checkpointer(directory, {"w": np.zeros(2), "loop": {"rng": rng}}, total=total) as ckpt:
        for i in range(ckpt.resume(**resume), until):
            np.random.rand(50_000), random.random()
            ckpt.save(i + 1, final=i + 1 == total)


@pytest.fixture(autouse=True)
def unseeded():
    np.random.seed(None), random.seed()


def test_one_line_says_whether_the_run_is_new_resumed_or_finished(tmp_path, capsys):
    run, fork = tmp_path / "run", tmp_path / "fork"
    for until, total in (1, 2), (2, 2), (2, 2), (2, None), (3, 4):
        train(run, until, total)
    train(fork, 3, start_from=run)
    assert capsys.readouterr().err.splitlines() == [
        f"savegame: starting a new run in {run}",
        f"savegame: resuming {run} from step 1",
        f"savegame: {run} had already finished at step 2; its state is restored",
        f"savegame: resuming {run} from step 2, where it had finished",
        f"savegame: resuming {run} from step 2",
        f"savegame: starting {fork} from step 3 of {savegame.Run(run).latest.path}",
    ]


def test_the_line_comes_once_without_a_resume_and_a_log_level_silences_it(tmp_path, capsys, caplog):
    with savegame.Checkpointer(tmp_path, {"w": np.zeros(2)}) as ckpt:
        ckpt.save(1)
        ckpt.rollback(1)
    assert capsys.readouterr().err == f"savegame: starting a new run in {tmp_path}\n"
    caplog.set_level(logging.WARNING, "savegame")
    train(tmp_path / "quiet", 1)
    assert not capsys.readouterr().err


def seed_torch(seed):
    import torch

    torch.manual_seed(seed)


@pytest.mark.parametrize(
    ("name", "seeded"),
    [
        ("numpy", np.random.seed),
        ("random", random.seed),
        ("loop.rng", np.random.default_rng),
        ("loop.rng", np.random.RandomState),
        ("loop.rng", random.Random),
        pytest.param("torch", seed_torch, marks=pytest.mark.frameworks),
    ],
)
def test_every_restart_that_is_allowed_another_seed_says_so(tmp_path, capsys, name, seeded):
    for until, seed in enumerate((1, 2, 2, 1), 1):
        train(tmp_path, until, rng=seeded(seed), allow_new=["seed"])
        said = f"That run has the seed 1 ({name}), so the script's 2 is NOT used" in capsys.readouterr().err
        assert said == (seed == 2)


def test_no_seed_and_a_skipped_generator_are_not_another_seed(tmp_path, capsys):
    for until in 1, 2:
        np.random.seed(None), random.seed()
        train(tmp_path / "unseeded", until, rng=np.random.default_rng())
        np.random.seed(until)
        train(tmp_path / "skipped", until, rng=random.Random(until), skip=["loop.rng", "savegame.random"])
    assert "That run has" not in capsys.readouterr().err


@pytest.mark.parametrize("draws", [0, 1, 313, 30_000])
@pytest.mark.parametrize("seed", [0, 42, 2**32 - 1])
def test_a_seed_is_read_after_numbers_were_drawn(seed, draws):
    np.random.seed(seed), random.seed(seed)
    np.random.rand(draws), random.getrandbits(64 * draws)
    found = seeds.read(Baseline())
    assert found["numpy"] == found["random"] == seed


def test_a_functions_variables_are_saved_and_assigned_through_locals(tmp_path):
    def main(steps):
        total, shared, read = 0, 0, lambda: shared
        variables = locals()
        state = {"a": savegame.attrs(locals(), "total"), "b": savegame.attrs(variables, "shared")}
        with savegame.Checkpointer(tmp_path, state, total=steps) as ckpt:
            for i in range(ckpt.resume(), steps):
                total, shared = total + i, shared + 1
                ckpt.step(i + 1)
        return total, read()

    assert main(5) == (10, 5) and main(10) == (45, 10)
    with pytest.raises(TypeError, match="needs the names"):
        savegame.attrs(locals())
    with pytest.raises(savegame.UnsupportedValueError, match=r"only a copy.*attrs\(locals\(\)"):
        savegame.Checkpointer(tmp_path, {"loop": locals()})


def test_signals_outside_a_with_block_are_warned_of_once(tmp_path, caplog):
    early = savegame.Checkpointer(tmp_path / "a", {"w": {}}, signals=[signal.SIGTERM])
    early.resume()
    with early:
        early.step(0)
    assert not caplog.records
    ckpt = savegame.Checkpointer(tmp_path / "b", {"w": {}}, signals=[signal.SIGTERM])
    ckpt.step(ckpt.resume() + 1)
    assert "SIGTERM will end this run without a save" in caplog.text
    ckpt.save(2)
    ckpt.close()
    assert len(caplog.records) == 1
