"""Loops over bare loaders. As a script: DIRECTORY STOP NAME..., where a name is LOOP-KIND-WORKERS."""

import json
import multiprocessing
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import savegame
from tests.batches import datasets
from tests.batches.loaders import WORKERS, Noisy, as_list, make, noise

STEPS = 13  # an epoch has five batches


def next_or_again(loader, batches):
    """Return a batch, and the iterator that gave it."""
    try:
        return next(batches), batches
    except StopIteration:
        batches = iter(loader)
        return next(batches), batches


def drawn(loader, steps, seen):
    batches = iter(loader)
    for step in steps:
        try:
            batch = next(batches)
        except StopIteration:
            if isinstance(loader.sampler, data.DistributedSampler):
                loader.sampler.set_epoch(step)
            batches = iter(loader)
            batch = None  # so that a save finds it unstarted
        seen.append([batch, noise()])


def peeked(loader, steps, seen):
    batches = iter(loader)
    next(batches)
    for _ in steps:
        batch, batches = next_or_again(loader, batches)
        seen.append([batch, noise()])


def enumerated(loader, steps, seen):
    """It leaves the second epoch early, and keeps a used-up iterator for two steps."""
    batches = None
    for step in steps:
        if step in (0, 7, 9):
            if isinstance(loader.sampler, data.DistributedSampler):
                loader.sampler.set_epoch(step)
            batches = enumerate(loader)
        seen.append([next(batches, None), noise()])


def zipped(loader, steps, seen):
    pairs = zip(loader, range(99), loader, strict=False)
    for step in steps:
        if step == 8:
            pairs = zip(loader, range(99), loader, strict=False)
        seen.append([next(pairs, None), noise()])


def in_closure(loader, steps, seen):
    batches = iter(loader)

    def sample():
        nonlocal batches
        batch, batches = next_or_again(loader, batches)
        return batch

    for _ in steps:
        seen.append([sample(), noise()])


class Sampling(torch.nn.Module):
    def __init__(self, loader):
        super().__init__()
        self.loader, self.batches = loader, iter(loader)

    def forward(self):
        batch, self.batches = next_or_again(self.loader, self.batches)
        return batch


def in_module(loader, steps, seen):
    module = Sampling(loader)
    for _ in steps:
        seen.append([module(), noise()])


class Agent:
    def __init__(self, loader):
        self.loader, self.batches, self.count = loader, iter(loader), 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def beside_state_dict(loader, steps, seen):
    agent = Agent(loader)
    for _ in steps:
        batch, agent.batches = next_or_again(agent.loader, agent.batches)
        seen.append([batch, noise()])


def in_method(loader, steps, seen):
    """Only a bound method holds the iterator."""
    sample = iter(loader).__next__
    for step in steps:
        seen.append([sample() if step % 3 == 0 else None, noise()])


def idle(loader, steps, seen):
    for _ in steps:
        seen.append([[batch, noise()] for batch in loader])


def idle_after_a_peek(loader, steps, seen):
    next(iter(loader))
    idle(loader, steps, seen)


def made(loader, steps, seen):
    """The loop makes loaders with the options of this one."""
    options = {"num_workers": loader.num_workers, "persistent_workers": loader.persistent_workers}
    loader = batches = None
    for step in steps:
        if step % 7 == 0:
            rows = data.TensorDataset(torch.randn(12), torch.arange(12))
            loader = DataLoader(rows, 3, shuffle=True, generator=torch.Generator().manual_seed(step), **options)
            batches = iter(loader)
        batch, batches = next_or_again(loader, batches)
        seen.append([[column.tolist() for column in batch], noise()])


def remade(loader, steps, seen):
    """Each pass makes a loader over the dataset of the start, which the next pass reads."""
    dataset, batches = loader.dataset, iter(())
    options = {"num_workers": loader.num_workers, "multiprocessing_context": "fork" if loader.num_workers else None}
    for step in steps:
        seen.append([next(batches, None), noise()])
        batches = iter(DataLoader(dataset, 2 + step % 2, shuffle=True, collate_fn=lambda rows: rows[::-1], **options))


def mutated(loader, steps, seen, change):
    batches = iter(())
    for step in steps:
        batch, batches = next_or_again(loader, batches)
        change(loader, step)
        seen.append([batch, noise()])


class Growing(datasets.Plain):
    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return [index, self.rows[index]]


class Endless(data.IterableDataset):
    def __init__(self):
        self.rows, self.rng = [0.0], np.random.default_rng(1)

    def __iter__(self):
        while True:
            row = random.choice(self.rows)
            yield [row, self.rng.random(), *noise()]


class Remembering(Endless):
    def __iter__(self):
        while True:
            self.rows.append(self.rng.random() + getattr(data.get_worker_info(), "seed", 0) % 7)
            yield [random.choice(self.rows), *noise()]


def leave_alone(loader, step):
    pass


LOOPS = {
    loop.__name__: loop
    for loop in (
        drawn,
        peeked,
        enumerated,
        zipped,
        in_closure,
        in_module,
        beside_state_dict,
        in_method,
        idle,
        idle_after_a_peek,
        made,
        remade,
    )
}
MUTATED = {
    "level": (datasets.Plain, datasets.raise_level),
    "row": (datasets.Plain, datasets.replace_row),
    "table": (datasets.Plain, datasets.write_table),
    "growing": (Growing, datasets.add_row),
    "counting": (datasets.Counting, leave_alone),
    "file": (datasets.LazyFile, leave_alone),
    "lines": (datasets.Lines, leave_alone),
    "shards": (datasets.Shards, leave_alone),
    "episodes": (datasets.Episodes, leave_alone),
    "cursor": (datasets.Cursor, leave_alone),
    "replay": (datasets.Replay, datasets.add_row),
    "endless": (Endless, datasets.add_row),
    "remembering": (Remembering, leave_alone),
    "reweighed": (Noisy, datasets.reweigh),
}


def run(name, steps):
    """Return what the loop has seen, once it is through `steps` or stopped."""
    loop, kind, workers = name.split("-")
    seen = []
    if loop != "mutated":
        LOOPS[loop](make(f"{kind}-{workers}"), steps, seen)
        return seen
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    dataset, change = MUTATED[kind]
    options = {} if issubclass(dataset, data.IterableDataset) else {"shuffle": True}
    options = {"sampler": data.WeightedRandomSampler([1.0] * 14, 14)} if kind == "reweighed" else options
    mutated(DataLoader(dataset(), 3, collate_fn=as_list, **options, **WORKERS[workers]), steps, seen, change)
    return seen


def straight(name):
    return json.loads(json.dumps(run(name, range(STEPS))))


def main(directory, stop, *names):
    """Run each up to step `stop`. Write what it saw, and the gaps of its resume."""
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork")
    for name in names:
        steps = savegame.resumable(range(int(stop)), Path(directory, name), every=1, total=None)
        seen = run(name, steps)
        gaps = steps.resumed and steps.resumed.inexact
        Path(directory, f"{name}.json").write_text(json.dumps([seen, gaps]))


if __name__ == "__main__":
    main(*sys.argv[1:])
