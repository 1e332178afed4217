"""The model saver."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlagents.trainers.model_saver.model_saver import BaseModelSaver
from mlagents.trainers.optimizer.torch_optimizer import TorchOptimizer
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.sac.optimizer_torch import TorchSACOptimizer
from mlagents.trainers.settings import SerializationSettings
from mlagents_envs.exception import UnityPolicyException

from savegame import Checkpoint, SavegameError, StateMismatchError, attrs
from savegame.integrations import Adapter, require, write_atomically
from savegame.integrations.mlagents import _files, _weights
from savegame.listeners import TorchFile, pattern_in

log = logging.getLogger("savegame")

_SCHEDULED = ("optimizer_*.lr", "cloning.*lr")  # ML-Agents computes these from the config before each update


class SavegameModelSaver(Adapter, BaseModelSaver):
    """Takes the place of ML-Agents' `TorchModelSaver`.

    Args:
        trainer_settings: The behavior's `TrainerSettings`.
        model_path: The folder for the ONNX and `.pt` files. Checkpoints go into its `savegame` folder.
        load: Resume, as `--resume` does.
        strict: With False, a resume whose networks have changed loads what fits.
        state: Further items to save, by name.
        **options: Those of `Checkpointer` and of its `resume`.
    """

    def __init__(
        self,
        trainer_settings: Any,
        model_path: str,
        load: bool = False,
        *,
        strict: bool = True,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(os.path.join(model_path, "savegame"), state, **options)
        self.model_path = model_path
        self.initialize_path = trainer_settings.init_path
        self.load = load
        self.policy: Any = None
        self.modules: dict[str, Any] = {}
        self._folder = Path(os.path.abspath(os.path.expanduser(model_path)))
        self._behavior = self._folder.name
        self._keep = trainer_settings.keep_checkpoints if trainer_settings.keep_checkpoints > 0 else None
        self._strict = strict
        self._items: dict[str, Any] = {}  # beyond `modules`
        self._listeners: list[Any] = []
        self._exporters: list[Any] = []
        self._began = False
        self._only_reads = False  # under --inference, which may run beside the training

    def register(self, module: Any) -> None:
        if not isinstance(module, TorchPolicy | TorchOptimizer):
            raise UnityPolicyException(f"Only a TorchPolicy or a TorchOptimizer can be registered, not {type(module)}.")
        self.modules.update(module.get_modules())
        if isinstance(module, TorchPolicy):
            self.policy = module
        else:
            self._items.update(_left_out_by(module))
            _settle_types(module)

    def initialize_or_load(self, policy: Any = None) -> None:
        """Resume if `load` is set, or else start from `init_path` at step 0. With `policy`, load only into that."""
        if policy is not None or self._only_reads:
            policy = policy or self.policy
            self._load_weights(policy.get_modules(), policy)
            return
        if not self.load and not self._began and (replaced := self.set_aside()):
            log.warning("Starting over without --resume. The earlier checkpoints are now in %s.", replaced)
        with self.closed_on_error():  # nothing is saved over a run that failed to load
            try:
                self._open()
            except StateMismatchError:
                if self._strict:
                    raise
                self._open(at_step=0)
            if self.resumed is None:
                self._load_weights(self.modules, self.policy)
        self._began = True

    def _load_weights(self, modules: Mapping[str, Any], policy: Any) -> None:
        own = self.directory if self.checkpoints() else self._folder / "checkpoint.pt"
        if self.load and own.exists():
            _weights.load(modules, own, strict=self._strict)
            return
        if self.load:
            log.warning("There is nothing to resume in %s, so this behavior starts at step 0.", self._folder)
        if self.initialize_path is not None:
            _weights.load(modules, self.initialize_path, strict=False)
            policy.set_step(0)

    def _open(self, *, at_step: int | None = None) -> None:
        if self.policy is None:
            raise SavegameError("Register a policy with the model saver before loading or saving.")
        self.close()
        self._onnx = _files.OnnxFile(self._path, self.policy, self._keep)
        self._exporters = [
            TorchFile(pattern_in(self._folder, "checkpoint.pt"), build=self._native),
            _files.NumberedTorchFile(self._path, self._native, self._keep),
            self._onnx,
        ]
        items = {_files.item_name(name): module for name, module in self.modules.items()}
        listeners = [*self._exporters, *self._listeners]
        # ML-Agents saves on Ctrl-C itself, and a saver has no safe point at which to act on a signal.
        items.update(self._items)
        self.open(items, listeners=listeners, at_step=at_step, from_script=_SCHEDULED, signals=(), distributed=False)

    def _native(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return _files.native(checkpoint, self.modules)

    def _path(self, step: int, suffix: str) -> Path:
        return self._folder / f"{self._behavior}-{step}.{suffix}"

    def _names(self, step: int) -> tuple[str, list[str]]:
        stem = os.path.join(self.model_path, f"{self._behavior}-{step}")
        return f"{stem}.onnx", [f"{stem}.pt"]

    def save_checkpoint(self, behavior_name: str, step: int) -> tuple[str, list[str]]:
        """Take a snapshot at `step`. Returns the names, from `behavior_name`, that its ONNX and .pt files will have."""
        self._behavior = behavior_name
        self._save_numbered(step)
        return self._names(step)

    def _save_numbered(self, step: int, **options: Any) -> None:
        if not self.is_open:
            raise SavegameError(f"Nothing is saved to {self._folder} until initialize_or_load() has succeeded.")
        self._onnx.trace(step)
        self.save(step, meta={_files.NUMBERED: True}, **options)

    def export(self, output_filepath: str, behavior_name: str) -> None:
        """Write the live policy of the behavior `behavior_name` to `output_filepath`.onnx now."""
        if self.policy is not None:
            model = _files.to_onnx(self.policy)
            write_atomically(Path(f"{output_filepath}.onnx").absolute(), lambda sink: sink.write(model))

    def wait(self) -> None:
        """Return once every checkpoint and its files are durable."""
        if self.is_open:
            self.checkpointer.wait()
            for exporter in self._exporters:
                exporter.wait()

    def copy_final_model(self, source_nn_path: str) -> None:
        self.wait()
        source, target = Path(source_nn_path).with_suffix(".onnx"), Path(f"{self._folder}.onnx")
        if not SerializationSettings.convert_to_onnx:
            return
        if source.exists():
            write_atomically(target, lambda sink: sink.write(source.read_bytes()))
        else:
            log.warning("%s was not written, so %s stays as it is.", source, target)


def _left_out_by(optimizer: Any) -> dict[str, Any]:
    """Return the items for what learns, but is not among `get_modules()`."""
    require(optimizer, "reward_signals", "bc_module", framework="mlagents")
    items = {
        f"{name}_optimizer": provider.optimizer
        for name, provider in optimizer.reward_signals.items()
        if hasattr(provider, "optimizer")
    }
    for name, provider in optimizer.reward_signals.items():
        if hasattr(provider, "_has_updated_once"):  # curiosity gives no reward before that
            items[f"{name}_provider"] = attrs(provider, "_has_updated_once")
    if isinstance(optimizer, TorchSACOptimizer):
        require(optimizer, "_log_ent_coef", framework="mlagents")
        items["entropy_coefficient"] = optimizer._log_ent_coef
    if (cloning := optimizer.bc_module) is not None:
        require(cloning, "optimizer", "current_lr", framework="mlagents")
        items["cloning"] = {"optimizer": cloning.optimizer, "schedule": attrs(cloning, "current_lr")}
    return items


def _settle_types(optimizer: Any) -> None:
    """Make POCA's count of agents a float. It turns into one when it first grows, and then no save would fit."""
    for name, parameter in optimizer.critic.named_parameters():
        if name.endswith("_current_max_agents"):
            parameter.data = parameter.data.float()
