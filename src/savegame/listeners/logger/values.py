"""Users' metrics and settings as plain JSON values."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import json
import numbers
import os
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from savegame.policy import quantities

UNSET = "(not set)"
_PLAIN = (float, int, str)


def add_metrics(row: dict[str, Any], metrics: Mapping[Any, Any], prefix: str) -> None:
    """Add metrics to a row under flat names: `{"loss": {"q": 1}}` becomes `train/loss/q`."""
    for key, value in metrics.items():
        key = key if type(key) is str else str(key)
        name = key if key.startswith(prefix) else prefix + key
        if type(value) in _PLAIN:
            row[name] = value
        elif isinstance(value, Mapping):
            add_metrics(row, value, f"{name}/")
        elif value is not None:
            row[name] = _metric(value, name)


def _metric(value: Any, name: str) -> float | str:
    plain = quantities.scalar(value)
    if isinstance(plain, numbers.Integral):
        return int(plain)
    if isinstance(plain, numbers.Real):
        return float(plain)
    if isinstance(plain, str | os.PathLike):
        return str(plain)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise TypeError(
        f"{name} must be one number or a string, not {type(value).__name__}{shape}. "
        "Log its mean, or use log_video() for frames."
    )


def settings_of(config: Any) -> dict[str, Any]:
    """Return a config as a dict that is equal to itself after a trip through JSON, and in the next process."""
    if config is None:
        return {}
    settings = _plain(config, ())
    if not isinstance(settings, dict):
        raise TypeError(
            f"config must be a dict, a dataclass, an argparse.Namespace or an OmegaConf, not {type(config).__name__}"
        )
    return settings


def _plain(value: Any, above: tuple[int, ...]) -> Any:
    """Return a value as JSON data. `above` has the ids of the containers that it lies in."""
    if value is None or type(value) in (bool, *_PLAIN):
        return value
    if id(value) in above:
        return "(itself)"
    above = (*above, id(value))
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        return _resolved(value, omegaconf, above)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(_plain(key, above)): _plain(inner, above) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, above) for inner in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(inner, above) for inner in value), key=json.dumps)
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        return _plain(listed, above)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))  # an address would differ at every start


def _resolved(node: Any, omegaconf: Any, above: tuple[int, ...]) -> Any:
    """Return an OmegaConf node as JSON data.

    It goes value by value, so that one which cannot be resolved here (`???`, `${hydra:...}`) stays as it was written.
    """
    written = omegaconf.OmegaConf.to_container(node, resolve=False)

    def value(key: Any) -> Any:
        try:
            return _plain(node[key], above)
        except omegaconf.errors.OmegaConfBaseException:
            return _plain(written[key], above)

    if isinstance(written, dict):
        return {str(_plain(key, above)): value(key) for key in written}
    return [value(index) for index in range(len(written))] if isinstance(written, list) else written


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted names: `{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value})
    return flat


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return `(old, new)` for each setting that differs, by dotted name."""
    old, new = flatten(before), flatten(now)
    pairs = {name: (old.get(name, UNSET), new.get(name, UNSET)) for name in {**old, **new}}
    # NaN is unequal to itself, but its text is not.
    return {name: (a, b) for name, (a, b) in pairs.items() if a != b and json.dumps(a) != json.dumps(b)}
