"""Starts a module from weights that need not fit it exactly, and an env from another's statistics."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from savegame.arrays import import_torch, is_tensor
from savegame.errors import StateMismatchError
from savegame.format.nodes import matches
from savegame.policy import quantities
from savegame.state.handlers.modules import ModuleHandler, Submodules, is_lazy
from savegame.state.sharded import is_sharded
from savegame.transfer import naming, normalisers, resizing, sources, suggesting, warm_envs
from savegame.transfer.warm_report import Plan, WarmStartReport, joined

__all__ = ["WarmStartReport", "warm_start"]

log = logging.getLogger("savegame")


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
    freeze: bool = True,
    dry_run: bool = False,
) -> WarmStartReport:
    """Load the weights that fit into a torch module, or the statistics into an env's normalisers. Report on the rest.

    Args:
        module: A torch module, an env, or a dict of them by item: `{"policy": policy, "envs": env}`. The env may
            hold another number of envs than the saved one.
        source: A run, a checkpoint, whatever `read_foreign` opens, a state dict, a module or an env.
        item: The place of the weights or of the env in the source, as a dotted path.
        include: Patterns for the module's names to load. All by default.
        exclude: Patterns for the module's names to leave as they are.
        rename: Rules such as `{"actor": "pi"}`, or a function, that change the source's names.
        resize: Copy the overlap of weights that have another shape.
        zero_new_inputs: With `resize`, make layers ignore the added inputs.
        freeze: Stop an env's normalisers from updating, as an evaluation needs. Pass False to train on.
        dry_run: Report, and change nothing.
    """
    if item is not None and not isinstance(item, str):
        raise TypeError(f"item must be a name or a dotted path, not {item!r}")
    if zero_new_inputs and not resize:
        raise ValueError("zero_new_inputs needs resize=True")
    choice, dry_run = _Choice(include, exclude), bool(dry_run)

    def plan_for(target: Any, source: Any, item: str | None) -> Plan:
        if sources.is_module(target):
            return _plan(target, source, item, choice, rename, resize, zero_new_inputs, dry_run)
        return warm_envs.plan(target, source, item, freeze=bool(freeze), dry_run=dry_run)

    several = isinstance(module, Mapping) and bool(module) and all(isinstance(name, str) for name in module)
    targets = list(module.values()) if several else [module]
    if not all(sources.is_module(target) or normalisers.is_env(target) for target in targets):
        kinds = ", ".join(dict.fromkeys(type(target).__name__ for target in targets))
        given = f"a dict of {kinds}" if several else kinds
        raise TypeError(f"module must be a torch.nn.Module, an env, or a dict of them by item, not {given}")
    if not any(map(sources.is_module, targets)) and (include is not None or exclude or rename or resize):
        raise ValueError("include, exclude, rename and resize apply to a module's weights, and not to an env.")
    if several and item != sources.DEFAULT_ITEM:
        raise ValueError("The keys of the dict are the items, so item= cannot be given too.")
    if several:
        opened = sources.open_any(source, None)  # once, so that all come from one checkpoint of a live run
        plan = joined({name: plan_for(target, opened, name) for name, target in module.items()})
    else:
        plan = plan_for(module, source, item)
    if not dry_run:
        plan.apply()
        log.log(logging.WARNING if plan.doubtful else logging.INFO, "%s", plan.report)
    return plan.report


def _plan(
    module: Any,
    source: Any,
    item: str | None,
    choice: _Choice,
    rename: naming.Rename | None,
    resize: bool,
    zero_new_inputs: bool,
    dry_run: bool,
) -> Plan:
    renamer = naming.Renamer(rename)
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

    report = WarmStartReport(found.origin, found.item, dry_run)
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
        shapes = _shape(found.values[pairs[name]]) if name in pairs else "", _shape(current)
        first, result = writers.get(_memory(name, current), ("", ""))
        if name in new:
            report._add(result, name, *shapes, "" if pairs[name] == name else f"from {pairs[name]}")
        elif first:
            differs = name in pairs and name in choice
            note = f"tied to {first}" + (", and has the values of that" if differs else "")
            report._add("mismatched" if differs else result, name, *shapes, note)
        else:
            result = "excluded" if name not in choice else "mismatched" if name in pairs else "missing"
            report._add(result, name, *shapes)
    for name, target in left.items():
        if target in choice:
            report._add("unexpected", name, _shape(found.values[name]), "", "" if target == name else f"as {target}")
    report._hints = _hints(report, found, live, rename, resize)

    if not new:
        lines = [f"Nothing in {report._origin} fits the module, which is unchanged.", *report._table()]
        raise StateMismatchError("\n".join(lines))

    def apply() -> None:
        state.update((name, _placed_like(live[name], value)) for name, value in new.items())
        ModuleHandler().restore(module, state, {})

    return Plan(report, apply, bool(report.missing or report.mismatched))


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


def _hints(
    report: WarmStartReport, found: sources.Weights, live: dict[str, Any], rename: naming.Rename | None, resize: bool
) -> list[str]:
    hints, nothing = [], not report.loaded and not report.resized
    if report.unexpected and report.missing:
        saved = {name: _shape(value) for name, value in found.values.items()}
        own = {name: _shape(value) for name, value in live.items()}
        # Rules cannot be added to a function.
        hint = (
            None if callable(rename) else suggesting.hint(saved, own, report.unexpected, report.missing, rename or {})
        )
        if hint or nothing:
            hints.append(hint or suggesting.example(saved, {name: own[name] for name in report.missing}))
    if not resize and any(not report._cells["mismatched", name][2] for name in report.mismatched):
        hints.append("resize=True copies the overlap of weights whose sizes differ.")
    if nothing and report.excluded:
        hints.append("Check include= and exclude=, which go by the module's names.")
    if nothing and (others := [path for path in found.candidates if path and path != found.item]):
        hints.append(f"Other candidates for item=: {', '.join(others[:30])}.")
    return [*hints, found.hint.strip()] if found.hint else hints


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
