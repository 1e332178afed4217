"""The warm start of an env: its normalisers' statistics, and nothing else."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from savegame.errors import CheckpointNotFoundError, StateMismatchError
from savegame.run import Checkpoint
from savegame.transfer import normalisers, sources
from savegame.transfer.normalisers import Normaliser, Statistics
from savegame.transfer.warm_report import PendingLoad, WarmStartReport

# Without item=, only these are read: another item may be a replay buffer that does not fit into memory.
_LIKELY_ITEM = re.compile(r"env|norm|rms", re.IGNORECASE)
_IN_WORKERS = "Normalisers in worker processes are out of reach: call warm_start in the function that makes each env."


def plan(env: Any, source: Any, item: str | None, *, freeze: bool, dry_run: bool) -> PendingLoad:
    """Pair the env's normalisers with the source's, and return the load without making it."""
    live = normalisers.in_env(env)
    if not live:
        remedy = _IN_WORKERS if normalisers.has_workers(env) else "Wrap it as the env of the training was wrapped."
        raise ValueError(f"{type(env).__name__} has no normaliser: no wrapper holds a `mean` and a `var`. {remedy}")
    item = None if item == sources.DEFAULT_ITEM else item
    origin, saved = _saved(source, item)
    report = WarmStartReport(origin, item or "", dry_run)
    loads: list[tuple[Normaliser, Statistics]] = []
    unused, pools = dict(saved), {}
    for normaliser in live:
        names = normalisers.match(normaliser, list(saved))
        if not names and item in saved and normaliser.name != normalisers.REWARDS:
            names = [item]  # item= names the statistics themselves
        for name in names:
            if unused.pop(name, None):
                pools[name] = normalisers.pooled(name, saved[name])
        statistics = _only(origin, {name: pools[name] for name in names})
        saved_shape, live_shape = _shape(statistics), _shape(vars(normaliser.holder))
        notes = []
        if statistics is None:
            result = "missing"
        elif saved_shape != live_shape:
            result = "mismatched"
        else:
            result = "loaded"
            loads.append((normaliser, statistics))
            if (count := len(saved[names[0]])) > 1:
                notes.append(f"pooled over {count} envs")
            if freeze:
                normaliser.check_freezes()
                notes.append("frozen")
        if normaliser.name not in getattr(report, result):  # each sub-env may have its own
            report._add(result, normaliser.name, saved_shape, live_shape, ", ".join(notes))
    for name, parts in unused.items():
        report._add("unexpected", name, _shape(parts[0]), "")

    # Rewards are best left as they are in an evaluation, but a policy cannot do without its observations' statistics.
    lacks_one = any(not name.endswith(normalisers.REWARDS) for name in unused)
    if lacks_one:
        lacking = "The source has a normaliser that this env lacks."
        report._hints.append(f"{lacking} {_IN_WORKERS}" if normalisers.has_workers(env) else lacking)
    if not loads:
        lines = [f"No normaliser in {report._origin} fits the env, which is unchanged.", *report._table()]
        raise StateMismatchError("\n".join(lines))

    def apply() -> None:
        for normaliser, statistics in loads:
            normaliser.load(statistics)
            if freeze:
                normaliser.freeze()

    return PendingLoad(report, apply, bool(report.missing or report.mismatched or lacks_one))


def _saved(source: Any, item: str | None) -> tuple[str, dict[str, list[Statistics]]]:
    """Return where the source is, and its statistics by dotted name."""
    hint = ""
    if normalisers.is_env(source):
        origin, found = "the given env", list(normalisers.in_tree(normalisers.tree_of(source)))
    elif isinstance(opened := sources.open_any(source, item), Checkpoint):
        origin, found = str(opened.path), list(normalisers.in_tree(_likely_items(opened, item)))
        hint = f" Name the env with item=. The items are: {', '.join(opened.items)}."
    else:
        origin, hint = opened.origin, opened.hint + opened.remedies
        found = [
            (place, statistics)
            for place, statistics in normalisers.in_tree(opened.tree)
            if not item or f"{'.'.join(map(str, place))}.".startswith(f"{item}.")
        ]
    if not found:
        under = f" under {item!r}" if item else ""
        raise CheckpointNotFoundError(f"{origin} holds no normaliser's statistics{under}.{hint}")
    return origin, normalisers.group(found)


def _likely_items(checkpoint: Checkpoint, item: str | None) -> Any:
    """Load `item`, or else the items whose names suggest an env or a normaliser."""
    if item:
        return {item: checkpoint.load(item)}
    if not checkpoint.items:  # `savegame.save` was given something other than a dict of items
        return checkpoint.load()
    return {name: checkpoint.load(name) for name in checkpoint.items if _LIKELY_ITEM.search(name)}


def _only(origin: str, candidates: Mapping[str, Statistics]) -> Statistics | None:
    """Return the statistics that all the candidates agree on, or None if there are none. Raise if they differ."""
    first = next(iter(candidates.values()), None)
    if first is not None and not all(normalisers.equal(first, other) for other in candidates.values()):
        raise CheckpointNotFoundError(
            f"{origin} has several normalisers that differ: {', '.join(candidates)}. Choose one's env with item=."
        )
    return first


def _shape(statistics: Statistics | None) -> str:
    return "" if statistics is None else str(tuple(np.shape(statistics["mean"])))
