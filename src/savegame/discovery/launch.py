"""Runs a script as Python would, with its training loop made resumable. `savegame run` puts it into the command.

The file stays as it is: the loop is changed in the syntax tree, so line numbers hold.
"""

from __future__ import annotations

import ast
import builtins
import importlib.machinery
import itertools
import json
import os
import runpy
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from savegame.discovery import candidates, preview, syntax
from savegame.discovery.iterables import Items
from savegame.discovery.looping import Resumable
from savegame.discovery.orders import HOOK, VARIABLE, Orders
from savegame.discovery.variables import Variables
from savegame.errors import SavegameError
from savegame.policy import spelling


@dataclass
class _Hook:
    """Stands in the loop's head."""

    orders: Orders
    loop: syntax.Loop | None = None
    was_called: bool = False

    def __call__(self, iterable: Iterable[Any] | None = None) -> Iterator[Any]:
        assert self.loop
        if self.was_called:  # it would find the first one's run finished, and take that for its own
            raise SavegameError(
                f"The loop at {self.orders.file}:{self.orders.line} starts a second time, and a directory holds one "
                "run. Choose the loop around it with --loop, or give each its directory with savegame.resumable()."
            )
        self.was_called = True
        frame, orders = sys._getframe(1), self.orders
        items = itertools.count() if iterable is None else iterable
        resumable = Resumable(items, orders.directory, None, orders.exclude, orders.options)
        if orders.dry_run:
            print(preview.describe(Variables(frame, self.loop, None, tuple(orders.exclude), Items(items).changeable())))
            raise SystemExit(0)
        return resumable.run_in(frame, self.loop)

    def compile(self, file: str) -> types.CodeType:
        tree = candidates.parse(Path(file))
        node = candidates.loop_at(tree, self.orders.line)
        if node is None:
            raise SavegameError(f"{file} has changed: no loop begins at line {self.orders.line}. Start again.")
        self.loop = syntax.describe(tree, node)
        _rewrite(tree, node)
        return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)

    def is_for(self, file: str | None) -> bool:
        return file is not None and os.path.realpath(file) == self.orders.file

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name.rpartition(".")[2] not in (Path(self.orders.file).stem, Path(self.orders.file).parent.name):
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and spec.origin and self.is_for(spec.origin):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        """Neither reads nor writes cached bytecode."""
        hook: _Hook = getattr(builtins, HOOK)
        return hook.compile(self.path)


def _rewrite(tree: ast.Module, loop: ast.For | ast.While) -> None:
    """Put the hook into the loop's head. A `while` becomes a `for`."""
    hook = ast.Name(HOOK, ast.Load())
    if isinstance(loop, ast.For):
        loop.iter = ast.copy_location(ast.Call(hook, [loop.iter], []), loop.iter)
        return
    leave = ast.If(ast.UnaryOp(ast.Not(), loop.test), [ast.Break()], [])
    target = ast.Name("__savegame_pass__", ast.Store())
    fields = (value for node in ast.walk(tree) for _, value in ast.iter_fields(node))
    block = next(value for value in fields if isinstance(value, list) and loop in value)
    block[block.index(loop)] = ast.copy_location(ast.For(target, ast.Call(hook, [], []), [leave, *loop.body], []), loop)


def _run_script(hook: _Hook, arguments: list[str]) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if hook.orders.is_module:
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        return
    file = os.path.abspath(arguments[0])
    sys.argv = arguments
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    vars(main).update(__file__=file, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", file))
    code = (
        hook.compile(file) if hook.is_for(file) else compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    )
    exec(code, vars(main))


def main() -> None:
    hook = _Hook(Orders(**json.loads(os.environ.pop(VARIABLE))))
    setattr(builtins, HOOK, hook)
    spelling.command = "run"
    sys.meta_path.insert(0, hook)
    try:
        _run_script(hook, sys.argv[1:])
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_globals.get("__spec__") in (__spec__, runpy.__spec__):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        raise SystemExit(1) from None
    if not hook.was_called:
        where = f"{hook.orders.file}:{hook.orders.line}"
        print(f"savegame: the loop at {where} never ran in this process, so nothing was saved", file=sys.stderr)


if __name__ == "__main__":
    main()
