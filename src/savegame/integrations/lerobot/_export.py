"""Writes the `pretrained_model/` folders that LeRobot's other tools read, from savegame's checkpoints."""

from __future__ import annotations

import contextvars
import copy
import errno
import os
import queue
import shutil
import tempfile
import threading
from collections import OrderedDict
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lerobot.common import train_utils
from lerobot.utils.constants import (
    CHECKPOINTS_DIR,
    LAST_CHECKPOINT_LINK,
    PRETRAINED_MODEL_DIR,
    PRETRAINED_MODEL_EMA_DIR,
)
from safetensors.torch import save_file

from savegame import Checkpoint, Run, SavegameError
from savegame.listeners import Listener, Start

_PROCESSORS = ("preprocessor", "postprocessor")


class PretrainedModels(Listener):
    """Exports the steps at which `lerobot-train` saves, on a thread of its own. `live` has the variables of `train`."""

    def __init__(self, live: SimpleNamespace) -> None:
        self._cfg, self._tracker = live.cfg, live.trackio_logger
        self._policy = live.accelerator.unwrap_model(live.policy)
        self._folder: Path = live.cfg.output_dir / CHECKPOINTS_DIR
        self._configs = _config_files(live) if live.accelerator.is_main_process and live.cfg.save_checkpoint else {}
        self._jobs: queue.SimpleQueue[tuple[Checkpoint, ExitStack] | None] = queue.SimpleQueue()
        # The tracker keeps its run in context variables.
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._serve], daemon=True)
        self._failed: list[int] = []

    def is_due(self, step: int) -> bool:
        cfg = self._cfg
        return bool(cfg.save_checkpoint and train_utils.should_save_checkpoint(step, cfg.save_freq, cfg.steps))

    def check(self) -> None:
        """Raise if the model that the run was for is missing. Call it once the run is closed."""
        if self._cfg.steps in self._failed:
            raise SavegameError(
                f"Training is complete and saved, but {self._path(self._cfg.steps)} could not be written. Remove the "
                "cause that is logged above, and run the same command again."
            )

    def opened(self, run: Run, alert: Any) -> None:
        self._alert = alert
        self._thread.start()

    def resumed(self, start: Start) -> None:
        """Make up for what a kill prevented."""
        newest = {checkpoint.step: checkpoint for checkpoint in start.run.checkpoints}
        due = [one for step, one in sorted(newest.items()) if step <= start.step and self.is_due(step) and one.healthy]
        if due and self._path(due[-1].step).is_dir():  # they are written in order, so only the link can be missing
            self._link(self._path(due[-1].step))
            return
        for checkpoint in due:
            if not self._path(checkpoint.step).is_dir():
                self.committed(checkpoint)

    def committed(self, checkpoint: Checkpoint) -> None:
        if self.is_due(checkpoint.step):
            lease = ExitStack()
            lease.enter_context(checkpoint.lease())
            self._jobs.put((checkpoint, lease))

    def closed(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _path(self, step: int) -> Path:
        return Path(train_utils.get_step_checkpoint_dir(self._cfg.output_dir, self._cfg.steps, step))

    def _serve(self) -> None:
        for checkpoint, lease in iter(self._jobs.get, None):
            path = self._path(checkpoint.step)
            try:
                with lease:
                    self._export(checkpoint, path)
            except Exception as error:
                self._failed.append(checkpoint.step)
                self._alert("export", f"Could not write {path}: {type(error).__name__}: {error}")
                continue
            try:
                self._upload(path)
            except Exception as error:
                self._alert("export", f"Could not upload {path}: {type(error).__name__}: {error}")

    def _export(self, checkpoint: Checkpoint, path: Path) -> None:
        if not checkpoint.healthy:
            raise ValueError("its weights hold NaN or infinity")
        work = self._folder / ".writing"  # always the same, so that what a kill leaves is cleared away
        shutil.rmtree(work, ignore_errors=True)
        try:
            self._write(checkpoint, work / "new")
            for written in (work / "new", *(work / "new").rglob("*")):
                _sync(written)
            if path.exists():  # from before the run went back to an earlier checkpoint
                path.rename(work / "old")
            (work / "new").rename(path)
            self._link(path)
        finally:
            shutil.rmtree(work, ignore_errors=True)

    def _write(self, checkpoint: Checkpoint, folder: Path) -> None:
        weights = checkpoint.load("policy")
        self._write_model(checkpoint, weights, folder / PRETRAINED_MODEL_DIR)
        if "ema" in checkpoint.items:
            for name, average in checkpoint.load("ema.averages").items():
                weights[name].copy_(average)  # in place, which reaches tied weights too
            self._write_model(checkpoint, weights, folder / PRETRAINED_MODEL_EMA_DIR)

    def _write_model(self, checkpoint: Checkpoint, weights: dict[str, Any], folder: Path) -> None:
        for name, content in self._configs.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        for processor in _PROCESSORS:
            for key, tensors in checkpoint.load(processor).items():
                save_file(tensors, folder / f"{key}.safetensors")
        if self._cfg.peft is None:
            _with_weights(self._policy, weights).save_pretrained(folder)
        else:
            self._policy.save_pretrained(folder, state_dict=weights)

    def _link(self, path: Path) -> None:
        link = self._folder / ".linking"
        link.unlink(missing_ok=True)
        link.symlink_to(path.name)
        link.replace(self._folder / LAST_CHECKPOINT_LINK)
        _sync(self._folder)

    def _upload(self, path: Path) -> None:
        if self._cfg.save_checkpoint_to_hub:
            train_utils.push_checkpoint_to_hub(path, self._cfg.policy.repo_id, private=self._cfg.policy.private)
        if self._tracker:
            self._tracker.log_policy(path)


def _config_files(live: SimpleNamespace) -> dict[Path, bytes]:
    """Return all of a model's files but the weights.

    They are made before training, because a tokenizer cannot be saved while it is in use.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in (live.cfg.trainable_config, live.cfg, live.preprocessor, live.postprocessor):
            part.save_pretrained(folder)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _with_weights(policy: Any, weights: dict[str, Any]) -> Any:
    """Return a stand-in whose `save_pretrained`, which some policies override, writes `weights`, not the live ones."""
    stand_in = copy.copy(policy)
    stand_in._state_dict_hooks = hooks = OrderedDict[int, Any]()  # a policy may add one, to leave weights out

    def state_dict() -> dict[str, Any]:
        state = dict(weights)
        for hook in hooks.values():
            hook(policy, state, "", {})
        return state

    stand_in.state_dict = state_dict
    return stand_in


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # any other means that the filesystem cannot sync, which the checkpoints warn of
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
    finally:
        os.close(descriptor)
