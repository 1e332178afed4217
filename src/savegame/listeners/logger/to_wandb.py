"""Weights & Biases: one W&B run for one savegame run, however often it is restarted."""

from __future__ import annotations

import inspect
import logging
import os
import re
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from savegame.listeners.logger.backend import Backend, need
from savegame.listeners.logger.history import values_of
from savegame.listeners.worker import Worker
from savegame.loop.deadline import Deadline
from savegame.loop.events import Alert, warn_unfinished
from savegame.store.logs import Row

log = logging.getLogger("savegame")

STEP = "step"  # the x axis. W&B's own step may never go back, and a resumed run's does
_NAME_CHARS = 128
_TAG_CHARS = 64
_TEARDOWN_SECONDS = 0.5
_TITLES = {
    "save_failed": ("A save failed", "ERROR"),
    "unhealthy": ("Weights turned NaN or infinite", "ERROR"),
    "disk_budget": ("Over the disk budget", "WARN"),
}


def check_options(options: Any) -> dict[str, Any] | None:
    """Return the arguments for `wandb.init`, or None where W&B is off."""
    if options is None or options is False:
        return None
    if options is not True and not isinstance(options, Mapping):
        raise TypeError(f"wandb must be True or a dict of wandb.init's arguments, not {options!r}")
    wandb = need("wandb", "wandb", "Logger(wandb=...)")
    given = {} if options is True else dict(options)
    if "config" in given:
        raise TypeError("wandb has a 'config': pass it as Logger(config)")
    if unknown := given.keys() - inspect.signature(wandb.init).parameters.keys():
        raise TypeError(f"wandb has {', '.join(sorted(map(repr, unknown)))}, which wandb.init does not take")
    return given


def artifact_name(name: str, run_id: str, kind: str) -> str:
    """Return a name that is valid whatever the run is called, and is no other run's, whose aliases it would take."""
    suffix = f"-{xxhash.xxh32_hexdigest(run_id.encode())}-{kind}"
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.") or "run"
    return stem[: _NAME_CHARS - len(suffix)] + suffix


class WandB(Backend):
    """The back end for W&B. It joins the W&B run that the script has started, or else starts and *owns* one."""

    name = "W&B"

    def __init__(self, options: dict[str, Any], settings: dict[str, Any], earlier_id: str | None, new_id: str) -> None:
        """Connect. `earlier_id` is the W&B run of the last start, and `new_id` is the same on any machine."""
        self._wandb = wandb = need("wandb", "wandb", "W&B")
        self._defined: set[str] = set()
        self.owned = wandb.run is None
        tags = [tag[:_TAG_CHARS] for tag in options.get("tags") or () if tag]
        if self.owned:
            wanted = options.get("id") or os.environ.get("WANDB_RUN_ID") or earlier_id or new_id
            options = {"resume": "allow", "allow_val_change": True, **options, "id": wanted, "tags": tags or None}
            self.run = wandb.init(config=settings, **options)
        else:
            self.run = wandb.run
            self.run.config.update(settings, allow_val_change=True)
            if tags:
                self.run.tags = tuple(dict.fromkeys((*(self.run.tags or ()), *tags)))
            if options.get("notes") and not self.run.notes:
                self.run.notes = options["notes"]
        if earlier_id and self.run.id != earlier_id and not self.run.disabled:
            log.warning(
                "This run was logging to the W&B run %s, and goes on in %s. Leave wandb.init to the Logger, or pass it "
                'id="%s", resume="allow".',
                *(earlier_id, self.run.id, earlier_id),
            )
        self.run.define_metric(STEP, hidden=True)
        self._closer = Worker("W&B's finish")  # that waits for W&B's server with no timeout

    def _log(self, values: dict[str, Any], step: int) -> None:
        for name in values.keys() - self._defined:  # one by one: a shared run's other metrics keep their axis
            self._defined.add(name)
            prefix, star, _ = name.partition("*")
            self.run.define_metric(prefix + star, step_metric=STEP)
        self.run.log({**values, STEP: step})

    def row(self, row: Row) -> None:
        self._log(values_of(row), row["step"])

    def video(self, name: str, path: Path, step: int) -> None:
        # The name becomes part of a file's path.
        safe = "/".join(re.sub(r"[^\w -]", "_", part)[:60] or "_" for part in name.split("/", 1))
        self._log({safe: self._wandb.Video(str(path), format="mp4")}, step)

    def alert(self, alert: Alert) -> None:
        title, level = _TITLES.get(alert.kind, (f"savegame: {alert.kind}"[:64], "WARN"))
        self.run.alert(title, alert.message[:4000], level=level)

    def upload(self, name: str, kind: str, files: Mapping[str, Path], aliases: list[str], facts: Row) -> None:
        """Upload an artifact, and return when W&B is done with the files.

        It reads them where they are, so it keeps no copy on the disk.
        """
        artifact = self._wandb.Artifact(name, type=kind, metadata=facts)
        for inner, path in files.items():
            artifact.add_file(str(path), name=inner, policy="immutable", skip_cache=True)
        self.run.log_artifact(artifact, aliases=aliases)
        if not (self.run.offline or self.run.disabled):
            artifact.wait()

    def mark_preempted(self) -> None:
        if self.owned:
            self._closer.submit(self.run.mark_preempting)

    def close(self, error: BaseException | None, deadline: Deadline) -> None:
        """Finish the W&B run, unless the user started it: then it is the user's to finish."""
        if self.owned:
            code = error.code if isinstance(error, SystemExit) else error
            exit_code = code if isinstance(code, int) else int(code is not None)
            self._closer.submit(partial(self.run.finish, exit_code=exit_code))
        if not self._closer.stop(deadline):
            warn_unfinished("W&B")
            self._let_go()

    def _let_go(self) -> None:
        """Remove W&B's exit handler, which would wait for ever too.

        `teardown` does that before it starts to wait, so it is left running on a thread.
        """
        thread = threading.Thread(target=self._wandb.teardown, args=(1,), name="savegame-wandb", daemon=True)
        thread.start()
        thread.join(_TEARDOWN_SECONDS)
