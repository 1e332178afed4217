"""The callback for RL trainers that are built on transformers' callbacks and hand them an env, such as GR00T's."""

from __future__ import annotations

import copy
import logging
import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import TrainerCallback

from savegame import Checkpoint, Run, SavegameError, attrs, export_onnx, inexact, per_rank
from savegame.integrations import Adapter, require, write_atomically
from savegame.integrations.transformers._items import module_items, optimization_items
from savegame.integrations.transformers._listeners import PolicyExports, WandbAlerts, bytes_under
from savegame.listeners import Alert, TorchFile, pattern_in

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

    While `save_last_only` is set, no numbered files are written.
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
        self.save_frequency = _steps(save_frequency, "save_frequency")
        self.save_last_frequency = _steps(save_last_frequency, "save_last_frequency")
        if max_disk_usage is not None and not (isinstance(max_disk_usage, int | float) and max_disk_usage > 0):
            raise ValueError(f"max_disk_usage must be a positive number of TiB or None, not {max_disk_usage!r}")
        self.max_disk_usage = max_disk_usage
        self._export = export
        self.save_last_only = False
        self._numbered: dict[int, bool] = {}  # by step, as `save_last_only` was then: the files are written later
        self._alert: Callable[[str, str], None] = _alert_outside_a_run
        self._exports: PolicyExports | None = None
        self._seen: Any = None  # what the policy was first called with
        self._watch: Any = None  # the hook that finds that out
        every = options.pop("every", None)
        more = [] if every is None else [every] if isinstance(every, str) or not hasattr(every, "__len__") else every
        every = [self.save_frequency, self.save_last_frequency, *more]
        super().__init__(os.path.join(save_dir, "savegame"), state, every=every, **options)
        self.save_dir = self.directory.parent
        self.save_dir.mkdir(parents=True, exist_ok=True)

    def check_disk_usage(self) -> None:
        """Set `save_last_only`, with an alert, if `save_dir` is over `max_disk_usage`. Each numbered file does this."""
        self._is_over_limit()

    def _is_over_limit(self) -> bool:
        if self.max_disk_usage is None or (used := bytes_under(self.save_dir) / 2**40) <= self.max_disk_usage:
            return False
        if not self.save_last_only:
            self.save_last_only = True
            self._alert(
                "disk_usage",
                f"{self.save_dir} takes {used:.3g} TiB, over max_disk_usage. From now on last.pt is written, and no "
                "numbered files.",
            )
        return True

    def _take_alerts(self, run: Run, alert: Callable[[str, str], None]) -> None:
        self._alert = alert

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
            "env": per_rank(
                inexact(SimpleNamespace(state_dict=env.get_env_state_dict, load_state_dict=env.load_env_state_dict))
            ),
        }
        if own := {**dict(model.named_parameters(recurse=False)), **dict(model.named_buffers(recurse=False))}:
            items["model"] = attrs(model, *own)
        self._policy = modules["policy"]
        self._exports = PolicyExports(self.save_dir / "exported", self._is_numbered)
        listeners = [
            SimpleNamespace(opened=self._take_alerts),
            WandbAlerts(),
            TorchFile(pattern_in(self.save_dir, "last.pt"), build=self._contents),
            TorchFile(
                pattern_in(self.save_dir, "model_step_{step:06d}.pt"), when=self._is_numbered, build=self._contents
            ),
            self._exports,
        ]
        rate = args.learning_rate
        self._open(items, listeners, state.global_step)
        if self.resumed and any(path.startswith("optimizer.") and path.endswith("lr") for path in self.resumed.changed):
            args.learning_rate = rate  # an edit of the optimizer's rate holds, and the trainer sets that from here
        self._stop_watching()
        if self._export and self._seen is None:
            self._watch = model.policy.register_forward_pre_hook(self._note_input)

    def _note_input(self, policy: Any, inputs: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling():
            self._seen = _first_rows(inputs[0]) if inputs else None
            self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.remove()
            self._watch = None

    def _open(self, items: dict[str, Any], listeners: list[Any], loaded: int) -> None:
        """Open the run.

        If the trainer has loaded a file of its own choice, which may be an early one, that step stands.
        """
        steps = [checkpoint.step for checkpoint in self.checkpoints() if checkpoint.healthy]
        if not loaded or steps[-1:] == [loaded]:
            self.open(items, listeners=listeners)
            return
        if steps:
            log.warning("The trainer has loaded step %d, so the run continues there and not at %d.", loaded, steps[-1])
        self.open(items, listeners=listeners, at_step=loaded)
        if loaded not in steps:
            self.save(loaded)
            return
        options = {name: value for name, value in self.options.items() if name in ("skip", "allow_new")}
        with self.closed_on_error():
            self.checkpointer.rollback(loaded, **options)  # for the generators and the other ranks' envs

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        evaluating = getattr(kwargs.get("env"), "is_evaluating", False)
        if not evaluating and not self.is_open:
            self.on_train_begin(args, state, control, **kwargs)
        self._stop_watching()  # or the hook would be exported with the policy
        if self._export and self._exports is not None and not evaluating:
            wrap = self._export if callable(self._export) else None
            self._exports.prepare(self._policy, lambda: self.get_example_obs(kwargs["env"]), wrap)
        if state.global_step % self.save_frequency == 0:
            self._numbered[state.global_step] = not self.save_last_only
        if control.should_training_stop:  # `on_train_end` may never come, and the process may end in `os._exit`
            self.on_train_end(args, state, control, **kwargs)
        elif not evaluating:
            self.step(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.is_open and not kwargs["env"].is_evaluating:
            self.save(state.global_step, final=True)
        self.close()
        self._alert = _alert_outside_a_run

    def _is_numbered(self, checkpoint: Checkpoint) -> bool:
        is_wanted = self._numbered.get(checkpoint.step, not self.save_last_only)
        return checkpoint.step % self.save_frequency == 0 and is_wanted and not self._is_over_limit()

    def _contents(self, checkpoint: Checkpoint) -> dict[str, Any]:
        saved = {key: checkpoint.load(item) for key, item in _KEYS.items() if item in checkpoint.items}
        for key, item in _KEYS.items():
            if f"{item}_buffers" in checkpoint.items:
                saved[key].update(checkpoint.load(f"{item}_buffers"))
        state, args = copy.copy(self._state), copy.copy(self._args)
        vars(state).update(checkpoint.load("trainer_state"))
        vars(args).update(checkpoint.load("args"))
        return _file(saved, state, args)

    def get_example_obs(self, env: Any) -> Any:
        """Return a copy of the first row of each observation of `env`, on the CPU.

        They are `env.obs_buf_dict`, or what gear_sonic's env last returned, or else what the policy was called with.
        """
        for name in ("obs_buf_dict", "_last_obs_dict"):
            if (example := _first_rows(getattr(env, name, None))) is not None:
                return example
        if self._seen is None:
            raise SavegameError(
                f"{type(env).__name__} has no obs_buf_dict, and the policy has not been called with tensors. Give the "
                "env an obs_buf_dict, or override get_example_obs(env)."
            )
        return _first_rows(self._seen)

    def export_policy_to_onnx(self, env: Any, state: Any, model: Any) -> None:
        """Export the live `model.policy` now, with an observation of `env`, on the main rank. A failure raises.

        The files are `exported/last.onnx` and `exported/model_step_NNNNNN.onnx`, at the step of the trainer's `state`.
        """
        if not state.is_world_process_zero:
            return
        self._stop_watching()
        if self.is_open and self._exports is not None:  # or the file of an earlier step could replace this one
            self.checkpointer.wait()
            self._exports.wait()
        policy = (model if hasattr(model, "policy") else model.module).policy
        module = self._export(policy) if callable(self._export) else policy
        path = self.save_dir / f"exported/model_step_{state.global_step:06d}.onnx"
        export_onnx(module, self.get_example_obs(env), path, step=state.global_step)
        write_atomically(path.with_name("last.onnx"), lambda file: file.write(path.read_bytes()))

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
        contents = _file({**saved, "env_state_dict": env_state_dict}, copy.copy(state), args)
        write_atomically(Path(save_path).expanduser().absolute(), lambda file: torch.save(contents, file))


def _steps(value: Any, name: str) -> int:
    """Return `value` as a number of steps. `1e3` counts as whole, since configs are full of such numbers."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer() or value < 1:
        raise ValueError(f"{name} must be a whole number of steps, at least 1, not {value!r}")
    return int(float(value))


def _first_rows(value: Any) -> Any:
    """Return a copy of the first row of a tensor, or of each in a dict. Return None if there is no tensor."""
    if torch.is_tensor(value):
        return value[:1].detach().to("cpu", copy=True) if value.dim() else None
    found = {name: _first_rows(inner) for name, inner in value.items()} if hasattr(value, "items") else {}
    return {name: rows for name, rows in found.items() if rows is not None} or None


def _alert_outside_a_run(kind: str, message: str) -> None:
    log.warning("%s", message)
    WandbAlerts().alert(Alert(kind, message))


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
