"""Loaders that draw random numbers in every way, and a loop over them. As a script: DIRECTORY STOP CASE..."""

import itertools
import json
import os
import random
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import savegame

STEPS = 17  # an epoch has five batches
MODULE_RNG = np.random.default_rng(0)


def noise():
    return [random.gauss(0, 1), np.random.randn(), torch.rand(1).item()]


def as_list(samples):
    return [*samples, torch.rand(1).item()]


class Noisy(data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        worker = data.get_worker_info()
        return [int(index), *noise(), worker and worker.id, worker and worker.seed]


class OwnGenerators(Noisy):
    def __init__(self):
        own = random.Random(1)
        self.transforms = [lambda: own.random(), np.random.RandomState(2).rand]
        self.torch, self.late = torch.Generator().manual_seed(3), None

    def __getitem__(self, index):
        if self.late is None:
            self.late = np.random.Generator(np.random.Philox(torch.initial_seed()))
        drawn = [one() for one in self.transforms], torch.rand(1, generator=self.torch).item()
        return [index, *drawn, self.late.random(), MODULE_RNG.random()]


def seed_dataset(worker):
    info = data.get_worker_info()
    info.dataset.torch = torch.Generator().manual_seed(info.seed)


class Stream(data.IterableDataset):
    """Shuffles through a buffer, counts its passes, and gives the workers shares of different lengths."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        worker, buffer = data.get_worker_info(), []
        for index in range(14 if worker is None else (9, 5)[worker.id]):
            buffer.append([index, self.passes, *noise()])
            if len(buffer) > 3:
                yield buffer.pop(np.random.randint(4))
        yield from buffer
        noise()


class Jitter:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.default_rng(1)


class Wrapping(data.IterableDataset):
    def __init__(self):
        self.inner, self.jitter = data.ChainDataset([Stream()]), Jitter()

    def __iter__(self):
        return ([*sample, self.jitter.rng.random()] for sample in self.inner)


class InPlace(data.Sampler):
    def __init__(self):
        self.order, self.passes = list(range(14)), 0

    def __iter__(self):
        random.shuffle(self.order)
        self.passes += 1
        return iter([(index + self.passes) % 14 for index in self.order])


class Walk(data.Sampler):
    """Draws as it goes, between the draws of training, and never ends."""

    def __iter__(self):
        index = 0
        while True:
            index = (index + np.random.randint(5) + int(torch.randint(5, ()))) % 14
            yield index


class ReadsAhead(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held


def own():
    return torch.Generator().manual_seed(5)


def accelerated(**options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(Noisy(), 3, shuffle=True, **options), use_seedable_sampler=True)


def stateful(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Noisy(), 3, shuffle=True, **options)


WEIGHTS = range(1, 15)
KINDS = {
    "plain": lambda **o: DataLoader(Noisy(), 3, **o),
    "shuffled": lambda **o: DataLoader(Noisy(), 3, shuffle=True, **o),
    "generator": lambda **o: DataLoader(Noisy(), 3, shuffle=True, drop_last=True, generator=own(), **o),
    "weighted": lambda **o: DataLoader(Noisy(), 3, sampler=data.WeightedRandomSampler(WEIGHTS, 15), **o),
    "replacing": lambda **o: DataLoader(Noisy(), 9, sampler=data.RandomSampler(range(14), True, 70, own()), **o),
    "distributed": lambda **o: DataLoader(Noisy(), 2, sampler=data.DistributedSampler(range(14), 2, 1), **o),
    "in_place": lambda **o: DataLoader(Noisy(), 3, sampler=InPlace(), **o),
    "unbatched": lambda **o: DataLoader(Noisy(), None, sampler=InPlace(), **o),
    "one_batch": lambda **o: DataLoader(Noisy(), 14, shuffle=True, **o),
    "walk": lambda **o: DataLoader(Noisy(), batch_sampler=data.BatchSampler(Walk(), 3, False), **o),
    "own_generators": lambda **o: DataLoader(OwnGenerators(), 3, shuffle=True, worker_init_fn=seed_dataset, **o),
    "stream": lambda **o: DataLoader(Stream(), 3, **o),
    "wrapped_stream": lambda **o: DataLoader(Wrapping(), 3, **o),
    "subclass": lambda **o: ReadsAhead(Noisy(), 3, shuffle=True, **o),
    "accelerate": accelerated,
    "torchdata": stateful,
}
WORKERS = {
    "alone": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1},
    "three": {"num_workers": 3, "persistent_workers": True},
    "spawned": {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
}


def make(case, **options):
    """As at the start of a script."""
    global MODULE_RNG
    kind, workers = case.split("-")
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    MODULE_RNG = np.random.default_rng(0)
    return KINDS[kind](collate_fn=as_list, **{**WORKERS[workers], **options})


def bare(case, steps=STEPS):
    """What a loop without savegame sees. The noise stands for dropout."""
    loader, seen = make(case), []
    for epoch in itertools.count():
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            seen.append([epoch, batch, noise()])
            if len(seen) == steps:
                return seen


def train(directory, loader, steps=STEPS, after_step=None, options=None, **resume):
    batches, seen = savegame.Batches(loader), []
    options = {"every": None, "total": steps, **(options or {})}
    with savegame.Checkpointer(directory, {"batches": batches, "seen": seen}, **options) as ckpt:
        for step in range(ckpt.resume(**resume), steps):
            batch = next(batches)
            seen.append([batches.epoch, batch, noise()])
            if after_step:
                after_step(step + 1)
            ckpt.step(step + 1)
    return seen, ckpt.resumed


def main(directory, stop, *cases):
    """`stop` is a number of steps, after which the process is killed, or a signal for the whole job at step 7."""
    warnings.simplefilter("ignore")
    os.setpgid(0, 0)

    def preempt(step):
        if step == 7 and stop.startswith("SIG"):
            os.killpg(0, getattr(signal, stop))
            signal.sigtimedwait([signal.SIGALRM], 0.3)  # a step during which workers would die

    for case in cases:
        seen, resumed = train(Path(directory, case), make(case), int(stop) if stop.isdigit() else STEPS, preempt)
        Path(directory, f"{case}.json").write_text(json.dumps([seen, resumed and [resumed.step, resumed.exact]]))
    if int(stop) < STEPS:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
