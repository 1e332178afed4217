"""When to restore and when to save in rsl_rl's loop."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from savegame.integrations import Adapter, Calls, require, shadowed
from savegame.integrations.rsl_rl._state import FRAMEWORK, RunnerState

log = logging.getLogger("savegame")


def attach(
    runner: Any,
    directory: str | os.PathLike[str],
    *,
    score: Callable[[Any], float | None] | None = None,
    state: Mapping[str, Any] | None = None,
    ring: bool = True,
    **options: Any,
) -> Adapter:
    """Make `runner.learn(n)` resume, run only what is left of its n iterations, and save. Steps are iterations.

    Args:
        runner: rsl_rl's runner.
        directory: The run's folder.
        score: A function of the runner that returns the score after an iteration, or None.
        state: Further items to save, by name.
        ring: Pass False if your code edits old rows of the replay buffer.
        **options: Those of `Checkpointer` and of its `resume`.
    """
    if isinstance(runner, str | os.PathLike):
        raise TypeError("attach() takes the runner first, and then the directory")
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function of the runner, not {score!r}")
    needed = ("learn", "iteration_callbacks", "current_learning_iteration", "alg.compute_returns", "alg.get_policy")
    require(runner, *needed, "env.get_observations", framework=FRAMEWORK)
    return _Learn(runner, score, ring, directory, state, **options)


class _Learn(Adapter):
    """What `attach` returns. It takes the place of the runner's `learn`."""

    def __init__(
        self, runner: Any, score: Callable[[Any], float | None] | None, ring: bool, *run: Any, **options: Any
    ) -> None:
        super().__init__(*run, **options)
        self._runner, self._score, self._ring = runner, score, ring
        self._learn: Callable[..., Any] = runner.learn._learn if isinstance(runner.learn, _Learn) else runner.learn
        self._start: int | None = None  # of the next call, in a run that is never interrupted
        self._calls = Calls()
        self._total = 0
        self._state: RunnerState | None = None
        runner.learn = self

    def _completed(self) -> int:
        last = self._runner.current_learning_iteration
        return 0 if last is None else int(last) + 1

    def __call__(self, num_learning_iterations: int, init_at_random_ep_len: bool = False) -> None:
        runner, calls, caught_up = self._runner, self._calls, self._calls.caught_up
        if self._start is None or caught_up:
            self._start = self._completed()
        start, self._total = self._start, self._start + num_learning_iterations
        state = self._state = self._state or RunnerState(runner, ring=self._ring)
        self.open(state.items(), calls=calls, at_step=start if caught_up else None, from_script=state.scheduled())
        with self.closed_on_error():
            if not caught_up and self.resumed is not None:
                state.after_resume()
                if not self.restored("env"):
                    state.start_new_episodes()
                if state.replay is not None and state.replay.misfit:
                    self.report_gap("replay", state.replay.misfit)
            if self._completed() <= start:  # nothing of this call has happened yet
                state.observations.value = None
            elif self._completed() >= self._total:
                log.info("%s already has the result of this learn() call.", self.directory)
            begins = state.observations.value is None  # otherwise episodes are under way, and keep their lengths
            with self._hooked(state):
                self._learn(max(0, self._total - self._completed()), init_at_random_ep_len and begins)
        self._start = self._total
        calls.end(caught_up=self._completed() <= self._total)
        self.close()

    @contextmanager
    def _hooked(self, state: RunnerState) -> Iterator[None]:
        """Keep the loop's observations, which are a local variable. Asking the env again may draw new noise."""
        runner, kept = self._runner, state.observations
        compute_returns, get_observations = runner.alg.compute_returns, runner.env.get_observations

        def note_observations(observations: Any) -> Any:
            kept.value = observations
            return compute_returns(observations)

        def first_observations() -> Any:
            vars(runner.env)["get_observations"] = get_observations
            return get_observations() if kept.value is None else kept.value

        runner.iteration_callbacks.append(self._after_iteration)
        try:
            with shadowed(runner.alg, "compute_returns", note_observations):
                with shadowed(runner.env, "get_observations", first_observations):
                    yield
        finally:
            runner.iteration_callbacks.remove(self._after_iteration)

    def _after_iteration(self, runner: Any, *_: Any) -> None:
        step, score = self._completed(), None if self._score is None else self._score(runner)
        if step < self._total:
            self.step(step, score=score)
        else:
            self.save(step, score=score, final=True)
