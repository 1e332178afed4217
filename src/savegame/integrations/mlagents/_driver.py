"""Gives the trainers of one ML-Agents run a common safe point, between two turns of its main loop.

The *driver* hooks into ML-Agents' controller for that. It has a `Behavior` for each trainer that savegame saves.
"""

from __future__ import annotations

import inspect
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from mlagents.trainers.trainer_controller import TrainerController

from savegame import SavegameError
from savegame.integrations import SignalGuard, require


def current_driver(signals: Any) -> Driver:
    """Return the driver of the controller that is making a trainer now. ML-Agents gives a plug-in no way to it."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), TrainerController):
        frame = frame.f_back
    if frame is None:
        raise SavegameError(
            "savegame's trainer types need the TrainerController of mlagents-learn, and none is making this trainer. "
            "In a loop of your own, return a SavegameModelSaver from create_model_saver()."
        )
    controller = frame.f_locals["self"]
    if not hasattr(controller, "_savegame_driver"):
        controller._savegame_driver = Driver(controller, signals)
    driver: Driver = controller._savegame_driver
    return driver


class Driver:
    """Wraps the controller's `advance` and `_save_models`, and holds the signals of the process."""

    def __init__(self, controller: Any, signals: Any) -> None:
        needed = ("advance", "_save_models", "_reset_env", "_not_done_training", "kill_trainers", "trainers")
        require(controller, *needed, framework="mlagents")
        self.controller = controller
        self.behaviors: list[Any] = []
        self._has_advanced = False
        self._signals = SignalGuard(signals)
        self._signals.install()
        controller.advance = partial(self._advance, controller.advance)
        controller._save_models = partial(self._finish, controller._save_models)

    def _advance(self, advance: Callable[[Any], int], env_manager: Any) -> int:
        if joining := [behavior for behavior in self.behaviors if not behavior.started]:
            self._start(joining, env_manager)
            if not self.controller._not_done_training():  # a finished run takes no further step
                return 0
        for behavior in self.behaviors:
            behavior.raise_failure()
        if (number := self._signals.pending) is not None:  # ML-Agents saves every trainer on its way out
            stop = self._signals.interruption(max(behavior.step for behavior in self.behaviors))
            raise KeyboardInterrupt if number == signal.SIGINT else stop
        # Behaviors share lessons and opponents, so they are saved at the same moment.
        inline = [behavior for behavior in self.behaviors if not behavior.threaded]
        saved = [behavior.safe_point() for behavior in inline]
        for behavior, done in zip(inline, saved, strict=True):
            if any(saved) and not done:
                behavior.save()
        return advance(env_manager)

    def _start(self, joining: list[Any], env_manager: Any) -> None:
        resumed = [behavior for behavior in joining if behavior.resumed is not None]
        if resumed and not self._has_advanced:
            newest = max(resumed, key=lambda behavior: behavior.resumed.checkpoint.time)
            lessons = self.controller.param_manager.get_current_lesson_number
            before = lessons()
            newest.restore_run()
            if lessons() != before:  # the env was started from a training_status.json of another moment
                self.controller._reset_env(env_manager)
            newest.restore_generators()
        self._has_advanced = True
        for behavior in joining:
            behavior.start()

    def _finish(self, save_models: Callable[[], None]) -> None:
        self.controller.kill_trainers = True
        try:
            save_models()
        finally:
            try:
                for behavior in self.behaviors:
                    behavior.close()
            finally:
                self._signals.uninstall()  # last, since the behaviors' deadline runs from its signal
