"""A dataset's reader only caches columns and decoders, so a resume need not load earlier batches again to fill it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from lerobot.datasets.dataset_reader import BaseDatasetReader

from savegame import register

register(BaseDatasetReader, save=lambda reader: None, load=lambda reader, state: None)


def tell_workers(loader: Any) -> None:
    """Make the loader's workers import this module, which a spawned one would not."""
    loader.worker_init_fn = partial(_start, loader.worker_init_fn)


def _start(then: Callable[[int], None] | None, worker: int) -> None:
    if then is not None:
        then(worker)
