"""Runs LeRobot's `train`, which has no callbacks, with some of the names that it looks up replaced."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from lerobot.scripts import lerobot_train as script

from savegame import Run, SavegameError
from savegame.integrations import Adapter
from savegame.integrations.lerobot import _arguments, _data, _items, _support
from savegame.integrations.lerobot._export import PretrainedModels


class Training:
    """One call of `train`, with the arguments in `sys.argv`. It meets the hooks in the order in which they stand here.

    `options` are those of `Checkpointer` and of its `resume`.
    """

    _adapter: Adapter
    _live: SimpleNamespace
    _meta: dict[str, Any]
    _exports: PretrainedModels

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._validate = script.TrainPipelineConfig.validate
        self._stack = ExitStack()
        self._steps_of_loop: tuple[int, int] | None = None  # once the config is known
        self._is_looping = False

    def run(self) -> None:
        with self._stack as stack:
            stack.enter_context(patch.object(script.TrainPipelineConfig, "validate", lambda cfg: self._configure(cfg)))
            stack.enter_context(patch.object(script, "cycle", self._resume))
            stack.enter_context(patch.object(script, "range", self._range, create=True))
            stack.enter_context(patch.object(script, "should_save_checkpoint", lambda *_: False))
            stack.enter_context(patch.object(script, "submit_to_hf", _refuse_remote_job))
            script.main()

    def _configure(self, cfg: Any) -> None:
        """Make the adapter and check the config, in place of `cfg.validate()`, the first thing that `train` does."""
        _check_supported(cfg)
        try:
            self._adapter = Adapter(cfg.output_dir, **self._options)
            self._adapter.flag_prefix = "--savegame."
        except TypeError as error:
            raise _bad_option(error) from None
        directory = Path(self._adapter.directory)
        if latest := Run(directory).latest if directory.is_dir() else None:
            _arguments.continue_tracking(cfg, latest)
        elif any(directory.glob("checkpoints/[0-9]*")):
            raise SavegameError(
                f"{directory} holds models but no checkpoint of savegame's, so a new run would overwrite them. Choose "
                f"another --output_dir. To start from those weights, add --policy.path={directory}/checkpoints/last/"
                "pretrained_model."
            )
        cfg.output_dir = str(directory)  # LeRobot refuses a directory that exists, if it is given as a Path
        self._validate(cfg)
        cfg.output_dir = directory
        self._steps_of_loop = (0, cfg.steps)

    def _resume(self, dataloader: Any) -> Iterator[Any]:
        """Resume the run and return its batches, in place of `cycle(dataloader)`.

        By then `train` has built everything, and has not yet read `step`.
        """
        frame = sys._getframe(1)
        live = self._live = SimpleNamespace(**{name: frame.f_locals[name] for name in _support.VARIABLES})
        batches = _data.Stream(live) if live.cfg.dataset.streaming else _data.Passes(dataloader, live.cfg)
        eval_batches = None if live.eval_dataloader is None else _data.Passes(live.eval_dataloader, live.cfg)
        items = {**_items.of(live), "batches": batches}
        if eval_batches is not None:
            items["eval_batches"] = eval_batches
        self._exports = PretrainedModels(live)
        self._stack.enter_context(self._adapter.closed_on_error())
        step = self._open(items)
        self._steps_of_loop = (step, live.cfg.steps)
        self._meta = {"arguments": _arguments.of(live.cfg)}
        if self._adapter.resumed and live.accelerator.is_main_process:
            _arguments.warn_of_edits(self._adapter.resumed, self._meta["arguments"])
        frame.f_locals.update({"step": step, "eval_dataloader": eval_batches})
        if sys.version_info < (3, 13):  # where `f_locals` is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        return self._within_loop(batches.endless())

    def _open(self, items: dict[str, Any]) -> int:
        try:
            return self._adapter.open(items, total=self._live.cfg.steps, listeners=[self._exports])
        except (TypeError, ValueError) as error:
            if isinstance(error, SavegameError) or not any(name in str(error) for name in self._options):
                raise
            raise _bad_option(error) from None

    def _within_loop(self, batches: Iterator[Any]) -> Iterator[Any]:
        if not self._is_looping:
            raise _support.unknown_loop()
        yield from batches

    def _range(self, *bounds: int) -> Iterable[int]:
        """Stand in for every `range` of the script, and give the training loop its steps."""
        if bounds != self._steps_of_loop or self._is_looping:
            return range(*bounds)
        if not self._adapter.is_open:
            raise _support.unknown_loop()
        self._is_looping = True
        return self._steps(*bounds)

    def _steps(self, start: int, stop: int) -> Iterator[int]:
        """Yield the steps, with a safe point after each whole pass, evaluation included."""
        for step in range(start + 1, stop + 1):
            yield step - 1
            if step == stop or self._exports.is_due(step):
                self._adapter.save(step, meta=self._meta)
            elif not _items.awaits_reduction(self._live.accelerator):
                self._adapter.step(step, meta=self._meta)
        self._adapter.close()
        self._exports.check()


def _check_supported(cfg: Any) -> None:
    if not cfg.output_dir:
        raise SavegameError(
            "--output_dir is missing. LeRobot's default has the time in its name, so a restart would not find the run. "
            "Add --output_dir=outputs/train/NAME."
        )
    if cfg.resume:
        raise SavegameError(
            "--resume=true reads the checkpoints of plain lerobot-train. Leave it out: the command that started a run "
            "continues it. To start from the weights of another run, use --policy.path and a new --output_dir."
        )
    if cfg.parallelism.is_sharded:
        raise SavegameError(
            "Sharded training (--parallelism.dp_shard) is not supported. Leave that out to give each process a whole "
            "copy of the policy, or use plain lerobot-train."
        )


def _bad_option(error: Exception) -> SavegameError:
    return SavegameError(f"Among the arguments that begin with --savegame, {error}")


def _refuse_remote_job(cfg: Any) -> None:
    raise SavegameError("--job.target would run plain lerobot-train on another machine. Leave it out, or use that.")
