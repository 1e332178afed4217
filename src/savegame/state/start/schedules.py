"""Moves torch's learning rate schedulers onto a schedule that the script has edited."""

from __future__ import annotations

import copy
import inspect
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from savegame.arrays import is_tensor
from savegame.format.paths import matches
from savegame.state.objects.lineage import is_a, lineage, package
from savegame.state.start import formulas

_SCHEDULERS = {"torch.LRScheduler", "torch._LRScheduler", "torch.ReduceLROnPlateau"}
_CLOSED_FORM = ("LambdaLR", "OneCycleLR", "CyclicLR")  # one step takes them to any epoch
_WIRING = ("optimizer", "_schedulers")
_FUNCTIONS = ("lr_lambdas", "_scale_fn_custom")


def scheduler_in(value: Any) -> Any:
    """Return the value if it is a scheduler, or the one that accelerate or an adapter has wrapped in it, or None."""
    if is_a(value, "accelerate.AcceleratedScheduler") or package(type(value)) == "savegame":
        value = getattr(value, "scheduler", None)
    return value if _is_scheduler(value) and _optimizer_of(value) is not None else None


def _is_scheduler(value: Any) -> bool:
    return not _SCHEDULERS.isdisjoint(lineage(type(value)))


def _optimizer_of(scheduler: Any) -> Any:
    """Return a scheduler's optimizer.

    A user's subclass may keep it under another name, or leave it to a scheduler that it wraps.
    """
    held = [getattr(scheduler, "optimizer", None), *vars(scheduler).values()]
    held += [getattr(one, "optimizer", None) for one in held if _is_scheduler(one)]
    return next((one for one in held if is_a(one, "torch.Optimizer")), None)


def _family(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in vars(scheduler).get("_schedulers", ()):
        yield from _family(inner)


def functions_of(scheduler: Any) -> dict[str, Any]:
    """Return the functions that a scheduler's `state_dict` leaves out, by a path below it."""
    found = (vars(one).get(name) for one in _family(scheduler) for name in _FUNCTIONS)
    functions = (one for held in found if held for one in (held if type(held) is list else [held]))
    return {f"lr_lambdas.{index}()": one for index, one in enumerate(functions) if inspect.isroutine(one)}


def _copied(value: Any) -> Any:
    if type(value) is list:
        return list(map(_copied, value))
    return value.clone() if is_tensor(value) else copy.copy(value) if isinstance(value, dict) else value


def _epoch(scheduler: Any) -> int:
    epochs = (getattr(one, "last_epoch", None) for one in _family(scheduler))
    return next((int(epoch) for epoch in epochs if epoch is not None), 0)


class Schedule:
    """A scheduler as the script made it."""

    def __init__(self, path: str, scheduler: Any, optimizers: dict[int, str]) -> None:
        """Record a scheduler as the script made it. `optimizers` has the paths of the saved optimizers, by `id`."""
        self.path = path
        optimizer = _optimizer_of(scheduler)
        wrapped = getattr(optimizer, "optimizer", None)
        self.optimizer_path = optimizers.get(id(optimizer)) or optimizers.get(id(wrapped))
        self._scheduler = weakref.ref(scheduler)
        self._epoch = _epoch(scheduler)
        self.rates = [_rate(group) for group in optimizer.param_groups]
        cycles_momentum = any("base_momentum" in group for group in optimizer.param_groups)
        self._scheduled = ("lr", "momentum", "betas") if cycles_momentum else ("lr",)
        self._attributes = [
            {name: _copied(value) for name, value in vars(one).items() if name not in _WIRING}
            for one in _family(scheduler)
        ]
        # A `state_dict` leaves these out, so the script's are always in force.
        held = [own[name] for own in self._attributes for name in _FUNCTIONS if own.get(name)]
        self.functions = {f"{path}.lr_lambdas()": formulas.fingerprint(held)} if held else {}

    @property
    def scheduler(self) -> Any:
        return self._scheduler()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return list(_optimizer_of(self.scheduler).param_groups)

    def is_touched_by(self, path: str) -> bool:
        """Return True if an edit of the setting at this path changes the schedule."""
        in_optimizer = self.optimizer_path is not None and matches(path, self.optimizer_path)
        return matches(path, self.path) or (in_optimizer and path.endswith(self._scheduled))

    def is_repeatable(self) -> bool:
        """Return True if the scheduler's steps can be taken again.

        They cannot if they need a metric, or if it may count them in a way of its own.
        """
        if not getattr(type(self.scheduler).step, "__module__", "").startswith("torch."):
            return False
        parameters = inspect.signature(self.scheduler.step).parameters.values()
        return not any(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters)

    def rewind(self) -> int:
        """Put the scheduler back to its start, and return how many steps it had taken."""
        scheduler = self.scheduler
        steps = _epoch(scheduler) - self._epoch
        for one, attributes in zip(_family(scheduler), self._attributes, strict=True):
            vars(one).update({name: _copied(value) for name, value in attributes.items()})
        for group, rate in zip(self.groups, self.rates, strict=False):
            _set_rate(group, rate)
        return steps


def _rate(group: dict[str, Any]) -> float | None:
    """Return a group's learning rate, or None where the optimizer chooses its own."""
    return None if group.get("lr") is None else float(group["lr"])


def _set_rate(group: dict[str, Any], rate: float | None) -> None:
    if rate is None:
        return
    if is_tensor(group["lr"]):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def follow_script(schedules: list[Schedule], edited: set[str], factors: dict[str, float]) -> None:
    """Make each rate what the edited schedule gives after as many steps, after a restore.

    `factors` has what training had multiplied each edited rate by, by path.
    """
    by_optimizer: dict[int, list[Schedule]] = {}
    for schedule in schedules:
        if schedule.scheduler is not None:
            by_optimizer.setdefault(id(_optimizer_of(schedule.scheduler)), []).append(schedule)
    for found in by_optimizer.values():
        inner = {id(one) for schedule in found for one in list(_family(schedule.scheduler))[1:]}
        if not any(schedule.is_touched_by(path) for schedule in found for path in edited):
            continue
        outer = [schedule for schedule in found if id(schedule.scheduler) not in inner]
        if all(schedule.is_repeatable() for schedule in outer):
            _replay(outer)
        else:
            _keep_reductions(outer[0], factors)


def _keep_reductions(schedule: Schedule, factors: dict[str, float]) -> None:
    for number, (group, rate) in enumerate(zip(schedule.groups, schedule.rates, strict=False)):
        factor = factors.get(f"{schedule.optimizer_path}.param_groups.{number}.lr")
        if factor is not None and rate is not None:
            _set_rate(group, rate * factor)
    if "_last_lr" in vars(schedule.scheduler):
        schedule.scheduler._last_lr = [_copied(group["lr"]) for group in schedule.groups]


def _replay(schedules: list[Schedule]) -> None:
    """Rewind the schedulers, and take their steps again.

    Most schedulers compute a rate from the one before, so only all the steps give the straight run's bits.
    """
    counts = [(schedule.scheduler, schedule.rewind()) for schedule in schedules]
    scheduler, most = counts[0][0], max(count for _, count in counts)
    if len(counts) == 1 and most > 1 and type(scheduler).__name__ in _CLOSED_FORM:
        scheduler.last_epoch += most - 1
        scheduler._step_count += most - 1
        counts, most = [(scheduler, 1)], 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a scheduler's step that no optimizer's step comes before
        for step in range(most):
            for scheduler, count in counts:
                if (step + 1) * count // most > step * count // most:
                    scheduler.step()
