"""What a training loop logs to."""

from __future__ import annotations

import logging
import math
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from savegame.errors import SavegameError
from savegame.listeners.logger import to_tensorboard, to_wandb, values, video
from savegame.listeners.logger.backend import need
from savegame.listeners.logger.session import LoggerOptions, Session
from savegame.loop.deadline import Deadline
from savegame.loop.events import Alert, Hooks, Listener, Start, hooks_of
from savegame.loop.peers import own_rank
from savegame.policy import quantities
from savegame.policy.clock import RunClock
from savegame.run import Checkpoint, Run
from savegame.state.global_random import generators_kept
from savegame.store.logs import Row

log = logging.getLogger("savegame")

Mode = Literal["train", "eval"]
_PREFIXES = {"train": "train/", "eval": "eval/"}
_EARLY_CALLS = 10_000


def _goes_unheard() -> bool:
    """Return True where a Logger rightly has no Checkpointer: on ranks other than 0, and under `savegame check`."""
    return own_rank() > 0 or "SAVEGAME_CHECK" in os.environ


def _names(given: Any, what: str) -> list[str]:
    return [] if given is None or given is False else list(quantities.names(given, what))


class Logger(Listener):
    """A listener that keeps a run's config, metrics and videos in `logs/`, and passes them to TensorBoard and W&B.

    Give it to a Checkpointer as one of its `listeners`.

    Args:
        config: The run's settings: a dict, dataclass, `argparse.Namespace` or OmegaConf, nested in any mix.
        name: The run's name in summaries, reports and W&B. The default is its folder's name.
        notes: Text for the report and W&B.
        tags: Labels for the report and W&B.
        tensorboard: Also write TensorBoard's event files.
        wandb: Also log to Weights & Biases. Pass True, or a dict of `wandb.init`'s arguments.
        model_artifact: The item, or items, to upload to W&B as a model at each save.
        buffer_artifact: The item, or items, to upload to W&B as a buffer at each save.
        summary: Print a summary to standard error at the start and the end.
    """

    def __init__(
        self,
        config: Any = None,
        *,
        name: str | None = None,
        notes: str | None = None,
        tags: Iterable[str] = (),
        tensorboard: bool = False,
        wandb: bool | Mapping[str, Any] = False,
        model_artifact: str | Iterable[str] | None = None,
        buffer_artifact: str | Iterable[str] | None = None,
        summary: bool = True,
    ) -> None:
        for what, text in (("name", name), ("notes", notes)):
            if text is not None and not isinstance(text, str):
                raise TypeError(f"{what} must be a string, not {text!r}")
        if not isinstance(tensorboard, bool):
            raise TypeError(f"tensorboard must be True or False, not {tensorboard!r}. Its files go in the run folder.")
        if tensorboard:
            to_tensorboard.modules()
        with generators_kept():  # OmegaConf runs the user's resolvers
            settings = values.settings_of(config)
        items = {
            "model": _names(model_artifact, "model_artifact"),
            "buffer": _names(buffer_artifact, "buffer_artifact"),
        }
        self._options = LoggerOptions(
            settings, name, notes, _names(tags, "tags"), tensorboard, to_wandb.check_options(wandb), items, summary
        )
        self._session: Session | None = None
        self._early: list[tuple[Row, Callable[[Session], None]]] = []  # logged before the run's step was known
        self._deadline, self._clock = Deadline.never(), RunClock()
        self._pid = os.getpid()
        self._warned_closed = self._standing_by = False
        self._earlier_error: BaseException | None = None

    @property
    def changed(self) -> dict[str, tuple[Any, Any]]:
        """The settings that differ from the last start's, by dotted name: then and now."""
        return dict(self._session.changed) if self._session else {}

    def log(self, metrics: Mapping[str, Any], step: int, mode: Mode = "train") -> None:
        """Record metrics. Log a step before you pass it to the Checkpointer, which may stop the loop.

        Args:
            metrics: Numbers, strings, or arrays and tensors of one element, by name. Dicts may nest.
            step: The step that they belong to.
            mode: Whether their names get the prefix `train/` or `eval/`.
        """
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(f'metrics must be a dict such as {{"loss": 0.5}}, not {type(metrics).__name__}')
        row = self._row(step, mode)
        values.add_metrics(row, metrics, _PREFIXES[mode])
        if len(row) > 2:
            self._deliver(row, lambda session: session.row(row))

    def log_video(self, frames: Any, step: int, mode: Mode = "eval", *, name: str = "video", fps: float = 30) -> None:
        """Copy the frames now, and encode them as mp4 in the background.

        Args:
            frames: An array, tensor or list of images, with time as the first axis. Or the path of an mp4 file.
            step: The step that the video belongs to.
            mode: Whether its name gets the prefix `train/` or `eval/`.
            name: Tells several videos of one step apart.
            fps: Frames per second.
        """
        row = self._row(step, mode)
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be a string that is not empty, not {name!r}")
        if not isinstance(fps, numbers.Real) or not (math.isfinite(fps) and 0.01 <= fps <= 1000):
            raise ValueError(f"fps must be a number from 0.01 to 1000, not {fps!r}")
        source: Any
        if isinstance(frames, str | os.PathLike):
            source = Path(frames).read_bytes()
            if source[4:8] != b"ftyp":
                raise ValueError(f"{frames} is not an mp4 file. Pass its frames instead.")
        else:
            need("av", "video", "log_video()")
            source = video.copy_frames(frames)
        file = video.file_name(mode, name, row["step"])
        self._deliver(row, lambda session: session.video(row, _PREFIXES[mode] + name, file, source, float(fps)))

    def _row(self, step: int, mode: str) -> Row:
        if mode not in _PREFIXES:
            raise ValueError(f'mode must be "train" or "eval", not {mode!r}')
        return {"step": quantities.count(step, "step", least=0), "time": self._clock.now()}

    def _deliver(self, row: Row, call: Callable[[Session], None]) -> None:
        """Make a call on the session, or keep it until the run has started."""
        session = self._session
        if session is not None and os.getpid() != self._pid:
            raise SavegameError(
                "A Logger only works in its Checkpointer's process, and not in a forked child. Send the values to "
                "the parent, and log them there."
            )
        if session is not None and session.started:
            if session.closed and not self._warned_closed:
                self._warned_closed = True
                if self._options.tensorboard or self._options.wandb is not None:
                    log.warning("The Checkpointer is closed, so what is logged now only goes to %s.", session.folder)
            call(session)
        elif session is not None or not (self._standing_by or _goes_unheard()):
            if len(self._early) >= _EARLY_CALLS:
                raise SavegameError("This Logger's run has not started. Pass listeners=[logger], and call resume().")
            self._early.append((row, call))

    def __del__(self) -> None:
        if getattr(self, "_early", None):
            log.warning("A Logger's run never started, so its rows are lost. Pass listeners=[logger], call resume().")

    def _attach(self, deadline: Deadline, clock: RunClock) -> None:
        if self._session is None or self._session.closed:
            clock.pass_by(self._clock.last)
            self._deadline, self._clock = deadline, clock

    def opened(self, run: Run, alert: Any) -> None:
        if self._session is not None and not self._session.closed:
            raise SavegameError(f"This Logger is in use for {self._session.run.directory}. Make one for each run.")
        self._session, self._pid = Session(self._options, run, alert, self._deadline, self._clock), os.getpid()
        self._earlier_error = getattr(sys, "last_value", None)

    def _stand_by(self) -> None:
        self._standing_by, self._early = True, []

    def _session_of(self, directory: Path) -> Session | None:
        return self._session if self._session and self._session.run.directory == directory else None

    def resumed(self, start: Start) -> None:
        if session := self._session_of(start.run.directory):
            with generators_kept():  # they have just been restored
                session.start(start)
            early, self._early = self._early, []
            for row, call in early:
                if start.report is None or row["step"] > start.step:  # or else the first start has logged it
                    row["time"] = self._clock.now() if start.report else row["time"]
                    call(session)

    def _catch_up(self) -> None:
        """Put the history on the disk before a commit, since no checkpoint may be ahead of it."""
        if self._session:
            self._session.catch_up()

    def committed(self, checkpoint: Checkpoint) -> None:
        if session := self._session_of(checkpoint.path.parent):
            session.committed(checkpoint)

    def alert(self, alert: Alert) -> None:
        if self._session:
            self._session.alert(alert)

    def closed(self) -> None:
        if self._session and not self._session.closed:
            uncaught = getattr(sys, "last_value", None)  # set by the time that the interpreter exits
            if uncaught is self._earlier_error or hasattr(sys, "ps1"):
                uncaught = None
            with generators_kept():
                self._session.close(sys.exc_info()[1] or uncaught)


@hooks_of.register
def _hooks(logger: Logger) -> Hooks:
    # `closed` reads the exception in flight, and puts the global generators back.
    return Hooks(
        attach=logger._attach, closes_on_caller=True, before_commit=logger._catch_up, stand_by=logger._stand_by
    )


def session_of(logger: Logger) -> Session | None:
    """Return a Logger's session, for adapters. It is None before the Logger is opened, and on ranks other than 0."""
    return logger._session


def keep_history(logger: Logger) -> None:
    """Keep a start at step 0 from dropping earlier rows, for an adapter whose script resumes by its own means."""
    logger._options.follows_checkpoints = False
