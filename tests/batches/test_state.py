"""What a dataset, a collate function or a sampler remembers is restored, or is a named gap."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import savegame
from tests.batches import datasets as sets
from tests.batches.loaders import WORKERS, ReadsAhead, as_list, noise, train

pytestmark = [
    pytest.mark.usefixtures("forked_workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore::ResourceWarning"),
]

STEPS = 13  # an epoch has five batches


def shuffled(dataset, collate=lambda: as_list, loader=DataLoader):
    return lambda **options: loader(dataset(), 3, shuffle=True, collate_fn=collate(), **options)


def stream(dataset):
    return lambda **options: DataLoader(dataset(), 3, collate_fn=as_list, **options)


def sampled(sampler, dataset=sets.Plain):
    return lambda **options: DataLoader(dataset(), 3, sampler=sampler(), collate_fn=as_list, **options)


def weighted():
    return WeightedRandomSampler([1.0] * 14, 14)


def start(directory, make, workers, steps, change=None):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader = make(**WORKERS[workers])
    return train(directory, loader, steps, change and (lambda step: change(loader, step)))


def assert_exact(directory, make, workers, change=None, stops=(2, 5, 7, 11)):
    straight, _ = start(directory / "straight", make, workers, STEPS, change)
    for steps in (*stops, STEPS):
        seen, resumed = start(directory / "resumed", make, workers, steps, change)
        assert resumed is None or resumed.exact, resumed.inexact
        assert seen == straight[:steps]


def gaps_of(directory, make, workers, change=None, stop=7):
    start(directory, make, workers, stop, change)
    seen, resumed = start(directory, make, workers, STEPS, change)
    assert len(seen) == STEPS
    return [line.split()[0].removeprefix("batches.gaps.") for line in resumed.inexact]


ALL = ("alone", "workers", "persistent")
RESTORED = {
    "counter": (shuffled(sets.Counting), None, ALL),
    "counts in an array": (shuffled(sets.Visits), None, ALL),
    "counting collate": (shuffled(sets.Plain, sets.counting_collate), None, ALL),
    "cache": (shuffled(sets.Cached), None, ALL),
    "vocabulary": (shuffled(sets.Vocabulary), None, ALL),
    "lru_cache": (shuffled(sets.Memoised), None, ALL),
    "many generators": (shuffled(sets.ManyGenerators), None, ALL),
    "set_epoch": (shuffled(sets.Reshuffled), None, ALL),
    "set_epoch on an array": (shuffled(sets.ReshuffledArray), None, ALL[:2]),
    "level": (shuffled(sets.Plain), sets.raise_level, ALL),
    "level and counter": (shuffled(sets.Counting), sets.raise_level, ALL),
    "row": (shuffled(sets.Plain), sets.replace_row, ALL),
    "new array": (shuffled(sets.Plain), sets.replace_table, ALL),
    "written array": (shuffled(sets.Plain), sets.write_table, ALL[:1]),
    "array between epochs": (shuffled(sets.Plain), sets.write_table_between_epochs, ALL[:2]),
    "deep sampler": (sampled(sets.Curriculum), None, ALL),
    "weights": (sampled(weighted), sets.reweigh, ALL),
    "weights and counter": (sampled(weighted, sets.Counting), sets.reweigh, ALL),
    "own loader": (shuffled(sets.Counting, loader=ReadsAhead), None, ALL),
    "own loader with a cache": (shuffled(sets.Cached, loader=ReadsAhead), None, ALL[:1]),
    "shuffled files": (stream(sets.Shards), None, ALL),
    "shuffled episodes": (stream(sets.Episodes), None, ALL),
    "cursor": (stream(sets.Cursor), None, ALL),
    "shuffled tensor": (stream(sets.ShuffledTensor), None, ALL[1:]),
    "replay": (stream(sets.Replay), sets.add_row, ALL[1:]),
}
USUAL = ("counter", "cache", "level", "replay")  # starting workers takes most of the time


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        pytest.param(name, one, marks=[pytest.mark.slow] * (one != "alone" and name not in USUAL))
        for name, (_, _, workers) in RESTORED.items()
        for one in workers
    ],
)
def test_state_is_restored(tmp_path, name, workers):
    make, change, _ = RESTORED[name]
    assert_exact(tmp_path, make, workers, change)


@pytest.mark.parametrize("workers", ["alone", "persistent"])
@pytest.mark.parametrize("kind", ["file", "hdf5", "shards"])
def test_a_file_that_is_opened_on_first_use_is_no_gap_and_needs_no_replay(tmp_path, capsys, kind, workers):
    import h5py

    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = np.arange(14.0)
    dataset = {
        "file": sets.LazyFile,
        "hdf5": lambda: sets.LazyHdf5(tmp_path / "rows.h5"),
        "shards": lambda: sets.LazyShards(tmp_path / "rows.h5"),
    }[kind]
    assert_exact(tmp_path, shuffled(dataset), workers, stops=[7])
    assert "replaying" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "workers", "change", "gap"),
    [
        (stream(sets.ShuffledTensor), "alone", None, "dataset_rows_changed"),
        (stream(sets.Replay), "alone", sets.add_row, "dataset_rows_changed"),
        (stream(sets.Replay), "alone", sets.replace_row, "dataset_rows_changed"),
        (stream(sets.Replay), "alone", sets.raise_level, "dataset_level_changed"),
        (stream(sets.Shards), "alone", lambda loader, step: loader.dataset.files.append(step), "dataset_files_changed"),
        (shuffled(sets.Plain), "workers", sets.write_table, "dataset_table_changed"),
        (shuffled(sets.Lines), "alone", None, "dataset_file_changed"),
        (stream(sets.LineStream), "alone", None, "dataset_file_changed"),
        (sampled(sets.Curriculum, sets.Counting), "persistent", None, "workers_changed"),
    ],
)
def test_what_is_not_restored_is_a_named_gap(tmp_path, make, workers, change, gap):
    assert gaps_of(tmp_path, make, workers, change) == [gap]


def test_a_replay_under_a_gap_leaves_the_rows_as_they_were_saved(tmp_path):
    class Inbox(sets.Replay):
        def __iter__(self):
            while True:
                yield self.rows.pop(0) if len(self.rows) > 4 else -1

    def fill(loader, step):
        loader.dataset.rows += [step] * 3

    straight, _ = start(tmp_path / "straight", stream(Inbox), "alone", STEPS, fill)
    start(tmp_path / "resumed", stream(Inbox), "alone", 7, fill)
    assert start(tmp_path / "resumed", stream(Inbox), "alone", STEPS, fill)[0] == straight


def test_a_list_that_a_stream_and_training_both_rewrite_is_refused(tmp_path):
    def rename(loader, step):
        loader.dataset.files[0] = f"new{step}"

    start(tmp_path, stream(sets.Shards), "alone", 3, rename)
    with pytest.raises(savegame.StateMismatchError, match=r"dataset\.files did not come out as it was saved"):
        start(tmp_path, stream(sets.Shards), "alone", STEPS, rename)
    assert len(train(tmp_path, stream(sets.Shards)(), STEPS, skip=["batches"])[0]) == STEPS


class Feeder:
    def __init__(self, loader):
        self.batches = savegame.Batches(loader)

    def state_dict(self):
        return {"batches": self.batches.state_dict()}

    def load_state_dict(self, state):
        self.batches.load_state_dict(state["batches"])


@pytest.mark.parametrize("make", [shuffled(sets.Counting), stream(sets.Episodes)], ids=["indices", "stream"])
def test_inside_the_state_dict_of_another_object(tmp_path, make):
    def run(name, steps):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        feeder, seen = Feeder(make()), []
        with savegame.Checkpointer(tmp_path / name, {"feeder": feeder, "seen": seen}, total=steps) as ckpt:
            for step in range(ckpt.resume(), steps):
                seen.append([next(feeder.batches), noise()])
                ckpt.step(step + 1)
        assert ckpt.resumed is None or ckpt.resumed.exact, ckpt.resumed.inexact
        return seen

    run("resumed", 7)
    assert run("resumed", STEPS) == run("straight", STEPS)
