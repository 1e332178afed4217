"""When to restore and when to save in Stable-Baselines3's loop."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from savegame import inexact
from savegame.integrations import Adapter, Calls, GlobalRandom, require
from savegame.integrations.sb3 import _envs, _logger, _model, _neighbours

log = logging.getLogger("savegame")

_PERTURBATIONS = ("deltas", "candidate_weights")


class _LearnCalls(Calls):
    """A script's `learn` calls on one model and run. Each may have a callback of its own."""

    def __init__(self, model: Any) -> None:
        super().__init__(BaseCallback)
        self.adjusted = _model.adjusted_item(model)
        # Saved. `ends` has the total and the last num_timesteps of each finished call, and `offset` the steps before
        # num_timesteps was last reset. `between` tells a save at the end of a call from one in the course of it.
        # `written` has the files that the script wrote between calls, and `recorded` what the logger has yet to write.
        self.progress: dict[str, Any] = {"offset": 0, "ends": [], "between": False}
        self.end_watch: Callable[[], None] | None = None  # of the code after the last call

    def end_of(self, total: int) -> int | None:
        """Return the timestep at which the present call ended, if that was before the restart."""
        ends = self.progress["ends"]
        return ends[self.count][1] if self.count < len(ends) and ends[self.count][0] == total else None


class _CallsByRun:
    """Lives in an attribute of its model, since it leads back to that and would keep it alive from anywhere else."""

    __slots__ = ("by_directory",)

    def __init__(self) -> None:
        self.by_directory: dict[Path, _LearnCalls] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave an empty tuple in a copy of the model, and in the file that `model.save` writes."""
        return tuple, ()


def _calls_of(model: Any, directory: Path) -> _LearnCalls:
    runs = vars(model)[_model.CALLS] = vars(model).get(_model.CALLS) or _CallsByRun()
    if directory not in runs.by_directory:
        runs.by_directory[directory] = _LearnCalls(model)
    return runs.by_directory[directory]


class SavegameCallback(Adapter, BaseCallback):
    """Resumes a model when `learn` starts, and saves it between rollouts. Steps are timesteps.

    Args:
        directory: The run's folder.
        evaluation: An `EvalCallback` to run between rollouts. Its mean reward is then the score of exactly the weights
            that are saved.
        score: In place of `evaluation`, a function of the model that returns a score or None.
        state: Further items to save, by name.
        ring: Pass False if your code edits old rows of the replay buffer.
        **options: Those of `Checkpointer` and of its `resume`.
    """

    whole_items = ("env", "replay")

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        evaluation: EvalCallback | None = None,
        score: Callable[[Any], float | None] | None = None,
        state: Mapping[str, Any] | None = None,
        ring: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(directory, state, **options)
        if not isinstance(evaluation, EvalCallback | None):
            raise TypeError(f"evaluation must be an EvalCallback, not {evaluation!r}. A function goes in score=.")
        if score is not None and not callable(score):
            raise TypeError(f"score must be a function of the model, not {score!r}")
        if score is not None and evaluation is not None:
            raise ValueError("pass evaluation or score, not both")
        self._evaluation, self._score, self._ring = evaluation, score, ring
        self._passed_over: int | None = None  # the end of this call, if it has nothing left to do
        self._stopping = False
        self._after_noise: list[tuple[Any, Any]] = []
        self._drawn: dict[str, Any] = {}  # by ARS, for the rollout that is about to begin
        self._in_rollout = False
        self._considered = 0  # the step of the last safe point

    def _init_callback(self) -> None:
        if self._evaluation is not None:
            require(self._evaluation, "n_calls", "eval_freq", "last_mean_reward", framework=_model.FRAMEWORK)
            self._evaluation.init_callback(self.model)

    def _on_training_start(self) -> None:
        _neighbours.after_all_have_started(self, self._begin)

    def _begin(self) -> None:
        model, total = self.model, self.locals["total_timesteps"]
        self._calls = calls = _calls_of(model, self.directory)
        if calls.end_watch is not None:
            calls.end_watch()
            calls.end_watch = None
        self._in_rollout = self._stopping = False
        self._after_noise = []
        self._drawn.clear()
        if calls.end_of(total) is None or calls.count + 1 == len(calls.progress["ends"]):
            self._open()
        else:
            self.pass_over(self._items(), calls=calls, learner=model)
        self._considered, self._passed_over = self._step(), calls.end_of(total)
        if self._passed_over is None:
            del calls.progress["ends"][calls.count :]
        else:
            log.info("%s already has the result of this learn() call.", self.directory)
            model.num_timesteps = total
        if self._evaluation is not None:
            self._evaluation.on_training_start(self.locals, self.globals)

    def _open(self) -> None:
        model, calls, progress = self.model, self._calls, self._calls.progress
        if caught_up := calls.caught_up:  # learn() may have set num_timesteps back to 0, and steps only go up
            progress["offset"] += progress["ends"][-1][1] - model.num_timesteps
        from_zero, items = model.num_timesteps == 0, self._items()
        self.open(
            items,
            calls=calls,
            at_step=self._step() if caught_up else None,
            within=_frame_of("learn", model),
            learner=model,
            from_script=["*optimizer.param_groups.*.lr"],  # set before each update
            allow_new=[name for name in ("perturbations", "async_eval") if name in items],  # format 1 has neither
        )
        if caught_up or self.resumed is None:
            return
        progress.pop("unfinished_rollout", None)
        _logger.carry_on(model, progress.get("recorded", []))
        if from_zero and progress["between"] and calls.count == len(progress["ends"]) > 0:
            # A second attempt in one process, and the first saved nothing: this is the end of the call before.
            progress["offset"], model.num_timesteps = self._step(), 0
        model._num_timesteps_at_start = model.num_timesteps  # for the logged speed
        for callback in _neighbours.walk(self.locals.get("callback")):
            callback.num_timesteps = model.num_timesteps
        if not self.restored("env") or not self.restored("progress"):
            _envs.start_new_episodes(model)
            _model.end_episodes(model)
        if not progress["between"]:
            # A rollout draws gSDE's noise before it tells callbacks, so the save came after that draw.
            self._after_noise = [(item, item.state_dict()) for item in (items.get("gsde"), GlobalRandom()) if item]

    def _step(self) -> int:
        return int(self._calls.progress["offset"] + self.model.num_timesteps)

    def _items(self) -> dict[str, Any]:
        listed = [callback for callback in _neighbours.walk(self.locals.get("callback")) if callback is not self]
        if any(callback is self._evaluation for callback in listed):
            raise ValueError("The EvalCallback in evaluation= is also in learn()'s list. Take it out of the list.")
        if not (self._evaluation or self._score) and any(isinstance(other, EvalCallback) for other in listed):
            log.warning(
                "An EvalCallback in learn()'s list scores in mid-rollout, where nothing can be saved. To keep the best "
                "checkpoint, pass it as SavegameCallback(evaluation=...) instead."
            )
        others = [*_neighbours.walk(self._evaluation), *listed]
        items = {
            **_model.model_items(self.model, ring=self._ring),
            **_envs.training_items(self.model),
            "adjusted": self._calls.adjusted,
            "callbacks": _neighbours.Counters(others),
            "progress": self._calls.progress,
        }
        if evaluators := [other.eval_env for other in others if isinstance(other, EvalCallback)]:
            items["eval_env"] = evaluators
        if (noise := _model.exploration_item(self.model)) is not None:
            items["gsde"] = noise
        if _model.is_ars(self.model):
            items["perturbations"] = self._drawn
            if self.locals.get("async_eval") is not None:
                items["async_eval"] = inexact({})  # its envs are in processes that we cannot reach
        return items

    def _on_rollout_start(self) -> None:
        if _model.is_ars(self.model):
            self._follow_perturbations()
        while self._after_noise:
            item, state = self._after_noise.pop()
            item.load_state_dict(state)
        self._in_rollout, self._calls.progress["between"] = True, False
        if (step := self._step()) == self._considered:
            return
        self._considered, score = step, self._evaluate()
        self._calls.progress["recorded"] = _logger.unwritten(self.model)
        if self._stopping:
            self._note_end()
            self.save(step, score=score, final=True)
        else:
            self.step(step, score=score)

    def _follow_perturbations(self) -> None:
        """Take ARS's candidates into their item, or restore them. It draws them early, into local variables."""
        frame = _frame_of("_do_one_update", self.model)
        variables = SimpleNamespace(**frame.f_locals if frame else {})
        require(variables, *_PERTURBATIONS, framework="sb3-contrib")
        for name in _PERTURBATIONS:
            live, saved = getattr(variables, name), self._drawn.get(name)
            if saved is not None and saved.shape == live.shape:
                live.copy_(saved)
            self._drawn[name] = live

    def _note_end(self) -> None:
        self._calls.progress["ends"].append([self.locals["total_timesteps"], self.model.num_timesteps])
        self._calls.progress["between"] = True

    def _evaluate(self) -> float | None:
        evaluation = self._evaluation
        if evaluation is None:
            return None if self._score is None else self._score(self.model)
        calls, every = self._step() // self.model.n_envs, evaluation.eval_freq
        if every <= 0 or calls // every <= evaluation.n_calls // every:
            return None
        evaluation.n_calls = calls // every * every - 1  # on_step adds one, and acts on a multiple
        evaluation.update_locals(self.locals)
        self._stopping = not evaluation.on_step() and not _model.is_ars(self.model)  # which no callback can stop
        return float(evaluation.last_mean_reward)

    def _on_step(self) -> bool:
        return not self._stopping

    def _on_rollout_end(self) -> None:
        self._drawn.clear()
        self._in_rollout = False

    def _on_training_end(self) -> None:
        calls = self._calls
        with self.closed_on_error():
            if self._passed_over is None and not self._stopping:
                self._save_end()
            if self._evaluation is not None:
                self._evaluation.on_training_end()
        self.model.num_timesteps = calls.progress["ends"][calls.count][1]
        calls.end(caught_up=calls.count + 1 == len(calls.progress["ends"]) and calls.progress["between"])
        self.close()
        is_repeat = self._passed_over is not None and not calls.caught_up
        calls.end_watch = self.between_calls(calls.progress.setdefault("written", []), is_repeat=is_repeat)

    def _save_end(self) -> None:
        step, progress = self._step(), self._calls.progress
        if self._in_rollout:
            # Another callback has stopped training after an env step that the model has not taken in. It may have
            # been a time limit, so a restart goes on with this call.
            progress["unfinished_rollout"] = inexact({})
            try:
                self.save(step, final=True)
            finally:
                del progress["unfinished_rollout"]
        self._note_end()
        if not self._in_rollout and step != self._considered:
            score, progress["recorded"] = self._evaluate(), _logger.unwritten(self.model)
            self.save(step, score=score, final=True)


def _frame_of(method: str, model: Any) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (frame.f_code.co_name == method and frame.f_locals.get("self") is model):
        frame = frame.f_back
    return frame
