"""One behavior's part in a run: when it is saved, and what beyond its networks.

*Numbered* checkpoints are those at ML-Agents' `checkpoint_interval`, which get a .pt and an ONNX file of their own.
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import attr
from mlagents.trainers.ghost.trainer import GhostTrainer
from mlagents.trainers.policy.checkpoint_manager import ModelCheckpoint, ModelCheckpointManager
from mlagents.trainers.training_status import GlobalTrainingStatus, StatusMetaData, StatusType

from savegame import inexact
from savegame.integrations import GlobalRandom
from savegame.integrations.mlagents import _files, _state
from savegame.integrations.mlagents._saver import SavegameModelSaver

log = logging.getLogger("savegame")


class Behavior:
    """Adds the state of one trainer to its model saver, and saves it when the driver or its own thread says so."""

    def __init__(self, trainer: Any, controller: Any) -> None:
        self._trainer = trainer
        self._outer = controller.trainers[trainer.brain_name]
        self._saver: SavegameModelSaver = trainer.model_saver
        self.threaded = bool(self._outer.threaded)
        self.started = False
        self._generators: dict[str, Any] = {}
        self._due = 0  # the step of the next numbered files
        self._lock = threading.Lock()
        self._mid_update = False
        self._failure: Exception | None = None
        self._own = _state.behavior_items(trainer, self._outer)
        self._run = _state.run_item(controller)
        self._saver._items.update(self._own, run=self._run, episodes=inexact({}))  # Unity's scene starts anew
        self._saver._items[_files.STATUS] = _state.Deferred(self._status, lambda text: None)
        self._saver._listeners.append(_files.status_file(self._saver._folder.parent / "run_logs"))
        self._outer.advance = partial(self._advance, self._outer.advance)

    @property
    def step(self) -> int:
        return int(self._trainer.get_step)

    @property
    def resumed(self) -> Any:
        return self._saver.resumed

    def loaded(self) -> None:
        """Note the generators that were just restored, before ML-Agents draws the opponents' networks from them."""
        self._generators = GlobalRandom().state_dict()

    def restore_run(self) -> None:
        self._run.apply()

    def restore_generators(self) -> None:
        GlobalRandom().load_state_dict(self._generators)

    def start(self) -> None:
        for item in self._own.values():
            item.apply()
        self._plan_numbered()
        if self.resumed is None:  # from here on, `--resume` finds this run and no file of an earlier one
            self.save()
        self.started = True

    def _plan_numbered(self) -> None:
        interval = self._trainer.trainer_settings.checkpoint_interval
        self._due = (self.step // interval + 1) * interval

    def _advance(self, advance: Callable[[], None]) -> None:
        if not self.started:  # there is nothing to learn from yet, and a thread may be here already
            time.sleep(0.001)
            return
        with self._lock:
            self._mid_update = True
            advance()
            self._mid_update = False
            if self.threaded and self._saver.is_open:
                try:
                    self.safe_point()
                except Exception as error:  # on this thread it would go unheard
                    self._failure = error

    def raise_failure(self) -> None:
        if self._failure is not None:
            error, self._failure = self._failure, None
            raise error

    def safe_point(self) -> bool:
        """Save if that is due, and return whether it was."""
        if self.step >= self._due:
            self._save_numbered()
            return True
        return self._saver.step(self.step)

    def save(self) -> None:
        self._saver.save(self.step)

    def _save_numbered(self, *, final: bool = False) -> Any:
        step, trainer = self.step, self._trainer
        reward = trainer._policy_mean_reward()
        reward = None if reward is None else float(reward)
        onnx, others = self._saver._names(step)
        entry = ModelCheckpoint(step, onnx, reward, time.time(), auxillary_file_paths=others)
        # Not add_checkpoint(), which would delete an old file before the new one is written.
        listed = ModelCheckpointManager.get_checkpoints(trainer.brain_name)
        listed[:] = [*(old for old in listed if old["steps"] != step), attr.asdict(entry)][-(self._saver._keep or 0) :]
        self._saver._save_numbered(step, score=reward, final=final)
        self._plan_numbered()
        return entry

    def finish(self) -> bool:
        """Save on the way out, as ML-Agents also asks after any error. Return whether that was possible."""
        with self._lock:
            if not (self.started and self._saver.is_open):
                return False
            if self._mid_update:
                log.warning(
                    "%s stopped in the middle of an update, so its last checkpoint stands.", self._trainer.brain_name
                )
                return False
            entry = self._save_numbered(final=not self._trainer.should_still_train)
            self._saver.copy_final_model(entry.file_path)
            final = attr.evolve(entry, file_path=f"{self._saver.model_path}.onnx")
            ModelCheckpointManager.track_final_checkpoint(self._trainer.brain_name, final)
            return True

    def close(self) -> None:
        with self._lock:
            self._saver.close()

    def _status(self) -> str:
        if isinstance(self._outer, GhostTrainer):
            GlobalTrainingStatus.set_parameter_state(self._trainer.brain_name, StatusType.ELO, self._outer.current_elo)
        metadata = {StatusType.STATS_METADATA.value: StatusMetaData().to_dict()}
        return json.dumps({**GlobalTrainingStatus.saved_state, **metadata}, default=float)
