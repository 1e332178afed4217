"""Moves torch's learning rate schedulers onto a schedule that the script has edited."""

from __future__ import annotations

import copy
import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import xxhash

from savegame.arrays import is_tensor
from savegame.format.nodes import matches
from savegame.state.lineage import class_of, is_a, lineage, package

_SCHEDULERS = {"torch.LRScheduler", "torch._LRScheduler", "torch.ReduceLROnPlateau"}
_CLOSED_FORM = ("LambdaLR", "OneCycleLR", "CyclicLR")  # one step takes them to any epoch
_WIRING = ("optimizer", "_schedulers")
_FUNCTIONS = ("lr_lambdas", "_scale_fn_custom")


def scheduler_in(value: Any) -> Any:
    """The value itself, the scheduler that accelerate or an adapter has wrapped in it, or None."""
    if is_a(value, "accelerate.AcceleratedScheduler") or package(class_of(value)) == "savegame":
        value = getattr(value, "scheduler", None)
    return None if _SCHEDULERS.isdisjoint(lineage(class_of(value))) else value


def _family(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in vars(scheduler).get("_schedulers", ()):
        yield from _family(inner)


def _copied(value: Any) -> Any:
    if type(value) is list:
        return list(map(_copied, value))
    return value.clone() if is_tensor(value) else copy.copy(value) if isinstance(value, dict) else value


def _epoch(scheduler: Any) -> int:
    return next((int(one.last_epoch) for one in _family(scheduler) if hasattr(one, "last_epoch")), 0)


class Schedule:
    """A scheduler as the script made it."""

    def __init__(self, path: str, scheduler: Any, optimizers: dict[int, str]) -> None:
        """`optimizers` has the paths of those that are saved, by `id`."""
        self.path = path
        wrapped = getattr(scheduler.optimizer, "optimizer", None)
        self.optimizer_path = optimizers.get(id(scheduler.optimizer)) or optimizers.get(id(wrapped))
        self._scheduler = weakref.ref(scheduler)
        self._epoch = _epoch(scheduler)
        self._rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
        self._attributes = [
            {name: _copied(value) for name, value in vars(one).items() if name not in _WIRING}
            for one in _family(scheduler)
        ]
        # A `state_dict` leaves these out, so the script's are always in force.
        held = [own[name] for own in self._attributes for name in _FUNCTIONS if own.get(name)]
        self.functions = (
            {f"{path}.lr_lambdas()": xxhash.xxh3_64_hexdigest(ascii(_describe(held)).encode())} if held else {}
        )

    @property
    def scheduler(self) -> Any:
        return self._scheduler()

    def is_touched_by(self, path: str) -> bool:
        """Whether an edit of the setting at this path changes the schedule."""
        in_optimizer = self.optimizer_path is not None and matches(path, self.optimizer_path)
        return matches(path, self.path) or (in_optimizer and path.endswith(("lr", "_momentum")))

    def needs_metrics(self) -> bool:
        """Then its steps cannot be taken again."""
        parameters = inspect.signature(self.scheduler.step).parameters.values()
        return any(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters)

    def rewind(self) -> int:
        """Returns how many steps it had taken."""
        scheduler = self.scheduler
        steps = _epoch(scheduler) - self._epoch
        for one, attributes in zip(_family(scheduler), self._attributes, strict=True):
            vars(one).update({name: _copied(value) for name, value in attributes.items()})
        for group, rate in zip(scheduler.optimizer.param_groups, self._rates, strict=True):
            _set_rate(group, rate)
        return steps


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if is_tensor(group["lr"]):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def follow_script(schedules: list[Schedule], edited: set[str], rates: dict[str, tuple[float, float]]) -> None:
    """After a restore: make each rate what the edited schedule gives after as many steps.

    `rates` has the first and the saved value of each edited rate, by path.
    """
    by_optimizer: dict[int, list[Schedule]] = {}
    for schedule in schedules:
        if schedule.scheduler is not None:
            by_optimizer.setdefault(id(schedule.scheduler.optimizer), []).append(schedule)
    for found in by_optimizer.values():
        inner = {id(one) for schedule in found for one in list(_family(schedule.scheduler))[1:]}
        if not any(schedule.is_touched_by(path) for schedule in found for path in edited):
            continue
        outer = [schedule for schedule in found if id(schedule.scheduler) not in inner]
        if any(schedule.needs_metrics() for schedule in outer):
            _keep_reductions(outer[0], rates)
        else:
            _replay(outer)


def _keep_reductions(schedule: Schedule, rates: dict[str, tuple[float, float]]) -> None:
    groups = schedule.scheduler.optimizer.param_groups
    for number, group in enumerate(groups):
        first, saved = rates.get(f"{schedule.optimizer_path}.param_groups.{number}.lr", (0, 0))
        if first:
            _set_rate(group, float(group["lr"]) * (saved / first))
    schedule.scheduler._last_lr = [_copied(group["lr"]) for group in groups]


def _replay(schedules: list[Schedule]) -> None:
    """Most schedulers compute a rate from the one before, so only all the steps give the straight run's bits."""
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


def _describe(value: Any, names: tuple[str, ...] = (), depth: int = 5) -> Any:
    """A function's code, and the numbers that it reads. `names` are the attributes and keys that its code mentions."""
    if type(value) in (bool, int, float, str) or not depth:
        return value if depth else None
    if type(value) in (list, tuple):
        return [_describe(one, names, depth - 1) for one in value[:100]]
    if type(value) is functools.partial:
        return _describe([value.func, *value.args, *value.keywords.values()], names, depth)
    if type(value) is types.MethodType:
        return _describe(value.__func__, names, depth), _describe(value.__self__, _words(value.__func__), depth - 1)
    if type(value) is types.FunctionType:
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        read = [value.__globals__.get(name) for name in value.__code__.co_names]
        inputs = [*value.__code__.co_consts, *(value.__defaults__ or ()), *cells, *read]
        return value.__code__.co_code, _describe(inputs, _words(value), depth)
    own = value if type(value) is dict else getattr(value, "__dict__", {})
    return [_describe(own[name], names, depth - 1) for name in names if name in own]


def _words(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return tuple(word for word in (*code.co_names, *code.co_consts) if type(word) is str) if code else ()
