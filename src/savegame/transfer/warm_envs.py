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
from savegame.transfer.warm_report import Plan, WarmStartReport

# Without item=, only these are read: another item may be a replay buffer that does not fit into memory.
_LIKELY_ITEM = re.compile(r"env|norm|rms", re.IGNORECASE)
_IN_WORKERS = "Normalisers in worker processes are out of reach: call warm_start in the function that makes each env."


def plan(env: Any, source: Any, item: str | None, *, freeze: bool, dry_run: bool) -> Plan:
    live = normalisers.in_env(env)
    if not live:
        remedy = _IN_WORKERS if normalisers.has_workers(env) else "Wrap it as the env of the training was wrapped."
        raise ValueError(f"{type(env).__name__} has no normaliser: no wrapper holds a `mean` and a `var`. {remedy}")
    item = None if item == sources.DEFAULT_ITEM else item
    origin, saved = _saved(source, item)
    report = WarmStartReport(origin, item or "", dry_run)
    loads: list[tuple[Normaliser, Statistics]] = []
    unused, pools = dict(saved), {}
    for one in live:
        names = normalisers.match(one, list(saved))
        if not names and item in saved and one.name != normalisers.REWARDS:  # item= names the statistics themselves
            names = [item]
        for name in names:
            if unused.pop(name, None):
                pools[name] = normalisers.pooled(name, saved[name])
        statistics = _only(origin, {name: pools[name] for name in names})
        shapes = _shape(statistics), _shape(vars(one.holder))
        result = "missing" if statistics is None else "loaded" if shapes[0] == shapes[1] else "mismatched"
        notes = []
        if statistics is not None and result == "loaded":
            if freeze:
                one.check_freezes()
            loads.append((one, statistics))
            count = len(saved[names[0]])
            notes = [f"pooled over {count} envs"] * (count > 1) + ["frozen"] * freeze
        if one.name not in getattr(report, result):  # each sub-env may have its own
            report._add(result, one.name, *shapes, ", ".join(notes))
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
        for one, statistics in loads:
            one.load(statistics)
            if freeze:
                one.freeze()

    return Plan(report, apply, bool(report.missing or report.mismatched or lacks_one))


def _saved(source: Any, item: str | None) -> tuple[str, dict[str, list[Statistics]]]:
    """Where the source is, and its statistics by dotted name."""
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
    if item:
        return {item: checkpoint.load(item)}
    if not checkpoint.items:  # `savegame.save` was given something other than a dict of items
        return checkpoint.load()
    return {name: checkpoint.load(name) for name in checkpoint.items if _LIKELY_ITEM.search(name)}


def _only(origin: str, candidates: Mapping[str, Statistics]) -> Statistics | None:
    first = next(iter(candidates.values()), None)
    if first is not None and not all(normalisers.equal(first, other) for other in candidates.values()):
        raise CheckpointNotFoundError(
            f"{origin} has several normalisers that differ: {', '.join(candidates)}. Choose one's env with item=."
        )
    return first


def _shape(statistics: Statistics | None) -> str:
    return "" if statistics is None else str(tuple(np.shape(statistics["mean"])))
