"""What a resume costs, what is stored, and what is refused or reported."""

import gc
import multiprocessing
import random

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import savegame
from savegame.batches import draws, gaps
from tests.batches.loaders import Noisy, as_list, bare, make, noise, train

pytestmark = [
    pytest.mark.usefixtures("forked_workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


class Counted(data.Dataset):
    """Counts in a file, which is no state of the run."""

    def __init__(self, tally=None):
        self.tally, self.rows = tally, torch.rand(1000, 1000, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.tally:
            with open(self.tally, "a") as file:
                file.write(".")
        return random.random() + self.rows[index, 0].item()


@pytest.mark.parametrize(("workers", "most"), [(0, 1), (2, 8)])  # two to warm up, and four or five fetched ahead
def test_skips_by_index_and_does_not_store_the_dataset(tmp_path, capsys, workers, most):
    for steps in (40, 41):
        dataset = Counted(tmp_path / "tally")
        dataset.tally.write_text("")
        train(tmp_path / "run", DataLoader(dataset, 1, shuffle=True, num_workers=workers, collate_fn=as_list), steps)
    assert 1 <= len(dataset.tally.read_text()) <= most
    assert sum(file.stat().st_size for file in savegame.Run(tmp_path / "run").latest.path.rglob("*")) < 200_000
    assert "replaying" not in capsys.readouterr().err


@pytest.mark.parametrize("case", ["shuffled-persistent", "stream-workers", "subclass-workers"])
def test_workers_end_by_themselves_when_it_is_collected(case):
    others, cycle = set(multiprocessing.active_children()), [savegame.Batches(make(case))]
    cycle += [next(cycle[0]), cycle]
    workers = set(multiprocessing.active_children()) - others
    del cycle
    gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_a_replay_shows_a_progress_bar(tmp_path, capsys):
    for steps in (8, 9):
        train(tmp_path, make("stream-alone"), steps)
    assert "savegame: replaying batches" in (shown := capsys.readouterr().err) and "3/3" in shown


def test_weights_that_training_changes_are_those_of_the_epochs_start(tmp_path):
    def run(name, steps):
        loader = make("weighted-alone")
        batches, seen, weights = savegame.Batches(loader), [], loader.sampler.weights
        with savegame.Checkpointer(tmp_path / name, {"batches": batches, "weights": weights}, total=steps) as ckpt:
            for step in range(ckpt.resume(), steps):
                seen.append(next(batches))
                weights[seen[-1][0][0]] *= 20
                ckpt.step(step + 1)
        return seen

    assert run("resumed", 3) + run("resumed", 8) + run("resumed", 17) == run("straight", 17)


class Shards(data.IterableDataset):
    def __init__(self):
        self.files = [f"shard{number}" for number in range(9)]

    def __iter__(self):
        random.shuffle(self.files)
        return iter(self.files)


def gaps_after(directory, loader, steps=7, after_step=None):
    train(directory, loader(), steps, after_step)
    seen, resumed = train(directory, loader(), steps + 2)
    assert len(seen) == steps + 2 and not resumed.exact
    return [line.split()[0].removeprefix("batches.gaps.") for line in resumed.inexact]


def test_what_cannot_be_repeated_is_a_named_gap(tmp_path, monkeypatch):
    assert gaps_after(tmp_path / "a", lambda: make("shuffled-workers", in_order=False)) == ["out_of_order"]
    rows = list(range(30))
    growing = lambda: DataLoader(rows, 2, shuffle=True)  # noqa: E731
    assert gaps_after(tmp_path / "c", growing, after_step=rows.append) == ["dataset_resized"]
    monkeypatch.setattr(draws, "MAX_BYTES", 30_000)
    assert gaps_after(tmp_path / "d", lambda: make("walk-alone")) == ["too_many_draws"]


class Broken(Noisy):
    def __getitem__(self, index):
        return 1 // (index - 1) and index


def test_a_batch_that_fails_is_passed_over_as_by_the_bare_loader(tmp_path):
    batches = savegame.Batches(DataLoader(Broken(), num_workers=1))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    for _ in range(2):
        with savegame.Checkpointer(tmp_path, {"batches": batches}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
        assert next(batches) == 2
    assert ckpt.resumed.inexact == [f"batches.gaps.failed_batch {gaps.FAILED_BATCH}"]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("shuffled-alone", lambda: make("shuffled-workers"), "num_workers: saved 0, live 2"),
        ("shuffled-alone", lambda: make("weighted-alone"), "does not repeat the 4 batches"),
        ("stream-alone", lambda: DataLoader(Shards(), 3, collate_fn=as_list), "now ends after 3"),
    ],
)
def test_another_loader_is_refused_and_the_advice_works(tmp_path, before, after, message):
    train(tmp_path, make(before), 4)
    with pytest.raises(savegame.StateMismatchError, match=rf"{message}.*resume\(skip="):
        train(tmp_path, after(), 6)
    seen, _ = train(tmp_path, after(), 6, skip=["batches"])
    assert len(seen) == 6 and seen[:4] == bare(before, 4)


def test_refuses_what_is_no_loader_or_has_no_batch():
    loader = DataLoader(range(3), 4, drop_last=True)
    with pytest.raises(TypeError, match="Pass the loader itself"):
        savegame.Batches(iter(loader))
    with pytest.raises(ValueError, match="gave no batch in epoch 0"):
        next(savegame.Batches(loader))


class Agent:
    def __init__(self, batches):
        self.batches = batches


@pytest.mark.parametrize(
    ("item", "path", "workers"),
    [
        (iter, "data", 0),
        (lambda loader: {"train": iter(loader)}, "data.train", 1),
        (lambda loader: Agent(iter(loader)), "data.batches", 1),
        (lambda loader: savegame.attrs(Agent(iter(loader)), "batches"), "data.batches", 0),
    ],
    ids=["iterator", "in a dict", "in an object", "by name"],
)
def test_a_bare_iterator_is_a_gap_that_names_batches(tmp_path, item, path, workers):
    for _ in range(2):
        loader = DataLoader(Counted(), 2, shuffle=True, num_workers=workers)
        with savegame.Checkpointer(tmp_path, {"data": item(loader)}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
    (gap,) = ckpt.resumed.inexact
    assert not ckpt.resumed.exact and gap.startswith(path) and "savegame.Batches(loader)" in gap
    assert sum(file.stat().st_size for file in savegame.Run(tmp_path).latest.path.rglob("*")) < 200_000


def test_inside_another_object(tmp_path):
    seen = []
    for count in (7, 5):
        agent = Agent(savegame.Batches(make("shuffled-alone")))
        with savegame.Checkpointer(tmp_path, {"agent": agent}) as ckpt:
            start = ckpt.resume()
            seen += [[next(agent.batches), noise()] for _ in range(count)]
            ckpt.save(start + count)
    assert ckpt.resumed.exact and seen == [row[1:] for row in bare("shuffled-alone", 12)]


@pytest.mark.parametrize("kind", ["attrs", "stateful", "iterator with workers"])
def test_a_loader_that_saves_part_of_itself_is_a_gap_too(tmp_path, kind):
    from torchdata.stateful_dataloader import StatefulDataLoader

    make = {
        "attrs": lambda: savegame.attrs(DataLoader(range(8), 2)),
        "stateful": lambda: StatefulDataLoader(range(8), 2),
        "iterator with workers": lambda: iter(DataLoader(range(8), 2, num_workers=1)),
    }[kind]
    for _ in range(2):
        with savegame.Checkpointer(tmp_path, {"data": make()}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
    (gap,) = ckpt.resumed.inexact
    assert gap.startswith("data is a") and "savegame.Batches(loader)" in gap
