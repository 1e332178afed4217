"""Changes modules as they are imported. Their files, and their cached bytecode, stay as they are."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from savegame.discovery import rewriting
from savegame.discovery.candidates import Candidate
from savegame.discovery.sources import SourceFile

Patch = Callable[[types.ModuleType], None]

TEXTS: dict[str, str] = {}  # of each file that was rewritten, by the path in its code objects


class Importer:
    """A finder for `sys.meta_path`.

    Args:
        loops: The loops to hook. Their files are compiled from the trees that the search has parsed.
        patches: What to call with a module once it has run, by the module's name.
    """

    def __init__(self, loops: list[Candidate], patches: Mapping[str, Patch]) -> None:
        self._loops, self._patches = loops, patches
        self._sources = {str(loop.source.path): loop.source for loop in loops}
        self._names = {name for path in map(Path, self._sources) for name in (path.stem, path.parent.name)}

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._patches.keys() & sys.modules.keys():
            self._patches[name](sys.modules[name])

    def source_of(self, file: str) -> SourceFile | None:
        return self._sources.get(os.path.realpath(file))

    def compile(self, source: SourceFile, file: str) -> types.CodeType:
        numbers = {loop.node: number for number, loop in enumerate(self._loops) if loop.source is source}
        TEXTS[file] = source.text
        return rewriting.compile_with_hooks(source.tree, numbers, file)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name not in self._patches and name.rpartition(".")[2] not in self._names:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.origin is None:
            return spec
        if source := self.source_of(spec.origin):
            spec.loader = _Rewriting(name, spec.origin, functools.partial(self.compile, source, spec.origin))
        elif name in self._patches:
            spec.loader = _Patching(name, spec.origin, self._patches[name])
        return spec


class _Rewriting(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, compile_hooked: Callable[[], types.CodeType]) -> None:
        super().__init__(name, path)
        self._compile_hooked = compile_hooked

    def get_code(self, fullname: str) -> types.CodeType:
        """Return the hooked code. Cached bytecode is neither read nor written."""
        return self._compile_hooked()


class _Patching(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, patch: Patch) -> None:
        super().__init__(name, path)
        self._patch = patch

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        self._patch(module)
