"""When to restore and when to save in Lightning's loops."""

from __future__ import annotations

import os
import signal
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from savegame import SavegameError
from savegame.integrations import Adapter, GlobalRandom, require, shadowed
from savegame.integrations.lightning import _loggers
from savegame.integrations.lightning._data import TrainingData, ValidationData
from savegame.integrations.lightning._items import OF_THE_LOOPS, Position, add_saved_groups, items_of
from savegame.integrations.lightning._package import FRAMEWORK, pl

_OF_THE_FIT_LOOP = (
    *("on_run_start", "on_advance_start", "on_run_end", "on_iteration_done", "epoch_progress", "setup_data"),
    *("_load_combined_loader_states", "_should_reload_train_dl", "_last_train_dl_reload_epoch", "_data_fetcher"),
    *("epoch_loop.advance", "epoch_loop.batch_progress", "epoch_loop._batches_that_stepped", "epoch_loop._results"),
    *("epoch_loop.val_loop._should_reload_val_dl", "epoch_loop.val_loop._last_val_dl_reload_epoch"),
)
PATIENCE_SECONDS = 10.0  # from the start of an epoch
_SUPPORTED = (pl.strategies.SingleDeviceStrategy, pl.strategies.DDPStrategy, pl.strategies.ModelParallelStrategy)
_REFUSED = (pl.strategies.DeepSpeedStrategy, pl.strategies.XLAStrategy)  # subclasses of those


class SavegameCallback(Adapter, pl.Callback):  # type: ignore[name-defined]
    """Makes `trainer.fit` resume from `directory` at the batch where it stopped, and save there.

    Steps are the trainer's `global_step`. `monitor` names a logged metric, whose value after each validation is the
    score; `mode` is "min" unless you give it. With `mid_epoch=False` it saves only between epochs, and a signal waits
    for one to end. `state` holds further items. `options` are those of `Checkpointer` and of its `resume`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        monitor: str | None = None,
        mid_epoch: bool = True,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(directory, state, **options)
        if monitor is not None and not isinstance(monitor, str):
            raise TypeError(f'monitor must be the name of a logged metric, such as "val_loss", not {monitor!r}')
        self._monitor, self._mid_epoch = monitor, mid_epoch
        self._fit: _Fit | None = None
        self._first_directory, self._fits = self.directory, weakref.WeakKeyDictionary[Any, int]()  # ended, by model

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        require(trainer.fit_loop, *_OF_THE_FIT_LOOP, framework=FRAMEWORK)
        if not isinstance(trainer.strategy, _SUPPORTED) or isinstance(trainer.strategy, _REFUSED):
            raise SavegameError(
                f"SavegameCallback cannot save what {type(trainer.strategy).__name__} holds. Use one device, DDP or "
                "ModelParallelStrategy (FSDP2), or Lightning's ModelCheckpoint."
            )
        if any(isinstance(one, pl.callbacks.ModelPruning) for one in trainer.callbacks):
            raise SavegameError(
                "SavegameCallback cannot resume a model whose parameters ModelPruning replaces as it trains. Prune "
                "before `fit` with torch.nn.utils.prune, or use Lightning's ModelCheckpoint."
            )
        # A further fit makes new optimizers. As a run of its own, it leaves the last one for a restart to pass through.
        first, ended = self._first_directory, self._fits.get(pl_module, 0)
        self.directory = first.with_name(f"{first.name}-fit{ended + 1}") if ended else first
        self._fit = _Fit(self, trainer, self._mid_epoch)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fits[pl_module] = self._fits.get(pl_module, 0) + 1

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is None or self._monitor is None or not self.is_open:
            return
        if self._monitor not in trainer.callback_metrics:
            logged = ", ".join(trainer.callback_metrics) or "nothing"
            raise SavegameError(f"monitor={self._monitor!r} was not logged. Name one of those that were: {logged}.")
        self._fit.score = float(trainer.callback_metrics[self._monitor])

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            with fit.hooks:
                self.close(error)


class _Fit:
    """One call of `fit`. No hook of a callback comes when a batch or an epoch is wholly over, so this wraps the loops.

    Lightning's own way to restart is not used. A checkpoint is restored at the very place where it was taken: before an
    epoch begins, or before a batch is fetched. To get to the second, the epoch has to begin once more. Its hooks are
    given the restored state and the random numbers that they had, and a second restore then undoes what they did to it.
    """

    def __init__(self, saver: SavegameCallback, trainer: Any, mid_epoch: bool) -> None:
        self.score: float | None = None  # of a validation since the last safe point
        self.hooks = ExitStack()
        self._saver, self._trainer, self._mid_epoch = saver, trainer, mid_epoch
        self._training, self._validation = TrainingData(trainer, self.hooks), ValidationData(trainer, self.hooks)
        self._position = Position(trainer)
        self._items: dict[str, Any] = {}
        self._has_trained = False  # since the run was opened
        self._held_groups: list[tuple[Any, list[Any]]] | None = None  # by optimizer, while an epoch begins once more
        self._patient_until = 0.0
        self._has_gaps: bool | None = None  # a save in the middle of this epoch would have some
        loop = trainer.fit_loop
        self._wrap(loop, "on_run_start", self._begin_training)
        self._wrap(loop, "on_advance_start", self._begin_epoch)
        self._wrap(loop.epoch_loop, "advance", self._train_batch)
        self._wrap(loop, "on_run_end", self._end_training)
        self._wrap(trainer._signal_connector, "_sigterm_notifier_fn", _unless_handled)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., None]) -> None:
        method = getattr(owner, name)

        def call(*arguments: Any) -> None:
            # The Tuner runs the loops for its trials, with other callbacks.
            (partial(wrapper, method) if self._saver in self._trainer.callbacks else method)(*arguments)

        self.hooks.enter_context(shadowed(owner, name, call))

    def _begin_training(self, method: Callable[[], None]) -> None:
        method()
        saver, trainer, position = self._saver, self._trainer, self._position
        position.note_start()
        add_saved_groups(trainer, saver.directory)
        data = {"train_data": self._training, "val_data": self._validation}
        self._items = items_of(trainer, position, saver)
        saver.open({**self._items, **data}, mode="min")
        if saver.resumed is None:
            return
        self._fit_to_ranks()
        _loggers.carry_on(trainer)
        for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()  # forget a restart from `ckpt_path`, which is older
        remade = [one.remake() for one in data.values()]
        if position.in_epoch:
            self._held_groups = position.rewind()
        else:
            self._finish_resume(again=any(remade))

    def _fit_to_ranks(self) -> None:
        """Put all ranks at one place in the loops, if the checkpoint had another number of them.

        Each has another share of the data, and reads it from its beginning. A new rank takes rank 0's progress.
        """
        report = self._saver.resumed
        if report is None or "ranks" not in report.changed:
            return
        self._training.forget()
        self._validation.forget()
        if self._trainer.global_rank >= report.changed["ranks"][0]:
            names = [name for name in OF_THE_LOOPS if name in report.items]
            report.checkpoint.restore({name: self._items[name] for name in names})

    def _finish_resume(self, *, again: bool) -> None:
        if again:
            self._saver.restore_again()
            self._fit_to_ranks()
        random = GlobalRandom().state_dict()
        self._training.go_back(in_epoch=self._position.in_epoch)
        self._validation.go_back(in_epoch=False)
        GlobalRandom().load_state_dict(random)

    def _begin_epoch(self, method: Callable[[], None]) -> None:
        if self._held_groups is None:
            self._safe_point(in_epoch=False)
            self._position.note_epoch()
        self._patient_until, self._has_gaps = time.monotonic() + PATIENCE_SECONDS, None
        method()

    def _train_batch(self, method: Callable[[Any], None], fetcher: Any) -> None:
        if self._held_groups is not None:
            for optimizer, groups in self._held_groups:
                optimizer.param_groups[:] = groups
            self._held_groups = None
            self._finish_resume(again=True)
        elif self._mid_epoch and self._trainer.fit_loop.epoch_loop.batch_progress.current.ready:
            if not self._waits_for_end_of_epoch():
                self._safe_point(in_epoch=True)
        self._has_trained = self._training.is_live = self._validation.is_live = True
        method(fetcher)

    def _waits_for_end_of_epoch(self) -> bool:
        """Return True while a save here would be inexact, and the epoch may yet prove short. Ranks share no clock."""
        if self._trainer.world_size > 1 or time.monotonic() > self._patient_until:
            return False
        if self._has_gaps is None:
            self._has_gaps = bool(self._training.gaps_in_epoch())
        return self._has_gaps

    def _safe_point(self, *, in_epoch: bool) -> None:
        if self._has_trained:
            self._position.in_epoch = self._training.in_epoch = in_epoch
            score, self.score = self.score, None
            self._saver.step(self._trainer.global_step, score=score)

    def _end_training(self, method: Callable[[], None]) -> None:
        """Make the final save before `on_train_end`, since a restart of a finished run calls that too."""
        if self._has_trained:
            self._position.in_epoch = self._training.in_epoch = False
            self._saver.save(self._trainer.global_step, score=self.score, final=True)
        self._saver.close()
        method()


def _unless_handled(method: Callable[..., None], number: int, frame: Any) -> None:
    """Call Lightning's handler of a signal, unless savegame has taken its place.

    savegame passes a signal on once it has saved. Lightning would then broadcast it to ranks that do not listen.
    """
    if type(signal.getsignal(number)).__name__ == "_HandlersCompose":
        method(number, frame)
