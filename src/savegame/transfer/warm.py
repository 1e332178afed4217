"""Starts a module from weights that need not fit it exactly, and an env from another's statistics."""

from __future__ import annotations

import logging
import operator
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Protocol

from savegame.errors import StateMismatchError
from savegame.format.paths import matches
from savegame.policy import quantities
from savegame.transfer import naming, normalisers, sources, suggesting, warm_envs, warm_jax
from savegame.transfer.warm_modules import TorchModule, shape_of
from savegame.transfer.warm_report import PendingLoad, WarmStartReport, joined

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
    """Load the weights that fit into a model, or the statistics into an env's normalisers. Report on the rest.

    Args:
        module: A torch or nnx module, a dict of JAX parameters, an env, or a dict of those by item:
            `{"policy": policy, "envs": env}`. The env may hold another number of envs than the saved one.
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
    selected, dry_run = _NameFilter(include, exclude), bool(dry_run)

    def plan_for(target: Any, source: Any, item: str | None) -> PendingLoad:
        if not _has_weights(target):
            return warm_envs.plan(target, source, item, freeze=bool(freeze), dry_run=dry_run)
        assign = partial(operator.setitem, module, item)
        model = TorchModule(target) if sources.is_module(target) else warm_jax.JaxModel(target, assign)
        return _plan(model, source, item, selected, rename, resize, zero_new_inputs, dry_run)

    several = _is_dict_of_items(module, item)
    targets = list(module.values()) if several else [module]
    if not all(_has_weights(target) or normalisers.is_env(target) for target in targets):
        kinds = ", ".join(dict.fromkeys(type(target).__name__ for target in targets))
        given = f"a dict of {kinds}" if several else kinds
        raise TypeError(
            "module must be a torch.nn.Module, an nnx.Module, a dict of JAX arrays, an env, "
            f"or a dict of them by item, not {given}"
        )
    if not several and warm_jax.is_tree(module) and not warm_jax.can_fill(module):
        raise TypeError(f"{type(module).__name__} {warm_jax.IMMUTABLE}")
    if not any(map(_has_weights, targets)) and (include is not None or exclude or rename or resize):
        raise ValueError("include, exclude, rename and resize apply to a module's weights, and not to an env.")
    if several and item != sources.DEFAULT_ITEM:
        raise ValueError("The keys of the dict are the items, so item= cannot be given too.")
    if several:
        # The source is opened once, so that all items come from one checkpoint of a live run.
        opened = sources.open_any(warm_jax.by_name(source), None)
        plan = joined({name: plan_for(target, opened, name) for name, target in module.items()})
    else:
        plan = plan_for(module, warm_jax.by_name(source), item)
    if not dry_run:
        plan.apply()
        log.log(logging.WARNING if plan.doubtful else logging.INFO, "%s", plan.report)
    return plan.report


def _has_weights(target: Any) -> bool:
    return sources.is_module(target) or warm_jax.is_tree(target)


def _is_dict_of_items(value: Any, item: str | None) -> bool:
    """Tell a dict of models and envs from a dict of JAX's arrays that is one model, as flax's parameters are."""
    if not isinstance(value, Mapping) or not value or not all(isinstance(name, str) for name in value):
        return False
    if not warm_jax.is_tree(value):
        return True
    if not isinstance(value, dict):
        return False
    for inner in value.values():
        if sources.is_module(inner) or warm_jax.is_module(inner) or normalisers.is_env(inner):
            return True
    return item == sources.DEFAULT_ITEM and item in value


class _Model(Protocol):
    """The interface through which a warm start reads and fills a framework's weights."""

    live: dict[str, Any]

    def find(self, source: Any, item: str | None, rename: naming.Rename | None) -> sources.Weights:
        """Return the source's weights that are meant for this model."""

    def fitted(self, name: str, saved: Any) -> Any:
        """Return the value that `load` takes for this name. It shares no memory with the model."""

    def fits(self, name: str, saved: Any) -> bool:
        """Return True if `saved` can be loaded as it is."""

    def resized(self, name: str, saved: Any, zero_new_inputs: bool) -> Any:
        """Return a value for `load` as `fitted` does: the live values, with the overlap taken from `saved`."""

    def memory(self, name: str) -> Any:
        """Return a key that is equal for the names of tied weights."""

    def load(self, new: dict[str, Any]) -> None:
        """Put these values into the model, and leave its other weights as they are."""


def _plan(
    model: _Model,
    source: Any,
    item: str | None,
    selected: _NameFilter,
    rename: naming.Rename | None,
    resize: bool,
    zero_new_inputs: bool,
    dry_run: bool,
) -> PendingLoad:
    """Pair a model's weights with the source's, and return the load without making it."""
    renamer, live = naming.Renamer(rename), model.live
    found = model.find(source, item, rename)
    pairs, left = naming.pair(found.values, live, renamer)
    selected.warn_of_unused([*live, *left.values()])

    report = WarmStartReport(found.origin, found.item, dry_run)
    new: dict[str, Any] = {}
    writers: dict[Any, tuple[str, str]] = {}  # a live weight's memory -> the name that fills it, and how
    for name, saved_name in pairs.items():
        saved = found.values[saved_name]
        if name not in selected:
            continue
        if model.fits(name, saved):
            result, value = "loaded", model.fitted(name, saved)
        elif resize and saved.ndim == live[name].ndim:
            result, value = "resized", model.resized(name, saved, zero_new_inputs)
        else:
            continue
        first, _ = writers.setdefault(model.memory(name), (name, result))
        if first == name or _equal(new[first], value):
            new[name] = value

    for name, current in live.items():
        shapes = shape_of(found.values[pairs[name]]) if name in pairs else "", shape_of(current)
        first, result = writers.get(model.memory(name), ("", ""))
        if name in new:
            report._add(result, name, *shapes, "" if pairs[name] == name else f"from {pairs[name]}")
        elif first:
            differs = name in pairs and name in selected
            note = f"tied to {first}" + (", and has the values of that" if differs else "")
            report._add("mismatched" if differs else result, name, *shapes, note)
        elif name not in selected:
            report._add("excluded", name, *shapes)
        else:
            report._add("mismatched" if name in pairs else "missing", name, *shapes)
    for name, target in left.items():
        if target in selected:
            report._add("unexpected", name, shape_of(found.values[name]), "", "" if target == name else f"as {target}")
    report._hints = [*_rename_hints(report, found, live, pairs, rename), *_other_hints(report, found, resize)]

    if not new:
        lines = [f"Nothing in {report._origin} fits the module, which is unchanged.", *report._table()]
        raise StateMismatchError("\n".join(lines))
    return PendingLoad(report, lambda: model.load(new), bool(report.missing or report.mismatched))


class _NameFilter:
    """The names that `include` and `exclude` leave."""

    def __init__(self, include: str | Iterable[str] | None, exclude: str | Iterable[str] | None) -> None:
        self._include = _patterns("*" if include is None else include, "include")
        self._exclude = _patterns(() if exclude is None else exclude, "exclude")

    def __contains__(self, name: str) -> bool:
        return _matches_any(name, self._include) and not _matches_any(name, self._exclude)

    def warn_of_unused(self, names: list[str]) -> None:
        """Warn of each pattern that matches none of these names."""
        for option, patterns in (("include", self._include), ("exclude", self._exclude)):
            for pattern in patterns:
                if not any(_matches_any(name, [pattern]) for name in names):
                    log.warning("%s=%r names no weight. Their names are like %s.", option, pattern, names[0])


def _patterns(given: Any, option: str) -> list[str]:
    return [pattern.removesuffix(".") for pattern in quantities.names(given, option)]


def _matches_any(name: str, patterns: list[str]) -> bool:
    return any(matches(name, pattern) or matches(naming.unwrapped(name), pattern) for pattern in patterns)


def _rename_hints(
    report: WarmStartReport,
    found: sources.Weights,
    live: dict[str, Any],
    pairs: dict[str, str],
    rename: naming.Rename | None,
) -> list[str]:
    """Return the advice on how to fill the missing weights from the source's spare ones, if there is any."""
    if not report.missing:
        return []
    saved_shapes, live_shapes = _shapes(found.values), _shapes(live)
    if not callable(rename):  # rules cannot be added to a function
        attempt = suggesting.Attempt(
            item=found.item,
            given=rename or {},
            saved=saved_shapes,
            outside=_shapes(found.outside),
            live=live_shapes,
            paired={saved_name: name for name, saved_name in pairs.items()},
            unexpected=report.unexpected,
            missing=report.missing,
        )
        if hint := suggesting.hint(attempt):
            return [hint]
    if report.unexpected and not report.loaded and not report.resized:
        return [suggesting.example(saved_shapes, {name: live_shapes[name] for name in report.missing})]
    return []


def _shapes(weights: dict[str, Any]) -> dict[str, str]:
    return {name: shape_of(value) for name, value in weights.items()}


def _other_hints(report: WarmStartReport, found: sources.Weights, resize: bool) -> list[str]:
    """Return the advice on `resize`, `include` and `item`, and on what was left out of the source."""
    hints = []
    nothing = not report.loaded and not report.resized
    if not resize and any(not report._cells["mismatched", name][2] for name in report.mismatched):
        hints.append("resize=True copies the overlap of weights whose sizes differ.")
    if nothing and report.excluded:
        hints.append("Check include= and exclude=, which go by the module's names.")
    if nothing and (others := [path for path in found.candidates if path and path != found.item]):
        hints.append(f"Other candidates for item=: {', '.join(others[: sources.MOST_LISTED])}.")
    return [*hints, found.hint.strip()] if found.hint else hints


def _equal(one: Any, other: Any) -> bool:
    """Compare two values for tied weights. Both are tensors, since only torch ties weights."""
    return one is other or (one.dtype == other.dtype and bool(one.cpu().equal(other.cpu())))
