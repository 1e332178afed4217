"""Reads the files under a run's `logs` folder, which a Logger writes."""

from __future__ import annotations

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from savegame.errors import SavegameError

FOLDER = "logs"
METRICS = "metrics.jsonl"  # the line of training that the run is on
ABANDONED = "abandoned.jsonl"  # rows that a resume or a rollback went back over
EVENTS = "events.jsonl"  # starts, saves, alerts and ends: all that happened, on any line
CONFIG = "config.json"
VIDEOS = "videos"

Row = dict[str, Any]  # "step", "time", and values under names such as "train/loss"


class Curve(NamedTuple):
    """One metric: its steps in rising order, and its value at each."""

    steps: np.ndarray
    values: np.ndarray


def parse(line: bytes) -> Row | None:
    """Return the row in a line, or None for a line that a crash tore or a power cut filled with zeros."""
    try:
        row = json.loads(line) if line.endswith(b"\n") else None
    except (ValueError, RecursionError):
        return None
    whole = type(row) is dict and type(row.get("step")) is int and type(row.get("time")) in (int, float)
    return row if whole else None


def read(path: Path) -> Iterator[Row]:
    """Yield the whole rows of a file that may be missing, damaged or still growing."""
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        yield from filter(None, map(parse, file))


def curves(rows: Iterable[Row]) -> dict[str, Curve]:
    """Return the numbers in these rows, by name. Values of one step stay in the order in which they were logged."""
    steps: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in rows:
        if not 0 <= row["step"] < 1 << 63:
            continue
        for name, value in row.items():
            if type(value) in (float, int) and name not in ("step", "time"):
                steps[name].append(row["step"])
                values[name].append(value if type(value) is float or abs(value) < 1e308 else math.nan)
    found = {}
    for name in steps:
        order = np.argsort(steps[name], kind="stable")
        found[name] = Curve(np.array(steps[name])[order], np.array(values[name])[order])
    return found


def metrics(run: Path) -> dict[str, Curve]:
    return curves(read(run / FOLDER / METRICS))


def config(run: Path) -> dict[str, Any]:
    """Return the settings of the run's last start, or an empty dict if none were recorded."""
    path = run / FOLDER / CONFIG
    try:
        settings = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise SavegameError(f"{path} cannot be read: {error}. The run's next start writes it again.") from error
    if not isinstance(settings, dict):
        raise SavegameError(f"{path} is not a JSON object. The run's next start writes it again.")
    return settings
