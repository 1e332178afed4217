"""Finds the loops that may be a program's training, by what they do.

Each outermost loop of a function gets a tier. Those of the best tier that the program can reach are its candidates.
"""

from __future__ import annotations

import ast
import copy
import enum
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from savegame.discovery import signs, sources
from savegame.discovery.calls import CallGraph, Doubt, Scan
from savegame.discovery.outline import Block, FileOutline, LoopBlock
from savegame.discovery.sources import ImportPaths, SourceFile
from savegame.errors import SavegameError
from savegame.state.frames import liveness


class Tier(enum.IntEnum):
    GRADIENTS = 1  # it takes or applies them
    STEPS = 2  # it steps an env or a search
    STATE = 3  # one pass leaves something to the next
    ANY = 4
    NO_LOOP = 5


class Candidate(NamedTuple):
    source: SourceFile
    node: ast.For | ast.While
    # If the source leaves it in doubt: the words of which the live objects must lead to one, for the loop to count.
    wanted: frozenset[str] = frozenset()
    searched: frozenset[str] = frozenset()  # the files in which to look for those words

    def __str__(self) -> str:
        bare = copy.copy(self.node)
        bare.body = bare.orelse = []
        return f"{_place(self.source, self.node)}  {ast.unparse(bare)}"


def named(places: Iterable[tuple[str, int]]) -> list[Candidate]:
    """Return the loops that begin at these files and lines."""
    parsed: dict[str, SourceFile] = {}
    found = []
    for file, line in dict.fromkeys((file, line) for file, line in places):
        source = parsed[file] = parsed.get(file) or sources.read(Path(file))
        loops = (one for one in ast.walk(source.tree) if isinstance(one, ast.For | ast.While))
        node = next((one for one in loops if one.lineno == line), None)
        if node is None:
            where = f"{os.path.relpath(file)}:{line}"
            raise SavegameError(f"No `for` or `while` statement begins at {where}. Leave out --loop to have one found.")
        found.append(Candidate(source, node))
    return found


def find(script: SourceFile) -> list[Candidate]:
    """Search the script and the user's files that it imports. If no loop there takes gradients, add libraries.

    The result is empty if the script leaves its training to a framework.
    """
    files = ImportPaths(script.path)
    outlines = _outline_own_files(script, files)
    search = _LoopSearch(script, outlines, {}, files)
    name = os.path.relpath(script.path)
    if any(_saves(used.parts) for used in search.graph.used):
        raise SavegameError(f"{name} uses savegame itself. Run it as it is, or choose another loop with --loop.")
    if search.best > Tier.GRADIENTS:
        if search.framework_methods:
            return []
        search = _with_libraries(script, outlines, files, search)
    if scan := search.training_scan():
        raise SavegameError(
            f"The training of {name} is one compiled loop, the `{ast.unparse(scan.calls[0].func)}` at "
            f"{_place(scan.scope.source, scan.calls[0])}, and nothing can be saved inside that. Scan over a part "
            "of the run, and repeat that in a Python loop:\n"
            "  chunk = jax.jit(lambda carry: jax.lax.scan(update, carry, length=100))\n"
            "  for _ in range(updates // 100):\n"
            "      carry, metrics = chunk(carry)\n"
            'See "Cutting a scan into chunks" in docs/jax.md. If a Python loop trains, name it with --loop FILE:LINE.'
        )
    if function := search.training_elsewhere():
        raise SavegameError(
            f"{name} trains in {function}(), which it runs in another process or thread, and `savegame run` saves only "
            "a loop in the main thread of the script. Start ranks with torchrun, or use a savegame.Checkpointer there. "
            "If a loop of the main thread does train, name it with --loop FILE:LINE."
        )
    if found := search.candidates():
        return found
    raise SavegameError(
        f"{name} and the files that it imports have no loop. Name one with --loop FILE:LINE. If a framework runs the "
        "loop, use its adapter in savegame.integrations."
    )


def _saves(name: tuple[str, ...]) -> bool:
    return name[0] == "savegame" and (name[-1] in ("resumable", "Checkpointer") or "integrations" in name[1:2])


def _outline_own_files(script: SourceFile, files: ImportPaths) -> dict[Path, FileOutline]:
    outlines = [FileOutline(script, is_script=True)]
    seen = {script.path}
    for outline in outlines:
        own = (name for name in outline.imports if not files.is_installed(name))
        new = {file for name in own for file, _ in files.modules_in(name)} - seen
        seen |= new
        outlines += [FileOutline(source, is_script=False) for source in sources.read_all(sorted(new))]
    return {outline.module.source.path: outline for outline in outlines}


def _with_libraries(
    script: SourceFile, own: dict[Path, FileOutline], files: ImportPaths, without: _LoopSearch
) -> _LoopSearch:
    """Return a search that includes the libraries that the program calls, unless the user's own loops do more."""
    modules = {}
    for name in without.graph.used:
        if files.is_installed(name) and (module := next(files.modules_in(name), None)):
            modules[module[0]] = name
    paths = {path for name in modules.values() for path in files.leading_to_signs(name)} - own.keys()
    if not paths:
        return without
    installed = {source.path: FileOutline(source, is_script=False) for source in sources.read_all(sorted(paths))}
    search = _LoopSearch(script, own, installed, files)
    return search if search.best <= without.best else without


class _LoopSearch:
    def __init__(
        self, script: SourceFile, own: dict[Path, FileOutline], installed: dict[Path, FileOutline], files: ImportPaths
    ) -> None:
        graph = self.graph = CallGraph(own | installed, files)
        self._script, self._installed = script, installed
        self._paths = frozenset(map(str, own | installed))
        self._called = set[str]().union(*graph.words.values())
        known = (sign for framework in signs.FRAMEWORKS for sign in framework.signs)
        self.framework_methods = {method for pattern, method in known if self._trains_with(pattern, method)}
        self._signs = {
            Tier.GRADIENTS: signs.GRADIENTS | self.framework_methods,
            Tier.STEPS: signs.STEPS,
        }
        self._showing = {tier: graph.calling(words, Doubt.BY_VALUE) for tier, words in self._signs.items()}
        self._takes_gradients = graph.calling(self._signs[Tier.GRADIENTS], Doubt.BY_NAME)
        self._starts = self._find_starts(own)
        self._live = graph.reached_from(self._starts, Doubt.BY_VALUE)
        self._in_python = graph.reached_from(self._starts, Doubt.BY_VALUE, graph.traced) - graph.traced
        self._tiers = {loop: self._tier_of(loop) for loop in graph.loops if self._may_train(loop)}
        reachable = [tier for loop, tier in self._tiers.items() if loop in self._live]
        self.best = min(reachable or self._tiers.values(), default=Tier.NO_LOOP)

    def training_scan(self) -> Scan | None:
        """Return the outermost scan that does more than any of Python's loops."""
        scans = [scan for scan in self.graph.scans if scan.within in self._live]
        best = min((self._sign_of(scan) or Tier.STATE for scan in scans), default=Tier.NO_LOOP)
        if best >= self.best:
            return None
        scans = [scan for scan in scans if (self._sign_of(scan) or Tier.STATE) is best]
        return max(scans, key=lambda scan: len(self.graph.reached_from([scan], Doubt.BY_NAME)))

    def training_elsewhere(self) -> str | None:
        """Return the name of a function that takes gradients in a process or thread, if the main thread takes none."""
        if any(self._tiers.get(loop) is Tier.GRADIENTS for loop in self._live if isinstance(loop, LoopBlock)):
            return None
        started = (one for one, starter in self.graph.started.items() if starter in self._live)
        return next((one.name for one in started if one in self._takes_gradients), None)

    def candidates(self) -> list[Candidate]:
        chosen = {loop for loop, tier in self._tiers.items() if tier <= self.best}
        outside = self.graph.reached_from(self._starts, Doubt.BY_VALUE, chosen)
        # The source may not show how a function is called. Its loop is kept if it has a sign, or nothing else is left.
        unseen = {loop for loop in chosen - self._live if self._tiers[loop] <= Tier.STEPS}
        chosen = (chosen & outside) | unseen or chosen
        wanted = self._signs.get(self.best, frozenset())
        certain = self._certain(chosen, wanted)
        if self.best is Tier.GRADIENTS and self._called & signs.IMPORTING:  # an agent may come from a config
            chosen |= {loop for loop, tier in self._tiers.items() if tier is Tier.STEPS and loop in outside}
        found = [
            Candidate(loop.scope.source, loop.node, frozenset() if loop in certain else wanted, self._paths)
            for loop in chosen
        ]
        return sorted(found, key=lambda one: (one.source is not self._script, one.source.path, one.node.lineno))

    def _certain(self, chosen: set[LoopBlock], wanted: frozenset[str]) -> set[LoopBlock]:
        """Return the loops that count whatever the live objects are."""
        sure = chosen & self.graph.calling(wanted | signs.GRADIENTS, Doubt.NONE)
        if sure & self._live:
            return sure
        # The same loop may serve an agent that needs no gradients. So one that nothing else could replace counts.
        inner = {block for loop in chosen for block in self.graph.reached_from([loop], Doubt.NONE) - {loop}}
        outermost = (chosen & self._live) - inner
        stepping = outermost & self.graph.calling(signs.STEPS, Doubt.NONE)
        return sure | (outermost if len(outermost) == 1 else stepping)

    def _trains_with(self, pattern: str, method: str) -> bool:
        return method in self._called and any(re.fullmatch(pattern, ".".join(name.parts)) for name in self.graph.used)

    def _find_starts(self, own: dict[Path, FileOutline]) -> list[Block]:
        starts: list[Block] = [outline.module for outline in own.values()]
        script = own[self._script.path]
        if any(self.graph.words.get(one, set()) & signs.DISPATCHING for one in (script.module, *script.module.loops)):
            starts += [one for one in script.functions.values() if one.parent is script.module and one.name]
        return [one for one in starts if one not in self.graph.traced]

    def _may_train(self, loop: LoopBlock) -> bool:
        if loop.scope.source.path in self._installed:
            is_of_a_function = loop.scope.owner is None and loop in self._showing[Tier.STEPS]
            return loop in self._in_python and (is_of_a_function or loop in self._showing[Tier.GRADIENTS])
        return loop in self._in_python or (loop not in self._live and loop.scope not in self.graph.traced)

    def _sign_of(self, block: Block) -> Tier | None:
        return next((tier for tier, blocks in self._showing.items() if block in blocks), None)

    def _tier_of(self, loop: LoopBlock) -> Tier:
        sign, scope = self._sign_of(loop), loop.scope
        if loop in self._takes_gradients:
            return Tier.GRADIENTS
        if scope.is_generator:  # it feeds another loop, and may never end
            return Tier.ANY
        if scope.owner and scope.name in (*signs.OF_ENVS, "forward"):
            return Tier.ANY
        if scope.name == "__init__":
            return Tier.STEPS if self.graph.words[loop] & signs.STEPS else Tier.ANY
        if sign:
            return sign
        sets_up = loop in self.graph.started.values() or (scope.node is None and scope.source is not self._script)
        return Tier.STATE if not (sets_up or _looks_for_a_path(loop.node)) and _carries_state(loop.node) else Tier.ANY


def _looks_for_a_path(loop: ast.For | ast.While) -> bool:
    calls = (node.func for node in ast.walk(loop) if isinstance(node, ast.Call))
    called = {getattr(function, "attr", None) or getattr(function, "id", "") for function in calls}
    may_stop = isinstance(loop, ast.While) or any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))
    return may_stop and called <= signs.OF_PATHS and not called.isdisjoint(signs.ASKING)


def _carries_state(loop: ast.For | ast.While) -> bool:
    for node in liveness.in_scope(loop):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return True
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            if getattr(node.value.func, "id", None) != "print":
                return True
    return isinstance(loop, ast.While) or bool(liveness.read_first(loop.body, set()) & liveness.assigned(loop.body))


def _place(source: SourceFile, node: ast.stmt | ast.expr) -> str:
    path = source.path
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{node.lineno}"
