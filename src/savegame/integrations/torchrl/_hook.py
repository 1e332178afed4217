"""When to restore and when to save in a TorchRL trainer's loop."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

from torchrl.trainers.trainers import EarlyStopping, TrainerHookBase

from savegame import Run
from savegame.integrations import Adapter, GlobalRandom, require
from savegame.integrations.torchrl._envs import keep_normalisers
from savegame.integrations.torchrl._replay import FRAMEWORK
from savegame.integrations.torchrl._trainer import TrainerState

log = logging.getLogger("savegame")


class SavegameHook(Adapter, TrainerHookBase):
    """Resumes a trainer when `train` starts, and saves it between batches. Steps are collected frames.

    Args:
        directory: The run's folder.
        score: The name of a logged value, such as "r_evaluation", or a function of the trainer that may return None.
        state: Further items to save, by name.
        ring: Pass False if your code edits old rows of the replay buffer.
        **options: Those of `Checkpointer` and of its `resume`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        score: str | Callable[[Any], float | None] | None = None,
        state: Mapping[str, Any] | None = None,
        ring: bool = True,
        **options: Any,
    ) -> None:
        if not (score is None or isinstance(score, str) or callable(score)):
            raise TypeError(f"score must be the name of a logged value or a function of the trainer, not {score!r}")
        if isinstance(score, str) and score.startswith("evaluation/"):
            raise ValueError(
                f"score={score!r} comes from EvaluatorHook, which reports after the weights have moved on. Use "
                "LogValidationReward, or a function that evaluates on the spot."
            )
        super().__init__(directory, state, **options)
        self._score, self._ring = score, ring
        self._trainer: Any = None
        self._progress: dict[str, Any] = {"stopped_early_at": None}  # the total of a run that needs no more
        self._scores_seen = 0
        self._ended = self._collecting = False
        self._still = ExitStack()

    def state_dict(self) -> dict[str, Any]:
        """Return nothing: all that this hook knows is in the run's directory."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        pass

    def register(self, trainer: Any, name: str = "savegame") -> None:
        """Add it to `trainer` as `name`, before or after other hooks. `train` is wrapped, to restore first of all."""
        if self._trainer is not None:
            raise ValueError("This SavegameHook is registered already. Make one for each trainer.")
        needed = ("_setup_ops", "_post_steps_log_ops", "_shutdown_ops", "_stop_training", "async_collection")
        require(trainer, *needed, framework=FRAMEWORK)
        trainer.register_module(name, self)
        self._trainer, self._trainers_own = trainer, trainer.train
        trainer.train = self._train

    def _train(self, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        self._state = state = TrainerState(trainer, ring=self._ring, own=self)
        on_capture = SimpleNamespace(state_dict=self._hold_collection, load_state_dict=lambda state: None)
        held = {"collection": on_capture} if trainer.async_collection else {}
        items = {**held, **state.items(), "progress": self._progress}
        self.open(items, listeners=[SimpleNamespace(opened=self._allocate)])
        with self.closed_on_error():
            if self.resumed is not None:
                if "env" in self.resumed.skipped:
                    keep_normalisers(vars(trainer.collector).get("env"), self.resumed.checkpoint)
                state.after_resume(env_restored=self.restored("env"))
            if self._is_complete() and self.resumed is not None:
                log.info("%s already has the result of this training.", self.directory)
                result = trainer.shutdown()
            else:
                result = self._run(*arguments, **options)
        self.close()
        return result

    def _allocate(self, run: Run, alert: Any) -> None:
        """Allocate lazy storages, once the run is locked: a memory map overwrites files that another job could use."""
        skipped = self.options.get("skip", ())
        if latest := run.latest:
            for name, replay in self._state.replays.items():
                if name not in skipped:
                    replay.allocate_like(latest, name)

    def _run(self, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        self._progress["stopped_early_at"], self._ended = None, False
        self._scores_seen = len(trainer._log_dict.get(self._score, ())) if isinstance(self._score, str) else 0
        self._outer_error = sys.exc_info()[1]
        # Evaluation and early stopping come after post_steps, so the end of post_steps_log is the safe point.
        added: list[tuple[Any, Any]] = [(trainer._post_steps_log_ops, self._after_batch)]
        if self.resumed is not None:  # what setup ops draw now, they drew before the checkpoint
            generators = GlobalRandom()
            saved = generators.state_dict()
            added.append((trainer._setup_ops, lambda: generators.load_state_dict(saved)))
        for ops, op in added:
            ops.append((op, {}))
        trainer._shutdown_ops.insert(0, (self._at_shutdown, {}))
        self._collecting = True
        try:
            return self._trainers_own(*arguments, **options)
        finally:
            self._collecting = False
            self._still.close()
            for ops, op in (*added, (trainer._shutdown_ops, self._at_shutdown)):
                ops.remove((op, {}))

    def _is_complete(self) -> bool:
        trainer, collector = self._trainer, vars(self._trainer.collector)
        return bool(
            trainer.collected_frames >= trainer.total_frames
            or (not trainer.async_collection and collector.get("_frames", 0) >= collector.get("total_frames", 1) > 0)
            or self._progress["stopped_early_at"] == trainer.total_frames
        )

    def _after_batch(self, batch: Any) -> None:
        trainer = self._trainer
        for replay in self._state.replays.values():
            replay.after_batch()
        step, score = int(trainer.collected_frames), self._new_score()
        if trainer._stop_training and any(
            isinstance(hook, EarlyStopping) and hook.stop_reason for hook in trainer._modules.values()
        ):
            self._progress["stopped_early_at"] = trainer.total_frames
        self._ended = self._is_complete() or trainer._stop_training
        with self._still:
            if self._ended:
                self.save(step, score=score, final=self._is_complete())
            else:
                self.step(step, score=score)

    def _at_shutdown(self) -> None:
        """Save the end, if no batch has: a collector may reach the total by itself, or run out."""
        if not self._ended and sys.exc_info()[1] is self._outer_error:
            with self._still:
                self.save(int(self._trainer.collected_frames), final=True)
        if isinstance(self._score, str) and self._score not in self._trainer._log_dict:
            logged = ", ".join(map(str, self._trainer._log_dict))
            log.warning("score=%r was never logged, so there is no best. The trainer logged: %s", self._score, logged)

    def _new_score(self) -> Any:
        if not isinstance(self._score, str):
            return None if self._score is None else self._score(self._trainer)
        values = self._trainer._log_dict.get(self._score, ())
        seen, self._scores_seen = self._scores_seen, len(values)
        return values[-1] if len(values) > seen else None

    def _hold_collection(self) -> dict[str, Any]:
        """Keep a collector that runs by itself from writing to the buffer until the snapshot is taken."""
        if not self._collecting:
            return {}
        with suppress(NotImplementedError):
            self._still.enter_context(self._trainer.collector.pause())
        for replay in self._state.replays.values():
            replay.buffer.synchronize()
            self._still.enter_context(replay.buffer._replay_lock)
        return {}
