"""Runs a script as Python would, with its training made resumable. `savegame run` puts this into the command."""

from __future__ import annotations

import builtins
import importlib.machinery
import json
import os
import runpy
import sys
import types
from pathlib import Path

from savegame.discovery import candidates, sources
from savegame.discovery.candidates import Candidate
from savegame.discovery.orders import HOOK, VARIABLE, Orders
from savegame.discovery.sources import SourceFile
from savegame.errors import SavegameError
from savegame.format.names import printable
from savegame.launch import adapters
from savegame.launch.importer import Importer
from savegame.launch.loops import LoopHook, without_collecting
from savegame.launch.stages import Stages
from savegame.launch.trainers import Trainers
from savegame.policy import spelling


def _file_of_module(name: str) -> Path:
    files = sources.ImportPaths(Path.cwd() / "__main__.py")
    file, rest = next(files.modules_in(sources.Dotted((*name.split("."), "__main__"))), (None, ()))
    if file is None or len(rest) > 1:
        raise SavegameError(f"Cannot search the module {name}. Check its name, or name its loop with --loop FILE:LINE.")
    return file


def _find_loops(orders: Orders, script: str) -> tuple[list[Candidate], SourceFile | None]:
    """Return the loops to hook, and the script if it had to be parsed."""
    try:
        if orders.loops:
            return candidates.named(orders.loops), None
        source = sources.read(_file_of_module(script) if orders.is_module else Path(script).absolute())
        return candidates.find(source), source
    except SyntaxError as error:
        raise SavegameError(f"{error.filename}:{error.lineno} is not valid Python: {error.msg}") from error


def _run_script(importer: Importer, hook: LoopHook, parsed: SourceFile | None, *, is_module: bool) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if is_module:
        runpy.run_module(sys.argv[0], {HOOK: hook}, run_name="__main__", alter_sys=True)
        return
    file = os.path.abspath(sys.argv[0])
    vars(main).update(__file__=file, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", file))
    vars(main)[HOOK] = hook  # cloudpickle takes a function's globals along, and not its builtins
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
        with without_collecting():
            loops, script = _find_loops(orders, sys.argv[0])
    except (SavegameError, OSError) as error:
        raise SystemExit(printable(f"Error: {error}", keep="\n")) from None
    stages = Stages(orders.directory)
    hook = LoopHook(orders, loops, stages)
    setattr(builtins, HOOK, hook)
    spelling.command = "run"
    of_trainers = {} if orders.loops else Trainers(orders, stages).patches()
    importer = Importer(loops, of_trainers | adapters.patches_for_ranks(orders))
    importer.install()
    try:
        _run_script(importer, hook, script, is_module=orders.is_module)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_globals.get("__spec__") in (__spec__, runpy.__spec__):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        raise SystemExit(1) from None
    if not stages.have_begun:
        listed = "".join(f"\n  {loop}" for loop in loops)
        idle = "none of these loops trained" if loops else "no framework's trainer ran"
        message = f"savegame: nothing was saved, since {idle} in the script's main thread{':' if loops else '.'}"
        print(printable(f"{message}{listed}\nName the loop with --loop FILE:LINE.", keep="\n"), file=sys.stderr)
