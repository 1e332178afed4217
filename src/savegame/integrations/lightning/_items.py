"""The items of a Trainer, apart from its data."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from savegame import Run, SavegameError, attrs, inexact, per_rank
from savegame.integrations import all_but, how_saved, rest_of
from savegame.integrations.lightning import _draws
from savegame.integrations.lightning._package import pl, result

_WITHOUT_STATE = (
    *(pl.callbacks.ProgressBar, pl.callbacks.ModelSummary, pl.callbacks.LearningRateMonitor),
    *(pl.callbacks.DeviceStatsMonitor, pl.callbacks.ThroughputMonitor, pl.callbacks.OnExceptionCheckpoint),
    *(pl.callbacks.LearningRateFinder, pl.callbacks.BatchSizeFinder, pl.callbacks.GradientAccumulationScheduler),
)
_WIRING = (pl.Trainer, pl.LightningModule, pl.LightningDataModule, pl.loggers.Logger, DataLoader, Dataset)
_OF_A_METRIC = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")
_SET_BY_HOOKS = ("accumulate_grad_batches", "gradient_clip_val", "check_val_every_n_epoch")
_OF_THE_LOGGER = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
OF_THE_LOOPS = ("position", "progress", "metrics", "callbacks")  # the items that decide what a rank does next


def items_of(trainer: Any, position: Position, saver: Any) -> dict[str, Any]:
    model, epochs = trainer.lightning_module, trainer.fit_loop.epoch_loop
    callbacks = [one for one in trainer.callbacks if one is not saver and not isinstance(one, _WITHOUT_STATE)]
    own = {
        "position": position,
        "progress": {
            "trainer": attrs(trainer, "should_stop"),
            "options": rest_of(trainer, where=lambda name, value: name in _SET_BY_HOOKS),
            "epochs": trainer.fit_loop.epoch_progress,
            "batches": attrs(epochs, "batch_progress", "scheduler_progress", "_batches_that_stepped"),
            "steps": [epochs.automatic_optimization.optim_progress, epochs.manual_optimization.optim_step_progress],
            "validation": epochs.val_loop.batch_progress,
        },
        "metrics": _Metrics(trainer),
        "callbacks": _Declared({one.state_key: one for one in callbacks if _declares_its_state(one)}),
        "plugins": _Declared({"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}),
        **_numbered("scheduler", (config.scheduler for config in trainer.lr_scheduler_configs)),
    }
    if trainer.datamodule is not None:
        own["datamodule"] = rest_of(trainer.datamodule, where=_is_number_or_generator)
    others = [one for one in callbacks if not _declares_its_state(one)]
    for name in dict.fromkeys(type(one).__name__ for one in others):
        alike = (all_but(one, where=_is_not_wiring) for one in others if type(one).__name__ == name)
        own |= _numbered(name, alike)
    has_ranks = trainer.world_size > 1
    may_be_sharded = isinstance(trainer.strategy, pl.strategies.ModelParallelStrategy)  # its items fit any rank count
    return {
        # Ranks agree on parameters, but not on buffers such as a batch norm's.
        "model": per_rank(model) if (has_ranks or may_be_sharded) and any(True for _ in model.buffers()) else model,
        **_numbered("optimizer", trainer.optimizers),
        **{name: per_rank(item) if has_ranks else item for name, item in own.items()},
    }


def _numbered(name: str, values: Iterable[Any]) -> dict[str, Any]:
    return {name if number == 1 else f"{name}_{number}": value for number, value in enumerate(values, 1)}


def _declares_its_state(callback: Any) -> bool:
    """Return whether a callback's `state_dict` has all of its state.

    One that also writes into Lightning's checkpoint, as `WeightAveraging` does, has more than its `state_dict`.
    """
    cls, base = type(callback), pl.Callback
    return cls.state_dict is not base.state_dict and cls.on_save_checkpoint is base.on_save_checkpoint


def _is_not_wiring(name: str, value: Any) -> bool:
    return not isinstance(value, _WIRING)


def _is_number_or_generator(name: str, value: Any) -> bool:
    """Return whether an attribute is a number or a generator. Whatever else a data module holds may be data."""
    return isinstance(value, int | float) or how_saved(value) == "generator"


class _Declared:
    """Objects with a `state_dict`, which may come and go between starts, as in Lightning's own checkpoints."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self._objects = {name: one for name, one in objects.items() if one is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, one in self._objects.items() if (state := one.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state.keys() & self._objects.keys():
            self._objects[name].load_state_dict(state[name])


class Position:
    """Whether the checkpoint is from within an epoch, and what it takes to begin that epoch once more."""

    def __init__(self, trainer: Any) -> None:
        self.in_epoch = False
        self._trainer = trainer
        self._epoch_start: dict[str, Any] = {}

    def note_start(self) -> None:
        self._first_sizes, self._firsts = self._sizes(), _steppers(self._trainer)

    def note_epoch(self) -> None:
        self._epoch_start = {"random": _draws.take(self._trainer), "groups": self._sizes()}

    def _sizes(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._trainer.optimizers]

    def rewind(self) -> list[tuple[Any, list[Any]]]:
        """Go back to the start of the epoch, and return each optimizer with the groups that it had.

        Those that the epoch added are taken out, for it to add again.
        """
        _draws.put(self._trainer, self._epoch_start["random"])
        held = [(optimizer, list(optimizer.param_groups)) for optimizer in self._trainer.optimizers]
        for optimizer, size in zip(self._trainer.optimizers, self._epoch_start["groups"], strict=False):
            del optimizer.param_groups[size:]
        return held

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()}
        added = [
            [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups[size:]]
            for optimizer, size in zip(trainer.optimizers, self._first_sizes, strict=False)
        ]
        gaps = {
            "validation_by_the_clock": getattr(trainer, "_val_check_time_interval", None) is not None,
            "optimizer_replaced": not set(map(id, _steppers(trainer))) <= set(map(id, self._firsts)),
        }
        return {
            "in_epoch": self.in_epoch,
            "epoch_start": self._epoch_start,
            "added_groups": added,
            "gaps": {name: inexact(True) for name, applies in gaps.items() if applies},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.in_epoch, self._epoch_start = state["in_epoch"], state["epoch_start"]


def _steppers(trainer: Any) -> list[Any]:
    """Return the optimizers and schedulers, but for the one that `StochasticWeightAveraging` makes and saves."""
    averaging = [getattr(one, "_swa_scheduler", None) for one in trainer.callbacks]
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    return [*trainer.optimizers, *(one for one in schedulers if one not in averaging)]


def add_saved_groups(trainer: Any, directory: Path) -> None:
    """Give the optimizers the groups that they had gained by the latest checkpoint.

    Fine-tuning adds groups to an optimizer as it unfreezes layers, and a restore can only fill those that exist.
    """
    parameters = dict(trainer.lightning_module.named_parameters())
    with suppress(SavegameError):  # the resume says what is wrong with the run
        latest = Run(directory).latest if directory.is_dir() else None
        saved = latest.load("position.added_groups") if latest and "position" in latest.items else []
        for optimizer, groups in zip(trainer.optimizers, saved, strict=False):
            for names in groups:
                if parameters.keys() >= set(names):
                    optimizer.add_param_group({"params": [parameters[name] for name in names]})


class _Metrics:
    """What `self.log` has gathered. Schedulers, early stopping and the choice of the best checkpoint read it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        connector, results = self._trainer._logger_connector, self._trainer.fit_loop.epoch_loop._results
        # An entry that was reset is not read before it is logged again, which makes it anew.
        running = {key: one for key, one in results.items() if not one.has_reset}
        lost = [key for key, one in running.items() if one.meta.sync.group is not None]
        return {
            "latest": {name: getattr(connector, name) for name in _OF_THE_LOGGER},
            "first_loop_iter": connector._first_loop_iter,
            "running": {key: _described(one) for key, one in running.items() if key not in lost},
            "gaps": {"reduced_over_a_process_group": inexact(lost)} if lost else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        connector, results = self._trainer._logger_connector, self._trainer.fit_loop.epoch_loop._results
        vars(connector).update(state["latest"], _first_loop_iter=state["first_loop_iter"])
        results.clear()
        results.update({key: self._built(one) for key, one in state["running"].items()})

    def _built(self, saved: dict[str, Any]) -> Any:
        meta = result._Metadata(**saved["meta"])
        meta.sync = result._Sync(fn=self._trainer.strategy.reduce, **saved["sync"])
        metric = result._ResultMetric(meta, saved["is_tensor"])
        vars(metric).update(saved["values"])
        if not metric.is_tensor:
            metric.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)
        return metric


def _described(metric: Any) -> dict[str, Any]:
    meta = {one.name: getattr(metric.meta, one.name) for one in fields(metric.meta) if one.name != "_sync"}
    values = {name: value for name, value in vars(metric).items() if name in _OF_A_METRIC}
    return {
        "meta": {**meta, "reduce_fx": metric.meta.reduce_fx.__name__},
        "sync": {"_should": metric.meta.sync.should, "rank_zero_only": metric.meta.sync.rank_zero_only},
        "is_tensor": metric.is_tensor,
        "values": {name: value for name, value in values.items() if not isinstance(value, torch.nn.Module)},
    }
