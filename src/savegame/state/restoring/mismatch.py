"""The error for a checkpoint that does not fit the live objects. `loop/advice.py` adds the way on to a resume's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from savegame.errors import StateMismatchError
from savegame.saved.source import Source
from savegame.state.findings import Findings, problem

_MOST_LINES = 50
_FINDINGS = "_savegame_findings"  # an attribute of an error, which may be of any class

loading: ContextVar[str | None] = ContextVar("loading", default=None)  # the path of the object whose loader is running


def refusal(source: Source, findings: Findings, *, partial: bool = False) -> StateMismatchError:
    """List every problem. A `partial` restore has no way to skip any."""
    problems = list(dict.fromkeys(findings.problems))
    width = min(60, max(len(path) for path, _ in problems))
    lines = [f"{source} does not fit the live objects:"]
    lines += (f"  {path:{width}}  {text}" for path, text in problems[:_MOST_LINES])
    lines += [f"  and {len(problems) - _MOST_LINES} more"] if len(problems) > _MOST_LINES else []
    lines += ["Use savegame.warm_start() to load what fits."] if partial else []
    error = StateMismatchError("\n".join(lines))
    setattr(error, _FINDINGS, findings)
    return error


@contextmanager
def loader_of(path: str) -> Iterator[None]:
    """Put any error in the block down to the object at `path`."""
    token = loading.set(path)
    try:
        yield
    except Exception as error:
        with suppress(AttributeError):  # a frozen dataclass
            setattr(error, _FINDINGS, problem(path, str(error)))
        raise
    finally:
        loading.reset(token)


def findings_of(error: BaseException | None) -> Findings | None:
    """Return the paths that this error, or one that caused it, is put down to."""
    while error is not None and not hasattr(error, _FINDINGS):
        error = error.__cause__
    return getattr(error, _FINDINGS, None)
