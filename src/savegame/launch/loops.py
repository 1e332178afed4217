"""Makes a script's training loops resumable.

The loops are hooked in the syntax tree. A hooked loop that starts while nothing else is being saved is a *phase* of
the run.
"""

from __future__ import annotations

import collections
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from savegame.discovery.candidates import Candidate
from savegame.discovery.orders import Orders
from savegame.discovery.rewriting import WHILE, IdleHook
from savegame.launch.importer import TEXTS
from savegame.launch.stages import Stages, say

# What these modules call is being traced, is a callback of compiled code, or is part of a save.
_NO_CALLERS_OF_PHASES = ("jax.", "torch._dynamo.", "savegame.checkpointer")
_MOST_LOOKS = 5  # at the live objects of a loop that is called again and again in one way. A look takes milliseconds.


class LoopHook:
    """Stands in the head of each loop that may be a phase."""

    def __init__(self, orders: Orders, loops: list[Candidate], stages: Stages) -> None:
        self.has_returned: list[Any] = []  # what the function of the loop that has just ended is to return
        self._orders, self._loops, self._stages = orders, loops, stages
        self._directories: dict[str, str] = {}  # of the loops' stage, by job
        self._phases = collections.Counter[str]()  # how many have started, by job
        self._declined = collections.Counter[object]()  # by the calls that led to a loop, and its variables' classes
        self._running: weakref.ref[Iterator[Any]] | None = None  # a `for` drops its iterator as the loop is left

    def __call__(self, number: int, iterable: Iterable[Any] = WHILE) -> Iterable[Any]:
        is_free = not self._stages.is_training and not _is_compiling() and self._stages.can_begin()
        if not is_free or not self._is_phase(self._loops[number], sys._getframe(1)):
            return itertools.repeat(None) if iterable is WHILE else iterable
        items = itertools.count() if iterable is WHILE else iterable
        passes = self._start(self._loops[number], sys._getframe(1), items)
        self._running, self._stages.is_training = weakref.ref(passes, self._end), True
        return passes

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleHook, ()

    def take_result(self) -> Any:
        return self.has_returned.pop()

    def _end(self, _: object) -> None:
        self._running, self._stages.is_training = None, False

    def _is_phase(self, loop: Candidate, frame: types.FrameType) -> bool:
        stack = list(_frames_from(frame))
        if any(str(caller.f_globals.get("__name__")).startswith(_NO_CALLERS_OF_PHASES) for caller in stack):
            return False
        if not loop.wanted:
            return True
        calls = frozenset((id(caller.f_code), caller.f_lasti) for caller in stack)
        situation = (calls, frozenset(map(id, map(type, frame.f_locals.values()))))
        if self._declined[situation] >= _MOST_LOOKS:
            return False
        with without_collecting():
            from savegame.discovery import confirming

        if confirming.leads_to(loop.wanted, frame, loop.node, loop.searched):
            return True
        self._declined[situation] += 1
        return False

    def _start(self, loop: Candidate, frame: types.FrameType, items: Iterable[Any]) -> Iterator[Any]:
        with without_collecting():
            from savegame.discovery import syntax
            from savegame.discovery.looping import Resumable
            from savegame.state.frames import sources as texts

        orders, job = self._orders, self._stages.job()
        if job not in self._directories:
            self._directories[job] = self._stages.begin()
        self._phases[job] += 1
        count = self._phases[job]
        say(f"the loop is {loop}" if count == 1 else f"the loop of phase {count} is {loop}")
        described = syntax.describe(loop.source.tree, loop.node)
        if orders.dry_run:
            from savegame.discovery import preview

            print(preview.describe(frame, described, items, orders.exclude))
            print(preview.other_loops([other for other in self._loops if other is not loop]), end="")
            raise SystemExit(0)
        texts.rewritten = TEXTS
        resumable = Resumable(items, self._directories[job], None, orders.exclude, orders.options)
        return resumable.run_in(frame, described, self.has_returned)


def _is_compiling() -> bool:
    """Return True while `torch.compile` traces the hook, which it cannot do past a look at the frames."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and hasattr(compiler, "is_compiling") and bool(compiler.is_compiling())


def _frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the collector. Parsing and importing make many objects, and each collection would go through torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
