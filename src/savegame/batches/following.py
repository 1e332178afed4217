"""Has every DataLoader hand out an iterator that a run can save."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from savegame.batches import bare
from savegame.batches.workers import is_copy

_MODULE = "torch.utils.data.dataloader"


class _Switch:
    """Replaces `DataLoader._get_iterator`. Until torch is imported, it waits for that as a finder of modules."""

    def __init__(self) -> None:
        self.users = 0
        self._undo, self._is_finding = ExitStack(), False

    def turn_on(self) -> None:
        if _MODULE in sys.modules:
            self._replace(sys.modules[_MODULE].DataLoader)
            bare.adopt_all(sys.modules[_MODULE])
        else:
            sys.meta_path.insert(0, self)
            self._undo.callback(self._stop_waiting)

    def turn_off(self) -> None:
        self._undo.close()

    def _stop_waiting(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def _replace(self, cls: Any) -> None:
        torchs, process = cls._get_iterator, os.getpid()

        def _get_iterator(loader: Any) -> Any:
            is_followed = os.getpid() == process and not is_copy(loader) and bare.can_follow(loader)
            return bare.LoaderIterator.over(loader) if is_followed else torchs(loader)

        cls._get_iterator = _get_iterator
        self._undo.callback(setattr, cls, "_get_iterator", torchs)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != _MODULE or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        execute = spec.loader.exec_module

        def execute_and_replace(module: Any) -> None:
            del spec.loader.exec_module
            execute(module)
            self._replace(module.DataLoader)

        spec.loader.exec_module = execute_and_replace
        return spec


_switch = _Switch()


@contextmanager
def following_loaders() -> Iterator[None]:
    """Make the iterators of torch's DataLoaders values that a run can save and build, those that exist included.

    Enter it before the run's start. It may be nested, and does not import torch. The iterators outlast it.
    """
    _switch.users += 1
    try:
        if _switch.users == 1:
            _switch.turn_on()
        yield
    finally:
        _switch.users -= 1
        if not _switch.users:
            _switch.turn_off()
