"""LeRobot's config, which each checkpoint has as its `meta`, so that a restart can tell what was edited."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from savegame import Checkpoint, SavegameError

log = logging.getLogger("savegame")

# They have no effect on the weights.
_HARMLESS = ("output_dir", "job_name", "trackio", "log_freq", "save_freq", "save_checkpoint", "save_checkpoint_to_hub")
_SECRET = "storage_options"


def of(cfg: Any) -> dict[str, str]:
    """Return the arguments as JSON, by their names on the command line."""
    return dict(_flattened(cfg.to_dict(), ""))


def _flattened(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if name == _SECRET:
            continue
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value)


def _saved_in(checkpoint: Checkpoint) -> dict[str, str]:
    meta = checkpoint.meta
    return dict(meta.get("arguments", {})) if isinstance(meta, Mapping) else {}


def warn_of_edits(report: Any, live: Mapping[str, str]) -> None:
    """Warn of arguments that differ from the checkpoint's. `report` is that of the resume."""
    saved = _saved_in(report.checkpoint)
    edits = [
        f"\n  --{name}: {saved[name]} -> {value}"
        for name, value in live.items()
        if saved.get(name, value) != value and name.partition(".")[0] not in _HARMLESS
    ]
    if edits:
        log.warning("These arguments are not those that step %d was trained with:%s", report.step, "".join(edits))
    if report.overwritten:
        log.warning("The checkpoint has overwritten edited settings. To keep one, give its path to --savegame.skip.")


def continue_tracking(cfg: Any, checkpoint: Checkpoint) -> None:
    """Give `cfg` the saved name of Trackio's run.

    Trackio finds a run by its name, which LeRobot makes up anew at each start.
    """
    try:
        name = json.loads(_saved_in(checkpoint).get("trackio.run_name", "null"))
    except SavegameError:  # the resume deals with a damaged checkpoint
        return
    if name is not None and cfg.trackio.run_name in (None, name):
        cfg.trackio.run_name = name
        cfg.trackio.resume = cfg.trackio.resume or "allow"
