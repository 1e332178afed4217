"""Datasets, collate functions and samplers that have state, and ways in which training changes them."""

import collections
import functools
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils import data


class Plain(data.Dataset):
    def __init__(self):
        self.level, self.rows, self.table = 0, [float(index) for index in range(14)], np.arange(14.0)

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return [self.level, self.rows[index], float(self.table[index]), random.random()]


class Counting(Plain):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return [*super().__getitem__(index), self.reads]


class Visits(Plain):
    def __getitem__(self, index):
        self.table[index % 3] += 1
        return super().__getitem__(index)


class Cached(Plain):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = np.full(3, index)
        return [*super().__getitem__(index), self.cache[index].tolist()]


class Vocabulary(Cached):
    """It looks like a cache, and is none."""

    def __getitem__(self, index):
        return self.cache.setdefault(index, len(self.cache))


class Memoised(Plain):
    def __init__(self):
        super().__init__()
        self.load = functools.lru_cache(8)(lambda index: index * 2)

    def __getitem__(self, index):
        return self.load(index)


class LazyFile(Plain):
    file = None

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(__file__, "rb")
        self.file.seek(index)
        return self.file.read(1)[0]


class LazyHdf5(Plain):
    def __init__(self, path):
        self.path, self.file = path, None

    def __getitem__(self, index):
        import h5py

        if self.file is None:
            self.file = h5py.File(self.path)
        return float(self.file["rows"][index])


class LazyShards(Plain):
    def __init__(self, path):
        self.path, self.files = path, {}

    def __getitem__(self, index):
        import h5py

        if index % 3 not in self.files:
            self.files[index % 3] = h5py.File(self.path)
        return float(self.files[index % 3]["rows"][index])


class Lines(Plain):
    def __init__(self):
        self.file = open(__file__)

    def __getitem__(self, index):
        return self.file.readline()


class LineStream(data.IterableDataset):
    def __init__(self):
        self.file = open(__file__)

    def __iter__(self):
        return (next(self.file) for _ in range(14))


class ManyGenerators(Plain):
    def __init__(self):
        self.generators = [np.random.default_rng(seed) for seed in range(100)]

    def __getitem__(self, index):
        return self.generators[-index % 3].random()


class Reshuffled(Plain):
    def set_epoch(self, epoch):
        self.level = epoch
        random.shuffle(self.rows)


class ReshuffledArray(Plain):
    def set_epoch(self, epoch):
        np.random.shuffle(self.table)


def counting_collate():
    calls = collections.Counter()

    def collate(samples):
        calls["all"] += 1
        return [*samples, calls["all"]]

    return collate


class Curriculum(data.Sampler):
    """Its state lies deeper than its own attributes."""

    def __init__(self):
        self.progress = Plain()

    def __iter__(self):
        self.progress.level += 1
        return iter([(index * self.progress.level) % 14 for index in range(14)])


class Shards(data.IterableDataset):
    def __init__(self):
        self.files = [Path(f"shard{number}") for number in range(14)]

    def __iter__(self):
        random.shuffle(self.files)
        return map(str, self.files)


class Episodes(data.IterableDataset):
    def __init__(self):
        self.episodes, self.given, self.cache = [np.full(2, number) for number in range(7)], 0, {}

    def __iter__(self):
        random.shuffle(self.episodes)
        self.order = np.random.permutation(2)
        for episode in self.episodes:
            for row in self.order:
                self.given += 1
                yield [self.cache.setdefault(int(episode[row]), len(self.cache)), int(row), self.given]


class Cursor(data.IterableDataset):
    def __init__(self):
        self.at, self.buffer, self.generators = 0, [], ManyGenerators()

    def __iter__(self):
        return self

    def __next__(self):
        while len(self.buffer) < 4:
            self.buffer.append([self.at, self.generators[self.at]])
            self.at += 1
        return self.buffer.pop(random.randrange(4))


class ShuffledTensor(data.IterableDataset):
    def __init__(self):
        self.rows = torch.arange(14)

    def __iter__(self):
        self.rows[:] = self.rows[torch.randperm(14)]
        return map(int, self.rows)


class Replay(data.IterableDataset):
    def __init__(self):
        self.rows, self.level = [0.0], 0

    def __iter__(self):
        held = []
        for _ in range(14):
            held.append(random.choice(self.rows) + self.level)
            yield random.choice(held)


def raise_level(loader, step):
    loader.dataset.level += 1


def replace_row(loader, step):
    loader.dataset.rows[step % len(loader.dataset.rows)] += 0.5


def add_row(loader, step):
    loader.dataset.rows.append(float(step))


def replace_table(loader, step):
    loader.dataset.table = loader.dataset.table + 1


def write_table(loader, step):
    loader.dataset.table += 1


def write_table_between_epochs(loader, step):
    loader.dataset.table += step % 5 == 0


def reweigh(loader, step):
    loader.sampler.weights[step % 14] *= 20
