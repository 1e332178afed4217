"""Replay buffers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    RoundRobinWriter,
    TensorDictMaxValueWriter,
    TensorDictRoundRobinWriter,
    TensorStorage,
)

from savegame import Checkpoint, Ring, SavegameError, StateMismatchError
from savegame.integrations import Written, clear_unwritten, require, shadowed
from savegame.integrations.torchrl._tensordicts import pack, unpack

FRAMEWORK = "torchrl"

_STOCK_STORAGES = (TensorStorage, LazyTensorStorage, LazyMemmapStorage)
_ROUND_ROBIN = (RoundRobinWriter, TensorDictRoundRobinWriter)


class ReplayItem:
    """A replay buffer. The rows of a stock storage are saved in place, and the rest through its `state_dict`."""

    def __init__(self, buffer: Any, *, ring: bool) -> None:
        require(buffer, "storage", "writer", "state_dict", framework=FRAMEWORK)
        self.buffer = buffer
        self._storage = buffer.storage
        self._in_arrays = type(self._storage) in _STOCK_STORAGES
        self._in_list = type(self._storage) in (ListStorage, LazyStackStorage)
        if self._in_arrays or self._in_list:
            needed = ("initialized", "_len") if self._in_arrays else ()
            require(self._storage, "_storage", "_bump_mutation_revision", *needed, framework=FRAMEWORK)
        if isinstance(self._storage, LazyTensorStorage):
            require(self._storage, "_init", framework=FRAMEWORK)
        self._written = None
        self._count = -1
        self._cleared = type(self._storage) is not LazyTensorStorage or self._storage.ndim != 1
        if ring and self._in_arrays and type(buffer.writer) in _ROUND_ROBIN:
            require(buffer.writer, "_cursor", "_write_count", framework=FRAMEWORK)
            self._written = Written(self._measure)

    def item(self) -> Any:
        return self if self._written is None else Ring(self, "rows", written=self._written)

    def _measure(self) -> tuple[int, int, int]:
        writer = self.buffer.writer
        if not self._storage.initialized:
            return 0, 1, 0
        return writer._cursor, len(self._storage._storage), writer._write_count

    def after_batch(self) -> None:
        """Count all rows as changed if the writer's count has not grown, since `empty()` may have reset it."""
        if self._written is not None and self._storage.initialized:
            before, self._count = self._count, int(self.buffer.writer._write_count)
            if self._count <= before:
                self._written.distrust()

    def state_dict(self) -> Any:
        with self._writer_completed():
            return self._state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._writer_completed():
            self._load(unpack(state))

    @contextmanager
    def _writer_completed(self) -> Iterator[None]:
        """Give a TensorDictMaxValueWriter a `state_dict` and its loader within this block. Its own only raise."""
        writer, names = self.buffer.writer, ("_cursor", "_write_count", "_current_top_values")
        if type(writer).state_dict is not TensorDictMaxValueWriter.state_dict:
            yield
            return
        require(writer, *names, framework=FRAMEWORK)

        def load(state: dict[str, Any]) -> None:
            for name in names:
                setattr(writer, name, state[name])

        with shadowed(writer, "state_dict", lambda: {name: getattr(writer, name) for name in names}):
            with shadowed(writer, "load_state_dict", load):
                yield

    def _state(self) -> Any:
        if self._in_arrays and not self._storage.initialized:
            self.buffer.state_dict()  # a part that cannot give its state should fail now, and not at the first save
            return {}  # no arrays at all, or a Ring would miss its own among them
        if not (self._in_arrays or self._in_list):
            return {"buffer": pack(self.buffer.state_dict())}
        if not self._cleared:
            clear_unwritten(self._storage._storage, self._storage._len)
            self._cleared = True
        with shadowed(self._storage, "state_dict", dict):
            state = {"buffer": self.buffer.state_dict(), "rows": self._storage._storage}
        if self._in_arrays:
            state.update(length=self._storage._len, example=state["rows"][0].clone())
        return pack(state)

    def _load(self, state: dict[str, Any]) -> None:
        if "rows" in state:
            # A storage's own loader copies the rows twice, moves a memory map out of scratch_dir, and forgets devices.
            self._load_rows(state)
            with shadowed(self._storage, "load_state_dict", lambda _: None):
                self.buffer.load_state_dict(state["buffer"])
        elif state:
            self.buffer.load_state_dict(state["buffer"])

    def _load_rows(self, state: dict[str, Any]) -> None:
        storage, saved = self._storage, state["rows"]
        if self._in_list:
            storage._storage = saved
        else:
            self._allocate(state["example"])
            live = storage._storage
            if saved.shape != live.shape:
                raise StateMismatchError(
                    f"The replay buffer was saved with the shape {tuple(saved.shape)}, and now has {tuple(live.shape)}."
                )
            live.update_(saved) if isinstance(live, TensorDictBase) else live.copy_(saved)
            storage._len = state["length"]
        storage._bump_mutation_revision()

    def allocate_like(self, checkpoint: Checkpoint, name: str) -> None:
        """Give a lazy storage its arrays, so that a restore reads straight into them and not into a second copy."""
        if self._in_arrays and not self._storage.initialized:
            with suppress(SavegameError):  # it was empty, or is damaged, which the restore will report
                self._allocate(unpack(checkpoint.load(f"{name}.example")))

    def _allocate(self, row: torch.Tensor | TensorDictBase) -> None:
        if not self._storage.initialized:
            if isinstance(self._storage, LazyMemmapStorage):
                self._storage.existsok = True  # the killed run has left its files in scratch_dir
            self._storage._init(row)
