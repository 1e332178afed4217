"""Checkpoints' items as W&B artifacts, with the aliases `latest`, `best` and `final`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from savegame.errors import CheckpointNotFoundError
from savegame.format import names
from savegame.listeners.logger.to_wandb import WandB, artifact_name
from savegame.listeners.worker import Worker
from savegame.loop.deadline import Deadline
from savegame.loop.events import warn_unfinished
from savegame.run import Checkpoint, Run, stored

KINDS = ("model", "buffer")


class Artifacts:
    """The uploads of one session to W&B, done in the background."""

    def __init__(
        self,
        wandb: WandB,
        run: Run,
        name: str,
        items: Mapping[str, list[str]],
        alert: Callable[[str, str], None],
        deadline: Deadline,
    ) -> None:
        self._wandb, self._run, self._alert, self._deadline = wandb, run, alert, deadline
        self._items = {kind: listed for kind, listed in items.items() if listed}
        self.names = {kind: artifact_name(name, str(wandb.run.id), kind) for kind in KINDS}
        self._best: Checkpoint | None = None
        self._latest: Checkpoint | None = None
        self._worker = Worker("artifacts", lambda error: alert("upload", f"An upload to W&B failed: {error}"))

    def committed(self, checkpoint: Checkpoint) -> None:
        if not self._items or not checkpoint.healthy:
            return
        best = self._run.best
        # A score can arrive late, and a restart can cut an upload short. W&B calls whatever comes last `latest`.
        if best is not None and best not in (self._best, checkpoint):
            with suppress(CheckpointNotFoundError):
                self._submit(best, ["best"])
            self._latest = None
        if checkpoint != self._latest or (best == checkpoint and best != self._best):
            aliases = ["latest"]
            if checkpoint == best:
                aliases.append("best")
            if checkpoint.final:
                aliases.append("final")
            self._submit(checkpoint, aliases)
        self._best, self._latest = best, checkpoint

    def _submit(self, checkpoint: Checkpoint, aliases: list[str]) -> None:
        """Queue an upload, in place of any waiting one with the same aliases.

        So a slow link skips to the newest of each sort, and holds back a bounded number of checkpoints.
        """
        self._worker.submit(partial(self._upload, checkpoint, aliases), checkpoint, replaces=tuple(aliases))

    def _upload(self, checkpoint: Checkpoint, aliases: list[str]) -> None:
        facts = {"step": checkpoint.step, "score": checkpoint.score, "commit": checkpoint.commit}
        for kind, items in list(self._items.items()):
            if missing := [item for item in items if item not in checkpoint.items]:
                if "latest" in aliases:  # an older checkpoint may be from before the item was added
                    del self._items[kind]
                    has = ", ".join(checkpoint.items)
                    self._alert("upload", f"{kind}_artifact names {missing[0]!r}, but the state's items are: {has}.")
                continue
            # With the manifest, a download is a checkpoint from which these items load.
            paths = [
                names.MANIFEST,
                *(file.path for item, file in stored(checkpoint).manifest.files() if item in items),
            ]
            files = {path: checkpoint.path / path for path in paths}
            self._wandb.upload(self.names[kind], kind, files, aliases, {**facts, "items": items})

    def add_paths(self, kind: str, paths: list[Path], aliases: list[str]) -> None:
        """Upload files or folders that are no checkpoint. They must stay as they are until `wait` returns."""
        found = [(file, path.parent) for path in paths for file in (path.rglob("*") if path.is_dir() else [path])]
        files = {file.relative_to(parent).as_posix(): file for file, parent in found if file.is_file()}
        self._worker.submit(partial(self._wandb.upload, self.names[kind], kind, files, aliases, {}))

    def wait(self) -> None:
        self._deadline.wait_before_saving(self._worker.wait)

    def close(self) -> None:
        try:
            if self._items and (healthy := [saved for saved in self._run.checkpoints if saved.healthy]):
                self.committed(healthy[-1])
        finally:
            if not self._worker.stop(self._deadline):
                warn_unfinished("Uploading artifacts to W&B")
