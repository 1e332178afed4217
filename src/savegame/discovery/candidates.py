"""Finds the training loop of a script in its source, and in that of the local modules that it imports."""

from __future__ import annotations

import ast
import copy
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from savegame.discovery.liveness import in_scope
from savegame.discovery.syntax import called
from savegame.errors import SavegameError

# What a training loop calls, the surest sign first.
_SIGNS = (re.compile(r"backward|apply_gradients|apply_updates"), re.compile(r"step|update|learn|train.*"))
Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Candidate:
    file: Path
    node: ast.For | ast.While

    def __str__(self) -> str:
        bare = copy.copy(self.node)
        bare.body = bare.orelse = []
        head = ast.unparse(bare)
        return f"{os.path.relpath(self.file)}:{self.node.lineno}  {head}"


def parse(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes(), str(file))


def loop_at(tree: ast.Module, line: int) -> ast.For | ast.While | None:
    loops = (one for one in ast.walk(tree) if isinstance(one, ast.For | ast.While))
    return next((one for one in loops if one.lineno == line), None)


def named(text: str) -> Candidate:
    """The loop at FILE:LINE."""
    file, _, line = text.rpartition(":")
    if not file or not line.isdecimal():
        raise ValueError(f"--loop takes FILE:LINE, such as train.py:120, and not {text!r}")
    if (node := loop_at(parse(Path(file)), int(line))) is None:
        raise SavegameError(f"No `for` or `while` statement begins at {text}. Leave out --loop to have one found.")
    return Candidate(Path(file).resolve(), node)


def choose(script: Path) -> Candidate:
    """The one outermost loop that trains."""
    trees = _sources(script.resolve())
    if any(
        {"resumable", "Checkpointer"} & set(called(tree)) and "savegame" in ast.unparse(tree) for tree in trees.values()
    ):
        raise SavegameError(f"{script} uses savegame itself. Run it as it is, or choose another loop with --loop.")
    functions = _functions(trees)
    loops = [Candidate(file, node) for file, tree in trees.items() for node in _outermost(tree)]
    reached = {loop: _reached(loop.node, functions) for loop in loops}
    calls = {loop: {name for node in (loop.node, *reached[loop]) for name in called(node)} for loop in loops}
    for sign in _SIGNS:
        if training := [loop for loop in loops if any(map(sign.fullmatch, calls[loop]))]:
            loops = training
            break
    inner = {
        node for loop in loops for function in reached[loop] for node in ast.walk(function) if node is not loop.node
    }
    loops = [loop for loop in loops if loop.node not in inner] or loops
    if not loops:
        raise SavegameError(
            f"{script} and the files that it imports have no loop. Name one with --loop FILE:LINE. If a framework runs "
            "the loop, use its adapter in savegame.integrations."
        )
    if len(loops) > 1:
        listed = "".join(f"\n  {loop}" for loop in loops)
        raise SavegameError(f"Several loops could be the training loop. Choose one with --loop FILE:LINE:{listed}")
    return loops[0]


def _sources(script: Path) -> dict[Path, ast.Module]:
    trees, queue = {}, [script]
    for file in queue:
        if file not in trees:
            tree = trees[file] = parse(file)
            if file != script:
                tree.body = [node for node in tree.body if not _is_for_main(node)]
            queue += _imported(trees[file], file, [script.parent, Path.cwd()])
    return trees


def _is_for_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _imported(tree: ast.Module, file: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (found for alias in node.names for found in files_of(alias.name, roots))
        elif isinstance(node, ast.ImportFrom):
            bases = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            yield from (found for one in node.names for found in files_of(f"{node.module or ''}.{one.name}", bases))


def files_of(module: str, roots: list[Path]) -> Iterator[Path]:
    """Of a module and the packages above it."""
    parts = [part for part in module.split(".") if part]
    for path in (root.joinpath(*parts[: count + 1]) for root in roots for count in range(len(parts))):
        yield from (file.resolve() for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file())


def _functions(trees: dict[Path, ast.Module]) -> dict[str, list[Function]]:
    found: dict[str, list[Function]] = {}
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, Function):
            found.setdefault(node.name, []).append(node)
    return found


def _outermost(tree: ast.Module) -> list[ast.For | ast.While]:
    """The loops that are in no other loop of their function."""
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    nested = {node for loop in loops for node in in_scope(loop) if node is not loop}
    return sorted((loop for loop in loops if loop not in nested), key=lambda loop: loop.lineno)


def _reached(loop: ast.AST, functions: dict[str, list[Function]]) -> list[Function]:
    """The functions that it may call, going by their names."""
    names, found = list(called(loop)), list[Function]()
    for name in names:
        for function in functions.get(name, ()):
            if function not in found:
                found.append(function)
                names += called(function)
    return found
