"""What the signals of a job mean under submitit, which is recognised by the handlers that it has installed.

Its warning signal requeues the job. It sits out SIGTERM, which SLURM sends just before that on a preemption.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any


def requeues(handler: Any) -> bool:
    """Return True if this is submitit's handler of its warning signal."""
    return _name_of(handler) in ("checkpoint_and_try_requeue", "checkpoint_and_exit")


def sits_out(handler: Any) -> bool:
    """Return True if this is the handler with which submitit ignores a signal."""
    return _name_of(handler) == "bypass"


def _name_of(handler: Any) -> str | None:
    cls = getattr(sys.modules.get("submitit.core.job_environment"), "SignalHandler", None)
    return handler.__name__ if cls and isinstance(getattr(handler, "__self__", None), cls) else None


def allow_requeue(handler: Any) -> None:
    """Let submitit requeue this job at its time limit.

    It requeues only a job that has a `checkpoint` method, and this one resumes without.
    """
    with suppress(AttributeError):  # then submitit's own rule stands
        delayed, path = handler.__self__._delayed, handler.__self__._job_paths.submitted_pickle
        if not hasattr(delayed.function, "checkpoint"):
            delayed.function = _AsSubmitted(type(delayed), path)


class _AsSubmitted:
    """A stand-in for a job's function, which has it submitted again with the arguments that it began with."""

    def __init__(self, submission: Any, path: Any) -> None:
        self._submission, self._path = submission, path

    def checkpoint(self, /, *arguments: Any, **options: Any) -> Any:
        return self._submission.load(self._path)
