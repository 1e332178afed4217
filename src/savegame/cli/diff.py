"""`savegame diff`"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import click
import numpy as np

from savegame.cli import common, contents
from savegame.cli.contents import Value
from savegame.format.specs import ArraySpec
from savegame.run import Checkpoint


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="A B")
@click.option("--item", "patterns", multiple=True, help="Only this item or dotted path; * and ? match. Repeatable.")
@click.option("--exit-code", is_flag=True, help="Exit with 1 if they differ.")
@common.json_option
def command(words: tuple[str, ...], patterns: tuple[str, ...], exit_code: bool, as_json: bool) -> None:
    """Compare two checkpoints: structure, then arrays, largest change first.

    A and B are each a path, or a run and "latest", "best" or a step. "RUN 100 best" compares two of one run.
    "relative" is the norm of the change over the norm of A's array.
    """
    first, second = _two_checkpoints(words)
    in_first, in_second = _by_path(first, patterns), _by_path(second, patterns)
    structure, plain, pairs = [], [], []
    for path in {**in_first, **in_second}:
        a, b = in_first.get(path), in_second.get(path)
        row = {"path": path, "a": _shown(a), "b": _shown(b)}
        if a is None or b is None or ((a.spec or b.spec) and row["a"] != row["b"]):
            structure.append(row)
        elif a.spec:
            pairs.append((a, b))
        elif repr(a.plain) != repr(b.plain):
            plain.append(row)
    arrays = _changes(first, second, pairs)
    are_same = not (structure or plain or arrays)
    if as_json:
        common.print_json(
            {"a": first.path, "b": second.path, "structure": structure, "values": plain, "arrays": arrays}
        )
    else:
        common.say(f"A  {first.path}")
        common.say(f"B  {second.path}")
        for title, rows in (("structure", structure), ("value", plain)):
            if rows:
                common.say("")
                common.print_table((title, "A", "B"), ([str(cell)[:200] for cell in row.values()] for row in rows))
        if arrays:
            common.say("")
            common.print_table(("array", ">relative", ">largest", ">changed", ">of"), (row.values() for row in arrays))
        common.say("")
        common.say("They hold the same values." if are_same else f"{len(arrays)} of {len(pairs)} arrays differ.")
    if exit_code and not are_same:
        raise SystemExit(1)


def _two_checkpoints(words: tuple[str, ...]) -> tuple[Checkpoint, Checkpoint]:
    """Open the checkpoints that the arguments name, as "RUN WHICH WHICH" or as twice "PATH [WHICH]"."""
    selects = tuple(map(common.is_selector, words))
    if len(words) == 3 and selects[1] and selects[2]:
        return common.find(words[0], words[1]), common.find(words[0], words[2])
    if not 2 <= len(words) <= 4:
        raise click.UsageError("Name two checkpoints, as in: savegame diff RUN best latest")
    cut = 2 if len(words) == 4 or (len(words) == 3 and selects[1]) else 1
    return common.find(*words[:cut]), common.find(*words[cut:])


def _by_path(checkpoint: Checkpoint, patterns: tuple[str, ...]) -> dict[str, Value]:
    """Return the values by path. Keys such as 1 and "1" give one path, so the second gets "~2" after it."""
    found, seen = {}, Counter[str]()
    for value in contents.values(checkpoint, patterns, generators=True):
        seen[value.path] += 1
        found[value.path + ("" if seen[value.path] == 1 else f"~{seen[value.path]}")] = value
    return found


def _shown(value: Value | None) -> Any:
    if value is None:
        return "(absent)"
    return contents.describe(value.spec) if value.spec else value.plain


def _changes(first: Checkpoint, second: Checkpoint, pairs: list[tuple[Value, Value]]) -> list[dict[str, Any]]:
    """Return a row for each pair of arrays that differ, the largest change first."""
    first_data = contents.read(first, [a for a, _ in pairs])
    second_data = contents.read(second, [b for _, b in pairs])
    rows = []
    with common.progress("Comparing", sum(a.spec.nbytes for a, _ in pairs if a.spec)) as advance:
        for (value, _), before, after in zip(pairs, first_data, second_data, strict=True):
            assert value.spec
            if not np.array_equal(before, after):
                rows.append({"path": value.path, **_change(before, after, value.spec)})
            advance(before.size)
    return sorted(rows, key=_largest_first)


def _largest_first(row: dict[str, Any]) -> float:
    """Return a key to sort by. NaN is the largest change of all, and what is no number comes last."""
    size: float | None = row["relative"]
    if size is None:
        return 1
    return -math.inf if math.isnan(size) else -size


def _change(before: np.ndarray, after: np.ndarray, spec: ArraySpec) -> dict[str, Any]:
    """Measure the change between two arrays, given as bytes. It has a size only if they hold real numbers."""
    dtype, count = spec.dtype, math.prod(spec.shape)
    width = before.size // count
    element = f"u{width}" if width in (1, 2, 4, 8) else f"V{width}"
    changed = int(np.count_nonzero(before.view(element) != after.view(element)))
    parts = []
    with np.errstate(all="ignore"):
        for a, b in zip(contents.numbers(before, dtype), contents.numbers(after, dtype), strict=True):
            differs = a.view(np.uint64) != b.view(np.uint64)
            norm = np.square(a).sum()
            change = np.where(differs, np.abs(b - a), 0) if differs.any() else np.zeros(1)
            norm = norm if np.isfinite(norm) else np.square(a[np.isfinite(a)]).sum()
            parts.append((np.square(change).sum(), norm, change.max()))
        if not parts or contents.is_key(spec):
            return {"relative": None, "largest": None, "changed": changed, "elements": count}
        squares, norms, largest = np.array(parts).T
        relative = float(np.sqrt(squares.sum() / norms.sum())) if squares.sum() else 0.0
    return {"relative": relative, "largest": float(largest.max()), "changed": changed, "elements": count}
