"""The callback for RL trainers that are built on transformers' callbacks and hand them an env, such as GR00T's."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from savegame.integrations._shared import Adapter, Session, require
from savegame.integrations.transformers._items import module_items, optimization_items
from savegame.integrations.transformers._listeners import DiskLimit, PolicyExports, WandbAlerts
from savegame.listeners.exporter import pattern_in
from savegame.listeners.torch_file import TorchFile
from savegame.policy import quantities
from savegame.run import Checkpoint, Run
from savegame.state.items import attrs, inexact, per_rank
from savegame.store import durable
from savegame.transfer.files import save_torch

log = logging.getLogger("savegame")

# Each key of a `.pt` file, and the item that it holds.
_KEYS = {
    "policy_state_dict": "policy",
    "value_state_dict": "value_model",
    "optimizer_state_dict": "optimizer",
    "lr_scheduler_state_dict": "lr_scheduler",
    "env_state_dict": "env",
    "disc_state_dict": "disc_model",
}
_NOT_SAVED = ("log_history", "stateful_callbacks", "is_local_process_zero", "is_world_process_zero")
_CONFIGURED = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps", "train_batch_size")


class ModelSaveCallback(Adapter, TrainerCallback):
    """Checkpoints a policy, its critics and its env, and writes `last.pt` and `model_step_NNNNNN.pt` from them.

    Args:
        save_dir: The folder for the checkpoints and the files.
        save_frequency: The steps between two permanent, numbered files.
        save_last_frequency: The steps between two checkpoints, each of which renews `last.pt`.
        max_disk_usage: A disk budget in TiB. Past it, no more numbered files are written.
        export: Also write the policy as ONNX, or the module that this function makes of it.
        state: Further items to save, by name.
        **options: Those of `Checkpointer` and of its `resume`.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        save_frequency: int = 1000,
        save_last_frequency: int = 50,
        max_disk_usage: float | None = None,
        *,
        export: bool | Callable[[Any], Any] = True,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.save_dir = durable.absolute(save_dir)
        self.save_frequency = quantities.count(save_frequency, "save_frequency")
        self.save_last_frequency = quantities.count(save_last_frequency, "save_last_frequency")
        if max_disk_usage is not None and not (isinstance(max_disk_usage, int | float) and max_disk_usage > 0):
            raise ValueError(f"max_disk_usage must be a positive number of TiB or None, not {max_disk_usage!r}")
        self.max_disk_usage = max_disk_usage
        self._export = export
        self._disk = DiskLimit(self.save_dir, max_disk_usage)
        every = options.pop("every", None)
        more = [] if every is None else [every] if isinstance(every, str) or not hasattr(every, "__len__") else every
        every = [self.save_frequency, self.save_last_frequency, *more]
        self._session = Session(self.save_dir / "savegame", state, every=every, **options)
        durable.make_directory(self.save_dir)

    @property
    def save_last_only(self) -> bool:
        """Whether `max_disk_usage` has been passed, so that no more numbered files are written."""
        return self._disk.passed

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, env, accelerator = kwargs["model"], kwargs.get("env"), kwargs.get("accelerator")
        if env is None:
            raise TypeError(
                "ModelSaveCallback needs a trainer that passes `env` to its callbacks. For the stock Trainer, use "
                "SavegameCallback."
            )
        model = model if accelerator is None else accelerator.unwrap_model(model, keep_fp32_wrapper=True)
        require(model, "policy", "value_model", framework="gear_sonic")
        require(env, "is_evaluating", "get_env_state_dict", "load_env_state_dict", framework="gear_sonic")
        self._state, self._args = state, args
        # Not named_children(), which leaves out a module that serves as both policy and value model.
        modules = {name: module_items(name, module) for name, module in model._modules.items() if module is not None}
        items = {
            **{name: item for parts in modules.values() for name, item in parts.items()},
            **optimization_items(kwargs.get("optimizer"), kwargs.get("lr_scheduler"), accelerator),
            "trainer_state": per_rank(_Progress(state)),
            "step": attrs(state, "global_step"),  # for a rank that was not there before
            "args": attrs(args, "learning_rate"),  # the adaptive learning rate lives here
            "env": per_rank(inexact(_Env(env))),
        }
        if own := {**dict(model.named_parameters(recurse=False)), **dict(model.named_buffers(recurse=False))}:
            items["model"] = attrs(model, *own)
        self._policy = modules["policy"]
        self._exports = PolicyExports(self.save_dir / "exported", self._is_numbered)
        listeners = [
            self._disk,
            WandbAlerts(),
            TorchFile(pattern_in(self.save_dir, "last.pt"), build=self._contents),
            TorchFile(
                pattern_in(self.save_dir, "model_step_{step:06d}.pt"), when=self._is_numbered, build=self._contents
            ),
            self._exports,
        ]
        self._open(items, listeners, state.global_step)

    def _open(self, items: dict[str, Any], listeners: list[Any], loaded: int) -> None:
        """If the trainer has loaded a file of its own choice, which may be an early one, that step stands."""
        session = self._session
        found = Run(session.directory).checkpoints if loaded and session.directory.is_dir() else []
        steps = [checkpoint.step for checkpoint in found if checkpoint.healthy]
        if not loaded or steps[-1:] == [loaded]:
            session.open(items, listeners=listeners)
            return
        if steps:
            log.warning("The trainer has loaded step %d, so the run continues there and not at %d.", loaded, steps[-1])
        if loaded not in steps:
            session.open(items, listeners=listeners, carry_on=loaded)
            session.save(loaded)
            return
        session.open(items, listeners=listeners, resume=False)
        options = {name: value for name, value in session.resume_options.items() if name in ("skip", "allow_new")}
        with session.closed_on_error():
            session.checkpointer.rollback(loaded, **options)  # for the generators and the other ranks' envs
        session.resumed = session.checkpointer.resumed

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        evaluating = getattr(kwargs.get("env"), "is_evaluating", False)
        if not evaluating and not self._session.is_open:
            self.on_train_begin(args, state, control, **kwargs)
        if self._export and not evaluating:
            wrap = self._export if callable(self._export) else None
            self._exports.prepare(self._policy, lambda: self.get_example_obs(kwargs["env"]), wrap)
        if control.should_training_stop:  # `on_train_end` may never come, and the process may end in `os._exit`
            self.on_train_end(args, state, control, **kwargs)
        elif not evaluating:
            self._session.step(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session.is_open and not kwargs["env"].is_evaluating:
            self._session.save(state.global_step, final=True)
        self._session.close()

    def _is_numbered(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.step % self.save_frequency == 0 and not self._disk.check()

    def _contents(self, checkpoint: Checkpoint) -> dict[str, Any]:
        saved = {key: checkpoint.load(item) for key, item in _KEYS.items() if item in checkpoint.items}
        for key, item in _KEYS.items():
            if f"{item}_buffers" in checkpoint.items:
                saved[key].update(checkpoint.load(f"{item}_buffers"))
        state, args = copy.copy(self._state), copy.copy(self._args)
        vars(state).update(checkpoint.load("trainer_state"))
        vars(args).update(checkpoint.load("args"))
        return _file(saved, state, args)

    def get_example_obs(self, env: Any) -> dict[str, Any]:
        """A copy of the first row of each observation of `env`, on the CPU."""
        return {name: rows[:1].detach().to("cpu", copy=True) for name, rows in env.obs_buf_dict.items()}

    @classmethod
    def save_checkpoint(
        cls,
        model: Any,
        optimizer: Any,
        lr_scheduler: Any,
        state: Any,
        env_state_dict: Any,
        args: Any,
        save_path: str | os.PathLike[str],
    ) -> None:
        """Write one `.pt` file now. It is whole and on the disk on return, and a failure raises.

        Args:
            model: The model, with its `policy` and any critics.
            optimizer: Its optimizer.
            lr_scheduler: The optimizer's scheduler.
            state: The Trainer's state.
            env_state_dict: The env's state.
            args: The Trainer's arguments.
            save_path: The file to write.
        """
        if model is None:
            return
        live = {"policy": model.policy, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        live.update({name: getattr(model, name, None) for name in ("value_model", "disc_model")})
        saved = {key: live[item].state_dict() for key, item in _KEYS.items() if live.get(item) is not None}
        save_torch(_file({**saved, "env_state_dict": env_state_dict}, copy.copy(state), args), save_path)


def _file(saved: dict[str, Any], state: Any, args: Any) -> dict[str, Any]:
    vars(state).pop("log_history", None)
    return {**{key: None for key in _KEYS if key != "disc_state_dict"}, **saved, "state": state, "args": args}


class _Progress:
    """The trainer's state, to which RL trainers add attributes at any time."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._state).items() if name not in _NOT_SAVED + _CONFIGURED}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, value in saved.items():
            live: Any = getattr(self._state, name, None)
            if not (torch.is_tensor(live) and torch.is_tensor(value)):
                setattr(self._state, name, value)
            elif live.shape == value.shape:
                live.copy_(value)  # the trainer holds the same tensor
            else:
                log.warning("state.%s is not restored: saved %s, live %s.", name, tuple(value.shape), tuple(live.shape))


class _Env:
    def __init__(self, env: Any) -> None:
        self.state_dict = env.get_env_state_dict
        self.load_state_dict = env.load_env_state_dict
