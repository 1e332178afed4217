"""The middleware, and the safe points that it adds to `task.run`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ding.framework import task

from savegame import SavegameError, inexact
from savegame.integrations import Adapter, require
from savegame.integrations.ding import _pipeline
from savegame.integrations.ding._buffer import BufferItem
from savegame.integrations.ding._envs import env_item
from savegame.integrations.ding._policy import PolicyItems, reward_model_item
from savegame.listeners import TorchFile, pattern_in

_OF_THE_BEST = ("keep_best", "mode")
_OF_BOTH = ("on_error", "check_health", "staging_bytes")


class CkptSaver(Adapter):
    """Takes the place of DI-engine's `CkptSaver`, and makes `task.run()` continue from the newest checkpoint.

    Args:
        policy: The policy that is trained.
        save_dir: The experiment's folder. Files and checkpoints go into its `ckpt` folder.
        train_freq: The training iterations between two numbered files. None writes none.
        save_finish: Write `final.pth.tar` when the task finishes.
        state: Further items to save, by name.
        **options: Those of `Checkpointer` and of its `resume`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls) if _has_role(task.role.LEARNER) or _has_role(task.role.EVALUATOR) else task.void()

    def __init__(
        self,
        policy: Any,
        save_dir: str | os.PathLike[str],
        train_freq: int | None = None,
        save_finish: bool = True,
        *,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(policy, "learn_mode"):
            raise TypeError(f"CkptSaver takes the policy itself, not a {type(policy).__name__} such as its learn_mode")
        require(task, "run", "forward", "renew", framework="DI-engine")
        self.policy = policy
        if train_freq and (isinstance(train_freq, str) or train_freq < 1 or train_freq % 1):
            raise ValueError(f"train_freq must be a whole number of iterations or None, not {train_freq!r}")
        self.train_freq = int(train_freq) if train_freq else None
        self.save_finish = save_finish
        folder = save_dir if Path(save_dir).absolute().name == "ckpt" else os.path.join(save_dir, "ckpt")
        # An evaluation comes in the middle of an iteration, from where no run can continue. So the weights that were
        # scored go into a run of their own.
        best = {name: options.pop(name) for name in _OF_THE_BEST if name in options}
        best.update({name: options[name] for name in _OF_BOTH if name in options})
        self._best = Adapter(os.path.join(folder, "savegame-best"), **best)
        super().__init__(os.path.join(folder, "savegame"), state, **options)
        self._folder = self.directory.parent
        self.prefix = str(self._folder)
        self._progress = _TaskProgress()
        self._scored: tuple[Any, Any] | None = None  # the context and value that were seen last
        self._items: PolicyItems | None = None
        self._files: dict[str, TorchFile] = {}
        self._has_begun = False
        self._driven = False
        self._folder.mkdir(parents=True, exist_ok=True)
        if getattr(task.run, "func", None) is not _run:
            task.run = partial(_run, task.run)

    def wait(self) -> None:
        """Return once every checkpoint and its files are durable."""
        for run in (self, self._best):
            if run.is_open:
                run.checkpointer.wait()
        for file in self._files.values():
            file.wait()

    def __call__(self, ctx: Any) -> None:
        """Act as the safe point in a loop of the user's own. Under `task.run()` there is nothing to do here."""
        if self._driven:
            return
        if not self._has_begun:
            self._open(ctx, _pipeline.find(getattr(task, "_middleware", ())))
        self._note_score(ctx)
        self._end_iteration(ctx, final=task.finish)
        if task.finish:
            self._close()

    def _open(self, ctx: Any, parts: _pipeline.Parts) -> None:
        require(ctx, "_kept_keys", "total_step", "train_iter", "eval_value", framework="DI-engine")
        again, self._has_begun = self._items is not None, True
        self._items = self._items or PolicyItems(self.policy)
        self._progress.ctx = ctx
        if not _has_role(task.role.LEARNER):
            return
        items = {**self._items.all, "progress": self._progress, "middleware": _pipeline.ClosureVariables(parts.cells)}
        rewards = map(reward_model_item, parts.reward_models)
        several = {"buffer": map(BufferItem, parts.buffers), "env": map(env_item, parts.envs), "reward_model": rewards}
        for name, found in several.items():
            items.update((name if number == 1 else f"{name}_{number}", item) for number, item in enumerate(found, 1))
        if any(maker.startswith("offline_data_fetcher") for maker in map(_pipeline.maker_of, parts.callables)):
            items["data_order"] = inexact({})  # the loader begins a new epoch
        files = [self._file("iteration_{step}.pth.tar", lambda saved: bool(saved.meta.get("numbered")))]
        files += [self._file("final.pth.tar", "final")] if self.save_finish else []
        self._progress.finished_by = None
        # The census takes what an adapter's attributes lead to for the framework's, and leaves it to the items.
        self._of_framework = [task, *parts.buffers, *parts.envs, *parts.reward_models]
        # A second task.run() goes on from the live objects.
        self.open(items, listeners=files, at_step=ctx.train_iter if again else None, distributed=False)
        if self.resumed is not None and world_size() > 1:
            raise SavegameError(
                f"CkptSaver would resume only this rank from {self.directory}, and the others would train "
                "from other weights. Load a .pth.tar file on every rank, and use a new save_dir."
            )

    def _file(self, name: str, when: Any) -> TorchFile:
        assert self._items is not None
        self._files[name] = TorchFile(pattern_in(self._folder, name), when=when, build=self._items.file)
        return self._files[name]

    def _note_score(self, ctx: Any) -> None:
        value = ctx.eval_value
        if value is None or (self._scored is not None and self._scored[0] is ctx and self._scored[1] is value):
            return
        self._scored = ctx, value
        if (score := float(value)) == -math.inf or not _has_role(task.role.EVALUATOR):
            return
        if not self._best.is_open:
            assert self._items is not None
            files = [self._file("eval.pth.tar", "best")]
            settings: dict[str, Any] = {"every": None, "keep_last": 1, "signals": (), "distributed": False}
            self._best.open(self._items.learned, listeners=files, at_step=ctx.train_iter, **settings)
        self._best.step(ctx.train_iter, score=score)

    def _end_iteration(self, ctx: Any, *, final: bool) -> None:
        if not self.is_open:
            return
        progress, step = self._progress, ctx.train_iter
        progress.ctx = ctx
        last = progress.last_numbered
        due = self.train_freq is not None and (step - (last or 0) >= self.train_freq or (step == 0 and last != 0))
        if due:
            progress.last_numbered = step
        if due or final:
            self.save(step, meta={"numbered": due}, final=final)
        if not final:
            self.step(step)

    def _close(self, error: BaseException | None = None) -> None:
        self._has_begun = self._driven = False
        try:
            self._best.close(error)
        finally:
            self.close(error)


class _TaskProgress:
    """The context as the next iteration gets it."""

    def __init__(self) -> None:
        self.ctx: Any = None
        self.last_numbered: int | None = None
        self.finished_by: str | None = None  # the middleware that set `task.finish`

    def state_dict(self) -> dict[str, Any]:
        names = sorted({"total_step", *self.ctx._kept_keys})
        kept = {name: getattr(self.ctx, name) for name in names if hasattr(self.ctx, name)}
        return {"ctx": kept, "last_numbered": self.last_numbered, "finished_by": self.finished_by}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.ctx).update(state["ctx"])
        self.last_numbered, self.finished_by = state["last_numbered"], state["finished_by"]


def world_size() -> int:
    is_up = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_up else 1


def _has_role(role: Any) -> bool:
    return not task.router.is_active or bool(task.has_role(role))


def _run(run: Callable[..., None], max_step: int = int(1e12)) -> None:
    """Call `task.run`, with a resume before it and a safe point after each iteration's backward pass.

    Middleware itself is called too early for that: priorities, for one, are updated on the way back.
    """
    require(task, "_middleware", "ctx", framework="DI-engine")
    parts = _pipeline.find(task._middleware)
    savers = [middleware for middleware in parts.callables if isinstance(middleware, CkptSaver)]
    if not savers:
        return run(max_step)
    try:
        before = task.ctx.total_step
        for saver in savers:
            saver._driven = True
            saver._open(task.ctx, parts)
        remaining = max_step - (task.ctx.total_step - before)
        if remaining <= 0 or any(_stays_finished(saver._progress, parts) for saver in savers):
            task.finish = True
        else:
            _run_watched(partial(run, remaining), savers)
    except BaseException as error:
        _close_all(savers, error)
        raise
    _close_all(savers, None)


def _stays_finished(progress: _TaskProgress, parts: _pipeline.Parts) -> bool:
    """Return True if the task had finished. A termination checker is asked again, since its limit may be higher."""
    maker, progress.finished_by = progress.finished_by, None
    if maker == "termination_checker":
        for checker in parts.made_by(maker):
            if not hasattr(checker, "__wrapped__"):
                checker(task.ctx)
        return bool(task.finish)
    return maker is not None


def _run_watched(run: Callable[[], None], savers: list[CkptSaver]) -> None:
    forward, renew = task.forward, task.renew

    def watched_forward(middleware: Any, ctx: Any = None, **options: Any) -> Any:
        was_finished = task.finish
        result = forward(middleware, ctx, **options)
        for saver in savers:
            if not task.async_mode:
                saver._note_score(ctx or task.ctx)  # before the next middleware trains
            if task.finish and not was_finished and saver._progress.finished_by is None:
                saver._progress.finished_by = _pipeline.maker_of(middleware)
        return result

    def end_iteration(*, final: bool = False) -> Any:
        for saver in savers:
            saver._note_score(task.ctx)
        following = task.ctx.renew() if final else renew().ctx
        for saver in savers:
            saver._end_iteration(following, final=final)
        return task

    task.forward, task.renew = watched_forward, end_iteration
    try:
        run()
    finally:
        del task.forward, task.renew
    end_iteration(final=True)


def _close_all(savers: list[CkptSaver], error: BaseException | None) -> None:
    with ExitStack() as stack:
        for saver in savers:
            stack.callback(saver._close, error)
