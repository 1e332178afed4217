"""Runs a script as Python would, with its training loops made resumable. `savegame run` puts it into the command.

The files stay as they are: the loops are hooked in the syntax tree. A hooked loop that starts while no other is being
saved is a *phase* of the run. The code for saving is imported only then, so the script's own imports come first.
"""

from __future__ import annotations

import builtins
import collections
import functools
import gc
import importlib.machinery
import itertools
import json
import os
import runpy
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from savegame.discovery import candidates, jobs, rewriting, sources
from savegame.discovery.candidates import Candidate
from savegame.discovery.orders import HOOK, VARIABLE, Orders
from savegame.discovery.rewriting import WHILE, IdleHook
from savegame.discovery.sources import Source
from savegame.errors import SavegameError
from savegame.format.names import printable
from savegame.policy import spelling

TEXTS: dict[str, str] = {}  # of each file that was rewritten, by the path in its code objects
# What these modules call is being traced, is a callback of compiled code, or is part of a save.
_NO_CALLERS_OF_PHASES = ("jax.", "torch._dynamo.", "savegame.checkpointer")
_MOST_LOOKS = 5  # at the live objects of a loop that is called again and again in one way. A look takes milliseconds.


class _Hook:
    """Stands in the head of each loop that may be a phase."""

    def __init__(self, orders: Orders, loops: list[Candidate]) -> None:
        self.orders, self.loops = orders, loops
        self.phases = collections.Counter[str]()  # how many have started, by directory
        self.has_returned: list[Any] = []  # what the function of the loop that has just ended is to return
        self._pid = os.getpid()
        self._declined = collections.Counter[object]()  # by the calls that led to a loop, and its variables' classes
        self._running: weakref.ref[Iterator[Any]] | None = None  # a `for` drops its iterator as the loop is left

    def __call__(self, number: int, iterable: Iterable[Any] = WHILE) -> Iterable[Any]:
        is_free = self._running is None and not _is_compiling()
        if not is_free or not self._is_phase(self.loops[number], sys._getframe(1)):
            return itertools.repeat(None) if iterable is WHILE else iterable
        items = itertools.count() if iterable is WHILE else iterable
        passes = self._start(self.loops[number], sys._getframe(1), items)
        self._running = weakref.ref(passes, self._end)
        return passes

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleHook, ()

    def take_result(self) -> Any:
        return self.has_returned.pop()

    def _end(self, _: object) -> None:
        self._running = None

    def _is_phase(self, loop: Candidate, frame: types.FrameType) -> bool:
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return False
        stack = list(_frames_from(frame))
        if any(str(one.f_globals.get("__name__")).startswith(_NO_CALLERS_OF_PHASES) for one in stack):
            return False
        if not loop.wanted:
            return True
        calls = frozenset((id(one.f_code), one.f_lasti) for one in stack)
        situation = (calls, frozenset(map(id, map(type, frame.f_locals.values()))))
        if self._declined[situation] >= _MOST_LOOKS:
            return False
        with _without_collecting():
            from savegame.discovery import confirming

        if confirming.leads_to(loop.wanted, frame, loop.node, loop.searched):
            return True
        self._declined[situation] += 1
        return False

    def _start(self, loop: Candidate, frame: types.FrameType, items: Iterable[Any]) -> Iterator[Any]:
        with _without_collecting():
            from savegame.discovery import syntax
            from savegame.discovery.looping import Resumable
            from savegame.state.frames import sources as texts

        orders, directory = self.orders, jobs.directory_for(self.orders.directory)
        self.phases[directory] += 1
        count = self.phases[directory]
        _say(f"the loop is {loop}" if count == 1 else f"the loop of phase {count} is {loop}")
        described = syntax.describe(loop.source.tree, loop.node)
        if orders.dry_run:
            from savegame.discovery import preview

            print(preview.describe(frame, described, items, orders.exclude))
            print(preview.other_loops([one for one in self.loops if one is not loop]), end="")
            raise SystemExit(0)
        texts.rewritten = TEXTS
        resumable = Resumable(items, directory, None, orders.exclude, orders.options)
        return resumable.run_in(frame, described, self.has_returned)


class _Importer:
    """Has the files with hooked loops compiled from the trees that the search has parsed."""

    def __init__(self, hook: _Hook) -> None:
        self.hook = hook
        self._sources = {str(loop.source.path): loop.source for loop in hook.loops}
        self._names = {name for path in map(Path, self._sources) for name in (path.stem, path.parent.name)}

    def source_of(self, file: str) -> Source | None:
        return self._sources.get(os.path.realpath(file))

    def compile(self, source: Source, file: str) -> types.CodeType:
        numbers = {loop.node: number for number, loop in enumerate(self.hook.loops) if loop.source is source}
        TEXTS[file] = source.text
        return rewriting.compile_with_hooks(source.tree, numbers, file)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name.rpartition(".")[2] not in self._names:
            return None
        finders = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.origin and (source := self.source_of(spec.origin)):
            spec.loader = _Loader(name, spec.origin, self, source)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, importer: _Importer, source: Source) -> None:
        super().__init__(name, path)
        self._compile = functools.partial(importer.compile, source, path)

    def get_code(self, fullname: str) -> types.CodeType:
        """Neither reads nor writes cached bytecode."""
        return self._compile()


def _is_compiling() -> bool:
    """Return True while `torch.compile` traces the hook, which it cannot do past a look at the frames."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and hasattr(compiler, "is_compiling") and bool(compiler.is_compiling())


def _frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Parsing and importing make many objects and no garbage, and each collection would go through all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(printable(f"savegame: {text}"), file=sys.stderr, flush=True)


def _file_of_module(name: str) -> Path:
    files = sources.Files(Path.cwd() / "__main__.py")
    file, rest = next(files.modules_in(sources.Dotted((*name.split("."), "__main__"))), (None, ()))
    if file is None or len(rest) > 1:
        raise SavegameError(f"Cannot search the module {name}. Check its name, or name its loop with --loop FILE:LINE.")
    return file


def _find_loops(orders: Orders, script: str) -> tuple[list[Candidate], Source | None]:
    """Also return the script, if it had to be parsed."""
    try:
        if orders.loops:
            return candidates.named(orders.loops), None
        source = sources.read(_file_of_module(script) if orders.is_module else Path(script).absolute())
        return candidates.find(source), source
    except SyntaxError as error:
        raise SavegameError(f"{error.filename}:{error.lineno} is not valid Python: {error.msg}") from error


def _run_script(importer: _Importer, parsed: Source | None) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if importer.hook.orders.is_module:
        runpy.run_module(sys.argv[0], {HOOK: importer.hook}, run_name="__main__", alter_sys=True)
        return
    file = os.path.abspath(sys.argv[0])
    vars(main).update(__file__=file, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", file))
    vars(main)[HOOK] = importer.hook  # cloudpickle takes a function's globals along, and not its builtins
    if source := importer.source_of(file):
        code = importer.compile(source, file)
    else:
        code = compile(parsed.tree if parsed else Path(file).read_bytes(), file, "exec", dont_inherit=True)
    exec(code, vars(main))


def main() -> None:
    orders = Orders(**json.loads(os.environ.pop(VARIABLE)))
    sys.argv = sys.argv[1:]
    if not orders.is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    try:
        with _without_collecting():
            loops, script = _find_loops(orders, sys.argv[0])
    except (SavegameError, OSError) as error:
        raise SystemExit(printable(f"Error: {error}", keep="\n")) from None
    hook = _Hook(orders, loops)
    setattr(builtins, HOOK, hook)
    spelling.command = "run"
    sys.meta_path.insert(0, importer := _Importer(hook))
    try:
        _run_script(importer, script)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_globals.get("__spec__") in (__spec__, runpy.__spec__):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        raise SystemExit(1) from None
    if not hook.phases:
        listed = "".join(f"\n  {loop}" for loop in loops)
        message = f"savegame: nothing was saved, since none of these loops trained in the script's main thread:{listed}"
        print(printable(f"{message}\nName the loop with --loop FILE:LINE.", keep="\n"), file=sys.stderr)


if __name__ == "__main__":
    importlib.import_module("savegame.discovery.launch").main()  # the script takes the name `__main__` from this copy
