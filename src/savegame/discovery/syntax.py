"""What the source says about a loop."""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

from savegame.errors import SavegameError
from savegame.state.frames import sources
from savegame.state.frames.liveness import FUNCTIONS, assigned, declared, in_scope, read_first, reads

_CLOCK = re.compile(r"(time|perf_counter|monotonic|process_time)(_ns)?|now|utcnow|today|strftime|default_timer")
_UNIQUE = re.compile(r"uuid\d|getpid|gethostname|mkdtemp")
_CLOCK_MODULES = ("time.", "time(", "datetime.", "perf_counter(", "monotonic(")
_FORMATTING = re.compile(r"str|int|float|round|format|join|Path|isoformat|replace")
_DRAW = re.compile(r"rand.*|sample|choices?|uniform|normal|gauss|integers|permutation|getrandbits")
_HARMLESS = re.compile(r"len|min|max|sum|abs|int|float|bool|all|any|mean|item|isnan|isfinite|total_seconds")
_SEEDING = re.compile(r".*seed.*|default_rng|RandomState|Random|PRNGKey")
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)
_BY_TEXT = {"eval", "exec", "locals", "globals"}


class Exit(enum.Enum):
    """What holds when a line leaves the loop."""

    BEFORE = enum.auto()  # the pass has done nothing yet
    AFTER = enum.auto()  # the pass is complete, and `Loop.last_test` says whether to leave
    WITHIN = enum.auto()  # the pass is cut short, so the run cannot go on from there
    ASKED = enum.auto()  # the test of a `while` has failed. It may have effects, so only an edit has it asked again.


@dataclass(frozen=True)
class Loop:
    line: int
    is_inner: bool  # another loop of its function is around it
    carried: set[str]  # the names whose values may matter to a later pass, or to what follows the loop
    assigned: set[str]
    imports: list[str]  # the modules that its own lines import, with the dots of a relative import
    yields: bool  # to some code that then runs within each pass
    reads_any: bool  # it may read variables without naming them
    exits: dict[int, Exit]  # by line. Any other way out is reached again from the last checkpoint.
    last_test: ast.expr | None
    timers: set[str]  # names that hold the time, or something else that is new at every start
    clocks: dict[str, set[str]]  # names that are only ever assigned the time itself, with the names that tell it
    drawn: set[str]  # names that hold a random draw
    seeding: list[str]  # the file's calls that set a seed
    statements: tuple[str, ...]  # the simple ones of its body


def called(node: ast.AST) -> Iterator[str]:
    """Yield the last part of the name of each function that `node` calls."""
    for call in ast.walk(node):
        if isinstance(call, ast.Call):
            yield getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def running_in(frame: FrameType) -> Loop:
    """Return the `for` loop whose first line the frame is at."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    tree = sources.parsed(sources.text_now(frame.f_code, frame.f_globals))
    for node in ast.walk(tree):
        if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
            return describe(tree, node)
    raise SavegameError(
        f"resumable() reads the source of its loop, and finds no `for` statement at {file}:{line}. Use it as "
        "`for step in savegame.resumable(...):` in a file or a notebook, or list the state for a Checkpointer."
    )


def describe(tree: ast.Module, node: ast.For | ast.While) -> Loop:
    head = node.target if isinstance(node, ast.For) else node.test
    bound = assigned([head, *node.body]) | declared(node)
    if isinstance(node, ast.For):
        targets = {one.id for one in ast.walk(head) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
        carried = read_first(node.body, targets) | reads(head)
    else:
        carried = read_first(node.body, set()) | reads(head)
    exits, last_test = _exits(node, timers := _made_by(tree, _is_new_at_each_start))
    carried |= bound & _read_later(tree, node) | (reads(last_test) if last_test else set())
    carried |= _read_by_kept_functions(node)
    around = (one for one in ast.walk(tree) if isinstance(one, ast.For | ast.While) and one.lineno < node.lineno)
    return Loop(
        line=node.lineno,
        is_inner=any(node.lineno <= (one.end_lineno or 0) and node in in_scope(one) for one in around),
        carried=carried,
        assigned=bound,
        imports=[name for one in ast.walk(node) for name in _imported_by(one)],
        yields=any(isinstance(one, ast.Yield | ast.YieldFrom) for one in in_scope(node)),
        reads_any=not _BY_TEXT.isdisjoint(reads(node)),
        exits=exits,
        last_test=last_test,
        timers=timers,
        clocks=_clocks(tree),
        drawn=_made_by(tree, _is_drawn),
        seeding=sorted(ast.unparse(call) for call in ast.walk(tree) if _sets_seed(call)),
        statements=tuple(ast.dump(one) for one in ast.walk(node) if isinstance(one, _SIMPLE)),
    )


def _read_by_kept_functions(loop: ast.For | ast.While) -> set[str]:
    """Return what the functions that a pass makes may read in a later one. A sort key is gone at once."""
    keys = {one.value for one in ast.walk(loop) if isinstance(one, ast.keyword) and one.arg == "key"}
    functions = (one for one in in_scope(loop) if isinstance(one, FUNCTIONS) and one not in keys)
    return set[str]().union(*map(reads, functions))


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return [one.name for one in node.names] if isinstance(node, ast.Import) else []


def _read_later(tree: ast.Module, loop: ast.For | ast.While) -> set[str]:
    """Return the names that may be read once the loop is over.

    They are read by its function or module, or by any code if they are declared global.
    """
    scopes = (one for one in ast.walk(tree) if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef))
    body = next((one.body for one in scopes if any(loop in in_scope(line) for line in one.body)), tree.body)
    inside, found = set(ast.walk(loop)), read_first(loop.orelse, set())
    for node in (inner for line in body for inner in in_scope(line) if inner not in inside):
        is_later = isinstance(node, ast.stmt | ast.ExceptHandler) and node.lineno > loop.lineno
        if isinstance(node, ast.Global | ast.Nonlocal):
            found.update(node.names)
        elif isinstance(node, ast.For | ast.While) and loop in in_scope(node):
            found |= read_first([node], set())
        elif is_later or isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            found |= reads(node)
    return found


def _exits(loop: ast.For | ast.While, timers: set[str]) -> tuple[dict[int, Exit], ast.expr | None]:
    exits, last_test = {}, None
    if isinstance(loop, ast.While):
        exits[loop.lineno] = Exit.BEFORE if _is_harmless(loop.test) else Exit.ASKED
    if loop.orelse:  # a restart that passed the loop by would run that
        return exits, None
    for statement in loop.body:
        for node, tests in _breaks(statement, []):
            is_bare = isinstance(statement, ast.If) and _only_leaves(statement)
            if is_bare and statement is loop.body[0] and exits.get(loop.lineno) is not Exit.ASKED:
                exits[node.lineno] = Exit.BEFORE
            elif is_bare and statement is loop.body[-1]:
                exits[node.lineno], last_test = Exit.AFTER, tests[0]
            elif not any(timers & reads(test) or any(map(_CLOCK.fullmatch, called(test))) for test in tests):
                exits[node.lineno] = Exit.WITHIN
    return exits, last_test


def _breaks(node: ast.AST, tests: list[ast.expr]) -> Iterator[tuple[ast.Break, list[ast.expr]]]:
    """Yield each `break` of the loop that `node` is in, with the conditions that lead to it."""
    if isinstance(node, ast.Break):
        yield node, tests
    elif not isinstance(node, ast.ExceptHandler | ast.expr):  # an error or a Ctrl-C does not finish a run
        children = node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
        for child in children:
            yield from _breaks(child, [*tests, node.test] if isinstance(node, ast.If) else tests)


def _only_leaves(node: ast.If) -> bool:
    prints = all(isinstance(one, ast.Expr) and _is_harmless(one.value) for one in node.body[:-1])
    return prints and isinstance(node.body[-1], ast.Break) and not node.orelse and _is_harmless(node.test)


def _is_harmless(node: ast.expr) -> bool:
    """Return whether evaluating an expression changes nothing."""
    calls = (name == "print" or _HARMLESS.fullmatch(name) or _CLOCK.fullmatch(name) for name in called(node))
    return all(calls) and not any(isinstance(one, ast.NamedExpr | ast.Await | ast.Yield) for one in ast.walk(node))


def _made_by(tree: ast.Module, is_such: Callable[[ast.expr, set[str]], bool]) -> set[str]:
    """Return the names and attributes that are assigned an expression for which `is_such` holds.

    `is_such` is also given those found above the expression.
    """
    found: set[str] = set()
    assignments = [one for one in ast.walk(tree) if isinstance(one, ast.Assign | ast.AnnAssign)]
    for node in sorted(assignments, key=lambda one: one.lineno):
        for whole in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for target, value in _pairs(whole, node.value):
                if is_such(value, found):
                    found |= {target.attr} if isinstance(target, ast.Attribute) else assigned([target])
    return found


def _pairs(target: ast.expr, value: ast.expr | None) -> list[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        return list(zip(target.elts, value.elts, strict=True))
    return [(target, value)] if value else []


def _is_new_at_each_start(value: ast.expr, known: set[str]) -> bool:
    calls = list(called(value))
    others = [name for name in calls if not (_CLOCK.fullmatch(name) or _UNIQUE.fullmatch(name))]
    return all(map(_FORMATTING.fullmatch, others)) and (len(others) < len(calls) or bool(known & reads(value)))


def _is_drawn(value: ast.expr, known: set[str]) -> bool:
    return any(map(_DRAW.fullmatch, called(value))) or bool(known & reads(value))


def _clocks(tree: ast.Module) -> dict[str, set[str]]:
    readings = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and not node.value.args:
            if _CLOCK.fullmatch(next(called(node.value))) and ast.unparse(node.value).startswith(_CLOCK_MODULES):
                readings.update(dict.fromkeys(node.targets, reads(node.value)))
    stores = [one for one in ast.walk(tree) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)]
    others, found = {one.id for one in stores if one not in readings}, dict[str, set[str]]()
    for store in (one for one in stores if one.id not in others):
        found.setdefault(store.id, set()).update(readings[store])
    return found


def _sets_seed(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    return bool(_SEEDING.fullmatch(next(called(node)))) or any(one.arg == "seed" for one in node.keywords)
