"""Gives an env the statistics of another's normalisers, whatever the number of envs on either side.

A normaliser is any object with a `mean` and a `var`. Its *place* is the keys and attributes that lead to it, and a
*layer* is an env or one of the wrappers around it.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from savegame.arrays import is_tensor
from savegame.errors import StateMismatchError

Statistics = dict[str, Any]  # "mean", "var", "count", and whatever other numbers the normaliser keeps
KeyPath = tuple[str | int, ...]

REWARDS = "return_rms"
_ALIASES = {"ret_rms": REWARDS}  # Stable-Baselines3's name for Gymnasium's
_LONGEST_SEARCH = 100_000  # values of one list or dict: a longer one is experience


@dataclass
class Normaliser:
    """Running statistics in a live env."""

    layer: Any  # the wrapper that holds them
    place: KeyPath  # in that wrapper: an attribute, and a key if the observations are a dict
    holder: Any

    @property
    def name(self) -> str:
        return name_of(self.place)

    def load(self, statistics: Statistics) -> None:
        for field, live in _numbers_in(vars(self.holder)).items():
            value = statistics.get(field, live)
            if is_tensor(live):
                setattr(self.holder, field, live.new_tensor(_copy_of(value)))
            else:
                setattr(self.holder, field, _copy_of(value))

    def check_freezes(self) -> None:
        if not (self._switch or self._is_old_gym):
            raise ValueError(
                f"{type(self.layer).__name__} cannot be frozen: it has neither `update_running_mean` nor `training`. "
                "Pass freeze=False, and stop its updates yourself."
            )

    def freeze(self) -> None:
        if self._switch:
            setattr(self.layer, self._switch, False)
        else:
            self.holder.update = _ignore

    @property
    def _switch(self) -> str | None:
        """The name of the attribute that turns the updates off, if there is one.

        It is looked up on this layer alone, since a wrapper passes unknown names on to the env inside.
        """
        names = ("update_running_mean", "training")
        return next((name for name in names if name in vars(self.layer) or hasattr(type(self.layer), name)), None)

    @property
    def _is_old_gym(self) -> bool:
        """True for Gym's own wrappers. Before Gymnasium 1.0 they have no switch, and change only through `update`."""
        return type(self.layer).__module__ in ("gym.wrappers.normalize", "gymnasium.wrappers.normalize")


def _ignore(batch: Any) -> None:
    pass


def is_env(value: Any) -> bool:
    return not isinstance(value, type) and all(callable(getattr(type(value), name, None)) for name in ("step", "reset"))


def _layers(env: Any) -> Iterator[Any]:
    """Yield the env, its wrappers and those of its sub-envs in this process."""
    yield env
    own = getattr(env, "__dict__", {})
    for inner in [own.get("env"), own.get("venv"), *(own["envs"] if isinstance(own.get("envs"), list) else ())]:
        if is_env(inner):
            yield from _layers(inner)


def has_workers(env: Any) -> bool:
    return any("processes" in getattr(layer, "__dict__", {}) for layer in _layers(env))


def in_env(env: Any) -> list[Normaliser]:
    """Return the normalisers in all of an env's layers."""
    found = []
    for layer in _layers(env):
        for attribute, value in getattr(layer, "__dict__", {}).items():
            holders: dict[KeyPath, Any] = {(attribute,): value}
            if isinstance(value, dict):
                holders = {(attribute, key): holder for key, holder in value.items()}
            for place, holder in holders.items():
                if _statistics(getattr(holder, "__dict__", {})):
                    found.append(Normaliser(layer, place, holder))
    return found


def tree_of(env: Any) -> list[Any]:
    """Return a live env's statistics in the form that `in_tree` reads."""
    return [{type(normaliser.layer).__name__: {normaliser.name: normaliser.holder}} for normaliser in in_env(env)]


def in_tree(value: Any, place: KeyPath = (), seen: set[int] | None = None) -> Iterator[tuple[KeyPath, Statistics]]:
    """Yield the statistics in what `load` or `read_foreign` returned. Those that several envs share come once."""
    seen = set() if seen is None else seen
    children = _children(value)
    if not children or id(value) in seen:
        return
    seen.add(id(value))
    if statistics := _statistics(children):
        yield place, statistics
        return
    for key, child in children.items():
        # Format 1 keeps an object's attributes under "fields", beside its class.
        is_wrapping = key == "fields" and "$" in children
        yield from in_tree(child, place if is_wrapping else (*place, key), seen)


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping | list | tuple):
        if len(value) > _LONGEST_SEARCH:
            return {}
        return value if isinstance(value, Mapping) else dict(enumerate(value))
    return {} if callable(value) else getattr(value, "__dict__", {})


def _numbers_in(fields: Mapping[Any, Any]) -> Statistics:
    return {
        name: value
        for name, value in fields.items()
        if is_tensor(value) or (isinstance(value, np.ndarray | numbers.Real) and not isinstance(value, bool))
    }


def _statistics(fields: Mapping[Any, Any]) -> Statistics | None:
    """Return the numbers among these fields if they are a normaliser's, and otherwise None."""
    found = _numbers_in(fields) if "mean" in fields and "var" in fields else {}
    return found if "mean" in found and "var" in found else None


def _copy_of(value: Any) -> Any:
    """Return a number or a NumPy array that shares no memory with the source."""
    if is_tensor(value):
        return value.detach().cpu().numpy().copy()
    return value.copy() if isinstance(value, np.ndarray) else value


def name_of(place: KeyPath) -> str:
    return ".".join(_ALIASES.get(str(part), str(part)) for part in place)


def group(found: list[tuple[KeyPath, Statistics]]) -> dict[str, list[Statistics]]:
    """Group statistics by name. Those whose places differ only in the index of a sub-env are one group."""
    groups: dict[str, list[Statistics]] = {}
    for place, statistics in found:
        groups.setdefault(name_of(tuple(part for part in place if not isinstance(part, int))), []).append(statistics)
    return groups


def match(live: Normaliser, names: list[str]) -> list[str]:
    """Return the names of the saved groups that may be this normaliser's."""
    alike = [name for name in names if f".{name}".endswith(f".{live.name}")]
    return [name for name in alike if type(live.layer).__name__ in name.split(".")] or alike


def pooled(name: str, parts: list[Statistics]) -> Statistics:
    """Return what one normaliser would hold if it had seen the observations of them all."""
    parts = [{field: _copy_of(value) for field, value in part.items()} for part in parts]
    first = parts[0]
    if all(equal(first, part) for part in parts[1:]):
        return first
    moments = ("mean", "var", "count")
    rests = [{field: value for field, value in part.items() if field not in moments} for part in parts]
    if "count" not in first or not all(equal(rests[0], rest) for rest in rests):
        raise StateMismatchError(
            f"{name} differs between {len(parts)} envs, and only a mean, a var and a count can be pooled. "
            "Choose one env's with item=."
        )
    means, variances, counts = ([np.asarray(part[field], np.float64) for part in parts] for field in moments)
    total = sum(counts)
    mean = sum(count * own_mean for count, own_mean in zip(counts, means, strict=True)) / total
    spreads = (var + (own_mean - mean) ** 2 for var, own_mean in zip(variances, means, strict=True))
    var = sum(count * spread for count, spread in zip(counts, spreads, strict=True)) / total
    dtype = np.asarray(first["mean"]).dtype
    return {**first, "mean": np.asarray(mean, dtype), "var": np.asarray(var, dtype), "count": np.asarray(total)[()]}


def equal(one: Statistics, other: Statistics) -> bool:
    if one.keys() != other.keys():
        return False
    return all(np.array_equal(_copy_of(one[key]), _copy_of(other[key])) for key in one)
