"""The items of a trainer. Its own `state_dict` leaves out the hooks that were only registered as ops."""

from __future__ import annotations

import collections
import inspect
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.trainers.trainers import LogValidationReward, OptimizerHook, ReplayBufferTrainer, TrainerHookBase

from savegame import SavegameError, attrs, inexact
from savegame.integrations import how_saved, require, rest_of
from savegame.integrations.torchrl._envs import env_item
from savegame.integrations.torchrl._replay import FRAMEWORK, ReplayItem
from savegame.integrations.torchrl._tensordicts import pack, unpack

_COUNTERS = ("collected_frames", "_optim_count", "_last_log", "_last_save")
_HELD_BY_TRAINER = ("target_net_updater", "greedy_module", "exploration_module")


class TrainerState:
    """Finds what a trainer holds. An *owner* is an object behind one of its hooks, other than the hook `own`."""

    def __init__(self, trainer: Any, *, ring: bool, own: Any) -> None:
        require(trainer, *_COUNTERS, "_modules", "_log_dict", "_post_steps_ops", framework=FRAMEWORK)
        if getattr(trainer, "learner_backend", "local") != "local":
            raise SavegameError('With learner_backend="ray" the state lives in other processes. Use "local".')
        self._trainer = trainer
        self._owners = _unique(hook for hook in _hooks_of(trainer) if hook is not own and hook is not trainer)
        holders = (trainer, trainer.collector, *self._owners)
        buffers = _unique(getattr(holder, "__dict__", {}).get("replay_buffer") for holder in holders)
        buffers = _unique([*buffers, *(owner for owner in self._owners if isinstance(owner, ReplayBuffer))])
        self.replays = _numbered("replay", [ReplayItem(buffer, ring=ring) for buffer in buffers])
        for buffer in buffers if trainer.async_collection else ():
            require(buffer, "_replay_lock", "synchronize", framework=FRAMEWORK)
        self._in_step = isinstance(trainer.collector, Collector) and not trainer.async_collection

    def items(self) -> dict[str, Any]:
        trainer, collector = self._trainer, self._trainer.collector
        hooked = (owner.optimizer for owner in self._owners if isinstance(owner, OptimizerHook))
        optimizers = [optimizer for optimizer in _unique([trainer.optimizer, *hooked]) if _has_state_dict(optimizer)]
        items = {
            "loss": _Loose(trainer.loss_module),
            **_numbered("optimizer", optimizers),
            "counters": [attrs(trainer, *_COUNTERS), _LastLogged(trainer)],
            "adjusted": rest_of(trainer, *_COUNTERS, "_stop_training", where=_is_number),
            "collector": _Collector(collector),
            "hooks": self._hooks(),
            **{name: replay.item() for name, replay in self.replays.items()},
        }
        if isinstance(collector, Collector) and isinstance(collector.policy, torch.nn.Module):
            require(collector, "_policy_w_state_dict", framework=FRAMEWORK)
            items["policy"] = collector._policy_w_state_dict
        if not self._in_step:  # it collects elsewhere, or while we save
            transform = getattr(vars(collector).get("env"), "transform", None)
            return {**items, "env": inexact({"transform": _Loose(transform)} if _has_state_dict(transform) else {})}
        require(collector, "_carrier", "_traj_pool", "env", framework=FRAMEWORK)
        items["env"] = {"simulator": env_item(collector.env), "carrier": _Carrier(collector)}
        if getattr(collector, "trajs_per_batch", None) or getattr(collector, "replay_write_mode", "") == "trajectory":
            items["unfinished_trajectories"] = inexact({})
        return items

    def after_resume(self, *, env_restored: bool) -> None:
        collector = self._trainer.collector
        if self._in_step and not env_restored:
            collector.reset()

    def _hooks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        seen: collections.Counter[str] = collections.Counter()
        for owner in self._owners:
            item: Any
            if isinstance(owner, LogValidationReward):
                require(owner, "_count", "environment", framework=FRAMEWORK)
                item = {"calls": attrs(owner, "_count"), "env": env_item(owner.environment, gets_closed=True)}
            elif isinstance(owner, ReplayBufferTrainer):
                item = _Sampling(owner) if owner.iterate else None
            elif isinstance(owner, OptimizerHook | ReplayBuffer | torch.optim.Optimizer) or not _has_state(owner):
                item = None
            elif owner is self._trainer.collector or owner is self._trainer.loss_module:
                item = None
            else:
                item = _Loose(owner)
            if item is not None:
                name = type(owner).__name__
                seen[name] += 1
                found[name if seen[name] == 1 else f"{name}_{seen[name]}"] = item
        return found


def _hooks_of(trainer: Any) -> Iterator[Any]:
    """Yield everything that the trainer calls: its modules, and the objects behind its ops."""
    yield from trainer._modules.values()
    yield from (getattr(trainer, name, None) for name in _HELD_BY_TRAINER)
    for name, ops in vars(trainer).items():
        for op, _ in ops if name.endswith("_ops") and isinstance(ops, list) else ():
            op = getattr(op, "__dict__", {}).get("__wrapped__", op)
            owner = op.__self__ if inspect.ismethod(op) else op
            yield owner
            yield getattr(owner, "__dict__", {}).get("target_params_updater")


def _has_state(owner: Any) -> bool:
    """Return False for a stock hook with an empty state, so that logging hooks can come and go between restarts."""
    if not _has_state_dict(owner) or type(owner).state_dict is TrainerHookBase.state_dict:
        return False
    return not type(owner).__module__.startswith("torchrl.") or bool(owner.state_dict())


def _has_state_dict(value: Any) -> bool:
    return how_saved(value) is not None and hasattr(type(value), "load_state_dict")


def _is_number(name: str, value: Any) -> bool:
    return isinstance(value, numbers.Real) or torch.is_tensor(value)


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {name if number == 1 else f"{name}_{number}": value for number, value in enumerate(values, 1)}


def _unique(values: Any) -> list[Any]:
    return list({id(value): value for value in values if value is not None}.values())


class _Loose:
    """An object that only its own loader checks. A loss adds buffers at its first use, which a restart lacks."""

    def __init__(self, target: Any) -> None:
        self._target = target
        # For `settings="script"`, which moves a scheduler onto an edited schedule.
        self.scheduler = getattr(target, "__dict__", {}).get("scheduler", target)

    def state_dict(self) -> Any:
        return pack(self._target.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self._target.load_state_dict(unpack(state))


class _LastLogged:
    """The newest value of each metric. Early stopping reads it, and it may be from before the restart."""

    def __init__(self, trainer: Any) -> None:
        self._logged = trainer._log_dict

    def state_dict(self) -> dict[str, float]:
        last = {key: values[-1] for key, values in self._logged.items() if values}
        scalars = {key: value.item() for key, value in last.items() if torch.is_tensor(value) and value.numel() == 1}
        return {**{key: value for key, value in last.items() if isinstance(value, int | float)}, **scalars}

    def load_state_dict(self, state: dict[str, float]) -> None:
        for key, value in state.items():
            self._logged[key].append(value)


class _Collector:
    """The collector's counters. One in this process has its policy and its env saved as items of their own."""

    def __init__(self, collector: Any) -> None:
        self._collector = collector
        self._elsewhere = ("policy_state_dict", "env_state_dict") if isinstance(collector, Collector) else ()

    def state_dict(self) -> Any:
        state = self._collector.state_dict()
        return pack({key: value for key, value in state.items() if key not in self._elsewhere})

    def load_state_dict(self, state: Any) -> None:
        collector, state = self._collector, unpack(state)
        collector.load_state_dict(state, **({"strict": False} if isinstance(collector, Collector) else {}))


class _Carrier:
    """What the collector passes from one step to the next: the observation, and state that an env keeps there."""

    def __init__(self, collector: Any) -> None:
        self._collector = collector
        # Loading the collector starts new trajectories and uses up ids, so this is restored after it.
        self._ids = collector._traj_pool if getattr(collector, "track_traj_ids", True) else None

    def state_dict(self) -> dict[str, Any]:
        return {"data": pack(self._collector._carrier), "ids": self._ids and self._ids.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._collector._carrier = unpack(state["data"])
        if self._ids and state["ids"]:
            self._ids.load_state_dict(state["ids"])


class _Sampling:
    """The position of a hook that iterates over the buffer: before its first sample, or past one."""

    def __init__(self, hook: Any) -> None:
        require(hook, "replay_buffer_iter", framework=FRAMEWORK)
        self._hook = hook

    def state_dict(self) -> dict[str, bool]:
        iterator = self._hook.replay_buffer_iter
        fresh = inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED
        return {"begun": not fresh}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        buffer = self._hook.replay_buffer
        self._hook.replay_buffer_iter = _RestOfPass(buffer) if state["begun"] else iter(buffer)


class _RestOfPass:
    """The rest of a pass over a buffer. Unlike a new iterator, it ends at once if the sampler has just run out."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __next__(self) -> Any:
        if self._buffer.sampler.ran_out and not getattr(self._buffer, "_prefetch_queue", None):
            raise StopIteration
        return self._buffer.sample()
