"""Finds and parses the files of a program, without importing any."""

from __future__ import annotations

import ast
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from savegame.discovery import signs

_IMPORT = re.compile(r"\n[ \t]*(from [\w.]+ import (?:\([^)]*\)|.*)|import .*)")
_MOST_DEPTH, _MOST_FILES = 3, 60  # how far the imports of one module of a library are followed


class SourceFile(NamedTuple):
    path: Path
    text: str
    tree: ast.Module


class Dotted(NamedTuple):
    """A name that an import leads to. `from a.b import c` gives ("a", "b", "c")."""

    parts: tuple[str, ...]
    root: Path | None = None  # the folder that a relative import starts from


def read(path: Path) -> SourceFile:
    text = importlib.util.decode_source(path.read_bytes())
    return SourceFile(path.resolve(), text, ast.parse(text, str(path)))


def imported_by(node: ast.Import | ast.ImportFrom, file: Path) -> Iterator[Dotted]:
    """Yield one name for each of the statement's, in their order."""
    if isinstance(node, ast.Import):
        yield from (Dotted(tuple(alias.name.split("."))) for alias in node.names)
        return
    root = file.parents[min(node.level, len(file.parents)) - 1] if node.level else None
    module = node.module.split(".") if node.module else []
    yield from (Dotted((*module, alias.name), root) for alias in node.names)


class ImportPaths:
    """Knows where imports lead, given the `sys.path` that the script starts with."""

    def __init__(self, script: Path) -> None:
        self._near = [script.parent, Path.cwd()]
        self._above = list(script.parents[1:3])  # scripts often add these to `sys.path`
        self._script = script
        self._roots: dict[str, Path | None] = {}
        self._files_by_module: dict[Dotted, Path | None] = {}
        self._is_installed: dict[str, bool] = {}

    def modules_in(self, name: Dotted) -> Iterator[tuple[Path, tuple[str, ...]]]:
        """Yield each module on the way to a name, the deepest first, with the parts that follow it."""
        root = name.root or self._root_of(name.parts[0])
        if root is None:
            return
        for count in range(len(name.parts), -1 if name.root else 0, -1):
            module = Dotted(name.parts[:count], root)
            if module not in self._files_by_module:
                self._files_by_module[module] = _file_of(root.joinpath(*module.parts))
            if file := self._files_by_module[module]:
                yield file, name.parts[count:]

    def is_installed(self, name: Dotted) -> bool:
        """Return True for a library's name. A package that is installed as editable, or is run, is the user's."""
        if name.root:
            return False
        top = name.parts[0]
        if top not in self._is_installed:
            root = self._root_of(top)
            if root is None or self._script.is_relative_to(root / top):
                self._is_installed[top] = root is None
            else:
                self._is_installed[top] = root.name.endswith("-packages") or any(root.glob(f"{top}[-_.]*.dist-info"))
        return self._is_installed[top]

    def leading_to_signs(self, name: Dotted) -> set[Path]:
        """Return the files of a library by which this name may lead to training. This only skims their text."""
        start = next((file for file, _ in self.modules_in(name)), None)
        if start is None:
            return set()
        queue: list[tuple[Path, ...]] = [(start,)]  # chains of imports
        seen, found = {start}, set[Path]()
        for chain in queue:
            text = chain[-1].read_text(errors="replace")
            if signs.mentions_gradients(text) or (len(chain) == 1 and signs.mentions_steps(text)):
                found.update(chain)
            for imported in _skim_imports(text, chain[-1]) if len(chain) <= _MOST_DEPTH else ():
                if imported.root or imported.parts[0] == name.parts[0]:
                    file = next((file for file, _ in self.modules_in(imported)), start)
                    if file not in seen and len(seen) < _MOST_FILES:
                        seen.add(file)
                        queue.append((*chain, file))
        return found

    def _root_of(self, top: str) -> Path | None:
        if top not in self._roots:
            self._roots[top] = self._find_root(top)
        return self._roots[top]

    def _find_root(self, top: str) -> Path | None:
        """Return the folder that holds a top-level module, or None if it is missing or never searched."""
        if top == "savegame":
            return None
        if root := next((folder for folder in self._near if _file_of(folder / top)), None):
            return root
        if top in sys.stdlib_module_names or top in signs.NOT_SEARCHED or top == "__main__":
            return None
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return None
        if spec is None:
            folders = (*self._near, *self._above)
            return next((one for one in folders if os.path.isdir(one / top) or _file_of(one / top)), None)
        place = next(iter(spec.submodule_search_locations or ()), spec.origin)
        return Path(place).resolve().parent if place else None


def read_all(paths: Iterable[Path]) -> Iterator[SourceFile]:
    """Leave out what is not valid Python. If the program imports such a file, Python says so."""
    for path in paths:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                source = read(path)
        except (OSError, SyntaxError, ValueError):
            continue
        yield source


def _file_of(module: Path) -> Path | None:
    files = (f"{module}{os.sep}__init__.py", f"{module}.py")
    return next((Path(file).resolve() for file in files if os.path.isfile(file)), None)


def _skim_imports(text: str, file: Path) -> Iterator[Dotted]:
    for statement in _IMPORT.findall("\n" + text):
        try:
            node = ast.parse(statement).body[0]
        except SyntaxError:  # a line of a docstring
            continue
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from imported_by(node, file)
