"""A stand-in for the `Logger` of early LeRobot, which can also resume."""

from __future__ import annotations

import glob
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from savegame.errors import SavegameError
from savegame.integrations import Adapter
from savegame.listeners.logger import core, values
from savegame.state.global_random import generators_kept
from savegame.store import durable

log = logging.getLogger("savegame")

_FILES = {"model": "models/{}.pt", "buffer": "buffers/{}.pkl"}


class Logger(Adapter):
    """Records a run's metrics, videos, models and buffers in `log_dir`, and in W&B under `job_name` if `cfg` says so.

    `cfg` is the run's config, such as OmegaConf's. With `tensorboard`, the metrics also go to TensorBoard.
    With `state`, which maps names to live objects, it checkpoints: call `resume()` before the loop and `step()` in it.
    `options` are those of `savegame.Checkpointer` and of its `resume`.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        job_name: str,
        cfg: Any,
        state: Mapping[str, Any] | None = None,
        *,
        tensorboard: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(log_dir, state, **options)
        if options and not state:
            raise ValueError(f'{", ".join(options)} needs a state to save, such as state={{"policy": policy}}')
        with generators_kept():
            settings = values.settings_of(cfg)
        self._cfg = cfg = values.flatten(settings)
        wandb = {name: cfg.get(f"wandb.{name}") for name in ("project", "entity")}
        if cfg.get("wandb.enable") and not all(wandb.values()):
            log.warning("cfg.wandb needs a project and an entity, so this run only logs to %s.", log_dir)
        tags = {"env": cfg.get("env.name", cfg.get("env")), "seed": cfg.get("seed")}
        online = cfg.get("wandb.enable") and all(wandb.values())
        self._logger = core.Logger(
            settings,
            name=job_name,
            notes=None if cfg.get("wandb.notes") is None else str(cfg["wandb.notes"]),
            tags=[f"{name}:{value}" for name, value in tags.items() if value is not None],
            tensorboard=tensorboard,
            wandb=bool(online) and {**wandb, "job_type": "train_eval", "dir": str(self.directory), "save_code": False},
        )
        self._ignored: set[str] = set()
        if not state:
            core.keep_history(self._logger)
            self._open(signals=())  # with no step() to act on a signal, it must keep its usual effect

    def _open(self, **defaults: Any) -> int:
        step = self.open({}, listeners=[self._logger], **defaults)
        for pattern in _FILES.values():
            for leftover in (self.directory / pattern).parent.glob(".writing-*"):
                with suppress(OSError):
                    durable.remove_tree(leftover)
        return step

    def resume(self) -> int:
        """Restore `state` from the newest checkpoint and return its step, or 0 on a new run."""
        self._need_state()
        return self._open()

    def step(self, step: int, *, score: float | None = None, meta: Any = None) -> bool:
        """Mark a safe point after `step` steps, and save `state` if that is due, with `score` and `meta`."""
        self._need_state()
        self._need_open()
        return super().step(step, score=score, meta=meta)

    def _need_state(self) -> None:
        if not self.state:
            raise SavegameError('There is nothing to checkpoint. Make the Logger with state={"policy": policy, ...}.')

    def _need_open(self) -> None:
        if not self.is_open:
            raise SavegameError("This Logger has finished, or was given a state and needs resume() first.")

    def log_dict(self, d: Mapping[str, Any], step: int, mode: core.Mode = "train") -> None:
        """Record the metrics in `d` at `step`, under `mode`, which is "train" or "eval".

        Values that are neither one number nor a string are left out, with a warning.
        """
        metrics: dict[str, Any] = {}
        for key, value in d.items():
            try:
                values.add_metrics(metrics, {key: value}, f"{mode}/")
            except TypeError as error:
                if key not in self._ignored:
                    self._ignored.add(key)
                    log.warning("Not logged: %s", error)
        self._logger.log(metrics, step, mode)

    def log_video(self, video: Any, step: int, mode: core.Mode = "train") -> None:
        """Record the frames of `video` at `step`, under `mode`, which is "train" or "eval"."""
        self._logger.log_video(video, step, mode, fps=self._cfg.get("fps") or self._cfg.get("env.fps") or 30)

    def save_model(self, policy: Any, identifier: Any) -> None:
        """Have `policy` write itself with `save(path)` to models/`identifier`.pt, unless `cfg.save_model` is false."""
        if self._cfg.get("save_model", True):
            self._save("model", policy, identifier)

    def save_buffer(self, buffer: Any, identifier: Any) -> None:
        """Have `buffer` write itself with `save(path)` to buffers/`identifier`.pkl."""
        self._save("buffer", buffer, identifier)

    def _save(self, kind: str, obj: Any, identifier: Any, *, uploaded: bool = True) -> None:
        self._need_open()
        if not callable(getattr(obj, "save", None)):
            raise TypeError(f"The {kind} needs a method save(path), and {type(obj).__name__} has none.")
        if not re.fullmatch(r"[^/\\\0]{1,200}", str(identifier)):
            raise ValueError(f"identifier becomes a file's name, so it cannot be {identifier!r}")
        if (logs := core.session_of(self._logger)) is None:  # not rank 0
            return
        path = self.directory / _FILES[kind].format(identifier)
        uploads = logs.artifacts
        if uploads and any(path.parent.glob(f"{glob.escape(path.name)}*")):
            uploads.wait()  # W&B may still be reading it
        written = _save_whole(obj, path)
        if uploads and uploaded and not self._cfg.get("wandb.disable_artifact"):
            own = identifier if identifier in ("latest", "best", "final") else f"id-{identifier}"
            uploads.add_paths(kind, written, sorted({"latest", re.sub(r"[^\w.-]", "-", own)[:64]}))

    def finish(self, agent: Any = None, buffer: Any = None) -> None:
        """Save the final `agent` and `buffer`, as `cfg.save_model` and `cfg.save_buffer` say, and close the run."""
        with self:
            if agent is not None:
                self.save_model(agent, "final")
            if buffer is not None and self._cfg.get("save_buffer"):
                self.save_buffer(buffer, "final")
                self._save("buffer", buffer, "buffer", uploaded=False)  # the name that LeRobot gave it

    def __enter__(self) -> Logger:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        self.close(error)


def _save_whole(obj: Any, path: Path) -> list[Path]:
    """Let `obj` write into a hidden folder, under the final name, and move what it wrote into place."""
    folder = durable.hidden_sibling(path, "writing")
    durable.make_directory(folder)
    try:
        obj.save(folder / path.name)
        written = list(folder.iterdir())
        if not any(one.name.startswith(path.name) for one in written):  # np.save and others add a suffix
            raise SavegameError(f"{type(obj).__name__}.save(path) did not write {path.name}.")
        for file in durable.files_under(folder):
            with open(file.path, "r+b") as opened:
                durable.sync_file(opened.fileno(), path)
        for one in written:
            if path.with_name(one.name).is_dir():
                durable.rename(path.with_name(one.name), durable.hidden_sibling(one, "replaced"))
            durable.rename(one, path.with_name(one.name))
        durable.sync_directory(path.parent)
    finally:
        durable.remove_tree(folder)
    return [path.with_name(one.name) for one in written]
