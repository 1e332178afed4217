"""`savegame show`"""

from __future__ import annotations

import math
import time
from typing import Any

import click
import numpy as np

from savegame.cli import common, contents
from savegame.policy.quantities import format_size
from savegame.run import stored

_DEFAULT_MOST_BYTES = 64 << 20
_STATISTICS = ("mean", "std", "min", "max")
_TEXT_CHARS = 48


@click.command()
@click.argument("path")
@click.argument("which", required=False)
@click.option("--item", "patterns", multiple=True, help="Only this item or dotted path; * and ? match. Repeatable.")
@click.option("--stats/--no-stats", default=None, help="Read every array, or none. Default: those up to 64 MiB.")
@common.json_option
def command(path: str, which: str | None, patterns: tuple[str, ...], stats: bool | None, as_json: bool) -> None:
    """Print a checkpoint's tree, with shapes and statistics."""
    checkpoint = common.find(path, which)
    values = contents.values(checkpoint, patterns)
    rows: dict[int, dict[str, Any]] = {}
    for value in values:
        spec = value.spec
        facts = {"dtype": spec.dtype, "shape": spec.shape, "bytes": spec.nbytes} if spec else {"value": value.plain}
        rows[id(value)] = {"path": value.path, **facts}
    limit = {None: _DEFAULT_MOST_BYTES, True: math.inf, False: -1}[stats]
    wanted = [
        value for value in values if value.spec and value.spec.nbytes <= limit and not contents.is_key(value.spec)
    ]
    with common.progress("Reading", sum(value.spec.nbytes for value in wanted if value.spec)) as advance:
        for value, data in zip(wanted, contents.read(checkpoint, wanted), strict=True):
            rows[id(value)].update(_statistics(data, rows[id(value)]["dtype"]))
            advance(data.size)
    head = stored(checkpoint).head
    if as_json:
        about = {"path": checkpoint.path, "step": head.step, "time": head.time, "score": checkpoint.score}
        about |= {"final": head.final, "unhealthy": head.unhealthy, "environment": head.environment}
        return common.print_json({**about, "stats": head.stats, "values": list(rows.values())})
    score = "" if checkpoint.score is None else f", score {checkpoint.score:.6g}"
    common.say(str(checkpoint.path))
    common.say(f"step {head.step}{score}, saved {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(head.time))}")
    common.say(", ".join(f"{name} {version}" for name, version in head.environment.items()))
    if head.unhealthy:
        common.say(f"UNHEALTHY: NaN or infinity in {', '.join(head.unhealthy)}")
    common.say("")
    columns = ("path", "value", ">size", *(f">{name}" for name in _STATISTICS), "")
    common.print_table(columns, (_line(value, rows[id(value)]) for value in values))


def _line(value: contents.Value, row: dict[str, Any]) -> list[Any]:
    if value.spec is None:
        text = str(value.plain)
        return [value.path, text if len(text) <= _TEXT_CHARS else f"{text[: _TEXT_CHARS - 3]}...", *[None] * 6]
    figures = [f"{row[name]:.4g}" if name in row else None for name in _STATISTICS]
    note = f"{row['nonfinite']} NaN or infinite" if row.get("nonfinite") else None
    return [value.path, contents.describe(value.spec), format_size(row["bytes"]), *figures, note]


def _statistics(data: np.ndarray, dtype: str) -> dict[str, float]:
    """Return the mean, std, min and max of an array's finite elements, and the number of the others."""
    parts, nonfinite = [], 0
    with np.errstate(all="ignore"):
        for chunk in contents.numbers(data, dtype):
            mask = np.isfinite(chunk)
            finite = chunk if mask.all() else chunk[mask]
            nonfinite += chunk.size - finite.size
            if finite.size:
                parts.append((finite.size, finite.mean(), finite.var(), finite.min(), finite.max()))
        if not parts:
            return {"nonfinite": nonfinite} if nonfinite else {}
        counts, means, variances, lows, highs = np.array(parts).T
        mean = np.average(means, weights=counts)
        figures = mean, np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5, lows.min(), highs.max()
    return {**dict(zip(_STATISTICS, map(float, figures), strict=True)), "nonfinite": nonfinite}
