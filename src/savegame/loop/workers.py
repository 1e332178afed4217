"""Keeps the worker processes of vector environments alive through a signal to the whole job.

Ctrl-C, `kill -- -PGID` and SLURM signal every process. A worker that dies takes its simulator's state with it, and
breaks the step that has to finish before there can be a save.
"""

from __future__ import annotations

import functools
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from savegame import children
from savegame.children import inside

# Module, class, and the attribute with the parent's ends of the pipes. Each also has `processes`.
_POOLS = (
    ("gymnasium.vector.async_vector_env", "AsyncVectorEnv", "parent_pipes"),
    ("stable_baselines3.common.vec_env.subproc_vec_env", "SubprocVecEnv", "remotes"),
)
_shielded: tuple[int, ...] = ()
_constructors: dict[Any, Callable[..., None]] = {}  # the originals, while they are wrapped


def shield(signals: Iterable[int]) -> None:
    """Have the workers that exist, and those that are started from now on, ignore these signals and no others."""
    global _shielded
    signals = tuple(sorted(map(int, signals)))
    if signals == _shielded:
        return
    forget()
    _shielded = signals
    children.shield(signals)
    for module, name, pipes in _POOLS:
        if cls := getattr(sys.modules.get(module), name, None):
            if signals:
                _wrap_constructor(cls, pipes)
            for pool in _instances(cls):
                _tell(pool, pipes)


def forget() -> None:
    """Shield no new workers, and say nothing to the old ones: in a forked child they are not ours."""
    global _shielded
    _shielded = ()
    while _constructors:
        cls, original = _constructors.popitem()
        cls.__init__ = original


def _instances(cls: type) -> list[Any]:
    """Return every object of this class in the process.

    That includes those that are no items: an evaluation env with dead workers breaks the loop just as well.
    """
    if not sys.modules["multiprocessing"].active_children():
        return []
    return [found for found in gc.get_objects() if type.__subclasscheck__(cls, type(found))]  # runs no code of theirs


def _wrap_constructor(cls: Any, pipes: str) -> None:
    original = _constructors[cls] = cls.__init__

    @functools.wraps(original)
    def construct(pool: Any, *arguments: Any, **options: Any) -> None:
        original(pool, *arguments, **options)
        if _shielded:
            _tell(pool, pipes)

    cls.__init__ = construct


def _tell(pool: Any, pipes: str) -> None:
    """Tell each worker of a vector env which signals to ignore."""
    for process, pipe in zip(vars(pool).get("processes", ()), vars(pool).get(pipes, ()), strict=False):
        popen = getattr(process, "_popen", None)
        if pipe is None or popen is None or process._parent_pid != os.getpid():
            continue
        if signal.SIGTERM in _shielded:
            # `close(terminate=True)` and multiprocessing's exit handler send SIGTERM and then wait for ever.
            popen.terminate = popen.kill
        with suppress(OSError):  # closed, or dead already
            pipe.send(_Notice(_shielded))


class _Notice:
    """A message that takes effect as the worker unpickles it, and then stands for the next command in the pipe.

    The worker's loop never sees it and sends no reply, so it is safe while a step is under way.
    """

    def __init__(self, signals: tuple[int, ...]) -> None:
        self.signals = signals

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self.signals,)


_receiving = False


def _in_worker(signals: tuple[int, ...]) -> Any:
    """Shield this worker, and return the next real command from its pipe."""
    global _receiving
    inside.shield(None, signals)
    if _receiving:
        return _Notice
    pipe = sys._getframe(1).f_locals["self"]  # the caller is Connection.recv
    _receiving = True
    try:
        while (command := pipe.recv()) is _Notice:
            pass
    finally:
        _receiving = False
    return command
