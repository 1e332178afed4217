"""Stand-ins for LeRobot's loaders that give the same batches, and continue where they were saved."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from accelerate import PartialState
from accelerate.utils import send_to_device

from savegame import Batches, StateMismatchError, inexact
from savegame.integrations.lerobot import _readers


class Passes:
    """In place of a loader that accelerate has prepared. Iterating gives the rest of the epoch.

    `Batches` reads the torch loader inside, where it can skip by index. accelerate loads each batch before it hands out
    the one before. Without workers, that decides which random numbers augmentation gets, so this does the same.
    """

    checks_its_settings = True

    def __init__(self, prepared: Any, cfg: Any) -> None:
        _readers.tell_workers(prepared.base_dataloader)
        self._prepared, self._cfg = prepared, cfg
        self._batches = Batches(prepared.base_dataloader)
        self._given = 0  # in this epoch
        self._ahead: Any = None

    def __iter__(self) -> Iterator[Any]:
        length = len(self._prepared)
        for position in range(self._given + 1, length + 1):
            batch = next(self._batches) if self._ahead is None else self._ahead
            self._ahead = next(self._batches) if position < length and not self._prepared.num_workers else None
            self._given = position % length
            yield send_to_device(batch, self._prepared.device)

    def endless(self) -> Iterator[Any]:
        while True:
            yield from self

    def _settings(self) -> dict[str, Any]:
        return _settings(self._cfg, self._prepared, len(self._prepared.dataset))

    def state_dict(self) -> dict[str, Any]:
        return {
            "loader": self._batches.state_dict(),
            "given": self._given,
            "ahead": self._ahead,
            "settings": self._settings(),
            "processes": PartialState().num_processes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _check_unchanged(state["settings"], self._settings())
        self._batches.load_state_dict(state["loader"])
        if state["processes"] == PartialState().num_processes:  # otherwise Batches begins the epoch again
            self._given, self._ahead = state["given"], state["ahead"]


class Stream:
    """In place of the loader of a streaming dataset, which can seek to a sample by itself."""

    checks_its_settings = True

    def __init__(self, live: SimpleNamespace) -> None:
        self._cfg, self._loader = live.cfg, live.dataloader
        self._given = 0

    def endless(self) -> Iterator[Any]:
        dataset, batch_size = self._loader.dataset, self._cfg.batch_size
        if self._given:
            dataset.load_state_dict({"epoch": 0, "offset": self._given * batch_size, "batch_size": batch_size})
        dataset.set_epoch = None  # the stream is one endless epoch, and a call from Batches would rewind it
        for batch in Batches(self._loader):  # whose workers outlive a signal
            self._given += 1
            yield batch

    def _settings(self) -> dict[str, Any]:
        settings = _settings(self._cfg, self._loader, self._loader.dataset.num_frames)
        return {**settings, "the number of processes": PartialState().num_processes}

    def state_dict(self) -> dict[str, Any]:
        gaps = {
            "augmentation_in_workers": self._loader.num_workers and self._loader.dataset.image_transforms is not None,
            "no_seed": self._cfg.seed is None,  # a new iterator then draws from the global generator
        }
        named = {name: inexact(None) for name, applies in gaps.items() if applies}
        return {"given": self._given, "settings": self._settings(), **named}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _check_unchanged(state["settings"], self._settings())
        self._given = state["given"]


def _settings(cfg: Any, loader: Any, frames: int) -> dict[str, Any]:
    return {
        "--seed": cfg.seed,
        "--batch_size": cfg.batch_size,
        "--num_workers": loader.num_workers,
        "the number of frames": frames,
    }


def _check_unchanged(saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    if saved.keys() != live.keys():
        changes = ["--dataset.streaming was different"]
    else:
        changes = [f"{name} was {saved[name]} and is {live[name]}" for name in live if saved[name] != live[name]]
    if changes:
        raise StateMismatchError(
            f"The data cannot continue where it was saved: {', '.join(changes)}. Undo that, or add "
            "--savegame.skip=[batches,eval_batches] for one start, which reads the data from its beginning."
        )
