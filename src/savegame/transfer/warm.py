"""Starts a module from weights that need not fit it exactly."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from savegame.errors import StateMismatchError
from savegame.format.leaves import import_torch, is_tensor
from savegame.format.nodes import matches
from savegame.policy import quantities
from savegame.state.sharded import is_sharded
from savegame.state.torch_kinds import ModuleKind, Submodules, is_lazy
from savegame.transfer import naming, resizing, sources

__all__ = ["WarmStartReport", "warm_start"]

log = logging.getLogger("savegame")

_RESULTS = ("loaded", "resized", "mismatched", "missing", "unexpected", "excluded")
_ROWS_EACH = 20


@dataclass(repr=False)
class WarmStartReport:
    """Each weight's name is in one list. It prints as a table."""

    source: str
    item: str  # where in the source the weights were found; "" for all of it
    dry_run: bool
    loaded: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)  # in both, but left as it was
    missing: list[str] = field(default_factory=list)  # only in the module
    unexpected: list[str] = field(default_factory=list)  # only in the source, under the source's name
    excluded: list[str] = field(default_factory=list)
    _cells: dict[tuple[str, str], tuple[str, str, str]] = field(default_factory=dict)
    _hints: list[str] = field(default_factory=list)

    def _add(self, result: str, name: str, saved: Any, live: Any, note: str = "") -> None:
        getattr(self, result).append(name)
        self._cells[result, name] = (_shape(saved), _shape(live), note)

    def _table(self) -> list[str]:
        rows = [("result", "weight", "source", "module", "")]
        for result in _RESULTS:
            names = getattr(self, result)
            rows += ((result, name, *self._cells[result, name]) for name in names[:_ROWS_EACH])
            if len(names) > _ROWS_EACH:
                rows.append((result, f"and {len(names) - _ROWS_EACH} more", "", "", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [*(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows), *self._hints]

    @property
    def _origin(self) -> str:
        return f"{self.source} ({self.item})" if self.item else self.source

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(names)} {result}" for result in _RESULTS if (names := getattr(self, result)))
        title = "Dry run of a warm start" if self.dry_run else "Warm start"
        return "\n".join([f"{title} from {self._origin}: {counts}", *self._table()])


def warm_start(
    module: Any,
    source: Any,
    *,
    item: str | None = sources.DEFAULT_ITEM,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    rename: naming.Rename | None = None,
    resize: bool = False,
    zero_new_inputs: bool = False,
    dry_run: bool = False,
) -> WarmStartReport:
    """Load the weights that fit into a torch module, and report on the rest. Nothing else is restored.

    `source` is a run, a checkpoint, whatever `read_foreign` opens, a state dict or a module, and `item` the place of
    the weights in it. `rename` changes the source's names; `include` and `exclude` then choose among the module's.
    `resize` copies the overlap of weights of another shape, and `zero_new_inputs` makes layers ignore added inputs.
    """
    if not isinstance(module, import_torch().nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if item is not None and not isinstance(item, str):
        raise TypeError(f"item must be a name or a dotted path, not {item!r}")
    if zero_new_inputs and not resize:
        raise ValueError("zero_new_inputs needs resize=True")
    choice, renamer = _Choice(include, exclude), naming.Renamer(rename)
    layers = Submodules(module)
    state = layers.rename(module.state_dict(), layers.plain)
    live = {name: value for name, value in state.items() if is_tensor(value) or name.endswith(sources.EXTRA_STATE)}
    if not live or any(is_tensor(value) and value.is_meta for value in live.values()):
        problem = "weights on the meta device. Call its to_empty() first" if live else "no weights"
        raise ValueError(f"module has {problem}.")
    known = set(map(naming.bare, live))
    found = sources.find_weights(source, item, lambda name: naming.bare(name) in known)
    pairs, left = naming.pair(found.values, live, renamer)
    choice.check([*live, *left.values()])

    report = WarmStartReport(found.origin, found.item, bool(dry_run))
    new: dict[str, Any] = {}
    writers: dict[Any, tuple[str, str]] = {}  # a live tensor's memory -> the name that fills it, and how
    own = {_memory(name, value) for name, value in live.items()} - live.keys()
    for name, saved_name in pairs.items():
        saved, current = _as_tensor(found.values[saved_name]), live[name]
        if name not in choice:
            continue
        fits = not is_tensor(current) or is_lazy(current) or _shape(saved) == _shape(current)
        if fits or name.endswith(sources.EXTRA_STATE):
            # The source may be the module's own memory, which loading overwrites one weight after another.
            result, value = "loaded", saved.clone() if _memory(name, saved) in own else saved
        elif resize and saved.ndim == current.ndim:
            owner, _, own_name = name.rpartition(".")
            layer = layers.by_name.get(owner)
            result, value = (
                "resized",
                resizing.resized(saved, _whole(current), own_name, layer, zero_new_inputs=zero_new_inputs),
            )
        else:
            continue
        first, _ = writers.setdefault(_memory(name, current), (name, result))
        if first == name or _equal(new[first], value):
            new[name] = value

    for name, current in live.items():
        saved = found.values[pairs[name]] if name in pairs else None
        first, result = writers.get(_memory(name, current), ("", ""))
        if name in new:
            report._add(result, name, saved, current, "" if pairs[name] == name else f"from {pairs[name]}")
        elif first:
            differs = name in pairs and name in choice
            note = f"tied to {first}" + (", and has the values of that" if differs else "")
            report._add("mismatched" if differs else result, name, saved, current, note)
        else:
            result = "excluded" if name not in choice else "mismatched" if name in pairs else "missing"
            report._add(result, name, saved, current)
    for name, target in left.items():
        if target in choice:
            report._add("unexpected", name, found.values[name], None, "" if target == name else f"as {target}")
    report._hints = _hints(report, found, live, resize)

    if not new:
        lines = [f"Nothing in {report._origin} fits the module, which is unchanged.", *report._table()]
        raise StateMismatchError("\n".join(lines))
    if not dry_run:
        state.update((name, _placed_like(live[name], value)) for name, value in new.items())
        ModuleKind().restore(module, state, {})
        log.log(logging.WARNING if report.missing or report.mismatched else logging.INFO, "%s", report)
    return report


class _Choice:
    """The names that `include` and `exclude` leave."""

    def __init__(self, include: str | Iterable[str] | None, exclude: str | Iterable[str] | None) -> None:
        self._include = _patterns("*" if include is None else include, "include")
        self._exclude = _patterns(() if exclude is None else exclude, "exclude")

    def __contains__(self, name: str) -> bool:
        return _named(name, self._include) and not _named(name, self._exclude)

    def check(self, names: list[str]) -> None:
        for option, patterns in (("include", self._include), ("exclude", self._exclude)):
            for pattern in patterns:
                if not any(_named(name, [pattern]) for name in names):
                    log.warning("%s=%r names no weight. Their names are like %s.", option, pattern, names[0])


def _patterns(given: Any, option: str) -> list[str]:
    return [pattern.removesuffix(".") for pattern in quantities.names(given, option)]


def _named(name: str, patterns: list[str]) -> bool:
    return any(matches(name, pattern) or matches(naming.unwrapped(name), pattern) for pattern in patterns)


def _hints(report: WarmStartReport, found: sources.Weights, live: dict[str, Any], resize: bool) -> list[str]:
    hints, nothing = [], not report.loaded and not report.resized
    rules = naming.suggest(
        {name: _shape(found.values[name]) for name in report.unexpected},
        {name: _shape(live[name]) for name in report.missing},
    )
    if rules:
        hints.append(f"If these are the same weights under other names, pass rename={json.dumps(rules)}.")
    elif nothing and report.unexpected and report.missing:
        example = json.dumps({report.unexpected[0]: report.missing[0]})
        hints.append(f"No names are alike. Pair them with rename=, as in {example}.")
    if not resize and any(not report._cells["mismatched", name][2] for name in report.mismatched):
        hints.append("resize=True copies the overlap of weights whose sizes differ.")
    if nothing and report.excluded:
        hints.append("Check include= and exclude=, which go by the module's names.")
    if nothing and (others := [path for path in found.candidates if path and path != found.item]):
        hints.append(f"Other candidates for item=: {', '.join(others[:30])}.")
    return hints


def _shape(value: Any) -> str:
    return "lazy" if is_lazy(value) else str(tuple(value.shape)) if hasattr(value, "shape") else ""


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return import_torch().from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    return _whole(value).detach() if is_tensor(value) else value


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def _placed_like(live: Any, value: Any) -> Any:
    if not is_sharded(live):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(live.dtype), live.device_mesh, live.placements)


def _memory(name: str, value: Any) -> Any:
    """Equal for the names of tied weights."""
    if not is_tensor(value) or is_lazy(value) or is_sharded(value) or value.is_sparse or not value.numel():
        return name
    return value.device, value.data_ptr(), value.shape, value.stride()


def _equal(one: Any, other: Any) -> bool:
    return one is other or (one.dtype == other.dtype and bool(import_torch().equal(one.cpu(), other.cpu())))
