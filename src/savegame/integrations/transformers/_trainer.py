"""The callback for the stock `Trainer`."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from savegame import SavegameError, attrs, inexact, per_rank
from savegame.integrations import Adapter, require, shadowed
from savegame.integrations.transformers import _sums, _trl
from savegame.integrations.transformers._batches import TrainingBatches
from savegame.integrations.transformers._items import module_items, optimization_items

_OTHER_WORKERS = "no state was saved for data loader workers that are set up like these"
_OTHER_ORDER = "the loader gives other batches than it gave in this epoch, so it goes on after as many of those"
_PROGRESS = (
    "global_step",
    "epoch",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_PAST_THE_END = 1 << 200  # a step from which the Trainer has no epoch left to run, even on an endless stream


class _StartsElsewhere(Exception):
    """The Trainer has planned its epochs from another step than the one that was restored."""

    def __init__(self, step: int) -> None:
        self.step = step


class SavegameCallback(Adapter, TrainerCallback):
    """Checkpoints a `Trainer`, and makes a plain `trainer.train()` continue from the newest checkpoint.

    Args:
        trainer: The `Trainer`.
        directory: The run's folder.
        state: Further items to save, by name.
        **options: Those of `Checkpointer` and of its `resume`.
    """

    framework_packages = ("transformers",)  # so what TRL's trainers add is watched

    def __init__(
        self, trainer: Any, directory: str | os.PathLike[str], *, state: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"SavegameCallback needs the Trainer first, not a {type(trainer).__name__}: "
                "trainer.add_callback(SavegameCallback(trainer, directory))"
            )
        # A callback is not told enough to skip the data that was seen, so some of the Trainer's methods are wrapped.
        wrappers: dict[str, Callable[..., Any]] = {
            "_inner_training_loop": self._train,
            "get_batch_samples": self._fetch,
            "_load_best_model": self._load_best,
        }
        require(trainer, *wrappers, "current_flos", "callback_handler.callbacks", framework="transformers")
        require(trainer.state, *_PROGRESS, "log_history", framework="transformers")
        if hasattr(trainer, "_finalize_training"):  # an older Trainer has that code inside its loop
            wrappers["_finalize_training"] = self._finalize
        is_fsdp1 = trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False)
        if trainer.is_deepspeed_enabled or is_fsdp1:
            raise SavegameError(
                "SavegameCallback does not support a Trainer under DeepSpeed or FSDP1. Use FSDP2 "
                '(fsdp_config={"version": 2}), or the Trainer\'s own checkpoints (save_strategy).'
            )
        super().__init__(directory, state, **options)
        self._trainer = trainer
        self._planned_step: int | None = None  # None while the Trainer is not inside our wrapper
        self._score: float | None = None
        self._hooks_rerun = False
        for name, wrapper in wrappers.items():
            method = getattr(trainer, name)
            if isinstance(getattr(getattr(method, "func", None), "__self__", None), SavegameCallback):
                trainer.pop_callback(method.func.__self__)  # a notebook cell that is run again replaces it
                method = method.args[0]
            setattr(trainer, name, functools.partial(wrapper, method))

    def _train(self, loop: Callable[..., Any], /, batch_size: int | None = None, **arguments: Any) -> Any:
        if arguments.get("trial") is not None:
            raise SavegameError(
                f"Every trial of a hyperparameter search would continue the last one from {self.directory}. "
                "Search without SavegameCallback."
            )
        callbacks = self._trainer.callback_handler.callbacks
        callbacks[:] = [self, *(other for other in callbacks if other is not self)]  # the others see restored state
        # The Trainer plans its epochs before the optimizer exists, and so before anything can be restored.
        try:
            return self._train_from(self._likely_step(), loop, batch_size, arguments)
        except _StartsElsewhere as correction:
            step = correction.step
        first = self.resumed
        try:
            return self._train_from(step, loop, batch_size, arguments)
        finally:
            if first and self.resumed:  # the second restore found the optimizer restored, and so saw no edits in it
                self.resumed.overwritten = first.overwritten

    def _likely_step(self) -> int:
        newest = next(reversed(self.checkpoints()), None)
        return 0 if newest is None else _PAST_THE_END if newest.final else newest.step

    def _train_from(self, step: int, loop: Callable[..., Any], batch_size: int | None, arguments: Any) -> Any:
        self._planned_step = step
        try:
            with self.closed_on_error(), ExitStack() as stack:
                if step:
                    folder = stack.enter_context(tempfile.TemporaryDirectory())
                    plan = TrainerState(global_step=step, train_batch_size=batch_size)
                    plan.compute_steps(self._trainer.args, 1)
                    plan.save_to_json(os.path.join(folder, TRAINER_STATE_NAME))
                    arguments = {**arguments, "resume_from_checkpoint": folder}
                    # Under FSDP, the loop would look for weights there.
                    stack.enter_context(shadowed(self._trainer, "_load_from_checkpoint", lambda *_: None))
                return loop(batch_size=batch_size, **arguments)
        finally:
            self._planned_step = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if self._planned_step is None or state is not trainer.state:
            raise SavegameError(
                "SavegameCallback only works with the Trainer that it was made for, and with the stock training "
                "loop. For an RL trainer with its own train(), use ModelSaveCallback or a Checkpointer."
            )
        stateful = [other for other in trainer.callback_handler.callbacks if isinstance(other, ExportableState)]
        if self._planned_step:  # as in a new run: the plan held none of these
            state.compute_steps(args, state.max_steps)
            state.stateful_callbacks = dataclasses.replace(
                state, stateful_callbacks=[*stateful, control]
            ).stateful_callbacks
            state.train_batch_size = getattr(trainer, "_train_batch_size", state.train_batch_size)
        self._batches = TrainingBatches(trainer, kwargs["train_dataloader"])
        self._score = None
        own: dict[str, Any] = {
            "batches": self._batches,
            "flos": _sums.item_of(trainer),
            "log": attrs(state, "log_history"),
        }
        if not self._batches.is_exact:
            own["batches"] = inexact(self._batches)
        reference = _trl.reference_items(trainer)
        items = {
            **module_items("model", kwargs["model"]),
            **reference,
            **optimization_items(kwargs["optimizer"], kwargs["lr_scheduler"], trainer.accelerator),
            "trainer_state": attrs(state, *_PROGRESS),
            "callbacks": _CallbackStates(stateful),
            "process": per_rank(own),
        }
        self.open(items, mode="max" if args.greater_is_better else "min", allow_new=list(reference))
        has_other_ranks = self.resumed is not None and "ranks" in self.resumed.changed
        step = self._batches.begin(has_resumed=self.resumed is not None, has_other_ranks=has_other_ranks)
        if self.resumed is None:
            step = 0  # whatever checkpoint of its own the Trainer has loaded
        else:
            self._fit_to_this_start(has_other_ranks=has_other_ranks)
            step = _PAST_THE_END if self._is_finished() else step
        if step != self._planned_step:
            self.close()  # an error would mark the objects as trained past the checkpoint
            raise _StartsElsewhere(step)
        _sums.begin(trainer)
        has_hooks = any(map(_has_starting_hook, trainer.callback_handler.callbacks[1:]))
        self._hooks_rerun = has_hooks and self.resumed is not None and not has_other_ranks

    def _undo_hooks(self) -> None:
        """Restore again once the user's callbacks have begun training and the epoch, which they did before the save."""
        if self._hooks_rerun:
            self._hooks_rerun = False
            self.restore_again()
            _trl.fit_to_this_start(self._trainer, has_other_ranks=False)

    def _fit_to_this_start(self, *, has_other_ranks: bool) -> None:
        if self._batches.has_other_workers:
            self.report_gap("process.batches", _OTHER_WORKERS)
        for path, reason in _trl.fit_to_this_start(self._trainer, has_other_ranks=has_other_ranks).items():
            self.report_gap(path, reason)

    def _is_finished(self) -> bool:
        state = self._trainer.state
        return state.global_step >= state.max_steps or any(
            getattr(other, "early_stopping_patience_counter", 0) >= getattr(other, "early_stopping_patience", math.inf)
            for other in self._trainer.callback_handler.callbacks
        )

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not control.should_training_stop:  # or else a raised `max_steps` goes on within this epoch
            self._batches.end_epoch()

    def _fetch(self, fetch: Callable[..., Any], iterator: Any, count: int, /, *rest: Any, **more: Any) -> Any:
        """Mark the safe point, and then fetch the batches of a step.

        `on_step_end` is no safe point: logging, evaluation and a plateau scheduler come after it.
        """
        if not self.is_open:
            return fetch(iterator, count, *rest, **more)
        self._undo_hooks()
        if not self._batches.catch_up(lambda source, batches: fetch(source, batches, *rest, **more)):
            self.report_gap("process.batches", _OTHER_ORDER)
        score, self._score = self._score, None
        self.step(self._trainer.state.global_step, score=score)
        return self._batches.fetch(lambda source: fetch(source, count, *rest, **more), iterator)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        name = args.metric_for_best_model or "loss"
        self._score = (metrics or {}).get(name if name.startswith("eval_") else f"eval_{name}", self._score)

    def _finalize(self, finalize: Callable[..., Any], /, *arguments: Any, **more: Any) -> Any:
        """Have the Trainer report the mean loss of the whole run. It would divide by the steps of this start."""
        if not self.is_open:
            return finalize(*arguments, **more)
        self._finish()
        loss, log = _sums.mean_loss(self._trainer), self._trainer.log

        def log_mean_loss(metrics: dict[str, float], *rest: Any, **named: Any) -> None:
            if "train_loss" in metrics:
                metrics["train_loss"] = loss
            log(metrics, *rest, **named)

        with shadowed(self._trainer, "log", log_mean_loss):
            return finalize(*arguments, **more)._replace(training_loss=loss)

    def _load_best(self, load: Callable[[], Any]) -> Any:
        self._finish()  # the best weights do not belong with the last optimizer state
        return load()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()

    def _finish(self) -> None:
        self._undo_hooks()
        if self.is_open and self._planned_step != _PAST_THE_END:
            self.save(self._trainer.state.global_step, score=self._score, final=self._is_finished())
        self.close()


def _has_starting_hook(callback: Any) -> bool:
    """Return True if code other than transformers' own runs for this callback as training or an epoch begins."""
    hooks = (getattr(callback, name, None) for name in ("on_train_begin", "on_epoch_begin"))
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks if hook)


class _CallbackStates:
    """What other callbacks export, such as the patience that early stopping has used up."""

    def __init__(self, callbacks: list[Any]) -> None:
        self._by_name: dict[str, list[Any]] = {}
        for callback in callbacks:
            self._by_name.setdefault(type(callback).__name__, []).append(callback)

    def state_dict(self) -> dict[str, Any]:
        return {name: [one.state().get("attributes", {}) for one in found] for name, found in self._by_name.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, found in self._by_name.items():
            for callback, attributes in zip(found, state.get(name, ()), strict=False):
                for attribute, value in attributes.items():
                    setattr(callback, attribute, value)
